"""Time steps of plain decoding and speculative rounds, on a model with a large model's shape.

The weights are random, because a step costs the same whatever they are. The heads are random too,
because a round that runs as a CUDA graph takes the same time however many drafts it accepts.

Two baselines are timed alongside this package's decoding. One is transformers' `generate`. The
other is the *floor*, which is the time that the device needs to read the weights and the cache
once.
"""

import math
import statistics
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from eagle.acceptance.exact import ExactRule
from eagle.backends.self_check import speed_up
from eagle.core.records import Generation, Request
from eagle.drafters.head import attach_to_target
from eagle.engine.engine import Engine
from eagle.engine.graphs import Graphs
from eagle.engine.proposer import Speculation
from eagle.engine.stops import Stops
from eagle.gpu_check.profiling import profile_by_kernel, seconds_of
from eagle.heads.base import Head, HeadDrafter, Layer
from eagle.heads.block.dflash import DFlashHead
from eagle.heads.eagle.eagle3 import Eagle3Head
from eagle.models.frozen import load_frozen
from eagle.models.llama import LlamaNetwork
from eagle.models.placement import Placement
from eagle.models.tuned_decoder import TunedDecoder
from eagle.nn.architecture import parse_architecture
from eagle.nn.quantized.matrix import CodeType, QuantizedMatrix
from eagle.nn.quantized.tensor import QuantizedTensor
from eagle.nn.weights import stored_shapes
from eagle.options import SamplingParams
from eagle.tree.auto.by_bucket import SIZES
from eagle.tree.dynamic import DynamicTree
from eagle.tree.static import ChainTree

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
DRAFT_VOCAB = 32000  # The published EAGLE-3 heads have this many draft tokens.
PROMPT_TOKENS = 400
STEPS = 32  # One timing covers this many steps or rounds.
REPEATS = 3

_EAGLE3_ROUND = "round"  # The report's name for the method of EAGLE-3 with the default tree.
_BLOCK_SIZE = 16
_BLOCK_HEAD_LAYERS = 5
_SPARE_STEPS = 4  # An answer has room for this many untimed steps, which cover the warm-up.


class SpeedTest:
    """A random target with an EAGLE-3 head and a DFlash head, and the ways of decoding to time."""

    def __init__(
        self, fields: dict[str, Any], placement: Placement, code_type: CodeType | None = None
    ) -> None:
        """Build the models. `fields` is transformers' config of the target.

        With `code_type`, the target's layers are quantized to that type.
        """
        self._fields = fields
        self._placement = placement
        shape = parse_architecture(fields, "the timed model")
        with torch.device("meta"):
            network = LlamaNetwork(shape)
        # A step reads every weight, except for the embeddings.
        num_weights = sum(parameter.numel() for parameter in network.parameters())
        self._num_weights_read = num_weights - network.embed_tokens.weight.numel()
        randomize(network, placement, code_type)
        decoder = TunedDecoder(network)
        speed_up(decoder, placement.backend, placement.dtype)
        self._network = network
        self._decoder = decoder

        self._speculations = self._make_speculations()
        stops = Stops(context_length=shape.rope.positions)
        capture = placement.backend.new_graph_capture()
        graphs = None if capture is None else Graphs(capture)
        self._plain_engine = Engine(
            decoder, speculation=None, rule=ExactRule(), stops=stops, graphs=graphs
        )

    @cached_property
    def _hf_model(self) -> Any:
        with torch.device(self._placement.device):
            hf_config = AutoConfig.for_model(**self._fields, eos_token_id=None)
            model = AutoModelForCausalLM.from_config(hf_config, dtype=self._placement.dtype)
        return model.eval()

    def seconds_of_a_round(self, method: str) -> float:
        """Time `method`, such as "plain_step" or "round", for one request."""
        seconds, _ = self._time_rounds(self._engine(method), rows=1)
        return seconds

    def measure(self, rows: int) -> dict[str, Any]:
        """Return each method's median milliseconds at this batch size, and their ratios.

        The result also lists the optimizations that were in use, under the key "paths".
        """
        engines = {method: self._engine(method) for method in self._speculations}
        engines["eager_round"] = replace(engines[_EAGLE3_ROUND], graphs=None)

        self._time_each_method(engines, rows)  # This first pass compiles and warms up.
        passes = [self._time_each_method(engines, rows) for _ in range(REPEATS)]
        times = {name: statistics.median(timed[name] for timed in passes) for name in passes[0]}

        step_ms = times["plain_step_ms"]
        ratios = {
            "plain_step_over_floor": step_ms / times["floor_ms"],
            "speedup_over_transformers": times["transformers_step_ms"] / step_ms,
        }
        for method, speculation in self._speculations.items():
            if speculation is not None:
                ratios[f"{method}_in_plain_steps"] = times[f"{method}_ms"] / step_ms

        optimizations = self._decoder.kernel_names()
        graphs = self._plain_engine.graphs
        if graphs and not graphs.fault:
            optimizations = [*optimizations, "graphs"]
        figures = {name: round(value, 3) for name, value in (times | ratios).items()}
        return {"rows": rows, "paths": optimizations, **figures}

    def profile(self, method: str) -> dict[str, Any]:
        """Return the cost by kernel of one step of `method`, such as "plain_step" or "round"."""
        with closing(self._stream(self._engine(method), rows=1)) as stream:
            _warm_up(stream)
            # The profile is a mean over this many steps, which is half as many as a timing covers.
            profiled_steps = STEPS // 2
            device = self._placement.device
            return profile_by_kernel(lambda: next(stream), repeats=profiled_steps, device=device)

    def _make_speculations(self) -> dict[str, Speculation | None]:
        """Return the drafter and the tree of each timed method, by its name in the report."""
        draft_vocab_size = min(DRAFT_VOCAB, self._network.shape.vocab_size)
        eagle = self._random_drafter(Eagle3Head, draft_vocab_size=draft_vocab_size)
        dflash = self._random_drafter(
            DFlashHead, num_layers=_BLOCK_HEAD_LAYERS, block_size=_BLOCK_SIZE
        )
        speculations = {
            "plain_step": None,
            _EAGLE3_ROUND: Speculation({"eagle": eagle}, DynamicTree()),
            "block_round": Speculation({"dflash": dflash}, ChainTree(_BLOCK_SIZE - 1)),
        }
        # These are the sizes that `--tree auto` chooses among. The largest is left out, because it
        # is about the size of the default tree, which is timed above.
        for size in SIZES[:-1]:
            tree = DynamicTree(size.levels, size.nodes, size.width)
            speculations[f"round_of_{size.nodes}"] = Speculation({"eagle": eagle}, tree)
        return speculations

    def _random_drafter(self, head_class: type[Head], **options: Any) -> HeadDrafter:
        """Return a drafter whose head has random weights. `options` go to its `new_fields`."""
        decoder = self._decoder
        fields = head_class.new_fields(self._network.shape, **options)
        config = head_class.parse_config(fields, "the timed head")
        with torch.device("meta"):
            head = head_class(config)
        randomize(head, self._placement)

        output_layers: list[Layer] = [decoder.logits]
        target_ids = None  # This maps each logit to a token. None means the whole vocabulary.
        if head.output_layers():
            output_layers = list(head.output_layers())
            target_ids = torch.arange(config.draft_vocab_size, device=decoder.device)
        drafter = HeadDrafter(
            head=head,
            embed=decoder.embed,
            output_layers=output_layers,
            ids=target_ids,
            like=self._network.like,  # This tensor gives the drafter its dtype and device.
            taps=config.taps_in(self._network.shape),
        )
        # This prepares the drafter for decoding, and gives it the decoder's fast kernels.
        return attach_to_target(decoder, drafter, self._placement)

    def _time_each_method(self, engines: dict[str, Engine], rows: int) -> dict[str, float]:
        """Time every engine and both baselines once, and return milliseconds by figure name."""
        seconds = {}
        for method, engine in engines.items():
            seconds[method], answer = self._time_rounds(engine, rows)
            if method == _EAGLE3_ROUND:
                # The log divides each drafting and verifying time among the rows, so multiplying by
                # `rows` gives the batch's time. The first round is a warm-up, and is left out.
                rounds = answer.rounds[1:]
                draft_times = [round_.draft_time for round_ in rounds]
                verify_times = [round_.verify_time for round_ in rounds]
                seconds["round_draft"] = rows * statistics.median(draft_times)
                seconds["round_verify"] = rows * statistics.median(verify_times)
        seconds["transformers_step"] = self._time_transformers_step(rows)
        seconds["floor"] = self._time_floor(rows)
        return {f"{name}_ms": 1000 * value for name, value in seconds.items()}

    def _time_rounds(self, engine: Engine, rows: int) -> tuple[float, Generation]:
        """Return the mean seconds of one round, and the first row's answer with its log.

        The host's clock is used, so that the work between rounds counts too.
        """
        with closing(self._stream(engine, rows)) as stream:
            answers = _warm_up(stream)
            seconds = self._seconds(lambda: next(stream), repeats=STEPS)
        return seconds, answers[0]

    def _time_transformers_step(self, rows: int) -> float:
        """Return the seconds of one step of transformers' `generate`.

        The prefill's time is removed by subtracting a run that generates only one token.
        """
        prompts = self._prompts(rows).to(self._placement.device)
        generate = partial(
            self._hf_model.generate,
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            pad_token_id=0,
        )
        with_steps = self._seconds(partial(generate, max_new_tokens=1 + STEPS))
        prefill_only = self._seconds(partial(generate, max_new_tokens=1))
        return (with_steps - prefill_only) / STEPS

    def _time_floor(self, rows: int) -> float:
        """Return the seconds needed to read the weights and the cache once.

        The memory's speed is measured by copying the embedding table.
        """
        source = self._network.embed_tokens.weight
        destination = torch.empty_like(source)
        copy_seconds = self._seconds(lambda: destination.copy_(source), repeats=STEPS)
        # A copy moves each number twice, since it both reads and writes it.
        seconds_per_number = copy_seconds / (2 * source.numel())

        shape = self._network.shape
        keys_and_values_per_token = 2 * shape.layers * shape.kv_heads * shape.head_dim
        num_cached = rows * PROMPT_TOKENS * keys_and_values_per_token
        return seconds_per_number * (self._num_weights_read + num_cached)

    def _engine(self, method: str) -> Engine:
        return replace(self._plain_engine, speculation=self._speculations[method])

    def _stream(self, engine: Engine, rows: int) -> Generator[list[Generation], None, None]:
        """Start `rows` answers that will outlast the timing, even if all drafts are accepted."""
        sampling = SamplingParams(max_new_tokens=_BLOCK_SIZE * (STEPS + _SPARE_STEPS))
        return engine.stream([Request(prompt, sampling) for prompt in self._prompts(rows).tolist()])

    def _prompts(self, rows: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(self._decoder.vocab_size, (rows, PROMPT_TOKENS), generator=generator)

    def _seconds(self, work: Callable[[], object], repeats: int = 1) -> float:
        return seconds_of(work, self._placement.device, repeats)


def _warm_up(stream: Generator[list[Generation], None, None]) -> list[Generation]:
    """Run a stream's first two steps, which include the prefill, and return its growing answers."""
    answers = next(stream)
    next(stream)
    return answers


def randomize(model: nn.Module, placement: Placement, code_type: CodeType | None = None) -> None:
    """Fill a model that was built on the meta device with random weights, as if it were loaded.

    With `code_type`, the projections are quantized to that type.
    """
    shapes = stored_shapes(model)

    def random_weight(name: str) -> Tensor:
        if code_type and name.endswith("_proj.weight"):
            return _random_quantized(shapes[name], code_type, placement)
        weight = torch.empty(shapes[name], device=placement.device, dtype=placement.dtype)
        is_norm = weight.dim() == 1
        return weight.normal_(mean=1.0 if is_norm else 0.0, std=0.02)

    load_frozen(model, random_weight, placement)


def _random_quantized(shape: tuple[int, ...], code_type: CodeType, placement: Placement) -> Tensor:
    """Return random weights of about the usual size, in groups of 128 as most checkpoints have."""
    rows, columns = shape
    group_size = 128
    row_bytes, scale = (columns // 2, 4e-3) if code_type == "int4" else (columns, 2e-4)
    codes = torch.randint(256, (rows, row_bytes), dtype=torch.uint8, device=placement.device)
    if code_type == "fp8":
        codes &= 0xFE  # This rules out the code of NaN.
    groups = math.ceil(columns / group_size)
    scales = torch.full((rows, groups), scale, dtype=placement.dtype, device=placement.device)
    return QuantizedTensor(QuantizedMatrix(code_type, codes, scales, group_size))
