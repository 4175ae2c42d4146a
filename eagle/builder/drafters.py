"""Open a loader for each drafter that --drafter names, from paths such as --ea-model-path."""

from eagle import registry
from eagle.builder.resolve import named_drafters
from eagle.drafters.loader import ClassLoader, DrafterLoader
from eagle.errors import require
from eagle.models.loaded import Models
from eagle.options import DraftOptions, flag
from eagle.registry import ADAPTING_LOADER

# These options say where a drafter's files are, and how to read them. Each kind of drafter reads
# only some of them.
PATH_OPTIONS = (
    "ea_model_path",
    "head",
    "taps",
    "head_config",
    "adapt",
    "drafter_path",
    "memory_file",
    "skip_layers",
)


def open_drafters(models: Models, options: DraftOptions) -> list[DrafterLoader]:
    """Return a loader for each drafter that the resolved `options` name. No weights are loaded."""
    _check_path_options(options)
    names = [
        _loader_name_for_head(options) if name == "head" else name
        for name in named_drafters(options)
    ]
    if options.adapt:
        names = [ADAPTING_LOADER if "adapt" in _options_read_by(name) else name for name in names]
        require(ADAPTING_LOADER in names, "--adapt needs a head that `eagle train` can train")
    loaders = [_loader_class(name).open(name, models, options) for name in names]

    # A drafter that learns from answers may have nothing to propose at first. The `lookup` drafter
    # is added to fill that gap.
    if any(loader.starts_empty for loader in loaders) and "lookup" not in names:
        loaders.append(_loader_class("lookup").open("lookup", models, options))
    return loaders


def options_read(options: DraftOptions) -> set[str]:
    """Return the `PATH_OPTIONS` that any of the named drafters reads."""
    return {option for name in named_drafters(options) for option in _options_read_by(name)}


def _check_path_options(options: DraftOptions) -> None:
    """Refuse a path option that no drafter reads, or that two drafters would have to share."""
    read_options = options_read(options)
    # With both paths given, `--drafter auto` picks the head, which does not read --drafter-path.
    # The loop below would refuse that too, but this message says better what to change.
    if "ea_model_path" in read_options and "drafter_path" not in read_options:
        require(
            not (options.ea_model_path and options.drafter_path),
            "give --ea-model-path or --drafter-path, not both",
        )
    for option in PATH_OPTIONS:
        if getattr(options, option):
            require(
                option in read_options, f"--drafter {options.drafter} does not read {flag(option)}"
            )

    heads = [name for name in named_drafters(options) if "ea_model_path" in _options_read_by(name)]
    require(len(heads) < 2, f"--drafter {options.drafter} has two heads, but one --ea-model-path")


def _loader_name_for_head(options: DraftOptions) -> str:
    """Return the name of the loader that recognizes the files at --ea-model-path, or `head`.

    For example, the user can give a Gemma 4 assistant without adding `--drafter assistant`.
    """
    for name in registry.REGISTRY["drafter"]:
        if _loader_class(name).claims(options):
            return name
    return "head"


def _options_read_by(name: str) -> tuple[str, ...]:
    if registry.is_built_in("drafter", name):
        return _loader_class(name).reads
    return ("drafter_path",)  # A plug-in gets this path in its `DraftContext`.


def _loader_class(name: str) -> type[DrafterLoader]:
    """Return the loader class for --drafter `name`. A plain `Drafter` gets `ClassLoader`."""
    part = registry.find("drafter", name)
    if isinstance(part, type) and issubclass(part, DrafterLoader):
        return part
    return ClassLoader
