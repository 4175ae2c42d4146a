"""Check that the vLLM server which supplies the features runs the right model and taps.

The taps are the target's layers whose hidden states the server returns. vLLM's reply does not say
which model or layers its states come from. Training on the wrong ones would raise no error, but
would give a useless head.
"""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from eagle.backends.devices import hardware_of
from eagle.core.tensors import FEATURE_TOLERANCE, relative_errors
from eagle.models.hosted.checks import MIN_AGREEMENT, count_best_tokens
from eagle.models.outer import OuterTarget
from eagle.remote.vllm import TAPS_SETTING
from eagle.train.checks.findings import Finding
from eagle.train.checks.numbers import PROBE_TOKENS
from eagle.train.data.corpus import Sample
from eagle.train.data.served_features import ServedFeatures
from eagle.train.setup import Setup
from eagle.train.teacher import Teacher
from eagle.utils.progress import stage

_NUM_PREFIXES = 8  # The server's greedy token is compared after this many prefixes of one text.

_CPU = torch.device("cpu")


def check_server(setup: Setup, *, compares: bool = True) -> Iterator[Finding]:
    """Connect to the server of features, if the run has one, and check its model and its taps.

    Every rank must run this in order to connect. The checks run only if `compares` is set, and one
    rank is enough for them.
    """
    source = setup.features
    if not isinstance(source, ServedFeatures):
        return
    probe = setup.training[0].truncated(PROBE_TOKENS)
    with stage(f"contacting {source.server.url}"):
        features = source.probe(probe).features
    if compares:
        yield _check_model(setup, source, probe)
        yield _check_taps(cast(OuterTarget, setup.target), source, probe, features)


def _check_model(setup: Setup, source: ServedFeatures, probe: Sample) -> Finding:
    """Check that the server runs our target, by predicting the server's greedy tokens.

    Our copy of the target's final norm and output layer is applied to the server's last tap. The
    resulting top tokens should match the tokens that the server chose.
    """
    stride = max(1, len(probe.tokens) // _NUM_PREFIXES)
    prefix_lengths = range(len(probe.tokens), 0, -stride)[:_NUM_PREFIXES]
    replies = [source.fetch(probe.truncated(length)) for length in prefix_lengths]
    replies = [reply for reply in replies if reply.greedy_token is not None]
    if not replies:
        return Finding("server", "warn", "it gives no token_ids, so its model was not compared")

    teacher = Teacher.of(setup.models).to(torch.float32)
    hidden_size = teacher.weight.shape[1]
    last_states = torch.stack([reply.features[-1, -hidden_size:] for reply in replies])
    served_tokens = [cast(int, reply.greedy_token) for reply in replies]
    num_agreeing = count_best_tokens(teacher(last_states.float()), served_tokens)

    detail = (
        f"its last tap gives {num_agreeing} of its {len(replies)} greedy tokens with our output "
        "layer"
    )
    if num_agreeing >= MIN_AGREEMENT * len(replies):
        return Finding("server", "ok", detail)
    cause = f"it does not run {setup.target.name}, or its last tap is not {source.layers[-1]}"
    return Finding("server", "FAIL", f"{detail}; {cause}")


def _check_taps(
    target: OuterTarget, source: ServedFeatures, probe: Sample, features: Tensor
) -> Finding:
    """Check that the server returns the hidden states of the layers that training needs.

    If the target can run here, the server's states are compared with the target's. Otherwise the
    server is asked for its config.
    """
    fix = f"serve {target.name} with {TAPS_SETTING} {source.layers}"
    taps: list[int] | None
    if _can_run_here(target):
        taps, error = _nearest_layers(target, probe, features.chunk(len(source.layers), 1))
        if error > FEATURE_TOLERANCE:
            return Finding("taps", "FAIL", f"the server's states are {error:.0%} off ours; {fix}")
        evidence = f"the server's states are within {error:.1e} of transformers'"
    else:
        taps = source.server.stated_taps()
        if not taps:
            cause = "the target's layers cannot run here, and the server does not state its config"
            return Finding("taps", "warn", f"only their number was checked, because {cause}; {fix}")
        evidence = f"the server says that its taps are {taps}"

    if taps == source.layers:
        return Finding("taps", "ok", evidence)
    return Finding("taps", "FAIL", f"the server's taps are {taps}; {fix}")


def _can_run_here(target: OuterTarget) -> bool:
    """Say whether all of the target's weights are here, unquantized, and fit in half the memory."""
    num_parameters = sum(parameter.numel() for parameter in target.model.parameters())
    weight_bytes = num_parameters * target.stored_dtype.itemsize
    fits = 2 * weight_bytes < hardware_of(_CPU).available_memory()
    return target.is_whole and not target.files.quantization and fits


@torch.no_grad()
def _nearest_layers(
    target: OuterTarget, probe: Sample, served_taps: tuple[Tensor, ...]
) -> tuple[list[int], float]:
    """Match each served tap [tokens, hidden] to the nearest of transformers' hidden states.

    Return the layer of each match, and the relative error of the worst match.
    """
    with stage("running the target in transformers"):
        model = target.load_hf_model(_CPU, target.stored_dtype)
        layer_states = model(probe.tokens[None], output_hidden_states=True).hidden_states

    errors_by_tap = [
        torch.cat([relative_errors(tap, states[0], num_states=1) for states in layer_states])
        for tap in served_taps
    ]
    errors = torch.stack(errors_by_tap)  # [taps, layers]
    return errors.argmin(1).tolist(), float(errors.amin(1).max())
