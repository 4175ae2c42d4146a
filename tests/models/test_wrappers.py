"""Targets that only transformers runs: multimodal wrappers, and scaled RoPE."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from eagle.heads.storage import StoredHead
from tests import support
from tests.support import conversation, eagle, write_lines

TEXT = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
TEXT |= {"max_position_embeddings": 128, "eos_token_id": None, "bos_token_id": None}
VISION = {"hidden_size": 16, "intermediate_size": 16}
WRAPPERS = {
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2},
    },
    "qwen2_5_vl": {
        "text_config": TEXT
        | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        "vision_config": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
}


def saved(model):
    support.randomize(model.eval())
    model.save_pretrained("target")
    support.byte_tokenizer().save_pretrained("target")
    write_lines("data.jsonl", [conversation("Why?", "Because it is so.")])
    flags = ["--base-model-path", "target", "--device", "cpu", "--data", "data.jsonl"]
    assert eagle("train", *flags, "--max-steps", 1, "--output-dir", "head") == 0
    return support.load_models("target")


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_language_model_in_a_wrapper_decodes_and_trains_on_text(family):
    config = AutoConfig.for_model(family, tie_word_embeddings=False, **WRAPPERS[family])
    models = saved(stock := AutoModelForImageTextToText.from_config(config))
    prompt = [20, 30, 40, 50]
    expected = support.stock_greedy(stock, prompt, 12)
    assert (
        support.run(support.make_engine(models, "head", "dynamic"), prompt, 12).tokens == expected
    )
    assert models.decoder.supports == "tree"


def test_a_head_for_gpt_oss_keeps_its_yarn(capsys):
    yarn = support.YARN | {"rope_theta": 1.5e5, "truncate": False}
    fields = TEXT | {"num_hidden_layers": 2, "num_local_experts": 4, "rope_parameters": yarn}
    models = saved(
        stock := AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_oss", **fields))
    )
    rope, theirs = StoredHead("head", models.target.shape).config.shape.rope, stock.model.rotary_emb
    torch.testing.assert_close(torch.tensor(rope.frequencies), theirs.inv_freq)
    assert rope.amplitude == theirs.attention_scaling > 1
    support.edit_json(Path("head/config.json"), rope_parameters=..., rope_scaling=None)
    assert eagle("check", "--base-model-path", "target", "--ea-model-path", "head") == 0
    assert "warn rope" in capsys.readouterr().err
