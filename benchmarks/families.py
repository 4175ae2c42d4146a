"""Time the tuned path at the shapes of today's targets, with random weights
(docs/reference/performance.md).

python benchmarks/families.py hybrid runs/shapes --llama-cpp llama.cpp
python benchmarks/families.py experts runs/shapes
python benchmarks/families.py memory runs/shapes
python benchmarks/families.py backends HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from eagle.builder.method import Method
from eagle.core.records import Request
from eagle.core.target import Decoder, ForwardBatch
from eagle.core.tree_mask import TreeMask
from eagle.evaluation.peers.llama_server import LlamaCheckout, LlamaServer
from eagle.heads.base import HeadFiles
from eagle.heads.mtp.export import write_into_target
from eagle.heads.mtp.head import MtpHead
from eagle.models.loaded import Models
from eagle.nn.checkpoint import Checkpoint, weight_files
from eagle.nn.weights import stored_tensors
from eagle.options import (
    DEFAULT_TARGET,
    DraftOptions,
    SamplingOptions,
    SamplingParams,
    TargetOptions,
)

PROMPT, STEPS, TURNS = list(range(1000, 1128)), 16, 7
_HYBRID = {"num_hidden_layers": 24, "head_dim": 256, "num_key_value_heads": 2, "vocab_size": 248320}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        **_HYBRID,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    # It has 8 of Qwen3-30B-A3B's 48 layers, 64 of its 128 experts, and a smaller vocabulary.
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 8,
        "hidden_size": 2048,
        "head_dim": 128,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "vocab_size": 49152,
    },
}
Timer = Callable[[], float]


def saved(name: str, folder: Path) -> Path:
    if not (folder := folder / name).exists():
        torch.manual_seed(0)
        config = AutoConfig.for_model(**SHAPES[name], eos_token_id=None)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(DEFAULT_TARGET).save_pretrained(folder)
    return folder


def with_mtp_head(model: Path) -> Path:
    """llama.cpp converts Qwen3.5 only with its MTP head."""
    if not (folder := model.with_name(f"{model.name}-mtp")).exists():
        fields = MtpHead.new_fields(load(model).target.shape)
        head = MtpHead(MtpHead.parse_config(fields, model))
        files = HeadFiles(head.config, fields, stored_tensors(head), None)
        write_into_target(files, model, folder, torch.bfloat16, [])
    return folder


def load(folder: Path | str, **options: Any) -> Models:
    return Models(TargetOptions(str(folder), device="cpu", **options))


def our_step(models: Models) -> Timer:
    """A step includes all the engine's work: sampling, the commit and the stops."""
    method = Method(models, DraftOptions(drafter="none"), SamplingOptions())
    request = Request(PROMPT, SamplingParams(STEPS + 1), ignore_eos=True)
    return lambda: statistics.mean(
        each.round_time for each in method.new_engine().generate([request])[0].rounds
    )


@torch.inference_mode()
def our_tree(models: Models, nodes: int) -> Timer:
    """Verify the root and `nodes` drafts, of which the first two are siblings."""
    decoder: Decoder = models.decoder
    cache = decoder.new_cache(1)
    decoder.forward(ForwardBatch(tokens=torch.tensor([PROMPT]), cache=cache, counts=[len(PROMPT)]))
    mask = TreeMask.of_tree((torch.arange(nodes + 1)[None] - 2).clamp(min=0), nodes)

    @torch.inference_mode()
    def timed() -> float:
        started = time.perf_counter()
        for _ in range(STEPS // 2):
            tokens = torch.randint(decoder.vocab_size, (1, nodes + 1))
            decoder.forward(ForwardBatch(tokens=tokens, cache=cache, mask=mask))
        return (time.perf_counter() - started) / (STEPS // 2)

    return timed


def transformers_step(folder: Path) -> Timer:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    cache = model(torch.tensor([PROMPT[:16]]), logits_to_keep=1).cache

    @torch.inference_mode()
    def timed() -> float:
        started = time.perf_counter()
        for token in PROMPT[: STEPS // 4]:
            model(torch.tensor([[token]]), cache=cache).logits.argmax()
        return (time.perf_counter() - started) / (STEPS // 4)

    return timed


def llama_cpp_step(server: LlamaServer) -> float:
    """Its first token comes from the prompt, as ours does."""
    timings = server.complete(PROMPT, STEPS + 1)["timings"]
    return timings["predicted_ms"] / 1000 / (timings["predicted_n"] - 1)


def reading(size: int) -> Timer:
    """The time in which the same threads read this many bytes, by the faster of two ways."""
    memory = torch.ones(size // 4 // 4096, 4096)

    def timed(read: Callable[[], object]) -> float:
        started = time.perf_counter()
        read()
        return time.perf_counter() - started

    return lambda: min(timed(memory.sum), timed(lambda: memory @ memory[0]))


def report(timers: dict[str, Timer]) -> None:
    """The timers take turns. Each line has the median, and its ratio to the first line's."""
    turns = [[timer() for timer in timers.values()] for _ in range(TURNS + 1)][1:]
    for number, name in enumerate(timers):
        seconds = statistics.median(turn[number] for turn in turns)
        ratio = statistics.median(turn[number] / turn[0] for turn in turns)
        print(f"{name:<34}{1000 * seconds:8.1f} ms {ratio:6.2f}x", flush=True)
    print()


def hybrid(folder: Path, llama_cpp: Path | None) -> None:
    model = with_mtp_head(saved("qwen3.5-0.8b", folder))
    for precision, kind in (("none", "f16"), ("int4", "q4_0")):
        models = load(model, quantize=precision)
        timers = {f"ours, {precision}": our_step(models)}
        timers |= {f"verifying {n} drafts": our_tree(models, n) for n in (3, 4)}
        with ExitStack() as stack, torch.inference_mode():
            if precision == "none":  # Without instructions for it, bfloat16 is slower.
                timers["transformers, float32"] = transformers_step(model)
            if llama_cpp:
                checkout = LlamaCheckout(llama_cpp, folder)
                server = stack.enter_context(checkout.serve(checkout.gguf(model, kind), 1024))
                timers[f"llama.cpp, {kind}"] = partial(llama_cpp_step, server)
            report(timers)


def experts(folder: Path) -> None:
    model, shape = saved("qwen3-moe", folder), SHAPES["qwen3-moe"]
    models = load(model)
    shapes, share = (
        Checkpoint(model).shapes,
        shape["num_experts_per_tok"] / shape["num_experts"],
    )
    used = sum(
        torch.Size(size).numel() * (share if ".experts." in name else "embed" not in name)
        for name, size in shapes.items()
    )
    timers = {f"reading {2 * used / 1e6:.0f} MB": reading(int(2 * used)), "ours": our_step(models)}
    report(timers)


def memory(folder: Path) -> None:
    for name in SHAPES:
        model = saved(name, folder)
        weights = sum(file.stat().st_size for file in weight_files(model))
        for precision in ("none", "int4"):
            command = [sys.executable, __file__, "peak", str(model), "--quantize", precision]
            peak = json.loads(subprocess.check_output(command).splitlines()[-1])
            print(f"{name}, {precision}: {peak / 1e9:.2f} GB for files of {weights / 1e9:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["hybrid", "experts", "memory", "peak", "backends"])
    parser.add_argument("path", type=Path, help="Where the random models are kept, or a model.")
    parser.add_argument("--llama-cpp", type=Path, help="A checkout that has been built.")
    parser.add_argument("--quantize", default="none")
    options = parser.parse_args()
    if options.part == "hybrid":
        hybrid(options.path, options.llama_cpp)
    elif options.part == "backends":
        report({n: our_step(load(options.path, backend=n)) for n in ("fast", "transformers")})
    elif options.part == "peak":
        our_step(load(options.path, quantize=options.quantize))()
        print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    else:
        {"experts": experts, "memory": memory}[options.part](options.path)


if __name__ == "__main__":
    main()
