"""Drafters that run the target: `DraftContext.target`, and `--drafter self` on top of it."""

import ast
import shutil
from pathlib import Path

import pytest
import torch

from eagle import EagleError, drafters
from eagle.core.pages import PAGE
from eagle.core.target import prefill_text
from eagle.drafters import Drafter, DraftTarget, Guess, self_speculation
from eagle.drafters.self_speculation import SelfDrafting
from eagle.testing import check_plugin
from tests import support
from tests.support import TOY_TARGET, eagle, make_request, read_lines, refusal

DENSE_AND_HYBRID = ["llama", "qwen3.5"]
UNTUNED = ["jamba", "deepseek-v3"]
OTHER_FAMILIES = sorted(support.MODERN_VARIANTS.keys() - {*DENSE_AND_HYBRID, *UNTUNED})
TEXT = torch.randint(3, 200, (3 * PAGE + 25,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [TEXT[:PAGE], TEXT[7:10], TEXT[3 : PAGE + 1], TEXT[:70]]
TREE = {"tree": "dynamic", "levels": 3, "nodes": 8, "width": 3}


def answers(models, draft, temperature=0.0, max_rows=3):
    method = support.make_method(models, None, draft, temperature=temperature)
    requests = [
        method.request(prompt, max_new_tokens=9 + 4 * n) for n, prompt in enumerate(PROMPTS)
    ]
    return method.new_engine(max_rows=max_rows).generate(requests)


def tokens_of(generations):
    return [generation.tokens for generation in generations]


def accepted(generations):
    return sum(one.accepted for generation in generations for one in generation.rounds)


@pytest.mark.parametrize(
    "variant",
    [*DENSE_AND_HYBRID, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_FAMILIES)],
)
def test_self_speculation_is_lossless_in_a_batch_that_rows_join_and_leave(tiny, variant):
    models = tiny(variant).models
    for temperature in (0.0, 0.8):
        plain = answers(models, {"drafter": "none"}, temperature)
        drafted = answers(models, {"drafter": "self", **TREE}, temperature)
        assert tokens_of(drafted) == tokens_of(plain)
    assert accepted(drafted) > 0


@pytest.mark.parametrize("variant", [*DENSE_AND_HYBRID, "lfm2", "gemma3"])
def test_a_walk_gives_the_logits_of_the_model_without_the_skipped_layers(tiny, variant):
    """The last layer is skipped, so the layers before it have cached what they would anyway."""
    model = tiny(variant)
    target = DraftTarget(model.models)
    last_layer = model.models.target.shape.layers - 1

    def stock_logits(text, skips):
        layer = model.stock.get_decoder().layers[last_layer]
        hook = layer.register_forward_hook(lambda _, inputs, output: inputs[0] if skips else output)
        with hook, torch.no_grad():
            return model.stock(torch.tensor([text]), use_cache=False).logits[0, -1]

    for skips in (False, True):
        walk = target.walk(target.read([TEXT[:40], TEXT[:5]]), skip_layers=[last_layer] * skips)
        walk.descend(torch.tensor([[0, 0]] * 2), torch.tensor([[7, 8]] * 2))
        walk.descend(torch.tensor([[1]] * 2), torch.tensor([[9]] * 2))
        expected = torch.stack([stock_logits([*TEXT[:n], 8, 9], skips) for n in (40, 5)])
        torch.testing.assert_close(walk.logits[:, 0], expected, atol=1e-3, rtol=1e-3)
        along = walk.logits_along(torch.tensor([[8, 9]] * 2))
        torch.testing.assert_close(along[:, 2], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("variant", DENSE_AND_HYBRID)
def test_the_layers_after_a_skipped_one_still_find_their_own_cache(tiny, variant):
    """A layer whose output projections are zero does nothing, so skipping it changes nothing."""
    model = tiny(variant)
    stock = type(model.stock).from_pretrained(model.folder)
    for name, weight in stock.get_decoder().layers[0].named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weight.detach().zero_()
    shutil.copytree(model.folder, "idle")
    stock.save_pretrained("idle")

    target = DraftTarget(support.load_models(Path("idle")))
    cache = target.read([TEXT[:40]])
    whole, part = target.walk(cache), target.walk(cache, skip_layers=[0])
    for walk in (whole, part):
        walk.descend(torch.tensor([[0]]), torch.tensor([[7]]))
    torch.testing.assert_close(part.logits, whole.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["fast", "transformers"])
def test_spans_hide_the_other_pages_and_keep_the_positions(tiny, backend):
    model = tiny("llama")
    target = DraftTarget(support.load_models(model.folder, backend=backend))
    cache = target.read([TEXT, TEXT[:9]])
    walk = target.walk(cache, spans=[[range(4), range(2 * PAGE + 1, 2 * PAGE + 2)], []])

    is_visible = torch.ones(len(TEXT), len(TEXT), dtype=torch.bool).tril()
    is_visible[-1, PAGE : 2 * PAGE] = False
    with torch.no_grad():
        masked = model.stock(torch.tensor([TEXT]), attention_mask=is_visible[None, None]).logits
        short = model.stock(torch.tensor([TEXT[:9]])).logits
    expected = torch.cat([masked[:, -1:], short[:, -1:]])
    torch.testing.assert_close(walk.logits, expected, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(walk.logits[0], target.walk(cache).logits[0], atol=1e-2)


def test_a_drafter_reads_the_targets_keys_embeddings_and_output_layer(tiny):
    model = tiny("llama")
    target = DraftTarget(model.models)
    with torch.no_grad():
        stock = model.stock(torch.tensor([TEXT[:40]]), output_hidden_states=True)

    keys = target.read([TEXT[:41], TEXT[:4]]).keys(1)
    torch.testing.assert_close(keys[:1], stock.past_key_values.layers[1].keys, atol=1e-4, rtol=1e-4)
    assert not keys[1, :, 3:].any()
    torch.testing.assert_close(target.embed(torch.tensor([TEXT[:40]])), stock.hidden_states[0])
    logits = target.logits(stock.hidden_states[-1])
    torch.testing.assert_close(logits, stock.logits, atol=1e-4, rtol=1e-4)


class Vandal(Drafter):
    """It overwrites all that it is given, and fills its forks of the cache with NaN."""

    runs_target = True
    joins = True

    def __init__(self, context):
        self.target = context.target

    def start(self, rows, capacity):
        return VandalDrafting(self.target, skip_layers=[0])


class VandalDrafting(SelfDrafting):
    def begin_tree(self, cache):
        super().begin_tree(cache)
        self.cache = cache
        cache.keys(0).fill_(torch.nan)
        self._target.embed(cache.roots).fill_(torch.nan)
        cache.roots.fill_(5)

    def guess(self):
        guess = Guess(self._walk.logits.nan_to_num(0).log_softmax(-1))
        self._walk.states.fill_(torch.nan)
        fork = self._walk._fork
        for pages, length in zip(fork.pages, fork.host_lengths, strict=True):
            for tensor in fork.store.tensors.values():
                tensor[[page.number for page in pages[length // PAGE :]]] = torch.nan
        return guess


@pytest.mark.parametrize("variant", DENSE_AND_HYBRID)
def test_nothing_that_a_drafter_does_to_its_walk_reaches_the_output(tiny, variant):
    models = tiny(variant).models
    vandal = {"drafter": f"{__name__}:Vandal+self", "skip_layers": (1,), **TREE}
    assert tokens_of(answers(models, vandal)) == tokens_of(answers(models, {"drafter": "none"}))


def test_a_walk_gives_its_pages_back_and_cannot_outlive_its_round(toy, monkeypatch):
    draftings = []
    begin_tree = SelfDrafting.begin_tree
    monkeypatch.setattr(
        SelfDrafting, "begin_tree", lambda *args: (draftings.append(args[0]), begin_tree(*args))
    )
    engine = support.make_engine(toy, None, {"drafter": "self", "skip_layers": (3,), **TREE})
    engine.generate([make_request([9, 88, 8], 6)])

    walk = draftings[-1]._walk
    assert walk._fork.pages == []
    walk.descend(torch.tensor([[0]]), torch.tensor([[7]]))
    with pytest.raises(EagleError, match="an earlier round"):
        walk.logits  # noqa: B018


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda target, cache: target.walk(cache, skip_layers=[8]), "layers are 0 to 7"),
        (lambda target, cache: target.walk(cache, skip_layers=range(8)), "one must remain"),
        (lambda target, cache: target.walk(cache, spans=[range(3)]), "a list of ranges"),
        (lambda target, cache: target.walk(cache).logits_along(torch.tensor([[96]])), "0 to 95"),
        (lambda target, cache: target.walk(cache).descend(*torch.ones(2, 1, 1).long()), "parents"),
        (lambda target, cache: target.embed(torch.tensor([-1])), "0 to 95"),
        (lambda target, cache: target.logits(torch.zeros(3)), "states of"),
        (lambda target, cache: target.read([[1]]), "each of 2 to"),
        (lambda target, cache: cache.keys(8), "attention layers are 0 to 7"),
    ],
)
def test_a_misuse_is_refused_by_name(toy, misuse, message):
    target = DraftTarget(toy)
    with pytest.raises(EagleError, match=message):
        misuse(target, target.read([[1, 2, 3]]))


def test_a_target_off_the_tuned_path_is_refused(tiny):
    with pytest.raises(EagleError, match="on the tuned path"):
        answers(tiny("jamba").models, {"drafter": "self", **TREE})


def test_the_search_finds_the_layers_that_do_nothing(toy):
    stock = support.AutoModelForCausalLM.from_pretrained(support.TOY / "target")
    shutil.copytree(support.TOY / "target", "idle", ignore=shutil.ignore_patterns("model*"))
    for index in (1, 2, 5, 6):
        stock.model.layers[index].self_attn.o_proj.weight.detach().zero_()
        stock.model.layers[index].mlp.down_proj.weight.detach().zero_()
    stock.save_pretrained("idle")
    target = DraftTarget(support.load_models(Path("idle")))
    assert self_speculation.search_layers(target, 8) == [1, 2, 5, 6]


def test_a_run_records_its_layers_and_cannot_be_replayed(questions, capsys):
    flags = [*TOY_TARGET, "--drafter", "self"]
    assert eagle("eval", *flags, *questions, "--max-new-tokens", 8, "--answer-file", "a.jsonl") == 0
    layers = read_lines("a.jsonl")[0]["run"]["options"]["skip_layers"]
    assert f"--skip-layers {' '.join(map(str, layers))}" in capsys.readouterr().err

    assert "cannot be replayed" in refusal(
        capsys, "replay", "a.jsonl", "--answer-file", "b.jsonl", *flags, "--levels", 2
    )
    assert "from 0 to 7" in refusal(capsys, "generate", "t1", *flags, "--skip-layers", 8)


def test_the_drafter_uses_only_public_names_and_passes_as_a_plug_in():
    source = Path(self_speculation.__file__).read_text()
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    names = {alias.name for node in imports if "eagle" in node.module for alias in node.names}
    assert names <= {*drafters.__all__, "EagleError"}

    Path("copied_self.py").write_text(source)
    assert "batch equals single" in " ".join(check_plugin(drafter="copied_self:SelfDrafter"))


def test_a_compiled_part_follows_an_update_of_the_weights(tiny):
    model = tiny("llama")
    models = support.load_models(model.folder)
    target = DraftTarget(models)
    target.walk(target.read([TEXT[:9]])).logits  # noqa: B018 (This compiles the part.)

    weights = {name: 1.1 * weight for name, weight in model.stock.state_dict().items()}
    models.update_weights(weights)
    with torch.no_grad():
        expected = prefill_text(models.decoder, torch.tensor(TEXT[:9])).logits
    torch.testing.assert_close(target.walk(target.read([TEXT[:9]])).logits, expected)


def test_the_example_that_reads_a_part_of_the_cache_is_lossless(tiny):
    models = tiny("llama").models
    drafted = answers(models, {"drafter": "window_drafter:WindowDrafter(window=4)", **TREE})
    assert tokens_of(drafted) == tokens_of(answers(models, {"drafter": "none"}))
    # The short prompt is never cut, so each of its rounds accepts the whole first path.
    assert all(one.accepted > 0 for one in drafted[1].rounds[:-1])
