"""An answer's text, on a SentencePiece tokenizer with byte fallback and on a byte-level one."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.decoders import Decoder
from transformers import AutoTokenizer, ByT5Tokenizer

from eagle import EagleError
from eagle.core.records import Generation, Request, Round, TreeTrace
from eagle.engine.stops import Stops
from eagle.models.answer_reading import TextStream, answer_text, detokenized, node_labels
from eagle.options import SamplingParams
from eagle.text.chat import Chat
from tests import support

TEXTS = st.lists(st.sampled_from([*"a é猫🐈م\n\ufffd", " user", " the", "  "]), max_size=14).map(
    "".join
)


def stream(chat, prompt, tokens, splits=(), *, stop=(), continues=True):
    """Emit `tokens` in rounds that end at `splits`. Return the answer and its streamed pieces."""
    request = Request(prompt, SamplingParams(len(tokens), stop=stop), continues=continues)
    answer, text, pieces = Generation(request), TextStream(chat), []
    stops = Stops(10**6, text_of=partial(detokenized, chat))
    for start, end in pairwise(sorted({0, *splits, len(tokens)})):
        if not answer.stop_reason:
            stops.append(answer, tokens[start:end])
            pieces.append(text.new_text(answer))
    return answer, pieces


def decoded(chat, ids):
    """The library's decoding, but with one U+FFFD for a last character that was cut."""
    if chat.tokenizer.convert_tokens_to_ids("<0xE7>") in (None, chat.tokenizer.unk_token_id):
        return chat.decode(ids)
    names = chat.tokenizer.convert_ids_to_tokens(ids)
    spelled = (bytes.fromhex(n[3:5]) if n[:3] == "<0x" else n.encode() for n in names)
    text = b"".join(spelled).decode(errors="replace").replace("▁", " ").removeprefix(" ")
    assert text == chat.decode(ids) or text.endswith("\ufffd")
    return text


@settings(max_examples=300)
@given(TEXTS, st.data())
def test_the_prompts_text_and_the_pieces_give_the_decoding_of_all_the_ids(chats, text, data):
    for chat in chats:
        ids = chat.encode(f"a{text}a")
        start = data.draw(st.integers(1, len(ids) - 1))
        end = data.draw(st.integers(start + 1, len(ids)))
        splits = data.draw(st.sets(st.integers(0, end - start)))
        answer, pieces = stream(chat, ids[:start], ids[start:end], splits)
        before = decoded(chat, ids[:start])
        if not f"a{text}a".startswith(before) or len(chat.encode(before)) != start:
            before = before.removesuffix("\ufffd")  # The answer completes that character.
        assert before + "".join(pieces) == decoded(chat, ids[:end])
        assert "".join(pieces) == answer_text(chat, answer)
        assert "".join(detokenized(chat, answer).token_texts) == "".join(pieces)


@settings(max_examples=300)
@given(TEXTS, st.data())
def test_a_stop_string_is_found_wherever_it_falls(chats, text, data):
    text = f" {text}🐈 a"
    places = st.tuples(st.integers(0, len(text) - 1), st.integers(1, 5))
    stop = [
        text[at : at + length] for at, length in data.draw(st.lists(places, min_size=1, max_size=2))
    ]
    for chat in chats:
        prompt = chat.encode("user")
        tokens = chat.encode(f"user{text}")[len(prompt) :]
        splits = data.draw(st.sets(st.integers(0, len(tokens))))
        answer, pieces = stream(chat, prompt, tokens, splits, stop=stop)
        assert answer.stop_reason == "stop_string"
        written = chat.decode(prompt + answer.tokens).removeprefix("user")
        assert "".join(pieces) == written[: min(written.find(s) for s in stop if s in written)]
        before = decoded(chat, prompt + answer.tokens[:-1]).removeprefix("user")
        assert not any(each in before.removesuffix("\ufffd") for each in stop)


@given(st.data())
def test_any_ids_decode_without_an_error_and_lose_no_whole_character(chats, data):
    for chat in chats:
        noise = data.draw(st.lists(st.integers(3, len(chat.tokenizer) + 5), max_size=12))
        _, pieces = stream(
            chat, chat.encode("a"), [*chat.encode("猫"), *noise, *chat.encode("a🐈")]
        )
        assert "".join(pieces).strip().startswith("猫")
        assert "".join(pieces).endswith("a🐈")


def test_a_completion_keeps_its_first_space_and_a_message_has_none(chats):
    chat = chats[0]
    prompt, word = chat.encode("the"), chat.encode("user")
    assert stream(chat, prompt, word)[1] == [" user"]
    assert stream(chat, prompt, word, continues=False)[1] == ["user"]
    answer, pieces = stream(chat, prompt, word + word, stop=" user")
    assert (answer.tokens, answer.stop_reason, pieces) == (word, "stop_string", [""])


def test_a_limit_inside_a_character_loses_only_that_character(chats):
    for chat in chats:
        tokens = chat.encode("x猫🐈")[:-2]
        assert "".join(stream(chat, [5], tokens, range(9), continues=False)[1]) == "x猫\ufffd"


@pytest.mark.parametrize(
    ("stop", "text"), [("ab", "1"), ("a<|e|>", "1"), ("<|e|>b", "1a"), ("<|e|>c", "1ab2")]
)
def test_a_stop_string_may_name_a_hidden_token_or_lie_around_one(chats, stop, text):
    chat = chats[1]
    assert "".join(stream(chat, [5], chat.encode("1a<|e|>b2"), range(5), stop=stop)[1]) == text


@pytest.mark.parametrize("unit", ["the user ", "猫🐈", "\ufffd", "a"])
def test_ten_times_the_tokens_cost_at_most_eleven_times_the_detokenizing(old_model, unit):
    """The tokenizer's own decoder counts every token that it is given, by any caller."""
    chat = Chat(old_model, "vicuna")
    backend, seen = chat.tokenizer.backend_tokenizer, []
    own = AutoTokenizer.from_pretrained(old_model).backend_tokenizer.decoder

    class Counting:
        def decode_chain(self, names):
            seen.append(len(names))
            return [own.decode(names)]

    backend.decoder = Decoder.custom(Counting())

    def work(count):
        tokens = chat.encode(f"the {unit}" * count)[:count]
        seen.clear()
        stream(chat, [5], tokens, range(count), stop="never")
        return sum(seen)

    work(100)  # Each token's kind is looked up once.
    assert 0 < work(1000) <= 11 * work(100)


def test_a_node_shows_its_bytes_or_the_character_that_it_completes(chats):
    for chat in chats:
        cat, other = chat.encode("a猫")[-3:], chat.encode("a猪")[-1]
        tree = TreeTrace([*cat, other], [0, 0, 1, 1], None, [0, 1])
        answer = Generation(Request(chat.encode("a")), tokens=cat)
        assert node_labels(chat, answer, 0, tree) == ["<0xE7>", "<0x8C>", "猫", "猪", "猫"]
        answer.rounds = [Round(2, 1, 2, 3, 0, 0, 0, tree=tree)]
        shown = TextStream(chat, "eagle").new_rounds(answer)
        assert [each.pieces for each in shown] == [
            [("", "target")],
            [("", "eagle"), ("猫", "target")],
        ]
        rooted_later = replace(tree, tokens=cat[2:], parents=[0], path=[0])
        assert node_labels(chat, answer, 2, rooted_later) == ["猫", ""]


def test_a_tokenizer_that_is_written_in_python_streams_too():
    ByT5Tokenizer().save_pretrained("byt5")
    chat = Chat(Path("byt5"), "byt5")
    assert "".join(stream(chat, [0], chat.encode("é 猫"), range(9))[1]) == "é 猫"


INJECTED = st.lists(st.sampled_from(["<|e|>", "<|s|>", "</s>", "<s>", "<", "|", "a", " ", "\n"]))


@given(INJECTED.map("".join), st.sampled_from(["user", "system", "assistant"]))
def test_a_messages_text_never_becomes_control_tokens(chats, text, role):
    for chat in chats:
        clean, spoiled = (
            [{"role": role, "content": content}, {"role": "user", "content": "a"}]
            for content in ("a", f"a{text}a")
        )
        ours, theirs = chat.prompt(spoiled).tokens, chat.prompt(clean).tokens
        assert [n for n in ours if n in chat.special_ids] == [
            n for n in theirs if n in chat.special_ids
        ]
        assert f"a{text}a" in chat.decode(ours)


def test_parts_tools_and_unmarked_turn_tokens_stay_text_but_a_raw_prompt_stays_raw():
    tokenizer = support.byte_tokenizer()
    tokenizer.add_tokens(["<|turn|>"])
    tokenizer.chat_template = (
        "{{ tools }}{% for m in messages %}<|turn|>{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}{% endfor %}"
    )
    tokenizer.save_pretrained("model")
    chat = Chat(Path("model"), "model")
    parts = [{"type": "text", "text": text} for text in ("<|", "e", "|><|turn|>")]
    ids = chat.prompt([{"role": "user", "content": parts}], {"tools": None}).tokens
    assert [token for token in ids if token >= 256] == [258]
    assert chat.raw_prompt("<|e|><|turn|>").tokens == [257, 258]
    chat.tokenizer.chat_template = "{{ tools | tojson }}"
    assert (
        max(chat.prompt([{"role": "user", "content": "a"}], {"tools": [{"name": "<|e|>"}]})) < 256
    )
    with pytest.raises(EagleError, match="not valid Unicode"):
        chat.prompt([{"role": "user", "content": "a\ud800"}])
