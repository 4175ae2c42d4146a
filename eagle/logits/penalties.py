"""Processors that change the logits of the tokens that a text already has.

A node's text includes the drafts on its path. Those are counted on the device, so no processor in
this file makes the host wait.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.core.processor import LogitsProcessor, Nodes
from eagle.core.tensors import to_device


@dataclass(frozen=True)
class RepetitionPenalty(LogitsProcessor):
    """A penalty on every token that occurs in the prompt or the answer (Keskar et al., 2019).

    A positive logit is divided by `penalty`, and a negative one is multiplied by it.
    """

    penalty: float

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        seen_tokens = {*nodes.answer.request.prompt, *nodes.answer.tokens}
        # `ids` lists the seen tokens and all the tree's drafts. `counts` [nodes, ids] is above 0
        # where a token occurs in a node's text, so a draft on another branch is not penalized.
        ids, counts = nodes.counts(list(seen_tokens), vocab_size=logits.shape[1])

        selected = logits[:, ids]
        logits[:, ids] = torch.where(counts > 0, _penalized(selected, self.penalty), selected)


@dataclass(frozen=True)
class SourceReward(LogitsProcessor):
    """A reversed repetition penalty, which favours the tokens of the user's text, `source`.

    This is transformers' `encoder_repetition_penalty`. A `factor` above 1 raises their logits.
    """

    factor: float
    source: Sequence[int]

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        ids = to_device(self.source, logits.device)
        logits[:, ids] = _penalized(logits[:, ids], 1 / self.factor)


@dataclass(frozen=True)
class CountPenalties(LogitsProcessor):
    """OpenAI's presence and frequency penalties, which count only the answer's tokens.

    A token that occurs n > 0 times loses `presence + n * frequency` from its logit.
    """

    presence: float
    frequency: float

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        # `counts` [nodes, ids] says how often each token of `ids` occurs in each node's answer.
        ids, counts = nodes.counts(nodes.answer.tokens, vocab_size=logits.shape[1])
        frequency_penalty = self.frequency * counts
        presence_penalty = torch.where(counts > 0, self.presence, 0.0)
        logits[:, ids] = logits[:, ids] - frequency_penalty - presence_penalty


def _penalized(logits: Tensor, penalty: float) -> Tensor:
    """Scale logits so that a `penalty` above 1 lowers them, whatever their sign is."""
    return torch.where(logits < 0, logits * penalty, logits / penalty)
