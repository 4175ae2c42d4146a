import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eagle.drafters import Committed
from eagle.drafters.lookup import LookupDrafter
from eagle.drafters.suffix_automaton import SuffixAutomaton
from tests import support


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40))
def test_the_match_is_the_longest_suffix_that_occurred_before(text):
    matcher = SuffixAutomaton()
    for length, token in enumerate(text, 1):
        matcher.append(token)
        so_far = bytes(text[:length])
        longest = max(n for n in range(length) if so_far[length - n :] in so_far[:-1])
        assert matcher.match_length == longest
        if longest:
            assert so_far[-longest:] + bytes([matcher.continuation(0)]) in so_far


@pytest.mark.parametrize(
    "text",
    [[7] * 20_000, [7] * 19_999 + [8], random.Random(0).choices(range(3), k=20_000)],
    ids=["one token", "a late change", "random"],
)
def test_the_work_for_a_token_does_not_grow_with_the_text(text):
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    matcher = SuffixAutomaton()
    matcher._transitions = Counting(matcher._transitions)
    for token in text:
        matcher.append(token)
    assert len(matcher._transitions) < 2 * len(text)
    assert matcher._transitions.reads < 15 * len(text)


def likeliest(drafting, levels):
    tokens = []
    for _ in range(levels):
        guess = drafting.guess()
        tokens.append(guess.tokens[0, 0, guess.log_probabilities.argmax()].item())
        drafting.descend(torch.tensor([[0]]), torch.tensor([tokens[-1:]]))
    return tokens


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 4, 9, 3, 5, 1, 2, 3], [4, 9, 3, 5]),
        ([6, 1, 2, 1], [2, 1, 2, 1]),
        ([1, 2, 5, 1, 3, 6, 1], [3, 6, 1, 3]),
    ],
    ids=["the longest match, from the first token", "past the end", "the latest occurrence"],
)
def test_a_match_is_copied(text, drafts):
    drafting = LookupDrafter().start(1, 99)
    drafting.advance(support.prompt_committed(text, None))
    assert likeliest(drafting, 4) == drafts


@pytest.mark.parametrize("is_alone", [True, False])
def test_only_a_lone_lookup_recycles_the_targets_candidates_after_a_rejected_node(is_alone):
    drafting = (LookupDrafter() if is_alone else LookupDrafter().beside_a_model()).start(1, 99)
    drafting.advance(support.prompt_committed([1, 2], None))
    assert not drafting.guess().log_probabilities.isfinite().any()
    round_ = Committed(
        counts=[1],
        tokens=torch.tensor([[2]]),
        next_tokens=torch.tensor([[5]]),
        features=None,
        verified_tokens=torch.tensor([[2, 5, 7, -1]]),
        verified_logits=9 * torch.eye(10)[None, [5, 7, 3, 0]],
    )
    drafting.advance(round_)
    assert drafting.guess().log_probabilities.isfinite().any() == is_alone
    assert not is_alone or likeliest(drafting, 2) == [7, 3]


@pytest.mark.parametrize("tree", ["chain", "static", "dynamic", "auto"])
def test_with_nothing_to_look_up_nothing_is_verified(toy, tree, monkeypatch):
    engine = support.make_engine(toy, None, {"drafter": "lookup", "tree": tree})
    sizes, forward = [], toy.decoder.forward

    def recording(batch):
        if batch.mask is not None:
            sizes.append(batch.tokens.shape)
        return forward(batch)

    monkeypatch.setattr(toy.decoder, "forward", recording)
    answer = support.run(engine, [9, 88, 8], 100)
    assert (sizes[0], answer.rounds[0].ended_by) == ((1, 1), "tree_ended")
    assert max(each.accepted for each in answer.rounds) >= 3
