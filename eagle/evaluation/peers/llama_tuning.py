"""Find llama.cpp's fastest settings for speculation, so that it is compared at its best.

The search goes through the settings once. It tries every value of one setting while the others stay
fixed, keeps the fastest, and moves on to the next setting.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from eagle.builder.method import Method
from eagle.evaluation.peers.llama_server import LlamaCheckout, as_flags
from eagle.utils.progress import progress_bar

# These prompts are in no benchmark, so the settings are not fitted to the questions that are timed.
_PROMPTS = (
    "Explain to a new cook why onions turn sweet when they are fried slowly.",
    "Write a Python function that merges two sorted lists, with a short docstring.",
    "A tank holds 240 litres and leaks 8 litres an hour. When is it a third full? Show the steps.",
)
TUNING_TOKENS = 48  # Each of those prompts is answered with this many tokens.
_CONTEXT = 512
# These are the values to try for each of the server's flags. The search starts at the first values.
_CHOICES_WITH_DRAFT_MODEL: dict[str, tuple[object, ...]] = {
    "--spec-draft-n-max": (3, 2, 6),
    "--model-draft": ("q8_0", "q4_0"),
    "--spec-draft-p-min": (0, 0.6),
    "--spec-type": ("draft-simple", "ngram-simple,draft-simple"),
    "--spec-ngram-simple-size-n": (3,),
    "--spec-ngram-simple-size-m": (6,),
}
_CHOICES_WITH_NGRAMS: dict[str, tuple[object, ...]] = {
    "--spec-type": ("ngram-simple",),
    "--spec-ngram-simple-size-m": (4, 2, 8),
    "--spec-ngram-simple-size-n": (3, 2),
}

Settings = dict[str, object]

_log = logging.getLogger(__name__)


def fastest_speculation(
    checkout: LlamaCheckout, model: Path, method: Method, other_flags: Sequence[object] = ()
) -> list[object]:
    """Return the flags with which llama-server speculates fastest on the GGUF file `model`.

    The server drafts with the draft model of `method` if there is one, and otherwise with n-grams.
    It always gets `other_flags`, and so the result includes them.
    """
    prompts = tuning_prompts(method)
    draft_model = method.draft_model
    choices = _CHOICES_WITH_DRAFT_MODEL if draft_model else _CHOICES_WITH_NGRAMS

    def flags_of(settings: Settings) -> list[object]:
        # In `settings`, --model-draft is a GGUF type such as q8_0, but the server needs the path of
        # a file of that type.
        if draft_model:
            draft_file = checkout.gguf(draft_model.folder, str(settings["--model-draft"]))
            settings = settings | {"--model-draft": draft_file}
        return [*other_flags, *as_flags(settings)]

    def speed_of(settings: Settings) -> float:
        return _tokens_per_second(checkout, model, flags_of(settings), prompts)

    return flags_of(fastest_settings(choices, speed_of))


def tuning_prompts(method: Method) -> list[list[int]]:
    """Return the ids of the prompts on which a peer's settings are tried."""
    chat = method.models.target.chat
    return [chat.prompt([{"role": "user", "content": text}]).tokens for text in _PROMPTS]


def fastest_settings(
    choices: Mapping[str, Sequence[object]], speed_of: Callable[[Settings], float]
) -> Settings:
    """Return the fastest value of each setting. The search starts at its first choice."""
    best = {name: values[0] for name, values in choices.items()}
    alternatives = [(name, value) for name, values in choices.items() for value in values[1:]]
    with progress_bar("tuning the peer", 1 + len(alternatives), "setting") as bar:
        best_speed = speed_of(best)
        _log_speed(best, best_speed)
        bar.update()
        for name, value in alternatives:
            candidate = best | {name: value}
            speed = speed_of(candidate)
            _log_speed(candidate, speed)
            if speed > best_speed:
                best = candidate
                best_speed = speed
            bar.update()
    return best


def _tokens_per_second(
    checkout: LlamaCheckout, model: Path, flags: Sequence[object], prompts: Sequence[list[int]]
) -> float:
    """Start llama-server with `flags`, and return the decoding speed that it reports."""
    with checkout.serve(model, _CONTEXT, *flags) as server:
        timings = [server.complete(prompt, TUNING_TOKENS)["timings"] for prompt in prompts]
    seconds = sum(timing["predicted_ms"] for timing in timings) / 1000
    tokens = sum(timing["predicted_n"] for timing in timings)
    return tokens / seconds


def _log_speed(settings: Settings, tokens_per_second: float) -> None:
    written = " ".join(map(str, as_flags(settings)))
    _log.info("the peer with %s: %.1f tokens/s", written, tokens_per_second)
