"""The options of `eagle eval`, and the presets that store a paper's options in a TOML file."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter
from tyro.conf import FlagCreatePairsOff

from eagle.errors import require
from eagle.evaluation.answers.schema import Published
from eagle.evaluation.questions.reader import QuestionOptions
from eagle.options import (
    DraftOptions,
    HostOptions,
    SamplingOptions,
    TargetOptions,
    check_range,
    flag,
)
from eagle.utils.option_files import make_options, read_toml
from eagle.utils.records import validate

# This is Meta's default system message for Llama-2-Chat, to the letter. Upstream EAGLE evaluates
# both Llama 2 and Llama 3 with it.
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
    """Return the message that a value of `--system-prompt` stands for, or None for no message."""
    if system_prompt == "llama2":
        return _LLAMA2_SYSTEM_PROMPT
    return system_prompt or None


@dataclass(frozen=True)
class UpstreamOptions:
    """These flags are accepted so that commands written for upstream EAGLE's scripts still run."""

    use_eagle3: FlagCreatePairsOff[bool] = False
    """This has no effect, because the kind of head is read from its tensors."""
    num_gpus_per_model: int = 1
    """A value over 1 means --device-map auto, which spreads the target over all visible GPUs."""
    max_gpu_memory: str | None = None
    """This has no effect. To limit the GPUs in use, set CUDA_VISIBLE_DEVICES."""
    load_in_8bit: FlagCreatePairsOff[bool] = False
    """This has no effect. The target is loaded as it is stored."""


@dataclass(frozen=True)
class RunOptions:
    """The options that `eagle eval` and `eagle sweep` share."""

    batch_size: int = 1
    """Decode this many conversations together."""
    num_choices: int = 1
    """Answer each question this many times, each time with another seed."""
    system_prompt: str | None = None
    """Start every conversation with this system message. The value llama2 stands for
    Llama-2-Chat's default message."""
    trace_trees: bool = False
    """Also log each round's tree, so that `eagle report` can draw it. The logging is not timed."""
    questions: QuestionOptions = field(default_factory=QuestionOptions)
    target: TargetOptions = field(default_factory=TargetOptions)
    host: HostOptions = field(default_factory=HostOptions)
    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)

    def __post_init__(self) -> None:
        check_range(self, "num_choices batch_size", low=1)
        check_range(self.sampling, "max_new_tokens", low=1)

    @property
    def system_message(self) -> str | None:
        return system_message(self.system_prompt)

    def on_device(self, device: str) -> Self:
        return replace(self, target=replace(self.target, device=device))


@dataclass(frozen=True)
class _OutputOptions:
    """Options that only `eagle eval` has. As a base class, they come first in its help."""

    answer_file: Path | None = None
    """Append the answers to this file. The default is BENCH/MODEL_ID-temperature-T.jsonl."""
    paired: bool = False
    """Also answer each question with plain decoding, in turn with the method, so that the speedup
    is measured fairly."""
    base_file: Path | None = None
    """Write the answers of --paired to this file. Giving it implies --paired. The default is the
    answer file's name with -baseline added."""
    model_id: str | None = None
    """Record the run under this name. The default joins the names of the target and the method."""
    preset: Path | None = None
    """Read the options from this TOML file, such as a paper's from configs/papers/. Flags override
    the file."""


@dataclass(frozen=True)
class EvalOptions(RunOptions, _OutputOptions):
    """Answer a question set, and log every round of every turn.

    Running the same command again continues an interrupted run.

    Example:
      eagle eval --bench-name mt_bench --question-end 4 --paired --answer-file run.jsonl
    """

    num_gpus_total: int = 1
    """Share the questions among this many processes. Each gets its own GPU, if there are GPUs."""
    upstream: UpstreamOptions = field(default_factory=UpstreamOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "num_gpus_total", low=1)
        check_range(self.upstream, "num_gpus_per_model", low=1)

    def spread(self) -> Self:
        """Return these options with --num-gpus-per-model translated into --device-map."""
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
    """A file's options for `eagle eval`, and the figures that a paper measured with them."""

    options: EvalOptions
    published: Published | None

    def published_results_for(self, options: EvalOptions) -> dict[str, Any] | None:
        """Return the paper's results, with the flags in which `options` differ from the preset."""
        if self.published is None:
            return None
        in_preset = _options_that_affect_figures(self.options)
        in_this_run = _options_that_affect_figures(options)
        overridden = [flag(name) for name in in_preset if in_preset[name] != in_this_run[name]]
        return self.published.model_dump() | {"overridden": overridden}


def read_preset(path: Path) -> Preset:
    """Read a preset's TOML file.

    The papers sample from the target's raw logits. So unless the file says otherwise, the
    processors in the checkpoint's generation config are not applied.
    """
    values = read_toml(path)
    published_table = values.pop("published", None)
    published = validate(
        TypeAdapter[Any](Published | None), published_table, f"{path}, [published]"
    )
    options = make_options(
        EvalOptions, {"generation_config": "none"} | values, source=path, command="eval"
    )
    return Preset(replace(options, preset=path), published)


def _options_that_affect_figures(options: EvalOptions) -> dict[str, Any]:
    settings = {"system_prompt": options.system_prompt, "batch_size": options.batch_size}
    for group in (options.questions, options.target, options.draft, options.sampling):
        settings |= asdict(group)
    return settings
