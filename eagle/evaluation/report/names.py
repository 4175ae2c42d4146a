"""The names under which runs, their groups of questions and their scorers are shown."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from eagle.errors import require
from eagle.evaluation.analysis.figures import Figures
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.formatting import UNKNOWN

# A run with one of these properties is not comparable with the others, so the property is added to
# its name.
_CAVEATS = ("lossy", "approximate", "learning")


def file_names(files: Sequence[str]) -> list[str]:
    """Return the shortest names that tell some files apart: stems, paths or numbered paths."""
    stems = [Path(file).stem for file in files]
    for names in (stems, list(files)):
        if len(set(names)) == len(names):
            return names
    return [f"{file} ({number})" for number, file in enumerate(files, start=1)]


def run_names(summaries: Sequence[Summary]) -> list[str]:
    """Return each run's name for tables and legends.

    The name is the run's label or its file. `with_caveats` appends any caveats to it, such as
    "(lossy)".
    """
    require_summaries(summaries)
    default_names = file_names([summary["file"] for summary in summaries])
    return [
        with_caveats(summary.get("label") or default_name, summary)
        for default_name, summary in zip(default_names, summaries, strict=True)
    ]


def require_summaries(summaries: Sequence[object]) -> None:
    """Refuse any item that is not a summary. Users may pass a file's name or a list by mistake."""
    for summary in summaries:
        require(
            isinstance(summary, dict),
            "give each result of stats() as its own argument, such as "
            f"stats({str(summary)[:60]!r})",
        )


def require_variants(variants: Sequence[object]) -> None:
    require(
        all(isinstance(variant, dict) and "per_seed" in variant for variant in variants),
        "give each result of pool_seeds() as its own argument, as in f(*pool_seeds(*files))",
    )


def with_caveats(name: str, run: Summary) -> str:
    """Add a run's caveats to its name, as in `typical (lossy, temperature=0.7)`."""
    words_of_name = name.split("-")
    caveats = [caveat for caveat in _CAVEATS if run.get(caveat) and caveat not in words_of_name]
    # These are the settings, such as `temperature=0.7`, that vary between the compared runs.
    caveats += run.get("unlike_conditions", [])
    return f"{name} ({', '.join(caveats)})" if caveats else name


def groups(summary: Summary) -> Iterator[tuple[str, str, Figures]]:
    """Yield `(kind, name, figures)` for each group of a run's questions, such as each task.

    The whole run comes last, with the kind "all".
    """
    for kind in ("task", "category", "temperature"):
        for name, figures in summary[f"per_{kind}"].items():
            yield kind, name, figures
    for figures in summary["per_turn"]:
        yield "turn", str(figures["turn"]), figures
    yield "all", "", summary


def scorer_names(summary: Summary) -> str:
    return " + ".join(summary.get("scorers", ())) or UNKNOWN
