"""A real vision-language model, on real photographs."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

from eagle.conversations.images import data_url
from eagle.core.records import Request
from eagle.options import SamplingParams
from tests import support
from tests.images.test_reading import file_of, turned_file
from tests.images.test_serving import about, ask
from tests.images.vision_models import answering, asking, transformers_ids, transformers_inputs

pytestmark = [pytest.mark.pretrained, pytest.mark.needs("skimage")]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
COUNT = 24
QUESTION = "Describe this image in detail."


def photograph(name):
    import skimage.data

    return Image.fromarray(getattr(skimage.data, name)())


def load(options):
    return support.load_models(SMOLVLM, processor_kwargs=json.dumps(options))


@pytest.fixture(scope="module")
def reference():
    """reference(messages, **options) gives the ids of transformers' processor and `generate`."""
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)

    def ids(messages, **options):
        return transformers_ids(model, transformers_inputs(processor, messages, **options), COUNT)

    return ids


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["cat"], ONE_TILE),
        pytest.param(["cat", "coffee"], ONE_TILE, marks=pytest.mark.slow),
        pytest.param(["cat"], {}, marks=pytest.mark.slow),  # This makes thirteen tiles.
        pytest.param(["cat", "coffee"], {"size": {"longest_edge": 700}}, marks=pytest.mark.slow),
    ],
    ids=["one image", "two images", "one split image", "two split images"],
)
def test_speculation_gives_transformers_ids_on_two_turns(reference, names, options):
    models = load(options)
    chat = models.target.chat
    engine = support.make_method(models, None, {"drafter": "lookup", "nodes": 8}).new_engine()
    messages = [asking(QUESTION, *map(photograph, names))]
    accepted = 0
    for turn in range(2):
        (answer,) = engine.generate([Request.of(chat.prompt(messages), SamplingParams(COUNT))])
        assert answer.tokens == reference(messages, **options)
        assert (answer.encoder_time == 0) == (turn == 1)
        accepted += sum(each.accepted for each in answer.rounds)
        messages += [answering(chat.decode(answer.tokens).strip()), asking("Say that again.")]
    assert accepted


@pytest.mark.slow
def test_a_photograph_gives_one_answer_however_it_is_saved_or_sent(reference, serve):
    cat = photograph("cat")
    expected = reference([asking(QUESTION, cat)], **ONE_TILE)
    assert expected != reference([asking(QUESTION, cat.rotate(90, expand=True))], **ONE_TILE)
    files = [file_of(cat), turned_file(cat, 6), file_of(cat.convert("RGBA"))]

    Path("set").mkdir()
    for number, file in enumerate(files):
        Path(f"set/{number}.png").write_bytes(file)
    rows = [{"image": f"{number}.png", "prompt": QUESTION} for number in range(3)]
    support.write_lines("set/files.jsonl", rows)
    column = [{"image": {"bytes": files[0], "path": "elsewhere.png"}, "prompt": QUESTION}]
    pd.DataFrame(column).to_parquet("set/hub.parquet")
    flags = ["--base-model-path", SMOLVLM, "--processor-kwargs", json.dumps(ONE_TILE)]
    flags += ["--question-file", "set", "--max-new-tokens", COUNT, "--answer-file", "a.jsonl"]
    assert support.eagle("eval", *flags, "--drafter", "lookup", "--device", "cpu") == 0
    turns = [line["choices"][0]["per_turn"][0] for line in support.read_lines("a.jsonl")]
    assert [turn["token_ids"] for turn in turns] == [expected] * 4

    server = serve(load(ONE_TILE), drafter="lookup", max_new_tokens=COUNT)
    assert ask(server, about(data_url(files[1]), QUESTION)).choices[0].token_ids == expected
