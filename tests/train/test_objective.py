import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from eagle.heads.kind import HeadKind
from eagle.nn.packing import torch_causal
from eagle.train import chunks
from eagle.train.chunked_loss import ChunkedLoss, LossFactors, Targets
from eagle.train.drafts import Drafts
from eagle.train.input_scaling import with_scales_folded_in
from eagle.train.losses import cross_entropy
from eagle.train.metrics import Metrics
from eagle.train.optimizers.muon import orthogonalize
from eagle.train.options import Hyperparameters
from eagle.train.schedule import learning_rate
from eagle.train.teacher import Teacher
from tests.support import conversation, unroll, write_lines

HEADS = pytest.mark.parametrize("head", ["eagle1", "eagle3"])


def chunked_loss(readouts, lm_head, targets, factors):
    n = readouts.shape[1]
    drafts = Drafts(readouts, targets.weights, columns=torch.arange(n), batch_length=n)
    loss = ChunkedLoss(cross_entropy, [LossFactors(*pair) for pair in factors])
    return loss(drafts, lm_head[None], targets)


def one_batch(setup):
    samples, batcher = setup.training.spaced(4), setup.batcher
    return batcher.batch(samples, setup.features.read_all(samples), batcher.loss_scale_for(samples))


@pytest.mark.parametrize("variation", [0, 1])  # Without it, the gradient has a closed form.
@given(st.integers(1, 3), st.integers(0, 9), st.integers(1, 60), st.integers(0, 99))
def test_the_chunked_loss_has_autograds_value_and_gradients(
    monkeypatch, variation, levels, n, chunk, seed
):
    monkeypatch.setattr(chunks, "SMALL_CHUNK_LOGITS", chunk)
    torch.manual_seed(seed)
    learnt = torch.randn(levels, n, 5, requires_grad=True), torch.randn(7, 5, requires_grad=True)
    features, target_lm_head = torch.randn(n, 5), torch.randn(7, 5)
    weights, mix = torch.rand(levels, n), torch.rand(2, levels) * torch.tensor([[1], [variation]])
    targets = Targets(Teacher(target_lm_head), features, weights)
    ours, scores = chunked_loss(*learnt, targets, mix.T.tolist())

    p, log_q = (features @ target_lm_head.T).softmax(-1), F.linear(*learnt).log_softmax(-1)
    losses = torch.stack([-(p * log_q).sum(-1), (p - log_q.exp()).abs().sum(-1) / 2])
    values = torch.stack([scores.token_loss, scores.total_variation])
    torch.testing.assert_close(values[:, 0], losses[:, 0], atol=1e-4, rtol=1e-4)
    plain = (mix[:, :, None] * weights * losses).sum()
    results = [(loss, torch.autograd.grad(3 * loss, learnt)) for loss in (ours, plain)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_no_tensor_grows_with_both_the_vocabulary_and_the_length():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    guesses, lm_head = torch.randn(1, 256, 4, requires_grad=True), torch.randn(128_000, 4)
    with Largest() as largest:
        targets = Targets(Teacher(lm_head), guesses[0].detach(), torch.ones(1, 256))
        chunked_loss(guesses, lm_head, targets, [[1.0, 1.0]])[0].backward()
    assert 128_000 < largest.size <= chunks.SMALL_CHUNK_LOGITS


def test_metrics_keep_their_names_through_the_sum_over_passes_and_ranks():
    weights = torch.tensor([[0.25, 0.5], [0.0, 0.0]])
    terms = {"token": torch.tensor([[4.0, 2], [9, 9]]), "size": torch.tensor([[0.0, 8], [9, 9]])}
    metrics = Metrics.of_batch(torch.tensor(7.0), terms, torch.tensor([[1.0, 0], [1, 1]]), weights)
    on_three_ranks = Metrics.add_up([metrics, metrics], all_reduce=lambda vector: 3 * vector)
    expected = {"loss": 42, "token_loss": 12, "size_loss": 24, "accuracy": [1 / 3, None]}
    assert on_three_ranks.as_log() == expected


def test_a_batch_pairs_each_feature_with_the_next_token(make_setup):
    write_lines("data.jsonl", [conversation("t1 t2 t3 t4", "t5 t6 t7")])
    setup = make_setup()
    batch, features = one_batch(setup), setup.features.read(setup.training[0])
    assert batch.next_tokens.tolist() == [[2, 3, 4, 5, 6, 7]]
    assert batch.loss_weights.tolist() == pytest.approx([0, 0, 0, 1 / 3, 1 / 3, 1 / 3])
    assert torch.equal(batch.features[0], features[:-1])
    assert torch.equal(batch.next_features[0], features[1:])


@HEADS
def test_each_level_learns_from_the_answers_columns_that_it_can_reach(
    make_setup, make_trainer, monkeypatch, head
):
    write_lines("data.jsonl", [conversation("t1 t2 t3 t4", "t5 t6 t7")])
    flags, guesses = ["--head", head, "--unroll", 7], []

    trainer = make_trainer(*flags)
    unroll = trainer.head.unroll_from

    def cut_off(*arguments):
        guesses.extend(level.detach().requires_grad_() for level in unroll(*arguments))
        return guesses

    monkeypatch.setattr(trainer.head, "unroll_from", cut_off)
    trainer.objective(one_batch(make_setup(*flags)))[0].backward()
    columns = [level.grad[0].any(-1).nonzero()[:, 0].tolist() for level in guesses]
    assert columns == [[3, 4, 5]] * 4 + [[4, 5], [5], []]


@HEADS
def test_accumulation_changes_neither_loss_nor_update(data, make_trainer, head):
    results = []
    for rows in (4, 1):
        shares = ["--batch-size", rows, "--gradient-accumulation-steps", 4 // rows]
        trainer = make_trainer("--head", head, "--loss-vocab-size", 20, *shares)
        results.append((trainer.train_step()["loss"], trainer.head.fc.weight))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("head", ["eagle1", "eagle3", "medusa", "mlp"])
def test_bfloat16_follows_float32_and_keeps_float32_weights(data, make_trainer, head):
    trainers = [make_trainer("--head", head, "--lr", 0.01, *flag) for flag in ([], ["--bf16"])]
    full, half = ([trainer.train_step()["loss"] for _ in range(8)] for trainer in trainers)
    assert half != full
    assert half == pytest.approx(full, rel=0.02)
    assert half[-1] < half[0]
    assert {each.dtype for each in trainers[1].head.parameters()} == {torch.float32}


@pytest.mark.parametrize(("head", "width"), [("eagle1", 32), ("eagle3", 128)])
def test_folding_the_scales_leaves_the_heads_output_unchanged(data, make_trainer, head, width):
    kind, head = HeadKind.named(head), make_trainer("--head", head).head
    inputs = torch.randn(1, 5, 32), torch.randn(1, 5, width)
    plain = with_scales_folded_in(kind, head)
    assert "fc.weight" in plain.state_dict().keys() - head.state_dict().keys()
    assert torch.equal(next(unroll(plain, *inputs, 1)), next(unroll(head, *inputs, 1)))


def test_without_input_scaling_the_loss_is_the_eagle1_papers(data, make_setup, make_trainer, toy):
    flags = ["--no-input-scaling", "--unroll", 1, "--token-weight", 0.1, "--loss-vocab-size", 0]
    write_lines("data.jsonl", [conversation("t1 t2 t3 t4", "t5 t6 t7")])
    trainer, batch = make_trainer(*flags), one_batch(make_setup(*flags))
    assert "fc.weight" in trainer.head.state_dict()
    (guess,) = unroll(trainer.head, toy.embeddings()[batch.next_tokens], batch.features, 1)
    regression = F.smooth_l1_loss(guess, batch.next_features, reduction="none").mean(-1)
    p, q = (each @ toy.lm_head().T for each in (batch.next_features, guess))
    classification = -(p.softmax(-1) * q.log_softmax(-1)).sum(-1)
    expected = (batch.loss_weights * (regression + 0.1 * classification)).sum()
    torch.testing.assert_close(trainer.objective(batch)[0], expected)


@pytest.mark.parametrize(
    ("schedule", "late"), [("linear", 0.25), ("cosine", 0.14645), ("constant", 1.0)]
)
def test_the_rate_warms_up_and_then_follows_its_schedule(schedule, late):
    settings = Hyperparameters(lr=1.0, lr_schedule=schedule, warmup_steps=4)
    rates = [learning_rate(settings, step, 100) for step in (0, 1, 75)]
    assert rates == pytest.approx([0.25, 0.5, late], abs=1e-5)


@pytest.mark.parametrize("size", [(8, 30), (30, 8)])
def test_muon_brings_singular_values_near_one(size):
    values = torch.linalg.svdvals(orthogonalize(torch.randn(size) * 100))
    assert 0.6 < values.min() <= values.max() < 1.3


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 0.01), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("smallest", [-1, -3, -6])
def test_muon_applies_the_quintic_five_times_to_each_singular_value(dtype, error, smallest):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(300, 500), full_matrices=False)
    values = F.normalize(torch.logspace(0, smallest, 300), dim=0)
    matrix = (left * values @ right).to(dtype)
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = left * values @ right
    assert (orthogonalize(matrix) - expected).norm() < error * expected.norm()


@HEADS
def test_the_drafts_from_some_starts_equal_those_from_all(data, make_trainer, head):
    width = {"eagle1": 32, "eagle3": 128}[head]
    head = make_trainer("--head", head, "--num-layers", 2).head
    torch.manual_seed(0)
    for _ in range(10):
        tokens, starts = torch.zeros(3, 9, dtype=torch.long), torch.rand(3, 9) < torch.rand(3, 1)
        inputs = tokens, torch.randn(3, 9, 32), torch.randn(3, 9, width)
        some = head.unroll_from(starts, *inputs, 3, torch_causal)
        for level, (ours, whole) in enumerate(zip(some, head.unroll(*inputs, 3), strict=True)):
            reached = F.pad(starts, (level, -level))
            torch.testing.assert_close(ours[reached], whole[reached], atol=1e-4, rtol=1e-4)
