"""Build an answer's text token by token, and search it for stop strings.

Stop checks, streams, logs and web pages all get their text from `AnswerText`. A stream must never
show text that it would have to take back. So the end of the text is held back while it could still
become a stop string, or is half a character. The text before that is *certain*.

Most special tokens are *hidden*: their text is left out of the answer. All other tokens are
*visible*. A chat answer's *content* is the reply itself, without the reasoning and the tool calls.
"""

from collections.abc import Sequence
from io import StringIO
from typing import TYPE_CHECKING, NamedTuple

from eagle.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from eagle.text.spans import Span, SpanReader


class ContentStops(NamedTuple):
    """Stop strings that apply only to a chat answer's content, not to reasoning or tool calls."""

    strings: Sequence[str]
    reader: "SpanReader"
    """The reader that says which parts of the answer are content."""


class AnswerText:
    """The text of one answer, to which tokens are added one at a time.

    The text leaves out the final EOS, and everything from a stop string on. It also leaves out the
    *hidden* tokens, which are the special tokens in `TokenTable.hidden`.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        stop_strings: Sequence[str] = (),
        content_stops: ContentStops | None = None,
    ) -> None:
        """Start an empty text.

        `stop_strings` apply to the whole text. `content_stops` apply only to the content, which is
        the text outside reasoning and tool calls.
        """
        self.token_texts: list[str] = []  # Every token has its text here, even a hidden one.
        # For each token, this holds the length of the certain text once that token was added.
        self.ends: list[int] = []
        self.end_token = ""  # This becomes the text of the EOS token that ends the answer.
        self._detokenizer = detokenizer
        self._text = StringIO(newline="")
        self._length = 0
        self._is_finished = False

        # The text is searched both without and with its hidden special tokens. The first search
        # finds a stop string that a hidden token interrupts. The second finds a stop string that
        # contains a hidden token's text.
        self._visible_finder = _StopFinder(stop_strings)
        self._all_tokens_finder = _StopFinder(stop_strings)
        self._content_finder = _StopFinder(content_stops.strings if content_stops else ())
        self._finders = [self._visible_finder, self._all_tokens_finder, self._content_finder]
        # This reader splits the text into spans, and says which of them are content.
        self._span_reader = content_stops.reader if content_stops else None

    @property
    def has_stop_string(self) -> bool:
        return any(finder.has_found for finder in self._finders)

    @property
    def stop_string(self) -> str | None:
        """The stop string at which the text was cut, or None if it was not cut."""
        successful_finders = [finder for finder in self._finders if finder.has_found]
        if not successful_finders:
            return None
        earliest = min(successful_finders, key=lambda finder: finder.match_start)
        return earliest.found_string()

    def add(self, token: int) -> None:
        """Append a token, and note in `ends` how long the certain text now is.

        The caller must pass the answer's final EOS to `finish`, not to this method.
        """
        text = self._detokenizer.step(token)
        self.token_texts.append(text)
        self._write(text, is_visible=token not in self._detokenizer.table.hidden)
        self.ends.append(self._certain_length())

    def finish(self, eos: int | None = None) -> None:
        """End the answer, and release the text that was held back.

        `eos` is the EOS token that ended the answer, or None if it ended in another way.
        """
        if self._is_finished:
            return
        self._is_finished = True

        if self.token_texts:
            broken_character = self._detokenizer.finish()
            self.token_texts[-1] += broken_character
            self._write(broken_character, is_visible=True)
        if eos is not None:
            self.end_token = self._detokenizer.step(eos)
            self.token_texts.append(self.end_token)
            self.ends.append(0)  # This placeholder keeps one entry per token. It is set below.
        if self._span_reader and not self.has_stop_string:
            self._search_content(self._span_reader.finish(self.end_token))

        # `ends` holds the certain text's length after each token. The last entry must now include
        # the released text.
        if self.ends:
            self.ends[-1] = self._certain_length()

    def read(self, start: int = 0, end: int | None = None) -> str:
        """Return the characters from `start` to `end`, which defaults to the certain text's end."""
        if end is None:
            end = self._certain_length()
        self._text.seek(start)
        return self._text.read(max(0, end - start))

    def _write(self, text: str, *, is_visible: bool) -> None:
        """Search one token's text for stop strings, and append it if it is visible.

        A stop string may match the text either with or without its hidden special tokens, so one
        finder searches each version.
        """
        if self.has_stop_string:
            return
        start = self._length
        if not is_visible:
            # A hidden token takes no room in the text, so all its characters have the same offset.
            self._all_tokens_finder.add(text, [start] * len(text))
            return

        offsets = range(start, start + len(text))
        self._all_tokens_finder.add(text, offsets)
        self._visible_finder.add(text, offsets)
        self._text.seek(start)
        self._length += self._text.write(text)
        if self._span_reader:
            self._search_content(self._span_reader.feed(text))

    def _search_content(self, spans: "list[Span]") -> None:
        """Search the content among `spans` for the stop strings of `content_stops`.

        A stop string counts only if it lies in one unbroken stretch of content.
        """
        for span in spans:
            if self._content_finder.has_found:
                return
            if span.kind == "content":
                self._content_finder.add(span.text, range(span.start, span.end))
            else:
                self._content_finder.restart()

    def _certain_length(self) -> int:
        """Return the length of the text that no stop string can cut any more."""
        if self._is_finished or self.has_stop_string:
            cuts = [finder.match_start for finder in self._finders if finder.has_found]
        else:
            cuts = [finder.match_start for finder in self._finders if finder.is_matching]
            if self._span_reader:
                # The span reader has not yet classified the text after `labelled_length`. That text
                # may turn out to be content, and to hold a stop string.
                cuts.append(self._span_reader.labelled_length)
        return min(cuts, default=self._length)


class _StopFinder:
    """Searches a growing text for stop strings. It keeps only the tail that could begin one."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self._tail = ""
        # `_offsets[i]` is the position of `_tail[i]` in the answer's text.
        self._offsets: list[int] = []
        self.has_found = False

    @property
    def is_matching(self) -> bool:
        """Whether a stop string was found, or the text ends with the beginning of one."""
        return bool(self._offsets)

    @property
    def match_start(self) -> int:
        """The position in the answer's text at which the complete or partial match starts."""
        return self._offsets[0]

    def found_string(self) -> str:
        """Return the stop string that was found. The tail starts with it."""
        return next(string for string in self._stop_strings if self._tail.startswith(string))

    def restart(self) -> None:
        """Discard any partial match of a stop string."""
        self._tail = ""
        self._offsets = []

    def add(self, text: str, offsets: Sequence[int]) -> None:
        """Continue the search with `text`, whose characters are at `offsets` in the answer."""
        if not self._stop_strings:
            return
        tail = self._tail + text
        match_starts = [tail.index(string) for string in self._stop_strings if string in tail]
        self.has_found = bool(match_starts)

        start = min(match_starts) if match_starts else self._start_of_partial_match(tail)
        self._tail = tail[start:]
        self._offsets = [*self._offsets, *offsets][start:]

    def _start_of_partial_match(self, tail: str) -> int:
        """Return the start of the longest suffix of `tail` that is a prefix of a stop string."""
        for start in range(len(tail)):
            if any(string.startswith(tail[start:]) for string in self._stop_strings):
                return start
        return len(tail)
