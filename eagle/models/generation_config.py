"""Read the settings in a checkpoint's generation config that change the logits.

transformers applies these settings even in greedy decoding, so a text can match transformers' only
if they are applied here too. This file validates them, and `eagle.logits` applies them.
"""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from eagle.errors import EagleError


def _non_negative_int(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError("The value is not a non-negative integer.")
    return value


def _number(value: Any, low: float, high: float) -> float:
    if type(value) not in (int, float) or not low <= value <= high:
        raise ValueError("The value is not a number in the allowed range.")
    return float(value)


def _penalty(value: Any) -> float:
    return _number(value, 0.001, 1000)


def _probability(value: Any) -> float:
    return _number(value, 0, 1)


def _token_ids(value: Any) -> list[int]:
    """Read one token id, or a list of them, as a list."""
    ids = value if isinstance(value, list) else [value]
    return [_non_negative_int(token) for token in ids]


def _token_sequences(value: Any) -> list[list[int]]:
    return [_token_ids(sequence) for sequence in value]


def _sequence_biases(value: Any) -> list[Any]:
    """Read pairs of a token sequence and its bias. An empty sequence is left out."""
    pairs = []
    for sequence, bias in value:
        if sequence != []:
            pairs.append([_token_ids(sequence), _number(bias, -math.inf, math.inf)])
    return pairs


def _length_penalty(value: Any) -> list[Any]:
    """Read the length from which EOS becomes likelier, and the factor by which it does."""
    start, factor = value
    return [_non_negative_int(start), _penalty(factor)]


class _Setting(NamedTuple):
    read: Callable[[Any], object]
    """This validates a stored value and returns it, or raises a TypeError or a ValueError."""
    neutral_value: object
    """With this value, the setting does nothing."""


# These settings are applied. Each has a function that validates it, and the value at which it has
# no effect.
_APPLIED_SETTINGS = {
    "sequence_bias": _Setting(_sequence_biases, neutral_value=[]),
    "encoder_repetition_penalty": _Setting(_penalty, neutral_value=1),
    "repetition_penalty": _Setting(_penalty, neutral_value=1),
    "no_repeat_ngram_size": _Setting(_non_negative_int, neutral_value=0),
    "encoder_no_repeat_ngram_size": _Setting(_non_negative_int, neutral_value=0),
    "bad_words_ids": _Setting(_token_sequences, neutral_value=[]),
    "min_length": _Setting(_non_negative_int, neutral_value=0),
    "min_new_tokens": _Setting(_non_negative_int, neutral_value=0),
    "forced_bos_token_id": _Setting(_token_ids, neutral_value=[]),
    "forced_eos_token_id": _Setting(_token_ids, neutral_value=[]),
    "exponential_decay_length_penalty": _Setting(_length_penalty, neutral_value=[]),
    "suppress_tokens": _Setting(_token_ids, neutral_value=[]),
    "begin_suppress_tokens": _Setting(_token_ids, neutral_value=[]),
    "min_p": _Setting(_probability, neutral_value=0),
}
# An encoder-decoder model's text is malformed without these settings, so they always apply to it.
FORMAT_SETTINGS = (
    "min_length",
    "min_new_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
)
# These settings change transformers' text, but are not applied here. Each is listed with the value
# at which it has no effect.
_UNAPPLIED_SETTINGS = {
    "num_beams": 1,
    "guidance_scale": 1,
    "return_timestamps": False,
    "watermarking_config": None,
}


def read_processors(config: Mapping[str, Any], vocab_size: int, name: str) -> dict[str, Any]:
    """Return the validated settings of a generation config that change the logits.

    The keys are transformers' names. `name` is the model's name in error messages.
    """
    settings: dict[str, Any] = {}
    for key, setting in _APPLIED_SETTINGS.items():
        value = config.get(key)
        if value in (None, setting.neutral_value):
            continue
        try:
            settings[key] = setting.read(value)
            _check_sequences_in_vocabulary(key, settings[key], vocab_size)
        except (TypeError, ValueError):
            raise EagleError(
                f"the generation config of {name} has an invalid {key}, {value!r:.80}"
            ) from None
    return settings


def _check_sequences_in_vocabulary(key: str, value: Any, vocab_size: int) -> None:
    """Raise a ValueError if a banned or biased sequence has a token that the model lacks."""
    if key == "bad_words_ids":
        sequences = value
    elif key == "sequence_bias":
        sequences = [sequence for sequence, _ in value]
    else:
        return

    for sequence in sequences:
        if any(token >= vocab_size for token in sequence):
            raise ValueError("A token is outside the vocabulary.")


def warn_of_unapplied(config: Mapping[str, Any], name: str) -> None:
    """Warn if a generation config asks for something, such as beam search, that is not done."""
    unapplied = []
    for key, neutral_value in _UNAPPLIED_SETTINGS.items():
        value = config.get(key)
        if value not in (None, neutral_value):
            unapplied.append(f"{key}={value}")

    if unapplied:
        message = "the generation config of %s has %s, which is not applied here"
        logging.getLogger(__name__).warning(message, name, ", ".join(unapplied))
