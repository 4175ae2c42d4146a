"""`EaModel`, a replacement for upstream EAGLE's class of that name (see docs/reference/api.md)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike, fspath
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.api import Model, load
from eagle.backends.devices import gpu_count
from eagle.core.noise import derive_seed
from eagle.core.records import Generation, Request
from eagle.engine.engine import Engine
from eagle.errors import require, some_of
from eagle.model.prompts import unpadded
from eagle.models.opening import open_target
from eagle.options import DEFAULT_TARGET, SamplingParams, TargetOptions

__all__ = ["EaModel"]

# The output is the token ids. With `log`, it is (ids, number of new tokens, last round's index).
_Output = Tensor | tuple[Tensor, int, int]
# This is the default `depth` of upstream's `from_pretrained`. Upstream's scripts use 5.
_UPSTREAM_DEPTH = 7
_LLAMA3_END_OF_TURN = "<|eot_id|>"
_SEED_LIMIT = 2**62


class EaModel:
    """A target and its head, behind the interface of upstream EAGLE's class of the same name.

    Code that was written for upstream runs unchanged. Make an instance with `from_pretrained`.

    ```python
    from eagle.model.ea_model import EaModel

    model = EaModel.from_pretrained()
    input_ids = model.tokenizer("The sea is salty because", return_tensors="pt").input_ids
    output_ids = model.eagenerate(input_ids, max_new_tokens=32)
    print(model.tokenizer.decode(output_ids[0]))
    ```

    Like upstream, this class applies none of the checkpoint's logits processors. Unlike upstream,
    an answer never runs past its limit or its EOS token, and `input_ids` may have many rows.
    """

    def __init__(self, _model: Model) -> None:
        self._model = _model
        self._engine = _model.engine()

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

        - `base_model_path` and `ea_model_path` are folders or Hub ids. Give them by keyword.
        - `total_token`, `depth` and `top_k` size a dynamic tree, with upstream's meanings. If only
          `total_token` or `top_k` is given, `depth` is 7, as upstream. Without any size, the tree
          is sized automatically in each round.
        - `dtype`, or `torch_dtype`, is the type to compute in.
        - `device_map` is a device, or `balanced` or `sequential` to spread the model over several.
          `auto` spreads only a model that runs through transformers.
        - `use_eagle3` has no effect, because the kind of head is read from its tensors. `threshold`
          and `low_cpu_mem_usage` have no effect either.
        - Any further `options` have the same meaning as in `eagle.load`.
        """
        require(
            use_eagle3 is None or isinstance(use_eagle3, bool),
            "the first argument is use_eagle3, as upstream; give base_model_path by keyword",
        )
        # A tree with a fixed size but no depth gets upstream's depth. A `total_token` of -1 asks
        # for the automatic tree, which needs none.
        has_levels = depth is not None or options.get("levels") is not None
        if not has_levels and (top_k or total_token) and total_token != -1:
            depth = _UPSTREAM_DEPTH

        path = fspath(base_model_path or DEFAULT_TARGET)
        translated: dict[str, Any] = {
            "base_model_path": path,
            "ea_model_path": ea_model_path,
            "total_token": total_token,
            "depth": depth,
            "top_k": top_k,
            "dtype": dtype or torch_dtype or "auto",
            # Upstream ignores the logits processors in the checkpoint's generation config.
            "generation_config": "none",
        }
        if _spreads_over_devices(device_map, path, options.get("backend", "auto")):
            translated["device_map"] = device_map
        else:
            translated["device"] = str(device_map or "auto")
        return cls(load(**(translated | options)))

    @property
    def tokenizer(self) -> Any:
        """The target's tokenizer, as transformers loads it."""
        return self._model.tokenizer

    def get_tokenizer(self) -> Any:
        """Return the target's tokenizer."""
        return self.tokenizer

    @property
    def device(self) -> torch.device:
        """The device on which the target takes its input."""
        return self._engine.target.device

    def eval(self) -> Self:
        """Return the model unchanged, because it is always frozen. Upstream's code calls this."""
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
        """Continue each row of `input_ids`, and return the prompts with their answers.

        The result is [rows, length], and rows that end sooner are padded on the right. With `log`,
        the result is a tuple of those ids, the number of new tokens, and the number of rounds minus
        one, as upstream's is.

        - `temperature`, `top_p` and `top_k` control the sampling. 0 turns each of them off.
        - `max_new_tokens` limits the answer, and `max_length` the prompt and the answer together.
        - `is_llama3` also ends an answer at Llama 3's `<|eot_id|>`.

        `extra` may hold these keywords, which upstream does not have:

        - `seed` fixes the sampling. By default it is drawn from torch's generator, so
          `torch.manual_seed` works.
        - `attention_mask` is 0 at the padding in a batch of prompts.
        - `stop` and `stop_token_ids` are further strings and tokens that end an answer.
        """
        requests = self._requests(
            input_ids,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            max_new_tokens=max_new_tokens,
            max_length=max_length,
            is_llama3=is_llama3,
            **extra,
        )
        generations = self._new_engine(speculates=True).generate(requests)
        ids = self._append_answers(input_ids, generations)
        if not log:
            return ids
        new_tokens = ids.shape[1] - input_ids.shape[1]
        rounds = max(len(generation.rounds) for generation in generations)
        last_round_index = rounds - 1
        return ids, new_tokens, last_round_index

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
        """Return the same tokens as `eagenerate`, by plain decoding without the head.

        The arguments are the same as for `eagenerate`. With `log`, each new token counts as one
        round.
        """
        requests = self._requests(
            input_ids,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            max_new_tokens=max_new_tokens,
            max_length=max_length,
            is_llama3=is_llama3,
            **extra,
        )
        generations = self._new_engine(speculates=False).generate(requests)
        ids = self._append_answers(input_ids, generations)
        if not log:
            return ids
        new_tokens = ids.shape[1] - input_ids.shape[1]
        last_round_index = new_tokens - 1
        return ids, new_tokens, last_round_index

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
        """Yield the prompts and their answers so far, after the first token and after each round.

        The arguments are the same as for `eagenerate`, but `log` has no effect.
        """
        requests = self._requests(
            input_ids,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            max_new_tokens=max_new_tokens,
            max_length=max_length,
            is_llama3=is_llama3,
            **extra,
        )
        steps = self._new_engine(speculates=True).stream(requests)
        return (self._append_answers(input_ids, generations) for generations in steps)

    def _new_engine(self, *, speculates: bool) -> Engine:
        """Return a new engine for one call, so that interleaved streams do not share requests."""
        speculation = self._engine.speculation if speculates else None
        return replace(self._engine, speculation=speculation)

    def _requests(
        self,
        input_ids: Tensor,
        *,
        temperature: float,
        top_p: float,
        top_k: float,
        max_new_tokens: int,
        max_length: int,
        is_llama3: bool,
        seed: int | None = None,
        attention_mask: Tensor | None = None,
        stop: str | Sequence[str] = (),
        stop_token_ids: Sequence[int] = (),
        **unknown: Any,
    ) -> list[Request]:
        """Turn upstream's arguments into a request for each row of `input_ids`."""
        require(not unknown, f"unknown arguments: {some_of(unknown)}")
        stop_tokens = list(stop_token_ids)
        if is_llama3:
            end_of_turn = self.tokenizer.get_vocab().get(_LLAMA3_END_OF_TURN)
            if end_of_turn is not None:
                stop_tokens.append(end_of_turn)
        sampling = SamplingParams(
            temperature=temperature,
            top_p=top_p if top_p else 1.0,  # In upstream, 0 turns top-p off.
            sample_top_k=int(top_k),
            max_new_tokens=max_new_tokens,
            context_length=min(max_length, self._engine.stops.context_length),
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
            stop_token_ids=tuple(stop_tokens),
        )

        # Drawing the seed from torch's generator makes torch.manual_seed work as it does upstream.
        if seed is None:
            seed = int(torch.randint(_SEED_LIMIT, ())) if temperature else 0
        requests = []
        for row, prompt in enumerate(unpadded(input_ids, attention_mask)):
            row_seed = seed if row == 0 else derive_seed(seed, row)
            requests.append(Request(prompt, replace(sampling, seed=row_seed)))
        return requests

    def _append_answers(self, input_ids: Tensor, generations: list[Generation]) -> Tensor:
        """Return `input_ids` with each row's answer after it, and shorter answers padded."""
        answers = [input_ids.new_tensor(generation.tokens) for generation in generations]
        # A single row needs no padding token, so this also works for a model without a tokenizer.
        pad_token = self._pad_token() if len(answers) > 1 else 0
        padded = pad_sequence(answers, batch_first=True, padding_value=pad_token)
        return torch.cat([input_ids, padded], 1)

    def _pad_token(self) -> int:
        """Return the tokenizer's padding token, or an EOS token if it has none."""
        if self.tokenizer.pad_token_id is not None:
            return self.tokenizer.pad_token_id
        return min(self._engine.stops.eos_token_ids, default=0)


def _spreads_over_devices(device_map: torch.device | str | None, path: str, backend: str) -> bool:
    """Say whether `device_map` spreads the model at `path`, or only names a device for it.

    Upstream's examples all pass "auto". That value spreads a model only if it runs through
    transformers, because this project's own decoder runs on one device.
    """
    if device_map != "auto":
        return device_map in ("balanced", "sequential")
    if backend != "auto":
        return backend == "transformers"
    # `is_probed` is true of a target that runs through transformers.
    return gpu_count() > 1 and open_target(TargetOptions(path)).is_probed
