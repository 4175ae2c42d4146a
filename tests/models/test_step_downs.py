"""The probe finds what starts late in a text, forgives rounding, and reports every step down."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils

from eagle.backends.logit_errors import fault_of, with_fixed_experts
from eagle.engine.graphs import Graphs
from eagle.engine.stopwatch import Stopwatch
from eagle.errors import Unsupported
from eagle.evaluation.run.environment import environment
from eagle.models.hf.probe import _probe, probed_decoder, tuned_decoder
from eagle.models.hf.survey import SurveyedMask
from eagle.models.hf.tree_decoder import TreeDecoder
from eagle.models.tuned_decoder import TunedDecoder
from eagle.nn.slots import CacheLayout
from tests import support
from tests.models.test_families import Oracle, random_tree

LATE = 24  # The probe's 17 tokens do not reach this position.
PROMPT = list(range(3, 3 + 2 * LATE))
SIZES = {
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
LLAMA4 = {"head_dim": 8, "intermediate_size_mlp": 40, "num_local_experts": 2}


def random_model(dtype=torch.float32, **fields):
    config = AutoConfig.for_model(**SIZES | fields)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    support.randomize(model)
    return model


@torch.inference_mode()
def check_a_long_text(models):
    """Speculation must give the ids and the probability of transformers' own forward pass."""
    reference = AutoModelForCausalLM.from_pretrained("model")
    text = list(PROMPT)
    log_probability = 0.0
    for _ in range(12):
        logits = reference(torch.tensor([text]), use_cache=False).logits[0, -1]
        text.append(int(logits.argmax()))
        log_probability += float(logits.log_softmax(-1).max())
    tree = random_tree(seed=0) if models.decoder.supports == "tree" else support.chain(4)
    speculation = support.Speculation({"oracle": Oracle([text], 258, support.mixed_ranks)}, tree)
    engine = support.make_method(models, None).new_engine(speculation=speculation, scores=True)
    answer = support.run(engine, PROMPT, 12)
    assert PROMPT + answer.tokens == text
    assert answer.log_probability == pytest.approx(log_probability, abs=1e-3)


@pytest.mark.parametrize("decoder_class", [TunedDecoder, TreeDecoder])
@pytest.mark.parametrize(
    "fields",
    [{"model_type": "granite"}, {"model_type": "olmo2"}, {"model_type": "moshi", "ffn_dim": 40}],
    ids=lambda fields: fields["model_type"],
)
def test_a_window_that_no_layer_applies_is_ignored(fields, decoder_class):
    model = random_model(sliding_window=LATE, **fields)
    model.save_pretrained("model")
    models = support.load_models("model")
    if decoder_class is TreeDecoder:
        models.decoder = TreeDecoder(model, 128)
    assert type(models.decoder) is decoder_class
    check_a_long_text(models)


@pytest.mark.parametrize("backend", ["fast", "transformers"])
def test_a_mistral_config_that_lists_its_layers_slides_only_in_those(backend):
    layer_types = ["full_attention", "sliding_attention"] * 2
    model = random_model(
        model_type="ministral", head_dim=8, sliding_window=LATE, layer_types=layer_types
    )
    model.save_pretrained("model")
    support.edit_json(Path("model/config.json"), model_type="mistral")  # As Ministral-8B has it.
    check_a_long_text(support.load_models("model", backend=backend))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"attention_chunk_size": None, "floor_scale": LATE}, "from the length of its cache"),
        ({"attention_chunk_size": LATE, "attn_temperature_tuning": False}, "attend in chunks"),
    ],
    ids=["floor_scale", "chunks"],
)
def test_llama_4_is_right_past_its_thresholds(fields, cause):
    random_model(model_type="llama4_text", **LLAMA4, **fields).save_pretrained("model")
    models = support.load_models("model")
    check_a_long_text(models)
    assert [step.without for step in models.step_downs] == ["the tuned path", "trees"]
    assert all(cause in step.cause for step in models.step_downs)


def test_a_late_scale_that_follows_position_ids_keeps_its_trees():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "llama_4_scaling_beta": 0.5}
    rope["original_max_position_embeddings"] = LATE
    random_model(model_type="ministral3", head_dim=8, rope_parameters=rope).save_pretrained("model")
    models = support.load_models("model")
    assert isinstance(models.decoder, TunedDecoder)
    check_a_long_text(models)


@pytest.mark.parametrize("size", [1, 2, 17, 63, 64, 1000, 4096, 2**19])
def test_a_masks_rule_shows_a_window_of_any_length(size):
    tensor = torch.zeros(1, 1, 1, 1)
    sliding = masking_utils.sliding_window_causal_mask_function(size)
    assert SurveyedMask(tensor, sliding, size).window() == size
    assert SurveyedMask(tensor, masking_utils.causal_mask_function, None).window() is None
    chunked = masking_utils.chunked_causal_mask_function(size + 1, torch.zeros(1, dtype=torch.long))
    for rule, stated in [(chunked, size + 1), (sliding, size + 1), (sliding, None)]:
        with pytest.raises(Unsupported, match="another rule than a sliding window"):
            SurveyedMask(tensor, rule, stated).window()


def test_a_layer_that_changes_its_mask_is_not_tuned():
    decoder = probed_decoder(random_model(model_type="doge"), 128, "doge")
    assert list(decoder.step_downs) == [
        ("doge", "the tuned path", "it makes its own attention mask")
    ]


def deep_model(variant, layers):
    fields = support.ALL_VARIANTS[variant] | {"num_hidden_layers": layers}
    fields["layer_types"] = ["sliding_attention", "full_attention"] * (layers // 2)
    return random_model(torch.bfloat16, **fields)


@pytest.mark.parametrize(("variant", "layers"), [("gpt-oss", 24), ("gemma4-moe", 30)])
def test_a_deep_model_with_experts_stays_tuned_in_bfloat16(variant, layers):
    model = deep_model(variant, layers)
    logits, reference = _probe(tuned_decoder(model, 128), model)
    assert fault_of(logits, reference, torch.bfloat16)  # Rounding looks like a fault.
    decoder = probed_decoder(model, 128, variant)
    assert type(decoder) is TunedDecoder
    assert list(decoder.step_downs) == []


def test_a_real_fault_is_not_taken_for_rounding(monkeypatch):
    start = CacheLayout.__init__

    def with_slots_as_positions(self, *arguments):
        start(self, *arguments)
        self.positions = self.slots

    monkeypatch.setattr(CacheLayout, "__init__", with_slots_as_positions)
    assert probed_decoder(deep_model("gemma4-moe", 6), 128, "gemma4").supports == "chain"


def test_fixed_experts_replace_only_a_choice_among_scores():
    scores = torch.tensor([[0.1, 0.2, 0.9], [0.8, 0.1, 0.7]])
    with with_fixed_experts():
        chosen = torch.topk(scores, k=2, dim=-1)
        largest = torch.tensor([1, 5, 3]).topk(1)
    assert chosen.indices.tolist() == [[0, 1], [0, 1]]
    assert torch.equal(chosen.values, scores[:, :2])
    assert largest.values.tolist() == [5]


@pytest.mark.parametrize(
    ("variant", "lost"),
    [("gpt2", []), ("gemma2", ["the tuned path"]), ("bloom", ["the tuned path", "trees"])],
)
def test_an_answer_file_records_each_announced_step_down(tiny, questions, caplog, variant, lost):
    folder = tiny(variant).folder
    flags = ["--base-model-path", folder, "--drafter", "lookup", "--max-new-tokens", 3]
    assert support.eagle("eval", *flags, *questions, "--answer-file", "a.jsonl") == 0
    steps = support.read_lines("a.jsonl")[0]["run"]["hardware"]["step_downs"]
    assert [(step["subject"], step["without"]) for step in steps] == [
        (str(folder), without) for without in lost
    ]
    assert [message for message in caplog.messages if "more slowly" in message] == [
        "{subject} runs more slowly, without {without}: {cause}".format(**step) for step in steps
    ]


def test_an_operator_that_cannot_be_compiled_is_a_step_down(tiny, caplog):
    shutil.copytree(tiny("mixtral").folder, "model")
    support.edit_json(Path("model/config.json"), hidden_act="mish")
    (step,) = support.load_models("model").step_downs
    assert step.without == "fused layers"
    assert "mish" in step.cause
    assert step.cause in caplog.text


def test_a_draft_models_steps_down_are_recorded_too(tiny):
    models = support.load_models(tiny("llama").folder)
    drafter = str(tiny("gemma2").folder)
    support.make_engine(models, None, {"drafter_path": drafter, "tree": "chain"})
    assert [step[:2] for step in models.step_downs] == [(drafter, "the tuned path")]


def test_graphs_that_fail_in_mid_run_are_recorded():
    def refuse(*arguments, **options):
        raise RuntimeError("capturing is not allowed")

    models = support.load_models(support.TOY / "target")
    models.graphs = Graphs(refuse)
    assert environment(models)["hardware"]["step_downs"] == []
    stopwatch = Stopwatch(torch.device("cpu"), lambda: 0.0)
    models.graphs.run(models.decoder, "key", torch.neg, (torch.ones(1),), stopwatch)
    (step,) = environment(models)["hardware"]["step_downs"]
    assert step["without"] == "graphs"
