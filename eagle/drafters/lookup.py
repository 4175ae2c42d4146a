"""Draft without a model, from the text itself. The guesses have two sources.

**Copying.** The *match* is the longest suffix of the text that occurred earlier, and the drafter
proposes the token that followed it then. The longer the match, the likelier the copy:

    q(copy) = m / (m + 2)    after a match of m tokens

**Recycling** (Token Recycling, Luo et al., 2024). Verification gives the target's logits after
every node, accepted or not. The drafter keeps the best few for each token, and proposes them when
that token comes up again. Together, the recycled tokens get the probability (1 - q(copy)) / 2.

These probabilities are rough estimates, which are needed because trees and schedules rank drafts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from torch import Tensor

from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.core.picking import BestTokens, RankingNoise
from eagle.core.ranking import largest
from eagle.drafters.candidates import MAX_CANDIDATES, Candidates, as_guess, best_candidates
from eagle.drafters.suffix_automaton import SuffixAutomaton

_MAX_RECYCLED = MAX_CANDIDATES - 1  # One place in each guess is kept for the copied token.
_EVEN_ODDS_MATCH = 2  # After a match of this length, the copied token is right half the time.
_RECYCLED_SHARE = 0.5  # Recycled tokens are discounted, because they come from another context.


class LookupDrafter(Drafter):
    """A drafter that copies from the request's text, and recycles the target's earlier logits."""

    skips_images = True  # An image's placeholders must never be copied.
    abstains = True  # This drafter often has no guess.
    joins = True  # New requests can join a running batch.

    def __init__(self, *, recycles: bool = True) -> None:
        self._recycles = recycles

    def start(self, rows: int, capacity: int) -> "LookupDrafting":
        return LookupDrafting(rows, self._recycles)

    def beside_a_model(self) -> "LookupDrafter":
        """Return a lookup that only copies, for use together with a head or a draft model.

        Recycling is left out because a model guesses better than recycled tokens do. Mixing the
        weak recycled tokens with the copied tokens would also hide how often a copy is right.
        """
        return LookupDrafter(recycles=False)


class _Node(NamedTuple):
    """A node of the frontier."""

    token: int
    # This is true if the text has a match, and every draft from the root down to this node is a
    # copy of what followed the match.
    is_copy: bool


@dataclass
class _Row:
    """One answer's history. Answers share nothing, so that their rounds stay independent."""

    matcher: SuffixAutomaton = field(default_factory=SuffixAutomaton)
    recycled: dict[int, Candidates] = field(default_factory=dict)
    """For each token, the target's likeliest next tokens when that token was last verified."""
    frontier: list[_Node] = field(default_factory=list)

    def append(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self.matcher.append(token)

    def candidates(self, node: _Node, depth: int) -> Candidates:
        """Return the tokens that may follow `node`, which is `depth` levels below the root."""
        # Each copied draft on the node's path has made the match one token longer.
        match_length = self.matcher.match_length + depth if node.is_copy else 0
        copy_probability = match_length / (match_length + _EVEN_ODDS_MATCH)

        recycled_weight = (1 - copy_probability) * _RECYCLED_SHARE
        recycled = self.recycled.get(node.token, {})
        candidates = {token: recycled_weight * p for token, p in recycled.items()}

        if node.is_copy:
            copied_token = self.matcher.continuation(depth)
            candidates[copied_token] = candidates.get(copied_token, 0.0) + copy_probability
        return candidates

    def descend(self, parents: Sequence[int], tokens: Sequence[int], depth: int) -> None:
        """Move the frontier, which is at `depth`, down to the given children."""
        children = []
        for parent, token in zip(parents, tokens, strict=True):
            # A child is a copy if its whole path from the root repeats what followed the match.
            is_copy = self.frontier[parent].is_copy and token == self.matcher.continuation(depth)
            children.append(_Node(token, is_copy))
        self.frontier = children


class LookupDrafting(Drafting):
    """The lookup drafter's state for one batch. All of it is on the host."""

    def __init__(self, rows: int, recycles: bool) -> None:
        self._rows = [_Row() for _ in range(rows)]
        self._recycles = recycles
        self._depth = 0  # The frontier is this many levels below the root.

    def advance(self, committed: Committed) -> None:
        self._device = committed.tokens.device
        self._depth = 0

        # A target with a source text, such as a summarizer, often copies from that text. So the
        # source is put before the prompt, where matches can be found in it. `committed.encoded`
        # holds the sources only in the first call, which brings the prompts. Later it is empty.
        for row, source in zip(self._rows, committed.encoded, strict=False):
            row.append(source.prompt.user_tokens)

        tokens = committed.tokens.tolist()
        next_tokens = committed.next_tokens.tolist()
        for index, row in enumerate(self._rows):
            is_prompt = not row.frontier  # A row has no frontier until it has read its prompt.
            if is_prompt:
                # A prompt's first token is not in `next_tokens`, so it is taken from `tokens`.
                row.append(tokens[index][:1])
            row.append(next_tokens[index][: committed.counts[index]])

            root = _Node(token=row.matcher.text[-1], is_copy=row.matcher.match_length > 0)
            row.frontier = [root]

        if self._recycles:
            self._recycle(committed)

    def guess(self) -> Guess:
        candidates = [
            row.candidates(node, self._depth) for row in self._rows for node in row.frontier
        ]
        return as_guess(candidates, len(self._rows), self._device)

    def best_tokens(self, count: int, noise: RankingNoise | None) -> BestTokens | None:
        # Without recycling, a node has at most one candidate, whose rank no noise can change.
        if noise and self._recycles:
            return None
        return [
            [best_candidates(row.candidates(node, self._depth), count) for node in row.frontier]
            for row in self._rows
        ]

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        levels = zip(self._rows, parents.tolist(), tokens.tolist(), strict=True)
        for row, row_parents, row_tokens in levels:
            row.descend(row_parents, row_tokens, self._depth)
        self._depth += 1

    def join(self, other: Self) -> None:
        self._rows += other._rows

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._rows = [self._rows[row] for row in rows]

    def _recycle(self, committed: Committed) -> None:
        """Store the target's best next tokens for each token of the tree that it just verified."""
        logits = committed.verified_logits  # [rows, nodes, vocab]
        if committed.verified_tokens is None or logits is None:
            return

        best_logits, best_ids = largest(logits, min(_MAX_RECYCLED, logits.shape[2]))
        # A softmax over the best logits alone is much cheaper than one over the vocabulary.
        probabilities = best_logits.float().softmax(-1).tolist()
        best_tokens = best_ids.tolist()

        for index, node_tokens in enumerate(committed.verified_tokens.tolist()):
            # A token may be at several nodes. Going backwards makes the earliest node overwrite the
            # others. That node is nearest the root, so its context is the most reliable.
            for node in reversed(range(len(node_tokens))):
                token = node_tokens[node]
                if token >= 0:  # Padding is -1.
                    pairs = zip(best_tokens[index][node], probabilities[index][node], strict=True)
                    self._rows[index].recycled[token] = dict(pairs)
