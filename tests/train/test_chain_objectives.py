"""The objectives that look at a whole draft: chained total variation, and on-policy training."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from eagle.core.target import prefill_text
from eagle.train import chunks
from eagle.train.branches import Branch, states_of_branches
from eagle.train.chunked_loss import Targets
from eagle.train.data.corpus import Sample
from eagle.train.drafts import Drafts
from eagle.train.losses import cross_entropy, find_loss, reverse_kl
from eagle.train.options import Hyperparameters
from eagle.train.teacher import Teacher
from eagle.train.token_loss import TokenLoss
from tests.support import TOY, TOY_TARGET, refusal

HEADS = {
    "eagle1": ["--init-from", TOY / "eagle1"],
    "eagle3": ["--init-from", TOY / "eagle3", "--train-lm-head"],
    "peagle": ["--head", "peagle", "--draft-vocab-size", 60],
    "mlp": ["--head", "mlp"],
    "domino": ["--head", "domino", "--block-size", 3, "--base-loss-span", 0],
}


def test_the_chained_loss_and_the_reverse_divergence_have_their_worked_values():
    acceptance = torch.tensor([[0.8], [0.5], [0.5]])
    shares = find_loss("chained-tv").over_levels(1 - acceptance)
    assert float(shares.sum()) == pytest.approx(1 - (0.8 + 0.4 + 0.2) / 3)

    q, p = torch.tensor([[0.5, 0.5]]), torch.tensor([[0.9, 0.1]])
    assert float(reverse_kl(q.log(), p.log())) == pytest.approx(0.5108, abs=1e-4)


@given(st.integers(1, 4), st.integers(1, 9), st.integers(1, 60), st.integers(0, 99))
def test_the_chained_loss_has_autograds_value_and_gradients(monkeypatch, levels, n, chunk, seed):
    monkeypatch.setattr(chunks, "SMALL_CHUNK_LOGITS", chunk)
    torch.manual_seed(seed)
    readouts = torch.randn(levels, n, 5, requires_grad=True)
    lm_head = torch.randn(7, 5, requires_grad=True)
    features, target_lm_head = torch.randn(n, 5), torch.randn(7, 5)
    weights = torch.rand(levels, n).triu()  # Level k has no draft at the first k columns.

    drafts = Drafts(readouts, weights, columns=torch.arange(n), batch_length=n)
    settings = Hyperparameters(token_weight=2)
    decay = 0.6 ** torch.arange(levels)
    loss = TokenLoss(find_loss("chained-tv"), settings, decay, scores_all_levels=False)
    targets = Targets(Teacher(target_lm_head), features, weights)
    ours, _ = loss(drafts, lm_head[None], targets, None)

    p = (features @ target_lm_head.T).softmax(-1)
    acceptance = F.linear(readouts, lm_head).softmax(-1).minimum(p).sum(-1)
    plain = 0
    for start in range(n):
        chance = 1
        for level in range(min(levels, n - start)):
            chance = chance * acceptance[level, start + level]
            plain = plain + 2 * weights[level, start + level] * (1 - chance) / levels

    results = [(loss, torch.autograd.grad(loss, [readouts, lm_head])) for loss in (ours, plain)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ["llama", "qwen3.5", "gemma4"])
def test_a_branch_has_the_states_of_the_text_that_it_would_make(tiny, variant):
    decoder = tiny(variant).models.decoder
    tokens = torch.randint(3, 200, (90,), generator=torch.Generator().manual_seed(0))
    sample = Sample("a text", tokens, torch.ones(90, dtype=torch.bool))
    branches = [Branch(89, [5]), Branch(1, [5, 6, 7]), Branch(32, [8] * 63), Branch(33, [9, 4])]

    for branch, states in zip(branches, states_of_branches(decoder, sample, branches), strict=True):
        text = torch.cat([tokens[: branch.parent + 1], torch.tensor(branch.tokens)])
        with torch.no_grad():
            expected = prefill_text(decoder, text).features[0, branch.parent + 1 :]
        torch.testing.assert_close(states, expected, atol=1e-3, rtol=1e-3)


def on_policy_loss_draft_by_draft(trainer, setup, sample):
    """Decode `sample` round by round, and run the head and the target on each draft's own text."""
    head, unroller, levels = trainer.head, setup.unroller, setup.settings.unroll
    text = sample.tokens.tolist()
    features = setup.features.read(sample)[None]
    matrices = unroller.output_matrices(head, setup.batcher.batch([sample], features, 1))

    round_losses = []
    column = int(sample.answered[1:].nonzero()[0])
    while column < len(text) - 1:
        path, accepted, loss = text[: column + 2], 0, 0
        for level in range(min(levels, len(text) - 1 - column)):
            tokens = torch.tensor([path[1:]])
            inputs = tokens, unroller.embeddings[tokens], features[:, : len(path) - 1]
            readout = list(head.unroll(*inputs, level + 1))[level][:, -1]
            logits = F.linear(readout, matrices[min(level, len(matrices) - 1)])
            with torch.no_grad():
                state = prefill_text(setup.models.decoder, torch.tensor(path)).features[:, -1]

            path = [*path, int(unroller.draft_vocabulary[logits.argmax()])]
            is_accepted = path == text[: len(path)]
            accepted += is_accepted
            function = cross_entropy if is_accepted else reverse_kl
            loss = loss + 0.6**level * function(logits, unroller.teacher(state))[0]
        round_losses.append(loss)
        column += accepted + 1
    return torch.stack(round_losses).mean(), len(round_losses)


@pytest.mark.parametrize("head", HEADS)
def test_the_on_policy_loss_is_that_of_each_rounds_own_draft(data, make_setup, make_trainer, head):
    flags = [*HEADS[head], "--on-policy", "--feature-weight", 0, "--features", "online"]
    trainer, setup = make_trainer(*flags), make_setup(*flags)
    samples = setup.training.spaced(2)
    scale = setup.batcher.loss_scale_for(samples)
    ours, _ = trainer.objective(
        setup.batcher.batch(samples, setup.features.read_all(samples), scale)
    )

    plain = 0
    for sample in samples:
        loss, rounds = on_policy_loss_draft_by_draft(trainer, setup, sample)
        columns = int(sample.answered[1:].sum())
        plain = plain + scale * columns * loss
        assert rounds < columns or not head.startswith("eagle")  # A trained head is often right.

    weights = [weight for weight in trainer.head.parameters() if weight.requires_grad]
    results = [(loss, torch.autograd.grad(loss, weights)) for loss in (ours, plain)]
    torch.testing.assert_close(*results, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("objective", [["--on-policy", "--anchors", 3], ["--loss", "chained-tv"]])
def test_the_division_into_passes_changes_neither_loss_nor_update(data, make_trainer, objective):
    results = []
    for rows in (4, 1):
        shares = ["--batch-size", rows, "--gradient-accumulation-steps", 4 // rows]
        trainer = make_trainer(*HEADS["eagle1"], "--optimizer", "adamw", *objective, *shares)
        results.append((trainer.train_step()["loss"], trainer.head.fc.weight))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("head", ["eagle1", "domino"])
def test_an_empty_on_policy_pass_gives_every_weight_a_gradient_of_zero(data, make_trainer, head):
    trainer = make_trainer(*HEADS[head], "--on-policy")
    loss, _ = trainer.objective(trainer._weightless_batch(None))
    weights = [weight for weight in trainer.head.parameters() if weight.requires_grad]
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, weights))


def test_dominos_loss_moves_from_its_base_logits_to_the_corrected_ones(data, make_trainer):
    trainer = make_trainer("--head", "domino", "--block-size", 3, "--max-steps", 8)
    with torch.no_grad():
        trainer.head.bias_weight().normal_()
    batch = next(trainer.batches(trainer._order.passes_of(0)))

    losses = []
    for trainer.objective.progress in (0, 0.25, 0.5, 1):
        losses.append(float(trainer.objective(batch)[0].detach()))
    base, half_way, corrected, at_the_end = losses
    assert base != pytest.approx(corrected)
    assert (half_way, at_the_end) == pytest.approx(((base + corrected) / 2, corrected))

    trainer.train_step()
    trainer.train_step()
    assert trainer.objective.progress == 1 / 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--on-policy", "--loss", "chained-tv"], "weighs the levels of a draft by itself"),
        (["--tv-weight", 1, "--loss", "chained-tv"], "weighs the levels of a draft by itself"),
        (["--on-policy", "--level-weights", "d-pace"], "rules out --on-policy"),
        (["--on-policy", "--head", "markov_eagle_head:MarkovEagleHead"], "override neither"),
        (["--on-policy", "--features", "server", "--server", "http://127.0.0.1:1"], "whole target"),
    ],
)
def test_what_an_objective_cannot_do_is_refused(data, capsys, flags, message):
    arguments = ["train", *TOY_TARGET, "--data", "data.jsonl", "--output-dir", "head", *flags]
    assert message in refusal(capsys, *arguments)
