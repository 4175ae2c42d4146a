"""Measure what a bfloat16 cache costs in perplexity.

    python benchmarks/cache_perplexity.py

The text is news from Spec-Bench, cut into chunks. The second half of each chunk is scored.
"""

import torch
import torch.nn.functional as F
from racing import LARGE_TARGET, news_tokens, print_header, print_row

from eagle.core.target import prefill_text
from eagle.models.loaded import Models
from eagle.options import DEFAULT_TARGET, CacheDType, Precision, TargetOptions

CHUNK = 2048
# Each case is a label, a target, its precision, and the number of chunks to score.
CASES: list[tuple[str, str, Precision, int]] = [
    ("135M, unquantized", DEFAULT_TARGET, "none", 8),
    ("135M, int8", DEFAULT_TARGET, "int8", 8),
    ("1.7B, int8", LARGE_TARGET, "int8", 3),
    ("1.7B, int4", LARGE_TARGET, "int4", 3),
]


@torch.inference_mode()
def perplexity(target: str, precision: Precision, cache_dtype: CacheDType, chunks: int) -> float:
    options = TargetOptions(target, device="cpu", quantize=precision, cache_dtype=cache_dtype)
    models = Models(options)
    ids = torch.tensor(news_tokens(models)[: chunks * CHUNK])
    half = CHUNK // 2
    losses = []
    for chunk in ids.view(chunks, CHUNK):
        features = prefill_text(models.decoder, chunk).features
        logits = models.decoder.logits(features[0, half:-1])
        losses.append(F.cross_entropy(logits, chunk[half + 1 :]))
    return float(torch.stack(losses).mean().exp())


def main() -> None:
    print_header("", "Scored tokens", "Perplexity with float32", "With bfloat16", "Change")
    for label, target, precision, chunks in CASES:
        wide = perplexity(target, precision, "float32", chunks)
        narrow = perplexity(target, precision, "bfloat16", chunks)
        scored = f"{chunks * (CHUNK // 2 - 1):,}"
        print_row(label, scored, f"{wide:.3f}", f"{narrow:.3f}", f"{narrow / wide - 1:+.2%}")


if __name__ == "__main__":
    main()
