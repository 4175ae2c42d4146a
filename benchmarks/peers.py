"""Time our decoding beside other engines at the same precision, plain and speculating.

    python benchmarks/peers.py 1.7B int4 CONVERTED --llama-cpp llama.cpp \\
        --ik-llama-cpp ik_llama.cpp --openvino OPENVINO/bin/python

CONVERTED is a folder that keeps the models in the peers' formats. The two checkouts must have been
built in their `build` folders. OPENVINO is an environment with openvino-genai, optimum-intel and
nncf. Each peer's settings are first tuned on three prompts that are in no benchmark.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from racing import (
    LARGE_TARGET,
    Arm,
    Prompts,
    Result,
    Results,
    news_tokens,
    one_at_a_time,
    our_arm,
    our_method,
    print_header,
    print_row,
    race,
    same_ids_cell,
    speedup_cell,
    standard_prompts,
    totals_of,
)
from workers import Worker

from eagle.builder.method import Method
from eagle.evaluation.analysis.metrics import Totals
from eagle.evaluation.peers.llama_server import GGUF_TYPES, LlamaCheckout
from eagle.evaluation.peers.llama_tuning import (
    TUNING_TOKENS,
    Settings,
    fastest_settings,
    fastest_speculation,
    tuning_prompts,
)
from eagle.models.loaded import Models
from eagle.options import DEFAULT_TARGET, TargetOptions

TARGETS = {"135M": DEFAULT_TARGET, "1.7B": LARGE_TARGET}
OPENVINO_FORMATS = {"none": "fp16", "int8": "int8", "int4": "int4"}
CONTEXT = 1024
PREFILL_TOKENS = 512
PREFILLS = 3
OURS_PLAIN = "ours, plain"
OURS_SPECULATING = "ours, speculating"

Choices = Mapping[str, tuple[object, ...]]
Start = Callable[[Settings], AbstractContextManager[Arm]]
"""A function that runs a peer with some settings, for as long as a `with` statement lasts."""


def peer_result(tokens: int, seconds: float) -> Result:
    return Result([], Totals(tokens, seconds, rounds=None, round_tokens=None))


def attention_flags(settings: Settings) -> list[object]:
    return ["--flash-attn", settings["flash_attention"]]


@contextmanager
def llama_arm(checkout: LlamaCheckout, model: Path, flags: list[object]) -> Iterator[Arm]:
    with checkout.serve(model, CONTEXT, *flags) as server:

        def answer(prompts: Prompts, max_new_tokens: int) -> Result:
            (prompt,) = prompts
            started = time.perf_counter()
            timings = server.complete(list(prompt), max_new_tokens)["timings"]
            return peer_result(timings["predicted_n"], time.perf_counter() - started)

        yield answer


@dataclass
class Peers:
    """Starts each peer's arms, which run until `resources` is closed."""

    method: Method
    converted: Path
    resources: ExitStack
    llama_cpp: LlamaCheckout
    """llama.cpp's tools convert the models for its fork too."""

    @property
    def precision(self) -> str:
        return self.method.models.placement.precision

    @property
    def plain_choices(self) -> Choices:
        """The settings to try for plain decoding in llama.cpp and in its fork."""
        types = ("f16", "bf16") if self.precision == "none" else (GGUF_TYPES[self.precision],)
        return {"type": types, "flash_attention": ("on", "off")}

    def gguf(self, settings: Settings) -> Path:
        return self.llama_cpp.gguf(self.method.models.target.folder, str(settings["type"]))

    def tuned(self, start: Start, choices: Choices) -> tuple[Arm, Settings]:
        """Find the fastest of the `choices`, and return an arm that runs with those settings."""
        prompts = tuning_prompts(self.method)

        def tokens_per_second(settings: Settings) -> float:
            with start(settings) as arm:
                results = race({"peer": arm}, one_at_a_time(prompts), TUNING_TOKENS)
            return totals_of(results["peer"]).tokens_per_second or 0.0

        settings = fastest_settings(choices, tokens_per_second)
        print(f"The fastest settings are {settings}.", file=sys.stderr)
        return self.resources.enter_context(start(settings)), settings

    def llama_cpp_arms(self) -> dict[str, Arm]:
        def start(settings: Settings) -> AbstractContextManager[Arm]:
            return llama_arm(self.llama_cpp, self.gguf(settings), attention_flags(settings))

        plain, settings = self.tuned(start, self.plain_choices)
        model = self.gguf(settings)
        flags = fastest_speculation(self.llama_cpp, model, self.method, attention_flags(settings))
        speculating = self.resources.enter_context(llama_arm(self.llama_cpp, model, flags))
        return {"llama.cpp, plain": plain, "llama.cpp, speculating": speculating}

    def ik_llama_cpp_arms(self, source: Path) -> dict[str, Arm]:
        checkout = LlamaCheckout(source, self.converted)
        draft_model = self.method.draft_model

        def start(settings: Settings) -> AbstractContextManager[Arm]:
            # Without --log-disable, the fork leaves a log in the working directory.
            flags = ["--log-disable", *attention_flags(settings)]
            if settings["repacks"]:
                flags.append("--run-time-repack")
            if settings.get("ngram_drafts"):
                stage = "ngram-simple:n_max={ngram_drafts},ngram_size_m={ngram_drafts}"
                flags += ["--spec-type", (stage + ",ngram_size_n={ngram}").format(**settings)]
            if draft_model and settings.get("drafts"):
                draft_file = self.llama_cpp.gguf(draft_model.folder, str(settings["draft_type"]))
                stage = "draft:n_max={drafts},p_min={min_probability}".format(**settings)
                flags += ["--model-draft", draft_file, "--spec-type", stage]
            return llama_arm(checkout, self.gguf(settings), flags)

        plain, plain_settings = self.tuned(start, {**self.plain_choices, "repacks": (True, False)})
        choices: Choices = {"ngram_drafts": (4, 2, 8), "ngram": (3, 2)}
        if draft_model:
            choices = {
                "drafts": (3, 2, 6),
                "draft_type": ("q8_0", "q4_0"),
                "min_probability": (0, 0.6),
                "ngram_drafts": (0, 6),
                "ngram": (3,),
            }
        settled = {name: (value,) for name, value in plain_settings.items()}
        speculating, _ = self.tuned(start, {**settled, **choices})
        return {"ik_llama.cpp, plain": plain, "ik_llama.cpp, speculating": speculating}

    def openvino_arms(self, python: Path) -> dict[str, Arm]:
        target_folder = self.method.models.target.folder
        model = self.for_openvino(python, target_folder, OPENVINO_FORMATS[self.precision])
        draft_model = self.method.draft_model

        @contextmanager
        def start(settings: Settings) -> Iterator[Arm]:
            pipeline: dict[str, object] = {
                "model": str(model),
                "threads": torch.get_num_threads(),
                "precision": settings["arithmetic"],
            }
            options: dict[str, Any] = {}
            if drafter := settings.get("drafter"):
                options["num_assistant_tokens"] = settings["drafts"]
                if drafter == "lookup" or draft_model is None:
                    pipeline["prompt_lookup"] = True
                    options["max_ngram_size"] = 3
                else:
                    draft_folder = self.for_openvino(python, draft_model.folder, str(drafter))
                    pipeline["draft_model"] = str(draft_folder)

            with Worker(python, "openvino_worker.py", json.dumps(pipeline)) as generate:

                def answer(prompts: Prompts, max_new_tokens: int) -> Result:
                    (prompt,) = prompts
                    reply = generate(prompt=list(prompt), max_new_tokens=max_new_tokens, **options)
                    return peer_result(reply["tokens"], reply["seconds"])

                yield answer

        arithmetic = (
            ("bf16", "f32") if self.method.models.hardware.has_native_bfloat16() else ("f32",)
        )
        plain, _ = self.tuned(start, {"arithmetic": arithmetic})
        drafters = ("int8", "int4", "lookup") if draft_model else ("lookup",)
        choices = {"drafts": (3, 2, 5), "arithmetic": arithmetic, "drafter": drafters}
        speculating, _ = self.tuned(start, choices)
        return {"OpenVINO GenAI, plain": plain, "OpenVINO GenAI, speculating": speculating}

    def for_openvino(self, python: Path, model: Path, weight_format: str) -> Path:
        """Convert a model with optimum-intel's defaults for a format, and return the new folder."""
        folder = self.converted / f"openvino-{model.name}-{weight_format}"
        if not folder.exists():
            command = [python.with_name("optimum-cli"), "export", "openvino", "--model", model]
            command += ["--task", "text-generation-with-past", "--weight-format", weight_format]
            subprocess.run([*map(str, command), folder], check=True, stdout=sys.stderr)
        return folder


def print_table(decoding: Results, prefills: Results) -> None:
    print_header("", "Tokens/s", "Our lead", "Prompt tokens/s")
    for name, results in decoding.items():
        speedup = ""
        if name != OURS_SPECULATING:
            speedup = speedup_cell(decoding[OURS_SPECULATING], results)
        prefill_speed = ""
        if name in prefills:
            prefill_speed = f"{PREFILLS * PREFILL_TOKENS / totals_of(prefills[name]).wall_time:.0f}"
        print_row(name, f"{totals_of(results).tokens_per_second:.1f}", speedup, prefill_speed)

    tau = totals_of(decoding[OURS_SPECULATING]).tau
    same_ids = same_ids_cell(decoding[OURS_SPECULATING], decoding[OURS_PLAIN])
    print(f"\nOur tau is {tau:.2f}, and {same_ids} answers have the ids of our plain decoding.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS, help="The size of SmolLM2.")
    parser.add_argument("precision", choices=GGUF_TYPES, help="The value of --quantize.")
    parser.add_argument("converted", type=Path, help="A folder that keeps the converted models.")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="A checkout of llama.cpp.")
    parser.add_argument("--ik-llama-cpp", type=Path, help="A checkout of ik_llama.cpp.")
    parser.add_argument("--openvino", type=Path, help="The Python that has OpenVINO GenAI.")
    options = parser.parse_args()
    options.converted.mkdir(parents=True, exist_ok=True)
    os.environ["CI"] = "true"  # With this, OpenVINO's tools send no usage statistics.

    target = TARGETS[options.target]
    models = Models(TargetOptions(target, device="cpu", quantize=options.precision))
    models.cores.ignore_other_processes()
    # The small model has a head. The large one is drafted by the small one, in every engine.
    drafting: dict[str, Any] = {} if target == DEFAULT_TARGET else {"drafter_path": DEFAULT_TARGET}
    arms = {
        OURS_PLAIN: our_arm(models, drafter="none"),
        OURS_SPECULATING: our_arm(models, **drafting),
    }

    with ExitStack() as resources:
        llama_cpp = LlamaCheckout(options.llama_cpp, options.converted)
        peers = Peers(our_method(models, **drafting), options.converted, resources, llama_cpp)
        arms |= peers.llama_cpp_arms()
        if options.ik_llama_cpp:
            arms |= peers.ik_llama_cpp_arms(options.ik_llama_cpp)
        if options.openvino:
            arms |= peers.openvino_arms(options.openvino)
        decoding = race(arms, one_at_a_time(standard_prompts(models)))

        # A prefill is timed as an answer of one token to a long prompt.
        news = news_tokens(models)
        texts = [news[i * PREFILL_TOKENS : (i + 1) * PREFILL_TOKENS] for i in range(PREFILLS)]
        plain_arms = {name: arm for name, arm in arms.items() if name.endswith("plain")}
        print_table(decoding, race(plain_arms, one_at_a_time(texts), max_new_tokens=1))


if __name__ == "__main__":
    main()
