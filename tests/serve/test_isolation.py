"""One client's request neither stalls nor breaks another's."""

import asyncio
import json
import threading

import httpx
import openai
import pytest

from eagle.engine.scheduler import Scheduler
from eagle.engine.stops import Stops
from eagle.logits.grammar import Grammars
from eagle.logits.sequences import SequenceBias
from eagle.options import sampling as sampling_options
from tests import support
from tests.logits.test_grammar import EOS, FAILS_LATE


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return support.TinyModel(tmp_path_factory.mktemp("isolation"), "llama", eos_token_id=EOS)


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def test_a_schema_that_fails_in_mid_answer_gets_400_and_holds_nobody_up(serve, model, monkeypatch):
    server = serve(model.models, ea_model_path=model.head_folder, answer_file="log.jsonl")
    good = {"max_tokens": 100, "extra_body": {"ignore_eos": True}}
    bad = {"max_tokens": 100, "extra_body": with_schema(FAILS_LATE)}
    wanted = server.complete("Hi", **good).choices[0].text
    interrupted = []
    monkeypatch.setattr(Scheduler, "preempt", lambda *arguments, **_: interrupted.append(True))
    with server.paused():
        good_stream = server.complete("Hi", stream=True, **good)
        bad_stream = server.complete("Hi", stream=True, **bad)
    with pytest.raises(openai.APIError, match="JSON schema is too complex") as streamed:
        list(bad_stream)
    assert streamed.value.type == "invalid_request_error"
    assert "".join(chunk.choices[0].text for chunk in good_stream) == wanted
    with pytest.raises(openai.BadRequestError, match="JSON schema is too complex"):
        server.complete("Hi", n=2, **bad)
    assert not interrupted


def test_a_requests_inputs_are_converted_once_and_not_by_the_decoding_thread(
    serve, model, monkeypatch
):
    server = serve(model.models, drafter="none", max_new_tokens=2)
    calls = []

    def counting(name, function):
        def counted(*arguments):
            calls.append((name, threading.current_thread()))
            return function(*arguments)

        return counted

    for name in ("logit_bias", "json_schema"):
        convert = sampling_options._CONVERSIONS[name]
        monkeypatch.setitem(sampling_options._CONVERSIONS, name, counting(name, convert))
    monkeypatch.setattr(SequenceBias, "__init__", counting("table", SequenceBias.__init__))
    monkeypatch.setattr(Grammars, "compiled", counting("compiling", Grammars.compiled))
    monkeypatch.setattr(Stops, "check", counting("prompt", Stops.check))
    extra = {"bad_words": ["ab"], **with_schema({"type": "string"})}
    bias = dict.fromkeys(map(str, range(250)), 1)
    reply = server.complete(["Hi", "Ho"], n=16, logit_bias=bias, extra_body=extra)
    assert len(reply.choices) == 32
    names = sorted(name for name, _ in calls)
    assert names == ["compiling", "json_schema", "logit_bias", *["prompt"] * 2, *["table"] * 2]
    assert server._thread not in [thread for _, thread in calls]


def test_a_request_whose_log_would_be_huge_is_refused(serve, monkeypatch):
    monkeypatch.setattr("eagle.serve.request_log.MAX_LOGGED_SAMPLING_BYTES", 2000)
    server = serve(answer_file="log.jsonl")
    bias = dict.fromkeys(map(str, range(90)), 1)
    assert server.complete("t1", logit_bias=bias).choices
    with pytest.raises(openai.BadRequestError, match="ask for fewer answers"):
        server.complete("t1", logit_bias=bias, n=4)


@pytest.mark.parametrize("seed", [None, 3])
def test_a_prompt_that_is_listed_several_times_gets_several_samples(serve, seed):
    server = serve()

    def texts():
        reply = server.complete(["t9"] * 4, n=2, temperature=5, seed=seed)
        return [choice.text for choice in reply.choices]

    first = texts()
    assert len(set(first)) == 8
    assert (texts() == first) == (seed is not None)


def test_the_grace_period_starts_only_after_every_waiting_answer_has_been_aborted(serve):
    """Requests that are open at its end get status 500, however long the aborting has taken."""
    server = serve(batch_size=1, answer_file="log.jsonl")
    body = json.dumps({"prompt": "t9", "n": 16, "max_tokens": 200, "ignore_eos": True})
    worker = server.server.service.worker

    async def ask_and_stop():
        async with httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=60) as http:
            with server.paused():
                posts = [
                    asyncio.create_task(http.post("/v1/completions", content=body))
                    for _ in range(20)
                ]
                while worker._answers_held < 20 * 16:
                    await asyncio.sleep(0.01)
                server.server.stop()
                assert not server.server._http.should_exit
            return await asyncio.gather(*posts)

    replies = asyncio.run(ask_and_stop())
    assert {reply.status_code for reply in replies} == {200}
    reasons = [choice["finish_reason"] for reply in replies for choice in reply.json()["choices"]]
    assert reasons == ["abort"] * 320
    server.stop()
    assert len(support.read_lines("log.jsonl")) == 20
