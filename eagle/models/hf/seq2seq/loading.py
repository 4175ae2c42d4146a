"""Build an encoder-decoder model without its weights, and read what its files say about it."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from eagle.errors import EagleError, first_line, require
from eagle.models.description import Description
from eagle.models.files import TargetFiles
from eagle.models.hf.private import private_list
from eagle.models.hf.seq2seq.families import Family

# The encoder's input and the answer may each have this many tokens, if the model sets no limit.
_DEFAULT_MAX_POSITIONS = 4096
# These settings are taken from config.json if generation_config.json lacks them.
_SETTINGS_IN_CONFIG = ("decoder_start_token_id", "eos_token_id", "forced_decoder_ids")


def empty_seq2seq_model(files: TargetFiles, family: Family) -> Any:
    """Return transformers' model on the meta device, without weights."""
    if family.reads_speech:
        auto_class = transformers.AutoModelForSpeechSeq2Seq
    else:
        auto_class = transformers.AutoModelForSeq2SeqLM
    try:
        with torch.device("meta"):
            return auto_class.from_config(files.transformers_config()).eval()
    except Exception as error:  # transformers' validators have no narrower common base class.
        raise EagleError(f"{files.name}: {first_line(error)}") from None


def describe_decoder(config: Any, family: Family) -> Description:
    """Describe the decoder of an encoder-decoder model."""
    max_positions = _DEFAULT_MAX_POSITIONS
    if family.positions_key:
        max_positions = getattr(config, family.positions_key, _DEFAULT_MAX_POSITIONS)
    return Description(
        vocab_size=config.vocab_size,
        hidden_size=config.d_model,
        layers=getattr(config, family.layers_key),
        max_positions=max_positions,
        heads=getattr(config, family.heads_key),
        intermediate_size=getattr(config, family.intermediate_size_key),
    )


def generation_settings(files: TargetFiles) -> SimpleNamespace:
    """Return the model's settings for `generate`. An older model keeps them in its config.json."""
    stated = files.generation_config
    if not stated:
        known_keys = vars(transformers.GenerationConfig())
        stated = {key: value for key, value in files.config.items() if key in known_keys}

    settings = {key: files.config.get(key) for key in _SETTINGS_IN_CONFIG}
    settings |= {key: value for key, value in stated.items() if value is not None}
    require(
        type(settings["decoder_start_token_id"]) is int,
        f"{files.name} has no decoder_start_token_id",
    )
    return SimpleNamespace(**settings)


def stored_names(model: Any, stored: Collection[str]) -> dict[str, str]:
    """Map each tensor's name in `model` to its name in the checkpoint, whose names are `stored`.

    A tensor that the checkpoint lacks is left out. The two names can differ, because a checkpoint
    may store only one of several tied tensors, and may omit the base model's prefix.
    """
    tensors = model.state_dict(keep_vars=True)
    prefix = f"{model.base_model_prefix}."
    names = {}
    for name, tensor in tensors.items():
        tied_names = [other_name for other_name, other in tensors.items() if other is tensor]
        spellings = []
        for tied_name in (name, *tied_names):
            spellings += [tied_name, tied_name.removeprefix(prefix)]
        stored_name = next((spelling for spelling in spellings if spelling in stored), None)
        if stored_name is not None:
            names[name] = stored_name
    return names


def share_embedding_modules(model: Any) -> None:
    """Make an empty model's tied embedding tables one module, so that the table loads only once."""
    base = getattr(model, "model", model)
    if not hasattr(base, "shared"):
        return
    encoder = model.get_encoder()
    table = model.get_decoder().embed_tokens
    if encoder.embed_tokens.weight is table.weight:
        encoder.embed_tokens = table
    base.shared = table


def float32_paths(model: Any, dtype: torch.dtype) -> list[str]:
    """Return the paths of the modules that transformers keeps in float32 in a model of `dtype`.

    T5 has such modules, because their activations overflow float16.
    """
    if dtype != torch.float16:
        return []
    names = private_list(model, "_keep_in_fp32_modules")
    return [path for path, _ in model.named_modules() if path.rpartition(".")[2] in names]
