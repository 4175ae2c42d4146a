"""Every command learns from the same reader where an answer's thought, content and turn end."""

import json
from functools import partial
from pathlib import Path

import pytest

import eagle
from eagle.conversations.schema import Conversation
from eagle.evaluation.analysis.accuracy import score
from eagle.train.data.masks import Masker
from tests import support
from tests.text.reading import make_it_write
from tests.train.templates import TEMPLATES

END_OF_TEXT = 256
END_OF_TURN = 257
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Like Qwen3.5's, its config names the end of text, and its template ends turns otherwise."""
    sizes = {"eos_token_id": END_OF_TEXT, "max_position_embeddings": 512}
    model = support.TinyModel(tmp_path_factory.mktemp("turns"), "llama", **sizes)
    (model.folder / "generation_config.json").unlink()
    return model


@pytest.fixture
def says(model, monkeypatch):
    return partial(make_it_write, model.models.target.chat, monkeypatch)


def flags(model, template):
    Path("template.jinja").write_text(TEMPLATES[template])
    return ["--base-model-path", model.folder, "--chat-template", "template.jinja"]


def evaluate(model, template, *more):
    support.write_lines("q.jsonl", [{"question_id": 1, "turns": ["Sum?"], "reference": ["18"]}])
    files = ["--question-file", "q.jsonl", "--answer-file", "a.jsonl", "--drafter", "none"]
    assert support.eagle("eval", *flags(model, template), *files, *more) == 0
    return support.read_lines("a.jsonl")[0]["choices"][0]


def distill(model, template, row, *more):
    support.write_lines("p.jsonl", [row])
    files = ["--prompts", "p.jsonl", "-o", "d.jsonl"]
    assert support.eagle("distill", *flags(model, template), *files, *more) == 0
    return support.read_lines("d.jsonl")[0]


def trained_text(model, line):
    chat = support.load_models(model.folder, chat_template=Path("template.jinja")).target.chat
    masker = Masker(chat, 512)
    (sequence,) = masker.sequences(Conversation.model_validate(line))
    assert not masker.omissions
    return chat.decode([token for token, is_answer in zip(*sequence[:2], strict=True) if is_answer])


def test_a_chat_answer_stops_at_the_end_of_its_turn(model, says):
    says("Yes.")
    loaded = eagle.load(base_model_path=model.folder, drafter="lookup", max_new_tokens=9)
    chat = model.models.target.chat
    as_chat, as_ids, raw = loaded.generate([HELLO, loaded.encode(HELLO), chat.encode("Hello")])
    assert as_chat.token_ids == as_ids.token_ids == [*chat.encode("Yes."), END_OF_TURN]
    assert (as_chat.stop_reason, raw.stop_reason) == ("eos", "max_new_tokens")
    assert evaluate(model, "plain")["per_turn"][0]["token_ids"] == as_chat.token_ids
    assert distill(model, "plain", {"prompt": "Hi"})["decoded"][0]["token_ids"] == as_chat.token_ids


def test_the_end_of_a_turn_waits_for_the_fewest_tokens(model):
    loaded = eagle.load(base_model_path=model.folder, drafter="none", max_new_tokens=9)
    (answer,) = loaded.generate([HELLO], min_new_tokens=3, logit_bias={END_OF_TURN: 100})
    assert answer.token_ids.index(END_OF_TURN) == 3


@pytest.mark.parametrize(
    ("template", "text", "limit", "accuracy"),
    [
        ("thought-opening", "So the answer is 18. But wait", 20, 0),
        ("thought-opening", "Is it 17?</think>It is 18.", 99, 1),
        ("other marks", "[MUSE]It is 18.[DONE]I give up.", 99, 0),
    ],
)
def test_only_the_content_is_scored(model, says, template, text, limit, accuracy):
    says(text)
    evaluate(model, template, "--max-new-tokens", limit)
    assert score("a.jsonl")["accuracy"] == accuracy


HARMONY = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}"


@pytest.mark.parametrize(
    ("text", "accuracy"),
    [
        ("<think>So the answer is 18", 0),
        (HARMONY.format("The answer is 17? No.", "18"), 1),
        (HARMONY.format("The answer is 18.", "Who knows?"), 0),
        ("The answer is 17?</think>18", 1),
        ("[THINK]The answer is 17?[/THINK]18", 1),
        ("<|channel>thought\nThe answer is 18", 0),
    ],
)
def test_a_file_without_the_contents_place_is_read_by_its_marks(text, accuracy):
    choice = {"turns": [text], "new_tokens": [9], "wall_time": [1]}
    support.write_lines("a.jsonl", [{"question_id": 1, "choices": [choice]}])
    support.write_lines("q.jsonl", [{"question_id": 1, "turns": ["Sum?"], "reference": ["18"]}])
    assert score("a.jsonl", question_file="q.jsonl")["accuracy"] == accuracy


def test_in_an_earlier_file_the_other_answers_show_that_a_thought_was_open(model, says):
    says("Hm.</think>It is 18.")
    evaluate(model, "thought-opening")
    (finished,) = support.read_lines("a.jsonl")
    Path("a.jsonl").unlink()
    says("So the answer is 18. But wait")
    evaluate(model, "thought-opening", "--max-new-tokens", 20)
    (cut,) = support.read_lines("a.jsonl")
    lines = [cut, finished | {"question_id": 2, "run": cut["run"]}]
    for line in lines:
        del line["choices"][0]["per_turn"][0]["content_span"]
    assert score(support.write_lines("a.jsonl", lines))["accuracy"] == 0.5


def test_a_schema_starts_at_the_content_in_every_command(model, says, capsys):
    prompts = says("{}")
    schema = ["--json-schema", '{"type": "object"}']
    arguments = [*flags(model, "thought-opening"), "--drafter", "none", *schema]
    assert support.eagle("generate", "Hi", *arguments) == 0
    assert capsys.readouterr().out == "{}\n"
    assert evaluate(model, "thought-opening", *schema)["turns"] == ["{}"]
    line = distill(model, "thought-opening", {"prompt": "Hi"}, *schema)
    assert line["messages"][-1]["content"] == "{}"
    assert {prompt[-15:] for prompt in prompts} == {"<think></think>"}
    assert trained_text(model, line) == "</think>{}"


def test_a_run_under_a_schema_can_be_replayed(model):
    schema = json.dumps({"enum": ["yes", "no"]})
    evaluate(model, "thought-opening", "--json-schema", schema)
    replay = ["a.jsonl", "--drafter", "lookup", "--tree", "chain", "--answer-file", "r.jsonl"]
    assert support.eagle("replay", *replay, *flags(model, "thought-opening")) == 0
    assert support.read_lines("r.jsonl")[0]["choices"][0]["turns"][0] in ('"yes"', '"no"')


def test_distilling_stores_the_parts_and_training_reads_the_ids(model, says):
    text = '<think>Hm.</think>Wait.<call>weather{"city":"青岛"}</call>'
    says(text)
    tools = [{"type": "function", "function": {"name": "weather"}}]
    line = distill(model, "thought-dropping", {"messages": HELLO, "tools": tools})
    answer = line["messages"][-1]
    assert (answer["reasoning_content"], answer["content"]) == ("Hm.", "Wait.")
    assert answer["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"city": "青岛"}}
    assert trained_text(model, line) == text
