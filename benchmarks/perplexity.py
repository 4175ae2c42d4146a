"""Compare the perplexity of each precision with that of llama.cpp's on one text.

    python benchmarks/perplexity.py --text wiki.txt --llama-cpp llama.cpp

Both score the second half of each chunk of 512 tokens, as llama-perplexity does.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
import tyro

from eagle.core.target import prefill_text
from eagle.evaluation.peers.llama_server import GGUF_TYPES, LlamaCheckout
from eagle.models.loaded import Models
from eagle.options import DEFAULT_TARGET, Precision, TargetOptions
from eagle.utils.files import read_text

CHUNK = 512


@dataclass(frozen=True)
class Options:
    text: Path
    """A plain text of at least as many chunks as --chunks."""
    llama_cpp: Path
    """A checkout of llama.cpp in which llama-perplexity has been built too."""
    base_model_path: str = DEFAULT_TARGET
    """The model."""
    chunks: int = 8
    """The number of chunks to score."""


@torch.inference_mode()
def our_perplexity(options: Options, models: Models) -> float:
    ids = models.target.chat.encode(read_text(options.text))[: options.chunks * CHUNK]
    half = CHUNK // 2
    losses = []
    for chunk in torch.tensor(ids).view(options.chunks, CHUNK):
        features = prefill_text(models.decoder, chunk).features
        logits = models.decoder.logits(features[0, half:-1])
        losses.append(F.cross_entropy(logits, chunk[half + 1 :]))
    return float(torch.stack(losses).mean().exp())


def llama_cpp_perplexity(options: Options, checkout: LlamaCheckout, gguf_file: Path) -> float:
    command = [str(checkout.programs / "llama-perplexity")]
    command += ["-m", str(gguf_file), "-f", str(options.text)]
    command += ["--chunks", str(options.chunks), "-t", str(torch.get_num_threads())]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])


def main(options: Options) -> None:
    precisions: tuple[Precision, ...] = ("none", "int8", "int4")
    with tempfile.TemporaryDirectory() as folder:
        checkout = LlamaCheckout(options.llama_cpp, Path(folder))
        for precision in precisions:
            target = TargetOptions(options.base_model_path, device="cpu", quantize=precision)
            models = Models(target)
            print(f"ours, {precision}: {our_perplexity(options, models):.4f}", flush=True)
            if precision == "none":
                continue

            gguf_type = GGUF_TYPES[precision]
            gguf_file = checkout.gguf(models.target.folder, gguf_type)
            perplexity = llama_cpp_perplexity(options, checkout, gguf_file)
            print(f"llama.cpp, {gguf_type}: {perplexity:.4f}", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Options))
