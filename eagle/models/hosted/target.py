"""The part of a hosted target that is on this machine."""

from functools import cached_property

from eagle.errors import require, some_of
from eagle.models.files import TargetFiles
from eagle.models.outer import OuterTarget, is_outer
from eagle.models.stored import PromptOptions
from eagle.nn.checkpoint import fingerprint_of
from eagle.options import HostOptions, TargetOptions, flag

# These options say how to run the target's layers, which is up to the server.
_LOCAL_OPTIONS = ("quantize", "cache_dtype", "device_map", "processor_kwargs", "task", "language")


def refuse_local_options(options: TargetOptions) -> None:
    defaults = TargetOptions()
    given = [
        flag(name) for name in _LOCAL_OPTIONS if getattr(options, name) != getattr(defaults, name)
    ]
    require(not given, f"--server runs the target, so {some_of(given)} cannot be used with it")


class HostedTarget(OuterTarget):
    """A causal model whose layers run on the server that `host_options` name."""

    advice_without_layers = "--server can only evaluate, replay, sweep, tune, and examine a head"

    def __init__(
        self, files: TargetFiles, prompt_options: PromptOptions, host_options: HostOptions
    ) -> None:
        super().__init__(files, prompt_options)
        require(
            self.has_weights,
            f"{self.name} has no weights, and --server needs its embeddings, its final norm and "
            "its output layer here",
        )
        self.host_options = host_options

    @cached_property
    def identity(self) -> dict[str, str]:
        """The usual hashes, but only a quick one of the weights, since most may not be here."""
        checkpoint = self.files.checkpoint
        outer_names = sorted(filter(is_outer, checkpoint.shapes))
        first_rows = ((name, checkpoint.read(name, rows=1)) for name in outer_names)
        return {"target_outer_weights": fingerprint_of(first_rows), **self._settings_identity}
