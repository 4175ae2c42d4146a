"""Let a conversation's next turn reuse its cache, without letting any client read another's text.

If any two requests could share the cache of a common prefix, a client could read another client's
text. It would extend a known prefix by one guessed token at a time, and `cached_tokens` or the
reply's speed would show which guess was right. The engine shares a cached prefix only among
requests with the same `cache_salt`. So the server gives a random salt to each request that has
none.

A conversation's next turn still needs the cache of the turn before. An *exchange* is one prompt
with its answer. A request gets an exchange's cache only if it starts by repeating that whole
exchange. A request that is wrong in any part gets nothing, so a text cannot be found out piece by
piece. An exchange can be repeated in three forms:

- as token ids;
- as text, if it was a completion;
- as messages, if it was a chat. These are compared before the template is applied, so it does not
  matter whether the template drops a thought or tokenizes the answer differently.

The request may then reuse the tokens that it has in common with that one exchange, and no others.
Somebody who guesses a whole exchange at once learns that it took place, and nothing else.
"""

import hashlib
import json
import threading
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from eagle.conversations.image_parts import sources_in
from eagle.conversations.script import text_of
from eagle.core.records import EarlierText, Generation, Request
from eagle.models.answer_reading import detokenized
from eagle.serve.bodies import Body, ChatBody
from eagle.serve.jobs import Job, ServedAnswer
from eagle.serve.options import MAX_EXCHANGE_TOKENS, MAX_PREFIXES
from eagle.text.chat import Chat
from eagle.utils.sequences import common_prefix_length


@dataclass(frozen=True)
class _Message:
    """The hashes of one message. Its thought has a separate hash, as many clients drop thoughts."""

    body: bytes
    thought: bytes | None

    def is_repeated_by(self, other: "_Message") -> bool:
        """Say whether `other` has the same body, and either the same thought or no thought."""
        return other.body == self.body and other.thought in (None, self.thought)


@dataclass(frozen=True)
class _Transcript:
    """A chat as its client sees it."""

    variables: bytes
    """The hash of the tools, and of the other variables that the client gives the chat template."""
    messages: Sequence[_Message]

    def is_continued_by(self, other: "_Transcript") -> bool:
        """Say whether `other` repeats this whole chat, and then has at least one more message."""
        return (
            other.variables == self.variables
            and len(other.messages) > len(self.messages)
            and all(map(_Message.is_repeated_by, self.messages, other.messages))
        )


@dataclass(frozen=True, eq=False)
class _Exchange:
    """One prompt with one of its answers.

    To continue an exchange, a request must repeat its `repeatable_tokens`, its `text` or its
    `transcript`. Each of these is None if the exchange cannot be repeated in that form.
    """

    client: str
    """The network address that the request came from."""
    speculates: bool
    """Whether the request used a drafter. Requests with and without one never share a cache."""
    cache_salt: str
    """The salt under which the engine keeps this exchange's cache."""
    earlier_salt: str | None
    """The `cache_salt` of the exchange that this one continued, if it continued any."""
    tokens: "array[int]"
    """The tokens whose cache a request that continues this exchange may reuse."""
    repeatable_tokens: "array[int] | None"
    """The same as `tokens`, or None if those hold only the prompt and none of the answer."""
    text: str | None
    """For a completion, the prompt's text followed by the answer's."""
    transcript: _Transcript | None
    """For a chat, the hashes of its messages."""

    def is_continued_by(
        self, tokens: "array[int]", text: str | None, transcript: _Transcript | None
    ) -> bool:
        """Say whether a prompt starts with this whole exchange, in any of the three forms."""
        if self.transcript and transcript and self.transcript.is_continued_by(transcript):
            return True
        if self.text and text and text.startswith(self.text):
            return True
        if self.repeatable_tokens is None:
            return False
        return tokens[: len(self.repeatable_tokens)] == self.repeatable_tokens


class Exchanges:
    """The latest exchanges of requests that gave no `cache_salt`. This class is thread-safe."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._kept = deque[_Exchange]()  # The oldest exchange comes first.
        self._lock = threading.Lock()

    def continued_by(
        self, body: Body, prompt_text: str, request: Request, client: str
    ) -> EarlierText | None:
        """Return the cache that a request may reuse, if it repeats an exchange of its `client`.

        `client` is a network address. Only exchanges from that address are matched, so one machine
        cannot even confirm a guess about another machine's text.
        """
        tokens = array("i", request.prompt)
        transcript = _transcript_of(body) if isinstance(body, ChatBody) else None
        text = None if transcript else prompt_text
        with self._lock:
            kept = list(self._kept)

        continued = [
            exchange
            for exchange in reversed(kept)
            if exchange.client == client
            and exchange.speculates == request.speculates
            and exchange.is_continued_by(tokens, text, transcript)
        ]
        if not continued:
            return None
        longest = max(continued, key=lambda exchange: len(exchange.tokens))
        return EarlierText(longest.cache_salt, common_prefix_length(longest.tokens, tokens))

    def add(self, job: Job, client: str) -> None:
        """Keep the exchanges of a job that has ended."""
        prompt_transcript = _transcript_of(job.body) if isinstance(job.body, ChatBody) else None
        new_exchanges = [
            self._exchange_of(choice, choice.generation, prompt_transcript, client)
            for choice in job.choices
            if choice.generation and choice.tokens and not choice.failure
        ]
        if not new_exchanges:
            return

        with self._lock:
            self._forget_all_but_last_two_turns(new_exchanges)
            self._kept.extend(new_exchanges)
            kept_tokens = sum(len(exchange.tokens) for exchange in self._kept)
            while len(self._kept) > MAX_PREFIXES or kept_tokens > MAX_EXCHANGE_TOKENS:
                oldest = self._kept.popleft()
                kept_tokens -= len(oldest.tokens)

    def _forget_all_but_last_two_turns(self, new_exchanges: Sequence[_Exchange]) -> None:
        """Forget older turns, so that only a conversation's last two exchanges are kept.

        If the first exchanges stayed, an attacker could guess a conversation of short turns one
        turn at a time. The second-to-last exchange stays so that a client can retry or edit its
        last turn.

        An exchange's `earlier_salt` is the `cache_salt` of the turn before it. This method follows
        that link twice from each new exchange, and forgets the turn that it reaches. Still older
        turns were forgotten by earlier calls.
        """
        previous_turn_salts = {exchange.earlier_salt for exchange in new_exchanges}
        previous_turns = [
            exchange for exchange in self._kept if exchange.cache_salt in previous_turn_salts
        ]
        forgotten_salts = {exchange.earlier_salt for exchange in previous_turns}
        self._kept = deque(
            exchange for exchange in self._kept if exchange.cache_salt not in forgotten_salts
        )

    def _exchange_of(
        self,
        served: ServedAnswer,
        generation: Generation,
        prompt_transcript: _Transcript | None,
        client: str,
    ) -> _Exchange:
        """Record a served answer as an exchange.

        `generation` is the engine's record of that answer. `prompt_transcript` is None for a
        completion.
        """
        request = generation.request
        answer_tokens = self._shown_tokens(generation)
        text = None
        transcript = None
        if prompt_transcript is None:
            answer_text = detokenized(self._chat, generation).read()
            if answer_text:
                text = served.prompt.text + answer_text
        elif generation.stop_reason == "abort":
            # The server cannot know how much of an aborted answer the client has kept. If any
            # prefix of the answer counted as a match, an attacker could guess the answer piece by
            # piece. So the next turn has to repeat only the prompt, and may reuse only the prompt's
            # cache.
            transcript = prompt_transcript
            answer_tokens = []
        else:
            messages = [*prompt_transcript.messages, self._answer_message(served, generation)]
            transcript = _Transcript(prompt_transcript.variables, messages)

        tokens = array("i", request.prompt + answer_tokens)
        return _Exchange(
            client=client,
            speculates=request.speculates,
            cache_salt=request.cache_salt,
            earlier_salt=request.earlier_text.cache_salt if request.earlier_text else None,
            tokens=tokens,
            # A prompt's ids alone are not a whole exchange, so repeating them unlocks no cache.
            repeatable_tokens=tokens if answer_tokens else None,
            text=text,
            transcript=transcript,
        )

    def _shown_tokens(self, generation: Generation) -> list[int]:
        """Return the answer's tokens without its EOS or stop string, which the client never saw."""
        if generation.stop_reason == "eos":
            return generation.tokens[:-1]
        if generation.stop_reason != "stop_string":
            return generation.tokens

        text = detokenized(self._chat, generation)
        text_before_stop_string = text.read()
        token_ends = list(accumulate(len(piece) for piece in text.token_texts))
        shown_count = bisect_right(token_ends, len(text_before_stop_string))
        return generation.tokens[:shown_count]

    def _answer_message(self, served: ServedAnswer, generation: Generation) -> _Message:
        """Return the hashes of the message that the client was given."""
        assert served.prompt.new_reader
        text = detokenized(self._chat, generation)
        # The parser splits the answer's text into its thought, its content and its tool calls.
        answer_parser = served.prompt.new_reader()
        parts = answer_parser.finish(text.read(), text.end_token)
        calls = parts.calls[: served.job.body.max_calls]
        functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
        return _hashed_message(
            {
                "role": "assistant",
                "content": parts.content,
                "reasoning_content": parts.thought,
                "tool_calls": [{"function": function} for function in functions],
            }
        )


def _transcript_of(body: ChatBody) -> _Transcript:
    variables = _hash([body.tool_definitions, body.chat_template_kwargs or {}])
    messages = [_hashed_message(message.standard()) for message in body.messages]
    return _Transcript(variables, messages)


def _hashed_message(message: Mapping[str, Any]) -> _Message:
    """Hash a message, ignoring what clients may change when they send an answer back.

    They may strip the spaces around its text, or add a name to the assistant's message.
    """
    name = None if message["role"] == "assistant" else message.get("name")
    functions = [call["function"] for call in message.get("tool_calls", ())]
    images = [source.location for source in sources_in([message])]
    text = text_of(message).strip()
    body = [message["role"], name, message.get("tool_call_id"), text, functions, images]
    thought = message.get("reasoning_content", "").strip()
    return _Message(_hash(body), _hash(thought) if thought else None)


def _hash(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
