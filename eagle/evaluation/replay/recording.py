"""Rebuild an answer's requests, and run the target once over its text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.core.records import Request
from eagle.core.target import EncodedInputs, encoded_inputs_of, prefill_text
from eagle.errors import require, some_of
from eagle.evaluation.answers.schema import AnswerLine, Turn
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.replay.source import Source
from eagle.evaluation.run.answering import turn_seed
from eagle.models.loaded import Models
from eagle.models.opening import open_target
from eagle.options import TargetOptions
from eagle.text.chat_templates import given_template

_MOST_TOKENS = 2**15  # A batch ends here, so that its features stay small.
_NAMES = {"target_fingerprint": "weights", "target_weights": "weights", "target_config": "config"}


class Recording(NamedTuple):
    """One turn, as the engine was asked for it and as it was answered."""

    request: Request
    turn: Turn

    @property
    def text(self) -> list[int]:
        return self.request.prompt + self.turn.token_ids


@dataclass(frozen=True)
class Recorded:
    """One line of the source."""

    question: Question
    answer: AnswerLine
    choices: list[list[Recording]]

    @property
    def turns(self) -> list[Recording]:
        return [turn for choice in self.choices for turn in choice]


def models_for(source: Source, options: TargetOptions) -> Models:
    """Open the target with the file's chat template, unless the options name one."""
    given = options.chat_template
    template = given_template(given) if given else source.options.get("chat_template")
    return Models(options, target=open_target(options, template))


def check_target(source: Source, models: Models) -> None:
    target = models.target
    own = {
        "target_fingerprint": target.fingerprint,
        **target.identity,
        "chat_template": target.chat.given_template,
        "quantize": models.placement.precision,
    }
    changed = {
        _NAMES.get(name, name.replace("_", " "))
        for name, value in own.items()
        if source.options.get(name, value) != value
    }
    require(
        not changed,
        f"{source.path} was answered by another target or template than {target.name}: they "
        f"differ in {some_of(changed)}; a replay needs the file's own target, "
        f"{source.options.get('base_model_path')}",
    )


def rebuild(source: Source, models: Models, question: Question, answer: AnswerLine) -> Recorded:
    script = question.script.with_system(source.options.get("system_prompt"))
    chat, choices = models.target.chat, []
    for index, choice in enumerate(answer.choices):
        turns = []
        for number, turn in enumerate(choice.per_turn or ()):
            label = f"{source.path}: turn {number + 1} of question {question.question_id}"
            history = script.history(choice.turns[:number])
            prompt = (
                chat.from_ids(turn.prompt_ids)
                if turn.prompt_ids
                else chat.prompt(history, script.variables)
            )
            if source.sampling.json_schema and turn.prompt_tokens not in (None, len(prompt)):
                prompt = chat.at_content(prompt)
            if not turn.prompt_ids and turn.prompt_tokens not in (None, len(prompt)):
                prompt = chat.without_escapes.prompt(history, script.variables)
            require(
                turn.prompt_tokens in (None, len(prompt)),
                f"{label} had a prompt of {turn.prompt_tokens} tokens, but this target's chat "
                f"template gives {len(prompt)}; give the file's own --chat-template",
            )
            seed = turn_seed(source.sampling.seed, question.question_id, index, number)
            request = Request.of(prompt, source.sampling_with(turn.sampling or {"seed": seed}))
            recording = Recording(request, turn)
            # Every token but the last was once the end of a prompt that had to fit.
            whole = replace(request, prompt=recording.text[:-1])
            models.stops.check(whole, models.target.shape.vocab_size, label)
            require(
                len(turn.token_ids) <= request.sampling.max_new_tokens
                and turn.token_ids[-1] < models.target.shape.vocab_size,
                f"{label} is longer than its limit, or ends outside the vocabulary",
            )
            require(
                chat.is_text_of(
                    turn.token_ids, turn.stop_reason, choice.turns[number], prompt.tokens
                ),
                f"{label} has token ids that do not give its text, so one of them was edited",
            )
            turns.append(recording)
        choices.append(turns)
    return Recorded(question, answer, choices)


def in_batches(lines: Iterable[Recorded], rows: int) -> Iterator[list[Recorded]]:
    batch: list[Recorded] = []
    for line in lines:
        batch.append(line)
        turns = [turn for each in batch for turn in each.turns]
        if len(turns) >= rows or sum(len(turn.text) for turn in turns) >= _MOST_TOKENS:
            yield batch
            batch = []
    if batch:
        yield batch


class Features:
    """The target's features of some turns, for every tap that any of the methods reads."""

    @torch.inference_mode()
    def __init__(
        self,
        models: Models,
        turns: Sequence[Recording],
        taps: Iterable[int],
        *,
        wants_keys_and_values: bool = False,
    ) -> None:
        decoder, self.turns, self._taps = models.decoder, turns, sorted(set(taps))
        self._rows: list[Tensor] = []
        # These two lists have one item for each turn, or none at all.
        self.inputs: list[EncodedInputs] = []
        self.keys_and_values: list[Tensor] = []
        for request, turn in turns:
            with models.lock:
                inputs = encoded_inputs_of(decoder, request.token_prompt)
                prompt = inputs[0].prompt.tokens if inputs else request.prompt
                text = torch.tensor(prompt + turn.token_ids[:-1])
                output = prefill_text(
                    decoder, text, inputs, self._taps, wants_keys_and_values=wants_keys_and_values
                )
            self._rows.append(output.features[0])
            self.inputs += inputs
            if output.keys_and_values is not None:
                self.keys_and_values.append(output.keys_and_values[0])

    def typical_requests(self, count: int) -> list[Request]:
        """Return `count` requests whose prompts are near the median length. Some may repeat."""
        requests = [turn.request for turn in self.turns]
        middle = median(len(request.prompt) for request in requests)
        requests.sort(key=lambda request: abs(len(request.prompt) - middle))
        return list(islice(cycle(requests), count))

    def at(self, taps: Sequence[int]) -> list[Tensor]:
        """Return each turn's features [tokens - 1, width], as a pass with `taps` gives them."""
        if list(taps) == self._taps:
            return self._rows
        parts = [*map(self._taps.index, taps), len(self._taps)]
        return [row.unflatten(1, (parts[-1] + 1, -1))[:, parts].flatten(1) for row in self._rows]
