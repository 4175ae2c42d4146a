"""Read a long prompt a chunk at a time, so that other answers' rounds can run in between."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagle.core.records import PrefixCache
from eagle.engine.engine import Engine


class ChunkedPrefill:
    """It reads all but the prompt's last chunk. The engine does the rest from `prefix`."""

    @torch.inference_mode()
    def __init__(self, engine: Engine, prompt: Sequence[int], chunk: int) -> None:
        self._engine, self._chunk = engine, chunk
        self._tokens = list(prompt[: (len(prompt) - 1) // chunk * chunk])
        self._cache: Any = engine.target.new_cache(1)
        self._features: list[Tensor] = []
        # A cache that cannot be saved cannot be handed over, so the engine then reads everything.
        self.prefix = None if self._cache.is_shareable else PrefixCache()

    @torch.inference_mode()
    def read_next(self) -> None:
        """After the last chunk, `prefix` is set."""
        if self.prefix:
            return
        engine, start = self._engine, len(self._features) * self._chunk
        taps = engine.speculation.taps if engine.speculation else engine.taps
        tokens = torch.tensor([self._tokens[start:][: self._chunk]], device=engine.target.device)
        with engine.lock:
            output = engine.target.prefill(tokens, [self._chunk], self._cache, taps)
        self._features.append(output.features[0])
        if start + self._chunk == len(self._tokens):
            self.prefix = PrefixCache(self._tokens, torch.cat(self._features), self._cache.save(0))
