"""Check a plug-in drafter's guesses, so that a mistake is reported at its cause."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from eagle import registry
from eagle.core.drafter import Committed, Drafter, Drafting, Guess, copy_settings
from eagle.core.target_cache import TargetCache
from eagle.errors import require

_ROUNDING_SLACK = 1e-3  # Rounding may leave a log-probability this far above 0.


class CheckedDrafter(Drafter):
    """A wrapper that runs a plug-in drafter, and raises `EagleError` if a guess is malformed.

    The wrapper also converts each guess to the engine's device and dtypes, so a plug-in may return
    any device or dtype.
    """

    def __init__(self, name: str, drafter: Drafter, vocab_size: int, device: torch.device) -> None:
        self.name = name
        self.vocab_size = vocab_size
        self.device = device
        self._drafter = drafter
        copy_settings(drafter, self)
        self.joins = drafter.joins

    def start(self, rows: int, capacity: int) -> Drafting:
        drafting = self._drafter.start(rows, capacity)

        required_methods = ["advance", "guess", "descend", "keep_rows"]
        if self.joins:
            required_methods.append("join")
        if self.runs_target:
            required_methods.append("begin_tree")
        else:
            begin_tree = getattr(type(drafting), "begin_tree", Drafting.begin_tree)
            require(
                begin_tree is Drafting.begin_tree,
                f"{self.name} has begin_tree(), which is called only if it sets runs_target = True",
            )
        label = f"{self.name}: the result of start()"
        registry.check_methods(label, drafting, Drafting, required_methods)
        return _CheckedDrafting(self, drafting)


class _CheckedDrafting(Drafting):
    """A wrapper around a plug-in's state for one batch.

    It tracks the number of rows and of frontier nodes, which give the shape that a guess must have.
    """

    def __init__(self, drafter: CheckedDrafter, drafting: Drafting) -> None:
        self._drafter = drafter
        self._drafting = drafting
        self._label = f"{drafter.name}: guess()"  # Every error message begins with this label.
        self._num_rows = 0
        self._frontier_size = 1

    def advance(self, committed: Committed) -> None:
        self._num_rows = len(committed.counts)
        self._frontier_size = 1
        self._drafting.advance(committed)

    def begin_tree(self, cache: TargetCache) -> None:
        self._drafting.begin_tree(cache)

    def guess(self) -> Guess:
        guess = self._drafting.guess()
        require(isinstance(guess, Guess), f"{self._label} must return a Guess")
        self._check_log_probabilities(guess.log_probabilities)
        self._check_tokens(guess)

        device = self._drafter.device
        tokens = None if guess.tokens is None else guess.tokens.to(device, torch.long)
        return Guess(guess.log_probabilities.to(device, torch.float32), tokens)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._num_rows, self._frontier_size = tokens.shape
        self._drafting.descend(parents, tokens)

    def join(self, other: Self) -> None:
        self._num_rows += other._num_rows
        self._frontier_size = 1
        self._drafting.join(other._drafting)

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._num_rows = len(rows)
        self._frontier_size = 1
        self._drafting.keep_rows(rows)

    def save(self, row: int) -> object:
        # `save` is optional. An object that does not derive from `Drafting` may lack it.
        if not isinstance(self._drafting, Drafting):
            return None
        return self._drafting.save(row)

    def _check_log_probabilities(self, log_probabilities: Tensor) -> None:
        shape = list(log_probabilities.shape)
        frontier_shape = [self._num_rows, self._frontier_size]
        require(
            len(shape) == 3 and shape[:2] == frontier_shape and shape[2] > 0,
            f"{self._label}: log_probabilities is {shape}, not [rows, nodes, k] with "
            f"rows and nodes {frontier_shape}",
        )
        require(
            not (log_probabilities > _ROUNDING_SLACK).any(),
            f"{self._label}: log_probabilities is above 0; use log_softmax",
        )

    def _check_tokens(self, guess: Guess) -> None:
        """Require that each of the k scores that a node gets belongs to a token of the target."""
        vocab_size = self._drafter.vocab_size
        rows, nodes, k = guess.log_probabilities.shape
        if guess.tokens is None:
            require(k <= vocab_size, f"{self._label} scores more than {vocab_size} tokens")
            return

        has_valid_shape = guess.tokens.shape in ((k,), (rows, nodes, k))
        is_in_vocabulary = (guess.tokens >= 0) & (guess.tokens < vocab_size)
        require(
            has_valid_shape and is_in_vocabulary.all(),
            f"{self._label}: tokens must be [k] or [rows, nodes, k], "
            f"and from 0 to {vocab_size - 1}",
        )
