"""The contents of a head's folder, and the tensor names and keys that all heads share.

A head may draft only a part of the target's vocabulary, which makes its output layer cheaper. Its
file then holds EAGLE-3's maps between the draft vocabulary and the target's.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Fields = dict[str, Any]
"""The keys and values of a config.json."""
Tensors = dict[str, Tensor]
"""Tensors by their names."""

EMBEDDINGS = "embed_tokens.weight"
"""The name of an optional embedding table, which a head uses in place of the target's."""
OFFSETS = "d2t"
"""The name of the draft-to-target map: target id = draft id + d2t[draft id]."""
MEMBERS = "t2d"
"""The name of the mask [vocab] that marks the target ids which are in the draft vocabulary."""
OWN_KEY = "eagle_tree"
"""The key of config.json under which this project records its format and how a head was made."""


class HeadFiles(NamedTuple):
    """The contents of a head's folder, held in memory."""

    config: Any
    """The `HeadConfig` that `fields` describe."""
    fields: Fields
    """The contents of config.json."""
    weights: Tensors
    """The weights, named as in the `nn.Module`. `Head.file_tensors` renames them for the file."""
    vocabulary: Tensor | None
    """The target id of each of the head's logits, ascending. None means the whole vocabulary."""


def as_offsets(vocabulary: Tensor) -> Tensor:
    """Return the d2t tensor of a draft vocabulary, which is given as ascending target ids."""
    return vocabulary - torch.arange(len(vocabulary))


def vocabulary_maps(vocabulary: Tensor, vocab_size: int) -> Tensors:
    """Return the d2t and t2d tensors of a draft vocabulary, under their names in the file.

    A head that drafts the whole vocabulary gets neither, because vLLM would refuse them.
    """
    if len(vocabulary) == vocab_size:
        return {}
    is_member = torch.zeros(vocab_size, dtype=torch.bool)
    is_member[vocabulary] = True
    return {MEMBERS: is_member, OFFSETS: as_offsets(vocabulary)}
