"""Files that llm-compressor, llama.cpp and gptqmodel have really written."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import eagle
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.nn.hub import locate
from eagle.options import DEFAULT_TARGET
from tests import support
from tests.engines.conftest import from_environment
from tests.support import ROOT, TinyModel, stock_greedy

NEW_TOKENS = 48
CPU = torch.device("cpu")


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]


def require_the_ids_of(reference, path, prompts):
    model = eagle.load(base_model_path=path, ea_model_path="bundled", device="cpu")
    assert [model.encode(each.turns[0]) for each in read_questions(QuestionOptions())] == prompts
    answers = model.generate(prompts, nodes=16, max_new_tokens=NEW_TOKENS)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.token_ids == stock_greedy(reference, prompt, NEW_TOKENS)
    assert answers.tau > 1.5
    assert model._models.decoder.kernel_names() == ["panels", "fused"]


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8", "FP8_DYNAMIC"])
def test_llm_compressors_files_give_transformers_ids(scheme, prompts):
    python = from_environment("EAGLE_COMPRESSOR_PYTHON")
    run(python, ROOT / "benchmarks/compressor_worker.py", locate(DEFAULT_TARGET), scheme, "model")

    # transformers dequantizes at the first pass. It would also round the activations.
    from compressed_tensors.quantization import disable_quantization

    reference = AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    reference(torch.tensor([[1]]))
    reference.apply(disable_quantization)
    require_the_ids_of(reference, "model", prompts)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_llama_cpps_files_give_transformers_ids(llama_cpp, kind, prompts):
    file = llama_cpp.gguf(locate(DEFAULT_TARGET), kind)
    reference = AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, dtype=torch.float32
    )
    require_the_ids_of(reference, file, prompts)


LLAMA3 = {"rope_parameters": support.LLAMA3_ROPE | {"original_max_position_embeddings": 8192}}
FAMILIES = {
    "llama": {},
    "llama3": LLAMA3 | {"max_position_embeddings": 131072},
    "llama-tied": {},
    "llama-biased": {},
    "llama-linear": {},
    "mistral": {"sliding_window": None, "head_dim": 16},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {},
    "qwen3-moe": {"head_dim": 16, "norm_topk_prob": True},
    "gemma3": {
        "layer_types": ...,
        "num_hidden_layers": 6,
        "query_pre_attn_scalar": 8,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "qwen3.5": {"layer_types": ..., "num_hidden_layers": 4, "head_dim": 256},
    "qwen3.5-moe": {"layer_types": ..., "num_hidden_layers": 4, "head_dim": 256},
    "lfm2": {},
}


# The converter recognizes a tokenizer by its hash, which depends on the model's family.
WITH_ANY_TOKENIZER = """
import os, runpy, sys
del sys.argv[0]
sys.path[:0] = [folder := os.path.dirname(sys.argv[0]), f"{folder}/gguf-py"]
import conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *arguments: "smollm"
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("variant", FAMILIES)
def test_a_model_that_llama_cpp_converts_is_still_the_same_model(variant):
    converter = from_environment("EAGLE_LLAMA_CPP") / "convert_hf_to_gguf.py"
    model = TinyModel(Path(), variant, vocab_size=49152, **FAMILIES[variant]).stock
    AutoTokenizer.from_pretrained(DEFAULT_TARGET).save_pretrained("target")
    flags = ["--outtype", "f32", "--outfile", "model.gguf"] + ["--no-mtp"] * ("3.5" in variant)
    run(sys.executable, "-c", WITH_ANY_TOKENIZER, converter, "target", *flags)

    converted = support.opened("model.gguf")
    tokens = torch.randint(49152, (1, 100))
    with torch.no_grad():
        logits = converted.load_hf_model(CPU, torch.float32)(tokens).logits
        torch.testing.assert_close(logits, model(tokens).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 4, "desc_act": True, "sym": False},
        {"bits": 3},
        {"bits": 4, "method": "awq", "format": "gemm", "sym": False},
    ],
    ids=["gptq in activation order", "gptq in 3 bits", "awq"],
)
def test_gptqmodels_files_give_transformers_logits(settings):
    python = from_environment("EAGLE_GPTQMODEL_PYTHON")
    AutoModelForCausalLM.from_pretrained(DEFAULT_TARGET, num_hidden_layers=3).save_pretrained("cut")
    AutoTokenizer.from_pretrained(DEFAULT_TARGET).save_pretrained("cut")
    script = Path(__file__).with_name("run_gptqmodel.py")
    run(python, script, "cut", "model", json.dumps(settings | {"group_size": 64}))

    theirs = torch.load("model/logits.pt")
    with torch.no_grad():
        logits = support.opened("model").load_hf_model(CPU, torch.float32)(theirs["tokens"]).logits
    errors = (logits - theirs["logits"]).norm(dim=-1) / logits.norm(dim=-1)
    assert errors.max() < 0.02  # transformers' layers compute in half precision.
