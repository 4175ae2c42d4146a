"""Keep the results of slow computations: on disk for later runs, or in memory for this one."""

import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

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


Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """A mapping that keeps only the `capacity` keys that were used last. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values = OrderedDict[Key, Value]()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def pop(self, key: Key) -> Value | None:
        with self._lock:
            return self._values.pop(key, None)

    def __setitem__(self, key: Key, value: Value) -> None:
        with self._lock:
            self._values[key] = value
            if len(self._values) > self._capacity:
                self._values.popitem(last=False)
