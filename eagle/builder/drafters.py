"""Turn --drafter and the paths beside it into drafter loaders."""

from eagle import registry
from eagle.builder.resolve import named_drafters
from eagle.drafters.loader import ClassLoader, DrafterLoader
from eagle.errors import require
from eagle.models.loaded import Models
from eagle.options import DraftOptions, flag
from eagle.registry import ADAPTING_LOADER

PATH_OPTIONS = (
    "ea_model_path",
    "head",
    "taps",
    "head_config",
    "adapt",
    "drafter_path",
    "memory_file",
)


def open_drafters(models: Models, options: DraftOptions) -> list[DrafterLoader]:
    """The options must be resolved."""
    names, read = named_drafters(options), options_read(options)
    if "ea_model_path" in read and "drafter_path" not in read:
        require(
            not (options.ea_model_path and options.drafter_path),
            "give --ea-model-path or --drafter-path, not both",
        )
    for option in PATH_OPTIONS:
        require(
            option in read or not getattr(options, option),
            f"--drafter {options.drafter} does not read {flag(option)}",
        )
    heads = [name for name in names if "ea_model_path" in _reads(name)]
    require(len(heads) < 2, f"--drafter {options.drafter} has two heads, but one --ea-model-path")
    named = [_claimant(options) if name == "head" else name for name in names]
    if options.adapt:
        named = [ADAPTING_LOADER if "adapt" in _reads(name) else name for name in named]
        require(ADAPTING_LOADER in named, "--adapt needs a head that `eagle train` can train")
    loaders = [_loader(name).open(name, models, options) for name in named]
    if any(each.starts_empty for each in loaders) and "lookup" not in named:
        loaders.append(_loader("lookup").open("lookup", models, options))
    return loaders


def _claimant(options: DraftOptions) -> str:
    claims = (name for name in registry.REGISTRY["drafter"] if _loader(name).claims(options))
    return next(claims, "head")


def options_read(options: DraftOptions) -> set[str]:
    """Return the path options that the drafters read."""
    return {option for name in named_drafters(options) for option in _reads(name)}


def _reads(name: str) -> tuple[str, ...]:
    return _loader(name).reads if registry.is_built_in("drafter", name) else ("drafter_path",)


def _loader(name: str) -> type[DrafterLoader]:
    found = registry.find("drafter", name)
    return found if isinstance(found, type) and issubclass(found, DrafterLoader) else ClassLoader
