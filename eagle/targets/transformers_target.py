"""A causal language model that transformers' own code runs."""

import logging
from typing import Any

from eagle.errors import Unsupported, on_out_of_memory, require
from eagle.nn.linear import kernels_in
from eagle.nn.weights import Placement
from eagle.targets.fast_paths import speed_up
from eagle.targets.files import TargetFiles
from eagle.targets.hf.architecture import own_rope, shape_of
from eagle.targets.hf.packing import load_packed
from eagle.targets.hf.probe import AnyHfDecoder, probed_decoder
from eagle.targets.hf.tuned_decoder import TunedDecoder
from eagle.targets.stored import LESS_MEMORY, StoredTarget, Templates
from eagle.targets.target import Loaded


class TransformersTarget(StoredTarget):
    is_probed = is_tuned = True

    def __init__(self, files: TargetFiles, templates: Templates) -> None:
        super().__init__(files, shape_of(files), templates)

    def load(self, placement: Placement) -> AnyHfDecoder:
        with on_out_of_memory(LESS_MEMORY):
            decoder = self._packed(placement) if placement.compiles else None
            if decoder is None:
                model = self.load_hf_model(placement.device, placement.dtype, placement.device_map)
                decoder = probed_decoder(model, self.shape.rope.positions, self.name)
            if isinstance(decoder, TunedDecoder):
                speed_up(decoder, placement)
            return decoder

    def fast_paths(self, loaded: Loaded) -> list[str]:
        return kernels_in(loaded().model) + getattr(loaded(), "fast_paths", [])

    @property
    def rope_parameters(self) -> dict[str, Any]:
        return own_rope(self.files) or self.shape.rope.parameters

    def _packed(self, placement: Placement) -> AnyHfDecoder | None:
        """Return None if the model cannot run with packed layers."""
        decoder, is_quantized = None, placement.precision != "none"
        try:
            model, positions = load_packed(self.files, placement), self.shape.rope.positions
            decoder = probed_decoder(model, positions, self.name, is_quantized=is_quantized)
            if isinstance(decoder, TunedDecoder):
                decoder.fuse()
        except Unsupported as cause:
            require(not is_quantized, f"{self.name} cannot be quantized, because {cause}")
            lacking = "fused layers" if decoder else "packed layers"
            logging.getLogger(__name__).info("%s runs without %s: %s", self.name, lacking, cause)
        return decoder
