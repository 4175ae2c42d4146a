"""Run transformers' `generate` with the same sampling and stops, to compare its speed with ours."""

import importlib.util
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from eagle.backends.devices import hardware_of
from eagle.builder.method import Method
from eagle.core.records import Generation, Request
from eagle.errors import EagleError, require, some_of
from eagle.evaluation.questions.dialogue import Dialogue
from eagle.evaluation.run.answering import next_request
from eagle.evaluation.run.runner import Run
from eagle.evaluation.run.writer import Line
from eagle.models.answer_reading import answer_text
from eagle.models.hf.vision import on_device_of
from eagle.models.target import Target
from eagle.options import SamplingParams, flag
from eagle.text.token_prompt import TokenPrompt
from eagle.utils.progress import stage

WARM_UP_TOKENS = 8
_UNSUPPORTED_OPTIONS = ("presence_penalty", "frequency_penalty", "bad_words", "json_schema")
# These options mean nothing to transformers, so the answer file of its run records them as None.
_OPTIONS_OF_OUR_ENGINE = (
    "tree",
    "schedule",
    "confidence_threshold",
    "greedy_draft",
    "accept",
    "kernels",
)


def load_peer(target: Target, device: torch.device, dtype: torch.dtype) -> Any:
    """Load a target as a stock transformers model, without its checkpoint's generation config."""
    with stage(f"loading {target.name} into transformers"):
        model = target.load_hf_model(device, dtype)
    # `hf_generate` passes the same logits processors that our engine applies. The generation config
    # is emptied so that it cannot add any others.
    model.generation_config = transformers.GenerationConfig()
    return model


def hf_generate(
    model: Any, method: Method, request: Request, **extra_arguments: Any
) -> tuple[list[int], float]:
    """Answer a request with transformers, and return the new tokens and the seconds taken.

    `method` sets the sampling and the stops. `extra_arguments` are passed to `generate`.
    """
    prompt = torch.tensor([request.prompt], device=model.device)
    arguments = {
        "attention_mask": torch.ones_like(prompt),
        "pad_token_id": 0,
        **_processor_arguments(method, request.sampling),
        **_sampler_arguments(method),
        **_stop_arguments(method, request),
        **extra_arguments,
    }
    # `generate` draws from torch's global generators, so their states are restored afterwards.
    with torch.random.fork_rng(hardware_of(model.device).rng_devices):
        torch.manual_seed(request.sampling.seed)
        started = time.perf_counter()
        if request.images:  # Reading and processing the images is part of the answer's time.
            arguments |= _image_arguments(model, method, request)
        output = model.generate(**{"input_ids": prompt} | arguments)
    new_tokens = output[0, prompt.shape[1] :].tolist()
    return new_tokens, time.perf_counter() - started


def _sampler_arguments(method: Method) -> dict[str, Any]:
    sampler = method.sampler
    if sampler.is_greedy:
        return {"do_sample": False}
    return {
        "do_sample": True,
        "temperature": sampler.temperature,
        "top_p": sampler.top_p,
        "top_k": sampler.top_k,
        "min_p": sampler.min_p or None,
    }


def _stop_arguments(method: Method, request: Request) -> dict[str, Any]:
    """Return the arguments with which `generate` stops where our engine would."""
    stops = method.models.stops
    turn_end_ids = stops.with_turn_ends(request).turn_end_ids
    stop_ids = {*stops.eos_token_ids, *turn_end_ids, *request.sampling.stop_token_ids}
    # An empty answer has room for `max_new_tokens` tokens, or for fewer if the context ends first.
    empty_answer = Generation(request)
    arguments: dict[str, Any] = {
        "max_new_tokens": stops.room(empty_answer),
        "eos_token_id": sorted(stop_ids) or None,
    }
    if request.sampling.stop:
        arguments["stop_strings"] = request.sampling.stop
        arguments["tokenizer"] = method.models.target.chat.tokenizer
    return arguments


def _processor_arguments(method: Method, sampling: SamplingParams) -> dict[str, Any]:
    """Return the arguments with which `generate` applies the same logits processors as we do."""
    unsupported = [flag(name) for name in _UNSUPPORTED_OPTIONS if getattr(sampling, name)]
    require(
        not unsupported,
        f"transformers' generate has no {some_of(unsupported)}; drop that, or the peers",
    )

    # These settings come from the checkpoint's generation config.
    arguments = dict(method.processors.settings)
    arguments.pop("min_p", None)  # `_sampler_arguments` already passes `min_p`.

    # For these three arguments, the request's values are appended to the checkpoint's values.
    additions: dict[str, Sequence[object]] = {
        "suppress_tokens": sampling.suppress_token_ids,
        "sequence_bias": [[[token], bias] for token, bias in sampling.logit_bias],
        "bad_words_ids": [list(word) for word in sampling.bad_words_ids],
    }
    for name, values in additions.items():
        arguments[name] = [*arguments.get(name, ()), *values] or None

    arguments["repetition_penalty"] = sampling.repetition_penalty
    arguments["no_repeat_ngram_size"] = sampling.no_repeat_ngram_size
    arguments["min_new_tokens"] = sampling.min_new_tokens or None
    return arguments


class _StepCounter:
    """A streamer for `generate` that notes how many tokens each step emits."""

    def __init__(self) -> None:
        self._lengths: list[int] = []

    def put(self, tokens: Tensor) -> None:
        self._lengths.append(tokens.numel())

    def end(self) -> None: ...

    @property
    def accept_lengths(self) -> list[int]:
        return self._lengths[1:]  # The first call of `put` delivers the prompt.


@dataclass(frozen=True)
class AssistedRun(Run):
    """A run of transformers' assisted generation, with the target and draft model of `method`.

    It answers one conversation at a time. Its answer file has only the fields that Spec-Bench
    writes, and lacks our detailed log of rounds. That is because transformers does the prefill and
    the first round in one step.
    """

    loaded_models: dict[str, Any] = field(default_factory=dict)
    """The transformers models by name. Runs that share this dictionary load each model once."""

    def settings(self) -> dict[str, Any]:
        return {
            **super().settings(),
            **dict.fromkeys(_OPTIONS_OF_OUR_ENGINE),
            "backend": "transformers",
            "drafter": "assisted generation",
            "lossy": False,
            "batch_size": 1,
            # Without scikit-learn, transformers never adapts its confidence threshold.
            "scikit_learn": importlib.util.find_spec("sklearn") is not None,
        }

    def warm_up(self, prompt: TokenPrompt) -> None:
        self._generate(self.method.request(prompt, max_new_tokens=WARM_UP_TOKENS))

    def answer_dialogues(
        self, dialogues: list[Dialogue], on_step: Callable[[], object]
    ) -> list[Line]:
        return [self._answer_dialogue(dialogue, on_step) for dialogue in dialogues]

    def _answer_dialogue(self, dialogue: Dialogue, on_step: Callable[[], object]) -> Line:
        models = self.method.models
        wall_times = []
        lengths_per_turn = []
        while not dialogue.is_over:
            try:
                request = next_request(self.method, dialogue)
            except EagleError as error:
                dialogue.failed = str(error)
                break
            tokens, seconds, accept_lengths = self._generate(request)
            wall_times.append(seconds)
            lengths_per_turn.append(accept_lengths)

            # Apply our engine's stop conditions to the tokens, so that the text ends at the same
            # place in both engines.
            answer = Generation(request)
            models.stops.append(answer, tokens)
            dialogue.texts.append(answer_text(models.target.chat, answer).strip())
            on_step()

        return {
            "index": dialogue.index,
            "turns": dialogue.texts,
            "new_tokens": [sum(lengths) for lengths in lengths_per_turn],
            "wall_time": wall_times,
            "decoding_steps": [len(lengths) for lengths in lengths_per_turn],
            "accept_lengths": [length for lengths in lengths_per_turn for length in lengths],
            "failed": dialogue.failed,
        }

    def _generate(self, request: Request) -> tuple[list[int], float, list[int]]:
        """Return an answer's tokens, the seconds that it took, and each step's accept length."""
        draft_model = self.method.draft_model
        assert draft_model is not None
        model = self._loaded(self.method.models.target)
        assistant = self._loaded(draft_model)

        counter = _StepCounter()
        tokens, seconds = hf_generate(
            model, self.method, request, assistant_model=assistant, streamer=counter
        )
        return tokens, seconds, counter.accept_lengths

    def _loaded(self, target: Target) -> Any:
        if target.name not in self.loaded_models:
            placement = self.method.models.placement
            self.loaded_models[target.name] = load_peer(target, placement.device, placement.dtype)
        return self.loaded_models[target.name]


def _image_arguments(model: Any, method: Method, request: Request) -> dict[str, Any]:
    """Return the arguments with which `generate` sees a request's images."""
    processor = method.models.target.image_processor
    assert processor is not None
    return on_device_of(model, processor.model_inputs(request.token_prompt))
