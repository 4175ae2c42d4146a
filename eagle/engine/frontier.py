"""Turn one drafter's guesses into children, in the way that the acceptance rule needs."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.drafter import Drafter, Drafting, Guess
from eagle.core.frontier import Frontier
from eagle.core.noise import Noise
from eagle.core.rule import ChildSelection
from eagle.core.sampling import Sampler
from eagle.core.tensors import take
from eagle.core.tree import Tree
from eagle.core.tree_ops import in_order
from eagle.engine.grammar_drafts import GrammarFrontier
from eagle.engine.rows import Rows

# The children's tokens, their log-probabilities, and the drafter's distribution if it is kept.
_Children = tuple[Tensor, Tensor, Tensor | None]


class DrafterFrontier(Frontier):
    def __init__(
        self,
        drafter: Drafter,
        drafting: Drafting,
        rows: Rows,
        selection: ChildSelection,
        keeps_q: bool = False,
    ) -> None:
        self.roots, self.abstains, self.ops = rows.roots, drafter.abstains, drafter.tree_ops
        self._drafting, self._rows, self._noise_share = drafting, rows, drafter.noise_share
        all_greedy = all(group.sampler.is_greedy for group in rows.groups)
        self._selection = "likeliest" if all_greedy else selection
        self._depth = 0
        self._grammars = GrammarFrontier(rows.grammars) if rows.grammars else None
        self._keeps_q = keeps_q or self._selection == "sampled"
        self._q: list[Tensor] = []  # For each level, [rows, nodes, vocab].
        self._descents: list[tuple[Tensor, Tensor]] = []

    def children(self, count: int) -> tuple[Tensor, Tensor]:
        guess = self._drafting.guess()
        if self._grammars:  # The probabilities of a drafter that abstains never summed to 1.
            own = guess.log_probabilities
            own = self._grammars.masked(own, _ids(guess), normalize=not self.abstains)
            guess = Guess(own, guess.tokens)
        if len(self._rows.groups) > 1:  # To be split by rows, the tokens need an axis of rows.
            guess = Guess(guess.log_probabilities, _ids(guess))
        tokens, scores, q = self._rows.by_sampler(partial(self._select, count), guess)
        if self._grammars:
            self._grammars.force(tokens, scores, q)
        if q is not None:
            self._q[self._depth :] = [q]
        return tokens, scores

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._drafting.descend(parents, tokens)
        if self._grammars:
            self._grammars.descend(parents, tokens)
        self._descents.append((parents, tokens))
        self._depth += 1

    def with_distributions(self, tree: Tree) -> Tree:
        """Add `Tree.q`. A node is found in its level's frontier by its parent and its token."""
        if not self._q:
            return tree
        places, found = torch.zeros_like(tree.parents), tree.depths == 0
        q = self._q[0] * found[:, :, None]
        for depth, (level, (parents, tokens)) in enumerate(
            zip(self._q[1:], self._descents, strict=False), 1
        ):
            is_same = (tree.of_parents(places)[:, :, None] == parents[:, None]) & (
                tree.tokens[:, :, None] == tokens[:, None]
            )
            is_there, places = is_same.max(2)
            found = is_there & tree.of_parents(found) & (tree.depths == depth)
            q = take(level, places).where(found[:, :, None], q)
        return replace(tree, q=q, is_sampled=self._selection == "sampled")

    def _select(self, count: int, sampler: Sampler, noise: Noise, guess: Guess) -> _Children:
        ranking = guess.log_probabilities
        q = _distribution(sampler, guess, noise.vocab) if self._keeps_q else None
        if q is not None and self._selection == "sampled" and not sampler.is_greedy:
            tokens, scores = self._sample(count, q, noise, guess)
        else:
            if self._selection == "shared_noise" and not sampler.is_greedy:
                ranking = self._with_target_noise(sampler, noise, guess)
            tokens, scores = self.ops.best_children(
                ranking, guess.tokens, min(count, ranking.shape[2])
            )
        if lacking := count - tokens.shape[2]:
            tokens = F.pad(tokens, (0, lacking))
            scores = F.pad(scores, (0, lacking), value=-torch.inf)
        return tokens, scores, q

    def _with_target_noise(self, sampler: Sampler, noise: Noise, guess: Guess) -> Tensor:
        """Rank the guesses as the target will rank its own: by logit + temperature * noise.

        After normalizing, the result is the drafter's confidence given that noise.
        """
        gumbel = noise.after(self._depth)[:, None]
        if guess.tokens is not None and guess.tokens.dim() == 1:
            gumbel = gumbel.index_select(2, guess.tokens)
        else:
            gumbel = gumbel.expand(-1, guess.log_probabilities.shape[1], -1).gather(2, _ids(guess))
        scores = sampler.filtered(guess.log_probabilities).add_(gumbel, alpha=self._noise_share)
        ranking = (scores * sampler.temperature).log_softmax(-1) + _log_mass(guess)
        return sampler.where_sampled(ranking, guess.log_probabilities)

    def _sample(self, count: int, q: Tensor, noise: Noise, guess: Guess) -> tuple[Tensor, Tensor]:
        """The largest values of log q + Gumbel noise are a sample without replacement, in order."""
        log_q, gumbel = q.log(), noise.independent("draft").after(self._depth)[:, None]
        tokens = (log_q + gumbel).topk(min(count, noise.vocab)).indices
        return tokens, in_order(log_q.gather(2, tokens) + _log_mass(guess))


def _distribution(sampler: Sampler, guess: Guess, vocab: int) -> Tensor:
    """Return q over the target's vocabulary, under the request's temperature and filters."""
    own = sampler.scores(guess.log_probabilities).float().softmax(-1).nan_to_num_(0.0)
    return own.new_zeros(*own.shape[:2], vocab).scatter_add_(2, _ids(guess), own)


def _ids(guess: Guess) -> Tensor:
    scores, tokens = guess.log_probabilities, guess.tokens
    if tokens is None:
        tokens = torch.arange(scores.shape[2], device=scores.device)
    return tokens.expand_as(scores)


def _log_mass(guess: Guess) -> Tensor:
    return guess.log_probabilities.logsumexp(-1, keepdim=True)
