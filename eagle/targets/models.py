"""A target on its device, with everything that the methods which run on it share."""

import platform
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from eagle.engine.graphs import Graphs, graphs_on
from eagle.engine.stops import Stops
from eagle.nn.linear import rounded_linear
from eagle.nn.weights import Placement, packed
from eagle.options import Precision, TargetOptions
from eagle.targets.chat_templates import read_template
from eagle.targets.devices import find_device, place
from eagle.targets.hf.decoder import HfDecoder
from eagle.targets.opening import open_target
from eagle.targets.target import AnyDecoder, Target
from eagle.targets.text import detokenized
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
    ) -> None:
        find_device(options.device)  # A wrong device is refused before anything is downloaded.
        template = read_template(options.chat_template) if options.chat_template else None
        self.options = options
        self.target = target or open_target(options, template, fallback_template)
        self.target.warn_of_settings()
        self.placement = place(self.target, options)
        self.lock = threading.RLock()  # Engines share the models, so their steps take turns.
        # A drafter stays loaded for as long as some method holds its loader.
        self.drafter_loaders = WeakValueDictionary[Hashable, Any]()

    @cached_property
    def decoder(self) -> AnyDecoder:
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
        return graphs_on(self.placement.device) if self.placement.graphs else None

    @cached_property
    def stops(self) -> Stops:
        target = self.target
        # The tokenizer loads only when a stop string first needs it.
        text_of = (lambda each: detokenized(target.chat, each)) if target.has_tokenizer else None
        return Stops(target.shape.rope.positions, target.eos_token_ids, text_of)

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

    @property
    def hf_decoder(self) -> HfDecoder | None:
        """The loaded decoder if transformers runs the target. The native one is not loaded."""
        decoder = None if self.target.backend == "fast" else self.decoder
        return decoder if isinstance(decoder, HfDecoder) else None

    @torch.no_grad()
    def embeddings(self) -> Tensor:
        """Return the embeddings [vocab, hidden] on the CPU, as the first layer receives them."""
        if decoder := self.hf_decoder:
            return decoder.embed(torch.arange(self.target.shape.vocab_size)).cpu()
        return self.target.embeddings()

    def lm_head(self) -> Tensor:
        """Return the output layer's weight [vocab, hidden] on the CPU."""
        decoder = self.hf_decoder
        return decoder.output_weight.cpu() if decoder else self.target.lm_head()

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
