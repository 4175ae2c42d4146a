"""P-EAGLE and Domino: their files, and their exports. tests/engines/ compares their logits."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle import EagleError
from eagle.drafters.head import open_head
from eagle.heads.block.domino import DominoHead
from eagle.heads.eagle.peagle import PEagleHead
from eagle.testing import check_plugin
from eagle.train.entry_points import train_options
from eagle.train.head_choice import choose_head
from tests import support
from tests.support import TOY, block_drafts, eagle, edit_json, refusal

TEXT, DRAFTED = list(range(20, 32)), [3, 5, 7]
SOME = torch.arange(1, 96, 2)


def save(toy, kind, **changes):
    save_random = support.random_head if kind == "peagle" else support.random_block
    return save_random("ours", toy.target.shape, kind=kind, **changes)


def assert_drafts_as_ours(toy, folder):
    drafts = [block_drafts(toy, name, TEXT, DRAFTED) for name in ("ours", folder)]
    torch.testing.assert_close(*drafts)


@pytest.mark.parametrize("head", [PEagleHead, DominoHead])
def test_the_head_passes_the_contracts(head):
    assert "save and load" in " ".join(check_plugin(head=head))


@pytest.mark.parametrize(
    ("kind", "engine", "changes"),
    [
        ("peagle", "speculators", {"vocabulary": SOME, "num_depths": 5, "fc_norm": True}),
        ("peagle", "vllm", {"num_hidden_layers": 2}),
        ("domino", "specforge", {"sample_from_anchor": False, "pure_draft_prefix_len": 0}),
        ("domino", "sglang", {}),
    ],
)
def test_an_export_loads_again_as_the_same_head(toy, kind, engine, changes):
    head = save(toy, kind, **changes)
    flags = ["--to", engine, "-o", "theirs", "--base-model-path", TOY / "target"]
    assert eagle("export", "ours", *flags) == 0
    loaded = open_head(toy, "theirs")
    assert (loaded.kind.name, loaded.config.levels) == (kind, head.config.levels)
    assert_drafts_as_ours(toy, "theirs")
    if engine == "speculators":  # That library cannot load a head without its target.
        config = json.loads(Path("theirs/config.json").read_text())
        assert config["speculators_config"]["verifier"]["name_or_path"] == str(TOY / "target")


@pytest.mark.parametrize(
    ("kind", "engine", "changes", "message"),
    [
        ("peagle", "speculators", {}, "give --base-model-path"),
        ("peagle", "speculators", {"target_lm_head": True}, "no lm_head of its own"),
        ("peagle", "vllm", {"fc_norm": True}, "fc_norm"),
        ("peagle", "sglang", {}, "use --to speculators or vllm"),
        ("domino", "specforge", {"vocabulary": SOME}, "a draft vocabulary"),
        ("domino", "specforge", {"output_multiplier": 2}, "output_multiplier"),
        ("domino", "sglang", {"pure_draft_prefix_len": 0}, "pure_draft_prefix_len"),
    ],
)
def test_an_export_that_would_run_wrongly_is_refused(toy, capsys, kind, engine, changes, message):
    save(toy, kind, **changes)
    assert message in refusal(capsys, "export", "ours", "--to", engine, "-o", "theirs")


def test_p_eagle_loads_from_the_flat_layout_that_vllm_reads(toy):
    save(toy, "peagle")
    config = json.loads(Path("ours/config.json").read_text())
    del config["eagle_tree"], config["num_depths"]
    config |= {"ptd_token_id": config.pop("mask_token_id"), "parallel_drafting": True}
    tensors = load_file("ours/model.safetensors")
    tensors["mask_hidden"] = tensors["mask_hidden"][0]
    tensors = {name.replace("layers.0.", "midlayer."): value for name, value in tensors.items()}

    Path("flat").mkdir()
    Path("flat/config.json").write_text(json.dumps(config))
    save_file(tensors, "flat/model.safetensors")
    assert_drafts_as_ours(toy, "flat")

    edit_json(Path("flat/config.json"), ptd_token_id=96)
    with pytest.raises(EagleError, match="mask_token_id must be a token"):
        open_head(toy, "flat")


def test_p_eagle_runs_its_deeper_levels_once_whatever_the_tree(toy, monkeypatch):
    save(toy, "peagle")
    widths = []
    forward = PEagleHead.forward
    monkeypatch.setattr(
        PEagleHead, "forward", lambda *args: (widths.append(args[1].shape[1]), forward(*args))[1]
    )
    block_drafts(toy, "ours", TEXT, DRAFTED)
    assert widths == [len(TEXT) - 1, 7]


def test_domino_loads_from_specforges_early_files(toy):
    save(toy, "domino")
    assert eagle("export", "ours", "--to", "specforge", "-o", "early") == 0
    tensors = load_file("early/model.safetensors")
    for name in [name for name in tensors if name.startswith(("prefix_gru.", "embed_proj."))]:
        tensors[f"logit_head.{name}"] = tensors.pop(name)
    save_file(tensors, "early/model.safetensors")
    assert_drafts_as_ours(toy, "early")


def test_only_a_new_domino_head_starts_on_its_uncorrected_logits(toy):
    def span(**values):
        return choose_head(train_options(values, "test"), toy).settings.base_loss_span

    save(toy, "domino")
    assert (span(head="domino"), span(init_from="ours"), span(head="dflash")) == (0.5, 0, None)
    with pytest.raises(EagleError, match="has no --base-loss-span"):
        span(head="dflash", base_loss_span=0.3)
