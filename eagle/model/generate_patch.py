"""Keep `generate(tokenizer=...)` working with a `Speculator`.

transformers drops that argument when `custom_generate` is given, and then refuses `stop_strings`
for lack of it. The wrapper here changes nothing for any other call of `generate`.
"""

from functools import cache, wraps
from typing import Any

from transformers import GenerationMixin


@cache
def keep_tokenizer_for(kind: type) -> None:
    extract: Any = getattr(GenerationMixin, "_extract_generation_mode_kwargs", None)
    if extract is None:
        return

    @wraps(extract)
    def keeping(self: Any, custom_generate: Any, kwargs: dict[str, Any], *rest: Any) -> Any:
        tokenizer = kwargs.get("tokenizer") if isinstance(custom_generate, kind) else None
        extracted = extract(self, custom_generate, kwargs, *rest)
        return extracted if tokenizer is None else extracted | {"tokenizer": tokenizer}

    setattr(GenerationMixin, extract.__name__, keeping)
