"""Thoughts and calls are found by the marks that a template shows, however the text is cut."""

import json
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.errors import EagleError
from eagle.text.messages import Parts
from eagle.text.tool_calls import Call
from tests import support
from tests.text.reading import chat_with, read, read_in_any_pieces
from tests.train.templates import TEMPLATES, THOUGHT_MARKS

TOOLS = {
    "find": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
    "find_all": {},
}
_JSON = "c.function.arguments | tojson"
_EACH = "{% for key, value in c.function.arguments.items() %}"
_COMMA = "{{ '' if loop.last else ', ' }}"
# Each has the text before the calls, the text of a call, and the text after them.
FORMS = {
    "object": ("", f'\n<call>\n{{"name": "NAME", "arguments": {{{{ {_JSON} }}}}}}\n</call>', ""),
    "bare": ("", f'{{"name": "NAME", "parameters": {{{{ {_JSON} }}}}}}', ""),
    "list": ("[CALLS] [", "{{ c.function | tojson }}" + _COMMA, "]"),
    "named": ("<all>", f"<one>function<sep>NAME\n```json\n{{{{ {_JSON} }}}}\n```</one>", "</all>"),
    "with an id": ("", f"[CALL]NAME[ID]{{{{ c.id }}}}[ARGS]{{{{ {_JSON} }}}}", ""),
    "parameters": (
        "",
        "\n<call>\n<function=NAME>\n" + _EACH + "<parameter={{ key }}>\n{{ value }}\n</parameter>\n"
        "{% endfor %}</function>\n</call>",
        "",
    ),
    "python": (
        "<calls>[",
        "NAME(" + _EACH + "{{ key }}={{ value | tojson }}" + _COMMA + "{% endfor %})" + _COMMA,
        "]</calls>",
    ),
    "keys": (
        "",
        "<call>NAME\n" + _EACH + "<key>{{ key }}</key>\n<value>{{ value }}</value>\n"
        "{% endfor %}</call>",
        "",
    ),
}
WORDS = st.text('ab <>{}/"é\n', max_size=8).map(lambda text: f"x{text}y")
CUTS = st.lists(st.integers(0, 200), max_size=30)


def calling_template(form):
    before, call, after = FORMS[form]
    call = call.replace("NAME", "{{ c.function.name }}")
    calls = f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{call}{{% endfor %}}"
    return support.CHATML.replace("<|e|>", calls + after + "{% endif %}<|e|>")


@pytest.fixture(scope="module")
def chat_of(tmp_path_factory):
    return cache(lambda template: chat_with(tmp_path_factory.mktemp("chat"), template))


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=15)
@given(content=st.just("") | WORDS, city=WORDS | st.just("12"), more=st.booleans(), cuts=CUTS)
def test_calls_are_read_as_the_template_writes_them(chat_of, form, content, city, more, cuts):
    chat = chat_of(calling_template(form))
    calls = [Call("find", {"city": city, "days": 3})]
    if form == "bare":  # Without a mark, only a whole answer can be a call.
        content = ""
    elif more:
        calls.append(Call("find_all", {}))
    stored = [{"id": "a1", "function": call._asdict()} for call in calls]
    question = {"role": "user", "content": "Hi"}
    prompt = chat.template.prompt([question])
    answer = {"role": "assistant", "content": content, "tool_calls": stored}
    text = chat.template.render([question, answer]).removeprefix(prompt).removesuffix("<|e|>\n")

    assert read(chat, prompt, text, TOOLS, cuts) == Parts("", content, calls)
    # A call that is cut off, or names no known tool, stays text.
    cut = text[: text.index("days")]
    assert read(chat, prompt, cut, TOOLS, cuts) == Parts(content=cut)
    assert read(chat, prompt, text, {"other": {}}, cuts) == Parts(content=text)
    assert read(chat, prompt, text, {}, cuts) == Parts(content=text)


def test_a_form_that_cannot_be_read_stays_content(chat_of, monkeypatch):
    call = "<call>NAME{" + _EACH + "{{ key }}:{{ value }};{% endfor %}}</call>"
    monkeypatch.setitem(FORMS, "other", ("", call, ""))
    chat = chat_of(calling_template("other"))
    text = "<call>find{days:2;}</call>"
    assert read_in_any_pieces(chat, "", text, TOOLS) == Parts(content=text)


@pytest.mark.parametrize(
    ("given", "wanted"), [("", Parts("a", "b")), ("</t>", Parts(content="a</t>b"))]
)
def test_a_thought_that_every_turn_opens_is_set_apart(chat_of, given, wanted):
    chat = chat_of(
        "{% for m in messages %}<|s|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "<t>{{ m.reasoning_content }}</t>{% endif %}{{ m.content }}<|e|>{% endfor %}"
        "{% if add_generation_prompt %}<|s|>assistant\n<t>" + given + "{% endif %}"
    )
    prompt = chat.template.prompt([{"role": "user", "content": "Hi"}])
    assert read_in_any_pieces(chat, prompt, "a</t>b") == wanted


@pytest.mark.parametrize("kind", THOUGHT_MARKS)
@settings(max_examples=15)
@given(thought=WORDS, content=WORDS, cuts=CUTS)
def test_a_thought_is_set_apart(chat_of, kind, thought, content, cuts):
    chat = chat_of(TEMPLATES[kind])
    prompt = chat.template.prompt([{"role": "user", "content": "Hi"}])
    opening, closing = THOUGHT_MARKS[kind]
    opening = "" if kind == "thought-opening" else opening
    text = f"{opening}\n{thought}\n{closing}\n\n{content}"
    assert read(chat, prompt, text, cuts=cuts) == Parts(thought, content)
    assert read(chat, prompt, opening + thought, cuts=cuts) == Parts(thought)


@given(text=st.text(" <>/thin\n", max_size=12), later=st.sampled_from(["", "x<think>"]), cuts=CUTS)
def test_without_marks_the_text_is_untouched(chat_of, text, later, cuts):
    text += later
    assert read(chat_of(support.CHATML), "", text, TOOLS, cuts) == Parts(content=text)


def turns(answer, given="", before=""):
    """Return a template in which `answer` writes an assistant's turn, and a prompt adds `given`."""
    return (
        before + "{% for m in messages %}<|s|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        f"{answer}{{% else %}}{{{{ m.content }}}}{{% endif %}}<|e|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|s|>assistant\n{given}{{% endif %}}"
    )


THOUGHT = "{{ m.reasoning_content }}"
CUTTING = "{{ m.content.split('</think>')[-1] }}"
# Each imitates a published template, and has an answer whose content is "4", and its thought.
UNUSUAL = {
    "a literal holds the mark": (
        turns("{{ '<|a|></think>' }}" + CUTTING, "<|a|><think>"),
        "Hm.</think>4",
        "Hm.",
    ),
    "a header and no thought": (turns("all\n{{ m.content }}"), "all\n4", ""),
    "only the closing": (
        turns("{% if m.reasoning_content %}<t>" + THOUGHT + "{% endif %}</t>{{ m.content }}"),
        "</t>4",
        "",
    ),
    "marks of several tags": (
        turns(
            "<|o|>think<|p|>" + THOUGHT + "<|c|><|o|>say<|p|>{{ m.content }}<|c|>",
            "<|o|>think<|p|>",
        ),
        "Hm.<|c|><|o|>say<|p|>4<|c|>",
        "Hm.",
    ),
    "marks in words": (
        turns(
            "{% if m.reasoning_content %}" + THOUGHT + "[THE END]{% endif %}{{ m.content }}",
            "My steps:",
        ),
        "Hm.[THE END]4",
        "Hm.",
    ),
    "Cohere": (support.CHATML, "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>4", "Hm."),
    "Apertus": (support.CHATML, "<|inner_prefix|>Hm.<|inner_suffix|>4", "Hm."),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_answer_has_clean_content_and_json_starts_there(tmp_path, kind):
    template, text, thought = UNUSUAL[kind]
    chat = chat_with(tmp_path, template, re.findall(r"<\|\w+\|>", text))
    prompt = chat.prompt([{"role": "user", "content": "Hi"}])
    shown = chat.decode(chat.encode(text))
    assert read_in_any_pieces(chat, chat.decode_with_special_tokens(prompt), shown) == Parts(
        thought, "4"
    )
    opening = chat.decode(chat.with_thought_skipped(prompt)[len(prompt) :])
    assert read(chat, chat.decode_with_special_tokens(prompt), opening + "{}") == Parts(
        content="{}"
    )


def test_a_schema_opens_no_thought_that_the_prompt_has_closed(chat_of):
    given = "{{ '<think></think>' if quick else '<think>' }}"
    chat = chat_of(turns("{{ '<think>' if loop.last }}" + CUTTING, given))
    prompt = chat.prompt([{"role": "user", "content": "Hi"}], {"quick": True})
    assert chat.with_thought_skipped(prompt) == prompt


def test_a_template_that_insists_on_tools_has_its_calls_read(chat_of):
    chat = chat_of("{{ tools[0].function.name }}" + calling_template("object"))
    assert read(chat, "", f"<call>{CALL}</call>", TOOLS) == Parts(calls=[FOUND])


def test_a_model_may_leave_out_the_id_of_a_call(chat_of):
    chat = chat_of(calling_template("with an id"))
    assert read_in_any_pieces(chat, "", '[CALL]find[ARGS]{"days": 2}', TOOLS).calls == [FOUND]


def test_a_known_form_is_read_though_the_template_renders_no_call(tmp_path):
    text = (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0"
        '<|tool_call_argument_begin|>{"days":2}<|tool_call_end|><|tool_calls_section_end|>'
    )
    template = "{# <|tool_call_argument_begin|> #}" + support.CHATML
    chat = chat_with(tmp_path, template, re.findall(r"<\|\w+\|>", text))
    assert read_in_any_pieces(chat, "", chat.decode(chat.encode(text)), TOOLS).calls == [FOUND]


def test_the_special_token_of_a_form_that_is_not_read_stays_in_the_text(tmp_path):
    chat = chat_with(tmp_path, support.CHATML, ["<|tool_call|>", "<|pad|>"])
    assert chat.decode(chat.encode("<|pad|><|tool_call|>[]")) == "<|tool_call|>[]"


CALL = json.dumps({"name": "find", "arguments": {"days": 2}})
SHIPPED_CALLS = {
    "open": "<call>",
    "close": ["</call>", "<|e|>"],
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
SHIPPED = {
    "start_anchor": "assistant\n",
    "fields": {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": SHIPPED_CALLS,
        "content": {"close": "<|e|>"},
    },
}
FOUND = Call("find", {"days": 2})


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Well.<call>{CALL}</call><call>{CALL}</call>", "Well.", [FOUND, FOUND]),
        (f"Well.<call>{CALL}", "Well.", [FOUND]),  # The end token closes it.
        (f"Well. <call>{CALL[:9]}", f"Well. <call>{CALL[:9]}", []),
    ],
)
def test_a_tokenizers_response_template_is_followed(tmp_path, text, content, calls):
    chat = chat_with(tmp_path, support.CHATML, response_template=SHIPPED)
    message = read_in_any_pieces(chat, "assistant\n<muse>", f"Hm.</muse>{text}", TOOLS, "<|e|>")
    assert message == Parts("Hm.", content, calls)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("<muse>Hm.</muse>next<say>Yes.</say>", Parts("Hm.", "Yes.")),
        ("<muse>Hm.</muse><other>Yes.", Parts("Hm.", "<other>Yes.")),
        ("<muse>Hm.", Parts("Hm.")),
    ],
)
def test_text_outside_every_region_is_kept_if_there_is_no_content(tmp_path, text, wanted):
    fields = SHIPPED["fields"] | {"content": {"open": "<say>", "close": "</say>"}}
    chat = chat_with(tmp_path, support.CHATML, response_template=SHIPPED | {"fields": fields})
    assert read_in_any_pieces(chat, "assistant\n", text) == wanted


def test_an_invalid_response_template_is_named(tmp_path):
    chat = chat_with(tmp_path, support.CHATML, response_template={"fields": {"content": {}}})
    with pytest.raises(EagleError, match=r"response_template .* is invalid: .*start_anchor"):
        chat.response_format()
