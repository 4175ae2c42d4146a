"""Models of Vicuna's time: a SentencePiece tokenizer, and no chat template."""

import json
from pathlib import Path

import pytest
import sentencepiece

from eagle import EagleError
from eagle.conversations.script import Script
from eagle.text.chat import Chat
from eagle.text.chat_templates import read_template
from tests.models.conftest import VICUNA


def messages(system, asked, answered):
    return Script.of(asked).with_system(system).history(answered)


def test_vicuna_gets_the_ids_that_it_was_tuned_on(old_model):
    pieces = sentencepiece.SentencePieceProcessor(str(old_model / "tokenizer.model"))
    prompt = Chat(old_model, "lmsys/vicuna-7b-v1.3").prompt(messages(None, ["Hi"], [])).tokens
    assert prompt == [pieces.bos_id(), *pieces.encode(VICUNA)]


def test_vicunas_second_turn_has_upstreams_ids(old_model):
    """A legacy tokenizer of transformers 4 encodes each stretch between special tokens anew."""
    pieces = sentencepiece.SentencePieceProcessor(str(old_model / "tokenizer.model"))
    is_legacy = json.loads((old_model / "tokenizer_config.json").read_text())["legacy"]
    second = pieces.encode("\nUSER: Why? ASSISTANT:")[2:]  # This has no space before it.
    second = pieces.encode("USER: Why? ASSISTANT:") if is_legacy else second
    prompt = Chat(old_model, "vicuna").prompt(messages(None, ["Hi", "Why?"], ["Hello."])).tokens
    assert prompt == pieces.encode(f"{VICUNA} Hello.", add_bos=True, add_eos=True) + second


@pytest.mark.parametrize(
    ("system", "opening"), [(None, ""), ("Be kind.", "<<SYS>>\nBe kind.\n<</SYS>>\n\n")]
)
def test_llama2_has_the_system_message_inside_its_first_instruction(old_model, system, opening):
    chat = Chat(old_model, "models/Llama-2-7b-chat-hf")
    pieces = sentencepiece.SentencePieceProcessor(str(old_model / "tokenizer.model"))
    first = pieces.encode(f"[INST] {opening}Hi [/INST] Hello. ", add_bos=True, add_eos=True)
    second = pieces.encode("[INST] Why? [/INST]", add_bos=True)
    assert chat.prompt(messages(system, ["Hi", "Why?"], ["Hello."])).tokens == first + second


def test_a_built_in_template_only_fills_a_gap(old_model, tiny):
    assert Chat(old_model, "7B", fallback="llama2").given_template == read_template(Path("llama2"))
    assert Chat(tiny().folder, "vicuna", fallback="llama2").given_template is None
    with pytest.raises(EagleError, match="give --chat-template plain, vicuna, llama2 or a file"):
        Chat(old_model, "Llama-2-7b-hf").prompt(messages(None, ["Hi"], []))
