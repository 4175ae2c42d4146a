"""Keep the result of a slow computation on disk, so that later runs start sooner."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from eagle.utils.files import atomic, cache_folder


def remembered(folder_name: str, key: object, compute: Callable[[], Any]) -> Any:
    """Return the result of `compute`, which is called only if no run has stored it under `key`.

    The text of `key` must cover everything that the result depends on. The result is stored as JSON
    in a folder of the cache, and is always returned as JSON reads it, so a tuple becomes a list. If
    the cache is damaged or cannot be written, the result is simply computed.
    """
    path = cache_folder() / folder_name / f"{_digest(key)}.json"
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads(path.read_bytes())
        if stored["checksum"] == _digest(stored["result"]):
            return stored["result"]

    result = json.loads(json.dumps(compute()))
    with suppress(OSError), atomic(path) as scratch:
        scratch.write_text(json.dumps({"result": result, "checksum": _digest(result)}))
    return result


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
