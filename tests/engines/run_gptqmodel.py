"""gptqmodel's own Python runs this: `run_gptqmodel.py MODEL FOLDER SETTINGS`.

It quantizes a model, loads the result through transformers, and saves that model's logits.
"""

import json
import os
import sys

# On two cores, the library would start fewer workers than it needs.
os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")

import torch
from gptqmodel import GPTQModel, QuantizeConfig
from transformers import AutoModelForCausalLM

source, folder, settings = sys.argv[1:]
texts = [
    f"Number {n} of the list says that {n * 37} birds flew over town {n}. " * 8 for n in range(8)
]
model = GPTQModel.load(source, QuantizeConfig(device="cpu", **json.loads(settings)))
model.quantize(texts, batch_size=8)
model.save(folder)

loaded = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", dtype=torch.float16)
tokens = torch.arange(100, 140)[None]
with torch.no_grad():
    torch.save({"tokens": tokens, "logits": loaded(tokens).logits}, f"{folder}/logits.pt")
