"""Race an encoder-decoder target's methods with transformers' plain and assisted generation.

    python benchmarks/encoder_decoder.py openai/whisper-small openai/whisper-tiny speech.jsonl

All arms answer each question in turn. The decoding phase is everything but the target's encoder,
so it includes the drafter's own. Each side runs in a process of its own, for its peak memory.
"""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tyro
from tyro.conf import Positional

from eagle.evaluation.questions.reader import Question, QuestionOptions, read_questions
from eagle.utils.terminal import peak_memory_gb

SCHEDULES = ("heuristic", "threshold", "adaptive")
OURS: dict[str, dict[str, Any]] = {
    "plain": {"drafter": "none"},
    "fixed": {"tree": "chain", "levels": 5},
    **{name: {"schedule": name} for name in SCHEDULES},
    "auto": {},
}
THEIRS = ("transformers", "transformers, assisted")


@dataclass(frozen=True)
class Options:
    target: Positional[str]
    drafter: Positional[str]
    questions: Positional[Path]
    max_new_tokens: int = 128
    language: str | None = None


class Result(NamedTuple):
    tokens: list[int]
    seconds: float
    encoder_seconds: float
    rounds: int
    memory: float | None


@cache
def our_method(options: Options, arm: str) -> Any:
    from eagle.builder.method import Method
    from eagle.options import DraftOptions, SamplingOptions

    draft = DraftOptions(drafter_path=options.drafter, **OURS[arm])
    return Method(our_models(options), draft, SamplingOptions(options.max_new_tokens))


@cache
def our_models(options: Options) -> Any:
    from eagle.models.loaded import Models
    from eagle.options import TargetOptions

    return Models(TargetOptions(options.target, device="cpu", language=options.language))


def run_ours(options: Options, arm: str, question: Question) -> Result:
    method, script = our_method(options, arm), question.script
    request = method.request(method.models.target.chat.prompt(script.messages, script.variables))
    engine, started = method.new_engine(), time.perf_counter()
    (answer,) = engine.generate([request])
    seconds = time.perf_counter() - started
    return Result(answer.tokens, seconds, answer.encoder_time, len(answer.rounds), peak_memory_gb())


@cache
def their_parts(options: Options, reads_speech: bool) -> tuple[Any, Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    auto = (
        transformers.AutoModelForSpeechSeq2Seq
        if reads_speech
        else transformers.AutoModelForSeq2SeqLM
    )
    reader = transformers.AutoFeatureExtractor if reads_speech else transformers.AutoTokenizer
    target, drafter = map(auto.from_pretrained, (options.target, options.drafter))
    return target, drafter, reader.from_pretrained(options.target)


def run_theirs(options: Options, arm: str, question: Question) -> Result:
    from eagle.conversations.audio import AUDIO, read_audio

    audio = question.script.variables.get(AUDIO)
    target, drafter, reader = their_parts(options, bool(audio))
    settings: dict[str, Any] = {"assistant_model": drafter} if "assisted" in arm else {}
    marks: list[float] = []
    encoder, started = target.get_encoder(), time.perf_counter()
    if audio:
        inputs = reader(
            read_audio(Path(audio), 16000, 30), sampling_rate=16000, return_tensors="pt"
        )
        settings |= {"language": options.language, "force_unique_generate_call": True}
    else:
        inputs = reader(question.turns[0], return_tensors="pt")
    reading = time.perf_counter() - started  # Ours counts this towards the encoder too.
    mark: Callable[..., None] = lambda *_: marks.append(time.perf_counter())  # noqa: E731
    with encoder.register_forward_pre_hook(mark), encoder.register_forward_hook(mark):
        ids = target.generate(**inputs, max_new_tokens=options.max_new_tokens, **settings)
    seconds, encoding = time.perf_counter() - started, sum(marks[1::2]) - sum(marks[::2])
    tokens = ids[0, 4 if audio else 1 :].tolist()  # Whisper's prompt has four tokens.
    return Result(tokens, seconds, reading + encoding, 0, peak_memory_gb())


def main(options: Options) -> None:
    questions = read_questions(QuestionOptions(question_file=options.questions))
    spawn, names = multiprocessing.get_context("spawn"), [*OURS, *THEIRS]
    results: dict[str, list[Result]] = {name: [] for name in names}
    # The schedules keep the drafter in another precision, so they have a process of their own.
    default, scheduled, theirs = (ProcessPoolExecutor(1, spawn) for _ in range(3))
    with default, scheduled, theirs:
        for number, question in enumerate([questions[0], *questions]):  # The first one warms up.
            for name in names[number % len(names) :] + names[: number % len(names)]:
                ours = default if name in ("plain", "auto") else scheduled
                side, run = (ours, run_ours) if name in OURS else (theirs, run_theirs)
                result = side.submit(run, options, name, question).result()
                results[name] += [result] * bool(number)

    def speed(name: str, *, decoding: bool) -> float:
        seconds = sum(r.seconds - decoding * r.encoder_seconds for r in results[name])
        return sum(len(r.tokens) for r in results[name]) / seconds

    best = max(speed(name, decoding=True) for name in THEIRS)
    print("arm | tau | decoding tokens/s | over plain | over transformers | whole | same ids | GB")
    for name, own in results.items():
        rounds, rate = sum(r.rounds for r in own), speed(name, decoding=True)
        tau = f"{sum(len(r.tokens) - 1 for r in own) / rounds:.2f}" if rounds else ""
        same = sum(a.tokens == b.tokens for a, b in zip(own, results[THEIRS[0]], strict=True))
        whole = speed(name, decoding=False) / speed("plain", decoding=False)
        ratios = f"{rate / speed('plain', decoding=True):.2f} | {rate / best:.2f} | {whole:.2f}"
        print(
            f"{name} | {tau} | {rate:.1f} | {ratios} | {same} of {len(own)} | {own[-1].memory:.2f}"
        )
    print(f"{sum(len(r.tokens) for r in results['plain'])} tokens in each arm")


if __name__ == "__main__":
    main(tyro.cli(Options))
