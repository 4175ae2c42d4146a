import json
from pathlib import Path

import pytest
import torch

from eagle import EagleError, registry
from eagle.backends.devices import hardware_of
from eagle.cli.train import parse_training
from eagle.heads.kind import HeadKind
from eagle.nn.architecture import parse_architecture
from eagle.text.chat_templates import read_template
from eagle.train.optimizers.deepspeed_config import engine_config, read_config
from eagle.train.recipes import read_recipe
from tests import support
from tests.support import TOY_TARGET, refusal

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
# Each target's sizes and key-value heads; then its head's taps and parameters, in millions.
TARGETS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ((49152, 576, 1536, 30, 9), 3, (), 4),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ((49152, 960, 2560, 32, 15), 5, (), 7),
    "HuggingFaceTB/SmolVLM-256M-Instruct": ((49280, 576, 1536, 30, 9), 3, (), 4),
    "lmsys/vicuna-7b-v1.3": ((32000, 4096, 11008, 32, 32), 32, (2, 16, 29), 434),
    "meta-llama/Llama-3.1-8B-Instruct": ((128256, 4096, 14336, 32, 32), 8, (2, 16, 29), 425),
    "meta-llama/Llama-2-70b-chat-hf": ((32000, 8192, 28672, 80, 64), 8, (2, 40, 77), 1403),
    "meta-llama/Llama-3.3-70B-Instruct": ((128256, 8192, 28672, 80, 64), 8, (2, 40, 77), 1403),
    "Qwen/Qwen3-8B": ((151936, 4096, 12288, 36, 32), 8, (2, 18, 33), 400),
    "google/flan-t5-small": ((32128, 512, 1024, 8, 4), 4, (), 3),
}
OTHER_HEADS = {
    "eagle1-paper": ((), 236),
    "qwen3-8b-dflash": ((2, 10, 18, 26, 34), 1049),
    "qwen3-8b-dspark": ((2, 10, 18, 26, 34), 1227),
}
# The keys and spellings of upstream EAGLE's config, with other values.
UPSTREAM = {
    "fp16": {"enabled": "true", "auto_cast": "true", "loss_scale": 0},
    "optimizer": {"type": "AdamW", "params": {"lr": 0, "weight_decay": 0.0, "betas": [0.8, 0.9]}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": 3e-5, "warmup_num_steps": 70},
    },
    "zero_optimization": {"stage": 2},
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.25,
    "train_micro_batch_size_per_gpu": 5,
}


def parse(*arguments, config=None):
    if config is not None:
        Path("ds.json").write_text(json.dumps(config))
        arguments = (*arguments, "--deepspeed_config=ds.json")
    return parse_training(list(map(str, arguments)), "test")


RECIPES = [each for each in support.ROOT.glob("configs/train/*") if "qwen3.5" not in each.name]


@pytest.mark.parametrize("path", sorted(RECIPES), ids=lambda p: p.stem)
def test_each_recipe_builds_its_head(path):
    recipe = read_recipe(path)
    sizes, kv_heads, taps, millions = TARGETS[recipe.target.base_model_path]
    fields = dict(zip(SIZES.split(), sizes, strict=True)) | {"num_key_value_heads": kv_heads}
    family = "qwen3" if "qwen3" in path.stem else "llama"
    target = parse_architecture({"model_type": family, **fields}, path)
    kind = HeadKind.named(recipe.shape.head)
    sizes = registry.options_accepted_by(kind.cls.new_fields, vars(recipe.shape))
    head = kind.empty(config := kind.cls.parse_config(kind.cls.new_fields(target, **sizes), path))
    taps, millions = OTHER_HEADS.get(path.stem, (taps, millions))
    assert config.taps_in(target) == taps
    assert round(sum(each.numel() for each in head.parameters()) / 1e6) == millions
    assert recipe.target.chat_template is None or read_template(recipe.target.chat_template)


def test_flags_override_a_deepspeed_config_which_overrides_a_recipe():
    Path("recipe.toml").write_text(
        "max-steps = 2\nintermediate_size = 16\nlr = 0.5\nbatch_size = 9"
    )
    options = parse("--recipe", "recipe.toml", "--bs", 7, config=UPSTREAM)
    settings = options.training
    assert (settings.max_steps, options.shape.intermediate_size) == (2, 16)
    assert (settings.lr, settings.warmup_steps, settings.betas) == (3e-5, 70, (0.8, 0.9))
    assert (settings.weight_decay, settings.max_grad_norm) == (0.0, 0.25)
    assert (settings.batch_size, settings.gradient_accumulation_steps) == (7, 3)


def test_upstreams_spellings_are_accepted():
    options = parse("--basepath", "m", "--trainpath", "a", "--testpath", "b", "--savedir", "c")
    assert (options.target.base_model_path, options.output_dir) == ("m", Path("c"))
    assert (options.source.data, options.source.test_data) == ("a", "b")
    options = parse("--local_rank=1", "--tmpdir", "a", "--cpdir", "c")
    assert (options.source.data, options.output_dir) == ("a", Path("c"))


def test_train_batch_size_is_shared_among_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    settings = parse(config={"train_batch_size": 24, "gradient_accumulation_steps": 4}).training
    assert (settings.batch_size, settings.gradient_accumulation_steps) == (3, 4)
    assert parse(config={"train_batch_size": 24}).training.gradient_accumulation_steps == 6


@pytest.mark.parametrize(("device", "half"), [("cpu", False), ("cuda", True)])
def test_half_precision_is_used_where_the_device_has_it(device, half):
    shipped, settings = read_config(support.ROOT / "configs/deepspeed/zero2.json"), parse().training
    hardware = hardware_of(torch.device(device))
    assert not engine_config(shipped, settings, hardware, has_bfloat16=False)["bf16"]["enabled"]
    assert engine_config(shipped, settings, hardware, has_bfloat16=True)["bf16"]["enabled"] is half
    assert engine_config(UPSTREAM, settings, hardware, has_bfloat16=True)["fp16"]["enabled"] is half
    forced = engine_config(UPSTREAM, parse("--bf16").training, hardware, has_bfloat16=True)
    assert (forced["bf16"]["enabled"], forced["fp16"]["enabled"]) == (True, False)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ([], "must hold a JSON object"),
        ({"fp16": True}, "fp16 and its params must be objects"),
        ({"zero_optimization": {"stage": 4}}, "stage must be 0, 1, 2 or 3"),
        ({"bf16": {"enabled": "yes"}}, "bf16.enabled must be true, false or"),
        ({"optimizer": {"type": "Lamb"}}, "must be AdamW, not Lamb"),
        ({"scheduler": {"type": "OneCycle"}}, "not OneCycle"),
        ({"gradient_clipping": -1}, "--max-grad-norm must be at least 0"),
        (UPSTREAM | {"train_batch_size": 10}, "train_batch_size must be"),
    ],
)
def test_a_bad_deepspeed_config_is_refused(config, cause):
    with pytest.raises(EagleError, match=cause):
        parse(config=config)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("learning_rate = 1", "unknown options: learning_rate"),
        ("lr = 'fast'", "lr: Input should be a valid number"),
        ("epochs = 0", "--epochs must be at least 1"),
        ("max-steps = 1\nmax_steps = 2", "two spellings"),
        ("lr =", "not valid TOML"),
    ],
)
def test_a_bad_recipe_is_refused(text, cause):
    Path("recipe.toml").write_text(text)
    with pytest.raises(EagleError, match=cause):
        read_recipe(Path("recipe.toml"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--fc-norm"], "--fc-norm does not apply to --head eagle1"),
        (["--train-lm-head"], "so it has no --train-lm-head"),
        (["--head", "eagle3", "--taps", 2, 8], "ascending layers from 0 to 7"),
        (["--head", "eagle3", "--taps", 4, 2], "ascending layers from 0 to 7"),
        (["--head", "eagle3", "--token-weight", 0], "nothing is learnt"),
        (["--draft-vocab-size", 97], "more than the target's 96"),
        (["--deepspeed", "--optimizer", "muon"], "use --optimizer adamw"),
        (["--test-data", "data.jsonl"], "is in --test-data too"),
    ],
)
def test_an_impossible_run_is_refused_before_any_work(data, capsys, flags, cause):
    command = ["train", *TOY_TARGET, "--data", data, "--output-dir", "head"]
    assert cause in refusal(capsys, *command, *flags)
    assert not Path("head").exists()
