"""Answer with an OpenAI-compatible server, which is sent many conversations at once.

Each conversation runs on a separate thread, and asks for one turn after another. Servers differ in
which fields beyond OpenAI's they accept, so a few one-token requests at the start find out which
fields this server takes.
"""

import json
import logging
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

from eagle.conversations.image_parts import for_a_server
from eagle.conversations.schema import Decoded
from eagle.core.noise import derive_seed
from eagle.errors import BadImage
from eagle.remote.client import Client, Fault, Refusal
from eagle.train.distilling.completions import Completion
from eagle.train.distilling.jobs import Job
from eagle.train.distilling.request_fields import NEUTRAL_FIELDS, Fields, chosen_fields
from eagle.train.options import DistillOptions

_DEFAULT_TIMEOUT_SECONDS = 3600.0  # An answer with a long thought can take most of this.
_SECONDS_BETWEEN_PROGRESS_CALLS = 0.5
# While the oldest conversation is unfinished, at most this many batches of others are started.
_MAX_BATCHES_AHEAD = 16
_SEED_LIMIT = 2**31  # A seed below this fits a signed 32-bit integer.

_log = logging.getLogger(__name__)


class ServedAnswerer:
    """The `Answerer` that asks the server at --server. Creating it contacts that server.

    When an output file is resumed, `earlier_settings` holds the settings that its first
    conversation was made with. It is empty for a new file.
    """

    def __init__(self, options: DistillOptions, earlier_settings: dict[str, Any]) -> None:
        self._options = options
        self._client = Client(options.client, _DEFAULT_TIMEOUT_SECONDS)
        self._warnings_given: set[str] = set()

        chosen = chosen_fields(options)
        model_name = self._client.model()
        self._fields: Fields = {"model": model_name, **chosen}  # Every request has these fields.
        # A file is resumed only with the same `made_with`. The server's address is not part of it,
        # because a restarted server may have a new address.
        self.made_with: dict[str, Any] = {
            "server_model": model_name,
            "request": json.dumps(chosen, sort_keys=True),
            "seed": options.sampling.seed,
            "chat_template_kwargs": options.variables_text,
        }

        # The neutral fields turn off the server's default top_k, min_p and penalties. A file whose
        # settings lack "neutral_fields" was begun without them. It is resumed without them too, so
        # that all its answers are sampled alike.
        if "server_model" in earlier_settings and "neutral_fields" not in earlier_settings:
            _log.warning(
                "%s was begun with the server's own top_k, min_p and penalties, and goes on with "
                "them; choose another --output to turn them off",
                options.output,
            )
            self._fields |= self._accepted_fields({"return_token_ids": True})
        else:
            neutral = {name: value for name, value in NEUTRAL_FIELDS.items() if name not in chosen}
            self._fields |= self._accepted_fields(neutral | {"return_token_ids": True})
            self.made_with["neutral_fields"] = sorted(neutral.keys() & self._fields.keys())

    def answer(self, jobs: Iterator[Job], on_wait: Callable[[int], None]) -> Iterator[Job]:
        """Run `jobs` on threads, and yield them in their original order once they have finished.

        While the oldest job is still running, `on_wait` is called often. It gets the number of
        later jobs that have already finished.
        """
        num_threads = self._options.batch_size
        max_open_jobs = _MAX_BATCHES_AHEAD * num_threads
        open_jobs = deque[AsyncResult[Job]]()

        def take_oldest() -> Job:
            while not open_jobs[0].ready():
                on_wait(sum(1 for result in open_jobs if result.ready()))
                open_jobs[0].wait(_SECONDS_BETWEEN_PROGRESS_CALLS)
            return open_jobs.popleft().get()

        # A ThreadPool has daemon threads, so Ctrl-C need not wait for the open requests.
        with ThreadPool(num_threads) as pool:
            for job in jobs:
                open_jobs.append(pool.apply_async(self._converse, [job]))
                while open_jobs and (open_jobs[0].ready() or len(open_jobs) >= max_open_jobs):
                    yield take_oldest()
            while open_jobs:
                yield take_oldest()

    def _accepted_fields(self, optional: Fields) -> Fields:
        """Return the fields of `optional` that the server accepts."""
        if self._refusal_of(optional) is None:
            return optional
        refusal_without_them = self._refusal_of({})
        if refusal_without_them:  # The server refuses one of the user's own options.
            raise refusal_without_them

        refused = [name for name, value in optional.items() if self._refusal_of({name: value})]
        if refused:
            message = "%s refuses %s, so its own defaults apply to them"
            _log.warning(message, self._client.url, ", ".join(refused))
        return {name: value for name, value in optional.items() if name not in refused}

    def _refusal_of(self, fields: Fields) -> Refusal | None:
        """Ask for one token with these fields added, and return the refusal if there is one."""
        greeting = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        if "min_tokens" in self._fields:
            greeting["min_tokens"] = 0  # A server refuses a min_tokens above max_tokens.
        try:
            self._complete(fields | greeting)
        except Refusal as refusal:
            return refusal
        return None

    def _converse(self, job: Job) -> Job:
        """Ask for each answer of `job` in turn, until the last one or until one is refused."""
        for _ in job.script.turns:
            history = job.history()
            seed = derive_seed(self._options.sampling.seed, job.id, len(history)) % _SEED_LIMIT
            try:
                reply = self._complete(
                    {"messages": for_a_server(history), "seed": seed, **job.template_fields()}
                )
            except (Refusal, BadImage) as refusal:
                job.refusal = str(refusal)
                break
            if reply.choice.finish_reason == "content_filter":
                job.refusal = "the server's content filter withheld the answer"
                break
            self._record_answer(job, reply)
        return job

    def _record_answer(self, job: Job, reply: Completion) -> None:
        stop_reason = self._stop_reason(reply)
        token_ids = self._trusted_ids(reply)
        # The n-th entry of `job.decoded` must belong to the n-th answer. So once an answer has no
        # token ids, the ids of later answers are not stored either.
        earlier_answers_have_ids = len(job.decoded) == len(job.answers)
        if token_ids and earlier_answers_have_ids:
            job.decoded.append(Decoded(token_ids=token_ids, stop_reason=stop_reason))
        job.answers.append(reply.choice.message.as_stored())
        job.stop_reasons.append(stop_reason)

    def _complete(self, body: Fields) -> Completion:
        """Request one chat completion, and try again after temporary faults."""

        def attempt() -> Completion:
            reply = self._client.call("/v1/chat/completions", Completion, self._fields | body)
            finish_reason = reply.choice.finish_reason
            if finish_reason in ("abort", "error"):
                raise Fault(f"broke off an answer, with the finish_reason {finish_reason}")
            return reply

        return self._client.retrying(attempt)

    def _stop_reason(self, reply: Completion) -> str:
        """Translate OpenAI's `finish_reason` into the stop reason that our engine would give."""
        if reply.choice.finish_reason != "length":
            return "stop_string" if isinstance(reply.choice.stop_reason, str) else "eos"
        # "length" means max_tokens or a full context. An answer shorter than max_tokens hit the
        # latter.
        limit = self._fields.get("max_tokens")
        if limit and reply.token_count and reply.token_count < limit:
            return "context_limit"
        return "max_new_tokens"

    def _trusted_ids(self, reply: Completion) -> list[int] | None:
        """Return an answer's token ids, or None if they are missing or may be wrong.

        Without ids, training tokenizes the answer's text instead.
        """
        choice = reply.choice
        if not choice.token_ids:
            return None
        if reply.token_count not in (None, len(choice.token_ids)):
            self._warn_about_token_ids("gave more or fewer token ids than it counted in its usage")
            return None

        # Training treats the last id as an EOS token, unless a limit or a stop string ended the
        # answer. So the ids are unsafe if the reply does not say whether a stop string ended it.
        may_end_in_stop_string = self._fields.get("stop") and choice.finish_reason == "stop"
        if may_end_in_stop_string and "stop_reason" not in choice.model_fields_set:
            self._warn_about_token_ids("does not say whether a --stop string ended an answer")
            return None
        return choice.token_ids

    def _warn_about_token_ids(self, cause: str) -> None:
        """Warn that answers are stored without their token ids, but only once for each cause."""
        if cause not in self._warnings_given:
            self._warnings_given.add(cause)
            message = "%s %s, so such answers are stored as text, without their ids"
            _log.warning(message, self._client.url, cause)
