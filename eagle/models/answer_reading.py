"""Turn an answer's tokens into text: whole, as a stream, round by round, or for a tree's nodes.

The engine's `Generation` holds token ids. These functions decode them with a target's `Chat`, and
parse the text with the classes in `eagle.text`, which know nothing of requests or rounds. A chat
answer has up to three parts: a thought (the model's reasoning), the content, and tool calls.

A parser of those parts needs the prompt's text too, because the prompt may already have opened a
thought. `Chat.decode_with_special_tokens` returns that text with its special tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

from eagle.core.records import Generation, Request, Round, TokenScore, TreeTrace
from eagle.text.answer_text import AnswerText, ContentStops
from eagle.text.chat import Chat
from eagle.text.detokenizer import Detokenizer
from eagle.text.formats import ResponseFormat
from eagle.text.messages import Parts

# A tree's root token may complete a character that began in earlier tokens. So this many earlier
# tokens are decoded before it.
_CONTEXT_TOKENS = 4


def detokenized(chat: Chat, generation: Generation) -> AnswerText:
    """Return a generation's `AnswerText`, after adding the tokens that it does not have yet."""
    if generation.detokenized is None:
        generation.detokenized = _new_answer_text(chat, generation.request)
    text = generation.detokenized

    tokens = generation.tokens
    ends_with_eos = generation.stop_reason == "eos"
    text_token_count = len(tokens) - 1 if ends_with_eos else len(tokens)
    already_added = len(text.ends)  # `ends` has one entry for each token that the text holds.
    for token in tokens[already_added:text_token_count]:
        text.add(token)

    if generation.stop_reason:
        text.finish(eos=tokens[-1] if ends_with_eos else None)
    return text


def _new_answer_text(chat: Chat, request: Request) -> AnswerText:
    """Return an empty text that watches for a request's stop strings."""
    stops = request.sampling.stop
    if request.continues:  # The answer continues a raw text, and is not a chat message.
        return AnswerText(Detokenizer(chat.token_table, request.prompt), stops)

    # In a chat, a stop string applies only to the content, so that it cannot cut a thought or a
    # tool call short. The exception is a stop string that contains a special token or a tag such as
    # </think>. That kind applies to the whole text.
    whole_text_stops = [stop for stop in stops if chat.names_a_mark(stop)]
    other_stops = [stop for stop in stops if stop not in whole_text_stops]
    content_stops = None
    if other_stops:
        prompt_text = chat.decode_with_special_tokens(request.prompt)
        reader = _format_of(chat, request).span_reader(prompt_text, request.tools)
        content_stops = ContentStops(other_stops, reader)
    return AnswerText(Detokenizer(chat.token_table), whole_text_stops, content_stops)


def _format_of(chat: Chat, request: Request) -> ResponseFormat:
    return chat.response_format(is_json=bool(request.sampling.json_schema))


def answer_parts(chat: Chat, generation: Generation) -> Parts:
    """Return the thought, the content and the calls of a chat answer that has ended."""
    request = generation.request
    answer = detokenized(chat, generation)
    prompt_text = chat.decode_with_special_tokens(request.prompt)
    reader = _format_of(chat, request).message_reader(prompt_text, request.tools)
    return reader.finish(answer.read(), answer.end_token)


def content_span(chat: Chat, generation: Generation) -> tuple[int, int]:
    """Return where the content starts and ends, as offsets into the answer's stripped text."""
    request = generation.request
    text = answer_text(chat, generation).strip()
    prompt_text = chat.decode_with_special_tokens(request.prompt)
    return _format_of(chat, request).content_span(prompt_text, text)


def answer_text(chat: Chat, generation: Generation) -> str:
    """Return the answer's text so far, holding back any ending that may begin a stop string.

    As the answer grows, each result therefore starts with the previous one.
    """
    return detokenized(chat, generation).read()


class ShownRound(NamedTuple):
    """One round of decoding, in the form that a terminal or a page shows."""

    number: int
    """The round's number, counted from 1. The prefill, which emits the first token, is 0."""
    record: Round | None
    """The engine's record of the round. The prefill has none."""
    pieces: list[tuple[str, str]]
    """Each emitted token's text, with the name of the drafter that proposed it, or "target"."""
    labels: list[str]
    """The text of each tree node, from `node_labels`. It is empty if no tree was recorded."""


class ScoredToken(NamedTuple):
    """A token with its text and its log-probabilities."""

    token: int
    text: str
    """The characters that the token adds to the text."""
    score: TokenScore | None
    """None for a prompt's first token, which nothing predicts."""


class TextStream:
    """Hands out a growing answer's text in pieces, each only once. No character is ever split."""

    def __init__(self, chat: Chat, drafter: str = "") -> None:
        """Start a stream. `drafter` is the name with which accepted tokens are labelled.

        If a round names each token's drafter in `Round.sources`, that name replaces `drafter`.
        """
        self._chat = chat
        self._drafter = drafter
        self._characters_sent = 0
        self._tokens_sent = 0
        self._next_round = 0

    def new_text(self, generation: Generation) -> str:
        """Return the text that has become certain since the last call."""
        return self._take_text(detokenized(self._chat, generation), end=None)

    def new_rounds(self, generation: Generation) -> list[ShownRound]:
        """Return the rounds that have ended since the last call, with their text token by token."""
        text = detokenized(self._chat, generation)
        shown_rounds = []
        # Round 0 is the prefill, which `generation.rounds` does not list. So the last round's
        # number is the length of that list. Each `_take_round` advances `_next_round` by one.
        while generation.tokens and self._next_round <= len(generation.rounds):
            shown_rounds.append(self._take_round(generation, text))
        return shown_rounds

    def _take_round(self, generation: Generation, text: AnswerText) -> ShownRound:
        """Return the next round, and count its tokens and their text as sent."""
        round_number = self._next_round
        first_token = self._tokens_sent
        record = None
        token_count = 1  # The prefill emits one token, which is the target's.
        drafted_sources: Sequence[str] = []
        labels = []
        if round_number > 0:
            record = generation.rounds[round_number - 1]
            token_count = record.accept_length
            drafted_sources = record.sources or [self._drafter] * record.accepted
            if record.tree:
                root_index = first_token - 1  # The tree grew from the previous round's last token.
                labels = node_labels(self._chat, generation, root_index, record.tree)

        token_ends = text.ends[first_token : first_token + token_count]
        token_texts = [self._take_text(text, end) for end in token_ends]
        # If the answer ended in the middle of this round, there are more drafters' names than
        # texts.
        pieces = list(zip(token_texts, [*drafted_sources, "target"], strict=False))

        self._tokens_sent += token_count
        self._next_round += 1
        return ShownRound(round_number, record, pieces, labels)

    def scored_tokens(self, generation: Generation, start: int) -> list[ScoredToken]:
        """Return the answer's tokens from `start` on.

        The list is empty unless the request asked for log-probabilities.
        """
        tokens = generation.tokens[start:]
        texts = detokenized(self._chat, generation).token_texts[start:]
        scores = generation.token_scores[start:]
        hidden = self._chat.token_table.hidden
        return [
            ScoredToken(token, "" if token in hidden else text, score)
            for token, text, score in zip(tokens, texts, scores, strict=False)
        ]

    def _take_text(self, text: AnswerText, end: int | None) -> str:
        """Return the unsent characters before the offset `end`, and count them as sent."""
        piece = text.read(self._characters_sent, end)
        self._characters_sent += len(piece)
        return piece


def node_labels(chat: Chat, generation: Generation, root: int, tree: TreeTrace) -> list[str]:
    """Return the text of each node of `tree`, followed by the text of the round's bonus token.

    The bonus token is the token that the target chose after the accepted path. Its text is "" if
    the answer ended before that token. `root` is the index of the tree's root among the answer's
    tokens.
    """
    before_root = Detokenizer(chat.token_table, _tokens_before(generation, root))

    # A token's text depends on the tokens before it, so each node continues its parent's decoder.
    labels = []
    decoders: list[Detokenizer] = []
    for token, parent in zip(tree.tokens, tree.parents, strict=False):
        parent_decoder = decoders[parent] if decoders else before_root
        decoder = parent_decoder.branch()
        labels.append(_step_and_label(decoder, token))
        decoders.append(decoder)

    bonus_index = root + len(tree.path)
    bonus_label = ""
    if bonus_index < len(generation.tokens):
        last_accepted = decoders[tree.path[-1]]
        bonus_label = _step_and_label(last_accepted, generation.tokens[bonus_index])
    return [*labels, bonus_label]


def _step_and_label(decoder: Detokenizer, token: int) -> str:
    """Decode a token, and return the characters that it completes.

    If the token leaves a character unfinished, the token's bytes of that character are appended,
    written like <0xE2>.
    """
    text = decoder.step(token)
    fragment = decoder.table.fragment(token)
    if not fragment:
        return text
    unfinished_bytes = decoder.unfinished[-len(fragment) :]
    return text + "".join(f"<0x{byte:02X}>" for byte in unfinished_bytes)


def _tokens_before(generation: Generation, index: int) -> Sequence[int]:
    """Return the tokens that a `Detokenizer` must read before the answer's token at `index`.

    The prompt's last tokens matter only near the answer's start. Further on, the result skips from
    them to the answer's latest tokens. That gap is harmless, because none of this text is shown.
    """
    answer_tokens = generation.tokens[max(0, index - _CONTEXT_TOKENS) : index]
    return [*generation.request.prompt[-_CONTEXT_TOKENS:], *answer_tokens]
