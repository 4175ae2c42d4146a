"""The loader of `--drafter self`, which hands the drafter --skip-layers and records its choice."""

from typing import Any

from eagle.core.drafter import Drafter
from eagle.drafters.loader import DrafterLoader, draft_context
from eagle.drafters.self_speculation import SelfDrafter
from eagle.drafters.target import tuned_decoder_of
from eagle.errors import require
from eagle.models.loaded import Models
from eagle.options import DraftOptions
from eagle.utils.progress import stage


class SelfLoader(DrafterLoader):
    reads = ("skip_layers",)

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        super().__init__(name, models, options)
        layers = models.target.shape.layers
        require(
            set(options.skip_layers) < set(range(layers)),
            f"--skip-layers must be from 0 to {layers - 1}, and leave at least one layer",
        )
        self._skip_layers = options.skip_layers

    @property
    def record(self) -> dict[str, Any]:
        """The layers that are skipped. If the user gave none, reading this runs the search."""
        if self._skip_layers:
            return {"skip_layers": sorted(set(self._skip_layers))}
        assert isinstance(self.drafter, SelfDrafter)
        return {"skip_layers": self.drafter.skip_layers}

    def load(self) -> Drafter:
        tuned_decoder_of(self._models)  # This refuses a target that a drafter cannot run.
        with stage("choosing the layers to skip"):
            return SelfDrafter(draft_context(self._models, drafter_path=None), self._skip_layers)
