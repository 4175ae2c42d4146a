"""Break acceptance down by context, by position, by token and by the drafter's confidence.

A round's position is the number of answer tokens before it. Its context also counts the prompt. Tau
is reported for spans, which are ranges of positions or of context lengths.

A token limit cuts short the last round of an answer, and it does so at the same position in every
answer. Tau would seem to fall there. Leaving out only the rounds that were cut would still lower
tau, because long rounds are cut more often than short rounds. So tau by position and by context
leaves out every round that began near enough to the limit to be cut, whether or not it was.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from eagle.core.records import CUT_REASONS
from eagle.errors import require
from eagle.evaluation.analysis.bootstrap import with_intervals
from eagle.evaluation.analysis.figures import Figures
from eagle.evaluation.analysis.metrics import Totals, ratio
from eagle.evaluation.analysis.tokens import Token, judged_drafts, tokens_of, turns_with_token_ids
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import AnswerLine, Turn

BREAKDOWNS = ("context", "position", "token", "confidence")
# The first span of each axis ends at this many tokens. Each later span ends at twice its start.
_FIRST_SPAN_END = {"context": 64, "position": 16}
_NUM_MOST_REJECTED = 20
_NUM_CONFIDENCE_BINS = 10


def breakdowns(
    path: Path,
    turns: Mapping[str, Collection[int]],
    by: Collection[str],
    longest_round: int,
    *,
    required: bool,
) -> Figures:
    """Read an answer file token by token, and return the breakdowns that `by` names.

    `turns` holds the indices of the turns to count, by question id. `longest_round` is the largest
    number of tokens that any round of those turns emitted. If the file lacks the data for a
    breakdown, that is an error when `required` is set, and otherwise the breakdown is empty.
    """
    spans = _TauBySpan()
    outcomes = _OutcomesByToken()
    calibration = _Calibration()
    for answer, turn in _counted_turns(path, turns, needs_token_ids=required):
        last_safe_start = _token_limit(answer, turn) - _max_round_length(answer, longest_round)
        spans.add(str(answer.question_id), turn, last_safe_start)
        if "token" in by:
            outcomes.add(turn)
        if "confidence" in by:
            calibration.add(turn)

    if required and "confidence" in by:
        require(
            calibration.bins,
            f"{path} holds no traced drafts; run `eagle eval` again with --trace-trees, or "
            f"`eagle replay {path} --trace-trees`",
        )

    figures: Figures = {}
    axes = [axis for axis in _FIRST_SPAN_END if axis in by]
    for axis in axes:
        figures[f"per_{axis}"] = spans.figures(axis)
    if axes:
        figures["rounds_near_limit"] = spans.rounds_near_limit
    if "token" in by:
        figures |= outcomes.figures()
    if "confidence" in by:
        figures |= calibration.figures()
    return figures


def _counted_turns(
    path: Path, turns: Mapping[str, Collection[int]], *, needs_token_ids: bool
) -> Iterator[tuple[AnswerLine, Turn]]:
    """Yield the record of each turn that `turns` lists by question id, with the line that holds it.

    Another program's file has no such records, and so no token ids. That is an error if
    `needs_token_ids` is set. Otherwise nothing is yielded.
    """
    for answer in AnswerReader(path):
        if not needs_token_ids and answer.choices[0].per_turn is None:
            return
        counted = turns.get(str(answer.question_id), ())
        for choice in answer.choices:
            for index, turn in enumerate(turns_with_token_ids(choice, path)):
                if index in counted:
                    yield answer, turn


def _token_limit(answer: AnswerLine, turn: Turn) -> float:
    """Return the largest number of tokens that a turn was allowed to generate."""
    if turn.stop_reason in CUT_REASONS:
        return len(turn.token_ids)
    # A served turn has its own sampling options. Other turns share the run's.
    options = turn.sampling or answer.options
    limit = options.get("max_new_tokens")
    return limit if isinstance(limit, int) else math.inf


def _max_round_length(answer: AnswerLine, longest_round: int) -> int:
    """Return how many tokens must be left before the limit so that no round is cut short.

    A round emits at most one token for each level, plus the target's own token. Some trees allow
    far more levels than they ever use, so the levels are capped at `longest_round`, the length of
    the longest round in the file.
    """
    return min(answer.levels, longest_round) + 1


@dataclass
class _RoundCounts:
    rounds: int = 0
    tokens: int = 0


class _TauBySpan:
    """Counts rounds and tokens by position and by context length, in spans that double in size."""

    def __init__(self) -> None:
        self.rounds_near_limit = 0
        # The outer key is (axis, span), and the inner key is the question's id. Questions are kept
        # apart because the bootstrap resamples them.
        self._counts = defaultdict[tuple[str, int], dict[str, _RoundCounts]](dict)

    def add(self, question_id: str, turn: Turn, last_safe_start: float) -> None:
        """Count each round of a turn in the span that holds its first token.

        A round that starts after the position `last_safe_start` is left out.
        """
        # The prefill emitted the token at position 0, so the first round starts at position 1.
        round_starts = accumulate(turn.accept_lengths, initial=1)
        for position, accept_length in zip(round_starts, turn.accept_lengths, strict=False):
            if position > last_safe_start:
                self.rounds_near_limit += 1
                continue
            context = position + (turn.prompt_tokens or 0)
            for axis, tokens_before in (("position", position), ("context", context)):
                # Spans double in length, so a span's number is a base-2 logarithm.
                span = (tokens_before // _FIRST_SPAN_END[axis]).bit_length()
                counts = self._counts[axis, span].setdefault(question_id, _RoundCounts())
                counts.rounds += 1
                counts.tokens += accept_length

    def figures(self, axis: str) -> list[Figures]:
        """Return tau and its interval for each span of an axis that holds any rounds."""
        spans = sorted(span for span_axis, span in self._counts if span_axis == axis)
        return [self._span_figures(axis, span) for span in spans]

    def _span_figures(self, axis: str, span: int) -> Figures:
        questions = [
            Totals(
                new_tokens=counts.tokens,
                wall_time=None,
                rounds=counts.rounds,
                round_tokens=counts.tokens,
            )
            for counts in self._counts[axis, span].values()
        ]
        rates, intervals = with_intervals(lambda totals: {"tau": totals.tau}, [questions])
        end = _FIRST_SPAN_END[axis] * 2**span
        return {
            "start": end // 2 if span else 0,
            "end": end,
            "questions": len(questions),
            "rounds": sum(question.rounds for question in questions),
            "tau": rates["tau"],
            "intervals": intervals,
        }


@dataclass
class _Outcomes:
    """How often some tokens were emitted, and how often the drafter got them right or wrong."""

    tokens: int = 0
    accepted: int = 0
    rejected: int = 0

    def add(self, token: Token) -> None:
        self.tokens += 1
        if token.accepted:
            self.accepted += 1
        if token.rejected:
            self.rejected += 1

    def figures(self) -> Figures:
        return {
            "tokens": self.tokens,
            "accepted": self.accepted,
            "rejected": self.rejected,
            "rate": ratio(self.accepted, self.accepted + self.rejected),
        }


class _OutcomesByToken:
    """Counts how often tokens were emitted, and how often the drafter got them right or wrong.

    The counts are kept for each token id, and for each class of token, such as word or punctuation.
    """

    def __init__(self) -> None:
        self._by_class = defaultdict[str, _Outcomes](_Outcomes)
        self._by_id = defaultdict[int, _Outcomes](_Outcomes)
        self._texts: dict[int, str | None] = {}

    def add(self, turn: Turn) -> None:
        for token in tokens_of(turn, run_drafter=None):
            if token.round is None:  # The prefill's token was never drafted.
                continue
            self._by_class[token.token_class or "unknown"].add(token)
            self._by_id[token.token_id].add(token)
            self._texts[token.token_id] = token.text

    def figures(self) -> Figures:
        """Return the outcomes by class, commonest first, and by token, most rejected first."""
        classes = sorted(self._by_class, key=lambda name: -self._by_class[name].tokens)
        rejected_ids = [token_id for token_id, counts in self._by_id.items() if counts.rejected]
        rejected_ids.sort(key=lambda token_id: -self._by_id[token_id].rejected)
        rejected = [
            {"token_id": token_id, "text": self._texts[token_id], **self._by_id[token_id].figures()}
            for token_id in rejected_ids
        ]
        return {
            "per_class": {name: self._by_class[name].figures() for name in classes},
            "most_rejected": rejected[:_NUM_MOST_REJECTED],
            "all_rejected": rejected,
        }


@dataclass
class _ConfidenceBin:
    drafts: int = 0
    probability_sum: float = 0.0
    accepted: int = 0


class _Calibration:
    """Compares the probability that the drafter gives to drafts with their rate of acceptance."""

    def __init__(self) -> None:
        self.bins = defaultdict[int, _ConfidenceBin](_ConfidenceBin)

    def add(self, turn: Turn) -> None:
        for probability, is_accepted in judged_drafts(turn):
            index = min(int(probability * _NUM_CONFIDENCE_BINS), _NUM_CONFIDENCE_BINS - 1)
            counts = self.bins[index]
            counts.drafts += 1
            counts.probability_sum += probability
            if is_accepted:
                counts.accepted += 1

    def figures(self) -> Figures:
        """Return each bin's mean probability and accepted share, and the calibration error.

        calibration_error = sum over the bins of |probability_sum - accepted| / all the drafts
        """
        rows = [
            {
                "drafts": counts.drafts,
                "probability": counts.probability_sum / counts.drafts,
                "accepted": counts.accepted / counts.drafts,
            }
            for _, counts in sorted(self.bins.items())
        ]
        gaps = [abs(counts.probability_sum - counts.accepted) for counts in self.bins.values()]
        num_drafts = sum(counts.drafts for counts in self.bins.values())
        return {"calibration": rows, "calibration_error": ratio(sum(gaps), num_drafts)}
