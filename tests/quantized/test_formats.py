"""A quantized checkpoint means its dequantized weights, whichever way it is loaded."""

import json
import math
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations import finegrained_fp8, hub_kernels
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

import eagle
from eagle import EagleError
from eagle.core.target import prefill_text
from eagle.models.files import TargetFiles
from eagle.models.hf import quantized
from eagle.models.placement import Placement
from eagle.nn.architecture import quantization_of
from eagle.nn.quantized.checkpoint import QuantizedCheckpoint
from tests import support
from tests.quantized.matrices import FP4_VALUES
from tests.support import TinyModel, edit_json, stock_greedy

PROMPT = [9, 88, 8, 40, 19]
CPU = torch.device("cpu")
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}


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
    return model._models


@pytest.mark.parametrize(
    ("variant", "kernels"), [("qwen3", "auto"), ("qwen3-moe", "auto"), ("deepseek-v3", "plain")]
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
    models = require_the_plain_models_weights_and_text()
    assert "fused" in models.decoder.kernel_names()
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
def test_several_gpus_get_transformers_layers_unless_those_lack_their_kernels(
    monkeypatch, method, capability, has_hub, cause
):
    support.write_lines("config.json", [{"quantization_config": {"quant_method": method}}])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    if has_hub:
        monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, version: None)
        monkeypatch.setattr(finegrained_fp8, "load_finegrained_fp8_kernel", lambda: None)
    files = TargetFiles(".")
    gpu = torch.device("cuda")
    assert not quantized.is_left_to_transformers(files, gpu, is_spread=False)
    assert quantized.is_left_to_transformers(files, gpu, is_spread=True) == (cause is None)
    assert [cause in step.cause for step in files.step_downs] == ([True] if cause else [])


def words_of(unsigned, bits):
    """Pack the rows of `unsigned` into int32 words, as one stream of bits from the lowest up."""
    rows = []
    for row in unsigned.tolist():
        stream = sum(value << bits * place for place, value in enumerate(row))
        rows.append(list(stream.to_bytes(len(row) * bits // 8, "little")))
    return torch.tensor(rows, dtype=torch.uint8).view(torch.int32)


def in_integers(method, bits=4, symmetric=True, shuffled=False, lowered_zeros=True, extra=None):
    """The projections get random integers, which are stored as GPTQ or as AWQ stores them."""

    def quantize(name, weight):
        if not name.endswith("proj.weight"):
            return weight, {name: weight}
        outputs, inputs = weight.shape
        groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // 32
        codes = torch.randint(2**bits, (inputs, outputs))
        zeros = torch.randint(1, 2**bits, (inputs // 32, outputs))
        if symmetric:
            zeros.fill_(2 ** (bits - 1))
        scales = ((0.5 + torch.rand(zeros.shape)) / 2 ** (bits + 1)).half()

        if method == "awq":
            order = torch.arange(outputs).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
            parts = {
                "qweight": words_of(codes[:, order], 4),
                "qzeros": words_of(zeros[:, order], 4),
            }
        else:
            parts = {"qweight": words_of(codes.T, bits).T.contiguous(), "g_idx": groups.int()}
            parts["qzeros"] = words_of(zeros - int(lowered_zeros), bits)
        parts |= {"scales": scales} | (extra(outputs) if extra else {})
        stored = {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
        return ((codes - zeros[groups]) * scales[groups].float()).T.contiguous(), stored

    return quantize


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
INTEGER_FORMATS = {
    "gptq": (in_integers("gptq"), GPTQ),
    "gptq in activation order": (in_integers("gptq", symmetric=False, shuffled=True), GPTQ),
    "gptq in 2 bits": (in_integers("gptq", 2, symmetric=False), GPTQ | {"bits": 2}),
    "gptq in 3 bits": (in_integers("gptq", 3, symmetric=False), GPTQ | {"bits": 3}),
    "gptq in 8 bits": (in_integers("gptq", 8, symmetric=False), GPTQ | {"bits": 8}),
    "gptq_v2": (
        in_integers("gptq", symmetric=False, lowered_zeros=False),
        GPTQ | {"checkpoint_format": "gptq_v2"},
    ),
    "autogptq": (in_integers("gptq", extra=lambda outputs: {"bias": torch.zeros(outputs)}), GPTQ),
    "awq": (in_integers("awq", symmetric=False), AWQ),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("llama"), "llama", **SIZES).stock


@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_gptq_and_awq_run_on_our_own_layers(llama, name):
    save_both(llama, *INTEGER_FORMATS[name])
    models = require_the_plain_models_weights_and_text()
    assert models.target.implementation == "fast"
    assert models.decoder.kernel_names() == ["panels", "fused"]


def test_a_bias_that_the_model_would_drop_is_refused_unless_it_is_zero(llama):
    save_both(llama, in_integers("gptq", extra=lambda n: {"bias": torch.ones(n)}), GPTQ)
    for backend in ("fast", "transformers"):
        with pytest.raises(EagleError, match=r"proj\.bias"):
            eagle.load(base_model_path="quantized", device="cpu", drafter="none", backend=backend)


def save_compressed(model, scheme_name, **changes):
    """Save `model` as compressed-tensors does. Return the weights that the library reads back."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(scheme_name, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    settings = scheme.weights
    scheme.format = infer_module_format(torch.nn.Linear, scheme)
    compressor = BaseCompressor.get_value_from_registry(scheme.format.value)

    def quantize(name, weight):
        if not name.endswith("proj.weight"):
            return weight, {name: weight}
        height, width = settings.block_structure or (1, settings.group_size or weight.shape[1])
        if settings.strategy == "tensor":
            height = len(weight)
        blocks = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        tensors = {"weight": weight}
        if settings.strategy == "tensor_group":
            tensors["weight_global_scale"] = generate_gparam(*weight.aminmax())
        tensors["weight_scale"], tensors["weight_zero_point"] = calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), settings, tensors.get("weight_global_scale")
        )
        tensors = compressor.compress(tensors, scheme)
        prefix = name.removesuffix("weight")
        stored = {prefix + part: tensor.contiguous() for part, tensor in tensors.items()}
        if scheme.input_activations and not scheme.input_activations.dynamic:
            stored[f"{prefix}input_scale"] = torch.ones(1)
        return compressor.decompress(tensors, scheme)["weight"].float(), stored

    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    config["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    save_both(model, quantize, config | {"format": scheme.format.value, "ignore": ["lm_head"]})


COMPRESSED = {
    "W4A16": {"group_size": 32},
    "W4A16_ASYM": {"group_size": 32},
    "W8A16": {"group_size": 32},
    "W8A8": {},
    "FP8": {},
    "FP8_DYNAMIC": {},
    "FP8_BLOCK": {"block_structure": [32, 32]},
    "MXFP4A16": {},
    "MXFP8A16": {},
    "NVFP4A16": {},
}


@pytest.mark.needs("compressed_tensors")
@pytest.mark.parametrize("scheme", COMPRESSED)
def test_each_scheme_of_compressed_tensors_means_what_its_library_says(llama, scheme):
    save_compressed(llama, scheme, **COMPRESSED[scheme])
    checkpoint = TargetFiles("quantized").checkpoint
    ours = {name: checkpoint.read(name) for name in checkpoint.shapes}
    # The library rounds the weights of NVFP4 to bfloat16, whatever type is asked for.
    error = 2**-8 if scheme == "NVFP4A16" else 0
    torch.testing.assert_close(ours, load_file("plain/model.safetensors"), rtol=error, atol=1e-7)


@pytest.mark.needs("compressed_tensors")
def test_w4a16_gives_the_ids_of_transformers_own_loader(llama):
    save_compressed(llama, "W4A16", group_size=32)
    theirs = AutoModelForCausalLM.from_pretrained("quantized")
    model = eagle.load(base_model_path="quantized", device="cpu", drafter="lookup")
    assert model.generate([PROMPT], max_new_tokens=9)[0].token_ids == stock_greedy(
        theirs, PROMPT, 9
    )


@pytest.mark.needs("compressed_tensors")
def test_columns_in_activation_order_are_put_back(llama):
    save_compressed(llama, "W4A16", group_size=32)
    name = "model.layers.0.mlp.up_proj.weight"
    tensors = load_file("quantized/model.safetensors")
    groups = torch.randperm(64).int() // 32
    save_file(tensors | {f"{name}_g_idx": groups}, "quantized/model.safetensors")
    config = json.loads(Path("quantized/config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    edit_json(Path("quantized/config.json"), **config)

    scales = tensors[f"{name}_scale"]
    integers = load_file("plain/model.safetensors")[name] / scales.repeat_interleave(32, 1)
    expected = integers.round() * scales[:, groups]
    assert torch.equal(TargetFiles("quantized").checkpoint.read(name), expected)


@pytest.mark.parametrize(
    ("variant", "backend"), [("llama", "fast"), ("llama", "transformers"), ("qwen3-moe", "auto")]
)
def test_quantize_keeps_the_checkpoints_integers(variant, backend):
    sizes = SIZES | ({"moe_intermediate_size": 32} if "moe" in variant else {})
    save_both(TinyModel(Path(), variant, **sizes).stock, *INTEGER_FORMATS["gptq"])
    models = support.load_models("quantized", quantize="int4", backend=backend)
    assert models.decoder.kernel_names() == ["int4 as stored", "int8", "fused"]

    with torch.inference_mode():  # Only the activations and the output layer are rounded.
        expected = AutoModelForCausalLM.from_pretrained("plain")(torch.arange(100)[None]).logits
        logits = models.decoder.logits(prefill_text(models.decoder, torch.arange(100)).features)
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.05
    drafted = support.make_engine(models, None, {"drafter": "lookup", "tree": "chain"})
    plain = support.make_engine(models, None)
    assert support.run(drafted, PROMPT * 2, 12).tokens == support.run(plain, PROMPT * 2, 12).tokens


@pytest.mark.parametrize("backend", ["fast", "transformers"])
def test_a_cpu_never_holds_more_than_one_layer_unpacked(llama, backend, monkeypatch):
    save_both(llama, *INTEGER_FORMATS["awq"])
    events = []
    read, pack = QuantizedCheckpoint.read_quantized, Placement.pack

    def noted_read(checkpoint, name):
        events.append(name)
        return read(checkpoint, name)

    def noted_pack(*arguments, **options):
        events.append("pack")
        return pack(*arguments, **options)

    monkeypatch.setattr(QuantizedCheckpoint, "read_quantized", noted_read)
    monkeypatch.setattr(Placement, "pack", noted_pack)
    assert support.load_models("quantized", backend=backend).decoder
    for between_packs in " ".join(events).split("pack"):
        assert len(set(re.findall(r"layers\.(\d)\S*proj", between_packs))) <= 1


def test_a_quantized_checkpoint_drafts_and_teaches(llama):
    save_both(llama, *INTEGER_FORMATS["awq"])
    for folder in ("plain", "quantized"):
        support.byte_tokenizer().save_pretrained(folder)
    model = eagle.load(base_model_path="plain", device="cpu", drafter_path="quantized")
    (answer,) = model.generate([PROMPT], tree="chain", levels=3, max_new_tokens=9)
    assert [round_.accepted for round_ in answer.rounds] == [3, 3]

    data = support.write_lines("d.jsonl", [support.conversation("a", f"b {n}") for n in range(4)])
    heads = []
    for folder in ("plain", "quantized"):
        teacher = eagle.load(base_model_path=folder, device="cpu", drafter="none")
        head = teacher.train(data=data, output_dir=f"{folder}-head", max_steps=2, eval_tokens=4)
        heads.append(load_file(head / "model.safetensors"))
    torch.testing.assert_close(*heads)


LAYER = "model.layers.1.mlp.up_proj"
DAMAGES = {
    "a missing part": (lambda tensors: tensors.pop(f"{LAYER}.qzeros"), "qzeros is missing"),
    "scales of another shape": (
        lambda tensors: tensors.update(
            {f"{LAYER}.scales": tensors[f"{LAYER}.scales"][:, :8].clone()}
        ),
        r"up_proj\.weight in .* cannot be read as gptq: its groups",
    ),
    "scales that are not finite": (
        lambda tensors: tensors[f"{LAYER}.scales"].fill_(torch.inf),
        r"up_proj\.weight in .* not finite",
    ),
    "uneven groups": (lambda tensors: tensors[f"{LAYER}.g_idx"].zero_(), "do not have 32 columns"),
    "another type": (
        lambda tensors: tensors.update({f"{LAYER}.qweight": tensors[f"{LAYER}.qweight"].float()}),
        "not int32",
    ),
}


@pytest.mark.parametrize("backend", ["fast", "transformers"])
@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_checkpoint_is_refused_with_the_tensor_and_the_cause(llama, name, backend):
    damage, cause = DAMAGES[name]
    save_both(llama, *INTEGER_FORMATS["gptq"])
    tensors = load_file("quantized/model.safetensors")
    damage(tensors)
    save_file(tensors, "quantized/model.safetensors")
    with pytest.raises(EagleError, match=cause):
        eagle.load(base_model_path="quantized", device="cpu", drafter="none", backend=backend)


def test_a_cut_checkpoint_is_refused(llama):
    save_both(llama, *INTEGER_FORMATS["awq"])
    file = Path("quantized/model.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(EagleError, match=r"model\.safetensors is missing or damaged"):
        eagle.load(base_model_path="quantized", device="cpu", drafter="none")


ROTATED = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (GPTQ | {"checkpoint_format": "marlin"}, "the layout 'marlin'"),
        (AWQ | {"version": "gemv"}, "the layout 'gemv'"),
        (GPTQ | {"rotation": "hadamard"}, "rotates"),
        (AWQ | {"rotation": "random"}, "rotates"),
        ({"quant_method": "compressed-tensors", "transform_config": ROTATED}, "rotates"),
        (
            {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}},
            "sparse format sparse-bitmask",
        ),
        ({"quant_method": "compressed-tensors", "config_groups": 3}, "is not valid"),
    ],
)
def test_a_variant_that_would_be_misread_is_refused_by_name(llama, settings, cause):
    save_both(llama, in_integers("gptq"), settings)
    with pytest.raises(EagleError, match=cause):
        eagle.load(base_model_path="quantized", device="cpu", drafter="none")


def test_a_missing_package_is_named(llama, monkeypatch):
    save_both(llama, in_integers("gptq"), {"quant_method": "compressed-tensors"})
    monkeypatch.setitem(sys.modules, "compressed_tensors.quantization", None)
    with pytest.raises(EagleError, match=r"needs compressed_tensors.*install '\.\[quantized\]'"):
        eagle.load(base_model_path="quantized", device="cpu", drafter="none")


def test_every_published_quantization_config_is_read_or_refused_by_name(llama):
    llama.save_pretrained("model")
    outcomes = Counter()
    for file in support.shared("data/configs").glob("*_config.json"):
        settings = quantization_of(json.loads(file.read_text()))
        if settings:
            edit_json(Path("model/config.json"), quantization_config=settings)
            files = TargetFiles("model")
            assert files.checkpoint.shapes
            outcomes[files.quant_method or "modelopt", files.is_read_here] += 1
    assert set(outcomes) == {
        ("fp8", True),
        ("mxfp4", True),
        ("compressed-tensors", True),
        ("modelopt", False),
    }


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


def test_settings_that_are_only_in_autogptqs_own_file_are_pointed_out(llama):
    save_both(llama, in_integers("gptq"), None)
    Path("quantized/quantize_config.json").write_text('{"bits": 4}')
    with pytest.raises(EagleError, match=r"only in quantize_config\.json"):
        eagle.load(base_model_path="quantized", device="cpu", drafter="none")
