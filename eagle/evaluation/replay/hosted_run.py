"""A run on a hosted target: its server writes the answers, and the rounds are replayed here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

from eagle.core.records import Generation
from eagle.evaluation.answers.schema import Replay
from eagle.evaluation.answers.turns import turn_of
from eagle.evaluation.questions.dialogue import Dialogue
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.replay.recording import (
    Recording,
    in_batches,
    recordings_of,
    require_same_server,
)
from eagle.evaluation.replay.rounds import (
    check_method,
    check_rule,
    features_for,
    record_of_server_taps,
    replay_turns,
)
from eagle.evaluation.run.answering import answer_all
from eagle.evaluation.run.runner import Run
from eagle.evaluation.run.writer import AnswerFile, Line
from eagle.models.hosted.answers import check_sampling
from eagle.models.hosted.host import PARALLEL_REQUESTS, Host
from eagle.text.token_prompt import TokenPrompt


class _Answered(NamedTuple):
    """The answers of one dialogue, and the recordings from which they are replayed."""

    answers: list[Generation]
    recordings: list[Recording]

    @staticmethod
    def of(dialogue: Dialogue) -> "_Answered":
        answers = dialogue.generations
        recordings = [Recording(answer.request, turn_of(answer, levels=0)) for answer in answers]
        return _Answered(answers, recordings)


@dataclass(frozen=True)
class HostedRun(Run):
    """A run whose file is marked as replayed. Its method may also be plain decoding."""

    def __post_init__(self) -> None:
        check_sampling(self.method.sampling, self.method.processors)
        if self.method.policy:
            check_rule(self.method.sampling)
            check_method(self.method)

    @cached_property
    def file(self) -> AnswerFile:
        return replace(super().file, is_replayed=True)

    @property
    def chunk_sizes(self) -> tuple[int, int]:
        size = max(1, self._turns_at_once // self.num_choices)
        return size, size

    def settings(self) -> dict[str, Any]:
        about_server = self._host.record | record_of_server_taps(self.method)
        return super().settings() | {"replayed": True} | about_server

    def warm_up(self, prompt: TokenPrompt) -> None:
        """Nothing is timed, so only check the server before it is asked for any answer."""
        require_same_server(self.method.models, self.path)
        if self.method.policy:
            features_for([self.method], recordings=[])

    def answer(
        self,
        questions: Sequence[Question],
        about_run: dict[str, Any],
        on_step: Callable[[], object],
    ) -> list[Line]:
        dialogues = self.dialogues_of(questions)
        answer_all(self.method, dialogues, self.batch_size, on_step, traces=False)
        is_approximate = False
        if self.method.policy:
            answered = (_Answered.of(dialogue) for dialogue in dialogues)
            for batch in in_batches(answered, self._turns_at_once, self.method.models):
                is_approximate |= self._replay(batch)
                on_step()
        else:
            self._host.server.require_unchanged()

        origin = Replay(
            source=f"the answers of the server's {self._host.server.model}",
            source_dtype=self._host.record["server_dtype"],
            approximate=is_approximate,
            server_sketch=self._host.sketch,
        )
        choices = [self.choice_of(dialogue) for dialogue in dialogues]
        return self.lines_of(questions, choices, about_run | {"replay": origin.model_dump()})

    @property
    def _host(self) -> Host:
        return cast(Host, self.method.models.host)

    @property
    def _turns_at_once(self) -> int:
        return max(self.batch_size, PARALLEL_REQUESTS)

    def _replay(self, batch: Sequence[_Answered]) -> bool:
        """Give the batch's answers the method's rounds. Return whether those are approximate."""
        answers = [answer for dialogue in batch for answer in dialogue.answers]
        features = features_for([self.method], recordings_of(batch))
        replayed = replay_turns(self.method, features, traces=self.trace_trees)
        for answer, with_rounds in zip(answers, replayed.generations, strict=True):
            answer.rounds = with_rounds.rounds
        return replayed.approximate
