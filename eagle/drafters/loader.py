"""Open a drafter: check it against the target now, and load its weights when they are needed."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from eagle import registry
from eagle.core.drafter import Drafter
from eagle.core.learning import Learner
from eagle.drafters.checked import CheckedDrafter
from eagle.errors import require
from eagle.models.devices import quantizing_obstacle
from eagle.models.loaded import Models
from eagle.models.target import Target
from eagle.options import MAX_LEVELS, DraftOptions, Precision

FASTEST: Any = "fastest"  # --quantize-drafter auto becomes this under a tree that follows timings.


@dataclass(frozen=True, kw_only=True)
class DraftContext:
    """What the constructor of a drafter is given, if it takes a positional argument."""

    vocab_size: int  # The number of the target's logits.
    hidden_size: int
    device: torch.device
    dtype: torch.dtype
    base_model_path: str
    drafter_path: str | None  # The value of --drafter-path, for the drafter to use as it likes.


class DrafterLoader(ABC):
    """Methods that name the same drafter share one loader, and so one copy of its weights."""

    reads: ClassVar[tuple[str, ...]] = ()  # The options that say where its files are.
    quantizes: ClassVar[bool] = False  # It has weights, which --quantize-drafter applies to.

    name: str  # As an answer file records it.
    vocab_size: int  # The number of tokens that it can draft.
    levels: int = MAX_LEVELS  # The most levels that it can draft.
    model: Target | None = None  # It is set for a draft model.
    # None leaves its weights exact, but rounds a head's copy of the target's output layer.
    precision: Precision | None = None
    learns: ClassVar[bool] = False  # It has a `learner`, so its rounds depend on earlier answers.
    is_shared: ClassVar[bool] = True  # If not, each method gets a loader of its own.
    # The longest text that a head with attention was trained on. It is None for other drafters.
    trained_length: int | None = None
    starts_empty = False  # Its learner may have no drafter in use, so lookup is added.

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        self.name, self.vocab_size = name, models.target.shape.vocab_size
        self._models, self._quantize = models, options.quantize_drafter

    @classmethod
    def open(cls, name: str, models: Models, options: DraftOptions) -> Self:
        key = cls, *cls._key(name, options), options.quantize_drafter if cls.quantizes else None
        loader = models.drafter_loaders.get(key)
        if loader is None or loader.is_stale or not cls.is_shared:
            loader = models.drafter_loaders[key] = cls(name, models, options)
        loader.key = key
        return loader

    key: Hashable = None

    @classmethod
    def claims(cls, options: DraftOptions) -> bool:
        """Say whether --ea-model-path holds this drafter, so that --drafter need not name it."""
        return False

    @property
    def record(self) -> dict[str, Any]:
        """Return what an answer file records about the drafter's files."""
        return {}

    @property
    def is_stale(self) -> bool:
        """Whether its files have been rewritten since it was opened."""
        return False

    @cached_property
    def drafter(self) -> Drafter:
        return self.load()

    @property
    def learner(self) -> Learner:
        raise NotImplementedError

    def resume(self, answer_file: Path) -> None:  # noqa: B027
        """A run goes on whose earlier answers are in this file."""

    @abstractmethod
    def load(self) -> Drafter: ...

    @classmethod
    def _key(cls, name: str, options: DraftOptions) -> tuple[Hashable, ...]:
        return tuple(registry.identity(getattr(options, option)) for option in cls.reads)

    def _choose_precision(self, fastest: Precision | None, *, is_tuned: bool = True) -> None:
        """A precision that was asked for must be possible. The fastest one need not be."""
        models, asked = self._models, self._quantize
        obstacle = quantizing_obstacle(
            replace(models.placement, device_map=None), models.options.kernels, is_tuned
        )
        if asked == FASTEST:
            self.precision = None if obstacle else fastest
        elif asked != "auto":
            require(asked == "none" or not obstacle, f"--quantize-drafter {asked} {obstacle}")
            self.precision = asked


class ClassLoader(DrafterLoader):
    """Loads a drafter that is an object, or a class that needs only a `DraftContext`."""

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        super().__init__(name, models, options)
        self._found, self._path = registry.find("drafter", name), options.drafter_path
        registry.check_interface("drafter", name, self._found, Drafter)
        self._is_built_in = registry.is_built_in("drafter", name)

    @property
    def record(self) -> dict[str, Any]:
        return {} if self._is_built_in else {"drafter_path": self._path}

    def load(self) -> Drafter:
        target, placement = self._models.target, self._models.draft_placement
        context = DraftContext(
            vocab_size=target.shape.vocab_size,
            hidden_size=target.shape.hidden_size,
            device=placement.device,
            dtype=placement.dtype,
            base_model_path=target.name,
            drafter_path=self._path,
        )
        arguments = [context] if self._takes_context() else []
        drafter = registry.build("drafter", self.name, Drafter, *arguments)
        if self._is_built_in:
            return drafter
        return CheckedDrafter(self.name, drafter, context.vocab_size, context.device)

    def _takes_context(self) -> bool:
        if not inspect.isclass(self._found):
            return False
        first = next(iter(inspect.signature(self._found).parameters.values()), None)
        written = registry.written_arguments("drafter", self.name)
        return bool(first and first.kind != first.KEYWORD_ONLY and first.name not in written)

    @classmethod
    def _key(cls, name: str, options: DraftOptions) -> tuple[Hashable, ...]:
        return str(name), id(registry.find("drafter", name)), options.drafter_path
