"""Each answer is trained once, on the very tokens that follow its own prompt in decoding."""

from functools import cache
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle.conversations.schema import Conversation
from eagle.text.chat import Chat
from eagle.train.data import masks
from eagle.train.data.earlier_formats import MaskerOfFormat1
from eagle.train.data.mask_audit import audit_masks
from eagle.train.data.masked_sequence import MaskedSequence
from eagle.train.data.masks import Masker
from tests.support import (
    byte_tokenizer,
    conversation,
    eagle,
    read_lines,
    refusal,
    write_lines,
)
from tests.train.templates import SPECIAL_TOKENS, TEMPLATES, answer

TOOLS = [{"type": "function", "function": {"name": "lookup"}}]
WORDS = st.text("ab é\n<", max_size=6).map(lambda text: f"w{text}.")
TURNS = st.tuples(
    st.sampled_from(["field", "field", "inline", "cut"]),
    st.just("") | WORDS,
    WORDS,
    st.none() | WORDS,
    WORDS,
)


@pytest.fixture(scope="module")
def chat_of(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("tokenizer"), byte_tokenizer()
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return cache(lambda kind: Chat(folder, kind, TEMPLATES.get(kind, kind)))


def trained(chat, row, masker=Masker):
    """Each run of trained tokens as text, after the text that comes before it."""
    found = []
    for tokens, answered, *_ in masker(chat, 10_000).sequences(Conversation.model_validate(row)):
        for is_answer, run in groupby(range(len(tokens)), answered.__getitem__):
            first, *_, last = [*run] * 2
            parts = tokens[:first], tokens[first : last + 1]
            found += [tuple(chat.decode(part, keep_special=True) for part in parts)] * is_answer
    return found


def play(chat, kind, turns, system, tools):
    """Decode a conversation on paper. Return its row, and each answer after its own prompt."""
    messages, expected = [{"role": "user", "content": "Go."}], []
    variables = {"tools": tools} if tools else {}
    for *parts, following in turns:
        message, written = answer(kind, *parts)
        history = Conversation(messages=messages, system=system).messages
        expected.append((chat.decode(chat.prompt(history, variables), keep_special=True), written))
        role = "tool" if "tool_calls" in message else "user"
        messages += [message, {"role": role, "content": following}]
    return {"messages": messages[:-1], "system": system, "tools": tools}, expected


@pytest.mark.parametrize("kind", TEMPLATES)
@given(st.lists(TURNS, min_size=1, max_size=4), st.none() | WORDS, st.sampled_from([None, TOOLS]))
def test_each_answer_is_trained_once_after_its_own_prompt(chat_of, kind, turns, system, tools):
    chat = chat_of(kind)
    row, expected = play(chat, kind, turns, system, tools)
    assert trained(chat, row) == expected
    assert all((system or "") in p and ("lookup" in p) == bool(tools) for p, _ in expected)
    parsed, masker = Conversation.model_validate(row), Masker(chat, 10_000)
    assert audit_masks(chat, parsed, masker.sequences(parsed), 10_000) is None
    assert not masker.omissions


PLANTED = {
    "shifted": lambda each: [MaskedSequence(each.tokens, [*each.answered[1:], False])],
    "first token left out": lambda each: [
        MaskedSequence(each.tokens, [False, *each.answered[:-1]])
    ],
    "last half left out": lambda each: [MaskedSequence(each.tokens[:-5], each.answered[:-5])],
    "twice": lambda each: [each, each],
    "everything": lambda each: [MaskedSequence(each.tokens, [True] * len(each.tokens))],
}


@pytest.mark.parametrize("kind", TEMPLATES)
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_wrong_mask_fails_the_property_and_the_audit(chat_of, kind, fault):
    class Wrong(Masker):
        def sequences(self, conversation):
            return [m for each in super().sequences(conversation) for m in PLANTED[fault](each)]

    chat = chat_of(kind)
    row, expected = play(chat, kind, [("field", "a b", "the answer", None, "why?")] * 2, None, None)
    assert trained(chat, row, Wrong) != expected
    parsed = Conversation.model_validate(row)
    assert audit_masks(chat, parsed, Wrong(chat, 10_000).sequences(parsed), 10_000)


def test_rendering_the_conversation_once_fails_the_audit(chat_of):
    chat, text = chat_of("thought-dropping"), "<think>a b c</think>d"
    parsed = Conversation.model_validate(conversation("q", text, "r", text))
    assert "answer 1" in audit_masks(
        chat, parsed, MaskerOfFormat1(chat, 999).sequences(parsed), 999
    )


def test_turns_share_a_sequence_until_the_template_changes_what_came_before(chat_of):
    row = Conversation.model_validate(conversation(*["q", "<think>a</think>b"] * 3))
    assert len(Masker(chat_of("plain"), 999).sequences(row)) == 1
    assert len(Masker(chat_of("thought-dropping"), 999).sequences(row)) == 3


@pytest.mark.parametrize("fields", [{"content": "<think> a b c"}, {"reasoning_content": "a b c"}])
def test_an_answer_that_is_cut_inside_its_thought_gets_no_closing(chat_of, fields):
    chat, row = chat_of("thought-dropping"), conversation("q")
    row["messages"].append({"role": "assistant", **fields})
    ((tokens, answered, *_),) = Masker(chat, 999).sequences(Conversation.model_validate(row))
    assert chat.decode(tokens, keep_special=True).endswith("assistant\n<think> a b c")
    assert answered[-1]


def test_sharegpts_system_tools_and_calls_read_like_openais(chat_of):
    said = [("human", "q"), ("function_call", '{"name": "f", "arguments": {"x": 1}}')]
    said += [("observation", "7"), ("gpt", "seven")]
    row = {"conversations": [{"from": who, "value": text} for who, text in said]}
    row |= {"system": "Be brief.", "tools": '[{"name": "f"}]'}
    (first, call), (second, reply) = trained(chat_of("tool-calling"), row)
    assert first == (
        '<|s|>system\n[{"name": "f"}]<|e|>\n<|s|>system\nBe brief.<|e|>\n'
        "<|s|>user\nq<|e|>\n<|s|>assistant\n"
    )
    assert (call, reply) == ('<call>f{"x": 1}</call>', "seven")
    assert second == f"{first}{call}<|e|>\n<|s|>tool\n7<|e|>\n<|s|>assistant\n"


def test_parts_are_rendered_by_a_template_that_takes_them_and_joined_otherwise(chat_of):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    of_lists = TEMPLATES["plain"].replace(
        "{{ m.content }}", "{{ m.content | map(attribute='text') | join('|') }}"
    )
    for template, joined in (("plain", "a\nb"), (of_lists, "a|b")):
        expected = [(f"<|s|>user\n{joined}<|e|>\n<|s|>assistant\n", joined)]
        assert trained(chat_of(template), conversation(parts, parts)) == expected
    assert trained(chat_of(of_lists), conversation("a", "b"))[0][1] == "b"


def test_a_rows_variables_reach_the_template_but_cannot_replace_it(chat_of):
    chat = chat_of("{{ mood }}" + TEMPLATES["plain"])
    row = conversation("q", "a") | {"chat_template_kwargs": {"mood": "glad"}}
    assert trained(chat, row)[0][0].startswith("glad<|s|>")
    with pytest.raises(ValueError, match="chat_template cannot be among the chat_template_kwargs"):
        trained(chat, row | {"chat_template_kwargs": {"chat_template": "x"}})


def test_no_token_joins_an_answer_to_its_prompt(chat_of, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["\n\n"])
    tokenizer.save_pretrained(tmp_path)
    assert trained(Chat(tmp_path, "m"), conversation("q", "\na"))[0][1] == "\na"


@pytest.fixture
def check(tiny):
    Path("t.jinja").write_text(TEMPLATES["thought-dropping"])
    return ["check", "--base-model-path", tiny().folder, "--device", "cpu", "--data", "data.jsonl"]


def test_the_check_shows_every_answer_of_the_first_conversation(check, capsys):
    write_lines("data.jsonl", [conversation("q", "<think>a</think>b", "r", "<think>c</think>d")])
    assert eagle(*check, "--chat-template", "t.jinja") == 0
    printed = capsys.readouterr().err
    assert "1 conversations to train on, 0 held out, 0 skipped; 34 of " in printed
    shown = printed.partition("[[ ]]:")[2].splitlines()[0]
    assert [part.partition("]]")[0] for part in shown.split("[[")[1:]] == [
        "<think>a</think>b",
        "<think>c</think>d",
    ]
    assert "ok   template" in printed


def test_the_check_fails_on_a_wrong_mask_in_any_row(check, capsys, monkeypatch):
    write_lines("data.jsonl", [conversation("q", "a")] * 300 + [conversation("q", "right")])
    written = masks.written_answer
    monkeypatch.setattr(masks, "written_answer", lambda *a: written(*a)._replace(text="a"))
    assert "1 of 301 conversations are not trained as they are decoded" in refusal(capsys, *check)


def test_what_a_template_has_no_place_for_is_reported(check, capsys):
    message, _ = answer("thought-dropping", "field", "a thought", "b", "c")
    write_lines(
        "data.jsonl", [{"messages": [*conversation("q")["messages"], message], "tools": TOOLS}]
    )
    assert eagle(*check) == 0
    printed = capsys.readouterr().err
    for name in ("thought", "tool call", "list of tools"):
        assert f"1 answers have a {name} that the chat template leaves out" in printed


def test_distilled_ids_reach_training_with_their_special_tokens(tiny, make_setup, capsys):
    target = ["--base-model-path", tiny().folder, "--device", "cpu"]
    allowed = {*tiny().models.target.chat.encode("ab<|s|>")}
    others = [token for token in range(258) if token not in allowed]
    Path("prompts.txt").write_text("Why?\nHow?\n")
    flags = ["--prompts", "prompts.txt", "--temperature", 9, "--top-p", 1, "--max-new-tokens", 20]
    assert (
        eagle("distill", *target, *flags, "--suppress-token-ids", *others, "-o", "data.jsonl") == 0
    )
    lines = read_lines("data.jsonl")
    decoded = [line["decoded"][0]["token_ids"] for line in lines]
    assert all(set(ids) == allowed for ids in decoded)
    corpus = make_setup(*target).corpus
    assert [each.tokens[each.answered].tolist() for each in corpus] == decoded
    lines[0]["messages"][1]["content"] = "edited"
    write_lines("data.jsonl", lines)
    assert eagle("check", *target, "--data", "data.jsonl") == 0
    assert "[[edited]]" in (printed := capsys.readouterr().err)
    assert "1 answers differ from their decoded ids" in printed


def test_a_channel_marked_answer_keeps_its_marks_and_prompts_the_next_turn(chat_of):
    chat = chat_of("channel-marked")
    _, written = answer("channel-marked", "field", "hm", "yes", None)
    assert chat.decode(chat.encode(written)) == written
    prompt = chat.prompt(conversation("q", written, "r")["messages"])
    assert prompt == chat.prompt(conversation("q", "yes", "r")["messages"])


def test_a_questions_system_message_and_tools_reach_eval(tiny, capsys):
    Path("t.jinja").write_text(TEMPLATES["tool-calling"].replace(" | tojson", "[0].function.name"))
    row = conversation("q", "an old answer", "r") | {"system": "Hush.", "tools": TOOLS}
    write_lines("q.jsonl", [row])
    flags = ["eval", "--base-model-path", tiny().folder, "--drafter", "none", "--device", "cpu"]
    flags += ["--chat-template", "t.jinja", "--question-file", "q.jsonl", "--max-new-tokens", 2]
    assert eagle(*flags, "--answer-file", "a.jsonl") == 0
    (line,) = read_lines("a.jsonl")
    prompt = "#system\nlookup#\n#system\nHush.#\n#user\nq#\n#assistant\n"
    assert line["questions"] == ["q", "r"]
    assert line["choices"][0]["per_turn"][0]["prompt_tokens"] == len(prompt)
    assert eagle(*flags, "--answer-file", "a.jsonl") == 0
    write_lines("q.jsonl", [row | {"system": "Shout."}])
    assert "a different text or image for question 1" in refusal(
        capsys, *flags, "--answer-file", "a.jsonl"
    )
