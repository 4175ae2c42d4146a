"""Find the fastest way to run a transformers model that still gives the model's own logits.

A model that ignores a mask or positions raises no error. It only gives different text.
"""

import logging
from typing import Any

import torch
from torch import Tensor

from eagle.core.tree import Tree
from eagle.errors import Unsupported, first_line, require
from eagle.targets.hf.loading import quietly
from eagle.targets.hf.row_decoders import ChainDecoder, PlainDecoder, UncachedDecoder
from eagle.targets.hf.tree_decoder import TreeDecoder
from eagle.targets.hf.tuned_decoder import TunedDecoder

AnyHfDecoder = TreeDecoder | PlainDecoder
_WAYS: dict[type[AnyHfDecoder], str] = {
    TunedDecoder: "trees",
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


def probed_decoder(
    model: Any, positions: int, name: str, *, is_quantized: bool = False
) -> AnyHfDecoder:
    """`is_quantized` says that we quantized it. Only the tuned decoder then gives equal bits."""
    faults: dict[str, str] = {}
    is_coarse = is_quantized or getattr(model, "is_quantized", False)
    for kind, way in _WAYS.items():
        try:
            decoder = kind(model, positions)
            with quietly():  # transformers would warn of slow code that only the probe runs.
                fault = fault_of(*_probe(decoder), model.dtype, is_quantized=is_coarse)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # A model may refuse a mask or a cache with any error.
            fault = first_line(failure)
        if not fault:
            if causes := [f"{each} ({cause})" for each, cause in faults.items() if each != way]:
                message = "%s falls back to %s, because it cannot run %s"
                logging.getLogger(__name__).warning(message, name, way, " or ".join(causes))
            return decoder
        require(not is_quantized, f"it cannot run with our attention: {fault}", Unsupported)
        faults[way] = fault
    raise Unsupported(f"{name} cannot run {way} ({fault})")


def fault_of(
    ours: Tensor, theirs: Tensor, dtype: torch.dtype, *, is_quantized: bool = False
) -> str | None:
    """Say how logits [n, vocab] are wrong, if they are.

    Rounding a quantized model's activations magnifies every small difference, and may send a token
    to another expert. So it gets the bound of half precision, for its median token.
    """
    errors = _errors(ours, theirs)
    error = float(errors.median() if is_quantized else errors.max())
    if error <= tolerance(torch.bfloat16 if is_quantized else dtype):
        return None
    return f"its logits are {error:.1%} away from the reference's"


@torch.inference_mode()
def _probe(decoder: AnyHfDecoder) -> tuple[Tensor, Tensor]:
    """Prefill two unequal rows, verify a small tree, commit a path and take a step.

    Return the logits, and those of the model's own forward pass over each whole text.
    """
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
    return ours, theirs


def tolerance(dtype: torch.dtype) -> float:
    return max(_FINEST, _UNITS * torch.finfo(dtype).eps)


def logit_error(ours: Tensor, theirs: Tensor) -> float:
    """Return the largest difference of logits [n, vocab], relative to the spread of `theirs`."""
    return float(_errors(ours, theirs).max())


def _errors(ours: Tensor, theirs: Tensor) -> Tensor:
    ours, theirs = ours.float(), theirs.float()
    spread = (theirs - theirs.mean(1, keepdim=True)).norm(dim=1)
    return ((ours - theirs).norm(dim=1) / spread).nan_to_num(torch.inf)
