"""`eagle.load`: load a target once, then decode, evaluate and train with any method."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from eagle import registry
from eagle.api.answers import Answer, Answers
from eagle.builder.drafters import PATH_OPTIONS, options_read
from eagle.builder.method import Method, resolved_for
from eagle.builder.resolve import TREE_OPTIONS
from eagle.conversations.audio import AUDIO
from eagle.conversations.media import refuse_media_in_prompt
from eagle.core.records import Generation, Request
from eagle.engine.engine import Engine
from eagle.errors import EagleError, require, some_of
from eagle.evaluation.analysis.summary import File, Summary
from eagle.evaluation.doctor.examination import examine
from eagle.evaluation.doctor.options import DOCTOR_SAMPLING, DoctorOptions
from eagle.evaluation.experiments.sweep import Sweep, SweepRuns
from eagle.evaluation.questions.reader import read_questions
from eagle.evaluation.replay.options import (
    REPLAYED_ROWS,
    DrafterOptions,
    OracleOptions,
    ReplayOptions,
    TuneOptions,
)
from eagle.evaluation.replay.runner import replay_with
from eagle.evaluation.replay.source import Source
from eagle.evaluation.run.evaluation import evaluate_with
from eagle.evaluation.run.grid import SweepOptions, grid_cells
from eagle.evaluation.run.options import EvalOptions
from eagle.evaluation.tuning.oracle import oracle_with
from eagle.evaluation.tuning.tune import tune_with
from eagle.models.answer_reading import TextStream, answer_text
from eagle.models.loaded import Models
from eagle.options import DraftOptions, InteractiveSamplingOptions, TargetOptions, check_range
from eagle.text.token_prompt import TokenPrompt
from eagle.train import entry_points
from eagle.utils.option_files import make_options

T = TypeVar("T")
# A prompt is a text, messages, token ids, or the path of a recording.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Path
Grid = dict[str, Any]
_TARGET_OPTIONS = {each.name for each in fields(TargetOptions)}
_COMMAND_ONLY = {"num_gpus_total", "num_gpus_per_model"}


@dataclass(frozen=True)
class _Decoding:
    """The options of `Model.generate`."""

    batch_size: int = 1
    prefill_chunk: int | None = None
    trace_trees: bool = False
    system_prompt: str | None = None
    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: InteractiveSamplingOptions = field(default_factory=InteractiveSamplingOptions)

    def __post_init__(self) -> None:
        check_range(self, "batch_size prefill_chunk", 1)


def load(**options: Any) -> "Model":
    """Load a target, and the head or the draft model that is named.

    The options are those of `eagle generate`, with underscores. Without any, this loads
    SmolLM2-135M-Instruct, which has a bundled head. Options for the method and for sampling become
    the defaults of later calls.
    """
    own = {name: value for name, value in options.items() if name in _TARGET_OPTIONS}
    defaults = {name: value for name, value in options.items() if name not in own}
    draft = make_options(_Decoding, defaults, "eagle.load()").draft
    model = Model(Models(make_options(TargetOptions, own, "eagle.load()")), defaults)
    paths = draft.ea_model_path, draft.drafter_path, draft.adapt
    names_a_drafter = draft.drafter != "auto" or any(paths)
    model._load({} if names_a_drafter else {"drafter": "none"})
    if (
        names_a_drafter
        and not (draft.drafter_path or draft.adapt)
        and draft.quantize_drafter == "auto"
    ):
        # A fixed tree does not quantize its head, and trying one must not read the files again.
        model._load({"tree": "chain", "levels": 1})
    return model


class Model:
    """A loaded target. Make one with `eagle.load`.

    Its methods take the commands' options as keywords. `drafter`, `tree`, `accept` and `schedule`
    take a name, `module:Name`, a class or an object. Weights are loaded once, and then kept.
    """

    def __init__(self, models: Models, defaults: Mapping[str, Any]) -> None:
        self._models, self._defaults = models, dict(defaults)
        self._loaders: dict[Hashable, Any] = {}  # Holding them keeps their drafters loaded.
        self._last: tuple[Hashable, Method] | None = None

    @property
    def tokenizer(self) -> Any:
        return self._models.target.chat.tokenizer

    def generate(self, prompts: Sequence[Prompt], **options: Any) -> Answers:
        """Answer each prompt: a text, a list of messages, or a list of token ids.

        Each answer is a sample of its own, also where a prompt is repeated. With a `seed`, the
        answers are reproducible, and a prompt's answers do not depend on the other prompts.
        """
        require(
            not isinstance(prompts, str | Mapping | Path),
            "generate() takes a list of prompts; put a single prompt in a list",
        )
        settings = self._options(_Decoding, options, "generate()")
        method = self._method(settings)
        requests = [
            self._request(method, prompt, settings.system_prompt, f"prompt {number}")
            for number, prompt in enumerate(prompts)
        ]
        generations = _new_engine(method, settings, settings.batch_size).generate(requests)
        levels = method.policy.shape.levels if method.policy else 0
        chat = self._models.target.chat if self._models.target.has_tokenizer else None
        return Answers(Answer.of(each, chat, levels, method.is_lossy) for each in generations)

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Yield the answer's text in pieces, as the rounds emit it. No character is ever split."""
        settings = self._options(_Decoding, options, "stream()")
        method, chat = self._method(settings), self._models.target.chat
        request = self._request(method, prompt, settings.system_prompt, "the prompt")

        text, steps = TextStream(chat), _new_engine(method, settings, 1).stream([request])
        return (piece for (generation,) in steps if (piece := text.new_text(generation)))

    def evaluate(self, **options: Any) -> Summary:
        """Run `eagle eval`, and return the `eagle.evaluation.stats` of its answer file."""
        if given := _COMMAND_ONLY & options.keys():
            raise EagleError(
                f"evaluate() runs in one process; for {some_of(given)}, use eagle eval"
            )
        settings = self._options(EvalOptions, options, "evaluate()")
        self._method(settings)
        return evaluate_with(self._models, replace(settings, target=self._models.options))

    def replay(self, answers: File, **options: Any) -> Summary:
        """Run `eagle replay`, and return the `eagle.evaluation.stats` of its `answer_file`."""
        source = Source(Path(answers))
        stored = {"answers": answers, "batch_size": REPLAYED_ROWS, **vars(source.sampling)}
        settings = self._options(ReplayOptions, stored | options, "replay()")
        self._method(settings)
        return replay_with(self._models, source, settings)

    def tune(self, answers: File, **options: Any) -> dict[str, Any]:
        """Run `eagle tune`, and return its report. The tree is written to `output`."""
        settings = self._with_drafter(TuneOptions, answers, options, "tune()")
        return tune_with(self._models, Source(settings.answers), settings)

    def oracle(self, answers: File, **options: Any) -> dict[str, Any]:
        """Run `eagle oracle` with this model's drafter, and return its report."""
        settings = self._with_drafter(OracleOptions, answers, options, "oracle()")
        return oracle_with(self._models, Source(settings.answers), settings)

    def doctor(self, **options: Any) -> dict[str, Any]:
        """Run `eagle doctor`, and return its report."""
        limit = {
            "max_new_tokens": self._defaults.get("max_new_tokens", DOCTOR_SAMPLING.max_new_tokens)
        }
        settings = self._options(DoctorOptions, limit | options, "doctor()")
        return examine(self._models, replace(settings, target=self._models.options))

    def sweep(self, grid: Grid | list[Grid], **options: Any) -> SweepRuns:
        """Run `eagle sweep`, and return the `eagle.evaluation.stats` of each run of the grid.

        A grid maps options to lists of values. With `replay=True`, only the baselines are decoded.
        """
        name = Path("sweep")  # It is the default folder, and names the grid in errors.
        settings = self._options(SweepOptions, options, "sweep()")
        settings = replace(settings, target=self._models.options, file=name)
        sweep = Sweep(self._models, settings, grid_cells(grid, name))
        return SweepRuns(sweep.run(read_questions(settings.questions)))

    def engine(self, **options: Any) -> Engine:
        """Return an idle engine, to drive with `add_request`, `step` and `abort`.

        It runs any number of requests at once, unless `batch_size` is given.
        """
        settings = self._options(_Decoding, options, "engine()")
        rows = settings.batch_size if "batch_size" in self._defaults | options else None
        return _new_engine(self._method(settings), settings, rows)

    def encode(self, prompt: Prompt, system_prompt: str | None = None) -> Sequence[int]:
        """Return a prompt's token ids. A text or a list of messages goes through the template.

        The result is a list. If the target also reads a source text or a recording, the result is
        a `TokenPrompt`, which holds those inputs beside the ids.
        """
        token_prompt = self._token_prompt(prompt, system_prompt)
        return token_prompt if token_prompt.inputs else token_prompt.tokens

    def _token_prompt(self, prompt: Prompt, system_prompt: str | None) -> TokenPrompt:
        target = self._models.target
        if isinstance(prompt, TokenPrompt):
            return prompt
        refuse_media_in_prompt(prompt)
        if isinstance(prompt, Path):
            return target.chat.prompt([], {AUDIO: prompt})
        items: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(items, str):
            require(items.strip(), "the prompt is empty")
            items = [{"role": "user", "content": items}]
        if isinstance(items, list | tuple):
            if all(isinstance(item, Integral) for item in items):
                ids = list(map(int, items))
                return target.prompt_from_ids(ids)
            if all(isinstance(item, Mapping) and "role" in item for item in items):
                adds_system = system_prompt and items[0]["role"] != "system"
                system = [{"role": "system", "content": system_prompt}] if adds_system else []
                messages: list[Any] = [*system, *items]
                return self._models.target.chat.prompt(messages)
        raise EagleError(
            "a prompt must be a text, a list of messages with a role and a content, or a list of "
            f"token ids, not {str(prompt)[:80]!r}; generate() takes a list of such prompts"
        )

    def decode(self, generation: Generation) -> str:
        """Return the text so far of an answer that `Engine.step` returned."""
        return answer_text(self._models.target.chat, generation)

    def distill(self, **options: Any) -> Path:
        """Run `eagle distill` with this target, and return the file that it wrote."""
        return entry_points.distill_with(self._models, _without_target(options, "distill()"))

    def train(self, **options: Any) -> Path:
        """Run `eagle train` for this target, and return the head's folder."""
        return entry_points.train_with(self._models, _without_target(options, "train()"))

    def __repr__(self) -> str:
        placement = self._models.placement
        return f"eagle.Model({self._models.target.name!r}, {placement.device}, {placement.dtype})"

    def _load(self, options: dict[str, Any]) -> None:
        self._method(self._options(_Decoding, options, "eagle.load()")).load()

    def _options(self, kind: type[T], given: dict[str, Any], caller: str) -> T:
        """Combine a call's options with those defaults from `load` that still apply."""
        defaults = dict(self._defaults)
        replaced = [*TREE_OPTIONS] if {"tree", "tree_choices"} & given.keys() else []
        replaced += PATH_OPTIONS if "ea_model_path" in given else []
        if "drafter_path" in given and "drafter" not in defaults | given:
            replaced += PATH_OPTIONS
        replaced += ["system_prompt"] if kind is ReplayOptions else []  # The file has its own.
        values = {k: v for k, v in defaults.items() if k not in replaced}
        values |= _without_target(given, caller)
        options: Any = make_options(kind, values, caller)
        unread = set(PATH_OPTIONS) - options_read(options.draft) - given.keys()
        return make_options(kind, {k: v for k, v in values.items() if k not in unread}, caller)

    def _with_drafter(self, kind: type[T], answers: File, given: dict[str, Any], caller: str) -> T:
        """These commands take the drafter of `load`, but sizes of their own."""
        named = {each.name for each in fields(DrafterOptions)}
        drafter = {name: value for name, value in given.items() if name in named}
        draft = self._options(_Decoding, drafter, caller).draft
        values = {name: getattr(draft, name) for name in named} | {"answers": answers}
        return make_options(kind, values | _without_target(given, caller), caller)

    def _method(self, settings: _Decoding | EvalOptions | ReplayOptions) -> Method:
        """The last method is used again, so that an automatic tree keeps what it has learned."""
        options = vars(resolved_for(self._models, settings.draft, settings.sampling))
        options = options | vars(settings.sampling)
        key = tuple(map(registry.identity, options.values()))
        with self._models.lock:
            if not (self._last and self._last[0] == key and not self._last[1].is_stale):
                self._last = key, Method(self._models, settings.draft, settings.sampling)
            method = self._last[1]
            # One model has one memory, whatever its sampling is.
            method.loaders = [
                each if each.is_shared else self._loaders.get(each.key, each)
                for each in method.loaders
            ]
            self._loaders |= {loader.key: loader for loader in method.loaders}
            # A folder may be overwritten while its model is loaded here. Its files are hashed now,
            # and the hashes are kept, so that an answer file records the weights that ran.
            _ = self._models.identity, [loader.record for loader in method.loaders]
        return method

    def _request(self, method: Method, prompt: Prompt, system: str | None, label: str) -> Request:
        ids = self.encode(prompt, system)
        is_chat = isinstance(prompt, str | Path) or any(isinstance(x, Mapping) for x in prompt)
        # The engine gives each request that has no seed one of its own, from the method's seed.
        return method.request(ids, label, raw=not is_chat, seed=None)


def _new_engine(method: Method, settings: _Decoding, rows: int | None) -> Engine:
    return method.new_engine(
        rows, traces=settings.trace_trees, prefill_chunk=settings.prefill_chunk
    )


def _without_target(options: dict[str, Any], caller: str) -> dict[str, Any]:
    given = _TARGET_OPTIONS & options.keys()
    require(not given, f"{caller} uses the loaded target; give {some_of(given)} to eagle.load()")
    return options
