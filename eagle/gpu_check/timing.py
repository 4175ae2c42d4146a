"""Time plain steps and rounds at a large model's shape.

The weights are random, because a step costs the same whatever they are. A replayed round also
takes the same time whatever it accepts, so the head is random too.
"""

import statistics
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from eagle.acceptance.exact import ExactRule
from eagle.core.records import Generation, Request
from eagle.drafters.head import beside
from eagle.engine.engine import Engine
from eagle.engine.graphs import graphs_on
from eagle.engine.proposer import Speculation
from eagle.engine.stops import Stops
from eagle.gpu_check.profiling import by_kernel, seconds_of
from eagle.heads.base import Head, HeadDrafter
from eagle.heads.block.dflash import DFlashHead
from eagle.heads.eagle.eagle3 import Eagle3Head
from eagle.models.fast_paths import fast_paths, speed_up
from eagle.models.llama import LlamaDecoder
from eagle.nn.architecture import parse_architecture
from eagle.nn.weights import Placement, load_frozen, stored_shapes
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
PROMPT_TOKENS, STEPS, REPEATS = 400, 32, 3
_Arm = Callable[[int], dict[str, float]]  # It takes the rows, and returns milliseconds.


class SpeedTest:
    def __init__(self, fields: dict[str, Any], placement: Placement) -> None:
        self._placement = placement
        shape = parse_architecture(fields, "the timed model")
        with torch.device("meta"):
            self._decoder = decoder = LlamaDecoder(shape)
        # A step reads every weight, except for the embeddings.
        self._weights_read = sum(each.numel() for each in decoder.parameters())
        self._weights_read -= decoder.embed_tokens.weight.numel()
        randomize(decoder, placement)
        speed_up(decoder, placement)
        eagle = self._drafter(Eagle3Head, draft_vocab_size=min(DRAFT_VOCAB, shape.vocab_size))
        block = self._drafter(DFlashHead, num_layers=5, block_size=16)
        self._speculations = {
            "plain_step": None,
            "round": Speculation({"eagle": eagle}, DynamicTree()),
            "block_round": Speculation({"dflash": block}, ChainTree(15)),
            **{
                f"round_of_{size[1]}": Speculation({"eagle": eagle}, DynamicTree(*size))
                for size in SIZES[:-1]
            },
        }
        stops, graphs = Stops(shape.rope.positions), graphs_on(decoder.device)
        self._plain = Engine(decoder, None, ExactRule(), stops, graphs=graphs)
        with torch.device(placement.device):
            hf_config = AutoConfig.for_model(**fields, eos_token_id=None)
            self._hf_model = AutoModelForCausalLM.from_config(
                hf_config, dtype=placement.dtype
            ).eval()

    def measure(self, rows: int) -> dict[str, Any]:
        """Return medians over interleaved repeats, in milliseconds, and ratios of them."""
        plain, engines = self._plain, {name: self._engine(name) for name in self._speculations}
        engines["eager_round"] = replace(engines["round"], graphs=None)
        arms: dict[str, _Arm] = {name: partial(self.rounds, each) for name, each in engines.items()}
        arms |= {"transformers_step": self._hf_step, "floor": self._floor}
        runs = [{name: arm(rows) for name, arm in arms.items()} for _ in range(1 + REPEATS)][1:]
        times = {
            f"{name}{part}_ms": statistics.median(run[name][part] for run in runs)
            for name, parts in runs[0].items()
            for part in (parts if name == "round" else [""])
        }
        step = times["plain_step_ms"]
        ratios = {
            "plain_step_over_floor": step / times["floor_ms"],
            "speedup_over_transformers": times["transformers_step_ms"] / step,
            **{
                f"{name}_in_plain_steps": times[f"{name}_ms"] / step
                for name, own in self._speculations.items()
                if own
            },
        }
        graphs = ["graphs"] if plain.graphs and not plain.graphs.fault else []
        about = {"rows": rows, "paths": fast_paths(self._decoder) + graphs}
        return about | {name: round(value, 3) for name, value in (times | ratios).items()}

    def profile(self, name: str) -> dict[str, Any]:
        with closing(self._stream(self._engine(name), 1)) as stream:
            next(stream), next(stream)
            return by_kernel(lambda: next(stream), STEPS // 2, self._placement.device)

    def rounds(self, engine: Engine, rows: int) -> dict[str, float]:
        """Time the steps by the host's clock, so that the work between rounds counts too."""
        with closing(self._stream(engine, rows)) as stream:
            answers, _ = next(stream), next(stream)
            times = {"": self._seconds(lambda: [next(stream) for _ in range(STEPS)]) / STEPS}
        for phase in ("draft", "verify"):
            seconds = (getattr(each, f"{phase}_time") for each in answers[0].rounds[1:])
            times[f"_{phase}"] = rows * statistics.median(seconds)
        return {part: 1000 * seconds for part, seconds in times.items()}

    def _engine(self, name: str) -> Engine:
        return replace(self._plain, speculation=self._speculations[name])

    def _stream(self, engine: Engine, rows: int) -> Generator[list[Generation], None, None]:
        sampling = SamplingParams(max_new_tokens=16 * (STEPS + 4))
        return engine.stream([Request(each, sampling) for each in self._prompts(rows).tolist()])

    def _drafter(self, kind: type[Head], **options: Any) -> HeadDrafter:
        decoder, placement = self._decoder, self._placement
        config = kind.parse_config(kind.new_fields(decoder.shape, **options), "the timed head")
        with torch.device("meta"):
            head = kind(config)
        randomize(head, placement)
        layers = head.output_layers()
        ids = torch.arange(config.draft_vocab_size, device=decoder.device) if layers else None
        taps, like = config.taps_in(decoder.shape), decoder.norm.weight
        drafter = HeadDrafter(head, decoder.embed, layers or [decoder.logits], ids, like, taps)
        return beside(decoder, drafter, placement)

    def _hf_step(self, rows: int) -> dict[str, float]:
        ids = self._prompts(rows).to(self._placement.device)
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
        generate = partial(self._hf_model.generate, ids, **options)
        long, short = (self._seconds(partial(generate, max_new_tokens=n)) for n in (1 + STEPS, 1))
        return {"": 1000 * (long - short) / STEPS}

    def _floor(self, rows: int) -> dict[str, float]:
        """Return the time to read the weights and the cache once, at the speed of a large copy."""
        shape, table = self._decoder.shape, self._decoder.embed_tokens.weight
        copy = torch.empty_like(table)
        seconds = self._seconds(lambda: [copy.copy_(table) for _ in range(STEPS)]) / STEPS
        cached = rows * PROMPT_TOKENS * 2 * shape.layers * shape.kv_heads * shape.head_dim
        return {"": 1000 * seconds * (self._weights_read + cached) / (2 * table.numel())}

    def _prompts(self, rows: int) -> Tensor:
        seeded = torch.Generator().manual_seed(0)
        return torch.randint(self._decoder.vocab_size, (rows, PROMPT_TOKENS), generator=seeded)

    def _seconds(self, work: Callable[[], object]) -> float:
        return seconds_of(work, self._placement.device)


def randomize(model: nn.Module, placement: Placement) -> None:
    shapes = stored_shapes(model)

    def read(name: str) -> Tensor:
        weight = torch.empty(shapes[name], device=placement.device, dtype=placement.dtype)
        return weight.normal_(float(weight.dim() == 1), 0.02)

    load_frozen(model, read, placement)
