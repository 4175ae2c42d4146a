"""Refuse images, videos and other media, which this project cannot pass to a target.

A chat template that is given only a conversation's text renders it without complaint, so the
target would answer a question about a picture that it never saw. Every record and every message is
therefore checked here first. Data sets and clients attach such an input in one of two places:

- in a field of the record or of a message, as LLaVA's `image`, and TRL's and Ollama's `images`;
- in a part of a message's content, as OpenAI's `{"type": "image_url"}`.
"""

import math
import mimetypes
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eagle.errors import EagleError, require

# This matches what may follow a word such as "image" in a field's name, as in images, image_url,
# image_paths and image_2.
_NAME_ENDING = r"s?(?:_?(?:url|path|file|data|bytes|base64|embed|grid_thw)s?)?(?:_?\d+)?"
# Each kind of media has a pattern. It is matched against a field's name, and against the `type` of
# a part of a message's content.
_MEDIA_NAMES = {
    "an image": rf"(?:input_|decoded_)?(?:image|img|picture|photo){_NAME_ENDING}|pixel_values",
    "a video": rf"(?:input_)?video{_NAME_ENDING}|pixel_values_videos",
    "audio": rf"(?:input_)?audio{_NAME_ENDING}|input_features",
    "an attachment": r"multi_modal_(?:data|inputs)|attachments|input_file|inline_data|file_data",
}
_MEDIA_KINDS = list(_MEDIA_NAMES)
# Every field of every message is tested, so for speed the patterns are joined into one. The number
# of the group that matches tells the kind of media.
_ANY_MEDIA_NAME = re.compile("|".join(f"({name})" for name in _MEDIA_NAMES.values()), re.IGNORECASE)
_EMPTY_CELLS = ("", "[]", "None", "null", "nan", "NaN")


def refuse_media(record: Mapping[Any, Any]) -> None:
    """Refuse a record that has an image or the like in one of its fields."""
    for name, value in record.items():
        kind = _media_kind(name)
        if kind and not _is_empty(value):
            raise _refusal(f"the field `{name}` holds {kind}", kind)


def refuse_media_part(part: Mapping[Any, Any]) -> None:
    """Refuse a message or a part of its content, if its `type` or any field indicates media."""
    if kind := _media_kind(part.get("type")):
        raise _refusal(f"a part of the type `{part['type']}` holds {kind}", kind)
    refuse_media(part)


def texts_of_parts(parts: list[Any] | tuple[Any, ...]) -> list[str]:
    """Return the text of each part of a message's content. A part without text is refused."""
    for part in parts:
        require(
            isinstance(part, Mapping), f"a part must be an object with a `text`, not {part!r:.40}"
        )
        refuse_media_part(part)
        require(
            isinstance(part.get("text"), str),
            f"a part is not text: its type is {part.get('type')!r:.40}, and it has no `text`",
        )
    return [part["text"] for part in parts]


def refuse_media_in_prompt(prompt: object) -> None:
    """Refuse media in a prompt given to the Python API.

    Such a prompt is not validated as a row of a data set, so it needs this separate check.
    """
    if isinstance(prompt, Path):
        # A path stands for a recording. A video file is allowed, because its sound can be read.
        media_type = mimetypes.guess_type(prompt.name)[0] or ""
        if media_type.startswith("image/"):
            raise _refusal(f"{prompt} is an image", "an image")

    messages = prompt if isinstance(prompt, list | tuple) else [prompt]
    for message in messages:
        if not isinstance(message, Mapping):
            continue
        refuse_media_part(message)
        content = message.get("content")
        if isinstance(content, Mapping):
            refuse_media_part(content)
        elif isinstance(content, list | tuple):
            texts_of_parts(content)  # This call refuses every part that is not text.


def _media_kind(name: object) -> str | None:
    """Return the kind of media that a field's name or a part's type stands for, or None."""
    if not isinstance(name, str):
        return None
    match = _ANY_MEDIA_NAME.fullmatch(name.strip())
    if match is None or match.lastindex is None:
        return None
    # The pattern has one group for each of `_MEDIA_KINDS`, in order. Groups are numbered from 1.
    return _MEDIA_KINDS[match.lastindex - 1]


def _is_empty(value: object) -> bool:
    """Say whether a field holds nothing, as in the text-only rows of a table that has images."""
    if isinstance(value, Mapping):
        return all(map(_is_empty, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_empty, value))
    if isinstance(value, str):
        return value.strip() in _EMPTY_CELLS
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value is False


def _refusal(fact: str, kind: str) -> EagleError:
    """Return an error that states `fact`, and says that this kind of media is not supported."""
    if kind == "audio":
        limit = "audio is supported only as the path in a record's `audio`, in place of a prompt"
    else:
        noun = kind.split()[-1]  # This drops the article: "an image" becomes "image".
        limit = f"{noun}s are not supported"
    return EagleError(f"{fact}, but {limit}; remove it to use the text alone")
