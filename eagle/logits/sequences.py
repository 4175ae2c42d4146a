"""Processors that look at the last few tokens of a text: biases, banned words and n-grams."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from eagle.core.frontier import TokenPath
from eagle.core.processor import LogitsProcessor, Nodes
from eagle.core.tensors import to_device

_Followers = defaultdict[TokenPath, set[int]]


class SequenceBias(LogitsProcessor):
    """Add a bias to the token that would complete a sequence. A bias of -inf bans the sequence.

    It keeps nothing about an answer, so all the answers of a request share one. The constructor
    does not touch the device, so that it can run on another thread than the one that decodes.
    """

    def __init__(self, biases: Iterable[tuple[Sequence[int], float]]) -> None:
        self._after = defaultdict[TokenPath, dict[int, float]](dict)
        for (*before, last), bias in biases:
            self._after[tuple(before)][last] = bias
        single_tokens = self._after.pop((), {})
        self._single_ids = torch.tensor(list(single_tokens), dtype=torch.long, device="cpu")
        self._single_biases = torch.tensor(list(single_tokens.values()), device="cpu")
        self._lengths = {len(before) for before in self._after}
        self._bias_by_token: Tensor | None = None  # [vocab] It is made at the first call.

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        if self._bias_by_token is None:
            bias_by_token = self._single_biases.new_zeros(logits.shape[1])
            bias_by_token[self._single_ids] = self._single_biases
            self._bias_by_token = bias_by_token.to(logits.device, non_blocking=True)
        logits += self._bias_by_token
        if not self._lengths:
            return
        recent = nodes.last_tokens(max(self._lengths))
        for node, path in nodes.paths.items():
            text = recent + path
            for length in self._lengths:
                biases = self._after.get(text[-length:]) if len(text) >= length else None
                if biases:
                    values = to_device(list(biases.values()), logits.device, logits.dtype)
                    logits[node, list(biases)] += values


class NoRepeatedNgrams(LogitsProcessor):
    """Ban the n-grams that the text already has or, if there is a `source`, those of the source."""

    def __init__(self, size: int, source: Sequence[int] | None = None) -> None:
        self._size, self._is_fixed, self._read = size, source is not None, 0
        self._followers = _followers(source or (), size)

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        size, recent = self._size, nodes.last_tokens(self._size - 1)
        if not self._is_fixed:
            unread = nodes.last_tokens(nodes.answer.length - self._read + size - 1)
            for before, tokens in _followers(unread, size).items():
                self._followers[before] |= tokens
            self._read = nodes.answer.length
        banned = []
        for node, path in nodes.paths.items():
            text = recent + path
            if len(text) >= size - 1:
                before = text[len(text) - size + 1 :]
                drafted = () if self._is_fixed else _followers(text, size)[before]
                banned += [(node, token) for token in (*self._followers.get(before, ()), *drafted)]
        if banned:
            logits[to_device(banned, logits.device).unbind(1)] = -torch.inf


def _followers(text: Sequence[int], size: int) -> _Followers:
    """Return the last tokens of the text's n-grams, by the tokens before them."""
    found = _Followers(set)
    for end in range(size - 1, len(text)):
        found[tuple(text[end - size + 1 : end])].add(text[end])
    return found
