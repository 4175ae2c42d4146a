"""Find llama.cpp's fastest speculation, by changing one of its settings at a time."""

import logging
from functools import cache
from pathlib import Path

from eagle.builder.method import Method
from eagle.evaluation.peers.llama_server import LlamaCheckout

# These prompts are in no benchmark.
_PROMPTS = (
    "Explain to a new cook why onions turn sweet when they are fried slowly.",
    "Write a Python function that merges two sorted lists, with a short docstring.",
    "A tank holds 240 litres and leaks 8 litres an hour. When is it a third full? Show the steps.",
)
_TOKENS, _CONTEXT = 48, 512
# The first value of each setting is where the search starts.
_WITH_A_MODEL: dict[str, tuple[object, ...]] = {
    "--spec-draft-n-max": (3, 2, 6),
    "--model-draft": ("q8_0", "q4_0"),
    "--spec-draft-p-min": (0, 0.6),
    "--spec-type": ("draft-simple", "ngram-simple,draft-simple"),
    "--spec-ngram-simple-size-n": (3,),
    "--spec-ngram-simple-size-m": (6,),
}
_WITHOUT: dict[str, tuple[object, ...]] = {
    "--spec-type": ("ngram-simple",),
    "--spec-ngram-simple-size-m": (4, 2, 8),
    "--spec-ngram-simple-size-n": (3, 2),
}


def fastest_speculation(checkout: LlamaCheckout, model: Path, method: Method) -> list[object]:
    """Return the server's flags. It gets the draft model of `method`, or else uses n-grams."""
    chat, draft = method.models.target.chat, method.draft_model
    prompts = [chat.prompt([{"role": "user", "content": text}]).tokens for text in _PROMPTS]
    choices = _WITH_A_MODEL if draft else _WITHOUT

    def flags(values: tuple[object, ...]) -> list[object]:
        settings = dict(zip(choices, values, strict=True))
        if draft:
            settings["--model-draft"] = checkout.gguf(draft.folder, str(settings["--model-draft"]))
        return [part for pair in settings.items() for part in pair]

    @cache
    def seconds_per_token(values: tuple[object, ...]) -> float:
        with checkout.serve(model, _CONTEXT, *flags(values)) as server:
            timings = [server.complete(prompt, _TOKENS)["timings"] for prompt in prompts]
        seconds = sum(each["predicted_ms"] for each in timings) / 1000
        tokens = sum(each["predicted_n"] for each in timings)
        logging.getLogger(__name__).info(
            "llama.cpp with %s: %.1f tokens/s", values, tokens / seconds
        )
        return seconds / tokens

    best = tuple(values[0] for values in choices.values())
    for place, values in enumerate(choices.values()):
        trials = [(*best[:place], value, *best[place + 1 :]) for value in values]
        best = min(trials, key=seconds_per_token)
    return flags(best)
