"""The `eagle check` command, which checks either a training run or a GPU."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from eagle.cli.parser import Parser
from eagle.cli.running import announce
from eagle.cli.train import parse_training
from eagle.errors import require
from eagle.train.options import TrainOptions

_DESCRIPTION = """Check a target, a head and data for faults that would waste a training run.
It takes the options of `eagle train`, and writes nothing. It also states the run's tokens, steps,
disk and memory. With --plan it stops there, and needs only the target's config and tokenizer.

Example:
  eagle check --data data.jsonl --ea-model-path head

With --device cuda and no other option but --report-file FILE and --part NAME, it tests and times
the GPU's fast paths instead."""

# `common` names the most used options, which --help lists first.
PARSER = Parser(
    TrainOptions,
    common="data base_model_path head init_from recipe plan device",
    description=_DESCRIPTION,
)


def command(arguments: Sequence[str], program: str) -> int:
    # The GPU check takes only these three flags. With any other flag, the command checks a training
    # run.
    gpu_parser = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    gpu_parser.add_argument("--device", default="auto")
    gpu_parser.add_argument("--report-file", "--report_file", type=Path)
    gpu_parser.add_argument("--part", action="append", default=[])
    gpu_options, other_arguments = gpu_parser.parse_known_args(arguments)

    if gpu_options.device.startswith("cuda") and not other_arguments:
        announce(program, f"testing and timing the fast paths on {gpu_options.device}")
        return _check_gpu(gpu_options.device, gpu_options.report_file, gpu_options.part)

    require(
        not (gpu_options.report_file or gpu_options.part),
        "--report-file and --part go with --device cuda and no other option",
    )
    options = parse_training(arguments, program, PARSER)
    announce(program, f"checking a training run for {options.target.base_model_path}")
    _check_training(options)
    return 0


def _check_gpu(device: str, report_file: Path | None, parts: list[str]) -> int:
    from eagle.gpu_check.run import run_gpu_check

    if report_file is None:
        report_file = _unused_report_path()
    if run_gpu_check(device, report_file, parts):
        print(f"nothing failed; see {report_file}")
        return 0
    print(f"some checks failed; see {report_file}")
    return 1


def _unused_report_path() -> Path:
    """Return the first of gpu-check.json, gpu-check-2.json and so on that does not exist."""
    path = Path("gpu-check.json")
    number = 1
    while path.exists():
        number += 1
        path = Path(f"gpu-check-{number}.json")
    return path


def _check_training(options: TrainOptions) -> None:
    """Run the checks that need no weights, and then the others if the weights can be used."""
    from eagle.train.checks.findings import report
    from eagle.train.checks.numbers import check_against_transformers, check_numbers
    from eagle.train.checks.preflight import check_plan
    from eagle.train.plan import plan
    from eagle.train.server_checks import check_server
    from eagle.train.setup import Setup

    is_sharded = options.tensor_parallel > 1  # This one process cannot run a sharded target.
    skips_weights = options.plan or is_sharded or _lacks_weights(options)
    # With `audits=math.inf`, the loss mask of every conversation is checked.
    setup = Setup(replace(options, plan=skips_weights), audits=math.inf)
    report(chain(check_plan(setup), plan(setup)))
    if skips_weights:
        print("every check that needs no weights passed")
        return

    report(check_server(setup))
    # A head's initialization depends on the magnitude of the target's features. For a check, it is
    # enough to measure that magnitude on four conversations.
    initial_head, _ = setup.initial_head(scale_samples=4)
    report(chain(check_numbers(setup, initial_head), check_against_transformers(setup)))
    print(f"every check passed on {setup.models.placement.device}")


def _lacks_weights(options: TrainOptions) -> bool:
    """Say whether the target is a local folder that has a config, but no weights."""
    from eagle.nn.checkpoint import weight_files

    folder = Path(options.target.base_model_path).expanduser()
    if not (folder / "config.json").exists():
        return False
    return not any(file.exists() for file in weight_files(folder))
