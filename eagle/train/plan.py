"""State a run's tokens, steps and memory before it is launched, from the target's config alone.

The real step runs once on tensors without contents, and their sizes are added up. So the plan also
holds for a head or a loss of your own.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from eagle.errors import first_line, require
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.models.hf.architecture import empty_model
from eagle.models.stored import StoredTarget
from eagle.nn.packing import Packing
from eagle.nn.ranges import KeysAndValues, Ranges
from eagle.train.checks import Finding
from eagle.train.data.corpus import Sample
from eagle.train.data.order import Order
from eagle.train.drafts import Unroller
from eagle.train.input_scaling import scale_weights
from eagle.train.objective import Objective
from eagle.train.optimizers.deepspeed_config import engine_config, read_config
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.setup import Setup
from eagle.train.teacher import Teacher

_META = torch.device("meta")
_RUNTIME = {"cpu": 0.75e9, "gpu": 1e9}  # Python with its libraries, or CUDA's context.
_QUANTIZED = {"int8": 1.125, "int4": 0.625}  # The bytes of a weight, with its share of a scale.
_STEPS_TRIED = 64  # The largest forward pass is looked for in this many steps.


def plan(setup: Setup) -> Iterator[Finding]:
    options, settings = setup.options, setup.settings
    ranks = options.num_gpus_total or options.tensor_parallel
    require(ranks % options.tensor_parallel == 0, "--tensor-parallel must divide --num-gpus-total")
    order = Order(setup.training, settings, settings.gradient_accumulation_steps * ranks)
    steps, per_epoch = order.steps_of(settings.epochs, settings.max_steps), order.steps_of(1, None)
    tokens = setup.counts.total * (steps / per_epoch if settings.max_steps else settings.epochs)
    detail = f"{tokens:,.0f} tokens in {steps:,} steps, with {ranks} as the number of ranks"
    if options.source.data:
        yield Finding("plan", "ok", detail)
    if setup.target.needs_inputs:
        return
    asked = options.target.device
    on_gpu = asked.startswith("cuda") or (asked == "auto" and torch.cuda.is_available())
    samples = _largest_pass(setup, order, min(steps, _STEPS_TRIED))
    try:
        parts = _memory(setup, samples, ranks, on_gpu=on_gpu)
    except (RuntimeError, NotImplementedError) as error:
        cause = f"the step needs its tensors' contents ({first_line(error)})"
        yield Finding("memory", "warn", f"it cannot be planned, because {cause}")
        return
    shares = ", ".join(f"{size / 1e9:.2f} for {name}" for name, size in parts.items())
    peak = f"{sum(parts.values()) / 1e9:.2f} GB on a {'GPU' if on_gpu else 'CPU'}"
    size = f"a pass of {sum(len(each.tokens) for each in samples):,} tokens"
    yield Finding("memory", "ok", f"a rank needs about {peak} at its peak, in {size}: {shares}")


def _largest_pass(setup: Setup, order: Order, steps: int) -> list[Sample]:
    """Without data, every conversation is taken to be as long as it may be."""
    settings, length = setup.settings, setup.data.length
    if not setup.options.source.data:
        count = (
            max(1, settings.batch_tokens // length)
            if settings.batch_tokens
            else settings.batch_size
        )
        return [Sample("", torch.zeros(length).long(), torch.ones(length).bool())] * count
    passes = [own for step in range(steps) for own in order.passes_of(step)]
    passes.append([setup.training[int(setup.training.lengths.argmax())]])
    return max(passes, key=lambda own: sum(len(s.tokens) + int(s.answered.sum()) for s in own))


def _memory(setup: Setup, samples: list[Sample], ranks: int, *, on_gpu: bool) -> dict[str, float]:
    options, target = setup.options, cast(StoredTarget, setup.target)
    asked, shape = options.target.dtype, target.shape
    dtype = (
        getattr(torch, asked)
        if asked != "auto"
        else target.stored_dtype
        if on_gpu
        else torch.float32
    )
    head, step = _dry_run(setup, samples, ranks, dtype, on_gpu=on_gpu)
    parts = {"the runtime": _RUNTIME["gpu" if on_gpu else "cpu"], "the target": 0.0}
    if options.source.features != "server":
        is_packed = not on_gpu and dtype == torch.float32 and options.tensor_parallel == 1
        each = (
            _QUANTIZED.get(options.target.quantize)
            or (target.stored_dtype if is_packed else dtype).itemsize
        )
        model, table = empty_model(target.files), shape.vocab_size * shape.hidden_size
        weights = sum(p.numel() for _, p in model.named_parameters(remove_duplicate=not is_packed))
        longest = max(len(sample.tokens) for sample in samples)
        cache = 2 * shape.layers * shape.kv_heads * shape.head_dim * longest * dtype.itemsize
        sharded = (weights - table) * each + cache
        parts["the target"] = table * each + sharded / options.tensor_parallel
    return parts | {"the head and its optimizer": head, "a step": step}


def _dry_run(
    setup: Setup, samples: list[Sample], ranks: int, dtype: torch.dtype, *, on_gpu: bool
) -> tuple[float, float]:
    """Return the bytes that stay between steps, and those that a step adds at its peak."""
    options, settings, shape = setup.options, setup.settings, setup.target.shape
    stored = setup.target.stored_dtype
    vocabulary = setup.vocabulary.sample(settings.loss_vocab_size, samples, 0)
    with Allocations(_META) as held:

        def empty(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(size, dtype=dtype, device=_META)

        head, ids = setup.kind.empty(setup.config), setup.vocabulary.ids.to(_META)
        statistics = FeatureStatistics(empty(2, setup.width), empty())
        if settings.input_scaling:
            scale_weights(head, statistics)
        embeddings = empty(shape.vocab_size, shape.hidden_size, dtype=stored)
        teacher = Teacher(empty(len(ids), shape.hidden_size, dtype=stored))
        unroller = Unroller(embeddings, teacher, ids, Packing((), _Fused.attend, options.recompute))
        objective, backend, apart = (
            Objective(head, unroller, statistics, settings),
            TorchOptimizer(),
            0.0,
        )
        if options.uses_deepspeed or ranks > 1:
            config = engine_config(
                read_config(options.deepspeed_config), settings, "cuda" if on_gpu else "cpu", on_gpu
            )
            is_half = config["bf16"]["enabled"] or config["fp16"]["enabled"]
            objective.to(torch.bfloat16 if is_half else torch.float32)
            # DeepSpeed keeps float32 weights, gradients and two moments, which ZeRO divides.
            trained = sum(each.numel() for each in head.parameters() if each.requires_grad)
            apart = 16 * trained / (ranks if config["zero_optimization"].get("stage") else 1)
        else:
            backend.start(objective, settings)
        batcher = replace(setup.batcher, device=_META)
        for own in (
            [replace(samples[0], tokens=samples[0].tokens[:2], answered=torch.ones(2).bool())],
            samples,
        ):
            kept = held.peak = held.now  # The first, tiny step makes the optimizer's state.
            features = [empty(len(sample.tokens), setup.width, dtype=dtype) for sample in own]
            batch = batcher.batch(own, features, 1, vocabulary)
            if apart:
                objective(batch)[0].backward()
            else:  # From the second pass on, the gradients are there too.
                backend.step([batch] * min(2, settings.gradient_accumulation_steps), 0)
        return kept + apart, held.peak - kept


class _Fused(torch.autograd.Function):
    """It stands for attention, and keeps the tensors that a fused kernel keeps."""

    @staticmethod
    def attend(
        query: Tensor, ranges: Ranges, context: KeysAndValues, own: Sequence[KeysAndValues]
    ) -> Tensor:
        return _Fused.apply(
            query, *(torch.cat(each, 2) for each in zip(context, *own, strict=True))
        )

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        context.save_for_backward(*inputs, mixed := inputs[0].new_empty(inputs[0].shape))
        return mixed

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, context.saved_tensors[:-1]))


class Allocations(TorchDispatchMode):
    """Adds up the bytes of the tensors on one device, for as long as they live."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.now, self.peak = device, 0, 0
        self._storages = weakref.WeakSet[Any]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = (each for each in tree_leaves(result) if isinstance(each, Tensor))
        for storage in (each.untyped_storage() for each in tensors if each.device == self._device):
            if storage not in self._storages:
                self._storages.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)
