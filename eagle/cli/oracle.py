"""The `eagle oracle` command."""

import json
from collections.abc import Sequence

from eagle.cli.printing import print_few_questions, print_paragraph, print_remarks, print_table
from eagle.cli.running import parse
from eagle.evaluation.replay.options import OracleOptions
from eagle.evaluation.replay.source import Source
from eagle.evaluation.report.display import bounded, number


def command(arguments: Sequence[str], program: str) -> None:
    given = parse(OracleOptions, arguments, program)
    source, draft = Source(given.answers), given.draft
    names_one = draft.drafter != "auto" or draft.ea_model_path or draft.drafter_path
    defaults = OracleOptions(
        given.answers, target=source.target, draft=draft if names_one else source.drafter
    )
    options = parse(OracleOptions, arguments, program, default=defaults)
    from eagle.evaluation.replay.recording import models_for
    from eagle.evaluation.tuning.oracle import oracle_with

    report = oracle_with(models_for(source, options.target), source, options)
    if options.json:
        print(json.dumps(report))
        return
    rows = {
        f"the best tree of {report['nodes']} nodes": report,
        f"the best chain of up to {report['levels']}": report["chain"],
        **({f"the run ({report['run']['drafter']})": report["run"]} if report["run"] else {}),
    }
    print_table(
        ["", "tau", "nodes per round"],
        [
            [name, bounded(each["tau"], each["intervals"]["tau"]), number(each["nodes_per_round"])]
            for name, each in rows.items()
        ],
    )
    print_paragraph(f"The drafter is {report['drafter']}, on {report['questions']} questions.")
    print_remarks(report)
    print_few_questions(report["questions"])
