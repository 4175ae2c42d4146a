"""Heads against their own libraries, which EAGLE_LIBRARY_PYTHON must be able to import."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

from tests.engines.conftest import from_environment
from tests.support import TOY, TinyModel, block_drafts, eagle, random_block, random_head

TEXT, DRAFTED = list(range(20, 32)), [3, 5, 7, 9]
SOME = torch.arange(1, 96, 2)
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
CASES = {
    "z-lab": (
        "dflash",
        "dflash",
        {
            "layer": WINDOW,
            "output_multiplier": 2,
            "input_embedding_scale": 3,
            "final_logit_softcapping": 4,
        },
    ),
    "z-lab-2": ("dflash", "dflash2", {}),
    "dflash": ("speculators", "dflash", {"vocabulary": SOME}),
    "dflash2": ("speculators", "dflash2", {}),
    "vanilla": ("speculators", "dspark", {"vocabulary": SOME, "enable_confidence_head": True}),
    "gated": ("speculators", "dspark", {"markov_head_type": "gated"}),
    "rnn": ("speculators", "dspark", {"markov_head_type": "rnn", "sample_from_anchor": False}),
    "domino": ("specforge", "domino", {}),
    "domino-unshifted": ("specforge", "domino", {"sample_from_anchor": False}),
    "domino-at-once": ("specforge", "domino", {"pure_draft_prefix_len": 0}),
    "peagle": ("speculators", "peagle", {"num_depths": 5}),
    "peagle-changed": (
        "speculators",
        "peagle",
        {
            "num_depths": 5,
            "vocabulary": SOME,
            "num_hidden_layers": 2,
            "fc_norm": True,
            "eagle_aux_hidden_state_layer_ids": [1, 6],
        },
    ),
}


@pytest.mark.parametrize("library", ["dflash", "specforge", "speculators"])
def test_each_package_loads_our_export_and_gives_our_logits_at_every_slot(toy, library):
    python = from_environment("EAGLE_LIBRARY_PYTHON")
    cases = {name: case for name, case in CASES.items() if case[0] == library}
    for name, (layout, kind, changes) in cases.items():
        save_random = random_head if kind == "peagle" else random_block
        save_random(f"ours/{name}", toy.target.shape, kind=kind, **changes)
        flags = ["--to", layout, "-o", f"heads/{name}", "--base-model-path", TOY / "target"]
        assert eagle("export", f"ours/{name}", *flags) == 0
    torch.save({"target": str(TOY / "target"), "text": TEXT, "drafted": DRAFTED}, "job.pt")
    subprocess.run([python, Path(__file__).with_name("run_libraries.py")], check=True)
    for name in cases:
        theirs = torch.load(f"heads/{name}/drafts.pt")
        ours = block_drafts(toy, f"ours/{name}", TEXT, DRAFTED[: len(theirs) - 1])
        assert len(theirs) >= 4
        assert ours.exp().tolist() == [pytest.approx(row, abs=1e-5) for row in theirs.tolist()], (
            name
        )


def test_a_gemma_head_that_we_export_gives_our_drafts_in_z_labs_package(tmp_path):
    python, gemma = from_environment("EAGLE_LIBRARY_PYTHON"), TinyModel(tmp_path, "gemma2")
    random_block("ours", gemma.models.target.shape, "dflash")
    flags = ["--to", "dflash", "-o", "heads/gemma", "--base-model-path", gemma.folder]
    assert eagle("export", "ours", *flags) == 0
    torch.save({"target": str(gemma.folder), "text": TEXT, "drafted": DRAFTED}, "job.pt")
    subprocess.run([python, Path(__file__).with_name("run_libraries.py")], check=True)
    for folder in ("ours", "heads/gemma"):
        ours = block_drafts(gemma.models, folder, TEXT, DRAFTED[:3]).exp()
        torch.testing.assert_close(ours, torch.load("heads/gemma/drafts.pt"), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("library", "count"), [("deepspec", 6), ("specforge", 14), ("speculators", 3)]
)
def test_heads_that_a_library_saves_give_its_own_logits_here(toy, library, count):
    python = from_environment("EAGLE_LIBRARY_PYTHON")
    job = {"target": str(TOY / "target"), "text": TEXT, "drafted": DRAFTED, "library": library}
    Path("job.json").write_text(json.dumps(job))
    subprocess.run([python, Path(__file__).with_name("save_heads.py")], check=True)
    errors = {}
    for file in sorted(Path("saved").glob("*.pt")):
        theirs = torch.load(file)
        ours = block_drafts(toy, file.with_suffix(""), TEXT, DRAFTED[: len(theirs) - 1])
        errors[file.stem] = float((ours - theirs.log()).where(theirs > 0, 0).abs().max())
    print(errors)
    assert len(errors) == count
    assert max(errors.values()) < 1e-3, errors
