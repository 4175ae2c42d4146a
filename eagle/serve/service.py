"""The loaded method behind the routes. It turns a request's body into a job."""

import hashlib
import logging
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from eagle.builder.method import Method, build_rule
from eagle.core.records import Request
from eagle.core.sampling import Sampler
from eagle.core.seeds import SEED_BITS, SampleSeeds
from eagle.engine.pool import PoolLimits
from eagle.engine.stops import Stops
from eagle.errors import PromptTooLong, require
from eagle.evaluation.report.drawn_trees import colours
from eagle.models.answer_reading import TextStream
from eagle.models.loaded import Models
from eagle.serve.bodies import Body
from eagle.serve.exchanges import Exchanges
from eagle.serve.jobs import Delta, Job, ServedAnswer
from eagle.serve.metrics import Metrics
from eagle.serve.options import MAX_PREFIXES, ServeOptions
from eagle.serve.request_log import RequestLog
from eagle.serve.worker import Worker
from eagle.text.token_prompt import TokenPrompt
from eagle.utils.files import exclusive


class Service:
    def __init__(self, models: Models, options: ServeOptions, resources: ExitStack) -> None:
        """`resources` holds the lock of the answer file."""
        self.options, self.chat, sampling = options, models.target.chat, options.sampling
        require(
            not models.target.reads_speech,
            f"{models.target.name} reads speech, and OpenAI's completions carry only text",
        )
        self.name = options.model_id or models.target.name
        if options.answer_file:
            sampling = models.as_begun(sampling, options.answer_file)
        # Any request may sample, so the tree must suit the rule when it samples.
        if not build_rule(sampling).is_exact(Sampler(temperature=1)):
            sampling = replace(sampling, temperature=sampling.temperature or 1)
        self.method = method = Method(models, options.draft, sampling)
        self.metrics = Metrics(self.name, method.policy.shape.levels if method.policy else 0)
        self.log: RequestLog | None = None
        if path := options.answer_file:
            resources.enter_context(exclusive(path))
            self.log = RequestLog(path, method, self.name, options)
            resources.callback(self.log.close)
        engine = method.new_engine(
            options.batch_size,
            limits=replace(models.pool_limits, prefixes=MAX_PREFIXES),
            prefill_chunk=options.prefill_chunk,
            retries=(Exception,),
            records_failures=True,
            traces=options.trace_trees,
            learns="while_idle",
        )
        resources.callback(engine.teaching.close)
        self.worker = Worker(engine, options, self.metrics, self.log)
        self.metrics.watch(engine)
        self._exchanges = Exchanges(self.chat)
        self._explain_what_learners_share()

    def warm_up(self) -> None:
        """Compile the kernels, and measure each size of batch, so that no client waits for that."""
        method, vocab = self.method, self.method.models.target.shape.vocab_size
        prompt = TokenPrompt([token % vocab for token in range(self._context // 2)][:80])
        method.warm_up(prompt)
        if method.policy and method.policy.follows_timings:
            logging.getLogger(__name__).info("measuring the cost of each size of batch")
            short = replace(self.options.sampling, max_new_tokens=3, stop=(), stop_token_ids=())
            engine = method.new_engine(
                stops=Stops(self._context), limits=PoolLimits(), learns="never"
            )
            for power in range(1, (self.options.batch_size - 1).bit_length() + 1):
                rows = min(2**power, self.options.batch_size)
                engine.generate(
                    [Request.of(method.models.target.short_prompt(prompt, 16), short)] * rows
                )

    def new_job(
        self, body: Body, send: Callable[[Delta | None], object], arrived_at: float, client: str
    ) -> Job:
        """Raise an `EagleError` if the request cannot be answered. `client` is its address."""
        most, given = self.options.max_prompt_tokens, body.sampling()
        has_schema = "json_schema" in given or bool(self.options.sampling.json_schema)
        prompts = body.prompts(self.chat.limited_to(most or self._context), has_schema=has_schema)
        longest = max(len(each.ids) for each in prompts)
        require(
            longest <= (most or longest),
            f"the prompt has {longest} tokens; the limit is {most}",
            PromptTooLong,
        )
        scores_prompt = body.echoes and body.likeliest is not None
        require(
            not (scores_prompt and self.method.models.target.needs_inputs),
            "an encoder gives no log-probabilities, so echo cannot go with logprobs",
        )
        if self.log:
            self.log.check_size(given, answers=len(prompts) * (body.n or 1))
        sampling: dict[str, Any] = {"temperature": self.options.sampling.temperature} | given
        prompt_ids = [prompt.ids for prompt in prompts]
        requests = self.method.requests(prompt_ids, raw=body.is_raw, **sampling)
        seeds = SampleSeeds(secrets.randbits(SEED_BITS) if body.seed is None else body.seed)
        job = Job(body, prompts, send, arrived_at)
        private_salt = secrets.token_hex()  # Under it, a job's answers share only with each other.
        for prompt, request in zip(prompts, requests, strict=True):
            request = replace(
                request,
                ignore_eos=bool(body.ignore_eos),
                tools=body.callable_tools,
                trace=body.trace,
                speculates=body.speculate and not scores_prompt,
                cache_salt=body.cache_salt or "",
                owner=_owner_of(body.cache_salt),
                logprobs=body.likeliest,
                scores_prompt=scores_prompt,
            )
            if self._is_private(body):
                earlier_text = self._exchanges.continued_by(body, prompt.asked, request, client)
                request = replace(
                    request, cache_salt=private_salt, earlier_text=earlier_text, is_private=True
                )
            for _ in range(body.n or 1):
                seed = seeds.next_for(prompt.ids)
                sample = replace(request, sampling=request.sampling.with_seed(seed))
                stream = TextStream(self.chat, self.method.drafter)
                job.choices.append(ServedAnswer(job, len(job.choices), prompt, sample, stream))
        if self.method.speculation:
            self.method.speculation.check(Sampler.of(job.choices[0].request.sampling))
        return job

    def job_ended(self, job: Job, client: str) -> None:
        """Let the client's next turn continue this job's exchanges."""
        if self._is_private(job.body):
            self._exchanges.add(job, client)

    def description(self) -> dict[str, Any]:
        """Return the model's entry in /v1/models. The page reads the fields after OpenAI's."""
        method, sampling = self.method, self.options.sampling
        entry = {"id": self.name, "object": "model", "created": 0, "owned_by": "eagle-tree"}
        return entry | {
            "root": method.models.target.name,  # A load generator finds the tokenizer by it.
            "max_model_len": self._context,
            "drafter": method.drafter,
            "colours": colours(method.drafter),
            "tree": method.policy and str(method.policy),
            "lossy": method.is_lossy,
            "learns": method.learns,
            "tau_history": self.metrics.history.points() if method.learns else None,
            "defaults": {
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "max_tokens": sampling.max_new_tokens,
            },
        }

    def _is_private(self, body: Body) -> bool:
        return not (body.cache_salt or self.options.share_prefixes)

    def _explain_what_learners_share(self) -> None:
        if self.options.share_prefixes:
            return
        log = logging.getLogger(__name__)
        if self.options.draft.adapt:
            log.warning(
                "the head of --adapt learns from every request that has no cache_salt, so its "
                "drafts may hint to one client what another was told"
            )
        if "memory" in self.method.drafter.split("+"):
            log.warning(
                "the memory drafter keeps only the answers of requests that have a cache_salt; "
                "if the clients trust each other, give --share-prefixes"
            )

    @property
    def _context(self) -> int:
        return self.method.models.stops.context_for(self.options.sampling)


def _owner_of(salt: str | None) -> str:
    """The log holds the owner, and must not give the salt away."""
    return hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest() if salt else ""
