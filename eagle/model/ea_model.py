"""`EaModel`, with the arguments and results of upstream EAGLE's (docs/reference/api.md)."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike, fspath
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.api import Model, load
from eagle.core.noise import derive_seed
from eagle.core.records import Generation, Request
from eagle.errors import require, some_of
from eagle.model.prompts import unpadded
from eagle.models.opening import open_target
from eagle.options import DEFAULT_TARGET, SamplingParams, TargetOptions

__all__ = ["EaModel"]

_Output = Tensor | tuple[Tensor, int, int]
_UPSTREAM_DEPTH = 7  # Upstream's from_pretrained defaults to 7, although its scripts use 5.


class EaModel:
    """A target and its head. Make one with `from_pretrained`."""

    def __init__(self, _model: Model) -> None:
        self._model, self._engine = _model, _model.engine()

    @classmethod
    def from_pretrained(
        cls,
        use_eagle3: bool | None = None,
        base_model_path: str | PathLike[str] | None = None,
        ea_model_path: str | PathLike[str] | None = None,
        total_token: int | None = None,
        depth: int | None = None,
        top_k: int | None = None,
        threshold: float | None = None,
        *,
        torch_dtype: torch.dtype | str | None = None,
        dtype: torch.dtype | str | None = None,
        device_map: torch.device | str | None = None,
        low_cpu_mem_usage: bool = True,
        **options: Any,
    ) -> Self:
        """Load a target and a head. Without arguments, these are the default target and its head.

        The head's kind is read from its tensors, so `use_eagle3` has no effect. `threshold` and
        `low_cpu_mem_usage` have no effect either. Further `options` are those of `eagle.load`.
        """
        require(
            use_eagle3 is None or isinstance(use_eagle3, bool),
            "the first argument is use_eagle3, as upstream; give base_model_path by keyword",
        )
        has_levels = depth is not None or options.get("levels") is not None
        if not has_levels and (top_k or total_token) and total_token != -1:
            depth = _UPSTREAM_DEPTH
        # Upstream's examples all pass "auto". The fast decoder runs on one device even then.
        path = fspath(base_model_path or DEFAULT_TARGET)
        spread = device_map in ("balanced", "sequential") or (
            device_map == "auto" and _spreads(path, options.get("backend", "auto"))
        )
        upstream = {
            "base_model_path": path,
            "ea_model_path": ea_model_path,
            "total_token": total_token,
            "depth": depth,
            "top_k": top_k,
            "device_map" if spread else "device": str(device_map or "auto"),
            "dtype": dtype or torch_dtype or "auto",
            "generation_config": "none",  # Upstream takes the raw logits.
        }
        return cls(load(**upstream | options))

    @property
    def tokenizer(self) -> Any:
        return self._model.tokenizer

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    @property
    def device(self) -> torch.device:
        return self._engine.target.device

    def eval(self) -> Self:
        """Do nothing, because the model is always frozen. Upstream's examples call this."""
        return self

    def eagenerate(
        self,
        input_ids: Tensor,
        temperature: float = 0.0,
        top_p: float = 0.0,
        top_k: float = 0.0,
        max_new_tokens: int = 512,
        max_length: int = 2048,
        log: bool = False,
        is_llama3: bool = False,
        **extra: Any,
    ) -> _Output:
        """Return the prompt and the answer [rows, length].

        With `log`, also return the number of new tokens, and the number of rounds minus 1. `extra`
        may hold `seed`, `attention_mask`, `stop` and `stop_token_ids`.
        """
        settings = (temperature, top_p, top_k, max_new_tokens, max_length, is_llama3)
        generations = deque(self._stream(True, input_ids, *settings, **extra), maxlen=1)[0]
        ids = self._joined(input_ids, generations)
        rounds = max(len(generation.rounds) for generation in generations)
        return (ids, ids.shape[1] - input_ids.shape[1], rounds - 1) if log else ids

    def naivegenerate(
        self,
        input_ids: Tensor,
        temperature: float = 0.0,
        top_p: float = 0.0,
        top_k: float = 0.0,
        max_new_tokens: int = 512,
        max_length: int = 2048,
        log: bool = False,
        is_llama3: bool = False,
        **extra: Any,
    ) -> _Output:
        """Return the tokens of `eagenerate` by plain decoding. Each token counts as one step."""
        settings = (temperature, top_p, top_k, max_new_tokens, max_length, is_llama3)
        generations = deque(self._stream(False, input_ids, *settings, **extra), maxlen=1)[0]
        ids = self._joined(input_ids, generations)
        new_tokens = ids.shape[1] - input_ids.shape[1]
        return (ids, new_tokens, new_tokens - 1) if log else ids

    def ea_generate(
        self,
        input_ids: Tensor,
        temperature: float = 0.0,
        top_p: float = 0.0,
        top_k: float = 0.0,
        max_new_tokens: int = 512,
        max_length: int = 2048,
        log: bool = False,
        is_llama3: bool = False,
        **extra: Any,
    ) -> Iterator[Tensor]:
        """Yield the ids so far, after the first token and after each round."""
        settings = (temperature, top_p, top_k, max_new_tokens, max_length, is_llama3)
        steps = self._stream(True, input_ids, *settings, **extra)
        return (self._joined(input_ids, generations) for generations in steps)

    def _stream(
        self,
        speculate: bool,
        input_ids: Tensor,
        temperature: float,
        top_p: float,
        top_k: float,
        max_new_tokens: int,
        max_length: int,
        is_llama3: bool,
        *,
        seed: int | None = None,
        attention_mask: Tensor | None = None,
        stop: str | Sequence[str] = (),
        stop_token_ids: Sequence[int] = (),
        **unknown: Any,
    ) -> Iterator[list[Generation]]:
        require(not unknown, f"unknown arguments: {some_of(unknown)}")
        end_of_turn = self.tokenizer.get_vocab().get("<|eot_id|>") if is_llama3 else None
        sampling = SamplingParams(
            temperature=temperature,
            top_p=top_p or 1.0,  # In upstream, 0 turns top-p off.
            sample_top_k=int(top_k),
            max_new_tokens=max_new_tokens,
            context_length=min(max_length, self._engine.stops.context_length),
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
            stop_token_ids=(*stop_token_ids, *([] if end_of_turn is None else [end_of_turn])),
        )
        # Each call has an engine of its own, so that two open streams do not advance each other.
        engine = replace(self._engine, speculation=self._engine.speculation if speculate else None)
        if seed is None:  # Then torch.manual_seed has the effect that it has in upstream.
            seed = int(torch.randint(2**62, ())) if temperature else 0
        requests = [
            Request(prompt, replace(sampling, seed=derive_seed(seed, row) if row else seed))
            for row, prompt in enumerate(unpadded(input_ids, attention_mask))
        ]
        return engine.stream(requests)

    def _joined(self, input_ids: Tensor, generations: list[Generation]) -> Tensor:
        """Rows that ended sooner are padded on the right."""
        answers = [input_ids.new_tensor(generation.tokens) for generation in generations]
        padding = 0
        if len(answers) > 1:
            padding = self.tokenizer.pad_token_id
            padding = (
                min(self._engine.stops.eos_token_ids, default=0) if padding is None else padding
            )
        return torch.cat([input_ids, pad_sequence(answers, True, padding)], 1)


def _spreads(path: str, backend: str) -> bool:
    """Say whether device_map="auto" should spread this model over several devices."""
    if backend != "auto":
        return backend == "transformers"
    return torch.cuda.device_count() > 1 and open_target(TargetOptions(path)).is_probed
