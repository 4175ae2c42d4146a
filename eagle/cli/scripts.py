"""Each script of upstream EAGLE or Spec-Bench is `eagle eval` with different defaults."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from eagle.evaluation.run.options import DEFAULT_ANSWER_FILE, EvalOptions
from eagle.options import DraftOptions, SamplingOptions

_STATIC = "mc_sim_7b_63"  # The default of --tree-choices in every script of upstream's.
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalScript:
    job: Literal["answer", "alpha", "baseline"] = "answer"
    bench_name: str | None = None
    temperature: float = 0.0
    template: str | None = None  # It is used if the model has no chat template.
    system_prompt: str | None = None
    tree: tuple[int, int, int] | None = None  # Upstream's total_token, depth and top_k.
    in_eagle1: bool = False  # EAGLE-1's release has this script too, with a static tree.
    tree_choices: str | None = None  # It is the default tree, and what mc_sim_7b_63 means here.
    draft: DraftOptions = field(default_factory=DraftOptions)
    accept: str = "exact"
    generation_config: Literal["auto", "none"] = "none"  # Upstream takes the raw logits.
    spellings: Mapping[str, str] = field(default_factory=dict)  # The script's flags, as ours.
    answer_file: str = DEFAULT_ANSWER_FILE

    def defaults(self) -> EvalOptions:
        sampling = SamplingOptions(
            temperature=self.temperature,
            accept=self.accept,
            generation_config=self.generation_config,
        )
        return EvalOptions(system_prompt=self.system_prompt, draft=self.draft, sampling=sampling)

    def respelled(self, arguments: Sequence[str]) -> list[str]:
        parts = (argument.partition("=") for argument in arguments)
        return [self.spellings.get(flag, flag) + equals + value for flag, equals, value in parts]

    def complete(self, options: EvalOptions) -> EvalOptions:
        """Add the defaults that depend on which flags were given."""
        questions = options.questions
        if questions.bench_name is None and questions.question_file is None:
            questions = replace(questions, bench_name=self.bench_name)
        return replace(options, questions=questions, draft=self._draft(options))

    def _draft(self, options: EvalOptions) -> DraftOptions:
        draft = options.draft
        upstream = (draft.total_token, draft.depth, draft.top_k)
        if self.job == "baseline":
            return replace(draft, drafter="none")
        if self.job == "alpha":  # The papers define n-alpha on a chain.
            floors = draft.min_probability, draft.min_to_expand
            asked = {draft.tree, draft.nodes, draft.width, draft.tree_choices, *upstream, *floors}
            return replace(draft, tree="chain") if asked == {None} else draft
        if self.tree_choices and draft.tree is None and draft.tree_choices in (None, _STATIC):
            return replace(draft, tree_choices=self.tree_choices)
        if self.tree and draft.tree is None and draft.tree_choices == _STATIC:
            if self.in_eagle1 and not (any(upstream) or options.upstream.use_eagle3):
                _log.warning(
                    "drafting EAGLE-1's static tree; since EAGLE-2, upstream's script ignores "
                    "--tree-choices, so leave it out to match that script"
                )
            else:
                _log.warning("--tree-choices %s has no effect here, as upstream", _STATIC)
                draft = replace(draft, tree_choices=None)
        if self.tree is None or draft.tree not in (None, "dynamic") or draft.tree_choices:
            return draft
        total_token, depth, top_k = (
            default if given is None and ours is None else given
            for default, given, ours in zip(
                self.tree, upstream, (draft.nodes, draft.levels, draft.width), strict=True
            )
        )
        return replace(draft, total_token=total_token, depth=depth, top_k=top_k)


_UPSTREAM = EvalScript(bench_name="mt_bench", tree=(60, 5, 10))
_OLDER = replace(_UPSTREAM, in_eagle1=True)
_VICUNA = replace(_OLDER, template="vicuna", temperature=1.0)
_LLAMA2 = replace(_OLDER, template="llama2", system_prompt="llama2", temperature=1.0)
_LLAMA3 = replace(_UPSTREAM, system_prompt="llama2")
_MIXTRAL = replace(_OLDER, template="llama2", temperature=1.0)
_SPEC_BENCH = EvalScript(
    bench_name="mt_bench",
    template="vicuna",
    answer_file="data/{bench}/model_answer/{model_id}.jsonl",
)
_SPEC_BENCH_TREES = replace(
    _SPEC_BENCH,
    accept="rejection",
    answer_file="data/{bench}/model_answer/{model_id}-temperature-{temperature}.jsonl",
)
_SPEC_BENCH_DYNAMIC = replace(
    _SPEC_BENCH_TREES, tree=(60, 5, 10), draft=DraftOptions(greedy_draft=True)
)

SCRIPTS = {
    "gen_ea_alpha": EvalScript("alpha"),
    "gen_ea_alpha_vicuna": replace(_VICUNA, job="alpha"),
    "gen_ea_alpha_llama2chat": replace(_LLAMA2, job="alpha"),
    "gen_ea_answer": EvalScript(),
    "gen_ea_answer_vicuna": _VICUNA,
    "gen_ea_answer_llama2chat": replace(_LLAMA2, temperature=0.0),
    "gen_ea_answer_llama3chat": _LLAMA3,
    "gen_ea_answer_mix": _MIXTRAL,
    "gen_ea_answer_ds": _UPSTREAM,
    "gen_ea_answer_qwen3": replace(_UPSTREAM, temperature=1.0, tree=(32, 8, 4)),
    "gen_baseline_answer": EvalScript("baseline"),
    "gen_baseline_answer_vicuna": replace(_VICUNA, job="baseline"),
    "gen_baseline_answer_llama2chat": replace(_LLAMA2, job="baseline"),
    "gen_baseline_answer_llama3chat": replace(_LLAMA3, job="baseline"),
    "gen_baseline_answer_mix": replace(_MIXTRAL, job="baseline"),
    "inference_baseline": replace(_SPEC_BENCH, job="baseline"),
    # Spec-Bench runs transformers' assisted generation here.
    "inference_sps": replace(
        _SPEC_BENCH, draft=DraftOptions(drafter="model", schedule="heuristic"), accept="rejection"
    ),
    "inference_pld": replace(_SPEC_BENCH, draft=DraftOptions("lookup", tree="chain", levels=10)),
    "inference_eagle": replace(_SPEC_BENCH_TREES, tree_choices=_STATIC),
    "inference_eagle2": _SPEC_BENCH_DYNAMIC,
    "inference_eagle3": _SPEC_BENCH_DYNAMIC,
    "inference_medusa": replace(
        _SPEC_BENCH_TREES,
        tree_choices=f"medusa_{_STATIC}",
        accept="typical",
        spellings={
            "--model-path": "--ea-model-path",
            "--base-model": "--base-model-path",
            "--medusa-choices": "--tree-choices",
        },
    ),
}
