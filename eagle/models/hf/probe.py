"""Find the fastest way to run a transformers model that still gives the model's own logits.

A model that ignores a mask or positions raises no error. It only gives different text. So each
decoder in turn runs a few tokens, and the first whose logits are those of the model's own forward
pass is used. Behaviour that starts later in a text needs other checks: survey.py reads the rules
of the model's masks, and positions.py finds a model that takes positions from its cache.
"""

from typing import Any

import torch
from torch import Tensor

from eagle.backends.cuda.flash import HALF_TYPES
from eagle.core.target import ForwardBatch
from eagle.core.tree import Tree
from eagle.errors import Unsupported, first_line, require
from eagle.models.hf.architecture import lift_huge_step_limits
from eagle.models.hf.loading import quietly
from eagle.models.hf.logit_errors import fault_of, with_fixed_experts, with_float32_arithmetic
from eagle.models.hf.positions import reads_positions_from_cache
from eagle.models.hf.row_decoders import ChainDecoder, PlainDecoder, UncachedDecoder
from eagle.models.hf.tree_decoder import TreeDecoder
from eagle.models.hf.tuned_decoder import TunedDecoder

AnyHfDecoder = TreeDecoder | PlainDecoder
# The decoders from the fastest to the slowest, each with what is lost if it cannot run.
_DECODERS: dict[type[AnyHfDecoder], str] = {
    TunedDecoder: "the tuned path",
    TreeDecoder: "trees",
    ChainDecoder: "speculation",
    PlainDecoder: "a cache",
    UncachedDecoder: "any decoder",
}
# Each probe has its nodes' parents, and a path to commit that is short or leaves the first branch.
_SHAPES = {
    "tree": ([0, 0, 0, 1, 2], [0, 2, 4]),
    "chain": ([0, 0, 1, 2], [0, 1]),
    "plain": ([0], [0]),
}
_PROMPTS = (11, 3)  # The number of tokens in each row.


def probed_decoder(
    model: Any, positions: int, name: str, *, is_quantized: bool = False
) -> AnyHfDecoder:
    """`is_quantized` says that we quantized it. Only the tuned decoder then gives equal bits."""
    lift_huge_step_limits(model)
    is_coarse = is_quantized or getattr(model, "is_quantized", False)
    faults: dict[str, str] = {}
    for kind, ability in _DECODERS.items():
        try:
            with quietly():  # transformers would warn of slow code that only the probe runs.
                decoder = kind(model, positions)
                _check(decoder, is_coarse=is_coarse)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # A model may refuse a mask or a cache with any error.
            fault = first_line(failure)
            require(not is_quantized, f"it cannot run with our attention: {fault}", Unsupported)
            faults[ability] = fault
            continue
        decoder.step_downs.subject = name
        for lost, cause in faults.items():
            decoder.step_downs.add(lost, cause)
        return decoder
    raise Unsupported(f"{name} cannot decode, even without a cache: {fault}")


def _check(decoder: AnyHfDecoder, *, is_coarse: bool) -> None:
    """Raise an error that says why, if the decoder would not give the model's own logits."""
    with with_fixed_experts():
        ours, theirs = _probe(decoder)
    fault = fault_of(ours, theirs, decoder.model.dtype, is_quantized=is_coarse)
    may_be_rounding = decoder.model.dtype in HALF_TYPES and bool(ours.isfinite().all())
    if fault and not (may_be_rounding and _is_right_in_float32(decoder, is_coarse=is_coarse)):
        raise Unsupported(fault)
    if decoder.supports == "tree" and reads_positions_from_cache(decoder):
        raise Unsupported("it takes its tokens' positions from the length of its cache")


def _is_right_in_float32(decoder: AnyHfDecoder, *, is_coarse: bool) -> bool:
    """A deep model may magnify half precision's rounding until it looks like a fault.

    A real fault stays when the same weights compute in float32, and rounding goes.
    """
    try:
        with with_fixed_experts(), with_float32_arithmetic():
            ours, theirs = _probe(type(decoder)(decoder.model, decoder.positions))
    except Exception:  # A kernel may refuse float32, or a widened weight may not fit in memory.
        return False
    # Such a model magnifies float32's rounding too, so it gets the finer of the half types' bounds.
    return fault_of(ours, theirs, torch.float16, is_quantized=is_coarse) is None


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
    prefilled = decoder.forward(ForwardBatch(tokens=prompts, cache=cache, counts=_PROMPTS))
    found = dict(zip(texts, prefilled.logits[:, 0], strict=True))

    def verify(tree: Tree) -> None:
        logits = decoder.forward(
            ForwardBatch(tokens=tree.tokens, cache=cache, mask=tree.mask())
        ).logits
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
