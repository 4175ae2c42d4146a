"""The rules that a target's files set for its answers: where they end, and which logits change."""

from functools import cached_property

from eagle.core.records import Generation, Request
from eagle.engine.stops import Stops
from eagle.logits.grammar import Grammars
from eagle.logits.processors import Processors
from eagle.models.answer_reading import detokenized
from eagle.models.generation_config import FORMAT_SETTINGS, read_processors
from eagle.models.target import Target
from eagle.text.answer_text import AnswerText


class AnswerRules:
    """Makes one target's `Stops` and `Processors`. The tokenizer is loaded only when needed."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def stops(self, cache_tokens: int | None) -> Stops:
        """Return the rules that end an answer.

        `cache_tokens` is the most tokens that the cache may hold, if `--cache-tokens` sets a limit.
        An answer ends when it and its prompt reach that limit.
        """
        target = self._target
        return Stops(
            context_length=target.context_length,
            eos_token_ids=target.eos_token_ids,
            text_of=self._answer_text if target.has_tokenizer else None,
            cache_tokens=cache_tokens,
            turn_ends_of=self._turn_end_tokens,
        )

    def processors(self, generation_config: str) -> Processors:
        """Return the logits processors, given the value of `--generation-config`."""
        target = self._target
        settings = dict(target.generation_config)

        # Some settings of an encoder-decoder model are part of its format, such as a forced first
        # token. They apply even under `--generation-config none`.
        format_settings = {}
        is_encoder_decoder = target.needs_inputs
        if is_encoder_decoder:
            for key in FORMAT_SETTINGS:
                format_settings[key] = settings.pop(key, None)
        if generation_config != "auto":
            settings = {}

        return Processors(
            settings=read_processors(settings, target.vocab_size, target.name),
            format_settings=read_processors(format_settings, target.vocab_size, target.name),
            eos_token_ids=target.eos_token_ids,
            encode=self._encode if target.has_tokenizer else None,
            grammars=self._grammars if target.has_tokenizer else None,
        )

    def _turn_end_tokens(self, request: Request) -> frozenset[int]:
        """Return the chat template's tokens that end this request's answer, besides EOS.

        They apply to a chat, to a request for JSON, and to a raw text that ends with the template's
        header of an assistant's turn. Any other raw text ends only at EOS, as in transformers.
        """
        ends = self._target.turn_end_ids
        is_chat = not request.continues
        if not ends or is_chat or request.sampling.json_schema:
            return ends
        return ends if self._target.chat.ends_as_a_prompt(request.prompt) else frozenset()

    def _answer_text(self, answer: Generation) -> AnswerText:
        return detokenized(self._target.chat, answer)

    def _encode(self, text: str) -> list[int]:
        return self._target.chat.encode(text)

    @cached_property
    def _grammars(self) -> Grammars:
        target = self._target
        ends = target.eos_token_ids | target.turn_end_ids
        return Grammars(lambda: target.chat.tokenizer, ends, target.vocab_size)
