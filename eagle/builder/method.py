"""Join drafters, a tree, a schedule and a rule into a decoding method, and make its engines.

The *tree policy* decides which drafted tokens become nodes of the tree. The *schedule* adjusts the
tree's depth from round to round. The acceptance *rule* decides which drafted tokens are kept.
"""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from eagle import registry
from eagle.acceptance.checked import CheckedRule
from eagle.builder.drafters import open_drafters
from eagle.builder.resolve import resolve
from eagle.builder.trees import build_tree, with_schedule
from eagle.core.drafter import Drafter
from eagle.core.forks import use_one_thread_if_forked
from eagle.core.policy import TreePolicy
from eagle.core.records import Request
from eagle.core.rule import AcceptRule, ChildSelection
from eagle.core.sampling import Sampler
from eagle.core.target import IMAGES_NEED_TUNED_PATH
from eagle.drafters.loader import DrafterLoader
from eagle.drafters.model import ModelDrafter
from eagle.engine.engine import Engine
from eagle.engine.proposer import Speculation, check_sound
from eagle.engine.stops import Stops
from eagle.engine.window import Window
from eagle.errors import BadImage, require
from eagle.models.loaded import Models
from eagle.models.target import Target
from eagle.options import DraftOptions, SamplingOptions
from eagle.text.token_prompt import TokenPrompt
from eagle.tree.static import ChainTree
from eagle.utils.progress import stage

WARM_UP_PROMPT_TOKENS = 80  # This is long enough to warm up the kernels for long inputs too.
_WARM_UP_NEW_TOKENS = 8
# An engine caches this many prefixes for each row of its batch. That is enough to keep a
# conversation's last turn cached until its next turn arrives.
_PREFIXES_PER_ROW = 2

_log = logging.getLogger(__name__)


class Method:
    """One way to decode: a target with its drafters, a tree policy, a rule and a default sampling.

    The constructor checks the options, and reads no weights. The weights load when the first engine
    is made, or when `load` is called.
    """

    def __init__(self, models: Models, draft: DraftOptions, sampling: SamplingOptions) -> None:
        use_one_thread_if_forked()
        self.models = models
        self.draft = draft
        self.processors = models.processors(sampling.generation_config)
        # Sampling options that the user left unset take their values from the target's checkpoint.
        self.sampling = self.processors.resolved(sampling)
        self.rule = build_rule(self.sampling)
        self.sampler = Sampler.of(self.sampling)
        self._child_selection: ChildSelection = (
            "likeliest" if draft.greedy_draft else self.rule.children
        )

        draft_with_defaults = resolved_for(models, draft, self.sampling)
        self.loaders: list[DrafterLoader] = []
        self._tree: TreePolicy | None = None  # The `policy` property adds the schedule to this.
        if draft.drafter != "none":
            tree = build_tree(models, draft_with_defaults)
            self.loaders = open_drafters(models, draft_with_defaults)
            self._check_rule(tree)
            self._tree = self._fit_to_drafters(tree)
            # The result is discarded. The call only rejects a bad --schedule before weights load.
            with_schedule(self._tree, draft)

        vocab_size = models.target.vocab_size
        models.stops.check_sampling(self.sampling, vocab_size)
        # Logit biases, banned words and a JSON schema are compiled once, and reused by requests.
        self._compiled_constraints = self.processors.prepare(self.sampling, vocab_size)

    def load(self) -> None:
        """Read the target's and the drafters' weights now, and not at the first engine."""
        # Both are cached properties, which load the weights when they are first read.
        _ = self.models.decoder
        _ = self.speculation

    def new_engine(self, max_rows: int | None = None, **settings: Any) -> Engine:
        """Return a new engine. `settings` sets further fields of `Engine`, such as `traces`."""
        # The drafters must load first, because their caches count when `pool_limits` is computed.
        self.load()
        models = self.models
        max_prefixes = None if max_rows is None else _PREFIXES_PER_ROW * max_rows
        # The engine runs each step inside this context. On a CPU, the context limits torch's
        # threads to the cores that other processes leave free.
        limit_threads = models.cores.share if models.hardware.shares_host_cores else nullcontext
        defaults: dict[str, Any] = {
            "target": models.decoder,
            "speculation": self.speculation,
            "rule": self.rule,
            "stops": models.stops,
            "sampling": self.sampling,
            "processors": self.processors,
            "limits": replace(models.pool_limits, prefixes=max_prefixes),
            "graphs": models.graphs,
            "lock": models.lock,
            "cores": limit_threads,
        }
        return Engine(max_rows=max_rows, **(defaults | settings))

    def request(
        self, prompt: Sequence[int], label: str = "the prompt", *, raw: bool = False, **changes: Any
    ) -> Request:
        """Return a checked request. `changes` override fields of this method's sampling options.

        The answer to a `raw` prompt continues its text. The answer to any other prompt is a chat
        message. `label` names the prompt in an error.
        """
        return self.requests([prompt], label, raw=raw, **changes)[0]

    def requests(
        self,
        prompts: Sequence[Sequence[int]],
        label: str = "the prompt",
        *,
        raw: bool = False,
        **changes: Any,
    ) -> list[Request]:
        """Return a checked request for each prompt. `changes` override the sampling options.

        The answer to a `raw` prompt continues its text, and is not a chat message. `label` names
        the prompts in an error.
        """
        vocab_size = self.models.target.vocab_size
        sampling = replace(self.sampling, **changes)
        # Logit biases, banned words and a JSON schema are compiled again only if they have changed.
        prepared = self.processors.prepare(sampling, vocab_size, earlier=self._compiled_constraints)

        requests = []
        for prompt in map(TokenPrompt.of, prompts):
            if sampling.json_schema and not raw:
                # The chat template may end the prompt inside a reasoning block or a message's
                # header. The JSON belongs in the message's content, so the prompt is extended to
                # where the content starts.
                prompt = self.models.target.chat.with_thought_skipped(prompt)
            request = Request.of(prompt, sampling, continues=raw, prepared=prepared)
            self.models.stops.check(request, vocab_size, label)
            if request.images:
                require(self.models.decoder.reads_images, IMAGES_NEED_TUNED_PATH, BadImage)
            requests.append(request)
        return requests

    def warm_up(self, prompt: Sequence[int]) -> None:
        """Decode a few tokens, so that no later timing includes loading, compiling or paging in."""
        # All stop conditions are turned off, even EOS. Otherwise the answer could end at its first
        # token, before any round has run.
        short_prompt = self.models.target.short_prompt(
            TokenPrompt.of(prompt), WARM_UP_PROMPT_TOKENS
        )
        request = self.request(
            short_prompt, max_new_tokens=_WARM_UP_NEW_TOKENS, stop=(), stop_token_ids=()
        )
        engine = self.new_engine(stops=Stops(self.models.stops.context_length), learns="never")
        with stage("warming up"):
            engine.generate([request])

    @cached_property
    def policy(self) -> TreePolicy | None:
        """The tree policy with its schedule, or None for plain decoding.

        Some models that run on transformers' own code can verify only a chain, or no draft at all.
        The only way to find out is to load and test the model. So reading this property loads such
        a model, and reduces the tree to what the model supports.
        """
        if self._tree is None:
            return None

        needs_chain = False
        if self.models.target.is_probed:
            if self.models.decoder.supports == "plain":
                return None
            needs_chain = self.models.decoder.supports == "chain"
        for loader in self.loaders:
            if loader.model and loader.model.is_probed:
                supports = cast(ModelDrafter, loader.drafter).decoder.supports
                require(
                    supports != "plain",
                    f"{loader.model.name} cannot remove a token from its cache, so it cannot draft",
                )
                if supports == "chain":
                    needs_chain = True

        tree = ChainTree(self._tree.chain_levels) if needs_chain else self._tree
        return with_schedule(tree, self.draft)

    @cached_property
    def speculation(self) -> Speculation | None:
        """The loaded drafters with their tree policy, or None for plain decoding."""
        if self.policy is None:
            return None

        with stage(f"loading the drafter ({self.drafter})"):
            learners = [loader.learner for loader in self.loaders if loader.learns]
            drafters: dict[str, Drafter] = {
                loader.name: loader.drafter for loader in self.loaders if not loader.learns
            }
        for learner in learners:
            learned_drafter = learner.in_use.drafter
            if learned_drafter:
                drafters[learner.name] = learned_drafter

        distinct_taps = {tuple(drafter.taps) for drafter in drafters.values() if drafter.taps}
        require(
            len(distinct_taps) < 2,
            f"the drafters of --drafter {self.draft.drafter} read different taps",
        )
        speculation = Speculation(
            drafters=drafters,
            policy=self.policy,
            children=self._child_selection,
            keeps_q=self.rule.reads_q,
            learners=learners,
            window=self.window,
        )
        # A drafter that learns gets new versions. `latest` switches to the newest one.
        return speculation.latest()

    @property
    def window(self) -> Window | None:
        """The limit on how much of the text the head reads, or None if there is no limit.

        --head-window sets the limit. Without that option, `--tree auto` limits the head to the text
        length that it was trained on, which keeps acceptance up in long texts. A fixed tree gets no
        default limit, so that a run with a fixed tree measures how well the head drafts from the
        whole text.
        """
        # Only a head with attention has a `trained_length`.
        head = next((loader for loader in self.loaders if loader.trained_length), None)
        if head is None:
            return None
        max_tokens = self.draft.head_window
        is_automatic_tree = self.policy and self.policy.follows_timings
        if max_tokens is None and is_automatic_tree:
            max_tokens = head.trained_length
        return Window(head.name, max_tokens) if max_tokens else None

    @property
    def sampling_record(self) -> dict[str, Any]:
        """The sampling options and the checkpoint's logits processors, as a file records them."""
        checkpoint_processors = dict(self.processors.settings) if self.processors.settings else None
        return asdict(self.sampling) | {"own_processors": checkpoint_processors}

    @property
    def is_stale(self) -> bool:
        """Whether a drafter's files have been rewritten since this method was made."""
        return any(loader.is_stale for loader in self.loaders)

    @property
    def draft_model(self) -> Target | None:
        """The small language model that drafts, if one of the drafters is such a model."""
        return next((loader.model for loader in self.loaders if loader.model), None)

    @property
    def drafter(self) -> str:
        """The names of the drafters that really run, such as `eagle+lookup`, or else `none`."""
        if self.policy is None:
            return "none"
        return "+".join(loader.name for loader in self.loaders)

    @property
    def learns(self) -> bool:
        """Whether a drafter learns from finished answers, so that later drafts depend on them."""
        # `policy` is None for plain decoding, in which no drafter runs.
        return any(loader.learns for loader in self.loaders) and self.policy is not None

    @property
    def is_lossy(self) -> bool:
        """Whether this method's answers may not follow the target's distribution."""
        if self.policy is None:
            return False
        return not (self.rule.lossless or self.rule.is_exact(self.sampler))

    @property
    def label(self) -> str:
        """A short name for the method, such as `eagle-chain` or `model-chain-typical-lossy`."""
        if self.policy is None:
            return "baseline"
        parts = [self.drafter, self.policy.shape.kind]
        if self.draft.schedule != "fixed":
            parts.append(self.draft.schedule)
        if self.sampling.accept != "exact":
            parts.append(self.sampling.accept)
        if self.learns:
            parts.append("learning")
        if self.is_lossy:
            parts.append("lossy")
        return "-".join(registry.short_name(part) for part in parts)

    @property
    def name(self) -> str:
        """The target's name joined to the method's label. It is the default name of a run."""
        target_name = Path(self.models.target.name).resolve().name
        return f"{target_name}-{self.label}"

    def _check_rule(self, tree: TreePolicy) -> None:
        """Refuse an acceptance rule that would be wrong with this tree and these drafters."""
        num_drafters = len(self.loaders)
        check_sound(tree, num_drafters, self._child_selection, self.sampler)
        if self.rule.reads_q:  # q is the drafter's distribution, in the papers' notation.
            is_fixed_tree = not tree.follows_timings
            require(
                num_drafters == 1 and is_fixed_tree,
                f"--accept {self.sampling.accept} reads q, so it needs one drafter and a fixed "
                "tree",
            )

    def _fit_to_drafters(self, tree: TreePolicy) -> TreePolicy:
        """Cut `tree` to the levels that the drafters can draft, and refuse one that is too wide."""
        max_levels = max(loader.levels for loader in self.loaders)
        # A tree that sizes itself from measured times treats `levels` only as an upper limit, so
        # cutting it needs no warning.
        if tree.levels > max_levels and not tree.follows_timings:
            _log.warning(
                "this head drafts %d levels at most, so the tree's %d are cut",
                max_levels,
                tree.levels,
            )
        tree = tree.limited_to(max_levels)

        draft_vocab_size = max(loader.vocab_size for loader in self.loaders)
        require(
            tree.width is None or tree.width <= draft_vocab_size,
            f"the tree needs {tree.width} children of a node, but the drafter has only "
            f"{draft_vocab_size} tokens; lower --width",
        )
        return tree


def resolved_for(models: Models, draft: DraftOptions, sampling: SamplingOptions) -> DraftOptions:
    """Fill in the defaults of `draft`, which depend on the acceptance rule and on the target."""
    rule = build_rule(sampling)
    # Only an exact rule gets the automatic tree by default. A rule that reads the drafter's
    # distribution (q) needs a fixed tree, so here it never counts as exact.
    is_exact = rule.is_exact(Sampler.of(sampling)) and not rule.reads_q
    # That tree also follows measured times, and a hosted target's rounds have none.
    is_exact = is_exact and not models.is_hosted
    return resolve(draft, is_exact=is_exact, has_graphs=bool(models.graphs))


def build_rule(options: SamplingOptions) -> AcceptRule:
    """Build the rule that --accept names. A plug-in is wrapped, so that its results are checked."""
    name = options.accept
    rule = registry.build(
        "accept",
        name,
        AcceptRule,
        posterior_threshold=options.posterior_threshold,
        posterior_alpha=options.posterior_alpha,
    )
    return rule if registry.is_built_in("accept", name) else CheckedRule(name, rule)
