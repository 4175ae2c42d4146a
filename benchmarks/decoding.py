"""Time speculation against our plain decoding on a CPU, interleaved
(docs/reference/performance.md).

python benchmarks/decoding.py default    # or rows, long, precisions, busy or mechanisms
"""

import argparse
import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from eagle.builder.method import Method
from eagle.core.records import Generation
from eagle.core.tensors import zeros_in_huge_pages
from eagle.core.threads import Cores
from eagle.drafters.lookup import LookupDrafter, LookupDrafting
from eagle.evaluation.analysis.bootstrap import interval, resample
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.evaluation.report.formatting import format_with_interval
from eagle.heads.kind import HeadKind
from eagle.heads.saving import save_head
from eagle.models.loaded import Models
from eagle.nn.checkpoint import Checkpoint
from eagle.nn.hub import locate
from eagle.options import DEFAULT_TARGET, DraftOptions, Precision, SamplingOptions, TargetOptions
from eagle.tree.auto import by_cost
from eagle.tree.auto.calibration import Calibration
from eagle.tree.auto.pacer import Pacer

NEW_TOKENS, CONTEXT = 128, 4000
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
Prompts = Sequence[Sequence[int]]


@dataclass
class Arm:
    method: Method
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext
    engine: Any = None  # If it is set, its prefixes are kept, and only the rounds are timed.

    def run(self, prompts: Prompts, tokens: int = NEW_TOKENS) -> tuple[list[Generation], Totals]:
        requests = [self.method.request(each, max_new_tokens=tokens) for each in prompts]
        with self.setting():
            started = time.perf_counter()
            answers = (self.engine or self.method.new_engine()).generate(requests)
            seconds = time.perf_counter() - started
        totals = pool(Totals.of(each, 0) for each in answers)
        if self.engine:
            seconds = sum(each.round_time for answer in answers for each in answer.rounds)
        count = totals.round_tokens if self.engine else totals.new_tokens
        return answers, Totals(count, seconds, totals.rounds, totals.round_tokens)


def arm(models: Models, temperature: float = 0, **draft: Any) -> Arm:
    return Arm(Method(models, DraftOptions(**draft), SamplingOptions(temperature=temperature)))


def race(title: str, arms: dict[str, Arm], batches: Sequence[Prompts]) -> list[Totals]:
    """Print a row for each arm. The first one is the base, and its totals are returned."""
    names, results = list(arms), {name: list[Any]() for name in arms}
    for each in arms.values():
        each.run(batches[0], 8)
    shuffle = random.Random(0).sample
    for batch in batches:
        for name in shuffle(names, len(names)):
            results[name].append(arms[name].run(batch))
    wanted, base = zip(*results[names[0]], strict=True)
    for name, own in results.items():
        answers, tallies = zip(*own, strict=True)
        pairs = [
            pair for both in zip(answers, wanted, strict=True) for pair in zip(*both, strict=True)
        ]
        same, whole = sum(a.tokens == b.tokens for a, b in pairs), pool(tallies)
        drawn = resample(tallies, base)
        ratio = format_with_interval(
            whole.speedup(pool(base)), interval(drawn[0].speedup(drawn[1]))
        )
        median = statistics.median(a.speedup(b) for a, b in zip(tallies, base, strict=True))
        cells = f"{ratio} {median:.2f} | {same} of {len(pairs)}" if name != names[0] else "|"
        speed = f"{whole.tokens_per_second:.1f} | {whole.tau:.2f}"
        print(f"| {title}{name} | {speed} | {cells} |", flush=True)
    return list(base)


def asked(models: Models, name: str, step: int) -> Prompts:
    questions = read_questions(QuestionOptions(name, question_step=step))
    return [models.target.chat.prompt(each.script.history([])) for each in questions]


def standard(models: Models) -> list[Prompts]:
    return [[prompt] for prompt in asked(models, "mt_bench", 5)]


@contextmanager
def untrained_head(models: Models) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        kind = HeadKind.named("eagle1")
        fields = kind.new_fields(models.target.shape)
        head = kind.cls(kind.parse_config(fields, ""))
        save_head(Path(folder), kind, head, fields, provenance={})
        yield {"drafter": "eagle", "ea_model_path": folder}


def default(models: Models) -> None:
    with untrained_head(models) as useless:
        arms = {"plain": arm(models, drafter="none"), "**the default**": arm(models)}
        race("", arms | {"an untrained head alone": arm(models, 0, **useless)}, standard(models))
    arms = {"plain": arm(models, 1, drafter="none"), "the default": arm(models, 1)}
    race("temperature 1: ", arms, standard(models))


def rows(models: Models) -> None:
    prompts = asked(models, "mt_bench", 5)
    for count, repeats in ((4, 3), (16, 10)):
        batches = [prompts[start : start + count] for start in range(0, len(prompts), count)]
        arms = {"plain": arm(models, drafter="none"), "the default": arm(models)}
        race(f"{count} rows: ", arms, batches * repeats)


def long(models: Models) -> None:
    """Each question follows the same news articles."""
    chat, shape = models.target.chat, models.target.shape
    articles = read_questions(QuestionOptions("spec_bench"))
    news = "\n\n".join(
        [each.turns[0] for each in articles if each.category == "summarization"][:12]
    )
    context = chat.decode(chat.encode(news.replace("Summarize: ", ""))[:CONTEXT])
    texts = (each.turns[0] for each in read_questions(QuestionOptions("mt_bench", question_step=5)))
    batches = [
        [chat.prompt([{"role": "user", "content": f"{context}\n\n{each}"}])] for each in texts
    ]
    arms = {"plain": arm(models, drafter="none"), "the default": arm(models)}
    arms["the default with `--head-window 0`"] = arm(models, head_window=0)
    weights = 2 * sum(
        math.prod(each) for each in Checkpoint(locate(DEFAULT_TARGET)).shapes.values()
    )
    cache = 8 * shape.layers * shape.kv_heads * shape.head_dim * len(batches[0][0])
    memory, reads = zeros_in_huge_pages(weights + cache).view(torch.float32).fill_(1), list[float]()

    def after_reading() -> AbstractContextManager[Any]:
        for _ in range(5):
            started = time.perf_counter()
            memory.sum()
            reads.append(time.perf_counter() - started)
        return nullcontext()

    arms = {name: replace(each, engine=each.method.new_engine()) for name, each in arms.items()}
    arms["plain"].setting = after_reading
    step = 1 / pool(race("", arms, batches)).tokens_per_second
    floors = step / statistics.fmean(reads)
    print(f"\nA plain step takes {floors:.2f} times as long as reading the weights and the cache.")


def precisions(models: Models) -> None:
    kinds: tuple[Precision, ...] = ("none", "int8", "int4")
    for kind in kinds:
        large = Models(TargetOptions(LARGE, device="cpu", quantize=kind))
        arms = {
            "plain": arm(large, drafter="none"),
            "drafted": arm(large, drafter_path=DEFAULT_TARGET),
        }
        race(f"{'unquantized' if kind == 'none' else kind}: ", arms, standard(large))


def busy(models: Models) -> None:
    arms, cores = {}, models.cores
    for name, threads in {"one thread": 1, "two threads": 2, "the default threads": None}.items():
        own = Cores(threads) if threads else cores
        arms[name] = replace(arm(models), setting=partial(patch.object, models, "cores", own))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            race("", arms, standard(models))
        finally:
            neighbour.kill()


def mechanisms(models: Models) -> None:
    """This chooses what to keep, so it takes questions that are in no benchmark."""

    def changed(owner: object, name: str, value: object, **draft: Any) -> Arm:
        return replace(arm(models, **draft), setting=partial(patch.object, owner, name, value))

    def nothing(*_: object, **__: object) -> None:
        pass

    chat, questions = models.target.chat, read_questions(QuestionOptions("demo"))
    first = arm(models).run([chat.prompt(each.script.history([])) for each in questions])[0]
    answers = [chat.decode(each.tokens[:-1]) for each in first]
    pairs = zip(questions, answers, strict=True)
    histories = [each.script.history(texts) for each, text in pairs for texts in ([], [text])]
    batches = [[chat.prompt(each)] for each in histories]
    arms = {
        "the default": arm(models),
        "no lookup": arm(models, drafter="eagle"),
        "recycled tokens too": changed(LookupDrafter, "beside_a_model", lambda self: self),
        "no calibration": changed(Calibration, "learn", nothing),
        "lookup is not always asked": changed(by_cost, "_CHEAP_LEVEL_STEPS", 0),
    }
    race("", arms, batches * 4)
    arms = {"as it is": arm(models, drafter="lookup")}
    arms["no recycled tokens"] = changed(LookupDrafting, "_recycle", nothing, drafter="lookup")
    arms["not always asked"] = changed(by_cost, "_CHEAP_LEVEL_STEPS", 0, drafter="lookup")
    race("lookup alone: ", arms, batches * 2)
    with untrained_head(models) as useless:
        arms = {"as it is": arm(models, 0, **useless)}
        arms["no rests"] = changed(Pacer, "record_round", nothing, **useless)
        race("an untrained head: ", arms, batches * 2)


PARTS = {each.__name__: each for each in (default, rows, long, precisions, busy, mechanisms)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    part = PARTS[parser.parse_args().part]
    print("| | Tokens/s | tau | Speedup over the baseline | Same ids |\n|---|---|---|---|---|")
    part(Models(TargetOptions(device="cpu")))


if __name__ == "__main__":
    main()
