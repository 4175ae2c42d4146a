"""A tiny random target, its features, and a head that is trained for it on the spot."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, logging

from eagle.builder.method import Method
from eagle.core.target import ForwardBatch
from eagle.models.loaded import Models
from eagle.nn.architecture import Architecture, parse_architecture
from eagle.options import DraftOptions, SamplingOptions, TargetOptions
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.options import DataOptions, HeadOptions, Hyperparameters, TrainOptions
from eagle.train.setup import Setup
from eagle.train.trainer import Trainer

_VOCAB, _TEXTS, _TEXT_TOKENS = 96, 64, 40
_TAPS = (2, 3, 4)  # These are EAGLE-3's default taps for seven layers.
_SHAPES = {
    "eagle3": HeadOptions("eagle3", taps=_TAPS),
    "dspark": HeadOptions("dspark", taps=_TAPS, block_size=4),
    "mtp": HeadOptions("mtp"),
}
_SIZES = {"hidden_size": 64, "intermediate_size": 128}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama"},
    "hybrid": {"model_type": "qwen3_5_text", **_DELTA},
    "experts": {"model_type": "qwen3_moe", **_EXPERTS},
}


def write_target(
    folder: Path, vocab_size: int = _VOCAB, seed: int = 0, family: str = "llama", layers: int = 7
) -> None:
    """Write a model whose next token depends mostly on the last one, so a head learns it quickly.

    The rest of the text still matters enough that a wrong mask or cache changes the output.
    """
    sizes = {"vocab_size": vocab_size, "num_hidden_layers": layers, **_SIZES, **_HEADS}
    config = AutoConfig.for_model(**_FAMILIES[family], eos_token_id=None, **sizes)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config)
        for name, weight in model.named_parameters():
            if weight.dim() == 2:
                weight.normal_(0, 1.0 if "embed" in name else 0.4 if "lm_head" in name else 0.07)
    logging.disable_progress_bar()
    model.save_pretrained(folder)


def shape_with(layers: int, vocab_size: int) -> Architecture:
    sizes = {"vocab_size": vocab_size, "num_hidden_layers": layers, **_SIZES, **_HEADS}
    return parse_architecture(_FAMILIES["llama"] | sizes, "the tiny target")


def write_tokenizer(folder: Path) -> None:
    backend = Tokenizer(WordLevel({f"t{n}": n for n in range(_VOCAB)}, "t0"))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def prompts(lengths: list[int], seed: int, vocab_size: int = _VOCAB) -> list[list[int]]:
    generator = random.Random(seed)
    return [generator.choices(range(vocab_size), k=length) for length in lengths]


def train_head(target: TargetOptions, work: Path, steps: int, head: str = "eagle3") -> list[float]:
    """Write the head to `work`/head, and return each step's loss."""
    write_features(Models(target), work / "features")
    options = TrainOptions(
        source=DataOptions(str(work / "features")),
        target=target,
        shape=_SHAPES[head],
        training=Hyperparameters(
            max_steps=steps, batch_size=8, gradient_accumulation_steps=1, lr=0.02, unroll=2
        ),
    )
    setup = Setup(options)
    trainer = Trainer(setup, TorchOptimizer())
    losses = [trainer.train_step()["loss"] for _ in range(steps)]
    setup.save(work / "head", trainer.head, "float32")
    return losses


def write_features(models: Models, folder: Path, taps: Sequence[int] = _TAPS) -> None:
    """Write sampled texts as upstream's feature files, which need no tokenizer."""
    sampling, shape = SamplingOptions(_TEXT_TOKENS, temperature=0.7), models.target.shape
    method = Method(models, DraftOptions("none"), sampling)
    starts = enumerate(prompts([4] * _TEXTS, 0, shape.vocab_size))
    answers = method.new_engine().generate([method.request(ids, seed=n) for n, ids in starts])
    tokens = torch.tensor([each.request.prompt + each.tokens for each in answers])
    length, decoder = tokens.shape[1], method.new_engine().target
    with torch.no_grad():
        cache = decoder.new_cache(_TEXTS)
        batch = ForwardBatch(
            tokens=tokens.to(decoder.device), cache=cache, counts=[length] * _TEXTS, taps=taps
        )
        output = decoder.forward(batch)
    folder.mkdir()
    for number, (ids, features) in enumerate(zip(tokens, output.features.cpu(), strict=True)):
        tapped, last = features.split([len(taps) * shape.hidden_size, shape.hidden_size], 1)
        stored = {"hidden_state": last, "input_ids": ids, "loss_mask": torch.ones_like(ids)}
        stored |= {"aux_hidden_state": tapped} if taps else {}
        torch.save({name: each.clone() for name, each in stored.items()}, folder / f"{number}.ckpt")
