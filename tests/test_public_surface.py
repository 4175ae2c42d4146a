"""The names that the manual shows, which programs are written against (docs/reference/api.md).

A name leaves these lists only where users gain, and with its upgrade step in CHANGELOG.md. A name
that the manual does not show may change freely.
"""

import importlib
import inspect
import re

import pytest

import eagle
from eagle import drafters
from eagle.engine.engine import Engine
from eagle.evaluation import plots, stats, tables
from eagle.model.ea_model import EaModel
from eagle.model.speculator import Speculator
from tests import support

SCRIPTS = """alpha equal speed inference_baseline inference_sps inference_pld inference_medusa
    inference_eagle inference_eagle2 inference_eagle3
    gen_ea_alpha gen_ea_alpha_vicuna gen_ea_alpha_llama2chat
    gen_ea_answer gen_ea_answer_vicuna gen_ea_answer_llama2chat gen_ea_answer_llama3chat
    gen_ea_answer_mix gen_ea_answer_ds gen_ea_answer_qwen3 gen_baseline_answer
    gen_baseline_answer_vicuna gen_baseline_answer_llama2chat gen_baseline_answer_llama3chat
    gen_baseline_answer_mix"""
PUBLIC = {
    "eagle": "Answer Answers EagleError Model SamplingParams __version__ load show_progress",
    "eagle.acceptance": "AcceptRule Noise Sampler Tree Verdict longest_path target_tokens",
    "eagle.drafters": """Committed DraftContext DraftTarget Drafter Drafting Guess TargetCache
        TargetWalk""",
    "eagle.rollouts": "TrlRollouts",
    "eagle.evaluation": "difference pool_seeds score stats",
    "eagle.evaluation.plots": """accept_lengths against by_group draft_endings heat_map n_alpha
        pareto round_cost static_tree time_split by_context by_position calibration over_time
        by_step by_variant learning_curves
        rejected_tokens repeats""",
    "eagle.evaluation.tables": "figures latex levels markdown rounds tokens turns variants",
    "eagle.heads": """Architecture Attend Causal Eagle1Config Eagle1Head Eagle3Config Eagle3Head
        FeatureStatistics Head HeadConfig HeadDrafter Level StepHead""",
    "eagle.model.ea_model": "EaModel",
    "eagle.model.speculator": "Speculator",
    "eagle.testing": "ContractError check_plugin",
    "eagle.train": "distill train",
    "eagle.train.main_deepspeed": "main",
    "eagle.tree": """ChainTree DynamicTree Frontier Limits Outcome RoundResult Schedule
        StaticTree Tree TreeBuilder TreeMask TreePolicy Workload""",
} | {f"eagle.evaluation.{name}": "main" for name in SCRIPTS.split()}
PUBLIC["eagle.evaluation.speed"] = "get_single_speedup main speed"
GENERATE = "self input_ids temperature top_p top_k max_new_tokens max_length log is_llama3 extra"
SIGNATURES = {
    stats: "file base bench_name question_file by scorer",
    tables.rounds: "files",
    tables.turns: "files",
    tables.figures: "summaries group",
    tables.levels: "summaries",
    plots.accept_lengths: "summaries",
    plots.n_alpha: "summaries",
    plots.by_group: "summaries metric group",
    plots.time_split: "summaries",
    plots.round_cost: "summaries",
    plots.draft_endings: "summaries",
    EaModel.from_pretrained: """use_eagle3 base_model_path ea_model_path total_token depth top_k
        threshold torch_dtype dtype device_map low_cpu_mem_usage options""",
    Speculator: "options",
    eagle.load: "options",
    eagle.Model.generate: "self prompts options",
    eagle.Model.stream: "self prompt options",
    eagle.Model.evaluate: "self options",
    eagle.Model.engine: "self options",
    Engine.add_request: "self prompt sampling",
    Engine.step: "self",
    Engine.abort: "self request_id",
    drafters.Committed: """counts tokens next_tokens features verified_tokens verified_logits
        encoded shared owners keys_and_values""",
    drafters.DraftContext: """vocab_size hidden_size device dtype base_model_path drafter_path
        layers target""",
    drafters.Guess: "log_probabilities tokens",
    drafters.Drafter.start: "self rows capacity",
    drafters.Drafting.advance: "self committed",
    drafters.Drafting.guess: "self",
    drafters.Drafting.descend: "self parents tokens",
    drafters.Drafting.keep_rows: "self rows",
    drafters.Drafting.join: "self other",
    EaModel.eagenerate: GENERATE,
    EaModel.naivegenerate: GENERATE,
    EaModel.ea_generate: GENERATE,
}
TARGET = (
    " base-model-path basepath model-path chat-template device dtype backend device-map kernels"
    " graphs no-graphs attention compile"
)
DRAFT = """ drafter ea-model-path taps tree levels nodes width total-token depth top-k tree-choices
    drafter-path schedule confidence-threshold greedy-draft min-probability min-to-expand head"""
SAMPLING = """ temperature top-p sample-top-k suppress-token-ids accept seed max-new-tokens
    max-new-token context-length stop stop-token-ids posterior-threshold posterior-alpha"""
QUESTIONS = " bench-name question-file question-begin question-end question-step"
EVALUATION = """answer-file model-id preset paired base-file trace-trees system-prompt num-choices
    batch-size num-gpus-total use-eagle3 num-gpus-per-model max-gpu-memory load-in-8bit"""
TRAINING = """output-dir cpdir savedir recipe save-every wandb wandb-project deepspeed
    deepspeed-config local-rank data trainpath tmpdir test-data testpath data-config data-split
    features feature-dir feature-dtype head init-from ea-model-path intermediate-size
    draft-vocab-size no-rope-scaling no-fc-bias taps fc-norm norm-output max-length held-out epochs
    max-steps batch-size bs gradient-accumulation-steps optimizer lr lr-schedule warmup-steps betas
    weight-decay max-grad-norm token-weight tv-weight feature-weight prompt-weight loss-vocab-size
    unroll level-decay feature-noise train-lm-head bf16 save-dtype eval-prompts eval-tokens seed
    loss no-input-scaling"""
FLAGS = {
    "demo": "output-dir max-new-tokens ea-model-path" + TARGET,
    "generate": TARGET + DRAFT + SAMPLING,
    "eval": EVALUATION + QUESTIONS + TARGET + DRAFT + SAMPLING,
    "sweep": "output-dir peers replay trace-trees system-prompt num-choices batch-size"
    + (QUESTIONS + TARGET + DRAFT + SAMPLING),
    "replay": "answer-file model-id predict batch-size trace-trees" + TARGET + DRAFT + SAMPLING,
    "tune": "output nodes levels width json drafter ea-model-path drafter-path" + TARGET,
    "serve": """host port api-key answer-file model-id batch-size max-queue max-prompt-tokens
        prefill-chunk trace-trees"""
    + TARGET
    + DRAFT
    + SAMPLING,
    "chat": "system-prompt" + TARGET + DRAFT + SAMPLING,
    "stats": "base bench-name question-file json csv markdown latex intervals versus",
    "equal": "base-model-path allow-ties json bench-name question-file chat-template device dtype",
    "report": "base bench-name question-file output max-answers",
    "bench": "max-new-tokens peers no-peers no-fixed-trees json" + QUESTIONS + TARGET + DRAFT,
    "distill": """output prompts data data-config data-split count batch-size max-prompt-tokens
        feature-dir feature-dtype taps"""
    + TARGET
    + SAMPLING,
    "train": TRAINING + TARGET,
    "check": "report-file " + TRAINING + TARGET,
    "test-plugin": "drafter tree accept schedule head loss",
    "export": "to output-dir base-model-path taps",
}


def test_no_module_is_public_by_accident():
    found = {}
    for file in (support.ROOT / "eagle").rglob("*.py"):
        if re.search("^__all__", file.read_text(), re.MULTILINE):
            name = ".".join(file.relative_to(support.ROOT).with_suffix("").parts)
            module = importlib.import_module(name.removesuffix(".__init__"))
            found[module.__name__] = sorted(module.__all__)
            assert all(hasattr(module, each) for each in module.__all__)
    assert found == {module: sorted(names.split()) for module, names in PUBLIC.items()}
    assert issubclass(eagle.EagleError, ValueError)


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_arguments_keep_their_names_and_order(function):
    assert list(inspect.signature(function).parameters) == SIGNATURES[function].split()


@pytest.mark.parametrize("command", FLAGS)
def test_the_help_has_an_example(command, capsys):
    assert support.eagle(command, "--help") == 0
    assert re.search(rf"Example:\s+eagle {command}\b", capsys.readouterr().out)


@pytest.mark.parametrize("command", FLAGS)
def test_flags_keep_their_names(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    assert support.eagle(command, "--help") == 0
    assert set(re.findall(r"--([a-z0-9-]+)", capsys.readouterr().out)) >= set(
        FLAGS[command].split()
    )
