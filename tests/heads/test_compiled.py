"""A head's compiled levels, against its plain `Drafting`."""

import pytest
import torch

from eagle.backends.cpu.kernels.program import Program
from eagle.core.drafter import Committed
from eagle.heads import Eagle1Head
from eagle.heads.compiled import CompiledDrafting
from tests import support

VOCABULARY = torch.arange(0, 96, 2)
HEADS = {
    "eagle1": lambda folder, shape: support.random_head(folder, shape, VOCABULARY),
    "eagle3": lambda folder, shape: support.random_head(folder, shape, kind="eagle3"),
    "mtp": lambda folder, shape: support.random_head(folder, shape, kind="mtp"),
    "medusa": lambda folder, shape: support.random_steps(folder, shape, "medusa", 3, VOCABULARY),
    "mlp": lambda folder, shape: support.random_steps(folder, shape, "mlp"),
}


def drafter_of(models, folder, **options):
    method = support.make_method(models, folder, {"tree": "chain", "levels": 2, **options})
    (drafter,) = method.speculation.drafters.values()
    return drafter


def random_text(drafter, counts):
    tokens = torch.randint(96, (len(counts), max(counts)))
    width = (len(drafter.taps) + 1) * drafter.head.config.target_hidden_size
    features = torch.randn(*tokens.shape, width)
    return Committed(counts=counts, tokens=tokens, next_tokens=tokens, features=features)


def assert_same_guess(compiled, plain):
    wanted = plain.guess()
    torch.testing.assert_close(
        compiled.guess().log_probabilities, wanted.log_probabilities, atol=2e-4, rtol=1e-4
    )
    best_scores = wanted.log_probabilities.amax(-1).tolist()
    for row, row_scores in zip(compiled.best_tokens(1, None), best_scores, strict=True):
        scores = [node[0][1] if node else -torch.inf for node in row]
        assert scores == pytest.approx(row_scores, abs=2e-4)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("counts", [[1], [3], [40], [2, 2], [7, 1, 4]], ids=str)
@torch.inference_mode()
def test_compiled_levels_guess_what_the_plain_ones_do(toy, tmp_path, name, counts):
    HEADS[name](tmp_path / name, toy.target.shape)
    drafter = drafter_of(toy, tmp_path / name)
    rows = len(counts)
    compiled, plain = drafter.start(rows, 200), drafter.head.start_drafting(drafter, rows, 200)
    assert isinstance(compiled, CompiledDrafting)

    for _round in range(2):
        committed = random_text(drafter, counts)
        for drafting in (compiled, plain):
            drafting.advance(committed)
        nodes = 1
        for width in (3, 2, 4):  # The third level is beyond what Medusa and the MLP can draft.
            assert_same_guess(compiled, plain)
            parents, tokens = torch.randint(nodes, (rows, width)), torch.randint(96, (rows, width))
            for drafting in (compiled, plain):
                drafting.descend(parents, tokens)
            nodes = width
        assert_same_guess(compiled, plain)


@pytest.mark.parametrize("precision", ["auto", "int8"])
@torch.inference_mode()
def test_a_level_with_its_choice_of_children_is_one_program(toy, tmp_path, monkeypatch, precision):
    HEADS["eagle1"](tmp_path / "head", toy.target.shape)
    drafter = drafter_of(toy, tmp_path / "head", quantize_drafter=precision)
    drafting = drafter.start(1, 50)
    runs, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *arguments: runs.append(1) or run(*arguments))

    drafting.advance(random_text(drafter, [3]))
    assert len(drafting.best_tokens(4, None)[0][0]) == 4
    drafting.descend(torch.tensor([[0, 0]]), torch.tensor([[4, 6]]))
    assert len(drafting.best_tokens(4, None)[0]) == 2
    assert len(runs) == 2


class StatefulHead(Eagle1Head):
    """A subclass may keep state in Python, which a trace would freeze."""


def test_a_subclass_drafts_with_its_own_python_code(toy):
    drafter = drafter_of(toy, support.TOY / "eagle1", head=f"{__name__}:StatefulHead")
    assert not isinstance(drafter.start(1, 9), CompiledDrafting)
