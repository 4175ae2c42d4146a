"""Record how the drafter ranks the true continuation of every token of an answer.

These ranks do not depend on the tree. A static tree accepts the longest start of them that is one
of its paths, so they give every static tree's rounds.
"""

from collections.abc import Sequence

import torch

from eagle.builder.method import Method
from eagle.core.frontier import Frontier
from eagle.core.policy import Limits, TreePolicy, Workload
from eagle.core.records import Generation
from eagle.core.tensors import to_device
from eagle.core.tree import Tree
from eagle.evaluation.replay.recording import Features
from eagle.evaluation.replay.rounds import replay_turns

RankPath = tuple[int, ...]
AnswerRanks = list[RankPath]  # One answer's paths, for each token that can be a round's root.


def true_ranks(method: Method, features: Features, levels: int, width: int) -> list[AnswerRanks]:
    recorder = _Recorder([turn.turn.token_ids for turn in features.turns], levels, width)
    replay_turns(method, features, policy=recorder)
    return recorder.ranks


class _Recorder(TreePolicy):
    """It follows the true text down, and then drafts nothing. So every token becomes a root."""

    def __init__(self, texts: Sequence[Sequence[int]], levels: int, width: int) -> None:
        self.levels = self.nodes = levels
        self._texts, self._width = texts, width
        self.ranks: list[AnswerRanks] = [[()] * (len(text) - 1) for text in texts]
        self._known: dict[RankPath, RankPath] = {}  # Equal paths share one tuple, to save memory.
        self._answers: Sequence[Generation] = ()

    def plan(self, workload: Workload) -> TreePolicy:
        self._answers = workload.answers
        return self

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        places = [(answer.request_id, len(answer.tokens)) for answer in self._answers]
        ahead = [
            [*self._texts[turn][at:][: self.levels], *[-1] * self.levels] for turn, at in places
        ]
        truth = to_device([row[: self.levels] for row in ahead], frontier.roots.device)
        alive, found = torch.ones_like(frontier.roots, dtype=torch.bool), []
        for level, token in enumerate(truth.T[:, :, None], 1):
            children, scores = frontier.children(self._width)
            hit, rank = ((children[:, 0] == token) & scores[:, 0].isfinite()).max(1)
            alive = alive & hit
            found.append(rank.where(alive, -1))
            if level == self.levels or not alive.any():
                break
            frontier.descend(torch.zeros_like(token), token.clamp(min=0))
        for (turn, at), row in zip(places, torch.stack(found, 1).tolist(), strict=True):
            path = tuple(rank for rank in row if rank >= 0)
            self.ranks[turn][at - 1] = self._known.setdefault(path, path)
        return Tree.of_roots(frontier.roots)
