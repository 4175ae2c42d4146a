"""Prepare the answers that a report shows, round by round and with their trees."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, repeat
from pathlib import Path

from eagle.conversations.image_parts import sources_in
from eagle.conversations.images import ImageSource
from eagle.errors import BadImage
from eagle.evaluation.analysis.counting import round_texts
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import AnswerLine, Trace, Turn
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.report.drawn_trees import Node, colours, drawn_tree, is_blank, round_summary

MAX_TREE_NODES = 40_000  # A run shows no more nodes than this, so that the page opens quickly.
# templates/colours.css defines a colour named "head", which normally marks a head's drafts. An
# accepted token also gets that colour if its drafter is unknown.
_DEFAULT_COLOUR = "head"


@dataclass
class ShownRound:
    drafted: list[tuple[str, str]]
    """The text of each accepted token, with the colour of its drafter."""
    target_text: str
    """The text of the target's own token. It is empty if the answer ended at a drafted token."""
    summary: str
    tree: Node | None

    @property
    def num_accepted(self) -> int:
        """The number of accepted drafts. Despite its name, `drafted` holds no rejected drafts."""
        return len(self.drafted)

    @property
    def is_blank(self) -> bool:
        return is_blank("".join(text for text, _ in self.drafted) + self.target_text)


@dataclass
class ShownImage:
    caption: str
    """The file's name, or the reason why the image cannot be shown."""
    url: str | None = None
    """A small copy of the image, as a `data:` URL."""

    @staticmethod
    def of(source: ImageSource) -> "ShownImage":
        try:
            return ShownImage(Path(source.name).name, source.thumbnail_url())
        except BadImage as error:
            # A report may be passed on, so it names the file without its folder.
            return ShownImage(str(error).replace(source.name, Path(source.name).name))


@dataclass
class ShownTurn:
    asked: str | None
    text: str
    """The whole answer, or only the prefill's token if `rounds` shows the rest."""
    rounds: list[ShownRound] = field(default_factory=list)
    images: list[ShownImage] = field(default_factory=list)
    """The images that came with the question."""

    @property
    def has_trees(self) -> bool:
        return any(shown.tree for shown in self.rounds)

    @property
    def best_round(self) -> ShownRound | None:
        """The round with the most accepted drafts, among rounds with a tree. It is shown first."""
        traced = [shown for shown in self.rounds if shown.tree]
        return max(traced, key=lambda shown: shown.num_accepted, default=None)


@dataclass
class ShownAnswer:
    title: str
    turns: list[ShownTurn]
    failed: str | None
    """The error message, if a turn failed."""


class Transcripts:
    """A sample of one run's answers, for templates/report.html.

    The sample has up to `max_answers` questions, spread evenly over the file. If a question was
    answered several times, only its first answer is shown.
    """

    def __init__(
        self,
        reader: AnswerReader,
        num_questions: int,
        max_answers: int,
        questions_by_id: Mapping[str, Question],
    ) -> None:
        """`questions_by_id` supplies the text of any question that the answer file lacks."""
        self._questions_by_id = questions_by_id
        self._nodes_left = MAX_TREE_NODES
        self.trees_left_out = 0
        self.colours = colours(drafter="")
        """Maps each drafter to its colour. This first value is a placeholder, which `_show_answer`
        replaces once an answer has named the run's drafters."""
        self.has_path_probabilities = False
        """Whether some trees store each node's cumulative probability from the root."""
        self.is_served = False
        """Whether the shown answers hold the prompts of a server's clients."""

        num_shown = min(max_answers, num_questions)
        shown_indices = {index * num_questions // num_shown for index in range(num_shown)}
        speculative_answers = (answer for answer in reader if not answer.is_plain_request)
        self.answers = [
            self._show_answer(answer)
            for index, answer in enumerate(speculative_answers)
            if index in shown_indices
        ]

    @property
    def max_traced_rounds(self) -> int:
        """The most rounds that any turn with trees has. The page needs a CSS rule per round."""
        turns = [turn for answer in self.answers for turn in answer.turns]
        return max((len(turn.rounds) for turn in turns if turn.has_trees), default=0)

    def _show_answer(self, answer: AnswerLine) -> ShownAnswer:
        """Prepare an answer for the page, and give each of its run's drafters a colour."""
        self.colours = colours(str(answer.options.get("drafter")))
        self.is_served |= answer.is_served

        choice = answer.choices[0]
        questions = answer.asked(self._questions_by_id) or []
        turns = []
        for index, text in enumerate(choice.turns):
            asked = questions[index] if index < len(questions) else None
            record = choice.per_turn[index] if choice.per_turn else None
            turns.append(self._show_turn(asked, text, record))
        self._add_images(turns, answer)

        title = f"Question {answer.question_id}"
        if answer.category:
            title += f", {answer.category}"
        return ShownAnswer(title, turns, choice.failed)

    def _add_images(self, turns: list[ShownTurn], answer: AnswerLine) -> None:
        """Give each turn the images that were added to the conversation for it."""
        script = answer.script_in(self._questions_by_id)
        if script is None:
            return
        shown_count = 0
        for index, turn in enumerate(turns):
            sources = sources_in(script.history([""] * index))
            turn.images = [ShownImage.of(source) for source in sources[shown_count:]]
            shown_count = len(sources)

    def _show_turn(self, asked: str | None, text: str, turn: Turn | None) -> ShownTurn:
        """Show a turn round by round if it drafted anything, and otherwise as plain text."""
        if turn is None or turn.token_texts is None or not any(turn.rounds.nodes):
            return ShownTurn(asked, text)
        rounds = [
            self._show_round(turn, index, texts) for index, texts in enumerate(round_texts(turn))
        ]
        prefill_token_text = turn.token_texts[0]  # The first token belongs to no round.
        return ShownTurn(asked, prefill_token_text, rounds)

    def _show_round(self, turn: Turn, index: int, token_texts: list[str]) -> ShownRound:
        rounds = turn.rounds
        num_accepted = rounds.accepted[index]
        target_text = "".join(token_texts[num_accepted:])

        # Only a run with several drafters records which of them proposed each token.
        only_drafter = next(iter(self.colours))
        drafters = rounds.sources[index] if rounds.sources else [only_drafter] * num_accepted
        token_colours = [self.colours.get(drafter, _DEFAULT_COLOUR) for drafter in drafters]
        # A damaged file may list fewer drafters than accepted tokens. The padding then keeps `zip`
        # from dropping any tokens.
        padded_colours = chain(token_colours, repeat(_DEFAULT_COLOUR))

        ending = rounds.ended_by[index] if rounds.ended_by else None
        tree = None
        if turn.trees:
            tree = self._show_tree(turn.trees[index], target_text, token_colours)
        return ShownRound(
            drafted=list(zip(token_texts[:num_accepted], padded_colours, strict=False)),
            target_text=target_text,
            summary=round_summary(index + 1, num_accepted, rounds.nodes[index], ending),
            tree=tree,
        )

    def _show_tree(self, trace: Trace, target_text: str, token_colours: list[str]) -> Node | None:
        """Return a tree to draw, or None once the run has used up its `MAX_TREE_NODES`.

        `target_text` is the text of the token that the target chose after the accepted drafts.
        """
        self._nodes_left -= len(trace.tokens)
        if self._nodes_left < 0:
            self.trees_left_out += 1
            return None
        # A `conditional` trace stores each node's probability given its parent. Any other trace
        # stores the probability of the node's whole path, and the page must say so.
        if not trace.conditional:
            self.has_path_probabilities = True
        return drawn_tree(trace, target_text, token_colours)
