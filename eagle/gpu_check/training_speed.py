"""Time a training step of EAGLE-3 at a large model's shape, with the target's own pass."""

import statistics
from typing import Any

import torch

from eagle.backends.cuda.flex import FlexAttention
from eagle.core.target import ForwardBatch
from eagle.gpu_check.profiling import by_kernel, seconds_of
from eagle.gpu_check.timing import DRAFT_VOCAB, randomize
from eagle.heads.eagle.eagle3 import Eagle3Head
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.models.llama import LlamaDecoder
from eagle.nn.architecture import parse_architecture
from eagle.nn.packing import Packing
from eagle.nn.ranges import RangeAttention, attend_in_tiles
from eagle.nn.weights import Placement
from eagle.train.data.batches import Batcher
from eagle.train.data.corpus import Sample
from eagle.train.drafts import Unroller
from eagle.train.objective import Objective
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.options import Hyperparameters
from eagle.train.teacher import Teacher

LENGTHS = (4096, 2048, 1024, 1024)  # These conversations are packed into one pass.
PRODUCT = 8192  # The card's peak is measured on square matrices of this size.
_LEVELS, _REPEATS = 7, 3


class TrainingTest:
    """The weights and the text are random, because a step costs the same whatever they are."""

    def __init__(self, fields: dict[str, Any], device: torch.device) -> None:
        self._device, shape = device, parse_architecture(fields, "the timed model")
        with torch.device("meta"):
            self._target = target = LlamaDecoder(shape)
        in_target = sum(each.numel() for each in target.layers.parameters())
        randomize(target, Placement(device, torch.bfloat16, kernels=()))
        size = min(DRAFT_VOCAB, shape.vocab_size)
        head = Eagle3Head(
            Eagle3Head.parse_config(Eagle3Head.new_fields(shape, draft_vocab_size=size), "the head")
        )
        self._taps = head.config.taps_in(shape)
        attention: RangeAttention = FlexAttention() if device.type == "cuda" else attend_in_tiles
        self._packing = Packing(LENGTHS, attention, recomputes=True)
        ids, table = torch.arange(size, device=device), target.embed_tokens.weight
        unroller = Unroller(table, Teacher(table[:size]), ids, self._packing)
        settings = Hyperparameters(
            unroll=_LEVELS, feature_weight=0.0, train_lm_head=True, bf16=True, optimizer="adamw"
        )
        sizes = FeatureStatistics(torch.randn(8, 4 * shape.hidden_size), torch.ones(()))
        self._backend, self._batcher = TorchOptimizer(), Batcher(shape.hidden_size, device)
        self._backend.start(Objective(head.to(device), unroller, sizes, settings), settings)
        self._samples = [
            Sample("", torch.randint(size, (n,)), torch.ones(n).bool()) for n in LENGTHS
        ]
        # This counts the matrix products that the model needs, and no recomputation or attention.
        in_levels = _LEVELS * sum(
            p.numel() for p in (*head.layers.parameters(), head.lm_head.weight)
        )
        self._flops = sum(LENGTHS) * (2 * (in_target + size * shape.hidden_size) + 6 * in_levels)

    def measure(self) -> dict[str, Any]:
        device, square = (
            self._device,
            self._target.norm.weight.new_empty(PRODUCT, PRODUCT).normal_(),
        )
        arms = self._step, self._features, lambda: square @ square
        runs = [[seconds_of(arm, device) for arm in arms] for _ in range(1 + _REPEATS)][1:]
        step, of_target, product = map(statistics.median, zip(*runs, strict=True))
        peak = 2 * PRODUCT**3 / product
        memory = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
        figures = {
            "tokens_per_second": sum(LENGTHS) / step,
            "share_of_the_target": of_target / step,
            "peak_memory_gb": memory / 1e9,
            "peak_tflops": peak / 1e12,
            "share_of_peak": self._flops / step / peak,
        }
        attention = self._packing.attention
        uses_flex = isinstance(attention, FlexAttention) and not list(attention.step_downs)
        return {"flex": uses_flex} | {name: round(value, 3) for name, value in figures.items()}

    def profile(self) -> dict[str, Any]:
        return by_kernel(self._step, 1, self._device)

    @torch.no_grad()
    def _features(self) -> tuple[torch.Tensor, ...]:
        tokens = torch.cat([each.tokens for each in self._samples])[None].to(self._device)
        batch = ForwardBatch(tokens=tokens, packing=self._packing, taps=self._taps)
        return self._target.forward(batch).features[0].split(LENGTHS)

    def _step(self) -> None:
        scale = self._batcher.scale_for(self._samples)
        self._backend.step([self._batcher.batch(self._samples, self._features(), scale)], 1e-5)
