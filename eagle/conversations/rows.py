"""Read the rows of a file, a folder or a Hub data set, whatever their format."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from eagle.conversations.audio import AUDIO, AUDIO_SUFFIXES
from eagle.conversations.cells import list_in, looks_like_a_list
from eagle.conversations.schema import (
    MESSAGE_KEYS,
    PROMPT_KEYS,
    TOKEN_KEYS,
    is_recording,
    unread_inputs,
)
from eagle.errors import EagleError, import_extra, require, some_of
from eagle.utils.files import open_text
from eagle.utils.records import MAX_RECORD, stream_json

PlacedRows = Iterator[tuple[str, Any]]  # Each row comes with its place. A bad row is a ValueError.
_JSON, _TABLES, _PARQUET = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), ".parquet"
_TEXT = (".txt", ".text", "")
_OTHER_PROMPT_COLUMNS = ("instruction", "text", "question", "problem", AUDIO)
_TEXT_COLUMNS = ("prompt", "completion")  # Their texts may begin and end with brackets.
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*["{])')


def read_rows(source: str, config: str | None = None, split: str = "train") -> PlacedRows:
    """`config` and `split` choose a part of a Hub data set."""
    path = Path(source).expanduser()
    if path.is_dir() and not (path / "README.md").exists():  # A README names a data set's splits.
        files = sorted(f for f in path.rglob("[!.]*") if _suffix(f) in (*_JSON, _PARQUET))
        sounds = sorted(f for f in path.rglob("[!.]*") if _suffix(f) in AUDIO_SUFFIXES)
        if sounds and not files:
            return ((str(each), {AUDIO: str(each.absolute())}) for each in sounds)
        require(files, f"{source} holds no JSON, JSON Lines, parquet, .ckpt or audio files")
        return chain.from_iterable(map(file_rows, files))
    if path.is_dir() or (not path.exists() and _may_be_hub_id(source)):
        return _noting_unread(_data_set_rows(source, str(path), name=config, split=split))
    return file_rows(path)


def file_rows(path: Path) -> PlacedRows:
    """The path of a recording is relative to the file that names it."""

    def located(row: Any) -> Any:
        if not is_recording(row):
            return row
        return row | {AUDIO: str(path.absolute().parent / row[AUDIO].strip())}

    return _noting_unread((where, located(row)) for where, row in _stored_rows(path))


def _noting_unread(rows: PlacedRows) -> PlacedRows:
    """Pass the rows on, and warn once of each field that the user may expect the model to see."""
    noted = set()
    for where, row in rows:
        for name in unread_inputs(row):
            if name not in noted:
                noted.add(name)
                logging.getLogger(__name__).warning(
                    "%s: the field `%s` is not given to the model; if the prompt needs it, put it "
                    "into the prompt's text",
                    where,
                    name,
                )
        yield where, row


def _stored_rows(path: Path) -> PlacedRows:
    """The suffix decides the format, so that broken JSON is never read as prompts."""
    suffix = _suffix(path)
    if suffix == _PARQUET:
        require(path.is_file(), f"cannot read {path}: no such file")
        return _data_set_rows(str(path), "parquet", data_files=[str(path)], split="train")
    if is_table(path):
        return _table_rows(path)
    if suffix in _TEXT:
        with open_text(path, mark_errors=True) as file:
            if not _JSON_START.match(file.read(4096)):
                return _lines(path)
    return stream_json(path)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _may_be_hub_id(source: str) -> bool:
    is_file = _suffix(Path(source)) in (*_JSON, *_TABLES, _PARQUET, ".txt")
    return source.count("/") == 1 and source[0].isalnum() and not is_file


def _lines(path: Path) -> PlacedRows:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
            require(len(line) <= MAX_RECORD, f"{path}, line {number} is over the limit of 256 MiB")
            if prompt := line.replace("\ufeff", "").strip():
                yield f"{path}, line {number}", prompt


def is_table(path: Path) -> bool:
    """Say whether a file is CSV or TSV, whose cells are all text."""
    return _suffix(path) in _TABLES


def table_delimiter(path: Path) -> str:
    """Spreadsheets separate the cells with commas, semicolons or tabs, as the header shows."""
    with open_text(path) as file:
        header = next((line for line in file if line.strip()), "")
    return max("\t,;" if _suffix(path) == ".tsv" else ",;\t", key=header.count)


def _table_rows(path: Path) -> PlacedRows:
    csv.field_size_limit(MAX_RECORD)
    delimiter = table_delimiter(path)
    with open_text(path) as file:
        header = next((line for line in file if line.strip()), "")
        table = csv.reader(
            chain([header], file), delimiter=delimiter, strict=True, skipinitialspace=True
        )
        line = 1
        try:
            names = [name.strip().lower() for name in next(table, [])]
            require(
                {*names} & {*MESSAGE_KEYS, *PROMPT_KEYS, *TOKEN_KEYS, *_OTHER_PROMPT_COLUMNS},
                f"{path} needs a column named prompt, turns or messages, "
                f"but its first line has {some_of(names) or 'none'}",
            )
            named = [name for name in names if name]
            require(len({*named}) == len(named), f"{path} has two columns with the same name")
            while True:
                line = table.line_num + 1
                if (cells := next(table, None)) is None:
                    return
                if any(map(str.strip, cells)):
                    yield f"{path}, line {line}", _table_row(names, cells)
        except csv.Error as error:
            raise EagleError(f"{path}, line {line}: not valid CSV ({error})") from None


def _table_row(names: list[str], cells: list[str]) -> dict[str, Any] | ValueError:
    if any(map(str.strip, cells[len(names) :])):
        return ValueError("it has more cells than the header; put quotes around a text with commas")
    row: dict[str, Any] = {n: cell for n, cell in zip(names, cells, strict=False) if cell.strip()}
    for name in row.keys() & {*MESSAGE_KEYS, *PROMPT_KEYS, *TOKEN_KEYS, "completion"}:
        try:
            if looks_like_a_list(row[name]):
                listed = list_in(row[name])
                is_text = name in _TEXT_COLUMNS and not isinstance(listed[0], str | dict)
                row[name] = row[name] if is_text else listed
        except ValueError as error:
            if name not in _TEXT_COLUMNS:
                return ValueError(f"{name}: {error}")
    return row


def _data_set_rows(source: str, path: str, **arguments: Any) -> PlacedRows:
    datasets = import_extra("datasets", "train")
    try:
        for number, row in enumerate(datasets.load_dataset(path, streaming=True, **arguments), 1):
            yield f"{source}, row {number}", row
    except Exception as error:  # datasets, pyarrow and the Hub have no narrower common error.
        raise EagleError(f"cannot read {source} as a file or a Hub data set: {error}") from None
