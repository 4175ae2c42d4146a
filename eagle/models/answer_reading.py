"""Read an answer's text: whole, as a stream, round by round, or for the nodes of a tree."""

from collections.abc import Sequence
from typing import NamedTuple

from eagle.core.records import Generation, Request, Round, TokenScore, TreeTrace
from eagle.text.answer_text import AnswerText, ContentStops
from eagle.text.chat import Chat
from eagle.text.detokenizer import Detokenizer
from eagle.text.formats import ResponseFormat
from eagle.text.messages import Parts

_BEFORE_A_ROOT = 4  # A tree's root may complete a character that began this many tokens earlier.


def detokenized(chat: Chat, generation: Generation) -> AnswerText:
    """Return the answer's text, after reading the tokens that are new since the last call."""
    request, tokens = generation.request, generation.tokens
    if generation.detokenized is None:
        generation.detokenized = _new_text(chat, request)
    text, has_eos = generation.detokenized, generation.stop_reason == "eos"
    for token in tokens[len(text.ends) : len(tokens) - has_eos]:
        text.add(token)
    if generation.stop_reason:
        text.finish(tokens[-1] if has_eos else None)
    return text


def _new_text(chat: Chat, request: Request) -> AnswerText:
    """In a chat, a stop string applies only to the content, unless it names a mark."""
    stops = request.sampling.stop
    if request.continues:
        return AnswerText(Detokenizer(chat.token_table, request.prompt), stops)
    mark_stops = [stop for stop in stops if chat.names_a_mark(stop)]
    content_stops = None
    if strings := [stop for stop in stops if stop not in mark_stops]:
        prompt = chat.decode_given(request.prompt)
        reader = _format_of(chat, request).span_reader(prompt, request.tools)
        content_stops = ContentStops(strings, reader)
    return AnswerText(Detokenizer(chat.token_table), mark_stops, content_stops)


def _format_of(chat: Chat, request: Request) -> ResponseFormat:
    return chat.response_format(is_json=bool(request.sampling.json_schema))


def answer_parts(chat: Chat, generation: Generation) -> Parts:
    """Return the thought, the content and the calls of a chat answer that has ended."""
    request = generation.request
    text = detokenized(chat, generation)
    prompt = chat.decode_given(request.prompt)
    reader = _format_of(chat, request).message_reader(prompt, request.tools)
    return reader.finish(text.read(), text.end_token)


def content_span(chat: Chat, generation: Generation) -> tuple[int, int]:
    """Return where the content lies in an answer's text, once its outer whitespace is removed."""
    request = generation.request
    text = answer_text(chat, generation).strip()
    return _format_of(chat, request).content_span(chat.decode_given(request.prompt), text)


def answer_text(chat: Chat, generation: Generation) -> str:
    """Return the text that is certain so far. Each result starts with the previous one."""
    return detokenized(chat, generation).read()


class ShownRound(NamedTuple):
    number: int  # Rounds count from 1. The prefill is number 0, and has no record.
    record: Round | None
    pieces: list[tuple[str, str]]  # Each token's text, and its drafter's name or "target".
    labels: list[str]  # The result of `node_labels`, if the round has a tree.


class ScoredToken(NamedTuple):
    token: int
    text: str  # What it adds to the text.
    score: TokenScore | None  # A prompt's first token has none.


class TextStream:
    """Hands out a growing answer's text once, in pieces. No character is ever split."""

    def __init__(self, chat: Chat, drafter: str = "") -> None:
        """`drafter` names the source of accepted tokens, unless a round names its own."""
        self._chat, self._drafter = chat, drafter
        self._characters = self._tokens = self._steps = 0

    def new_text(self, generation: Generation) -> str:
        return self._up_to(detokenized(self._chat, generation), None)

    def new_rounds(self, generation: Generation) -> list[ShownRound]:
        """Return the new text token by token, with who earned each."""
        text, shown = detokenized(self._chat, generation), []
        while generation.tokens and self._steps <= len(generation.rounds):
            record = generation.rounds[self._steps - 1] if self._steps else None
            drafted = (record.sources or [self._drafter] * record.accepted) if record else []
            first, end = self._tokens, self._tokens + (record.accept_length if record else 1)
            texts = [self._up_to(text, certain) for certain in text.ends[first:end]]
            pieces = list(zip(texts, [*drafted, "target"], strict=False))
            tree = record.tree if record else None
            labels = node_labels(self._chat, generation, first - 1, tree) if tree else []
            shown.append(ShownRound(self._steps, record, pieces, labels))
            self._tokens, self._steps = end, self._steps + 1
        return shown

    def scored_tokens(self, generation: Generation, start: int) -> list[ScoredToken]:
        """Return the answer's tokens from `start` on, if the request asks for their scores."""
        texts, hidden = (
            detokenized(self._chat, generation).token_texts,
            self._chat.token_table.hidden,
        )
        rows = zip(
            generation.tokens[start:], texts[start:], generation.token_scores[start:], strict=False
        )
        return [
            ScoredToken(token, "" if token in hidden else text, score)
            for token, text, score in rows
        ]

    def _up_to(self, text: AnswerText, end: int | None) -> str:
        piece = text.read(self._characters, end)
        self._characters += len(piece)
        return piece


def node_labels(chat: Chat, generation: Generation, root: int, tree: TreeTrace) -> list[str]:
    """Return a label for each node, and then for the target's token after the accepted path.

    `root` is the root's place in the answer. A node shows the characters that it completes, and
    then the bytes that it adds to an unfinished one.
    """
    tokens = generation.tokens
    before = Detokenizer(chat.token_table, _tokens_before(generation, root))
    own = tokens[root + len(tree.path) : root + len(tree.path) + 1]
    states, labels = list[Detokenizer](), []
    for token, parent in zip([*tree.tokens, *own], [*tree.parents, tree.path[-1]], strict=False):
        state = (states[parent] if states else before).branch()
        text, fragment = state.step(token), chat.token_table.fragment(token) or b""
        added = state.unfinished[-len(fragment) :] if fragment else b""
        labels.append(text + "".join(f"<0x{byte:02X}>" for byte in added))
        states.append(state)
    return labels if own else [*labels, ""]


def _tokens_before(generation: Generation, place: int) -> Sequence[int]:
    earlier = generation.tokens[max(0, place - _BEFORE_A_ROOT) : place]
    return [*generation.request.prompt[-_BEFORE_A_ROOT:], *earlier]
