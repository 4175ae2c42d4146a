"""The one place that turns options into an engine. It checks all it can before loading weights."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from eagle._devices import find_device, place
from eagle._errors import require
from eagle._options import DEFAULT_TARGET, DraftOptions, SamplingOptions, TargetOptions
from eagle.acceptance._exact import accept_exact
from eagle.core._protocols import TreePolicy
from eagle.core._records import Request
from eagle.core._sampling import Sampler
from eagle.decoders._llama import LlamaDecoder
from eagle.decoders._target import Target
from eagle.decoders._templates import read_template
from eagle.drafters._eagle import DraftModel, EagleDrafter
from eagle.engine._loop import Engine
from eagle.engine._stopping import Stops
from eagle.heads._storage import BUNDLED_HEAD, StoredHead, bundled_target_fingerprint
from eagle.nn._linear import FEW_TOKENS, frozen_linear
from eagle.policies._dynamic import DynamicTree
from eagle.policies._shapes import TreeShape, resolve_shape
from eagle.policies._static import StaticTree

_ACCEPT_RULES = {"exact": accept_exact}
_WARM_UP_PROMPT = 80  # tokens: enough to take the path of a long block too


class Models:
    """A target and its heads. Weights load on first use, once for any number of methods."""

    def __init__(
        self,
        options: TargetOptions,
        kernels: tuple[str, ...] = FEW_TOKENS,
        *,
        fallback_template: str | None = None,
    ) -> None:
        find_device(options.device)  # before a download
        template = read_template(options.chat_template) if options.chat_template else None
        self.target = Target(options.base_model_path, template, fallback_template)
        self.placement = place(self.target, options, kernels)
        self._drafts: dict[object, DraftModel] = {}

    @cached_property
    def decoder(self) -> LlamaDecoder:
        return self.target.load(self.placement)

    def open_head(self, name: str | None, taps: Sequence[int] = ()) -> StoredHead:
        if name is None:
            require(
                self.target.fingerprint == bundled_target_fingerprint(),
                f"the bundled head fits only {DEFAULT_TARGET}; for {self.target.name} give "
                "--ea-model-path, train a head with `eagle train`, or use --drafter none",
            )
        head = StoredHead(str(BUNDLED_HEAD) if name is None else name, self.target.shape, taps)
        if head.target_fingerprint not in (None, self.target.fingerprint):
            logging.getLogger(__name__).warning(
                "%s was trained on other weights than %s: the output stays exact, "
                "but acceptance may be low",
                *(name, self.target.name),
            )
        return head

    def draft_model(self, head: StoredHead) -> DraftModel:
        """The latest head stays loaded. Training rewrites a folder, so its name is no key."""
        key = (head.name, head.fingerprint(), head.config.taps)
        if key not in self._drafts:
            self._drafts = {key: self._load_draft_model(head)}
        return self._drafts[key]

    def _load_draft_model(self, head: StoredHead) -> DraftModel:
        device, dtype = self.placement.device, self.placement.dtype
        embed, logits = self.decoder.embed, self.decoder.logits
        if (embeddings := head.embeddings()) is not None:
            embed = partial(_look_up, embeddings.to(device), dtype)
        module, vocabulary = head.load(self.placement), head.vocabulary
        if module.lm_head is not None:
            logits = module.lm_head
        elif vocabulary is not None:
            rows = self.target.lm_head()[vocabulary].to(device, dtype)
            logits = frozen_linear(rows, None, self.placement.kernels)
        if vocabulary is None:
            vocabulary = torch.arange(self.target.shape.vocab_size)
        taps = head.config.taps_in(self.target.shape)
        return DraftModel(module, taps, embed, logits, vocabulary.to(device), dtype)


class Method:
    """One way to decode. Making it checks the options; `engine` loads the weights."""

    def __init__(self, models: Models, draft: DraftOptions, sampling: SamplingOptions) -> None:
        self.models, self.draft, self.sampling = models, draft, sampling
        self.shape = resolve_shape(draft, models.placement.device.type)
        self.head = models.open_head(draft.ea_model_path, draft.taps) if self.shape else None
        if self.shape and self.head:
            size = self.head.config.draft_vocab_size
            require(
                self.shape.width <= size,
                f"the tree needs {self.shape.width} children of a node, but the head drafts "
                f"only {size} tokens; lower --width",
            )
        self.sampler, self.stops = sampler_and_stops(models.target, sampling)

    @cached_property
    def engine(self) -> Engine:
        drafter = None
        if self.shape and self.head:
            drafter = EagleDrafter(self.models.draft_model(self.head), _policy(self.shape))
        accept = _ACCEPT_RULES[self.sampling.accept]
        return Engine(self.models.decoder, drafter, accept, self.sampler, self.stops)

    def warm_up(self, prompt: list[int]) -> None:
        """Load, compile and page in everything, so that none of it lands in a timing."""
        stops = Stops(self.stops.context_length)  # an early EOS would leave the rounds cold
        replace(self.engine, stops=stops).generate([Request(prompt[-_WARM_UP_PROMPT:], 8)])

    @property
    def name(self) -> str:
        """Such as SmolLM2-135M-Instruct-eagle-chain."""
        method = f"{self.draft.drafter}-{self.shape.kind}" if self.shape else "baseline"
        return f"{Path(self.models.target.name).resolve().name}-{method}"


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


def _look_up(table: Tensor, dtype: torch.dtype, tokens: Tensor) -> Tensor:
    return table[tokens].to(dtype)
