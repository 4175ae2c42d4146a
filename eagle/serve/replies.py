"""Put a job's deltas in the shape of OpenAI's replies."""

import json
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from eagle.evaluation.answers.schema import Trace
from eagle.evaluation.report.drawn_trees import colours, drawn_tree, is_blank, round_summary
from eagle.evaluation.report.html import template
from eagle.evaluation.run.writer import stored_tree
from eagle.serve.errors import ApiError
from eagle.serve.jobs import Delta, Job
from eagle.targets.text import ShownRound

Json = dict[str, Any]


class Reply:
    """The reply to a completion."""

    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, model: str, drafter: str) -> None:
        self._job, self._colours = job, colours(drafter)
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
            raise ApiError(500, self._job.failure)
        choices = [self._choice(_joined(own), streamed=False) for own in parts]
        return self._head | {"object": self.kind, "choices": choices, "usage": self._usage()}

    async def events(self, deltas: AsyncIterator[Delta], usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": self.chunk_kind} | ({"usage": None} if usage else {})
        async for delta in deltas:
            if not self._job.failure:
                yield _event(head | {"choices": [self._choice(delta, streamed=True)]})
        if self._job.failure:
            yield _event(ApiError(500, self._job.failure).body)
        elif usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _content(self, delta: Delta, streamed: bool) -> Json:
        return {"text": delta.text}

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        choice = {"index": delta.choice, "logprobs": None, "finish_reason": delta.finish_reason}
        rounds = {"rounds": list(map(self._round, delta.rounds))} if delta.rounds else {}
        return choice | self._content(delta, streamed) | rounds

    def _round(self, shown: ShownRound) -> Json:
        """The first token comes from the prefill, and has no round."""
        record, fields = shown.record, {"pieces": shown.pieces, "tokens": len(shown.pieces)}
        if record is None or record.tree is None:
            return fields
        trace = Trace(**stored_tree(record.tree, shown.labels))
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
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(r.nodes for r in rounds) - accepted,
            },
        }


class ChatReply(Reply):
    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, model: str, drafter: str) -> None:
        super().__init__(job, model, drafter)
        self._begun: set[int] = set()

    def _content(self, delta: Delta, streamed: bool) -> Json:
        # Clients join the fields of a choice's deltas, so only the first one has the role.
        role = {} if delta.choice in self._begun else {"role": "assistant"}
        self._begun.add(delta.choice)
        return {"delta" if streamed else "message": role | {"content": delta.text}}


def _joined(deltas: Sequence[Delta]) -> Delta:
    rounds = [each for delta in deltas for each in delta.rounds]
    return deltas[-1]._replace(text="".join(delta.text for delta in deltas), rounds=rounds)


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
