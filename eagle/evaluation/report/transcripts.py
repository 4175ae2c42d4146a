"""The answers that a report shows, round by round, with their trees."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from eagle.evaluation.analysis.counting import round_texts
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import Answer, Trace, Turn
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.report.display import ENDING_NAMES

MAX_TREE_NODES = 40_000  # This limit for each run keeps the page quick to open.


@dataclass
class Node:
    text: str
    probability: float | None
    accepted: bool
    children: list["Node"] = field(default_factory=list)
    own_token: str | None = None  # The target's token after the last accepted node.


@dataclass
class ShownRound:
    drafted: list[str]
    own: str  # The target's token. It is empty if the answer ended at a drafted token.
    summary: str
    tree: Node | None


@dataclass
class ShownTurn:
    asked: str | None
    text: str  # The whole answer, or only the prefill's token if the rounds are shown.
    rounds: list[ShownRound] = field(default_factory=list)

    @property
    def best_round(self) -> ShownRound | None:
        """Return the round whose tree is expanded when the page opens."""
        traced = (each for each in self.rounds if each.tree)
        return max(traced, key=lambda each: len(each.drafted), default=None)


@dataclass
class ShownAnswer:
    title: str
    turns: list[ShownTurn]
    failed: str | None


class Transcripts:
    """Keeps the first choice of up to `count` questions, spread evenly over the file."""

    def __init__(self, path: Path, total: int, count: int, known: Mapping[str, Question]) -> None:
        self._room, self._known = MAX_TREE_NODES, known
        self.trees_left_out = 0
        chosen = {n * total // min(count, total) for n in range(min(count, total))}
        self.answers = [
            self._answer(answer) for n, answer in enumerate(AnswerReader(path)) if n in chosen
        ]

    def _answer(self, answer: Answer) -> ShownAnswer:
        choice = answer.choices[0]
        asked = answer.asked(self._known) or []
        turns = [
            self._turn(
                asked[n] if n < len(asked) else None,
                text,
                choice.per_turn[n] if choice.per_turn else None,
            )
            for n, text in enumerate(choice.turns)
        ]
        title = ", ".join(filter(None, [f"Question {answer.question_id}", answer.category]))
        return ShownAnswer(title, turns, choice.failed)

    def _turn(self, asked: str | None, text: str, turn: Turn | None) -> ShownTurn:
        if turn is None or turn.token_texts is None or not any(turn.rounds.nodes):
            return ShownTurn(asked, text)
        rounds, log = [], turn.rounds
        for n, texts in enumerate(round_texts(turn)):
            accepted = log.accepted[n]
            ending = log.ended_by[n] if log.ended_by else None
            summary = round_summary(n + 1, accepted, log.nodes[n], ending)
            own = "".join(texts[accepted:])
            tree = self._tree(turn.trees[n], own) if turn.trees else None
            rounds.append(ShownRound(texts[:accepted], own, summary, tree))
        return ShownTurn(asked, turn.token_texts[0], rounds)

    def _tree(self, trace: Trace, own: str) -> Node | None:
        self._room -= len(trace.tokens)
        if self._room < 0:
            self.trees_left_out += 1
            return None
        return drawn_tree(trace, own)


def round_summary(number: int, accepted: int, nodes: int, ending: str | None) -> str:
    summary = f"Round {number}: {accepted} of {nodes} nodes accepted"
    return f"{summary}; the next token was {ENDING_NAMES[ending]}" if ending else summary


def drawn_tree(trace: Trace, own: str) -> Node:
    """Return the root for templates/tree.html. `own` is the target's token after the path."""
    nodes = [
        Node(text, trace.probabilities[n] if trace.probabilities and n else None, n in trace.path)
        for n, text in enumerate(trace.texts)
    ]
    for node, parent in zip(nodes[1:], trace.parents[1:], strict=True):
        nodes[parent].children.append(node)
    nodes[trace.path[-1]].own_token = own
    return nodes[0]
