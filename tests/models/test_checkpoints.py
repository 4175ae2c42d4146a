"""A checkpoint means here what it means to transformers and to PEFT, or it is refused."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, BitsAndBytesConfig

import eagle
from eagle import EagleError
from eagle.text.chat import Chat
from tests import support
from tests.support import TOY, TinyModel, edit_json, refusal, stock_greedy

PROMPT = [9, 88, 8, 40, 19]
SIZES = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
FAMILIES = {
    "gemma4_text": {
        "head_dim": 8,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 4,
        "tie_word_embeddings": False,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "granitemoehybrid": MAMBA
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 8,
    },
}


def decoded(folder, tokens=8, **options):
    model = eagle.load(base_model_path=folder, device="cpu", **{"drafter": "none"} | options)
    return model.generate([PROMPT], max_new_tokens=tokens)[0]


def saved(model, folder="model"):
    model.save_pretrained(folder)
    support.byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def with_tensors(folder, **changes):
    file = folder / "model.safetensors"
    save_file(load_file(file) | changes, file, {"format": "pt"})


def t5(**changes):
    sizes = {"d_model": 16, "d_ff": 24, "d_kv": 4, "num_heads": 2, "num_layers": 2}
    config = AutoConfig.for_model("t5", vocab_size=258, decoder_start_token_id=0, **sizes | changes)
    return AutoModelForSeq2SeqLM.from_config(config).eval()


@pytest.mark.parametrize("backend", ["auto", "fast", "transformers"])
@pytest.mark.parametrize("config", [{}, {"quantization_config": {"quant_method": "modelopt"}}])
def test_a_scale_that_would_be_dropped_is_refused(tiny, backend, config):
    folder = saved(tiny().stock)
    with_tensors(folder, **{"model.layers.0.mlp.up_proj.weight_scale": torch.tensor(0.5)})
    edit_json(folder / "config.json", **config)
    with pytest.raises(EagleError, match=r"weight_scale|is quantized"):
        decoded(folder, backend=backend)


@pytest.mark.parametrize("backend", ["fast", "transformers"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_weights_without_a_config_are_refused(tiny, backend, dtype):
    folder = saved(tiny().stock)
    with_tensors(folder, **{"model.layers.0.mlp.up_proj.weight": torch.ones(40, 32).to(dtype)})
    with pytest.raises(EagleError, match=r"quantized weights|cannot load"):
        decoded(folder, backend=backend)


def test_an_encoder_decoder_refuses_an_unused_tensor_too():
    folder = saved(t5())
    decoded(folder, 2)
    with_tensors(folder, **{"lm_head.weight_scale": torch.tensor(0.5)})
    with pytest.raises(EagleError, match=r"would not use: lm_head\.weight_scale"):
        decoded(folder)


def test_t5_in_float16_keeps_the_layers_that_would_overflow_in_float32():
    model = t5(feed_forward_proj="gated-gelu")
    support.randomize(model)
    for name, parameter in model.named_parameters():
        parameter.data *= 3e5 if name.endswith("wo.weight") else 1
    stock = AutoModelForSeq2SeqLM.from_pretrained(saved(model), dtype=torch.float16)
    expected = stock.generate(torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False)[0, 1:]
    assert decoded("model", 6, dtype="float16").token_ids == expected.tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_reads_its_own_config(family):
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    )
    support.randomize(model.eval())
    text = (saved(model) / "config.json").read_text()
    assert "__float__" in text or "per_layer_config" in text or "num_global_key" in text
    assert decoded("model", drafter="lookup").token_ids == stock_greedy(model, PROMPT, 8)


def test_a_folder_whose_tokenizer_has_no_vocabulary_is_refused():
    t5().save_pretrained("model")
    with pytest.raises(EagleError, match=r"has no vocabulary|cannot load the tokenizer"):
        Chat(Path("model"), "model")


@pytest.mark.parametrize("bits", [4, 8])
def test_a_bitsandbytes_target_decodes_drafts_and_trains(tmp_path, bits):
    """Its output layer is quantized too."""
    TinyModel(tmp_path, "llama", hidden_size=64, intermediate_size=64, vocab_size=320)
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_skip_modules=["none"])
    stock = AutoModelForCausalLM.from_pretrained(
        "target", quantization_config=config, device_map="cpu"
    )
    assert type(stock.lm_head) is not torch.nn.Linear
    model = eagle.load(base_model_path=saved(stock), drafter="none", device="cpu")
    assert model.generate([PROMPT], max_new_tokens=2)[0].token_ids == stock_greedy(stock, PROMPT, 2)
    data = support.write_lines(
        "d.jsonl", [support.conversation("a", f"answer {n}") for n in range(4)]
    )
    head = model.train(data=data, output_dir="new", max_steps=1, draft_vocab_size=20, eval_tokens=4)
    (answer,) = model.generate(
        [PROMPT], drafter="head", ea_model_path=head, nodes=3, max_new_tokens=6
    )
    assert (len(answer.token_ids), answer.rounds[0].nodes) == (6, 3)


ADAPTERS = {
    "plain": ("llama", {}),
    "dora": ("llama", {"use_dora": True, "use_rslora": True, "alpha_pattern": {"v_proj": 3}}),
    "tied": ("llama-tied", {"target_modules": ["embed_tokens", "up_proj"]}),
    "whole": ("llama-biased", {"modules_to_save": ["lm_head"], "bias": "lora_only"}),
    "gpt2": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
}


def adapted(folder, tokens=None, **options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | options)
    base = AutoModelForCausalLM.from_pretrained(folder)
    base.resize_token_embeddings(tokens, mean_resizing=False)
    model = get_peft_model(base, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained("adapter")
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_lora_adapter_gives_pefts_text(tiny, name):
    variant, options = ADAPTERS[name]
    base = tiny(variant)
    expected = stock_greedy(adapted(base.folder, **options).base_model.model, PROMPT, 8)
    assert expected != stock_greedy(base.stock, PROMPT, 8)
    for backend in ("auto", "transformers"):
        assert decoded("adapter", backend=backend).token_ids == expected
    assert support.load_models("adapter").identity["target"] != base.models.identity["target"]


WAYS_TO_ADD_TOKENS = {
    "resized only": {},
    "whole layers": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "whole embeddings": {"modules_to_save": ["embed_tokens"]},
    "low rank": {"target_modules": ["embed_tokens", "lm_head"]},
    "single rows": {"trainable_token_indices": [258, 260]},
    "rows by layer": {"trainable_token_indices": {"embed_tokens": [260], "lm_head": [259, 9]}},
    "fewer tokens": {"tokens": 250},
    "rows of known tokens": {"tokens": None, "trainable_token_indices": [9, 88]},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("variant", ["llama", "llama-tied"])
@pytest.mark.parametrize("way", WAYS_TO_ADD_TOKENS)
@torch.no_grad()
def test_an_adapter_that_added_tokens_gives_pefts_logits(tiny, variant, way):
    peft = adapted(tiny(variant).folder, **{"tokens": 261} | WAYS_TO_ADD_TOKENS[way])
    prompt = torch.tensor([[*PROMPT, peft.config.vocab_size - 1]])
    for backend in ("fast", "transformers"):
        models = support.load_models("adapter", backend=backend, kernels="plain")
        assert models.target.shape.vocab_size == peft.config.vocab_size
        decoder = models.decoder
        logits = support.prefill(decoder, prompt, [prompt.shape[1]], decoder.new_cache(1)).logits
        torch.testing.assert_close(logits, peft(prompt).logits[:, -1:], atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_added_token_is_read_from_text_and_drafted_for(tiny):
    peft = adapted(tiny().folder, tokens=259, modules_to_save=["embed_tokens", "lm_head"])
    tokenizer = support.byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained("adapter")
    model = eagle.load(base_model_path="adapter", drafter="lookup", device="cpu")
    prompt = model.encode("<new>")
    assert 258 in prompt
    (answer,) = model.generate(["<new>"], max_new_tokens=6)
    assert answer.token_ids == stock_greedy(peft.base_model.model, prompt, 6)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_added_tokens_without_an_output_layer_are_refused(tiny):
    adapted(tiny().folder, tokens=261, target_modules=["embed_tokens"])
    with pytest.raises(EagleError, match="embeddings for 261 tokens and its base for 258"):
        decoded("adapter")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "only LORA is merged"),
        ({"init_lora_weights": "pissa"}, "merge it with PEFT"),
        ({"trainable_token_indices": ["96"]}, "must hold lists of integers"),
        ({"base_model_name_or_path": "./gone"}, "needs its base"),
        ({"base_model_name_or_path": str(TOY / "target")}, "does not fit"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tiny, changes, cause):
    adapted(tiny().folder, target_modules=["up_proj"])
    edit_json(Path("adapter/adapter_config.json"), **changes)
    with pytest.raises(EagleError, match=cause):
        decoded("adapter")


def test_the_bundled_head_runs_on_a_fine_tune_when_it_is_named(monkeypatch, capsys, toy):
    shutil.copytree(TOY.with_name("format-1") / "head", "own")
    for module in ("heads.storage", "drafters.head"):
        monkeypatch.setattr(f"eagle.{module}.BUNDLED_HEAD", Path("own").absolute())
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(TOY / "target", "tuned"))
    model.model.norm.weight.data *= 1.01
    model.save_pretrained("tuned")
    flags = ["generate", "t9 t88", "--base-model-path", "tuned", "--max-new-tokens", 8]
    assert "give --ea-model-path bundled" in refusal(capsys, *flags)
    assert support.eagle(*flags, "--ea-model-path", "bundled") == 0
    assert "trained on other weights" in capsys.readouterr().err


def test_training_for_a_target_that_cannot_verify_is_refused_before_any_work(tiny, capsys):
    data = support.write_lines("d.jsonl", [support.conversation("a", "b c")])
    flags = ["--base-model-path", tiny("rwkv").folder, "--data", data, "--output-dir", "head"]
    assert "cannot verify drafts" in refusal(capsys, "train", *flags)
    assert not Path("head").exists()
