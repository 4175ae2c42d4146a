"""The engine's input, which is a `Request`, and its output, which is a `Generation`.

A generation holds one `Round` for each round of speculative decoding. These records contain raw
counts and times. `eagle.evaluation.analysis` derives the statistics from them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from eagle.options import SamplingParams
from eagle.text.answer_text import AnswerText
from eagle.text.prompt_images import PromptImage, cache_keys
from eagle.text.token_prompt import Inputs, TokenPrompt

StopReason = Literal["eos", "stop_string", "max_new_tokens", "context_limit", "criteria", "abort"]
# An answer that stopped for one of these reasons was cut off by a limit on its length.
CUT_REASONS: tuple[StopReason, ...] = ("max_new_tokens", "context_limit")
# An ending says why a round accepted no further token. docs/reference/metrics.md explains each one.
Ending = Literal["outside_vocabulary", "not_among_children", "pruned", "tree_ended", "stopped"]


class EarlierText(NamedTuple):
    """Permission for a request to reuse a cached text that has another `cache_salt`.

    The server grants this when the request quotes the earlier exchange, which proves that its
    sender already knows that text.
    """

    cache_salt: str
    """The salt under which the earlier text is cached."""
    length: int
    """At most this many of the request's first tokens may come from that text."""


@dataclass(frozen=True)
class Request:
    """One prompt for the engine to answer, with everything that decides its answer."""

    prompt: list[int]
    """The prompt's token ids."""
    sampling: SamplingParams = field(default_factory=SamplingParams)
    inputs: Inputs | None = field(default=None, kw_only=True)
    """What the target reads besides the prompt, such as a source text or a recording."""
    images: tuple[PromptImage, ...] = field(default=(), kw_only=True)
    """The images whose placeholders are among the prompt's tokens."""
    stop_when: Callable[["Generation"], bool] | None = None
    """A function that is called after every token, and ends the answer by returning true."""
    ignore_eos: bool = False
    """Whether to go on after the model's own end-of-sequence tokens."""
    trace: bool = False
    """Whether to record each round's tree for this request, even if `Engine.traces` is off."""
    continues: bool = True
    """Whether the answer's text continues the prompt's, as opposed to being a chat message.

    A continuation keeps any space before its first word, and a chat message drops it.
    """
    tools: Mapping[str, Mapping[str, Any]] | None = None
    """The JSON schema of each tool that a chat answer may call, by the tool's name."""
    turn_end_ids: frozenset[int] = frozenset()
    """The tokens with which the chat template ends a turn. The engine fills this field in."""
    speculates: bool = True
    """If false, the request is decoded plainly, even by an engine that has a drafter."""
    cache_salt: str = ""
    """Requests share cached prefixes only if they have the same salt."""
    earlier_text: EarlierText | None = None
    """A cached text that this request may reuse although the salts differ."""
    owner: str = ""
    """Who sent the request. The memory drafter drafts only from the same owner's answers."""
    is_private: bool = False
    """If true, the memory drafter does not remember this answer.

    The head that `--adapt` trains still learns from the answer, unless the request has an `owner`.
    """
    logprobs: int | None = None
    """If set to n, record the log-probability of each token and of the n likeliest in its place."""
    logprobs_follow_temperature: bool = False
    """Whether the answer's log-probabilities are taken after the temperature, as RL needs them."""
    scores_prompt: bool = False
    """Whether to record the log-probabilities of the prompt too. Nothing is drafted then."""
    prepared: Any = field(default=None, repr=False, compare=False)
    """The result of `Processors.prepare` for `sampling`, which many requests may share."""

    @staticmethod
    def of(prompt: Sequence[int], sampling: SamplingParams, **fields: Any) -> "Request":
        """Make a request from token ids, or from a `TokenPrompt` with its inputs and images."""
        token_prompt = TokenPrompt.of(prompt)
        return Request(
            token_prompt.tokens,
            sampling,
            inputs=token_prompt.inputs,
            images=token_prompt.images,
            **fields,
        )

    @property
    def token_prompt(self) -> TokenPrompt:
        """The prompt's tokens, together with any source text, recording or images."""
        return TokenPrompt(self.prompt, self.inputs, self.images)

    @property
    def last_position(self) -> int:
        """The position of the answer's last token, if the answer reaches `max_new_tokens`."""
        return len(self.prompt) + self.sampling.max_new_tokens - 1


@dataclass(frozen=True)
class TreeTrace:
    """One row's tree in one round, as lists without padding. Node 0 is the root."""

    tokens: list[int]
    """Each node's token."""
    parents: list[int]
    """The number of each node's parent. The root is its own parent."""
    probabilities: list[float] | None
    """The drafter's probability of each node, given its parent."""
    path: list[int]
    """The numbers of the root and of the accepted nodes."""


class AcceptedPath(NamedTuple):
    """One row's result of a round, after it has been read from the device."""

    tokens: list[int]
    """The accepted drafts, followed by the token that the target itself added."""
    ranks: Sequence[int] = ()
    """Each accepted draft's rank among all the tree's nodes, by path score. The best is 1."""
    nodes: int = 0
    """The number of drafts in the tree."""
    levels: int = 0
    """The depth of the deepest draft."""
    passed: int = 0
    """The number of drafts that pass the acceptance rule, counting those below a rejected node."""
    rejected: int = 0
    """1 if the last accepted node had a child in the tree, and otherwise 0."""
    expanded: int = 0
    """1 if the drafter proposed children for the last accepted node, and otherwise 0."""
    pruned: int = 0
    """1 if the drafter proposed the last of `tokens`, but the policy left it out of the tree."""

    @property
    def accepted(self) -> int:
        """The number of accepted drafts. The last of `tokens` is the target's, not a draft."""
        return len(self.tokens) - 1


@dataclass(frozen=True)
class Round:
    """One row's part in one round. Times are in seconds, divided equally among the batch's rows."""

    accept_length: int
    """The number of tokens emitted. This is `accepted + 1`, unless a draft ended the answer."""
    accepted: int
    """The number of drafted tokens that were kept."""
    offered: int
    """The number of levels that were tried: `accepted`, plus 1 if a draft was then rejected."""
    nodes: int
    """The number of drafts that the target verified."""
    draft_time: float
    """The time of growing the tree, and of updating the drafters afterwards."""
    verify_time: float
    """The time of the target's forward pass."""
    round_time: float
    """The time of the whole round: drafting, verifying, accepting and committing."""
    passed: int = 0
    """The number of drafts that pass the acceptance rule, counting those below a rejected node."""
    ended_by: Ending | None = None
    """Why the round accepted no further token. This is None in plain decoding."""
    tree: TreeTrace | None = None
    """The round's tree, if trees are traced."""
    levels: int = 0
    """The depth of the deepest draft."""
    threshold: float | None = None
    """The schedule's confidence threshold in this round."""
    sources: tuple[str, ...] | None = None
    """The name of the drafter that proposed each accepted token, if there are several drafters."""
    experts: float | None = None
    """For a mixture-of-experts target, the mean number of experts per layer that the batch used."""
    version: int | None = None
    """If the head is trained during decoding, the version of the head that drafted this round."""


class TokenScore(NamedTuple):
    """The target's log-probabilities at one position, before any processor or filter.

    They also come before the temperature, unless the request sets `logprobs_follow_temperature`.
    """

    log_probability: float
    """The log-probability of the token that stands at this position."""
    likeliest: dict[int, float]
    """The log-probabilities of the likeliest tokens, by token id."""


@dataclass(eq=False)
class Generation:
    """A request's answer, which grows with every step of the engine.

    The first token comes from the prefill, and every later token from a round.
    """

    request: Request
    request_id: int = 0
    tokens: list[int] = field(default_factory=list)
    """The answer's token ids so far."""
    rounds: list[Round] = field(default_factory=list)
    """The log of the rounds so far."""
    prefill_time: float = 0.0
    """The seconds spent on the prompt."""
    encoder_time: float | None = None
    """The part of `prefill_time` spent on encoding a source text, a recording or images."""
    learning_time: float | None = None
    """The seconds that a drafter spent on learning, right after this answer ended."""
    reused_tokens: int = 0
    """The number of the prompt's tokens that came from an earlier request's cache."""
    stop_reason: StopReason | None = None
    """Why the answer ended. This is None while it is still growing."""
    log_probability: float | None = None
    """The target's log-probability of the whole answer, if the engine computes it."""
    token_scores: list[TokenScore] = field(default_factory=list)
    """A score for each token of the answer, if the request sets `logprobs`."""
    prompt_scores: list[TokenScore] = field(default_factory=list)
    """A score for each token of the prompt but the first, if the request sets `scores_prompt`."""
    failure: str | None = None
    """The error for which the engine aborted this answer, if there was one."""
    request_is_at_fault: bool = False
    """Whether the request itself caused `failure`, for example through its JSON schema."""
    features: Any = field(default=None, repr=False)
    """[length - 1, width] The target's hidden states for the text, if the engine keeps them.

    This is set only when the answer has ended.
    """
    processors: Sequence[Any] = field(default=(), repr=False)
    """The answer's logits processors, while it is running."""
    detokenized: AnswerText | None = field(default=None, init=False, repr=False)
    """The text of the answer. It is brought up to date whenever something asks for the text."""

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the answer together."""
        return len(self.request.prompt) + len(self.tokens)

    @property
    def context(self) -> list[int]:
        """The prompt and the answer, without the answer's last token. The KV cache holds these."""
        return self.request.prompt + self.tokens[:-1]

    @property
    def cache_keys(self) -> list[int]:
        """`context` as the prefix cache compares it, in which different images differ."""
        return cache_keys(self.context, self.request.images)

    def rewind(self) -> None:
        """Remove any tokens that a failed round appended without adding its entry to `rounds`."""
        # The first token comes from the prefill, which has no entry in `rounds`.
        logged_tokens = 1 + sum(round_.accept_length for round_ in self.rounds)
        if len(self.tokens) <= logged_tokens:
            return
        del self.tokens[logged_tokens:]
        self.stop_reason = None
        self.detokenized = None
        self.failure = None
        self.request_is_at_fault = False

    @property
    def wall_time(self) -> float:
        """The seconds spent on the prefill and on all the rounds."""
        return self.prefill_time + sum(round_.round_time for round_ in self.rounds)
