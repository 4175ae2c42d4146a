"""Quantize a model with llm-compressor. This runs in that library's own environment.

    python benchmarks/compressor_worker.py MODEL W4A16 FOLDER

The weights are rounded to the nearest level, which needs no calibration data.
"""

import math
import sys

from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(source: str, scheme_name: str, folder: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    scheme = preset_name_to_scheme(scheme_name, ["Linear"])
    if scheme.weights.group_size:
        # A group must divide a row, and the usual 128 does not divide the 135M's 576.
        scheme.weights.group_size = math.gcd(scheme.weights.group_size, model.config.hidden_size)

    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe)
    model.save_pretrained(folder, save_compressed=True)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
