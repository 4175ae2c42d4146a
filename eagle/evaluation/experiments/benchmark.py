"""Time a speculative method against our plain decoding, some fixed trees and other engines.

Each way of decoding is an arm of the benchmark. Every arm answers one request before any arm starts
the next, and the arms take turns to go first, so that a change in the machine's speed affects them
all equally. Every arm is timed from outside, with its prefill included.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from eagle.builder.method import Method
from eagle.core.records import Request
from eagle.evaluation.analysis.bootstrap import with_intervals
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.peers.hf_generate import WARM_UP_TOKENS, hf_generate, load_peer
from eagle.evaluation.peers.llama_server import GGUF_TYPES, LlamaCheckout
from eagle.evaluation.peers.llama_tuning import fastest_speculation
from eagle.evaluation.questions.dialogue import Dialogue
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.run.answering import next_request
from eagle.evaluation.run.environment import environment, resolved_options
from eagle.models.loaded import Models
from eagle.options import DraftOptions, Precision
from eagle.utils.progress import progress_bar, stage
from eagle.utils.terminal import peak_memory_gb


class TimedAnswer(NamedTuple):
    tokens: list[int]
    totals: Totals


Arm = Callable[[Request], TimedAnswer]
_LOOKUP_TOKENS = 10  # transformers' documentation uses this value for its prompt lookup.
_SPARE_CONTEXT = 64  # llama.cpp's context gets this many further tokens, as room for its drafts.
_FIXED_TREES: dict[str, dict[str, Any]] = {
    "chain of 2": {"tree": "chain", "levels": 2},
    "small tree": {
        "levels": 5,
        "nodes": 5,
        "width": 3,
        "min_probability": 0.08,
        "min_to_expand": 0.35,
    },
    "upstream's tree": {"tree": "dynamic"},
}
# The arms with fixed trees take these options from the user's method.
_DRAFTER_OPTIONS = ("drafter", "ea_model_path", "drafter_path", "head", "taps", "quantize_drafter")


def benchmark(
    method: Method,
    questions: Sequence[Question],
    *,
    peers: bool,
    fixed_trees: bool,
    precisions: Sequence[Precision] = (),
    llama_source: Path | None = None,
) -> dict[str, Any]:
    """Time every arm on the first turn of each question, and return the report of `eagle bench`.

    `method` and plain decoding always run. Both run again with the target quantized to each of
    `precisions`. `peers` adds transformers' `generate`. `fixed_trees` adds the same drafter with
    three fixed trees. `llama_source` adds llama.cpp, from the checkout in that folder.
    """
    requests = [next_request(method, Dialogue(question)) for question in questions]
    longest = max(requests, key=lambda request: len(request.prompt))
    with ExitStack() as resources:
        gguf_folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        checkout = LlamaCheckout(llama_source, gguf_folder) if llama_source else None
        if checkout:
            method.models.cores.ignore_other_processes()

        # Our peak memory is measured on the longest prompt, before any other engine is loaded.
        method.warm_up(requests[0].token_prompt)
        method.new_engine().generate([longest])
        peak_memory = peak_memory_gb()

        arms = _transformers_arms(method) if peers else {}
        arms |= _our_arms(method, requests, fixed_trees=fixed_trees)
        llama_cpp_flags = {}
        method_precision = method.models.options.quantize
        for precision in dict.fromkeys([method_precision, *precisions]):
            if precision != method_precision:
                arms |= _our_arms_at(precision, method, requests)
            if checkout:
                name = f"llama.cpp {GGUF_TYPES[precision].upper()}"
                model = checkout.gguf(method.models.target.folder, GGUF_TYPES[precision])
                flags = fastest_speculation(checkout, model, method)
                llama_cpp_flags[name] = _written_flags(flags)
                arms[name] = _llama_cpp_arm(checkout, model, [], longest, resources)
                arms[f"{name} speculating"] = _llama_cpp_arm(
                    checkout, model, flags, longest, resources
                )

        _warm_up(arms, method, requests[0])
        answers = _time_in_turn(arms, requests)

    return {
        "questions": len(requests),
        "arms": {name: _summarize(name, answers) for name in arms},
        "llama_cpp_flags": llama_cpp_flags,
        "peak_memory_gb": peak_memory,
        "run": {"options": resolved_options(method), **environment(method.models)},
    }


def plain_arm_of(name: str) -> str:
    """Return the name of our plain-decoding arm that has the same precision as the arm `name`."""
    last_word = name.rpartition(" ")[2]
    is_precision = last_word in GGUF_TYPES
    return f"plain {last_word}" if is_precision else "plain"


def _our_arms(method: Method, requests: Sequence[Request], *, fixed_trees: bool) -> dict[str, Arm]:
    """Return the arms of plain decoding, of the fixed trees if wanted, and of the method itself.

    If `method` does not speculate, only the arm of plain decoding is returned.
    """
    methods = {"plain": Method(method.models, DraftOptions(drafter="none"), method.sampling)}
    is_speculative = method.policy is not None
    if is_speculative and fixed_trees:
        drafter = {name: getattr(method.draft, name) for name in _DRAFTER_OPTIONS}
        for name, tree in _FIXED_TREES.items():
            methods[name] = Method(method.models, DraftOptions(**drafter, **tree), method.sampling)
    if is_speculative:
        methods["speculative"] = method

    # Answering every request once captures all the CUDA graphs, so that no capture is timed.
    if method.models.graphs:
        with stage("capturing graphs"):
            for arm_method in methods.values():
                for request in requests:
                    arm_method.new_engine().generate([request])
    return {name: partial(_run_our_engine, arm_method) for name, arm_method in methods.items()}


def _our_arms_at(
    precision: Precision, method: Method, requests: Sequence[Request]
) -> dict[str, Arm]:
    """Load the target again at another precision, and return its plain and speculative arms."""
    models = Models(replace(method.models.options, quantize=precision))
    models.cores = method.models.cores
    arms = _our_arms(Method(models, method.draft, method.sampling), requests, fixed_trees=False)
    return {f"{name} {precision}": arm for name, arm in arms.items()}


def _transformers_arms(method: Method) -> dict[str, Arm]:
    """Return the arms of transformers' `generate`, and of its prompt lookup.

    `generate` runs in the dtype of our engine, and also in float16 and bfloat16, because the
    fastest dtype varies by machine.
    """
    placement = method.models.placement
    arms: dict[str, Arm] = {}
    for dtype in dict.fromkeys([placement.dtype, torch.float16, torch.bfloat16]):
        model = load_peer(method.models.target, placement.device, dtype)
        generate = partial(hf_generate, model, method)
        dtype_name = str(dtype).removeprefix("torch.")
        arms[f"transformers {dtype_name}"] = partial(_run_peer, generate)
        if dtype == placement.dtype:
            with_lookup = partial(generate, prompt_lookup_num_tokens=_LOOKUP_TOKENS)
            arms["transformers lookup"] = partial(_run_peer, with_lookup)
    return arms


def _llama_cpp_arm(
    checkout: LlamaCheckout,
    model: Path,
    flags: Sequence[object],
    longest: Request,
    resources: ExitStack,
) -> Arm:
    """Start a llama.cpp server that runs until `resources` is closed, and return its arm."""
    context = len(longest.prompt) + longest.sampling.max_new_tokens + _SPARE_CONTEXT
    server = resources.enter_context(checkout.serve(model, context, *flags))
    return partial(_run_peer, server.generate)


def _written_flags(flags: Sequence[object]) -> str:
    """Write llama.cpp's flags for the report, without the temporary folder of any file."""
    return " ".join(flag.name if isinstance(flag, Path) else str(flag) for flag in flags)


def _warm_up(arms: dict[str, Arm], method: Method, request: Request) -> None:
    num_tokens = min(WARM_UP_TOKENS, method.sampling.max_new_tokens)
    with stage("warming up every arm"):
        for arm in arms.values():
            arm(method.request(request.token_prompt, max_new_tokens=num_tokens))


def _time_in_turn(
    arms: dict[str, Arm], requests: Sequence[Request]
) -> dict[str, list[TimedAnswer]]:
    """Return every arm's answer to each request. The arms take turns to go first."""
    names = list(arms)
    answers: dict[str, list[TimedAnswer]] = {name: [] for name in names}
    with progress_bar("timing", len(requests) * len(arms), "answer") as bar:
        for index, request in enumerate(requests):
            for offset in range(len(names)):
                name = names[(index + offset) % len(names)]
                answers[name].append(arms[name](request))
                bar.update()
    return answers


def _run_our_engine(method: Method, request: Request) -> TimedAnswer:
    started = time.perf_counter()
    generation = method.new_engine().generate([request])[0]
    seconds = time.perf_counter() - started

    counts = Totals.of(generation, levels=0)  # No acceptance counts per level are needed.
    # The engine's own timings are dropped, because the other engines are timed from outside.
    totals = Totals(
        new_tokens=counts.new_tokens,
        wall_time=seconds,
        rounds=counts.rounds,
        round_tokens=counts.round_tokens,
    )
    return TimedAnswer(generation.tokens, totals)


def _run_peer(
    generate: Callable[[Request], tuple[list[int], float]], request: Request
) -> TimedAnswer:
    tokens, seconds = generate(request)
    return TimedAnswer(tokens, Totals(len(tokens), seconds, rounds=None, round_tokens=None))


def _summarize(name: str, answers: dict[str, list[TimedAnswer]]) -> dict[str, Any]:
    """Return one arm's figures, and its speedup over each of the other arms."""
    totals = pool(answer.totals for answer in answers[name])
    with_plain = zip(answers[name], answers[plain_arm_of(name)], strict=True)
    identical = [answer for answer, plain in with_plain if answer.tokens == plain.tokens]
    return {
        "tokens_per_second": totals.tokens_per_second,
        "tau": totals.tau,
        "identical_to_plain": len(identical),
        "speedup_over": {
            other: _speedup(answers[name], answers[other]) for other in answers if other != name
        },
    }


def _speedup(answers: Sequence[TimedAnswer], base_answers: Sequence[TimedAnswer]) -> dict[str, Any]:
    """Return one arm's speedup over another: pooled, as an interval, and as a median.

    The pooled speedup comes from the summed tokens and times. The median is over the questions.
    """
    questions = [answer.totals for answer in answers]
    base_questions = [answer.totals for answer in base_answers]
    figures, intervals = with_intervals(
        lambda totals, base: {"speedup": totals.speedup(base)}, [questions, base_questions]
    )
    per_question = [
        totals.speedup(base) or 0.0 for totals, base in zip(questions, base_questions, strict=True)
    ]
    return {
        "pooled": figures["speedup"],
        "interval": intervals["speedup"],
        "median": statistics.median(per_question),
    }
