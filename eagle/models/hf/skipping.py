"""Leave some decoder layers out of a transformers model's forward pass, for a drafter.

A skipped layer returns its input. `mixers.py` numbers a pass's attentions, convolutions and scans
in the order in which they run, and finds their cache by those numbers. So a skipped layer must also
use up the numbers that it would have taken. One trial pass shows what those are.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from eagle.errors import EagleError
from eagle.models.hf.mixers import Mixers, Override, current_pass, overridden
from eagle.models.hf.model import HfModel


class _Footprint(NamedTuple):
    """What a pass has done by the time one layer returns."""

    attentions: int
    convolutions: int
    scans: int
    extra_results: int | None
    """The number of results after the hidden state, or None if the layer returns no tuple."""


class LayerSkipper:
    """Knows a model's decoder layers, and can replace any of them with the identity."""

    def __init__(self, hf: HfModel, mixers: Mixers) -> None:
        self._layers = _decoder_layers(hf)
        self._footprints: dict[int, _Footprint] = {}
        with ExitStack() as hooks:
            for index, layer in enumerate(self._layers):
                hooks.enter_context(layer.register_forward_hook(partial(self._note, index)))
            mixers.survey(hf.device)

    @contextmanager
    def skipping(self, skipped: Collection[int]) -> Iterator[None]:
        """Within this context, the layers `skipped` do nothing."""
        overrides = [
            Override(self._layers[index], "forward", _identity(self._footprints[index]))
            for index in skipped
        ]
        try:
            with overridden(overrides):
                yield
        except (KeyError, AttributeError, TypeError) as error:
            if not skipped:
                raise
            raise EagleError(
                f"the target cannot skip the layers {sorted(skipped)}, because a later layer needs "
                f"more from one of them than its hidden state, such as its keys ({error!r})"
            ) from error

    def _note(self, index: int, layer: nn.Module, arguments: object, result: object) -> None:
        this_pass = current_pass()
        self._footprints[index] = _Footprint(
            attentions=len(this_pass.mix.attentions),
            convolutions=this_pass.convolutions,
            scans=this_pass.scans,
            extra_results=len(result) - 1 if isinstance(result, tuple) else None,
        )


def _identity(footprint: _Footprint) -> Callable[..., Any]:
    """Return a `forward` that only brings the pass to where the real layer would have left it."""

    def forward(hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        this_pass = current_pass()
        nothing = torch.empty(0)
        while len(this_pass.keys_and_values) < footprint.attentions:
            this_pass.keys_and_values.append((nothing, nothing))
        this_pass.convolutions = footprint.convolutions
        this_pass.scans = footprint.scans

        if footprint.extra_results is None:
            return hidden_states
        return hidden_states, *[None] * footprint.extra_results

    return forward


def _decoder_layers(hf: HfModel) -> nn.ModuleList:
    """Return the first list in the model's text decoder that has a module for each layer."""
    for module in hf.model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == hf.config.num_hidden_layers:
            return module
    raise EagleError(f"{hf.name} keeps its layers in no single list, so none can be skipped")
