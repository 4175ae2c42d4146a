"""Time a training step of EAGLE-3 at a large model's shape, including the target's own pass.

The weights and the text are random, because a step costs the same whatever they are. The step's
speed is also given as a share of the GPU's peak FLOP/s, which is measured on one large matrix
product.
"""

import statistics
from typing import Any

import torch
from torch import Tensor

from eagle.backends.choice import default_backend
from eagle.core.target import ForwardBatch
from eagle.gpu_check.profiling import profile_by_kernel, seconds_of
from eagle.gpu_check.timing import DRAFT_VOCAB, randomize
from eagle.heads.eagle.eagle3 import Eagle3Head
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.models.llama import LlamaNetwork
from eagle.models.placement import Placement
from eagle.models.tuned_decoder import TunedDecoder
from eagle.nn.architecture import parse_architecture
from eagle.nn.packing import Packing
from eagle.train.data.batches import Batcher
from eagle.train.data.corpus import Sample
from eagle.train.drafts import Unroller
from eagle.train.objective import Objective
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.options import Hyperparameters
from eagle.train.teacher import Teacher

LENGTHS = (4096, 2048, 1024, 1024)  # Conversations of these lengths are packed into one pass.
# The GPU's peak FLOP/s is measured by multiplying square matrices of this size.
PEAK_MATRIX_SIZE = 8192
_LEVELS = 7
_REPEATS = 3
_LEARNING_RATE = 1e-5


class TrainingTest:
    """A random target, and an EAGLE-3 head that is set up to train on its features."""

    def __init__(self, fields: dict[str, Any], device: torch.device) -> None:
        """Build the models. `fields` is transformers' config of the target."""
        self._device = device
        shape = parse_architecture(fields, "the timed model")
        with torch.device("meta"):
            self._network = LlamaNetwork(shape)
        num_target_weights = _count_weights(self._network.layers)
        # With `plain`, the target runs in ordinary torch, without the optimized kernels.
        randomize(self._network, Placement.on(device, torch.bfloat16, plain=True))
        self._target = TunedDecoder(self._network)

        draft_vocab_size = min(DRAFT_VOCAB, shape.vocab_size)
        head_fields = Eagle3Head.new_fields(shape, draft_vocab_size=draft_vocab_size)
        head = Eagle3Head(Eagle3Head.parse_config(head_fields, "the head"))
        self._taps = head.config.taps_in(shape)

        self._backend = default_backend(device)
        attention = self._backend.new_training_attention()
        self._packing = Packing(LENGTHS, attention, recomputes=True)
        self._optimizer = self._start_optimizer(head.to(device))
        self._batcher = Batcher(shape.hidden_size, device)
        self._samples = [
            Sample(
                location="",
                tokens=torch.randint(draft_vocab_size, (length,)),
                answered=torch.ones(length).bool(),
            )
            for length in LENGTHS
        ]
        self._flops = _flops_per_step(head, num_target_weights)

    def measure(self) -> dict[str, Any]:
        """Return the step's speed and memory, from medians over interleaved repeats."""
        # A product of this large matrix with itself measures the GPU's peak FLOP/s. The matrix has
        # the target's dtype and device.
        size = PEAK_MATRIX_SIZE
        square = self._network.like.new_empty(size, size).normal_()
        timed = {"step": self._step, "target": self._features, "product": lambda: square @ square}
        seconds: dict[str, list[float]] = {name: [] for name in timed}
        for _ in range(1 + _REPEATS):
            for name, work in timed.items():
                seconds[name].append(seconds_of(work, self._device))
        # The first repeat compiles and warms up, so it is left out.
        medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}

        peak_flops = 2 * size**3 / medians["product"]
        peak_bytes = self._backend.hardware.peak_memory() or 0
        figures = {
            "tokens_per_second": sum(LENGTHS) / medians["step"],
            # This is the share of a step's time that goes to the target's forward pass.
            "share_of_the_target": medians["target"] / medians["step"],
            "peak_memory_gb": peak_bytes / 1e9,
            "peak_tflops": peak_flops / 1e12,
            "share_of_peak": self._flops / medians["step"] / peak_flops,
        }

        uses_flex = self._backend.is_compiled(self._packing.attention)
        return {"flex": uses_flex} | {name: round(value, 3) for name, value in figures.items()}

    def profile(self) -> dict[str, Any]:
        """Profile one training step, and return the launches and the time of each kernel."""
        return profile_by_kernel(self._step, repeats=1, device=self._device)

    def _start_optimizer(self, head: Eagle3Head) -> TorchOptimizer:
        """Return an optimizer that trains `head` with the usual objective."""
        config = head.config
        embeddings = self._network.embed_tokens.weight
        # Any matrix of the right shape can stand in for the target's output layer.
        teacher = Teacher(embeddings[: config.draft_vocab_size])
        draft_ids = torch.arange(config.draft_vocab_size, device=self._device)
        unroller = Unroller(embeddings, teacher, draft_ids, self._packing)

        feature_width = (len(self._taps) + 1) * config.target_hidden_size
        # The statistics do not affect a step's time, so a few random tokens' features will do.
        dummy_features = torch.randn(8, feature_width)
        feature_statistics = FeatureStatistics(dummy_features, embedding_rms=torch.ones(()))
        settings = Hyperparameters(
            unroll=_LEVELS, feature_weight=0.0, train_lm_head=True, bf16=True, optimizer="adamw"
        )
        optimizer = TorchOptimizer()
        optimizer.start(Objective(head, unroller, feature_statistics, settings), settings)
        return optimizer

    @torch.no_grad()
    def _features(self) -> tuple[Tensor, ...]:
        """Run the target over the packed conversations, and return each one's features."""
        tokens = torch.cat([sample.tokens for sample in self._samples])[None].to(self._device)
        batch = ForwardBatch(tokens=tokens, packing=self._packing, taps=self._taps)
        return self._target.forward(batch).features[0].split(LENGTHS)

    def _step(self) -> None:
        loss_scale = self._batcher.loss_scale_for(self._samples)
        batch = self._batcher.batch(self._samples, self._features(), loss_scale)
        self._optimizer.step([batch], _LEARNING_RATE)


def _count_weights(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _flops_per_step(head: Eagle3Head, num_target_weights: int) -> int:
    """Count the FLOPs of a step's matrix products, leaving out attention and recomputation.

    For each token, a frozen weight costs 2 FLOPs. A trained weight costs 6, which includes the
    backward pass, at each of the `_LEVELS` unrolled levels.
    """
    # The output layer's weights go into both totals. The head trains one such layer, and a frozen
    # one of the same size gives the target's logits.
    num_output_weights = _count_weights(head.lm_head)
    num_frozen = num_target_weights + num_output_weights
    num_trained = _count_weights(head.layers) + num_output_weights
    return sum(LENGTHS) * (2 * num_frozen + 6 * _LEVELS * num_trained)
