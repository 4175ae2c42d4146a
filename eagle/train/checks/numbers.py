"""The checks that run the target and the head, on the start of one conversation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from eagle.core.tensors import FEATURE_TOLERANCE, relative_errors
from eagle.heads.base import Head
from eagle.train.checks.agreement import check_agreement
from eagle.train.checks.findings import Finding
from eagle.train.data.corpus import Sample
from eagle.train.data.features import CachedFeatures
from eagle.train.losses import total_variation
from eagle.train.setup import Setup
from eagle.train.teacher import Teacher
from eagle.utils.progress import stage

PROBE_TOKENS = 48  # The checks read this many tokens of the first conversation.
# The distribution that `Teacher` rebuilds may be this far from the target's, in total variation.
_MAX_TEACHER_DISTANCE = 0.1


def check_numbers(setup: Setup, head: Head) -> Iterator[Finding]:
    """Check the features, the target's logits that are rebuilt from them, and the head.

    The head must compute the same in training as in decoding.
    """
    sample = setup.training[0]
    probe = sample.with_text_tokens(PROBE_TOKENS)
    features = setup.features.read(sample)[: len(probe.tokens)]
    largest = float(features.abs().max())  # `read` has already refused values that are not finite.
    yield Finding("features", "ok", f"finite, and up to {largest:.3g}, in {sample.location}")

    # Features from disk are compared with freshly computed features. That is impossible with
    # --features server, because this process then does not load the target's layers.
    is_cached = isinstance(setup.features, CachedFeatures) and sample in setup.features.shards
    is_from_disk = is_cached or sample.feature_file is not None
    if is_from_disk and setup.options.source.features != "server":
        recomputed = setup.online_features.read(probe)
        yield from _compare_features(setup, features, recomputed, reference_name="the target's")

    # Unlike this package's layers, a transformers model may change its logits in some way that
    # training does not reproduce. Checking that needs the whole target in this process.
    runs_in_transformers = not setup.target.uses_own_layers
    if runs_in_transformers and setup.options.runs_target:
        yield _check_rebuilt_logits(setup, probe)

    with stage("comparing the head in training and in decoding"):
        agreement = check_agreement(
            setup, head, probe.without_images(), features[probe.text_positions]
        )
    yield agreement


@torch.no_grad()
def check_against_transformers(setup: Setup) -> Iterator[Finding]:
    """Compare the features from our own decoder with those from transformers' model.

    This loads the target a second time, so only `eagle check` runs it.
    """
    placement = setup.models.placement
    already_uses_transformers = not setup.target.uses_own_layers
    is_quantized = placement.precision != "none"  # Quantizing is expected to change the features.
    if already_uses_transformers or is_quantized:
        return

    probe = setup.training[0].truncated(PROBE_TOKENS)
    with stage("running the target in transformers"):
        model = setup.target.load_hf_model(placement.device, placement.dtype)
        output = model(probe.tokens[None].to(placement.device), output_hidden_states=True)
    states = [output.hidden_states[layer][0].float() for layer in (*setup.taps, -1)]

    features = setup.online_features.read(probe)
    yield from _compare_features(
        setup, features, torch.cat(states, -1), reference_name="transformers'"
    )


def _compare_features(
    setup: Setup, features: Tensor, reference: Tensor, reference_name: str
) -> Iterator[Finding]:
    """Yield a finding for each of the target's hidden states in `features` [tokens, width].

    Those are the inputs of the layers `setup.taps`, and then the last hidden state.
    """
    errors = relative_errors(features, reference, num_states=len(setup.taps) + 1)
    *tap_errors, last_error = errors.tolist()
    for layer, error in zip(setup.taps, tap_errors, strict=True):
        yield _judge_error("taps", f"the input of layer {layer}", error, reference_name)
    yield _judge_error("norm", "the last state, after the final norm,", last_error, reference_name)


def _judge_error(name: str, subject: str, error: float, reference_name: str) -> Finding:
    if error <= FEATURE_TOLERANCE:
        return Finding(name, "ok", f"{subject} is within {error:.1e} of {reference_name}")
    cause = "features from another model, another layer, or the wrong side of the norm"
    return Finding(name, "FAIL", f"{subject} is {error:.0%} off {reference_name}: {cause}")


@torch.no_grad()
def _check_rebuilt_logits(setup: Setup, probe: Sample) -> Finding:
    """Compare the target's next-token distribution with the distribution that `Teacher` rebuilds.

    A transformers model may change its logits in some way that `Teacher` does not reproduce.
    """
    output = setup.online_features.run_target(probe, taps=())
    teacher = Teacher.of(setup.models).to(output.features.device)
    rebuilt_logits = teacher(output.features[:, -1:])
    # A model may forbid some tokens by setting their logits to -inf. That is no fault of `Teacher`,
    # so the same tokens are masked here.
    rebuilt_logits = rebuilt_logits.masked_fill(output.logits.isneginf(), -torch.inf)

    distance = float(total_variation(rebuilt_logits.float(), output.logits.float()).sum())
    detail = f"the distribution rebuilt from a feature is within {distance:.1e} of the target's"
    return Finding("teacher", "ok" if distance <= _MAX_TEACHER_DISTANCE else "warn", detail)
