"""Ask the target whether a divergence between two runs is a rounding tie or a real difference.

Two correct runs can diverge where the two best tokens have almost the same logit, because the
rounding error of a sum depends on the order of its terms. To judge a divergence, the target is run
once over the text that both runs share. If both runs' next tokens score within a tolerance of the
best token, it is a tie:

    gap = the best score - the lower score of the two tokens
    tolerance = 3 * epsilon * the largest absolute logit

Epsilon is the machine epsilon of the least precise floating-point type involved. A token's score is
its logit after any logits processors. If the runs sampled, the score also includes the Gumbel noise
that they drew for the token.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.records import Generation, Request
from eagle.core.target import Decoder, prefill_text
from eagle.core.tree import Tree
from eagle.errors import require
from eagle.evaluation.analysis.equality import Divergence, Output
from eagle.evaluation.run.answering import turn_seed
from eagle.migrations import cache_dtype_of
from eagle.models.loaded import Models
from eagle.models.opening import open_target
from eagle.options import SamplingParams, TargetOptions
from eagle.text.chat_templates import given_template
from eagle.text.prompt_images import Images
from eagle.text.token_prompt import TokenPrompt
from eagle.utils.sequences import common_prefix_length

_TOLERANCE_IN_EPSILONS = 3
# In float32, the rounding error after many layers is about 20 times the machine epsilon, so a
# smaller value than this would be too strict.
_MIN_EPSILON = 2.5e-6
# This dtype is assumed for a file that records none. It is the default of upstream EAGLE and of
# Spec-Bench.
_DTYPE_IF_UNRECORDED = "float16"


class TieJudge:
    """Loads the target of two runs, and judges their divergences.

    `runs` holds the options that each answer file records. For a file that another program wrote,
    they are an empty dictionary.
    """

    def __init__(self, options: TargetOptions, runs: Sequence[dict[str, Any]]) -> None:
        # `runs` holds the two files' recorded options, which are empty if another program wrote the
        # file. The target's template and the sampling come from the first file that has options.
        self._settings = runs[0] or runs[1]
        require(
            not any(run.get("rollouts") for run in runs),
            "no one set of weights wrote an RL run's rollouts, so their differences cannot be "
            "judged; leave out --base-model-path",
        )
        if options.chat_template:
            template = given_template(Path(options.chat_template))
        else:
            template = self._settings.get("chat_template")
        self._target = open_target(options, template)
        require(
            not self._target.needs_inputs,
            f"{self._target.name} reads inputs beside its tokens, such as audio or a source text, "
            "and ties are judged only for causal models",
        )
        models = Models(replace(options, kernels="plain"), target=self._target)
        require(
            not self._settings or any(self._is_target_of(run) for run in runs if run),
            f"{options.base_model_path} has other weights than the target of these answers, "
            f"{self._settings.get('base_model_path')}",
        )

        self._decoder = cast(Decoder, models.decoder)
        self._processors = models.processors(self._settings.get("generation_config", "none"))
        self._sampling = self._processors.resolved(_stored_sampling(self._settings))
        self._temperature = self._settings.get("temperature", 0.0)

        dtypes = [getattr(torch, run.get("dtype", _DTYPE_IF_UNRECORDED)) for run in runs]
        dtypes += [getattr(torch, run["server_dtype"]) for run in runs if "server_dtype" in run]
        dtypes.append(models.placement.dtype)
        if any(cache_dtype_of(run) == "bfloat16" for run in runs):
            dtypes.append(torch.bfloat16)
        self._epsilon = max(_MIN_EPSILON, *(torch.finfo(dtype).eps for dtype in dtypes))

        self._reason_not_to_judge = None
        if any(run.get("quantize", "none") != "none" for run in runs):
            # Quantization moves the logits far more than rounding does, so the tolerance for a tie
            # does not apply.
            self._reason_not_to_judge = (
                "a quantized run has no ties: only runs of one precision are equal"
            )
        elif self._temperature:
            self._reason_not_to_judge = _reason_if_draws_irreproducible(runs, models.hardware.kind)

    def judge(self, divergence: Divergence) -> dict[str, Any]:
        """Return a dictionary with a `verdict` of "tie" or "real", and the evidence for it.

        If the divergence cannot be judged, the dictionary has only a `reason`.
        """
        first, second = divergence.outputs
        if first is None or second is None:
            return {"verdict": "real", "reason": "only one file has this turn"}
        if self._reason_not_to_judge:
            return {"reason": self._reason_not_to_judge}
        if divergence.history is None:
            return {"reason": "the question is unknown; give --question-file"}

        prompt = self._target.chat.prompt(divergence.history, divergence.variables)
        # Under a JSON schema, the run may have added text to the prompt that makes the model skip
        # its reasoning.
        if self._sampling.json_schema and first.prompt_tokens != len(prompt):
            prompt = self._target.chat.with_thought_skipped(prompt)
        if any(output.prompt_tokens not in (None, len(prompt)) for output in (first, second)):
            return {"reason": "the prompt differs between the runs, or from the one rebuilt here"}
        return self._judge_outputs(divergence, prompt, first, second)

    def _is_target_of(self, run: dict[str, Any]) -> bool:
        weights = self._target.identity["target_weights"]
        has_same_fingerprint = run.get("target_fingerprint") == self._target.fingerprint
        return has_same_fingerprint and run.get("target_weights", weights) == weights

    def _judge_outputs(
        self, divergence: Divergence, prompt: TokenPrompt, first: Output, second: Output
    ) -> dict[str, Any]:
        """Find the first token at which two answers to a prompt differ, and judge that token."""
        has_token_ids = first.tokens is not None and second.tokens is not None
        if has_token_ids:
            first_tokens = list(first.tokens or [])
            second_tokens = list(second.tokens or [])
        else:
            first_tokens = self._target.chat.encode(first.text)
            second_tokens = self._target.chat.encode(second.text)

        position = common_prefix_length(first_tokens, second_tokens)
        if position == min(len(first_tokens), len(second_tokens)):
            # One answer is a prefix of the other, or their ids are equal.
            if not has_token_ids:
                # The shorter text may have ended at an EOS that tied with the other's next token,
                # or at a token limit. A text does not show which, so there is no verdict.
                return {"reason": "one text ends, at an EOS or a limit, where the other continues"}
            # Stored ids include any EOS, so the shorter answer was cut off before its EOS. Or else
            # the ids are equal, but the files store different texts for them. Neither is a tie.
            return {"verdict": "real", "reason": "one answer is cut off, or only the texts differ"}

        shared_answer = first_tokens[:position]
        rival_tokens = [first_tokens[position], second_tokens[position]]
        require(
            max(prompt.tokens + shared_answer + rival_tokens) < self._decoder.vocab_size,
            f"question {divergence.question_id} has ids outside the target's vocabulary",
        )
        logits = self._logits_after(prompt.tokens + shared_answer, prompt.images)
        answer = Generation(Request.of(prompt, self._sampling), tokens=shared_answer)
        scores = self._scores(logits, divergence, answer)

        # Both tokens are compared with the best one, so two equally wrong tokens are not a tie.
        gap = float(scores.max() - scores[rival_tokens].min())
        tolerance = _TOLERANCE_IN_EPSILONS * self._epsilon * float(logits.abs().max())
        best_score, second_best_score = scores.topk(2).values.tolist()
        return {
            "verdict": "tie" if gap <= tolerance else "real",
            "gap": gap,
            "top2_gap": best_score - second_best_score,
            "tolerance": tolerance,
        }

    @torch.inference_mode()
    def _logits_after(self, tokens: list[int], images: Images) -> Tensor:
        """Return the target's logits [vocab] for the token that follows a text."""
        output = prefill_text(self._decoder, torch.tensor(tokens), images=images)
        return output.logits[0, 0].float()  # A prefill returns only the last position's logits.

    def _scores(self, logits: Tensor, divergence: Divergence, answer: Generation) -> Tensor:
        """Return the scores [vocab] whose maximum is the token that the runs should have chosen.

        A score is the processed logit, plus the temperature times the turn's Gumbel noise.
        """
        run_seed = self._settings.get("seed", 0)
        seed = turn_seed(run_seed, divergence.question_id, divergence.choice, divergence.turn)
        noise = Noise([seed], [answer.length], len(logits), logits.device)

        # The logits processors take a draft tree, so they are given a tree that has only a root.
        answer.processors = self._processors.start(answer, self._decoder)
        root = Tree.of_roots(torch.zeros(1, dtype=torch.long, device=logits.device))
        with torch.inference_mode():
            _, processed = self._processors([answer], root, logits[None, None])

        noise_after_root = noise.after(depth=0)[0]  # [vocab]
        scores = processed[0, 0] + self._temperature * noise_after_root
        # A forbidden token gets a finite score, because JSON cannot hold an infinite gap.
        return scores.nan_to_num(neginf=-1e30)


def _stored_sampling(settings: dict[str, Any]) -> SamplingParams:
    names = [field.name for field in fields(SamplingParams)]
    return SamplingParams(**{name: settings[name] for name in names if name in settings})


def _reason_if_draws_irreproducible(runs: Sequence[dict[str, Any]], device: str) -> str | None:
    """Return why two sampled runs' draws cannot be reproduced on `device`, or None if they can."""
    first, second = runs
    if any(first.get(name) != second.get(name) for name in ("temperature", "seed", "device")):
        return "the runs sampled with different random numbers, so they are expected to differ"
    if any(run.get("tree") and run.get("accept", "exact") != "exact" for run in runs):
        return "only --accept exact draws plain sampling's tokens, so they are expected to differ"
    if first.get("device") != device:
        return f"the random numbers can be reproduced only with --device {first.get('device')}"
    if first.get("top_p") != 1 or first.get("sample_top_k") or first.get("min_p"):
        return "rounding may also move the edge of a filter such as --top-p, which is not judged"
    return None
