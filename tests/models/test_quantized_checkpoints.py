"""Quantized checkpoints load where their kernels cannot run, and mean their dequantized weights."""

import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations import finegrained_fp8, hub_kernels
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

import eagle
from eagle import EagleError
from eagle.models.files import TargetFiles
from eagle.models.hf import quantized
from eagle.nn.scales import scaled
from tests import support
from tests.support import TinyModel, edit_json, stock_greedy

PROMPT = [9, 88, 8, 40, 19]
CPU = torch.device("cpu")
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def kernels_asked_for(monkeypatch):
    """The Hub is out of reach. This lists the kernels that were asked of it."""
    names = []

    def offline(name="finegrained-fp8", **options):
        names.append(name)
        raise OSError("the Hub is out of reach")

    monkeypatch.setattr(hub_kernels, "get_kernel", offline)
    monkeypatch.setattr(finegrained_fp8, "load_finegrained_fp8_kernel", offline)
    return names


def real_quantization(name):
    config = json.loads(support.shared(f"data/configs/{name}_config.json").read_text())
    return config["quantization_config"]


def save_both(model, quantize, quantization):
    """Write the folders `quantized` and `plain`, which hold the same numbers."""
    model.save_pretrained("plain")
    model.save_pretrained("quantized")
    plain, stored = {}, {}
    for name, tensor in load_file("plain/model.safetensors").items():
        plain[name], parts = quantize(name, tensor)
        stored |= parts
    save_file(plain, "plain/model.safetensors", {"format": "pt"})
    save_file(stored, "quantized/model.safetensors", {"format": "pt"})
    edit_json(Path("quantized/config.json"), quantization_config=quantization)


def in_fp8_blocks(size):
    def quantize(name, weight):
        if not name.endswith(("proj.weight", "proj_with_mqa.weight")):
            return weight, {name: weight}
        scales = 2.0 ** torch.randint(-8, -4, [math.ceil(n / size) for n in weight.shape])
        spread = scales.kron(torch.ones(size, size))[: weight.shape[0], : weight.shape[1]]
        rounded = (weight / spread).to(torch.float8_e4m3fn)
        return rounded.float() * spread, {name: rounded, f"{name}_scale_inv": scales}

    return quantize


def in_mxfp4(name, weight):
    """The experts get random four-bit numbers, with a power of two for each 32 of them."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return weight, {name: weight}
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-5, -2, codes.shape[:3])
    values = (FP4_VALUES[codes] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    blocks = codes[..., ::2] + 16 * codes[..., 1::2]
    parts = {f"{name}_blocks": blocks, f"{name}_scales": exponents + 127}
    return values, {part: tensor.to(torch.uint8) for part, tensor in parts.items()}


def require_the_plain_models_weights_and_text(**options):
    plain = AutoModelForCausalLM.from_pretrained("plain")
    loaded = support.opened("quantized").load_hf_model(CPU, torch.float32)
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), atol=0, rtol=0)
    model = eagle.load(base_model_path="quantized", device="cpu", drafter="lookup", **options)
    (answer,) = model.generate([PROMPT], max_new_tokens=6)
    assert answer.token_ids == stock_greedy(plain, PROMPT, 6)


@pytest.mark.parametrize(
    ("variant", "kernels"), [("qwen3", "auto"), ("qwen3-moe", "plain"), ("deepseek-v3", "plain")]
)
def test_block_fp8_loads_on_a_cpu(tiny, kernels_asked_for, variant, kernels):
    """Several of these matrices end in a partial block, as one of DeepSeek's does."""
    save_both(tiny(variant).stock, in_fp8_blocks(16), FP8 | {"weight_block_size": [16, 16]})
    require_the_plain_models_weights_and_text(kernels=kernels)
    assert not kernels_asked_for


@pytest.mark.parametrize("name", ["deepseek-ai--DeepSeek-V3", "deepseek-ai--DeepSeek-V3.2"])
def test_deepseeks_matrix_of_576_rows_has_five_blocks(name):
    model = TinyModel(Path(), "deepseek-v3", kv_lora_rank=512, qk_rope_head_dim=64)
    save_both(model.stock, in_fp8_blocks(128), real_quantization(name))
    require_the_plain_models_weights_and_text(kernels="plain")


def test_an_fp8_weight_without_its_scales_is_refused(tiny):
    save_both(tiny("qwen3").stock, in_fp8_blocks(16), FP8 | {"weight_block_size": [16, 16]})
    tensors = load_file("quantized/model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight_scale_inv"]
    save_file(tensors, "quantized/model.safetensors")
    with pytest.raises(EagleError, match=r"without scales: model\.layers\.1\.mlp\.up_proj"):
        eagle.load(base_model_path="quantized", device="cpu", drafter="none")


@pytest.mark.parametrize(
    "quantization", [{"quant_method": "modelopt"}, {"quant_algo": "FP8"}, None]
)
def test_a_method_that_transformers_lacks_is_named(tiny, quantization):
    save_both(tiny("qwen3-moe").stock, in_fp8_blocks(16), quantization or ...)
    Path("quantized/hf_quant_config.json").write_text("{}")
    with pytest.raises(EagleError, match=r"quantized with (modelopt|FP8|ModelOpt), which"):
        eagle.load(base_model_path="quantized", device="cpu", drafter="none")


@pytest.mark.parametrize("config", ["minimal", "openai--gpt-oss-20b"])
def test_mxfp4_loads_on_a_cpu_without_the_hub(kernels_asked_for, config):
    quantization = {"quant_method": "mxfp4"} if config == "minimal" else real_quantization(config)
    save_both(TinyModel(Path(), "gpt-oss", intermediate_size=64).stock, in_mxfp4, quantization)
    require_the_plain_models_weights_and_text(kernels="plain")
    assert not kernels_asked_for


@pytest.mark.parametrize(
    ("method", "capability", "has_hub", "cause"),
    [
        ("fp8", (8, 0), True, "compute capability 8.9"),
        ("fp8", (9, 0), False, "the Hub is out of reach"),
        ("fp8", (9, 0), True, None),
        ("mxfp4", (8, 0), False, "the Hub is out of reach"),
        ("mxfp4", (8, 0), True, None),
    ],
)
def test_a_gpu_dequantizes_only_without_the_kernels_and_says_so(
    monkeypatch, method, capability, has_hub, cause
):
    support.write_lines("config.json", [{"quantization_config": {"quant_method": method}}])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    if has_hub:
        monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, version: None)
        monkeypatch.setattr(finegrained_fp8, "load_finegrained_fp8_kernel", lambda: None)
    files = TargetFiles(".")
    assert quantized.dequantizes(files, torch.device("cuda")) == bool(cause)
    assert [cause in step.cause for step in files.step_downs] == ([True] if cause else [])


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 16), st.integers(1, 16))
def test_each_number_gets_the_scale_of_its_block(rows, columns, block_rows, block_columns):
    scales = torch.rand(math.ceil(rows / block_rows), math.ceil(columns / block_columns))
    expected = scales[torch.arange(rows) // block_rows][:, torch.arange(columns) // block_columns]
    result = scaled(torch.ones(rows, columns), scales, [block_rows, block_columns], "matrix")
    assert torch.equal(result, expected)


def save_in_nf4():
    """As such models are published: all that is not quantized is stored in bfloat16."""
    TinyModel(Path(), "llama", hidden_size=64, intermediate_size=64, vocab_size=320)
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    AutoModelForCausalLM.from_pretrained(
        "target", quantization_config=config, device_map="cpu", dtype=torch.bfloat16
    ).save_pretrained("nf4")
    support.byte_tokenizer().save_pretrained("nf4")


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_an_nf4_target_that_computes_in_bfloat16_trains_a_head_and_decodes_with_it(dtype):
    save_in_nf4()
    model = eagle.load(base_model_path="nf4", drafter="none", device="cpu", dtype=dtype)
    rows = [support.conversation("a", f"answer {n}") for n in range(4)]
    data = support.write_lines("data.jsonl", rows)
    head = model.train(data=data, output_dir="trained", max_steps=1, eval_tokens=4)
    (plain,) = model.generate([PROMPT], max_new_tokens=6)
    options = {"drafter": "head", "ea_model_path": head, "nodes": 3, "max_new_tokens": 6}
    (drafted,) = model.generate([PROMPT], **options)
    assert drafted.rounds[0].nodes == 3
    assert drafted.token_ids == plain.token_ids


def test_a_quantizer_that_overrules_the_type_is_refused_with_the_type_to_give(monkeypatch):
    save_in_nf4()
    monkeypatch.setattr(Bnb4BitHfQuantizer, "update_dtype", lambda self, dtype: torch.float16)
    with pytest.raises(EagleError, match="give --dtype float16"):
        eagle.load(base_model_path="nf4", drafter="none", device="cpu")
