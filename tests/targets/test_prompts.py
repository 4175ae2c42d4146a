"""Models of Vicuna's time: a SentencePiece tokenizer, and no chat template."""

import io
import json
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from eagle import EagleError
from eagle.conversations.script import Script
from eagle.core.records import Generation, Request
from eagle.engine.stops import Stops
from eagle.options import SamplingParams
from eagle.targets.chat import Chat
from eagle.targets.chat_templates import read_template
from eagle.targets.text import answer_text, token_texts

VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions. USER: Hi ASSISTANT:"
)


def messages(system, asked, answered):
    return Script.of(asked).with_system(system).history(answered)


@pytest.fixture(scope="module", params=[True, False], ids=["legacy", "new"])
def old_model(tmp_path_factory, request):
    folder, model = tmp_path_factory.mktemp("old"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([VICUNA] * 9),
        model_writer=model,
        vocab_size=340,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"legacy": request.param}))
    return folder


@pytest.fixture(scope="module")
def chats(old_model, tiny):
    return Chat(old_model, "old"), tiny().models.target.chat


def test_vicuna_gets_the_ids_that_it_was_tuned_on(old_model):
    pieces = sentencepiece.SentencePieceProcessor(str(old_model / "tokenizer.model"))
    prompt = Chat(old_model, "lmsys/vicuna-7b-v1.3").prompt(messages(None, ["Hi"], []))
    assert prompt == [pieces.bos_id(), *pieces.encode(VICUNA)]


def test_vicunas_second_turn_has_upstreams_ids(old_model):
    """A legacy tokenizer of transformers 4 encodes each stretch between special tokens anew."""
    pieces = sentencepiece.SentencePieceProcessor(str(old_model / "tokenizer.model"))
    is_legacy = json.loads((old_model / "tokenizer_config.json").read_text())["legacy"]
    second = pieces.encode("\nUSER: Why? ASSISTANT:")[2:]  # This has no space before it.
    second = pieces.encode("USER: Why? ASSISTANT:") if is_legacy else second
    prompt = Chat(old_model, "vicuna").prompt(messages(None, ["Hi", "Why?"], ["Hello."]))
    assert prompt == pieces.encode(f"{VICUNA} Hello.", add_bos=True, add_eos=True) + second


@given(st.text("a é€😀\n", max_size=6), st.text("a€😀\n", min_size=1, max_size=3))
def test_a_stop_string_among_byte_tokens_stops_as_in_plain_text(chats, before, stop):
    for chat in chats:
        text = f"a{before}{stop}😀 a"
        answer = Generation(Request([0], SamplingParams(99, stop=(stop,))))
        Stops(999, decode=chat.decode).append(answer, chat.encode(text))
        assert answer.stop_reason == "stop_string"
        assert chat.decode(answer.tokens) == text[: text.index(stop)] + stop
        assert answer_text(chat, answer) == text[: text.index(stop)]


@pytest.mark.parametrize(
    ("system", "opening"), [(None, ""), ("Be kind.", "<<SYS>>\nBe kind.\n<</SYS>>\n\n")]
)
def test_llama2_has_the_system_message_inside_its_first_instruction(old_model, system, opening):
    chat = Chat(old_model, "models/Llama-2-7b-chat-hf")
    pieces = sentencepiece.SentencePieceProcessor(str(old_model / "tokenizer.model"))
    first = pieces.encode(f"[INST] {opening}Hi [/INST] Hello. ", add_bos=True, add_eos=True)
    second = pieces.encode("[INST] Why? [/INST]", add_bos=True)
    assert chat.prompt(messages(system, ["Hi", "Why?"], ["Hello."])) == first + second


def test_a_built_in_template_only_fills_a_gap(old_model, tiny):
    assert Chat(old_model, "7B", fallback="llama2").given_template == read_template(Path("llama2"))
    assert Chat(tiny().folder, "vicuna", fallback="llama2").given_template is None
    with pytest.raises(EagleError, match="give --chat-template plain, vicuna, llama2 or a file"):
        Chat(old_model, "Llama-2-7b-hf").prompt(messages(None, ["Hi"], []))


@given(st.text("a user é€😀\n", min_size=1, max_size=30))
def test_the_tokens_texts_add_up_to_the_answer(chats, text):
    for chat in chats:
        tokens = chat.encode(text)
        texts = token_texts(chat, tokens)
        assert (len(texts), "".join(texts)) == (len(tokens), chat.decode(tokens))
