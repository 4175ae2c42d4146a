import json
import re
import tracemalloc
from pathlib import Path

import pytest
import torch

from eagle import EagleError
from eagle.conversations.schema import Conversation
from eagle.text.chat import Chat
from eagle.text.chat_templates import read_template
from eagle.train.data.conversations import read_conversations
from eagle.train.data.corpus import Corpus, Sample
from eagle.train.data.masks import Masker
from eagle.train.data.preformatted import mask_preformatted
from eagle.train.data.skipped import Skipped
from tests.support import TOY_TARGET, conversation, eagle, refusal, write_lines

PLAIN = conversation("t1", "t2")
TRAIN = ["train", *TOY_TARGET, "--data", "data.jsonl", "--output-dir", "head", "--max-steps", 1]


def messages(source):
    skipped = Skipped()
    found = [each.messages for _, each in read_conversations(str(source), skipped)]
    assert not skipped.rows
    return found


def transcript(chat, turns):
    (masked,) = Masker(chat, 999).sequences(Conversation(messages=turns))
    return masked.tokens, masked.answered


def marked(chat, tokens, answered):
    kept = [token for token, flag in zip(tokens, answered, strict=True) if flag]
    return chat.decode(kept, keep_special=True)


def test_every_form_reads_like_messages():
    sharegpt = [{"from": " Human", "value": "t1"}, {"from": "gpt", "value": "t2"}]
    forms = [
        {"id": "x", "conversations": sharegpt},
        {"conversations": [{"from": "gpt", "value": "the end of an earlier answer"}, *sharegpt]},
        {"conversations": PLAIN["messages"]},
        {"prompt": "other", "text": 5, **PLAIN},
    ]
    Path("data.json").write_text(json.dumps(forms))
    assert messages("data.json") == [PLAIN["messages"]] * 4


def test_parquet_folders_and_data_sets_read_like_json_lines(conversations, monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    expected = [each["messages"] for each in conversations]
    Path("set/data").mkdir(parents=True)
    datasets.Dataset.from_list(conversations[:30]).to_parquet("set/data/train-0.parquet")
    assert messages("set/data/train-0.parquet") == expected[:30]
    write_lines("set/data/z.jsonl", conversations[30:])
    assert messages("set") == expected
    Path("set/README.md").write_text("With a card, `datasets` finds the split, as on the Hub.")
    assert messages("set") == expected[:30]


def test_a_hub_id_is_streamed_with_its_configuration_and_split(monkeypatch):
    calls = []
    data_set = pytest.importorskip("datasets").Dataset.from_list([PLAIN]).to_iterable_dataset()
    monkeypatch.setattr("datasets.load_dataset", lambda *a, **k: calls.append((a, k)) or data_set)
    ((where, _),) = read_conversations("owner/chats", Skipped(), "en", "sft")
    assert where == "owner/chats, row 1"
    assert calls == [(("owner/chats",), {"streaming": True, "name": "en", "split": "sft"})]
    with pytest.raises(EagleError, match=r"cannot read owner/chats\.jsonl"):
        messages("owner/chats.jsonl")


def test_each_unusable_row_is_reported_with_its_line_and_cause(capsys):
    rows = {
        '{"messages": [{"role": "user", "cont': "not valid JSON",
        json.dumps({"messages": [{"role": "robot", "content": "t1"}]}): "messages.0.role",
        json.dumps(conversation("t1", None)): "messages.1: it has no content",
        json.dumps(conversation([{"type": "image_url"}], "t2")): "names no image",
        json.dumps({"question": "t1"}): "no user's message",
        json.dumps(conversation("t1")): "no assistant's answer",
        json.dumps(conversation("t1 " * 9, "t2")): "first answer starts after 8 tokens",
        "7": "not a JSON object",
    }
    Path("data.jsonl").write_text("\n".join([json.dumps(PLAIN), *rows, json.dumps(PLAIN)]))
    assert eagle(*TRAIN, "--max-length", 8) == 0
    printed = capsys.readouterr().err
    assert "2 conversations to train on, 0 held out, 8 skipped" in printed
    listed = Path("head/training/skipped.txt").read_text().splitlines()
    for line, (row, cause) in enumerate(zip(listed, rows.values(), strict=True), 2):
        assert row.startswith(f"data.jsonl, line {line}: ")
        assert cause in row
        assert row in printed


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "0 rows read"),
        ([conversation("a" * 99, "b")] * 2, "2 rows read, 2 skipped.*raise --max-length"),
        (
            [{"text": "[INST] hi [/INST] there"}],
            "1 skipped.*line 1: .*not in this model's template",
        ),
    ],
)
def test_data_with_no_trainable_token_stops_before_any_work(tiny, capsys, rows, cause):
    write_lines("data.jsonl", rows)
    message = refusal(capsys, *TRAIN, "--base-model-path", tiny().folder, "--max-length", 50)
    assert re.search(f"no token to train on.*{cause}", message)
    assert not Path("head").exists()


def test_the_mask_covers_each_answer_and_nothing_of_the_template(tiny):
    chat = tiny().models.target.chat
    turns = conversation("say assistant", "assistant", "again\n", "\nné<")["messages"]
    turns.insert(0, {"role": "system", "content": "x"})
    tokens, answered = transcript(chat, turns)
    assert marked(chat, tokens, answered) == "assistant\nné<"
    assert answered.index(True) == len(chat.prompt(turns[:2]))
    assert mask_preformatted(chat, chat.decode(tokens, keep_special=True))[:2] == (tokens, answered)


def test_the_vicuna_template_gives_vicunas_prompt(tiny):
    template = read_template(Path("vicuna"))
    chat = Chat(tiny().folder, "tiny", template)
    chat.tokenizer.bos_token, chat.tokenizer.eos_token = "<|s|>", "<|e|>"
    turns = conversation("Hi", "Hello", "Bye")["messages"]
    text = chat.decode(chat.prompt(turns), keep_special=True)
    assert text.startswith("<|s|> A chat between a curious user")
    assert text.endswith("questions. USER: Hi ASSISTANT: Hello<|e|>USER: Bye ASSISTANT:")
    assert marked(chat, *transcript(chat, turns)) == " Hello"


def test_a_duplicate_never_stands_on_both_sides_of_the_split(conversations, make_setup):
    write_lines("data.jsonl", conversations * 2)
    write_lines("test.jsonl", conversations[:3])
    for flags, sizes in ((["--held-out", 0.25], (60, 20)), (["--testpath", "test.jsonl"], (74, 3))):
        setup = make_setup(*flags)
        assert (len(setup.training), len(setup.held_out)) == sizes
        assert not {s.digest() for s in setup.training} & {s.digest() for s in setup.held_out}


def test_memory_holds_neither_the_file_nor_the_tokens():
    Path("big.json").write_text(json.dumps([conversation("a" * 20_000, "b")] * 2000))  # 40 MB
    corpus, tokens = Corpus(), torch.arange(5000)
    tracemalloc.start()
    for where, _ in read_conversations("big.json", Skipped()):
        corpus.append(Sample(where, tokens.clone(), tokens > 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6
    assert corpus[1999].location == "big.json, item 2000"
    assert torch.equal(corpus[1999].tokens, tokens)
