"""A target or a prompt that cannot work is refused with its cause."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError
from transformers import AutoConfig

from eagle import EagleError
from eagle.evaluation import stats
from eagle.models.files import TargetFiles
from eagle.models.hf.architecture import empty_model
from eagle.text.chat import Chat
from tests import support
from tests.support import TOY, TOY_FLAGS, edit_json, opened, refusal


@pytest.mark.parametrize("family", ["whisper", "bart", "t5"])
def test_a_model_with_an_encoder_is_never_built_as_a_causal_one(family):
    AutoConfig.for_model(family).save_pretrained("model")
    with pytest.raises(EagleError, match="it has an encoder and a decoder"):
        empty_model(TargetFiles("model"))


def test_an_eos_id_is_found_in_the_text_config():
    folder = Path(shutil.copytree(TOY / "target", "model"))
    (folder / "generation_config.json").unlink(missing_ok=True)
    edit_json(folder / "config.json", eos_token_id=None, text_config={"eos_token_id": [5, 7]})
    assert opened("model").eos_token_ids == {5, 7}


def test_a_gated_model_says_how_to_get_access(monkeypatch):
    def download(*arguments, **options):
        raise GatedRepoError(
            "401 Client Error.", response=SimpleNamespace(headers={}, request=None)
        )

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(EagleError, match="gated model; request access"):
        opened("owner/model")


def test_a_prompt_in_another_encoding_is_named(capsys):
    prompt = b"caf\xe9".decode(errors="surrogateescape")
    assert "give it as UTF-8" in refusal(capsys, "generate", prompt, *TOY_FLAGS)


def test_a_huge_prompt_is_refused_without_being_tokenized(capsys, monkeypatch):
    encode, sizes = Chat.encode, []
    monkeypatch.setattr(Chat, "encode", lambda *call: sizes.append(len(call[1])) or encode(*call))
    assert "cannot fit in a context" in refusal(capsys, "generate", "t1 " * 3_000_000, *TOY_FLAGS)
    assert sum(sizes) < 100_000


def test_a_huge_question_fails_alone():
    support.write_lines("questions.jsonl", ["t1 " * 300_000, "t2"])
    flags = ["--question-file", "questions.jsonl", "--max-new-tokens", 4, "--answer-file", "a"]
    assert support.eagle("eval", *TOY_FLAGS, *flags) == 0
    assert (stats("a")["turns"], stats("a")["failed_turns"]) == (1, 1)
