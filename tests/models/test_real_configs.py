"""The configs of published models decode as they do in transformers, or are refused with a cause.

real_configs.py shrinks them. These tests skip without ../shared.
"""

import json
import re
import weakref
from collections import Counter

import pytest
import torch

from eagle import EagleError
from eagle.backends.cuda.hardware import CudaHardware
from eagle.backends.hardware import Hardware
from eagle.core import pages
from eagle.engine.pool import CachePool
from eagle.engine.proposer import Speculation
from eagle.models.files import TargetFiles
from eagle.models.hf import row_decoders
from eagle.models.hf.architecture import empty_model
from eagle.models.hf.probe import tuned_decoder
from eagle.models.hf.tree_decoder import TreeDecoder
from eagle.models.in_memory import InMemoryTarget
from eagle.models.llama import LlamaNetwork
from eagle.models.loaded import Models
from eagle.models.tuned_decoder import TunedDecoder
from eagle.nn.architecture import parse_architecture
from eagle.nn.state_cache import STATES_PER_TEXT
from eagle.options import TargetOptions
from tests import support
from tests.models import real_configs
from tests.models.real_configs import THRESHOLD, VOCAB_SIZE
from tests.models.test_families import Oracle, random_tree

FAST_TYPES = ("llama", "qwen3")
TUNED = ("tuned", None)
UNEQUAL_SIZES = ("trees", "its keys and values differ in size")
SPARSE = ("chains", "it has indexed_attention layers")
UNKNOWN = ("refused", "does not know the model type")
# What becomes of each model type, and the cause that is given.
OUTCOMES = {
    "llama": TUNED,
    "qwen3": TUNED,
    "qwen3_moe": TUNED,
    "qwen3_next": TUNED,
    "qwen3_vl": TUNED,
    "qwen3_vl_moe": TUNED,
    "qwen3_5": TUNED,
    "qwen3_5_moe": TUNED,
    "gemma4": TUNED,
    "gpt_oss": TUNED,
    "minimax_m2": TUNED,
    "mixtral": TUNED,
    "nemotron_h": TUNED,
    "deepseek_v3": UNEQUAL_SIZES,
    "kimi_k25": UNEQUAL_SIZES,
    "mimo_v2_flash": UNEQUAL_SIZES,
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE,
    "deepseek_v4": ("chains", "it has compressed_sparse_attention, heavily_compressed_attention"),
    "llama4": ("chains", "some of its layers attend in chunks"),
    "deepseek_ref": UNKNOWN,
    "kimi_k2": UNKNOWN,
    "kimi_k3": UNKNOWN,
    "mimo": UNKNOWN,
    "minimax_m3": UNKNOWN,
    "nemotron-nas": UNKNOWN,
    "step3p7": ("refused", "sizes from text_config, which this config.json lacks"),
}
# One answer crosses every threshold, and one prompt is twice as long as any.
PROMPT_LENGTHS = (THRESHOLD - 8, 2 * THRESHOLD + 5)
NEW_TOKENS = 16
FREE_MEMORY = 20 * 2**30


def outcome_of(name):
    return OUTCOMES[real_configs.unquantized(name)["model_type"]]


def distinct(key):
    """Return the first name of each group of running models whose configs have the same `key`."""
    groups = {}
    for name in real_configs.names():
        if outcome_of(name)[0] != "refused":
            config = real_configs.unquantized(name)
            groups.setdefault(json.dumps(key(config), sort_keys=True), name)
    return list(groups.values())


def transformers_answer(reference, prompt):
    """Return the greedy answer's ids and its log-probability."""
    ids = torch.tensor([prompt])
    output = reference.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        use_mtp=False,  # MiniMax's config sets it, and transformers has no MTP head for that model.
        output_logits=True,
        return_dict_in_generate=True,
    )
    log_probability = torch.cat(output.logits).log_softmax(-1).amax(-1).sum()
    return output.sequences[0, len(prompt) :].tolist(), float(log_probability)


@pytest.mark.parametrize("name", distinct(real_configs.shrunk))
def test_a_real_config_speculates_to_transformers_ids(name, tmp_path, caplog):
    config = real_configs.shrunk(real_configs.unquantized(name))
    folder = tmp_path / "model"
    real_configs.write_checkpoint(config, folder)
    reference = real_configs.reference_model(config, folder)
    prompts = [torch.randint(3, VOCAB_SIZE - 1, (length,)).tolist() for length in PROMPT_LENGTHS]
    expected = [transformers_answer(reference, prompt) for prompt in prompts]

    models = support.load_models(folder)
    outcome, cause = outcome_of(name)
    assert models.decoder.supports == ("chain" if outcome == "chains" else "tree")
    is_fused = "fused" in models.decoder.kernel_names()
    assert is_fused == (outcome == "tuned")
    lost = {"tuned": [], "trees": ["the tuned path"], "chains": ["the tuned path", "trees"]}
    assert [step.without for step in models.step_downs] == lost[outcome]
    for step in models.step_downs:
        assert cause in step.cause
        assert f"without {step.without}: {step.cause}" in caplog.text

    texts = [prompt + tokens for prompt, (tokens, _) in zip(prompts, expected, strict=True)]
    drafter = Oracle(texts, VOCAB_SIZE, support.mixed_ranks)
    tree = support.chain(4) if outcome == "chains" else random_tree(seed=0)
    engine = support.make_method(models, None).new_engine(
        speculation=Speculation({"oracle": drafter}, tree), scores=True, retries=()
    )
    answers = engine.generate([support.make_request(prompt, NEW_TOKENS) for prompt in prompts])
    for answer, (tokens, log_probability) in zip(answers, expected, strict=True):
        assert answer.tokens == tokens
        # A small model's greedy ids may survive a wrong window. Its probabilities do not.
        assert answer.log_probability == pytest.approx(log_probability, abs=1e-3)
    assert max(len(answer.tokens) for answer in answers) == NEW_TOKENS
    assert max(round.accepted for answer in answers for round in answer.rounds) >= 2


@pytest.mark.parametrize("name", distinct(lambda config: config["model_type"]))
def test_a_head_can_read_a_real_models_layers(name, tmp_path):
    config = real_configs.shrunk(real_configs.unquantized(name))
    folder = tmp_path / "model"
    real_configs.write_checkpoint(config, folder)
    decoder = support.load_models(folder).decoder
    ids = torch.randint(3, VOCAB_SIZE - 1, (1, 30))
    with torch.inference_mode():
        if config["model_type"] == "deepseek_v4":
            with pytest.raises(EagleError, match="several streams from layer to layer"):
                support.prefill(decoder, ids, [30], decoder.new_cache(1), taps=(1, 3))
            return
        features = support.prefill(decoder, ids, [30], decoder.new_cache(1), taps=(1, 3)).features
        reference = real_configs.reference_model(config, folder)
        states = reference(ids, output_hidden_states=True).hidden_states
    expected = torch.cat([states[1], states[3], states[-1]], -1)
    torch.testing.assert_close(features, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "name", [name for name in real_configs.names() if outcome_of(name)[0] == "refused"]
)
def test_a_real_config_that_cannot_run_is_refused_with_its_cause(name, tmp_path, capsys):
    """The config is whole. The refusal comes before any weights are looked for."""
    config = real_configs.unquantized(name)
    real_configs.write_config(config, tmp_path / "model")
    message = support.refusal(capsys, "generate", "Hi", "--base-model-path", "model")
    assert outcome_of(name)[1] in message
    assert config["model_type"] in message


def test_the_manual_counts_the_real_configs():
    support.shared("data/configs")
    types = [real_configs.unquantized(name)["model_type"] for name in real_configs.names()]
    section = (
        (support.ROOT / "docs/reference/models.md").read_text().partition("## Published configs")[2]
    )
    rows = re.findall(r"^\| ([\w ,]+) \| (\d+) \| (`.*?) \|", section.partition("\n## ")[0], re.M)
    outcomes = {
        "Tuned": "tuned",
        "Untuned, with trees": "trees",
        "Untuned, with chains": "chains",
        "Refused": "refused",
    }
    assert {outcomes[label]: int(count) for label, count, _ in rows} == Counter(
        OUTCOMES[model_type][0] for model_type in types
    )
    assert {
        model_type: outcomes[label]
        for label, _, listed in rows
        for model_type in re.findall(r"`(.*?)`", listed)
    } == {model_type: OUTCOMES[model_type][0] for model_type in types}


def models_without_weights(name, folder, monkeypatch):
    """Return a full-size model in bfloat16 on torch's meta device, which stands for a GPU."""
    config = real_configs.unquantized(name)
    if "hc_sinkhorn_iters" in config:
        config["hc_sinkhorn_iters"] = 1  # Its twenty iterations change no size, and take long.
    real_configs.write_config(config, folder)
    model = empty_model(TargetFiles(str(folder))).bfloat16().eval()
    model.set_experts_implementation("batched_mm")  # The default reads numbers from the device.
    models = Models(
        TargetOptions(name, device="cpu", dtype="bfloat16"), target=InMemoryTarget(model)
    )
    if config["model_type"] in FAST_TYPES:
        shape = parse_architecture(config, name)
        with torch.device("meta"):
            models.decoder = TunedDecoder(LlamaNetwork(shape).bfloat16())
    else:
        kinds = {"tuned": tuned_decoder, "trees": TreeDecoder, "chains": row_decoders.ChainDecoder}
        models.decoder = kinds[outcome_of(name)[0]](model, models.target.context_length)
    monkeypatch.setattr(Hardware, "cache_share", CudaHardware.cache_share)
    monkeypatch.setattr(Hardware, "available_memory", lambda self: FREE_MEMORY)
    return models


class StoreMemory:
    """Follows the bytes of all stores' tensors, as they are made and freed."""

    def __init__(self, monkeypatch):
        self.held = 0
        self.peak = 0
        self._zeros = pages._zeros
        monkeypatch.setattr(pages, "_zeros", self._allocate)

    def _allocate(self, like, size):
        tensor = self._zeros(like, size)
        self.add(tensor.nbytes)
        weakref.finalize(tensor, self.add, -tensor.nbytes)
        return tensor

    def add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def take_gradually(store, count):
    """Take `count` pages a few at a time, so that the store passes through each of its sizes."""
    taken = []
    while len(taken) < count:
        taken += store.take(min(1 + len(taken) // 4, count - len(taken)))


# Each of these takes seconds to build, and a smaller model of its kind runs by default.
SLOW_TO_BUILD = ("DeepSeek-V4-Pro", "GLM-5-NVFP4", "GLM-5.1-NVFP4", "GLM-5.2-NVFP4", "Kimi-K2.5")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if name.endswith(SLOW_TO_BUILD) else name
        for name in distinct(real_configs.sizes)
    ],
)
@torch.inference_mode()
def test_a_full_pool_fits_the_memory_that_it_was_given(name, tmp_path, monkeypatch):
    models = models_without_weights(name, tmp_path / "model", monkeypatch)
    decoder = models.decoder
    limits = models.pool_limits
    memory = StoreMemory(monkeypatch)

    pool = CachePool(limits, decoder.device, decoder.state_tokens)
    eagle3_width = 4 * models.target.shape.hidden_size
    features = pool.new_rows(1)
    features.append(torch.empty(1, 1, eagle3_width, dtype=torch.bfloat16, device="meta"), [1])
    take_gradually(features.store, pool.pages)

    cache = decoder.new_cache(1)
    if outcome_of(name)[0] == "chains":  # transformers keeps these caches, one for each text.
        length = 4096
        row = cache.rows[0]
        decoder._forward(row, 0, [0] * length, taps=(), num_scored=1)
        texts = limits.tokens / (length + decoder.state_tokens)
        memory.add(texts * row_decoders._bytes_in(row.cache))
    else:
        if outcome_of(name)[0] == "trees":  # Their tensors are made at their first use.
            support.prefill(decoder, torch.zeros(1, 1, dtype=torch.long, device="meta"), [1], cache)
        take_gradually(cache.store, pool.pages)
        if decoder.state_tokens:  # Short texts later fill the same pool with their states.
            take_gradually(cache.store.states, STATES_PER_TEXT * (pool.pages // pool.state_pages))

    given = FREE_MEMORY / 3
    assert given / 2 < memory.held < 1.13 * given  # An eighth is added for padding.
    assert memory.peak < 0.6 * FREE_MEMORY
