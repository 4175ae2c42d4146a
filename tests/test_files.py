import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from eagle import EagleError
from eagle._files import MAX_NESTING, atomic, read_json, read_records
from eagle.evaluation._questions import Question

FILE = Path("file.jsonl")
RECORDS = st.lists(st.fixed_dictionaries({"id": st.integers(), "text": st.text()}), min_size=1)


@given(
    records=RECORDS,
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    between=st.sampled_from(["\n", "\n\n", " \n", "\n\ufeff", None]),
    indent=st.sampled_from([None, 2]),
    escaped=st.booleans(),
)
def test_a_file_reads_the_same_however_it_was_saved(
    records, encoding, newline, between, indent, escaped
):
    values = records if between else [records]
    text = (between or "").join(json.dumps(v, indent=indent, ensure_ascii=escaped) for v in values)
    FILE.write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_records(FILE, dict) == records


@given(st.binary(max_size=30) | st.text('{}[]",:01\\ut\n', max_size=30).map(str.encode))
def test_any_bytes_give_records_or_a_message_that_names_the_file(contents):
    FILE.write_bytes(contents)
    try:
        outcome = read_records(FILE, Question)
    except EagleError as error:
        outcome = str(error)
    assert outcome == [] or str(FILE) in outcome


@pytest.mark.parametrize(
    ("second_line", "cause"),
    [
        (b'{"question_id": 2, "turns": ["cut', "line 2: not valid JSON"),
        (b'{"question_id": 2}', "line 2: turns: Field required"),
        (b'{"question_id": 2, "turns": ["a"], "turns": ["b"]}', "'turns' stands twice"),
        (b'{"question_id": 2, "turns": ["\\ud800"]}', "half of a surrogate pair"),
        (b'{"question_id": 2, "turns": ["caf\xe9"]}', "save it as UTF-8"),
        (b"[" * 100_000, "nested deeper than 64"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named(second_line, cause):
    FILE.write_bytes(b'{"question_id": 1, "turns": ["a"]}\n' + second_line)
    with pytest.raises(EagleError, match=cause):
        read_records(FILE, Question)


def test_the_limit_of_nesting_is_exact():
    FILE.write_text("[" * MAX_NESTING + "]" * MAX_NESTING)
    assert read_json(FILE)
    FILE.write_text(f"[{FILE.read_text()}]")
    with pytest.raises(EagleError, match="nested deeper"):
        read_json(FILE)


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    def fail_halfway():
        with atomic(FILE) as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    FILE.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        fail_halfway()
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_saved_tensors_are_as_readable_as_any_new_file():
    FILE.touch()
    with atomic(Path("tensors")) as scratch:
        save_file({}, scratch)
    assert Path("tensors").stat().st_mode == FILE.stat().st_mode
