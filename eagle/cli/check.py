"""The `eagle check` command."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING

from eagle.errors import require

if TYPE_CHECKING:
    from eagle.train.options import TrainOptions

_DESCRIPTION = """Check a target, a head and data for faults that would waste a training run.
It takes the options of `eagle train`, and writes nothing. It also states the run's tokens, steps,
disk and memory. With --plan it stops there, and needs only the target's config and tokenizer.

Example:
  eagle check --data data.jsonl --ea-model-path head

With --device cuda and no other option but --report-file FILE and --part NAME, it tests and times
the GPU's fast paths instead."""


def command(arguments: Sequence[str], program: str) -> int:
    """The GPU check is parsed by argparse, because it must run where tyro is not installed."""
    parser = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--report-file", "--report_file", type=Path)
    parser.add_argument("--part", action="append", default=[])
    own, others = parser.parse_known_args(arguments)
    if others or not own.device.startswith("cuda"):
        fits = not (own.report_file or own.part)
        require(fits, "--report-file and --part go with --device cuda and no other option")
        _check_training(arguments, program)
        return 0
    from eagle.gpu_check.run import run_gpu_check

    report_file = own.report_file or _unused_name()
    passed = run_gpu_check(own.device, report_file, own.part)
    print(f"{'nothing failed' if passed else 'some checks failed'}; see {report_file}")
    return 0 if passed else 1


def _unused_name() -> Path:
    names = chain(["gpu-check.json"], (f"gpu-check-{number}.json" for number in count(2)))
    return next(path for path in map(Path, names) if not path.exists())


def _check_training(arguments: Sequence[str], program: str) -> None:
    from eagle.cli.train import parse_training

    options = parse_training(arguments, program, _DESCRIPTION)
    from eagle.train import checks
    from eagle.train.plan import plan
    from eagle.train.server_checks import check_server
    from eagle.train.setup import Setup

    # One process cannot run a sharded target.
    only_plans = options.plan or options.tensor_parallel > 1 or _lacks_weights(options)
    setup = Setup(replace(options, plan=only_plans), audits=math.inf)
    checks.report(chain(checks.check_plan(setup), plan(setup)))
    if only_plans:
        print("every check that needs no weights passed")
        return
    checks.report(check_server(setup))
    head, _ = setup.first_head(scale_samples=4)
    checks.report(
        chain(checks.check_numbers(setup, head), checks.check_against_transformers(setup))
    )
    print(f"every check passed on {setup.models.placement.device}")


def _lacks_weights(options: "TrainOptions") -> bool:
    from eagle.nn.checkpoint import weight_files

    folder = Path(options.target.base_model_path).expanduser()
    return (folder / "config.json").exists() and not any(map(Path.exists, weight_files(folder)))
