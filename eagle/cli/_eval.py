"""`eagle eval`, and the gen_* scripts, which are presets of it."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from eagle._errors import require
from eagle._options import DraftOptions, SamplingOptions, TargetOptions, check_range
from eagle.cli._printing import print_stats
from eagle.cli._shell import parse, run_command
from eagle.evaluation._questions import QuestionOptions, read_questions
from eagle.evaluation._stats import stats

Preset = Callable[[DraftOptions], DraftOptions]


@dataclass(frozen=True)
class EvalOptions:
    """Answer a question set and log every round of every turn. Run it again to resume."""

    answer_file: Path | None = None
    """By default BENCH/MODEL_ID-temperature-T.jsonl. It is never overwritten."""
    model_id: str | None = None
    """The run's name; by default the target's and the method's."""
    num_choices: int = 1
    """Answers per question, each with a seed of its own."""
    batch_size: int = 1
    """Conversations decoded together."""
    questions: QuestionOptions = field(default_factory=QuestionOptions)
    target: TargetOptions = field(default_factory=TargetOptions)
    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)

    def __post_init__(self) -> None:
        check_range(self, "num_choices batch_size", 1)
        check_range(self.sampling, "max_new_tokens", 1)


def command(arguments: Sequence[str], program: str, preset: Preset | None = None) -> None:
    options = parse(EvalOptions, arguments, program)
    questions = read_questions(options.questions)
    from eagle._wiring import Method, Models
    from eagle.evaluation._runner import Run, evaluate

    draft = preset(options.draft) if preset else options.draft
    method = Method(Models(options.target), draft, options.sampling)
    model_id = options.model_id or method.name
    name = f"{model_id.replace('/', '-')}-temperature-{options.sampling.temperature}.jsonl"
    path = options.answer_file or Path(options.questions.name) / name
    require(not path.is_dir(), f"--answer-file {path} is a folder")
    logging.getLogger(__name__).info("%s -> %s", method.shape or "plain decoding", path)
    run = Run(
        method, path, model_id, num_choices=options.num_choices, batch_size=options.batch_size
    )
    deque(evaluate([run], questions), maxlen=0)
    print_stats(stats(path))


def _measure_alpha(draft: DraftOptions) -> DraftOptions:
    """A chain, on which the papers define n-alpha, unless the options ask for a tree."""
    asked = (draft.tree, draft.nodes, draft.width, draft.tree_choices)
    upstream = (draft.total_token, draft.depth, draft.top_k)
    return replace(draft, tree="chain") if {*asked, *upstream} == {None} else draft


_PRESETS: dict[str, Preset | None] = {
    "gen_ea_alpha": _measure_alpha,
    "gen_ea_answer": None,
    "gen_baseline_answer": lambda draft: replace(draft, drafter="none"),
}


def run_preset(name: str, arguments: Sequence[str]) -> int:
    return run_command(partial(command, preset=_PRESETS[name]), arguments, name)
