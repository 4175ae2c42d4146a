"""Speculate inside transformers, with `model.generate(..., custom_generate=Speculator(...))`."""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from eagle.api import Model
from eagle.backends.devices import device_flag
from eagle.core.records import Request
from eagle.engine.engine import Engine
from eagle.errors import require, some_of
from eagle.model.lockstep import Lockstep
from eagle.model.prompts import unpadded
from eagle.models.hf.custom_generate import callers_keywords, keep_tokenizer_for
from eagle.models.in_memory import InMemoryTarget
from eagle.models.loaded import Models
from eagle.options import DraftOptions, SamplingParams, TargetOptions
from eagle.utils.option_files import make_options

__all__ = ["Speculator"]


class Speculator:
    """Speculative decoding for a model that you have loaded with transformers yourself.

    Pass a `Speculator` to the model's `generate` as `custom_generate`. Your logits processors and
    stopping criteria get the same calls as they would without it, and decide the output.

    ```python
    speculator = Speculator(drafter="lookup")
    ids = model.generate(**inputs, max_new_tokens=64, custom_generate=speculator)
    print(speculator.accept_lengths)
    ```

    The keywords are the draft options of `eagle generate`, such as `drafter`, `ea_model_path`,
    `tree` and `levels`. The drafter is loaded at the first call, and the model must be in eval
    mode. Beam search, a cache of your own, and the output of attentions or hidden states are
    refused with an `EagleError`.
    """

    accept_lengths: list[list[int]]
    """For each row of the last call, the number of tokens that each of its rounds emitted."""

    def __init__(self, **options: Any) -> None:
        unknown = options.keys() - {option.name for option in fields(DraftOptions)}
        require(not unknown, f"Speculator has no option {some_of(unknown)}")
        make_options(DraftOptions, options, "Speculator")  # This reports a mistaken value early.
        # With `custom_generate`, transformers drops the `tokenizer` that `stop_strings` needs. This
        # patches `generate` to keep that argument in the calls that use this speculator.
        keep_tokenizer_for(self)
        self.accept_lengths = []
        self._options = options
        self._engine: Engine | None = None
        self._engine_key: tuple[Any, ...] = ()  # This says which model `_engine` was made for.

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
        """Decode a batch. transformers' `generate` calls this, and returns its result.

        To stream, give your streamer to `generate` as `stream_to`. `generate` does not pass its own
        `streamer` argument on.
        """
        prompts = unpadded(input_ids, model_kwargs.pop("attention_mask", None))
        _refuse_unsupported(generation_config, model_kwargs)
        engine = self._engine_for(model)
        max_new_tokens = min(
            generation_config.max_length - input_ids.shape[1],
            engine.stops.context_length - max(len(prompt) for prompt in prompts),
        )
        # `lockstep` chooses and collects every token, one position at a time for all rows. It uses
        # transformers' own processors, sampling settings and stopping criteria.
        lockstep = Lockstep(
            input_ids,
            processors=logits_processor,
            criteria=stopping_criteria,
            config=generation_config,
            max_new_tokens=max_new_tokens,
            streamer=stream_to,
        )
        engine = replace(engine, processors=lockstep)
        # The engine needs no temperature, because it only follows the choices of `lockstep`.
        sampling = SamplingParams(max_new_tokens=max(max_new_tokens, 0))
        requests = [Request(prompt, sampling, stop_when=lockstep.has_ended) for prompt in prompts]

        try:
            if stream_to is not None:
                stream_to.put(input_ids.cpu())
            answers = engine.generate(requests)
        finally:
            if stream_to is not None:
                stream_to.end()
        self.accept_lengths = [
            [record.accept_length for record in answer.rounds] for answer in answers
        ]

        # The results are cloned, because tensors made in inference mode cannot be changed in place.
        ids = lockstep.ids.clone()
        if not generation_config.return_dict_in_generate:
            return ids
        return GenerateDecoderOnlyOutput(
            sequences=ids, scores=_clones(lockstep.scores), logits=_clones(lockstep.logits)
        )

    def _engine_for(self, model: Any) -> Engine:
        """Return an engine for `model`. It is reused until the model, device or dtype changes."""
        require(not model.training, "the model is in training mode; call model.eval()")
        key = (model, model.device, model.dtype)
        if self._engine is not None and key == self._engine_key:
            return self._engine

        target = InMemoryTarget(model)
        device = device_flag(model.device)
        dtype: Any = str(model.dtype).removeprefix("torch.")
        models = Models(TargetOptions(target.name, device=device, dtype=dtype), target=target)
        # Loading must not change the caller's random state.
        with torch.random.fork_rng(devices=[]):
            self._engine = Model(models, defaults={}).engine(**self._options)
        self._engine_key = key
        return self._engine


def _refuse_unsupported(generation_config: Any, model_kwargs: dict[str, Any]) -> None:
    """Refuse the arguments of `generate` that the engine would otherwise silently ignore."""
    # The engine passes no extra keywords to the model. So every extra keyword that the user gave is
    # refused. The keywords that `generate` added by itself are allowed.
    unsupported = callers_keywords(model_kwargs)
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(generation_config, name):
            unsupported.add(name)
    if generation_config.num_beams and generation_config.num_beams > 1:
        unsupported.add("num_beams")
    require(not unsupported, f"Speculator cannot run with {some_of(unsupported)}")


def _clones(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    """Clone each tensor. An empty tuple gives None, which `generate` uses for an absent output."""
    if not tensors:
        return None
    return tuple(tensor.clone() for tensor in tensors)
