"""An input that a target cannot be given is refused by name. The toy target reads no images."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import eagle as package
from eagle import EagleError
from eagle.model.ea_model import EaModel
from eagle.train.data.conversations import read_conversations
from eagle.train.data.skipped import Skipped
from tests.images.vision_models import picture
from tests.serve.conftest import serve  # noqa: F401
from tests.support import TOY, TOY_TARGET, conversation, eagle, write_lines
from tests.test_inputs import PAIR, data_of, questions_in

TEXT = {"type": "text", "text": "t1"}
# Each user's message comes with the words that must name its input.
MESSAGES = [
    ({"content": [{"type": "image"}, TEXT]}, "names no image"),
    ({"content": [{"type": "image", "text": ""}, TEXT]}, "names no image"),
    ({"content": [TEXT | {"image": "cat.png"}]}, "`image` holds an image"),
    ({"content": {"type": "image", "path": "cat.png"}}, "put that part into a list"),
    ({"content": [{"type": "video", "video": "a.mp4"}, TEXT]}, "`video` holds a video"),
    ({"content": [{"type": "input_audio", "input_audio": {}}, TEXT]}, "`input_audio` holds audio"),
    ({"content": [{"type": "file", "file": {"file_id": "a"}}, TEXT]}, "its type is 'file'"),
]
MESSAGES = [({"role": "user"} | message, name) for message, name in MESSAGES]
IMAGE_URL = "data:image/png;base64,AAAA"
MESSAGES_WITH_IMAGES = [
    {"role": "user", "content": [TEXT, {"type": "image_url", "image_url": {"url": IMAGE_URL}}]},
    {"role": "user", "content": "t1", "images": [IMAGE_URL]},
]
READS_NO_IMAGES = "cannot read images"
LLAVA = [{"from": "human", "value": "<image>\nt1"}, {"from": "gpt", "value": "t2"}]
ROWS = [
    *(({"messages": [message, PAIR["messages"][1]]}, name) for message, name in MESSAGES),
    ({"turns": [[{"type": "image"}, TEXT]]}, "`image` holds an image"),
    ({"prompt": [{"type": "image"}, TEXT]}, "`image` holds an image"),
    (PAIR | {"system": [{"type": "image"}]}, "`image` holds an image"),
    (PAIR | {"videos": ["a.mp4"]}, "`videos` holds a video"),
    (PAIR | {"audio": "a.wav"}, "`audio` holds audio"),
    (PAIR | {"audios": ["a.wav"]}, "`audios` holds audio"),
    ({"audio": "a.wav", "video": "a.mp4"}, "`video` holds a video"),
    ({"input_ids": [1, 2], "loss_mask": [0, 1], "pixel_values": [[0.0]]}, "`pixel_values`"),
]


@pytest.fixture(scope="module")
def model():
    return package.load(base_model_path=TOY / "target", drafter="none", device="cpu")


@pytest.mark.parametrize(("row", "name"), ROWS, ids=range(len(ROWS)))
def test_a_question_is_refused_and_a_conversation_is_skipped(row, name):
    file = write_lines("d.jsonl", [PAIR, row])
    with pytest.raises(EagleError, match=f"d.jsonl, line 2: .*{name}"):
        questions_in(file)
    skipped = Skipped()
    assert len(list(read_conversations(str(file), skipped))) == 1
    assert name in skipped.rows[0]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_a_tables_rows_without_an_image_are_used(toy, suffix):
    rows = [{"prompt": "t1", "completion": "t2", "images": images} for images in ([], None, ["a"])]
    name = f"d.{suffix}"
    if suffix == "jsonl":
        write_lines(name, rows)
    else:
        getattr(pd.DataFrame(rows), f"to_{suffix}")(name)
    data = data_of(toy, name)
    assert len(data.corpus) == 2
    (skipped,) = data.skipped.rows
    assert READS_NO_IMAGES in skipped


def test_words_about_images_are_only_text():
    row = {"prompt": "What is <image> in SVG?", "type": "image", "image_id": 7, "video": None}
    assert questions_in(write_lines("q.jsonl", [row]))[0].turns == [row["prompt"]]


@pytest.mark.parametrize(
    "command",
    [
        ["eval", "--drafter", "none", "--question-file"],
        ["train", "--output-dir", "head", "--data"],
        ["check", "--data"],
        ["distill", "-o", "out.jsonl", "--prompts"],
    ],
    ids=lambda command: command[0],
)
def test_each_command_refuses_llavas_layout(command, capsys):
    picture(0).save("cat.png")
    file = write_lines("d.jsonl", [{"image": "cat.png", "conversations": LLAVA}])
    assert eagle(*command, file, *TOY_TARGET) == 2
    assert READS_NO_IMAGES in capsys.readouterr().err


def test_the_python_api_refuses_them(model):
    for message, name in MESSAGES + [(each, READS_NO_IMAGES) for each in MESSAGES_WITH_IMAGES]:
        with pytest.raises(EagleError, match=name):
            model.generate([[message]])
        with pytest.raises(EagleError, match=name):
            model.stream([message])
    with pytest.raises(EagleError, match=r"cat\.png is an image"):
        model.generate([Path("cat.png")])
    with pytest.raises(EagleError, match=r"a prompt must be .*multi_modal_data"):
        model.generate([{"prompt": "t1", "multi_modal_data": {"image": torch.ones(3, 2, 2)}}])
    with pytest.raises(EagleError, match="images"):
        model.generate(["t1"], images=["cat.png"])
    assert model.encode([{"role": "user", "content": [TEXT], "images": []}]) == model.encode("t1")


def test_ea_model_refuses_pixels(model):
    with pytest.raises(EagleError, match="pixel_values"):
        EaModel(model).eagenerate(torch.tensor([[1, 2]]), pixel_values=torch.ones(1, 3, 2, 2))


def test_the_server_refuses_them(serve):  # noqa: F811
    http = serve().http
    bodies = [({"messages": [message]}, name) for message, name in MESSAGES]
    bodies += [({"messages": [message]}, READS_NO_IMAGES) for message in MESSAGES_WITH_IMAGES]
    bodies.append((conversation("t1") | {"images": ["AAAA"]}, "images is not supported"))
    for body, name in bodies:
        reply = http.post("/v1/chat/completions", json=body)
        assert reply.status_code == 400
        assert name in reply.json()["error"]["message"]


def test_dollys_context_and_a_system_prompt_in_parts_reach_the_model(caplog):
    row = {"instruction": "t1", "context": "t2", "response": "t3", "system": [TEXT]}
    (question,) = questions_in(write_lines("q.jsonl", [row]))
    assert [message["content"] for message in question.script.messages] == ["t1", "t1\n\nt2"]
    assert not caplog.text


def test_a_field_that_may_belong_to_the_question_is_named_once(caplog):
    questions_in(write_lines("q.jsonl", [{"prompt": "t1", "choices": ["a", "b"]}] * 3))
    assert caplog.text.count("the field `choices` is not given to the model") == 1
