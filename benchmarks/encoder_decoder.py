"""Race an encoder-decoder target's methods with transformers' plain and assisted generation.

    python benchmarks/encoder_decoder.py openai/whisper-small openai/whisper-tiny speech.jsonl

Each method, or *arm*, answers each question in turn. The decoding phase is everything but the
target's encoder, so it includes the drafter's encoder. Our arms and transformers' run in separate
processes, so that each side's peak memory can be read. For the same reason, each side imports its
libraries only inside its own functions.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tyro
from tyro.conf import Positional

from eagle.evaluation.questions.reader import Question, QuestionOptions, read_questions
from eagle.utils.terminal import peak_memory_gb

OUR_ARMS: dict[str, dict[str, Any]] = {
    "plain": {"drafter": "none"},
    "fixed": {"tree": "chain", "levels": 5},
    "heuristic": {"schedule": "heuristic"},
    "threshold": {"schedule": "threshold"},
    "adaptive": {"schedule": "adaptive"},
    "auto": {},
}
TRANSFORMERS_ARMS = ("transformers", "transformers, assisted")

SAMPLING_RATE = 16000
MAX_AUDIO_SECONDS = 30
# transformers' output begins with the decoder's prompt, which has this many tokens.
WHISPER_PROMPT_TOKENS = 4
TEXT_PROMPT_TOKENS = 1


@dataclass(frozen=True)
class Options:
    target: Positional[str]
    """The encoder-decoder model."""
    drafter: Positional[str]
    """A smaller model of the same family."""
    questions: Positional[Path]
    """A question file of texts or of recordings."""
    max_new_tokens: int = 128
    """The most tokens in an answer."""
    language: str | None = None
    """The language of the recordings."""


class Result(NamedTuple):
    """One arm's answer to one question."""

    tokens: list[int]
    seconds: float
    encoder_seconds: float
    """The part of `seconds` that went to reading the input and to the target's encoder."""
    rounds: int
    """The number of rounds. It is 0 for transformers, which does not report it."""
    peak_memory_gb: float | None


@cache
def our_models(options: Options) -> Any:
    from eagle.models.loaded import Models
    from eagle.options import TargetOptions

    return Models(TargetOptions(options.target, device="cpu", language=options.language))


@cache
def our_method(options: Options, arm: str) -> Any:
    from eagle.builder.method import Method
    from eagle.options import DraftOptions, SamplingOptions

    draft = DraftOptions(drafter_path=options.drafter, **OUR_ARMS[arm])
    return Method(our_models(options), draft, SamplingOptions(options.max_new_tokens))


def answer_with_ours(options: Options, arm: str, question: Question) -> Result:
    method = our_method(options, arm)
    script = question.script
    request = method.request(method.models.target.chat.prompt(script.messages, script.variables))
    engine = method.new_engine()

    started = time.perf_counter()
    (answer,) = engine.generate([request])
    seconds = time.perf_counter() - started
    return Result(answer.tokens, seconds, answer.encoder_time, len(answer.rounds), peak_memory_gb())


@cache
def transformers_models(options: Options, reads_speech: bool) -> tuple[Any, Any, Any]:
    """Return transformers' target, its drafter, and the preprocessor of their input."""
    import transformers

    transformers.logging.set_verbosity_error()
    if reads_speech:
        model_class = transformers.AutoModelForSpeechSeq2Seq
        preprocessor_class = transformers.AutoFeatureExtractor
    else:
        model_class = transformers.AutoModelForSeq2SeqLM
        preprocessor_class = transformers.AutoTokenizer
    target = model_class.from_pretrained(options.target)
    drafter = model_class.from_pretrained(options.drafter)
    return target, drafter, preprocessor_class.from_pretrained(options.target)


def answer_with_transformers(options: Options, arm: str, question: Question) -> Result:
    from eagle.conversations.audio import AUDIO, read_audio

    audio_path = question.script.variables.get(AUDIO)
    target, drafter, preprocess = transformers_models(options, reads_speech=bool(audio_path))
    settings: dict[str, Any] = {"max_new_tokens": options.max_new_tokens}
    if "assisted" in arm:
        settings["assistant_model"] = drafter
    encoder = target.get_encoder()

    started = time.perf_counter()
    if audio_path:
        samples = read_audio(Path(audio_path), SAMPLING_RATE, MAX_AUDIO_SECONDS)
        inputs = preprocess(samples, sampling_rate=SAMPLING_RATE, return_tensors="pt")
        settings |= {"language": options.language, "force_unique_generate_call": True}
    else:
        inputs = preprocess(question.turns[0], return_tensors="pt")
    preprocessing_seconds = time.perf_counter() - started

    # These two lists get the times at which each call of the encoder starts and ends.
    starts: list[float] = []
    ends: list[float] = []
    with (
        encoder.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter())),
        encoder.register_forward_hook(lambda *_: ends.append(time.perf_counter())),
    ):
        ids = target.generate(**inputs, **settings)
    seconds = time.perf_counter() - started

    # Our engine also counts the preprocessing towards the encoder.
    encoder_seconds = preprocessing_seconds + sum(ends) - sum(starts)
    prompt_length = WHISPER_PROMPT_TOKENS if audio_path else TEXT_PROMPT_TOKENS
    tokens = ids[0, prompt_length:].tolist()
    return Result(tokens, seconds, encoder_seconds, rounds=0, peak_memory_gb=peak_memory_gb())


def race(options: Options, questions: list[Question]) -> dict[str, list[Result]]:
    """Let every arm answer every question, and return each arm's results."""
    arms = [*OUR_ARMS, *TRANSFORMERS_ARMS]
    results: dict[str, list[Result]] = {arm: [] for arm in arms}
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, context) as default_process,
        ProcessPoolExecutor(1, context) as chain_process,
        ProcessPoolExecutor(1, context) as transformers_process,
    ):

        def answer(arm: str, question: Question) -> Result:
            if arm in TRANSFORMERS_ARMS:
                job = transformers_process.submit(answer_with_transformers, options, arm, question)
            elif arm in ("plain", "auto"):
                job = default_process.submit(answer_with_ours, options, arm, question)
            else:
                # These arms keep the drafter in another precision, so they get their own process.
                job = chain_process.submit(answer_with_ours, options, arm, question)
            return job.result()

        for arm in arms:
            answer(arm, questions[0])  # This warms up.
        for number, question in enumerate(questions, 1):
            first = number % len(arms)  # The arms take turns to go first.
            for arm in arms[first:] + arms[:first]:
                results[arm].append(answer(arm, question))
    return results


def count_tokens(results: list[Result]) -> int:
    return sum(len(result.tokens) for result in results)


def overall_speed(results: list[Result]) -> float:
    """Return the tokens per second, counting the encoder's time."""
    return count_tokens(results) / sum(result.seconds for result in results)


def decoding_speed(results: list[Result]) -> float:
    """Return the tokens per second, leaving out the time of the target's encoder."""
    seconds = sum(result.seconds - result.encoder_seconds for result in results)
    return count_tokens(results) / seconds


def print_table(results_by_arm: dict[str, list[Result]]) -> None:
    plain = results_by_arm["plain"]
    reference = results_by_arm["transformers"]
    transformers_speed = max(decoding_speed(results_by_arm[arm]) for arm in TRANSFORMERS_ARMS)

    print("arm | tau | decoding tokens/s | over plain | over transformers | whole | same ids | GB")
    for arm, results in results_by_arm.items():
        rounds = sum(result.rounds for result in results)
        # Each answer's first token comes from the prefill, and not from a round.
        round_tokens = count_tokens(results) - len(results)
        pairs = zip(results, reference, strict=True)
        num_same = sum(result.tokens == expected.tokens for result, expected in pairs)
        speed = decoding_speed(results)
        cells = [
            arm,
            f"{round_tokens / rounds:.2f}" if rounds else "",
            f"{speed:.1f}",
            f"{speed / decoding_speed(plain):.2f}",
            f"{speed / transformers_speed:.2f}",
            f"{overall_speed(results) / overall_speed(plain):.2f}",
            f"{num_same} of {len(results)}",
            f"{results[-1].peak_memory_gb:.2f}",
        ]
        print(" | ".join(cells))
    print(f"{count_tokens(plain)} tokens in each arm")


def main(options: Options) -> None:
    questions = read_questions(QuestionOptions(question_file=options.questions))
    print_table(race(options, list(questions)))


if __name__ == "__main__":
    main(tyro.cli(Options))
