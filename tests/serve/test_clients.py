"""What real clients send: tools, thoughts, schemas, log-probabilities and many requests."""

import asyncio
import json
from functools import partial
from typing import Literal

import httpx
import jsonschema
import openai
import pydantic
import pytest
import torch

from tests import support
from tests.text.reading import make_it_write
from tests.train.templates import TEMPLATES

EOS = 257
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Lima"]}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
ASKED = [{"role": "user", "content": "Rain?"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"eos_token_id": EOS, "max_position_embeddings": 1024}
    return support.TinyModel(tmp_path_factory.mktemp("clients"), "llama", **sizes)


@pytest.fixture
def start(serve, model, tmp_path):
    def started(template="thought-dropping", **options):
        (tmp_path / "template.jinja").write_text(TEMPLATES[template])
        models = support.load_models(model.folder, chat_template=tmp_path / "template.jinja")
        method = {"ea_model_path": model.head_folder, "tree": "chain", "max_new_tokens": 200}
        return serve(models, **method | options)

    return started


@pytest.fixture
def says(model, monkeypatch):
    return partial(make_it_write, model.models.target.chat, monkeypatch)


def complete(server, messages, stream, **options):
    """The client itself joins a stream's deltas."""
    chat, options = server.client.chat.completions, {"model": "any", "messages": messages} | options
    if not stream:
        return chat.create(**options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat.create(stream=True, stream_options={"include_usage": True}, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_completes_a_tool_call_and_its_follow_up(start, says, stream):
    server = start()
    prompts = says('<think> Look it up. </think> <call>weather{"city": "Oslo"}</call>')
    calling = complete(server, ASKED, stream, tools=TOOLS)
    (first,) = calling.choices
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "Look it up.")
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    assert (bool(first.message.content), '"name": "weather"' in prompts[0]) == (False, True)

    prompts = says("<think> Fine. </think> It is dry.")
    result = {"role": "tool", "tool_call_id": call.id, "content": "0 mm"}
    reply = complete(server, [*ASKED, first.message, result], stream, tools=TOOLS)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "It is dry.",
        "stop",
    )
    assert '<call>weather{"city": "Oslo"}</call><|e|>\n<|s|>tool\n0 mm' in prompts[0]
    assert reply.usage.prompt_tokens_details.cached_tokens == calling.usage.total_tokens - 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_call_can_be_forced_from_any_model(start, stream, choice):
    server = start("plain")
    (first,) = complete(server, ASKED, stream, tools=TOOLS, tool_choice=choice).choices
    (call,) = first.message.tool_calls
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    result = {"role": "tool", "tool_call_id": call.id, "content": "0 mm"}
    reply = complete(server, [*ASKED, first.message, result], stream, tools=TOOLS, max_tokens=4)
    assert reply.usage.completion_tokens == 4


def test_tools_that_may_not_be_called_change_nothing(start):
    server = start(max_new_tokens=8)
    plain, barred = server.chat("Hi"), server.chat("Hi", tools=TOOLS, tool_choice="none")
    assert plain.choices == barred.choices
    with pytest.raises(openai.BadRequestError, match="not in tools"):
        server.chat("Hi", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "x"}})


@pytest.mark.parametrize("stream", [False, True])
def test_a_thought_that_the_prompt_opened_is_reasoning(start, says, stream):
    server = start("thought-opening")
    says("red fox</think> home.")
    message = complete(server, ASKED, stream).choices[0].message
    assert (message.reasoning_content, message.content) == ("red fox", "home.")


def test_the_effort_and_the_schema_reach_the_prompt(serve, model, says, tmp_path):
    text = "{{ reasoning_effort }} {{ enable_thinking }}" + TEMPLATES["thought-opening"]
    (tmp_path / "t.jinja").write_text(text)
    server = serve(
        support.load_models(model.folder, chat_template=tmp_path / "t.jinja"), drafter="none"
    )
    prompts = says("{}")
    reply = server.chat("Hi", reasoning_effort="low", response_format={"type": "json_object"})
    assert (prompts[0][:8], prompts[0][-15:]) == ("low True", "<think></think>")
    assert reply.choices[0].message.content == "{}"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "content", "calls"),
    [("END", "Yes. ", 0), ("\n", "Yes. END", 0), ("Oslo", "Yes. END", 1), ("</think>", "", 0)],
)
def test_a_stop_string_applies_to_the_content(start, says, stream, stop, content, calls):
    says('<think>END\nOslo</think>\n\nYes. END\n<call>weather{"city": "Oslo"}</call>')
    (choice,) = complete(start(), ASKED, stream, stop=stop, tools=TOOLS).choices
    message = choice.message
    assert stream or choice.stop_reason == (None if calls else stop)
    assert (message.reasoning_content, message.content or "") == ("END\nOslo", content)
    assert len(message.tool_calls or []) == calls


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_every_token_id_is_returned(start, says, model, route, stream):
    server = start("plain", drafter="none", ea_model_path=None, tree=None)
    chat = model.models.target.chat
    prompts = says("Tromsø 🦊 STOOD")
    asked = {"prompt": "Hi"} if route == "completions" else {"messages": ASKED}
    body = asked | {"return_token_ids": True, "stop": "STOP", "stream": stream}
    text = server.http.post(f"/v1/{route}", json=body).text
    events = text.removesuffix("data: [DONE]\n\n").split("data: ")
    replies = [json.loads(event) for event in events if event]
    choices = [reply["choices"][0] for reply in replies]
    returned = [token for choice in choices for token in choice["token_ids"]]
    assert returned == [*chat.encode("Tromsø 🦊 STOOD"), EOS]
    holders = choices if route == "completions" else replies
    given = [holder["prompt_token_ids"] for holder in holders if "prompt_token_ids" in holder]
    assert given == [chat.encode(prompts[0])]


@pytest.mark.parametrize(
    "properties",
    [
        {"a": {"enum": ["x"]}, "b": {"$ref": "#/properties/a"}},
        {"a": {"enum": ["x"]}, "b": {"anyOf": [{"$ref": "#"}, {"const": 0}]}},
        {"a": {"enum": ["x"]}, "b": {"$ref": "#/$defs/city"}},
    ],
)
def test_a_forced_tools_references_resolve_within_that_tool(start, properties):
    schema = {"properties": properties, "required": ["a", "b"], "additionalProperties": False}
    schema |= {"$defs": {"city": {"const": "Bergen"}}}  # The other tool has another `city`.
    tools = [*TOOLS, {"type": "function", "function": {"name": "nest", "parameters": schema}}]
    server = start("plain")
    reply = server.chat("Hi", tools=tools, tool_choice="required", n=12, temperature=5, seed=0)
    calls = [choice.message.tool_calls[0].function for choice in reply.choices]
    nested = [json.loads(call.arguments) for call in calls if call.name == "nest"]
    assert nested
    for arguments in nested:
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"type": "json_schema", "json_schema": {"type": "object"}}, "json_schema.schema"),
        ({"type": "json_object", "schema": {"type": "object"}}, "json_schema.schema"),
        ({"type": "json_schema", "json_schema": {"name": "a"}}, "schema: Field required"),
        ({"type": "text", "json_schema": {"schema": {}}}, "needs the type json_schema"),
    ],
)
def test_a_schema_in_the_wrong_place_is_refused(start, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        start("plain").chat("Hi", response_format=options)


def test_tools_that_a_schema_rules_out_are_refused(start):
    server = start("plain", max_new_tokens=1)
    both = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    for choice in ("auto", "required"):
        with pytest.raises(openai.BadRequestError, match="cannot call tools"):
            server.chat("Hi", tool_choice=choice, **both)
    assert server.chat("Hi", tool_choice="none", **both).choices[0].message.content == "{"


def test_the_client_parses_an_answer_under_its_schema(start):
    class Sky(pydantic.BaseModel):
        colour: Literal["grey", "blue"]
        rains: bool

    reply = start().client.chat.completions.parse(model="any", messages=ASKED, response_format=Sky)
    assert isinstance(reply.choices[0].message.parsed, Sky)


@pytest.mark.parametrize("backend", ["fast", "transformers"])
@pytest.mark.parametrize("max_tokens", [0, 1, 6])
def test_echoed_log_probabilities_are_transformers(serve, tiny, backend, max_tokens):
    model = tiny("llama" if backend == "fast" else "gemma2")  # Gemma 2 caps its logits.
    server = serve(model.models, ea_model_path=model.head_folder, prefill_chunk=16, answer_file="a")
    prompts = [[n % 90 for n in range(first, first + 3 * first)] for first in range(1, 21)]
    reply = server.complete(prompts, echo=True, logprobs=2, max_tokens=max_tokens)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        text = prompt + (
            support.stock_greedy(model.stock, prompt, max_tokens) if max_tokens else []
        )
        wanted = model.stock(torch.tensor([text])).logits[0, :-1].log_softmax(-1)
        found = choice.logprobs
        assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
        own, best = wanted[range(len(wanted)), text[1:]].tolist(), wanted.amax(1).tolist()
        assert found.token_logprobs[1:] == pytest.approx(own, abs=1e-4)
        assert [max(each.values()) for each in found.top_logprobs[1:]] == pytest.approx(
            best, abs=1e-4
        )
        assert found.text_offset[: len(prompt)] == list(range(len(prompt)))
        assert choice.text.startswith("".join(found.tokens[: len(prompt)]))


def test_a_chats_log_probabilities_are_the_same_streamed_and_plain(start):
    server, options = start("plain"), {"logprobs": True, "top_logprobs": 3, "max_tokens": 20}
    whole, streamed = (complete(server, ASKED, s, **options).choices[0] for s in (False, True))
    plain = complete(server, ASKED, False, extra_body={"speculate": False}, **options).choices[0]
    tokens = whole.logprobs.content
    assert (
        whole.logprobs.model_dump() == streamed.logprobs.model_dump() == plain.logprobs.model_dump()
    )
    assert [each.logprob for each in tokens] == [each.top_logprobs[0].logprob for each in tokens]
    assert (
        b"".join(bytes(t.bytes) for t in tokens).decode(errors="replace") == whole.message.content
    )


def test_a_requests_processors_are_those_of_the_engine(serve, toy):
    ours = {"presence_penalty": 1.0, "frequency_penalty": 0.5, "logit_bias": {"7": 3}}
    vllms = {"repetition_penalty": 1.4, "min_p": 0.1, "bad_words": ["t7 t7"]}
    options = {"temperature": 1.0, "seed": 3}
    reply = serve().complete([9, 88], **ours, **options, extra_body=vllms | {"min_tokens": 9})
    sampling = ours | vllms | {"logit_bias": {7: 3}, "min_new_tokens": 9, "temperature": 1.0}
    wanted = support.run(support.toy_engine(toy, **sampling), [9, 88], 12, seed=3)
    assert reply.choices[0].text.strip() == support.words(wanted.tokens)


def test_a_load_generator_finds_what_it_reads(serve):
    server = serve(api_key="secret", model_id="org/name", max_new_tokens=3, batch_size=16)
    assert server.client.models.retrieve("org/name").root.endswith("target")
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")

    async def ask(reader, writer, n):
        body = json.dumps({"prompt": [1 + n % 90], "ignore_eos": True})
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer secret"
        writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        status = await reader.readline()
        writer.close()
        return status.split()[1]

    async def flood():
        port = int(server.url.rpartition(":")[2])
        with server.paused():
            links = [await asyncio.open_connection("127.0.0.1", port) for _ in range(400)]
            asking = asyncio.gather(*(ask(*link, n) for n, link in enumerate(links)))
            while server.server.service.worker._answers_held < len(links):
                await asyncio.sleep(0.05)
        return await asking

    assert asyncio.run(asyncio.wait_for(flood(), 100)) == [b"200"] * 400
    assert "vllm:" in httpx.get(f"{server.url}/metrics", trust_env=False).text
    assert server.metric("e2e_request_latency_seconds_count") == 400
    assert 400 <= server.metric("inter_token_latency_seconds_count") <= 800
