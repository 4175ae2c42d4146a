"""Check that a server of features runs the same model and the same taps as the training run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from eagle.errors import ServerError
from eagle.models.devices import memory_of
from eagle.models.outer import OuterTarget
from eagle.train.checks import Finding, start_of
from eagle.train.data.corpus import Sample
from eagle.train.data.features import SAME, relative_errors
from eagle.train.setup import Setup
from eagle.train.teacher import Teacher

if TYPE_CHECKING:
    from eagle.train.data.served_features import ServedFeatures

_PROBES = 8  # The server's greedy token is compared after this many starts of one text.
_TIE = 0.1  # A token ties with the best one if its logit is within this many deviations of it.
_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


def check_server(setup: Setup, *, compares: bool = True) -> Iterator[Finding]:
    """Every rank must run this, but only one needs to compare."""
    if setup.options.source.features != "server" or setup.corpus[0].file:
        return
    server, probe = cast("ServedFeatures", setup.features), start_of(setup.training[0])
    features = server.probe(probe).features
    if compares:
        yield _check_model(setup, server, probe)
        yield _check_taps(cast(OuterTarget, setup.target), server, probe, features)


def _check_model(setup: Setup, server: "ServedFeatures", probe: Sample) -> Finding:
    """Our last norm and output layer must turn the server's last tap into its own tokens."""
    step = max(1, len(probe.tokens) // _PROBES)
    starts = [start_of(probe, n) for n in range(len(probe.tokens), 0, -step)[:_PROBES]]
    served = [each for each in map(server.fetch, starts) if each.token is not None]
    if not served:
        return Finding("server", "warn", "it gives no token_ids, so its model was not compared")
    teacher = Teacher.of(setup.models).to(torch.float32)
    logits = teacher(
        torch.stack([s.features[-1, -teacher.weight.shape[1] :] for s in served]).float()
    )
    tokens = torch.tensor([each.token for each in served]).clamp(0, logits.shape[1] - 1)
    gaps = (logits.amax(1) - logits.gather(1, tokens[:, None])[:, 0]) / logits.std(1)
    agreed = int((gaps <= _TIE).sum())
    detail = f"its last tap gives {agreed} of its {len(served)} greedy tokens with our output layer"
    if 4 * agreed >= 3 * len(served):  # The server may apply a checkpoint's repetition penalty.
        return Finding("server", "ok", detail)
    cause = f"it does not run {setup.target.name}, or its last tap is not {server.layers[-1]}"
    return Finding("server", "FAIL", f"{detail}; {cause}")


def _check_taps(
    target: OuterTarget, server: "ServedFeatures", probe: Sample, features: Tensor
) -> Finding:
    fix = f"serve {target.name} with {_TAPS_KEY} {server.layers}"
    size = sum(each.numel() for each in target.model.parameters()) * target.stored_dtype.itemsize
    cpu = torch.device("cpu")
    if target.is_whole and not target.files.quantization and 2 * size < memory_of(cpu):
        with torch.no_grad():
            model = target.load_hf_model(cpu, target.stored_dtype)
            states = model(probe.tokens[None], output_hidden_states=True).hidden_states
        taps = features.chunk(len(server.layers), 1)
        errors = torch.stack(
            [torch.cat([relative_errors(t, s[0], 1) for s in states]) for t in taps]
        )
        nearest, error = errors.argmin(1).tolist(), float(errors.amin(1).max())
        if error > SAME:
            return Finding("taps", "FAIL", f"the server's states are {error:.0%} off ours; {fix}")
        found, detail = nearest, f"the server's states are within {error:.1e} of transformers'"
    elif stated := _stated_taps(server):
        found, detail = stated, f"the server says that its taps are {stated}"
    else:
        cause = "the target's layers cannot run here, and the server does not state its config"
        return Finding("taps", "warn", f"only their number was checked, because {cause}; {fix}")
    if found == server.layers:
        return Finding("taps", "ok", detail)
    return Finding("taps", "FAIL", f"the server's taps are {found}; {fix}")


def _stated_taps(server: "ServedFeatures") -> Any:
    """vLLM has this route only in its development mode."""
    from pydantic import RootModel

    from eagle.train.client import Fault

    try:
        pending = [server.client.call("/server_info?config_format=json", RootModel[Any]).root]
    except (ServerError, Fault):
        return None
    while pending:
        value = pending.pop()
        if isinstance(value, dict) and value.get(_TAPS_KEY):
            return value[_TAPS_KEY]
        pending += value.values() if isinstance(value, dict) else ()
    return None
