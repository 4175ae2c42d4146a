import io
import json

import pytest
import sentencepiece

from eagle.text.chat import Chat

VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions. USER: Hi ASSISTANT:"
)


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
    return Chat(old_model, "vicuna"), tiny().models.target.chat
