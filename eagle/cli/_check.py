"""`eagle check`."""

from collections.abc import Sequence
from itertools import chain

from eagle.cli._train import parse_training


def command(arguments: Sequence[str], program: str) -> None:
    options = parse_training(arguments, program)
    from eagle.train import _checks as checks
    from eagle.train._setup import Setup

    setup = Setup(options)
    checks.report(checks.check_plan(setup))
    head, _ = setup.first_head(scale_samples=4)
    checks.report(
        chain(checks.check_numbers(setup, head), checks.check_against_transformers(setup))
    )
    print(f"sound on {setup.models.placement.device}")
