"""Draft with a language model that has another tokenizer than the target.

The two models share only text, so tokens are translated in both directions.

- **Reading.** The target's tokens are decoded, and encoded again for the draft model. The text's
  last word is held back from the draft model's cache, because the next tokens may still change how
  that word is tokenized. That word is run again in each round. The tokens before it are *pending*
  from the time they are translated until they enter the cache.
- **Guessing.** Each token of the draft model is mapped to the first token that the target would use
  for the same characters. A target token's probability is the sum over the tokens that map to it.

A node of the tree is one target token, which may translate into several tokens of the draft model.
Those tokens are called the node's *piece*. A poor translation lowers acceptance, but cannot change
the output.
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

# A tokenizer treats the start of a text specially, for example by adding a space. To avoid that,
# this character is put in front of each fragment, and its tokens are then removed from the result.
_DUMMY_PREFIX = "\N{SNOWMAN}"

_MAX_WORD_TOKENS = 16  # At most this many of the target's tokens are held back as the last word.
# If more tokens than this are waiting to enter the draft model's cache, they are run in a separate
# forward pass before the round.
_MAX_PENDING_TOKENS = 16


class Codec:
    """A tokenizer for fragments from the middle of a text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Tokenizers treat the start of a text specially. So `encode` and `decode` put a dummy
        # prefix before each fragment, and cut it off their result.
        self._prefix_ids: list[int] = tokenizer.encode(_DUMMY_PREFIX, add_special_tokens=False)
        self._prefix_text_length = len(self._decode_whole([self._prefix_ids])[0])
        self.vocab_size = len(tokenizer)

        # A text starts with the tokenizer's own start tokens, or with a newline if it has none.
        self.start_tokens: list[int] = tokenizer.encode("")
        if not self.start_tokens:
            self.start_tokens = self.encode(["\n"])[0]

    def encode(self, fragments: Sequence[str]) -> list[list[int]]:
        """Return the tokens that each fragment would have in the middle of a text."""
        prefixed = [_DUMMY_PREFIX + fragment for fragment in fragments]
        encoded = self._tokenizer(prefixed, add_special_tokens=False, verbose=False)
        return [ids[len(self._prefix_ids) :] for ids in encoded["input_ids"]]

    def decode(self, fragments: Sequence[Sequence[int]]) -> list[str]:
        """Return the text of each list of tokens. Special tokens and unknown ids have no text."""
        # At the start of a text, a tokenizer may strip a leading space. So each fragment is decoded
        # after a dummy prefix, which is then cut off.
        prefixed = []
        for ids in fragments:
            known_ids = [id_ for id_ in ids if id_ < self.vocab_size]
            prefixed.append(self._prefix_ids + known_ids)
        return [text[self._prefix_text_length :] for text in self._decode_whole(prefixed)]

    def _decode_whole(self, texts: list[list[int]]) -> list[str]:
        return self._tokenizer.batch_decode(
            texts, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


class RetokenizedDrafter(Drafter):
    """A draft model whose tokens are translated into the target's."""

    skips_images = True  # The draft model reads only the text around an image.
    joins = True  # New requests can join a running batch.

    def __init__(
        self, decoder: Decoder, draft_codec: Codec, target_codec: Codec, target_vocab_size: int
    ) -> None:
        self.decoder = decoder
        self.draft_codec = draft_codec
        self.target_codec = target_codec

        target_id_of = self._map_tokens(target_vocab_size)
        self.vocabulary = frozenset(target_id_of.values())

        # Several draft tokens may map to one target token. `_target_ids` lists the distinct target
        # tokens. `_index_in_target_ids` says where each translatable draft token's match is in it.
        self._translatable_draft_ids = to_device(list(target_id_of), decoder.device)
        mapped_ids = to_device(list(target_id_of.values()), decoder.device)
        self._target_ids, self._index_in_target_ids = mapped_ids.unique(return_inverse=True)

    def start(self, rows: int, capacity: int) -> Drafting:
        return _RetokenizedDrafting(self, rows)

    def translate_logits(self, logits: Tensor, device: torch.device) -> Guess:
        """Turn the draft model's logits [rows, nodes, vocab] into a guess of target tokens."""
        rows, nodes, _ = logits.shape
        draft_probs = logits.float().softmax(-1).index_select(2, self._translatable_draft_ids)
        # Each target token gets the summed probability of the draft tokens that map to it.
        target_probs = draft_probs.new_zeros(rows, nodes, len(self._target_ids))
        target_probs.index_add_(2, self._index_in_target_ids, draft_probs)
        return Guess(target_probs.log().to(device), self._target_ids.to(device))

    def to_draft_tokens(self, fragments: Sequence[Sequence[int]]) -> list[list[int]]:
        """Translate each list of the target's tokens into the draft model's tokens."""
        return self.draft_codec.encode(self.target_codec.decode(fragments))

    def _map_tokens(self, target_vocab_size: int) -> dict[int, int]:
        """Map each token of the draft model to the target's first token for the same characters."""
        draft_vocab_size = min(self.draft_codec.vocab_size, self.decoder.vocab_size)
        texts = self.draft_codec.decode([[draft_id] for draft_id in range(draft_vocab_size)])

        target_id_of = {}
        for draft_id, target_ids in enumerate(self.target_codec.encode(texts)):
            # A token that holds only some bytes of a character cannot be decoded alone.
            is_partial_character = "\N{REPLACEMENT CHARACTER}" in texts[draft_id]
            if target_ids and target_ids[0] < target_vocab_size and not is_partial_character:
                target_id_of[draft_id] = target_ids[0]
        return target_id_of


@dataclass
class _Row:
    """The end of one row's text, which is not yet in the draft model's cache."""

    pending: list[int]
    """The complete words that are not yet in the cache, as the draft model's tokens."""
    last_word: list[int] = field(default_factory=list)
    """The word after `pending`, as the target's tokens. Its last token is the root."""


class _RetokenizedDrafting(Drafting):
    """A retokenized draft model's state for one batch.

    Each round begins with one forward pass over each row's `pending` tokens and its `last_word`.
    That pass is put off until the round asks for a guess. It writes to the cache's scratch slots,
    and only the `pending` tokens are committed when the round ends.
    """

    _logits: Tensor  # These are the logits [rows, nodes, vocab] after each node of the frontier.
    # For each frontier node, this says what the last token of its piece attends to.
    _mask: TreeMask

    def __init__(self, drafter: RetokenizedDrafter, rows: int) -> None:
        self._drafter = drafter
        self._decoder = drafter.decoder
        self._cache: Any = drafter.decoder.new_cache(rows)
        self._rows = [_Row(pending=list(drafter.draft_codec.start_tokens)) for _ in range(rows)]
        self._has_read_prompts = False
        self._is_in_round = False

    def advance(self, committed: Committed) -> None:
        self._end_round()
        self._engine_device = committed.tokens.device

        # Split each row's text into complete words, which are translated now, and its last word.
        complete_words = []
        for row, new_tokens in zip(self._rows, self._new_tokens(committed), strict=True):
            text = row.last_word + new_tokens
            word_start = _start_of_last_word(text, self._drafter.target_codec)
            complete_words.append(text[:word_start])
            row.last_word = text[word_start:]

        translations = self._drafter.to_draft_tokens(complete_words)
        for row, draft_tokens in zip(self._rows, translations, strict=True):
            row.pending += draft_tokens

        if max(len(row.pending) for row in self._rows) > _MAX_PENDING_TOKENS:
            self._prefill_pending()
        self._has_read_prompts = True  # Only the first call of `advance` brings the prompts.

    def guess(self) -> Guess:
        self._start_round()
        return self._drafter.translate_logits(self._logits, self._engine_device)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._start_round()
        pieces = self._pieces_of([[token] for token in tokens.flatten().tolist()])
        self._run_pieces(parents.to(self._decoder.device), pieces)

    def join(self, other: Self) -> None:
        self._end_round()
        other._end_round()
        self._cache.join(other._cache)
        self._rows += other._rows

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._end_round()
        self._cache.keep_rows(rows)
        self._rows = [self._rows[row] for row in rows]

    def _new_tokens(self, committed: Committed) -> list[list[int]]:
        """Return the target's tokens that each row's text has gained, up to the new root."""
        rows = zip(committed.next_tokens.tolist(), committed.counts, strict=True)
        new_tokens = [tokens[:count] for tokens, count in rows]
        if not self._has_read_prompts:
            # `committed` holds the prompts, and `next_tokens` lacks the first token of each.
            first_tokens = committed.tokens[:, 0].tolist()
            for tokens, first_token in zip(new_tokens, first_tokens, strict=True):
                tokens.insert(0, first_token)
        return new_tokens

    def _prefill_pending(self) -> None:
        """Run and commit every row's pending tokens."""
        # A row has no pending tokens if its new text is all one word, such as a long number.
        pending = [row.pending for row in self._rows]
        batch = ForwardBatch(
            tokens=padded(pending, self._decoder.device),
            cache=self._cache,
            counts=[len(tokens) for tokens in pending],
        )
        self._decoder.forward(batch)
        for row in self._rows:
            row.pending = []

    def _start_round(self) -> None:
        """Compute the roots' logits, unless this round has done so already."""
        if self._is_in_round:
            return
        self._is_in_round = True

        # The root's piece is everything that the cache lacks: the pending tokens and the last word.
        words = self._pieces_of([row.last_word for row in self._rows])
        pieces = [row.pending + word for row, word in zip(self._rows, words, strict=True)]

        rows = len(self._rows)
        # A root has no parent, but `_run_pieces` needs one. The mask of an empty tree has a single
        # node, number 0, which sees only the cached text. That node stands in as the parent.
        self._mask = TreeMask.empty(rows, self._decoder.device)
        parents = torch.zeros(rows, 1, dtype=torch.long, device=self._decoder.device)
        self._run_pieces(parents, pieces)

    def _end_round(self) -> None:
        """Keep the pending tokens in the cache, and drop the rest of what this round has run."""
        if not self._is_in_round:
            return
        self._is_in_round = False

        # `_start_round` ran the pending tokens first, so they are in the first temporary slots of
        # the cache. `path=None` selects those slots.
        self._cache.commit(path=None, counts=[len(row.pending) for row in self._rows])
        for row in self._rows:
            row.pending = []

    def _pieces_of(self, fragments: Sequence[Sequence[int]]) -> list[list[int]]:
        """Translate lists of the target's tokens into pieces, none of which is empty.

        A special token has no text, so the draft model reads it as the start of a new text.
        """
        start_tokens = self._drafter.draft_codec.start_tokens
        pieces = self._drafter.to_draft_tokens(fragments)
        return [piece if piece else start_tokens for piece in pieces]

    def _run_pieces(self, parents: Tensor, pieces: list[list[int]]) -> None:
        """Run one level of the tree, and make it the frontier.

        `parents` [rows, nodes] index the old frontier, and `pieces` lists the new nodes row by row.
        Each piece runs as a chain below the last token of its parent's piece.
        """
        rows, nodes = parents.shape
        device = parents.device
        # Every piece is padded to the same length, and a row's pieces lie end to end.
        tokens = padded(pieces, device).view(rows, -1)
        piece_length = tokens.shape[1] // nodes

        # A token sees the slots that its parent node saw, and its own piece up to itself.
        sees_ancestors = take(self._mask.visible, parents).repeat_interleave(piece_length, 1)
        causal = TreeMask.causal(1, piece_length, device).visible[0]
        sees_own_piece = torch.block_diag(*[causal] * nodes).expand(rows, -1, -1)
        visible = torch.cat([sees_ancestors, sees_own_piece], 2)
        depths = torch.cat([self._mask.depths, visible.sum(2) - 1], 1)

        batch = ForwardBatch(tokens=tokens, cache=self._cache, mask=TreeMask(depths, visible))
        logits = self._decoder.forward(batch).logits

        # From here on, each node is represented by the last real token of its piece.
        true_lengths = to_device([len(piece) for piece in pieces], device).view(rows, nodes)
        piece_starts = torch.arange(nodes, device=device) * piece_length
        last_tokens = piece_starts + true_lengths - 1
        self._logits = take(logits, last_tokens)
        self._mask = TreeMask(depths, take(visible, last_tokens))


def _start_of_last_word(text: Sequence[int], codec: Codec) -> int:
    """Return the index of the token at which the last word of `text` starts.

    A word includes all the whitespace before it, because a tokenizer splits a run of spaces
    differently once a word follows. A word of more than `_MAX_WORD_TOKENS` is cut to that length.
    """
    tail_start = max(len(text) - _MAX_WORD_TOKENS, 0)
    tail_texts = codec.decode([[token] for token in text[tail_start:]])

    for index in reversed(range(1, len(tail_texts))):
        starts_with_space = tail_texts[index][:1].isspace()
        follows_space = tail_texts[index - 1][-1:].isspace()
        if starts_with_space and not follows_space:
            return tail_start + index
    return tail_start
