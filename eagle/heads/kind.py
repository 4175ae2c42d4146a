"""A kind of head, as --head names it, and the config that a plug-in adds to its base class's."""

import json
from dataclasses import MISSING, dataclass, fields
from inspect import get_annotations
from typing import Any

import torch

from eagle import registry
from eagle.errors import EagleError, require, some_of
from eagle.heads.base import Fields, Head
from eagle.nn.architecture import Architecture


@dataclass(frozen=True)
class HeadKind:
    name: str  # As --head spells it. Its keyword arguments set fields of a new head's `Config`.
    cls: type[Head]

    @staticmethod
    def named(name: str) -> "HeadKind":
        found = registry.find("head", name)
        registry.check_interface("head", name, found, Head)
        require(isinstance(found, type), f"--head {name} must be a class, not an instance of one")
        kind = HeadKind(name, found)
        base = kind._built_in.Config
        require(
            isinstance(found.Config, type)
            and issubclass(found.Config, base)
            and ("__dataclass_fields__" in vars(found.Config) or not get_annotations(found.Config)),
            f"--head {name}: its Config must be a frozen dataclass that derives from "
            f"{kind._built_in.__name__}.Config",
        )
        unknown = registry.written_arguments("head", name).keys() - kind._own_defaults.keys()
        require(
            not unknown,
            f"--head {name}: {some_of(unknown)} is not a field that its own Config class adds",
        )
        for built_in, path in registry.REGISTRY["head"].items():
            if path == f"{found.__module__}:{found.__name__}":
                return HeadKind(built_in, found)
        return kind

    @property
    def is_plugin(self) -> bool:
        return not registry.is_built_in("head", self.name)

    def extends(self, name: str) -> bool:
        return issubclass(self.cls, registry.find("head", name))

    def empty(self, config: Any) -> Head:
        with torch.device("meta"):
            return self.cls(config)

    def new_fields(self, target: Architecture, **options: Any) -> Fields:
        """Return the config.json of a new head. It records a plug-in's own fields and taps."""
        made = self.cls.new_fields(target, **options)
        if not self.is_plugin:
            return made
        defaults = {k: v for k, v in self._own_defaults.items() if v is not MISSING}
        own = defaults | {k: made[k] for k in defaults.keys() & made.keys() if k != "taps"}
        own |= registry.written_arguments("head", self.name)
        made |= own
        if "taps" in registry.accepted_options(self.cls.new_fields, {"taps": ()}):
            given, default = options.get("taps"), own.pop("taps", ())
            made = self.cls.new_fields(target, **options | {"taps": given or default}) | own
            taps = self.parse_config(made, self.name).taps_in(target)
            require(
                not given or tuple(given) == tuple(taps),
                f"--head {self.name} reads the taps {list(taps)}, whatever --taps says",
            )
            made = self.cls.new_fields(target, **options | {"taps": taps}) | own
        try:
            return dict(json.loads(json.dumps(made)))
        except (TypeError, ValueError) as error:
            raise EagleError(f"--head {self.name}: its Config must hold JSON: {error}") from None

    def parse_config(self, stored: Fields, source: object) -> Any:
        """A built-in kind reads its own part of the config, and a plug-in's fields are added."""
        config: Any = self.cls.parse_config(stored, source)
        if not self.is_plugin:
            return config
        own = {name: stored[name] for name in self._own_defaults.keys() & stored.keys()}
        is_whole = isinstance(config, self.cls.Config)
        values = own | vars(config) if is_whole else vars(config) | own
        for name, default in self._own_defaults.items():
            if isinstance(default, tuple) and isinstance(values.get(name), list):
                values[name] = tuple(values[name])  # JSON has no tuples.
        try:
            return (type(config) if is_whole else self.cls.Config)(**values)
        except TypeError as error:
            raise EagleError(f"{source} is not a config of {self.cls.__name__}: {error}") from None

    @property
    def _built_in(self) -> type[Head]:
        return next(each for each in self.cls.__mro__ if each.__module__.startswith("eagle.heads."))

    @property
    def _own_defaults(self) -> dict[str, Any]:
        """The fields that a plug-in's `Config` adds to its base class's, or declares again."""
        inherited = set(fields(self._built_in.Config))
        return {
            each.name: each.default if each.default_factory is MISSING else each.default_factory()
            for each in fields(self.cls.Config)
            if each not in inherited
        }
