"""What a decoding loop must know of transformers' private parts, to serve as `custom_generate`.

`model.generate(..., custom_generate=loop)` prepares the inputs, the logits processors and the
stopping criteria, and then calls `loop` with them. `eagle.model.speculator.Speculator` is such a
loop.
"""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import GenerationMixin

from eagle.models.hf.private import private

# `generate` prepares these keywords for its own loop. Another loop may ignore them.
_PREPARED_KEYWORDS = {"position_ids", "logits_to_keep", "use_cache", "cache_position", "tokenizer"}
_CACHE_KEYWORDS = {"cache", "past_key_values", "cache_params"}

# This method of transformers picks out the keywords of `generate` that go to the decoding loop.
_original_extraction = private(GenerationMixin, "_extract_generation_mode_kwargs")
_loop_ids: set[int] = set()  # The `id` of each live loop that was given to `keep_tokenizer_for`.


def pad_token_of(generation_config: Any) -> Tensor | None:
    """Return the token with which `generate` pads the rows that have finished, if it has one."""
    return private(generation_config, "_pad_token_tensor")


def callers_keywords(model_kwargs: Mapping[str, Any]) -> set[str]:
    """Return the names of the `model_kwargs` that the user passed to `generate`.

    The result is meant for an error message, so a cache that the user passed appears as a phrase
    and not as its keyword. The arguments that `generate` added by itself are left out.
    """
    names = set()
    for name, value in model_kwargs.items():
        if name in _CACHE_KEYWORDS:
            if getattr(value, "_is_user_defined", False):
                names.add("a cache of yours")
        elif value is not None and name not in _PREPARED_KEYWORDS:
            names.add(name)
    return names


def keep_tokenizer_for(loop: object) -> None:
    """Keep `generate(tokenizer=..., custom_generate=loop)` working for as long as `loop` lives.

    transformers drops `tokenizer` when `custom_generate` is given, and then refuses `stop_strings`
    because it has no tokenizer. So this function wraps the method that drops it. The wrapper
    changes nothing for any other call of `generate`. It is removed when the last loop that needs it
    is garbage-collected.
    """
    _loop_ids.add(id(loop))
    GenerationMixin._extract_generation_mode_kwargs = _extract_and_keep_tokenizer
    weakref.finalize(loop, _forget_loop, id(loop))


def _forget_loop(loop_id: int) -> None:
    _loop_ids.discard(loop_id)
    if not _loop_ids:
        GenerationMixin._extract_generation_mode_kwargs = _original_extraction


def _extract_and_keep_tokenizer(
    model: Any, custom_generate: Any, kwargs: dict[str, Any], *other_arguments: Any
) -> Any:
    """Wrap transformers' `_extract_generation_mode_kwargs`, which picks a loop's keywords.

    The original drops `tokenizer` for a custom loop, although `stop_strings` need it. It is put
    back if the loop was given to `keep_tokenizer_for`.
    """
    tokenizer = kwargs.get("tokenizer")  # The original method removes it from `kwargs`.
    extracted = _original_extraction(model, custom_generate, kwargs, *other_arguments)
    if tokenizer is not None and id(custom_generate) in _loop_ids:
        return extracted | {"tokenizer": tokenizer}
    return extracted
