"""The `eagle sweep` command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from eagle.cli.parser import Parser
from eagle.cli.printing import print_paragraph, print_table, print_titled
from eagle.cli.running import announce
from eagle.errors import EagleError, require
from eagle.evaluation.analysis.pooling import variants_of
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.questions.reader import Question, read_questions
from eagle.evaluation.report.names import run_names
from eagle.evaluation.report.paper import latex
from eagle.evaluation.report.ranking import leaderboard, rankings
from eagle.evaluation.report.variant_tables import variant_tables
from eagle.evaluation.run.grid import SweepFile, SweepOptions, TrainedHead, read_sweep
from eagle.train.sweeping.cells import CellTrainer, is_finished
from eagle.train.sweeping.plan import TrainingCell, TrainingPlan, plan_training
from eagle.utils.files import atomic, exclusive

# A file that begins with this line is an earlier sweep's table, and may be overwritten.
_TABLE_SIGNATURE = "% Written by eagle sweep.\n"

# `common` names the most used options, which --help lists first.
PARSER = Parser(
    SweepOptions, common="output_dir replay base_model_path ea_model_path bench_name question_end"
)


def command(arguments: Sequence[str], program: str) -> None:
    # The TOML file must be the first argument. It is read before the flags, because it holds their
    # defaults.
    if not arguments or arguments[0].startswith("-"):
        PARSER.parse(arguments, program)  # This prints the help if it was asked for.
        raise EagleError("give the sweep's TOML file first")
    file = read_sweep(Path(arguments[0]))
    options = PARSER.parse(arguments, program, file.options)
    announce(program, f"running the grid in {options.file} on {options.target.base_model_path}")
    if file.train is not None:
        _train_and_decode(file, options)
        return

    require(
        options.cell is None and not options.list_cells,
        f"--cell and --list-cells concern the cells of [train.grid], and {options.file} has none",
    )
    summaries = _decode(file, options, read_questions(options.questions))
    if summaries:
        _print_leaderboards(summaries)
        page = options.folder / "report.html"
        print_paragraph(f"wrote {page}; `eagle stats FILE --base FILE` explains each run")


def _decode(
    file: SweepFile,
    options: SweepOptions,
    questions: Sequence[Question],
    heads: Sequence[TrainedHead] = (),
) -> list[Summary]:
    from eagle.evaluation.experiments.sweep import Sweep
    from eagle.evaluation.run.ranks import Ranks
    from eagle.models.loaded import Models

    ranks = Ranks()
    options = options.on_device(ranks.device(options.target.device))
    sweep = Sweep(Models(options.target, host=options.host), options, file.decodings, heads)
    return sweep.run(questions, ranks)


def _train_and_decode(file: SweepFile, options: SweepOptions) -> None:
    """Train the cells that the options ask for. If no cell is left to wait for, decode them all."""
    plan = plan_training(file.train, file.distill, options.file, options.folder, options.target)
    trainer = CellTrainer(plan)
    if options.list_cells:
        cells = enumerate(plan.cells)
        rows = [[str(number), cell.name, trainer.state_of(cell)] for number, cell in cells]
        print_table(["cell", "name", "state"], rows)
        return

    require(
        options.cell is None or options.cell < len(plan.cells),
        f"--cell must be from 0 to {len(plan.cells) - 1}, because {options.file} has "
        f"{len(plan.cells)} cells",
    )
    questions = read_questions(options.questions)
    _check_decoding(file, options, plan)
    own_cells = plan.cells if options.cell is None else [plan.cells[options.cell]]
    trainer.train(own_cells)

    # Cells that end together take turns. The first decodes, and the others find nothing to do.
    with exclusive(options.folder / "report.html", wait_for="the decoding"):
        failures = {cell.name: trainer.failure_of(cell) for cell in plan.cells}
        heads = [cell.head for cell in plan.cells if is_finished(cell)]
        num_open = len(plan.cells) - len(heads) - sum(map(bool, failures.values()))
        if num_open:
            print_paragraph(f"cells still to train: {num_open}; the last to end writes the report")
            failures = {cell.name: failures[cell.name] for cell in own_cells}
        elif heads:
            trainer.check_stored_heads()  # Another task may have read another version of the file.
            failed_cells = [cell for cell in plan.cells if failures[cell.name]]
            summaries = _decode(file, options, questions, heads)
            _report_variants(summaries, options, questions, failed_cells)

    failed = [f"{name}: {failure}" for name, failure in failures.items() if failure]
    require(not failed, f"these cells failed, and a rerun tries them again: {'; '.join(failed)}")


def _check_decoding(file: SweepFile, options: SweepOptions, plan: TrainingPlan) -> None:
    """Refuse now what would otherwise stop the sweep only after all its training."""
    from eagle.evaluation.experiments.sweep import check_grid_for_training
    from eagle.evaluation.run.ranks import Ranks
    from eagle.models.loaded import Models

    require(Ranks().count == 1, "a sweep starts its own training processes, so start it only once")
    models = Models(options.target, host=options.host)
    check_grid_for_training(models, options, file.decodings, len(plan.cells))
    table = options.folder / "table.tex"
    require(
        not table.exists() or table.read_bytes().startswith(_TABLE_SIGNATURE.encode()),
        f"{table} exists and is not an earlier sweep's table; choose another --output-dir",
    )


def _report_variants(
    summaries: Sequence[Summary],
    options: SweepOptions,
    questions: Sequence[Question],
    failed_cells: Sequence[TrainingCell],
) -> None:
    """Print the variants, and write their table for a paper."""
    files = [summary["file"] for summary in summaries]
    bases = [summary.get("base_file") for summary in summaries]
    asked_ids = {str(question.question_id) for question in questions}
    variants = variants_of(files, bases, {}, only_question_ids=asked_ids)
    for text_table in variant_tables(variants):
        print_titled(text_table)

    # The table leaves out the speeds, so that every run of the sweep gives the same one.
    without_speeds = [_without_speeds(variant) for variant in variants]
    # A seed that diverged is missing from its variant's mean, which flatters that variant.
    notes = [
        f"{cell.variant}: seed {cell.head.seed} failed, and is left out." for cell in failed_cells
    ]
    text = latex(*without_speeds, notes=notes)
    table = options.folder / "table.tex"
    with atomic(table) as scratch:
        scratch.write_text(f"{_TABLE_SIGNATURE}{text}\n", encoding="utf-8")
    print_paragraph(f"wrote {options.folder / 'report.html'} and {table}")


def _without_speeds(figures: Summary) -> Summary:
    """Return the figures of a variant and of its groups of questions, without their speedups."""
    kept = figures | {"speedup": None, "predicted_speedup": None}
    for grouping in figures.keys() & {"per_task", "per_category"}:
        kept[grouping] = {name: _without_speeds(group) for name, group in figures[grouping].items()}
    return kept


def _print_leaderboards(summaries: Sequence[Summary]) -> None:
    files = [summary["file"] for summary in summaries]
    names_by_file = dict(zip(files, run_names(summaries), strict=True))
    for ranking in rankings(summaries):
        table = leaderboard(ranking, names_by_file)
        print_titled(replace(table, notes=ranking.notes))
