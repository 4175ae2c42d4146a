"""One target on its device, with everything that the engines which run it share."""

import logging
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from eagle.backends.devices import find_device
from eagle.backends.hardware import Hardware
from eagle.backends.interface import Backend
from eagle.core.pages import ModelPages
from eagle.core.step_downs import StepDown, StepDowns
from eagle.core.threads import Cores
from eagle.engine.graphs import Graphs
from eagle.engine.pool import PoolLimits
from eagle.engine.stops import Stops
from eagle.errors import require, some_of
from eagle.logits.processors import Processors
from eagle.migrations import began_with_raw_logits
from eagle.models.answer_rules import AnswerRules
from eagle.models.decoder import LoadedDecoder, OutputLayer
from eagle.models.files import TargetFiles
from eagle.models.generation_config import warn_of_unapplied
from eagle.models.hosted.answers import ServerWriter
from eagle.models.hosted.host import Host
from eagle.models.hosted.target import HostedTarget
from eagle.models.live_weights import WeightSource, weights_of
from eagle.models.opening import open_target
from eagle.models.placement import Placement, place
from eagle.models.pool_size import size_pool
from eagle.models.target import Target
from eagle.nn.linear import PackedLinear
from eagle.nn.memory_checkpoint import MemoryCheckpoint
from eagle.options import HostOptions, Precision, SamplingOptions, TargetOptions
from eagle.text.chat_templates import given_template
from eagle.tree.auto.costs import Costs
from eagle.utils.files import cache_folder
from eagle.utils.progress import stage
from eagle.version import __version__

_log = logging.getLogger(__name__)


class Follower(Protocol):
    """Something that holds values which were derived from the target's weights."""

    def follow_target(self) -> None:
        """Derive those values again, because the weights have just been updated."""


class Models:
    """A target, its decoder, and the drafters that have been loaded beside it.

    Several engines may run on one `Models`, as when a benchmark compares methods. They then share
    the weights, the cache's memory and the CUDA graphs. The constructor only opens the target. The
    weights load when `decoder` is first read.
    """

    def __init__(
        self,
        options: TargetOptions,
        *,
        fallback_template: str | None = None,
        target: Target | None = None,
        only: Callable[[str], bool] | None = None,
        files: TargetFiles | None = None,
        host: HostOptions | None = None,
    ) -> None:
        """Open the target that `options` name, unless a `target` or its `files` are given.

        `fallback_template` is the chat template to use if the model has none. Give `only` if the
        model's layers will run elsewhere. It takes a tensor's name, and says whether that tensor is
        needed on this machine. If `host` names a server, that runs the layers.
        """
        find_device(options.device)  # A wrong device is refused before anything is downloaded.
        template = given_template(options.chat_template)
        self.options = options
        self.cores = Cores(options.threads)

        if target is None:
            target = open_target(options, template, fallback_template, only, files, host)
        self.target = target
        warn_of_unapplied(target.generation_config, target.name)
        self.placement = place(options, lambda: self.target.stored_dtype, is_tuned=target.is_tuned)
        # `--compile` works only on this package's Llama layers, which `--backend fast` selects.
        # With `--kernels plain`, `--compile` is ignored, so there is nothing to refuse.
        if options.compile and not self.backend.is_plain:
            require(target.uses_own_layers, "--compile needs --backend fast")

        self.lock = threading.RLock()  # Engines share the models, so their steps take turns.
        # The references are weak, so a drafter stays loaded only while some decoding method holds
        # its loader.
        self.drafter_loaders = WeakValueDictionary[Hashable, Any]()
        # Each `StepDown` names an optimization that a drafter has to run without. The code that
        # loads a drafter adds them here, so that `step_downs` reports them.
        self.drafter_step_downs: list[StepDown] = []
        self._kernel_fallbacks = StepDowns(target.name)
        # This holds the bytes that each drafter's cache takes for one token.
        self._drafter_caches = WeakKeyDictionary[ModelPages, int]()
        self._answer_rules = AnswerRules(target)
        # These are the drafters' copies of the output layer, each with the tokens that it scores.
        self._output_layer_copies = WeakKeyDictionary[PackedLinear, Tensor | None]()
        self.followers = WeakSet[Follower]()

    # The target and how it runs

    @property
    def backend(self) -> Backend:
        """The back end that runs the target and its drafters."""
        return self.placement.backend

    @property
    def hardware(self) -> Hardware:
        """The device that the options asked for."""
        return self.placement.hardware

    @cached_property
    def decoder(self) -> LoadedDecoder:
        """The target with its weights loaded."""
        # `is_tuned` says whether this kind of model can run on a back end's optimized kernels.
        may_use_compiled_kernels = self.target.is_tuned and self.placement.wants_to_fuse
        if may_use_compiled_kernels and not self.placement.can_fuse:
            # This logs a warning, and records the fallback to slower code.
            self._kernel_fallbacks.add(
                without="the compiled kernels", cause="numba does not work here"
            )
        with stage(f"loading {self.target.name}"):
            return self.target.load(self.placement)

    @property
    def is_hosted(self) -> bool:
        """Whether a server runs the target's layers."""
        return isinstance(self.target, HostedTarget)

    @cached_property
    def host(self) -> Host | None:
        """The server that runs the target's layers, if any. The first use contacts it."""
        if not isinstance(self.target, HostedTarget):
            return None
        return Host(self.target, self.decoder, self.placement.dtype)

    @cached_property
    def server_writer(self) -> ServerWriter | None:
        """What writes a hosted target's answers, in the place of an engine."""
        if self.host is None:
            return None
        return ServerWriter(self.host.server, self.stops, self.target.vocab_size)

    @cached_property
    def graphs(self) -> Graphs | None:
        """The CUDA graphs that all the engines share, or None if they run without graphs."""
        capture = self.backend.new_graph_capture()
        if capture is None or self.is_hosted:
            return None
        # `is_probed` means that the target's decoder is chosen by testing the loaded model.
        # Only some of those decoders can be captured. For any other target, the back end has
        # already settled the question, so its weights need not be loaded here.
        if self.target.is_probed and not self.decoder.capturable:
            return None
        return Graphs(capture)

    @cached_property
    def costs(self) -> Costs:
        """The measured times from which an automatic tree is sized.

        The times are saved on disk for later runs. That needs the target's fingerprint, so a target
        without one is measured again in every run.
        """
        setting = (
            self.target.fingerprint,
            self.target.implementation,
            self.placement,
            self.hardware.machine_name,
            __version__,
            str(torch.__version__),
            torch.get_num_threads(),
        )
        folder = cache_folder() / "costs" if self.target.fingerprint else None
        return Costs(repr(setting), folder)

    # Weights that change

    def update_weights(self, source: WeightSource) -> None:
        """Replace the target's weights in place, and all that has been derived from them.

        If `source` is refused, nothing has changed. See `Model.update_weights`.
        """
        with self.lock, torch.inference_mode(False), torch.no_grad():
            weights = weights_of(source, "the update")
            self.target.check_update(weights, self.decoder, self.placement.dtype)
            self._write_update(weights)

    @torch.inference_mode()  # Some of the loaded tensors can be overwritten only in this mode.
    def _write_update(self, weights: MemoryCheckpoint) -> None:
        decoder = self.decoder
        # Each engine sees the new version at its next step, and drops what it has cached.
        decoder.weights_version += 1
        decoder.has_mixed_weights = True  # This stays set if the writing is interrupted.
        has_moved = self.target.write_update(weights, decoder)
        for layer, ids in self._output_layer_copies.items():
            layer.refill(self.lm_head(ids).to(decoder.device), bias=None)
        for follower in list(self.followers):
            follower.follow_target()
        decoder.has_mixed_weights = False

        if has_moved:
            # The weights have a wider type now, so decoding takes longer than was measured.
            self.costs.forget()
            if self.graphs:
                self.graphs.forget()

    # What a run records

    @property
    def identity(self) -> dict[str, str]:
        """Everything that determines the target's hidden states. A resumed run must match it."""
        return {
            "target": self.target.fingerprint,
            **self.target.identity,
            "quantize": self.placement.precision,
            "cache_dtype": self.placement.cache_flag,
        }

    @property
    def step_downs(self) -> list[StepDown]:
        """The optimizations that the target, its drafters or the CUDA graphs run without.

        Each `StepDown` is listed once.
        """
        steps = [*self.decoder.step_downs, *self._kernel_fallbacks, *self.drafter_step_downs]
        steps += self.backend.step_downs
        if self.graphs:
            steps += self.graphs.step_downs
        return list(dict.fromkeys(steps))

    # The rules of an answer

    @cached_property
    def stops(self) -> Stops:
        """The rules that end an answer of this target."""
        return self._answer_rules.stops(self.options.cache_tokens)

    def processors(self, generation_config: str) -> Processors:
        """Return the logits processors, given the value of `--generation-config`."""
        return self._answer_rules.processors(generation_config)

    def sampling_to_resume(self, sampling: SamplingOptions, *files: Path) -> SamplingOptions:
        """Return `sampling`, adjusted to match how the answers already in `files` were sampled.

        An answer file of an earlier format was sampled without the logits processors that the
        checkpoint's generation config asks for. A run that adds to such a file must leave them out
        too, so that all the answers are comparable.
        """
        processors = self.processors(sampling.generation_config).settings
        if not processors:
            return sampling
        for file in files:
            if began_with_raw_logits(file):
                message = "%s began without the checkpoint's %s, so adding to it leaves that out"
                _log.warning(message, file, some_of(processors))
                return replace(sampling, generation_config="none")
        return sampling

    # The cache's memory

    @cached_property
    def pool_limits(self) -> PoolLimits:
        """The size of the cache's pool, given what the target and its drafters cache."""
        hidden_state_bytes = self.target.hidden_size * self.placement.dtype.itemsize
        return size_pool(
            self.decoder, self._drafter_caches, hidden_state_bytes, self.options.cache_tokens
        )

    def add_drafter_cache(self, pages: ModelPages | None, token_bytes: int) -> None:
        """Count a drafter's cache in `pool_limits`, for as long as the drafter keeps `pages`."""
        if pages is not None:
            self._drafter_caches[pages] = token_bytes
            # Dropping the cached property makes its next use compute the limits again.
            vars(self).pop("pool_limits", None)

    # What drafters share with the target

    @property
    def draft_placement(self) -> Placement:
        """How a drafter loads: unquantized, and wholly on the device of the target's input."""
        return self.placement.for_drafter(self.decoder.device)

    @torch.no_grad()
    def embeddings(self) -> Tensor:
        """Return the target's embeddings [vocab, hidden] on the CPU."""
        # The lambda lets a target avoid loading the model, if it can read the table from its files.
        return self.target.embeddings(get_decoder=lambda: self.decoder)

    def output_layer(self) -> OutputLayer:
        """Return the weights of the target's output layer."""
        # The lambda lets a target avoid loading the model, if it can read the layer from its files.
        return self.target.output_layer(get_decoder=lambda: self.decoder)

    def lm_head(self, ids: Tensor | None = None) -> Tensor:
        """Return the output layer's weight [vocab, hidden] on the CPU, or only the rows `ids`."""
        return self.target.output_rows(ids, get_decoder=lambda: self.decoder)

    def draft_lm_head(
        self, ids: Tensor | None, precision: Precision | None = None
    ) -> Callable[[Tensor], Tensor]:
        """Return the target's output layer for a drafter, restricted to the tokens `ids` if given.

        There are three cases:

        - The target's own layer is shared if the drafter scores the whole vocabulary, and
          `precision` is None, "none" or the target's own precision.
        - Otherwise, if `precision` is None, the result is a copy that the back end may round for
          speed.
        - Otherwise the result is a copy in that `precision`.
        """
        placement = self.draft_placement
        if precision is not None:
            placement = replace(placement, precision=precision)
        scores_all_tokens = ids is None or len(ids) == self.target.vocab_size
        if scores_all_tokens and placement.precision in ("none", self.placement.precision):
            return self.decoder.logits

        scored_ids = None if scores_all_tokens else ids
        weight = self.lm_head(scored_ids).to(placement.device)
        if precision is None:
            layer = placement.backend.pack_rounded(weight.to(placement.dtype))
        else:
            layer = placement.pack(weight, bias=None)
        self._output_layer_copies[layer] = scored_ids
        return layer
