"""Average the weights of heads, such as two stages of one training."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from tyro.conf import Positional, arg

from eagle.cli.running import as_main, parse
from eagle.errors import require
from eagle.heads.files import OWN_KEY, HeadFiles
from eagle.heads.saving import write_head
from eagle.heads.storage import StoredHead, head_path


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


def average(heads: Sequence[StoredHead]) -> HeadFiles:
    """Return a head whose every weight is the mean of that weight in `heads`."""
    last = heads[-1]
    weights_by_head = [head.files().weights for head in heads]
    last_weights = weights_by_head[-1]

    for head, weights in zip(heads, weights_by_head, strict=True):
        require(
            head.config == last.config and weights.keys() == last_weights.keys(),
            f"{head.name} and {last.name} differ in kind or shape",
        )
        require(
            _draft_vocabulary(head) == _draft_vocabulary(last),
            f"{head.name} and {last.name} draft different tokens",
        )

    means = {}
    for name, last_weight in last_weights.items():
        stacked = torch.stack([weights[name].float() for weights in weights_by_head])
        means[name] = stacked.mean(0).to(last_weight.dtype)

    fields = dict(last.fields)
    if OWN_KEY in fields:
        head_names = [Path(head.name).name for head in heads]
        fields[OWN_KEY] = fields[OWN_KEY] | {"average_of": head_names}
    return HeadFiles(last.config, fields, means, last.vocabulary)


def _draft_vocabulary(head: StoredHead) -> list[int] | None:
    """Return the ids that the head can draft, or None if it drafts every token."""
    return None if head.vocabulary is None else head.vocabulary.tolist()


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(Options, arguments, program)
    folder = options.output_dir
    require(len(options.heads) > 1, "give two or more heads")
    require(not folder.exists(), f"{folder} exists; choose another --output-dir")

    heads = [StoredHead(head_path(name), target=None) for name in options.heads]
    write_head(folder, heads[-1].kind, average(heads))


main = as_main(command, "average_heads.py")

if __name__ == "__main__":
    sys.exit(main())
