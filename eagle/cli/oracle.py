"""The `eagle oracle` command."""

import json
from collections.abc import Sequence
from typing import Any

from eagle.cli.parser import Parser
from eagle.cli.printing import print_paragraph, print_remarks, print_table, warn_if_few_questions
from eagle.cli.running import announce
from eagle.evaluation.replay.options import OracleOptions
from eagle.evaluation.replay.source import Source
from eagle.evaluation.report.formatting import format_with_interval, number

# `common` names the most used options, which --help lists first.
PARSER = Parser(OracleOptions, common="nodes levels width ea_model_path drafter")


def command(arguments: Sequence[str], program: str) -> None:
    # The flags are parsed twice. The first pass finds the answer file, whose target and drafter are
    # the defaults of the second pass.
    first_pass = PARSER.parse(arguments, program)
    announce(program, f"finding the best trees for the answers in {first_pass.answers}")
    source = Source(first_pass.answers)

    draft = first_pass.draft
    names_a_drafter = draft.drafter != "auto" or draft.ea_model_path or draft.drafter_path
    if not names_a_drafter:
        draft = source.drafter
    defaults = OracleOptions(first_pass.answers, target=source.target, draft=draft)
    options = PARSER.parse(arguments, program, defaults)
    from eagle.evaluation.replay.recording import models_for
    from eagle.evaluation.tuning.oracle import oracle_with

    report = oracle_with(models_for(source, options.target, options.host), source, options)
    if options.json:
        print(json.dumps(report))
    else:
        _print_report(report)


def _print_report(report: dict[str, Any]) -> None:
    rows = [
        _row(f"the best tree of {report['nodes']} nodes", report),
        _row(f"the best chain of up to {report['levels']}", report["chain"]),
    ]
    if report["run"]:
        rows.append(_row(f"the run ({report['run']['drafter']})", report["run"]))
    print_table(["", "tau", "nodes per round"], rows)
    print_paragraph(f"The drafter is {report['drafter']}, on {report['questions']} questions.")
    print_remarks(report)
    warn_if_few_questions(report["questions"])


def _row(name: str, figures: dict[str, Any]) -> list[str]:
    tau = format_with_interval(figures["tau"], figures["intervals"]["tau"])
    return [name, tau, number(figures["nodes_per_round"])]
