"""Time the default method under JSON schemas, beside plain decoding under the same schemas.

    python benchmarks/json_answers.py [questions.jsonl]

The two take turns on each prompt. The tasks' prompts are model-written. If a question file is
given, every fifth of its questions is also answered, under the schema of an outline.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema

import eagle
from eagle.engine.engine import Engine
from eagle.evaluation.questions.reader import QuestionOptions, read_questions

MAX_NEW_TOKENS = 128
TEXT = {"type": "string"}
COUNT = {"type": "integer"}
FLAG = {"type": "boolean"}


def record(**fields: Any) -> dict[str, Any]:
    """Return the schema of an object that has exactly these fields."""
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }


def list_of(items: Any) -> dict[str, Any]:
    """Return the schema of a short list, whose entries have the schema `items`."""
    return {"type": "array", "items": items, "minItems": 2, "maxItems": 4}


class Task(NamedTuple):
    """A schema, and the prompts that are answered under it."""

    schema: dict[str, Any]
    form: str
    """The prompt, with a place for one of the `subjects`."""
    subjects: list[str]

    def prompts(self) -> list[str]:
        """Return each subject's prompt twice."""
        return [self.form.format(subject) for subject in self.subjects * 2]


OUTLINE = record(topic=TEXT, points=list_of(record(heading=TEXT, explanation=TEXT)))
TASKS = {
    "extraction": Task(
        record(name=TEXT, age=COUNT, city=TEXT, occupation=TEXT, is_married=FLAG),
        "Give this person's details as JSON: {}",
        [
            "Maria Lopez, 34, is a married nurse from Seville.",
            "Tom Becker is a single baker of 58 who lives in Bremen.",
            "At 27, Aiko Tanaka teaches in Osaka with her husband.",
            "Samuel Okoro, a pilot in Lagos, is 45 and has never married.",
        ],
    ),
    "tool call": Task(
        record(
            name={"enum": ["get_weather", "get_time"]},
            arguments=record(location=TEXT, unit={"enum": ["celsius", "fahrenheit"]}, days=COUNT),
        ),
        "Call get_weather or get_time, in JSON, to answer: {}",
        [
            "Will it rain in Dublin in the next 3 days?",
            "How hot will Phoenix be for 5 days, in Fahrenheit?",
            "What is the forecast for Nairobi for 2 days?",
            "Is it snowing in Tromso today?",
        ],
    ),
    "nested list": Task(
        record(title=TEXT, ingredients=list_of(record(name=TEXT, amount=COUNT, unit=TEXT))),
        "List the ingredients of {} as JSON.",
        ["pancakes", "tomato soup", "guacamole", "lemonade"],
    ),
    "free text": Task(
        record(summary=TEXT, sentiment={"enum": ["positive", "negative"]}, advice=TEXT),
        "Summarize this review, and advise the maker, in JSON: {}",
        [
            "The kettle boils fast, but its lid broke in a week.",
            "These boots kept my feet dry through a whole winter.",
            "The novel starts well and then drags for 300 pages.",
            "Great headphones, although the case feels cheap.",
        ],
    ),
}


class TimedAnswer(NamedTuple):
    tokens: list[int]
    rounds: int
    seconds: float
    decoding_seconds: float
    """The part of `seconds` that came after the prefill."""
    is_complete: bool
    """Whether the answer ended by itself. Only then has it been checked against its schema."""


class Pair(NamedTuple):
    """The two methods' answers to one prompt."""

    plain: TimedAnswer
    speculative: TimedAnswer


def timed_answer(model: eagle.Model, engine: Engine, prompt: str, schema: Any) -> TimedAnswer:
    """Answer `prompt` under `schema`. A complete answer that breaks the schema is an error."""
    engine = replace(engine)  # A new engine shares no prefix with earlier prompts.
    sampling = eagle.SamplingParams(MAX_NEW_TOKENS, json_schema=json.dumps(schema))
    engine.add_request(model.encode(prompt), sampling)

    started = time.perf_counter()
    (answer,) = engine.step()
    prefilled = time.perf_counter()
    while engine.has_unfinished_requests:
        engine.step()
    ended = time.perf_counter()

    is_complete = answer.stop_reason == "eos"
    if is_complete:
        jsonschema.validate(json.loads(model.decode(answer)), schema)
    return TimedAnswer(
        tokens=answer.tokens,
        rounds=len(answer.rounds),
        seconds=ended - started,
        decoding_seconds=ended - prefilled,
        is_complete=is_complete,
    )


def race(
    model: eagle.Model, engines: dict[str, Engine], prompts: list[str], schema: Any
) -> list[Pair]:
    """Answer each prompt with both engines, and stop if their tokens ever differ."""
    pairs = []
    order = list(engines)
    for prompt in prompts:
        answers = {name: timed_answer(model, engines[name], prompt, schema) for name in order}
        order.reverse()  # The two take turns to go first.

        pair = Pair(**answers)
        if pair.plain.tokens != pair.speculative.tokens:
            raise SystemExit(f"the two answers to {prompt!r} differ")
        pairs.append(pair)
    return pairs


def print_row(name: str, pairs: list[Pair]) -> None:
    plain = [pair.plain for pair in pairs]
    speculative = [pair.speculative for pair in pairs]

    num_complete = sum(answer.is_complete for answer in speculative)
    # Each answer's first token comes from the prefill, and not from a round.
    round_tokens = sum(len(answer.tokens) - 1 for answer in speculative)
    rounds = sum(answer.rounds for answer in speculative)
    plain_seconds = sum(answer.seconds for answer in plain)
    seconds = sum(answer.seconds for answer in speculative)
    plain_decoding_seconds = sum(answer.decoding_seconds for answer in plain)
    decoding_seconds = sum(answer.decoding_seconds for answer in speculative)

    cells = [
        name,
        f"{num_complete} of {len(pairs)}",
        f"{round_tokens / len(pairs):.0f}",
        f"{round_tokens / rounds:.2f}",
        f"{plain_seconds / seconds:.2f}",
        f"{plain_decoding_seconds / decoding_seconds:.2f}",
    ]
    print(" | ".join(cells))


def main() -> None:
    model = eagle.load()
    engines = {"plain": model.engine(drafter="none"), "speculative": model.engine()}
    question_prompts = []
    if len(sys.argv) > 1:
        questions = read_questions(QuestionOptions(question_file=Path(sys.argv[-1])))
        question_prompts = [question.turns[0] for question in questions[::5]]
    for engine in engines.values():
        timed_answer(model, engine, "Warm up.", OUTLINE)

    print("task | ended and valid | tokens | tau | speedup | without the prefill")
    task_pairs = []
    for name, task in TASKS.items():
        pairs = race(model, engines, task.prompts(), task.schema)
        print_row(name, pairs)
        task_pairs += pairs
    if question_prompts:
        print_row("questions", race(model, engines, question_prompts, OUTLINE))
    print_row("the four tasks", task_pairs)


if __name__ == "__main__":
    main()
