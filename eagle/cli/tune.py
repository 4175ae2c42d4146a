"""The `eagle tune` command."""

import json
from collections.abc import Sequence
from typing import Any

from eagle.cli.parser import Parser
from eagle.cli.printing import print_paragraph, print_remarks, print_table, warn_if_few_questions
from eagle.cli.running import announce
from eagle.evaluation.replay.options import TuneOptions
from eagle.evaluation.replay.source import Source
from eagle.evaluation.report.formatting import format_with_interval

# `common` names the most used options, which --help lists first.
PARSER = Parser(TuneOptions, common="output nodes levels width ea_model_path drafter")


def command(arguments: Sequence[str], program: str) -> None:
    # The flags are parsed twice. The first pass finds the answer file, whose target is the default
    # of the second pass.
    first_pass = PARSER.parse(arguments, program)
    announce(program, f"fitting a tree to the answers in {first_pass.answers}")
    source = Source(first_pass.answers)
    defaults = TuneOptions(first_pass.answers, first_pass.output, target=source.target)
    options = PARSER.parse(arguments, program, defaults)
    from eagle.evaluation.replay.recording import models_for
    from eagle.evaluation.tuning.tune import tune_with

    report = tune_with(models_for(source, options.target, options.host), source, options)
    if options.json:
        print(json.dumps(report))
    else:
        _print_report(report)


def _print_report(report: dict[str, Any]) -> None:
    from eagle.tree.rank_paths import EAGLE1_TREE

    print_table(
        ["", "nodes", "levels", "predicted tau", "predicted speedup"],
        [_tree_row("tuned", report), _tree_row(EAGLE1_TREE, report[EAGLE1_TREE])],
    )
    held_out_count = len(report["held_out"])
    print_paragraph(
        f"fitted on {report['fitted_questions']} questions, and judged on "
        f"{held_out_count} others; use it with --tree-choices {report['file']}"
    )
    print_remarks(report)
    warn_if_few_questions(held_out_count)
    if report["approximate"]:
        print_paragraph("note: this drafter reads logits at rejected nodes, so tau is approximate")
    if report["speedup"] is not None and report["speedup"] < 1:
        print_paragraph("note: on this machine, this tree is slower than plain decoding")


def _tree_row(name: str, tree: dict[str, Any]) -> list[Any]:
    tau = format_with_interval(tree["tau"], tree["intervals"]["tau"])
    speedup = format_with_interval(tree["speedup"], tree["intervals"]["speedup"])
    return [name, tree["nodes"], tree["levels"], tau, speedup]
