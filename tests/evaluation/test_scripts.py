"""Upstream's script names, and the papers' presets."""

import importlib
from pathlib import Path

import pytest

from eagle.cli.running import parse
from eagle.cli.scripts import SCRIPTS
from eagle.evaluation import equal, stats
from eagle.evaluation.run.options import EvalOptions, read_preset
from eagle.evaluation.speed import speed
from eagle.options import DraftOptions
from tests.support import ROOT, TOY, TOY_FLAGS, eagle, random_steps, read_lines, refusal, tree_shape

PAPERS = ROOT / "configs/papers"
UPSTREAM, CHAIN = ("dynamic", 6, 59, 10), ("chain", 5, 5, 1)


def shape(draft: DraftOptions):
    tree = None if draft.drafter == "none" else tree_shape(**vars(draft))
    return tree and (tree.kind, tree.levels, tree.nodes, tree.width)


@pytest.mark.parametrize(
    ("name", "flags", "temperature", "tree"),
    [
        ("gen_ea_alpha_vicuna", "", 1, CHAIN),
        ("gen_ea_alpha_llama2chat", "--tree-choices mc_sim_7b_63", 1, ("static", 5, 25, 4)),
        ("gen_ea_answer_vicuna", "--use-eagle3 --temperature 0", 0, UPSTREAM),
        ("gen_ea_answer_llama2chat", "--tree chain", 0, CHAIN),
        ("gen_ea_answer_llama3chat", "--use_eagle3 --levels 8", 0, ("dynamic", 8, 59, 10)),
        ("gen_ea_answer_ds", "", 0, UPSTREAM),
        ("gen_ea_answer_mix", "", 1, UPSTREAM),
        ("gen_ea_answer_qwen3", "--top-k 3", 1, ("dynamic", 9, 31, 3)),
        ("gen_baseline_answer_vicuna", "--tree-choices mc_sim_7b_63", 1, None),
        ("gen_baseline_answer_llama2chat", "", 1, None),
        ("gen_baseline_answer_mix", "--ea-model-path unused", 1, None),
        ("gen_baseline_answer_llama3chat", "--total-token 60 --depth 5 --top-k 10", 0, None),
        ("gen_ea_answer_ds", "--tree-choices mc_sim_7b_63", 0, UPSTREAM),
        ("gen_ea_answer_vicuna", "--tree-choices mc_sim_7b_63", 1, ("static", 5, 25, 4)),
        ("gen_ea_answer_vicuna", "--tree-choices mc_sim_7b_63 --depth 5", 1, UPSTREAM),
        ("inference_baseline", "", 0, None),
        ("inference_pld", "--model-path m", 0, ("chain", 10, 10, 1)),
        ("inference_eagle", "", 0, ("static", 5, 25, 4)),
        ("inference_eagle2", "--tree-choices mc_sim_7b_63", 0, UPSTREAM),
        ("inference_eagle3", "--depth 7", 0, ("dynamic", 8, 59, 10)),
        ("inference_medusa", "--medusa-choices mc_sim_7b_63", 0, ("static", 4, 63, 10)),
    ],
)
def test_a_script_has_upstreams_defaults(name, flags, temperature, tree, capsys):
    script = SCRIPTS[name]
    options = script.complete(
        parse(EvalOptions, script.with_our_flag_names(flags.split()), name, script.defaults())
    )
    assert (options.sampling.temperature, shape(options.draft)) == (temperature, tree)
    assert options.questions.name == "mt_bench"
    assert (options.system_message or "").startswith("You are a helpful") == ("llama" in name)
    assert importlib.import_module(f"eagle.evaluation.{name}").main(["--batch-size", "0"]) == 2
    assert f"{name} --help" in capsys.readouterr().err


def test_spec_benchs_medusa_script_takes_the_head_as_its_model(toy, questions):
    random_steps("head", toy.target.shape, "medusa", levels=4)
    flags = ["--model-path=head", "--base-model", TOY / "target", "--model-id", "m", *questions]
    main = importlib.import_module("eagle.evaluation.inference_medusa").main
    assert main([*map(str, flags), "--max-new-token", "6", "--device", "cpu"]) == 0
    assert stats("data/questions/model_answer/m-temperature-0.0.jsonl")["nodes_per_round"] > 20


def test_spec_benchs_equal_and_speed_keep_their_names(ours, capsys):
    files = ["--file-path", ".", "--jsonfile1", "eagle.jsonl", "--jsonfile2", "plain.jsonl"]
    assert equal.main(files) == 0
    assert capsys.readouterr().out.endswith("Result totally Equal!\n")
    rate, base, ratio, lengths = speed("eagle.jsonl", "plain.jsonl", "tokenizer", task="short")
    choice = read_lines("eagle.jsonl")[0]["choices"][0]
    assert rate == pytest.approx(sum(choice["new_tokens"]) / sum(choice["wall_time"]))
    assert (ratio, lengths) == (pytest.approx(rate / base), choice["accept_lengths"])


def test_a_sampled_summary_names_its_rule(questions, capsys):
    flags = [*TOY_FLAGS, *questions, "--temperature", 1, "--max-new-tokens", 4, "--tree", "chain"]
    assert eagle("eval", *flags, "--answer-file", "a.jsonl") == 0
    assert "--accept exact at temperature 1.0" in (printed := capsys.readouterr().out)
    assert "come from --accept rejection" in printed
    assert stats("a.jsonl")["accept"] == "exact"


def test_the_presets_have_the_papers_rule_and_length():
    for path in PAPERS.glob("eagle*"):
        options, is_first = read_preset(path).options, path.name.startswith("eagle1")
        assert (options.sampling.accept, options.draft.greedy_draft) == ("rejection", not is_first)
        assert options.sampling.max_new_tokens == (1024 if is_first else 512)


def test_dsparks_table_has_a_preset_for_each_cell():
    presets = list(map(read_preset, PAPERS.glob("dspark-table-*")))
    cells = {(p.options.model_id, p.options.questions.name): p.published.tau for p in presets}
    assert (len(cells), cells["dspark-qwen3-8b", "dspark_gsm8k"]) == (12, 6.17)
    for options in (each.options for each in presets):
        assert shape(options.draft) == ("chain", 7, 7, 1)
        assert options.questions.chat_template_kwargs == '{"enable_thinking": false}'


def test_template_options_reach_the_prompt_and_the_answer_file(questions):
    Path("t.jinja").write_text("{{ messages[-1].content }} {{ extra }}")
    flags = ["eval", *TOY_FLAGS, *questions, "--chat-template", "t.jinja"]
    flags += ["--max-new-tokens", 2, "--answer-file", "a.jsonl", "--chat-template-kwargs"]
    assert eagle(*flags, '{"extra": "t1 t2"}') == 0
    line = read_lines("a.jsonl")[0]
    assert line["script"]["variables"] == {"extra": "t1 t2"}
    assert line["choices"][0]["per_turn"][0]["prompt_tokens"] == 5
    assert eagle(*flags, '{"extra": "t1"}') == eagle(*flags, "[") == 2


def test_the_presets_have_the_papers_trees():
    trees = {path.stem: shape(read_preset(path).options.draft) for path in PAPERS.glob("eagle*")}
    assert trees == {
        **{f"eagle1-vicuna-{size}-chain": CHAIN for size in ("7b", "13b")},
        **{f"eagle1-vicuna-{size}-static": ("static", 5, 25, 4) for size in ("7b", "13b")},
        "eagle1-llama-2-chat-70b-chain": CHAIN,
        "eagle1-llama-2-chat-70b-static": ("static", 5, 25, 4),
        "eagle3-llama-3.3-70b": ("dynamic", 8, 47, 10),
        "eagle2-vicuna-7b": UPSTREAM,
        "eagle2-vicuna-13b": ("dynamic", 6, 49, 10),
        "eagle2-llama-3.1-8b": UPSTREAM,
        "eagle3-vicuna-13b": ("dynamic", 8, 49, 10),
        "eagle3-llama-3.1-8b": ("dynamic", 8, 59, 10),
    }


@pytest.mark.parametrize(
    ("name", "label", "published", "measured"),
    [
        ("eagle1-vicuna-7b-chain", "0-alpha", 0.79, lambda summary: summary["n_alpha"][0]),
        ("eagle3-llama-3.1-8b", "tau", 6.13, lambda summary: summary["tau"]),
    ],
)
def test_a_preset_prints_the_published_figure_beside_the_measured_one(
    questions, capsys, name, label, published, measured
):
    Path("plain.jinja").write_text("{{ messages[-1].content }}")
    flags = [*TOY_FLAGS, *questions, "--chat-template", "plain.jinja", "--max-new-tokens", 8]
    assert eagle("eval", "--preset", PAPERS / f"{name}.toml", *flags) == 0
    file = f"mt_bench/{name}-temperature-0.0.jsonl"
    printed = " ".join(capsys.readouterr().out.split())
    assert f"{label} {published} {measured(stats(file)):.2f}" in printed
    assert "this run differs in --question-file, --base-model-path" in printed
    assert "arXiv" in read_lines(file)[0]["run"]["published"]["source"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("levles = 3", "unknown options: levles"),
        ('levels = "many"', "levels: Input should be a valid integer"),
        ('[published]\nsource = "a paper"\ntua = 3', "[published]: tua"),
    ],
)
def test_a_mistake_in_a_preset_is_named(text, cause, capsys):
    Path("mine.toml").write_text(text)
    assert cause in refusal(capsys, "eval", "--preset", "mine.toml")
