"""The `rollout_func` for TRL's `GRPOTrainer`.

Each call copies the trainer's weights into the target, samples one completion for each prompt, and
logs what that cost. The trainer has already repeated each prompt for every sample of its group.
"""

import logging
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from eagle.api.keywords import TARGET_OPTION_NAMES, DecodingOptions
from eagle.api.model import Model, method_of
from eagle.api.opening import open_with_defaults
from eagle.backends.devices import hardware_of
from eagle.builder.method import Method
from eagle.conversations.image_parts import with_standard_images
from eagle.core.noise import derive_seed
from eagle.core.records import Generation, Request
from eagle.drafters.head import has_default_head
from eagle.errors import import_extra, require, some_of
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.answers.schema import EVALUATION_ROLLOUTS, TRAINING_ROLLOUTS
from eagle.models.loaded import Models
from eagle.options import TargetOptions
from eagle.rollouts.rollout_log import RolloutLog
from eagle.rollouts.trainer_settings import (
    OPTIONS_OF_TRAINER,
    refuse_unsupported,
    sampling_options,
    whole_policy,
)
from eagle.text.token_prompt import TokenPrompt
from eagle.utils.option_files import make_options

# Without a limit, the head would learn after every batch, and the policy's training would wait.
_DEFAULT_ADAPT_SHARE = 0.1


class TrlRollouts:
    """Writes the completions of TRL's `GRPOTrainer`, with speculative decoding.

    ```python
    trainer = GRPOTrainer(model=..., reward_funcs=..., rollout_func=TrlRollouts())
    ```

    The keywords are the options of `eagle.load`, such as `drafter`, `ea_model_path`, `tree` and
    `adapt`. The weights, the tokenizer, the sampling options and the seed come from the trainer.
    With `answer_file`, every rollout is also written to that file, for `eagle stats`.
    """

    model: Model | None
    """The loaded target. It is None until the trainer first asks for rollouts."""

    def __init__(
        self, *, answer_file: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        import_extra("trl", "rl")
        taken = options.keys() & OPTIONS_OF_TRAINER
        require(not taken, f"TrlRollouts takes {some_of(taken)} from the trainer; set it there")
        # The options are built here only to report a mistake before training starts.
        target_values = {name: options[name] for name in options if name in TARGET_OPTION_NAMES}
        decoding_values = {name: options[name] for name in options if name not in target_values}
        target = make_options(TargetOptions, target_values, "TrlRollouts")
        make_options(DecodingOptions, decoding_values, "TrlRollouts")
        if target.quantize != "none":
            logging.getLogger(__name__).warning(
                "with quantize, the samples come from a rounded copy of the policy, and TRL does "
                "not correct for that"
            )

        self.model = None
        self._options: dict[str, Any] = {"adapt_share": _DEFAULT_ADAPT_SHARE} | options
        self._answer_file = None if answer_file is None else Path(answer_file)
        self._log: RolloutLog | None = None
        self._trainer: Callable[[], Any] = lambda: None  # This is a weak reference.
        self._trainer_state: Any = None
        self._step: int | None = None
        self._calls_in_step = Counter[str]()

    def __call__(self, prompts: Sequence[Any], trainer: Any) -> dict[str, list[Any]]:
        """Return one completion for each prompt, with the log-probability of each of its tokens."""
        refuse_unsupported(trainer)
        self._notice_new_run(trainer)

        # Loading a drafter and training one draw random numbers, which would shift the trainer's.
        device = trainer.accelerator.device
        gpus = [device] if hardware_of(device).has_own_memory else []
        with torch.random.fork_rng(devices=gpus), torch.autocast(device.type, enabled=False):
            answers = self._roll_out(prompts, trainer)
        return {
            "prompt_ids": [answer.request.prompt for answer in answers],
            "completion_ids": [answer.tokens for answer in answers],
            "logprobs": [
                [score.log_probability for score in answer.token_scores] for answer in answers
            ],
        }

    def _notice_new_run(self, trainer: Any) -> None:
        """Forget an earlier run. Each call of `trainer.train` gives the trainer a new `state`."""
        if trainer is not self._trainer():
            self._trainer = weakref.ref(trainer)
            self.model = None
        if trainer.state is not self._trainer_state:
            self._trainer_state = trainer.state
            self._log = None
            self._step = None

    def _roll_out(self, prompts: Sequence[Any], trainer: Any) -> list[Generation]:
        category = TRAINING_ROLLOUTS if trainer.model.training else EVALUATION_ROLLOUTS
        sampling = sampling_options(trainer)

        start_time = time.perf_counter()
        model = self._with_weights_of(trainer)
        update_seconds = time.perf_counter() - start_time

        method, settings = method_of(model, sampling)
        require(
            not method.is_lossy,
            "this acceptance rule would change the distribution of the policy's samples",
        )
        if self._answer_file and self._log is None:
            self._log = self._open_log(self._answer_file, method, settings, trainer)
        if self._log and trainer.accelerator.is_main_process:
            self._log.prepare(trainer.state.global_step, category)

        seeds = self._seeds(trainer, category, len(prompts))
        requests = _requests(method, _tokenized(method, prompts, trainer), seeds)
        engine = method.new_engine(
            settings.batch_size if "batch_size" in self._options else None,
            traces=settings.trace_trees,
            prefill_chunk=settings.prefill_chunk,
            # No drafter learns from an evaluation's prompts.
            learns="between_batches" if category == TRAINING_ROLLOUTS else "never",
        )
        answers = engine.generate(requests)
        _log_metrics(trainer, method, answers, time.perf_counter() - start_time, update_seconds)

        if self._log:
            _write_rollouts(self._log, answers, trainer, category)
        return answers

    def _with_weights_of(self, trainer: Any) -> Model:
        """Return the target with the policy's present weights.

        They are copied at every call, because the trainer's step does not tell whether they have
        changed. Loading the best checkpoint at the end changes them too, for example.
        """
        with whole_policy(trainer) as policy:
            if self.model is None:
                self.model = self._load(policy, trainer)
            else:
                self.model.update_weights(policy)
        return self.model

    def _load(self, policy: Any, trainer: Any) -> Model:
        options: dict[str, Any] = self._options | {
            "base_model_path": policy,
            "tokenizer": trainer.processing_class,
        }
        rank = trainer.accelerator.process_index
        if options.get("adapt") and rank > 0:
            # Each rank's head learns from that rank's rollouts, and so needs a folder of its own.
            folder = Path(options["adapt"])
            options["adapt"] = folder.with_name(f"{folder.name}-rank{rank}")

        models, defaults = open_with_defaults(options)
        model = Model(models, {"drafter": _default_drafter(models, options)} | defaults)
        method, _settings = method_of(model, {})
        method.load()
        return model

    def _seeds(self, trainer: Any, category: str, count: int) -> list[int]:
        """Return a seed for each of this rank's samples.

        A seed depends on the sample's place in the whole batch, and not on the rank that writes it.
        It depends on no earlier step, so a resumed run has the same seeds.
        """
        step = trainer.state.global_step
        if step != self._step:
            self._step = step
            self._calls_in_step.clear()
        call = self._calls_in_step[category]
        self._calls_in_step[category] += 1

        first_place = trainer.accelerator.process_index * count
        places = range(first_place, first_place + count)
        return [derive_seed(trainer.args.seed, category, step, call, place) for place in places]

    def _open_log(
        self, path: Path, method: Method, settings: DecodingOptions, trainer: Any
    ) -> RolloutLog:
        rows = trainer.args.generation_batch_size // trainer.accelerator.num_processes
        if "batch_size" in self._options:
            rows = settings.batch_size
        return RolloutLog(path, method, trainer.num_generations, rows, traces=settings.trace_trees)


def _default_drafter(models: Models, options: dict[str, Any]) -> str:
    """Choose the head or the draft model if there is one, and otherwise drafters without weights.

    A head drafts alone. In a batch, asking a second drafter costs more time than its drafts save.
    """
    if options.get("ea_model_path") or options.get("adapt"):
        return "head"
    if options.get("drafter_path"):
        return "model"
    return "head" if has_default_head(models.target) else "memory+lookup"


def _tokenized(method: Method, prompts: Sequence[Any], trainer: Any) -> list[TokenPrompt]:
    """Let the trainer tokenize the prompts, so that its template and its options apply."""
    all_ids, images = trainer._tokenize_prompts(prompts)
    token_prompts = [TokenPrompt([int(token) for token in ids]) for ids in all_ids]
    if images is None:
        return token_prompts
    chat = method.models.target.chat
    return [
        chat.with_images(token_prompt, [with_standard_images(message) for message in messages])
        for token_prompt, messages in zip(token_prompts, prompts, strict=True)
    ]


def _requests(method: Method, prompts: list[TokenPrompt], seeds: list[int]) -> list[Request]:
    """Make requests that end only at the trainer's own EOS tokens, which are their stop tokens.

    TRL counts a completion that ends at any other token as cut off.
    """
    stops = method.models.stops
    longest = min(max(map(len, prompts)) + method.sampling.max_new_tokens, stops.context_length)
    require(
        stops.cache_tokens is None or longest <= stops.cache_tokens,
        f"a prompt and its completion may take {longest} tokens, so cache_tokens would cut "
        "completions short; raise it, or lower max_completion_length",
    )
    return [
        replace(
            request,
            sampling=request.sampling.with_seed(seed),
            ignore_eos=True,
            logprobs=0,
            logprobs_follow_temperature=True,
        )
        for request, seed in zip(method.requests(prompts, "a prompt", raw=True), seeds, strict=True)
    ]


def _log_metrics(
    trainer: Any, method: Method, answers: list[Generation], seconds: float, update_seconds: float
) -> None:
    """Give the trainer this call's figures, which it averages over the ranks and then logs."""
    levels = method.policy.shape.levels if method.policy else 0
    totals = pool(Totals.of(answer, levels) for answer in answers)
    metrics = {
        "tau": totals.tau,
        "seconds": seconds,
        "update_seconds": update_seconds,
        "tokens_per_second": totals.new_tokens / seconds,
    }
    if method.draft.adapt:
        metrics["learning_seconds"] = sum(answer.learning_time or 0.0 for answer in answers)
        versions = [round_.version or 0 for answer in answers for round_ in answer.rounds]
        metrics["head_version"] = max(versions, default=None)
    for name, value in metrics.items():
        if value is not None:
            trainer._log_metric(f"rollouts/{name}", value)


def _write_rollouts(
    log: RolloutLog, answers: list[Generation], trainer: Any, category: str
) -> None:
    from accelerate.utils import gather_object

    rollouts = gather_object([log.record(answer) for answer in answers])
    if trainer.accelerator.is_main_process:
        log.write(rollouts, trainer.state.global_step, category)
