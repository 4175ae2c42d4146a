"""The `eagle eval` command, which upstream EAGLE's and Spec-Bench's scripts also run."""

import logging
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from eagle.cli.parser import Parser, peek_path
from eagle.cli.printing import print_stats
from eagle.cli.running import Main, announce, as_main, run_command
from eagle.cli.scripts import SCRIPTS, EvalScript
from eagle.evaluation.analysis.summary import stats
from eagle.evaluation.questions.reader import read_questions
from eagle.evaluation.run.options import EvalOptions, read_preset
from eagle.options import flag

if TYPE_CHECKING:
    from eagle.evaluation.run.runner import Run

# `common` names the most used options, which --help lists first.
PARSER = Parser(
    EvalOptions,
    common="""bench_name question_file question_end answer_file paired base_model_path
        ea_model_path drafter tree temperature max_new_tokens batch_size""",
)

# Unlike upstream's scripts, `eagle eval` applies the checkpoint's logits processors.
_EAGLE_EVAL = EvalScript(generation_config="auto")
_log = logging.getLogger(__name__)


def command(arguments: Sequence[str], program: str, script: EvalScript = _EAGLE_EVAL) -> None:
    """Answer a question set. The defaults come from --preset, or without it from `script`.

    `script` describes the script of upstream EAGLE or Spec-Bench that this run imitates, if any.
    """
    preset_path = peek_path("--preset", arguments)
    preset = read_preset(preset_path) if preset_path else None
    defaults = preset.options if preset else script.defaults()
    arguments_with_our_flags = script.with_our_flag_names(arguments)
    options = PARSER.parse(arguments_with_our_flags, program, defaults)
    announce(program, f"answering questions with {options.target.base_model_path}")
    options = script.complete(options)  # This adds the script's default question set and tree.
    options = options.spread()  # This turns --num-gpus-per-model into --device-map.
    questions = read_questions(options.questions)
    from eagle.evaluation.experiments.evaluation import make_runs
    from eagle.evaluation.run.ranks import Ranks, launch, was_launched
    from eagle.evaluation.run.runner import check, evaluate
    from eagle.models.loaded import Models

    ranks = Ranks()
    device = ranks.device(options.target.device)
    target_options = options.on_device(device).target
    models = Models(target_options, fallback_template=script.template, host=options.host)
    paper_results = preset.published_results_for(options) if preset else None
    runs = make_runs(models, options, questions, script.answer_file, paper_results)

    if options.num_gpus_total > 1 and not was_launched():
        # This parent process only validates the options and the questions. It then launches the
        # worker processes, and each of them runs `command` from the start.
        _check_devices(options, runs[0])
        check(runs, questions)
        launch(options.num_gpus_total, _run_rank, list(arguments), program, script)
        return

    if ranks.rank == 0:
        _describe_runs(options, runs)
    for _ in evaluate(runs, questions, ranks):
        pass  # Each answer is written to its file as it is yielded.
    if ranks.rank == 0:
        print_stats(stats(*(run.path for run in runs)))


def script_main(name: str) -> Main:
    """Return the `main` function of one of upstream's or Spec-Bench's scripts."""
    return as_main(partial(command, script=SCRIPTS[name]), name)


def _check_devices(options: EvalOptions, run: "Run") -> None:
    """Check that there is a GPU for each of the processes that --num-gpus-total asks for."""
    from eagle.backends.devices import require_devices

    if run.method.models.hardware.shares_host_cores:
        _log.warning("the %d processes share the CPU, which slows each", options.num_gpus_total)
    require_devices(options.target.device, options.num_gpus_total, asked_by="--num-gpus-total")


def _describe_runs(options: EvalOptions, runs: Sequence["Run"]) -> None:
    """Warn of upstream's flags that are ignored, and say which method writes to which file."""
    for name in ("max_gpu_memory", "load_in_8bit"):
        if getattr(options.upstream, name):
            _log.warning("%s has no effect", flag(name))
    for run in runs:
        if run.method.policy:
            _log.info("%s, %s -> %s", run.method.drafter, run.method.policy, run.path)
        else:
            _log.info("plain decoding -> %s", run.path)


def _run_rank(arguments: Sequence[str], program: str, script: EvalScript) -> None:
    """Run the command in one of the launched processes, and pass on its exit status."""
    status = run_command(partial(command, script=script), arguments, program)
    if status:
        sys.exit(status)
