"""Refuse videos and other media, which this project cannot pass to a target.

A chat template that is given only a conversation's text renders it without complaint, so the
target would answer a question about a film that it never saw. Every record and every message is
therefore checked here, once `image_parts.py` has taken out the images that it can read. Data sets
and clients attach such an input in one of two places:

- in a field of the record or of a message, as LLaVA's `video`;
- in a part of a message's content, as OpenAI's `{"type": "input_audio"}`.
"""

import math
import re
from collections.abc import Mapping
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
    """Refuse a record that has a video or the like in one of its fields."""
    for name, value in record.items():
        kind = _media_kind(name)
        if kind and not is_empty(value):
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


def _media_kind(name: object) -> str | None:
    """Return the kind of media that a field's name or a part's type stands for, or None."""
    if not isinstance(name, str):
        return None
    match = _ANY_MEDIA_NAME.fullmatch(name.strip())
    if match is None or match.lastindex is None:
        return None
    # The pattern has one group for each of `_MEDIA_KINDS`, in order. Groups are numbered from 1.
    return _MEDIA_KINDS[match.lastindex - 1]


def is_empty(value: object) -> bool:
    """Say whether a field holds nothing, as in the text-only rows of a table that has images."""
    if isinstance(value, Mapping):
        return all(map(is_empty, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_empty, value))
    if isinstance(value, str):
        return value.strip() in _EMPTY_CELLS
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value is False


def _refusal(fact: str, kind: str) -> EagleError:
    """Return an error that states `fact`, and says that this kind of media is not supported."""
    if kind == "audio":
        limit = "audio is supported only as the path in a record's `audio`, in place of a prompt"
    elif kind == "an image":
        limit = (
            "an image must be in a row's `image` or `images`, or in a part whose `type` is "
            '"image" inside `messages`'
        )
    else:
        noun = kind.split()[-1]  # This drops the article: "a video" becomes "video".
        limit = f"{noun}s are not supported"
    return EagleError(f"{fact}, but {limit}; remove it to use the text alone")
