"""A target whose weights change gives exactly what a fresh load of the new weights gives."""

import math
import os
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import eagle
from eagle.backends.cpu.tracing import forward
from eagle.backends.cpu.tracing.constants import Constants
from eagle.engine.engine import Engine
from eagle.engine.graphs import Graphs
from eagle.models import fast_target
from tests import support
from tests.engine.recording import Recorder
from tests.rollouts.policies import PROMPTS, load, rounded, samples, saved, trained

PRECISIONS = [
    {},
    {"quantize": "int8"},
    {"quantize": "int4"},
    {"dtype": "bfloat16"},
    {"dtype": "float16"},
    {"dtype": "float64"},
    {"kernels": "plain"},
]
COMMON_FAMILIES = ["gpt2", "gpt-oss", "gemma4", "nemotron-h"]
CHAIN = {"drafter": "head", "tree": "chain", "levels": 3}


def label(options):
    return "-".join(map(str, options.values())) or "float32"


def check_an_update(start, policy, **options):
    model = load(start, **options)
    before = samples(model)
    model.update_weights(policy)
    assert samples(model) == samples(load(saved(policy), **options)) != before


@pytest.mark.parametrize("options", PRECISIONS, ids=label)
@pytest.mark.parametrize("variant", ["llama", "qwen3.5"])
def test_an_update_equals_a_fresh_load_at_every_precision(tiny, variant, options):
    start = rounded(tiny(variant).stock)
    check_an_update(start, trained(start), **options)


@pytest.mark.parametrize(
    "variant",
    [
        name if name in COMMON_FAMILIES else pytest.param(name, marks=pytest.mark.slow)
        for name in support.ALL_VARIANTS
    ],
)
def test_every_family_follows_an_update_from_its_folder(tiny, variant):
    start = rounded(tiny(variant).stock)
    check_an_update(saved(start, "start"), trained(start))


def with_lora(base, **options):
    import peft

    fields = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    return peft.get_peft_model(deepcopy(base), peft.LoraConfig(**fields))


@pytest.mark.needs("peft")
@pytest.mark.parametrize("options", PRECISIONS, ids=label)
def test_a_lora_model_equals_a_fresh_load_of_its_saved_adapter(tiny, options):
    from transformers import AutoModelForCausalLM

    start = with_lora(AutoModelForCausalLM.from_pretrained(tiny().folder))
    policy = trained(start, only="lora_")
    weights_before = deepcopy(policy.state_dict())
    check_an_update(start, policy, **options)
    torch.testing.assert_close(policy.state_dict(), weights_before, rtol=0, atol=0)


def stock_logprobs(policy, answer, temperature):
    ids = torch.tensor([answer.prompt_ids + answer.token_ids])
    with torch.no_grad():
        logits = policy(input_ids=ids).logits[0, len(answer.prompt_ids) - 1 : -1]
    scores = (logits / temperature).log_softmax(-1)
    return scores.gather(1, ids[0, len(answer.prompt_ids) :, None])[:, 0].tolist()


def check_against_its_own_forward(model, policy):
    for answer in model.generate(PROMPTS, max_new_tokens=6, temperature=1.0, logprobs=True):
        assert answer.logprobs == pytest.approx(stock_logprobs(policy, answer, 1), abs=1e-4)


@pytest.mark.needs("peft")
@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("llama", {"use_dora": True, "use_rslora": True}),
        ("llama", {"modules_to_save": ["lm_head"], "init_lora_weights": "pissa"}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"], "alpha_pattern": {"q_proj": 20}}),
        ("llama", {"trainable_token_indices": [5, 6]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["attn.c_proj", "lm_head"]}),
        ("qwen3.5", {}),
    ],
)
def test_each_kind_of_adapter_gives_pefts_own_probabilities(tiny, variant, options):
    start = with_lora(tiny(variant).stock, **options).eval()
    model = load(start)
    policy = trained(start)
    model.update_weights(policy)
    check_against_its_own_forward(model, policy)


@pytest.mark.needs("peft")
def test_an_adapter_counts_once_if_merged_and_not_at_all_if_disabled_or_inactive(tiny):
    policy = with_lora(tiny().stock).eval()
    policy.add_adapter("reference", policy.peft_config["default"])
    policy = trained(policy, only="lora_")
    model = load(policy)
    check_against_its_own_forward(model, policy)

    with policy.disable_adapter():
        model.update_weights(policy)
    check_against_its_own_forward(model, tiny().stock)

    policy.merge_adapter()
    model.update_weights(policy)
    check_against_its_own_forward(model, policy)
    with pytest.raises(eagle.EagleError, match="give the model itself"):
        model.update_weights(policy.state_dict())


@pytest.mark.needs("peft")
def test_a_saved_adapter_of_transposed_and_ordinary_layers_is_merged_rightly(tiny):
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(tiny("gpt2").folder)
    policy = trained(
        with_lora(base, target_modules=["attn.c_proj", "lm_head"]).eval(), only="lora_"
    )
    check_against_its_own_forward(load(saved(policy)), policy)


@pytest.mark.needs("peft")
def test_a_rescaled_adapter_counts_and_the_callers_mixed_precision_does_not(tiny):
    import peft

    policy = trained(with_lora(tiny().stock).eval(), only="lora_")
    model = load(policy, kernels="plain")
    with peft.helpers.rescale_adapter_scale(policy, 3.0):
        with torch.autocast("cpu", torch.bfloat16):
            model.update_weights(policy)
            under_autocast = samples(model)
        check_against_its_own_forward(model, policy)
    assert samples(model) == under_autocast


@pytest.mark.needs("peft")
def test_a_wrapper_that_changes_the_model_is_refused(tiny):
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(eagle.EagleError, match="learns a prompt"):
        load(peft.get_peft_model(deepcopy(tiny().stock), config))
    with pytest.raises(eagle.EagleError, match="holds several models"):
        load(torch.nn.ModuleList([tiny().stock, deepcopy(tiny().stock)]))
    with pytest.raises(eagle.EagleError, match="has no output layer"):
        load(tiny().stock.model)


def test_a_pad_token_does_not_keep_gpt2_from_being_compiled(tiny):
    policy = deepcopy(tiny("gpt2").stock)
    policy.config.pad_token_id = 3
    assert load(policy)._models.decoder.fused is not None


@pytest.mark.slow
def test_a_model_that_fsdp_has_sharded_is_gathered(tiny):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONPATH": str(support.ROOT)}
    command = [*launch, "-m", "tests.rollouts.policies", tiny().folder]
    subprocess.run(command, check=True, env=environment, timeout=300)


@pytest.mark.parametrize("temperature", [0.7, 1.0])
@pytest.mark.parametrize("filters", [{}, {"top_p": 0.8, "repetition_penalty": 1.3}], ids=label)
def test_log_probabilities_are_those_of_transformers_after_the_temperature(
    tiny, temperature, filters
):
    model = load(tiny().folder, drafter="lookup", tree="chain", levels=3, max_new_tokens=24)
    answers = model.generate(PROMPTS, n=2, logprobs=True, temperature=temperature, **filters)
    for answer in answers:
        expected = stock_logprobs(tiny().stock, answer, temperature)
        assert answer.logprobs == pytest.approx(expected, abs=1e-4)
    assert model.generate(PROMPTS)[0].logprobs is None


@pytest.mark.parametrize("variant", ["llama", "qwen3.5"])
def test_a_group_reads_its_prompt_once_and_keeps_the_prompts_order(tiny, variant, monkeypatch):
    model = load(tiny(variant).folder, temperature=1.0, seed=1, max_new_tokens=1)
    decoder = model._models.decoder
    run_forward = decoder.forward
    counts = []

    def counting(batch):
        counts.extend(batch.counts)
        return run_forward(batch)

    monkeypatch.setattr(decoder, "forward", counting)
    answers = model.generate(PROMPTS, n=8, batch_size=24)
    assert [answer.prompt_ids for answer in answers] == [ids for ids in PROMPTS for _ in range(8)]
    assert len({answer.token_ids[0] for answer in answers[:8]}) > 1
    # Each later sample runs the last token, whose logits it needs. A recurrent model must start
    # from a saved state, which lies up to 16 tokens before the end.
    repeated = 16 if variant == "qwen3.5" else 1
    assert sum(counts) == sum(len(ids) + 7 * min(repeated, len(ids)) for ids in PROMPTS)


def test_the_memory_drafts_from_a_prompts_rollouts_of_before_an_update(tiny):
    model = load(tiny().stock, drafter="memory", tree="chain", levels=4, max_new_tokens=20)
    first = model.generate(PROMPTS[:1], n=4, temperature=0.01, seed=1)
    policy = deepcopy(tiny().stock)
    policy.model.norm.weight.data.mul_(1.01)
    model.update_weights(policy)
    later = model.generate(PROMPTS[:1], n=4, temperature=0.01, seed=2)
    assert later.tau > first.tau + 1


def rounds_of(model, **options):
    """The drafter's probabilities in every round, which show any stale part of it."""
    answers = model.generate(PROMPTS, max_new_tokens=6, trace_trees=True, **CHAIN | options)
    return [round_.tree for answer in answers for round_ in answer.rounds]


def check_the_head_follows(tiny, head, **options):
    start = rounded(tiny().stock)
    model = load(start, ea_model_path=head, **options)
    before = rounds_of(model)
    policy = trained(start)
    model.update_weights(policy)
    assert (
        rounds_of(model) == rounds_of(load(saved(policy), ea_model_path=head, **options)) != before
    )


@pytest.fixture
def small_head(tiny):
    """A head with a draft vocabulary, for which the output layer is copied."""
    support.random_head("head", tiny().models.target.shape, vocabulary=torch.arange(0, 258, 2))
    return "head"


@pytest.mark.parametrize("precision", ["auto", "none", "int8"])
@pytest.mark.parametrize("backend", ["fast", "transformers"])
def test_a_heads_copy_of_the_output_layer_follows(tiny, small_head, precision, backend):
    check_the_head_follows(tiny, small_head, quantize_drafter=precision, backend=backend)


def test_a_head_follows_the_shared_output_layer_and_a_block_heads_mask_token(tiny):
    check_the_head_follows(tiny, tiny().head_folder)
    support.random_block("block", tiny().models.target.shape, "dflash")
    check_the_head_follows(tiny, "block")


def test_a_stale_output_layer_is_noticed(tiny, small_head, monkeypatch):
    class Forgetful(dict):
        def __setitem__(self, layer, ids):
            pass

    make_models = eagle.api.model.Models.__init__

    def forgetful_models(self, *arguments, **options):
        make_models(self, *arguments, **options)
        self._output_layer_copies = Forgetful()

    monkeypatch.setattr(eagle.api.model.Models, "__init__", forgetful_models)
    with pytest.raises(AssertionError):
        check_the_head_follows(tiny, small_head)


def test_a_stale_constant_of_a_compiled_program_is_noticed(tiny, monkeypatch):
    monkeypatch.setattr(Constants, "refresh", lambda self: None)
    with pytest.raises(AssertionError):
        check_an_update(tiny().stock, trained(tiny().stock))


def check_a_living_engine(tiny, variant):
    model = load(tiny(variant).folder, ea_model_path=tiny(variant).head_folder)
    engine = model.engine(**CHAIN)
    engine.generate([support.make_request(PROMPTS[2], 4)])
    running = engine.submit(support.make_request(PROMPTS[0], 12))
    for _ in range(3):
        engine.step()
    old_text = PROMPTS[0] + running.tokens
    tokens_left = 12 - len(running.tokens)

    policy = trained(tiny(variant).stock)
    model.update_weights(policy)
    (later,) = engine.generate([support.make_request(PROMPTS[2], 20)])
    assert later.tokens == support.stock_greedy(policy, PROMPTS[2], 20)
    assert PROMPTS[0] + running.tokens == old_text + support.stock_greedy(
        policy, old_text, tokens_left
    )


@pytest.mark.parametrize("variant", ["llama", "qwen3.5"])
def test_a_living_engine_drops_its_prefixes_and_goes_on_with_the_new_weights(tiny, variant):
    check_a_living_engine(tiny, variant)


def test_a_stale_prefix_is_noticed(tiny, monkeypatch):
    def keep_the_prefixes(engine):
        monkeypatch.setattr(engine.pool, "clear", lambda: None)
        follow_weights(engine)

    follow_weights = Engine._follow_weights
    monkeypatch.setattr(Engine, "_follow_weights", keep_the_prefixes)
    with pytest.raises(AssertionError):
        check_a_living_engine(tiny, "llama")


def test_nothing_is_compiled_again_even_when_the_weights_widen(tiny, small_head, monkeypatch):
    start = rounded(tiny().stock)
    model = load(start, ea_model_path=small_head)
    rounds_of(model)
    monkeypatch.setattr(forward, "lower", None)
    model.update_weights(trained(start))
    assert rounds_of(model)


def test_no_graph_is_captured_again(tiny, small_head, monkeypatch):
    options = {"ea_model_path": small_head, "kernels": "plain"}
    model = load(tiny().stock, **options)
    model._models.graphs = Graphs(recorder := Recorder(monkeypatch))
    samples(model, **CHAIN)
    captures = recorder.captures
    replays = recorder.replays

    policy = trained(tiny().stock)
    model.update_weights(policy)
    ids = [ids for ids, _ in samples(model, **CHAIN)]
    assert recorder.captures == captures
    assert recorder.replays > replays
    assert ids == [ids for ids, _ in samples(load(policy, **options))]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gpus_graphs_read_the_new_weights(tiny, small_head, dtype):
    options = {"ea_model_path": small_head, "device": "cuda", "dtype": dtype}
    model = load(tiny().stock, **options)
    before = samples(model, **CHAIN)

    policy = trained(tiny().stock)
    model.update_weights(policy)
    assert samples(model, **CHAIN) == samples(load(policy, **options), **CHAIN) != before
    assert not model._models.graphs.fault


def test_the_recorded_hashes_follow_the_weights(tiny, questions):
    model = load(tiny().stock, max_new_tokens=2)
    assert model._models.target.fingerprint == tiny().models.target.fingerprint
    model.evaluate(question_file=questions[1], answer_file="run.jsonl")

    # The fingerprint reads only the first rows, so it misses this change. The digest must not.
    policy = deepcopy(tiny().stock)
    policy.model.layers[1].mlp.up_proj.weight.data[7, 3] += 1e-6
    model.update_weights(policy)
    assert model._models.identity == load(policy)._models.identity
    with pytest.raises(eagle.EagleError, match="different target_weights"):
        model.evaluate(question_file=questions[1], answer_file="run.jsonl")

    for change in (torch.neg, lambda weight: weight.flip(1)):
        earlier = model._models.identity["target_weights"]
        layer = policy.model.layers[1].mlp.up_proj
        layer.weight.data = change(layer.weight.data)
        model.update_weights(policy)
        assert model._models.identity["target_weights"] != earlier

    policy = trained(policy)
    model.update_weights(policy)
    assert model._models.target.fingerprint == support.opened(saved(policy)).fingerprint


@pytest.mark.parametrize(
    "options", [{}, {"kernels": "plain", "backend": "transformers"}], ids=label
)
def test_the_callers_model_is_copied_and_never_followed(tiny, options):
    policy = deepcopy(tiny().stock)
    model = load(policy, **options)
    for _ in ("after loading", "after an update"):
        before = samples(model)
        for parameter in policy.parameters():
            parameter.data.mul_(1.1)
        assert samples(model) == before
        model.update_weights(policy)


def test_every_form_of_source_gives_the_same_model(tiny):
    policy = trained(tiny("gpt2").stock)
    expected = samples(load(policy))

    def through_one_buffer():
        buffer = torch.empty(max(tensor.numel() for tensor in policy.parameters()))
        for name, tensor in policy.named_parameters():
            yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor.data)

    sources = [
        policy.state_dict(),
        list(policy.named_parameters()),  # These leave out the tied output layer.
        through_one_buffer(),
        torch.nn.DataParallel(policy),
        {f"module._orig_mod.{name}": tensor for name, tensor in policy.state_dict().items()},
    ]
    model = load(tiny("gpt2").folder)
    for source in sources:
        model.update_weights(tiny("gpt2").stock)
        model.update_weights(source)
        assert samples(model) == expected


FAULTS = {
    "missing tensors": lambda state, name: state.pop(name),
    "unexpected tensors": lambda state, name: state.update({name + "_scale": state[name]}),
    "wrong shapes": lambda state, name: state.update({name: state[name][1:]}),
    "not finite": lambda state, name: state[name].view(-1)[-1:].fill_(math.nan),
    "not finite in float32": lambda state, name: state.update({name: state[name].double() * 1e60}),
    "quantized": lambda state, name: state.update({name: state[name].to(torch.int8)}),
    "no values": lambda state, name: state.update({name: state[name].to("meta")}),
    "pairs of a name and a tensor": lambda state, name: state.update({name: [1.0]}),
}


@pytest.fixture(scope="module")
def in_use(tiny):
    model = load(tiny().folder)
    return model, samples(model), dict(model._models.identity)


@settings(max_examples=40)
@given(fault=st.sampled_from(sorted(FAULTS)), data=st.data())
def test_a_bad_update_is_refused_and_changes_nothing(tiny, in_use, fault, data):
    model, old_samples, old_identity = in_use
    state = dict(trained(tiny().stock).state_dict())
    name = data.draw(st.sampled_from(sorted(state)))
    FAULTS[fault](state, name)
    with pytest.raises(eagle.EagleError, match=fault) as refusal:
        model.update_weights(state)
    assert name in str(refusal.value)
    assert samples(model) == old_samples
    assert model._models.identity == old_identity


def test_tied_weights_that_have_come_apart_are_followed_or_refused(tiny):
    state = dict(tiny("gpt2").stock.state_dict())
    state["lm_head.weight"] = state["lm_head.weight"] * 2
    packed = load(tiny("gpt2").folder)
    before = samples(packed)
    packed.update_weights(state)
    assert samples(packed) != before
    with pytest.raises(eagle.EagleError, match=r"ties lm_head\.weight"):
        load(tiny("gpt2").folder, kernels="plain").update_weights(state)


def test_an_interrupted_update_stops_decoding_until_one_has_finished(tiny, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model = load(tiny().folder)
    policy = trained(tiny().stock)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patched.setattr(fast_target, "refill", interrupt)
        model.update_weights(policy)
    with pytest.raises(eagle.EagleError, match="was interrupted"):
        samples(model)
    model.update_weights(policy)
    assert samples(model) == samples(load(policy))


def test_a_mistaken_model_or_tokenizer_is_refused(tiny):
    with pytest.raises(eagle.EagleError, match="its type is Linear"):
        load(torch.nn.Linear(2, 2))
    with pytest.raises(eagle.EagleError, match="its type is int"):
        load(7)
    with pytest.raises(eagle.EagleError, match="only with a model object"):
        load(tiny().folder, tokenizer=support.byte_tokenizer())
    with pytest.raises(eagle.EagleError, match="must be a module"):
        load(tiny().folder).update_weights(str(tiny().folder))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_updates(tiny, small_head):
    """A new process measures it, because earlier tests leave this one's heap in any state."""
    code = f"import tests.rollouts.policies as p; p.print_memory({str(tiny().folder)!r}, 'head')"
    environment = os.environ | {"PYTHONPATH": str(support.ROOT)}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    early_objects, early_bytes, late_objects, late_bytes = map(int, output.split()[-4:])
    print(f"{early_bytes} bytes after 20 updates, and {late_bytes} after 200")
    assert late_objects < early_objects + 100
    assert late_bytes < 1.05 * early_bytes
