"""Time speculation against our own plain decoding on a CPU, interleaved.

    python benchmarks/decoding.py default    # or rows, long, large, busy or mechanisms

docs/reference/performance.md describes each part, and holds its results.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from racing import (
    LARGE_TARGET,
    LONG_CONTEXT,
    NEW_TOKENS,
    Arm,
    Prompts,
    Result,
    news_tokens,
    one_at_a_time,
    our_arm,
    our_method,
    print_speedup_header,
    print_speedups,
    race,
    standard_prompts,
)

from eagle.core.threads import Cores
from eagle.drafters.lookup import LookupDrafter, LookupDrafting
from eagle.evaluation.analysis.metrics import Totals
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.heads.kind import HeadKind
from eagle.heads.saving import save_head
from eagle.models.loaded import Models
from eagle.options import DEFAULT_TARGET, TargetOptions
from eagle.tree.auto import by_cost
from eagle.tree.auto.calibration import Calibration
from eagle.tree.auto.pacer import Pacer


def load(base_model_path: str = DEFAULT_TARGET, **options: Any) -> Models:
    return Models(TargetOptions(base_model_path, device="cpu", **options))


def plain_and_default(models: Models, temperature: float = 0) -> dict[str, Arm]:
    return {
        "plain": our_arm(models, temperature, drafter="none"),
        "the default": our_arm(models, temperature),
    }


def with_patch(arm: Arm, owner: object, attribute: str, value: object) -> Arm:
    """Return an arm that runs with an attribute of `owner` replaced."""

    def answer(prompts: Prompts, max_new_tokens: int) -> Result:
        with patch.object(owner, attribute, value):
            return arm(prompts, max_new_tokens)

    return answer


@contextmanager
def untrained_head(models: Models) -> Iterator[dict[str, Any]]:
    """Write a head with random weights, and yield the options that draft with it alone."""
    with tempfile.TemporaryDirectory() as folder:
        kind = HeadKind.named("eagle1")
        fields = kind.new_fields(models.target.shape)
        head = kind.cls(kind.parse_config(fields, "the untrained head"))
        save_head(Path(folder), kind, head, fields, provenance={})
        yield {"drafter": "eagle", "ea_model_path": folder}


def default() -> None:
    models = load()
    batches = one_at_a_time(standard_prompts(models))
    with untrained_head(models) as useless_drafter:
        arms = plain_and_default(models)
        arms["an untrained head alone"] = our_arm(models, **useless_drafter)
        print_speedups(race(arms, batches))
    print_speedups(race(plain_and_default(models, temperature=1), batches), "temperature 1: ")
    print_speedups(race(plain_and_default(load(quantize="int8")), batches), "int8: ")


def rows() -> None:
    models = load()
    prompts = standard_prompts(models)
    for batch_size, repeats in ((4, 3), (16, 10)):
        starts = range(0, len(prompts), batch_size)
        batches = [prompts[start : start + batch_size] for start in starts]
        print_speedups(race(plain_and_default(models), batches * repeats), f"{batch_size} rows: ")


def rounds_only_arm(models: Models, **draft_options: Any) -> Arm:
    """Return an arm that times only its rounds. It keeps its engine, which reuses the context."""
    method = our_method(models, **draft_options)
    engine = method.new_engine()

    def answer(prompts: Prompts, max_new_tokens: int) -> Result:
        (generation,) = engine.generate(method.requests(prompts, max_new_tokens=max_new_tokens))
        tokens = sum(round_.accept_length for round_ in generation.rounds)
        seconds = sum(round_.round_time for round_ in generation.rounds)
        return Result([generation.tokens], Totals(tokens, seconds, len(generation.rounds), tokens))

    return answer


def long() -> None:
    """Put the same news articles before each question."""
    models = load()
    chat = models.target.chat
    context = chat.decode(news_tokens(models)[:LONG_CONTEXT])
    prompts = []
    for question in read_questions(QuestionOptions("mt_bench", question_step=5)):
        message = {"role": "user", "content": f"{context}\n\n{question.turns[0]}"}
        prompts.append(chat.prompt([message]))

    narrow_models = load(cache_dtype="bfloat16")
    arms = {
        "plain": rounds_only_arm(models, drafter="none"),
        "the default": rounds_only_arm(models),
        "the default with `--head-window 0`": rounds_only_arm(models, head_window=0),
        "plain with `--cache-dtype bfloat16`": rounds_only_arm(narrow_models, drafter="none"),
        "the default with `--cache-dtype bfloat16`": rounds_only_arm(narrow_models),
    }
    print_speedups(race(arms, one_at_a_time(prompts)))


def large() -> None:
    models = load(LARGE_TARGET)
    arms = {
        "plain": our_arm(models, drafter="none"),
        "drafted": our_arm(models, drafter_path=DEFAULT_TARGET),
    }
    print_speedups(race(arms, one_at_a_time(standard_prompts(models))))


def busy() -> None:
    models = load()
    arms = {
        "one thread": with_patch(our_arm(models), models, "cores", Cores(1)),
        "two threads": with_patch(our_arm(models), models, "cores", Cores(2)),
        "the default threads": our_arm(models),
    }
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            print_speedups(race(arms, one_at_a_time(standard_prompts(models))))
        finally:
            neighbour.kill()


def demo_prompts(models: Models) -> Prompts:
    """Return the prompts of both turns of each demo question. They are in no benchmark."""
    chat = models.target.chat
    scripts = [question.script for question in read_questions(QuestionOptions("demo"))]
    first_prompts = [chat.prompt(script.history([])) for script in scripts]
    first_answers = our_arm(models)(first_prompts, NEW_TOKENS).tokens

    prompts = []
    for script, first_prompt, answer in zip(scripts, first_prompts, first_answers, strict=True):
        second_prompt = chat.prompt(script.history([chat.decode(answer[:-1])]))
        prompts += [first_prompt, second_prompt]
    return prompts


def do_nothing(*_: object, **__: object) -> None:
    pass


def mechanisms() -> None:
    """Turn off one mechanism of the automatic tree at a time."""
    models = load()
    batches = one_at_a_time(demo_prompts(models))
    arms = {
        "the default": our_arm(models),
        "no lookup": our_arm(models, drafter="eagle"),
        "recycled tokens too": with_patch(
            our_arm(models), LookupDrafter, "beside_a_model", lambda drafter: drafter
        ),
        "no calibration": with_patch(our_arm(models), Calibration, "learn", do_nothing),
        "lookup is not always asked": with_patch(our_arm(models), by_cost, "_CHEAP_LEVEL_STEPS", 0),
    }
    print_speedups(race(arms, batches * 4))

    lookup = partial(our_arm, models, drafter="lookup")
    arms = {
        "as it is": lookup(),
        "no recycled tokens": with_patch(lookup(), LookupDrafting, "_recycle", do_nothing),
        "not always asked": with_patch(lookup(), by_cost, "_CHEAP_LEVEL_STEPS", 0),
    }
    print_speedups(race(arms, batches * 2), "lookup alone: ")

    with untrained_head(models) as useless_drafter:
        useless = partial(our_arm, models, **useless_drafter)
        arms = {
            "as it is": useless(),
            "no rests": with_patch(useless(), Pacer, "record_round", do_nothing),
        }
        print_speedups(race(arms, batches * 2), "an untrained head: ")


PARTS = {part.__name__: part for part in (default, rows, long, large, busy, mechanisms)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    part = PARTS[parser.parse_args().part]
    print_speedup_header()
    part()


if __name__ == "__main__":
    main()
