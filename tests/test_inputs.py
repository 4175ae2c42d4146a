"""Nothing that a user gives is dropped, and nothing is mistaken for input."""

import json
import re
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import eagle as package
from eagle import EagleError, SamplingParams
from eagle.conversations.audio import read_audio
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.train.data.reading import TrainingData
from eagle.train.options import DataOptions, Hyperparameters
from tests.support import TOY, TOY_TARGET, conversation, eagle, refusal, words, write_lines

PAIR = conversation("t1 t2", "t3 t4")


def questions_in(name):
    return read_questions(QuestionOptions(question_file=Path(name)))


def data_of(toy, name, **settings):
    return TrainingData(DataOptions(str(name)), Hyperparameters(**settings), toy.target, 0)


@pytest.mark.parametrize(
    ("texts", "share"),
    [([words(range(4)), words(range(96))], 84 / 96), (["t1", words(range(15))] * 8, 105 / 120)],
    ids=["one long answer", "many turns"],
)
def test_the_share_that_is_cut_is_stated_and_most_of_it_stops_the_run(toy, capsys, texts, share):
    data = write_lines("d.jsonl", [conversation(*texts)])
    assert data_of(toy, data, max_length=16).cut_share == pytest.approx(share)
    Path("recipe.toml").write_text("max-length = 16")
    flags = [*TOY_TARGET, "--data", data, "--recipe", "recipe.toml"]
    for command in (["check"], ["train", "--output-dir", "head"]):
        assert f"cuts {share:.1%} of the answers' tokens; raise" in refusal(
            capsys, *command, *flags
        )
    assert eagle("check", *flags, "--max-length", 16) == 0
    assert f"cuts {share:.1%}" in capsys.readouterr().err


def test_a_row_whose_answer_starts_too_late_counts_as_cut(toy):
    data = write_lines("d.jsonl", [PAIR, conversation(words(range(20)), words(range(6)))])
    assert data_of(toy, data, max_length=16).cut_share == 6 / 8


@given(
    st.lists(st.text("ab '\"\\\n,[]猫", min_size=1).filter(str.strip), min_size=1, max_size=3),
    st.sampled_from([list, np.array, lambda turns: np.array(turns, object), json.dumps]),
    st.sampled_from(["turns", "prompt", "messages"]),
)
def test_a_list_in_a_cell_reads_whole_however_it_was_written(turns, form, column):
    cell = [{"role": "user", "content": each} for each in turns] if column == "messages" else turns
    pd.DataFrame({column: [form(cell)]}).to_csv("q.csv")
    assert questions_in("q.csv")[0].turns == turns


def test_a_list_that_is_cut_short_is_refused_but_a_prompt_in_brackets_stays_text():
    pd.DataFrame({"turns": [np.array(["a"] * 2000)]}).to_csv("q.csv")
    with pytest.raises(EagleError, match="line 2: turns: it holds a list that is cut short"):
        questions_in("q.csv")
    prompts = ["[1, 2]", "['a'] and ['b']", "[INST] hi [/INST]"]
    pd.DataFrame({"prompt": prompts}).to_csv("q.csv")
    assert [each.turns[0] for each in questions_in("q.csv")] == prompts


def test_speed_benchs_placeholders_are_never_answered(capsys):
    turn = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE USING SPECDEC_BENCH"
    file = write_lines("q.jsonl", [{"turns": ["t1", turn]}])
    flags = [*TOY_TARGET, "--drafter", "none", "--question-file", file]
    assert "line 1: it is a placeholder" in refusal(capsys, "eval", *flags)
    assert "placeholder" in refusal(
        capsys, "distill", *TOY_TARGET, "--prompts", file, "-o", "d.jsonl"
    )


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [1, 2, 3, 4], "loss_mask": [0, 0, 1, 1]},
        {"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 4]},
        {"instruction": "t1", "input": "t2", "output": "t3 t4"},
        {"prompt": "t1 t2", "completion": "t3 t4"},
        {"prompt": PAIR["messages"][:1], "completion": PAIR["messages"][1:]},
        {"messages": json.dumps(PAIR["messages"])},
    ],
    ids=lambda row: "+".join(row),
)
def test_the_usual_forms_of_a_row_train_alike(toy, row, suffix):
    table, name = pd.DataFrame([row]), f"d.{suffix}"
    write_lines(name, [row]) if suffix == "jsonl" else getattr(table, f"to_{suffix}")(name)
    (sample,) = data_of(toy, name).corpus
    assert (sample.tokens.tolist(), sample.answered.tolist()) == ([1, 2, 3, 4], [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 96], "loss_mask": [0, 1]}, "vocabulary of 96"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "a 0 or a 1 for each"),
        ({"input_ids": [1, 2]}, "needs a loss_mask"),
    ],
)
def test_bad_tokens_are_skipped_with_their_cause(toy, row, cause):
    assert cause in data_of(toy, write_lines("d.jsonl", [PAIR, row])).skipped.rows[0]


def test_a_variable_rate_mp3_without_a_length_header_is_read_to_its_end():
    """It begins with noise, so a length that is guessed from the first frame is far too short."""
    sound = np.zeros(4 * 16000, np.float32)
    sound[:8000] = np.random.default_rng(0).uniform(-0.9, 0.9, 8000)
    sound[-4000:] = np.sin(np.arange(4000) / 5) / 2
    soundfile.write("whole.mp3", sound, 16000, bitrate_mode="VARIABLE", compression_level=0)
    with av.open("whole.mp3") as whole:  # The demuxer leaves out the frame that holds the header.
        Path("a.mp3").write_bytes(b"".join(map(bytes, whole.demux(audio=0))))
    assert soundfile.info("a.mp3").duration < 3.5
    samples = read_audio(Path("a.mp3"), 16000, 30)
    assert len(samples) >= len(sound)
    assert abs(samples[-4000:]).max() > 0.4


def test_opposite_channels_do_not_cancel():
    wave = np.sin(np.arange(8000, dtype=np.float32) / 5) / 2
    soundfile.write("a.wav", np.stack([wave, -wave], 1), 16000, "FLOAT")
    assert read_audio(Path("a.wav"), 16000, 30) == pytest.approx(wave, abs=1e-4)


def test_a_playlist_is_not_followed():
    soundfile.write("a.wav", np.ones(800), 16000)
    Path("list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(EagleError, match="is not WAV"):
        read_audio(Path("list.wav"), 16000, 30)


def test_numpys_numbers_sample_as_pythons_do():
    model = package.load(base_model_path=TOY / "target", drafter="none", device="cpu")
    engine, plain = (
        model.engine(),
        SamplingParams(8, 1.0, sample_top_k=2, seed=3, stop_token_ids=[5]),
    )
    other = SamplingParams(np.int32(8), np.float32(1), 1, 2.0, np.int64(3), None, np.array([5]))
    assert repr(other) == repr(plain)
    for sampling in (plain, other):
        engine.add_request([9, 88], sampling)
    first, second = engine.step()
    while engine.has_unfinished_requests:
        engine.step()
    assert first.tokens == second.tokens


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_new_tokens", each) for each in (None, 2.5, "8", float("inf"), True)],
        *[("seed", "7"), ("sample_top_k", float("nan")), ("temperature", "hot"), ("top_p", None)],
        *[("stop", [1]), ("stop", 5), ("stop_token_ids", 5), ("suppress_token_ids", ["a"])],
    ],
)
def test_sampling_of_the_wrong_type_is_refused_when_it_is_made(name, value):
    with pytest.raises(EagleError, match=re.escape(f"--{name.replace('_', '-')} cannot be")):
        SamplingParams(**{name: value})
