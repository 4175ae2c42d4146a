"""Question and answer files, as people really save them."""

import gzip
import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle import EagleError
from eagle.evaluation import stats
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.train.data.conversations import read_conversations
from eagle.train.data.skipped import Skipped
from eagle.utils import records as _json
from tests.support import TOY_FLAGS, conversation, eagle, read_lines, refusal, write_lines

PROMPTS = ["Why is the sea salty?", "[Draft] Écris un haïku\u2028à deux vers", "{x} = 2?"]
QUESTIONS = [{"question_id": n, "turns": [prompt]} for n, prompt in enumerate(PROMPTS, 1)]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(delimiter):
    return "".join(f'{n}{delimiter}"{prompt}"\r\n' for n, prompt in enumerate(PROMPTS, 1))


def without(key, records):
    return [{name: value for name, value in each.items() if name != key} for each in records]


def retyped(kind, records):
    return [each | {"question_id": kind(each["question_id"])} for each in records]


SAVED = {
    "BOM": lambda records: lines(records).encode("utf-8-sig"),
    "UTF-16": lambda records: lines(records).replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda records: ("\n" + lines(records).replace("\n", "\n \n")).encode(),
    "no final newline": lambda records: lines(records).rstrip().encode(),
    "array": lambda records: json.dumps(records, indent=2).encode(),
    "string ids": lambda records: lines(retyped(str, records)).encode(),
    "7.0 for 7": lambda records: lines(json.loads(json.dumps(records), parse_int=float)).encode(),
    "missing ids": lambda records: lines(without("question_id", records)).encode(),
    "no category": lambda records: lines(without("category", records)).encode(),
}


def read(name, contents):
    Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return [
        (str(q.question_id), q.turns) for q in read_questions(QuestionOptions(None, Path(name)))
    ]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        *(("q.jsonl", save(QUESTIONS)) for save in SAVED.values()),
        ("q.jsonl", lines({"prompt": prompt, "category": float("nan")} for prompt in PROMPTS)),
        ("q.json", json.dumps(PROMPTS)),
        ("q.txt", lines(QUESTIONS)),
        ("q.txt", "\n".join(PROMPTS)),
        ("q.txt.gz", gzip.compress("\n".join(PROMPTS).encode("utf-16"))),
        ("q.json.gz", gzip.compress(json.dumps(QUESTIONS).encode())),
        ("q.jsonl", lines(conversation(prompt, "an old answer") for prompt in PROMPTS)),
        ("q.csv", "prompt\n" + "\n".join(PROMPTS)),
        ("q.CSV", ("ID; Prompt\r\n" + table(";") + ";\r\n").encode("utf-8-sig")),
        ("q.tsv", "question_id\tturns\n" + table("\t")),
        ("prompts", ("\r\n\r\n".join(PROMPTS) + " \r\n").encode("utf-16")),
    ],
    ids=range(20),
)
def test_questions_read_like_the_clean_file(name, contents):
    assert read(name, contents) == [(str(n), [text]) for n, text in enumerate(PROMPTS, 1)]
    to_distill = [each.script.turns for _, each in read_conversations(name, Skipped())]
    assert to_distill == [[text] for text in PROMPTS]


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("q.csv", "id,query\n1,Why?\n", "q.csv needs a column named prompt.* has id, query"),
        ("q.csv", "id,prompt\n1,Why, then?\n", "q.csv, line 2: it has more cells than the header"),
        ("q.csv", 'id,prompt\n1,a\n2,"Why?\n', "q.csv, line 3: not valid CSV"),
        ("q.jsonl.gz", gzip.compress(lines(QUESTIONS).encode())[:-9], "cannot read q.jsonl.gz"),
        ("q", lines([{"query": "a"}]), "line 1: it has no turns, no prompt, and no user's message"),
        ("q", lines([*QUESTIONS, {"question_id": "2", "turns": ["a"]}]), "line 4.* at line 2"),
        ("q", lines([QUESTIONS[1], {"turns": ["a"]}]), "line 2.*every record an id, or none"),
        ("q", lines([{"question_id": 1.5, "turns": ["a"]}]), "line 1: question_id: must be"),
        ("q", lines([{"turns": ["a", " "]}]), "line 1: turns: a turn is blank"),
        ("q.txt", "café".encode("cp1252"), "q.txt is not valid Unicode"),
        ("q.txt", "\n\n", "q.txt holds no questions"),
    ],
    ids=range(11),
)
def test_what_is_ambiguous_is_named(name, contents, cause):
    with pytest.raises(EagleError, match=cause):
        read(name, contents)


def test_a_half_written_question_is_reported_and_the_rest_are_asked(caplog):
    assert len(read("q.jsonl", lines(QUESTIONS)[:-6])) == 2
    assert "q.jsonl, line 3 is half written" in caplog.text


@pytest.mark.parametrize("form", SAVED)
def test_answers_give_the_clean_files_statistics(ours, form):
    clean = stats("eagle.jsonl", "plain.jsonl")
    Path("eagle.jsonl").write_bytes(SAVED[form](read_lines("eagle.jsonl")))
    saved = stats("eagle.jsonl", "plain.jsonl")
    assert any("paired by order" in note for note in saved["notes"]) == (form == "missing ids")
    assert saved | {"notes": []} == clean
    assert eagle("equal", "eagle.jsonl", "plain.jsonl") == 0


def test_a_half_written_answer_is_reported_and_the_rest_are_used(ours):
    first_two = [write_lines(f"two-{n}", read_lines(n)[:2]) for n in ("eagle.jsonl", "plain.jsonl")]
    Path("torn.jsonl").write_bytes(Path("eagle.jsonl").read_bytes()[:-300])
    summary, expected = stats("torn.jsonl", "plain.jsonl"), stats(*first_two)
    assert (summary["questions"], summary["speedup"]) == (2, expected["speedup"])
    assert summary["notes"][0] == "torn.jsonl, line 3 is half written, and was left out"
    assert expected["notes"][0] == "two-eagle.jsonl holds 2 of its run's 3 questions"


def test_a_file_saved_as_utf16_is_not_spoilt_by_a_rerun(questions, capsys):
    command = ["eval", *TOY_FLAGS, *questions, "--max-new-tokens", 2, "--answer-file", "a.jsonl"]
    assert eagle(*command, "--question-end", 1) == 0
    Path("a.jsonl").write_bytes(saved := Path("a.jsonl").read_text().encode("utf-16"))
    assert "save it as UTF-8 JSON Lines" in refusal(capsys, *command)
    assert Path("a.jsonl").read_bytes() == saved


def test_an_endless_record_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(_json, "_BLOCK", 100)
    monkeypatch.setattr(_json, "MAX_RECORD", 1000)
    Path("big.jsonl").write_text('{"choices": "' + "a" * 100_000)
    with pytest.raises(EagleError, match="line 1: a record is over the limit"):
        stats("big.jsonl")


def places(value):
    """Every (container, key) in a JSON value; of a list, only the first item."""
    keys = (
        value if isinstance(value, dict) else range(bool(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


@settings(max_examples=150)
@given(st.data(), st.sampled_from([None, 0, -1, 10**9, 1e-320, "x", [], [0], {}, True, ...]))
def test_a_damaged_value_gives_figures_or_a_message_and_never_a_crash(recorded, data, value):
    line = read_lines(recorded / "eagle.jsonl")[1]
    container, key = data.draw(st.sampled_from(list(places(line))))
    if value is ...:
        del container[key]
    else:
        container[key] = value
    file = write_lines("damaged.jsonl", [line])
    with suppress(EagleError):
        json.dumps(stats(file, file), allow_nan=False)
    assert eagle("equal", file, recorded / "plain.jsonl") in (1, 2)


@pytest.mark.parametrize("seconds", [0, 1e-320])
def test_an_answer_that_took_no_time_has_no_speed(recorded, seconds):
    line = read_lines(recorded / "eagle.jsonl")[1]
    line["choices"][0]["wall_time"] = [seconds]
    file = write_lines("instant.jsonl", [line])
    assert stats(file, file)["speedup"] is None
