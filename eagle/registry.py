"""The registry of every part that can be chosen by name, or replaced with a plug-in.

A part is given as a name from this table, as `module:Name`, or in Python as an object. Either text
may end in keyword arguments, as in `top_k_rule:TopKRule(k=3)`. To add a built-in part, write its
file and add a line here. Modules are imported only when their part is used.
"""

import ast
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from eagle.errors import EagleError, require

# Each of these is also a flag.
Kind = Literal["drafter", "tree", "accept", "schedule", "head", "loss", "scorer"]

REGISTRY: dict[Kind, dict[str, str]] = {
    "drafter": {
        "eagle": "eagle.drafters.head:HeadLoader",
        "medusa": "eagle.drafters.head:HeadLoader",
        "mlp": "eagle.drafters.head:HeadLoader",
        "dflash": "eagle.drafters.head:HeadLoader",
        "dspark": "eagle.drafters.head:HeadLoader",
        "mtp": "eagle.drafters.head:HeadLoader",
        "assistant": "eagle.drafters.assistant:AssistantLoader",
        "head": "eagle.drafters.head:HeadLoader",
        "model": "eagle.drafters.model:ModelLoader",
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
        "medusa": "eagle.heads.medusa:MedusaHead",
        "mlp": "eagle.heads.mlp:MlpHead",
        "dflash": "eagle.heads.block.dflash:DFlashHead",
        "dflash2": "eagle.heads.block.dflash2:DFlash2Head",
        "dspark": "eagle.heads.block.dspark:DSparkHead",
        "mtp": "eagle.heads.mtp.head:MtpHead",
    },
    "loss": {
        "cross_entropy": "eagle.train.losses:cross_entropy",
        "total_variation": "eagle.train.losses:total_variation",
        "lk": "eagle.train.losses:lk",
    },
    "scorer": {
        "number": "eagle.evaluation.analysis.scorers:number",
        "choice": "eagle.evaluation.analysis.scorers:choice",
        "exact": "eagle.evaluation.analysis.scorers:exact",
        "wer": "eagle.evaluation.analysis.scorers:wer",
    },
}

# --adapt puts this loader in the place of a head's own.
ADAPTING_LOADER = "eagle.train.adapting.loader:AdaptingLoader"

_SPELLING = re.compile(r"(?P<name>\w+|\w+(\.\w+)*:\w+)(\((?P<arguments>.*)\))?", re.DOTALL)
_LITERALS = (bool, int, float, str, tuple, list, type(None))


class NamedObject(str):
    """The name under which files record a Python object. It carries the object with it."""

    value: Any

    @classmethod
    def of(cls, value: Any) -> Self:
        is_definition = inspect.isclass(value) or inspect.isfunction(value)
        definition = value if is_definition else type(value)
        name = re.sub(r"\W", "", definition.__name__)
        arguments = "" if is_definition else _constructor_arguments(value)
        named = cls(f"{definition.__module__}:{name}" + (f"({arguments})" if arguments else ""))
        named.value = value
        return named

    def __deepcopy__(self, memo: object) -> Self:
        return self  # `dataclasses.asdict` would otherwise copy the object's weights.


class _KeepsObjects:
    """Tells pydantic to turn an object into a `NamedObject`, and to leave one as it is."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        def validate(value: Any, as_text: Callable[[Any], str]) -> str:
            if isinstance(value, NamedObject):
                return value
            return (
                as_text(value) if isinstance(value, (*_LITERALS, dict)) else NamedObject.of(value)
            )

        return core_schema.no_info_wrap_validator_function(validate, handler(source))


PartName = Annotated[str, _KeepsObjects()]  # The type of an option that names a part.


def identity(value: Hashable) -> Hashable:
    """Return a key for an option's value. Two objects may share a name, but not a key."""
    return id(value.value) if isinstance(value, NamedObject) else value


def check_name(kind: Kind, name: str, *also_allowed: str) -> None:
    """Refuse a name that is neither registered nor of the form `module:Name`. Import nothing."""
    if isinstance(name, NamedObject) or name in also_allowed:
        return
    bare = _split(kind, name)[0]
    require(
        bare in REGISTRY[kind] or ":" in bare,
        f"--{kind} must be {', '.join([*also_allowed, *REGISTRY[kind]])} or a plug-in such as "
        f"my_module:MyName, not {name!r}",
    )


def is_built_in(kind: Kind, name: str) -> bool:
    return not isinstance(name, NamedObject) and _split(kind, name)[0] in REGISTRY[kind]


def short_name(name: str) -> str:
    """Drop the module from a name, and make the rest safe for a file's name."""
    return re.sub(r"[^\w.+]+", "-", re.sub(r"[\w.]+:", "", name)).strip("-")


def find(kind: Kind, name: str) -> Any:
    """Return the class, function or object that `name` stands for."""
    if isinstance(name, NamedObject):
        return name.value
    check_name(kind, name)
    bare = _split(kind, name)[0]
    module, _, attribute = REGISTRY[kind].get(bare, bare).partition(":")
    try:
        found = getattr(_import(module), attribute, None)
    except ImportError as error:
        fix = "install it, or put it in the working directory"
        raise EagleError(f"--{kind} {name}: {error}; {fix}") from None
    require(found is not None, f"--{kind} {name}: {module} defines no {attribute}")
    return found


def written_arguments(kind: Kind, name: str) -> dict[str, Any]:
    """Return the keyword arguments at the end of `name`. They are parsed, never run."""
    if isinstance(name, NamedObject) or not (text := _split(kind, name)[1]):
        return {}
    try:
        call: Any = ast.parse(f"f({text})", mode="eval").body
        if isinstance(call.func, ast.Name) and not call.args and all(k.arg for k in call.keywords):
            return {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        pass
    raise EagleError(f"--{kind} {name}: write its arguments as keywords and literals, like (k=3)")


def accepted_options(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `options` that `function` has a parameter for."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}


def build(kind: Kind, name: str, base: type, *arguments: Any, **options: Any) -> Any:
    """Return an instance of `base`. An object is used as it is, and a class is constructed.

    The constructor gets those of `options` that it has a parameter for.
    """
    found, written = find(kind, name), written_arguments(kind, name)
    check_interface(kind, name, found, base)
    if not inspect.isclass(found):
        require(not written, f"--{kind} {name}: it is an object, so it takes no arguments")
        return found
    options = accepted_options(found, options) | written
    try:
        inspect.signature(found).bind(*arguments, **options)
    except TypeError as error:
        raise EagleError(f"--{kind} {name}: {found.__name__}.__init__(): {error}") from None
    return found(*arguments, **options)


def build_function(kind: Kind, name: str, *parameters: str) -> Callable[..., Any]:
    """Return a part that is a function of `parameters`, with the arguments in `name` applied."""
    found, written = find(kind, name), written_arguments(kind, name)
    try:
        function: Any = found
        if inspect.isclass(found):
            function = found(**written)
        elif written:
            function = partial(found, **written)
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError) as error:
        expected = f"a function of ({', '.join(parameters)})"
        raise EagleError(f"--{kind} {name} must be {expected}: {error}") from None
    return function


def check_interface(kind: Kind, name: str, found: Any, base: type) -> None:
    """Refuse a part of the wrong type, or one whose methods the engine could not call."""
    own = found if inspect.isclass(found) else type(found)
    require(issubclass(own, base), f"--{kind} {name} does not derive from {base.__name__}")
    missing = sorted(getattr(own, "__abstractmethods__", ()))
    require(not missing, f"--{kind} {name} does not define {', '.join(missing)}")
    for parent in (each for each in own.__mro__[1:] if each.__module__.startswith("eagle.")):
        methods = [key for key, value in vars(parent).items() if inspect.isfunction(value)]
        public = [method for method in methods if method == "__call__" or method[0] != "_"]
        check_methods(f"--{kind} {name}", own, parent, public)


def check_methods(label: str, part: Any, base: type, methods: Iterable[str]) -> None:
    """Refuse a class or an object whose `methods` do not take the arguments of `base`'s."""
    for method in methods:
        parameters = list(inspect.signature(getattr(base, method)).parameters)
        own = inspect.getattr_static(part, method, None)
        is_unbound = inspect.isclass(part) and inspect.isfunction(own)
        try:
            inspect.signature(getattr(part, method)).bind(*parameters[0 if is_unbound else 1 :])
        except (TypeError, AttributeError):
            raise EagleError(
                f"{label} must have a method {method}({', '.join(parameters)})"
            ) from None


def _split(kind: Kind, name: str) -> tuple[str, str | None]:
    match = _SPELLING.fullmatch(name)
    return (match["name"], match["arguments"]) if match else ("", None)


def _import(module: str) -> Any:
    """Import an installed module, or one in the working directory."""
    folder = os.getcwd()
    sys.path.append(folder)
    try:
        importlib.invalidate_caches()
        return importlib.import_module(module)
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(folder))


def _constructor_arguments(value: Any) -> str:
    """Spell the attributes that share a name with a parameter of the object's constructor."""
    names = list(inspect.signature(type(value).__init__).parameters)[1:]
    settings = {name: getattr(value, name, ...) for name in names}
    return ", ".join(f"{k}={v!r}" for k, v in settings.items() if isinstance(v, _LITERALS))
