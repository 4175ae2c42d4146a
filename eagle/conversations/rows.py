"""Read the rows of a file, a folder or a Hub data set, whatever their format.

Every reader here yields pairs of a place and a row. The place is a string for error messages, such
as "data.csv, line 3". The row is usually a dict, or a string for a bare prompt. A row that cannot
be read is yielded as a ValueError, so that the caller can skip it or stop.
"""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from eagle.conversations.audio import AUDIO, AUDIO_SUFFIXES
from eagle.conversations.cells import list_in, looks_like_a_list
from eagle.conversations.image_parts import is_image_file_name
from eagle.conversations.schema import (
    FOLDER_KEY,
    MESSAGE_KEYS,
    PROMPT_KEYS,
    TOKEN_KEYS,
    is_recording,
    unread_inputs,
)
from eagle.errors import EagleError, import_extra, require, some_of
from eagle.utils.files import open_text, read_text
from eagle.utils.records import MAX_RECORD, stream_json

PlacedRows = Iterator[tuple[str, Any]]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_PARQUET_SUFFIX = ".parquet"
_TEXT_SUFFIXES = (".txt", ".text", "")
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*["{])')
_SNIFFED_CHARACTERS = 4096
_IMAGE_PROMPT = "Describe this image."  # A folder of bare images asks this about each.

# A table must have at least one of these columns.
_PROMPT_COLUMNS = {*MESSAGE_KEYS, *PROMPT_KEYS, *TOKEN_KEYS}
_PROMPT_COLUMNS |= {"instruction", "text", "question", "problem", AUDIO}
# A cell of these columns may hold a list.
_LIST_COLUMNS = {*MESSAGE_KEYS, *PROMPT_KEYS, *TOKEN_KEYS, "completion"}
# A cell of these columns may also hold plain text that merely looks like a list, such as "[1, 2]".
_TEXT_OR_LIST_COLUMNS = ("prompt", "completion")


def read_rows(source: str, config: str | None = None, split: str = "train") -> PlacedRows:
    """Yield the place and the row of each record in a file, a folder or a Hub data set.

    `config` and `split` choose a part of a Hub data set. For every kind of source, a warning names
    any field, such as `context`, that looks like a part of the prompt but never reaches the model.
    """
    path = Path(source).expanduser()
    is_local_data_set = path.is_dir() and _is_downloaded_data_set(path)
    is_hub_data_set = not path.exists() and _may_be_hub_id(source)

    if is_local_data_set or is_hub_data_set:
        rows = _data_set_rows(shown_name=source, path=str(path), name=config, split=split)
        return _warn_of_unread_inputs(rows)

    # `file_rows` gives the warning itself, and a folder's data files are read through it too.
    if path.is_dir():
        return _folder_rows(path, source)
    return file_rows(path)


def file_rows(path: Path) -> PlacedRows:
    """Yield the place and the row of each record in one file."""
    folder = path.absolute().parent
    is_metadata = path.stem == "metadata"  # This is the Hub's layout for a folder of images.
    rows = ((where, _with_folder(row, folder, is_metadata)) for where, row in _stored_rows(path))
    return _warn_of_unread_inputs(rows)


def is_table(path: Path) -> bool:
    """Say whether a file is CSV or TSV, whose cells are all text."""
    return _suffix(path) in _TABLE_SUFFIXES


def table_delimiter(path: Path) -> str:
    """Return the comma, the semicolon or the tab, whichever a table's header has most often."""
    with open_text(path) as file:
        header = _first_line_with_text(file)
    # If the counts are equal, the first candidate wins.
    candidates = "\t,;" if _suffix(path) == ".tsv" else ",;\t"
    return max(candidates, key=header.count)


def _is_downloaded_data_set(folder: Path) -> bool:
    """Say whether a folder is a Hub data set, whose README lists its splits in a YAML header."""
    readme = folder / "README.md"
    if not readme.exists():
        return False
    # A folder of someone's own images may have an ordinary README.
    return read_text(readme).startswith("---") or not _images_under(folder)


def _folder_rows(folder: Path, source: str) -> PlacedRows:
    """Read all the files of records under a folder. If it has none, list its media."""
    paths = sorted(folder.rglob("[!.]*"))  # The pattern leaves out hidden files.
    data_files = [path for path in paths if _suffix(path) in (*_JSON_SUFFIXES, _PARQUET_SUFFIX)]
    if data_files:
        return chain.from_iterable(map(file_rows, data_files))

    # A folder of recordings may have a cover picture, and a folder of photographs a few clips.
    recordings = [path for path in paths if _suffix(path) in AUDIO_SUFFIXES]
    images = _images_under(folder)
    if recordings and len(recordings) >= len(images):
        return ((str(path), {AUDIO: str(path.absolute())}) for path in recordings)

    # The error also names .ckpt feature files, which training has already looked for.
    require(images, f"{source} holds no JSON, JSON Lines, parquet, .ckpt, audio or image files")
    if tables := list(filter(is_table, paths)):
        return chain.from_iterable(map(file_rows, tables))
    return (
        (str(path), {"image": str(path.absolute()), "prompt": _IMAGE_PROMPT}) for path in images
    )


def _images_under(folder: Path) -> list[Path]:
    """List a folder's images. Hidden folders, such as .thumbnails, hold only copies of them."""
    images = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if is_image_file_name(path.name) and not is_hidden:
            images.append(path)
    return images


def _with_folder(row: Any, folder: Path, is_metadata: bool) -> Any:
    """Resolve a row's paths, which are relative to `folder`.

    A recording's path is resolved here. For images, the row only gets the folder.
    """
    if is_recording(row):
        return row | {AUDIO: str(folder / row[AUDIO].strip())}
    if not isinstance(row, dict):
        return row
    if is_metadata and is_image_file_name(row.get("file_name")):
        row = {"image": row["file_name"]} | row
    return row | {FOLDER_KEY: folder}


def _warn_of_unread_inputs(rows: PlacedRows) -> PlacedRows:
    """Yield `rows` unchanged, and warn about fields such as `context` that the model never sees.

    There is one warning for each field's name.
    """
    reported_names = set()
    for where, row in rows:
        for name in unread_inputs(row):
            if name not in reported_names:
                reported_names.add(name)
                logging.getLogger(__name__).warning(
                    "%s: the field `%s` is not given to the model; if the prompt needs it, put it "
                    "into the prompt's text",
                    where,
                    name,
                )
        yield where, row


def _stored_rows(path: Path) -> PlacedRows:
    """Read a file in the format that its suffix names.

    Only a text file can be read as one prompt per line. A broken JSON file therefore gives an
    error, and its lines are never mistaken for prompts.
    """
    suffix = _suffix(path)
    if suffix == _PARQUET_SUFFIX:
        require(path.is_file(), f"cannot read {path}: no such file")
        return _data_set_rows(
            shown_name=str(path), path="parquet", data_files=[str(path)], split="train"
        )
    if is_table(path):
        return _table_rows(path)
    if suffix in _TEXT_SUFFIXES and not _starts_like_json(path):
        return _prompt_lines(path)
    return stream_json(path)


def _suffix(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring a final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _may_be_hub_id(source: str) -> bool:
    """Say whether `source` looks like owner/name, and not like the path of a data file."""
    file_suffixes = (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, _PARQUET_SUFFIX, ".txt")
    has_a_file_suffix = _suffix(Path(source)) in file_suffixes
    return source.count("/") == 1 and source[0].isalnum() and not has_a_file_suffix


def _starts_like_json(path: Path) -> bool:
    with open_text(path, mark_errors=True) as file:
        return bool(_JSON_START.match(file.read(_SNIFFED_CHARACTERS)))


def _prompt_lines(path: Path) -> PlacedRows:
    """Yield each line of a text file that is not blank, as a prompt."""
    with open_text(path) as file:
        line_number = 0
        while line := file.readline(MAX_RECORD + 1):
            line_number += 1
            where = f"{path}, line {line_number}"
            require(len(line) <= MAX_RECORD, f"{where} is over the limit of 256 MiB")

            # A byte-order mark can occur on any line, if several files were concatenated.
            prompt = line.replace("\ufeff", "").strip()
            if prompt:
                yield where, prompt


def _first_line_with_text(file: TextIO) -> str:
    for line in file:
        if line.strip():
            return line
    return ""


def _table_rows(path: Path) -> PlacedRows:
    """Yield each row of a CSV or TSV file that is not blank, as a dict by column name."""
    csv.field_size_limit(MAX_RECORD)
    delimiter = table_delimiter(path)
    with open_text(path) as file:
        lines = chain([_first_line_with_text(file)], file)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
        # `row_line` is the line on which the next row starts. It is not a count of rows, because a
        # quoted cell may span several lines.
        row_line = 1
        try:
            columns = _column_names(next(reader, []), path)
            row_line = reader.line_num + 1
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield f"{path}, line {row_line}", _table_row(columns, cells)
                row_line = reader.line_num + 1
        except csv.Error as error:
            raise EagleError(f"{path}, line {row_line}: not valid CSV ({error})") from None


def _column_names(header: list[str], path: Path) -> list[str]:
    """Return a table's column names in lower case.

    Raise an error if no column holds prompts, or if two columns have the same name.
    """
    columns = [name.strip().lower() for name in header]
    require(
        _PROMPT_COLUMNS.intersection(columns),
        f"{path} needs a column named prompt, turns or messages, "
        f"but its first line has {some_of(columns) or 'none'}",
    )

    named_columns = [name for name in columns if name]
    has_unique_names = len(set(named_columns)) == len(named_columns)
    require(has_unique_names, f"{path} has two columns with the same name")
    return columns


def _table_row(columns: list[str], cells: list[str]) -> dict[str, Any] | ValueError:
    """Return a table's row as a dict, without its blank cells and with its lists decoded.

    For a malformed row, a ValueError is returned, not raised.
    """
    extra_cells = cells[len(columns) :]
    if any(cell.strip() for cell in extra_cells):
        return ValueError("it has more cells than the header; put quotes around a text with commas")

    row = {}
    for column, cell in zip(columns, cells, strict=False):
        if not cell.strip():
            continue
        try:
            row[column] = _cell_value(column, cell)
        except ValueError as error:
            return ValueError(f"{column}: {error}")
    return row


def _cell_value(column: str, cell: str) -> Any:
    """Return the list that a cell holds, or else the cell's text."""
    if column not in _LIST_COLUMNS or not looks_like_a_list(cell):
        return cell
    if column not in _TEXT_OR_LIST_COLUMNS:
        return list_in(cell)

    # In these columns, a cell that only looks like a list of turns or messages stays a text.
    try:
        items = list_in(cell)
    except ValueError:
        return cell
    holds_turns_or_messages = isinstance(items[0], str | dict)
    return items if holds_turns_or_messages else cell


def _data_set_rows(shown_name: str, path: str, **arguments: Any) -> PlacedRows:
    """Stream the rows of `datasets.load_dataset(path, **arguments)`.

    `shown_name` is the name by which error messages refer to the data set.
    """
    datasets = import_extra("datasets", "train")
    try:
        data_set = datasets.load_dataset(path, streaming=True, **arguments)
        if data_set.features:
            # An image stays a file's bytes, so that its size is checked before it is decoded.
            data_set = data_set.decode(False)
        for number, row in enumerate(data_set, 1):
            yield f"{shown_name}, row {number}", row
    except Exception as error:  # datasets, pyarrow and the Hub have no narrower common error.
        raise EagleError(f"cannot read {shown_name} as a file or a Hub data set: {error}") from None
