"""Find the images of a row or a message, and bring them into one form.

In that form, an image is a part of a message's content: `{"type": "image", "image": LOCATION}`. The
location is a path, a `data:` URL or a PIL image. Data sets and clients put an image in one of three
places:

- in a part of the content, as OpenAI's `{"type": "image_url", "image_url": {"url": ...}}`;
- in a field of the message, as Ollama's `images`;
- in a field of the row, as LLaVA's `image` and TRL's `images`. A *marker* in the messages then says
  where each image goes. A marker is an image part without a location, or the text `<image>`.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from eagle.conversations.cells import list_in, looks_like_a_list
from eagle.conversations.images import IMAGE_SUFFIXES, ImageSource, data_url, is_path
from eagle.conversations.media import is_empty, refuse_media_part, texts_of_parts
from eagle.conversations.script import Message, Script
from eagle.errors import EagleError, require

Part = dict[str, Any]

_PART_TYPES = ("image", "image_url", "input_image", "image_pil")
# A part, or an object inside it, keeps the image under the first of these keys that it fills.
_LOCATION_KEYS = (
    "bytes",
    "image",
    "image_url",
    "image_pil",
    "url",
    "path",
    "base64",
    "source",
    "data",
)
# Each pattern matches the names of the fields that together list a row's images. Only the first
# pattern that matches counts, because a data set often has an image and also its URL or its path.
_FIELD_NAMES = (
    r"decoded_images?",
    r"images",
    r"image(_?\d+)?",
    r"(input_)?(image|img|picture|photo)s?(_?(path|file|data|bytes|base64)s?)?",
    r"(image|img|picture|photo)_?urls?",
)
_FIELD_PATTERNS = [re.compile(name, re.IGNORECASE) for name in _FIELD_NAMES]
# Every field of every message is tested, so for speed the patterns are also joined into one.
_ANY_FIELD_PATTERN = re.compile("|".join(_FIELD_NAMES), re.IGNORECASE)
# A row of text may name the scan that it came from. So these fields count only beside a marker.
_NAME_FIELD = re.compile(r"(image|img)?_?(file_?)?name|image_id", re.IGNORECASE)
# MMMU numbers its markers. LLaVA puts a marker on a line of its own, and the chat template adds any
# line break that the model needs.
_TEXT_MARKER = re.compile(r"\n?<image(?:[ _](\d+))?>\n?")
# A JPEG, PNG, GIF or WebP file starts with one of these when it is written in base64.
_BASE64_STARTS = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")
_MAX_PATH_LENGTH = 4096


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _PART_TYPES


def is_image_file_name(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower().endswith(IMAGE_SUFFIXES)


def has_media(message: object) -> bool:
    """Say whether a message, as a data set stores it, has an image or a part that is not text."""
    if not isinstance(message, Mapping):
        return False
    _, images = take_images(message)
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    types = {part.get("type") for part in parts if isinstance(part, Mapping)}
    return bool(images) or not types <= {"text", None}


def standard_image_part(part: Mapping[str, Any]) -> Part:
    """Return an image part in the standard form. A marker comes back without `image`."""
    location = _location_in(part)
    if location is None:
        index = part.get("index")
        return {"type": "image", "number": index + 1} if type(index) is int else {"type": "image"}
    digest = {"sha256": part["sha256"]} if part.get("sha256") else {}
    return {"type": "image", "image": location, **digest}


def standard_parts(parts: Sequence[Any]) -> list[Part]:
    """Return the parts of a message's content in the standard form. Other media are refused."""
    standard = []
    for part in parts:
        if is_image_part(part):
            standard.append(standard_image_part(part))
        else:
            (text,) = texts_of_parts([part])
            standard.append({"type": "text", "text": text})
    return standard


def with_standard_images(message: Mapping[str, Any]) -> Message:
    """Return a message whose images are all parts of its content. Other media are refused."""
    message, images = take_images(message)
    refuse_media_part(message)
    content_key = "value" if "value" in message and "content" not in message else "content"
    content = message.get(content_key)
    if isinstance(content, Mapping):
        require(not is_image_part(content), "its content is one part; put that part into a list")
        refuse_media_part(content)
    if isinstance(content, list | tuple):
        message[content_key] = content = standard_parts(content)
    if images:
        require(isinstance(content, str | list | None), "its content must be a text or a list")
        placed = with_images_placed([{"role": "user", "content": content or ""}], images)
        message[content_key] = placed[0]["content"]
    return message


def take_images(fields: Mapping[str, Any]) -> tuple[dict[str, Any], list[Part]]:
    """Split a row or a message into its other fields, and a part for each of its images."""
    names = [name for name in fields if _is_image_field(name, fields)]
    other_fields = {name: value for name, value in fields.items() if name not in names}
    filled_names = [name for name in names if not is_empty(fields[name])]

    chosen_names = filled_names
    for pattern in _FIELD_PATTERNS:
        if matching := [name for name in filled_names if pattern.fullmatch(name.strip())]:
            chosen_names = sorted(matching, key=_number_in)
            break

    images = [image for name in chosen_names for image in _as_list(fields[name])]
    parts = [standard_image_part({"image": image}) for image in images if not is_empty(image)]
    return other_fields, parts


def with_images_placed(messages: Sequence[Message], images: Sequence[Part]) -> list[Message]:
    """Put a row's `images` into its messages' markers, or else before the user's first text."""
    placed_parts = _image_parts(messages)
    markers = [part for part in placed_parts if "image" not in part]
    if placed_parts and not markers:
        # Some data sets list the images of the messages' parts once more, in the row.
        require(
            len(images) in (0, len(placed_parts)),
            f"it lists {len(images)} images, but its messages hold {len(placed_parts)}",
        )
        return list(messages)
    if not images:
        require(not markers, "a part of the type `image` names no image, and neither does the row")
        return list(messages)

    if not markers:
        messages = [_with_text_markers_as_parts(message) for message in messages]
        markers = _image_parts(messages)
    if not markers:
        return _with_images_first(messages, images)

    # A numbered marker may repeat an image, so the images are counted by their numbers.
    numbers = [marker.get("number", index) for index, marker in enumerate(markers, 1)]
    require(min(numbers) > 0, "it has the marker <image 0>, but images are numbered from 1")
    require(
        set(numbers) == set(range(1, len(images) + 1)),
        f"it has {len(images)} images, but its messages have markers for {len(set(numbers))}",
    )
    unplaced = (images[number - 1] for number in numbers)
    return map_image_parts(messages, lambda part: part if "image" in part else next(unplaced))


def sources_in(messages: Iterable[Mapping[str, Any]]) -> list[ImageSource]:
    """Return the source of each image in `messages`, in order."""
    parts = _image_parts(messages)
    require(all("image" in part for part in parts), "a part of the type `image` names no image")
    return [ImageSource.of(part, number) for number, part in enumerate(parts, 1)]


def map_image_parts(
    messages: Iterable[Mapping[str, Any]], change: Callable[[Part], Part]
) -> list[Message]:
    """Return copies of `messages`, in which `change` has been applied to each image part."""
    changed_messages = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list | tuple):
            parts = [change(part) if is_image_part(part) else part for part in content]
            message = {**message, "content": parts}
        changed_messages.append(dict(message))
    return changed_messages


def as_stored(messages: Iterable[Message], file: Path) -> list[Message]:
    """Return `messages` as `file` stores them: each image has a hash, and a relative path."""

    def stored(part: Part) -> Part:
        location = part["image"]
        if is_path(location):
            location = os.path.relpath(location, file.absolute().parent)
        return {"type": "image", "image": location, "sha256": _digest_of(part)}

    return map_image_parts(messages, stored)


def with_hashes_for_images(script: Script) -> Script:
    """Replace each image by its hash, so that scripts are equal wherever their images are kept."""

    def hashed(part: Part) -> Part:
        return {"type": "image", "sha256": _digest_of(part)}

    return Script(map_image_parts(script.messages, hashed), script.variables)


def for_a_server(messages: Iterable[Message]) -> list[Message]:
    """Return `messages` with each image as OpenAI's API takes it: as a `data:` URL."""

    def as_url(part: Part) -> Part:
        return {"type": "image_url", "image_url": {"url": ImageSource.of(part).as_data_url()}}

    return map_image_parts(messages, as_url)


def user_message(text: str, images: Iterable[object]) -> Message:
    """Return a user's message that shows `images`, such as paths, and then says `text`."""
    parts = [standard_image_part({"image": image}) for image in images]
    if not parts:
        return {"role": "user", "content": text}
    return {"role": "user", "content": [*parts, *_as_parts(text)]}


def with_absolute_paths(messages: Iterable[Message], folder: Path) -> list[Message]:
    """Resolve the paths of the messages' images, which are relative to `folder`."""

    def absolute(part: Part) -> Part:
        if not is_path(part.get("image")):
            return part
        path = os.path.abspath(folder / os.path.expanduser(part["image"]))
        return part | {"image": path}

    return map_image_parts(messages, absolute)


def _digest_of(part: Part) -> str:
    return part.get("sha256") or ImageSource.of(part).digest()


def _image_parts(messages: Iterable[Mapping[str, Any]]) -> list[Part]:
    contents = [message.get("content") for message in messages]
    part_lists = [content for content in contents if isinstance(content, list | tuple)]
    return [part for parts in part_lists for part in parts if is_image_part(part)]


def _is_image_field(name: object, fields: Mapping[str, Any]) -> bool:
    if not isinstance(name, str):
        return False
    if _NAME_FIELD.fullmatch(name):
        return is_image_file_name(fields[name]) and "<image>" in str(fields)
    return _ANY_FIELD_PATTERN.fullmatch(name.strip()) is not None


def _number_in(name: str) -> int:
    """Return the number in a field's name, such as `image_2`. A name without one comes first."""
    digits = re.search(r"\d{1,9}", name)
    return int(digits[0]) if digits else -1


def _as_list(value: Any) -> Sequence[Any]:
    if isinstance(value, str) and looks_like_a_list(value):  # This is a table's cell.
        return list_in(value)
    return value if isinstance(value, list | tuple) else [value]


def _location_in(value: Any) -> Any:
    """Return the path, the `data:` URL or the PIL image that a part or a field holds, or None."""
    if isinstance(value, Mapping):
        filled = [value[key] for key in _LOCATION_KEYS if not is_empty(value.get(key))]
        return _location_in(filled[0]) if filled else None
    if isinstance(value, bytes):
        return data_url(value)
    if isinstance(value, str | os.PathLike):
        return _location_in_text(os.fspath(value).strip())

    from PIL.Image import Image

    require(
        isinstance(value, Image),
        f"an image must be a path, a data: URL or a PIL image, not {value!r:.40}",
    )
    return value


def _location_in_text(text: str) -> str:
    if text.startswith("data:"):
        require(not text.startswith("data:video"), "it holds a video, but videos are not supported")
        return text
    if text.startswith(_BASE64_STARTS) and "." not in text:
        return f"data:image/*;base64,{text}"
    if text.startswith("file://"):
        return url2pathname(urlsplit(text).path)
    if re.match(r"\w{2,}://", text):
        raise EagleError(
            f"images are never fetched from the network, so {text[:200]} must be downloaded first"
        )
    require(
        len(text) <= _MAX_PATH_LENGTH and "\0" not in text,
        f"the image {text!r:.40} is neither a path nor a data: URL",
    )
    return text


def _as_parts(content: str | list[Part]) -> list[Part]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _with_text_markers_as_parts(message: Message) -> Message:
    """Turn each `<image>` in a user's text into an image part that has no location yet."""
    if message["role"] != "user":
        return message

    parts: list[Part] = []
    for part in _as_parts(message["content"]):
        # The pattern has one group, so the pieces alternate between texts and markers' numbers.
        for index, piece in enumerate(_TEXT_MARKER.split(part["text"])):
            if index % 2 == 0:
                parts += _as_parts(piece)
            elif piece:
                parts.append({"type": "image", "number": int(piece)})
            else:
                parts.append({"type": "image"})
    has_markers = any(map(is_image_part, parts))
    return message | {"content": parts} if has_markers else message


def _with_images_first(messages: Sequence[Message], images: Sequence[Part]) -> list[Message]:
    roles = [message["role"] for message in messages]
    require("user" in roles, "it has an image, but no message of the user")
    first = roles.index("user")
    with_images = messages[first] | {"content": [*images, *_as_parts(messages[first]["content"])]}
    return [*messages[:first], with_images, *messages[first + 1 :]]
