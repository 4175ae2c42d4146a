import json
import resource
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from eagle import EagleError
from eagle.evaluation.questions.reader import Question
from eagle.utils import records as _json
from eagle.utils.appending import append_records, prepare_to_append
from eagle.utils.files import atomic, exclusive
from eagle.utils.json_scanner import MAX_NESTING
from eagle.utils.records import read_json, stream_json, stream_records

FILE = Path("file.jsonl")
RECORDS = st.lists(st.fixed_dictionaries({"id": st.integers(), "text": st.text()}), min_size=1)


def read_records(path, kind):
    return [record for _, record in stream_records(path, kind)]


@given(
    records=RECORDS,
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    between=st.sampled_from(["\n", "\n\n", " \n", "\n\ufeff", None]),
    indent=st.sampled_from([None, 0, 2]),
    escaped=st.booleans(),
    chunk=st.integers(1, 200),
)
def test_a_file_reads_the_same_however_it_was_saved(
    records, encoding, newline, between, indent, escaped, chunk, monkeypatch
):
    monkeypatch.setattr(_json, "_BLOCK", chunk)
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
    assert isinstance(outcome, list) or str(FILE) in outcome


@pytest.mark.parametrize(
    ("second_line", "cause"),
    [
        (b'{"question_id": 2, "turns": ["cut', "line 2: not valid JSON"),
        (b'{"question_id": 2}', "line 2: it has no turns"),
        (b'{"question_id": 2, "turns": ["a"], "turns": ["b"]}', "'turns' appears twice"),
        (b'{"question_id": 2, "turns": ["\\ud800"]}', "not valid Unicode"),
        (b'{"question_id": 2, "turns": ["caf\xe9"]}', "line 2: .* save the file as UTF-8"),
        (b'{"a": ' * 100_000, "nested deeper than 64"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named(second_line, cause):
    FILE.write_bytes(b'{"question_id": 1, "turns": ["a"]}\n' + second_line)
    with pytest.raises(EagleError, match=cause):
        read_records(FILE, Question)


@given(st.lists(st.none() | st.integers(1, 40), max_size=8))
def test_reading_goes_on_after_a_cut_line_and_keeps_count(cuts):
    record = {"messages": [{"role": "user", "content": "a {"}], "n": 1.5}
    FILE.write_text("".join(json.dumps(record)[:cut] + "\n" for cut in cuts))
    found = [(where, value == record) for where, value in stream_json(FILE)]
    assert found == [(f"{FILE}, line {n}", cut is None) for n, cut in enumerate(cuts, 1)]


@pytest.mark.parametrize("text", ['[{"a": 1}\n{"a": 2}]', '[{"a": 1},\n{"a": ', '[{"a": 1},\n]'])
def test_a_broken_array_is_refused_at_its_line(text):
    FILE.write_text(text)
    with pytest.raises(EagleError, match=r"not valid JSON \(.* at line 2\)"):
        read_records(FILE, dict)


@pytest.mark.parametrize(
    "odd",
    [b"NaN", b"1" * 30, b'"caf\xe9"', b'"\\udc00"', b"[" * 70 + b"]" * 70, b"1.5e400"],
    ids=range(6),
)
def test_a_large_array_reads_like_a_small_one(monkeypatch, odd):
    FILE.write_bytes(b'[{"a": 1}, {"a": %s}, {"a": 3}]' % odd)
    small = repr(list(stream_json(FILE)))
    for block in range(1, 20):
        monkeypatch.setattr(_json, "_BLOCK", block)
        assert repr(list(stream_json(FILE))) == small
    assert "item 3', {'a': 3}" in small


@pytest.mark.parametrize("block", range(1, 30))
def test_a_value_reads_whole_wherever_a_block_ends(monkeypatch, block):
    monkeypatch.setattr(_json, "_BLOCK", block)
    items = [-1.5e-07, 123456, True, None, float("-inf"), 'é😀" \\', {"a": [10.25e30, False]}]
    FILE.write_text(json.dumps(items))
    assert [value for _, value in stream_json(FILE)] == items


def test_an_array_may_be_larger_than_the_limit_of_a_record(monkeypatch):
    monkeypatch.setattr(_json, "_BLOCK", 10)
    monkeypatch.setattr(_json, "MAX_RECORD", 50)
    FILE.write_text(json.dumps([{"a": float("nan")}] * 100 + [{"a": "b" * 50}], indent=0))
    records = stream_json(FILE)
    assert len([next(records) for _ in range(100)]) == 100
    with pytest.raises(EagleError, match="line 302: a record is over the limit"):
        next(records)


def read_allowing_a_torn_end():
    reports = []
    return [record for _, record in stream_records(FILE, dict, reports.append)], reports


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize("after", ["", "\n", "\0\0\0"])
def test_a_last_line_cut_at_any_byte_is_reported_and_the_rest_is_used(encoding, after):
    last = '{"a": [-1.5e-07, true, null], "b": "é😀\\u00e9\\ud83d\\ude00 \\" }", "c": {}}'.encode(
        encoding
    )
    step = 2 if after and encoding != "utf-8" else 1  # nothing can follow half a code unit
    for cut in range(2, len(last) - 1, step):
        FILE.write_bytes('{"n": 1}\n'.encode(encoding) + last[:cut] + after.encode(encoding))
        report = f"{FILE}, line 2 is half written, and was left out"
        assert read_allowing_a_torn_end() == ([{"n": 1}], [report])


@pytest.mark.parametrize(
    "rest",
    ['{"a": 1,}', "{'a': 1}", '{"a": 1} x', "notes", '{"a": "cut\n{"a": 1}', '{"a":\n{"a": 1}'],
)
def test_a_mistake_is_not_taken_for_a_torn_line(rest):
    FILE.write_text('{"n": 1}\n' + rest)
    with pytest.raises(EagleError, match="line 2: not valid JSON"):
        read_allowing_a_torn_end()


@pytest.mark.parametrize("last", ['{"format_version": 1, "id', '{"form', '{"format_version": 1\n'])
def test_a_torn_line_of_ours_is_dropped_before_appending(last):
    FILE.write_text("{}\n" + last)
    prepare_to_append(FILE, torn=True)
    assert FILE.read_text() == "{}\n"


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b'{}\n{"mine": ', "did not write"),
        ("{}\n".encode("utf-16"), "save it as UTF-8 JSON Lines"),
        (b"\n[{}]", "save it as UTF-8 JSON Lines"),
    ],
)
def test_a_file_that_appending_would_spoil_is_left_as_it_is(contents, cause):
    FILE.write_bytes(contents)
    with pytest.raises(EagleError, match=cause):
        prepare_to_append(FILE, torn=True)
    assert FILE.read_bytes() == contents


@pytest.mark.parametrize("ending", ["\n\0\0\0", "\0\0\0"])
def test_zeros_after_the_last_record_are_a_torn_line(ending):
    whole = '{"format_version": 1, "id": 1}\n{"format_version": 1, "id": 2}'
    FILE.write_text(whole + ending)
    records, reports = read_allowing_a_torn_end()
    assert ([each["id"] for each in records], len(reports)) == ([1, 2], 1)
    prepare_to_append(FILE, torn=True)
    assert FILE.read_text() == whole


def test_a_symbolic_link_does_not_get_past_the_lock():
    Path("link").symlink_to(FILE)
    with exclusive(FILE), pytest.raises(EagleError, match="another run"), exclusive(Path("link")):
        pass


def replace_with(write):
    with atomic(FILE) as scratch:
        write(scratch)


@pytest.mark.parametrize(
    "write",
    [
        lambda: append_records(FILE, ["a" * 60] * 200),
        lambda: replace_with(lambda path: path.write_text("a" * 9000)),
        lambda: replace_with(lambda path: save_file({"a": torch.ones(9000).numpy()}, path)),
        lambda: replace_with(lambda path: torch.save(torch.ones(9000), path)),
    ],
    ids=["lines", "text", "safetensors", "checkpoint"],
)
def test_a_write_that_does_not_fit_names_its_file_and_keeps_the_old_one(write):
    FILE.write_text("{}\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write {FILE}: .*(too large|may be full)"):
            write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in Path().iterdir()] == ["{}\n"]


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
