"""Time several ways of decoding in turn, and print the results as a Markdown table.

Each way is an *arm*. All the arms answer one batch of prompts, in a shuffled order, before any arm
starts the next batch. A change in the machine's speed therefore affects them all equally.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from eagle.builder.method import Method
from eagle.evaluation.analysis.bootstrap import interval, resample
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.peers.hf_generate import WARM_UP_TOKENS
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.evaluation.report.formatting import format_with_interval
from eagle.models.loaded import Models
from eagle.options import DraftOptions, SamplingOptions

NEW_TOKENS = 128
LONG_CONTEXT = 4000
LARGE_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_NEWS_ARTICLES = 40

Prompts = Sequence[Sequence[int]]
Batch = TypeVar("Batch")
Outcome = TypeVar("Outcome")


class Result(NamedTuple):
    """One arm's answers to one batch."""

    tokens: list[list[int]]
    """Each answer's ids. This is empty for an engine that does not return them."""
    totals: Totals


Arm = Callable[[Prompts, int], Result]
"""A function that answers a batch of prompts, each with at most the given number of tokens."""
Results = dict[str, list[Result]]
"""Each arm's result for each batch."""


def our_method(models: Models, temperature: float = 0, **draft_options: Any) -> Method:
    return Method(models, DraftOptions(**draft_options), SamplingOptions(temperature=temperature))


def our_arm(models: Models, temperature: float = 0, **draft_options: Any) -> Arm:
    """Return an arm that starts a new engine for each batch, so that no prefix is reused."""
    method = our_method(models, temperature, **draft_options)

    def answer(prompts: Prompts, max_new_tokens: int) -> Result:
        requests = method.requests(prompts, max_new_tokens=max_new_tokens)
        started = time.perf_counter()
        answers = method.new_engine().generate(requests)
        seconds = time.perf_counter() - started

        counts = pool(Totals.of(answer, levels=0) for answer in answers)
        totals = Totals(counts.new_tokens, seconds, counts.rounds, counts.round_tokens)
        return Result([answer.tokens for answer in answers], totals)

    return answer


def standard_prompts(models: Models) -> Prompts:
    """Return the prompts of the standard workload, which is every fifth MT-bench question."""
    questions = read_questions(QuestionOptions("mt_bench", question_step=5))
    return [models.target.chat.prompt(question.script.history([])) for question in questions]


def one_at_a_time(prompts: Prompts) -> list[Prompts]:
    return [[prompt] for prompt in prompts]


def news_tokens(models: Models) -> list[int]:
    """Return the ids of a long text, which joins some of Spec-Bench's news articles."""
    questions = read_questions(QuestionOptions("spec_bench"))
    articles = [question.turns[0] for question in questions if question.category == "summarization"]
    text = "\n\n".join(articles[:_NEWS_ARTICLES]).replace("Summarize: ", "")
    return models.target.chat.encode(text)


def race(
    arms: Mapping[str, Callable[[Batch, int], Outcome]],
    batches: Sequence[Batch],
    max_new_tokens: int = NEW_TOKENS,
) -> dict[str, list[Outcome]]:
    for arm in arms.values():
        arm(batches[0], min(WARM_UP_TOKENS, max_new_tokens))

    results: dict[str, list[Outcome]] = {name: [] for name in arms}
    generator = random.Random(0)
    for batch in batches:
        for name in generator.sample(list(arms), len(arms)):
            results[name].append(arms[name](batch, max_new_tokens))
    return results


def totals_of(results: Sequence[Result]) -> Totals:
    return pool(result.totals for result in results)


def speedup_cell(results: Sequence[Result], base_results: Sequence[Result]) -> str:
    """Return one arm's speedup over another's: pooled, with its 95% interval, and as a median."""
    totals = [result.totals for result in results]
    base_totals = [result.totals for result in base_results]
    resampled, base_resampled = resample(totals, base_totals)
    pooled = format_with_interval(
        pool(totals).speedup(pool(base_totals)), interval(resampled.speedup(base_resampled))
    )
    ratios = [ours.speedup(base) or 0.0 for ours, base in zip(totals, base_totals, strict=True)]
    return f"{pooled} {statistics.median(ratios):.2f}"


def same_ids_cell(results: Sequence[Result], base_results: Sequence[Result]) -> str:
    answers = [tokens for result in results for tokens in result.tokens]
    base_answers = [tokens for result in base_results for tokens in result.tokens]
    same = sum(ours == base for ours, base in zip(answers, base_answers, strict=True))
    return f"{same} of {len(answers)}"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |".replace("|  ", "| "), flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_speedup_header() -> None:
    print_header("", "Tokens/s", "tau", "Speedup over the baseline", "Same ids")


def print_speedups(results: Results, prefix: str = "") -> None:
    """Print a row for each arm, under `print_speedup_header`. The first arm is the baseline."""
    base_results = next(iter(results.values()))
    for name, arm_results in results.items():
        totals = totals_of(arm_results)
        speedup = same_ids = ""
        if arm_results is not base_results:
            speedup = speedup_cell(arm_results, base_results)
            same_ids = same_ids_cell(arm_results, base_results)
        speed = f"{totals.tokens_per_second:.1f}"
        print_row(prefix + name, speed, f"{totals.tau:.2f}", speedup, same_ids)
