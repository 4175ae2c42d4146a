"""Time the default method under JSON schemas, beside plain decoding under the same schemas.

    python benchmarks/json_answers.py [questions.jsonl]

The two take turns on each prompt. The tasks' prompts are model-written. Every fifth question of a
file is answered as an outline.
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

TEXT, COUNT, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def record(**fields: Any) -> dict[str, Any]:
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


def list_of(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": 2, "maxItems": 4}


OUTLINE = record(topic=TEXT, points=list_of(record(heading=TEXT, explanation=TEXT)))
TASKS = {
    "extraction": (
        record(name=TEXT, age=COUNT, city=TEXT, occupation=TEXT, is_married=FLAG),
        "Give this person's details as JSON: {}",
        [
            "Maria Lopez, 34, is a married nurse from Seville.",
            "Tom Becker is a single baker of 58 who lives in Bremen.",
            "At 27, Aiko Tanaka teaches in Osaka with her husband.",
            "Samuel Okoro, a pilot in Lagos, is 45 and has never married.",
        ],
    ),
    "tool call": (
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
    "nested list": (
        record(title=TEXT, ingredients=list_of(record(name=TEXT, amount=COUNT, unit=TEXT))),
        "List the ingredients of {} as JSON.",
        ["pancakes", "tomato soup", "guacamole", "lemonade"],
    ),
    "free text": (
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


class Timed(NamedTuple):
    tokens: int
    rounds: int
    seconds: float
    decoding_seconds: float  # Without the prefill.
    is_valid: int  # It is 1 if the answer ended by itself, and so follows the schema.


def answer(model: eagle.Model, engine: Engine, prompt: str, schema: Any) -> tuple[Any, Timed]:
    engine, ids = replace(engine), model.encode(prompt)  # A new engine shares no prefix.
    engine.add_request(ids, eagle.SamplingParams(128, json_schema=json.dumps(schema)))
    started = time.perf_counter()
    (generation,) = engine.step()
    prefilled = time.perf_counter()
    while engine.has_unfinished_requests:
        engine.step()
    ended, tokens = time.perf_counter(), generation.tokens
    if is_valid := generation.stop_reason == "eos":
        jsonschema.validate(json.loads(model.decode(generation)), schema)
    rounds = len(generation.rounds)
    return tokens, Timed(len(tokens) - 1, rounds, ended - started, ended - prefilled, is_valid)


def report(name: str, pairs: list[tuple[Timed, Timed]]) -> None:
    plain, ours = (Timed(*map(sum, zip(*arm, strict=True))) for arm in zip(*pairs, strict=True))
    counts = f"{ours.is_valid} of {len(pairs)} | {ours.tokens / len(pairs):.0f}"
    whole, decoding = plain.seconds / ours.seconds, plain.decoding_seconds / ours.decoding_seconds
    print(f"{name} | {counts} | {ours.tokens / ours.rounds:.2f} | {whole:.2f} | {decoding:.2f}")


def main() -> None:
    model = eagle.load()
    engines = [model.engine(drafter="none"), model.engine()]
    sets = {
        name: (schema, [form.format(each) for each in subjects * 2])
        for name, (schema, form, subjects) in TASKS.items()
    }
    for path in sys.argv[1:]:
        questions = read_questions(QuestionOptions(question_file=Path(path)))[::5]
        sets["questions"] = OUTLINE, [each.turns[0] for each in questions]
    for engine in engines:
        answer(model, engine, "Warm up.", OUTLINE)
    print("task | ended and valid | tokens | tau | speedup | without the prefill")
    of_tasks = []
    for name, (schema, prompts) in sets.items():
        pairs = []
        for turn, prompt in enumerate(prompts):
            arms = {n: answer(model, engines[n], prompt, schema) for n in (turn % 2, 1 - turn % 2)}
            if arms[0][0] != arms[1][0]:
                raise SystemExit(f"the two answers to {prompt!r} differ")
            pairs.append((arms[0][1], arms[1][1]))
        report(name, pairs)
        of_tasks += pairs if name in TASKS else []
    report("the four tasks", of_tasks)


if __name__ == "__main__":
    main()
