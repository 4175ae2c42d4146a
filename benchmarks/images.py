"""Train three heads for SmolVLM, and race them with plain decoding and transformers on new images.

    python benchmarks/images.py MODELS

The images, the data and the heads are kept under the folder MODELS, and are made only if they are
missing. That takes about an hour and a half on two cores, and the race takes a quarter of an hour.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
import tyro
from PIL import Image
from racing import (
    NEW_TOKENS,
    Result,
    our_method,
    print_header,
    print_row,
    race,
    same_ids_cell,
    speedup_cell,
    totals_of,
)
from tyro.conf import Positional

from eagle.conversations.image_parts import sources_in
from eagle.evaluation.analysis.metrics import Totals
from eagle.evaluation.questions.reader import Question, QuestionOptions, read_questions
from eagle.models.answer_reading import answer_text
from eagle.models.loaded import Models
from eagle.options import TargetOptions

ROOT = Path(__file__).resolve().parents[1]
TARGET = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
CHAIN = {"tree": "chain", "levels": 4}
TRAINING_IMAGES = 640
TEXT_PROMPTS = 1400
HELD_OUT_IMAGES = 24
HELD_OUT_PHOTOGRAPHS = ["cat", "coffee", "rocket"]
SEEN_PHOTOGRAPHS = ["astronaut", "brick", "camera", "clock", "grass", "gravel"]
SEEN_PHOTOGRAPHS += ["hubble_deep_field", "retina"]


class TimedAnswer(NamedTuple):
    """One arm's answer to a question's first turn."""

    decoding: Result
    """The answer's ids, and the counts and the time of all that follows its first token."""
    first_token_seconds: float
    """The time from the image's file to the first token."""
    follow_up_seconds: float | None = None
    """The time to the first token of the second turn."""

    @property
    def whole_seconds(self) -> float:
        return self.first_token_seconds + self.decoding.totals.wall_time


ImageArm = Callable[[Question, int], TimedAnswer]


def prepare(folder: Path) -> None:
    """Draw the images, distill the data and train the heads, unless that has been done."""
    folder.mkdir(parents=True, exist_ok=True)

    def run(*arguments: object) -> None:
        command = [sys.executable, *map(str, arguments)]
        subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True)

    def run_example(script: str, output: str, *flags: object) -> None:
        if not (folder / output).exists():
            run(ROOT / "examples" / script, "-o", output, *flags)

    seen = ["--count", TRAINING_IMAGES, "--seed", 1, "--photographs", *SEEN_PHOTOGRAPHS]
    run_example("draw_images.py", "train", *seen)
    unseen = ["--count", HELD_OUT_IMAGES, "--seed", 2, "--photographs", *HELD_OUT_PHOTOGRAPHS]
    run_example("draw_images.py", "held-out", *unseen)
    run_example("write_prompts.py", "text-prompts.jsonl", "--count", TEXT_PROMPTS, "--seed", 1)

    distill = ["-m", "eagle", "distill", "--base-model-path", TARGET, "--feature-dir", "features"]
    distill += ["--processor-kwargs", json.dumps(ONE_TILE), "--temperature", "0"]
    distill += ["--max-new-tokens", "160", "--context-length", "640"]
    recipe = ROOT / "configs/train/smolvlm-256m-instruct.toml"
    train = ["-m", "eagle", "train", "--recipe", recipe, "--feature-dir", "features"]
    for head, prompts, data, head_images in [
        ("text", "text-prompts.jsonl", "text.jsonl", "skip"),
        ("keep", "train", "images.jsonl", "keep"),
        ("skip", "train", "images.jsonl", "skip"),
    ]:
        if not (folder / head / "config.json").exists():
            run(*distill, "--prompts", prompts, "-o", data)
            run(*train, "--data", data, "--head-images", head_images, "--output-dir", head)


def our_arm(models: Models, **draft_options: Any) -> ImageArm:
    """Return an arm that starts a new engine for each question, so that it encodes the image."""
    method = our_method(models, **draft_options)
    chat = models.target.chat

    def answer(question: Question, max_new_tokens: int) -> TimedAnswer:
        engine = method.new_engine()
        started = time.perf_counter()
        prompt = chat.prompt(question.script.history([]))
        generation = engine.submit(method.request(prompt, max_new_tokens=max_new_tokens))
        while not generation.tokens:
            engine.step()
        first_token_at = time.perf_counter()
        assert len(generation.tokens) == 1
        while engine.has_unfinished_requests:
            engine.step()
        ended = time.perf_counter()

        history = question.script.history([answer_text(chat, generation).strip()])
        engine.generate([method.request(chat.prompt(history), max_new_tokens=1)])
        follow_up_seconds = time.perf_counter() - ended

        decoding = decoding_of(generation.tokens, len(generation.rounds), ended - first_token_at)
        return TimedAnswer(decoding, first_token_at - started, follow_up_seconds)

    return answer


class TokenTimes:
    """A streamer for transformers' `generate`. It is given the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is left to do."""


def transformers_arm(dtype: torch.dtype) -> ImageArm:
    processor = transformers.AutoProcessor.from_pretrained(TARGET)
    model = transformers.AutoModelForImageTextToText.from_pretrained(TARGET, dtype=dtype)

    def answer(question: Question, max_new_tokens: int) -> TimedAnswer:
        messages = question.script.history([])
        started = time.perf_counter()
        images = [Image.open(source.location) for source in sources_in(messages)]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=images, return_tensors="pt", **ONE_TILE)
        streamer = TokenTimes()
        ids = model.generate(**inputs, max_new_tokens=max_new_tokens, streamer=streamer)

        tokens = ids[0, inputs["input_ids"].shape[1] :].tolist()
        first_token_at = streamer.times[1]
        decoding = decoding_of(tokens, len(tokens) - 1, streamer.times[-1] - first_token_at)
        return TimedAnswer(decoding, first_token_at - started)

    return answer


def decoding_of(tokens: list[int], rounds: int, seconds: float) -> Result:
    later_tokens = len(tokens) - 1
    return Result([tokens], Totals(later_tokens, seconds, rounds, later_tokens))


def seconds_of_full_answers(answers: Sequence[TimedAnswer]) -> float:
    """Return the mean time of the answers that reach the limit of tokens."""
    full = [answer for answer in answers if len(answer.decoding.tokens[0]) == NEW_TOKENS]
    return sum(answer.whole_seconds for answer in full) / len(full)


def print_table(answers_by_arm: dict[str, list[TimedAnswer]]) -> None:
    plain = [answer.decoding for answer in answers_by_arm["plain"]]
    reference = answers_by_arm["transformers"]
    reference_decoding = [answer.decoding for answer in reference]
    reference_first_token = sum(answer.first_token_seconds for answer in reference)

    print_header(
        *("", "tau", "Decoding, tokens/s", "Decoding, over plain", "Whole answers"),
        *("First token", "Follow-up", "Same ids"),
    )
    for name, answers in answers_by_arm.items():
        decoding = [answer.decoding for answer in answers]
        totals = totals_of(decoding)
        whole_speedup = seconds_of_full_answers(reference) / seconds_of_full_answers(answers)
        first_token = sum(answer.first_token_seconds for answer in answers)
        follow_up = sum(answer.follow_up_seconds or 0 for answer in answers)
        print_row(
            name,
            f"{totals.tau:.2f}",
            f"{totals.tokens_per_second:.1f}",
            "" if name == "plain" else speedup_cell(decoding, plain),
            f"{whole_speedup:.2f}",
            f"{first_token / reference_first_token:.2f}",
            f"{follow_up / first_token:.2f}" if follow_up else "",
            "" if answers is reference else same_ids_cell(decoding, reference_decoding),
        )


def main(models_folder: Positional[Path]) -> None:
    folder = models_folder.absolute() / "smolvlm"
    prepare(folder)

    models = Models(TargetOptions(TARGET, device="cpu", processor_kwargs=json.dumps(ONE_TILE)))
    text, keep, skip = (str(folder / name) for name in ("text", "keep", "skip"))
    arms = {
        "plain": our_arm(models, drafter="none"),
        "lookup, chain": our_arm(models, drafter="lookup", **CHAIN),
        "text-only head, chain": our_arm(models, ea_model_path=text, **CHAIN),
        "`keep` head, chain": our_arm(models, ea_model_path=keep, **CHAIN),
        "`skip` head, chain": our_arm(models, ea_model_path=skip, **CHAIN),
        "`keep` head and lookup, automatic tree": our_arm(
            models, ea_model_path=keep, drafter="eagle+lookup"
        ),
        "transformers": transformers_arm(torch.float32),
        "transformers, bfloat16": transformers_arm(torch.bfloat16),
    }
    questions = read_questions(QuestionOptions(question_file=folder / "held-out"))
    print_table(race(arms, questions))


if __name__ == "__main__":
    tyro.cli(main)
