"""The options of `eagle eval`, and presets that hold them."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter
from tyro.conf import FlagCreatePairsOff

from eagle.errors import require
from eagle.evaluation.answers.schema import Published
from eagle.evaluation.questions.reader import QuestionOptions
from eagle.options import DraftOptions, SamplingOptions, TargetOptions, check_range, flag
from eagle.utils.option_files import make_options, read_toml
from eagle.utils.records import validate

# This is Meta's exact default for Llama-2-Chat. Upstream uses it for Llama 2 and Llama 3.
_LLAMA2_SYSTEM_PROMPT = (
    "You are a helpful, respectful and honest assistant. Always answer as helpfully as possible, "
    "while being safe.  Your answers should not include any harmful, unethical, racist, sexist, "
    "toxic, dangerous, or illegal content. Please ensure that your responses are socially unbiased "
    "and positive in nature.\n\nIf a question does not make any sense, or is not factually "
    "coherent, explain why instead of answering something not correct. If you don't know the "
    "answer to a question, please don't share false information."
)


DEFAULT_ANSWER_FILE = "{bench}/{model_id}-temperature-{temperature}.jsonl"


def system_message(system_prompt: str | None) -> str | None:
    return _LLAMA2_SYSTEM_PROMPT if system_prompt == "llama2" else system_prompt or None


@dataclass(frozen=True)
class UpstreamOptions:
    """Flags that upstream EAGLE's scripts take."""

    use_eagle3: FlagCreatePairsOff[bool] = False
    """This has no effect, because the kind of head is read from its tensors."""
    num_gpus_per_model: int = 1
    """A value over 1 means --device-map auto, which uses all the visible GPUs."""
    max_gpu_memory: str | None = None
    """This has no effect."""
    load_in_8bit: FlagCreatePairsOff[bool] = False
    """This has no effect. The target is loaded as it is stored."""


@dataclass(frozen=True)
class RunOptions:
    """The options that `eagle eval` and `eagle sweep` share."""

    batch_size: int = 1
    """The number of conversations that are decoded together."""
    num_choices: int = 1
    """The number of answers to each question. Each has its own seed."""
    system_prompt: str | None = None
    """A system message for every conversation. llama2 stands for Llama-2-Chat's default message."""
    trace_trees: bool = False
    """Also log each round's tree, for `eagle report`. The logging is not timed."""
    questions: QuestionOptions = field(default_factory=QuestionOptions)
    target: TargetOptions = field(default_factory=TargetOptions)
    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)

    def __post_init__(self) -> None:
        check_range(self, "num_choices batch_size", 1)
        check_range(self.sampling, "max_new_tokens", 1)

    @property
    def system_message(self) -> str | None:
        return system_message(self.system_prompt)

    def on_device(self, device: str) -> Self:
        return replace(self, target=replace(self.target, device=device))


@dataclass(frozen=True)
class _OutputOptions:
    """As the last base of `EvalOptions`, these come first in the help."""

    answer_file: Path | None = None
    """The file to append to. The default is BENCH/MODEL_ID-temperature-T.jsonl."""
    paired: bool = False
    """Also answer each question with plain decoding, to measure the speedup fairly."""
    # The file for the answers of --paired, which it implies. The default is the answer file's name
    # with -baseline added.
    base_file: Path | None = None
    model_id: str | None = None
    """The name of the run. The default joins the names of the target and the method."""
    preset: Path | None = None
    """A TOML file of options, such as a paper's from configs/papers/. Flags override it."""


@dataclass(frozen=True)
class EvalOptions(RunOptions, _OutputOptions):
    """Answer a question set, and log every round of every turn. Run it again to resume.

    Example:
      eagle eval --bench-name mt_bench --question-end 4 --paired --answer-file run.jsonl
    """

    num_gpus_total: int = 1
    """Share the questions among this many processes. Each gets its own GPU, if there are GPUs."""
    upstream: UpstreamOptions = field(default_factory=UpstreamOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "num_gpus_total", 1)
        check_range(self.upstream, "num_gpus_per_model", 1)

    def spread(self) -> Self:
        """Translate --num-gpus-per-model into --device-map."""
        per_model = self.upstream.num_gpus_per_model
        if per_model == 1 and not self.target.device_map:
            return self
        require(
            self.num_gpus_total in (1, per_model),
            "a model that is spread over GPUs runs in one process, so --num-gpus-total must be 1 "
            "or --num-gpus-per-model; choose the GPUs with CUDA_VISIBLE_DEVICES",
        )
        target = replace(self.target, device_map=self.target.device_map or "auto")
        return replace(self, target=target, num_gpus_total=1)


@dataclass(frozen=True)
class Preset:
    options: EvalOptions
    published: Published | None

    def published_for(self, options: EvalOptions) -> dict[str, Any] | None:
        """Return the paper's figures, and the flags in which this run differs from the paper."""
        planned, actual = _measured_with(self.options), _measured_with(options)
        overridden = [flag(name) for name in planned if planned[name] != actual[name]]
        return self.published.model_dump() | {"overridden": overridden} if self.published else None


def read_preset(path: Path) -> Preset:
    """Unless it says otherwise, a preset takes the raw logits, as the papers do."""
    values = read_toml(path)
    where = f"{path}, [published]"
    published = validate(TypeAdapter[Any](Published | None), values.pop("published", None), where)
    options = make_options(EvalOptions, {"generation_config": "none"} | values, path, "eval")
    return Preset(replace(options, preset=path), published)


def _measured_with(options: EvalOptions) -> dict[str, Any]:
    settings = {"system_prompt": options.system_prompt, "batch_size": options.batch_size}
    for group in (options.questions, options.target, options.draft, options.sampling):
        settings |= asdict(group)
    return settings
