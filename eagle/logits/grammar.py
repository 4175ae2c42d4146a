"""Keep an answer within a JSON schema. llguidance says which tokens may come next."""

import copy
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eagle.core.frontier import TokenPath
from eagle.core.processor import LogitsProcessor, Nodes
from eagle.errors import EagleError, require

# With free whitespace, a small model may write nothing else until its limit. A schema's own
# "x-guidance" overrides these.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Allowed(NamedTuple):
    """The tokens that may follow a text."""

    forbidden: Tensor  # [vocab] of bool, on the CPU.
    only: int | None  # It is set if there is no choice.


class Grammar(LogitsProcessor):
    def __init__(
        self, compiled: Any, tokens: Sequence[int], eos: Collection[int], vocab_size: int
    ) -> None:
        """`compiled` is shared and stays as it is. `tokens` is the answer's list, which grows."""
        self._compiled = compiled
        self._matcher = compiled.deep_copy()
        self._tokens = tokens
        self._eos = eos
        self._vocab_size = vocab_size
        self._read, self._has_ended = 0, False
        self._known: dict[TokenPath, Allowed | None] = {}  # Drafting and verifying both ask.
        # llguidance gives up where a schema leaves too many ways to go on. These are the paths of
        # this round at which it did, each with its message.
        self._failures: dict[TokenPath, str] = {}
        # A matcher that has failed is of no more use, so it is replaced by a copy of this one.
        self._spare: Any = None
        self._unread_by_spare: list[int] = []

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        for node, path in nodes.paths.items():
            allowed = self.after(path) or self._at_the_end
            if allowed.only is not None:
                logits[node] = -torch.inf
                logits[node, allowed.only] = 0.0
                continue
            forbidden = allowed.forbidden.to(logits.device)
            logits[node].masked_fill_(forbidden, -torch.inf)
            # The schema wins over processors that have banned all that it allows.
            if logits[node].amax() == -torch.inf:
                logits[node].masked_fill_(~forbidden, 0.0)

    def failure(self) -> str | None:
        """Say why the answer cannot go on, after it has been given a round's tokens.

        An error during the round would stop the whole batch, even for a draft that is rejected.
        So a node at which the schema fails allows only EOS, and counts if the answer reaches it.
        """
        new_tokens = tuple(self._tokens[self._read :])
        for path, cause in self._failures.items():
            if len(path) < len(new_tokens) and new_tokens[: len(path)] == path:
                return f"the JSON schema is too complex to follow in this answer: {cause}"
        return None

    def after(self, path: TokenPath) -> Allowed | None:
        """Return what may follow the answer and the drafts `path`.

        None means that nothing may, because the path breaks the schema or has passed its end, or
        because the schema fails there.
        """
        self._catch_up()
        if path not in self._known:
            is_open = not self._has_ended and (not path or self.permits(path))
            is_open = is_open and not (path and path[-1] in self._eos)
            self._known[path] = self._compute(path) if is_open else None
        return self._known[path]

    def drafts_after(self, path: TokenPath) -> Allowed | None:
        """Do what `after` does, but leave a certain EOS to the target. It would cost a node."""
        allowed = self.after(path)
        return None if allowed and allowed.only in self._eos else allowed

    def permits(self, path: TokenPath) -> bool:
        allowed = self.after(path[:-1])
        return allowed is not None and not allowed.forbidden[path[-1]]

    def _catch_up(self) -> None:
        for token in self._tokens[self._read :]:
            self._has_ended |= token in self._eos  # An answer may be told to ignore its EOS.
            if not self._has_ended:
                self._matcher.consume_token(token)
                self._unread_by_spare.append(token)
            self._read += 1
            self._known = {}
            self._failures = {}

    def _compute(self, path: TokenPath) -> Allowed | None:
        self._matcher.consume_tokens(list(path))
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            self._failures[path] = _cause_of_error(self._matcher)
            self._replace_matcher()
            return None
        self._matcher.rollback(len(path))
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        only = int(allowed.argmax()) if np.count_nonzero(allowed) == 1 else None
        return Allowed(torch.from_numpy(~allowed), only)

    def _replace_matcher(self) -> None:
        """The spare reads each token of the answer once, however many drafts fail."""
        if self._spare is None:
            self._spare = self._compiled.deep_copy()
        self._spare.consume_tokens(self._unread_by_spare)
        self._unread_by_spare = []
        self._matcher = self._spare.deep_copy()

    @cached_property
    def _at_the_end(self) -> Allowed:
        forbidden = np.ones(self._vocab_size, np.bool_)
        forbidden[list(self._eos)] = False
        return Allowed(torch.from_numpy(forbidden), None)


class Grammars:
    """Compiles schemas for one target. The tokenizer is read at the first schema.

    It keeps no compiled schema. With such a cache, the time of a request would tell one client of a
    server which schemas the others have sent.
    """

    def __init__(self, tokenizer: Callable[[], Any], eos: Collection[int], vocab_size: int) -> None:
        self._tokenizer, self._eos, self._vocab_size = tokenizer, eos, vocab_size

    def start(self, compiled: Any, tokens: Sequence[int]) -> Grammar:
        return Grammar(compiled, tokens, self._eos, self._vocab_size)

    def compiled(self, schema: str) -> Any:
        from llguidance import LLMatcher

        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, defaults=_LAYOUT)  # type: ignore[arg-type]
        except ValueError as error:
            raise EagleError(f"the JSON schema cannot be used: {error}") from None
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        matcher.compute_bitmask()  # This fails if the tokenizer cannot even begin the text.
        cause = _cause_of_error(matcher)
        require(not matcher.is_error(), f"the JSON schema cannot be used: {cause}")
        return matcher

    @cached_property
    def _vocabulary(self) -> Any:
        from llguidance import LLTokenizer

        require(self._eos, "a JSON schema needs a target with an EOS token, to end its answers")
        tokenizer = self._tokenizer()
        require(tokenizer.is_fast, "a JSON schema needs a target that has a tokenizer.json")
        backend = copy.copy(tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        size = max(self._vocab_size, backend.get_vocab_size())
        try:
            return LLTokenizer(backend.to_str(), size, sorted(self._eos))
        except ValueError as error:
            raise EagleError(f"a JSON schema cannot be used with this tokenizer: {error}") from None


def _cause_of_error(matcher: Any) -> str:
    """Return the first line of llguidance's message. The other lines list the whole grammar."""
    return str(matcher.get_error()).partition("\n")[0][:300]
