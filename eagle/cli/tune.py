"""The `eagle tune` command."""

import json
from collections.abc import Sequence

from eagle.cli.printing import print_few_questions, print_paragraph, print_remarks, print_table
from eagle.cli.running import parse
from eagle.evaluation.replay.options import TuneOptions
from eagle.evaluation.replay.source import Source
from eagle.evaluation.report.display import bounded


def command(arguments: Sequence[str], program: str) -> None:
    given = parse(TuneOptions, arguments, program)
    source = Source(given.answers)
    defaults = TuneOptions(given.answers, given.output, target=source.target)
    options = parse(TuneOptions, arguments, program, default=defaults)
    from eagle.evaluation.replay.recording import models_for
    from eagle.evaluation.tuning.tune import tune_with
    from eagle.tree.rank_paths import EAGLE1_TREE

    report = tune_with(models_for(source, options.target), source, options)
    if options.json:
        print(json.dumps(report))
        return
    print_table(
        ["", "nodes", "levels", "predicted tau", "predicted speedup"],
        [
            [name, tree["nodes"], tree["levels"]]
            + [bounded(tree[key], tree["intervals"][key]) for key in ("tau", "speedup")]
            for name, tree in (("tuned", report), (EAGLE1_TREE, report[EAGLE1_TREE]))
        ],
    )
    print_paragraph(
        f"fitted on {report['fitted_questions']} questions, and judged on "
        f"{len(report['held_out'])} others; use it with --tree-choices {report['file']}"
    )
    print_remarks(report)
    print_few_questions(len(report["held_out"]))
    if report["approximate"]:
        print_paragraph("note: this drafter reads logits at rejected nodes, so tau is approximate")
    if report["speedup"] < 1:
        print_paragraph("note: on this machine, this tree is slower than plain decoding")
