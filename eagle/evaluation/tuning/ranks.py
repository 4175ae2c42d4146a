"""Record how a drafter ranks the true continuation of every token of an answer.

Take any token as a round's root. Its rank path lists the rank that the drafter gives to the true
next token, then to the true token after that, and so on, where the likeliest guess has rank 0. The
path ends where the true token is not among the drafter's guesses.

These paths do not depend on the tree. A static tree is a set of rank paths, and a round accepts the
longest prefix of the true path that is in the set. So the rounds of any static tree can be worked
out from the recorded paths.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from eagle.builder.method import Method
from eagle.core.frontier import Frontier
from eagle.core.policy import Limits, TreePolicy, Workload
from eagle.core.records import Generation
from eagle.core.tensors import to_device
from eagle.core.tree import Tree
from eagle.evaluation.replay.features import Features
from eagle.evaluation.replay.rounds import replay_turns

RankPath = tuple[int, ...]
AnswerRanks = list[RankPath]  # This holds the rank path of each token of an answer but the last.
# As a token, this value is padding beyond the answer's end. As a rank, it means that the drafter
# did not guess the true token.
_NONE = -1


def true_ranks(method: Method, features: Features, levels: int, width: int) -> list[AnswerRanks]:
    """Return each turn's rank paths, up to `levels` deep and among the `width` best guesses."""
    answers = [recording.turn.token_ids for recording in features.recordings]
    recorder = _RankRecorder(answers, levels, width)
    replay_turns(method, features, policy=recorder)
    return recorder.ranks


class _RankRecorder(TreePolicy):
    """A tree policy that feeds the drafter the true next tokens, and records how it ranks each.

    It then proposes an empty tree. Each round therefore emits one token, and every token is a root.
    """

    def __init__(self, answers: Sequence[Sequence[int]], levels: int, width: int) -> None:
        self.levels = levels
        self.nodes = levels  # Each level has one node, which holds the true token.
        # An answer's last token is never a root, so it has no rank path.
        self.ranks: list[AnswerRanks] = [[()] * (len(answer) - 1) for answer in answers]
        self._answers = answers
        self._width = width
        self._running: Sequence[Generation] = ()
        # Equal paths share one tuple, which saves much memory on a large file.
        self._interned_paths: dict[RankPath, RankPath] = {}

    def plan(self, workload: Workload) -> TreePolicy:
        self._running = workload.answers
        return self

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        continuations = [self._true_continuation(generation) for generation in self._running]
        true_tokens = to_device(continuations, frontier.roots.device)
        ranks = self._ranks_of(true_tokens, frontier)

        for generation, row in zip(self._running, ranks.tolist(), strict=True):
            path = tuple(rank for rank in row if rank != _NONE)
            root_position = len(generation.tokens) - 1
            # Reuse an equal tuple if there is one, to save memory.
            interned_path = self._interned_paths.setdefault(path, path)
            self.ranks[generation.request_id][root_position] = interned_path
        return Tree.of_roots(frontier.roots)

    def _true_continuation(self, generation: Generation) -> list[int]:
        """Return the `levels` recorded tokens after a row's root, padded at the answer's end."""
        start = len(generation.tokens)
        tokens = list(self._answers[generation.request_id][start : start + self.levels])
        return tokens + [_NONE] * (self.levels - len(tokens))

    def _ranks_of(self, true_tokens: Tensor, frontier: Frontier) -> Tensor:
        """Return the drafter's rank of each of `true_tokens` [rows, levels].

        `true_tokens` is padded with `_NONE` beyond the end of an answer. A row's ranks are `_NONE`
        from the first token that the drafter missed. The result has fewer columns than `levels` if
        every row misses early.
        """
        is_on_path = torch.ones_like(frontier.roots, dtype=torch.bool)  # [rows]
        ranks_per_level = []
        for level in range(self.levels):
            true_token = true_tokens[:, level, None]  # [rows, 1]
            children, scores = frontier.children(self._width)  # [rows, 1, width]
            is_match = (children[:, 0] == true_token) & scores[:, 0].isfinite()
            has_match, rank = is_match.max(1)
            is_on_path = is_on_path & has_match
            ranks_per_level.append(rank.where(is_on_path, _NONE))

            if level == self.levels - 1 or not is_on_path.any():
                break
            # Each row has one frontier node, so the parent is always node 0. The clamp replaces
            # the padding with a valid token id.
            frontier.descend(torch.zeros_like(true_token), true_token.clamp(min=0))
        return torch.stack(ranks_per_level, 1)
