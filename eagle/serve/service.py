"""The state behind the HTTP routes. It turns a request's body into a `Job` to decode.

A `Method` is a way to decode: the target with its drafters, its tree and its acceptance rule. A
request is *private* if it has no `cache_salt` and the server runs without --share-prefixes. It may
then reuse only the cache of its own conversation.
"""

import hashlib
import logging
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from eagle.builder.method import WARM_UP_PROMPT_TOKENS, Method, build_rule
from eagle.core.records import Request
from eagle.core.sampling import Sampler
from eagle.core.seeds import SEED_BITS, SampleSeeds
from eagle.engine.pool import PoolLimits
from eagle.engine.stops import Stops
from eagle.errors import PromptTooLong, require
from eagle.evaluation.report.drawn_trees import colours
from eagle.models.answer_reading import TextStream
from eagle.models.loaded import Models
from eagle.serve.bodies import Body, Prompt
from eagle.serve.errors import ApiError
from eagle.serve.exchanges import Exchanges
from eagle.serve.jobs import Delta, Job, ServedAnswer
from eagle.serve.metrics import Metrics
from eagle.serve.options import MAX_HELD_IMAGE_BYTES, MAX_PREFIXES, ServeOptions
from eagle.serve.request_log import RequestLog
from eagle.serve.worker import Worker
from eagle.text.token_prompt import TokenPrompt
from eagle.utils.files import exclusive
from eagle.utils.progress import progress_bar

# `_measure_batch_costs` uses prompts and answers of these lengths.
_MEASURING_PROMPT_TOKENS = 16
_MEASURING_NEW_TOKENS = 3

_log = logging.getLogger(__name__)


class Service:
    """Everything that the routes share: the method, the worker, the metrics and the request log.

    The constructor adds to `resources` what must be released when the server ends, such as the lock
    on the answer file.
    """

    def __init__(self, models: Models, options: ServeOptions, resources: ExitStack) -> None:
        require(
            not models.target.reads_speech,
            f"{models.target.name} reads speech, and OpenAI's completions carry only text",
        )
        self.options = options
        self.chat = models.target.chat
        self.name = options.model_id or models.target.name
        self.method = _build_method(models, options)
        levels = self.method.policy.shape.levels if self.method.policy else 0
        self.metrics = Metrics(self.name, levels)

        self.log: RequestLog | None = None
        if options.answer_file:
            resources.enter_context(exclusive(options.answer_file))
            self.log = RequestLog(options.answer_file, self.method, self.name, options)
            resources.callback(self.log.close)

        engine = self.method.new_engine(
            options.batch_size,
            limits=replace(models.pool_limits, prefixes=MAX_PREFIXES),
            prefill_chunk=options.prefill_chunk,
            retries=(Exception,),  # After any error in a batch, each request is retried alone.
            records_failures=True,
            traces=options.trace_trees,
            learns="while_idle",
        )
        # `teaching` runs the thread in which a head learns, with --adapt.
        resources.callback(engine.teaching.close)
        self.worker = Worker(engine, options, self.metrics, self.log)
        self.metrics.watch(engine)
        self._exchanges = Exchanges(self.chat)
        self.reads_images = self.method.models.decoder.reads_images
        # This maps each job that has images to their size, for as long as the job is in memory.
        self._image_bytes = WeakKeyDictionary[Job, int]()
        self._warn_about_learning_drafters()

    def warm_up(self) -> None:
        """Compile the kernels and measure the costs for `--tree auto`, before clients arrive."""
        vocab_size = self.method.models.target.vocab_size
        length = min(WARM_UP_PROMPT_TOKENS, self._context_length // 2)
        prompt = TokenPrompt([position % vocab_size for position in range(length)])
        self.method.warm_up(prompt)
        if self.method.policy and self.method.policy.follows_timings:
            self._measure_batch_costs(prompt)

    def new_job(
        self, body: Body, send: Callable[[Delta | None], object], arrived_at: float, client: str
    ) -> Job:
        """Check and tokenize a request from the network address `client`, and return its job.

        This raises an `EagleError` or an `ApiError` if the request cannot be answered.
        """
        sampling = body.sampling()
        prompts = self._tokenize_prompts(body, has_schema="json_schema" in sampling)
        # `needs_inputs` marks a target such as T5, which reads the prompt as a source text. It does
        # not predict the prompt's tokens, so it cannot score them.
        require(
            not (body.scores_prompt and self.method.models.target.needs_inputs),
            "this target gives no log-probabilities for its input, so echo cannot go with logprobs",
        )
        if self.log:
            self.log.check_size(sampling, answers=len(prompts) * body.answers_per_prompt)

        # The method's temperature may not be the server's default: a greedy server may build its
        # method at temperature 1, to get a tree that also suits sampling. So pass the default here.
        sampling.setdefault("temperature", self.options.sampling.temperature)
        prompt_ids = [prompt.ids for prompt in prompts]
        requests = self.method.requests(prompt_ids, raw=body.is_raw, **sampling)

        job = Job(body, prompts, send, arrived_at)
        self._hold_images(job)
        seeds = SampleSeeds(secrets.randbits(SEED_BITS) if body.seed is None else body.seed)
        # With this salt, the answers of a private job share their cache only with each other.
        private_salt = secrets.token_hex()
        for prompt, request in zip(prompts, requests, strict=True):
            request = _with_body_settings(request, body)
            if self._is_private(body):
                # If the prompt continues an earlier turn, it may reuse the cache of that turn.
                earlier_text = self._exchanges.continued_by(body, prompt.text, request, client)
                request = replace(
                    request, cache_salt=private_salt, earlier_text=earlier_text, is_private=True
                )
            self._add_choices(job, prompt, request, seeds)

        if self.method.speculation:
            # The choices' sampling differs only in the seed, so checking one of them is enough.
            self.method.speculation.check(Sampler.of(job.choices[0].request.sampling))
        return job

    def job_ended(self, job: Job, client: str) -> None:
        """Remember a private job, so that the client's next turn can reuse its cache."""
        self._image_bytes.pop(job, None)
        if self._is_private(job.body):
            self._exchanges.add(job, client)

    def _hold_images(self, job: Job) -> None:
        """Count a job's images, or refuse it if the unfinished jobs already hold too many."""
        num_bytes = job.body.image_bytes
        if not num_bytes:
            return
        if sum(self._image_bytes.copy().values()) + num_bytes > MAX_HELD_IMAGE_BYTES:
            raise ApiError(429, "too many images are waiting; try again later")
        self._image_bytes[job] = num_bytes

    def description(self) -> dict[str, Any]:
        """Return the model's entry in /v1/models."""
        method = self.method
        sampling = self.options.sampling
        return {
            "id": self.name,
            "object": "model",
            "created": 0,
            "owned_by": "eagle-tree",
            # These two fields are vLLM's. Load-testing tools load the tokenizer from `root`.
            "root": method.models.target.name,
            "max_model_len": self._context_length,
            # The server's web page reads the remaining fields.
            "reads_images": self.reads_images,
            "drafter": method.drafter,
            "colours": colours(method.drafter),  # The page colours tokens by their drafter.
            "tree": str(method.policy) if method.policy else None,
            "lossy": method.is_lossy,
            "learns": method.learns,
            "tau_history": self.metrics.history.points() if method.learns else None,
            "defaults": {
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "max_tokens": sampling.max_new_tokens,
            },
        }

    def _measure_batch_costs(self, prompt: TokenPrompt) -> None:
        """Decode briefly at batch sizes 2, 4, 8 and so on, so that `--tree auto` times each."""
        sampling = replace(
            self.options.sampling, max_new_tokens=_MEASURING_NEW_TOKENS, stop=(), stop_token_ids=()
        )
        short_prompt = self.method.models.target.short_prompt(prompt, _MEASURING_PROMPT_TOKENS)
        request = Request.of(short_prompt, sampling)
        engine = self.method.new_engine(
            stops=Stops(self._context_length), limits=PoolLimits(), learns="never"
        )

        batch_sizes = []
        rows = 1
        while rows < self.options.batch_size:
            rows = min(2 * rows, self.options.batch_size)
            batch_sizes.append(rows)
        if not batch_sizes:
            return
        with progress_bar("measuring the cost of each batch size", len(batch_sizes), "size") as bar:
            for rows in batch_sizes:
                engine.generate([request] * rows)
                bar.update()

    def _tokenize_prompts(self, body: Body, *, has_schema: bool) -> list[Prompt]:
        """Tokenize the request's prompts, and refuse any that is over --max-prompt-tokens."""
        max_tokens = self.options.max_prompt_tokens
        chat = self.chat.limited_to(self._context_length if max_tokens is None else max_tokens)
        answers_are_json = has_schema or bool(self.options.sampling.json_schema)
        prompts = body.prompts(chat, has_schema=answers_are_json)
        if max_tokens is not None:
            longest = max(len(prompt.ids) for prompt in prompts)
            require(
                longest <= max_tokens,
                f"the prompt has {longest} tokens; the limit is {max_tokens}",
                PromptTooLong,
            )
        return prompts

    def _add_choices(self, job: Job, prompt: Prompt, request: Request, seeds: SampleSeeds) -> None:
        """Add all the answers to one prompt to `job`, and give each answer a separate seed."""
        for _ in range(job.body.answers_per_prompt):
            sampling = request.sampling.with_seed(seeds.next_for(prompt.ids))
            choice = ServedAnswer(
                job=job,
                index=len(job.choices),
                prompt=prompt,
                request=replace(request, sampling=sampling),
                stream=TextStream(self.chat, self.method.drafter),
            )
            job.choices.append(choice)

    def _is_private(self, body: Body) -> bool:
        """Say whether a request may reuse only the cache of its own conversation."""
        return not body.cache_salt and not self.options.share_prefixes

    def _warn_about_learning_drafters(self) -> None:
        """Warn about how --adapt and the `memory` drafter treat requests without `cache_salt`."""
        if self.options.share_prefixes:
            return
        if self.options.draft.adapt:
            _log.warning(
                "the head of --adapt learns from every request that has no cache_salt, so its "
                "drafts may hint to one client what another was told"
            )
        if "memory" in self.method.drafter.split("+"):
            _log.warning(
                "the memory drafter keeps only the answers of requests that have a cache_salt; "
                "if the clients trust each other, give --share-prefixes"
            )

    @property
    def _context_length(self) -> int:
        return self.method.models.stops.context_for(self.options.sampling)


def _build_method(models: Models, options: ServeOptions) -> Method:
    """Build the server's decoding method, with a tree that suits greedy and sampled requests."""
    sampling = options.sampling
    if options.answer_file:
        # If the file's earlier answers were sampled without the checkpoint's logits processors, the
        # new answers must be too.
        sampling = models.sampling_to_resume(sampling, options.answer_file)

    # Any request may sample, even if the server's default is greedy. A rule is exact if it gives
    # the same tokens as plain decoding. A rule that is not exact when sampling works with fewer
    # kinds of tree. Its method is built at temperature 1, so that the tree suits sampling too.
    is_exact_when_sampling = build_rule(sampling).is_exact(Sampler(temperature=1))
    if not is_exact_when_sampling and sampling.temperature == 0:
        sampling = replace(sampling, temperature=1)
    return Method(models, options.draft, sampling)


def _with_body_settings(request: Request, body: Body) -> Request:
    """Copy into an engine request those settings of the body that are not part of the sampling."""
    return replace(
        request,
        ignore_eos=bool(body.ignore_eos),
        tools=body.callable_tools,
        trace=body.trace,
        speculates=body.speculate and not body.scores_prompt,
        cache_salt=body.cache_salt or "",
        owner=_owner_of(body.cache_salt),
        logprobs=body.num_top_logprobs,
        scores_prompt=body.scores_prompt,
    )


def _owner_of(salt: str | None) -> str:
    """Return the label of the client that sent this `cache_salt`, or "" if there is no salt.

    The label is a hash, because it is written to the log and the salt must stay secret.
    """
    if not salt:
        return ""
    return hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()
