"""Rebuild the request behind each turn of an answer file, and check that it fits the answer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from eagle.conversations.script import Script
from eagle.core.records import Request
from eagle.errors import require, some_of
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import AnswerLine, Turn
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.replay.source import Source
from eagle.evaluation.run.answering import turn_seed
from eagle.models.loaded import Models
from eagle.models.opening import open_target
from eagle.options import HostOptions, TargetOptions
from eagle.text.chat import Chat
from eagle.text.chat_templates import given_template
from eagle.text.token_prompt import TokenPrompt

# A batch's memory grows with its tokens and with the target's width, so both are limited.
_MAX_BATCH_TOKENS = 2**15
_MAX_BATCH_NUMBERS = 2**25  # This limits the number of tokens times the target's hidden size.
# An answer file identifies its target under these keys. Error messages use the plainer word.
_WORDS_FOR_KEYS = {
    "target_fingerprint": "weights",
    "target_weights": "weights",
    "target_outer_weights": "weights",
    "target_config": "config",
}


class Recording(NamedTuple):
    """One turn: the request that the engine was given, and the record of its answer."""

    request: Request
    turn: Turn

    @property
    def text(self) -> list[int]:
        """The prompt's tokens, followed by the answer's tokens."""
        return self.request.prompt + self.turn.token_ids


class HasRecordings(Protocol):
    """Some turns that must be replayed in the same batch."""

    @property
    def recordings(self) -> list[Recording]: ...


_Line = TypeVar("_Line", bound=HasRecordings)


@dataclass(frozen=True)
class RecordedLine:
    """One line of the file that is replayed, with the recordings of its turns."""

    question: Question
    answer: AnswerLine
    recordings: list[Recording]
    """The turns of the first choice, then the turns of the second choice, and so on."""


def models_for(source: Source, options: TargetOptions, host: HostOptions) -> Models:
    """Open the target with the chat template that the file records, unless the options name one."""
    if options.chat_template:
        template = given_template(options.chat_template)
    else:
        template = source.options.get("chat_template")
    return Models(options, target=open_target(options, template, host=host))


def check_target(source: Source, models: Models) -> None:
    """Refuse a target whose weights, config, chat template or precision differ from the file's."""
    target = models.target
    identity = {
        "target_fingerprint": target.fingerprint,
        **target.identity,
        "chat_template": target.chat.given_template,
        "quantize": models.placement.precision,
        "cache_dtype": models.placement.cache_flag,
        **target.image_options,
    }
    differences = {
        _WORDS_FOR_KEYS.get(key, key.replace("_", " "))
        for key, value in identity.items()
        if key in source.options and _differ(key, source.options[key], value)
    }
    require(
        not differences,
        f"{source.path} was answered by another target or template than {target.name}: they "
        f"differ in {some_of(differences)}; a replay needs the file's own target, "
        f"{source.options.get('base_model_path')}",
    )
    if models.host:
        models.host.require_model_of(source.path, source.server_sketch, with_taps=False)


def _differ(key: str, stored: object, current: object) -> bool:
    # A hosted target has an empty fingerprint if only some of its weights are on this machine.
    is_unknown = key == "target_fingerprint" and "" in (stored, current)
    return stored != current and not is_unknown


def require_same_server(models: Models, path: Path) -> None:
    """Refuse to add to the answer file at `path` from a server with another model or other taps."""
    if models.host is None or not path.exists():
        return
    first_line = next(iter(AnswerReader(path)), None)
    if first_line and first_line.replay:
        models.host.require_model_of(path, first_line.replay.server_sketch, with_taps=True)


def rebuild_requests(
    source: Source, models: Models, question: Question, answer: AnswerLine
) -> RecordedLine:
    """Rebuild the request of every turn of a line. Refuse a turn that cannot be reproduced."""
    script = question.script.with_system(source.options.get("system_prompt"))
    chat = models.target.chat
    recordings = []
    for choice_index, choice in enumerate(answer.choices):
        for turn_index, turn in enumerate(choice.per_turn or ()):
            label = f"{source.path}: turn {turn_index + 1} of question {question.question_id}"
            prompt = _rebuild_prompt(source, chat, script, choice.turns[:turn_index], turn)
            require(
                turn.prompt_tokens in (None, len(prompt)),
                f"{label} had a prompt of {turn.prompt_tokens} tokens, but this target's chat "
                f"template gives {len(prompt)}; give the file's own --chat-template",
            )

            # A turn that `eagle serve` logged records its own sampling options. Any other turn uses
            # the file's options, with a seed that is derived for that turn.
            seed = turn_seed(source.sampling.seed, question.question_id, choice_index, turn_index)
            sampling = source.sampling_with(turn.sampling or {"seed": seed})
            recording = Recording(Request.of(prompt, sampling), turn)
            _check_answer(models, recording, choice.turns[turn_index], label)
            recordings.append(recording)
    return RecordedLine(question, answer, recordings)


def max_batch_tokens(models: Models) -> int:
    """Return how many tokens a batch may have, when every text is padded to the longest."""
    return min(_MAX_BATCH_TOKENS, _MAX_BATCH_NUMBERS // models.target.hidden_size)


def in_batches(lines: Iterable[_Line], batch_size: int, models: Models) -> Iterator[list[_Line]]:
    """Group whole lines into batches of about `batch_size` turns, or fewer for long texts."""
    batch: list[_Line] = []
    for line in lines:
        lengths = [len(recording.text) for recording in recordings_of([*batch, line])]
        if batch and len(lengths) * max(lengths, default=0) > max_batch_tokens(models):
            yield batch
            batch = []
        batch.append(line)
        if len(recordings_of(batch)) >= batch_size:
            yield batch
            batch = []
    if batch:
        yield batch


def recordings_of(lines: Iterable[HasRecordings]) -> list[Recording]:
    return [recording for line in lines for recording in line.recordings]


def _rebuild_prompt(
    source: Source, chat: Chat, script: Script, earlier_answers: list[str], turn: Turn
) -> TokenPrompt:
    """Return the prompt of a turn.

    Only a turn that `eagle serve` logged stores its prompt's ids. Other turns store just the
    prompt's length. There are a few ways in which a prompt may have been made, and they are tried
    until one gives that length.
    """

    def has_wrong_length(prompt: TokenPrompt) -> bool:
        return turn.prompt_tokens not in (None, len(prompt))

    history = script.history(earlier_answers)
    if turn.prompt_ids:
        prompt = chat.with_images(chat.from_ids(turn.prompt_ids), history)
    else:
        prompt = chat.prompt(history, script.variables)

    # Under a JSON schema, the run may have added text to the prompt that makes the model skip its
    # reasoning.
    if source.sampling.json_schema and has_wrong_length(prompt):
        prompt = chat.with_thought_skipped(prompt)
    # An older run may have tokenized text such as <|im_end|> in a message as a control token.
    if not turn.prompt_ids and has_wrong_length(prompt):
        prompt = chat.without_escapes.prompt(history, script.variables)
    return prompt


def _check_answer(models: Models, recording: Recording, stored_text: str, label: str) -> None:
    """Check that a turn's token ids are valid for this target, and decode to `stored_text`."""
    request, turn = recording
    vocab_size = models.target.shape.vocab_size

    # The target runs over every token but the last, so those must be valid as a prompt.
    # `stops.check` refuses a prompt that is too long, or that has an id outside the vocabulary.
    all_token_ids = request.prompt + turn.token_ids
    as_prompt = replace(request, prompt=all_token_ids[:-1])
    models.stops.check(as_prompt, vocab_size, label)
    require(
        len(turn.token_ids) <= request.sampling.max_new_tokens and turn.token_ids[-1] < vocab_size,
        f"{label} is longer than its limit, or ends outside the vocabulary",
    )
    chat = models.target.chat
    require(
        chat.is_text_of(turn.token_ids, turn.stop_reason, stored_text, request.prompt),
        f"{label} has token ids that do not give its text, so one of them was edited",
    )
