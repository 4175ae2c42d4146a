"""A second client learns nothing of the first one's text, and a next turn still reuses a cache."""

import sys
import threading

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.engine.prefill import Prefill
from tests import support
from tests.text.reading import make_it_write
from tests.train.templates import TEMPLATES

EOS = 257
TOY_VOCABULARY = range(96)
OPENING = [9, 88, 8]
SECRET = [40, 19]
QUESTION = {"role": "user", "content": "My PIN is 4711. Is that a good one?"}
FOLLOW_UP = {"role": "user", "content": "Why?"}


@pytest.fixture
def prefilled(monkeypatch):
    """The number of tokens that each prefill has to read. This is what its time depends on."""
    counts = []
    run = Prefill.run

    def counting_run(prefill, max_tokens=None):
        counts.extend(prefill.remaining)
        return run(prefill, max_tokens)

    monkeypatch.setattr(Prefill, "run", counting_run)
    return counts


def post(http, **body):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    reply = http.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def answer_ids(server, prompt, **options):
    reply = post(server.http, prompt=prompt, return_token_ids=True, **options)
    return reply["choices"][0]["token_ids"]


def tokens_that_stand_out(server, prefilled, known):
    """Try each token after `known`. Return those with which the server skips more than `known`."""
    found = []
    for token in TOY_VOCABULARY:
        prompt = [*known, token, 1]
        reply = post(server.http, prompt=prompt, max_tokens=1)
        assert prefilled[-1] == len(prompt) - cached(reply)
        if cached(reply) > len(known):
            found.append(token)
    return found


def test_extending_a_known_opening_reveals_neither_a_prompt_nor_an_answer(serve, prefilled):
    server = serve(tree="chain")
    text = [*OPENING, *SECRET, *answer_ids(server, [*OPENING, *SECRET], temperature=5)]
    assert tokens_that_stand_out(server, prefilled, OPENING) == []
    # Even a client that has every token but the last gets no help. It probes from the longest start
    # down, so that it never continues one of its own exchanges.
    for length in reversed(range(len(OPENING) + 3, len(text))):
        assert cached(post(server.http, prompt=text[:length], max_tokens=1)) == 0
        assert prefilled[-1] == length
    assert cached(post(server.http, prompt=[*text, 5])) == len(text) - 1


def test_the_same_probe_reads_the_text_on_a_server_that_shares_prefixes(serve, prefilled):
    server = serve(tree="chain", share_prefixes=True)
    answer_ids(server, [*OPENING, *SECRET])
    assert tokens_that_stand_out(server, prefilled, OPENING) == SECRET[:1]


def test_a_guess_that_is_wrong_in_any_one_token_reuses_nothing(serve):
    server = serve(tree="chain", max_new_tokens=4)
    prompts = st.lists(st.sampled_from(TOY_VOCABULARY), min_size=4, max_size=40)

    @settings(max_examples=15)
    @given(prompt=prompts, place=st.integers(0, 43))
    def check(prompt, place):
        exchange = [*prompt, *answer_ids(server, prompt, temperature=5, ignore_eos=True)]
        guess = list(exchange)
        guess[place % len(guess)] ^= 1
        assert cached(post(server.http, prompt=[*guess, 5])) == 0
        assert cached(post(server.http, prompt=[*exchange, 5])) == len(exchange) - 1
        server.server.service._exchanges._kept.clear()  # Examples may repeat each other.

    check()


def test_requests_that_arrive_together_do_not_share_either(serve, prefilled):
    server = serve(tree="chain", prefill_chunk=256)
    prompt = [5] * 70
    prefilled.clear()
    with server.paused():
        streams = [server.complete(prompt, stream=True) for _ in range(2)]
    assert all(list(stream) for stream in streams)
    assert prefilled == [70, 70]


def test_a_requests_own_answers_and_the_requests_of_one_salt_share(serve, prefilled):
    server = serve(tree="chain")
    prompt = [5] * 70
    prefilled.clear()
    post(server.http, prompt=prompt, n=3)
    assert prefilled == [70, 1, 1]
    salts = ["ours", "theirs", "ours", None]
    replies = [post(server.http, prompt=prompt, cache_salt=salt) for salt in salts]
    assert list(map(cached, replies)) == [0, 0, 69, 0]


def test_one_known_exchange_opens_no_other_text_of_its_request_or_conversation(serve):
    server = serve(tree="chain")
    other_prompt = [*OPENING, *answer_ids(server, OPENING, cache_salt="aside"), *SECRET]
    reply = post(server.http, prompt=[OPENING, other_prompt], return_token_ids=True)
    exchange = [*OPENING, *reply["choices"][0]["token_ids"]]
    assert other_prompt == [*exchange, *SECRET]
    assert cached(post(server.http, prompt=[*exchange, 7, 7, 7])) >= len(exchange) - 1
    for guess in ([*SECRET, 1], [7, 7, 1]):
        assert cached(post(server.http, prompt=[*exchange, *guess], max_tokens=1)) <= len(exchange)


def test_a_conversation_of_short_turns_cannot_be_guessed_turn_by_turn(serve):
    server = serve(tree="chain", max_new_tokens=1)
    texts = [OPENING]
    for _ in range(4):
        texts.append([*texts[-1], *answer_ids(server, texts[-1])])
    probes = [post(server.http, prompt=[*text, 95, 95]) for text in texts[1:]]
    assert [cached(probe) > 0 for probe in probes] == [False, False, True, True]


def test_a_completion_is_continued_as_text_but_its_stop_string_stays_hidden(serve):
    server = serve(tree="chain")
    words = post(server.http, prompt="t9 t88 t8", cache_salt="aside")["choices"][0]["text"].split()
    stop = " " + " ".join(words[5:9])
    shown = post(server.http, prompt="t9 t88 t8", stop=stop)["choices"][0]["text"]
    reply = post(server.http, prompt=f"t9 t88 t8{shown}{stop} t1")
    assert cached(reply) == 3 + len(shown.split())


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_a_client_at_another_address_cannot_confirm_even_a_whole_guess(serve):
    server = serve(tree="chain")
    prompt = [*OPENING, *answer_ids(server, OPENING), 5]
    transport = httpx.HTTPTransport(local_address="127.0.0.2")
    with httpx.Client(base_url=server.url, transport=transport, trust_env=False) as other:
        assert cached(post(other, prompt=prompt)) == 0
    assert cached(post(server.http, prompt=prompt)) > 0


@pytest.mark.parametrize("share_prefixes", [False, True])
def test_the_memory_drafts_anothers_answer_only_on_a_server_that_shares(serve, share_prefixes):
    options = {"drafter": "memory", "ea_model_path": None, "tree": "chain"}
    server = serve(**options, share_prefixes=share_prefixes)
    secret = answer_ids(server, OPENING, temperature=5)
    probe = post(server.http, prompt=[*OPENING, *secret[:2]], logit_bias={secret[2]: 100})
    drafts = sum(probe["usage"]["completion_tokens_details"].values())
    assert (drafts > 0) == share_prefixes


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    sizes = {"eos_token_id": EOS, "max_position_embeddings": 1024}
    return {
        family: support.TinyModel(tmp_path_factory.mktemp("privacy"), family, **sizes)
        for family in ("llama", "qwen3.5")
    }


@pytest.fixture
def chat_server(serve, models, tmp_path, monkeypatch):
    """chat_server(template, text) starts a server whose every answer is `text`."""

    def start(template, text, family="llama"):
        (tmp_path / "template.jinja").write_text(TEMPLATES[template])
        loaded = support.load_models(
            models[family].folder, chat_template=tmp_path / "template.jinja"
        )
        server = serve(loaded, drafter="none", max_new_tokens=200)
        if text is not None:
            make_it_write(loaded.target.chat, monkeypatch, text)
        return server

    return start


@pytest.mark.parametrize(
    ("template", "text", "options"),
    [
        ("plain", "No.", {}),
        ("plain", "", {}),
        ("plain", "No, it is not.", {"max_tokens": 1}),
        ("plain", "No, it is not.", {"stop": ", it"}),
        ("plain", "  No. ", {}),
        ("plain", None, {"max_tokens": 20}),  # Its random bytes come back as other tokens.
        ("thought-dropping", "<think> Too common. </think> No.", {}),
        ("thought-dropping", "<think> Too common. </think> No.", {"max_tokens": 12}),
        ("thought-opening", "Too common.</think>No.", {}),
    ],
)
def test_each_turn_of_a_chat_reuses_the_turn_before(chat_server, template, text, options):
    server = chat_server(template, text)
    messages = [QUESTION]
    reply = post(server.http, messages=messages, **options)
    for _ in range(3):
        earlier_prompt = reply["usage"]["prompt_tokens"]
        content = reply["choices"][0]["message"]["content"].strip()
        messages = [*messages, {"role": "assistant", "content": content}, FOLLOW_UP]
        reply = post(server.http, messages=messages, **options)
        assert cached(reply) >= earlier_prompt - len("<think>")
    asked_again = post(server.http, messages=messages, **options)
    assert cached(asked_again) == cached(reply)


def test_a_hybrids_next_turn_starts_from_a_checkpoint(chat_server):
    server = chat_server("thought-dropping", "<think> Too common. </think> No.", "qwen3.5")
    first = post(server.http, messages=[QUESTION])
    second = post(server.http, messages=[QUESTION, first["choices"][0]["message"], FOLLOW_UP])
    assert cached(second) == first["usage"]["prompt_tokens"] - 16


def test_a_chat_that_is_wrong_in_any_part_reuses_nothing(chat_server):
    server = chat_server("thought-dropping", "<think> Too common. </think> No.")
    tools = [{"type": "function", "function": {"name": "check", "description": "It is secret."}}]
    post(server.http, messages=[QUESTION], tools=tools)

    def reused(question=QUESTION, tools=tools, **changes):
        answer = {"role": "assistant", "content": "No."} | changes
        result = {"role": "tool", "content": "0"}  # Before it, the template shows the thought.
        messages = [question, answer, result]
        return cached(post(server.http, messages=messages, tools=tools, max_tokens=1))

    assert reused(question={"role": "user", "content": "My PIN is 4711"}) == 0
    assert reused(tools=[{"type": "function", "function": {"name": "check"}}]) == 0
    assert reused(content="No") == reused(content="No. And") == reused(content="") == 0
    assert reused(reasoning_content="Too") == 0
    assert cached(post(server.http, messages=[QUESTION], tools=tools)) == 0
    assert 0 < reused() < reused(reasoning_content="Too common.")


def test_after_a_client_broke_off_only_the_prompt_is_reused(chat_server, monkeypatch):
    server = chat_server("plain", "No. It is too common.")
    worker = server.server.service.worker
    engine = worker._relay.engine
    step = engine.step
    cancel = worker.cancel
    has_disconnected = threading.Event()

    def step_until_ten_tokens():
        if any(len(answer.tokens) == 10 for answer in engine.scheduler.started):
            assert has_disconnected.wait(60)
        return step()

    monkeypatch.setattr(engine, "step", step_until_ten_tokens)
    monkeypatch.setattr(worker, "cancel", lambda job: (cancel(job), has_disconnected.set()))
    stream = server.chat(QUESTION["content"], stream=True)
    next(stream)
    stream.close()
    server.wait_for("request_success_total", 1)
    post(server.http, prompt=[5], max_tokens=1)  # Jobs end in order, so the exchange is now kept.
    prompt_tokens = server.metric("prompt_tokens_total") - 1
    for kept in ("No. It", "Yes"):
        messages = [QUESTION, {"role": "assistant", "content": kept}, FOLLOW_UP]
        assert cached(post(server.http, messages=messages, max_tokens=1)) == prompt_tokens
