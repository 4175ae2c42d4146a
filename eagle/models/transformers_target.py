"""A causal language model that transformers' own code runs."""

from typing import Any

from eagle.errors import Unsupported, on_out_of_memory, require
from eagle.models.fast_paths import speed_up
from eagle.models.files import TargetFiles
from eagle.models.hf.architecture import own_rope, shape_of
from eagle.models.hf.packing import load_packed
from eagle.models.hf.probe import AnyHfDecoder, probed_decoder
from eagle.models.hf.tuned_decoder import TunedDecoder
from eagle.models.stored import LESS_MEMORY, StoredTarget, Templates
from eagle.models.target import Loaded
from eagle.nn.linear import kernels_in
from eagle.nn.weights import Placement


class TransformersTarget(StoredTarget):
    is_probed = is_tuned = True

    def __init__(self, files: TargetFiles, templates: Templates) -> None:
        super().__init__(files, shape_of(files), templates)

    def load(self, placement: Placement) -> AnyHfDecoder:
        with on_out_of_memory(LESS_MEMORY):
            decoder = self._load_packed(placement) if placement.compiles else self._load(placement)
            decoder.step_downs.extend(self.files.step_downs)
            if isinstance(decoder, TunedDecoder):
                speed_up(decoder, placement)
            return decoder

    def fast_paths(self, loaded: Loaded) -> list[str]:
        return kernels_in(loaded().model) + getattr(loaded(), "fast_paths", [])

    @property
    def rope_parameters(self) -> dict[str, Any]:
        return own_rope(self.files) or self.shape.rope.parameters

    def _load(self, placement: Placement) -> AnyHfDecoder:
        model = self.load_hf_model(placement.device, placement.dtype, placement.device_map)
        return probed_decoder(model, self.shape.rope.positions, self.name)

    def _load_packed(self, placement: Placement) -> AnyHfDecoder:
        """Load the model for the CPU's kernels, or step down as far as it needs."""
        is_quantized = placement.precision != "none"
        decoder = None
        try:
            model = load_packed(self.files, placement)
            positions = self.shape.rope.positions
            decoder = probed_decoder(model, positions, self.name, is_quantized=is_quantized)
            if isinstance(decoder, TunedDecoder):
                decoder.fuse()
            return decoder
        except Unsupported as error:
            require(not is_quantized, f"{self.name} cannot be quantized, because {error}")
            cause = str(error)
        if decoder is not None:
            decoder.step_downs.add("fused layers", cause)
            return decoder
        model = None  # The packed weights must be freed before the plain ones load.
        decoder = self._load(placement)
        decoder.step_downs.add("packed layers", cause)
        return decoder
