"""The registry of every part that can be chosen by name, or replaced with a plug-in.

A part is a drafter, a tree policy, an acceptance rule, a schedule, a kind of head, a loss or a
scorer. It is given in one of three ways: as a name from `REGISTRY`, as `module:Name`, or in Python
as a class or an object. A name may end in keyword arguments, as in `top_k_rule:TopKRule(k=3)`. A
class or an object is wrapped in a `NamedObject`, a subclass of `str`, so that it passes as a name.

To add a built-in part, write its file and add a line to `REGISTRY`. A part's module is imported
only when the part is used.
"""

import ast
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Self

from eagle.errors import EagleError, require

# Each kind of part is also the name of the flag that chooses it.
Kind = Literal["drafter", "tree", "accept", "schedule", "head", "loss", "scorer"]

REGISTRY: dict[Kind, dict[str, str]] = {
    "drafter": {
        "eagle": "eagle.drafters.head:HeadLoader",
        "medusa": "eagle.drafters.head:HeadLoader",
        "mlp": "eagle.drafters.head:HeadLoader",
        "dflash": "eagle.drafters.head:HeadLoader",
        "dspark": "eagle.drafters.head:HeadLoader",
        "domino": "eagle.drafters.head:HeadLoader",
        "peagle": "eagle.drafters.head:HeadLoader",
        "mtp": "eagle.drafters.head:HeadLoader",
        "assistant": "eagle.drafters.assistant:AssistantLoader",
        "head": "eagle.drafters.head:HeadLoader",
        "model": "eagle.drafters.model:ModelLoader",
        "self": "eagle.drafters.self_loader:SelfLoader",
        "lookup": "eagle.drafters.lookup:LookupDrafter",
        "memory": "eagle.evaluation.answers.memory:MemoryLoader",
    },
    "tree": {
        "auto": "eagle.tree.auto.policy:AutoTree",
        "dynamic": "eagle.tree.dynamic:DynamicTree",
        "best": "eagle.tree.best:BestTree",
        "static": "eagle.tree.static:StaticTree",
        "chain": "eagle.tree.static:ChainTree",
    },
    "accept": {
        "exact": "eagle.acceptance.exact:ExactRule",
        "rejection": "eagle.acceptance.rejection:RejectionRule",
        "block": "eagle.acceptance.block:BlockRule",
        "typical": "eagle.acceptance.typical:TypicalRule",
    },
    "schedule": {
        "heuristic": "eagle.tree.schedules.heuristic:HeuristicSchedule",
        "threshold": "eagle.tree.schedules.threshold:ThresholdSchedule",
        "adaptive": "eagle.tree.schedules.adaptive:AdaptiveSchedule",
    },
    "head": {
        "eagle1": "eagle.heads.eagle.eagle1:Eagle1Head",
        "eagle3": "eagle.heads.eagle.eagle3:Eagle3Head",
        "peagle": "eagle.heads.eagle.peagle:PEagleHead",
        "medusa": "eagle.heads.medusa:MedusaHead",
        "mlp": "eagle.heads.mlp:MlpHead",
        "dflash": "eagle.heads.block.dflash:DFlashHead",
        "dflash2": "eagle.heads.block.dflash2:DFlash2Head",
        "dspark": "eagle.heads.block.dspark:DSparkHead",
        "domino": "eagle.heads.block.domino:DominoHead",
        "mtp": "eagle.heads.mtp.head:MtpHead",
    },
    "loss": {
        "cross_entropy": "eagle.train.losses:cross_entropy",
        "total_variation": "eagle.train.losses:total_variation",
        "lk": "eagle.train.losses:lk",
        "chained-tv": "eagle.train.losses:ChainedTotalVariation",
    },
    "scorer": {
        "number": "eagle.evaluation.analysis.scorers:number",
        "choice": "eagle.evaluation.analysis.scorers:choice",
        "exact": "eagle.evaluation.analysis.scorers:exact",
        "wer": "eagle.evaluation.analysis.scorers:wer",
    },
}

# With --adapt, this class loads the head, in place of the loader that `REGISTRY` names.
ADAPTING_LOADER = "eagle.train.adapting.loader:AdaptingLoader"

# This matches `name` or `package.module:Name`, and then optional arguments in parentheses.
_PART_PATTERN = re.compile(r"(?P<name>[\w-]+|\w+(\.\w+)*:\w+)(\((?P<arguments>.*)\))?", re.DOTALL)
_LITERAL_TYPES = (bool, int, float, str, tuple, list, type(None))


class NamedObject(str):
    """A part that was given as a Python class, function or object.

    It is a string such as `my_module:MyRule(k=3)`, so that options and files can hold it like any
    other name. The attribute `value` holds the part itself.
    """

    value: Any

    @classmethod
    def of(cls, value: Any) -> Self:
        """Make up a name for `value`, and attach `value` to it."""
        if inspect.isclass(value) or inspect.isfunction(value):
            definition = value
            arguments = ""
        else:
            definition = type(value)
            arguments = _constructor_arguments(value)

        bare_name = re.sub(r"\W", "", definition.__name__)  # A lambda is named "<lambda>".
        name = f"{definition.__module__}:{bare_name}"
        if arguments:
            name += f"({arguments})"
        named = cls(name)
        named.value = value
        return named

    def __deepcopy__(self, memo: object) -> Self:
        return self  # `dataclasses.asdict` would otherwise copy the object's weights.


class _AcceptsObjects:
    """An annotation that lets a pydantic string field take an object, as a `NamedObject`."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        def validate(value: Any, validate_string: Callable[[Any], str]) -> str:
            if isinstance(value, NamedObject):
                return value
            if isinstance(value, (*_LITERAL_TYPES, dict)):
                return validate_string(value)
            return NamedObject.of(value)

        return core_schema.no_info_wrap_validator_function(validate, handler(source))


PartName = Annotated[str, _AcceptsObjects()]  # This is the type of an option that names a part.


def identity(value: Hashable) -> Hashable:
    """Return a cache key for an option's value. Two objects with one name get different keys."""
    return id(value.value) if isinstance(value, NamedObject) else value


def check_name(kind: Kind, name: str, *also_allowed: str) -> None:
    """Check that `name` is in `REGISTRY` or has the form `module:Name`, without importing it."""
    if isinstance(name, NamedObject) or name in also_allowed:
        return
    bare_name = _parse_name(name).bare_name
    choices = ", ".join([*also_allowed, *REGISTRY[kind]])
    require(
        bare_name in REGISTRY[kind] or ":" in bare_name,
        f"--{kind} must be {choices} or a plug-in such as my_module:MyName, not {name!r}",
    )


def is_built_in(kind: Kind, name: str) -> bool:
    """Say whether `name` is in `REGISTRY`, and so is not a plug-in."""
    is_python_object = isinstance(name, NamedObject)
    return not is_python_object and _parse_name(name).bare_name in REGISTRY[kind]


def is_head_drafter(name: str) -> bool:
    """Say whether a value of --drafter stands for a trained head, such as `eagle` or `dflash`."""
    return REGISTRY["drafter"].get(name) == REGISTRY["drafter"]["head"]


def short_name(name: str) -> str:
    """Drop the module from a part's name, and make what remains safe to use in a file's name."""
    without_module = re.sub(r"[\w.]+:", "", name)
    return re.sub(r"[^\w.+]+", "-", without_module).strip("-")


def find(kind: Kind, name: str) -> Any:
    """Return the class, function or object that `name` stands for."""
    if isinstance(name, NamedObject):
        return name.value
    check_name(kind, name)
    bare_name = _parse_name(name).bare_name
    location = REGISTRY[kind].get(bare_name, bare_name)
    module, _, attribute = location.partition(":")
    try:
        part = getattr(_import_module(module), attribute, None)
    except ImportError as error:
        raise EagleError(
            f"--{kind} {name}: {error}; install it, or put it in the working directory"
        ) from None
    require(part is not None, f"--{kind} {name}: {module} defines no {attribute}")
    return part


def written_arguments(kind: Kind, name: str) -> dict[str, Any]:
    """Return the keyword arguments at the end of `name`, such as {"k": 3} for `my:Rule(k=3)`."""
    if isinstance(name, NamedObject):
        return {}  # The part was given as a Python object, so any arguments are already applied.
    arguments = _parse_name(name).arguments
    if not arguments:
        return {}
    try:
        return _parse_keywords(arguments)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise EagleError(
            f"--{kind} {name}: write its arguments as keywords and literals, like (k=3)"
        ) from None


def options_accepted_by(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `options` that `function` has a parameter for."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}


def build(kind: Kind, name: str, base: type, *arguments: Any, **options: Any) -> Any:
    """Return the part that `name` stands for, as an instance of `base`.

    An object is returned as it is. A class is constructed with `arguments`, and with those
    `options` that its constructor accepts. Keywords that are written in `name`, as in
    `my:Rule(k=3)`, are passed too, and override `options`.
    """
    part = find(kind, name)
    written = written_arguments(kind, name)
    check_interface(kind, name, part, base)
    if not inspect.isclass(part):
        require(not written, f"--{kind} {name}: it is an object, so it takes no arguments")
        return part

    keywords = options_accepted_by(part, options) | written
    try:
        inspect.signature(part).bind(*arguments, **keywords)
    except TypeError as error:
        raise EagleError(f"--{kind} {name}: {part.__name__}.__init__(): {error}") from None
    return part(*arguments, **keywords)


def build_function(kind: Kind, name: str, *parameters: str) -> Callable[..., Any]:
    """Return a part that is called like a function, with the keywords in `name` already applied.

    `parameters` names the positional arguments that the function must accept.
    """
    part = find(kind, name)
    written = written_arguments(kind, name)
    try:
        function: Any = part
        if inspect.isclass(part):
            function = part(**written)
        elif written:
            function = partial(part, **written)
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError) as error:
        raise EagleError(
            f"--{kind} {name} must be a function of ({', '.join(parameters)}): {error}"
        ) from None
    return function


def check_interface(kind: Kind, name: str, part: Any, base: type) -> None:
    """Refuse a part unless it derives from `base` and implements its methods' signatures."""
    label = f"--{kind} {name}"
    part_class = part if inspect.isclass(part) else type(part)
    require(issubclass(part_class, base), f"{label} does not derive from {base.__name__}")
    missing = sorted(getattr(part_class, "__abstractmethods__", ()))
    require(not missing, f"{label} does not define {', '.join(missing)}")

    for ancestor in part_class.__mro__[1:]:
        if ancestor.__module__.startswith("eagle."):
            check_methods(label, part_class, ancestor, _public_methods(ancestor))


def check_methods(label: str, part: Any, base: type, methods: Iterable[str]) -> None:
    """Check that each of `methods` on `part` accepts the arguments that it takes on `base`."""
    for method in methods:
        parameters = list(inspect.signature(getattr(base, method)).parameters)

        # An ordinary method that is looked up on a class still takes `self`. A method of an
        # object, a class method and a static method do not.
        definition = inspect.getattr_static(part, method, None)
        takes_self = inspect.isclass(part) and inspect.isfunction(definition)
        arguments = parameters if takes_self else parameters[1:]
        try:
            inspect.signature(getattr(part, method)).bind(*arguments)
        except (TypeError, AttributeError):
            raise EagleError(
                f"{label} must have a method {method}({', '.join(parameters)})"
            ) from None


def _public_methods(base: type) -> list[str]:
    """Return the names of the public methods that `base` itself defines, including `__call__`."""
    methods = [name for name, value in vars(base).items() if inspect.isfunction(value)]
    return [name for name in methods if name == "__call__" or not name.startswith("_")]


class _ParsedName(NamedTuple):
    bare_name: str  # This is empty if the name is malformed.
    arguments: str | None  # This is the text between the parentheses.


def _parse_name(name: str) -> _ParsedName:
    match = _PART_PATTERN.fullmatch(name)
    if match is None:
        return _ParsedName("", None)
    return _ParsedName(match["name"], match["arguments"])


def _parse_keywords(arguments: str) -> dict[str, Any]:
    """Parse a text such as `k=3, mode="a"`. Only literals are allowed, so no code is ever run."""
    call = ast.parse(f"f({arguments})", mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
        raise ValueError("the text is not a list of keywords")
    keywords = {}
    for keyword in call.keywords:
        if keyword.arg is None:
            raise ValueError("the text unpacks a dict with **")
        keywords[keyword.arg] = ast.literal_eval(keyword.value)
    return keywords


def _import_module(module: str) -> Any:
    """Import an installed module, or else one in the working directory."""
    if module in sys.modules:
        return importlib.import_module(module)
    folder = os.getcwd()
    sys.path.append(folder)
    try:
        importlib.invalidate_caches()
        return importlib.import_module(module)
    finally:
        # Only the entry that was appended above is removed. `sys.path` may also have had the folder
        # before.
        last_entry = max(index for index, entry in enumerate(sys.path) if entry == folder)
        del sys.path[last_entry]


def _constructor_arguments(value: Any) -> str:
    """Guess the arguments that an object was constructed with, as a text such as `k=3`.

    An argument is listed if the object has an attribute of that name whose value is a literal.
    """
    parameters = list(inspect.signature(type(value).__init__).parameters)
    arguments = []
    for name in parameters[1:]:
        if hasattr(value, name) and isinstance(getattr(value, name), _LITERAL_TYPES):
            arguments.append(f"{name}={getattr(value, name)!r}")
    return ", ".join(arguments)
