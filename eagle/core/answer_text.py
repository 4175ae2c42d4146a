"""An answer's text as it grows. Stops, streams, logs and pages all read this one object."""

from collections.abc import Sequence
from io import StringIO

from eagle.core.detokenizer import Detokenizer


class AnswerText:
    """The text has no closing EOS, no hidden special token, and nothing from a stop string on."""

    def __init__(self, detokenizer: Detokenizer, stop_strings: Sequence[str] = ()) -> None:
        self.token_texts: list[str] = []  # Each token's text. Special tokens have theirs too.
        # After each token, this many characters were certain. Text that may yet become a stop
        # string is not certain, and neither is half a character.
        self.ends: list[int] = []
        self._detokenizer, self._text, self._length = detokenizer, StringIO(newline=""), 0
        # A stop string may name a special token, or lie on both sides of a hidden one.
        self._shown, self._whole = _StopFinder(stop_strings), _StopFinder(stop_strings)
        self._is_finished = False

    @property
    def has_stop_string(self) -> bool:
        return self._shown.has_found or self._whole.has_found

    def add(self, token: int) -> None:
        text = self._detokenizer.step(token)
        self.token_texts.append(text)
        self._write(text, is_shown=token not in self._detokenizer.table.hidden)
        self.ends.append(self._certain())

    def finish(self, eos: int | None = None) -> None:
        """Release the text that was held back. `eos` is the token that ended the answer."""
        if self._is_finished:
            return
        self._is_finished = True
        if self.token_texts:
            self.token_texts[-1] += (rest := self._detokenizer.finish())
            self._write(rest, is_shown=True)
        if eos is not None:
            self.token_texts.append(self._detokenizer.step(eos))
            self.ends.append(0)
        self.ends[-1:] = [self._certain()] if self.ends else []

    def read(self, start: int = 0, end: int | None = None) -> str:
        """Return a part of the text that is certain so far."""
        self._text.seek(start)
        return self._text.read(max(0, (self._certain() if end is None else end) - start))

    def _write(self, text: str, *, is_shown: bool) -> None:
        if self.has_stop_string:
            return
        start = self._length
        places = range(start, start + len(text)) if is_shown else [start] * len(text)
        self._whole.add(text, places)
        if is_shown:
            self._shown.add(text, places)
            self._text.seek(start)
            self._length += self._text.write(text)

    def _certain(self) -> int:
        finders = [self._shown, self._whole]
        if self._is_finished or self.has_stop_string:
            finders = [each for each in finders if each.has_found]
        return min((each.places[0] for each in finders if each.places), default=self._length)


class _StopFinder:
    """It keeps only the end of the text that begins a stop string."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings, self._tail = stop_strings, ""
        self.places: list[int] = []  # Where each kept character stands in the answer's text.
        self.has_found = False

    def add(self, text: str, places: Sequence[int]) -> None:
        if not self._stop_strings:
            return
        tail, strings = self._tail + text, self._stop_strings
        found = [tail.index(string) for string in strings if string in tail]
        begun = (n for n in range(len(tail) + 1) if any(s.startswith(tail[n:]) for s in strings))
        start = min(found) if found else next(begun)
        self._tail, self.places = tail[start:], [*self.places, *places][start:]
        self.has_found = bool(found)
