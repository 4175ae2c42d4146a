"""Upgrade the options that earlier releases stored. Each reader does so once, and then compares.

An option that a file lacks had the value that is given here. How earlier formats read training
data is in train/data/earlier_formats.py.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eagle.utils.records import changed_keys, stream_records

Options = dict[str, Any]
_TARGET = {"quantize": "none"}
_PROCESSORS: Options = {
    "generation_config": "none",
    "own_processors": None,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "logit_bias": [],
    "bad_words": [],
    "bad_words_ids": [],
    "json_schema": None,
}
# These options of the logits processors decide an answer's text.
PROCESSOR_OPTIONS = [name for name in _PROCESSORS if name != "generation_config"]


def answer_options(stored: Options) -> Options:
    # No drafter was quantized at first. Only a fixed tree's rounds show that.
    tree = stored.get("tree")
    is_fixed = not (isinstance(tree, dict) and tree.get("kind") == "auto")
    later = {"head_changes": None, "head_window": None, "learns": False} | (
        {"quantize_drafter": None} if is_fixed else {}
    )
    return _TARGET | _PROCESSORS | later | stored


def distillation_options(stored: Options) -> Options:
    if "server_model" in stored:
        return stored
    return _TARGET | _PROCESSORS | {"chat_template_kwargs": None} | stored


def training_options(stored: Options) -> Options:
    later: Options = {"loss": "cross_entropy", "input_scaling": True, "level_weights": "decay"}
    later |= {"batch_tokens": None, "confidence_weight": 0.0, "eval_text": "decoded"}
    return _TARGET | later | stored


def shard_options(stored: Mapping[str, str]) -> dict[str, str]:
    return {**_TARGET, **stored}


def changed_options(stored: Options, current: Options) -> set[str]:
    """--generation-config counts only if it changes which of a checkpoint's processors apply."""
    changed = set(changed_keys(stored, current)) - {"generation_config", "own_processors"}
    if stored.get("own_processors") != current.get("own_processors"):
        changed.add("generation_config")
    return changed


def began_with_raw_logits(path: Path) -> bool:
    """Say whether an answer file or distilled data is older than --generation-config."""
    if not path.is_file():
        return False
    from pydantic import AliasChoices, AliasPath, BaseModel, Field  # The GPU check runs without it.

    places = AliasChoices(AliasPath("run", "options"), "made_with")

    class Line(BaseModel):
        options: Options | None = Field(None, validation_alias=places)

    lines = stream_records(path, Line, lambda torn: None)
    options = next((line.options for _, line in lines), None)
    return options is not None and "generation_config" not in options
