"""Read from a `GRPOTrainer` how it would sample by itself, and reach its whole weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any

from eagle.errors import require, some_of
from eagle.options import SamplingParams

# These settings of transformers' `generate` mean the same here, under our option's name.
_OPTION_OF_SETTING = {
    "max_new_tokens": "max_new_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "sample_top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "min_new_tokens": "min_new_tokens",
    "eos_token_id": "stop_token_ids",
    "suppress_tokens": "suppress_token_ids",
    "bad_words_ids": "bad_words_ids",
    "stop_strings": "stop",
}
# These settings do not change which tokens are sampled.
_IGNORED_SETTINGS = {
    "bos_token_id",
    "pad_token_id",
    "use_cache",
    "cache_implementation",
    "disable_compile",
    "transformers_version",
}
# The trainer assumes that the samples come from its own settings, so it alone may decide these
# options. `top_k` is a tree's width here, but would be mistaken for the trainer's option.
OPTIONS_OF_TRAINER = {option.name for option in fields(SamplingParams)}
OPTIONS_OF_TRAINER |= {"base_model_path", "tokenizer", "chat_template", "system_prompt", "top_k"}


def refuse_unsupported(trainer: Any) -> None:
    """Refuse a trainer that would also sample somewhere else."""
    require(
        not trainer.use_vllm and not trainer.use_transformers_continuous_batching,
        "TrlRollouts takes the place of vLLM and of transformers' continuous batching; turn off "
        "use_vllm and use_transformers_continuous_batching",
    )
    require(
        not trainer.tools and trainer.environment_factories is None,
        "TrlRollouts writes one turn, so it cannot be used with tools or with an environment",
    )


def sampling_options(trainer: Any) -> dict[str, Any]:
    """Return the options under which we sample as the trainer's own generation would."""
    settings = trainer.generation_config.to_diff_dict()
    unknown = settings.keys() - _OPTION_OF_SETTING.keys() - _IGNORED_SETTINGS - {"do_sample"}
    require(not unknown, f"TrlRollouts cannot follow the generation_kwargs {some_of(unknown)}")

    options: dict[str, Any] = {"seed": trainer.args.seed}
    # If TRL leaves the next two settings out, they are off. Our own defaults could turn them on.
    options |= {"max_new_tokens": 2**31, "min_p": 0.0}
    for setting, option in _OPTION_OF_SETTING.items():
        if settings.get(setting) is not None:
            options[option] = settings[setting]
    if isinstance(options.get("stop_token_ids"), int):
        options["stop_token_ids"] = [options["stop_token_ids"]]
    if not settings.get("do_sample"):
        options["temperature"] = 0.0
    return options


@contextmanager
def whole_policy(trainer: Any) -> Iterator[Any]:
    """Yield the model in training, with any weights that ZeRO-3 or FSDP has sharded gathered.

    Every rank must enter this context. TRL's own helper is not used, because it also switches the
    model's hooks and its activation checkpointing, which only a forward pass needs.
    """
    policy = trainer.model
    with ExitStack() as gathered:
        if any(hasattr(parameter, "ds_id") for parameter in policy.parameters()):
            import deepspeed

            gathered.enter_context(deepspeed.zero.GatheredParameters(list(policy.parameters())))
        # This gathers the weights of FSDP1. Under FSDP2, each weight is gathered when it is read.
        gathered.enter_context(
            trainer._dist.summon_full_params(trainer.model_wrapped, writeback=False)
        )
        yield policy
