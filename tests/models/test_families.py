"""Trees on targets with recurrent layers, experts and mixed layers, against transformers."""

import random
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForImageTextToText

from eagle import EagleError
from eagle.core.tree_mask import TreeMask
from eagle.drafters import Committed
from eagle.engine.graphs import Graphs
from eagle.engine.pool import PoolLimits
from eagle.engine.proposer import Speculation
from eagle.evaluation.analysis.diagnosis import diagnose
from eagle.evaluation.analysis.metrics import Totals
from eagle.evaluation.answers.schema import TreeSizes
from eagle.nn.state_cache import StateCache
from eagle.tree.static import StaticTree
from tests import support
from tests.engine.recording import Recorder
from tests.support import MODERN_VARIANTS, make_request, mixed_ranks

RECURRENT = ["qwen3.5", "nemotron-h", "lfm2"]
SYSTEM = list(range(100, 140))


class Oracle(support.ScriptedDrafter):
    """Ranks the right token among its first few, for whichever of its texts a row begins."""

    joins = True

    def start(self, rows, capacity):
        return Oracle(self.all_texts, self.vocab, self.rank)

    def advance(self, committed: Committed):
        if not hasattr(self, "texts"):
            rows = zip(committed.tokens.tolist(), committed.counts, strict=True)
            starts = [row[:count] for row, count in rows]
            self.texts = [next(t for t in self.all_texts if t[: len(s)] == s) for s in starts]
            self.roots = [0] * len(starts)
        super().advance(committed)

    def join(self, other):
        self.texts, self.roots = self.texts + other.texts, self.roots + other.roots


def random_tree(seed):
    draw, paths = random.Random(seed), [(), (0,), (0, 0), (1,)]
    while len(paths) < 14:
        parent = draw.choice(paths)
        paths.append((*parent, sum(path[:-1] == parent for path in paths[1:])))
    return StaticTree([list(path) for path in paths[1:]])


def check_a_busy_engine(models, greedy, seed=0, **settings):
    """Requests join, share a system prompt, and continue an earlier answer."""
    prompts = [[*SYSTEM, 1], [7], [*SYSTEM, 2, 3], [*SYSTEM, 4], [9, 8, 7, 6]]
    texts = [prompt + greedy(prompt, 14) for prompt in prompts]
    # One goes on from a whole answer, and one from a prompt whose end has been rewritten.
    prompts += [[*texts[3], 5, 6], [*SYSTEM[:-3], 11]]
    texts += [prompt + greedy(prompt, 14) for prompt in prompts[-2:]]
    drafter = Oracle(texts, models.decoder.vocab_size, mixed_ranks)
    speculation = Speculation({"oracle": drafter}, random_tree(seed))
    engine = support.make_method(models, None).new_engine(speculation=speculation, **settings)
    answers = []
    for prompt in prompts:
        answers.append(engine.submit(make_request(prompt, 14)))
        for _ in range(40 if len(answers) == 5 else 3):
            engine.step()
    while any(each.stop_reason is None for each in answers):
        engine.step()
    assert [each.request.prompt + each.tokens for each in answers] == texts
    return answers


def stock(model):
    return lambda prompt, count: support.stock_greedy(model.stock, prompt, count)


def plain(models):
    return lambda prompt, count: (
        support.run(support.make_engine(models, None), prompt, count).tokens
    )


def documented_families():
    text = (support.ROOT / "docs/reference/models.md").read_text().partition("## Families")[2]
    rows = [line.split("|")[1:-1] for line in text.partition("\n## ")[0].splitlines()]
    return {
        family: [cell.strip() for cell in row[2:]]
        for row in rows
        if row and row[0].strip() != "Family"
        for family in re.findall(r"`(\w+)`", row[1])
    }


@pytest.mark.parametrize("variant", [name for name in MODERN_VARIANTS if name != "jamba"])
def test_random_trees_give_transformers_ids_across_joins_and_shared_prefixes(tiny, variant):
    answers = check_a_busy_engine(tiny(variant).models, stock(tiny(variant)), seed=len(variant))
    assert max(each.accepted for answer in answers for each in answer.rounds) >= 2
    assert len({token for answer in answers for token in answer.tokens}) > 3
    reused = [each.reused_tokens for each in answers]
    is_recurrent = tiny(variant).models.decoder.state_tokens > 0
    assert reused[5] == 54
    assert min(reused[3], reused[6]) >= (25 if is_recurrent else 37)


@pytest.mark.parametrize("variant", [*RECURRENT, "gpt-oss", "gemma4"])
def test_torchs_operations_and_replayed_graphs_give_the_same_ids(tiny, variant, monkeypatch):
    models = support.load_models(tiny(variant).folder, kernels="plain")
    models.decoder.model.set_experts_implementation("batched_mm")
    models.graphs = Graphs(recorder := Recorder(monkeypatch))
    check_a_busy_engine(models, stock(tiny(variant)), prefill_chunk=16)
    assert models.graphs.fault is None
    assert recorder.replays > recorder.captures > 1


@pytest.mark.parametrize("part", ["windows", "states"])
def test_a_state_that_is_not_rolled_back_is_noticed(tiny, part, monkeypatch):
    advance, models = StateCache._advance, tiny("qwen3.5").models
    assert models.decoder.fused

    def in_slot_order(self, moves):
        tensor, wrong = self.store.states.tensors[part], moves.clone()
        wrong[:, 3:] = torch.arange(moves.shape[1] - 3)
        both = {name: each.clone() for name, each in self.store.states.tensors.items()}
        advance(self, wrong)
        planted = tensor.clone()
        for name, each in both.items():
            self.store.states.tensors[name].copy_(each)
        advance(self, moves)
        tensor.copy_(planted)

    monkeypatch.setattr(StateCache, "_advance", in_slot_order)
    with pytest.raises(AssertionError):
        check_a_busy_engine(models, stock(tiny("qwen3.5")))


@pytest.mark.parametrize(
    ("variant", "precision"),
    [
        ("qwen3.5", "int8"),
        ("qwen3.5-moe", "int4"),
        ("qwen3-moe", "int8"),
        ("gemma3", "int4"),
        ("gemma4-moe", "int8"),
        ("gpt-oss", "int4"),
        ("nemotron-h", "int8"),
    ],
)
def test_quantized_speculation_equals_quantized_plain_decoding(tiny, variant, precision):
    models = support.load_models(tiny(variant).folder, quantize=precision)
    check_a_busy_engine(models, plain(models))
    assert {precision, "fused"} <= set(models.decoder.kernel_names())


def test_a_model_that_cannot_be_compiled_is_not_quantized(tiny):
    with pytest.raises(EagleError, match=r"cannot be quantized, because .* differ in size"):
        _ = support.load_models(tiny("deepseek-v3").folder, quantize="int8").decoder


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("variant", RECURRENT)
@settings(max_examples=8)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=3), st.integers(2, 12))
@torch.inference_mode()
def test_every_node_has_the_logits_of_its_own_path(tiny, variant, kernels, lengths, nodes):
    """The last level runs apart from the others, as a draft model's does."""
    decoder, rows = tiny(variant).with_kernels(kernels).decoder, len(lengths)
    prompts, tokens = torch.randint(258, (rows, 20)), torch.randint(258, (rows, nodes + 2))
    parents = (torch.rand(rows, nodes) * torch.arange(nodes)).long()
    tree, cache = TreeMask.of_tree(parents, nodes), decoder.new_cache(rows)
    level = tree.below(leaves := torch.randint(nodes, (rows, 2)), 0)
    level.depths[:, nodes:] = tree.depths.gather(1, leaves) + 1
    support.prefill(decoder, prompts, lengths, cache)
    ours = [
        support.verify(decoder, *pair, cache).logits
        for pair in zip(tokens.split(nodes, 1), (tree, level), strict=True)
    ]
    for row, length in enumerate(lengths):
        for logits, mask in zip(ours, (tree, level), strict=True):
            seen = mask.visible[row, -1]
            text = torch.cat([prompts[row, :length], tokens[row, : len(seen)][seen]])
            wanted = tiny(variant).stock(text[None], use_cache=False).logits[0, -1]
            torch.testing.assert_close(logits[row, -1], wanted, atol=2e-4, rtol=0)
            if kernels == "auto":
                alone = support.prefill(decoder, text[None], [len(text)], decoder.new_cache(1))
                assert torch.equal(logits[row, -1], alone.logits[0, 0])


@torch.inference_mode()
def test_a_rounds_memory_is_far_below_a_state_for_each_node(tmp_path):
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    decoder = support.TinyModel(tmp_path, "qwen3.5", **sizes).models.decoder
    cache, tokens = decoder.new_cache(1), torch.zeros(1, 60, dtype=torch.long)
    before = cache.store.states.pages_in_use
    support.verify(decoder, tokens, TreeMask.of_tree(tokens, 1), cache)
    _, inputs, states, steps = cache.recurrent
    assert cache.store.states.pages_in_use == before
    assert (inputs.numel() + steps.numel()) / 60 < states[0].numel() / 16


def test_kept_states_count_towards_the_pool(tiny):
    models = tiny("qwen3.5").with_kernels("plain")
    pages = -(-models.decoder.state_tokens // 32)
    limits = PoolLimits(tokens=32 * 4 * (pages + 2))
    engine = support.make_method(models, None).new_engine(limits=limits)
    engine.generate([make_request([n, n + 1], 3) for n in range(20)])
    assert 0 < len(engine.pool._prefixes) <= 6
    check_a_busy_engine(models, stock(tiny("qwen3.5")), limits=replace(limits, tokens=100))


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("variant", ["qwen3.5", "jamba"])
def test_a_recurrent_model_drafts_for_itself_with_every_draft_accepted(tiny, variant, kernels):
    model, prompts = tiny(variant), [[5, 9, 77], SYSTEM]
    tree = {"drafter_path": str(model.folder), "levels": 3, "nodes": 9, "width": 2}
    engine = support.make_engine(model.with_kernels(kernels), None, tree)
    answers = engine.generate([make_request(prompt, 21) for prompt in prompts])
    assert [each.tokens for each in answers] == [stock(model)(each, 21) for each in prompts]
    assert {each.accepted for answer in answers for each in answer.rounds} == {3}


@pytest.mark.parametrize("variant", ["qwen3.5", "gemma3", "gemma4"])
def test_the_text_of_a_multimodal_checkpoint_is_tuned_too(tiny, variant):
    text, family = tiny(variant).stock.config, variant.replace(".", "_")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
    vision |= {"num_attention_heads": 2, "num_heads": 2, "image_size": 32, "patch_size": 16}
    config = AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config).eval()
    support.randomize(whole.bfloat16().float())
    whole.bfloat16().save_pretrained("whole")
    reference = AutoModelForImageTextToText.from_pretrained("whole", dtype=torch.float32)
    reference.generation_config.eos_token_id = None
    models = support.load_models("whole")
    assert plain(models)(SYSTEM, 9) == support.stock_greedy(reference, SYSTEM, 9)
    assert models.decoder.kernel_names() == ["panels", "fused"]


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_a_round_records_the_distinct_experts_that_it_read(tiny, kernels):
    models = tiny("qwen3-moe").with_kernels(kernels)
    step, tree = (
        support.run(support.make_engine(models, tiny("qwen3-moe").head_folder, name), [1, 2], 9)
        for name in ("plain", "dynamic")
    )
    assert {each.experts for each in step.rounds} == {2}
    assert all(2 < each.experts <= 6 for each in tree.rounds[:-1])


@pytest.mark.parametrize("family", documented_families())
def test_the_table_of_families_is_true(tiny, family):
    variant = next(n for n, v in support.ALL_VARIANTS.items() if v["model_type"] == family)
    models = tiny(variant).models
    drafts = {"tree": "trees", "chain": "chains", "plain": "none"}[models.decoder.supports]
    is_tuned = "fused" in models.decoder.kernel_names()
    ids = {"input_ids": list(range(12)), "loss_mask": [0] * 4 + [1] * 8}
    data = support.write_lines("data.jsonl", [ids | {"input_ids": [n] * 12} for n in range(4)])
    flags = ["--base-model-path", tiny(variant).folder, "--data", data, "--max-steps", 1]
    trains = support.eagle("train", *flags, "--output-dir", "head") == 0
    found = [drafts, *("yes" if each else "no" for each in (is_tuned, trains))]
    assert documented_families()[family][:3] == found


def test_stats_blames_the_experts_only_if_a_round_reads_more_of_them():
    def totals(tokens, seconds, experts, **more):
        times = {"prefill_time": 0.0, "draft_time": 0.0, "verify_time": seconds}
        return Totals(tokens + 1, seconds, 10, tokens, experts=experts, **times, **more)

    base, tree = totals(10, 1.0, 80), TreeSizes(kind="dynamic", levels=3, nodes=20, width=4)
    many, few = (diagnose(totals(20, 3.0, n, drafted=200), base, tree, {}) for n in (400, 90))
    assert (many["cause"], few["cause"]) == ("experts", "verifying")
    assert "a round reads 40.0 in each layer, where a plain step reads 8.0" in many["explanation"]
