"""GGUF files mean what they mean in transformers, with the settings that it drops put back."""

import os
import sys
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import torch
from transformers import AutoModelForCausalLM

import eagle
from eagle import EagleError
from eagle.models.gguf_files import GgufFiles
from eagle.nn.quantized.gguf_file import GgufFile
from eagle.nn.quantized.tensor import dequantized
from tests import support
from tests.quantized.matrices import random_blocks
from tests.support import LLAMA3_ROPE, refusal, stock_greedy

PROMPT = [9, 88, 8, 40, 19, 9, 88]
TYPES = gguf.GGMLQuantizationType
WIDTH = 256  # A row of the K types has this many weights.


def write_gguf(
    path="tiny.gguf", kind="Q4_0", architecture="llama", settings=(), tensors=(), **kinds
):
    """Write a random model of one layer. `kinds` gives some tensors another type than `kind`."""
    writer = gguf.GGUFWriter(path, architecture)
    numbers = {
        "block_count": 1,
        "context_length": 128,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 64,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
    } | dict(settings)
    for key, value in numbers.items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add[type(value)](f"{architecture}.{key}", value)

    tokenizer = support.byte_tokenizer()
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*tokenizer.convert_ids_to_tokens(range(258)), "~~"])
    writer.add_token_types([1] * 256 + [3, 3, 1])
    writer.add_token_merges(["~ ~"])
    writer.add_eos_token_id(256)
    writer.add_eot_token_id(257)
    writer.add_chat_template(support.CHATML)

    rows = {"attn_q": WIDTH, "attn_k": 128, "attn_v": 128, "attn_output": WIDTH}
    rows |= {"ffn_gate": WIDTH, "ffn_up": WIDTH, "ffn_down": WIDTH}
    rows = {f"blk.0.{name}": count for name, count in rows.items()}
    for name, count in (rows | {"token_embd": 259, "output": 259}).items():
        ggml_type = TYPES[kinds.get(name.removeprefix("blk.0."), kind)]
        if ggml_type == TYPES.F16:
            writer.add_tensor(f"{name}.weight", (0.1 * torch.randn(count, WIDTH)).half().numpy())
        else:
            blocks = random_blocks(ggml_type, (count, WIDTH))
            writer.add_tensor(f"{name}.weight", blocks, raw_dtype=ggml_type)
    norms = ("blk.0.attn_norm.weight", "blk.0.ffn_norm.weight", "output_norm.weight")
    for name, tensor in (
        {name: 1 + torch.randn(WIDTH) / 9 for name in norms} | dict(tensors)
    ).items():
        writer.add_tensor(name, tensor.numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def load(path="tiny.gguf", **options):
    return eagle.load(base_model_path=path, **{"device": "cpu", "drafter": "none"} | options)


def text_of(model, **options):
    return model.generate([PROMPT], max_new_tokens=8, **options)[0].token_ids


@pytest.mark.parametrize(
    "kinds",
    [
        {"kind": "Q4_0", "output": "Q6_K"},
        {"kind": "Q8_0"},
        {"kind": "Q4_K", "attn_v": "Q6_K", "ffn_down": "Q5_0", "token_embd": "Q5_K"},
        {"kind": "F16", "attn_k": "IQ4_NL"},
    ],
    ids=["Q4_0", "Q8_0", "Q4_K_M", "F16 and IQ4_NL"],
)
def test_a_file_gives_the_weights_and_the_ids_of_transformers(kinds):
    write_gguf(**kinds)
    theirs = AutoModelForCausalLM.from_pretrained(".", gguf_file="tiny.gguf", dtype=torch.float32)
    theirs.generation_config.eos_token_id = [256, 257]
    ours = support.opened("tiny.gguf").load_hf_model(torch.device("cpu"), torch.float32)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-7)
    model = load()
    assert text_of(model, drafter="lookup") == stock_greedy(theirs, PROMPT, 8)
    assert model._models.decoder.kernel_names() == ["panels", "fused"]


def test_quantize_keeps_q4_0_and_q8_0():
    write_gguf(output="Q8_0")
    model = load(quantize="int4")
    assert model._models.decoder.kernel_names() == ["int4 as stored", "int8 as stored", "fused"]
    assert text_of(model, drafter="lookup") == text_of(model)


def test_a_file_brings_its_tokenizer_and_its_ends_and_can_draft_and_resume(questions):
    write_gguf()
    model = load(drafter="model", drafter_path="tiny.gguf", tree="chain", levels=3)
    assert model.tokenizer.decode(model.encode("a")) == "<|s|>user\na<|e|>\n<|s|>assistant\n"
    assert model._models.target.eos_token_ids == {256, 257}
    options = {"question_file": questions[1], "answer_file": "run.jsonl", "max_new_tokens": 9}
    assert model.evaluate(question_end=1, **options)["tau"] == 4

    write_gguf()
    with pytest.raises(EagleError, match=r"different .*target_weights"):
        load(drafter="model", drafter_path="tiny.gguf", tree="chain", levels=3).evaluate(**options)


def test_llama_3s_rope_scaling_is_recovered_from_its_divisors():
    rope = LLAMA3_ROPE | {"original_max_position_embeddings": 8192}
    wavelengths = 2 * torch.pi * 5e5 ** (torch.arange(32) / 32)
    unscaled_share = ((8192 / wavelengths - 1) / 3).clamp(0, 1)
    divisors = 1 / (unscaled_share + (1 - unscaled_share) / 8)
    write_gguf(settings={"context_length": 131072}, tensors={"rope_freqs.weight": divisors})
    assert support.opened("tiny.gguf").rope_parameters == rope

    write_gguf(tensors={"rope_freqs.weight": divisors.flip(0)})
    with pytest.raises(EagleError, match="not Llama 3's"):
        load()


def test_a_stated_rope_scaling_is_applied():
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 32}
    write_gguf(settings={f"rope.scaling.{key}": value for key, value in scaling.items()})
    rope = GgufFiles("tiny.gguf").config["rope_parameters"]
    assert rope == support.YARN | {"rope_theta": 5e5}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"architecture": "falcon"},
            "the architecture falcon, and GGUF can be read only for llama",
        ),
        ({"settings": {"expert_count": 8}}, "holds a Mixtral"),
        ({"settings": {"rope.scaling.type": "longrope"}}, "'longrope'"),
        ({"settings": {"block_count": 2}}, r"missing tensors: model\.layers\.1"),
        ({"settings": {"attention.head_count_kv": 4}}, r"k_proj\.weight"),
        ({"settings": {"attention.head_count_kv": 1}}, r"k_proj\.weight"),
        ({"tensors": {"blk.0.extra.weight": torch.ones(4)}}, r"unexpected tensors: .*extra"),
        ({"path": "tiny-00001-of-00002.gguf"}, "llama-gguf-split --merge"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(fields, cause):
    with pytest.raises(EagleError, match=cause):
        load(write_gguf(**fields))


@pytest.mark.parametrize("kept", [0, 3, 30, 1000, 5000, 100_000, -1])
def test_a_cut_file_gets_a_clear_error(kept, capsys):
    file = write_gguf()
    file.write_bytes(file.read_bytes()[:kept])
    message = refusal(capsys, "generate", "a", "--base-model-path", file, "--drafter", "none")
    assert "tiny.gguf is damaged, cut short or not a GGUF file" in message


def test_a_joined_tensor_is_split_without_being_dequantized():
    file = GgufFile(write_gguf())
    whole = file.read_quantized("blk.0.ffn_up.weight")
    file.split("blk.0.ffn_up.weight", "first", "second", second_rows=56)
    parts = [file.read_quantized(name) for name in ("first", "second")]
    assert [part.matrix.shape for part in parts] == [(200, WIDTH), (56, WIDTH)]
    assert torch.equal(torch.cat(parts), whole)


def test_a_scale_that_is_not_finite_is_named():
    file = write_gguf()
    (tensor,) = [each for each in gguf.GGUFReader(file, "r+").tensors if "ffn_up" in each.name]
    tensor.data[0, :2] = 0xFF
    with pytest.raises(EagleError, match=r"blk\.0\.ffn_up\.weight in tiny\.gguf .* not finite"):
        load()


def test_a_file_on_the_hub_is_named_after_its_repository(monkeypatch):
    asked = []

    def download(*arguments, revision):
        asked.append((*arguments, revision))
        return str(write_gguf())

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert support.opened("owner/model@v2/small/tiny.gguf").vocab_size == 259
    assert asked == [("owner/model", "small/tiny.gguf", "v2")]

    os.makedirs("owner/model")
    with pytest.raises(EagleError, match=r"owner/model/other\.gguf does not exist"):
        load("owner/model/other.gguf")


def test_the_missing_package_is_named(monkeypatch):
    write_gguf()
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(EagleError, match=r"needs gguf .*install '\.\[quantized\]'"):
        load()


@pytest.mark.parametrize(
    "stray",
    [
        '{"tokenizer_class": "BertTokenizer"}',
        '{"auto_map": {"AutoTokenizer": ["custom.Tokenizer", null]}}',
    ],
)
def test_another_models_files_beside_a_gguf_file_are_ignored(stray):
    write_gguf()
    Path("tokenizer_config.json").write_text(stray)
    text = "Two  Words\n"
    expected = support.byte_tokenizer().encode(text, add_special_tokens=False)
    assert load().tokenizer.encode(text, add_special_tokens=False) == expected


def test_a_gguf_file_in_the_wrong_place_gets_advice():
    Path("downloads").mkdir()
    write_gguf("downloads/tiny.gguf")
    with pytest.raises(EagleError, match=r"such as downloads/tiny\.gguf"):
        load("downloads")
    with pytest.raises(EagleError, match="--drafter-path"):
        load("downloads/tiny.gguf", drafter="auto", ea_model_path="downloads/tiny.gguf")


@pytest.mark.parametrize("kind", ["Q4_0", "Q6_K", "Q5_K"])
def test_a_matrix_that_is_read_in_parts_is_the_same(kind, monkeypatch):
    file = GgufFile(write_gguf(kind=kind))
    whole = dequantized(file.read_quantized("output.weight"))
    monkeypatch.setattr("eagle.nn.quantized.ggml._BYTES_AT_ONCE", 5000)
    assert torch.equal(dequantized(file.read_quantized("output.weight")), whole)
