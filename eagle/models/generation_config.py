"""The logits processors that a checkpoint's generation config asks for."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from eagle.errors import EagleError


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError
    return value


def _number(value: Any, low: float = 0.001, high: float = 1000) -> float:
    if type(value) not in (int, float) or not low <= value <= high:
        raise ValueError
    return float(value)


def _ids(value: Any) -> list[int]:
    return list(map(_count, value if isinstance(value, list) else [value]))


def _biases(value: Any) -> list[Any]:
    return [[_ids(ids), _number(bias, -math.inf, math.inf)] for ids, bias in value if ids != []]


def _growth(value: Any) -> list[Any]:
    start, factor = value
    return [_count(start), _number(factor)]


# Each setting has its reader, and the value at which it does nothing.
_APPLIED: dict[str, tuple[Callable[[Any], object], object]] = {
    "sequence_bias": (_biases, []),
    "encoder_repetition_penalty": (_number, 1),
    "repetition_penalty": (_number, 1),
    "no_repeat_ngram_size": (_count, 0),
    "encoder_no_repeat_ngram_size": (_count, 0),
    "bad_words_ids": (lambda words: list(map(_ids, words)), []),
    "min_length": (_count, 0),
    "min_new_tokens": (_count, 0),
    "forced_bos_token_id": (_ids, []),
    "forced_eos_token_id": (_ids, []),
    "exponential_decay_length_penalty": (_growth, []),
    "suppress_tokens": (_ids, []),
    "begin_suppress_tokens": (_ids, []),
    "min_p": (lambda value: _number(value, 0, 1), 0),
}
# An encoder-decoder model's text is malformed without these, so they always apply to it.
OF_THE_FORMAT = (
    "min_length",
    "min_new_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
)
# These change transformers' greedy text, and are not applied.
_NOT_APPLIED = {
    "num_beams": 1,
    "guidance_scale": 1,
    "return_timestamps": False,
    "watermarking_config": None,
}


def read_processors(config: Mapping[str, Any], vocab_size: int, name: str) -> dict[str, Any]:
    """Return the settings that change the logits, by transformers' names."""
    found: dict[str, Any] = {}
    for key, (read, neutral) in _APPLIED.items():
        if (value := config.get(key)) in (None, neutral):
            continue
        try:
            found[key] = read(value)
            sequences = found[key] if key == "bad_words_ids" else []
            sequences = [ids for ids, _ in found[key]] if key == "sequence_bias" else sequences
            if any(token >= vocab_size for ids in sequences for token in ids):
                raise ValueError
        except (TypeError, ValueError):
            raise EagleError(
                f"the generation config of {name} has an invalid {key}, {value!r:.80}"
            ) from None
    return found


def warn_of_unapplied(config: Mapping[str, Any], name: str) -> None:
    found = [
        f"{key}={value}"
        for key, neutral in _NOT_APPLIED.items()
        if (value := config.get(key)) not in (None, neutral)
    ]
    if found:
        message = "the generation config of %s has %s, which is not applied here"
        logging.getLogger(__name__).warning(message, name, ", ".join(found))
