"""Run a caller's logits processors and stopping criteria down the tree.

They get the same calls as under transformers' `generate`: the whole batch, once for each position,
in order, and never a rejected draft. Those that keep state therefore still work. In return, a batch
advances only as far as all its rows accept their drafts.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from eagle.core.records import Generation
from eagle.core.tree import Tree
from eagle.logits.processors import Processors


class Lockstep(Processors):
    """The processors of one call of `generate`. The engine must get its rows in their order."""

    needs_whole_batch = True

    def __init__(
        self, ids: Tensor, processors: Any, criteria: Any, config: Any, room: int, streamer: Any
    ) -> None:
        super().__init__()
        # [batch, length] These are the ids that transformers' `generate` would have.
        self.ids = ids
        self.scores: tuple[Tensor, ...] = ()
        self.logits: tuple[Tensor, ...] = ()
        self._processors, self._criteria, self._config = processors, criteria, config
        self._streamer = streamer
        self._start, self._end = ids.shape[1], ids.shape[1] + room
        self._unfinished = torch.ones(len(ids), dtype=torch.bool, device=ids.device)
        self._lengths: dict[int, int] = {}  # The answer length of each finished row.
        has_eos = any(hasattr(each, "eos_token_id") for each in criteria)
        self._padding = config._pad_token_tensor if has_eos else None

    def has_ended(self, generation: Generation) -> bool:
        return self._lengths.get(generation.request_id) == len(generation.tokens)

    def __call__(
        self, answers: Sequence[Generation], tree: Tree, logits: Tensor
    ) -> tuple[Tree, Tensor]:
        """Leave each node on the way only its chosen token, and let no deeper draft match."""
        at_work = self.ids.new_tensor([answer.request_id for answer in answers])
        chosen = torch.zeros_like(logits)
        rows = torch.arange(len(at_work), device=logits.device)
        node, token = torch.zeros_like(rows), torch.zeros_like(rows)
        walking = torch.ones_like(rows, dtype=torch.bool)
        while True:
            whole = logits.new_zeros(len(self.ids), logits.shape[2], dtype=torch.float32)
            whole[at_work] = logits[rows, node].float()
            token = self._step(whole.to(self.ids.device))[at_work].to(token).where(walking, token)
            chosen[rows, node, token] = 1
            walking = self._at_work()[at_work].to(walking)
            found, child = (tree.children_of(node) & (tree.tokens == token[:, None])).max(1)
            if not (walking.any() and found[walking].all()):
                is_reached = tree.depths <= tree.depths[rows, node, None]
                return replace(tree, tokens=tree.tokens.where(is_reached, -1)), chosen
            node = child.where(walking, node)

    def _at_work(self) -> Tensor:
        """Without an EOS to pad with, transformers runs finished rows until all are finished."""
        if self._padding is None:
            return self._unfinished.any().expand_as(self._unfinished)
        return self._unfinished

    def _step(self, logits: Tensor) -> Tensor:
        config = self._config
        if config.return_dict_in_generate and config.output_logits:
            self.logits += (logits.clone(),)
        scores = self._processors(self.ids, logits)
        if config.return_dict_in_generate and config.output_scores:
            self.scores += (scores,)
        tokens = scores.softmax(-1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(-1)
        if self._padding is not None:
            tokens = tokens.where(self._unfinished, self._padding)
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)
        if self._streamer is not None:
            self._streamer.put(tokens.cpu())
        ended = self._criteria(self.ids, self.scores or None) | (self.ids.shape[1] >= self._end)
        self._unfinished = self._unfinished & ~ended
        for row in (~self._at_work()).nonzero()[:, 0].tolist():
            self._lengths.setdefault(row, self.ids.shape[1] - self._start)
        return tokens
