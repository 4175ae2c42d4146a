"""--adapt: a head that learns from its traffic, and is used only when that is proven."""

import gc
import json
import os
import random
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import eagle as package
from eagle import SamplingParams
from eagle.backends.cpu.hardware import CpuHardware
from eagle.core.records import Request
from eagle.core.threads import Cores
from eagle.evaluation import plots, stats, tables
from eagle.heads.storage import StoredHead
from eagle.train.adapting import learner
from eagle.train.adapting.student import Student
from tests import support
from tests.support import TOY, TOY_TARGET, eagle, refusal

CHAIN = {"tree": "chain", "levels": 3}
HANG_SECONDS = 600  # Only a test that has already failed waits this long.


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """A tiny head takes a high rate."""
    for name in ("_LEARNING_RATE_OF_TRAINED_HEAD", "_LEARNING_RATE_OF_NEW_HEAD"):
        monkeypatch.setattr(f"eagle.train.adapting.student.{name}", 0.03)
    monkeypatch.setattr(CpuHardware, "has_native_bfloat16", lambda self: False)


def load(**options):
    return package.load(base_model_path=TOY / "target", device="cpu", max_new_tokens=32, **options)


def traffic(count, seed=0):
    generator = random.Random(seed)
    return [[generator.choice([9, 55]), 88, generator.randrange(4, 12)] for _ in range(count)]


def versions(answers):
    return [[each.version for each in answer.rounds] for answer in answers]


def tau_of(folder, prompts, **options):
    return load().generate(prompts, ea_model_path=folder, batch_size=8, **CHAIN, **options).tau


@pytest.mark.parametrize(
    "options",
    [{"ea_model_path": TOY / "eagle3", **CHAIN}, {"temperature": 0.3}],
    ids=["head", "nothing"],
)
def test_the_output_is_plain_decodings_across_swaps_within_answers(options):
    model, prompts = load(adapt="head", **options), traffic(72)
    engine = model.engine(batch_size=5)
    sampling = [
        SamplingParams(20 + n % 13, options.get("temperature", 0), seed=n) for n in range(72)
    ]
    answers = engine.generate(list(map(Request, prompts, sampling)))
    plain = model.engine(drafter="none").generate(list(map(Request, prompts, sampling)))
    assert [each.tokens for each in answers] == [each.tokens for each in plain]
    assert any(len(set(each)) > 1 for each in versions(answers))
    sources = [{s for r in answer.rounds for s in r.sources} for answer in answers]
    assert ("eagle" in set().union(*sources[:8])) == ("ea_model_path" in options)
    assert "eagle" in set().union(*sources[-8:])


@pytest.mark.parametrize("is_planted", [False, True])
def test_an_update_reaches_the_drafter_also_in_the_middle_of_an_answer(monkeypatch, is_planted):
    """After a swap, every round is the one that the folder's head has by itself."""
    model = load(adapt="head", ea_model_path=TOY / "eagle3", **CHAIN)
    engine, long = model.engine(), Request([9, 88, 8], SamplingParams(60))
    if is_planted:
        first = engine.speculation.drafters["eagle"]
        monkeypatch.setattr(learner, "load_head", lambda *arguments: first)
    running = engine.submit(long)
    engine.step(), engine.step()
    model.generate(traffic(48), batch_size=8)
    while engine.has_unfinished_requests:
        engine.step()
    assert 0 == running.rounds[0].version < running.rounds[1].version
    rest = long.prompt + running.tokens[: running.rounds[0].accept_length]
    limit = 60 - running.rounds[0].accept_length
    (alone,) = load().generate([rest], ea_model_path="head", max_new_tokens=limit, **CHAIN)
    is_same = [r.accepted for r in running.rounds[1:]] == [r.accepted for r in alone.rounds]
    assert is_same != is_planted
    assert tau_of("head", traffic(16, 1)) > 1.1 * tau_of(TOY / "eagle3", traffic(16, 1))


@pytest.mark.parametrize("damage", [torch.randn_like, lambda weight: weight * torch.nan])
def test_a_planted_update_that_is_worse_is_rejected(monkeypatch, damage):
    files = Student.files
    monkeypatch.setattr(
        Student,
        "files",
        lambda own: (made := files(own))._replace(
            weights={k: damage(v) for k, v in made.weights.items()}
        ),
    )
    answers = load(adapt="head", ea_model_path=TOY / "eagle1", **CHAIN).generate(
        traffic(32), batch_size=8
    )
    assert {version for each in versions(answers) for version in each} == {0}
    assert (
        Path("head/model.safetensors").read_bytes()
        == Path("head/start/model.safetensors").read_bytes()
    )


def test_a_head_that_the_traffic_has_left_behind_gives_way_to_its_start(monkeypatch):
    model = load(adapt="head", ea_model_path=TOY / "eagle1", **CHAIN)
    assert versions(model.generate([[5, 5]] * 64, batch_size=8))[-1][-1] > 0
    monkeypatch.setattr(Student, "train", lambda *arguments: None)
    others = [[n, 95 - n, 3 * n % 96] for n in range(10, 90, 5)]
    assert tau_of("head", others) < tau_of(TOY / "eagle1", others)
    model.generate(others[:8], batch_size=8)
    assert {*versions(model.generate(others[8:9]))[0]} == {0}
    assert tau_of("head", others) == tau_of(TOY / "eagle1", others)


def test_eval_records_versions_and_times_and_a_restart_goes_on(capsys):
    asked = [{"turns": [support.words(each)]} for each in traffic(56)]
    flags = [
        *TOY_TARGET,
        "--question-file",
        support.write_lines("q.jsonl", asked),
        "--adapt",
        "head",
    ]
    flags += ["--max-new-tokens", 24, "--nodes", 4, "--answer-file", "a.jsonl", "--trace-trees"]
    assert eagle("eval", *flags, "--ea-model-path", TOY / "eagle3", "--question-end", 40) == 0
    assert "a.jsonl (learning)" in capsys.readouterr().out
    version = json.loads(Path("head/config.json").read_text())["eagle_tree"]["adapted"]["version"]
    assert "another head" in refusal(capsys, "eval", *flags, "--ea-model-path", TOY / "eagle1")
    assert eagle("eval", *flags) == eagle("report", "a.jsonl") == 0
    rounds, run = tables.rounds("a.jsonl"), stats("a.jsonl")
    assert (
        rounds.groupby("question_id")["version"].first()[[1, 41]].tolist() == [0, version] != [0, 0]
    )
    assert run["over_time"][-1]["tau"] > run["over_time"][0]["tau"]
    assert run["learning_time"] > 0
    assert plots.over_time(run).legends
    assert 'alt="Tau over time"' in Path("report.html").read_text()
    assert Path("head").stat().st_mode & 0o077 == 0
    assert eagle("export", "head", "--to", "vllm", "-o", "out", *TOY_TARGET[:2]) == 0


@pytest.mark.parametrize("survived", range(7))
def test_the_folder_loads_after_a_kill_at_any_rename(survived):
    rename, calls = Path.replace, iter(range(survived))

    def dying(path, other):
        if "head" in str(other) and next(calls, None) is None:
            raise KeyboardInterrupt
        return rename(path, other)

    with mock.patch.object(Path, "replace", dying), pytest.raises(KeyboardInterrupt):
        load(adapt="head", ea_model_path=TOY / "eagle3", **CHAIN).generate(
            traffic(48), batch_size=8
        )
    assert not Path("head").exists() or StoredHead("head", None)
    assert load(adapt="head", ea_model_path=TOY / "eagle3", **CHAIN).generate(traffic(1)).tau > 1


def test_no_folder_of_anyone_else_is_overwritten(questions, capsys):
    flags = ["eval", *support.TOY_FLAGS, *questions]
    assert "would overwrite" in refusal(
        capsys, *flags, "--adapt", shutil.copytree(TOY / "eagle1", "old")
    )
    assert "new folder" in refusal(capsys, *flags, "--adapt", "questions.jsonl")
    held = load(adapt="head")
    assert "another run" in refusal(capsys, *flags, "--adapt", "head")
    assert held.generate([[5]])


def idle_learner():
    model = load(adapt="head", ea_model_path=TOY / "eagle3", **CHAIN)
    return support.replace(model.engine(), learns="while_idle")


def test_an_idle_engine_learns_and_a_request_pauses_that_at_the_next_operator(monkeypatch):
    engine = idle_learner()
    began = threading.Event()
    arrived = threading.Event()
    has_stopped = threading.Event()  # The learner waits at the gate, or has run past it.
    went_on = threading.Event()
    gate = engine.teaching._gate.is_open
    wait_at_the_gate = gate.wait

    def noting_the_wait():
        if not gate.is_set():
            has_stopped.set()
        wait_at_the_gate()

    def train(*arguments):
        began.set()
        arrived.wait()
        torch.zeros(1)
        went_on.set()
        has_stopped.set()

    monkeypatch.setattr(gate, "wait", noting_the_wait)
    monkeypatch.setattr(Student, "train", train)
    engine.generate([Request(prompt, SamplingParams(8)) for prompt in traffic(8)])
    assert began.wait(HANG_SECONDS)
    engine.add_request([5], SamplingParams(40))
    arrived.set()
    assert has_stopped.wait(HANG_SECONDS)
    for _ in range(4):
        engine.step()
    assert not went_on.is_set()
    while engine.has_unfinished_requests:
        engine.step()
    engine.teaching.wait()
    assert went_on.is_set()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives each thread a priority")
def test_beside_busy_processes_the_learner_keeps_its_priority_and_takes_one_core(monkeypatch):
    def priority():
        return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())

    seen = []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(Cores, "_count_free_cores", lambda cores, most: 1)  # No core is free.
    monkeypatch.setattr(
        Student, "train", lambda *arguments: seen.append((priority(), torch.get_num_threads()))
    )
    engine = idle_learner()
    torch.set_num_threads(2)
    engine.generate([Request(prompt, SamplingParams(8)) for prompt in traffic(8)])
    engine.teaching.wait()
    assert seen == [(priority(), 1)]


@pytest.mark.slow
def test_memory_is_flat_once_the_buffers_are_full():
    sizes = {"adapt_tokens": 256, "memory_tokens": 128, "drafter": "eagle+lookup+memory"}
    engine = load(adapt="head", ea_model_path=TOY / "eagle3", **sizes).engine(batch_size=16)

    def held_after(count, seed):
        for start in range(0, count, 16):
            requests = [
                Request(p, SamplingParams(12, 1.0, seed=seed + start + n))
                for n, p in enumerate(traffic(16))
            ]
            engine.generate(requests)
        gc.collect()
        found = gc.get_objects()
        return len(found), sum(
            each.nbytes for each in found if type(each) is torch.Tensor and not each.is_meta
        )

    full, later = held_after(64, 0), held_after(640, 1000)
    assert later[0] < full[0] + 3000
    assert later[1] < full[1] + 200_000


def toy_policy():
    return AutoModelForCausalLM.from_pretrained(TOY / "target")


def test_a_head_goes_on_learning_across_updates_and_its_folder_accepts_the_later_weights():
    """The start head is useless, so any version that has learnt is proven better."""
    support.random_head("start", support.opened(TOY / "target").shape)
    model = load(adapt="head", ea_model_path="start", **CHAIN)
    policy = toy_policy()
    for step in range(8):
        with torch.no_grad():
            policy.model.norm.weight.mul_(1.01)
        model.update_weights(policy)
        answers = model.generate(traffic(8, seed=step), batch_size=8)
    assert min(min(each) for each in versions(answers)) > 0
    assert [answer.token_ids for answer in answers] == [
        answer.token_ids for answer in model.generate(traffic(8, seed=7), drafter="none")
    ]

    del model
    with torch.no_grad():
        policy.model.norm.weight.mul_(1.01)
    policy.save_pretrained("later")
    later = package.load(base_model_path="later", adapt="head", max_new_tokens=8, **CHAIN)
    assert min(versions(later.generate(traffic(1)))[0]) > 0


def test_learning_keeps_to_its_share_of_the_time(monkeypatch):
    """On this clock an answer takes 1 second, and an update takes 10."""
    now = [0.0]
    monkeypatch.setattr(learner, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    updates = []

    def update(head):
        updates.append(len(head.traffic.take_unseen()))
        now[0] += 10

    monkeypatch.setattr(learner.AdaptingHead, "_test_and_train", update)
    model = load(adapt="head", ea_model_path=TOY / "eagle1", adapt_share=0.2, **CHAIN)
    for prompt in traffic(150):
        now[0] += 1
        model.generate([prompt], max_new_tokens=5)
    assert 0.2 * now[0] - 10 <= 10 * len(updates) <= 0.2 * now[0] + 10
    assert len(updates) == 4
