"""Tiny models and scripted drafters."""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from eagle._options import DraftOptions, SamplingOptions, TargetOptions
from eagle._wiring import Method, Models
from eagle.cli._main import main
from eagle.core._records import Request
from eagle.heads._config import derive_config, make_head, parse_config
from eagle.heads._storage import save_head
from eagle.policies._static import StaticTree

ROOT = Path(__file__).resolve().parents[1]
TOY = ROOT / "tests" / "data" / "toy-llama"
TOY_TARGET = ["--base-model-path", TOY / "target", "--device", "cpu"]
TOY_FLAGS = [*TOY_TARGET, "--ea-model-path", TOY / "eagle1"]
TOY_QUESTIONS = [
    {"question_id": 7, "category": "short", "turns": ["t9 t88 t8", "t3 t4"]},
    {"question_id": "b", "turns": ["t40 t19 t32 t86 t56 t77 t16 t37"]},
    {"question_id": 9, "turns": ["t5", "t6 t7", "t8"]},
]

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
TREES = {
    "plain": {"drafter": "none"},
    "chain": {"tree": "chain", "levels": 4},
    "static": {"tree": "static"},
    "dynamic": {"levels": 4, "nodes": 14, "width": 3},
    "auto": {},
}


class TinyModel:
    """A random target with a byte-level tokenizer, as stock transformers and as ours."""

    def __init__(self, folder, variant, **overrides):
        self.folder, self.head_folder = folder / "target", folder / "head"
        sizes = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 40}
        sizes |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
        fields = {"max_position_embeddings": 128, "eos_token_id": None, "bos_token_id": None}
        fields = json.loads(json.dumps(sizes | fields | VARIANTS[variant] | overrides))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            self.stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields)).eval()
            randomize(self.stock)
            sharded = "100MB" if self.stock.config.tie_word_embeddings else "40KB"
            self.stock.save_pretrained(self.folder, max_shard_size=sharded)
            byte_tokenizer().save_pretrained(self.folder)
            self.head = random_head(self.head_folder, self.models.target.shape)

    @cached_property
    def models(self):
        return load_models(self.folder)

    def engine(self, tree="plain", **sampling):
        return make_engine(self.models, self.head_folder, tree, **sampling)


def randomize(module):
    """Norms and biases too: at their defaults, dropping them would go unnoticed."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)


def random_head(folder, target_shape, vocabulary=None, kind="eagle1", **overrides):
    size = None if vocabulary is None else len(vocabulary)
    fields = derive_config(target_shape, kind, draft_vocab_size=size) | overrides
    head = make_head(parse_config(fields, "test", kind))
    randomize(head)
    save_head(folder, head, fields, provenance={}, vocabulary=vocabulary)
    return head


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|s|>", "<|e|>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHATML)


def load_models(folder, **options):
    return Models(TargetOptions(str(folder), **{"device": "cpu", **options}))


def make_engine(models, head, tree="plain", **sampling):
    options = TREES[tree] if isinstance(tree, str) else tree
    draft = DraftOptions(ea_model_path=head and str(head), **options)
    return Method(models, draft, SamplingOptions(**sampling)).engine


def toy_engine(models, tree="plain", **sampling):
    return make_engine(models, TOY / "eagle1", tree, **sampling)


def run(engine, prompt, max_new_tokens, seed=0):
    return engine.generate([Request(list(prompt), max_new_tokens, seed)])[0]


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


def chain(levels):
    return StaticTree([[0] * n for n in range(1, levels + 1)])


class ScriptedDrafter:
    """Knows each row's whole text, and ranks the right token at `rank(position)`.

    A random head is almost never accepted; this one takes trees down any branch, to any depth.
    """

    taps = ()

    def __init__(self, texts, policy, vocab, rank=lambda position: 0):
        self.all_texts, self.policy, self.vocab, self.rank = texts, policy, vocab, rank
        self.max_nodes, self.vocabulary = policy.nodes, range(vocab)

    def start(self, rows, capacity):
        self.texts, self.roots = list(self.all_texts), [0] * rows
        return self

    def advance(self, features, next_tokens, counts):
        self.roots = [root + count for root, count in zip(self.roots, counts, strict=True)]

    def keep_rows(self, rows):
        self.texts, self.roots = ([each[row] for row in rows] for each in (self.texts, self.roots))

    def propose(self, roots):
        self.depth, self.frontier, self.device = 1, 1, roots.device
        return self.policy.grow(roots, self)

    def children(self, count):
        rows = []
        for text, root in zip(self.texts, self.roots, strict=True):
            position = root + self.depth
            right = text[min(position, len(text) - 1)]
            rows.append([(right + n - self.rank(position)) % self.vocab for n in range(count)])
        tokens = torch.tensor(rows, device=self.device)[:, None].expand(-1, self.frontier, -1)
        return tokens, (-0.4 - 0.9 * torch.arange(count, device=self.device)).expand(tokens.shape)

    def descend(self, parents, tokens):
        self.depth, self.frontier = self.depth + 1, tokens.shape[1]


def scripted(engine, texts, policy=None, rank=lambda position: 0):
    drafter = ScriptedDrafter(
        texts, policy or engine.drafter.policy, engine.target.vocab_size, rank
    )
    return replace(engine, drafter=drafter)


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
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), **environment}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment)
