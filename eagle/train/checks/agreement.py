"""Check that a head computes the same in training as it does in decoding.

Training unrolls a head over a whole text at once. Decoding loads the head's saved files, and drafts
level by level from a cache. If the two differ, the loss falls but the drafts are rejected. So this
check runs one draft both ways, along the tokens of a real text, and compares each level's logits.
"""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from eagle.core.drafter import Committed, Drafting, Guess
from eagle.drafters.head import load_head, open_head
from eagle.heads.base import Head, Layer, of_level
from eagle.models.placement import Placement
from eagle.train.checks.findings import Finding
from eagle.train.data.corpus import Sample
from eagle.train.input_scaling import with_scales_folded_in
from eagle.train.setup import Setup

_COMPARED_TOKENS = 8  # At each level, the logits of this many of the best tokens are compared.
# Rounding can make the log-probabilities differ by this much, in each kind of arithmetic.
_FLOAT32_TOLERANCE = 0.002
_REDUCED_FLOAT32_TOLERANCE = 0.02  # This is for a GPU's float32, and for a quantized output layer.
_HALF_PRECISION_TOLERANCE = 1.0


@torch.no_grad()
def check_agreement(setup: Setup, head: Head, probe: Sample, features: Tensor) -> Finding:
    """Compare training's logits with decoding's, for one draft at the end of the text `probe`."""
    device = setup.models.draft_placement.device
    dtype = setup.models.placement.dtype
    tokens = probe.tokens[None].to(device)
    next_tokens = tokens[:, 1:]
    features = features[None, :-1].to(device)

    # A column is a position in `next_tokens`. The draft begins `levels` columns before the end, so
    # that its last level falls on the last column.
    num_columns = next_tokens.shape[1]
    levels = min(setup.eval_levels, num_columns)
    first_column = num_columns - levels
    context_length = first_column + 1

    drafting = _start_drafting_from_files(setup, head, capacity=tokens.shape[1])
    drafting.advance(
        Committed(
            counts=[context_length],
            tokens=tokens[:, :context_length],
            next_tokens=next_tokens[:, :context_length],
            features=features[:, :context_length].to(dtype),
        )
    )
    training_logits = _unrolled_logits(setup, head, next_tokens, features, first_column, levels)

    difference = 0.0
    for level, logits in enumerate(training_logits):
        if level > 0:  # The draft is a chain, so each level has one node, whose parent is node 0.
            parents = torch.zeros_like(next_tokens[:, :1])
            drafting.descend(parents, next_tokens[:, first_column + level, None])
        level_difference = _largest_difference(logits, drafting.guess(), setup.vocabulary.ids)
        difference = max(difference, level_difference)

    tolerance = _tolerance(setup.models.placement)
    detail = (
        f"training and decoding log-probabilities differ by {difference:.1e} over {levels} levels"
    )
    return Finding("agreement", "ok" if difference < tolerance else "FAIL", detail)


def _tolerance(placement: Placement) -> float:
    """Return the largest difference that rounding can explain.

    It must be tight. An untrained head hardly uses its inputs, so even a head that reads the wrong
    features changes its log-probabilities by only about 0.01.
    """
    if placement.dtype.itemsize <= 2:
        return _HALF_PRECISION_TOLERANCE
    if placement.is_quantized or not placement.hardware.has_full_float32:
        return _REDUCED_FLOAT32_TOLERANCE
    return _FLOAT32_TOLERANCE


def _start_drafting_from_files(setup: Setup, head: Head, capacity: int) -> Drafting:
    """Save `head`, load it as decoding would, and start a batch of one row."""
    with tempfile.TemporaryDirectory() as folder:
        setup.save(Path(folder), head, "float32")
        stored_head = open_head(setup.models, folder, kind=setup.kind.name)
        drafter = load_head(setup.models, stored_head, precision="none")  # It is not quantized.
        return drafter.start(1, capacity)


def _unrolled_logits(
    setup: Setup, head: Head, next_tokens: Tensor, features: Tensor, first_column: int, levels: int
) -> list[Tensor]:
    """Return training's logits [draft vocab] at each level of the draft from `first_column`.

    A column is a position in `next_tokens`. In training, a draft reads the text's own tokens, so it
    moves one column to the right with each level.
    """
    models = setup.models
    head = with_scales_folded_in(setup.kind, head).float().to(features.device)
    # Some heads add extra tokens to their input, such as a mask token. This call lets such a head
    # look up the extra tokens' embeddings.
    head.read_embeddings(models.embeddings().__getitem__)
    embeddings = models.embeddings()[next_tokens.cpu()].to(features)

    output_layers: list[Layer] = list(head.output_layers())
    state_dtype = torch.float32
    if not output_layers:  # The head borrows the target's output layer, with no extra quantizing.
        output_layers = [models.draft_lm_head(setup.vocabulary.ids, precision="none")]
        state_dtype = models.placement.dtype
    bias_matrix = head.bias_weight()

    logits_by_level = []
    for level, readouts in enumerate(head.unroll(next_tokens, embeddings, features, levels)):
        readout = readouts[0, first_column + level]
        # `readout` is the head's output vector. If the head has a logit bias, the vector's last
        # numbers are multiplied by `bias_matrix`. The rest goes to the output layer.
        state_width = len(readout) if bias_matrix is None else len(readout) - bias_matrix.shape[1]
        state = readout[:state_width].to(state_dtype)
        logits = of_level(output_layers, level)(state).float()
        if bias_matrix is not None:
            logits = logits + bias_matrix @ readout[state_width:].float()
        logits_by_level.append(logits)
    return logits_by_level


def _largest_difference(logits: Tensor, guess: Guess, draft_vocabulary: Tensor) -> float:
    """Return how far the training `logits` are from a drafter's `guess`, on its best tokens.

    The two may differ by a constant, because a drafter may normalize over other tokens. So each
    token is compared by its distance from the best token.
    """
    log_probabilities = guess.log_probabilities.flatten()
    best = log_probabilities.topk(min(_COMPARED_TOKENS, len(log_probabilities)))
    draft_ids = best.indices
    if guess.tokens is not None:
        target_ids = guess.tokens.flatten()[best.indices]
        draft_ids = torch.searchsorted(draft_vocabulary.to(target_ids.device), target_ids)

    offsets = logits[draft_ids] - best.values
    return float((offsets - offsets[0]).abs().nan_to_num(torch.inf).max())
