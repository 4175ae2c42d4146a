"""Decide every default of a method's options, in one pure function."""

import inspect
from dataclasses import replace
from typing import Any

from eagle import registry
from eagle.drafters.loader import FASTEST
from eagle.errors import require
from eagle.options import DraftOptions, drafter_names, flag

# Each of upstream's options stands for one of ours, and this number is added to its value.
_UPSTREAM = {"depth": ("levels", 1), "total_token": ("nodes", -1), "top_k": ("width", 0)}
SIZES = ("levels", "nodes", "width", "min_probability", "min_to_expand", "tree_choices")
TREE_OPTIONS = ("tree", *SIZES, *_UPSTREAM)
_SCHEDULED_CHAIN = 20  # The levels of a chain under a schedule, as in transformers.


def resolve(options: DraftOptions, *, is_exact: bool, has_graphs: bool) -> DraftOptions:
    """Return options that name the drafters and the tree, and give its sizes by our names.

    Unless the rule `is_exact`, the output depends on the tree, which then must not follow timings.
    """
    if options.drafter == "none":
        return DraftOptions(drafter="none")
    name, sizes = _tree(options, reproducible=not is_exact)
    tree, drafter = registry.find("tree", name), options.drafter
    if drafter == "auto":
        drafter = "+".join(named_drafters(options))
        # Lookup is nearly free under a tree that can pause it, but no CUDA graph can hold it.
        if getattr(tree, "pauses_drafters", False) and not has_graphs:
            drafter += "+lookup"
    values: dict[str, Any] = dict.fromkeys(TREE_OPTIONS) | sizes | {"tree": name}
    if getattr(tree, "follows_timings", False) and options.quantize_drafter == "auto":
        values["quantize_drafter"] = FASTEST
    return replace(options, drafter=drafter, **values)


def named_drafters(options: DraftOptions) -> list[str]:
    """Return the drafters that --drafter or the paths beside it name."""
    if options.drafter == "auto":
        return ["model" if options.drafter_path and not options.ea_model_path else "head"]
    return [] if options.drafter == "none" else drafter_names(options.drafter)


def tree_parameters(name: str) -> set[str]:
    found = registry.find("tree", name)
    return set(inspect.signature(found).parameters) if inspect.isclass(found) else set()


def _tree(options: DraftOptions, *, reproducible: bool) -> tuple[str, dict[str, Any]]:
    sizes, flags = _given_sizes(options)
    name = options.tree or ("static" if "tree_choices" in sizes else "dynamic" if sizes else "auto")
    if options.total_token == -1 and not options.tree and {*flags.values()} <= {"depth", "top_k"}:
        name, sizes = "auto", {}  # Upstream also picks a size by timing the target.
    if options.tree == "auto":
        _refuse_unread(name, sizes, flags)
    scheduled = options.schedule != "fixed"
    if (scheduled or reproducible) and options.tree in (None, "auto") and {*sizes} <= {"levels"}:
        name = "chain"
    _refuse_unread(name, sizes, flags)
    if scheduled and name == "chain":
        sizes.setdefault("levels", _SCHEDULED_CHAIN)
    return name, sizes


def _given_sizes(options: DraftOptions) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the given values under our names, and the option that gave each one."""
    sizes = {name: value for name in SIZES if (value := getattr(options, name)) is not None}
    flags = {name: name for name in sizes}
    for theirs, (ours, offset) in _UPSTREAM.items():
        if (value := getattr(options, theirs)) is not None:
            require(ours not in sizes, f"give {flag(ours)} or {flag(theirs)}, not both")
            if value != -1:
                sizes[ours], flags[ours] = value + offset, theirs
    return sizes, flags


def _refuse_unread(name: str, sizes: dict[str, Any], flags: dict[str, str]) -> None:
    parameters = tree_parameters(name)
    unread = [flag(flags[size]) for size in sizes if size not in parameters]
    takes = ", ".join(flag(size) for size in SIZES if size in parameters) or "no sizes"
    require(
        not unread, f"{' and '.join(unread)} cannot be used with --tree {name}, which takes {takes}"
    )
