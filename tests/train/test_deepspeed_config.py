"""Every key of a DeepSpeed config's optimizer and scheduler is honoured, or named."""

import json
import math
from pathlib import Path

import pytest
import torch

from eagle.backends.devices import hardware_of
from eagle.cli.train import parse_training
from eagle.train.optimizers.deepspeed_config import adam_extras, engine_config
from eagle.train.optimizers.deepspeed_schedule import deepspeed_schedule
from eagle.train.options import Hyperparameters

UPSTREAM = {"warmup_min_lr": 5e-7, "warmup_max_lr": 5e-5, "warmup_num_steps": 12000}
UPSTREAM |= {"total_num_steps": 800000}


def schedule(kind, params, *flags, steps=100):
    Path("ds.json").write_text(json.dumps({"scheduler": {"type": kind, "params": params}}))
    options = parse_training(["--deepspeed_config", "ds.json", *flags], "test")
    return deepspeed_schedule(params, options.training, steps)


def test_upstreams_warm_up_is_logarithmic_and_falls_over_its_own_steps():
    rate = schedule("WarmupDecayLR", UPSTREAM)
    assert rate(999) == pytest.approx(5e-7 + 4.95e-5 * math.log(1000) / math.log(12000))
    assert rate(406000) == pytest.approx(5e-7 + 4.95e-5 / 2)


def test_a_linear_warm_up_a_flag_and_auto_are_honoured(caplog):
    params = {"warmup_type": "linear", "warmup_num_steps": 10, "total_num_steps": "auto"}
    rate = schedule("WarmupDecayLR", params | {"speed": 2}, "--lr", "0.5")
    assert [rate(5), rate(10), rate(55)] == [0.25, 0.5, 0.25]
    assert "WarmupDecayLR has no use for speed" in caplog.text
    rate = schedule("WarmupCosineLR", params | {"cos_min_ratio": 0.2}, "--lr", "0.5")
    assert rate(99) == pytest.approx(0.1)


def test_the_optimizers_other_params_are_applied_or_named(caplog):
    params = {"eps": 1e-6, "adam_w_mode": False, "bias_correction": True, "torch_adam": True}
    assert adam_extras({"optimizer": {"params": params}}) == {"eps": 1e-6}
    assert "so adam_w_mode has no effect" in caplog.text


def test_zero_3_runs_as_zero_2_and_names_the_way_to_shard_a_target(caplog):
    zero = {"stage": 3, "stage3_max_live_parameters": 1, "offload_param": {"device": "cpu"}}
    config = engine_config(
        {"zero_optimization": zero},
        Hyperparameters(),
        hardware_of(torch.device("cpu")),
        has_bfloat16=False,
    )
    assert zero.keys() & config["zero_optimization"].keys() == {"stage"}
    assert config["zero_optimization"]["stage"] == 2
    assert "--tensor-parallel" in caplog.text
