"""The answers that a report shows, round by round, with their trees."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, repeat

from eagle.evaluation.analysis.counting import round_texts
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import AnswerLine, Trace, Turn
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.report.drawn_trees import Node, colours, drawn_tree, is_blank, round_summary

MAX_TREE_NODES = 40_000  # This limit for each run keeps the page quick to open.


@dataclass
class ShownRound:
    drafted: list[tuple[str, str]]  # Each accepted token's text, and its drafter's colour.
    own: str  # The target's token. It is empty if the answer ended at a drafted token.
    summary: str
    tree: Node | None

    @property
    def is_blank(self) -> bool:
        return is_blank("".join(text for text, _ in self.drafted) + self.own)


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

    def __init__(
        self, reader: AnswerReader, total: int, count: int, known: Mapping[str, Question]
    ) -> None:
        self._room, self._known = MAX_TREE_NODES, known
        self.trees_left_out = 0
        chosen = {n * total // min(count, total) for n in range(min(count, total))}
        self.colours = colours("")
        self.has_path_probabilities = False  # Some nodes hold their whole path's probability.
        self.is_served = False  # The file holds the prompts of a server's clients.
        drafted = (answer for answer in reader if not answer.is_plain_request)
        self.answers = [self._answer(answer) for n, answer in enumerate(drafted) if n in chosen]

    @property
    def most_rounds(self) -> int:
        turns = (turn for answer in self.answers for turn in answer.turns if turn.best_round)
        return max((len(turn.rounds) for turn in turns), default=0)

    def _answer(self, answer: AnswerLine) -> ShownAnswer:
        choice, self.colours = answer.choices[0], colours(str(answer.options.get("drafter")))
        self.is_served |= answer.is_served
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
            sources = log.sources[n] if log.sources else [next(iter(self.colours))] * accepted
            earned = [self.colours.get(source, "head") for source in sources]
            tree = self._tree(turn.trees[n], own, earned) if turn.trees else None
            drafted = list(zip(texts[:accepted], chain(earned, repeat("head")), strict=False))
            rounds.append(ShownRound(drafted, own, summary, tree))
        return ShownTurn(asked, turn.token_texts[0], rounds)

    def _tree(self, trace: Trace, own: str, earned: list[str]) -> Node | None:
        self._room -= len(trace.tokens)
        if self._room < 0:
            self.trees_left_out += 1
            return None
        self.has_path_probabilities |= not trace.conditional
        return drawn_tree(trace, own, earned)
