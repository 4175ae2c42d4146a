"""Turn one drafter's guesses into children, in the way that the acceptance rule needs.

A drafter only gives probabilities, and the engine picks the children. Rejection sampling must know
the exact distribution that the children were sampled from, so this file both samples the children
and records that distribution. `ChildSelection` names the three ways of picking.

The *frontier* is a growing tree's deepest nodes so far, which get children next.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.drafter import Drafter, Drafting, Guess
from eagle.core.frontier import Frontier, as_lists
from eagle.core.noise import Noise
from eagle.core.picking import MAX_PICKS, BestTokens, RankingNoise
from eagle.core.rule import ChildSelection
from eagle.core.sampling import Sampler
from eagle.core.tensors import take, to_device
from eagle.core.tree import Tree
from eagle.core.tree_ops import as_valid_log_probabilities
from eagle.engine.grammar_drafts import GrammarFrontier
from eagle.engine.round_inputs import RoundInputs


class _Children(NamedTuple):
    tokens: Tensor  # [rows, nodes, children per node]
    log_probabilities: Tensor  # [rows, nodes, children per node]
    q: Tensor | None  # [rows, nodes, vocab] The drafter's distribution, if it is recorded.


class DrafterFrontier(Frontier):
    """One drafter's view of a growing tree, for one round."""

    def __init__(
        self,
        drafter: Drafter,
        drafting: Drafting,
        inputs: RoundInputs,
        selection: ChildSelection,
        keeps_q: bool = False,
    ) -> None:
        """`drafting` is the drafter's state for this batch, such as its KV cache.

        `keeps_q` asks for the drafter's distributions to be recorded for the acceptance rule. They
        are always recorded if the children are sampled.
        """
        self.roots = inputs.roots
        self.abstains = drafter.abstains  # This is true if the drafter often has no guess.
        self.ops = drafter.tree_ops
        self._drafting = drafting
        self._inputs = inputs
        # The target samples by adding Gumbel noise to its logits. Adding the same noise to the
        # drafter's logits, times this factor, makes the drafts match the target more often.
        self._noise_share = drafter.noise_share
        self._selection = "likeliest" if inputs.is_greedy else selection
        self._grammars = GrammarFrontier(inputs.grammars) if inputs.grammars else None
        self._keeps_q = keeps_q or self._selection == "sampled"

        self._depth = 0
        self._q_by_depth: list[Tensor] = []
        self._descents: list[tuple[Tensor, Tensor]] = []  # The arguments of each `descend`.

    def children(self, count: int) -> tuple[Tensor, Tensor]:
        best = self._best_by_shortcut(count)
        if best is None:
            return self._children_from_guess(count)
        padding = [(0, -math.inf)] * count
        pairs = [[(node + padding)[:count] for node in row] for row in best]
        table = to_device(pairs, self.roots.device, torch.float64)
        return table[..., 0].long(), table[..., 1].float()

    def listed_children(self, count: int) -> BestTokens:
        best = self._best_by_shortcut(count)
        return as_lists(*self._children_from_guess(count)) if best is None else best

    def _best_by_shortcut(self, count: int) -> BestTokens | None:
        """Return the result of `Drafting.best_tokens`, or None if a whole guess is needed."""
        if self._grammars or self._keeps_q or count > MAX_PICKS:
            return None
        if self._selection == "likeliest":
            return self._drafting.best_tokens(count, noise=None)

        # The shortcut knows only one temperature for all the rows, and no filters.
        group, *other_groups = self._inputs.groups
        if other_groups or not group.noise.picker or not group.sampler.may_read:
            return None
        if group.sampler.has_filters:
            return None
        keys = group.noise.keys(depths=1, first=self._depth)
        noise = RankingNoise(keys, group.sampler.temperature, self._noise_share)
        return self._drafting.best_tokens(count, noise)

    def _children_from_guess(self, count: int) -> tuple[Tensor, Tensor]:
        guess = self._drafting.guess()
        if self._grammars:
            # A drafter that `abstains` (often has no guess) gives probabilities that need not sum
            # to 1, so they are not normalized after masking.
            allowed = self._grammars.masked(
                guess.log_probabilities, _token_ids_per_node(guess), normalize=not self.abstains
            )
            guess = Guess(allowed, guess.tokens)
        if len(self._inputs.groups) > 1:
            # The rows are grouped by their sampling settings. `call_per_sampler` splits every
            # tensor into those groups, so `guess.tokens` needs a row axis too.
            guess = Guess(guess.log_probabilities, _token_ids_per_node(guess))

        # `q` is the drafter's distribution after each node, or None if it is not recorded.
        tokens, log_probabilities, q = self._inputs.call_per_sampler(
            partial(self._select, count), guess
        )
        if self._grammars:
            # Where a grammar allows just one token, make it the only child. This works in place.
            self._grammars.force(tokens, log_probabilities, q)
        if q is not None:
            # A policy may ask twice at one depth. The later distribution then replaces the earlier.
            self._q_by_depth[self._depth :] = [q]
        return tokens, log_probabilities

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._drafting.descend(parents, tokens)
        if self._grammars:
            self._grammars.descend(parents, tokens)
        self._descents.append((parents, tokens))
        self._depth += 1

    def with_distributions(self, tree: Tree) -> Tree:
        """Fill in `Tree.q` from the distributions that were recorded at each depth.

        Each depth's distributions are in the order of the frontier at that depth, but the tree
        policy may since have dropped and renumbered nodes. So each node of `tree` is matched to the
        frontier node that has the same token and the same parent.
        """
        if not self._q_by_depth:
            return tree
        frontier_indices = torch.zeros_like(tree.parents)
        is_found = tree.depths == 0
        q = self._q_by_depth[0] * is_found[:, :, None]

        for depth in range(1, len(self._q_by_depth)):
            frontier_parents, frontier_tokens = self._descents[depth - 1]
            parent_indices = tree.of_parents(frontier_indices)
            has_same_parent = parent_indices[:, :, None] == frontier_parents[:, None]
            has_same_token = tree.tokens[:, :, None] == frontier_tokens[:, None]
            has_match, frontier_indices = (has_same_parent & has_same_token).max(2)
            is_found = has_match & tree.of_parents(is_found) & (tree.depths == depth)
            q = take(self._q_by_depth[depth], frontier_indices).where(is_found[:, :, None], q)
        return replace(tree, q=q, is_sampled=self._selection == "sampled")

    def _select(self, count: int, sampler: Sampler, noise: Noise, guess: Guess) -> _Children:
        """Pick `count` children for each node, in the rows that share `sampler`.

        `noise` supplies those rows' random numbers for each token of the target's vocabulary. If
        the drafter has fewer than `count` guesses, the children are padded with scores of -inf.
        """
        selection = "likeliest" if sampler.is_greedy else self._selection
        # `q` [rows, nodes, vocab] is the drafter's distribution after each node.
        q = _distribution(sampler, guess, noise.vocab) if self._keeps_q else None

        if selection == "sampled":
            assert q is not None
            tokens, scores = self._sample(count, q, noise, guess)
        else:
            ranking = guess.log_probabilities
            if selection == "shared_noise":
                ranking = self._with_target_noise(sampler, noise, guess)
            _, _, guesses_per_node = ranking.shape
            available = min(count, guesses_per_node)
            tokens, scores = self.ops.best_children(ranking, guess.tokens, available)

        missing = count - tokens.shape[2]
        if missing:
            tokens = F.pad(tokens, (0, missing))
            scores = F.pad(scores, (0, missing), value=-torch.inf)
        return _Children(tokens, scores, q)

    def _with_target_noise(self, sampler: Sampler, noise: Noise, guess: Guess) -> Tensor:
        """Score the guesses with the Gumbel noise that the target will use when it samples.

        A guess scores logit + temperature * `_noise_share` * noise, where `_noise_share` is the
        drafter's own factor on the noise. The result is normalized into log-probabilities, so that
        a tree policy can use it as the drafter's confidence.
        """
        gumbel = noise.after(self._depth)[:, None]  # [rows, 1, vocab]
        # Keep only the guessed tokens' noise. That is cheaper if all nodes guess the same tokens.
        if guess.tokens is not None and guess.tokens.dim() == 1:
            gumbel = gumbel.index_select(2, guess.tokens)  # [rows, 1, guesses]
        else:
            nodes = guess.log_probabilities.shape[1]
            gumbel = gumbel.expand(-1, nodes, -1).gather(2, _token_ids_per_node(guess))

        # `filtered` divides the logits by the temperature, so the sum is multiplied by it again.
        scores = sampler.filtered(guess.log_probabilities).add_(gumbel, alpha=self._noise_share)
        normalized = (scores * sampler.temperature).log_softmax(-1)
        # An unsure drafter's probabilities may sum to less than 1. The result keeps that sum.
        ranking = normalized + _log_total_probability(guess)
        return sampler.where_sampled(ranking, guess.log_probabilities)

    def _sample(self, count: int, q: Tensor, noise: Noise, guess: Guess) -> tuple[Tensor, Tensor]:
        """Sample `count` children from `q` without replacement, in the order of their drawing.

        The largest values of log q + Gumbel noise are exactly such a sample. Return the tokens and
        their log-probabilities, both [rows, nodes, count].
        """
        log_q = q.log()
        draft_noise = noise.independent("draft")  # The target samples with different noise.
        # This is the Gumbel noise [rows, 1, vocab] for the tokens that follow the frontier's nodes.
        gumbel = draft_noise.after(self._depth)[:, None]
        tokens = (log_q + gumbel).topk(min(count, noise.vocab)).indices
        # `q` was normalized, but an unsure drafter's probabilities may sum to less than 1. The
        # scores are scaled back to that sum.
        scores = log_q.gather(2, tokens) + _log_total_probability(guess)
        # NaN becomes -inf, and a score above 0 becomes 0.
        return tokens, as_valid_log_probabilities(scores)


def _distribution(sampler: Sampler, guess: Guess, vocab: int) -> Tensor:
    """Return a guess as probabilities [rows, nodes, vocab], after the temperature and filters."""
    probabilities = sampler.scores(guess.log_probabilities).float().softmax(-1)
    probabilities.nan_to_num_(0.0)  # A node without any guess has only -inf, whose softmax is NaN.
    rows, nodes, _ = probabilities.shape
    q = probabilities.new_zeros(rows, nodes, vocab)
    return q.scatter_add_(2, _token_ids_per_node(guess), probabilities)


def _token_ids_per_node(guess: Guess) -> Tensor:
    """Return the token of each of a guess's log-probabilities: [rows, nodes, guesses]."""
    scores = guess.log_probabilities
    if guess.tokens is None:
        return torch.arange(scores.shape[2], device=scores.device).expand_as(scores)
    return guess.tokens.expand_as(scores)


def _log_total_probability(guess: Guess) -> Tensor:
    """Return the log of the sum of each node's probabilities. That sum may be less than 1."""
    return guess.log_probabilities.logsumexp(-1, keepdim=True)
