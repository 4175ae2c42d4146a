"""Join drafters, a tree, a schedule and a rule into a decoding method, and make its engines."""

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
from eagle.core.forks import use_one_thread_if_forked
from eagle.core.policy import TreePolicy
from eagle.core.records import Request
from eagle.core.rule import AcceptRule, ChildSelection
from eagle.core.sampling import Sampler
from eagle.drafters.loader import DrafterLoader
from eagle.drafters.model import ModelDrafter
from eagle.engine.engine import Engine
from eagle.engine.proposer import Speculation, check_sound
from eagle.engine.stops import Stops
from eagle.engine.window import Window
from eagle.errors import require
from eagle.models.loaded import Models
from eagle.models.target import Target
from eagle.options import DraftOptions, SamplingOptions
from eagle.text.token_prompt import TokenPrompt
from eagle.tree.static import ChainTree

_WARM_UP_PROMPT = 80  # This many tokens also run the kernels for long inputs.
_WARM_UP_TOKENS = 8
_PREFIXES_PER_ROW = 2  # A row's last text is still there when its conversation asks again.


class Method:
    """One way to decode. The constructor checks the options, and `new_engine` loads the weights."""

    def __init__(self, models: Models, draft: DraftOptions, sampling: SamplingOptions) -> None:
        use_one_thread_if_forked()
        self.processors = models.processors(sampling.generation_config)
        sampling = self.processors.resolved(sampling)
        self.models, self.draft, self.sampling = models, draft, sampling
        self.rule, self.sampler = build_rule(sampling), Sampler.of(sampling)
        self._children: ChildSelection = "likeliest" if draft.greedy_draft else self.rule.children
        self.resolved = resolved_for(models, draft, sampling)
        self.loaders: list[DrafterLoader] = []
        self._tree = None if draft.drafter == "none" else self._open_drafters()
        models.stops.check_sampling(sampling, models.target.shape.vocab_size)
        self._prepared = self.processors.prepare(sampling, models.target.shape.vocab_size)

    def load(self) -> None:
        """Read the target's and the drafters' weights now, and not at the first engine."""
        _ = self.models.decoder, self.speculation

    def new_engine(self, max_rows: int | None = None, **settings: Any) -> Engine:
        """Return an idle engine. `settings` are further fields of `Engine`, such as `traces`."""
        models = self.models
        usual: dict[str, Any] = {
            "target": models.decoder,
            "speculation": self.speculation,
            "rule": self.rule,
            "stops": models.stops,
            "sampling": self.sampling,
            "processors": self.processors,
            "limits": replace(
                models.pool_limits, prefixes=max_rows and _PREFIXES_PER_ROW * max_rows
            ),
            "graphs": models.graphs,
            "lock": models.lock,
            "cores": models.cores.share if models.placement.device.type == "cpu" else nullcontext,
        }
        return Engine(max_rows=max_rows, **usual | settings)

    def request(
        self, prompt: Sequence[int], label: str = "the prompt", *, raw: bool = False, **changes: Any
    ) -> Request:
        """Return a checked request with this method's sampling, apart from `changes`.

        A `raw` prompt is a text or ids to continue. Any other prompt asks for a chat message.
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
        """Do what `request` does for several prompts, and convert their sampling only once."""
        vocab_size = self.models.target.shape.vocab_size
        sampling = replace(self.sampling, **changes)
        prepared = self.processors.prepare(sampling, vocab_size, self._prepared)
        requests = []
        for prompt in map(TokenPrompt.of, prompts):
            if sampling.json_schema and not raw:  # JSON must not start inside a thought or header.
                prompt = self.models.target.chat.at_content(prompt)
            request = Request.of(prompt, sampling, continues=raw, prepared=prepared)
            self.models.stops.check(request, vocab_size, label)
            requests.append(request)
        return requests

    def warm_up(self, prompt: Sequence[int]) -> None:
        """Load, compile and page in everything, so that none of that work lands in a timing."""
        # Without stops, an early end cannot leave the rounds cold.
        endless: dict[str, Any] = {
            "max_new_tokens": _WARM_UP_TOKENS,
            "stop": (),
            "stop_token_ids": (),
        }
        short_prompt = self.models.target.short_prompt(TokenPrompt.of(prompt), _WARM_UP_PROMPT)
        request = self.request(short_prompt, **endless)
        stops = Stops(self.models.stops.context_length)
        self.new_engine(stops=stops, learns="never").generate([request])

    @cached_property
    def policy(self) -> TreePolicy | None:
        """None is plain decoding. A transformers model is loaded here, to probe what it can run."""
        if self._tree is None:
            return None
        supported = {self.models.decoder.supports} if self.models.target.is_probed else set()
        if "plain" in supported:
            return None
        for loader in self.loaders:
            if loader.model and loader.model.is_probed:
                supported.add(cast(ModelDrafter, loader.drafter).decoder.supports)
                require(
                    "plain" not in supported,
                    f"{loader.model.name} cannot remove a token from its cache, so it cannot draft",
                )
        tree = ChainTree(self._tree.chain_levels) if "chain" in supported else self._tree
        return with_schedule(tree, self.draft)

    @cached_property
    def speculation(self) -> Speculation | None:
        if self.policy is None:
            return None
        learners = [loader.learner for loader in self.loaders if loader.learns]
        drafters = {each.name: each.drafter for each in self.loaders if not each.learns}
        drafters |= {each.name: own for each in learners if (own := each.in_use.drafter)}
        require(
            len({tuple(each.taps) for each in drafters.values() if each.taps}) < 2,
            f"the drafters of --drafter {self.draft.drafter} read different taps",
        )
        drafting = drafters, self.policy, self._children, self.rule.reads_q
        return Speculation(*drafting, learners, window=self.window).latest()

    @property
    def window(self) -> Window | None:
        """A fixed tree's rounds stay as they are, unless a window is asked for."""
        head = next((each for each in self.loaders if each.trained_length), None)
        most = self.draft.head_window
        if head and most is None and self.policy and self.policy.follows_timings:
            most = head.trained_length
        return Window(head.name, most) if head and most else None

    @property
    def sampling_record(self) -> dict[str, Any]:
        """The sampling, the stops and the checkpoint's processors, as a file records them."""
        return asdict(self.sampling) | {"own_processors": dict(self.processors.own) or None}

    @property
    def is_stale(self) -> bool:
        """Whether a drafter's files have been rewritten since this method was made."""
        return any(loader.is_stale for loader in self.loaders)

    @property
    def draft_model(self) -> Target | None:
        return next((loader.model for loader in self.loaders if loader.model), None)

    @property
    def drafter(self) -> str:
        """The drafters that really run, such as eagle+lookup."""
        return "+".join(loader.name for loader in self.loaders) if self.policy else "none"

    @property
    def learns(self) -> bool:
        return any(loader.learns for loader in self.loaders) and bool(self.policy)

    @property
    def is_lossy(self) -> bool:
        return bool(self.policy) and not (self.rule.lossless or self.rule.is_exact(self.sampler))

    @property
    def label(self) -> str:
        """A name such as eagle-chain, or model-chain-adaptive-typical-lossy."""
        if self.policy is None:
            return "baseline"
        parts = [self.drafter, self.policy.shape.kind]
        if self.draft.schedule != "fixed":
            parts.append(self.draft.schedule)
        if self.sampling.accept != "exact":
            parts.append(self.sampling.accept)
        label = "-".join(map(registry.short_name, parts + ["learning"] * self.learns))
        return f"{label}-lossy" if self.is_lossy else label

    @property
    def name(self) -> str:
        return f"{Path(self.models.target.name).resolve().name}-{self.label}"

    def _open_drafters(self) -> TreePolicy:
        """Set `loaders`, and return the tree that they can fill."""
        models, draft = self.models, self.resolved
        tree = build_tree(models, draft)
        self.loaders = open_drafters(models, draft)
        check_sound(tree, len(self.loaders), self._children, self.sampler)
        require(
            not self.rule.reads_q or not (len(self.loaders) > 1 or tree.follows_timings),
            f"--accept {self.sampling.accept} reads q, so it needs one drafter and a fixed tree",
        )
        levels = max(loader.levels for loader in self.loaders)
        if tree.levels > levels and not tree.follows_timings:
            message = "this head drafts %d levels at most, so the tree's %d are cut"
            logging.getLogger(__name__).warning(message, levels, tree.levels)
        tree = tree.limited_to(levels)
        tokens = max(loader.vocab_size for loader in self.loaders)
        require(
            (tree.width or 1) <= tokens,
            f"the tree needs {tree.width} children of a node, but the drafter has only {tokens} "
            "tokens; lower --width",
        )
        with_schedule(tree, draft)  # A broken schedule is refused before any weights load.
        return tree


def resolved_for(models: Models, draft: DraftOptions, sampling: SamplingOptions) -> DraftOptions:
    rule = build_rule(sampling)
    is_exact = rule.is_exact(Sampler.of(sampling)) and not rule.reads_q
    return resolve(draft, is_exact=is_exact, has_graphs=bool(models.graphs))


def build_rule(options: SamplingOptions) -> AcceptRule:
    name = options.accept
    settings = {key: getattr(options, key) for key in ("posterior_threshold", "posterior_alpha")}
    rule = registry.build("accept", name, AcceptRule, **settings)
    return rule if registry.is_built_in("accept", name) else CheckedRule(name, rule)
