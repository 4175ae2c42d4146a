"""Ask the target whether a divergence is a rounding tie or a real difference."""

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
from eagle.evaluation.analysis.equality import Divergence
from eagle.evaluation.run.answering import turn_seed
from eagle.models.loaded import Models
from eagle.models.opening import open_target
from eagle.options import SamplingParams, TargetOptions
from eagle.text.chat_templates import given_template
from eagle.utils.sequences import common_prefix_length

# A tie is a gap of at most this many times epsilon times the largest logit. Epsilon is that of the
# less precise run.
_UNITS = 3
_FINEST = 2.5e-6  # In float32, the error after many layers reaches 20 epsilons.
_FOREIGN_DTYPE = "float16"  # Upstream and Spec-Bench load this type by default.


class TieJudge:
    def __init__(self, options: TargetOptions, runs: Sequence[dict[str, Any]]) -> None:
        self._settings = settings = runs[0] or runs[1]
        given = options.chat_template
        template = given_template(Path(given)) if given else settings.get("chat_template")
        self._target = open_target(options, template)
        require(
            not self._target.needs_inputs,
            f"{self._target.name} has an encoder, and ties are judged only for causal models",
        )
        models = Models(replace(options, kernels="plain"), target=self._target)
        own = self._target.fingerprint, self._target.identity["target_weights"]
        stored = [(r.get("target_fingerprint"), r.get("target_weights", own[1])) for r in runs if r]
        require(
            own in stored or not settings,
            f"{options.base_model_path} has other weights than the target of these answers, "
            f"{settings.get('base_model_path')}",
        )
        placement, self._decoder = models.placement, cast(Decoder, models.decoder)
        self._processors = models.processors(settings.get("generation_config", "none"))
        stored_sampling = {
            f.name: settings[f.name] for f in fields(SamplingParams) if f.name in settings
        }
        self._sampling = self._processors.resolved(SamplingParams(**stored_sampling))
        types = [getattr(torch, run.get("dtype", _FOREIGN_DTYPE)) for run in runs]
        self._unit = max(_FINEST, *(torch.finfo(each).eps for each in [*types, placement.dtype]))
        self._temperature = settings.get("temperature", 0.0)
        self._obstacle = _obstacle(runs, placement.device.type) if self._temperature else None
        if any(run.get("quantize", "none") != "none" for run in runs):
            self._obstacle = "a quantized run has no ties: only runs of one precision are equal"

    def judge(self, divergence: Divergence) -> dict[str, Any]:
        """Return a `verdict` of "tie" or "real", or a `verdict` of None with a `reason`."""
        ours, theirs = divergence.outputs
        if not (ours and theirs):
            return {"verdict": "real", "reason": "only one file has this turn"}
        if self._obstacle or divergence.history is None:
            return {"reason": self._obstacle or "the question is unknown; give --question-file"}
        prompt = self._target.chat.prompt(divergence.history, divergence.variables)
        if self._sampling.json_schema and ours.prompt_tokens != len(prompt):
            prompt = self._target.chat.at_content(prompt)
        if {ours.prompt_tokens, theirs.prompt_tokens} - {None, len(prompt)}:
            return {"reason": "the prompt differs between the runs, or from the one rebuilt here"}
        exact = ours.tokens is not None and theirs.tokens is not None
        answers = [
            list(each.tokens or []) if exact else self._target.chat.encode(each.text)
            for each in (ours, theirs)
        ]
        at = common_prefix_length(*answers)
        if at == min(map(len, answers)):
            if not exact:
                return {"reason": "one text ends, at an EOS or a limit, where the other continues"}
            return {"verdict": "real", "reason": "one answer is cut off, or only the texts differ"}
        tokens = prompt.tokens + answers[0][:at] + [each[at] for each in answers]
        require(
            max(tokens) < self._decoder.vocab_size,
            f"question {divergence.question_id} has ids outside the target's vocabulary",
        )
        logits = self._logits_after(tokens[:-2])
        scores = self._scores(
            logits, divergence, Generation(Request.of(prompt, self._sampling), 0, answers[0][:at])
        )
        # Both tokens are compared with the best one, so two equally wrong tokens are not a tie.
        gap = float(scores.max() - scores[tokens[-2:]].min())
        tolerance = _UNITS * self._unit * float(logits.abs().max())
        best, second = scores.topk(2).values.tolist()
        verdict = "tie" if gap <= tolerance else "real"
        return {"verdict": verdict, "gap": gap, "top2_gap": best - second, "tolerance": tolerance}

    @torch.inference_mode()
    def _logits_after(self, tokens: list[int]) -> Tensor:
        return prefill_text(self._decoder, torch.tensor(tokens)).logits[0, 0].float()

    def _scores(self, logits: Tensor, divergence: Divergence, answer: Generation) -> Tensor:
        """Return the scores whose maximum the run chose, in units of logits."""
        settings = self._settings
        seed = turn_seed(
            settings.get("seed", 0), divergence.question_id, divergence.choice, divergence.turn
        )
        noise = Noise([seed], [answer.length], len(logits), logits.device)
        answer.processors = self._processors.start(answer, self._decoder)
        root = Tree.of_roots(torch.zeros(1, dtype=torch.long, device=logits.device))
        with torch.inference_mode():
            _, processed = self._processors([answer], root, logits[None, None])
        scores = processed[0, 0] + self._temperature * noise.after(0)[0]
        return scores.nan_to_num(neginf=-1e30)


def _obstacle(runs: Sequence[dict[str, Any]], device: str) -> str | None:
    """Return the reason why sampled runs cannot be replayed, or None if they can."""
    ours, theirs = runs
    if any(ours.get(name) != theirs.get(name) for name in ("temperature", "seed", "device")):
        return "the runs sampled with different random numbers, so they are expected to differ"
    if any(run.get("tree") and run.get("accept", "exact") != "exact" for run in runs):
        return "only --accept exact draws plain sampling's tokens, so they are expected to differ"
    if ours.get("device") != device:
        return f"the random numbers can be reproduced only with --device {ours.get('device')}"
    if ours.get("top_p") != 1 or ours.get("sample_top_k") or ours.get("min_p"):
        return "rounding may also move the edge of a filter such as --top-p, which is not judged"
    return None
