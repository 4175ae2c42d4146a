"""Format the answers to a request as OpenAI's reply, either whole or as a stream of events.

A *job* is one HTTP request, and a *choice* is one of its answers. A *delta* is the part of a choice
that is new since the previous delta.
"""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from eagle.evaluation.answers.turns import trace_of
from eagle.evaluation.report.drawn_trees import colours, drawn_tree, is_blank, round_summary
from eagle.evaluation.report.html import template
from eagle.models.answer_reading import ShownRound
from eagle.serve import logprobs
from eagle.serve.jobs import Delta, Job
from eagle.text.detokenizer import TokenTable
from eagle.text.messages import MessageReader, Parts
from eagle.text.tool_calls import Call

Json = dict[str, Any]
_CALL_ID_LENGTH = 9  # Some chat templates insist on an id of exactly nine letters and digits.


class Reply:
    """The reply to one request for a completion. `ChatReply` overrides what differs for a chat."""

    id_prefix = "cmpl"
    object_type = "text_completion"
    chunk_object_type = "text_completion"

    def __init__(self, job: Job, model: str, drafter: str, table: TokenTable) -> None:
        self._job = job
        # The server's web page colours each token by the drafter that proposed it.
        self._colour_by_drafter = colours(drafter)
        self._token_table = table
        self._common_fields = {
            "id": f"{self.id_prefix}-{job.id}",
            "created": int(time.time()),
            "model": model,
        }
        # This maps a choice's index to the `text_offset` of its next token in `logprobs`. A choice
        # gets its entry with its first delta.
        self._text_offsets: dict[int, int] = {}

    async def whole(self, deltas: AsyncIterator[Delta]) -> Json:
        """Wait for the job to end, and return the body of the reply."""
        deltas_by_choice: list[list[Delta]] = [[] for _ in self._job.choices]
        async for delta in deltas:
            deltas_by_choice[delta.choice].append(delta)
        if self._job.failure:
            raise self._job.error

        # Shaping many long answers takes a while, so it is kept off the event loop.
        choices = await asyncio.to_thread(self._whole_choices, deltas_by_choice)
        fields = {"object": self.object_type, "choices": choices, "usage": self._usage()}
        return self._common_fields | fields | self._prompt_ids_in_reply()

    async def events(self, deltas: AsyncIterator[Delta], include_usage: bool) -> AsyncIterator[str]:
        """Yield a server-sent event for each delta, and then the events that close the stream."""
        chunk_fields = self._common_fields | {"object": self.chunk_object_type}
        if include_usage:
            chunk_fields["usage"] = None

        first_chunk_fields = self._prompt_ids_in_reply()
        async for delta in deltas:
            if self._job.failure:
                continue  # The remaining deltas are discarded, and the error is sent below.
            choice = self._choice(delta, is_streamed=True)
            yield _event(chunk_fields | {"choices": [choice]} | first_chunk_fields)
            first_chunk_fields = {}

        if self._job.failure:
            yield _event(self._job.error.body)
        elif include_usage:
            yield _event(chunk_fields | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _whole_choices(self, deltas_by_choice: Sequence[Sequence[Delta]]) -> list[Json]:
        return [self._choice(_join(deltas), is_streamed=False) for deltas in deltas_by_choice]

    def _choice(self, delta: Delta, *, is_streamed: bool) -> Json:
        """Return the entry of `choices` for one delta."""
        choice: Json = {
            "index": delta.choice,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_string

        # `_prompt_ids_in_choice` must run before `_content`. It returns the prompt's ids only for a
        # choice that has not begun, and `_content` marks the choice as begun.
        id_fields: Json = {}
        if self._job.body.return_token_ids:
            id_fields = {"token_ids": delta.token_ids} | self._prompt_ids_in_choice(delta)
        choice |= self._content(delta, is_streamed=is_streamed)
        if delta.rounds:
            choice["rounds"] = [self._round(shown) for shown in delta.rounds]
        return choice | id_fields

    def _content(self, delta: Delta, *, is_streamed: bool) -> Json:
        """Return the fields of a choice that hold its text and its log-probabilities."""
        answer = self._job.choices[delta.choice]
        text = delta.text
        scored = delta.scored
        if self._job.body.echoes and not self._has_begun(delta.choice):
            text = answer.prompt.text + text
            if answer.generation and answer.request.scores_prompt:
                prompt = logprobs.scored_prompt(
                    self._token_table, answer.generation, answer.prompt.text
                )
                scored = prompt + scored

        offset = self._text_offsets.get(delta.choice, 0)
        self._text_offsets[delta.choice] = offset + sum(len(token.text) for token in scored)
        if answer.request.logprobs is None:
            return {"text": text}
        return {"text": text, "logprobs": logprobs.of_completion(self._token_table, scored, offset)}

    def _has_begun(self, choice_index: int) -> bool:
        return choice_index in self._text_offsets

    def _prompt_ids_in_choice(self, delta: Delta) -> Json:
        """Return `prompt_token_ids` for a choice's first delta, as vLLM does for completions."""
        if self._has_begun(delta.choice):
            return {}
        prompt = self._job.choices[delta.choice].prompt
        return {"prompt_token_ids": list(prompt.ids.user_tokens)}

    def _prompt_ids_in_reply(self) -> Json:
        """Return `prompt_token_ids` for the reply's top level. As in vLLM, only chats have it."""
        return {}

    def _round(self, shown: ShownRound) -> Json:
        """Describe one round for the server's web page: its tokens, time, and tree as HTML.

        `shown.pieces` pairs each emitted token's text with its drafter's name, or with "target".
        """
        fields: Json = {"pieces": shown.pieces, "tokens": len(shown.pieces)}
        record = shown.record
        if record is None:  # This is the prefill's token, which belongs to no round.
            return fields
        fields["seconds"] = record.round_time
        if record.tree is None:
            return fields

        token_colours = [self._colour_by_drafter[drafter] for _, drafter in shown.pieces]
        trace = trace_of(record.tree, shown.labels)
        root = drawn_tree(trace, target_text="", accepted_colours=token_colours)
        return fields | {
            "summary": round_summary(shown.number, record.accepted, record.nodes, record.ended_by),
            "blank": is_blank("".join(text for text, _ in shown.pieces)),
            "tree": str(template("tree.html").module.branch(root)),  # type: ignore[attr-defined]
        }

    def _usage(self) -> Json:
        job = self._job
        accepted_nodes = sum(record.accepted for record in job.rounds)
        drafted_nodes = sum(record.nodes for record in job.rounds)
        return {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": job.completion_tokens,
            "total_tokens": job.prompt_tokens + job.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted_nodes,
                "rejected_prediction_tokens": drafted_nodes - accepted_nodes,
            },
        }


class ChatReply(Reply):
    """The reply to one chat request. Each answer is split into thought, content and tool calls."""

    id_prefix = "chatcmpl"
    object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def __init__(self, job: Job, model: str, drafter: str, table: TokenTable) -> None:
        super().__init__(job, model, drafter, table)
        # Each choice gets a reader at its first delta. The reader splits the text into thought,
        # content and tool calls.
        self._readers: dict[int, MessageReader] = {}

    def _prompt_ids_in_choice(self, delta: Delta) -> Json:
        return {}

    def _prompt_ids_in_reply(self) -> Json:
        if not self._job.body.return_token_ids:
            return {}
        return {"prompt_token_ids": list(self._job.prompts[0].ids.user_tokens)}

    def _content(self, delta: Delta, *, is_streamed: bool) -> Json:
        """Return the fields of a choice that hold its message and its log-probabilities.

        Each choice has a reader, which splits its text into thought, content and tool calls.
        """
        answer = self._job.choices[delta.choice]
        message: Json = {}
        if delta.choice not in self._readers:
            make_reader = answer.prompt.new_reader
            assert make_reader  # Every prompt of a chat has one.
            self._readers[delta.choice] = make_reader()
            # Clients join the fields of a choice's deltas, so only the first delta has the role.
            message["role"] = "assistant"

        reader = self._readers[delta.choice]
        if delta.finish_reason:
            parts = reader.finish(delta.text, delta.end_token)
        else:
            parts = reader.feed(delta.text)
        message |= self._message_fields(parts, is_streamed=is_streamed)

        fields: Json = {"delta": message} if is_streamed else {"message": message}
        if parts.calls and delta.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        if answer.request.logprobs is not None:
            fields["logprobs"] = logprobs.of_chat(self._token_table, delta.scored)
        return fields

    def _message_fields(self, parts: Parts, *, is_streamed: bool) -> Json:
        """Return the content, the thought and the tool calls, under OpenAI's names for them."""
        has_only_calls = parts.calls and not parts.content
        fields: Json = {"content": None if has_only_calls else parts.content}
        if parts.thought:
            fields["reasoning_content"] = parts.thought
        if parts.calls:
            calls = [_tool_call(call) for call in parts.calls[: self._job.body.max_calls]]
            if is_streamed:
                calls = [call | {"index": index} for index, call in enumerate(calls)]
            fields["tool_calls"] = calls
        return fields


def _tool_call(call: Call) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": uuid.uuid4().hex[:_CALL_ID_LENGTH], "type": "function", "function": function}


def _join(deltas: Sequence[Delta]) -> Delta:
    """Join all the deltas of one answer into one, with the last delta's reason for finishing."""
    return deltas[-1]._replace(
        text="".join(delta.text for delta in deltas),
        rounds=[shown for delta in deltas for shown in delta.rounds],
        scored=[token for delta in deltas for token in delta.scored],
        token_ids=[token for delta in deltas for token in delta.token_ids],
    )


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
