"""Processors that look at the last few tokens of a text: biases, banned words and n-grams.

Each of them looks up a node's last tokens in a table. That happens on the host, so they wait for
the device to give them the tree's tokens. Biases on single tokens need no look-up, and do not wait.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from eagle.core.frontier import TokenPath
from eagle.core.processor import LogitsProcessor, Nodes
from eagle.core.tensors import to_device


class SequenceBias(LogitsProcessor):
    """Add a bias to the token that would complete a sequence. A bias of -inf bans the sequence.

    This processor keeps nothing about an answer, so any number of answers can share one. Its
    constructor does not touch the device, so a server can build it outside the decoding thread.
    """

    def __init__(self, biases: Iterable[tuple[Sequence[int], float]]) -> None:
        # A sequence's last token gets the bias. The tokens before it are the sequence's prefix.
        self._biases_by_prefix: dict[TokenPath, dict[int, float]] = defaultdict(dict)
        for sequence, bias in biases:
            prefix = tuple(sequence[:-1])
            self._biases_by_prefix[prefix][sequence[-1]] = bias

        # The biases on single tokens apply at every node, so they are added as one vector [vocab].
        # That vector is made at the first call, when the device is known.
        token_biases = self._biases_by_prefix.pop((), {})
        self._token_ids = torch.tensor(list(token_biases), dtype=torch.long, device="cpu")
        self._token_biases = torch.tensor(list(token_biases.values()), device="cpu")
        self._bias_vector: Tensor | None = None

        self._prefix_lengths = {len(prefix) for prefix in self._biases_by_prefix}

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        if self._bias_vector is None:
            bias_vector = self._token_biases.new_zeros(logits.shape[1])
            bias_vector[self._token_ids] = self._token_biases
            self._bias_vector = bias_vector.to(logits.device, non_blocking=True)
        logits += self._bias_vector

        if self._prefix_lengths:
            recent_tokens = nodes.last_tokens(max(self._prefix_lengths))
            for node, path in nodes.paths.items():
                self._bias_completions(recent_tokens + path, logits, node)

    def _bias_completions(self, text: TokenPath, logits: Tensor, node: int) -> None:
        """Bias the tokens that would complete a sequence after `text`, which ends at `node`."""
        for length in self._prefix_lengths:
            if length > len(text):
                continue
            biases = self._biases_by_prefix.get(text[-length:])
            if biases:
                values = to_device(list(biases.values()), logits.device, logits.dtype)
                logits[node, list(biases)] += values


class NoRepeatedNgrams(LogitsProcessor):
    """Ban any token that would repeat an n-gram of `size` tokens.

    By default, the n-grams of the prompt and the answer are banned. If the tokens `source` are
    given, the n-grams of `source` are banned instead.
    """

    def __init__(self, size: int, source: Sequence[int] | None = None) -> None:
        self._size = size
        self._bans_ngrams_of_prompt_and_answer = source is None
        self._banned_after = _ngram_endings(source or (), size)
        self._num_indexed = 0  # `_banned_after` covers this many tokens of the text.

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        if self._bans_ngrams_of_prompt_and_answer:
            # These n-grams grow with the answer. Those of a fixed `source` were indexed at the
            # start.
            self._index_new_tokens(nodes)

        recent_tokens = nodes.last_tokens(self._size - 1)
        bans = []
        for node, path in nodes.paths.items():
            for token in self._banned_tokens(recent_tokens + path):
                bans.append((node, token))

        if bans:
            node_ids, token_ids = to_device(bans, logits.device).unbind(1)
            logits[node_ids, token_ids] = -torch.inf

    def _index_new_tokens(self, nodes: Nodes) -> None:
        """Add to `_banned_after` the n-grams that the text has gained since the last call."""
        num_new = nodes.answer.length - self._num_indexed
        text = nodes.last_tokens(num_new + self._size - 1)
        for prefix, tokens in _ngram_endings(text, self._size).items():
            self._banned_after[prefix] |= tokens
        self._num_indexed = nodes.answer.length

    def _banned_tokens(self, text: TokenPath) -> list[int]:
        """Return the tokens that may not follow `text`.

        `text` is the last `size - 1` tokens so far, followed by the drafts on one node's path.
        """
        prefix_start = len(text) - (self._size - 1)
        if prefix_start < 0:
            return []
        prefix = text[prefix_start:]

        banned = list(self._banned_after.get(prefix, ()))
        # `_banned_after` has no n-grams that end in a draft, because those differ by path.
        if self._bans_ngrams_of_prompt_and_answer:
            banned += _ngram_endings(text, self._size)[prefix]
        return banned


def _ngram_endings(text: Sequence[int], size: int) -> defaultdict[TokenPath, set[int]]:
    """Map the first `size - 1` tokens of the text's n-grams to the tokens that complete them."""
    endings: defaultdict[TokenPath, set[int]] = defaultdict(set)
    for start in range(len(text) - size + 1):
        last = start + size - 1
        endings[tuple(text[start:last])].add(text[last])
    return endings
