"""The script that averages the weights of heads."""

from pathlib import Path

import average_heads
import pytest
import torch

from eagle.heads.storage import BUNDLED_HEAD, StoredHead
from tests.support import random_head

TOKENS = torch.arange(0, 40, 2)


@pytest.fixture
def write(tiny):
    def write(name, vocabulary=TOKENS, **changes):
        random_head(name, tiny().models.target.shape, vocabulary, **changes)
        return name

    return write


@pytest.mark.parametrize("kind", ["eagle1", "eagle3"])
def test_every_weight_is_the_mean_and_the_vocabulary_is_kept(write, kind):
    taps = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}}
    names = [write(name, kind=kind, **taps) for name in "abc"]
    assert average_heads.main([*names, "-o", "mean"]) == 0
    mean = StoredHead("mean", None)
    a, b, c = (StoredHead(name, None).weights() for name in names)
    assert not any(torch.equal(a[name], b[name]) for name in a)
    torch.testing.assert_close(mean.weights(), {n: (a[n] + b[n] + c[n]) / 3 for n in a})
    assert torch.equal(mean.vocabulary, TOKENS)
    assert mean.fields["eagle_tree"]["average_of"] == names


def test_the_bundled_head_is_its_own_mean_in_its_own_precision():
    assert average_heads.main(["bundled", "bundled", "-o", "mean"]) == 0
    name = "model.safetensors"
    assert Path("mean", name).read_bytes() == (BUNDLED_HEAD / name).read_bytes()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocabulary": TOKENS + 1}, "a and b draft different tokens"),
        ({"intermediate_size": 16}, "a and b differ in kind or shape"),
    ],
)
def test_heads_that_do_not_match_are_refused(write, capsys, changes, cause):
    assert average_heads.main([write("a"), write("b", **changes), "-o", "mean"]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("mean").exists()


def test_one_head_and_an_existing_output_are_refused(write, capsys):
    assert average_heads.main([write("a"), "-o", "mean"]) == 2
    assert "two or more heads" in capsys.readouterr().err
    assert average_heads.main(["a", write("b"), "-o", "a"]) == 2
    assert "a exists" in capsys.readouterr().err
