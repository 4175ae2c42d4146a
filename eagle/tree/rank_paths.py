"""Read --tree-choices, which gives the shape of a static tree.

Each node is written as its rank path: the rank of each step from the root down to it, where rank 0
is the drafter's likeliest token. So [[0], [1], [0, 0]] is a root with two children, of which the
likelier one has a child. The flag takes such a list as JSON, a file that holds one, or the name of
a published tree.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from eagle.core.policy import RankPaths
from eagle.errors import EagleError, require
from eagle.options import MAX_LEVELS, MAX_NODES, MAX_WIDTH
from eagle.utils.records import read_json

EAGLE1_TREE = "mc_sim_7b_63"

# In these strings each word is a path, and each digit is a rank. EAGLE-1's tree has 25 nodes.
# Medusa published a different tree of 63 nodes under the same name, so Medusa's gets a prefix.
_PUBLISHED_TREES = {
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
    """Check a value of --tree-choices, and return its distinct paths in sorted order.

    None stands for EAGLE-1's tree.
    """
    if choices is None:
        choices = EAGLE1_TREE
    paths = _parse(choices) if isinstance(choices, str) else choices

    if not isinstance(paths, list | tuple) or not 1 <= len(paths) <= MAX_NODES:
        raise EagleError(f"--tree-choices must be a list of 1 to {MAX_NODES} rank paths")
    for path in paths:
        require(
            _is_rank_path(path),
            f"--tree-choices: {path} must be 1 to {MAX_LEVELS} ranks from 0 to {MAX_WIDTH - 1}",
        )

    distinct_paths = {tuple(path) for path in paths}
    for path in paths:
        parent = path[:-1]
        require(
            len(parent) == 0 or tuple(parent) in distinct_paths,
            f"--tree-choices has {path} but not its parent {parent}",
        )
    return tuple(sorted(distinct_paths))


def _is_rank_path(path: object) -> bool:
    if not isinstance(path, list | tuple) or not 1 <= len(path) <= MAX_LEVELS:
        return False
    # The type is compared exactly, because `isinstance` would take JSON's true for the rank 1.
    return all(type(rank) is int and 0 <= rank < MAX_WIDTH for rank in path)


def _parse(text: str) -> object:
    """Return the paths that `text` gives, without checking them.

    `text` is the name of a published tree, a JSON list, or the name of a JSON file.
    """
    if text in _PUBLISHED_TREES:
        words = _PUBLISHED_TREES[text].split()
        return [[int(digit) for digit in word] for word in words]

    if text.lstrip().startswith("["):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise EagleError(
                "--tree-choices is not valid JSON; write it like [[0],[1],[0,0]]"
            ) from None

    names = ", ".join(_PUBLISHED_TREES)
    require(
        Path(text).is_file(),
        f"--tree-choices {text!r} is not {names}, a list of rank paths or a file",
    )
    return read_json(Path(text))
