"""The `eagle eval` command."""

import logging
import sys
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from eagle.cli.printing import print_stats
from eagle.cli.running import Main, as_main, parse, parse_path, run_command
from eagle.cli.scripts import SCRIPTS, EvalScript
from eagle.evaluation.analysis.summary import stats
from eagle.evaluation.questions.reader import read_questions
from eagle.evaluation.run.options import EvalOptions, read_preset
from eagle.options import flag

if TYPE_CHECKING:
    from eagle.evaluation.run.runner import Run

_log = logging.getLogger(__name__)


def command(arguments: Sequence[str], program: str, script: EvalScript | None = None) -> None:
    script = script or EvalScript(generation_config="auto")
    path = parse_path("--preset", arguments)
    preset = read_preset(path) if path else None
    defaults = preset.options if preset else script.defaults()
    given = parse(EvalOptions, script.respelled(arguments), program, default=defaults)
    options = script.complete(given).spread()
    questions = read_questions(options.questions)
    from eagle.evaluation.run.evaluation import make_runs
    from eagle.evaluation.run.ranks import Ranks, launch, was_launched
    from eagle.evaluation.run.runner import check, evaluate
    from eagle.models.loaded import Models

    ranks = Ranks()
    target = options.on_device(ranks.device(options.target.device)).target
    models = Models(target, fallback_template=script.template)
    published = preset.published_for(options) if preset else None
    runs = make_runs(models, options, questions, script.answer_file, published)
    if options.num_gpus_total > 1 and not was_launched():
        _check_gpus(options, runs[0])
        check(runs, questions)
        launch(options.num_gpus_total, _run_rank, list(arguments), program, script)
        return
    if ranks.rank == 0:
        _announce(options, runs)
    deque(evaluate(runs, questions, ranks), maxlen=0)
    if ranks.rank == 0:
        print_stats(stats(*(run.path for run in runs)))


def _check_gpus(options: EvalOptions, run: "Run") -> None:
    from eagle.models.devices import find_device

    device = run.method.models.placement.device
    if device.type == "cpu":
        _log.warning("the %d processes share the CPU, which slows each", options.num_gpus_total)
    elif device.index is None:
        find_device(f"cuda:{options.num_gpus_total - 1}", asked_by="--num-gpus-total")


def _announce(options: EvalOptions, runs: Sequence["Run"]) -> None:
    for name in ("max_gpu_memory", "load_in_8bit"):
        if getattr(options.upstream, name):
            _log.warning("%s has no effect", flag(name))
    for run in runs:
        method = run.method
        what = f"{method.drafter}, {method.policy}" if method.policy else "plain decoding"
        _log.info("%s -> %s", what, run.path)


def _run_rank(arguments: Sequence[str], program: str, script: EvalScript) -> None:
    if status := run_command(partial(command, script=script), arguments, program):
        sys.exit(status)


def script_main(name: str) -> Main:
    """Return the `main` function of one of upstream's or Spec-Bench's scripts."""
    return as_main(partial(command, script=SCRIPTS[name]), name)
