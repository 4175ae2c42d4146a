"""The options for sampling tokens, ending an answer and accepting drafts."""

import copy
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from tyro.conf import Suppress, UseAppendAction, arg

from eagle.errors import EagleError, require
from eagle.options.checks import check_range, flag
from eagle.options.conversions import (
    Conversion,
    or_none,
    to_float,
    to_int,
    to_logit_biases,
    to_schema_text,
    to_strings,
    to_token_ids,
    to_token_sequences,
)
from eagle.registry import PartName, check_name

# These options take their defaults from the checkpoint's generation config. Where that config does
# not set one, the option has the value given here, which turns it off.
FROM_THE_CHECKPOINT = {
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "min_p": 0.0,
}
_MAX_LOGIT_BIAS = 1e6

_CONVERSIONS: dict[str, Conversion] = {
    "max_new_tokens": to_int,
    "sample_top_k": to_int,
    "temperature": to_float,
    "top_p": to_float,
    "presence_penalty": to_float,
    "frequency_penalty": to_float,
    "stop_token_ids": to_token_ids,
    "suppress_token_ids": to_token_ids,
    "stop": to_strings,
    "bad_words": to_strings,
    "repetition_penalty": or_none(to_float),
    "min_p": or_none(to_float),
    "seed": or_none(to_int),
    "context_length": or_none(to_int),
    "no_repeat_ngram_size": or_none(to_int),
    "min_new_tokens": or_none(to_int),
    "logit_bias": to_logit_biases,
    "bad_words_ids": to_token_sequences,
    "json_schema": or_none(to_schema_text),
}


@dataclass(frozen=True)
class SamplingParams:
    """How one request samples its tokens, and where its answer ends.

    `Engine.add_request` takes one of these, and `Model.generate` takes the same fields as keywords.
    The temperature, top-k and top-p are applied in that order, as in transformers.

    The constructor converts each value to the field's type, so a list may stand for a tuple, and a
    single string for `stop`. A value that is of the wrong type or out of range raises `EagleError`.

    ```python
    eagle.SamplingParams(max_new_tokens=64, temperature=0.8, seed=1, stop="Question:")
    ```
    """

    max_new_tokens: Annotated[int, arg(aliases=["--max-new-token"])] = 1024
    """The most tokens in an answer."""
    temperature: float = 0.0
    """The sampling temperature. 0 is greedy decoding."""
    top_p: float = 1.0
    """Sample only from the likeliest tokens that together hold this much probability."""
    sample_top_k: int = 0
    """Sample only from this many of the likeliest tokens. 0 keeps them all."""
    seed: int | None = None
    """The random seed. Requests with the same prompt and seed get the same text. Without a seed,
    each request is a new sample."""
    stop: UseAppendAction[tuple[str, ...]] = ()
    """Strings that end an answer when they appear in it."""
    stop_token_ids: tuple[int, ...] = ()
    """Tokens that end an answer, in addition to the model's own EOS tokens."""
    suppress_token_ids: tuple[int, ...] = ()
    """Tokens that are never emitted."""
    context_length: int | None = None
    """The most tokens in a prompt and its answer together. The default is the model's limit."""
    repetition_penalty: float | None = None
    """Lower the logits of the tokens that are already in the prompt or the answer, by this factor.
    1 turns the penalty off. The default comes from the checkpoint."""
    no_repeat_ngram_size: int | None = None
    """Forbid any sequence of this many tokens from occurring twice. 0 turns the rule off. The
    default comes from the checkpoint."""
    min_new_tokens: int | None = None
    """Ban the tokens that end an answer until the answer has this many tokens. The default comes
    from the checkpoint."""
    min_p: float | None = None
    """Sample only from tokens with at least this share of the likeliest token's probability. The
    default comes from the checkpoint."""
    presence_penalty: float = 0.0
    """Subtract this from the logit of each token that is already in the answer."""
    frequency_penalty: float = 0.0
    """Subtract this from a token's logit once for each time that the token is in the answer."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Pairs of a token's id and a number to add to that token's logit."""
    bad_words: UseAppendAction[tuple[str, ...]] = ()
    """Words or phrases to ban. Only their usual tokenization is banned."""
    bad_words_ids: Suppress[tuple[tuple[int, ...], ...]] = ()
    """Sequences of token ids that are never emitted. This option has no flag."""
    json_schema: Annotated[str | None, arg(metavar="FILE")] = None
    """Make every answer JSON that follows this schema. Give the schema's file, or its text."""

    def __post_init__(self) -> None:
        self._convert_values()
        check_range(self, "temperature sample_top_k max_new_tokens", low=0)
        check_range(self, "context_length", low=2)
        check_range(self, "no_repeat_ngram_size min_new_tokens", low=0)
        check_range(self, "min_p", low=0, high=1)
        check_range(self, "repetition_penalty", low=0.001, high=1000)
        check_range(self, "presence_penalty frequency_penalty", low=-1000, high=1000)
        require(
            all(abs(bias) <= _MAX_LOGIT_BIAS for _, bias in self.logit_bias),
            "--logit-bias is too large; a bias must lie between minus and plus one million",
        )
        require(all(word.strip() for word in self.bad_words), "--bad-words cannot be empty")
        require(0 < self.top_p <= 1, f"--top-p must be above 0 and at most 1, not {self.top_p}")
        require("" not in self.stop, "--stop cannot be an empty string")

    def with_seed(self, seed: int | None) -> Self:
        """Return a copy with another seed.

        `dataclasses.replace` would convert every value again, which is slow for a long
        `logit_bias` or a large schema.
        """
        reseeded = copy.copy(self)
        object.__setattr__(reseeded, "seed", seed)
        return reseeded

    def _convert_values(self) -> None:
        for name, convert in _CONVERSIONS.items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, convert(value))
            except EagleError:
                raise
            except (TypeError, ValueError, OverflowError, RecursionError):
                raise EagleError(f"{flag(name)} cannot be {value!r:.80}") from None


@dataclass(frozen=True)
class SamplingOptions(SamplingParams):
    """How tokens are sampled, where an answer ends, and which drafts are accepted."""

    seed: int = 0
    """The random seed. Under `--accept exact`, one seed gives one text, whatever the drafter, the
    tree and the batch size are."""
    accept: PartName = "exact"
    """The rule that decides which drafted tokens are kept. `exact` gives the same tokens as plain
    decoding. `rejection` and `block` keep the target's distribution. `typical` keeps more tokens,
    but changes the distribution when sampling. A plug-in may be named too."""
    posterior_threshold: float = 0.09
    """The threshold of `--accept typical`, which keeps a drafted token if the target gives it a
    probability over `min(threshold, alpha * exp(-entropy))`."""
    posterior_alpha: float = 0.3
    """The alpha of `--accept typical`, in the formula that `--posterior-threshold` describes."""
    generation_config: Literal["auto", "none"] = "auto"
    """Whether to apply the logits processors in the checkpoint's generation config, such as a
    repetition penalty. `auto` applies them, as transformers does. `none` leaves them out, as
    upstream EAGLE does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name("accept", self.accept)
        check_range(self, "posterior_alpha", low=0)
        check_range(self, "posterior_threshold", low=0, high=1)


@dataclass(frozen=True)
class InteractiveSamplingOptions(SamplingOptions):
    """How tokens are sampled, where an answer ends, and which drafts are accepted."""

    # `SamplingOptions` always has a seed, because a run that is written to a file needs one to
    # resume. Here the seed is optional, for uses such as `eagle chat` that write no file.
    seed: int | None = None  # type: ignore[assignment]
    """The random seed, which makes sampling reproducible. Without a seed, every answer is a new
    sample."""
