"""Keep an answer within a JSON schema.

The library llguidance compiles a schema into a *matcher*, which reads a text token by token and
says which tokens may come next. Each answer has one matcher, which stands at the end of the answer.
For a node of a draft tree, the matcher reads the node's drafts, gives its mask, and is rolled back.
The mask is applied to the target's logits, where it bans the tokens that the schema rules out. The
engine applies it to the drafts too.
"""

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

# The JSON's whitespace is fixed, because a small model that is free to write whitespace may write
# only whitespace until it runs out of tokens. A schema's own "x-guidance" overrides these settings.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_ERROR_LENGTH = 300  # An error message from llguidance is cut to this many characters.


class Allowed(NamedTuple):
    """The tokens that may follow a text."""

    forbidden: Tensor
    """A mask [vocab] on the CPU, which is true for the tokens that the schema rules out."""
    only: int | None
    """The one token that is allowed, or None if there is a choice."""


class Grammar(LogitsProcessor):
    """The processor that keeps one answer within its schema.

    `compiled` is a matcher from `Grammars.compiled`, which is copied and never changed. `tokens` is
    the answer's own list of tokens, so the grammar sees the answer grow.
    """

    def __init__(
        self, compiled: Any, tokens: Sequence[int], eos: Collection[int], vocab_size: int
    ) -> None:
        self._compiled = compiled
        self._answer_tokens = tokens
        self._eos = eos
        self._vocab_size = vocab_size

        self._matcher = compiled.deep_copy()
        self._num_consumed = 0  # The grammar has caught up with this many of the answer's tokens.
        self._has_ended = False

        # Drafting and verifying ask about the same paths, so a round's results are kept.
        self._allowed_by_path: dict[TokenPath, Allowed | None] = {}
        # llguidance gives up with an error if a schema allows too many continuations. This maps
        # each path of the current round on which that happened to the error's message.
        self._failure_by_path: dict[TokenPath, str] = {}

        # A matcher cannot be used after an error. It is then replaced by a copy of this spare.
        self._spare_matcher: Any = None
        self._tokens_missed_by_spare: list[int] = []

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        for node, path in nodes.paths.items():
            allowed = self.after(path)
            if allowed is None:  # The schema lets no token follow this node, so the text must end.
                allowed = self._only_eos

            if allowed.only is not None:  # Exactly one token is allowed, so it is forced.
                logits[node] = -torch.inf
                logits[node, allowed.only] = 0.0
                continue

            forbidden = allowed.forbidden.to(logits.device)
            logits[node].masked_fill_(forbidden, -torch.inf)
            # If other processors have banned every token that the schema allows, the schema wins.
            if logits[node].amax() == -torch.inf:
                logits[node].masked_fill_(~forbidden, 0.0)

    def failure(self) -> str | None:
        """Return why the answer cannot go on, or None. Call this after a round has added tokens.

        Raising an error during the round would stop the whole batch, even for a draft that is then
        rejected. So if llguidance gives up at a node, only EOS is allowed there. This method
        reports the failure only if the accepted path includes that node.
        """
        new_tokens = tuple(self._answer_tokens[self._num_consumed :])
        for path, cause in self._failure_by_path.items():
            if len(path) < len(new_tokens) and new_tokens[: len(path)] == path:
                return f"the JSON schema is too complex to follow in this answer: {cause}"
        return None

    def after(self, path: TokenPath) -> Allowed | None:
        """Return the tokens that may follow the answer and then the drafts `path`.

        None means that no token may follow. Either the path breaks the schema, or the text has
        ended with EOS, or llguidance gives up there.
        """
        self._consume_new_tokens()
        if path not in self._allowed_by_path:
            allowed = self._ask_matcher(path) if self._can_continue(path) else None
            self._allowed_by_path[path] = allowed
        return self._allowed_by_path[path]

    def drafts_after(self, path: TokenPath) -> Allowed | None:
        """Return the tokens that may be drafted after `path`.

        This is the same as `after`, except that it returns None where only EOS may follow. The
        target emits that EOS by itself, so drafting it would waste a node.
        """
        allowed = self.after(path)
        if allowed is not None and allowed.only in self._eos:
            return None
        return allowed

    def permits(self, path: TokenPath) -> bool:
        """Return whether the schema allows the answer to go on with the drafts `path`."""
        allowed_after_parent = self.after(path[:-1])
        if allowed_after_parent is None:  # No token at all may follow the earlier drafts.
            return False
        is_last_draft_forbidden = allowed_after_parent.forbidden[path[-1]]
        return not is_last_draft_forbidden

    def _can_continue(self, path: TokenPath) -> bool:
        """Return whether the answer followed by `path` fits the schema, and has not ended."""
        if self._has_ended:
            return False
        if not path:
            return True
        return self.permits(path) and path[-1] not in self._eos

    def _consume_new_tokens(self) -> None:
        """Move the matcher to the end of the answer, and forget the paths of the last round."""
        new_tokens = self._answer_tokens[self._num_consumed :]
        if not new_tokens:
            return

        for token in new_tokens:
            # An answer that is told to ignore EOS goes on past it, but the matcher must stop there.
            if token in self._eos:
                self._has_ended = True
            if not self._has_ended:
                self._matcher.consume_token(token)
                # If the matcher ever fails, a spare one catches up on these tokens and takes over.
                self._tokens_missed_by_spare.append(token)

        self._num_consumed += len(new_tokens)
        self._allowed_by_path = {}
        self._failure_by_path = {}

    def _ask_matcher(self, path: TokenPath) -> Allowed | None:
        """Compute the mask after `path`, and leave the matcher at the end of the answer again."""
        self._matcher.consume_tokens(list(path))
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            self._failure_by_path[path] = _cause_of_error(self._matcher)
            self._replace_matcher()
            return None
        self._matcher.rollback(len(path))

        is_allowed = np.unpackbits(bitmask, count=self._vocab_size, bitorder="little").view(
            np.bool_
        )
        only = int(is_allowed.argmax()) if np.count_nonzero(is_allowed) == 1 else None
        return Allowed(forbidden=torch.from_numpy(~is_allowed), only=only)

    def _replace_matcher(self) -> None:
        """Replace a matcher that has given up by a new one at the end of the answer.

        The new matcher is a copy of `_spare_matcher`, which only has to read the tokens that were
        added since the last failure. So the spare reads each token once, however many drafts fail.
        """
        if self._spare_matcher is None:
            self._spare_matcher = self._compiled.deep_copy()
        self._spare_matcher.consume_tokens(self._tokens_missed_by_spare)
        self._tokens_missed_by_spare = []
        self._matcher = self._spare_matcher.deep_copy()

    @cached_property
    def _only_eos(self) -> Allowed:
        """A mask that allows only the EOS tokens. It is used where the schema cannot go on."""
        forbidden = np.ones(self._vocab_size, np.bool_)
        forbidden[list(self._eos)] = False
        # `only` would force one particular token, but a target may have several EOS tokens.
        return Allowed(forbidden=torch.from_numpy(forbidden), only=None)


class Grammars:
    """The compiler of JSON schemas for one target.

    `tokenizer` is a function that returns the target's tokenizer, and is first called when a schema
    is compiled. Compiled schemas are deliberately not cached. With a cache, the time of a request
    would tell one client of a server which schemas the others have sent.
    """

    def __init__(self, tokenizer: Callable[[], Any], eos: Collection[int], vocab_size: int) -> None:
        self._load_tokenizer = tokenizer
        self._eos = eos
        self._vocab_size = vocab_size

    def start(self, compiled: Any, tokens: Sequence[int]) -> Grammar:
        """Return the processor that keeps one answer within the schema `compiled`.

        `tokens` is the answer's own list of tokens, which grows as the answer is decoded.
        """
        return Grammar(compiled, tokens, self._eos, self._vocab_size)

    def compiled(self, schema: str) -> Any:
        """Compile a JSON schema's text into a matcher that stands at the start of an answer."""
        from llguidance import LLMatcher

        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, defaults=_LAYOUT)  # type: ignore[arg-type]
        except ValueError as error:
            raise EagleError(f"the JSON schema cannot be used: {error}") from None

        # Computing the first mask reveals an error if no token can begin a text of this schema.
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise EagleError(f"the JSON schema cannot be used: {_cause_of_error(matcher)}")
        return matcher

    @cached_property
    def _vocabulary(self) -> Any:
        """The target's tokenizer, converted into llguidance's own form."""
        from llguidance import LLTokenizer

        require(self._eos, "a JSON schema needs a target with an EOS token, to end its answers")
        tokenizer = self._load_tokenizer()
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
    first_line = str(matcher.get_error()).partition("\n")[0]
    return first_line[:_MAX_ERROR_LENGTH]
