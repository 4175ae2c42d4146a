"""The options of `eagle doctor`."""

from dataclasses import dataclass, field

from tyro.conf import FlagCreatePairsOff

from eagle.evaluation.questions.reader import QuestionOptions
from eagle.options import DraftOptions, HostOptions, SamplingOptions, TargetOptions, check_range

DOCTOR_SAMPLING = SamplingOptions(max_new_tokens=96)


@dataclass(frozen=True)
class DoctorOptions:
    """Try the fix for each common setup mistake, and name the fix that raises a head's tau.

    Tau is the mean number of tokens that a round emits. It is measured here on a few answers. Pass
    the same options as in the run whose tau is low. If they name no tree, a chain of four tokens is
    drafted.

    Example:
      eagle doctor --base-model-path MODEL --ea-model-path head --bench-name mt_bench
    """

    answers: int = 16
    """Try each change on up to this many answers. More answers can prove smaller gains."""
    system_prompt: str | None = None
    """Start every conversation with this system message. The value `llama2` stands for
    Llama-2-Chat's default message."""
    json: FlagCreatePairsOff[bool] = False
    """Print the report as one JSON object."""
    questions: QuestionOptions = field(default_factory=QuestionOptions)
    target: TargetOptions = field(default_factory=TargetOptions)
    host: HostOptions = field(default_factory=HostOptions)
    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: SamplingOptions = DOCTOR_SAMPLING

    def __post_init__(self) -> None:
        check_range(self, "answers", low=3)
        check_range(self.sampling, "max_new_tokens", low=2)
