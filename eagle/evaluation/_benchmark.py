"""Time transformers, our plain decoding and a speculative method, interleaved."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from eagle._options import DraftOptions
from eagle._terminal import peak_memory_gb, progress_bar
from eagle._wiring import Method
from eagle.core._records import Request
from eagle.evaluation._answering import next_request
from eagle.evaluation._dialogue import Dialogue
from eagle.evaluation._environment import environment, resolved_options
from eagle.evaluation._metrics import Tally, pool
from eagle.evaluation._peer import WARM_UP_TOKENS, load_peer, stock_generate
from eagle.evaluation._questions import Question

Result = tuple[list[int], Tally]
Arm = Callable[[Request], Result]


def benchmark(method: Method, questions: Sequence[Question], *, peers: bool) -> dict[str, Any]:
    """Answer each question's first turn with every arm, starting with another arm each time."""
    requests = [next_request(method, Dialogue(question)) for question in questions]
    plain = Method(method.models, DraftOptions(drafter="none"), method.sampling)
    plain.warm_up(requests[0].prompt)
    # The longest prompt is the warm-up, and gives our own peak before the peers take any memory.
    method.engine.generate([max(requests, key=lambda request: len(request.prompt))])
    memory = peak_memory_gb()
    arms = _transformers_arms(method, requests[0].prompt) if peers else {}
    arms["plain"] = partial(_run_ours, plain)
    if method.shape:
        arms["speculative"] = partial(_run_ours, method)

    names = list(arms)
    results: dict[str, list[Result]] = {name: [] for name in names}
    with progress_bar("timing", len(requests) * len(arms), "answer") as bar:
        for number, request in enumerate(requests):
            for offset in range(len(names)):
                name = names[(number + offset) % len(names)]
                results[name].append(arms[name](request))
                bar.update()
    return {
        "questions": len(requests),
        "arms": {name: _summarize(name, results) for name in names},
        "peak_memory_gb": memory,
        "run": {"options": resolved_options(method), **environment(method.models)},
    }


def _summarize(name: str, results: dict[str, list[Result]]) -> dict[str, Any]:
    tallies = {arm: [tally for _, tally in answers] for arm, answers in results.items()}
    whole = pool(tallies[name])
    return {
        "tokens_per_second": whole.tokens_per_second,
        "tau": whole.tau,
        "identical_to_plain": sum(
            ours[0] == plain[0] for ours, plain in zip(results[name], results["plain"], strict=True)
        ),
        "speedup_over": {
            other: {
                "pooled": whole.speedup(pool(theirs)),
                "median": statistics.median(
                    own.speedup(base) or 0.0
                    for own, base in zip(tallies[name], theirs, strict=True)
                ),
            }
            for other, theirs in tallies.items()
            if other != name
        },
    }


def _run_ours(method: Method, request: Request) -> Result:
    started = time.perf_counter()  # timed from outside, as the peers are
    generation = method.engine.generate([request])[0]
    seconds, tally = time.perf_counter() - started, Tally.of(generation, levels=0)
    return generation.tokens, Tally(tally.new_tokens, seconds, tally.rounds, tally.round_tokens)


def _transformers_arms(method: Method, prompt: list[int]) -> dict[str, Arm]:
    """Stock `generate` in our own type and in each half type: the fastest varies by machine."""
    placement, arms = method.models.placement, {}
    for dtype in dict.fromkeys([placement.dtype, torch.float16, torch.bfloat16]):
        model = load_peer(method.models.target, placement.device, dtype)
        arm: Arm = partial(_run_transformers, model, method)
        arm(Request(prompt, WARM_UP_TOKENS))
        arms[f"transformers {str(dtype).removeprefix('torch.')}"] = arm
    return arms


def _run_transformers(model: Any, method: Method, request: Request) -> Result:
    tokens, seconds = stock_generate(model, method, request)
    steps = len(tokens) - 1
    return tokens, Tally(len(tokens), seconds, steps, steps)
