"""The base of the loaders, which turn a value of --drafter into a `Drafter` in two stages.

*Opening* reads only configs, and checks the drafter against the target. It is quick, so a wrong
option is refused before any weights are read. *Loading* reads the weights, and happens when an
engine first needs the drafter.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from eagle import registry
from eagle.core.drafter import Drafter
from eagle.core.learning import Learner
from eagle.drafters.checked import CheckedDrafter
from eagle.drafters.target import DraftTarget, tuned_decoder_of
from eagle.errors import EagleError, require
from eagle.heads.config import are_ascending_layers
from eagle.models.loaded import Models
from eagle.models.target import Target
from eagle.options import MAX_LEVELS, DraftOptions, Precision

# This value of --quantize-drafter means the fastest precision that the drafter and the machine
# allow. `--quantize-drafter auto` becomes this value if the tree is sized by measured times,
# because the drafts of such a run are not reproducible anyway.
FASTEST: Any = "fastest"


@dataclass(frozen=True, kw_only=True)
class DraftContext:
    """What a plug-in drafter can know of the target when it is constructed.

    A drafter receives the context if its constructor has a positional parameter:

    ```python
    class MyDrafter(Drafter):
        def __init__(self, context: DraftContext) -> None:
            self.vocab_size = context.vocab_size
    ```

    Any further parameters are the drafter's settings. The user gives them after the class name, as
    in `--drafter 'my_module:MyDrafter(order=3)'`.
    """

    vocab_size: int
    """The number of the target's logits. Every drafted token must be below this number."""
    hidden_size: int
    """The width of one of the target's hidden states."""
    device: torch.device
    """The device on which the drafter should keep its weights."""
    dtype: torch.dtype
    """The floating-point type in which the drafter should keep its weights."""
    base_model_path: str
    """The target's folder or Hub id, from which a drafter can load the tokenizer, for example."""
    drafter_path: str | None
    """The value of `--drafter-path`, for the drafter to use as it likes."""
    layers: int
    """The number of the target's layers. Each of the drafter's `taps` must be below it."""
    target: DraftTarget
    """The loaded target, whose layers, embeddings and output layer the drafter may run."""


def draft_context(models: Models, drafter_path: str | None) -> DraftContext:
    target = models.target
    placement = models.draft_placement
    return DraftContext(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        device=placement.device,
        dtype=placement.dtype,
        base_model_path=target.name,
        drafter_path=drafter_path,
        layers=target.shape.layers,
        target=DraftTarget(models),
    )


class DrafterLoader(ABC):
    """A drafter that has been opened and checked, and whose weights are loaded on first use.

    Get a loader from `open`, not from the constructor. All decoding methods that use the same
    drafter then share one loader, and so one copy of the weights.
    """

    reads: ClassVar[tuple[str, ...]] = ()
    """The names of the options that say which files the drafter is read from, and how."""
    quantizes: ClassVar[bool] = False
    """Whether the drafter has weights that --quantize-drafter applies to."""
    learns: ClassVar[bool] = False
    """Whether the drafter learns from finished answers. If so, the loader has a `learner`."""
    is_shared: ClassVar[bool] = True
    """Whether decoding methods may share the loader. If not, `open` always makes a new one."""

    name: str
    """The drafter's name, as an answer file records it."""
    key: Hashable = None
    """A value that is equal for loaders of the same drafter with the same options."""
    vocab_size: int
    """The number of different tokens that the drafter can propose."""
    levels: int = MAX_LEVELS
    """The depth of the deepest tree that the drafter can fill."""
    model: Target | None = None
    """The language model that drafts, or None for any other kind of drafter."""
    precision: Precision | None = None
    """The precision to which the drafter's weights are quantized.

    Both None and "none" leave the drafter's own weights unquantized. They differ for a head that
    borrows the target's output layer: with None, its copy of that layer may still be quantized.
    """
    trained_length: int | None = None
    """The longest text that a head with attention was trained on, or None for other drafters."""
    starts_empty = False
    """Whether the drafter may be unable to draft until it has learned from some answers.

    If so, the lookup drafter is added, so that there are drafts from the start.
    """

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        self.name = name
        self.vocab_size = models.target.vocab_size
        self._models = models
        self._requested_precision = options.quantize_drafter

    @classmethod
    def open(cls, name: str, models: Models, options: DraftOptions) -> Self:
        """Return a loader for these options. One that `models` holds is reused if it is current."""
        precision = options.quantize_drafter if cls.quantizes else None
        key = (cls, *cls._key(name, options), precision)

        loader = models.drafter_loaders.get(key)
        if loader is None or loader.is_stale or not cls.is_shared:
            loader = cls(name, models, options)
            loader.key = key
            models.drafter_loaders[key] = loader
        return loader

    @classmethod
    def claims(cls, options: DraftOptions) -> bool:
        """Return whether the files at --ea-model-path are of this loader's kind.

        If they are, this loader is chosen even though --drafter does not name it.
        """
        return False

    @property
    def record(self) -> dict[str, Any]:
        """The fields that identify the drafter's files in an answer file."""
        return {}

    @property
    def is_stale(self) -> bool:
        """Whether the drafter's files have been rewritten since it was opened."""
        return False

    @cached_property
    def drafter(self) -> Drafter:
        """The drafter, which is loaded when this property is first read."""
        return self.load()

    @property
    def learner(self) -> Learner:
        """The object that learns from finished answers. It exists only if `learns` is true."""
        raise NotImplementedError

    def resume(self, answer_file: Path) -> None:  # noqa: B027
        """Give the drafter an interrupted run's answers, if the drafter learns from answers."""

    @abstractmethod
    def load(self) -> Drafter:
        """Read the weights, and return a new drafter."""

    @classmethod
    def _key(cls, name: str, options: DraftOptions) -> tuple[Hashable, ...]:
        """Return the values that must be equal for two decoding methods to share a loader."""
        return tuple(registry.identity(getattr(options, option)) for option in cls.reads)

    def _choose_precision(self, fastest: Precision | None, *, is_tuned: bool = True) -> None:
        """Set `precision` from --quantize-drafter, given this drafter's `fastest` precision.

        `is_tuned` says whether the drafter can run on this project's own kernels. If the drafter
        cannot be quantized, a precision that the user named is an error, whereas `FASTEST` just
        leaves it unquantized. With "auto", `precision` stays None, which also means unquantized.
        """
        # --device-map would rule out quantizing, but it splits only the target, not the drafter.
        placement = replace(self._models.placement, device_map=None)
        obstacle = placement.quantizing_obstacle(is_tuned=is_tuned)

        requested = self._requested_precision
        if requested == FASTEST:
            self.precision = None if obstacle else fastest
        elif requested != "auto":
            if obstacle and requested != "none":
                raise EagleError(f"--quantize-drafter {requested} {obstacle}")
            self.precision = requested


class ClassLoader(DrafterLoader):
    """The loader of a drafter that is a class or an object, such as lookup or a plug-in."""

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        super().__init__(name, models, options)
        self._class_or_object = registry.find("drafter", name)
        registry.check_interface("drafter", name, self._class_or_object, Drafter)
        self._is_built_in = registry.is_built_in("drafter", name)
        self._drafter_path = options.drafter_path

    @property
    def record(self) -> dict[str, Any]:
        """The fields that identify a plug-in's files in a run's answer file."""
        return {} if self._is_built_in else {"drafter_path": self._drafter_path}

    def load(self) -> Drafter:
        context = draft_context(self._models, self._drafter_path)
        if self._takes_context():
            drafter = registry.build("drafter", self.name, Drafter, context)
        else:
            drafter = registry.build("drafter", self.name, Drafter)

        if self._is_built_in:
            return drafter
        if drafter.runs_target:
            tuned_decoder_of(self._models)  # This refuses a target that a drafter cannot run.
        _check_taps(self.name, drafter.taps, context.layers)
        return CheckedDrafter(self.name, drafter, context.vocab_size, context.device)

    def _takes_context(self) -> bool:
        """Return whether the drafter's constructor should be passed a `DraftContext`.

        It should if its first parameter is positional, unless --drafter already gives that
        parameter a value, as `my_module:MyDrafter(order=3)` does for `order`.
        """
        if not inspect.isclass(self._class_or_object):
            return False
        parameters = list(inspect.signature(self._class_or_object).parameters.values())
        if not parameters:
            return False

        first = parameters[0]
        is_filled = first.name in registry.written_arguments("drafter", self.name)
        return first.kind != inspect.Parameter.KEYWORD_ONLY and not is_filled

    @classmethod
    def _key(cls, name: str, options: DraftOptions) -> tuple[Hashable, ...]:
        # Two objects of one class have the same name, so the key also holds the object's identity.
        return str(name), id(registry.find("drafter", name)), options.drafter_path


def _check_taps(name: str, taps: Sequence[int], layers: int) -> None:
    """Raise an error unless a plug-in drafter's `taps` are distinct, ascending layers."""
    require(
        are_ascending_layers(taps, layers),
        f"{name}: its taps {list(taps)} must be ascending layers from 0 to {layers - 1}; "
        "`DraftContext.layers` gives the number of the target's layers",
    )
