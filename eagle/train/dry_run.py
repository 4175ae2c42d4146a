"""Measure the memory of a training step without computing anything.

The real step runs on torch's meta device, whose tensors have shapes but no contents. Meanwhile
`Allocations` adds up the sizes of all the tensors that are alive.
"""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from eagle.backends.hardware import Hardware
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.nn.packing import Packing
from eagle.nn.ranges import KeysAndValues, Ranges
from eagle.train.data.corpus import Sample
from eagle.train.drafts import Unroller
from eagle.train.input_scaling import scale_weights
from eagle.train.objective import Objective
from eagle.train.optimizers.deepspeed_config import (
    engine_config,
    precision_of,
    read_config,
    zero_stage,
)
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.setup import Setup
from eagle.train.teacher import Teacher

_META = torch.device("meta")
# For each trained parameter, DeepSpeed keeps a weight, a gradient and two moments in float32.
_DEEPSPEED_BYTES_PER_PARAMETER = 4 * 4


class HeadMemory(NamedTuple):
    """The bytes that training a head takes on one rank."""

    between_steps: float
    """The bytes that stay allocated, such as the weights and the optimizer's state."""
    added_by_step: float
    """The further bytes at the peak of a step."""


def blank_sample(length: int) -> Sample:
    """Return a dummy sample of `length` tokens, all of which count as answer tokens."""
    tokens = torch.zeros(length, dtype=torch.long)
    return Sample("a blank sample", tokens, torch.ones(length, dtype=torch.bool))


def dry_run(
    setup: Setup, samples: list[Sample], ranks: int, feature_dtype: torch.dtype, hardware: Hardware
) -> HeadMemory:
    """Measure the memory of a step whose forward passes each hold `samples`."""
    settings = setup.settings
    uses_deepspeed = setup.options.uses_deepspeed or ranks > 1
    vocabulary = setup.vocabulary.sample(settings.loss_vocab_size, samples, seed=0)
    batcher = replace(setup.batcher, device=_META)

    with Allocations(_META) as allocations:
        objective = _objective_without_contents(setup)
        optimizer = TorchOptimizer()
        deepspeed_bytes = 0.0
        if uses_deepspeed:
            deepspeed_bytes = _imitate_deepspeed(objective, setup, ranks, hardware)
        else:
            optimizer.start(objective, settings)

        def take_step(pass_samples: list[Sample]) -> None:
            features = [
                _empty(len(sample.tokens), setup.feature_width, dtype=feature_dtype)
                for sample in pass_samples
            ]
            # `scale` multiplies the loss weights, so its value has no effect on the memory.
            batch = batcher.batch(pass_samples, features, scale=1, vocabulary=vocabulary)
            if uses_deepspeed:
                loss, _ = objective(batch)
                loss.backward()
            else:
                # The peak comes in the second pass, which also holds the first one's gradients.
                num_passes = min(2, settings.gradient_accumulation_steps)
                optimizer.step([batch] * num_passes, learning_rate=0)

        take_step([blank_sample(length=2)])  # This tiny step only creates the optimizer's state.
        bytes_between_steps = allocations.current_bytes
        allocations.peak_bytes = bytes_between_steps
        take_step(samples)

    return HeadMemory(
        between_steps=bytes_between_steps + deepspeed_bytes,
        added_by_step=allocations.peak_bytes - bytes_between_steps,
    )


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=_META)


def _objective_without_contents(setup: Setup) -> Objective:
    """Build the run's head, the target's frozen layers and the loss on the meta device."""
    shape = setup.target.shape
    stored_dtype = setup.target.stored_dtype

    head = setup.kind.empty(setup.config)
    # Only the shapes matter here, so the features of two tokens are enough.
    statistics = FeatureStatistics(features=_empty(2, setup.feature_width), embedding_rms=_empty())
    if setup.settings.input_scaling:
        scale_weights(head, statistics)

    draft_vocabulary = setup.vocabulary.ids.to(_META)
    unroller = Unroller(
        embeddings=_empty(shape.vocab_size, shape.hidden_size, dtype=stored_dtype),
        teacher=Teacher(_empty(len(draft_vocabulary), shape.hidden_size, dtype=stored_dtype)),
        draft_vocabulary=draft_vocabulary,
        packing=Packing(
            lengths=(), attention=_attend_as_if_fused, recomputes=setup.options.recompute
        ),
    )
    return Objective(head, unroller, statistics, setup.settings)


def _imitate_deepspeed(objective: Objective, setup: Setup, ranks: int, hardware: Hardware) -> float:
    """Cast `objective` as DeepSpeed would, and return the bytes of DeepSpeed's state on a rank."""
    user_config = read_config(setup.options.deepspeed_config)
    # The device that is being planned for may be absent here, so it is assumed to have bfloat16.
    config = engine_config(user_config, setup.settings, hardware, has_bfloat16=True)
    objective.to(torch.float32 if precision_of(config) == "fp32" else torch.bfloat16)

    trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    state_bytes = _DEEPSPEED_BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in trained)
    return state_bytes / ranks if zero_stage(config) > 0 else state_bytes


def _attend_as_if_fused(
    query: Tensor, ranges: Ranges, context: KeysAndValues, drafted: Sequence[KeysAndValues]
) -> Tensor:
    """Stand in for a `RangeAttention`, with the memory of a fused kernel and no arithmetic."""
    all_keys, all_values = zip(context, *drafted, strict=True)
    return _FusedAttention.apply(query, torch.cat(all_keys, 2), torch.cat(all_values, 2))


class _FusedAttention(torch.autograd.Function):
    """Imitates a fused attention kernel's memory: it saves only its inputs and its output."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(query.shape)
        context.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor, ...]:
        query, key, value, _ = context.saved_tensors
        return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


class Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors that are created on `device`, for as long as they live."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.current_bytes = 0
        self.peak_bytes = 0
        self._device = device
        self._counted_storages = weakref.WeakSet[Any]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for output in tree_leaves(result):
            if isinstance(output, Tensor) and output.device == self._device:
                self._count(output.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage in self._counted_storages:  # A view shares the storage of another tensor.
            return
        self._counted_storages.add(storage)
        self._add_bytes(storage.nbytes())
        weakref.finalize(storage, self._add_bytes, -storage.nbytes())

    def _add_bytes(self, change: int) -> None:
        self.current_bytes += change
        self.peak_bytes = max(self.peak_bytes, self.current_bytes)
