"""A causal language model that transformers' own code runs."""

from typing import Any

from eagle.errors import Unsupported, on_out_of_memory
from eagle.nn.architecture import parse_architecture
from eagle.nn.weights import Placement
from eagle.targets.files import TargetFiles
from eagle.targets.hf.architecture import describe, empty_model, rope_of
from eagle.targets.hf.probe import AnyHfDecoder, probed_decoder
from eagle.targets.stored import LESS_MEMORY, StoredTarget, Templates


class TransformersTarget(StoredTarget):
    is_probed = True

    def __init__(self, files: TargetFiles, templates: Templates) -> None:
        try:  # A family that the fast decoder knows has one description on both back ends.
            shape = parse_architecture(files.config, files.name)
        except Unsupported:
            shape = describe(empty_model(files), files.name)
        super().__init__(files, shape, templates)

    def load(self, placement: Placement) -> AnyHfDecoder:
        with on_out_of_memory(LESS_MEMORY):
            model = self.load_hf_model(placement.device, placement.dtype, placement.device_map)
            return probed_decoder(model, self.shape.rope.positions, self.name)

    @property
    def rope_parameters(self) -> dict[str, Any]:
        own = rope_of(self.files.transformers_config().get_text_config())
        return own or self.shape.rope.parameters
