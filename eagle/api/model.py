"""`eagle.load`: load a target once, then generate, evaluate and train with it.

A `Method` is one way to decode: a choice of drafters, tree and acceptance rule.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from eagle import registry
from eagle.api.answers import Answer, Answers
from eagle.api.keywords import (
    DecodingOptions,
    GenerateOptions,
    call_options,
    refuse_target_options,
    tuning_options,
)
from eagle.api.opening import open_with_defaults
from eagle.api.prompts import Prompt, is_raw, tokenize_prompt
from eagle.builder.method import Method, resolved_for
from eagle.core.records import Generation, Request
from eagle.drafters.loader import DrafterLoader
from eagle.engine.engine import Engine
from eagle.errors import require, some_of
from eagle.evaluation.analysis.summary import File, Summary
from eagle.evaluation.doctor.examination import examine
from eagle.evaluation.doctor.options import DOCTOR_SAMPLING, DoctorOptions
from eagle.evaluation.experiments.evaluation import evaluate_with
from eagle.evaluation.experiments.sweep import Sweep, SweepRuns
from eagle.evaluation.questions.reader import read_questions
from eagle.evaluation.replay.options import (
    REPLAY_BATCH_SIZE,
    OracleOptions,
    ReplayOptions,
    TuneOptions,
)
from eagle.evaluation.replay.runner import replay_with
from eagle.evaluation.replay.source import Source
from eagle.evaluation.run.grid import SweepOptions, grid_cells
from eagle.evaluation.run.options import EvalOptions
from eagle.evaluation.tuning.oracle import oracle_with
from eagle.evaluation.tuning.tune import tune_with
from eagle.models.answer_reading import TextStream, answer_text
from eagle.models.live_weights import WeightSource
from eagle.models.loaded import Models
from eagle.options import DraftOptions, SamplingOptions
from eagle.train import entry_points
from eagle.utils.option_files import make_options

Grid = dict[str, Any]  # For `Model.sweep`, this maps an option's name to the values to try.
# These options of `eagle eval` launch processes, which a Python call does not do.
_COMMAND_ONLY_OPTIONS = {"num_gpus_total", "num_gpus_per_model"}


def load(**options: Any) -> "Model":
    """Load a target model, and the head or the draft model that the options name.

    The options are the flags of `eagle generate`, with underscores. Without any, this loads
    SmolLM2-135M-Instruct, which has a bundled head.

    The target's options, such as `base_model_path`, `device`, `dtype` and `quantize`, are fixed for
    the life of the model. All other options, such as `ea_model_path`, `tree` and `temperature`,
    become the defaults of later calls. A mistaken option or file raises `EagleError`.

    ```python
    model = eagle.load(base_model_path="my-target", ea_model_path="my-head", max_new_tokens=64)
    answers = model.generate(["Why is the sea salty?"])
    ```

    `base_model_path` may also be a model of transformers, with or without a LoRA adapter. Its
    weights are copied, onto the device that it is on, and `Model.update_weights` copies them again.
    `tokenizer` is then its tokenizer or processor. The default is that of the model's own folder.

    With `server`, a vLLM server runs the target's layers. The model can then `evaluate`, `replay`,
    `sweep`, `tune`, `oracle` and `doctor`, but cannot generate or train.

    Loading is silent. To see its stages, call this inside `with eagle.show_progress():`.
    """
    models, defaults = open_with_defaults(options)
    model = Model(models, defaults)
    draft = make_options(GenerateOptions, defaults, "eagle.load()").draft

    drafter_paths = (draft.ea_model_path, draft.drafter_path, draft.adapt)
    if draft.drafter == "auto" and not any(drafter_paths):
        model._load_weights(drafter="none")  # The first call that needs a drafter loads it.
        return model

    model._load_weights()
    if draft.quantize_drafter == "auto" and not draft.drafter_path and not draft.adapt:
        # With `tree="auto"` the head may be quantized, but a fixed tree uses it unquantized. Asking
        # for a chain here loads the unquantized copy too, so that trying a fixed tree later does
        # not read the head's files again.
        model._load_weights(tree="chain", levels=1)
    return model


def method_of(model: "Model", options: Mapping[str, Any]) -> tuple[Method, DecodingOptions]:
    """Return the method with which `model` decodes under `options`, and all its settings."""
    settings = call_options(DecodingOptions, model._defaults, options, "eagle.load()")
    return model._method(settings.draft, settings.sampling), settings


class Model:
    """A loaded target, with which to generate, evaluate and train. Make one with `eagle.load`.

    Calls such as `generate` and `evaluate` take the flags of the matching command as keywords, with
    underscores. A keyword overrides the default that `eagle.load` was given, for that one call. A
    call that gives `tree` also discards the default sizes, such as `levels`. `drafter`, `tree`,
    `accept` and `schedule` take a built-in name, a plug-in as `module:Name`, a class or an object.

    A head or a draft model is read at its first use and then kept, unless its files change. Several
    threads may share one `Model`, and their decoding steps then take turns.
    """

    def __init__(self, models: Models, defaults: Mapping[str, Any]) -> None:
        self._models = models
        self._defaults = dict(defaults)
        # A drafter is freed when nothing refers to its loader, so this dict keeps the drafters
        # loaded.
        self._loaders: dict[Hashable, DrafterLoader] = {}
        self._last_method: Method | None = None
        self._last_method_key: Hashable = None

    @property
    def tokenizer(self) -> Any:
        """The target's tokenizer, as transformers loads it."""
        return self._models.target.chat.tokenizer

    def generate(self, prompts: Sequence[Prompt], **options: Any) -> Answers:
        """Answer each prompt, and return the answers in the same order.

        A prompt may take any of these forms:

        - a text, which becomes a user's message;
        - a list of messages, each with a `role` and a `content`;
        - a list of token ids, which is continued without the chat template;
        - for a Whisper target, the `pathlib.Path` of an audio file.

        This method takes the options of `eagle generate`, and also these:

        - `n` is the number of answers to each prompt. They follow each other in the result, and the
          target reads their prompt only once.
        - `logprobs=True` fills in `Answer.logprobs`.
        - `batch_size` is the number of answers that are decoded together. The default is `n`.
        - `system_prompt` is added to the prompts that have none.
        - `trace_trees` records each round's tree.

        Each answer is sampled independently, even if its prompt is repeated. With a `seed`, the
        answers are reproducible, and a prompt's answers do not depend on the other prompts.

        ```python
        answers = model.generate(["Name three rivers.", "Tell a joke."], tree="chain", levels=3)
        print(answers[0].text, answers.tau)
        ```
        """
        require(
            not isinstance(prompts, str | Mapping | Path),
            "generate() takes a list of prompts; put a single prompt in a list",
        )
        settings = call_options(GenerateOptions, self._defaults, options, "generate()")
        method = self._method(settings.draft, settings.sampling)
        requests = []
        for index, prompt in enumerate(prompts):
            request = self._request(method, prompt, settings.system_prompt, f"prompt {index}")
            if settings.logprobs:
                request = replace(request, logprobs=0, logprobs_follow_temperature=True)
            requests += [request] * settings.n
        max_rows = settings.batch_size if self._limits_rows(options) else settings.n
        # A training loop may call this under mixed precision, which would change the logits.
        with torch.autocast(self._models.placement.device.type, enabled=False):
            generations = _new_engine(method, settings, max_rows).generate(requests)

        levels = method.policy.shape.levels if method.policy else 0
        chat = self._models.target.chat if self._models.target.has_tokenizer else None
        return Answers(
            Answer.of(generation, chat, levels, method.is_lossy) for generation in generations
        )

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Yield the text of one answer in pieces, as the rounds emit it.

        The prompt and the options work as in `generate`. No character is ever split in two.

        ```python
        for piece in model.stream("Tell a joke."):
            print(piece, end="", flush=True)
        ```
        """
        settings = call_options(DecodingOptions, self._defaults, options, "stream()")
        method = self._method(settings.draft, settings.sampling)
        request = self._request(method, prompt, settings.system_prompt, label="the prompt")
        text_stream = TextStream(self._models.target.chat)
        engine = _new_engine(method, settings, max_rows=1)

        # `stream` is not itself a generator, so that a mistaken argument raises an error at the
        # call, and not at the first iteration.
        def pieces() -> Iterator[str]:
            for (generation,) in engine.stream([request]):
                piece = text_stream.new_text(generation)
                if piece:
                    yield piece

        return pieces()

    def update_weights(self, source: WeightSource) -> None:
        """Replace the target's weights in place. Later answers are those of a fresh load of them.

        `source` is a model of transformers, its `state_dict()`, or pairs of a name and a tensor. A
        model may be wrapped, and may hold a LoRA adapter, which is merged. Nothing in `source` is
        changed or kept. Weights that are incomplete, have a wrong shape or are not finite raise
        `EagleError`, and the old weights then stay in use.

        Drafters stay loaded, and nothing is compiled again. An engine that is in the middle of an
        answer keeps its tokens, and goes on with the new weights.

        ```python
        optimizer.step()
        model.update_weights(policy)
        ```
        """
        self._models.update_weights(source)

    def evaluate(self, **options: Any) -> Summary:
        """Answer a question set and log every round in an answer file, as `eagle eval` does.

        The result is the file's metrics, as `eagle.evaluation.stats` returns them. Calling this
        again with the same options resumes an interrupted run.

        ```python
        summary = model.evaluate(question_end=4, paired=True, answer_file="run.jsonl")
        print(summary["tau"], summary["speedup"])
        ```
        """
        refused = _COMMAND_ONLY_OPTIONS & options.keys()
        require(
            not refused, f"evaluate() runs in one process; for {some_of(refused)}, use eagle eval"
        )
        settings = call_options(EvalOptions, self._defaults, options, "evaluate()")
        self._method(settings.draft, settings.sampling)  # This keeps the drafters loaded.
        return evaluate_with(self._models, replace(settings, target=self._models.options))

    def replay(self, answers: File, **options: Any) -> Summary:
        """Work out the rounds that a drafter would have had on the answer file `answers`.

        This runs `eagle replay`, so the options must include `answer_file`, the file to write. The
        sampling settings default to the settings recorded in `answers`. The result is the new
        file's metrics, as `eagle.evaluation.stats` returns them.
        """
        source = Source(Path(answers))
        from_file = {"answers": answers, "batch_size": REPLAY_BATCH_SIZE, **vars(source.sampling)}
        settings = call_options(ReplayOptions, self._defaults, from_file | options, "replay()")
        self._method(settings.draft, settings.sampling)  # This keeps the drafters loaded.
        return replay_with(self._models, source, settings)

    def tune(self, answers: File, **options: Any) -> dict[str, Any]:
        """Find the best static tree for this model's drafter, from the answer file `answers`.

        This runs `eagle tune`, so the options must include `output`, the file to write the tree to.
        The result is the report that `eagle tune --json` prints.
        """
        keywords = {"answers": answers, **options}
        settings = tuning_options(TuneOptions, self._defaults, keywords, "tune()")
        return tune_with(self._models, Source(settings.answers), settings)

    def oracle(self, answers: File, **options: Any) -> dict[str, Any]:
        """Find the tau that the best tree would have had on the answer file `answers`.

        This runs `eagle oracle` with this model's drafter. The result is the report that
        `eagle oracle --json` prints.
        """
        keywords = {"answers": answers, **options}
        settings = tuning_options(OracleOptions, self._defaults, keywords, "oracle()")
        return oracle_with(self._models, Source(settings.answers), settings)

    def doctor(self, **options: Any) -> dict[str, Any]:
        """Look for the mistake that keeps the head's acceptance low, as `eagle doctor` does.

        The result is the report that `eagle doctor --json` prints.
        """
        defaults = {"max_new_tokens": DOCTOR_SAMPLING.max_new_tokens, **self._defaults}
        settings = call_options(DoctorOptions, defaults, options, "doctor()")
        return examine(self._models, replace(settings, target=self._models.options))

    def sweep(self, grid: Grid | list[Grid], **options: Any) -> SweepRuns:
        """Evaluate every combination of the values in `grid`, as `eagle sweep` does.

        A grid maps options to lists of values, and several grids may be given in a list. With
        `replay=True`, only the baselines are decoded, and each method is replayed on their text.

        The result is a list with the metrics of each of the grid's runs, as
        `eagle.evaluation.stats` returns them. Its attribute `baselines` holds the metrics of the
        runs with plain decoding, and `peers` holds the metrics of other engines.

        ```python
        runs = model.sweep({"levels": [2, 4], "tree": ["chain"]}, output_dir="runs/chains")
        ```
        """
        # A grid from Python has no TOML file. This name stands in for the file's, in the default
        # output folder and in error messages.
        name = Path("sweep")
        settings = call_options(SweepOptions, self._defaults, options, "sweep()")
        require(
            settings.cell is None and not settings.list_cells,
            "sweep() trains no heads, so it has no cells to choose or list; use `eagle sweep`",
        )
        settings = replace(settings, target=self._models.options, file=name)
        sweep = Sweep(self._models, settings, grid_cells(grid, name))
        return SweepRuns(sweep.run(read_questions(settings.questions)))

    def engine(self, **options: Any) -> Engine:
        """Return a new engine, to drive step by step with `add_request`, `step` and `abort`.

        The engine runs any number of requests at once, unless `batch_size` is given. With
        `prefill_chunk`, it prefills at most that many tokens between two rounds. Use an engine from
        only one thread.

        ```python
        engine = model.engine(tree="chain", levels=2)
        engine.add_request(model.encode("Tell a joke."), eagle.SamplingParams(max_new_tokens=16))
        while engine.has_unfinished_requests:
            for generation in engine.step():
                print(model.decode(generation))
        ```
        """
        settings = call_options(DecodingOptions, self._defaults, options, "engine()")
        max_rows = settings.batch_size if self._limits_rows(options) else None
        return _new_engine(self._method(settings.draft, settings.sampling), settings, max_rows)

    def encode(self, prompt: Prompt, system_prompt: str | None = None) -> Sequence[int]:
        """Return a prompt's token ids, for `Engine.add_request`.

        A text or a list of messages goes through the chat template. The result is a list, unless
        the target also reads a source text or audio, or the prompt has images. It is then a
        `TokenPrompt`, which holds those as well as the ids.
        """
        token_prompt = tokenize_prompt(self._models.target, prompt, system_prompt)
        return token_prompt if token_prompt.inputs or token_prompt.images else token_prompt.tokens

    def decode(self, generation: Generation) -> str:
        """Return the text so far of an answer that `Engine.step` returned."""
        return answer_text(self._models.target.chat, generation)

    def distill(self, **options: Any) -> Path:
        """Let this target write training conversations, and return the file that holds them.

        This method takes the options of `eagle distill`, and requires `output`. The defaults that
        `eagle.load` was given do not apply.
        """
        refuse_target_options(options, "distill()")
        return entry_points.distill_with(self._models, options)

    def train(self, **options: Any) -> Path:
        """Train a head for this target, and return its folder, which works as `ea_model_path`.

        This method takes the options of `eagle train`. The defaults that `eagle.load` was given do
        not apply.

        ```python
        head = model.train(data="data.jsonl", output_dir="my-head", epochs=2)
        answers = model.generate(["Tell a joke."], ea_model_path=head)
        ```
        """
        refuse_target_options(options, "train()")
        return entry_points.train_with(self._models, options)

    def __repr__(self) -> str:
        placement = self._models.placement
        return f"eagle.Model({self._models.target.name!r}, {placement.device}, {placement.dtype})"

    def _limits_rows(self, options: Mapping[str, Any]) -> bool:
        return "batch_size" in self._defaults or "batch_size" in options

    def _load_weights(self, **options: Any) -> None:
        """Load the target and the drafters now. `options` override the defaults."""
        method, _settings = method_of(self, options)
        method.load()

    def _method(self, draft: DraftOptions, sampling: SamplingOptions) -> Method:
        """Return the method for these options, and keep its drafters loaded from now on.

        The previous call's `Method` is reused if its options were the same, so that `tree="auto"`
        keeps what it has measured.
        """
        values = vars(resolved_for(self._models, draft, sampling)) | vars(sampling)
        key = tuple(registry.identity(value) for value in values.values())
        with self._models.lock:
            method = self._last_method
            if method is None or key != self._last_method_key or method.is_stale:
                method = Method(self._models, draft, sampling)
                self._last_method = method
                self._last_method_key = key
            method.loaders = [self._keep_loader(loader) for loader in method.loaders]

            # A checkpoint's files may be overwritten after they were loaded. Reading `identity` and
            # `record` hashes the files now and caches the hashes, so an answer file identifies the
            # weights that really ran.
            _ = self._models.identity
            for loader in method.loaders:
                _ = loader.record
        return method

    def _keep_loader(self, loader: DrafterLoader) -> DrafterLoader:
        """Store `loader` so that its drafter stays loaded, and return the loader to use.

        Most loaders are shared between `Method`s. Such a loader is either the stored one itself, or
        a newer one whose files have changed. So it is always stored.

        The `memory` drafter's loader is not shared: every `Method` makes a new, empty one. Only the
        first is stored, and later calls get that one back. The drafter thus keeps what it remembers
        when the sampling options change between calls.
        """
        if loader.is_shared or loader.key not in self._loaders:
            self._loaders[loader.key] = loader
        return self._loaders[loader.key]

    def _request(
        self, method: Method, prompt: Prompt, system_prompt: str | None, label: str
    ) -> Request:
        ids = self.encode(prompt, system_prompt)
        # With `seed=None`, the engine derives a separate seed for each request from the method's
        # seed.
        return method.request(ids, label, raw=is_raw(prompt), seed=None)


def _new_engine(method: Method, settings: DecodingOptions, max_rows: int | None) -> Engine:
    return method.new_engine(
        max_rows, traces=settings.trace_trees, prefill_chunk=settings.prefill_chunk
    )
