"""MTP heads against transformers' own, and their way through training back into the target."""

import json
import shutil
import signal
from copy import deepcopy
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.modeling_layers import MtpModel

from eagle import EagleError
from eagle.drafters.head import open_head
from eagle.engine.graphs import Graphs
from eagle.nn.checkpoint import Checkpoint
from tests import support
from tests.engine.recording import Recorder
from tests.rollouts import policies
from tests.support import eagle, make_request, refusal

FAMILIES = ["qwen3.5", "qwen3.5-moe", "qwen3-next", "deepseek-v3", "glm4-moe"]
TEXT, DRAFTED = [5, 9, 77, 3, 200, 41, 8], [17, 130]
QWEN = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
QWEN |= {"post_norm": "norm", "mtp_block": "layers.0"}


def prepared(stock):
    """transformers finds an MTP layer by these keys, and Qwen3.5's config has others."""
    stock = deepcopy(stock)
    stock.config.num_mtp_layers = 1
    if getattr(stock.config, "layer_types", None):
        stock.config.mtp_layer_types = ["full_attention"]
    stock._keys_to_ignore_on_load_unexpected = {r"^mtp\..*", r"model\.layers\.3.*"}
    return stock


def published(layer, variant):
    """Name the tensors of transformers' MTP layer as the family's checkpoints do."""
    tensors = {}
    for name, tensor in layer.state_dict().items():
        part, _, rest = name.partition(".")
        if variant.startswith("qwen"):
            name = f"mtp.{QWEN[part]}.{rest}"
        else:
            own = {"mtp_block": "", "post_norm": "shared_head.norm."}.get(part, f"{part}.")
            name = f"model.layers.3.{own}{rest}"
        start, is_expert, kind = name.partition(".experts.")
        if not is_expert or variant == "qwen3.5-moe":
            tensors[name] = tensor
            continue
        for number, expert in enumerate(tensor):
            halves = (
                {"down": expert}
                if kind == "down_proj"
                else dict(zip(("gate", "up"), expert.chunk(2), strict=True))
            )
            tensors |= {f"{start}.experts.{number}.{k}_proj.weight": t for k, t in halves.items()}
    return {name: tensor.clone() for name, tensor in tensors.items()}


def add_shard(folder, tensors):
    index = folder / "model.safetensors.index.json"
    save_file(tensors, folder / "mtp.safetensors", {"format": "pt"})
    shards = json.loads(index.read_text())["weight_map"]
    support.edit_json(index, weight_map=shards | dict.fromkeys(tensors, "mtp.safetensors"))


@pytest.fixture(scope="session")
def shipped(tiny, tmp_path_factory):
    """shipped(variant) is a target's folder that holds an MTP head, and transformers' module."""

    @cache
    def make(variant):
        folder, theirs = (
            tmp_path_factory.mktemp("mtp") / "target",
            MtpModel(prepared(tiny(variant).stock), 1),
        )
        shutil.copytree(tiny(variant).folder, folder)
        support.randomize(theirs.layers)
        for name, buffer in theirs.layers.named_buffers():
            buffer.normal_(std=0.2 * name.endswith("bias"))
        add_shard(folder, published(theirs.layers[0], variant))
        return folder, theirs.eval()

    return make


@torch.no_grad()
def their_drafts(stock, theirs):
    ids, cache = torch.tensor([TEXT]), DynamicCache()
    state = stock(ids[:, :-1], output_hidden_states=True).hidden_states[-1]
    ids, positions, levels = ids[:, 1:], torch.arange(1, len(TEXT))[None], []
    for token in [*DRAFTED, 0]:
        state = theirs.forward_layer(0, state, positions, cache, input_ids=ids)[:, -1:]
        levels.append(stock.lm_head(state)[0, 0].log_softmax(-1))
        ids, positions = torch.tensor([[token]]), positions[:, -1:] + 1
    return torch.stack(levels)


@pytest.mark.parametrize("variant", FAMILIES)
def test_three_levels_have_the_logits_of_transformers(tiny, shipped, variant):
    folder, theirs = shipped(variant)
    ours = support.block_drafts(support.load_models(folder), folder, TEXT, DRAFTED)
    torch.testing.assert_close(ours, their_drafts(tiny(variant).stock, theirs), atol=2e-4, rtol=0)


@pytest.mark.parametrize("variant", ["qwen3.5-moe", "deepseek-v3"])
def test_a_target_drafts_with_its_own_head_by_default(tiny, shipped, variant):
    models = support.load_models(shipped(variant)[0])
    assert support.make_method(models, None, "auto").drafter == "mtp+lookup"
    for tree in ({}, {"drafter": "mtp", "levels": 3, "nodes": 8, "width": 3}):
        answer = support.run(support.make_engine(models, None, tree), TEXT, 12)
        assert answer.tokens == support.stock_greedy(tiny(variant).stock, TEXT, 12)
    assert answer.rounds[0].nodes == 8
    assert open_head(models, None).identity["head_weights"] != models.identity["target_weights"]


@pytest.mark.parametrize("variant", ["qwen3.5", "deepseek-v3"])
def test_an_update_reaches_the_head_whether_or_not_it_brings_the_heads_tensors(
    tiny, shipped, variant
):
    def drafts(model):
        options = {"drafter": "mtp", "tree": "chain", "levels": 3, "trace_trees": True}
        (answer,) = model.generate([TEXT], max_new_tokens=6, **options)
        return [round_.tree for round_ in answer.rounds]

    def fresh_load(head_tensors):
        shutil.rmtree("new", ignore_errors=True)
        policy.save_pretrained("new", max_shard_size="40KB")
        add_shard(Path("new"), head_tensors)
        return policies.load("new")

    folder, theirs = shipped(variant)
    model = policies.load(folder)
    unused_so_far = policies.load(folder)
    drafts(model)
    policy = policies.trained(tiny(variant).stock)
    model.update_weights(policy)
    with_old_head = drafts(model)
    assert with_old_head == drafts(fresh_load(published(theirs.layers[0], variant)))

    head_tensors = published(policies.trained(theirs).layers[0], variant)
    expected = drafts(fresh_load(head_tensors))
    for updated in (model, unused_so_far):
        updated.update_weights(policy.state_dict() | head_tensors)
        assert drafts(updated) == expected != with_old_head

    head_tensors.popitem()
    with pytest.raises(EagleError, match="missing tensors"):
        model.update_weights(policy.state_dict() | head_tensors)


def test_its_rounds_are_replayed_from_graphs(shipped, monkeypatch):
    models = support.load_models(shipped("qwen3.5")[0], kernels="plain")
    requests = [make_request(TEXT, 9), make_request([1], 5)]
    eager = support.make_engine(models, None, "dynamic").generate(requests)
    models.graphs = Graphs(Recorder(monkeypatch))
    replayed = support.make_engine(models, None, "dynamic").generate(requests)
    assert models.graphs.fault is None
    assert list(map(support.counts, replayed)) == list(map(support.counts, eager))


BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}


def test_fp8_weights_are_multiplied_by_their_blocks_scales(shipped):
    folder = Path(shutil.copytree(shipped("deepseek-v3")[0], "fp8"))
    wanted = open_head(support.load_models(folder), None).weights()
    tensors = load_file(folder / "mtp.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        scales = 2.0 ** torch.randint(-9, -6, [-(-n // 16) for n in tensors[name].shape])
        spread = scales.kron(torch.ones(16, 16))[: len(tensors[name]), : tensors[name].shape[1]]
        tensors |= {
            name: (tensors[name] / spread).to(torch.float8_e4m3fn),
            f"{name}_scale_inv": scales,
        }
    add_shard(folder, tensors)
    support.edit_json(folder / "config.json", quantization_config=BLOCK_FP8)
    found = open_head(support.load_models(shipped("deepseek-v3")[0]), str(folder)).weights()
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0.07, check_dtype=False)


CHANNELS = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
TOKENS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
COMPRESSED_FP8 = {  # This is the form of GLM-4.5-FP8's config.
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {"targets": ["Linear"], "weights": CHANNELS, "input_activations": TOKENS},
        "group_1": {"targets": ["re:.*"], "weights": CHANNELS | {"strategy": "tensor"}},
    },
}


def rewrite_projections(folder, quantize, quantization):
    """`quantize(name, weight)` returns the tensors that are stored for a projection."""
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    for shard in folder.glob("*.safetensors"):
        tensors = load_file(shard)
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            tensors |= quantize(name, tensors[name])
        save_file(tensors, shard, {"format": "pt"})
        index["weight_map"] |= dict.fromkeys(tensors, shard.name)
    support.edit_json(folder / "model.safetensors.index.json", **index)
    support.edit_json(folder / "config.json", quantization_config=quantization)
    return folder


def with_weight_scales(folder, scales_shape, extra=()):
    """Store each projection in `folder` in FP8, with a `weight_scale` and any `extra` tensors."""

    def quantize(name, weight):
        scales = 2.0 ** torch.randint(-8, -5, scales_shape(len(weight)))
        rounded = (weight / scales.view(-1, 1)).to(torch.float8_e4m3fn)
        others = {name.removesuffix("weight") + ending: torch.ones(1) for ending in extra}
        return {name: rounded, f"{name}_scale": scales, **others}

    return rewrite_projections(folder, quantize, COMPRESSED_FP8)


def test_a_block_fp8_target_drafts_with_its_own_head(shipped):
    def quantize(name, weight):
        scales = torch.full([-(-size // 16) for size in weight.shape], 0.01)
        return {name: (100 * weight).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    folder = Path(shutil.copytree(shipped("deepseek-v3")[0], "fp8"))
    rewrite_projections(folder, quantize, BLOCK_FP8)
    models = support.load_models(folder, kernels="plain")
    drafted = support.run(support.make_engine(models, None, "chain"), TEXT, 6)
    assert drafted.rounds[0].nodes == 4
    assert drafted.tokens == support.stock_greedy(models.decoder.model, TEXT, 6)


@pytest.mark.parametrize(
    ("scales_shape", "extra"),
    [(lambda rows: (rows, 1), ()), (lambda rows: (), ("input_scale",))],
    ids=["by row", "by matrix"],
)
def test_fp8_weights_are_multiplied_by_their_weight_scale(shipped, scales_shape, extra):
    plain = shipped("glm4-moe")[0]
    folder = with_weight_scales(Path(shutil.copytree(plain, "fp8")), scales_shape, extra)
    widened = open_head(support.load_models(folder), None).weights()
    wanted = open_head(support.load_models(plain), None).weights()
    torch.testing.assert_close(widened, wanted, atol=1e-3, rtol=0.07, check_dtype=False)


@pytest.mark.needs("compressed_tensors")
def test_a_compressed_tensors_target_drafts_with_its_own_head(shipped):
    folder = Path(shutil.copytree(shipped("glm4-moe")[0], "fp8"))
    models = support.load_models(with_weight_scales(folder, lambda rows: (rows, 1)))
    plain = support.run(support.make_engine(models, None), TEXT, 6)
    drafted = support.run(support.make_engine(models, None, "chain"), TEXT, 6)
    assert drafted.rounds[0].nodes == 4
    assert drafted.tokens == plain.tokens


def test_a_head_in_another_quantized_form_is_refused_with_a_way_on(shipped):
    folder = Path(shutil.copytree(shipped("glm4-moe")[0], "packed"))
    with_weight_scales(folder, lambda rows: (rows, 1))
    support.edit_json(folder / "config.json", quantization_config={"quant_method": "fbgemm_fp8"})
    with pytest.raises(EagleError, match=r"quantized in a form .* --drafter lookup"):
        open_head(support.load_models(shipped("glm4-moe")[0]), str(folder))


BIAS = "model.layers.3.mlp.gate.e_score_correction_bias"


def with_a_real_bias(folder):
    """Published biases are large, and differ by less than bfloat16 can tell apart."""
    folder = Path(shutil.copytree(folder, "biased"))
    bias = 8 + torch.randn(8) / 50
    add_shard(folder, load_file(folder / "mtp.safetensors") | {BIAS: bias})
    return folder, bias


@pytest.mark.parametrize("variant", ["glm4-moe", "deepseek-v3"])
def test_a_head_in_bfloat16_chooses_the_experts_of_float32(shipped, variant):
    folder, bias = with_a_real_bias(shipped(variant)[0])
    states = torch.randn(200, 32).bfloat16()
    choices = []
    for dtype in ("float32", "bfloat16"):
        models = support.load_models(folder, dtype=dtype, kernels="plain")
        router = open_head(models, None).load(models.placement).layers[0].mlp.gate
        assert torch.equal(router.e_score_correction_bias, bias)
        choices.append(router(states)[-1].sort().values)
    assert torch.equal(*choices)
    assert support.run(support.make_engine(models, None, "chain"), TEXT, 6).rounds[0].nodes == 4


def test_the_bias_is_not_rounded_on_its_way_into_a_bfloat16_target(tiny, shipped):
    folder, bias = with_a_real_bias(shipped("glm4-moe")[0])
    deepcopy(tiny("glm4-moe").stock).bfloat16().save_pretrained("target")
    assert (
        eagle("export", folder, "--to", "target", "--base-model-path", "target", "-o", "new") == 0
    )
    exported = Checkpoint(Path("new"))
    assert torch.equal(exported.read(BIAS), bias)
    assert exported.read("model.layers.3.eh_proj.weight").dtype == torch.bfloat16


KILL_AT_A_COPY = """
import os, shutil, signal, sys
from eagle.cli.main import main
copy = shutil.copyfile
def copy_and_die(source, destination):
    copy(source, destination)
    if str(source).endswith(".safetensors"):
        os.kill(os.getpid(), signal.SIGKILL)
shutil.copyfile = copy_and_die
main(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", ["export", "train"])
def test_the_next_run_removes_the_copy_that_a_killed_one_left(shipped, command):
    """tests/test_killed_writers.py tests the mechanism, and this tests two commands' use of it."""
    target = shipped("qwen3.5")[0]
    flags = [command, "--base-model-path", target, "--output-dir", "out/new"]
    if command == "export":
        flags += [target, "--to", "target"]
    else:
        data = support.write_lines("data.jsonl", [support.conversation("a", "b c")] * 2)
        flags += ["--data", data, "--max-steps", 1, "--eval-prompts", 0]
    assert support.start("-c", KILL_AT_A_COPY, *flags).wait() == -signal.SIGKILL
    assert list(Path("out").rglob(".*.partial"))
    assert eagle(*flags) == 0
    assert not list(Path("out").rglob(".*.partial"))
    assert Path("out/new/config.json").exists()


def train(target, *flags):
    texts = [torch.randint(256, (20,)).tolist() for _ in range(8)]
    rows = [{"input_ids": text, "loss_mask": [0] * 4 + [1] * 16} for text in texts]
    data = ["--data", support.write_lines("data.jsonl", rows), "--eval-prompts", 0]
    flags = ["--head", "mtp", "--max-steps", 3, "--save-dtype", "float32", *data, *flags]
    assert eagle("train", "--base-model-path", target, *flags, "--output-dir", "head") == 0


@pytest.mark.parametrize("variant", ["qwen3.5", "qwen3.5-moe", "glm4-moe", "deepseek-v3"])
@pytest.mark.parametrize("has_one", [True, False])
def test_a_tuned_head_goes_back_into_its_target(tiny, shipped, variant, has_one):
    target = shipped(variant)[0] if has_one else tiny(variant).folder
    train(target, "--lr", 1e-3)
    assert eagle("export", "head", "--to", "target", "--base-model-path", target, "-o", "new") == 0
    old, new = Checkpoint(target), Checkpoint(Path("new"))
    own = {name for name in new.shapes if name.startswith(("mtp.", "model.layers.3."))}
    assert new.shapes.keys() - own == old.shapes.keys() - own
    assert all(torch.equal(old.read(name), new.read(name)) for name in old.shapes.keys() - own)
    if has_one:
        assert new.shapes == old.shapes
        assert 0 < max((old.read(name) - new.read(name)).abs().max() for name in own) < 0.02
    stock = prepared(AutoModelForCausalLM.from_pretrained("new"))
    wanted = their_drafts(stock, MtpModel.from_pretrained(stock).eval())
    for folder in ("head", "new"):
        ours = support.block_drafts(support.load_models("new"), folder, TEXT, DRAFTED)
        torch.testing.assert_close(ours, wanted, atol=2e-4, rtol=0)


def test_mistakes_are_named_and_overwrite_nothing(tiny, shipped, capsys):
    llama, qwen = tiny().folder, shipped("qwen3.5")[0]
    into = ["--to", "target", "-o", "new", "--base-model-path"]
    assert "--drafter mtp needs --ea-model-path" in refusal(
        capsys, "generate", "a", "--base-model-path", llama, "--drafter", "mtp"
    )
    assert "use --to target" in refusal(capsys, "export", qwen, "--to", "vllm", "-o", "new")
    assert "needs --base-model-path" in refusal(capsys, "export", qwen, *into[:-1])
    assert "model of the type llama" in refusal(capsys, "export", qwen, *into, llama)
    assert "does not match" in refusal(capsys, "export", qwen, *into, tiny("glm4-moe").folder)
    assert "of the kind eagle1" in refusal(capsys, "export", tiny().head_folder, *into, qwen)
    assert not Path("new").exists()
    assert "not an empty folder" in refusal(capsys, "export", qwen, *into, qwen, "-o", qwen)
