"""An answer that a real chat template renders reads back equal. The templates are those of trl."""

import random
import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import pytest

from eagle.errors import EagleError
from eagle.text.messages import Parts
from eagle.text.pieces import shared_prefix_characters
from eagle.text.tool_calls import Call, tools_by_name
from eagle.text.turns import turn_end_ids
from tests.text.reading import chat_with, read, read_in_any_pieces

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
# A file that ends in _training is trl's own rewrite of the published template beside it.
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
QUESTION = {"role": "user", "content": "What about <think> and </think>?"}
TAGS = re.compile(r"<\|[^<>\s]+>|<[^<>\s]+\|>|<\uff5c[^<>\s]+\uff5c>|\[/?[A-Z_]{4,}\]|</s>")
OTHER_SPECIAL_TOKENS = ["<end_of_turn>", "<end_of_utterance>", "</assistant>"]
PROPERTIES = {
    "text": {"type": "string"},
    "zip": {"type": ["string", "null"]},
    "version": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"enum": ["007", "1.10", "true"]},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "level": {"$ref": "#/$defs/level"},
    "items": {"type": "array"},
    "options": {"type": "object"},
}
PARAMETERS = {
    "type": "object",
    "properties": {key: schema | {"description": key} for key, schema in PROPERTIES.items()},
    "$defs": {"level": {"enum": [1, 2]}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": PARAMETERS}}
    for name in ("find", "find_all")
]
WORDS = ["青岛", "Tromsø", "🦊", "مرحبا", "94110", "1.10", "{", "}", "(x=1),", "]", "a<b", "&amp;"]
QUOTED_WORDS = ['"quoted"', "it's", "back\\slash", "two\nlines", '{"name": "find"}']
# These put a string between quotes without escaping it, so no reader can tell where it ends.
WITHOUT_ESCAPES = ("lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2")


@pytest.fixture(scope="module")
def chat_of(tmp_path_factory):
    @cache
    def load(name):
        source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
        special = [*dict.fromkeys(TAGS.findall(source)), *OTHER_SPECIAL_TOKENS]
        return chat_with(tmp_path_factory.mktemp(name), source, special)

    return load


def rendered(chat, parts, variables):
    """Return the prompt, and the text that follows it when the template renders `parts`."""
    answer = {"role": "assistant", "content": parts.content}
    if parts.thought:
        answer |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), parts.thought)
    if parts.calls:
        answer["tool_calls"] = [
            {"id": f"abcdefgh{number}", "type": "function", "function": call._asdict()}
            for number, call in enumerate(parts.calls)
        ]
    template = chat.without_escapes.template
    whole = template.render([QUESTION, answer], variables)
    # A template may show an answer without the marks that its own prompt adds.
    start = shared_prefix_characters(template.prompt([QUESTION], variables), whole)
    return whole[:start], whole[start:]


def decoded(chat, turn):
    """Return the text and the end token of an answer that writes `turn`, as an engine would."""
    tokens = chat.encode(turn)
    ends = turn_end_ids(chat.template, ())
    end = next((place for place, token in enumerate(tokens) if token in ends), len(tokens))
    return chat.decode(tokens[:end]), chat.decode(tokens[end : end + 1], keep_special=True)


def shown_parts(chat, parts, variables):
    """Drop the parts of an answer that the template refuses or leaves out."""
    calls = parts.calls
    for content, count in [(parts.content, 2), ("", 2), ("", 1), (parts.content, 0)]:
        probe = [Call("find", {"text": f"zq{number}"}) for number in range(count)][: len(calls)]
        try:
            _, turn = rendered(chat, Parts("zqthought", content and "zqtext", probe), variables)
        except EagleError:
            continue
        if all(call.arguments["text"] in turn for call in probe):
            thought = parts.thought if "zqthought" in turn else ""
            return Parts(thought, content if "zqtext" in turn else "", calls[: len(probe)])
    raise AssertionError("The template renders no answer at all.")


def call_marks(chat, variables):
    """Return the tags with which the template writes a call."""
    parts = shown_parts(chat, Parts("", "a", [Call("find", {"text": "a"})]), variables)
    text, _ = decoded(chat, rendered(chat, parts, variables)[1])
    marks = re.findall(r"<[^<>\n]+>|\[[A-Z_]+\]", text) if parts.calls else []
    marks = [mark for mark in marks if mark != '<|"|>']  # No string holds its own quotation mark.
    # A template may itself break up a mark that an argument holds.
    call = Call("find", {"text": " ".join(f"zq{mark}" for mark in marks)})
    turn = rendered(chat, Parts(calls=[call]), variables)[1] if marks else ""
    return [mark for mark in marks if f"zq{mark}" in turn]


def random_answer(generator, words, marks):
    def text(vocabulary):
        return " ".join(["A", *generator.choices(vocabulary, k=4), "z"])

    def call():
        arguments = {
            "text": f"{text(words)} {generator.choice(marks or words)} {text(words)}",
            "zip": "94110",
            "version": "1.10",
            "code": generator.choice(["007", "1.10", "true"]),
            "count": generator.choice([0, -3, 2**50]),
            "ratio": 0.25,
            "flag": generator.random() < 0.5,
            "level": 2,
            "items": [1, "2", {"city": generator.choice(WORDS)}],
            "options": {"deep": {"list": [False, "3"]}},
        }
        keys = generator.sample(sorted(arguments), generator.randint(0, 4))
        keys += ["text"] * (generator.random() < 0.8)
        return Call(generator.choice(["find", "find_all"]), {key: arguments[key] for key in keys})

    drafted_call = '<tool_call>{"name": "find", "arguments": {}}</tool_call>'
    thought = text([*words, *[drafted_call, "<tool_call>"] * 4])
    content = text([*words, "<tool_call> is a tag"])
    return Parts(thought, content, [call() for _ in range(generator.randint(0, 2))])


@pytest.mark.parametrize("name", NAMES)
def test_an_answer_reads_back_equal(name, chat_of):
    chat = chat_of(name)
    variables = {"tools": TOOLS}
    words = WORDS if name in WITHOUT_ESCAPES else WORDS + QUOTED_WORDS
    marks = call_marks(chat, variables)
    generator = random.Random(name)
    for _ in range(5):
        answer = shown_parts(chat, random_answer(generator, words, marks), variables)
        prompt, turn = rendered(chat, answer, variables)
        text, end_token = decoded(chat, turn)
        tools = tools_by_name(TOOLS)
        message = read_in_any_pieces(chat, prompt, text, tools, end_token)
        cuts = generator.sample(range(len(text)), 5)
        assert read(chat, prompt, text, tools, cuts, end_token) == message
        message.content = message.content.strip()  # Some templates put a space before it.
        assert message == answer, text


def test_a_null_is_read_unless_the_template_writes_it_in_no_syntax(chat_of):
    variables = {"tools": TOOLS}
    unread = []
    for name in NAMES:
        chat = chat_of(name)
        answer = shown_parts(chat, Parts("Hm.", "Wait.", [Call("find", {"zip": None})]), variables)
        if answer.calls:
            prompt, turn = rendered(chat, answer, variables)
            text, end_token = decoded(chat, turn)
            message = read(chat, prompt, text, tools_by_name(TOOLS), end_token=end_token)
            if message.calls != answer.calls:
                assert not message.calls
                assert "{zip:None}" in message.content
                unread.append(name)
    assert unread == ["gemma4", *(f"gemma4_v{version}" for version in (2, 3, 4, 6, 7, 8, 9))]


@pytest.mark.parametrize("name", NAMES)
def test_an_answer_ends_at_a_token_of_the_template(name, chat_of):
    chat = chat_of(name)
    answer = {"role": "assistant", "content": "Yes."}
    conversation = chat.template.render([QUESTION, answer, {"role": "user", "content": "Why?"}])
    text, end_token = decoded(chat, conversation[conversation.index("Yes.") :])
    if name == "gptoss":  # Only its last answer has an end token. <|end|> also ends a thought.
        text, end_token = decoded(chat, rendered(chat, Parts(content="Yes."), {})[1])
    assert end_token
    assert read(chat, "", text).content.strip() == "Yes."
    assert chat.ends_as_a_prompt(chat.prompt([QUESTION]))
    assert not chat.ends_as_a_prompt(chat.prompt([QUESTION]).tokens + chat.encode("Well, yes"))


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("qwen3_5_think", {"<|im_end|>"}),
        ("gptoss", {"<|return|>", "<|call|>"}),
        ("gemma4_v10", {"<turn|>", "<|tool_response>"}),
        ("glm4moe", {"<|user|>"}),
        ("phi3", {"<|end|>"}),
        ("inkling", {"<|content_model_end_sampling|>"}),
    ],
)
def test_the_tokens_that_end_a_turn(name, ends, chat_of):
    chat = chat_of(name)
    found = turn_end_ids(chat.template, chat.encode("<|e|>"))
    assert {chat.decode([token], keep_special=True) for token in found} == ends


def test_a_turn_that_ends_in_eos_gains_no_earlier_end(chat_of):
    chat = chat_of("cohere2")  # <|END_RESPONSE|> comes first, and transformers goes on past it.
    assert not turn_end_ids(chat.template, chat.encode("<|END_OF_TURN_TOKEN|>"))


@pytest.mark.parametrize("name", NAMES)
def test_json_starts_where_the_content_starts(name, chat_of):
    chat = chat_of(name)
    prompt = chat.prompt([QUESTION])
    extended = chat.with_thought_skipped(prompt)
    answer = chat.decode(extended[len(prompt) :]) + '{"a": 1}'
    message = read(chat, chat.decode_with_special_tokens(prompt), answer)
    assert (message.thought, message.content.strip()) == ("", '{"a": 1}')
    assert chat.with_thought_skipped(extended) == extended


def test_json_follows_the_header_of_the_final_channel(chat_of):
    chat = chat_of("gptoss")
    prompt = chat.decode_with_special_tokens(chat.with_thought_skipped(chat.prompt([QUESTION])))
    assert prompt.endswith("<|start|>assistant<|channel|>final<|message|>")


def answer_to(chat, text, messages=(QUESTION,), **variables):
    prompt = chat.decode_with_special_tokens(chat.prompt(messages, variables))
    shown = chat.decode(chat.encode(text))
    return read_in_any_pieces(chat, prompt, shown, tools_by_name(TOOLS))


def qwen_call(body, name="find"):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def test_a_call_that_a_thought_drafts_is_not_made(chat_of):
    thought = f"I could use <tool_call>, as in {qwen_call(parameter('count', 1))}"
    text = f"{thought}\n</think>\n\nOn it.\n\n{qwen_call(parameter('count', 2))}"
    wanted = Parts(thought, "On it.", [Call("find", {"count": 2})])
    assert answer_to(chat_of("qwen3_5_think"), text) == wanted


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("zip", "null", None),
        ("zip", "94110", "94110"),
        ("version", "1.10", "1.10"),
        ("code", "007", "007"),
        ("text", "  indented\n", "  indented\n"),
        ("text", "", ""),
        ("text", "a\n</function>\nb", "a\n</function>\nb"),
        ("ratio", str(2**70 + 1), 2**70 + 1),
        ("items", "[True, {'a': None}]", [True, {"a": None}]),
    ],
)
def test_a_tagged_argument_has_its_declared_type(chat_of, key, written, value):
    (call,) = answer_to(chat_of("qwen3_coder"), qwen_call(parameter(key, written))).calls
    assert call.arguments == {key: value}


@pytest.mark.parametrize(
    "text",
    [
        qwen_call("<parameter=text>\nOslo\n"),
        qwen_call("<parameter=text>\nOslo\n" + parameter("count", 2)),
        qwen_call(parameter("text", "use find"), name="unknown"),
        qwen_call("") + "\n<tool_call>\n<function=fi",
        qwen_call(parameter("text", "a</parameter></function></tool_call> b")),
        qwen_call(parameter("text", "Oslo"))[:-5],
    ],
)
def test_a_call_that_cannot_be_read_stays_content_whole(chat_of, text):
    text = f"Wait.\n\n{text}"
    assert answer_to(chat_of("qwen3_coder"), text) == Parts(content=text)


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "find", "parameters": {"count": 1}}',
        '{"name": "find", "arguments": {"ratio": NaN}}',
        '{"name": "find", "arguments": {"text": "\\ud800"}}',
        '{"name": "find", "arguments": {"items": ' + "[" * 5000 + "]" * 5000 + "}}",
    ],
    ids=["other key", "not a number", "surrogate", "deep"],
)
def test_json_that_would_lose_or_break_something_stays_content(chat_of, call):
    text = f"<tool_call>\n{call}\n</tool_call>"
    assert read(chat_of("qwen3"), "", text, tools_by_name(TOOLS)) == Parts(content=text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mistral_medium_3_5", "[THINK]Perhaps 5[/THINK]4"),
        ("gemma4_v2", "<|channel>thought\nPerhaps 5\n<channel|>4"),
        ("smollm3", "<think>\nPerhaps 5\n</think>\n4"),
        ("deepseek_r1_distill", "Perhaps 5\n</think>\n\n4"),
        ("olmo3_think", "Perhaps 5</think>4"),
    ],
)
def test_a_thought_that_the_template_never_renders_is_set_apart(chat_of, name, text):
    assert answer_to(chat_of(name), text) == Parts("Perhaps 5", "4")


def test_a_thought_is_known_by_the_vocabulary_alone(tmp_path):
    source = (FOLDER / "mistral_nemo.jinja").read_text(encoding="utf-8")
    chat = chat_with(tmp_path, source, ["[THINK]", "[/THINK]"])
    assert answer_to(chat, "[THINK]Perhaps 5[/THINK]4") == Parts("Perhaps 5", "4")
    # A file that was written while these tokens were hidden still matches its ids.
    assert chat.is_text_of(chat.encode("[THINK]Perhaps 5[/THINK]4"), None, "Perhaps 54")


def test_gpt_oss_may_name_the_recipient_after_the_channel(tmp_path):
    source = (FOLDER / "gptoss.jinja").read_text(encoding="utf-8")
    chat = chat_with(tmp_path, source, [*set(TAGS.findall(source)), "<|constrain|>"])
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"count":1}'
    )
    assert answer_to(chat, text) == Parts("Hm.", "Looking.", [Call("find", {"count": 1})])


AFTER_A_RESULT = [
    QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"type": "function", "function": {"name": "find", "arguments": {"text": "青岛 Tromsø"}}}
        ],
    },
    {"role": "tool", "content": "It rains. <think>"},
]


def test_the_prompt_says_whether_a_thought_is_open(chat_of):
    chat = chat_of("deepseekv3")  # This is DeepSeek-R1's template.
    assert answer_to(chat, "It rains.") == Parts(thought="It rains.")
    assert answer_to(chat, "It rains.", AFTER_A_RESULT) == Parts(content="It rains.")
    assert answer_to(chat, "<think>Hm.</think>Rain.", AFTER_A_RESULT) == Parts("Hm.", "Rain.")


def test_an_earlier_call_keeps_its_script_in_the_prompt(chat_of):
    assert '{"text": "青岛 Tromsø"}' in chat_of("deepseekv3").template.prompt(AFTER_A_RESULT)


@pytest.mark.parametrize("name", ["deepseekv4_1_flash", "lfm3", "qwen3_5_think", "glm5"])
def test_a_thought_inside_an_earlier_answer_is_not_shown_as_content(chat_of, name):
    template = chat_of(name).template
    inline = {"role": "assistant", "content": "Hm.</think>Yes."}
    apart = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    prompts = [template.prompt([QUESTION, answer, QUESTION]) for answer in (inline, apart)]
    assert prompts[0] == prompts[1]
