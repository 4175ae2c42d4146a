"""The one seam for logits: give each request its processors, and run them on its tree."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from eagle.core.processor import LogitsProcessor, Nodes
from eagle.core.records import Generation, Request
from eagle.core.source import source_of
from eagle.core.target import Decoder
from eagle.core.tensors import to_device
from eagle.core.tree import Tree
from eagle.errors import EagleError, require
from eagle.logits.grammar import Grammars
from eagle.logits.penalties import CountPenalties, RepetitionPenalty, SourceReward
from eagle.logits.positions import Force, GrowingEnd, Suppress
from eagle.logits.sequences import NoRepeatedNgrams, SequenceBias
from eagle.options import FROM_THE_CHECKPOINT, SamplingParams, check_ids

S = TypeVar("S", bound=SamplingParams)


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

    def resolved(self, sampling: S) -> S:
        """Fill in what `sampling` leaves to the checkpoint."""
        values = {
            name: self.own.get(name, neutral)
            for name, neutral in FROM_THE_CHECKPOINT.items()
            if getattr(sampling, name) is None
        }
        return replace(sampling, **values) if values else sampling

    def check(self, sampling: SamplingParams, vocab_size: int) -> None:
        check_ids(sampling.suppress_token_ids, vocab_size)
        check_ids((token for token, _ in sampling.logit_bias), vocab_size)
        check_ids((token for word in sampling.bad_words_ids for token in word), vocab_size)
        require(
            len(set(sampling.suppress_token_ids)) < vocab_size,
            "--suppress-token-ids leaves no token to emit",
        )
        require(self.encode or not sampling.bad_words, "--bad-words needs a tokenizer")
        if sampling.json_schema:
            if self.grammars is None:
                raise EagleError("--json-schema needs a model that has a tokenizer")
            self.grammars.compiled(sampling.json_schema)

    def start(self, answer: Generation, target: Decoder) -> list[LogitsProcessor]:
        """Return an answer's processors in transformers' order. Its sampling must be resolved."""
        processors = [*self._by_text(answer.request, target)]
        processors += self._by_position(answer.request, target)
        if self.grammars and (schema := answer.request.sampling.json_schema):
            processors.append(self.grammars.start(schema, answer.tokens))
        return processors

    def _by_text(self, request: Request, target: Decoder) -> Iterator[LogitsProcessor]:
        sampling, own = request.sampling, self.own
        # Without an encoder, transformers takes the prompt as the source.
        source = sourced.tokens if (sourced := source_of(request.prompt)) else request.prompt

        def biased(pairs: Iterable[tuple[Sequence[int], float]]) -> LogitsProcessor:
            return SequenceBias(pairs, torch.empty(target.vocab_size, device=target.device))

        given = [([token], bias) for token, bias in sampling.logit_bias]
        if biases := [*own.get("sequence_bias", ()), *given]:
            yield biased(biases)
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
        if words := self._bad_words(sampling):
            yield biased((word, -math.inf) for word in words)

    def _bad_words(self, sampling: SamplingParams) -> list[Sequence[int]]:
        """A word is banned with a space before it, and without. EOS alone cannot be banned."""
        texts = [space + word.lstrip() for word in sampling.bad_words for space in ("", " ")]
        words = [*self.own.get("bad_words_ids", ()), *sampling.bad_words_ids]
        words += map(self.encode, texts) if self.encode else ()
        return [w for w in words if len(w) > 1 or (w and w[0] not in self.eos_token_ids)]

    def _by_position(self, request: Request, target: Decoder) -> Iterator[LogitsProcessor]:
        sampling, own, first = request.sampling, {**self.of_format, **self.own}, len(request.prompt)
        ends = [*self.eos_token_ids, *sampling.stop_token_ids]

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
