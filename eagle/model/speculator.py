"""Speculate inside transformers, with `model.generate(..., custom_generate=Speculator(...))`."""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from eagle.api import Model
from eagle.core.records import Request
from eagle.engine.engine import Engine
from eagle.errors import require, some_of
from eagle.model.generate_patch import keep_tokenizer_for
from eagle.model.lockstep import Lockstep
from eagle.model.prompts import unpadded
from eagle.models.in_memory import InMemoryTarget
from eagle.models.loaded import Models
from eagle.options import DraftOptions, SamplingParams, TargetOptions
from eagle.utils.option_files import make_options

__all__ = ["Speculator"]

# `generate` prepares these for its own loop. This engine does not need them.
_PREPARED = {"position_ids", "logits_to_keep", "use_cache", "cache_position", "tokenizer"}
_CACHES = {"cache", "past_key_values", "cache_params"}


class Speculator:
    """Takes the draft options of `eagle generate` as keywords, such as `drafter="lookup"`.

    The target is the model whose `generate` is called. The drafter loads at the first call.
    """

    def __init__(self, **options: Any) -> None:
        unknown = options.keys() - {each.name for each in fields(DraftOptions)}
        require(not unknown, f"Speculator has no option {some_of(unknown)}")
        make_options(DraftOptions, options, "Speculator")  # A mistake is reported now.
        keep_tokenizer_for(self)
        self._options = options
        self._bound: tuple[tuple[Any, ...], Engine] | None = None
        self.accept_lengths: list[list[int]] = []  # Each row's accept lengths in the last call.

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        stream_to: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        """Give a streamer as `stream_to`, because `generate` does not pass on its `streamer`."""
        prompts = unpadded(input_ids, model_kwargs.pop("attention_mask", None))
        _check_call(generation_config, model_kwargs)
        engine = self._engine(model)
        room = min(
            generation_config.max_length - input_ids.shape[1],
            engine.stops.context_length - max(map(len, prompts)),
        )
        lockstep = Lockstep(
            input_ids, logits_processor, stopping_criteria, generation_config, room, stream_to
        )
        engine = replace(engine, processors=lockstep)
        sampling = SamplingParams(max(room, 0))
        requests = [Request(each, sampling, stop_when=lockstep.has_ended) for each in prompts]
        try:
            if stream_to is not None:
                stream_to.put(input_ids.cpu())
            answers = engine.generate(requests)
        finally:
            if stream_to is not None:
                stream_to.end()
        self.accept_lengths = [[each.accept_length for each in row.rounds] for row in answers]
        # The ids are cloned, because a tensor from inference mode cannot be changed.
        ids = lockstep.ids.clone()
        if not generation_config.return_dict_in_generate:
            return ids
        scores, logits = (
            tuple(map(torch.clone, each)) or None for each in (lockstep.scores, lockstep.logits)
        )
        return GenerateDecoderOnlyOutput(sequences=ids, scores=scores, logits=logits)

    def _engine(self, model: Any) -> Engine:
        require(not model.training, "the model is in training mode; call model.eval()")
        key = (model, model.device, model.dtype)
        if self._bound is None or self._bound[0] != key:
            target = InMemoryTarget(model)
            device = str(model.device) if model.device.type == "cuda" else "cpu"
            dtype: Any = str(model.dtype).removeprefix("torch.")
            models = Models(TargetOptions(target.name, device=device, dtype=dtype), target=target)
            # Loading must not change the caller's random state.
            with torch.random.fork_rng(devices=[]):
                self._bound = key, Model(models, {}).engine(**self._options)
        return self._bound[1]


def _check_call(config: Any, model_kwargs: dict[str, Any]) -> None:
    given = {name for name, value in model_kwargs.items() if value is not None}
    unsupported = given - _PREPARED - _CACHES
    unsupported |= {
        name for name in ("output_attentions", "output_hidden_states") if getattr(config, name)
    }
    unsupported |= {"num_beams"} if (config.num_beams or 1) > 1 else set()
    for name in given & _CACHES:
        cache = model_kwargs[name]
        unsupported |= {"a cache of yours"} if getattr(cache, "_is_user_defined", False) else set()
    require(not unsupported, f"Speculator cannot run with {some_of(unsupported)}")
