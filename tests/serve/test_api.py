"""The real `openai` client against a real server."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle import SamplingParams
from eagle.models.answer_reading import answer_text
from eagle.serve.bodies import Body, ChatBody, CompletionBody
from eagle.serve.errors import ApiError
from eagle.serve.options import MAX_BODY_BYTES
from tests import support

PROMPT = "t9 t88 t8"
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def alone(models, prompt, tokens=12, seed=0, **sampling):
    answer = support.run(support.make_engine(models, None, **sampling), prompt, tokens, seed)
    return answer_text(models.target.chat, answer)


def test_both_routes_give_the_targets_text_streamed_or_not(serve, toy):
    server, expected = serve(tree="chain", levels=3), alone(toy, [9, 88, 8])
    whole, chat = server.complete(PROMPT), server.chat(PROMPT)
    assert whole.choices[0].text == f" {chat.choices[0].message.content}" == expected
    assert server.complete([9, 88, 8]).choices[0].text == expected
    assert (whole.choices[0].finish_reason, chat.choices[0].message.role) == ("length", "assistant")
    usage, details = whole.usage, whole.usage.completion_tokens_details
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (3, 12, 15)
    rounds = support.run(
        support.toy_engine(toy, {"tree": "chain", "levels": 3}), [9, 88, 8], 12
    ).rounds
    assert details.accepted_prediction_tokens == sum(each.accepted for each in rounds) > 0
    assert details.rejected_prediction_tokens == sum(r.nodes - r.accepted for r in rounds) > 0

    *parts, last = server.complete(PROMPT, **USAGE)
    assert usage.prompt_tokens_details.cached_tokens == 0
    assert "".join(part.choices[0].text for part in parts) == expected
    assert (last.choices, last.usage, parts[-1].choices[0].finish_reason) == ([], usage, "length")
    messages = [{"role": "user", "content": [{"type": "text", "text": PROMPT}]}]
    with server.client.chat.completions.stream(model="m", messages=messages) as stream:
        message = stream.until_done().current_completion_snapshot.choices[0].message
    assert (message.role, message.content) == ("assistant", expected.lstrip())
    assert server.http.post("/v1/completions", json={"prompt": PROMPT, **USAGE}).text.endswith(
        "data: [DONE]\n\n"
    )
    assert [each.id for each in server.client.models.list()] == [toy.target.name]

    accepted = 6 * details.accepted_prediction_tokens
    assert server.metric("spec_decode_num_accepted_tokens_total") == accepted
    assert server.metric("spec_decode_num_accepted_tokens_per_pos_total") == accepted
    assert server.metric("spec_decode_num_draft_tokens_total") == 6 * sum(r.nodes for r in rounds)
    assert server.metric("time_to_first_token_seconds_count") == 6


def test_n_seed_stop_and_limits(serve, toy):
    server, sampled = serve(), {"temperature": 1.5, "seed": 7}
    texts = [each.text for each in server.complete(PROMPT, n=3, **sampled).choices]
    assert texts[0] == alone(toy, [9, 88, 8], **sampled)
    assert len({*texts}) == 3
    streamed = ["", "", ""]
    for chunk in server.chat(PROMPT, n=3, stream=True, **sampled):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed == [text.lstrip() for text in texts]
    assert len({server.complete(PROMPT, temperature=1.5).choices[0].text for _ in "ab"}) == 2
    several = server.complete([PROMPT, "t5"], n=2, max_tokens=2)
    assert [each.text for each in several.choices[::2]] == [" t2 t59", alone(toy, [5], 2)]

    parts = [each.choices[0] for each in server.complete(PROMPT, stop=["t66 t1"], stream=True)]
    assert ("".join(each.text for each in parts), parts[-1].finish_reason) == (" t2 t59 ", "stop")
    assert server.chat(PROMPT, max_completion_tokens=3, max_tokens=9).usage.completion_tokens == 3
    assert server.complete([1] * 250, max_tokens=99).usage.total_tokens == 256


def test_ignore_eos_runs_past_the_models_end(serve, tmp_path):
    model = support.TinyModel(tmp_path, "llama", eos_token_id=list(range(258)))
    server = serve(model.models, drafter="lookup")
    assert server.chat("hi").choices[0].finish_reason == "stop"
    assert server.chat("hi", extra_body={"ignore_eos": True}).usage.completion_tokens == 12


def test_a_stream_never_splits_a_character(serve, tiny):
    server = serve(tiny().models, drafter="lookup", max_new_tokens=80, temperature=2)
    texts = [server.chat("hi", seed=seed).choices[0].message.content for seed in range(3)]
    assert any(len(char.encode()) > 1 for char in "".join(texts).replace("\ufffd", ""))
    for seed, text in enumerate(texts):
        chunks = list(server.chat("hi", seed=seed, stream=True, extra_body={"trace": seed > 0}))
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text


@pytest.mark.parametrize("tree", [{}, {"tree": "static"}], ids=["auto", "static"])
def test_concurrent_requests_get_the_text_that_each_gets_alone(serve, toy, tree):
    server = serve(prefill_chunk=8, **tree)
    mixed = [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.8}]
    cases = [(list(range(n, 4 * n + 1)), 10 + n, n, mixed[n % 3]) for n in range(12)]

    def ask(case):
        prompt, tokens, seed, sampling = case
        own = {"max_tokens": tokens, "seed": seed, "extra_body": {"speculate": seed % 5 > 0}}
        return server.complete(prompt, **own, **sampling).choices[0].text

    with ThreadPoolExecutor(len(cases)) as pool:
        with server.paused():
            texts = pool.map(ask, cases)
        assert list(texts) == [alone(toy, *case[:3], **case[3]) for case in cases]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"logprobs": 21}, "logprobs"),
        ({"suffix": "a"}, "suffix"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"guided_json": {"a": 1}}, "guided_json"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"n": 17}, "n"),
        ({"stop": ""}, "stop"),
        ({"prompt": [1.5]}, "prompt"),
    ],
)
def test_a_parameter_is_refused_by_name(options, named):
    with pytest.raises(ApiError, match=named) as refused:
        CompletionBody.parse(json.dumps({"prompt": "a"} | options).encode())
    assert (refused.value.status, refused.value.param) == (400, named)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["role", "content", "text", "tool_calls"]), inner, max_size=3
        )
    ),
    max_leaves=5,
)


@settings(max_examples=150)
@given(
    st.dictionaries(st.sampled_from([*Body.model_fields, "messages", "tools"]), JSON, max_size=2)
)
def test_any_body_is_refused_or_gives_valid_sampling(fields):
    data = json.dumps({"messages": [{"role": "user", "content": "t1"}]} | fields).encode()
    with suppress(ApiError):
        assert SamplingParams(**ChatBody.parse(data).sampling()).max_new_tokens > 0


def test_errors_have_openais_shape_and_stop_nothing(serve):
    server = serve(max_prompt_tokens=20)
    for prompt, cause in (("t1 " * 21, "the limit is 20"), ([96], "vocabulary"), ("", "empty")):
        with pytest.raises(openai.BadRequestError, match=cause):
            server.complete(prompt, stream=True)
    with pytest.raises(openai.BadRequestError, match="functions is not supported"):
        server.chat(PROMPT, functions=[{"name": "f"}])
    bodies = [b"", b"{", b"[]", b"\xff", b"[" * 9999, b'{"prompt": "\\ud800"}']
    for data in [*bodies, b" " * (MAX_BODY_BYTES + 1)]:
        reply = server.http.post("/v1/completions", content=data)
        assert reply.status_code == (400 if data in bodies else 413)
        assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert server.http.get("/v1/nothing").json()["error"]["type"] == "invalid_request_error"
    assert server.chat(PROMPT, presence_penalty=0, logprobs=False, user="u").choices


def test_a_full_queue_gets_429(serve):
    server = serve(batch_size=1, max_queue=1)
    with server.paused():
        streams = [server.complete(PROMPT, stream=True) for _ in "ab"]
        with pytest.raises(openai.RateLimitError, match="the queue is full"):
            server.complete(PROMPT)
    assert all(list(map(list, streams)))
    assert server.complete(PROMPT).choices


def test_the_key_guards_all_but_health_the_metrics_and_the_page(serve):
    server = serve(api_key="secret")
    wrong = {"Authorization": "Bearer other"}
    for path, status in {
        "/page.js": 200,
        "/health": 200,
        "/metrics": 200,
        "/v1/models": 401,
    }.items():
        assert server.http.get(path, headers=wrong).status_code == status
    with pytest.raises(openai.AuthenticationError):
        server.complete(PROMPT, extra_headers=wrong)
    assert server.complete(PROMPT).choices


def test_other_origins_pages_are_refused(serve):
    server = serve()

    def status(**headers):
        return server.http.post(
            "/v1/completions", json={"prompt": "t1"}, headers=headers
        ).status_code

    assert status(origin=server.url) == 200
    assert status(origin="http://other.example") == status(origin="null") == 403
    assert status(origin="http://other.example", host="other.example") == 403
