"""Read --tree-choices, the shape of a static tree."""

import json
from collections.abc import Sequence
from pathlib import Path

from eagle.core.policy import RankPaths
from eagle.errors import EagleError, require
from eagle.options import MAX_LEVELS, MAX_NODES, MAX_WIDTH
from eagle.utils.records import read_json

EAGLE1_TREE = "mc_sim_7b_63"
# Each digit is a rank. EAGLE-1's tree has 25 nodes, and Medusa's has 63 under the same name.
_NAMED = {
    EAGLE1_TREE: """
        0 1 2 3 00 01 02 10 11 20 21 30 000 001 002 010 011 020 021 100 0000 0001 0002 00000 00001
    """,
    f"medusa_{EAGLE1_TREE}": """
        0 1 2 3 4 5 6 7 8 9 00 01 02 03 04 05 06 07 08 09 10 11 12 13 14 15 16 20 21 22 30 31 40
        50 60 70 80 90 000 001 002 003 004 005 006 007 008 009 010 011 012 020 021 030 040 050 060
        070 100 101 200 0000 0001
    """,
}


def read_rank_paths(choices: str | Sequence[Sequence[int]] | None) -> RankPaths:
    """Return the distinct paths in sorted order. None stands for EAGLE-1's tree."""
    listed = _parse(choices) if isinstance(choices, str | None) else choices
    if not isinstance(listed, list | tuple) or not 1 <= len(listed) <= MAX_NODES:
        raise EagleError(f"--tree-choices must be a list of 1 to {MAX_NODES} rank paths")
    for path in listed:
        require(
            isinstance(path, list | tuple)
            and 1 <= len(path) <= MAX_LEVELS
            and all(type(rank) is int and 0 <= rank < MAX_WIDTH for rank in path),
            f"--tree-choices: {path} must be 1 to {MAX_LEVELS} ranks from 0 to {MAX_WIDTH - 1}",
        )
    paths = {tuple(path) for path in listed}
    for path in listed:
        require(
            len(path) == 1 or tuple(path[:-1]) in paths,
            f"--tree-choices has {path} but not its parent {path[:-1]}",
        )
    return tuple(sorted(paths))


def _parse(text: str | None) -> object:
    if text is None or text in _NAMED:
        return [list(map(int, path)) for path in _NAMED[text or EAGLE1_TREE].split()]
    if not text.lstrip().startswith("["):
        require(
            Path(text).is_file(),
            f"--tree-choices {text!r} is not {', '.join(_NAMED)}, a list of rank paths or a file",
        )
        return read_json(Path(text))
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        fix = "write it like [[0],[1],[0,0]]"
        raise EagleError(f"--tree-choices is not valid JSON; {fix}") from None
