"""Check a head's config.json with pydantic, and report a mistake by its file and its key.

Each kind of head declares the keys that it reads as a subclass of `ConfigKeys`. Where config.json
simply stores the fields of a `HeadConfig`, as a plug-in's does, `checked_values` checks the
fields whose annotations use `Annotated`. A plain type hint is not enforced, as in any dataclass.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated, Any, Self, get_type_hints

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictFloat,
    StrictInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
)
from pydantic_core import PydanticCustomError, PydanticUseDefault

from eagle.errors import EagleError
from eagle.heads.files import Fields

_MAX_SHOWN_CHARACTERS = 60  # An error message cuts a wrong value down to this length.


def must_be(expectation: str) -> WrapValidator:
    """Return an annotation that replaces any validation error with "must be `expectation`"."""

    def reword(value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise PydanticCustomError("must_be", f"must be {expectation}") from None

    return WrapValidator(reword)


def _default_if_empty(value: object) -> object:
    if not value:
        raise PydanticUseDefault
    return value


EMPTY_MEANS_DEFAULT = BeforeValidator(_default_if_empty)
"""An annotation that reads null, 0 and an empty list as if the key were absent."""

PositiveInteger = Annotated[StrictInt, Field(gt=0), must_be("a positive integer")]
Count = Annotated[StrictInt, Field(ge=0), must_be("an integer of 0 or more")]
OptionalSize = Annotated[PositiveInteger | None, EMPTY_MEANS_DEFAULT]
Factor = Annotated[
    StrictInt | StrictFloat, Field(ge=0), must_be("a positive number"), EMPTY_MEANS_DEFAULT
]
LayerNumbers = Annotated[list[StrictInt], Field(min_length=1), must_be("a list of layer numbers")]
JsonObject = Annotated[Fields, must_be("an object")]
Switch = Annotated[bool, BeforeValidator(bool)]
"""A boolean key. As in the projects that write these configs, false, null and 0 all mean off."""


class ConfigKeys(BaseModel):
    """The base of models that describe some keys of a config.json, and ignore its other keys.

    The string below each field is its description, which an error about a missing key quotes.
    """

    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, arbitrary_types_allowed=True, defer_build=True
    )

    @classmethod
    def read(cls, fields: Fields, source: object) -> Self:
        """Return the checked keys of `fields`, or raise an `EagleError` that names `source`."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise EagleError(f"{source}: {cls._explain(error)}") from None

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        """Describe the first mistake that pydantic found, beginning with its key."""
        mistake = error.errors()[0]
        key = ".".join(str(part) for part in mistake["loc"])

        if mistake["type"] == "missing" and key in cls.model_fields:
            return f'{key} is missing. Its meaning is: "{cls.model_fields[key].description}"'

        value = json.dumps(mistake["input"], default=repr)
        if len(value) > _MAX_SHOWN_CHARACTERS:
            value = value[:_MAX_SHOWN_CHARACTERS] + "..."
        if mistake["type"] == "must_be":
            return f"{key} {mistake['msg']}, but it is {value}"
        return f"{key} cannot be {value}. {mistake['msg']}"


def checked_values(
    config_class: type, fields: Fields, source: object, keys: Mapping[str, str] | None = None
) -> Fields:
    """Return the values that `fields` holds for the dataclass `config_class`, by field name.

    A value is checked if its field is `Annotated`, unless the value equals the field's default.
    `keys` maps a field's name to its key in `fields`, where the two differ.
    """
    annotations = _constraints_of(config_class)
    values = {}
    for field in dataclasses.fields(config_class):
        key = keys.get(field.name, field.name) if keys else field.name
        if key not in fields:
            continue

        default = default_of(field)
        value = restore_tuple(fields[key], default)
        if field.name in annotations and value != default:
            value = _checked_value(key, value, annotations[field.name], source)
        values[field.name] = value
    return values


def default_of(field: "dataclasses.Field[Any]") -> Any:
    """Return the default of a dataclass's field, or `dataclasses.MISSING` if it has none."""
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def restore_tuple(value: Any, default: object) -> Any:
    """Turn a list back into a tuple if its field's `default` is one, because JSON has no tuples."""
    if isinstance(default, tuple) and isinstance(value, list):
        return tuple(value)
    return value


def _constraints_of(config_class: type) -> dict[str, Any]:
    """Return the annotations of those fields that use `Annotated`, by field name."""
    try:
        annotations = get_type_hints(config_class, include_extras=True)
        plain_types = get_type_hints(config_class)
    except NameError:
        # A plug-in's annotation may name a type that is imported only for type checkers. None of
        # the config's values is then checked.
        return {}
    return {name: hint for name, hint in annotations.items() if hint != plain_types[name]}


def _checked_value(key: str, value: object, annotation: Any, source: object) -> Any:
    """Check the value of one key against `annotation`, and return it as that type."""
    model = create_model("OneKey", __base__=ConfigKeys, value=(annotation, Field(alias=key)))
    return dict(model.read({key: value}, source))["value"]
