"""Put a job's deltas in the shape of OpenAI's replies."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from functools import cached_property
from typing import Any

from eagle.evaluation.answers.turns import trace_of
from eagle.evaluation.report.drawn_trees import colours, drawn_tree, is_blank, round_summary
from eagle.evaluation.report.html import template
from eagle.models.answer_reading import ShownRound
from eagle.serve import logprobs
from eagle.serve.jobs import Delta, Job
from eagle.text.detokenizer import TokenTable
from eagle.text.messages import MessageReader
from eagle.text.tool_calls import Call

Json = dict[str, Any]


class Reply:
    """The reply to a completion."""

    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, model: str, drafter: str, table: TokenTable) -> None:
        self._job, self._colours, self._table = job, colours(drafter), table
        self._offsets: dict[int, int] = {}  # The length of each begun choice's tokens so far.
        self._head = {
            "id": f"{self.id_prefix}-{job.id}",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, deltas: AsyncIterator[Delta]) -> Json:
        parts: list[list[Delta]] = [[] for _ in self._job.choices]
        async for delta in deltas:
            parts[delta.choice].append(delta)
        if self._job.failure:
            raise self._job.error
        choices = await asyncio.to_thread(
            lambda: [self._choice(_joined(own), streamed=False) for own in parts]
        )
        fields = {"object": self.kind, "choices": choices, "usage": self._usage()}
        return self._head | fields | self._prompt_ids_in_reply()

    async def events(self, deltas: AsyncIterator[Delta], usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": self.chunk_kind} | ({"usage": None} if usage else {})
        prompt_ids = self._prompt_ids_in_reply()  # Only the first chunk has them.
        async for delta in deltas:
            if not self._job.failure:
                yield _event(head | {"choices": [self._choice(delta, streamed=True)]} | prompt_ids)
                prompt_ids = {}
        if self._job.failure:
            yield _event(self._job.error.body)
        elif usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _content(self, delta: Delta, streamed: bool) -> Json:
        choice, text, scored = self._job.choices[delta.choice], delta.text, delta.scored
        if self._job.body.echoes and delta.choice not in self._offsets:
            text = choice.prompt.asked + text
            if choice.generation and choice.request.scores_prompt:
                echoed = logprobs.scored_prompt(self._table, choice.generation, choice.prompt.asked)
                scored = echoed + scored
        offset = self._offsets.get(delta.choice, 0)
        self._offsets[delta.choice] = offset + sum(len(each.text) for each in scored)
        if choice.request.logprobs is None:
            return {"text": text}
        return {"text": text, "logprobs": logprobs.of_completion(self._table, scored, offset)}

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        choice = {"index": delta.choice, "logprobs": None, "finish_reason": delta.finish_reason}
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_string
        rounds = {"rounds": list(map(self._round, delta.rounds))} if delta.rounds else {}
        ids = Json()
        if self._job.body.return_token_ids:
            ids = {"token_ids": delta.token_ids} | self._prompt_ids_in_choice(delta)
        return choice | self._content(delta, streamed) | rounds | ids

    def _prompt_ids_in_choice(self, delta: Delta) -> Json:
        """As in vLLM, a completion has them in each choice, and a chat has them in the reply."""
        is_first = delta.choice not in self._offsets
        prompt = self._job.choices[delta.choice].prompt
        return {"prompt_token_ids": list(prompt.ids.user_tokens)} if is_first else {}

    def _prompt_ids_in_reply(self) -> Json:
        return {}

    def _round(self, shown: ShownRound) -> Json:
        """The first token comes from the prefill, and has no round."""
        record, fields = shown.record, {"pieces": shown.pieces, "tokens": len(shown.pieces)}
        if record is not None:
            fields["seconds"] = record.round_time
        if record is None or record.tree is None:
            return fields
        trace = trace_of(record.tree, shown.labels)
        root = drawn_tree(trace, "", [self._colours[name] for _, name in shown.pieces])
        return fields | {
            "summary": round_summary(shown.number, record.accepted, record.nodes, record.ended_by),
            "blank": is_blank("".join(text for text, _ in shown.pieces)),
            "tree": str(template("tree.html").module.branch(root)),  # type: ignore[attr-defined]
        }

    def _usage(self) -> Json:
        job = self._job
        rounds, tokens = job.rounds, job.completion_tokens
        accepted = sum(r.accepted for r in rounds)
        return {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": job.prompt_tokens + tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(r.nodes for r in rounds) - accepted,
            },
        }


class ChatReply(Reply):
    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    @cached_property
    def _readers(self) -> dict[int, MessageReader]:
        return {}

    def _prompt_ids_in_choice(self, delta: Delta) -> Json:
        return {}

    def _prompt_ids_in_reply(self) -> Json:
        if not self._job.body.return_token_ids:
            return {}
        return {"prompt_token_ids": list(self._job.prompts[0].ids.user_tokens)}

    def _content(self, delta: Delta, streamed: bool) -> Json:
        choice = self._job.choices[delta.choice]
        message = Json()
        # Clients join the fields of a choice's deltas, so only the first one has the role.
        if choice.prompt.new_reader and delta.choice not in self._readers:
            self._readers[delta.choice] = choice.prompt.new_reader()
            message["role"] = "assistant"
        reader = self._readers[delta.choice]
        if delta.finish_reason:
            parts = reader.finish(delta.text, delta.end_token)
        else:
            parts = reader.feed(delta.text)
        message["content"] = parts.content or (None if parts.calls else "")
        fields: Json = {"delta" if streamed else "message": message}
        if parts.thought:
            message["reasoning_content"] = parts.thought
        if parts.calls:
            calls = parts.calls[: self._job.body.max_calls]
            message["tool_calls"] = [
                _call(each) | ({"index": n} if streamed else {}) for n, each in enumerate(calls)
            ]
            if delta.finish_reason == "stop":
                fields["finish_reason"] = "tool_calls"
        if choice.request.logprobs is not None:
            fields["logprobs"] = logprobs.of_chat(self._table, delta.scored)
        return fields


def _call(call: Call) -> Json:
    """Some templates insist on an id of nine letters and digits, so that is what a call gets."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}


def _joined(deltas: Sequence[Delta]) -> Delta:
    return deltas[-1]._replace(
        text="".join(delta.text for delta in deltas),
        rounds=[each for delta in deltas for each in delta.rounds],
        scored=[each for delta in deltas for each in delta.scored],
        token_ids=[each for delta in deltas for each in delta.token_ids],
    )


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
