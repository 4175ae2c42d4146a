"""Compare the perplexity of each precision with that of llama.cpp's on one text.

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
def ours(options: Options, models: Models) -> float:
    ids = models.target.chat.encode(read_text(options.text))[: options.chunks * CHUNK]
    decoder, losses = models.decoder, []
    for chunk in torch.tensor(ids).view(options.chunks, CHUNK):
        features = prefill_text(decoder, chunk).features
        logits = decoder.logits(features[0, CHUNK // 2 : -1])
        losses.append(F.cross_entropy(logits, chunk[CHUNK // 2 + 1 :]))
    return float(torch.stack(losses).mean().exp())


def theirs(options: Options, checkout: LlamaCheckout, model: Path) -> float:
    flags = [
        "-m",
        model,
        "-f",
        options.text,
        "--chunks",
        options.chunks,
        "-t",
        torch.get_num_threads(),
    ]
    command = list(map(str, [checkout.programs / "llama-perplexity", *flags]))
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])


def main(options: Options) -> None:
    precisions: tuple[Precision, ...] = ("none", "int8", "int4")
    with tempfile.TemporaryDirectory() as folder:
        checkout = LlamaCheckout(options.llama_cpp, Path(folder))
        for precision in precisions:
            models = Models(
                TargetOptions(options.base_model_path, device="cpu", quantize=precision)
            )
            print(f"ours, {precision}: {ours(options, models):.4f}", flush=True)
            if precision != "none":
                kind = GGUF_TYPES[precision]
                model = checkout.gguf(models.target.folder, kind)
                print(f"llama.cpp, {kind}: {theirs(options, checkout, model):.4f}", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Options))
