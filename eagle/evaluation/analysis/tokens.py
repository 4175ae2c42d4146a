"""List which of an answer's tokens were accepted drafts, and which drafts the target rejected."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from eagle.errors import EagleError
from eagle.evaluation.answers.schema import Choice, Trace, Turn

# Each round records why it accepted no further token. These reasons mean that the tree lacked the
# right next token, as opposed to the tree having no further level.
_REJECTIONS = ("outside_vocabulary", "not_among_children", "pruned")
# This matches special tokens such as <|im_end|>, </s> and [INST].
_SPECIAL_TOKEN = re.compile(r"<[|/]?[\w\u2581|\uff5c]+[|]?>|\[/?[A-Z_]+\]")


class Token(NamedTuple):
    """One token of an answer. The fields are the columns of `tables.tokens`."""

    position: int
    """The number of the answer's tokens that come before this token."""
    context: int
    """The number of tokens that come before this token, in the prompt and the answer together."""
    token_id: int
    text: str | None
    token_class: str | None
    """The result of `class_of`, if the file holds the tokens' texts."""
    round: int | None = None
    """The round that emitted the token, counting from 1. The prefill's token has no round."""
    accepted: bool = False
    """Whether the token is a draft that the target accepted."""
    rejected: bool = False
    """Whether the drafter drafted for this position and missed the token. It is False if the tree
    did not reach this position."""
    drafter: str | None = None
    """The drafter that proposed the token, if the token was accepted."""
    rank: int | None = None
    """An accepted token's rank among its siblings, where the likeliest has rank 0."""
    draft_probability: float | None = None
    """The drafter's probability of an accepted token, given its parent."""


def turns_with_token_ids(choice: Choice, file: object) -> list[Turn]:
    """Return the `Turn` records of one answer.

    Raise an error if another program wrote the file, because it then has no such records.
    """
    if choice.per_turn is None:
        raise EagleError(f"{file} holds no token ids; answer its questions with `eagle eval`")
    return choice.per_turn


def tokens_of(turn: Turn, run_drafter: str | None) -> Iterator[Token]:
    """Yield each token of a turn, with its outcome.

    `run_drafter` is credited with the accepted tokens, unless the turn names each token's drafter.
    """
    yield _token_at(turn, 0)  # The prefill emitted the first token, so it belongs to no round.

    rounds = turn.rounds
    round_start = 1
    for index, accept_length in enumerate(turn.accept_lengths):
        drafters = rounds.sources[index] if rounds.sources else []
        ranked_path = _ranks_and_probabilities(turn.trees[index]) if turn.trees else []
        ends_in_rejection = rounds.ended_by is not None and rounds.ended_by[index] in _REJECTIONS

        for depth in range(accept_length):
            token = _token_at(turn, round_start + depth)._replace(round=index + 1)
            if depth >= rounds.accepted[index]:  # This is the target's own token.
                yield token._replace(rejected=ends_in_rejection)
                continue
            drafter = drafters[depth] if depth < len(drafters) else run_drafter
            rank, probability = ranked_path[depth] if depth < len(ranked_path) else (None, None)
            yield token._replace(
                accepted=True, drafter=drafter, rank=rank, draft_probability=probability
            )
        round_start += accept_length


def class_of(text: str, previous_text: str) -> str:
    """Classify a token by its text and by the text of the token before it.

    The classes are `word`, `continuation` (of a word), `number`, `punctuation`, `whitespace` and
    `special`.
    """
    if not text:  # The token's bytes are part of a character that a later token completes.
        return "continuation"
    stripped = text.strip()
    if not stripped:
        return "whitespace"
    if _SPECIAL_TOKEN.fullmatch(stripped):
        return "special"
    if any(character.isalpha() for character in stripped):
        continues_a_word = text[0].isalpha() and previous_text[-1:].isalpha()
        return "continuation" if continues_a_word else "word"
    if any(character.isdigit() for character in stripped):
        return "number"
    return "punctuation"


def judged_drafts(turn: Turn) -> Iterator[tuple[float, bool]]:
    """Yield the probability of each draft that the target judged, and whether it was accepted.

    A draft is judged if its parent is the root or was accepted. The turn must have been recorded
    with --trace-trees.
    """
    for index, trace in enumerate(turn.trees or ()):
        # A round normally emits its accepted drafts plus one token from the target. That token is
        # missing if the answer ended at a draft, whose children were then never judged.
        num_accepted_drafts = turn.rounds.accepted[index]
        num_emitted_tokens = turn.accept_lengths[index]
        ended_at_a_draft = num_emitted_tokens == num_accepted_drafts
        judged_parents = set(trace.path[:-1] if ended_at_a_draft else trace.path)
        accepted_nodes = set(trace.path)
        for node, probability in enumerate(_probabilities_given_parent(trace)):
            is_root = node == 0
            if not is_root and trace.parents[node] in judged_parents:
                yield probability, node in accepted_nodes


def _token_at(turn: Turn, position: int) -> Token:
    """Return the token at a position of the answer, without its outcome."""
    text = None
    token_class = None
    if turn.token_texts:
        text = turn.token_texts[position]
        previous_text = turn.token_texts[position - 1] if position else ""
        token_class = class_of(text, previous_text)
    return Token(
        position=position,
        context=(turn.prompt_tokens or 0) + position,
        token_id=turn.token_ids[position],
        text=text,
        token_class=token_class,
    )


def _ranks_and_probabilities(trace: Trace) -> list[tuple[int, float]]:
    """Return each accepted node's rank among its siblings, and its probability."""
    probabilities = _probabilities_given_parent(trace)
    if not probabilities:
        return []

    ranked_path = []
    for parent, node in pairwise(trace.path):
        siblings = [
            other for other in range(1, len(trace.parents)) if trace.parents[other] == parent
        ]
        likelier = [other for other in siblings if probabilities[other] > probabilities[node]]
        ranked_path.append((len(likelier), probabilities[node]))
    return ranked_path


def _probabilities_given_parent(trace: Trace) -> list[float]:
    """Return each node's probability given its parent, or [] if the trace has none."""
    stored = trace.probabilities or []
    if trace.conditional or not stored:
        return stored
    # This trace stores the probability of each node's whole path.
    return [
        path_probability / (stored[parent] or 1)
        for path_probability, parent in zip(stored, trace.parents, strict=True)
    ]
