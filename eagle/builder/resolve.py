"""Decide every default of the draft options, in one pure function.

The user may leave out the drafter and the tree, and may give the tree's sizes under upstream
EAGLE's names. After `resolve`, the options name a drafter and a tree, and each size is under this
project's name for it.
"""

import inspect
from dataclasses import replace
from typing import Any, NamedTuple

from eagle import registry
from eagle.drafters.loader import FASTEST
from eagle.errors import require
from eagle.options import DraftOptions, drafter_names, flag


class _UpstreamSize(NamedTuple):
    """How an option of upstream EAGLE converts to ours: our `size` is its value plus `offset`."""

    size: str
    offset: int


# Our size is upstream's value plus the offset. For example, --depth 5 means --levels 6.
_UPSTREAM_SIZES = {
    "depth": _UpstreamSize("levels", offset=1),
    "total_token": _UpstreamSize("nodes", offset=-1),
    "top_k": _UpstreamSize("width", offset=0),
}
_AUTOMATIC_TOTAL_TOKEN = -1  # With this total_token, upstream picks a size by timing the target.
# --schedule varies a chain's depth from round to round. This is the default limit on that depth, as
# in transformers.
_SCHEDULED_CHAIN_LEVELS = 20

# These options are passed to the constructor of a tree policy.
SIZES = ("levels", "nodes", "width", "min_probability", "min_to_expand", "tree_choices")
TREE_OPTIONS = ("tree", *SIZES, *_UPSTREAM_SIZES)


def resolve(options: DraftOptions, *, is_exact: bool, has_graphs: bool) -> DraftOptions:
    """Return `options` with the drafters and the tree filled in, and upstream's sizes converted.

    `is_exact` says that the acceptance rule gives plain decoding's tokens for any tree. Under any
    other rule the output depends on the tree, so the default tree must not depend on timings.
    """
    if options.drafter == "none":
        return DraftOptions(drafter="none")
    tree_name, sizes = _choose_tree(options, must_be_reproducible=not is_exact)
    tree_class = registry.find("tree", tree_name)

    drafter = options.drafter
    if drafter == "auto":
        drafter = "+".join(named_drafters(options))
        # Adding lookup costs almost nothing if the tree policy can pause a drafter that does not
        # help. But lookup cannot run inside a CUDA graph.
        if getattr(tree_class, "pauses_drafters", False) and not has_graphs:
            drafter += "+lookup"

    changes: dict[str, Any] = dict.fromkeys(TREE_OPTIONS, None)
    changes.update(sizes, tree=tree_name, drafter=drafter)
    # Quantizing a drafter is faster, but makes its drafts depend on the machine. A tree that is
    # sized by measured times is not reproducible anyway, so its drafter is quantized by default.
    if getattr(tree_class, "follows_timings", False) and options.quantize_drafter == "auto":
        changes["quantize_drafter"] = FASTEST
    return replace(options, **changes)


def named_drafters(options: DraftOptions) -> list[str]:
    """Return the drafters that --drafter names. For `auto`, the paths that are given decide."""
    if options.drafter == "none":
        return []
    if options.drafter != "auto":
        return drafter_names(options.drafter)
    if options.drafter_path and not options.ea_model_path:
        return ["model"]
    return ["head"]


def given_sizes(options: DraftOptions) -> dict[str, Any]:
    """Return the `SIZES` that have a value in `options`."""
    values = {size: getattr(options, size) for size in SIZES}
    return {size: value for size, value in values.items() if value is not None}


def tree_parameters(name: str) -> set[str]:
    """Return the parameters of a tree policy's constructor. A ready-made object has none."""
    part = registry.find("tree", name)
    return set(inspect.signature(part).parameters) if inspect.isclass(part) else set()


def _choose_tree(
    options: DraftOptions, *, must_be_reproducible: bool
) -> tuple[str, dict[str, Any]]:
    """Return the name of the tree policy, and the sizes for its constructor."""
    sizes, option_of_size = _translate_sizes(options)
    name = options.tree or _implied_tree(sizes)

    # Upstream's `--total-token -1` asks for an automatic size, so --depth and --top-k are then
    # ignored.
    has_only_upstream_sizes = set(option_of_size.values()) <= {"depth", "top_k"}
    asks_for_automatic_size = options.total_token == _AUTOMATIC_TOTAL_TOKEN
    if asks_for_automatic_size and not options.tree and has_only_upstream_sizes:
        name = "auto"
        sizes = {}
    if options.tree == "auto":  # This check comes first, because `auto` may become a chain below.
        _refuse_unused_sizes(name, sizes, option_of_size)

    # The automatic tree depends on measured times, so it suits neither a schedule nor a
    # reproducible run. Those two cases get a chain, unless the user chose another tree or gave a
    # size other than --levels.
    is_scheduled = options.schedule != "fixed"
    leaves_shape_open = options.tree in (None, "auto") and set(sizes) <= {"levels"}
    if (is_scheduled or must_be_reproducible) and leaves_shape_open:
        name = "chain"
    _refuse_unused_sizes(name, sizes, option_of_size)
    if is_scheduled and name == "chain":
        sizes.setdefault("levels", _SCHEDULED_CHAIN_LEVELS)
    return name, sizes


def _implied_tree(sizes: dict[str, Any]) -> str:
    if "tree_choices" in sizes:
        return "static"
    return "dynamic" if sizes else "auto"


def _translate_sizes(options: DraftOptions) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the given sizes under this project's names, and the option that gave each size."""
    sizes = given_sizes(options)
    option_of_size = {size: size for size in sizes}
    for upstream_option, (size, offset) in _UPSTREAM_SIZES.items():
        value = getattr(options, upstream_option)
        if value is None:
            continue
        require(size not in sizes, f"give {flag(size)} or {flag(upstream_option)}, not both")
        if value != _AUTOMATIC_TOTAL_TOKEN:
            sizes[size] = value + offset
            option_of_size[size] = upstream_option
    return sizes, option_of_size


def _refuse_unused_sizes(name: str, sizes: dict[str, Any], option_of_size: dict[str, str]) -> None:
    """Refuse the sizes that the tree policy `name` has no parameter for."""
    parameters = tree_parameters(name)
    unused_flags = [flag(option_of_size[size]) for size in sizes if size not in parameters]
    usable_flags = [flag(size) for size in SIZES if size in parameters]
    usable = ", ".join(usable_flags) if usable_flags else "no sizes"
    require(
        not unused_flags,
        f"{' and '.join(unused_flags)} cannot be used with --tree {name}, which takes {usable}",
    )
