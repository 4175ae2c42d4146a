"""Average the weights of heads, such as two stages of one training."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from tyro.conf import Positional

from eagle.cli.running import as_main, parse
from eagle.errors import require
from eagle.heads.base import OWN_KEY, HeadFiles
from eagle.heads.storage import StoredHead, head_path, write_head
from eagle.utils.flags import arg


@dataclass(frozen=True)
class Options:
    """Average the weights of heads. Use heads of which one was fine-tuned from another.

    Example:
      python examples/average_heads.py stage-1 stage-2 -o averaged
      python examples/average_heads.py bundled fine-tuned -o averaged
    """

    heads: Positional[tuple[str, ...]]
    """Two or more heads of one shape and draft vocabulary. The result has the last one's config."""
    output_dir: Annotated[Path, arg(aliases=["-o"])]
    """The folder to write. It must not exist."""


def _open(name: str) -> StoredHead:
    return StoredHead(head_path(name), None)


def _ids(head: StoredHead) -> list[int] | None:
    return None if head.vocabulary is None else head.vocabulary.tolist()


def average(heads: Sequence[StoredHead]) -> HeadFiles:
    last, tensors = heads[-1], [head.files().weights for head in heads]
    for head, own in zip(heads, tensors, strict=True):
        require(
            head.config == last.config and own.keys() == tensors[-1].keys(),
            f"{head.name} and {last.name} differ in kind or shape",
        )
        require(_ids(head) == _ids(last), f"{head.name} and {last.name} draft different tokens")
    weights = {
        name: torch.stack([own[name].float() for own in tensors]).mean(0).to(tensor.dtype)
        for name, tensor in tensors[-1].items()
    }
    fields = dict(last.fields)
    if OWN_KEY in fields:
        fields[OWN_KEY] = fields[OWN_KEY] | {"average_of": [Path(h.name).name for h in heads]}
    return HeadFiles(last.config, fields, weights, last.vocabulary)


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(Options, arguments, program)
    folder = options.output_dir
    require(len(options.heads) > 1, "give two or more heads")
    require(not folder.exists(), f"{folder} exists; choose another --output-dir")
    heads = [_open(name) for name in options.heads]
    write_head(folder, heads[-1].kind, average(heads))


main = as_main(command, "average_heads.py")

if __name__ == "__main__":
    sys.exit(main())
