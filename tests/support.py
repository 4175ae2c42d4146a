"""Tiny models and scripted drafters."""

import dataclasses
import json
import os
import random
import re
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from eagle.acceptance.exact import ExactRule
from eagle.acceptance.rejection import RejectionRule
from eagle.builder.method import Method, build_rule
from eagle.builder.resolve import resolve
from eagle.builder.trees import build_tree
from eagle.cli.main import main
from eagle.core.pages import PageStore
from eagle.core.records import Request
from eagle.core.target import ForwardBatch
from eagle.drafters import Committed, Drafter, Drafting, Guess
from eagle.drafters.head import load_head, open_head
from eagle.engine.engine import Engine
from eagle.engine.proposer import Speculation
from eagle.heads.block.dflash import DFlashHead
from eagle.heads.kind import HeadKind
from eagle.heads.saving import save_head
from eagle.models.loaded import Models
from eagle.models.opening import open_target
from eagle.nn.cache import KVCache
from eagle.options import DraftOptions, SamplingOptions, SamplingParams, TargetOptions
from eagle.registry import REGISTRY
from eagle.tree.auto.costs import Costs
from eagle.tree.static import StaticTree

ROOT = Path(__file__).resolve().parents[1]
TOY = ROOT / "tests" / "data" / "toy-llama"
TOY_TARGET = ["--base-model-path", TOY / "target", "--device", "cpu"]
TOY_FLAGS = [*TOY_TARGET, "--ea-model-path", TOY / "eagle1"]
TOY_QUESTIONS = [
    {"question_id": 7, "category": "short", "turns": ["t9 t88 t8", "t3 t4"]},
    {"question_id": "b", "turns": ["t40 t19 t32 t86 t56 t77 t16 t37"]},
    {"question_id": 9, "turns": ["t5", "t6 t7", "t8"]},
]

# These drafters suit a Llama target and learn nothing. tests/methods/test_lossless.py has them all.
DRAFTERS = [name for name in REGISTRY["drafter"] if name not in ("head", "assistant", "memory")]
PEAGLE = {"num_depths": 4, "eagle_aux_hidden_state_layer_ids": [0, 1]}
BIGRAM = "bigram_drafter:BigramDrafter"
SCHEDULES = ["fixed", *REGISTRY["schedule"]]
RULES = {name: build_rule(SamplingOptions(accept=name)) for name in REGISTRY["accept"]}
EXACT, REJECTION = ExactRule(), RejectionRule()

CHATML = (
    "{% for m in messages %}<|s|>{{ m.role }}\n{{ m.content }}<|e|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|s|>assistant\n{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
VARIANTS = {
    "llama": {"model_type": "llama"},
    "llama-tied": {"model_type": "llama", "tie_word_embeddings": True, "num_key_value_heads": 4},
    "llama-biased": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3": {
        "model_type": "llama",
        "rope_parameters": LLAMA3_ROPE,
        "max_position_embeddings": 4096,
    },
    "llama-linear": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "linear", "factor": 2.0},
    },
    "llama-ntk": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 4},
    "qwen2": {"model_type": "qwen2", **SLIDING},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "rope_parameters": YARN},
}
# Families that only --backend transformers runs. Trees reach past every window.
STOCK_VARIANTS = {
    "gpt2": {"model_type": "gpt2"},
    "opt": {"model_type": "opt", "ffn_dim": 40, "word_embed_proj_dim": 16},
    "gpt-neox": {"model_type": "gpt_neox"},
    "gpt-bigcode": {"model_type": "gpt_bigcode", "num_key_value_heads": ...},
    "codegen": {"model_type": "codegen", "rotary_dim": 4},
    "phi3": {"model_type": "phi3", "pad_token_id": None, "sliding_window": 7},
    "gemma2": {
        "model_type": "gemma2",
        "head_dim": 8,
        "sliding_window": 4,
        "final_logit_softcapping": 3.0,
        "tie_word_embeddings": False,
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4},
    "cohere": {"model_type": "cohere", "logit_scale": 0.5, "tie_word_embeddings": False},
    "bloom": {"model_type": "bloom", "tie_word_embeddings": False},
    "gpt-neo": {
        "model_type": "gpt_neo",
        "attention_types": [[["global", "local", "global"], 1]],
        "num_layers": 3,
        "window_size": 20,
    },
    "rwkv": {"model_type": "rwkv", "max_position_embeddings": ..., "context_length": 128},
    "mamba": {"model_type": "mamba", "state_size": 4, "tie_word_embeddings": False},
}
_DELTA = {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 16}
_GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
_GROUPED |= {"moe_intermediate_size": 24}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
_ALTERNATING |= {"head_dim": 8, "sliding_window": 5, "tie_word_embeddings": False}
_GEMMA4 = {"model_type": "gemma4_text", "global_head_dim": 16, **_ALTERNATING}
_GEMMA4 |= {"vocab_size_per_layer_input": 258, "hidden_size_per_layer_input": 8}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
# The families of docs/reference/models.md that have recurrent layers, experts or more than one
# kind of layer.
MODERN_VARIANTS = {
    "qwen3.5": {"model_type": "qwen3_5_text", **_DELTA},
    "qwen3.5-moe": {"model_type": "qwen3_5_moe_text", **_DELTA, **_SHARED},
    "qwen3-next": {"model_type": "qwen3_next", **_DELTA, **_SHARED},
    "qwen3-moe": {"model_type": "qwen3_moe", **_EXPERTS},
    "nemotron-h": {
        "model_type": "nemotron_h",
        "layers_block_type": ["mamba", "attention", "mlp", "mamba", "moe"],
        "num_hidden_layers": ...,
        "head_dim": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 6,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
        "moe_shared_expert_intermediate_size": 16,
        **_GROUPED,
    },
    "granite-4": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention", "mamba"],
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
        "logits_scaling": 0.5,
        **_MAMBA2,
    },
    "lfm2": {
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention", "conv"],
        "block_multiple_of": 8,
        "tie_word_embeddings": False,
    },
    "gemma3": {"model_type": "gemma3_text", "query_pre_attn_scalar": 12, **_ALTERNATING},
    "gemma4": {"num_kv_shared_layers": 2, "final_logit_softcapping": 3.0, **_GEMMA4},
    "gemma4-moe": {
        **_GEMMA4,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN,
        **_ALTERNATING,
    },
    "glm4-moe": {"model_type": "glm4_moe", "head_dim": 16, "use_qk_norm": True, **_GROUPED},
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 12,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
        **_GROUPED,
    },
    "jamba": {
        "model_type": "jamba",
        "attn_layer_period": 3,
        "attn_layer_offset": 1,
        "num_experts": 4,
        "mamba_d_state": 4,
    },
}
ALL_VARIANTS = VARIANTS | STOCK_VARIANTS | MODERN_VARIANTS
TREES = {
    "plain": {"drafter": "none"},
    "chain": {"tree": "chain", "levels": 4},
    "static": {"tree": "static"},
    "dynamic": {"levels": 4, "nodes": 14, "width": 3},
    "pruned": {"levels": 5, "nodes": 5, "width": 3, "min_probability": 0.08, "min_to_expand": 0.35},
    "auto": {},
}


class TinyModel:
    """A random target with a byte-level tokenizer, as stock transformers and as ours."""

    def __init__(self, folder, variant, seed=1, **overrides):
        self.folder, self.head_folder = folder / "target", folder / "head"
        sizes = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 40}
        sizes |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
        fields = {"max_position_embeddings": 128, "eos_token_id": None, "bos_token_id": None}
        fields = sizes | fields | ALL_VARIANTS[variant] | overrides
        fields = deepcopy({name: value for name, value in fields.items() if value is not ...})
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields)).eval()
            randomize(self.stock)
            sharded = "100MB" if self.stock.config.tie_word_embeddings else "40KB"
            self.stock.save_pretrained(self.folder, max_shard_size=sharded)
            byte_tokenizer().save_pretrained(self.folder)
            self.head = random_head(self.head_folder, self.models.target.shape)

    @cached_property
    def models(self):
        return load_models(self.folder)

    def with_kernels(self, kernels):
        return self.models if kernels == "auto" else self._plain_models

    @cached_property
    def _plain_models(self):
        return load_models(self.folder, kernels="plain")

    def engine(self, tree="plain", **sampling):
        return make_engine(self.models, self.head_folder, tree, **sampling)


def randomize(module):
    """Norms and biases too: at their defaults, dropping them would go unnoticed."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.normal_(float(bool(re.search(r"(norm|\bln).*weight|scale$", name))), 0.2)


def random_head(folder, target_shape, vocabulary=None, kind="eagle1", **overrides):
    size = None if vocabulary is None else len(vocabulary)
    kind = HeadKind.named(kind)
    fields = kind.cls.new_fields(target_shape, draft_vocab_size=size) | overrides
    return _save_random(folder, kind, fields, vocabulary)


def random_steps(folder, target_shape, kind, levels=3, vocabulary=None, **changes):
    size, kind = None if vocabulary is None else len(vocabulary), HeadKind.named(kind)
    sizes = {"draft_vocab_size": size} if size else {}
    fields = kind.cls.new_fields(target_shape, unroll=levels, **sizes)
    config = replace(kind.cls.parse_config(fields, "test"), **changes)
    return _save_random(folder, kind, config.fields(), vocabulary)


def random_block(folder, target_shape, kind, vocabulary=None, layer=(), **changes):
    size, named = None if vocabulary is None else len(vocabulary), HeadKind.named(kind)
    fields = DFlashHead.new_fields(target_shape, draft_vocab_size=size, num_layers=2, block_size=5)
    fields["transformer_layer_config"].update(layer)
    small = {"markov_rank": 8, "enable_confidence_head": False, "selector_rank": 8}
    small |= {"gru_hidden_dim": 12, "emb_dim": 8}
    fields |= {key: value for key, value in small.items() if key in named.cls.own_keys}
    fields |= {"speculators_model_type": kind, **changes}
    return _save_random(folder, named, fields, vocabulary).requires_grad_(False)


def random_assistant(folder, target, vocab_size=258, **changes):
    """Save a random Gemma 4 assistant for the tiny model `target`, and return it."""
    text = MODERN_VARIANTS[target] | {"vocab_size": vocab_size, "hidden_size": 16}
    text |= {"intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"enable_moe_block": False, "num_kv_shared_layers": 4}
    sizes = {"backbone_hidden_size": 32, "num_centroids": 6, "centroid_intermediate_top_k": 2}
    config = AutoConfig.for_model("gemma4_assistant", text_config=text, **sizes | changes)
    assistant = AutoModelForCausalLM.from_config(config).eval()
    randomize(assistant)
    if assistant.masked_embedding:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(vocab_size))
    assistant.save_pretrained(folder)
    return assistant


@torch.inference_mode()
def block_drafts(models, folder, text, drafted):
    """A head's log-probabilities [levels, vocab] after `text`, and down the chain `drafted`."""
    drafter, decoder = load_head(models, open_head(models, str(folder))), models.decoder
    cache, prompt = decoder.new_cache(1), torch.tensor([text[:-1]])
    features = prefill(decoder, prompt, [len(text) - 1], cache, drafter.taps).features
    drafting, levels = drafter.start(1, 64), []
    drafting.advance(prompt_committed(text, features))
    for token in [*drafted, 0]:
        guess, level = drafting.guess(), torch.full((decoder.vocab_size,), -torch.inf)
        ids = slice(None) if guess.tokens is None else guess.tokens.flatten()
        level[ids] = guess.log_probabilities.flatten()
        levels.append(level)
        drafting.descend(torch.tensor([[0]]), torch.tensor([[token]]))
    return torch.stack(levels)


def _save_random(folder, kind, fields, vocabulary):
    head = kind.cls(kind.cls.parse_config(fields, "test"))
    randomize(head)
    save_head(Path(folder), kind, head, fields, provenance={}, vocabulary=vocabulary)
    return head


def unroll(head, embeddings, features, levels):
    """For heads that read the tokens only through their embeddings."""
    tokens = torch.zeros(embeddings.shape[:2], dtype=torch.long)
    return head.unroll(tokens, embeddings, features, levels)


def byte_tokenizer(reverse=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|s|>", "<|e|>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHATML)


def opened(name, **options):
    return open_target(TargetOptions(name, **options))


def load_models(folder, **options):
    return Models(TargetOptions(str(folder), **{"device": "cpu", **options}))


class PresetEngine(Engine):
    """Every request samples and stops as the engine's default does, with its own limit and seed."""

    def submit(self, request):
        own = {name: getattr(request.sampling, name) for name in ("max_new_tokens", "seed")}
        return super().submit(replace(request, sampling=replace(self.sampling, **own)))


def make_request(prompt, max_new_tokens, seed=0, **fields):
    return Request(prompt, SamplingParams(max_new_tokens, seed=seed), **fields)


def make_method(models, head, tree="plain", **sampling):
    options = TREES[tree] if isinstance(tree, str) else tree
    draft = DraftOptions(**{"ea_model_path": head and str(head), **options})
    return Method(models, draft, SamplingOptions(**sampling))


def make_engine(models, head, tree="plain", **sampling):
    return preset_engine(make_method(models, head, tree, **sampling))


def preset_engine(method):
    engine = method.new_engine()
    return PresetEngine(
        **{each.name: getattr(engine, each.name) for each in dataclasses.fields(engine)}
    )


def toy_engine(models, tree="plain", **sampling):
    return make_engine(models, TOY / "eagle1", tree, **sampling)


def run(engine, prompt, max_new_tokens, seed=0):
    return engine.generate([make_request(list(prompt), max_new_tokens, seed)])[0]


def counts(generation):
    """A generation without its timings."""
    rounds = [(r.accept_length, r.accepted, r.offered, r.nodes) for r in generation.rounds]
    return generation.tokens, generation.stop_reason, rounds


def stock_greedy(model, prompt, max_new_tokens):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


def tree_shape(**options):
    return build_tree(
        SimpleNamespace(costs=Costs("", None)),
        resolve(DraftOptions(**options), is_exact=True, has_graphs=False),
    ).shape


def chain(levels):
    return StaticTree([[0] * n for n in range(1, levels + 1)])


class ScriptedDrafter(Drafter, Drafting):
    """Knows each row's whole text, and ranks the right token at `rank(position)`.

    A random head is almost never accepted; this one takes trees down any branch, to any depth.
    """

    def __init__(self, texts, vocab, rank=lambda position: 0):
        self.all_texts, self.vocab, self.rank = texts, vocab, rank

    def start(self, rows, capacity):
        self.texts, self.roots = list(self.all_texts), [0] * rows
        return self

    def advance(self, committed):
        self.roots = [root + n for root, n in zip(self.roots, committed.counts, strict=True)]
        self.depth, self.frontier, self.device = 1, 1, committed.tokens.device

    def keep_rows(self, rows):
        self.texts, self.roots = ([each[row] for row in rows] for each in (self.texts, self.roots))

    def guess(self):
        rows, count = [], min(10, self.vocab)
        for text, root in zip(self.texts, self.roots, strict=True):
            position = root + self.depth
            right = text[min(position, len(text) - 1)]
            rows.append([(right + n - self.rank(position)) % self.vocab for n in range(count)])
        tokens = torch.tensor(rows, device=self.device)[:, None].expand(-1, self.frontier, -1)
        scores = -0.4 - 0.9 * torch.arange(count, device=self.device)
        return Guess(scores.expand(tokens.shape), tokens)

    def descend(self, parents, tokens):
        self.depth, self.frontier = self.depth + 1, tokens.shape[1]


def scripted(engine, texts, policy=None, rank=lambda position: 0):
    drafter = ScriptedDrafter(texts, engine.target.vocab_size, rank)
    policy = policy or engine.speculation.policy
    return replace(engine, speculation=Speculation({"scripted": drafter}, policy))


def prefill(decoder, tokens, counts, cache, taps=()):
    return decoder.forward(ForwardBatch(tokens=tokens, cache=cache, counts=counts, taps=taps))


def verify(decoder, tokens, mask, cache):
    return decoder.forward(ForwardBatch(tokens=tokens, cache=cache, mask=mask))


def prompt_committed(text, features):
    """What a drafter is given after the prefill of all but the last token of `text`."""
    tokens = torch.tensor([text])
    return Committed(
        counts=[len(text) - 1], tokens=tokens[:, :-1], next_tokens=tokens[:, 1:], features=features
    )


def mixed_ranks(position):
    return random.Random(position).choice([0, 0, 0, 0, 1, 1, 2, 9])


def eagle(*arguments):
    """Run a command in this process and return its exit status."""
    try:
        return main(list(map(str, arguments)))
    except SystemExit as ended:
        return ended.code


def refusal(capsys, *arguments):
    """The message of a command that must exit with status 2, on one line."""
    assert eagle(*arguments) == 2
    return " ".join(capsys.readouterr().err.replace("│", " ").split())


def words(tokens):
    """The toy target's text for `tokens`."""
    return " ".join(f"t{token}" for token in tokens)


def conversation(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path(path)


def foreign(name, **choice):
    """Another program's answer to one question of two turns."""
    choice = {"index": 0, "turns": ["a", "b"], "wall_time": [1.0, 3.0], **choice}
    return write_lines(name, [{"question_id": 81, "model_id": "m", "choices": [choice]}])


def edit_json(path, **changes):
    """Set keys; `...` removes one."""
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in fields.items() if value is not ...}))


def shared(relative):
    """Other people's files, kept beside the checkout and never in it."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"../shared/{relative} is absent")
    return path


def start(*arguments, **environment):
    """Start Python on this checkout, with one thread."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": paths, **environment}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment)


def is_dark(css_colour):
    return sum(map(float, re.findall(r"[\d.]+", css_colour)[:3])) < 3 * 100


def random_cache(shape, lengths, like, attention):
    """A cache of random keys and values, whose rows' pages lie scattered in their store."""
    store = PageStore()
    cache = KVCache(shape, len(lengths), store, like, attention)
    spare = store.take(64)
    cache.tensors[0].normal_(generator=torch.Generator(like.device).manual_seed(0))
    random.Random(0).shuffle(spare)
    cache.pages = [spare[16 * row :][:16] for row in range(len(lengths))]
    cache.commit(None, lengths)
    return cache
