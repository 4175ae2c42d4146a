"""Find the fastest way to run a transformers model that still gives the model's own logits.

A model that ignores a mask or positions raises no error. It only gives different text. So each
decoder in turn runs a few tokens, and its logits are compared with the logits of the model's own
forward pass. This test is the probe, and the first decoder that passes it is used. Behaviour that
starts later in a text needs other checks: `survey.py` reads the rules of the model's masks, and
`positions.py` finds a model that takes positions from its cache.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from eagle.backends.logit_errors import (
    HALF_TYPES,
    fault_of,
    with_fixed_experts,
    with_float32_arithmetic,
)
from eagle.core.target import Cache, ForwardBatch
from eagle.core.tree import Tree
from eagle.errors import Unsupported, first_line, require
from eagle.models.decoder import LoadedDecoder
from eagle.models.hf.loading import quietly
from eagle.models.hf.model import HfModel
from eagle.models.hf.network import HfNetwork
from eagle.models.hf.positions import reads_positions_from_cache
from eagle.models.hf.row_decoders import ChainDecoder, PlainDecoder, UncachedDecoder
from eagle.models.hf.tree_decoder import TreeDecoder
from eagle.models.tuned_decoder import TunedDecoder

_MakeDecoder = Callable[[Any, int], LoadedDecoder]  # It takes a model and its `max_positions`.
_Text = tuple[int, ...]


def tuned_decoder(model: Any, max_positions: int) -> TunedDecoder:
    """Return a `TunedDecoder` for a transformers model, without checking its logits."""
    return TunedDecoder(HfNetwork(model, max_positions))


# The decoders from the fastest to the slowest. Each has the name of the ability that a warning
# reports as lost if that decoder fails the probe.
_DECODERS: dict[_MakeDecoder, str] = {
    tuned_decoder: "the tuned path",
    TreeDecoder: "trees",
    ChainDecoder: "speculation",
    PlainDecoder: "a cache",
    UncachedDecoder: "any decoder",
}
# The test draft for each value of `Decoder.supports`: each node's parent, and the path of nodes to
# commit. The chain's path stops early and the tree's path takes the second branch, so that the
# cache has to drop or move some entries.
_PROBE_DRAFTS = {
    "tree": ([0, 0, 0, 1, 2], [0, 2, 4]),
    "chain": ([0, 0, 1, 2], [0, 1]),
    "plain": ([0], [0]),
}
_PROMPT_LENGTHS = (11, 3)  # The probe runs a batch with one prompt of each of these lengths.


def probed_decoder(
    model: Any, max_positions: int, name: str, *, is_quantized: bool = False
) -> LoadedDecoder:
    """Return the fastest decoder that passes the probe, and announce why the faster ones failed.

    `is_quantized` says that `--quantize` has rounded the weights. Such a model may use only the
    `TunedDecoder`, because no other decoder gives a token the same logits in every tree.
    """
    _fix_mamba2_time_step_limits(model)
    # The weights are also rounded if the checkpoint itself is quantized.
    has_rounded_weights = is_quantized or getattr(model, "is_quantized", False)
    faults: dict[str, str] = {}
    for make_decoder, ability in _DECODERS.items():
        try:
            with quietly():  # transformers would warn of slow code that only the probe runs.
                decoder = _checked_decoder(
                    make_decoder, model, max_positions, has_rounded_weights=has_rounded_weights
                )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model may refuse a mask or a cache with any error.
            fault = first_line(error)
            require(not is_quantized, f"it cannot run with our attention: {fault}", Unsupported)
            faults[ability] = fault
            continue

        # `step_downs` logs and records each fallback to slower code. Its warnings call the model by
        # the name in `subject`.
        decoder.step_downs.subject = name
        for lost_ability, cause in faults.items():
            decoder.step_downs.add(without=lost_ability, cause=cause)
        return decoder
    raise Unsupported(f"{name} cannot decode, even without a cache: {fault}")


def _fix_mamba2_time_step_limits(model: Any) -> None:
    """Make a Mamba2 layer's upper limit on its time step infinite, if float32 cannot hold it.

    JSON has no infinity, so Nemotron 3 Ultra's config says 1e308, to which torch cannot clamp.
    """
    for module in model.modules():
        limits = getattr(module, "time_step_limit", None)
        if limits and limits[1] > torch.finfo(torch.float32).max:
            module.time_step_limit = (limits[0], torch.inf)


def _checked_decoder(
    make_decoder: _MakeDecoder, model: Any, max_positions: int, *, has_rounded_weights: bool
) -> LoadedDecoder:
    """Make a decoder and probe it. If its logits are wrong, raise an error that says why.

    A model that `has_rounded_weights` is quantized in some way, and gets a wider tolerance.
    """
    decoder = make_decoder(model, max_positions)
    # The choice of experts is fixed, so that rounding cannot send a token to another expert.
    with with_fixed_experts():
        logits, reference = _probe(decoder, model)
    fault = fault_of(logits, reference, model.dtype, is_quantized=has_rounded_weights)

    if fault:
        # A mismatch in half precision is forgiven if it disappears in float32.
        may_be_rounding = model.dtype in HALF_TYPES and bool(logits.isfinite().all())
        is_only_rounding = may_be_rounding and _is_right_in_float32(
            make_decoder, model, max_positions, has_rounded_weights=has_rounded_weights
        )
        require(is_only_rounding, fault, Unsupported)
    if decoder.supports == "tree" and reads_positions_from_cache(HfModel(model, max_positions)):
        raise Unsupported("it takes its tokens' positions from the length of its cache")
    return decoder


def _is_right_in_float32(
    make_decoder: _MakeDecoder, model: Any, max_positions: int, *, has_rounded_weights: bool
) -> bool:
    """Return whether a half-precision model passes the probe when it computes in float32.

    A deep model may magnify half precision's rounding until it looks like a fault. In float32 that
    rounding is gone, while a real fault remains.
    """
    try:
        # The choice of experts is fixed, so that rounding cannot send a token to another expert.
        with with_fixed_experts(), with_float32_arithmetic():
            logits, reference = _probe(make_decoder(model, max_positions), model)
    except Exception:  # A kernel may refuse float32, or a widened weight may not fit in memory.
        return False
    # A deep model magnifies float32's rounding too, so the looser tolerance of float16 is used.
    return fault_of(logits, reference, torch.float16, is_quantized=has_rounded_weights) is None


@torch.inference_mode()
def _probe(decoder: LoadedDecoder, model: Any) -> tuple[Tensor, Tensor]:
    """Return the decoder's logits after some texts, and the model's own: both [texts, vocab]."""
    logits_by_text = _decoder_logits(decoder)
    texts = list(logits_by_text)
    reference_by_text = _model_logits(model, texts, decoder.device)
    return (
        torch.stack([logits_by_text[text].to(decoder.device) for text in texts]),
        torch.stack([reference_by_text[text].to(decoder.device) for text in texts]),
    )


def _decoder_logits(decoder: LoadedDecoder) -> dict[_Text, Tensor]:
    """Prefill two unequal rows, verify a small draft, commit a path and take one more step.

    Return a dict that maps each text that was reached to the logits of its next token.
    """
    parents, path = _PROBE_DRAFTS[decoder.supports]
    rows = len(_PROMPT_LENGTHS)
    widths = [max(_PROMPT_LENGTHS), len(parents), 1]
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(decoder.vocab_size, (rows, sum(widths)), generator=generator)
    ids = ids.to(decoder.device)
    prompts, drafts, last_tokens = ids.split(widths, 1)

    cache = decoder.new_cache(rows)
    prefill = decoder.forward(ForwardBatch(tokens=prompts, cache=cache, counts=_PROMPT_LENGTHS))
    texts = [
        tuple(prompt[:length])
        for prompt, length in zip(prompts.tolist(), _PROMPT_LENGTHS, strict=True)
    ]
    logits = dict(zip(texts, prefill.logits[:, 0], strict=True))

    is_valid = torch.ones_like(drafts, dtype=torch.bool)
    tree = Tree.build(drafts, ids.new_tensor([parents] * rows), is_valid, levels=len(parents) - 1)
    logits |= _verified_logits(decoder, cache, texts, tree)

    counts = [len(path), 1]  # The first row accepts the whole path, and the second only its root.
    cache.commit(ids.new_tensor([path] * rows), counts)
    for row, count in enumerate(counts):
        texts[row] += tuple(drafts[row, path[:count]].tolist())
    logits |= _verified_logits(decoder, cache, texts, Tree.of_roots(last_tokens[:, 0]))
    return logits


def _verified_logits(
    decoder: LoadedDecoder, cache: Cache, texts: list[_Text], tree: Tree
) -> dict[_Text, Tensor]:
    """Run `tree` after the rows' `texts`, and return the logits of every node.

    A node's key is its row's text followed by the tokens on the path to the node.
    """
    output = decoder.forward(ForwardBatch(tokens=tree.tokens, cache=cache, mask=tree.mask()))
    logits = {}
    for row, text in enumerate(texts):
        for node, is_on_path in enumerate(tree.ancestors[row]):
            path_tokens = tuple(tree.tokens[row, is_on_path].tolist())
            logits[text + path_tokens] = output.logits[row, node]
    return logits


def _model_logits(model: Any, texts: list[_Text], device: torch.device) -> dict[_Text, Tensor]:
    """Return the logits after each of `texts`, from the model's own pass without a cache."""
    logits: dict[_Text, Tensor] = {}
    # One pass also scores every prefix of its text, so the longest texts go first.
    for text in sorted(texts, key=len, reverse=True):
        if text in logits:
            continue
        output = model(input_ids=torch.tensor([text], device=device), use_cache=False)
        for length, token_logits in enumerate(output.logits[0], start=1):
            logits[text[:length]] = token_logits
    return logits
