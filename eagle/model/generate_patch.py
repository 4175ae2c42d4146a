"""Keep `generate(tokenizer=...)` working with a `Speculator`.

transformers drops that argument when `custom_generate` is given, and then refuses `stop_strings`
for lack of it. The wrapper here changes nothing for any other call of `generate`, and it is taken
away with the last `Speculator`.
"""

import weakref
from typing import Any

from transformers import GenerationMixin

_NAME = "_extract_generation_mode_kwargs"
_original: Any = getattr(GenerationMixin, _NAME, None)
_speculators: set[int] = set()


def keep_tokenizer_for(speculator: object) -> None:
    if _original:
        _speculators.add(id(speculator))
        setattr(GenerationMixin, _NAME, _keeping)
        weakref.finalize(speculator, _forget, id(speculator))


def _forget(speculator: int) -> None:
    _speculators.discard(speculator)
    if not _speculators:
        setattr(GenerationMixin, _NAME, _original)


def _keeping(model: Any, custom_generate: Any, kwargs: dict[str, Any], *rest: Any) -> Any:
    tokenizer = kwargs.get("tokenizer") if id(custom_generate) in _speculators else None
    extracted = _original(model, custom_generate, kwargs, *rest)
    return extracted if tokenizer is None else extracted | {"tokenizer": tokenizer}
