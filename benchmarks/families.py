"""Time the tuned path at the shapes of today's targets, with random weights.

python benchmarks/families.py hybrid runs/shapes --llama-cpp llama.cpp
python benchmarks/families.py experts runs/shapes
python benchmarks/families.py memory runs/shapes
python benchmarks/families.py backends HuggingFaceTB/SmolLM2-135M-Instruct

`hybrid` times a step of a model with recurrent layers beside transformers and llama.cpp, and
`experts` a step of a mixture of experts beside reading its weights. `memory` measures the peak
memory of both. `backends` times one real model on our own layers and on transformers' modules.
docs/reference/performance.md holds the results.
"""

import argparse
import math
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
from memory_speed import MemorySpeed
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from eagle.builder.method import Method
from eagle.core.records import Request
from eagle.core.target import Decoder, ForwardBatch
from eagle.core.tree_mask import TreeMask
from eagle.evaluation.peers.llama_server import LlamaCheckout, LlamaServer
from eagle.heads.files import HeadFiles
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

PROMPT = list(range(1000, 1128))
CONTEXT = 1024
STEPS = 128  # One timing of an engine covers this many steps, as in the standard workload.
PASSES = 8  # One timing of a bare forward pass covers this many of them.
TURNS = 7  # Each timer is read this many times, after one reading that warms up.
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "head_dim": 256,
        "num_key_value_heads": 2,
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    # This shape has 8 of Qwen3-30B-A3B's 48 layers, half of its experts, and a smaller vocabulary.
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

# llama.cpp's converter merges some matrices of Qwen3.5, and ik_llama.cpp cannot read the result.
# This program runs the converter without those merges.
CONVERT_WITHOUT_MERGES = """
import convert_hf_to_gguf
from conversion.qwen import Qwen3_5TextModel

Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
convert_hf_to_gguf.main()
"""

Timer = Callable[[], float]
"""A function that does some work, and returns the seconds that one step of it took."""


def random_model(shape_name: str, folder: Path) -> Path:
    """Return the folder of a random model of one of the `SHAPES`, and write it if it is missing."""
    model_folder = folder / shape_name
    if not model_folder.exists():
        torch.manual_seed(0)
        config = AutoConfig.for_model(**SHAPES[shape_name], eos_token_id=None)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model_folder)
        AutoTokenizer.from_pretrained(DEFAULT_TARGET).save_pretrained(model_folder)
    return model_folder


def with_mtp_head(model: Path) -> Path:
    """Return a copy of `model` with a random MTP head. llama.cpp converts Qwen3.5 only with one."""
    copy = model.with_name(f"{model.name}-mtp")
    if not copy.exists():
        fields = MtpHead.new_fields(load(model).target.shape)
        head = MtpHead(MtpHead.parse_config(fields, model))
        files = HeadFiles(head.config, fields, stored_tensors(head), vocabulary=None)
        write_into_target(files, model, copy, torch.bfloat16, copies=[])
    return copy


def gguf_for_fork(llama_cpp: Path, model: Path, gguf_type: str) -> Path:
    """Convert the hybrid model to a GGUF file that ik_llama.cpp can read, and return that file."""
    model = model.resolve()
    folder = model.with_name("unmerged")
    folder.mkdir(exist_ok=True)
    checkout = LlamaCheckout(llama_cpp, folder)
    unquantized = checkout.gguf_path(model, "f16")
    if not unquantized.exists():
        arguments = [str(model), "--outtype", "f16", "--outfile", str(unquantized)]
        command = [sys.executable, "-c", CONVERT_WITHOUT_MERGES, *arguments]
        subprocess.run(command, cwd=llama_cpp, stdout=sys.stderr, check=True)
    return checkout.gguf(model, gguf_type)


def load(folder: Path | str, **options: Any) -> Models:
    models = Models(TargetOptions(str(folder), device="cpu", **options))
    models.cores.ignore_other_processes()
    return models


def mean_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - started) / repeats


def our_step_timer(models: Models) -> Timer:
    """Time a plain step with all of the engine's work: sampling, the commit and the stops."""
    method = Method(models, DraftOptions(drafter="none"), SamplingOptions())
    request = Request(PROMPT, SamplingParams(STEPS + 1), ignore_eos=True)

    def timer() -> float:
        (answer,) = method.new_engine().generate([request])
        return statistics.mean(round_.round_time for round_ in answer.rounds)

    return timer


@torch.inference_mode()
def our_tree_timer(models: Models, nodes: int) -> Timer:
    """Time verifying a root and `nodes` drafts, which form two chains below the root."""
    decoder: Decoder = models.decoder
    cache = decoder.new_cache(1)
    decoder.forward(ForwardBatch(tokens=torch.tensor([PROMPT]), cache=cache, counts=[len(PROMPT)]))
    parents = (torch.arange(nodes + 1) - 2).clamp(min=0)
    mask = TreeMask.of_tree(parents[None], nodes)

    def verify() -> None:
        tokens = torch.randint(decoder.vocab_size, (1, nodes + 1))
        decoder.forward(ForwardBatch(tokens=tokens, cache=cache, mask=mask))

    @torch.inference_mode()
    def timer() -> float:
        return mean_seconds(verify, repeats=PASSES)

    return timer


def transformers_step_timer(folder: Path) -> Timer:
    """Time one cached forward pass of transformers' model, in float32."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    cache = model(torch.tensor([PROMPT[:16]]), logits_to_keep=1).cache
    tokens = PROMPT[:PASSES]

    @torch.inference_mode()
    def timer() -> float:
        started = time.perf_counter()
        for token in tokens:
            model(torch.tensor([[token]]), cache=cache).logits.argmax()
        return (time.perf_counter() - started) / len(tokens)

    return timer


def llama_cpp_step_seconds(server: LlamaServer) -> float:
    """Return the mean seconds of llama.cpp's step. As with ours, the prefill makes one token."""
    timings = server.complete(PROMPT, STEPS + 1)["timings"]
    return timings["predicted_ms"] / 1000 / (timings["predicted_n"] - 1)


def report(timers: dict[str, Timer]) -> None:
    """Read the timers in turn. Print each one's median, and its median ratio to the first timer."""
    for timer in timers.values():
        timer()  # This warms up.
    turns = []
    for _ in range(TURNS):
        turns.append({name: timer() for name, timer in timers.items()})

    baseline = next(iter(timers))
    for name in timers:
        seconds = statistics.median(turn[name] for turn in turns)
        ratio = statistics.median(turn[name] / turn[baseline] for turn in turns)
        print(f"{name:<34}{1000 * seconds:8.1f} ms {ratio:6.2f}x", flush=True)
    print()


def peer_timers(
    stack: ExitStack,
    model: Path,
    folder: Path,
    gguf_type: str,
    llama_cpp: Path,
    ik_llama_cpp: Path | None,
) -> dict[str, Timer]:
    """Start each peer's server, which runs until `stack` is closed, and return their timers."""
    checkout = LlamaCheckout(llama_cpp, folder)
    servers = {"llama.cpp": checkout.serve(checkout.gguf(model, gguf_type), CONTEXT)}
    if ik_llama_cpp:
        fork = LlamaCheckout(ik_llama_cpp, folder)
        flags = ["--run-time-repack", "--log-disable"]
        fork_file = gguf_for_fork(llama_cpp, model, gguf_type)
        servers["ik_llama.cpp"] = fork.serve(fork_file, CONTEXT, *flags)

    timers: dict[str, Timer] = {}
    for name, serving in servers.items():
        server = stack.enter_context(serving)
        timers[f"{name}, {gguf_type}"] = partial(llama_cpp_step_seconds, server)
    return timers


def time_hybrid(folder: Path, llama_cpp: Path | None, ik_llama_cpp: Path | None) -> None:
    model = with_mtp_head(random_model("qwen3.5-0.8b", folder))
    gguf_types = {"none": ("f16", "bf16"), "int4": ("q4_0",)}
    for precision in gguf_types:
        models = load(model, quantize=precision)
        timers = {f"ours, {precision}": our_step_timer(models)}
        for nodes in (3, 4):
            timers[f"verifying {nodes} drafts"] = our_tree_timer(models, nodes)

        with ExitStack() as stack, torch.inference_mode():
            if precision == "none":
                # transformers gets float32, since bfloat16 is slower on a CPU without instructions
                # for it.
                timers["transformers, float32"] = transformers_step_timer(model)
            if llama_cpp:
                for gguf_type in gguf_types[precision]:
                    timers |= peer_timers(stack, model, folder, gguf_type, llama_cpp, ik_llama_cpp)
            report(timers)


def time_experts(folder: Path) -> None:
    """Time a step against reading the weights that one token uses."""
    model = random_model("qwen3-moe", folder)
    config = SHAPES["qwen3-moe"]
    active_share = config["num_experts_per_tok"] / config["num_experts"]
    models = load(model)

    # A token reads its own experts, none of the embedding table to speak of, and all the rest.
    num_weights = 0.0
    for name, shape in Checkpoint(model).shapes.items():
        if ".experts." in name:
            num_weights += math.prod(shape) * active_share
        elif "embed" not in name:
            num_weights += math.prod(shape)
    num_bytes = int(num_weights * torch.bfloat16.itemsize)

    memory = MemorySpeed()
    timers = {
        f"reading {num_bytes / 1e6:.0f} MB": lambda: memory.sample() * num_bytes,
        "ours": our_step_timer(models),
    }
    report(timers)


def time_backends(model: Path) -> None:
    timers = {}
    for backend in ("fast", "transformers"):
        timers[backend] = our_step_timer(load(model, backend=backend))
    report(timers)


def measure_memory(folder: Path) -> None:
    """Print each shape's peak memory beside its files' size. Each peak has a process to itself."""
    for name in SHAPES:
        model = random_model(name, folder)
        file_gb = sum(file.stat().st_size for file in weight_files(model)) / 1e9
        for precision in ("none", "int4"):
            command = [sys.executable, __file__, "peak", str(model), "--quantize", precision]
            last_line = subprocess.check_output(command).splitlines()[-1]
            peak_gb = int(last_line) / 1e9
            print(f"{name}, {precision}: {peak_gb:.2f} GB for files of {file_gb:.2f} GB")


def print_peak_bytes(model: Path, precision: str) -> None:
    """Load a model, decode a few tokens, and print this process's peak memory."""
    timer = our_step_timer(load(model, quantize=precision))
    timer()
    peak_kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(1024 * peak_kibibytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["hybrid", "experts", "memory", "peak", "backends"])
    parser.add_argument("path", type=Path, help="Where the random models are kept, or a model.")
    parser.add_argument("--llama-cpp", type=Path, help="A checkout that has been built.")
    parser.add_argument("--ik-llama-cpp", type=Path, help="The same for its fork, ik_llama.cpp.")
    parser.add_argument("--quantize", default="none", help="The precision for `peak`.")
    options = parser.parse_args()

    if options.part == "hybrid":
        time_hybrid(options.path, options.llama_cpp, options.ik_llama_cpp)
    elif options.part == "experts":
        time_experts(options.path)
    elif options.part == "backends":
        time_backends(options.path)
    elif options.part == "memory":
        measure_memory(options.path)
    else:
        print_peak_bytes(options.path, options.quantize)


if __name__ == "__main__":
    main()
