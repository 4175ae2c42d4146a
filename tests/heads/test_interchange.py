import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle import EagleError
from eagle.heads.eagle.eagle3 import TAPS_KEY
from eagle.heads.eagle.unroll import UnrolledAttention
from eagle.heads.storage import StoredHead
from eagle.models.placement import Placement
from eagle.nn.packing import Packing
from tests import support
from tests.support import TOY, eagle, edit_json, random_head, refusal, unroll

HEAD, OUT = Path("head"), Path("out")
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e4}
WINDOW = {"sliding_window": 3, "layer_types": ["sliding_attention"]}
SOME_TOKENS = torch.arange(1, 96, 2)


@pytest.fixture
def shape(toy):
    return toy.target.shape


def drafted(folder, shape, length=9):
    """A head's taps, draft vocabulary and outputs over two levels."""
    stored = StoredHead(str(folder), shape)
    head, taps = (
        stored.load(Placement.on(torch.device("cpu"), torch.float32)),
        stored.config.taps_in(shape),
    )
    generator = torch.Generator().manual_seed(0)
    inputs = (torch.randn(1, length, 32 * n, generator=generator) for n in (1, 1 + len(taps)))
    outputs = torch.cat(list(unroll(head, *inputs, 2)))
    return taps, stored.vocabulary, next((each(outputs) for each in head.output_layers()), outputs)


def config(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, fields, renames=(), **added):
    tensors = load_file(folder / "model.safetensors") | added
    for old, new in renames:
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("engine", "kind", "architecture"),
    [
        ("eagle", "eagle1", "LlamaForCausalLM"),
        ("eagle", "eagle3", "LlamaForCausalLM"),
        ("sglang", "eagle1", "LlamaForCausalLMEagle"),
        ("sglang", "eagle3", "LlamaForCausalLMEagle3"),
        ("vllm", "eagle1", "LlamaForCausalLM"),
        ("vllm", "eagle3", "LlamaForCausalLMEagle3"),
    ],
)
def test_export_then_import_gives_the_same_logits(shape, engine, kind, architecture):
    random_head(HEAD, shape, SOME_TOKENS if kind == "eagle3" else None, kind, bias=False)
    assert eagle("export", HEAD, "--to", engine, "-o", OUT) == 0
    torch.testing.assert_close(drafted(OUT, shape), drafted(HEAD, shape), atol=1e-6, rtol=0)
    fields = config(OUT)
    assert fields["architectures"] == [architecture]
    assert (fields["rope_theta"], fields["tie_word_embeddings"]) == (50000, False)
    assert ("bias" in fields) == (kind == "eagle1")
    assert not {TAPS_KEY, "eagle_config", "eagle_tree"} & fields.keys()
    assert ("fc.bias" in load_file(OUT / "model.safetensors")) == architecture.endswith("Eagle")


@pytest.mark.parametrize("kind", ["eagle1", "eagle3"])
def test_upstreams_head_comes_back_tensor_for_tensor(kind):
    assert eagle("export", TOY / kind, "--to", "eagle", "-o", OUT) == 0
    theirs = torch.load(TOY / kind / "pytorch_model.bin", weights_only=True)
    torch.testing.assert_close(load_file(OUT / "model.safetensors"), dict(theirs), atol=0, rtol=0)


@pytest.mark.parametrize(("engine", "written"), [("vllm", [2, 3, 7]), ("sglang", [1, 2, 6])])
def test_each_server_gets_the_taps_in_its_own_count(shape, engine, written):
    random_head(HEAD, shape, kind="eagle3", fc_norm=True, norm_output=True, **{TAPS_KEY: [2, 3, 7]})
    assert eagle("export", HEAD, "--to", engine, "-o", OUT) == 0
    assert config(OUT).get("eagle_config", config(OUT))[TAPS_KEY] == written
    torch.testing.assert_close(drafted(OUT, shape), drafted(HEAD, shape), atol=0, rtol=0)


@pytest.mark.parametrize("dropped", [["rope_parameters"], ["rope_theta", "rope_scaling"]])
def test_llama3_scaling_survives_export_in_either_layout(tiny, dropped):
    shape = tiny("llama3").models.target.shape
    assert eagle("export", tiny("llama3").head_folder, "--to", "sglang", "-o", OUT) == 0
    edit_json(OUT / "config.json", **dict.fromkeys(dropped, ...))
    after, before = (drafted(each, shape, 4001)[2] for each in (OUT, tiny("llama3").head_folder))
    assert torch.equal(after[:, [0, 4000]], before[:, [0, 4000]])


def test_linear_scaling_is_spelled_as_upstream_insists(tiny):
    assert eagle("export", tiny("llama-linear").head_folder, "--to", "eagle", "-o", OUT) == 0
    assert config(OUT)["rope_scaling"] == {"type": "linear", "factor": 2.0}


def test_dynamic_scaling_is_folded_away_so_that_upstream_keeps_the_base(shape):
    random_head(HEAD, shape, rope_parameters=LINEAR | {"rope_type": "dynamic"})
    assert eagle("export", HEAD, "--to", "eagle", "-o", OUT) == 0
    assert (config(OUT)["rope_scaling"], config(OUT)["rope_theta"]) == (None, 5e4)
    torch.testing.assert_close(drafted(OUT, shape), drafted(HEAD, shape))


def test_vllm_gets_the_number_of_taps_and_no_map_of_a_whole_vocabulary(shape):
    random_head(HEAD, shape, kind="eagle3", **{TAPS_KEY: [2, 5]})
    assert eagle("export", HEAD, "--to", "vllm", "-o", OUT) == 0
    assert config(OUT)["num_aux_hidden_states"] == 2
    assert not {"d2t", "t2d"} & load_file(OUT / "model.safetensors").keys()


def checks_pass():
    """The check compares a head's training unroll with its drafts."""
    data = support.write_lines("d.jsonl", [support.conversation("t1 t2", support.words(range(30)))])
    return eagle("check", *support.TOY_TARGET, "--ea-model-path", HEAD, "--data", data) == 0


@pytest.mark.parametrize("kind", ["eagle1", "eagle3"])
def test_a_llama_layers_sliding_window_applies_in_training_and_in_decoding(shape, kind):
    random_head(HEAD, shape, kind=kind, bias=False)
    whole = drafted(HEAD, shape)[2]
    edit_json(HEAD / "config.json", eagle_tree=..., sliding_window=3)
    assert torch.equal(drafted(HEAD, shape)[2], whole)  # Only layer_types turns it on.
    edit_json(HEAD / "config.json", **WINDOW)
    differs = (drafted(HEAD, shape)[2] - whole)[0].abs().amax(-1) > 1e-4
    assert differs.tolist() == [False] * 3 + [True] * 6
    assert checks_pass()
    assert eagle("export", HEAD, "--to", "vllm", "-o", OUT) == 0
    torch.testing.assert_close(drafted(OUT, shape), drafted(HEAD, shape))


def without(name):
    tensors = load_file(HEAD / "model.safetensors")
    del tensors[name]
    save_file(tensors, HEAD / "model.safetensors")


def traced(toy):
    engine = replace(support.make_engine(toy, HEAD, "dynamic"), traces=True)
    return [each.tree.tokens for each in support.run(engine, [9, 88, 8], 9).rounds]


def test_an_eagle3_head_without_an_output_layer_uses_the_targets(toy, shape):
    random_head(HEAD, shape, kind="eagle3")
    rewrite(HEAD, config(HEAD), **{"lm_head.weight": toy.lm_head().float()})
    expected = traced(toy)
    without("lm_head.weight")
    assert traced(toy) == expected
    assert checks_pass()


def test_an_eagle3_head_without_taps_reads_the_last_hidden_state(shape):
    whole = random_head(HEAD, shape, kind="eagle3")
    without("fc.weight")
    edit_json(HEAD / "config.json", eagle_tree=..., eagle_config={"use_aux_hidden_state": False})
    whole.project = lambda features: features
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, 9, 32, generator=generator) for _ in range(2)]
    expected = whole.lm_head(torch.cat(list(unroll(whole, *inputs, 2))))
    torch.testing.assert_close(drafted(HEAD, shape), ((), None, expected))
    assert checks_pass()


def test_the_norms_are_found_under_the_servers_other_names(shape):
    random_head(HEAD, shape, kind="eagle3", fc_norm=True, norm_before_fc=True)
    before = drafted(HEAD, shape)
    names = [(f"fc_norm.{n}", f"aux_norm_{name}") for n, name in enumerate(["low", "mid", "high"])]
    rewrite(HEAD, config(HEAD) | {"use_aux_norm": True}, names)
    edit_json(
        HEAD / "config.json", fc_norm=..., norm_before_fc=..., eagle_config={"norm_before_fc": True}
    )
    torch.testing.assert_close(drafted(HEAD, shape), before, atol=0, rtol=0)


def test_medusas_trainer_saves_a_file_that_loads(shape):
    tensors = {"0.0.linear.weight": torch.randn(32, 32), "0.0.linear.bias": torch.randn(32)}
    HEAD.mkdir()
    save_file(tensors | {"0.1.weight": torch.randn(96, 32)}, HEAD / "medusa_lm_head.safetensors")
    (HEAD / "config.json").write_text('{"medusa_num_heads": 1, "medusa_num_layers": 1}')
    stored = StoredHead(str(HEAD), shape).weights()
    assert torch.equal(stored["blocks.0.layers.0.weight"], tensors["0.0.linear.weight"])


def test_an_eagle1_head_is_exported_without_its_draft_vocabulary(shape):
    random_head(HEAD, shape, SOME_TOKENS)
    assert eagle("export", HEAD, "--to", "eagle", "-o", OUT) == 0
    assert drafted(OUT, shape)[1] is None


@pytest.mark.parametrize(
    ("engine", "head", "cause"),
    [
        ("eagle", {"kind": "eagle3", "norm_output": True}, "with norm_output"),
        ("eagle", {"kind": "eagle3", TAPS_KEY: [1, 2, 3]}, "taps other than its default"),
        ("eagle", {"rope_parameters": support.LLAMA3_ROPE}, "train with --no-rope-scaling"),
        ("eagle", {"rope_parameters": LINEAR}, "linear RoPE scaling and a rope_theta other than"),
        ("llama.cpp", {}, "runs no head of the kind eagle1"),
        ("llama.cpp", {"kind": "eagle3", "fc_norm": True}, "with fc_norm"),
        ("llama.cpp", {"kind": "eagle3", TAPS_KEY: [1, 2]}, "other than three taps"),
        ("sglang", {"kind": "eagle3", TAPS_KEY: [2]}, "a single tap"),
        ("sglang", {"kind": "eagle3", **WINDOW}, "a sliding window"),
        ("sglang", {"kind": "eagle3", "num_hidden_layers": 2}, "a second EAGLE-3 layer"),
        ("vllm", {}, "train with --no-fc-bias"),
    ],
)
def test_what_an_engine_would_run_wrongly_is_refused(shape, capsys, engine, head, cause):
    random_head(HEAD, shape, **head)
    assert cause in refusal(capsys, "export", HEAD, "--to", engine, "-o", OUT)
    assert not OUT.exists()


def test_export_never_overwrites(shape, capsys):
    random_head(HEAD, shape)
    assert "not an empty folder" in refusal(capsys, "export", HEAD, "--to", "eagle", "-o", HEAD)


def test_a_midlayer_is_one_layer_whatever_the_config_says(shape):
    random_head(HEAD, shape, kind="eagle3")
    expected = drafted(HEAD, shape)
    edit_json(HEAD / "config.json", eagle_tree=..., num_hidden_layers=40)
    torch.testing.assert_close(drafted(HEAD, shape), expected)


def test_specforge_counts_taps_as_layer_outputs(shape, caplog):
    random_head(HEAD, shape, SOME_TOKENS, "eagle3")
    before, fields = drafted(HEAD, shape), config(HEAD)
    del fields["eagle_tree"]
    rewrite(HEAD, fields | {"eagle_config": {TAPS_KEY: [1, 3, 4]}})
    torch.testing.assert_close(drafted(HEAD, shape), before, atol=0, rtol=0)
    assert (
        eagle("export", HEAD, "--to", "eagle", "-o", OUT, "--base-model-path", TOY / "target") == 0
    )
    assert not [record for record in caplog.records if record.levelname != "INFO"]

    rewrite(HEAD, fields | {"eagle_config": {TAPS_KEY: [2, 4, 5]}})
    assert drafted(HEAD, shape)[0] == (3, 5, 6)
    assert [each.config.taps for each in StoredHead(str(HEAD), shape).readings][1] == (2, 4, 5)
    assert StoredHead(str(HEAD), shape, (2, 4, 5)).config.taps == (2, 4, 5)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_speculators_eagle3_head_loads(shape, family):
    options = {"norm_before_fc": True, "norm_before_residual": True, TAPS_KEY: [1, 6]}
    layer = {"model_type": family, "num_hidden_layers": 2, "head_dim": 16}
    random_head(HEAD, shape, SOME_TOKENS, "eagle3", **layer, **options)
    before = drafted(HEAD, shape)
    nested = {k: v for k, v in config(HEAD).items() if k not in (*options, "draft_vocab_size")}
    if family == "qwen3":
        del nested["model_type"]  # their default
    fields = {"speculators_model_type": "eagle3", "transformer_layer_config": nested}
    rewrite(HEAD, fields | options | {"draft_vocab_size": 48}, [("midlayer.", "layers.0.")])
    names = load_file(HEAD / "model.safetensors").keys()
    assert {"input_norm.weight", "layers.1.input_layernorm.weight"} <= names
    assert ("layers.0.self_attn.q_norm.weight" in names) == (family == "qwen3")
    torch.testing.assert_close(drafted(HEAD, shape), before, atol=0, rtol=0)


def test_a_speculators_eagle1_head_loads(shape):
    random_head(HEAD, shape)
    before = drafted(HEAD, shape)
    fields = {"speculators_model_type": "eagle", "fusion_bias": True}
    fields["transformer_layer_config"] = config(HEAD) | {"num_hidden_layers": 32}
    renames = [("layers.0.", "transformer."), ("fc.", "fusion_fc.")]
    rewrite(HEAD, fields, renames, **{"lm_head.weight": torch.zeros(96, 32)})
    torch.testing.assert_close(drafted(HEAD, shape), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    "option", ["fc_norm", "norm_before_fc", "norm_output", "norm_before_residual"]
)
def test_each_norm_option_is_where_the_format_puts_it(shape, option):
    head = random_head(HEAD, shape, kind="eagle3", **{option: True})
    layer, embeddings, features = head.layers[0], torch.randn(1, 1, 32), torch.randn(1, 1, 128)

    def norm(values, name):
        return (
            values * values.square().mean().add(1e-5).rsqrt() * head.get_parameter(f"{name}.weight")
        )

    taps = features[..., :96]
    if option == "fc_norm":
        taps = torch.cat([norm(tap, f"fc_norm.{n}") for n, tap in enumerate(taps.chunk(3, -1))], -1)
    state = head.fc(norm(taps, "input_norm") if option == "norm_before_fc" else taps)
    normed = norm(state, "layers.0.hidden_norm")
    both = torch.cat([norm(embeddings, "layers.0.input_layernorm"), normed], -1)
    # A lone token attends to itself: each pair of heads gets its group's value.
    value = layer.self_attn.qkv_proj(both)[..., -16:].view(2, 8).repeat_interleave(2, 0)
    hidden = (normed if option == "norm_before_residual" else state) + layer.self_attn.o_proj(
        value.flatten()
    )
    hidden = hidden + layer.mlp(norm(hidden, "layers.0.post_attention_layernorm"))

    attend = UnrolledAttention(Packing([1]), torch.tensor([0]), [None], features.device)
    fed_back = head(embeddings, head.project(features), attend)
    torch.testing.assert_close(
        fed_back, norm(hidden, "norm") if option == "norm_output" else hidden
    )
    torch.testing.assert_close(head.readout(fed_back), norm(hidden, "norm"))


@pytest.mark.parametrize(
    ("fields", "tensors", "cause"),
    [
        ({}, {"t2d": torch.arange(96) < 48}, "d2t and t2d name different tokens"),
        ({}, {"d2t": SOME_TOKENS.clone()}, "d2t must hold offsets"),
        ({}, {"fc_norm.0.weight": torch.ones(32)}, "unexpected tensors: fc_norm.0.weight"),
        ({TAPS_KEY: [1, 2]}, {}, r"fc.weight is \[32, 96\], not \[32, 64\]"),
        ({TAPS_KEY: [1, 2, 8]}, {}, "ascending layers from 0 to 7"),
        ({TAPS_KEY: "2,4,5"}, {}, "must be a list of layer numbers"),
        ({"logit_scale": 0.5}, {}, "has logit_scale: 0.5, which no head here applies"),
        ({"eagle_config": {"parallel_draft_step": 4}}, {}, "has parallel_draft_step: 4"),
        ({"layer_types": ["chunked_attention"]}, {}, "layer_types must name"),
        ({"layer_types": ["sliding_attention"]}, {}, "config.json: sliding_window is missing"),
        (WINDOW | {"sliding_window": 0}, {}, "sliding_window must be a positive"),
        ({"final_logit_softcapping": -1}, {}, "final_logit_softcapping must be a positive number"),
        ({"speculators_model_type": "xpress"}, {}, "is a speculator of the type xpress"),
    ],
)
def test_an_inconsistent_eagle3_head_is_refused(shape, fields, tensors, cause):
    random_head(HEAD, shape, SOME_TOKENS, "eagle3")
    rewrite(HEAD, config(HEAD) | fields, **tensors)
    with pytest.raises(EagleError, match=cause):
        StoredHead(str(HEAD), shape)
