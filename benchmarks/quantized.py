"""Measure quantized checkpoints that llm-compressor and llama.cpp have made from SmolLM2.

    python benchmarks/quantized.py tau MODELS --llama-cpp llama.cpp --compressor env/bin/python

`tau` gives the bundled head's tau on each form of its target. `int4` runs the 1.7B's W4A16 and Q4_0
files under --quantize int4, and gives their speed, their perplexity and their memory.
"""

import multiprocessing
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
import tyro
from racing import (
    news_tokens,
    one_at_a_time,
    our_arm,
    print_header,
    print_row,
    race,
    speedup_cell,
    standard_prompts,
    totals_of,
)
from torch import Tensor
from transformers import AutoModelForCausalLM
from tyro.conf import Positional

from eagle.core.target import prefill_text
from eagle.evaluation.analysis.bootstrap import with_intervals
from eagle.evaluation.peers.llama_server import LlamaCheckout
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.evaluation.report.formatting import format_with_interval
from eagle.models.loaded import Models
from eagle.nn.hub import locate
from eagle.nn.linear import PackedLinear
from eagle.options import DEFAULT_TARGET, TargetOptions

LARGE_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
COMPRESSOR_SCHEMES = {"W8A8": "W8A8", "FP8": "FP8_DYNAMIC", "W4A16": "W4A16"}
FORMS = ("W8A8", "FP8", "Q8_0", "Q4_K_M", "Q4_0", "W4A16")
TREES: dict[str, dict[str, Any]] = {
    "A chain of 4": {"tree": "chain", "levels": 4},
    "Upstream's tree": {"tree": "dynamic"},
}
TAU_TOKENS = 128
CHUNKS = 8
CHUNK_TOKENS = 512


@dataclass(frozen=True)
class Options:
    table: Positional[Literal["tau", "int4"]]
    """The table to measure."""
    models: Positional[Path]
    """The folder in which the quantized files are kept."""
    llama_cpp: Path
    """A checkout of llama.cpp that is built."""
    compressor: Path
    """The Python that has llm-compressor."""


def quantized_path(options: Options, model: str, form: str) -> str:
    """Return where a model lies in a quantized form, and make that form if it is missing."""
    options.models.mkdir(parents=True, exist_ok=True)
    if form not in COMPRESSOR_SCHEMES:
        return str(LlamaCheckout(options.llama_cpp, options.models).gguf(locate(model), form))
    folder = options.models / f"{Path(model).name}-{form}"
    if not (folder / "tokenizer.json").exists():
        worker = Path(__file__).with_name("compressor_worker.py")
        command = [options.compressor, worker, locate(model), COMPRESSOR_SCHEMES[form], folder]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return str(folder)


def print_taus(options: Options) -> None:
    print_header("The target's form", *TREES, "Same text as unquantized")
    paths = {form: quantized_path(options, DEFAULT_TARGET, form) for form in FORMS}
    questions = read_questions(QuestionOptions("mt_bench"))
    original_texts: list[list[int]] = []
    for form, path in ({"Unquantized": DEFAULT_TARGET} | paths).items():
        models = Models(TargetOptions(path, device="cpu"))
        prompts = [models.target.chat.prompt(each.script.history([])) for each in questions]
        cells = []
        for tree in TREES.values():
            arm = our_arm(models, ea_model_path="bundled", drafter="head", **tree)
            results = [arm(batch, TAU_TOKENS) for batch in one_at_a_time(prompts)]
            totals = [result.totals for result in results]
            rates, intervals = with_intervals(lambda pooled: {"tau": pooled.tau}, [totals])
            cells.append(format_with_interval(rates["tau"], intervals["tau"]))

        texts = [result.tokens[0] for result in results]
        original_texts = original_texts or texts
        num_same = sum(
            text == original for text, original in zip(texts, original_texts, strict=True)
        )
        print_row(form, *cells, f"{num_same} of {len(texts)}")


def load_in_int4(path: str) -> Models:
    return Models(TargetOptions(path, device="cpu", quantize="int4"))


def gigabytes_at_loading(path: str) -> tuple[float, float]:
    """Return this process's peak memory after it has loaded a model, and the packed weights."""
    decoder: Any = load_in_int4(path).decoder
    layers: list[Any] = [each for each in decoder.model.modules() if isinstance(each, PackedLinear)]
    packed_bytes = sum(layer.product.panels.nbytes for layer in layers)
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak_kib) * 1024 / 1e9, packed_bytes / 1e9


@torch.inference_mode()
def perplexity(logits_of: Callable[[Tensor], Tensor], chunks: Tensor) -> float:
    losses = [F.cross_entropy(logits_of(chunk)[:-1], chunk[1:]) for chunk in chunks]
    return float(torch.stack(losses).mean().exp())


def our_perplexity(models: Models, chunks: Tensor) -> float:
    decoder = models.decoder
    return perplexity(lambda ids: decoder.logits(prefill_text(decoder, ids).features[0]), chunks)


def transformers_perplexity(path: Path, chunks: Tensor) -> float:
    """Load a folder or a GGUF file with transformers' own loader, and score it in float32."""
    source: Any = path.parent if path.is_file() else path
    file = path.name if path.is_file() else None
    model = AutoModelForCausalLM.from_pretrained(source, gguf_file=file, dtype=torch.float32)
    return perplexity(lambda ids: model(ids[None]).logits[0], chunks)


def print_int4(options: Options) -> None:
    paths = {"Unquantized": str(locate(LARGE_TARGET))}
    paths |= {form: quantized_path(options, LARGE_TARGET, form) for form in ("W4A16", "Q4_0")}
    models = {form: load_in_int4(path) for form, path in paths.items()}
    original = models["Unquantized"]

    arms = {form: our_arm(each, drafter="none") for form, each in models.items()}
    results = race(arms, one_at_a_time(standard_prompts(original)))
    chunks = torch.tensor(news_tokens(original)[: CHUNKS * CHUNK_TOKENS]).view(CHUNKS, -1)

    print_header(
        "Files", "Tokens/s", "Speed", "Perplexity", "In transformers", "Packed GB", "Peak GB"
    )
    for form, path in paths.items():
        with multiprocessing.get_context("spawn").Pool(1) as new_process:
            peak, packed = new_process.apply(gigabytes_at_loading, [path])
        ours = our_perplexity(models[form], chunks)
        theirs = transformers_perplexity(Path(path), chunks)
        print_row(
            form,
            f"{totals_of(results[form]).tokens_per_second:.1f}",
            speedup_cell(results[form], results["Unquantized"]),
            f"{ours:.3f}",
            f"{theirs:.3f} ({ours / theirs - 1:+.2%})",
            f"{packed:.2f}",
            f"{peak:.2f}",
        )


if __name__ == "__main__":
    arguments = tyro.cli(Options)
    {"tau": print_taus, "int4": print_int4}[arguments.table](arguments)
