"""Make a tiny random target, its features, and a head that is trained for it on the spot.

The GPU check uses these models, and so do the tests that check a plug-in against its interface.
Neither then needs to download anything.
"""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor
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

_VOCAB_SIZE = 96
_NUM_LAYERS = 7
_TAPS = (2, 3, 4)  # With seven layers, an EAGLE-3 head reads the inputs of these by default.

# The training data is this many texts, each of a random prompt and the target's answer to it.
_NUM_TEXTS = 64
_PROMPT_TOKENS = 4
_ANSWER_TOKENS = 40

_HEAD_OPTIONS = {
    "eagle3": HeadOptions("eagle3", taps=_TAPS),
    "dspark": HeadOptions("dspark", taps=_TAPS, block_size=4),
    "mtp": HeadOptions("mtp"),
}
_SHARED_FIELDS = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_FAMILY_FIELDS: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama"},
    "hybrid": {
        "model_type": "qwen3_5_text",
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "experts": {
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
}


def write_target(
    folder: Path,
    vocab_size: int = _VOCAB_SIZE,
    seed: int = 0,
    family: str = "llama",
    layers: int = _NUM_LAYERS,
) -> None:
    """Write a model whose next token depends mostly on the last one, so a head learns it quickly.

    The rest of the text still matters enough that a wrong mask or cache changes the output.
    `family` is "llama", "hybrid" or "experts".
    """
    config = AutoConfig.for_model(**_config_fields(family, layers, vocab_size), eos_token_id=None)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config)
        for name, weight in model.named_parameters():
            if weight.dim() == 2:
                weight.normal_(0, _standard_deviation(name))
    logging.disable_progress_bar()
    model.save_pretrained(folder)


def _standard_deviation(matrix_name: str) -> float:
    """Return the standard deviation of a matrix's random weights.

    It is small inside the decoder layers, so that a token's embedding dominates its hidden state.
    """
    if "embed" in matrix_name:
        return 1.0
    if "lm_head" in matrix_name:
        return 0.4
    return 0.07


def _config_fields(family: str, layers: int, vocab_size: int) -> dict[str, Any]:
    sizes = {"vocab_size": vocab_size, "num_hidden_layers": layers}
    return _FAMILY_FIELDS[family] | sizes | _SHARED_FIELDS


def shape_with(layers: int, vocab_size: int) -> Architecture:
    """Return the sizes of the tiny Llama that `write_target` would write with these arguments."""
    return parse_architecture(_config_fields("llama", layers, vocab_size), "the tiny target")


def write_tokenizer(folder: Path) -> None:
    """Give the tiny target in `folder` a tokenizer, whose words are "t0", "t1" and so on."""
    vocabulary = {f"t{token}": token for token in range(_VOCAB_SIZE)}
    tokenizer = Tokenizer(WordLevel(vocabulary, unk_token="t0"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def random_prompts(lengths: list[int], seed: int, vocab_size: int = _VOCAB_SIZE) -> list[list[int]]:
    """Return a prompt of random token ids for each of `lengths`."""
    generator = random.Random(seed)
    return [generator.choices(range(vocab_size), k=length) for length in lengths]


def train_head(
    target: TargetOptions, work: Path, steps: int, head_kind: str = "eagle3"
) -> list[float]:
    """Train a head for the tiny target, write it to `work`/head, and return each step's loss."""
    write_features(Models(target), work / "features")
    options = TrainOptions(
        source=DataOptions(str(work / "features")),
        target=target,
        shape=_HEAD_OPTIONS[head_kind],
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
    """Sample texts from the target, and write them to `folder` as upstream EAGLE's feature files.

    Training reads such files without a tokenizer.
    """
    texts = _sample_texts(models)
    features = _features_of(models, texts, taps)
    # A token's features are the inputs of the layers `taps`, followed by the last hidden state.
    hidden_size = models.target.shape.hidden_size

    folder.mkdir()
    for number, (text, text_features) in enumerate(zip(texts, features, strict=True)):
        # Each tensor is cloned, because torch.save would store all the memory that a view shares.
        stored = {
            "hidden_state": text_features[:, -hidden_size:].clone(),
            "input_ids": text.clone(),
            "loss_mask": torch.ones_like(text),
        }
        if taps:
            stored["aux_hidden_state"] = text_features[:, :-hidden_size].clone()
        torch.save(stored, folder / f"{number}.ckpt")


def _sample_texts(models: Models) -> Tensor:
    """Return random prompts together with the target's sampled answers, as [texts, tokens]."""
    sampling = SamplingOptions(_ANSWER_TOKENS, temperature=0.7)
    method = Method(models, DraftOptions(drafter="none"), sampling)
    vocab_size = models.target.shape.vocab_size
    prompts = random_prompts([_PROMPT_TOKENS] * _NUM_TEXTS, seed=0, vocab_size=vocab_size)

    requests = [method.request(prompt, seed=number) for number, prompt in enumerate(prompts)]
    answers = method.new_engine().generate(requests)
    return torch.tensor([answer.request.prompt + answer.tokens for answer in answers])


@torch.no_grad()
def _features_of(models: Models, texts: Tensor, taps: Sequence[int]) -> Tensor:
    """Return the target's features [texts, tokens, width] of `texts`, on the CPU."""
    decoder = models.decoder
    num_texts, length = texts.shape
    batch = ForwardBatch(
        tokens=texts.to(decoder.device),
        cache=decoder.new_cache(num_texts),
        counts=[length] * num_texts,
        taps=taps,
    )
    return decoder.forward(batch).features.cpu()
