"""The evaluation scripts of upstream EAGLE and Spec-Bench.

Each script is `eagle eval` with the defaults that the original script has. `SCRIPTS` lists them.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from eagle.evaluation.run.options import DEFAULT_ANSWER_FILE, EvalOptions
from eagle.options import DraftOptions, SamplingOptions

# This is the name of EAGLE-1's static tree. All of upstream's scripts have it as the default of
# --tree-choices.
_EAGLE1_TREE = "mc_sim_7b_63"
_log = logging.getLogger(__name__)


class DynamicSizes(NamedTuple):
    """The sizes of a dynamic tree, as upstream names and counts them."""

    total_token: int
    """The number of nodes, including the root. 60 means `--nodes 59`."""
    depth: int
    """The number of drafted levels after the first. 5 means `--levels 6`."""
    top_k: int
    """The same as `--width`."""


@dataclass(frozen=True)
class EvalScript:
    """The defaults in which one script differs from `eagle eval`."""

    job: Literal["answer", "alpha", "baseline"] = "answer"
    """Whether the script speculates, measures n-alpha on a chain, or decodes plainly."""
    bench_name: str | None = None
    temperature: float = 0.0
    template: str | None = None
    """The chat template to use if the model comes without a template."""
    system_prompt: str | None = None
    dynamic_sizes: DynamicSizes | None = None
    """The default sizes, for a script that drafts a dynamic tree."""
    existed_in_eagle1: bool = False
    """Whether the script already existed in EAGLE-1's release, where it drafted a static tree."""
    tree_choices: str | None = None
    """The default tree, for a script that drafts a static tree. `--tree-choices mc_sim_7b_63`
    selects this default too, because Medusa and EAGLE-1 give that one name to different trees."""
    draft: DraftOptions = field(default_factory=DraftOptions)
    accept: str = "exact"
    generation_config: Literal["auto", "none"] = "none"
    """The default is `none`, because upstream applies none of a checkpoint's logits processors."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Maps the script's own name for a flag to the name that `eagle eval` has for it."""
    answer_file: str = DEFAULT_ANSWER_FILE

    def defaults(self) -> EvalOptions:
        """Return the defaults that the flags are parsed with."""
        sampling = SamplingOptions(
            temperature=self.temperature,
            accept=self.accept,
            generation_config=self.generation_config,
        )
        return EvalOptions(system_prompt=self.system_prompt, draft=self.draft, sampling=sampling)

    def with_our_flag_names(self, arguments: Sequence[str]) -> list[str]:
        """Rename the script's flags as `eagle eval` spells them, also in `--flag=value`."""
        translated = []
        for argument in arguments:
            flag, equals, value = argument.partition("=")
            translated.append(self.spellings.get(flag, flag) + equals + value)
        return translated

    def complete(self, options: EvalOptions) -> EvalOptions:
        """Add the defaults that depend on which flags were given."""
        questions = options.questions
        if questions.bench_name is None and questions.question_file is None:
            questions = replace(questions, bench_name=self.bench_name)
        return replace(options, questions=questions, draft=self._complete_draft(options))

    def _complete_draft(self, options: EvalOptions) -> DraftOptions:
        """Return the draft options, with this script's default tree where the flags chose none.

        `--tree-choices mc_sim_7b_63` (`_EAGLE1_TREE`) is a special case, because it is the default
        in the original scripts. In a script with a static tree, it selects `self.tree_choices`. In
        a script with a dynamic tree, it is obeyed only if EAGLE-1 already had the script and no
        newer flag, such as `--total-token`, is given.
        """
        draft = options.draft
        if self.job == "baseline":
            return replace(draft, drafter="none")
        if self.job == "alpha":
            # The papers define n-alpha on a chain.
            return draft if _asks_for_a_shape(draft) else replace(draft, tree="chain")

        if self.tree_choices and draft.tree is None and draft.tree_choices in (None, _EAGLE1_TREE):
            return replace(draft, tree_choices=self.tree_choices)
        if self.dynamic_sizes is None:
            return draft

        if draft.tree is None and draft.tree_choices == _EAGLE1_TREE:
            draft = self._obey_or_drop_eagle1_tree(options)
        if draft.tree in (None, "dynamic") and not draft.tree_choices:
            draft = _with_default_sizes(draft, self.dynamic_sizes)
        return draft

    def _obey_or_drop_eagle1_tree(self, options: EvalOptions) -> DraftOptions:
        """Obey or drop `--tree-choices mc_sim_7b_63`, in a script that drafts a dynamic tree.

        EAGLE-1's version of a script obeys the flag, and later versions ignore it. The flag is
        obeyed here if EAGLE-1 had the script, unless the command line also has a flag of a later
        version, such as `--total-token`.
        """
        draft = options.draft
        has_later_flags = any(
            (draft.total_token, draft.depth, draft.top_k, options.upstream.use_eagle3)
        )
        if self.existed_in_eagle1 and not has_later_flags:
            _log.warning(
                "drafting EAGLE-1's static tree; since EAGLE-2, upstream's script ignores "
                "--tree-choices, so leave it out to match that script"
            )
            return draft
        _log.warning("--tree-choices %s has no effect here, as upstream", _EAGLE1_TREE)
        return replace(draft, tree_choices=None)


def _asks_for_a_shape(draft: DraftOptions) -> bool:
    """Say whether the options ask for a particular kind of tree.

    --levels alone does not count, because it also sets the length of a chain.
    """
    values = (
        draft.tree,
        draft.tree_choices,
        draft.nodes,
        draft.width,
        draft.total_token,
        draft.depth,
        draft.top_k,
        draft.min_probability,
        draft.min_to_expand,
    )
    return any(value is not None for value in values)


def _with_default_sizes(draft: DraftOptions, defaults: DynamicSizes) -> DraftOptions:
    """Take each size from `defaults`, unless the user gave it under either of its two names."""
    sizes: dict[str, Any] = {}
    if draft.total_token is None and draft.nodes is None:
        sizes["total_token"] = defaults.total_token
    if draft.depth is None and draft.levels is None:
        sizes["depth"] = defaults.depth
    if draft.top_k is None and draft.width is None:
        sizes["top_k"] = defaults.top_k
    return replace(draft, **sizes)


_USUAL_SIZES = DynamicSizes(total_token=60, depth=5, top_k=10)
_UPSTREAM = EvalScript(bench_name="mt_bench", dynamic_sizes=_USUAL_SIZES)
# The scripts that date from EAGLE-1 can still draft its static tree, if --tree-choices names it.
_SINCE_EAGLE1 = replace(_UPSTREAM, existed_in_eagle1=True)
_VICUNA = replace(_SINCE_EAGLE1, template="vicuna", temperature=1.0)
_LLAMA2 = replace(_SINCE_EAGLE1, template="llama2", system_prompt="llama2", temperature=1.0)
_LLAMA3 = replace(_UPSTREAM, system_prompt="llama2")
_MIXTRAL = replace(_SINCE_EAGLE1, template="llama2", temperature=1.0)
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
    _SPEC_BENCH_TREES, dynamic_sizes=_USUAL_SIZES, draft=DraftOptions(greedy_draft=True)
)

SCRIPTS = {
    "gen_ea_alpha": EvalScript(job="alpha"),
    "gen_ea_alpha_vicuna": replace(_VICUNA, job="alpha"),
    "gen_ea_alpha_llama2chat": replace(_LLAMA2, job="alpha"),
    "gen_ea_answer": EvalScript(),
    "gen_ea_answer_vicuna": _VICUNA,
    "gen_ea_answer_llama2chat": replace(_LLAMA2, temperature=0.0),
    "gen_ea_answer_llama3chat": _LLAMA3,
    "gen_ea_answer_mix": _MIXTRAL,
    "gen_ea_answer_ds": _UPSTREAM,
    "gen_ea_answer_qwen3": replace(
        _UPSTREAM, temperature=1.0, dynamic_sizes=DynamicSizes(total_token=32, depth=8, top_k=4)
    ),
    "gen_baseline_answer": EvalScript(job="baseline"),
    "gen_baseline_answer_vicuna": replace(_VICUNA, job="baseline"),
    "gen_baseline_answer_llama2chat": replace(_LLAMA2, job="baseline"),
    "gen_baseline_answer_llama3chat": replace(_LLAMA3, job="baseline"),
    "gen_baseline_answer_mix": replace(_MIXTRAL, job="baseline"),
    "inference_baseline": replace(_SPEC_BENCH, job="baseline"),
    # Spec-Bench runs transformers' assisted generation here.
    "inference_sps": replace(
        _SPEC_BENCH, draft=DraftOptions(drafter="model", schedule="heuristic"), accept="rejection"
    ),
    "inference_pld": replace(
        _SPEC_BENCH, draft=DraftOptions(drafter="lookup", tree="chain", levels=10)
    ),
    "inference_eagle": replace(_SPEC_BENCH_TREES, tree_choices=_EAGLE1_TREE),
    "inference_eagle2": _SPEC_BENCH_DYNAMIC,
    "inference_eagle3": _SPEC_BENCH_DYNAMIC,
    "inference_medusa": replace(
        _SPEC_BENCH_TREES,
        tree_choices=f"medusa_{_EAGLE1_TREE}",
        accept="typical",
        spellings={
            "--model-path": "--ea-model-path",
            "--base-model": "--base-model-path",
            "--medusa-choices": "--tree-choices",
        },
    ),
}
