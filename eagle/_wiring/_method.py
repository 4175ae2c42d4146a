"""A drafter, a tree, a schedule and a rule, joined. Pairs that make no sense are refused."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from eagle._errors import require
from eagle._options import DraftOptions, SamplingOptions
from eagle._wiring._models import Models
from eagle._wiring._sources import open_source
from eagle.acceptance._rules import RULES
from eagle.core._drafter import Drafter
from eagle.core._protocols import TreePolicy
from eagle.core._records import Request
from eagle.core._sampling import Picking, Sampler
from eagle.decoders._target import Target
from eagle.drafters._model import ModelDrafter
from eagle.engine._loop import Engine
from eagle.engine._speculation import Speculation
from eagle.engine._stopping import Stops
from eagle.policies._dynamic import DynamicTree
from eagle.policies._shapes import TreeShape, resolve_shape
from eagle.policies._static import StaticTree
from eagle.schedules._schedules import SCHEDULES

_WARM_UP_PROMPT = 80  # tokens: enough to take the path of a long block too


class Method:
    """One way to decode. Making it checks the options; `engine` loads the weights."""

    def __init__(self, models: Models, draft: DraftOptions, sampling: SamplingOptions) -> None:
        self.models, self.draft, self.sampling = models, draft, sampling
        self._rule = RULES[sampling.accept]
        self._picking: Picking = "likeliest" if draft.greedy_draft else self._rule.picking
        sampled = self._picking == "sampled" and sampling.temperature > 0
        self._asked = resolve_shape(draft, models.placement.device.type, sampled=sampled)
        if self._asked and sampled:
            self._asked.check_sampled_children()
        self.source = open_source(models, draft) if self._asked else None
        if self._asked and self.source:
            self._asked = self._asked.within(self.source.levels)
            require(
                self._asked.width <= self.source.vocab_size,
                f"the tree needs {self._asked.width} children of a node, but the drafter has "
                f"only {self.source.vocab_size} tokens; lower --width",
            )
        self.sampler, self.stops = sampler_and_stops(models.target, sampling)

    @cached_property
    def shape(self) -> TreeShape | None:
        """None is plain decoding. A stock model is loaded for this, to probe what it can run."""
        if not (self._asked and self.source):
            return None
        reaches = set()
        if self.models.target.backend != "fast":
            reaches.add(self.models.decoder.reach)
        if "plain" in reaches:
            return None
        model = self.source.model
        if model and model.backend != "fast" and isinstance(self._drafter, ModelDrafter):
            reaches.add(self._drafter.decoder.reach)
            require(
                "plain" not in reaches,
                f"{model.name} cannot take back a token, so it cannot be a draft model",
            )
        return self._asked.as_chain() if "chain" in reaches else self._asked

    @property
    def is_lossy(self) -> bool:
        return bool(self.shape) and not (self._rule.lossless or self.sampler.is_greedy)

    @cached_property
    def engine(self) -> Engine:
        speculation = None
        if self.shape:
            make = SCHEDULES[self.draft.schedule]
            schedule = make and partial(make, self.shape.levels, self.draft.confidence_threshold)
            speculation = Speculation(self._drafter, _policy(self.shape), self._picking, schedule)
        accept = self._rule.make(self.sampling)
        return Engine(self.models.decoder, speculation, accept, self.sampler, self.stops)

    def warm_up(self, prompt: list[int]) -> None:
        """Load, compile and page in everything, so that none of it lands in a timing."""
        stops = Stops(self.stops.context_length)  # an early EOS would leave the rounds cold
        replace(self.engine, stops=stops).generate([Request(prompt[-_WARM_UP_PROMPT:], 8)])

    @property
    def label(self) -> str:
        """Such as eagle-chain, or model-chain-adaptive-typical-lossy."""
        if not (self.shape and self.source):
            return "baseline"
        parts = [self.source.kind.rpartition(":")[2], self.shape.kind]
        parts += [self.draft.schedule] * (self.draft.schedule != "fixed")
        parts += [self.sampling.accept] * (self.sampling.accept != "exact")
        return "-".join(parts + ["lossy"] * self.is_lossy)

    @property
    def name(self) -> str:
        return f"{Path(self.models.target.name).resolve().name}-{self.label}"

    @cached_property
    def _drafter(self) -> Drafter:
        assert self.source
        return self.source.load()


def sampler_and_stops(target: Target, options: SamplingOptions) -> tuple[Sampler, Stops]:
    vocab, longest = target.shape.vocab_size, target.shape.rope.positions
    for token in (*options.suppress_token_ids, *options.stop_token_ids):
        require(0 <= token < vocab, f"token id {token} is outside the vocabulary of {vocab}")
    require(len(set(options.suppress_token_ids)) < vocab, "--suppress-token-ids leaves no token")
    context = options.context_length or longest
    require(context <= longest, f"--context-length {context} is over the model's {longest}")
    decode = partial(target.chat.decode, keep_special=True) if options.stop else None
    return (
        Sampler(
            options.temperature, options.top_p, options.sample_top_k, options.suppress_token_ids
        ),
        Stops(context, target.eos_token_ids | {*options.stop_token_ids}, options.stop, decode),
    )


def _policy(shape: TreeShape) -> TreePolicy:
    if shape.paths:
        return StaticTree(shape.paths)
    return DynamicTree(
        shape.levels, shape.nodes, shape.width, shape.min_probability, shape.min_to_expand
    )
