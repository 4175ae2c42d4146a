"""The commands for evaluation and training, on conversations with images."""

import io
import json
import shutil
from pathlib import Path

import draw_images
import pytest
import torch
from safetensors.torch import load_file

from eagle.models.tuned_decoder import TunedDecoder
from tests.images.vision_models import asking, picture, transformers_inputs
from tests.support import ROOT, eagle, read_lines, refusal, write_lines
from tests.train.test_deepspeed import ZERO2, launch

pytestmark = pytest.mark.needs("trl")
CHAIN = ["--tree", "chain", "--levels", 3]
HEADS = {
    "eagle1": ["--head", "eagle1"],
    "eagle3": ["--head", "eagle3", "--taps", 1, 2, 3],
    "dflash": ["--head", "dflash", "--taps", 1, 2, "--block-size", 3],
}
ASKED = ["--question-file", "set/q.jsonl", "--max-new-tokens", 10]
TRAINING = ["--data", "data.jsonl", "--max-steps", 2, "--eval-tokens", 4, "--held-out", 0.2]
TRAINING += ["--optimizer", "adamw", "--feature-dtype", "float32", "--save-dtype", "float32"]


@pytest.fixture(autouse=True)
def _images():
    """Five questions that differ only in their image, one with two images and one with none."""
    Path("set").mkdir()
    for number in range(5):
        picture(number).save(f"set/{number}.png")
    rows = [{"image": f"{n}.png", "turns": ["What?", "Why?"]} for n in range(5)]
    rows += [{"images": ["0.png", "1.png"], "turns": ["Which?"]}, {"turns": ["Hello."]}]
    write_lines("set/q.jsonl", rows)


@pytest.fixture
def model(vision):
    return vision("qwen3_vl")


@pytest.fixture
def target(model):
    return ["--base-model-path", model.folder, "--device", "cpu"]


@pytest.fixture
def encoded(monkeypatch):
    """The digest of each image that the vision encoder is run on."""
    digests = []
    encode = TunedDecoder.encode_image

    def counted(self, image):
        digests.append(image.digest)
        return encode(self, image)

    monkeypatch.setattr(TunedDecoder, "encode_image", counted)
    return digests


@pytest.fixture
def evaluate(model, target):
    def run(*flags):
        drafting = ["--ea-model-path", model.head, *CHAIN]
        return eagle("eval", *target, *drafting, *ASKED, "--answer-file", "out/a.jsonl", *flags)

    return run


@pytest.fixture
def distilled(target):
    flags = ["--prompts", "set/q.jsonl", "--max-new-tokens", 12, "--feature-dtype", "float32"]
    assert eagle("distill", *target, *flags, "--feature-dir", "features", "-o", "data.jsonl") == 0


def turns_in(path):
    return [turn for line in read_lines(path) for turn in line["choices"][0]["per_turn"]]


def assert_same_weights(first, second):
    weights = [load_file(f"{folder}/model.safetensors") for folder in (first, second)]
    torch.testing.assert_close(*weights, atol=2e-4, rtol=1e-3)


def test_generate_and_chat_attach_images(model, target, monkeypatch, capsys):
    flags = [*target, "--drafter", "lookup", "--max-new-tokens", 8]
    assert eagle("generate", "What?", "--image", "set/0.png", "--image", "set/1.png", *flags) == 0
    generated = capsys.readouterr().out
    assert eagle("generate", "What?", "--image", "set/1.png", "--image", "set/0.png", *flags) == 0
    assert capsys.readouterr().out != generated

    typed = "/image gone.png\n/image set/0.png\n/image 'set/1.png'\nWhat?"
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert eagle("chat", *flags) == 0
    printed = capsys.readouterr()
    assert printed.out == generated
    assert "gone.png: no such file" in printed.err


def test_a_run_logs_the_encoder_and_works_after_its_folder_moves(model, evaluate, monkeypatch):
    assert evaluate("--paired") == 0
    turns = turns_in("out/a.jsonl")
    assert turns[0]["token_ids"] == model.greedy([asking("What?", picture(0))], 10)
    assert [turn["encoder_time"] > 0 for turn in turns] == [True, False] * 5 + [True, False]
    assert str(Path.cwd()) not in json.dumps(
        [line.get("script") for line in read_lines("out/a.jsonl")]
    )

    Path("moved").mkdir()
    for name in ("out", "set"):
        shutil.move(name, "moved")
    monkeypatch.chdir("moved")
    assert evaluate("--paired") == 0  # This finds the run complete.
    assert eagle("equal", "out/a.jsonl", "out/a-baseline.jsonl") == 0
    assert eagle("report", "out/a.jsonl") == 0
    assert Path("report.html").read_text().count('<img class="asked" src="data:image/jpeg') == 7


def test_a_changed_image_is_never_taken_for_the_old_one(evaluate, capsys):
    assert evaluate() == 0
    picture(9).save("set/2.png")
    assert evaluate() == 2
    assert "different text or image for question 3" in capsys.readouterr().err
    replaying = ["replay", "out/a.jsonl", "--drafter", "lookup", *CHAIN, "--answer-file", "r.jsonl"]
    assert "2.png has changed" in refusal(capsys, *replaying)

    assert eagle("report", "out/a.jsonl") == 0
    page = Path("report.html").read_text()
    assert "2.png has changed" in page
    assert page.count('<img class="asked"') == 6


def test_a_bad_image_stops_a_run_before_any_answer(evaluate, encoded, capsys):
    Path("set/4.png").write_bytes(Path("set/4.png").read_bytes()[:200])
    assert evaluate() == 2
    assert "4.png is damaged" in capsys.readouterr().err
    assert not encoded


def test_a_replay_gives_the_live_rounds_and_the_other_tools_run(model, target, distilled, capsys):
    training = [*TRAINING, "--max-steps", 40, "--lr", 0.01, "--head-images", "skip"]
    assert eagle("train", *target, *training, "--eval-prompts", 0, "--output-dir", "head") == 0
    drafting = ["--ea-model-path", "head", "--levels", 3, "--nodes", 20]
    assert eagle("eval", *target, *drafting, *ASKED, "--answer-file", "a.jsonl") == 0
    assert eagle("replay", "a.jsonl", *drafting, "--answer-file", "r.jsonl") == 0
    live, replayed = (
        [turn["rounds"]["accepted"] for turn in turns_in(name)] for name in ("a.jsonl", "r.jsonl")
    )
    assert replayed == live
    assert sum(map(sum, live)) > 0

    assert eagle("oracle", "a.jsonl", "--ea-model-path", "head") == 0
    assert eagle("tune", "a.jsonl", "--ea-model-path", "head", "--nodes", 4, "-o", "t.json") == 0
    assert eagle("doctor", *target, "--ea-model-path", "head", *ASKED) == 0


def test_answers_about_images_are_scored(target):
    write_lines("set/q.jsonl", [{"image": "0.png", "question": "How many?", "answer": "35"}])
    assert eagle("eval", *target, *ASKED, "--drafter", "none", "--answer-file", "a.jsonl") == 0
    assert read_lines("a.jsonl")[0]["reference"] == "35"
    assert eagle("score", "a.jsonl") == 0


def test_stats_names_the_encoder_when_it_takes_the_time(model, target, capsys):
    flags = [*ASKED, "--question-begin", 6, "--drafter-path", model.folder, *CHAIN, "--paired"]
    assert eagle("eval", *target, *flags, "--answer-file", "out/a.jsonl") == 0
    # Decoding gains much, but the encoder takes far longer than either run's decoding.
    for name, added_seconds in (("out/a.jsonl", 100), ("out/a-baseline.jsonl", 110)):
        lines = read_lines(name)
        for choice in (line["choices"][0] for line in lines):
            choice["wall_time"] = [seconds + added_seconds for seconds in choice["wall_time"]]
            for turn in choice["per_turn"]:
                turn["prefill_time"] += 100
                turn["encoder_time"] += 100
        write_lines(name, lines)
    capsys.readouterr()
    assert eagle("stats", "out/a.jsonl") == 0
    assert "main cost is the target's encoder" in " ".join(capsys.readouterr().out.split())


def test_transformers_own_generate_gets_the_images(model, evaluate):
    from eagle.evaluation.peers.hf_generate import hf_generate
    from tests.support import make_method

    messages = [asking("Which?", picture(0), picture(1, (64, 130)))]
    method = make_method(model.models, None, max_new_tokens=8)
    tokens, _ = hf_generate(model.reference, method, method.request(model.prompt(messages)))
    assert tokens == model.greedy(messages, 8)
    assert transformers_inputs(model.processor, messages)["image_grid_thw"].shape == (2, 3)


def test_distilling_encodes_each_image_once_and_training_none(target, encoded, distilled):
    assert len(set(encoded)) == 5
    assert len(encoded) <= 7  # The second image of the pair follows another text.
    assert len({json.dumps(line["decoded"]) for line in read_lines("data.jsonl")}) == 7
    assert read_lines("data.jsonl")[0]["messages"][0]["content"][0]["image"] == "set/0.png"

    encoded.clear()
    flags = [*TRAINING, "--feature-dir", "features", "--eval-text", "stored"]
    assert eagle("train", *target, *flags, "--output-dir", "head") == 0
    assert len(set(encoded)) <= 1  # The check before the first step runs one conversation.


@pytest.mark.parametrize("images", ["keep", "skip"])
@pytest.mark.parametrize("head", HEADS)
def test_cached_and_online_features_train_the_same_head(target, distilled, head, images):
    flags = [*target, *TRAINING, *HEADS[head], "--head-images", images, "--batch-tokens", 200]
    assert eagle("train", *flags, "--feature-dir", "features", "--output-dir", "cached") == 0
    assert eagle("train", *flags, "--features", "online", "--output-dir", "online") == 0
    assert_same_weights("cached", "online")
    assert json.loads(Path("cached/config.json").read_text())["eagle_tree"]["images"] == images


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3"])
def test_the_checks_pass(vision, name, capsys):
    target = ["--base-model-path", vision(name).folder, "--device", "cpu"]
    flags = ["--prompts", "set/q.jsonl", "--max-new-tokens", 12, "-o", "data.jsonl"]
    assert eagle("distill", *target, *flags) == 0
    checked = ["check", *target, "--data", "data.jsonl", *HEADS["eagle3"]]
    assert eagle(*checked) == 0
    assert eagle(*checked, "--head-images", "skip") == 0
    assert eagle(*checked, "--plan") == 0


def test_other_processor_options_than_the_datas_are_noticed(target, distilled, capsys):
    options = '{"size": {"shortest_edge": 1024, "longest_edge": 2048}}'
    eagle("check", *target, "--data", "data.jsonl", "--processor-kwargs", options)
    printed = capsys.readouterr()
    assert "distilled with --processor-kwargs '{}'" in " ".join((printed.out + printed.err).split())


def test_a_question_and_its_answer_are_trained_on(target):
    write_lines("set/vqa.jsonl", [{"image": "0.png", "question": "What?", "answer": "Blocks."}])
    assert eagle("check", *target, "--data", "set/vqa.jsonl") == 0


def test_a_row_whose_image_is_gone_is_skipped_and_named(target, distilled):
    Path("set/3.png").unlink()
    assert eagle("train", *target, *TRAINING, "--output-dir", "head") == 0
    assert "3.png: no such file" in Path("head/training/skipped.txt").read_text()


@pytest.mark.parametrize(
    ("images", "engine", "words"),
    [
        ("keep", "vllm", "as its training did"),
        ("keep", "sglang", "feeds it the image's embeddings"),
        ("skip", "vllm", "was trained to skip images"),
    ],
)
def test_an_export_says_how_the_engine_feeds_images(
    target, distilled, capsys, images, engine, words
):
    flags = [*TRAINING, *HEADS["eagle3"], "--head-images", images, "--output-dir", "head"]
    assert eagle("train", *target, *flags) == 0
    capsys.readouterr()
    assert eagle("export", "head", "--to", engine, "--output-dir", "exported") == 0
    assert words in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
@pytest.mark.needs("deepspeed")
def test_two_deepspeed_ranks_train_the_head_that_one_process_does(target, distilled):
    flags = [*target, *TRAINING, "--head-images", "skip", "--features", "online"]
    assert eagle("train", *flags, "--batch-size", 4, "--output-dir", "one") == 0
    flags += ["--batch-size", 2, "--deepspeed_config", ZERO2, "--output-dir", "two"]
    launch(Path.cwd(), ROOT / "train/main_deepspeed.py", *flags)
    assert_same_weights("one", "two")


@pytest.mark.needs("skimage")
def test_the_drawing_script_follows_its_seed_and_overwrites_nothing():
    def draw(folder, seed):
        flags = ["-o", folder, "--count", "4", "--seed", seed, "--photographs", "cat"]
        assert draw_images.main(flags) == 0
        return [path.read_bytes() for path in sorted(Path(folder).glob("*.png"))]

    first = draw("first", "1")
    assert len(first) == 4
    assert draw("again", "1") == first
    assert not set(draw("other", "2")) & set(first)
    assert draw_images.main(["-o", "set"]) == 2
