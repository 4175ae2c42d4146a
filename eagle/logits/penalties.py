"""Penalties on the tokens that a text already has. They never wait for the device."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from eagle.core.processor import LogitsProcessor, Nodes
from eagle.core.tensors import to_device


@dataclass(frozen=True)
class RepetitionPenalty(LogitsProcessor):
    """It applies to the tokens of the prompt and of the answer (Keskar et al., 2019)."""

    penalty: float

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        answer = nodes.answer
        ids, counts = nodes.counts([*{*answer.request.prompt, *answer.tokens}], logits.shape[1])
        own = logits[:, ids]
        logits[:, ids] = _penalized(own, self.penalty).where(counts > 0, own)


@dataclass(frozen=True)
class SourceReward(LogitsProcessor):
    """transformers' encoder_repetition_penalty, which favours the tokens of the source."""

    factor: float
    source: Sequence[int]

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        ids = to_device(self.source, logits.device)
        logits[:, ids] = _penalized(logits[:, ids], 1 / self.factor)


@dataclass(frozen=True)
class CountPenalties(LogitsProcessor):
    """OpenAI's presence and frequency penalties. They count only the answer's tokens."""

    presence: float
    frequency: float

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        ids, counts = nodes.counts(nodes.answer.tokens, logits.shape[1])
        logits[:, ids] = logits[:, ids] - self.frequency * counts - self.presence * (counts > 0)


def _penalized(logits: Tensor, penalty: float) -> Tensor:
    return (logits * penalty).where(logits < 0, logits / penalty)
