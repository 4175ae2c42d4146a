"""Find the fastest way to run a transformers model that still gives the model's own logits.

A model that ignores a mask or positions raises no error. It only gives different text.
"""

import logging
from typing import Any

import torch
from torch import Tensor

from eagle.core.tree import Tree
from eagle.errors import EagleError, first_line
from eagle.targets.hf.row_decoders import ChainDecoder, PlainDecoder, UncachedDecoder
from eagle.targets.hf.tree_decoder import TreeDecoder

AnyHfDecoder = TreeDecoder | PlainDecoder
_WAYS: dict[type[AnyHfDecoder], str] = {
    TreeDecoder: "trees",
    ChainDecoder: "chains",
    PlainDecoder: "plain decoding",
    UncachedDecoder: "plain decoding without a cache",
}
# Each probe has its nodes' parents, and a path to commit that is short or leaves the first branch.
_SHAPES = {
    "tree": ([0, 0, 0, 1, 2], [0, 2, 4]),
    "chain": ([0, 0, 1, 2], [0, 1]),
    "plain": ([0], [0]),
}
_PROMPTS = (11, 3)  # The number of tokens in each row.
_FINEST = 3e-4  # A relative error. Rounding in float32 is a hundred times smaller.
_UNITS = 16  # A less precise type may be off by this many epsilons.


def probed_decoder(model: Any, positions: int, name: str) -> AnyHfDecoder:
    faults: list[str] = []
    for kind, way in _WAYS.items():
        try:
            decoder = kind(model, positions)
            error = largest_error(decoder)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # A model may refuse a mask or a cache with any error.
            fault = first_line(failure)
        else:
            # A quantized model may round its activations, which magnifies every small difference.
            is_coarse = getattr(model, "is_quantized", False)
            if error <= tolerance(torch.bfloat16 if is_coarse else model.dtype):
                if faults:
                    message = "%s falls back to %s, because it cannot run %s"
                    logging.getLogger(__name__).warning(message, name, way, " or ".join(faults))
                return decoder
            fault = f"its logits are {error:.1%} away from those of one forward pass per token"
        faults.append(f"{way} ({fault})")
    raise EagleError(f"{name} cannot run {faults[-1]}")


@torch.inference_mode()
def largest_error(decoder: AnyHfDecoder) -> float:
    """Prefill two unequal rows, verify a small tree, commit a path and take a step."""
    parents, path = _SHAPES[decoder.supports]
    rows, nodes, longest = len(_PROMPTS), len(parents), max(_PROMPTS)
    ids = torch.randint(
        decoder.vocab_size, (rows, longest + nodes + 1), generator=torch.Generator().manual_seed(0)
    ).to(decoder.device)
    prompts, drafts, last = ids.split([longest, nodes, 1], 1)
    texts = [tuple(row[:count]) for row, count in zip(prompts.tolist(), _PROMPTS, strict=True)]
    cache = decoder.new_cache(rows)
    found = dict(zip(texts, decoder.prefill(prompts, _PROMPTS, cache).logits[:, 0], strict=True))  # type: ignore[arg-type]

    def verify(tree: Tree) -> None:
        logits = decoder.verify(tree.tokens, tree.mask(), cache).logits  # type: ignore[arg-type]
        for row, text in enumerate(texts):
            for node, on_path in enumerate(tree.ancestors[row]):
                found[(*text, *tree.tokens[row, on_path].tolist())] = logits[row, node]

    everywhere = torch.ones_like(drafts, dtype=torch.bool)
    verify(Tree.build(drafts, ids.new_tensor([parents] * rows), everywhere, levels=nodes - 1))
    counts = [len(path), 1]
    cache.commit(ids.new_tensor([path] * rows), counts)
    texts = [(*text, *drafts[row, path[: counts[row]]].tolist()) for row, text in enumerate(texts)]
    verify(Tree.of_roots(last[:, 0]))

    wanted: dict[tuple[int, ...], Tensor] = {}
    for text in sorted(found, key=len, reverse=True):  # One pass also scores all its prefixes.
        if text not in wanted:
            logits = decoder.model(input_ids=ids.new_tensor([text]), use_cache=False).logits[0]
            wanted |= {text[:length]: each for length, each in enumerate(logits, 1)}
    ours, theirs = (
        torch.stack([each[text].to(decoder.device) for text in found]) for each in (found, wanted)
    )
    return logit_error(ours, theirs)


def tolerance(dtype: torch.dtype) -> float:
    return max(_FINEST, _UNITS * torch.finfo(dtype).eps)


def logit_error(ours: Tensor, theirs: Tensor) -> float:
    """Return the largest difference of logits [n, vocab], relative to the spread of `theirs`."""
    ours, theirs = ours.float(), theirs.float()
    spread = (theirs - theirs.mean(1, keepdim=True)).norm(dim=1)
    return float(((ours - theirs).norm(dim=1) / spread).nan_to_num(torch.inf).max())
