"""Conversations that lie end to end train as they would alone, in memory linear in the length."""

from dataclasses import replace
from functools import partial
from itertools import chain

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask, flex_attention

from eagle.backends.cuda import flex
from eagle.heads import Head
from eagle.nn import ranges
from eagle.nn.packing import Packing
from eagle.train.chain_replay import replay_chain
from eagle.train.data.corpus import Corpus, Sample
from eagle.train.data.features import OnlineFeatures
from eagle.train.data.order import Order
from eagle.train.drafts import Drafts
from eagle.train.dry_run import Allocations
from eagle.train.objective import d_pace
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.options import Hyperparameters
from eagle.train.trainer import Trainer
from tests import support
from tests.support import TOY_TARGET, eagle, read_lines, write_lines

BLOCK = ["--block-size", 4, "--anchors", 9, "--num-layers", 2]
KINDS = {
    "eagle1": ["--num-layers", 2],
    "eagle3": ["--train-lm-head", "--level-weights", "d-pace"],
    "mtp": [],
    "medusa": [],
    "mlp": [],
    "dflash": [*BLOCK, "--level-weights", "d-pace"],
    "dflash2": BLOCK,
    "dspark": [*BLOCK, "--markov-rank", 8],
    "domino": [*BLOCK, "--emb-dim", 8, "--loss", "chained-tv"],
    "peagle": ["--num-layers", 2, "--anchors", 9],
    "markov_eagle_head:MarkovEagleHead": [],
    "tests.train.test_packing:RunningSum": [],
}


class RunningSum(Head):
    """A plug-in that mixes its columns by itself, and knows nothing of packing."""

    def __init__(self, config):
        super().__init__(config)
        self.fc = torch.nn.Linear(32, 32)

    def unroll(self, tokens, embeddings, features, levels, causal=None):
        return (self.fc(features.cumsum(1) / 9 + embeddings) for _ in range(levels))

    def start_drafting(self, drafter, rows, capacity):
        raise NotImplementedError


def sample_of(length, answers=None):
    answered = torch.arange(length) >= length - (answers or length - 1)
    return Sample("", torch.randint(96, (length,)), answered)


def first_step(trainer):
    gradients = {}
    for name, each in trainer.head.named_parameters():
        if each.requires_grad:
            each.register_post_accumulate_grad_hook(
                lambda each, name=name: gradients.update({name: each.grad.clone()})
            )
    metrics = trainer.train_step()
    assert any(each.any() for each in gradients.values())
    return metrics, gradients


@pytest.mark.parametrize("kind", KINDS)
def test_packed_and_unpacked_steps_give_one_loss_and_gradient(
    conversations, make_trainer, monkeypatch, kind
):
    write_lines("data.jsonl", conversations[:6])
    flags = ["--head", kind, *KINDS[kind], "--held-out", 0, "--features", "online"]
    flags += ["--kernels", "plain", "--gradient-accumulation-steps"]
    alone = first_step(make_trainer(*flags, 6, "--batch-size", 1))
    monkeypatch.setitem(vars(ranges.attend_in_tiles), "tile_size", 16)
    monkeypatch.setattr(ranges, "KEPT_KEYS", 20)
    for more in ([1, "--batch-tokens", 999], [3, "--batch-tokens", 70, "--recompute"]):
        torch.testing.assert_close(
            first_step(make_trainer(*flags, *more)), alone, atol=2e-5, rtol=1e-3
        )


@pytest.mark.parametrize("variant", ["qwen2", "gemma4", "gpt2", "qwen3.5", "gpt-oss"])
def test_the_targets_packed_pass_gives_each_texts_own_features(tiny, variant):
    features = OnlineFeatures(tiny(variant).with_kernels("plain"), (1, 2), lambda: Packing(()))
    samples = [sample_of(length) for length in (9, 2, 23)]
    alone = [features.run_target(each, (1, 2)).features[0] for each in samples]
    torch.testing.assert_close(features.read_all(samples), alone, atol=1e-4, rtol=1e-4)
    assert features.decoder.packs_texts == (variant not in ("qwen3.5", "gpt-oss"))


@pytest.mark.parametrize("kind", [name for name in KINDS if ":" not in name])
def test_a_step_reads_nothing_back_from_its_device(data, make_setup, kind):
    """meta stands in for a GPU. Reading from it, or mixing it with the CPU, is an error."""
    setup = make_setup("--head", kind, *KINDS[kind], "--recompute", "--loss-vocab-size", 20)
    assert setup.models.decoder.device.type == "cpu"
    setup.models.placement = replace(setup.models.placement, device=torch.device("meta"))
    setup.batcher = replace(setup.batcher, device=torch.device("meta"))
    optimizer = TorchOptimizer()
    trainer = Trainer(setup, optimizer)
    trainer._batcher = replace(trainer._batcher, noise=None)
    batch_metrics = optimizer.step(trainer.batches([setup.training.spaced(3), []]), 1)
    assert [metrics.loss.is_meta for metrics in batch_metrics] == [True, True]


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_ten_times_the_length_takes_at_most_ten_times_the_memory(data, make_trainer, kind):
    def peak(length, *flags):
        trainer = make_trainer("--head", kind, "--num-layers", 2, "--anchors", length // 8, *flags)
        batch = trainer._batcher.batch([sample_of(length)], [torch.randn(length, 128)], 1)
        with Allocations(torch.device("cpu")) as held:
            trainer.objective(batch)[0].backward()
        return held.peak_bytes

    assert peak(4000) <= 10 * (short := peak(400))
    assert peak(400, "--recompute") < 0.8 * short


@settings(max_examples=15)
@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=3),
    st.sampled_from([None, 4, 150]),
    st.sampled_from([(1, 0), (1, 2), (4, 1)]),
    st.booleans(),
)
def test_tiles_and_flex_attention_follow_the_definition(lengths, window, own, causal):
    (group, sets), packing, total = own, Packing(lengths), sum(lengths)
    starts = torch.arange(0, total, 2).repeat_interleave(group)
    wanted = packing.ranges_up_to(starts, sets, window)
    wanted = replace(wanted, group=group, is_causal=causal)
    query, context = torch.randn(1, 4, len(starts), 8), torch.randn(2, 1, 2, total, 8).unbind()
    guesses = [torch.randn(2, 1, 2, len(starts), 8).unbind() for _ in range(sets)]

    text, back = (
        torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)),
        starts[:, None] - torch.arange(total),
    )
    sees = (text[starts, None] == text) & (back >= 0) & (back + sets < (window or 999))
    mates = torch.arange(len(starts)) // group
    mates = (mates[:, None] == mates).tril() if causal else mates[:, None] == mates
    keys, values = (torch.cat(each, 2) for each in zip(context, *guesses, strict=True))
    visible = torch.cat([sees, *[mates] * sets], 1)
    defined = F.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)
    for attend in (ranges.attend_in_tiles, partial(flex.attend_with, flex_attention)):
        torch.testing.assert_close(attend(query, wanted, context, guesses), defined)

    # Uncompiled, flex attention does not read which blocks it may skip or need not mask.
    mask = flex.block_mask(wanted, total, sets, query.device)
    pairs = create_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, "cpu")[0, 0]
    blocks = pairs.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)
    assert (mask.to_dense()[0, 0].bool() >= blocks.any(2)).all()
    for row, count in enumerate(mask.full_kv_num_blocks[0, 0]):
        assert blocks[row, mask.full_kv_indices[0, 0, row, :count]].all()


@given(st.lists(st.integers(2, 40), min_size=1, max_size=30), st.integers(1, 4), st.integers(2, 90))
def test_an_epoch_packs_each_conversation_once_within_the_limit(lengths, passes, tokens):
    corpus = Corpus()
    for length in lengths:
        corpus.append(sample_of(length))
    order = Order(corpus, Hyperparameters(batch_tokens=tokens), passes)
    first, second = order.total_steps(1, None), order.total_steps(2, None)
    for steps in (range(first, second), range(first)):
        packs = [own for step in steps for own in order.passes_of(step)]
        assert sorted(each.index for each in chain(*packs)) == list(range(len(lengths)))
        assert all(len(own) == 1 or sum(len(s.tokens) for s in own) <= tokens for own in packs)


def test_d_pace_weighs_a_slot_by_the_running_products_from_it_on():
    weights = torch.tensor([[1.0, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0]])
    chances = weights * torch.tensor([0.6, 0.2, 1.0, 0.4])
    drafts = Drafts(None, weights, columns=torch.tensor([2, 3, 4, 7]), batch_length=9)
    found = d_pace(drafts, chances, 0.5) * weights
    assert found.sum(0).tolist() == pytest.approx([0.8 + 0.48 + 0.48, 0.48 + 0.48, 0.48, 0.7])


def test_a_draft_goes_on_across_a_dropped_column():
    weights = torch.tensor([[1.0, 0], [0, 0], [0, 1]])  # One draft, whose level 1 is in a prompt.
    drafts = Drafts(None, weights, columns=torch.tensor([1, 3]), batch_length=4)
    lengths = drafts.accepted_length_from(torch.tensor([[0.5, 0], [0, 0], [0, 0.4]])) * weights
    assert lengths.sum(0).tolist() == pytest.approx([0.5 + 0.5 * 0.4, 0.5 * 0.4])


def test_dsparks_confidence_learns_the_chance_of_acceptance(data, make_trainer):
    trainer = make_trainer("--head", "dspark", "--block-size", 3, "--lr", 0.02, "--max-steps", 50)
    for _ in range(50):
        trainer.train_step()
    terms, seen = trainer.head.terms, []
    trainer.head.terms = lambda level: seen.append(level) or terms(level)
    assert trainer.held_out_losses()["confidence_loss"] < 0.69
    level = seen[0]
    confidence = trainer.head.confidence(level.state[:, :32], level.tokens)[:, 0].sigmoid()
    assert abs(confidence.mean() - level.acceptance.mean()) < 0.1
    assert torch.corrcoef(torch.stack([confidence, level.acceptance]))[0, 1] > 0.2
    assert make_trainer("--head", "dspark", "--confidence-weight", 0).head.confidence_head is None


@pytest.mark.parametrize("head", [["eagle3"], ["dspark", "--block-size", 5]], ids=lambda h: h[0])
def test_tau_on_stored_text_is_the_engines_on_the_same_text(
    toy, data, make_setup, monkeypatch, head
):
    monkeypatch.setattr("eagle.train.chain_replay._MAX_ANCHORS", 7)
    flags = [
        "--data",
        data,
        "--output-dir",
        "head",
        "--max-steps",
        40,
        "--lr",
        0.02,
        "--head",
        *head,
    ]
    assert eagle("train", *TOY_TARGET, *flags, "--eval-text", "stored") == 0
    engine, held_out = support.make_engine(toy, "head", {"tree": "chain"}), make_setup().held_out
    rounds = [
        r
        for s in held_out
        for r in support.run(engine, s.tokens[:3].tolist(), len(s.tokens) - 3).rounds
    ]
    live = sum(each.accept_length for each in rounds) / len(rounds)
    assert read_lines("head/training/metrics.jsonl")[-1]["held_out"]["tau"] == live > 1


def test_stored_tau_walks_every_answer_and_no_question():
    totals = replay_chain(torch.tensor([5, 2, 0, 0, 0, 5, 5, 5, 0]), [0, 1, 1, 1, 1, 0, 1, 1, 0], 5)
    assert (totals.rounds, totals.round_tokens) == (3, 6)
