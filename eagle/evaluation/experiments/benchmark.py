"""Time a speculative method beside our plain decoding, fixed trees and the peers, interleaved."""

import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from eagle.builder.method import Method
from eagle.core.records import Request
from eagle.evaluation.analysis.bootstrap import interval, resample
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.peers import llama_cpp
from eagle.evaluation.peers.hf_generate import WARM_UP_TOKENS, hf_generate, load_peer
from eagle.evaluation.peers.llama_server import GGUF_TYPES, LlamaCheckout
from eagle.evaluation.peers.llama_tuning import fastest_speculation
from eagle.evaluation.questions.dialogue import Dialogue
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.run.answering import next_request
from eagle.evaluation.run.environment import environment, resolved_options
from eagle.models.loaded import Models
from eagle.options import DraftOptions, Precision
from eagle.utils.terminal import peak_memory_gb, progress_bar

Result = tuple[list[int], Totals]
Arm = Callable[[Request], Result]
_LOOKUP_TOKENS = 10  # This is the value in transformers' documentation.
_SPARE_CONTEXT = 64  # This is room for llama.cpp's drafts.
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


def benchmark(
    method: Method,
    questions: Sequence[Question],
    *,
    peers: bool,
    fixed_trees: bool,
    precisions: Sequence[Precision] = (),  # The method and plain decoding also run at these.
    llama_source: Path | None = None,
) -> dict[str, Any]:
    """Answer each question's first turn with every method, and rotate which one goes first."""
    requests = [next_request(method, Dialogue(question)) for question in questions]
    longest = max(requests, key=lambda request: len(request.prompt))
    with ExitStack() as servers:
        folder = Path(servers.enter_context(tempfile.TemporaryDirectory()))
        checkout = LlamaCheckout(llama_source, folder) if llama_source else None
        # Our peak memory is measured on the longest prompt, before the other engines are loaded.
        method.warm_up(requests[0].token_prompt)
        method.new_engine().generate([longest])
        memory = peak_memory_gb()
        arms = _peer_arms(method, longest, binding=not checkout) if peers else {}
        arms |= _our_arms(method, requests, fixed_trees=fixed_trees)
        options, flags = method.models.options, {}
        for precision in dict.fromkeys([options.quantize, *precisions]):
            if precision != options.quantize:
                models = Models(replace(options, quantize=precision))
                other = _our_arms(Method(models, method.draft, method.sampling), requests)
                arms |= {f"{name} {precision}": arm for name, arm in other.items()}
            if checkout:
                name = f"llama.cpp {GGUF_TYPES[precision].upper()}"
                model = checkout.gguf(method.models.target.folder, GGUF_TYPES[precision])
                tuned = fastest_speculation(checkout, model, method)
                flags[name] = " ".join(getattr(flag, "name", str(flag)) for flag in tuned)
                context = len(longest.prompt) + longest.sampling.max_new_tokens + _SPARE_CONTEXT
                for label, own in ((name, []), (f"{name} speculating", tuned)):
                    server = servers.enter_context(checkout.serve(model, context, *own))
                    arms[label] = partial(_run_peer, server.generate)
        results = _race(arms, method, requests)
    return {
        "questions": len(requests),
        "arms": {name: _summarize(name, results) for name in arms},
        "llama_cpp_flags": flags,
        "peak_memory_gb": memory,
        "run": {"options": resolved_options(method), **environment(method.models)},
    }


def plain_arm_of(name: str) -> str:
    """Name our plain decoding at the precision of an arm."""
    precision = name.rpartition(" ")[2]
    return f"plain {precision}" if precision in GGUF_TYPES else "plain"


def _our_arms(
    method: Method, requests: Sequence[Request], *, fixed_trees: bool = False
) -> dict[str, Arm]:
    arms: dict[str, Arm] = {}
    drafts = {"plain": DraftOptions(drafter="none")}
    if method.policy and fixed_trees:
        kept = ("drafter", "ea_model_path", "drafter_path", "head", "taps", "quantize_drafter")
        own = {name: getattr(method.draft, name) for name in kept}
        drafts |= {name: DraftOptions(**own, **tree) for name, tree in _FIXED_TREES.items()}
    ours = {name: Method(method.models, draft, method.sampling) for name, draft in drafts.items()}
    for name, each in (ours | ({"speculative": method} if method.policy else {})).items():
        arms[name] = partial(_run_ours, each)
        for request in requests if method.models.graphs else ():  # This captures every graph now.
            each.new_engine().generate([request])
    return arms


def _race(
    arms: dict[str, Arm], method: Method, requests: Sequence[Request]
) -> dict[str, list[Result]]:
    for arm in arms.values():
        tokens = min(WARM_UP_TOKENS, method.sampling.max_new_tokens)
        arm(method.request(requests[0].token_prompt, max_new_tokens=tokens))

    names = list(arms)
    results: dict[str, list[Result]] = {name: [] for name in names}
    with progress_bar("timing", len(requests) * len(arms), "answer") as bar:
        for number, request in enumerate(requests):
            for offset in range(len(names)):
                name = names[(number + offset) % len(names)]
                results[name].append(arms[name](request))
                bar.update()
    return results


def _summarize(name: str, results: dict[str, list[Result]]) -> dict[str, Any]:
    tallies = {arm: [tally for _, tally in answers] for arm, answers in results.items()}
    whole = pool(tallies[name])
    return {
        "tokens_per_second": whole.tokens_per_second,
        "tau": whole.tau,
        "identical_to_plain": sum(
            ours[0] == plain[0]
            for ours, plain in zip(results[name], results[plain_arm_of(name)], strict=True)
        ),
        "speedup_over": {
            other: {
                "pooled": whole.speedup(pool(theirs)),
                "interval": _speedup_interval(tallies[name], theirs),
                "median": statistics.median(
                    own.speedup(base) or 0.0
                    for own, base in zip(tallies[name], theirs, strict=True)
                ),
            }
            for other, theirs in tallies.items()
            if other != name
        },
    }


def _speedup_interval(ours: Sequence[Totals], theirs: Sequence[Totals]) -> list[float] | None:
    if len(ours) == 1:
        return None
    own, base = resample(ours, theirs)
    return interval(own.speedup(base))


def _run_ours(method: Method, request: Request) -> Result:
    started = time.perf_counter()  # It is timed from outside, as the other engines are.
    generation = method.new_engine().generate([request])[0]
    seconds, tally = time.perf_counter() - started, Totals.of(generation, levels=0)
    return generation.tokens, Totals(tally.new_tokens, seconds, tally.rounds, tally.round_tokens)


def _peer_arms(method: Method, longest: Request, *, binding: bool) -> dict[str, Arm]:
    """Run transformers in our type and in each half type, because the fastest one varies."""
    placement = method.models.placement
    peers: dict[str, Callable[[Request], tuple[list[int], float]]] = {}
    for dtype in dict.fromkeys([placement.dtype, torch.float16, torch.bfloat16]):
        model = load_peer(method.models.target, placement.device, dtype)
        generate = partial(hf_generate, model, method)
        peers[f"transformers {str(dtype).removeprefix('torch.')}"] = generate
        if dtype == placement.dtype:
            peers["transformers lookup"] = partial(
                generate, prompt_lookup_num_tokens=_LOOKUP_TOKENS
            )
    if binding and (obstacle := llama_cpp.obstacle(method.models)):
        logging.getLogger(__name__).info("leaving out llama.cpp: %s", obstacle)
    elif binding:
        context = len(longest.prompt) + longest.sampling.max_new_tokens
        peers["llama.cpp"] = llama_cpp.LlamaCpp(method, context).generate
    return {name: partial(_run_peer, generate) for name, generate in peers.items()}


def _run_peer(generate: Callable[[Request], tuple[list[int], float]], request: Request) -> Result:
    tokens, seconds = generate(request)
    return tokens, Totals(len(tokens), seconds, rounds=None, round_tokens=None)
