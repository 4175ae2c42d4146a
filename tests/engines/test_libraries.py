"""Block heads against z-lab's `dflash` and speculators, as installed for EAGLE_LIBRARY_PYTHON."""

import subprocess
from pathlib import Path

import pytest
import torch

from tests.engines.conftest import from_environment
from tests.support import TOY, block_drafts, eagle, random_block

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
}


def test_each_package_loads_our_export_and_gives_our_logits_at_every_slot(toy):
    python = from_environment("EAGLE_LIBRARY_PYTHON")
    for name, (layout, kind, changes) in CASES.items():
        random_block(f"ours/{name}", toy.target.shape, kind, **changes)
        assert eagle("export", f"ours/{name}", "--to", layout, "-o", f"heads/{name}") == 0
    torch.save({"target": str(TOY / "target"), "text": TEXT, "drafted": DRAFTED}, "job.pt")
    subprocess.run([python, Path(__file__).with_name("run_libraries.py")], check=True)
    for name in CASES:
        theirs = torch.load(f"heads/{name}/drafts.pt")
        ours = block_drafts(toy, f"ours/{name}", TEXT, DRAFTED[: len(theirs) - 1])
        assert len(theirs) >= 4
        assert ours.exp().tolist() == [pytest.approx(row, abs=1e-5) for row in theirs.tolist()], (
            name
        )
