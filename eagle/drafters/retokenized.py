"""Draft with a language model that has another tokenizer than the target. They share only text.

The draft model reads the text in its own tokens. Each token that it may write next counts for the
target's first token of the same characters. A poor match costs acceptance, and nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.core.target import Decoder, ForwardBatch
from eagle.core.tensors import padded, take, to_device
from eagle.core.tree_mask import TreeMask

# A tokenizer treats the start of a text apart, so each piece of text is put after this character.
_ANCHOR = "\N{SNOWMAN}"
_LONGEST_WORD = 16  # In the target's tokens. A longer one is cut anywhere.


class Codec:
    """Turns pieces from the middle of a text into tokens, and back."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._anchor: list[int] = tokenizer.encode(_ANCHOR, add_special_tokens=False)
        self._start = len(self._decode([self._anchor])[0])
        self.size = len(tokenizer)
        self.first: list[int] = tokenizer.encode("") or self.encode(["\n"])[0]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        found = self._tokenizer(
            [_ANCHOR + each for each in texts], add_special_tokens=False, verbose=False
        )
        return [ids[len(self._anchor) :] for ids in found["input_ids"]]

    def decode(self, pieces: Sequence[Sequence[int]]) -> list[str]:
        known = [[*self._anchor, *(n for n in ids if n < self.size)] for ids in pieces]
        return [text[self._start :] for text in self._decode(known)]

    def _decode(self, pieces: list[list[int]]) -> list[str]:
        return self._tokenizer.batch_decode(
            pieces, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


class RetokenizedDrafter(Drafter):
    joins = True

    def __init__(self, decoder: Decoder, own: Codec, target: Codec, vocab_size: int) -> None:
        self.decoder, self.own, self.target = decoder, own, target
        texts = own.decode([[n] for n in range(min(own.size, decoder.vocab_size))])
        firsts = {
            number: ids[0]
            for number, (text, ids) in enumerate(zip(texts, target.encode(texts), strict=True))
            if ids and ids[0] < vocab_size and "\N{REPLACEMENT CHARACTER}" not in text
        }
        self.vocabulary = frozenset(firsts.values())
        self._sources = to_device(list(firsts), decoder.device)
        self._ids, self._places = to_device([*firsts.values()], decoder.device).unique(
            return_inverse=True
        )

    def start(self, rows: int, capacity: int) -> Drafting:
        return _Drafting(self, rows)

    def translated(self, logits: Tensor) -> Guess:
        own = logits.float().softmax(-1).index_select(2, self._sources)
        summed = own.new_zeros(*own.shape[:2], len(self._ids)).index_add_(2, self._places, own)
        return Guess(summed.log(), self._ids)


@dataclass
class _Row:
    """The next tokens may still change how the last word is cut, so it is never committed."""

    word: list[int] = field(default_factory=list)  # In the target's tokens.
    unread: list[int] = field(default_factory=list)  # The draft model's tokens before the word.


class _Drafting(Drafting):
    _logits: Tensor  # [rows, nodes, vocab] After each node of the frontier.
    _mask: TreeMask  # That of each node's last token.

    def __init__(self, drafter: RetokenizedDrafter, rows: int) -> None:
        self._drafter, self._decoder = drafter, drafter.decoder
        self._cache: Any = drafter.decoder.new_cache(rows)
        self._rows = [_Row(unread=list(drafter.own.first)) for _ in range(rows)]
        self._has_prompt = self._is_at_work = False

    def advance(self, committed: Committed) -> None:
        self._end_round()
        own, target, whole = self._drafter.own, self._drafter.target, []
        firsts = committed.tokens[:, : 0 if self._has_prompt else 1].tolist()
        following = zip(committed.next_tokens.tolist(), committed.counts, strict=True)
        for row, first, (tokens, count) in zip(self._rows, firsts, following, strict=True):
            text = row.word + first + tokens[:count]
            lasts = target.decode([[token] for token in text[-_LONGEST_WORD:]])
            starts = [n - len(lasts) for n in range(len(lasts)) if _starts_word(lasts, n)]
            cut = max(starts, default=-len(lasts))
            whole.append(text[:cut])
            row.word = text[cut:]
        for row, ids in zip(self._rows, own.encode(target.decode(whole)), strict=True):
            row.unread += ids
        # A row whose whole text is still one word, such as a number, has a count of 0.
        counts = [len(row.unread) for row in self._rows]
        if max(counts) > _LONGEST_WORD:
            unread = padded([row.unread for row in self._rows], self._decoder.device)
            self._decoder.forward(ForwardBatch(tokens=unread, cache=self._cache, counts=counts))
            for row in self._rows:
                row.unread = []
        self._has_prompt, self._device = True, committed.tokens.device

    def guess(self) -> Guess:
        self._start_round()
        guess = self._drafter.translated(self._logits)
        assert guess.tokens is not None
        return Guess(guess.log_probabilities.to(self._device), guess.tokens.to(self._device))

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._start_round()
        pieces = self._pieces([[token] for token in tokens.flatten().tolist()])
        self._run(parents.to(self._decoder.device), pieces)

    def join(self, other: Self) -> None:
        self._end_round()
        other._end_round()
        self._cache.join(other._cache)
        self._rows += other._rows

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._end_round()
        self._cache.keep_rows(rows)
        self._rows = [self._rows[row] for row in rows]

    def _start_round(self) -> None:
        if not self._is_at_work:
            rows, device = len(self._rows), self._decoder.device
            words = self._pieces([row.word for row in self._rows])
            self._mask, self._is_at_work = TreeMask.empty(rows, device), True
            pieces = [row.unread + word for row, word in zip(self._rows, words, strict=True)]
            self._run(torch.zeros(rows, 1, dtype=torch.long, device=device), pieces)

    def _end_round(self) -> None:
        """The unread tokens have been run, and are in the first scratch slots."""
        if self._is_at_work:
            self._cache.commit(None, [len(row.unread) for row in self._rows])
            for row in self._rows:
                row.unread = []
        self._is_at_work = False

    def _pieces(self, tokens: Sequence[Sequence[int]]) -> list[list[int]]:
        """A special token has no text, so it is read as the start of one."""
        own = self._drafter.own
        return [ids or own.first for ids in own.encode(self._drafter.target.decode(tokens))]

    def _run(self, parents: Tensor, pieces: list[list[int]]) -> None:
        """Run each node's piece as a chain below its parent's last token."""
        (rows, nodes), device, above = parents.shape, parents.device, self._mask
        tokens = padded(pieces, device).view(rows, -1)
        longest = tokens.shape[1] // nodes
        inherited = take(above.visible, parents).repeat_interleave(longest, 1)
        chains = torch.block_diag(*[TreeMask.causal(1, longest, device).visible[0]] * nodes)
        visible = torch.cat([inherited, chains.expand(rows, -1, -1)], 2)
        depths = torch.cat([above.depths, visible.sum(2) - 1], 1)
        batch = ForwardBatch(tokens=tokens, cache=self._cache, mask=TreeMask(depths, visible))
        logits = self._decoder.forward(batch).logits
        counts = to_device(list(map(len, pieces)), device).view(rows, nodes)
        lasts = torch.arange(nodes, device=device) * longest + counts - 1
        self._logits, self._mask = take(logits, lasts), TreeMask(depths, take(visible, lasts))


def _starts_word(texts: Sequence[str], place: int) -> bool:
    """A run of spaces stays whole, because tokenizers cut it differently before a word."""
    return place > 0 and texts[place][:1].isspace() and not texts[place - 1][-1:].isspace()
