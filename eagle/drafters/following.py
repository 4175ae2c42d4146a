"""Keep a head in step with a target whose weights are updated.

A head reads the target's embeddings and output layer where they lie, and `Models` refills any copy
of the output layer. That leaves three things: the embeddings that the head looked up in advance,
its compiled levels, and its own weights if it is the target's MTP head and the update brings them.
"""

from torch import Tensor

from eagle.heads.base import HeadDrafter
from eagle.heads.compiled import CompiledHead
from eagle.heads.storage import StoredHead
from eagle.models.refill import refill
from eagle.models.target import Target
from eagle.nn.stack import refresh_fused_stacks


class HeadFollower:
    """Gives a head the embeddings that it needs in advance, and renews what an update outdates."""

    def __init__(self, drafter: HeadDrafter, stored: StoredHead, target: Target) -> None:
        self.compiled: CompiledHead | None = None
        self._drafter = drafter
        self._stored = stored
        self._target = target
        self._mtp_tensors = target.updated_mtp_tensors
        self._embeddings_by_ids: dict[str, Tensor] = {}
        drafter.head.read_embeddings(self._embed)

    def follow_target(self) -> None:
        head = self._drafter.head
        if self._target.updated_mtp_tensors is not self._mtp_tensors:
            self._mtp_tensors = self._target.updated_mtp_tensors
            if self._stored.take_mtp_tensors_of(self._target):
                blueprint = self._stored.kind.empty(self._stored.config)
                refill(head, blueprint, self._stored.weights().get, self._drafter.like)
                refresh_fused_stacks(head)

        head.read_embeddings(self._embed)
        if self.compiled:
            self.compiled.refresh()

    def _embed(self, tokens: Tensor) -> Tensor:
        """Look up `tokens`, always into the same tensor, whose address a CUDA graph may hold."""
        embeddings = self._drafter.embed(tokens.to(self._drafter.like.device))
        kept = self._embeddings_by_ids.setdefault(repr(tokens.tolist()), embeddings)
        return kept.copy_(embeddings)
