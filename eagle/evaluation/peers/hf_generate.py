"""Run transformers' `generate`, to compare its speed with this engine's."""

import importlib.util
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from eagle.builder.method import Method
from eagle.core.records import Generation, Request
from eagle.errors import EagleError, require, some_of
from eagle.evaluation.questions.dialogue import Dialogue
from eagle.evaluation.run.answering import next_request
from eagle.evaluation.run.runner import Run
from eagle.evaluation.run.writer import Line
from eagle.models.answer_reading import answer_text
from eagle.models.target import Target
from eagle.options import SamplingParams, flag

WARM_UP_TOKENS = 8


class _Steps:
    """A streamer that receives the prompt first, and then the tokens of each step."""

    def __init__(self) -> None:
        self.lengths: list[int] = []

    def put(self, tokens: Tensor) -> None:
        self.lengths.append(tokens.numel())

    def end(self) -> None: ...


def load_peer(target: Target, device: torch.device, dtype: torch.dtype) -> Any:
    model = target.load_hf_model(device, dtype)
    # Each call names the processors that our own method applies.
    model.generation_config = transformers.GenerationConfig()
    return model


def hf_generate(
    model: Any, method: Method, request: Request, **extra: Any
) -> tuple[list[int], float]:
    """Return the new tokens and the seconds taken, with the sampling and stops of `method`."""
    prompt, sampler = torch.tensor([request.prompt], device=model.device), method.sampler
    if not sampler.is_greedy:
        extra |= {
            "temperature": sampler.temperature,
            "top_p": sampler.top_p,
            "top_k": sampler.top_k,
            "min_p": sampler.min_p or None,
        }
    sampling, stops = request.sampling, method.models.stops
    turn_ends = stops.with_turn_ends(request).turn_end_ids
    if sampling.stop:
        extra |= {
            "stop_strings": sampling.stop,
            "tokenizer": method.models.target.chat.tokenizer,
        }
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(sampling.seed)
        started = time.perf_counter()
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=stops.room(Generation(request)),
            do_sample=not sampler.is_greedy,
            eos_token_id=sorted({*stops.eos_token_ids, *turn_ends, *sampling.stop_token_ids})
            or None,
            pad_token_id=0,
            **_processors(method, sampling) | extra,
        )
    return output[0, prompt.shape[1] :].tolist(), time.perf_counter() - started


def _processors(method: Method, sampling: SamplingParams) -> dict[str, Any]:
    """Return the arguments with which `generate` applies the processors of `sampling`."""
    ours_alone = ("presence_penalty", "frequency_penalty", "bad_words", "json_schema")
    given = [flag(name) for name in ours_alone if getattr(sampling, name)]
    require(not given, f"transformers' generate has no {some_of(given)}; drop that, or the peers")
    settings = dict(method.processors.own)
    settings.pop("min_p", None)
    added: dict[str, Sequence[object]] = {
        "suppress_tokens": sampling.suppress_token_ids,
        "sequence_bias": [[[token], bias] for token, bias in sampling.logit_bias],
        "bad_words_ids": list(map(list, sampling.bad_words_ids)),
    }
    return settings | {
        **{name: [*settings.get(name, ()), *values] or None for name, values in added.items()},
        "repetition_penalty": sampling.repetition_penalty,
        "no_repeat_ngram_size": sampling.no_repeat_ngram_size,
        "min_new_tokens": sampling.min_new_tokens or None,
    }


@dataclass(frozen=True)
class AssistedRun(Run):
    """Runs transformers' assisted generation on the two models of `method`, one row at a time.

    Its lines have only Spec-Bench's fields, because its prefill and first round are one step.
    """

    # Such runs share these transformers models.
    loaded: dict[str, Any] = field(default_factory=dict)

    def settings(self) -> dict[str, Any]:
        ours = ("tree", "schedule", "confidence_threshold", "greedy_draft", "accept", "kernels")
        return (
            super().settings()
            | dict.fromkeys(ours)
            | {
                "backend": "transformers",
                "drafter": "assisted generation",
                "lossy": False,
                "batch_size": 1,
                # Without scikit-learn, transformers never adapts its confidence threshold.
                "scikit_learn": importlib.util.find_spec("sklearn") is not None,
            }
        )

    def warm_up(self, prompt: Sequence[int]) -> None:
        self._generate(self.method.request(prompt, max_new_tokens=WARM_UP_TOKENS))

    def choices(self, dialogues: list[Dialogue], tick: Callable[[], object]) -> list[Line]:
        return [self._choice(dialogue, tick) for dialogue in dialogues]

    def _choice(self, dialogue: Dialogue, tick: Callable[[], object]) -> Line:
        stops, times, rounds = self.method.models.stops, [], []
        while not dialogue.is_over:
            try:
                request = next_request(self.method, dialogue)
            except EagleError as error:
                dialogue.failed = str(error)
                break
            tokens, seconds, lengths = self._generate(request)
            answer = Generation(request)
            stops.append(answer, tokens)
            dialogue.texts.append(answer_text(self.method.models.target.chat, answer).strip())
            times.append(seconds)
            rounds.append(lengths)
            tick()
        return {
            "index": dialogue.index,
            "turns": dialogue.texts,
            "new_tokens": list(map(sum, rounds)),
            "wall_time": times,
            "decoding_steps": list(map(len, rounds)),
            "accept_lengths": [length for lengths in rounds for length in lengths],
            "failed": dialogue.failed,
        }

    def _generate(self, request: Request) -> tuple[list[int], float, list[int]]:
        (model, assistant), steps = self._models, _Steps()
        extra = {"assistant_model": assistant, "streamer": steps}
        return *hf_generate(model, self.method, request, **extra), steps.lengths[1:]

    @cached_property
    def _models(self) -> list[Any]:
        models, draft = self.method.models, self.method.draft_model
        assert draft
        for each in (models.target, draft):
            if each.name not in self.loaded:
                self.loaded[each.name] = load_peer(
                    each, models.placement.device, models.placement.dtype
                )
        return [self.loaded[each.name] for each in (models.target, draft)]
