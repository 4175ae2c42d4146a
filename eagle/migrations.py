"""Bring the options that earlier releases stored in files up to date.

A run can be resumed only with the options that it began with, so its file stores them. A file from
an earlier release lacks the options that were added since. The functions here fill in each missing
option with the value that describes how that release behaved. Code that resumes a run calls one of
these functions, and then compares the result with the current options.

How earlier releases read training data is described in train/data/earlier_formats.py.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eagle.utils.records import changed_keys, stream_records

Options = dict[str, Any]

_ADDED_PROCESSOR_OPTIONS: Options = {
    "generation_config": "none",
    "own_processors": None,  # A file records the checkpoint's logits processors under this key.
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
_ADDED_TRAINING_OPTIONS: Options = {
    "loss": "cross_entropy",
    "input_scaling": True,
    "level_weights": "decay",
    "batch_tokens": None,
    "confidence_weight": 0.0,
    "eval_text": "decoded",
    "on_policy": False,
}
# These options of the logits processors change an answer's text. They are checked whenever two runs
# are compared. `generation_config` is left out, because `own_processors` records its effect.
PROCESSOR_OPTIONS = [name for name in _ADDED_PROCESSOR_OPTIONS if name != "generation_config"]


def _added_target_options(stored: Mapping[str, Any]) -> Options:
    # Earlier releases gave a quantized target a float32 cache, which is no longer the default. Its
    # rounding adds little to that of the quantization, so such a run may resume with either cache.
    # An option that is left missing here is not compared.
    if stored.get("quantize", "none") != "none":
        return {}
    return {"quantize": "none", "cache_dtype": "auto"}


def cache_dtype_of(stored: Mapping[str, Any]) -> str:
    """Return the type of the cache that a run used, given the options that it stored.

    "auto" stands for the type in which the model computed. Earlier releases had no other cache.
    """
    is_quantized = stored.get("quantize", "none") != "none"
    if not is_quantized:
        return stored.get("cache_dtype", "auto")
    flag = stored.get("cache_dtype", "float32")
    return "bfloat16" if flag == "auto" else flag


def with_cache_flag(stored: Options) -> Options:
    """Add the value of --cache-dtype that reproduces a run, if the run is older than that flag."""
    if not stored or "cache_dtype" in stored:
        return stored
    return stored | {"cache_dtype": cache_dtype_of(stored)}


def answer_options(stored: Options) -> Options:
    """Upgrade the options that an answer file stores."""
    added_draft_options: Options = {"head_changes": None, "head_window": None, "learns": False}

    # The earliest releases never quantized a drafter. A run with a fixed tree must resume without
    # quantization, so that its rounds stay reproducible. With `--tree auto` the rounds depend on
    # timings anyway, so that run may resume with any precision.
    tree = stored.get("tree")
    is_automatic_tree = isinstance(tree, dict) and tree.get("kind") == "auto"
    if not is_automatic_tree:
        added_draft_options["quantize_drafter"] = None
    return _added_target_options(stored) | _ADDED_PROCESSOR_OPTIONS | added_draft_options | stored


def distillation_options(stored: Options) -> Options:
    """Upgrade the options that a file from `eagle distill` stores."""
    # A remote server wrote the answers, so the options that were added since did not affect them.
    if "server_model" in stored:
        return stored
    added = (
        _added_target_options(stored) | _ADDED_PROCESSOR_OPTIONS | {"chat_template_kwargs": None}
    )
    return added | stored


def training_options(stored: Options) -> Options:
    """Upgrade the options that a training checkpoint stores."""
    return _added_target_options(stored) | _ADDED_TRAINING_OPTIONS | stored


def shard_options(stored: Mapping[str, str]) -> dict[str, str]:
    """Upgrade the options that a file of cached features stores."""
    return _added_target_options(stored) | dict(stored)


def changed_options(stored: Options, current: Options) -> set[str]:
    """Return the names of the stored options whose current values differ.

    --generation-config is compared by its effect. It counts as changed only if the logits
    processors taken from the checkpoint (`own_processors`) differ. For a checkpoint without any,
    `auto` and `none` mean the same.
    """
    changed = set(changed_keys(stored, current)) - {"generation_config", "own_processors"}
    if stored.get("own_processors") != current.get("own_processors"):
        changed.add("generation_config")
    return changed


def began_with_raw_logits(path: Path) -> bool:
    """Say whether an answer file or distilled data comes from before --generation-config existed.

    Such a file was written without the checkpoint's logits processors.
    """
    if not path.is_file():
        return False
    # pydantic is slow to import, and most runs do not get this far.
    from pydantic import AliasChoices, AliasPath, BaseModel, Field

    # An answer file stores its options under run.options, and distilled data under made_with.
    options_key = AliasChoices(AliasPath("run", "options"), "made_with")

    class Line(BaseModel):
        options: Options | None = Field(None, validation_alias=options_key)

    for _, first_line in stream_records(path, Line, on_torn=lambda report: None):
        return first_line.options is not None and "generation_config" not in first_line.options
    return False
