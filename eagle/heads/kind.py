"""A kind of head, as --head names it: a built-in one such as `eagle3`, or a plug-in's class.

A plug-in derives from a built-in class, whose methods read and write only the built-in part of
config.json. `HeadKind` adds the fields that the plug-in's own `Config` declares, so that a plug-in
needs no code to store them.
"""

import dataclasses
import json
from inspect import get_annotations, signature
from typing import Any

from eagle import registry
from eagle.errors import EagleError, require, some_of
from eagle.heads.base import Head
from eagle.heads.files import Fields
from eagle.heads.validation import checked_values, default_of, restore_tuple
from eagle.nn.architecture import Architecture
from eagle.nn.weights import without_weights


@dataclasses.dataclass(frozen=True)
class HeadKind:
    """A head's class, together with the name that selected it."""

    name: str
    """The value of --head. For a plug-in, it may end in arguments that set `Config` fields."""
    cls: type[Head]
    """The class that the name stands for."""

    @staticmethod
    def named(name: str) -> "HeadKind":
        """Return the kind that --head `name` selects, after checking its class and arguments."""
        head_class = registry.find("head", name)
        registry.check_interface("head", name, head_class, Head)
        require(
            isinstance(head_class, type), f"--head {name} must be a class, not an instance of one"
        )
        kind = HeadKind(name, head_class)
        kind._check_config_class()

        unknown = registry.written_arguments("head", name).keys() - kind._plugin_defaults.keys()
        require(
            not unknown,
            f"--head {name}: {some_of(unknown)} is not a field that its own Config class adds",
        )

        # A built-in class that was named by its import path goes by its short name.
        import_path = f"{head_class.__module__}:{head_class.__name__}"
        for built_in_name, built_in_path in registry.REGISTRY["head"].items():
            if built_in_path == import_path:
                return HeadKind(built_in_name, head_class)
        return kind

    @property
    def is_plugin(self) -> bool:
        return not registry.is_built_in("head", self.name)

    def extends(self, name: str) -> bool:
        """Return whether this kind is the kind `name`, or derives from it."""
        return issubclass(self.cls, registry.find("head", name))

    def empty(self, config: Any) -> Head:
        """Return a head on the meta device, whose tensors have shapes but no memory."""
        with without_weights():
            return self.cls(config)

    def new_fields(self, target: Architecture, **options: Any) -> Fields:
        """Return the config.json of a new head, including the fields that a plug-in adds.

        `options` are the head options of `eagle train` that the class's `new_fields` accepts.
        """
        fields = self.cls.new_fields(target, **options)
        if not self.is_plugin:
            return fields

        plugin_values = self._new_plugin_values(fields)
        takes_taps = "taps" in signature(self.cls.new_fields).parameters
        if takes_taps:
            # The taps are the target's layers that the head reads. The plug-in may choose them by
            # `plugin_values`, which were not known before the first call of `new_fields`. The base
            # class stores the taps and sizes its layers by them, so it is called again with them.
            default_taps = plugin_values.pop("taps", ())
            options["taps"] = self._resolve_taps(target, options, default_taps, plugin_values)
            fields = self.cls.new_fields(target, **options)

        try:
            as_json = json.dumps(fields | plugin_values)
        except (TypeError, ValueError) as error:
            raise EagleError(f"--head {self.name}: its Config must hold JSON: {error}") from None
        return dict(json.loads(as_json))

    def parse_config(self, stored: Fields, source: object) -> Any:
        """Check the contents of a config.json, and return them as this kind's `Config`."""
        config = self.cls.parse_config(stored, source)
        if not self.is_plugin:
            return config

        defaults = self._plugin_defaults
        config_class = type(config)
        values = dict(vars(config))
        if not isinstance(config, self.cls.Config):
            # A built-in parser has read its own keys, and has skipped the plug-in's.
            config_class = self.cls.Config
            plugin_fields = {name: stored[name] for name in defaults if name in stored}
            values |= checked_values(config_class, plugin_fields, source)
        for name in defaults.keys() & values.keys():
            values[name] = restore_tuple(values[name], defaults[name])

        try:
            return config_class(**values)
        except TypeError as error:
            raise EagleError(f"{source} is not a config of {self.cls.__name__}: {error}") from None

    def _check_config_class(self) -> None:
        """Refuse a `Config` that has the wrong base, or that adds fields without `@dataclass`."""
        config_class = self.cls.Config
        message = (
            f"--head {self.name}: its Config must be a frozen dataclass that derives from "
            f"{self._built_in_base.__name__}.Config"
        )
        require(isinstance(config_class, type), message)
        require(issubclass(config_class, self._built_in_base.Config), message)

        adds_fields = bool(get_annotations(config_class))
        is_decorated = "__dataclass_fields__" in vars(config_class)
        require(is_decorated or not adds_fields, message)

    def _new_plugin_values(self, fields: Fields) -> Fields:
        """Return the values of the plug-in's own fields in a new head.

        Each value is taken from the first of these that has it: the arguments written in --head,
        the `fields` that the class's `new_fields` returned, and the defaults of its `Config`. A
        field without a default is included only if --head sets it.
        """
        values = {}
        for name, default in self._plugin_defaults.items():
            if default is dataclasses.MISSING:
                # The caller merges the result into `fields`, so a value in `fields` still applies.
                continue
            # The value for `taps` is what `_resolve_taps` falls back on if --taps is not given. So
            # it must be the default of the plug-in's `Config`, even if `fields` has another.
            values[name] = default if name == "taps" else fields.get(name, default)
        return values | registry.written_arguments("head", self.name)

    def _resolve_taps(
        self, target: Architecture, options: Fields, default_taps: Any, plugin_values: Fields
    ) -> tuple[int, ...]:
        """Return the target layers that the plug-in's `taps_in` chooses.

        If --taps was given and names different layers, raise an error.
        """
        requested_taps = options.get("taps")
        # `taps_in` is a method of the config, so a provisional config must be built first.
        provisional_taps = requested_taps if requested_taps else default_taps
        provisional_fields = self.cls.new_fields(target, **(options | {"taps": provisional_taps}))
        provisional_config = self.parse_config(provisional_fields | plugin_values, self.name)

        taps = provisional_config.taps_in(target)
        require(
            not requested_taps or tuple(requested_taps) == tuple(taps),
            f"--head {self.name} reads the taps {list(taps)}, whatever --taps says",
        )
        return taps

    @property
    def _built_in_base(self) -> type[Head]:
        """The first class in the head's method resolution order that `eagle.heads` defines."""
        return next(base for base in self.cls.__mro__ if base.__module__.startswith("eagle.heads."))

    @property
    def _plugin_defaults(self) -> dict[str, Any]:
        """The default of each field that a plug-in's `Config` adds or declares again.

        A field without a default has `dataclasses.MISSING`.
        """
        inherited = set(dataclasses.fields(self._built_in_base.Config))
        return {
            field.name: default_of(field)
            for field in dataclasses.fields(self.cls.Config)
            if field not in inherited
        }
