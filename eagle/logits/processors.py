"""Choose the logits processors of each request, and run them on its draft tree.

Processors come from two places: the request's sampling options, and the checkpoint's generation
config. They run in the order that transformers uses, so that both give the same text. A JSON schema
runs last, because it must overrule all the others.

A request passes through four calls. `resolved` fills in the checkpoint's defaults, `prepare` does
the slow conversions, `start` builds an answer's processors, and `__call__` runs them in each round.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from eagle.core.processor import LogitsProcessor, Nodes
from eagle.core.records import Generation, Request
from eagle.core.target import Decoder
from eagle.core.tensors import to_device
from eagle.core.tree import Tree
from eagle.errors import EagleError, require
from eagle.logits.grammar import Grammar, Grammars
from eagle.logits.penalties import CountPenalties, RepetitionPenalty, SourceReward
from eagle.logits.positions import FavourEnding, Force, Suppress
from eagle.logits.sequences import NoRepeatedNgrams, SequenceBias
from eagle.options import FROM_THE_CHECKPOINT, SamplingParams, check_ids

AnySampling = TypeVar("AnySampling", bound=SamplingParams)


class Prepared(NamedTuple):
    """The sampling options that are slow to convert, in a form that many answers can share."""

    made_from: tuple[object, ...]
    """The values that were converted. Another request with equal values can reuse the result."""
    biases: SequenceBias | None
    banned_words: SequenceBias | None
    schema: Any
    """The result of `Grammars.compiled`, or None if there is no schema."""


@dataclass(frozen=True)
class Processors:
    """The engine's one entry point to logits processing, for one target."""

    needs_whole_batch: ClassVar[bool] = False
    """Whether all the requests must start together. A subclass that needs every row sets this."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    """The checkpoint's generation settings, under transformers' names.

    The user can turn these off with --generation-config.
    """
    format_settings: Mapping[str, Any] = field(default_factory=dict)
    """The checkpoint's settings that always apply, because its text is malformed without them."""
    eos_token_ids: Collection[int] = ()
    encode: Callable[[str], list[int]] | None = None
    """The function that tokenizes a banned word. It is None if the target has no tokenizer."""
    grammars: Grammars | None = None
    """The compiler of JSON schemas. It is None if the target has no tokenizer."""

    def __call__(
        self, answers: Sequence[Generation], tree: Tree, logits: Tensor
    ) -> tuple[Tree, Tensor]:
        """Return the tree and the processed logits [rows, nodes, vocab] for the acceptance rule.

        The tree is returned unchanged here. A subclass may prune it.
        """
        if not any(answer.processors for answer in answers):
            return tree, logits

        # The processors work in place, so they get a copy, in float32 or wider.
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        for row, answer in enumerate(answers):
            nodes = Nodes(answer, tree, row)
            for processor in answer.processors:
                processor(nodes, logits[row])
        return tree, logits

    def end_if_failed(self, answer: Generation) -> None:
        """Abort an answer if its schema could not be followed through its newest tokens."""
        for processor in answer.processors:
            if not isinstance(processor, Grammar):
                continue
            failure = processor.failure()
            if failure is not None:
                answer.stop_reason = "abort"
                answer.failure = failure
                answer.request_is_at_fault = True

    def resolved(self, sampling: AnySampling) -> AnySampling:
        """Return `sampling` with the checkpoint's values for the options that it leaves as None."""
        defaults = {}
        for name, neutral_value in FROM_THE_CHECKPOINT.items():
            if getattr(sampling, name) is None:
                defaults[name] = self.settings.get(name, neutral_value)
        return replace(sampling, **defaults) if defaults else sampling

    def prepare(
        self, sampling: SamplingParams, vocab_size: int, earlier: Prepared | None = None
    ) -> Prepared:
        """Check the sampling options, and convert their biases, banned words and schema.

        This takes time in proportion to their size, and may be called from any thread. If `earlier`
        was made from the same values, it is returned at once.
        """
        made_from = (
            self,
            sampling.logit_bias,
            sampling.bad_words,
            sampling.bad_words_ids,
            sampling.suppress_token_ids,
            sampling.json_schema,
        )
        if earlier is not None and earlier.made_from == made_from:
            return earlier
        self._check(sampling, vocab_size)

        biases = list(self.settings.get("sequence_bias", ()))
        biases += [([token], bias) for token, bias in sampling.logit_bias]
        bans = [(word, -math.inf) for word in self._banned_words(sampling)]

        schema = None
        if sampling.json_schema:
            if self.grammars is None:
                raise EagleError("--json-schema needs a model that has a tokenizer")
            schema = self.grammars.compiled(sampling.json_schema)

        return Prepared(
            made_from=made_from,
            biases=SequenceBias(biases) if biases else None,
            banned_words=SequenceBias(bans) if bans else None,
            schema=schema,
        )

    def start(self, answer: Generation, target: Decoder) -> list[LogitsProcessor]:
        """Return the processors of a new answer, in the order in which they run.

        The request's sampling options must have been through `resolved`.
        """
        request = answer.request
        prepared = self.prepare(request.sampling, target.vocab_size, request.prepared)

        processors = list(self._text_processors(request, prepared))
        processors += self._position_processors(request, target)
        if self.grammars is not None and prepared.schema is not None:
            processors.append(self.grammars.start(prepared.schema, answer.tokens))
        return processors

    def _check(self, sampling: SamplingParams, vocab_size: int) -> None:
        """Raise `EagleError` if the sampling options do not suit this target."""
        check_ids(sampling.suppress_token_ids, vocab_size)
        check_ids((token for token, _ in sampling.logit_bias), vocab_size)
        check_ids((token for word in sampling.bad_words_ids for token in word), vocab_size)
        require(
            len(set(sampling.suppress_token_ids)) < vocab_size,
            "--suppress-token-ids leaves no token to emit",
        )
        if sampling.bad_words:
            require(self.encode, "--bad-words needs a tokenizer")

    def _banned_words(self, sampling: SamplingParams) -> list[Sequence[int]]:
        """Return the token sequences that the request or the checkpoint bans."""
        words = [*self.settings.get("bad_words_ids", ()), *sampling.bad_words_ids]
        if self.encode is not None:
            # A word is tokenized differently after a space, so both forms are banned.
            for text in sampling.bad_words:
                words.append(self.encode(text.lstrip()))
                words.append(self.encode(" " + text.lstrip()))

        # As in transformers, a ban on EOS alone is ignored, so that the answer can still end.
        banned_words = []
        for word in words:
            is_eos = len(word) == 1 and word[0] in self.eos_token_ids
            if word and not is_eos:
                banned_words.append(word)
        return banned_words

    def _text_processors(self, request: Request, prepared: Prepared) -> Iterator[LogitsProcessor]:
        """Yield the processors that depend on which tokens the text holds."""
        sampling = request.sampling
        # The two settings below apply to the text that the user gave. `user_tokens` is the
        # prompt, unless the target reads a separate source text, as a translation model does.
        source = request.token_prompt.user_tokens
        source_reward = self.settings.get("encoder_repetition_penalty")
        source_ngram_size = self.settings.get("encoder_no_repeat_ngram_size")

        if prepared.biases:
            yield prepared.biases
        if source and source_reward:
            yield SourceReward(source_reward, source)
        if sampling.repetition_penalty and sampling.repetition_penalty != 1:
            yield RepetitionPenalty(sampling.repetition_penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            yield CountPenalties(sampling.presence_penalty, sampling.frequency_penalty)
        if sampling.no_repeat_ngram_size:
            yield NoRepeatedNgrams(sampling.no_repeat_ngram_size)
        if source and source_ngram_size:
            yield NoRepeatedNgrams(source_ngram_size, source)
        if prepared.banned_words:
            yield prepared.banned_words

    def _position_processors(self, request: Request, target: Decoder) -> Iterator[LogitsProcessor]:
        """Yield the processors that depend only on a token's position in the text."""
        sampling = request.sampling
        settings = {**self.format_settings, **self.settings}
        answer_start = len(request.prompt)
        end_tokens = [*self.eos_token_ids, *request.turn_end_ids, *sampling.stop_token_ids]

        def as_ids(tokens: Iterable[int]) -> Tensor:
            """Put `tokens` on the device, except any that lie beyond the target's vocabulary."""
            known_tokens = [token for token in tokens if token < target.vocab_size]
            return to_device(known_tokens, target.device)

        min_length = settings.get("min_length")
        # `resolved` has already copied any `min_new_tokens` of `self.settings` into `sampling`.
        min_new_tokens = sampling.min_new_tokens or self.format_settings.get("min_new_tokens")
        if min_new_tokens:
            min_length = answer_start + min_new_tokens
        if min_length:
            yield Suppress(as_ids(end_tokens), end=min_length)

        forced_bos = settings.get("forced_bos_token_id")
        if forced_bos:
            yield Force(as_ids(forced_bos), position=1)

        forced_eos = settings.get("forced_eos_token_id")
        if forced_eos:
            yield Force(as_ids(forced_eos), position=request.last_position)

        length_penalty = settings.get("exponential_decay_length_penalty")
        if length_penalty:
            tokens_before_penalty, factor = length_penalty
            penalty_start = answer_start + tokens_before_penalty
            yield FavourEnding(as_ids(end_tokens), start=penalty_start, factor=factor)

        always_banned = [*settings.get("suppress_tokens", ()), *sampling.suppress_token_ids]
        if always_banned:
            yield Suppress(as_ids(always_banned))

        banned_at_start = settings.get("begin_suppress_tokens")
        if banned_at_start:
            # If the answer's first token is forced, the ban applies to the token after it.
            first_is_forced = answer_start == 1 and bool(forced_bos)
            position = answer_start + 1 if first_is_forced else answer_start
            yield Suppress(as_ids(banned_at_start), start=position, end=position + 1)
