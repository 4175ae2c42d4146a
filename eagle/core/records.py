"""What goes into the engine and what comes out. These are raw counts and times, not statistics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from eagle.options import SamplingParams
from eagle.text.answer_text import AnswerText
from eagle.text.token_prompt import Inputs, TokenPrompt

StopReason = Literal["eos", "stop_string", "max_new_tokens", "context_limit", "criteria", "abort"]
# An answer that stopped for one of these reasons was cut off by a limit on its length.
CUT_REASONS: tuple[StopReason, ...] = ("max_new_tokens", "context_limit")
# An ending says why a round accepted no further token. docs/reference/metrics.md explains each one.
Ending = Literal["outside_vocabulary", "not_among_children", "pruned", "tree_ended", "stopped"]


class EarlierText(NamedTuple):
    """A text under another salt that a request may start from, because it has shown to know it."""

    cache_salt: str
    length: int  # At most this many of the request's first tokens are looked up under that salt.


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    inputs: Inputs | None = field(default=None, kw_only=True)
    stop_when: Callable[["Generation"], bool] | None = None  # It is called after every token.
    ignore_eos: bool = False  # The model's own EOS tokens do not end the answer.
    trace: bool = False  # Record each round's tree, even if the engine does not.
    # The answer's text goes on from the prompt's. A chat message does not: a tokenizer's space
    # before its first word belongs to the template.
    continues: bool = True
    # The JSON schema of each tool that a chat answer may call, by the tool's name.
    tools: Mapping[str, Mapping[str, Any]] | None = None
    # The chat template ends an answer with these tokens, so they count as EOS. The engine sets it.
    turn_end_ids: frozenset[int] = frozenset()
    speculates: bool = True  # If not, it is decoded plainly, even by an engine that drafts.
    cache_salt: str = ""  # Only requests with the same salt share their prefixes.
    earlier_text: EarlierText | None = None  # The one exception to that rule.
    owner: str = ""  # A drafter that learns keeps the texts of different owners apart.
    is_private: bool = False  # No drafter may quote its answer to another request.
    logprobs: int | None = None  # Score each token of the answer, and this many of the likeliest.
    scores_prompt: bool = False  # Score the prompt's tokens too. Nothing is then drafted.
    # The result of `Processors.prepare` for its sampling, which many requests may share.
    prepared: Any = field(default=None, repr=False, compare=False)

    @staticmethod
    def of(prompt: Sequence[int], sampling: SamplingParams, **fields: Any) -> "Request":
        """Make a request from token ids, or from a `TokenPrompt` and its inputs."""
        token_prompt = TokenPrompt.of(prompt)
        return Request(token_prompt.tokens, sampling, inputs=token_prompt.inputs, **fields)

    @property
    def token_prompt(self) -> TokenPrompt:
        """The prompt's tokens together with its inputs."""
        return TokenPrompt(self.prompt, self.inputs)

    @property
    def last_position(self) -> int:
        """The position of the answer's last token, if the answer reaches its limit."""
        return len(self.prompt) + self.sampling.max_new_tokens - 1


@dataclass(frozen=True)
class TreeTrace:
    """A round's tree without padding. The first node is the root, which is its own parent."""

    tokens: list[int]
    parents: list[int]
    probabilities: list[float] | None  # The drafter's probability of each node, given its parent.
    path: list[int]  # The root, then the accepted nodes.


class AcceptedPath(NamedTuple):
    """One row's result of a round, after it has been read from the device."""

    tokens: list[int]  # The accepted drafts, then the target's own token.
    ranks: Sequence[int] = ()  # Each accepted node's place in the tree by score. The best is 1.
    nodes: int = 0  # The drafted nodes in the tree.
    levels: int = 0  # The depth of the deepest of them.
    passed: int = 0
    # The rest describes the last accepted node.
    rejected: int = 0  # It is 1 if the node had a child in the tree.
    expanded: int = 0  # It is 1 if the drafter proposed children for the node.
    pruned: int = 0  # It is 1 if the target's token was proposed, but left out of the tree.

    @property
    def accepted(self) -> int:
        return len(self.tokens) - 1


@dataclass(frozen=True)
class Round:
    """One row's part in one round. Times are in seconds, shared equally among the batch's rows."""

    accept_length: int  # The tokens emitted: `accepted` + 1, unless a draft ended the answer.
    accepted: int  # The drafted tokens that were kept.
    offered: int  # The levels at which the accepted path had a child to try.
    nodes: int  # The drafted nodes that were verified.
    draft_time: float
    verify_time: float
    round_time: float  # Drafting, verifying, accepting and committing together.
    passed: int = 0  # The drafted nodes that pass the rule, even below a rejected parent.
    ended_by: Ending | None = None  # It is None in plain decoding.
    tree: TreeTrace | None = None  # It is set only if the engine traces trees.
    levels: int = 0  # The depth of the deepest drafted node.
    threshold: float | None = None  # The schedule's confidence threshold in this round.
    sources: tuple[str, ...] | None = None  # Which merged drafter proposed each accepted token.
    experts: float | None = None  # The distinct experts that a layer read, for the whole batch.
    version: int | None = None  # That of the head that drafted it, if the head learns.


class TokenScore(NamedTuple):
    """The target's log-probabilities at one position, before any processor or temperature."""

    log_probability: float
    likeliest: dict[int, float]


@dataclass(eq=False)
class Generation:
    """A request's answer, which grows with every step. Its first token comes from the prefill."""

    request: Request
    request_id: int = 0
    tokens: list[int] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    prefill_time: float = 0.0
    encoder_time: float | None = None  # The part of the prefill that the target's encoder took.
    learning_time: float | None = None  # What a drafter took to learn, after this answer.
    reused_tokens: int = 0  # The prompt's tokens that came from an earlier request's cache.
    stop_reason: StopReason | None = None  # It is None until the answer has ended.
    log_probability: float | None = None  # Of all the tokens, if the engine scores them.
    token_scores: list[TokenScore] = field(default_factory=list)  # If the request asks for them.
    prompt_scores: list[TokenScore] = field(default_factory=list)  # The first token has none.
    failure: str | None = None  # Why the engine aborted it, if it could not be decoded.
    request_is_at_fault: bool = False  # The failure comes from the request, such as its schema.
    # [length - 1, width] An ended answer has them if the engine has `taps`.
    features: Any = field(default=None, repr=False)
    processors: Sequence[Any] = field(default=(), repr=False)  # Its logits processors, as it runs.
    # The text of the tokens so far. `eagle.models.answer_reading.detokenized` keeps it up to date.
    detokenized: AnswerText | None = field(default=None, init=False, repr=False)

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    @property
    def context(self) -> list[int]:
        """The tokens that the caches must hold before the next token can be drafted or drawn."""
        return self.request.prompt + self.tokens[:-1]

    def rewind(self) -> None:
        """Forget the tokens of a round that broke down before it was logged."""
        logged = 1 + sum(each.accept_length for each in self.rounds)
        if len(self.tokens) > logged:
            del self.tokens[logged:]
            self.stop_reason = self.detokenized = self.failure = None
            self.request_is_at_fault = False

    @property
    def wall_time(self) -> float:
        return self.prefill_time + sum(each.round_time for each in self.rounds)
