"""Thoughts and calls are found by the marks that a template shows, however the text is cut."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.serve.messages import MarkParser, ResponseTemplateParser
from eagle.targets.template import Template
from eagle.targets.tool_calls import Call, call_format
from tests import support
from tests.train.templates import TEMPLATES, THOUGHT_MARKS

TOOLS = {
    "find": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
    "find_all": {},
}
_JSON = "c.function.arguments | tojson"
_EACH = "{% for key, value in c.function.arguments.items() %}"
# Each has the text before the calls, the text of a call, and the text after them.
FORMS = {
    "object": ("", f'\n<call>\n{{"name": "NAME", "arguments": {{{{ {_JSON} }}}}}}\n</call>', ""),
    "bare": ("", f'{{"name": "NAME", "parameters": {{{{ {_JSON} }}}}}}', ""),
    "list": ("[CALLS] [", "{{ c.function | tojson }}{{ '' if loop.last else ', ' }}", "]"),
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
        "NAME(" + _EACH + "{{ key }}={{ value | tojson }}, {% endfor %}), ",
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


def template_of(text):
    tokenizer = support.byte_tokenizer()
    tokenizer.chat_template = text
    return Template(tokenizer, "test")


def calling_template(form):
    before, call, after = FORMS[form]
    call = call.replace("NAME", "{{ c.function.name }}")
    calls = f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{call}{{% endfor %}}"
    return support.CHATML.replace("<|e|>", calls + after + "{% endif %}<|e|>")


def parsed(parser, text, cuts):
    places = [0, *sorted(cuts), None]
    parts = [parser.feed(text[start:end], is_last=end is None) for start, end in pairwise(places)]
    reasoning, content = (
        "".join(getattr(p, name) for p in parts) for name in ("reasoning", "content")
    )
    return reasoning, content, [call for each in parts for call in each.calls]


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=15)
@given(content=st.just("") | WORDS, city=WORDS | st.just("12"), more=st.booleans(), cuts=CUTS)
def test_calls_are_read_as_the_template_writes_them(form, content, city, more, cuts):
    template = template_of(calling_template(form))
    content = "" if form == "bare" else content
    calls = [Call("find", {"city": city, "days": 3}), *([Call("find_all", {})] if more else [])]
    stored = [{"id": "a1", "function": call._asdict()} for call in calls]
    question = {"role": "user", "content": "Hi"}
    whole = template.render(
        [question, {"role": "assistant", "content": content, "tool_calls": stored}]
    )
    text = whole.removeprefix(template.prompt([question])).removesuffix("<|e|>\n")

    def parser(tools=TOOLS):
        return MarkParser(template.marks, call_format(template), tools)

    assert parsed(parser(), text, cuts) == ("", content, calls)
    # A call that is cut off, or names no known tool, stays text.
    cut = text[: text.index("days")]
    assert parsed(parser(), cut, cuts) == ("", cut, [])
    assert parsed(parser({"other": {}}), text, cuts) == ("", text, [])
    assert parsed(parser({}), text, cuts) == ("", text, [])


@pytest.mark.parametrize(
    "call",
    [
        "<call>NAME{" + _EACH + "{{ key }}:{{ value | tojson }}{{ '' if loop.last else ',' }}"
        "{% endfor %}}</call>",
        "to NAME {{ c.function.arguments | tojson }}",
    ],
)
def test_a_form_that_would_be_misread_is_not_read(call, monkeypatch):
    monkeypatch.setitem(FORMS, "other", ("", call, ""))
    assert call_format(template_of(calling_template("other"))) is None


@pytest.mark.parametrize(("given", "wanted"), [("", ("a", "b")), ("</t>", ("", "a</t>b"))])
def test_a_thought_that_every_turn_opens_is_set_apart(given, wanted):
    template = template_of(
        "{% for m in messages %}<|s|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "<t>{{ m.reasoning_content }}</t>{% endif %}{{ m.content }}<|e|>{% endfor %}"
        "{% if add_generation_prompt %}<|s|>assistant\n<t>" + given + "{% endif %}"
    )
    assert parsed(MarkParser(template.marks, None, {}), "a</t>b", [2])[:2] == wanted


@pytest.mark.parametrize("kind", THOUGHT_MARKS)
@settings(max_examples=15)
@given(thought=WORDS, content=WORDS, cuts=CUTS)
def test_a_thought_is_set_apart(kind, thought, content, cuts):
    marks, (opening, closing) = template_of(TEMPLATES[kind]).marks, THOUGHT_MARKS[kind]
    opening = "" if kind == "thought-opening" else opening
    text = f"{opening}\n{thought}\n{closing}\n\n{content}"
    assert parsed(MarkParser(marks, None, {}), text, cuts) == (thought, content, [])
    assert parsed(MarkParser(marks, None, {}), opening + thought, cuts) == (thought, "", [])


@given(text=st.text(" <>/think\n", max_size=12), cuts=CUTS)
def test_without_marks_the_text_is_untouched(text, cuts):
    marks = template_of(support.CHATML).marks
    assert parsed(MarkParser(marks, None, TOOLS), text, cuts) == ("", text, [])


@pytest.mark.parametrize("is_whole", [True, False])
@settings(max_examples=10)
@given(cuts=CUTS)
def test_a_tokenizers_response_template_is_followed(is_whole, cuts):
    tokenizer = support.byte_tokenizer()
    calls = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    thought = {"open": "<muse>", "close": "</muse>", "content": "text"}
    tokenizer.response_template = {
        "start_anchor": "assistant\n",
        "fields": {"thinking": thought, "tool_calls": calls, "content": {"content": "text"}},
    }
    call = json.dumps({"name": "find", "arguments": {"days": 2}})
    text = f"Hm.</muse>Well.<call>{call}</call>" if is_whole else f"Hm.</muse>Well.<call>{call[:9]}"
    found = parsed(ResponseTemplateParser(tokenizer, "assistant\n<muse>", TOOLS), text, cuts)
    wanted = ("Well.", [Call("find", {"days": 2})]) if is_whole else ("Well." + call[:9], [])
    assert found == ("Hm.", *wanted)
