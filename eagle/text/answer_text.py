"""An answer's text as it grows. Stops, streams, logs and pages all read this one object."""

from collections.abc import Sequence
from io import StringIO
from typing import TYPE_CHECKING, NamedTuple

from eagle.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from eagle.text.spans import Span, SpanReader


class ContentStops(NamedTuple):
    """Stop strings that apply only to a chat answer's content, and not to its thought or calls."""

    strings: Sequence[str]
    reader: "SpanReader"


class AnswerText:
    """The text has no closing EOS, no hidden special token, and nothing from a stop string on."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        stop_strings: Sequence[str] = (),
        content_stops: ContentStops | None = None,
    ) -> None:
        """`stop_strings` apply to the whole text."""
        self.token_texts: list[str] = []  # Each token's text. Special tokens have theirs too.
        # After each token, this many characters were certain. Text that may yet become a stop
        # string is not certain, and neither is half a character.
        self.ends: list[int] = []
        self.end_token = ""  # The text of the token that ended the answer, if one has.
        self._detokenizer = detokenizer
        self._text = StringIO(newline="")
        self._length = 0
        # A stop string may name a special token, or lie on both sides of a hidden one.
        self._in_shown_text = _StopFinder(stop_strings)
        self._in_all_tokens = _StopFinder(stop_strings)
        self._in_content = _StopFinder(content_stops.strings if content_stops else ())
        self._reader = content_stops.reader if content_stops else None
        self._is_finished = False

    @property
    def has_stop_string(self) -> bool:
        return any(finder.has_found for finder in self._finders)

    @property
    def stop_string(self) -> str | None:
        """The stop string at which the text was cut."""
        finders = [finder for finder in self._finders if finder.has_found]
        return min(finders, key=lambda finder: finder.places[0]).string() if finders else None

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
            self.end_token = self._detokenizer.step(eos)
            self.token_texts.append(self.end_token)
            self.ends.append(0)
        if self._reader and not self.has_stop_string:
            self._search_content(self._reader.finish(self.end_token))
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
        self._in_all_tokens.add(text, places)
        if is_shown:
            self._in_shown_text.add(text, places)
            self._text.seek(start)
            self._length += self._text.write(text)
            if self._reader:
                self._search_content(self._reader.feed(text))

    def _search_content(self, spans: "list[Span]") -> None:
        for span in spans:
            if self._in_content.has_found:
                return
            if span.kind == "content":
                self._in_content.add(span.text, range(span.start, span.end))
            else:
                self._in_content.restart()

    @property
    def _finders(self) -> list["_StopFinder"]:
        return [self._in_shown_text, self._in_all_tokens, self._in_content]

    def _certain(self) -> int:
        """Return the length of the text that no stop string can cut any more."""
        if self._is_finished or self.has_stop_string:
            starts = [finder.places[0] for finder in self._finders if finder.has_found]
        else:
            starts = [finder.places[0] for finder in self._finders if finder.places]
            if self._reader:  # The text that it has not labelled yet may turn out to be content.
                starts.append(self._reader.labelled_length)
        return min(starts, default=self._length)


class _StopFinder:
    """It keeps only the end of the text that begins a stop string."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings, self._tail = stop_strings, ""
        self.places: list[int] = []  # Where each kept character stands in the answer's text.
        self.has_found = False

    def string(self) -> str:
        """Return the stop string that was found."""
        return next(string for string in self._stop_strings if self._tail.startswith(string))

    def restart(self) -> None:
        """Forget a stop string that had begun."""
        self._tail = ""
        self.places = []

    def add(self, text: str, places: Sequence[int]) -> None:
        if not self._stop_strings:
            return
        tail, strings = self._tail + text, self._stop_strings
        found = [tail.index(string) for string in strings if string in tail]
        begun = (n for n in range(len(tail) + 1) if any(s.startswith(tail[n:]) for s in strings))
        start = min(found) if found else next(begun)
        self._tail, self.places = tail[start:], [*self.places, *places][start:]
        self.has_found = bool(found)
