"""Check the draft vocabulary of a head that does not share the target's output layer.

The doctor usually measures a fix by decoding again with another flag. No flag changes such a head's
vocabulary, so here the gain is only estimated, from how often a round's first draft would be right
after the fix. Two faults are recognized:

- The map `d2t`, from the head's outputs to the target's tokens, is not the map that the head was
  trained with. The head's drafts are then wrong, but wrong in a consistent way.
- The vocabulary is too small, so that many of the answers' tokens can never be drafted.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from eagle.core.records import Generation

# A draft vocabulary is too small if it lacks more than this share of the answers' tokens.
_MAX_SHARE_OUTSIDE = 0.15
# `d2t` counts as wrong if a relearnt map's rate of right drafts exceeds twice the current rate by
# more than this margin.
_STALE_MAP_MARGIN = 0.05


class Estimate(NamedTuple):
    """What fixing a faulty draft vocabulary might achieve."""

    tau: float
    """The estimated tau after the fix."""
    advice: str
    """A sentence for the user, which names the fault and how to fix it."""


class _FirstDraft(NamedTuple):
    """The first draft of a round, and the token that the target had at that position."""

    drafted: int
    actual: int


def estimate_with_mended_vocabulary(
    answers: Sequence[Generation], levels: int, vocabulary: set[int]
) -> Estimate | None:
    """Return the tau that fixing the vocabulary might give, or None if it has neither fault.

    `answers` must have traced trees, and `vocabulary` holds the tokens that the head can draft.
    """
    drafts_per_answer = [list(_first_drafts(answer)) for answer in answers]
    all_drafts = [draft for drafts in drafts_per_answer for draft in drafts]
    draftable = [draft for draft in all_drafts if draft.actual in vocabulary]
    num_right = len([draft for draft in draftable if draft.drafted == draft.actual])
    num_drafts = max(len(all_drafts), 1)

    # The map `d2t` is blamed only if a relearnt map makes well over twice as many drafts right.
    current_rate = num_right / num_drafts
    remapped_rate = _count_right_after_remapping(drafts_per_answer) / num_drafts
    if remapped_rate > 2 * current_rate + _STALE_MAP_MARGIN:
        advice = "d2t does not fit lm_head; restore the map that it was trained with"
        return Estimate(_tau_of_chain(remapped_rate, levels), advice)

    share_outside = fmean(token not in vocabulary for answer in answers for token in answer.tokens)
    if share_outside > _MAX_SHARE_OUTSIDE and draftable:
        advice = f"{share_outside:.0%} of the tokens cannot be drafted; raise --draft-vocab-size"
        return Estimate(_tau_of_chain(num_right / len(draftable), levels), advice)
    return None


def _tau_of_chain(acceptance_rate: float, levels: int) -> float:
    """Return the tau of a chain that has the same acceptance rate at every level."""
    return sum(acceptance_rate**depth for depth in range(levels + 1))


def _count_right_after_remapping(drafts_per_answer: Sequence[Sequence[_FirstDraft]]) -> int:
    """Count the drafts that would be right under a map that is relearnt from the answers.

    The map replaces each drafted token by the actual token that was commonest where it was drafted.
    For each answer, the map is learnt from the other answers only, so it cannot just memorize.
    """
    all_counts = Counter(draft for drafts in drafts_per_answer for draft in drafts)
    num_right = 0
    for drafts in drafts_per_answer:
        actual_counts = defaultdict[int, Counter[int]](Counter)
        for draft, count in (all_counts - Counter(drafts)).items():
            actual_counts[draft.drafted][draft.actual] = count

        for draft in drafts:
            if draft.drafted in actual_counts:
                usual_token, _ = actual_counts[draft.drafted].most_common(1)[0]
                if usual_token == draft.actual:
                    num_right += 1
    return num_right


def _first_drafts(answer: Generation) -> Iterator[_FirstDraft]:
    position = 1  # The prefill emitted the first token.
    for round_ in answer.rounds:
        if round_.tree and len(round_.tree.tokens) > 1:  # Node 0 is the root.
            yield _FirstDraft(drafted=round_.tree.tokens[1], actual=answer.tokens[position])
        position += round_.accept_length
