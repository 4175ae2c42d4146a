"""The one seam for logits: give each request its processors, and run them on its tree."""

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
from eagle.logits.positions import Force, GrowingEnd, Suppress
from eagle.logits.sequences import NoRepeatedNgrams, SequenceBias
from eagle.options import FROM_THE_CHECKPOINT, SamplingParams, check_ids

S = TypeVar("S", bound=SamplingParams)


class Prepared(NamedTuple):
    """The parts of a sampling that are slow to convert. Any number of answers share them."""

    inputs: tuple[object, ...]  # What they were made from.
    biases: SequenceBias | None
    banned_words: SequenceBias | None
    schema: Any  # The result of `Grammars.compiled`, or None.


@dataclass(frozen=True)
class Processors:
    # A subclass that sees all the rows at once sets this. They then start together.
    needs_whole_batch: ClassVar[bool] = False

    # The checkpoint's settings, by transformers' names: those that --generation-config governs,
    # and those that belong to an encoder-decoder model's format.
    own: Mapping[str, Any] = field(default_factory=dict)
    of_format: Mapping[str, Any] = field(default_factory=dict)
    eos_token_ids: Collection[int] = ()
    encode: Callable[[str], list[int]] | None = None  # Banned words and schemas need a tokenizer.
    grammars: Grammars | None = None

    def __call__(
        self, answers: Sequence[Generation], tree: Tree, logits: Tensor
    ) -> tuple[Tree, Tensor]:
        """Return the tree and the logits [rows, nodes, vocab] that the rule is to judge."""
        if not any(answer.processors for answer in answers):
            return tree, logits
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        for row, answer in enumerate(answers):
            nodes = Nodes(answer, tree, row)
            for processor in answer.processors:
                processor(nodes, logits[row])
        return tree, logits

    def end_if_failed(self, answer: Generation) -> None:
        """Abort an answer that has just been given tokens, if its schema has failed on the way."""
        for processor in answer.processors:
            if isinstance(processor, Grammar) and (failure := processor.failure()):
                answer.stop_reason = "abort"
                answer.failure = failure
                answer.request_is_at_fault = True

    def resolved(self, sampling: S) -> S:
        """Fill in what `sampling` leaves to the checkpoint."""
        values = {
            name: self.own.get(name, neutral)
            for name, neutral in FROM_THE_CHECKPOINT.items()
            if getattr(sampling, name) is None
        }
        return replace(sampling, **values) if values else sampling

    def prepare(
        self, sampling: SamplingParams, vocab_size: int, earlier: Prepared | None = None
    ) -> Prepared:
        """Check a sampling, and convert its biases, its banned words and its schema.

        This takes time in proportion to their size, and may be called from any thread. If `earlier`
        was made from the same values, it is returned at once.
        """
        inputs = (
            self,
            sampling.logit_bias,
            sampling.bad_words,
            sampling.bad_words_ids,
            sampling.suppress_token_ids,
            sampling.json_schema,
        )
        if earlier and earlier.inputs == inputs:
            return earlier
        self._check(sampling, vocab_size)
        biases = [*self.own.get("sequence_bias", ())]
        biases += [([token], bias) for token, bias in sampling.logit_bias]
        bans = [(word, -math.inf) for word in self._bad_words(sampling)]
        schema = None
        if sampling.json_schema:
            if self.grammars is None:
                raise EagleError("--json-schema needs a model that has a tokenizer")
            schema = self.grammars.compiled(sampling.json_schema)
        return Prepared(
            inputs=inputs,
            biases=SequenceBias(biases) if biases else None,
            banned_words=SequenceBias(bans) if bans else None,
            schema=schema,
        )

    def start(self, answer: Generation, target: Decoder) -> list[LogitsProcessor]:
        """Return an answer's processors in transformers' order. Its sampling must be resolved."""
        request = answer.request
        prepared = self.prepare(request.sampling, target.vocab_size, request.prepared)
        processors = [*self._by_text(request, prepared)]
        processors += self._by_position(request, target)
        if self.grammars and prepared.schema is not None:
            processors.append(self.grammars.start(prepared.schema, answer.tokens))
        return processors

    def _check(self, sampling: SamplingParams, vocab_size: int) -> None:
        check_ids(sampling.suppress_token_ids, vocab_size)
        check_ids((token for token, _ in sampling.logit_bias), vocab_size)
        check_ids((token for word in sampling.bad_words_ids for token in word), vocab_size)
        require(
            len(set(sampling.suppress_token_ids)) < vocab_size,
            "--suppress-token-ids leaves no token to emit",
        )
        require(self.encode or not sampling.bad_words, "--bad-words needs a tokenizer")

    def _by_text(self, request: Request, prepared: Prepared) -> Iterator[LogitsProcessor]:
        sampling, own = request.sampling, self.own
        # Without an encoder, transformers takes the prompt as the source.
        source = request.token_prompt.user_tokens
        if prepared.biases:
            yield prepared.biases
        if source and "encoder_repetition_penalty" in own:
            yield SourceReward(own["encoder_repetition_penalty"], source)
        if sampling.repetition_penalty and sampling.repetition_penalty != 1:
            yield RepetitionPenalty(sampling.repetition_penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            yield CountPenalties(sampling.presence_penalty, sampling.frequency_penalty)
        if sampling.no_repeat_ngram_size:
            yield NoRepeatedNgrams(sampling.no_repeat_ngram_size)
        if source and "encoder_no_repeat_ngram_size" in own:
            yield NoRepeatedNgrams(own["encoder_no_repeat_ngram_size"], source)
        if prepared.banned_words:
            yield prepared.banned_words

    def _bad_words(self, sampling: SamplingParams) -> list[Sequence[int]]:
        """A word is banned with a space before it, and without. EOS alone cannot be banned."""
        texts = [space + word.lstrip() for word in sampling.bad_words for space in ("", " ")]
        words = [*self.own.get("bad_words_ids", ()), *sampling.bad_words_ids]
        words += map(self.encode, texts) if self.encode else ()
        return [w for w in words if len(w) > 1 or (w and w[0] not in self.eos_token_ids)]

    def _by_position(self, request: Request, target: Decoder) -> Iterator[LogitsProcessor]:
        sampling, own, first = request.sampling, {**self.of_format, **self.own}, len(request.prompt)
        ends = [*self.eos_token_ids, *request.turn_end_ids, *sampling.stop_token_ids]

        def ids(tokens: Iterable[int]) -> Tensor:
            return to_device([n for n in tokens if n < target.vocab_size], target.device)

        fewest = sampling.min_new_tokens or self.of_format.get("min_new_tokens")
        if least := first + fewest if fewest else own.get("min_length"):
            yield Suppress(ids(ends), end=least)
        if forces_first := own.get("forced_bos_token_id"):
            yield Force(ids(forces_first), 1)
        if forces_last := own.get("forced_eos_token_id"):
            yield Force(ids(forces_last), request.last_position)
        if growth := own.get("exponential_decay_length_penalty"):
            yield GrowingEnd(ids(ends), first + growth[0], growth[1])
        if never := [*own.get("suppress_tokens", ()), *sampling.suppress_token_ids]:
            yield Suppress(ids(never))
        if not_first := own.get("begin_suppress_tokens"):
            begin = first + 1 if first == 1 and forces_first else first
            yield Suppress(ids(not_first), begin, begin + 1)
