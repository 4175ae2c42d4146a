"""With real TRL, an RL run is the same run with speculation and without it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import eagle
from eagle.evaluation import plots, stats
from eagle.rollouts import TrlRollouts
from tests import support

pytest.importorskip("trl")
from tests.rollouts import grpo

pytestmark = pytest.mark.filterwarnings("ignore:You are using `rollout_func`")


@pytest.fixture
def speculating(tiny):
    """The target drafts for itself as it was at first, so its drafts are accepted and go stale."""
    return {"drafter_path": str(tiny().folder), "tree": "chain", "levels": 3}


def assert_same_run(first, second):
    assert first.completions == second.completions
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)


def test_ten_steps_with_speculation_and_ten_without_are_the_same_run(tiny, speculating, capsys):
    folder = tiny().folder
    plain = grpo.train(folder, TrlRollouts(drafter="none", answer_file="plain.jsonl"))
    fast = grpo.train(folder, TrlRollouts(answer_file="fast.jsonl", **speculating))
    assert_same_run(plain, fast)

    # The run is worth comparing: the policy learns, each sample differs, and drafts are accepted.
    assert len(fast.completions) == 10
    assert fast.logs[-1]["reward"] > fast.logs[0]["reward"] + 0.1
    assert len({tuple(ids) for ids in fast.completions[0]}) == 8
    taus = [entry["rollouts/tau"] for entry in fast.logs]
    assert taus[0] > 3 > taus[-1] > 1
    assert {entry["rollouts/tau"] for entry in plain.logs} == {1}
    assert all(0 < log["rollouts/update_seconds"] < log["rollouts/seconds"] for log in fast.logs)

    # The file has each step's groups, and shows the drafter going stale.
    lines = support.read_lines("fast.jsonl")
    assert [line["step"] for line in lines] == sorted(list(range(10)) * 2)
    assert len({line["weights"] for line in lines}) == 10
    logged = [choice["per_turn"][0]["token_ids"] for line in lines for choice in line["choices"]]
    assert logged == [ids for step in fast.completions for ids in step]
    summary = stats("fast.jsonl")
    assert [step["tau"] for step in summary["per_step"]] == pytest.approx(taus)
    assert plots.by_step(summary).legends

    capsys.readouterr()
    assert support.eagle("stats", "fast.jsonl") == 0
    assert "By training step" in capsys.readouterr().out
    assert support.eagle("report", "fast.jsonl", "plain.jsonl", "--output", "report.html") == 0
    assert "Tau by training step" in Path("report.html").read_text()
    assert support.eagle("equal", "fast.jsonl", "plain.jsonl") == 0
    assert "RL run" in support.refusal(capsys, "replay", "fast.jsonl", "--answer-file", "new.jsonl")


def test_a_resumed_run_is_the_same_run_and_its_file_counts_each_step_once(tiny, speculating):
    changes = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    changes |= {"gradient_accumulation_steps": 2, "steps_per_generation": 1}

    def run(**more):
        rollouts = TrlRollouts(answer_file="run.jsonl", **speculating)
        return grpo.train(tiny().folder, rollouts, **changes | more)

    whole = run()
    before = stats("run.jsonl")["per_step"]
    shutil.copy("run.jsonl", "whole.jsonl")
    resumed = run(resume="out/checkpoint-2")
    assert_same_run(whole._replace(completions=whole.completions[3:]), resumed)  # An epoch has 3.
    after = stats("run.jsonl")["per_step"]
    assert [step["new_tokens"] for step in after] == [step["new_tokens"] for step in before]
    assert support.eagle("equal", "run.jsonl", "whole.jsonl") == 0
    assert {line["step"] for line in support.read_lines("run.abandoned.jsonl")} == {2, 3}

    text = Path("run.jsonl").read_text()
    with pytest.raises(eagle.EagleError, match="holds the rollouts of an earlier run"):
        run()
    assert Path("run.jsonl").read_text() == text


@pytest.mark.needs("peft")
def test_a_lora_run_with_a_head_that_adapts_and_evaluations_is_the_same_run(tiny):
    import peft

    def run(rollouts):
        torch.manual_seed(0)
        adapter = peft.LoraConfig(r=4, lora_dropout=0.1)  # Dropout would show a shifted generator.
        changes = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "beta": 0.1}
        return grpo.train(tiny().folder, rollouts, peft_config=adapter, **changes)

    adapting = {"ea_model_path": tiny().head_folder, "adapt": "head", "adapt_share": 1}
    fast = run(TrlRollouts(answer_file="run.jsonl", **adapting))
    assert_same_run(run(TrlRollouts(drafter="none")), fast)
    assert all(entry["rollouts/learning_seconds"] > 0 for entry in fast.logs)
    summary = stats("run.jsonl")
    assert [step["questions"] for step in summary["per_step"]] == [2] * 4
    assert summary["per_category"]["eval"]["questions"] == 4


@pytest.mark.parametrize("is_chat", [True, False])
def test_prompts_and_sampling_are_the_trainers_own(tiny, is_chat):
    """With top_k 1, TRL's own generation is deterministic, and so can be compared."""
    settings = {"eos_token_id": list(range(0, 258, 9)), "suppress_tokens": list(range(100, 140))}
    changes = {"top_k": 1, "repetition_penalty": 1.5, "generation_kwargs": settings}
    trainer = grpo.trainer_for(tiny().folder, None, is_chat=is_chat, **changes)
    trainer.eos_token_ids = settings["eos_token_id"]
    prompts = list(trainer.train_dataset["prompt"])
    prompt_ids, completion_ids, *_ = trainer._generate(prompts)

    ours = TrlRollouts()(prompts, trainer)
    assert ours["prompt_ids"] == prompt_ids
    assert ours["completion_ids"] == completion_ids
    assert min(map(len, completion_ids)) < 12
    assert list(map(len, ours["logprobs"])) == list(map(len, completion_ids))


def test_an_object_that_is_used_again_starts_a_new_run(tiny):
    rollouts = TrlRollouts(drafter="none")
    first = grpo.train(tiny().folder, rollouts, max_steps=1)
    assert_same_run(first, grpo.train(tiny().folder, rollouts, max_steps=1))

    logging = TrlRollouts(drafter="none", answer_file="new/run.jsonl")
    trainer = grpo.trainer_for(tiny().folder, logging, max_steps=1)
    trainer.evaluate()
    trainer.train()
    with pytest.raises(eagle.EagleError, match="an earlier run"):
        trainer.train()


def test_two_runs_cannot_share_a_file(tiny):
    trainer = grpo.trainer_for(tiny().folder, None, is_chat=False)
    first, second = (TrlRollouts(drafter="none", answer_file="run.jsonl") for _ in range(2))
    first(["a"], trainer)
    second(["a"], trainer)
    with pytest.raises(eagle.EagleError, match="another run has changed"):
        first(["a"], trainer)


def test_the_trainers_seed_decides_the_samples(tiny):
    def first_samples(seed):
        trainer = grpo.trainer_for(tiny().folder, None, is_chat=False, seed=seed)
        return TrlRollouts(drafter="none")(["a"] * 4, trainer)["completion_ids"]

    assert first_samples(1) == first_samples(1) != first_samples(2)


def test_what_cannot_be_followed_is_refused(tiny):
    with pytest.raises(eagle.EagleError, match="takes temperature from the trainer"):
        TrlRollouts(temperature=0.5)
    with pytest.raises(eagle.EagleError, match="unknown options: levles"):
        TrlRollouts(levles=3)
    with pytest.raises(eagle.EagleError, match="takes presence_penalty from the trainer"):
        TrlRollouts(presence_penalty=2)
    trainer = grpo.trainer_for(tiny().folder, None)
    with pytest.raises(eagle.EagleError, match="would cut completions short"):
        TrlRollouts(cache_tokens=12)(["a"], trainer)
    with pytest.raises(eagle.EagleError, match="would change the distribution"):
        TrlRollouts(drafter="lookup", accept="typical")(["a"], trainer)

    trainer = grpo.trainer_for(tiny().folder, None, generation_kwargs={"typical_p": 0.5})
    with pytest.raises(eagle.EagleError, match="generation_kwargs typical_p"):
        TrlRollouts()(["a"], trainer)
    trainer.tools = [print]
    with pytest.raises(eagle.EagleError, match="with tools"):
        TrlRollouts()(["a"], trainer)


ZERO_3 = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{}, pytest.param({"deepspeed": ZERO_3}, marks=pytest.mark.needs("deepspeed"))],
    ids=["ddp", "zero3"],
)
def test_two_ranks_give_the_same_run_too(tiny, speculating, changes):
    # Each rank gets six samples, so the second group of four is split between the two.
    changes = changes | {"per_device_train_batch_size": 6, "ddp_backend": "gloo"}

    def run(name, options):
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node=2",
        ]
        script = ["-m", "tests.rollouts.grpo", tiny().folder, name]
        environment = os.environ | {"PYTHONPATH": str(support.ROOT), "DS_ACCELERATOR": "cpu"}
        command = [*launch, *script, json.dumps(options), json.dumps(changes)]
        subprocess.run(command, check=True, env=environment, timeout=300)
        return [grpo.Outcome(*torch.load(f"{name}-{rank}.pt")) for rank in range(2)]

    plain = run("plain", {"drafter": "none"})
    fast = run("fast", speculating | {"answer_file": "run.jsonl"})
    for rank in range(2):
        assert_same_run(plain[rank], fast[rank])
    assert fast[0].logs[0]["rollouts/tau"] > 3 > fast[0].logs[-1]["rollouts/tau"]
    assert [len(line["choices"]) for line in support.read_lines("run.jsonl")] == [4] * 30

    # The first step's samples do not depend on the number of ranks.
    alone = grpo.train(tiny().folder, TrlRollouts(), max_steps=1, per_device_train_batch_size=12)
    assert alone.completions[0] == fast[0].completions[0] + fast[1].completions[0]
