"""Answers end exactly at a stop, wherever in a round it falls."""

from dataclasses import replace

import pytest

from eagle import EagleError
from eagle.core.records import Generation, Request
from eagle.engine.stops import Stops
from eagle.models.answer_reading import answer_text
from eagle.options import SamplingParams
from tests.support import chain, make_request, run, scripted, toy_engine

PROMPT = [23, 76, 1, 67]


@pytest.fixture(scope="module")
def answer(toy):
    tokens = run(toy_engine(toy), PROMPT, 20).tokens
    assert len(set(tokens[:9])) == 9  # so that the j-th token first comes at j
    return tokens


def perfect(toy, answer, **sampling):
    return scripted(toy_engine(toy, **sampling), [PROMPT + answer], chain(5))


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("j", range(1, 9))
def test_output_stream_and_log_end_at_an_eos_accepted_mid_round(toy, answer, j, listed):
    eos = (answer[j], answer[j - 1]) if listed else (answer[j - 1],)
    stream = perfect(toy, answer, stop_token_ids=eos).stream([make_request(PROMPT, 20)])
    streamed = [(list(generation.tokens), generation) for (generation,) in stream]
    tokens, generation = streamed[-1]
    assert tokens == answer[:j]
    assert generation.stop_reason == "eos"
    assert 1 + sum(each.accept_length for each in generation.rounds) == j
    assert len(streamed) == 1 + len(generation.rounds)


def test_a_stop_on_a_drafted_token_is_no_rejection(toy, answer):
    (only,) = run(perfect(toy, answer, stop_token_ids=(answer[2],)), PROMPT, 20).rounds
    assert (only.accept_length, only.accepted, only.offered) == (2, 2, 2)


@pytest.mark.parametrize("limit", [0, 1, 2, 5, 6, 7, 8])
def test_exactly_max_new_tokens_are_emitted(toy, answer, limit):
    generation = run(perfect(toy, answer), PROMPT, limit)
    assert (generation.tokens, generation.stop_reason) == (answer[:limit], "max_new_tokens")
    assert all(each.offered == each.accepted for each in generation.rounds)


@pytest.mark.parametrize("j", range(1, 8))
def test_a_stop_string_across_two_tokens_ends_at_the_second(toy, answer, j):
    engine = perfect(toy, answer, stop=("never", f"t{answer[j - 1]} t{answer[j]}"))
    generation = run(engine, PROMPT, 20)
    assert (generation.tokens, generation.stop_reason) == (answer[: j + 1], "stop_string")
    text = answer_text(toy.target.chat, generation)
    assert text.split() == [f"t{token}" for token in answer[: j - 1]]


@pytest.mark.parametrize(
    ("written", "stop", "text"),
    [
        ("héé 🦅 STO STOP more", "STOP", "héé 🦅 STO "),
        ("a🦉b🦅🦅c", "🦅🦅", "a🦉b"),
        ("one<|s|>two", "<|s|>", "one"),
    ],
)
def test_streamed_text_never_shows_half_a_character_or_a_stop_string(tiny, written, stop, text):
    chat = tiny().models.target.chat
    stops = tiny().models.stops
    generation, shown = Generation(Request([1], SamplingParams(stop=stop))), []
    for token in chat.tokenizer.encode(written):
        stops.append(generation, [token])
        shown.append(answer_text(chat, generation))
        if generation.stop_reason:
            break
    assert (generation.stop_reason, shown[-1]) == ("stop_string", text)
    assert all(text.startswith(partial) for partial in shown)


@pytest.mark.parametrize("length", [60, 62, 63])
def test_the_tree_shrinks_at_the_context_limit(toy, length):
    prompt = [n % 96 for n in range(length)]
    tree = {"levels": 5, "nodes": 20, "width": 3}
    generation = run(toy_engine(toy, tree, context_length=64), prompt, 50)
    assert generation.tokens == run(toy_engine(toy), prompt, 64 - length).tokens
    assert generation.stop_reason == "context_limit"
    assert all(each.nodes <= 3 + 9 for each in generation.rounds)


@pytest.mark.parametrize("length", [64, 65])
def test_a_prompt_that_leaves_no_room_is_refused(toy, length):
    with pytest.raises(EagleError, match=f"has {length} tokens.*context of 64"):
        run(toy_engine(toy, "dynamic", context_length=64), [1] * length, 5)


def test_a_short_call_then_one_to_the_models_own_limit(toy):
    engine = toy_engine(toy, {"total_token": 60})
    run(engine, [1], 2)
    generation = run(engine, [3] * 200, 1000)
    assert generation.tokens == run(toy_engine(toy), [3] * 200, 56).tokens


def test_the_head_drafts_past_its_own_max_positions(toy):
    engine = replace(toy_engine(toy, "dynamic"), stops=Stops(context_length=700))
    prompt = [n % 96 for n in range(600)]  # two chunks of prefill, too
    assert (
        run(engine, prompt, 12).tokens == run(replace(engine, speculation=None), prompt, 12).tokens
    )


@pytest.mark.parametrize(("prompt", "cause"), [([], "empty"), ([96], "vocab"), ([-1], "vocab")])
def test_an_impossible_prompt_is_refused(toy, prompt, cause):
    with pytest.raises(EagleError, match=cause):
        run(toy_engine(toy), prompt, 5)
