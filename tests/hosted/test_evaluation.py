"""`eagle eval --server` logs the rounds of a live run, and never those of another model."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import eagle as package
from eagle import EagleError
from eagle.evaluation import gen_ea_alpha, stats
from eagle.evaluation.run.ties import TieJudge
from eagle.options import TargetOptions
from tests import support
from tests.support import TOY, TOY_TARGET, eagle, read_lines, refusal

METHOD = ["--ea-model-path", TOY / "eagle3", "--nodes", 8, "--max-new-tokens", 12]
OUTPUT = ["--answer-file", "hosted.jsonl"]


def rounds_in(file):
    keys = ("token_ids", "stop_reason", "accept_lengths", "alpha", "alpha_num")
    return [
        ([turn[key] for key in keys], turn["rounds"]["nodes"], turn["rounds"].get("ended_by"))
        for line in read_lines(file)
        for choice in line["choices"]
        for turn in choice["per_turn"]
    ]


def live(*flags):
    assert eagle("eval", *TOY_TARGET, *flags, "--answer-file", "live.jsonl") == 0
    return "live.jsonl"


def many_questions(count):
    turns = torch.randint(3, 90, (count, 3)).tolist()
    lines = [{"question_id": n, "turns": [support.words(turn)]} for n, turn in enumerate(turns)]
    return ["--question-file", support.write_lines("many.jsonl", lines)]


def fine_tuned():
    """The toy with other layers. Its output layer is the same, so that cannot tell them apart."""
    model = AutoModelForCausalLM.from_pretrained(TOY / "target")
    for layer in model.model.layers:
        weight = layer.mlp.down_proj.weight.data
        weight += weight.std() * torch.randn_like(weight)
    model.save_pretrained("fine-tuned")
    return "fine-tuned"


@pytest.mark.parametrize(
    "method",
    [
        METHOD,
        ["--ea-model-path", TOY / "eagle1", "--tree", "static", "--stop-token-ids", 5, 6, 7],
        [*METHOD, "--stop", "t1", "--context-length", 40, "--num-choices", 2, "--trace-trees"],
        ["--drafter", "none", "--max-new-tokens", 5],
    ],
    ids=["eagle3", "eagle1", "stops", "plain"],
)
def test_a_greedy_run_has_the_rounds_of_a_live_one(vllm, questions, method):
    flags = [*questions, "--max-new-tokens", 16, *method]
    assert eagle("eval", *vllm.flags, *flags, *OUTPUT) == 0
    assert rounds_in("hosted.jsonl") == rounds_in(live(*flags))
    assert not list(Path("shared").iterdir())

    summary = stats("hosted.jsonl")
    assert summary["replayed"]
    assert summary["tokens_per_second"] is None
    assert not summary.get("speedup")


def test_a_sampled_runs_tau_lies_in_the_interval_of_a_live_runs(vllm):
    flags = [*many_questions(16), *METHOD, "--temperature", 1, "--batch-size", 16]
    # Three answers to each question keep this run's own noise well inside the other's interval.
    assert eagle("eval", *vllm.flags, *flags, *OUTPUT, "--num-choices", 3) == 0
    low, high = stats(live(*flags, "--greedy-draft"))["intervals"]["tau"]
    assert 1.1 < low < stats("hosted.jsonl")["tau"] < high
    assert read_lines("hosted.jsonl")[0]["run"]["options"]["greedy_draft"]
    assert len({body["seed"] for body in vllm.bodies if "seed" in body}) == 48


def test_every_sampling_field_is_sent_so_that_the_servers_defaults_cannot_apply(vllm, questions):
    flags = ["--temperature", 0.5, "--sample-top-k", 7, "--repetition-penalty", 1.2]
    assert eagle("eval", *vllm.flags, *questions, *METHOD, *flags, "--stop-token-ids", 9) == 0
    body = next(body for body in vllm.bodies if "seed" in body)
    expected = {"temperature": 0.5, "top_k": 7, "repetition_penalty": 1.2, "top_p": 1, "min_p": 0}
    expected |= {"max_tokens": 12, "presence_penalty": 0, "frequency_penalty": 0, "min_tokens": 0}
    assert body.items() >= expected.items()
    assert 9 in body["stop_token_ids"]


def test_gen_ea_alpha_states_its_memory_and_measures_a_chain(vllm, questions, capsys):
    flags = [*questions, "--ea-model-path", TOY / "eagle3", "--max-new-tokens", 12]
    assert gen_ea_alpha.main(list(map(str, [*vllm.flags, *flags, *OUTPUT]))) == 0
    printed = capsys.readouterr().err
    assert "this process needs about" in printed
    assert "does not state its taps, so they are taken to be [2, 4, 5, 8]" in printed
    assert stats("hosted.jsonl")["n_alpha"] == stats(live(*flags, "--tree", "chain"))["n_alpha"]


def test_faults_that_pass_change_nothing(vllm, questions, capsys):
    faults = iter(["stall", "drop", 503, "broken off", "huge"])
    state_faults = iter(["ids", "short", "nan"])

    def fault(number):
        body = vllm.bodies[-1]
        if "seed" in body:
            return next(faults, None)
        return next(state_faults, None) if len(body["prompt"]) > 16 else None

    vllm.fault = fault
    assert eagle("eval", *vllm.flags, *questions, *METHOD, *OUTPUT, "--server-timeout", 2) == 0
    assert capsys.readouterr().err.count("trying again") >= 8
    assert rounds_in("hosted.jsonl") == rounds_in(live(*questions, *METHOD))


@pytest.fixture
def interrupted(vllm, capsys):
    """The command of a run of 18 questions, whose server went down after the first 16."""
    command = ["eval", *vllm.flags, *many_questions(18), *METHOD, *OUTPUT, "--server-retries", 1]
    vllm.fault = lambda number: "drop" if Path("hosted.jsonl").exists() and _has_lines() else None
    assert "run the same command to resume" in refusal(capsys, *command)
    assert len(read_lines("hosted.jsonl")) == 16
    vllm.fault = lambda number: None
    return command


def _has_lines():
    return Path("hosted.jsonl").stat().st_size > 0


def test_a_run_resumes_only_with_the_same_model_and_taps(vllm, interrupted, capsys):
    before = Path("hosted.jsonl").read_bytes()
    vllm.load(fine_tuned())
    assert "another model than the one that hosted.jsonl" in refusal(capsys, *interrupted)
    vllm.load(TOY / "target")
    vllm.taps = [1, 3, 6, 8]
    assert "other taps than the ones that hosted.jsonl" in refusal(capsys, *interrupted)
    assert Path("hosted.jsonl").read_bytes() == before

    vllm.taps = [2, 4, 5, 8]
    vllm.bodies.clear()
    assert eagle(*interrupted) == 0
    assert len([body for body in vllm.bodies if "seed" in body]) == 2
    flags = ["--question-file", "many.jsonl", *METHOD]
    assert rounds_in("hosted.jsonl") == rounds_in(live(*flags))


@pytest.mark.parametrize("is_noticed", [True, False], ids=["after a fault", "between requests"])
def test_a_restart_with_another_model_stops_the_run(vllm, questions, capsys, is_noticed):
    other = fine_tuned()

    def restart(number):
        if number != 14:
            return None
        vllm.load(other)
        return "drop" if is_noticed else None

    vllm.fault = restart
    message = refusal(capsys, "eval", *vllm.flags, *questions, *METHOD, *OUTPUT, "--temperature", 1)
    assert "now runs another model or other taps" in message
    assert not Path("hosted.jsonl").exists() or not read_lines("hosted.jsonl")


def test_a_greedy_answer_that_is_not_the_models_is_refused(vllm, questions, capsys):
    vllm.fault = lambda number: "hot" if "seed" in vllm.bodies[-1] else None
    message = refusal(capsys, "eval", *vllm.flags, *questions, *METHOD, *OUTPUT)
    assert "a greedy answer does not fit the hidden states" in message


def test_a_sampled_answer_that_ignores_the_temperature_is_refused(vllm, questions, capsys):
    vllm.fault = lambda number: "hot" if "seed" in vllm.bodies[-1] else None
    flags = [*questions, *METHOD, *OUTPUT, "--temperature", 0.1, "--max-new-tokens", 32]
    assert "a sampled answer does not fit" in refusal(capsys, "eval", *vllm.flags, *flags)


def test_a_server_with_another_model_is_refused_before_any_answer(vllm, questions, capsys):
    model = AutoModelForCausalLM.from_pretrained(TOY / "target")
    support.randomize(model)
    model.save_pretrained("other")
    vllm.load("other")
    assert "does not run outer" in refusal(capsys, "eval", *vllm.flags, *questions, *METHOD)
    assert not any("seed" in body for body in vllm.bodies)


@pytest.mark.parametrize(
    ("taps", "states_them", "flags", "cause"),
    [
        ([1, 2, 4, 5, 8], True, [], None),
        ([1, 2, 4, 5, 8], False, ["--server-taps", 1, 2, 4, 5, 8], None),
        (list(range(9)), False, [], None),
        ([1, 2, 4, 5, 8], False, [], "name its layers with --server-taps"),
        ([1, 4, 5, 8], True, [], "eagle_aux_hidden_state_layer_ids [2, 4, 5, 8]"),
        ([1, 4, 5, 8], True, ["--server-taps", 2, 4, 5], "and not those of --server-taps"),
        ([2, 4, 5, 8], False, ["--server-taps", 2, 4], "returns 4 states"),
        ([2, 4, 5, 8], False, ["--server-taps", 2, 4, 99], "must lie between 0 and 8"),
        ([8], False, [], "has only the inner taps []"),
        ([0, 1, 2, 3], False, [], "is not 8"),
    ],
)
def test_the_heads_taps_are_picked_from_the_servers(
    vllm, questions, capsys, taps, states_them, flags, cause
):
    vllm.taps = taps
    if states_them:
        vllm.state_taps()
    asked = [*questions, "--question-end", 1, *METHOD]
    command = ["eval", *vllm.flags, *asked, *OUTPUT, *flags]
    if cause:
        assert cause in refusal(capsys, *command)
        assert not any("seed" in body for body in vllm.bodies)
    else:
        assert eagle(*command) == 0
        assert rounds_in("hosted.jsonl") == rounds_in(live(*asked))


def test_a_quantized_relative_with_the_same_output_layer_is_told_by_its_name(
    vllm, questions, capsys
):
    vllm.pages["/v1/models"]["data"][0]["root"] = "someone/target-AWQ"
    command = ["eval", *vllm.flags, *questions, *METHOD, *OUTPUT]
    assert "runs someone/target-AWQ, but --base-model-path is" in refusal(capsys, *command)
    assert eagle(*command, "--server-model", "toy") == 0


def test_a_run_does_not_resume_under_corrected_taps(vllm, questions, capsys):
    vllm.taps = [1, 2, 4, 5, 8]
    command = ["eval", *vllm.flags, *questions, *METHOD, *OUTPUT]
    assert eagle(*command, "--question-end", 1, "--server-taps", 2, 4, 5, 6) == 0
    assert "server_taps" in refusal(capsys, *command, "--server-taps", 1, 2, 4, 5)


def test_ties_are_judged_in_the_type_that_the_server_ran_in(vllm, questions):
    vllm.model.bfloat16()
    vllm.norm.bfloat16()
    assert eagle("eval", *vllm.flags, *questions, *METHOD, *OUTPUT) == 0
    assert "decoded in bfloat16" in " ".join(stats("hosted.jsonl")["notes"])

    def tolerance_between(*files):
        runs = [read_lines(file)[0]["run"]["options"] for file in files]
        return TieJudge(TargetOptions(str(TOY / "target"), device="cpu"), runs)._epsilon

    own = live(*questions, *METHOD)
    assert tolerance_between(own, "hosted.jsonl") == torch.finfo(torch.bfloat16).eps
    assert tolerance_between(own, own) < 1e-5


def test_an_answer_that_outgrows_the_servers_context_is_not_cut_silently(vllm, questions, capsys):
    vllm.pages["/v1/models"]["data"][0]["max_model_len"] = 20
    command = ["eval", *vllm.flags, *questions, *METHOD, *OUTPUT]
    assert "raise its --max-model-len" in refusal(capsys, *command)
    assert eagle(*command, "--context-length", 20) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--paired"], "no use for --paired"),
        (["--quantize", "int8"], "--quantize cannot be used with it"),
        (["--num-gpus-total", 2], "leave out --num-gpus-total"),
        (["--no-repeat-ngram-size", 2], "--no-repeat-ngram-size cannot be sent"),
        (["--temperature", 1, "--accept", "rejection"], "the text depends on the draft"),
        (["--adapt", "learned"], "learns"),
    ],
)
def test_what_a_server_cannot_do_is_refused(vllm, questions, capsys, flags, cause):
    assert cause in refusal(capsys, "eval", *vllm.flags, *questions, *METHOD, *flags)


def test_a_servers_option_needs_a_server(questions, capsys):
    message = refusal(capsys, "eval", *TOY_TARGET, *questions, "--feature-dir", "shared")
    assert "--feature-dir can be used only with --server" in message


def test_python_evaluates_through_a_server_but_cannot_generate(vllm, questions):
    shutil.copytree(TOY / "eagle3", "head")
    options = {"base_model_path": "outer/target", "ea_model_path": "head", "max_new_tokens": 8}
    model = package.load(server=vllm.url, feature_dir="shared", device="cpu", **options)
    assert model.evaluate(question_file=questions[1], answer_file="hosted.jsonl")["tau"] > 1
    assert model.replay("hosted.jsonl", answer_file="tree.jsonl", nodes=8)["replayed"]
    with pytest.raises(EagleError, match="--server can only evaluate"):
        model.generate(["t3"])
    with pytest.raises(EagleError, match=r"give server to eagle\.load"):
        model.evaluate(server=vllm.url)


def test_the_70b_preset_runs_a_head_that_is_narrower_than_its_target(vllm, questions, toy, capsys):
    """EAGLE-3's published head for Llama-3.3-70B is narrower, and has its own embeddings."""
    narrow = {"hidden_size": 16, "target_hidden_size": toy.target.hidden_size}
    support.random_head("head", toy.target.shape, kind="eagle3", **narrow)
    tensors = load_file("head/model.safetensors")
    tensors["embed_tokens.weight"] = torch.randn(toy.target.vocab_size, 16)
    save_file(tensors, "head/model.safetensors")

    preset = support.ROOT / "configs/papers/eagle3-llama-3.3-70b.toml"
    flags = ["--preset", preset, *questions, "--ea-model-path", "head", "--max-new-tokens", 8]
    assert eagle("eval", *flags, *vllm.flags, *OUTPUT) == 0
    assert "tau 5.63" in " ".join(capsys.readouterr().out.split())
    assert rounds_in("hosted.jsonl") == rounds_in(live(*flags))
