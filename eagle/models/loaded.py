"""A target on its device, with everything that the methods which run on it share."""

import logging
import platform
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from eagle.core.pages import ModelPages, with_spare_room
from eagle.core.records import Request
from eagle.core.step_downs import StepDown, StepDowns
from eagle.core.threads import Cores
from eagle.engine.graphs import Graphs, graphs_on
from eagle.engine.pool import PoolLimits
from eagle.engine.stops import Stops
from eagle.errors import some_of
from eagle.logits.grammar import Grammars
from eagle.logits.processors import Processors
from eagle.migrations import began_with_raw_logits
from eagle.models.answer_reading import detokenized
from eagle.models.devices import (
    bytes_per_token,
    default_cache_tokens,
    find_device,
    lacks_cpu_kernels,
    place,
)
from eagle.models.generation_config import OF_THE_FORMAT, read_processors, warn_of_unapplied
from eagle.models.opening import open_target
from eagle.models.target import AnyDecoder, OutputLayer, Target
from eagle.nn.linear import rounded_linear
from eagle.nn.weights import Placement, packed
from eagle.options import Precision, SamplingOptions, TargetOptions
from eagle.text.chat_templates import given_template
from eagle.tree.auto.costs import Costs
from eagle.utils.files import cache_folder
from eagle.version import __version__


class Models:
    """The weights load at their first use, and only once."""

    def __init__(
        self,
        options: TargetOptions,
        *,
        fallback_template: str | None = None,
        target: Target | None = None,  # It replaces the target that `options` name.
        only: Callable[[str], bool] | None = None,  # As in `open_target`.
    ) -> None:
        find_device(options.device)  # A wrong device is refused before anything is downloaded.
        template = given_template(options.chat_template)
        self.options, self.cores = options, Cores(options.threads)
        self.target = target or open_target(options, template, fallback_template, only)
        warn_of_unapplied(self.target.generation_config, self.target.name)
        self.placement = place(self.target, options)
        self.lock = threading.RLock()  # Engines share the models, so their steps take turns.
        # A drafter stays loaded for as long as some method holds its loader.
        self.drafter_loaders = WeakValueDictionary[Hashable, Any]()
        # Whatever loads a drafter adds that drafter's steps down, so that they are recorded.
        self.drafter_step_downs: list[StepDown] = []
        self._kernel_step_downs = StepDowns(self.target.name)
        self._drafter_caches = WeakKeyDictionary[ModelPages, int]()  # The bytes for each token.

    @cached_property
    def decoder(self) -> AnyDecoder:
        if self.target.is_tuned and lacks_cpu_kernels(self.placement):
            self._kernel_step_downs.add("the compiled kernels", "numba does not work here")
        return self.target.load(self.placement)

    @property
    def identity(self) -> dict[str, str]:
        """Return what decides the target's features. A resumed run must have the same."""
        target = self.target
        return {
            "target": target.fingerprint,
            **target.identity,
            "quantize": self.placement.precision,
        }

    @cached_property
    def graphs(self) -> Graphs | None:
        wanted = self.placement.graphs and (not self.target.is_probed or self.decoder.capturable)
        return graphs_on(self.placement.device) if wanted else None

    @property
    def step_downs(self) -> list[StepDown]:
        """Return every step down so far: the target's, its drafters' and those of the graphs."""
        steps = [*self.decoder.step_downs, *self._kernel_step_downs, *self.drafter_step_downs]
        if self.graphs:
            steps += self.graphs.step_downs
        return list(dict.fromkeys(steps))

    @cached_property
    def stops(self) -> Stops:
        target = self.target
        text_of = (lambda each: detokenized(target.chat, each)) if target.has_tokenizer else None
        context = target.shape.rope.positions
        return Stops(
            context, target.eos_token_ids, text_of, self.options.cache_tokens, self._turn_ends_of
        )

    def _turn_ends_of(self, request: Request) -> frozenset[int]:
        """A raw text that is not in the chat template ends only at EOS, as in transformers."""
        ends = self.target.turn_end_ids
        if not ends or not request.continues or request.sampling.json_schema:
            return ends
        return ends if self.target.chat.ends_as_a_prompt(request.prompt) else frozenset()

    def processors(self, generation_config: str) -> Processors:
        """`generation_config` is the value of --generation-config."""
        target = self.target
        config, vocab_size = dict(target.generation_config), target.shape.vocab_size
        always = {key: config.pop(key, None) for key in OF_THE_FORMAT if target.needs_inputs}
        return Processors(
            own=read_processors(
                config if generation_config == "auto" else {}, vocab_size, target.name
            ),
            of_format=read_processors(always, vocab_size, target.name),
            eos_token_ids=target.eos_token_ids,
            encode=self._encode if target.has_tokenizer else None,
            grammars=self._grammars if target.has_tokenizer else None,
        )

    def as_begun(self, sampling: SamplingOptions, *files: Path) -> SamplingOptions:
        """A run that began before the checkpoint's processors applied goes on without them."""
        applies = self.processors(sampling.generation_config).own
        if applies and (old := next(filter(began_with_raw_logits, files), None)):
            message = "%s began without the checkpoint's %s, so adding to it leaves that out"
            logging.getLogger(__name__).warning(message, old, some_of(applies))
            return replace(sampling, generation_config="none")
        return sampling

    def add_drafter_cache(self, pages: ModelPages | None, token_bytes: int) -> None:
        """Count a drafter's cache in the pool's size, for as long as the drafter keeps it."""
        if pages is not None:
            self._drafter_caches[pages] = token_bytes
            vars(self).pop("pool_limits", None)

    @cached_property
    def pool_limits(self) -> PoolLimits:
        """Size the pool by what the loaded models really cache, and hold their stores to it."""
        decoder = self.decoder
        given = self.options.cache_tokens
        tokens = given or default_cache_tokens(
            cache_bytes=bytes_per_token(decoder) + sum(self._drafter_caches.values()),
            feature_bytes=self.target.shape.hidden_size * self.placement.dtype.itemsize,
            device=decoder.device,
        )
        for pages in filter(None, [decoder.pages, *self._drafter_caches]):
            pages.pool_tokens = tokens
        # A GPU's store grows with its tokens, unless the pool's size is given.
        starts_whole = given or decoder.device.type == "cpu"
        return PoolLimits(tokens, reserved=with_spare_room(tokens) if starts_whole else 0)

    def _encode(self, text: str) -> list[int]:
        return self.target.chat.encode(text)

    @cached_property
    def _grammars(self) -> Grammars:
        target = self.target
        ends = target.eos_token_ids | target.turn_end_ids
        return Grammars(lambda: target.chat.tokenizer, ends, target.shape.vocab_size)

    @cached_property
    def costs(self) -> Costs:
        """The measured costs are kept on disk if the target has a fingerprint."""
        device, fingerprint = self.placement.device, self.target.fingerprint
        machine = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.node()
        versions = __version__, str(torch.__version__), torch.get_num_threads()
        setting = repr((fingerprint, self.target.backend, self.placement, machine, versions))
        return Costs(setting, cache_folder() / "costs" if fingerprint else None)

    @property
    def draft_placement(self) -> Placement:
        """A drafter is never split. It runs on the device where the target takes its input."""
        return replace(
            self.placement, device=self.decoder.device, device_map=None, precision="none"
        )

    @torch.no_grad()
    def embeddings(self) -> Tensor:
        return self.target.embeddings(lambda: self.decoder)

    def output_layer(self) -> OutputLayer:
        return self.target.output_layer(lambda: self.decoder)

    def lm_head(self) -> Tensor:
        """Return the output layer's weight [vocab, hidden] on the CPU."""
        return self.output_layer().weight.cpu()

    def draft_lm_head(
        self, ids: Tensor | None, precision: Precision | None = None
    ) -> Callable[[Tensor], Tensor]:
        """Return the target's output layer for the tokens `ids`, or for all tokens.

        A layer for only some tokens is a copy. Without a `precision`, a CPU rounds each of its rows
        to eight bits.
        """
        placement = replace(self.draft_placement, precision=precision or "none")
        is_whole = ids is None or len(ids) == self.target.shape.vocab_size
        if is_whole and placement.precision in ("none", self.placement.precision):
            return self.decoder.logits
        rows = self.lm_head()[slice(None) if is_whole else ids].to(placement.device)
        if precision is None:
            return rounded_linear(rows.to(placement.dtype), placement.kernels)
        return packed(rows, None, placement)
