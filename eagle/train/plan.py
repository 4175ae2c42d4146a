"""State a run's tokens, steps and memory before it is launched, from the target's config alone.

The target's memory follows from its sizes. The head's memory is measured by running the real
training step on tensors without contents (`dry_run.py`). So the plan also holds for a head or a
loss of your own.
"""

from collections.abc import Iterator
from typing import cast

import torch

from eagle.backends.choice import default_backend
from eagle.backends.devices import hardware_of, parse_device
from eagle.backends.hardware import Hardware
from eagle.errors import first_line, require
from eagle.models.hf.architecture import empty_model
from eagle.models.stored import StoredTarget
from eagle.train.checks.findings import Finding
from eagle.train.data.corpus import Sample
from eagle.train.data.order import Order
from eagle.train.dry_run import blank_sample, dry_run
from eagle.train.setup import Setup
from eagle.utils.progress import stage

# A group of quantized weights shares one scale. These sizes include the bytes of those scales.
_BYTES_PER_QUANTIZED_WEIGHT = {"int8": 1.125, "int4": 0.625}
# The search for the run's largest forward pass covers only this many steps from its start.
_STEPS_SEARCHED = 64


def plan(setup: Setup) -> Iterator[Finding]:
    """Yield the run's length in tokens and steps, and the peak memory of one rank."""
    options = setup.options
    settings = setup.settings
    ranks = options.num_gpus_total if options.num_gpus_total else options.tensor_parallel
    require(ranks % options.tensor_parallel == 0, "--tensor-parallel must divide --num-gpus-total")

    order = Order(setup.training, settings, settings.gradient_accumulation_steps * ranks)
    steps = order.total_steps(settings.epochs, settings.max_steps)
    if options.source.data:
        epochs: float = settings.epochs
        if settings.max_steps:
            epochs = steps / order.total_steps(epochs=1, max_steps=None)
        tokens = setup.token_counts.total_tokens * epochs
        detail = f"{tokens:,.0f} tokens in {steps:,} steps, with {ranks} as the number of ranks"
        yield Finding("plan", "ok", detail)

    # The memory is not estimated for a target that needs inputs besides tokens, such as audio.
    if not setup.target.needs_inputs:
        with stage("estimating the memory"):
            memory = _plan_memory(setup, _largest_pass(setup, order, steps), ranks)
        yield memory


def _plan_memory(setup: Setup, samples: list[Sample], ranks: int) -> Finding:
    """Estimate the peak memory of one rank, in a step whose largest pass holds `samples`."""
    hardware = hardware_of(parse_device(setup.options.target.device))
    dtype = _target_dtype(setup, hardware)
    try:
        head_memory = dry_run(setup, samples, ranks, dtype, hardware)
    except RuntimeError as error:
        cause = f"the step needs its tensors' contents ({first_line(error)})"
        return Finding("memory", "warn", f"it cannot be planned, because {cause}")

    bytes_by_part = {
        "the runtime": hardware.runtime_bytes,
        "the target": _target_bytes(setup, samples, dtype, hardware),
        "the head and its optimizer": head_memory.between_steps,
        "a step": head_memory.added_by_step,
    }
    total = f"{sum(bytes_by_part.values()) / 1e9:.2f} GB on a {hardware.label}"
    parts = ", ".join(f"{size / 1e9:.2f} for {part}" for part, size in bytes_by_part.items())
    tokens = sum(len(sample.tokens) for sample in samples)
    detail = f"a rank needs about {total} at its peak, in a pass of {tokens:,} tokens: {parts}"
    return Finding("memory", "ok", detail)


def _largest_pass(setup: Setup, order: Order, total_steps: int) -> list[Sample]:
    """Return the samples of the forward pass that is likely to need the most memory."""
    settings = setup.settings
    # Without data, every sample is assumed to have the maximum length.
    if not setup.options.source.data:
        max_length = setup.data.max_length
        num_samples = settings.batch_size
        if settings.batch_tokens:
            num_samples = max(1, settings.batch_tokens // max_length)
        return [blank_sample(max_length)] * num_samples

    passes = []
    for step in range(min(total_steps, _STEPS_SEARCHED)):
        passes += order.passes_of(step)
    longest_sample = setup.training[int(setup.training.lengths.argmax())]
    passes.append([longest_sample])
    return max(passes, key=_cost_of_pass)


def _cost_of_pass(samples: list[Sample]) -> int:
    """Count the tokens of a pass. Answer tokens count twice, since the head drafts from them."""
    return sum(len(sample.tokens) + int(sample.answered.sum()) for sample in samples)


def _target_dtype(setup: Setup, hardware: Hardware) -> torch.dtype:
    name = setup.options.target.dtype
    if name != "auto":
        return getattr(torch, name)
    return hardware.default_dtype(lambda: setup.target.stored_dtype)


def _target_bytes(
    setup: Setup, samples: list[Sample], dtype: torch.dtype, hardware: Hardware
) -> float:
    """Return the bytes of one rank's share of the target's weights and KV cache."""
    options = setup.options
    if options.source.features == "server":
        return 0.0
    target = cast(StoredTarget, setup.target)
    shape = target.shape

    # A back end that has compiled kernels repacks the weights for them. Packed weights keep the
    # checkpoint's type. An output layer that is tied to the embeddings is then stored separately.
    has_compiled_kernels = default_backend(hardware.device).wants_to_fuse(dtype)
    is_packed = has_compiled_kernels and options.tensor_parallel == 1
    # A quantized checkpoint counts as dequantized. On a GPU, that is only an upper bound.
    keeps_stored_type = is_packed and not target.files.is_read_here
    weight_dtype = target.stored_dtype if keeps_stored_type else dtype
    weight_bytes = _BYTES_PER_QUANTIZED_WEIGHT.get(options.target.quantize, weight_dtype.itemsize)
    parameters = empty_model(target.files).named_parameters(remove_duplicate=not is_packed)
    num_weights = sum(parameter.numel() for _, parameter in parameters)

    # The KV cache holds at most one sample at a time, so the longest sample decides its size.
    max_length = max(len(sample.tokens) for sample in samples)
    cache_bytes = 2 * shape.layers * shape.kv_heads * shape.head_dim * max_length * dtype.itemsize

    # Every rank holds the whole embedding table. Tensor parallelism divides everything else.
    embedding_weights = shape.vocab_size * shape.hidden_size
    divided_bytes = (num_weights - embedding_weights) * weight_bytes + cache_bytes
    return embedding_weights * weight_bytes + divided_bytes / options.tensor_parallel
