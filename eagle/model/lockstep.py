"""Run the logits processors and stopping criteria of transformers' `generate` down a draft tree.

The caller's processors and criteria get the same calls as under `generate`'s own loop: the whole
batch, once for each position, in order, and never with a rejected draft. Those that keep state
therefore still work. The price is that the rows move in lockstep, so a round advances only as far
as all its rows accept their drafts.

`Lockstep.ids` [batch, length] holds each row's prompt and the tokens chosen so far, as `input_ids`
does in `generate`'s own loop.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from eagle.core.records import Generation
from eagle.core.tree import Tree
from eagle.logits.processors import Processors
from eagle.models.hf.custom_generate import pad_token_of

_NO_TOKEN = -1  # A node with this token matches nothing that the target chooses.


class Lockstep(Processors):
    """The replacement for the engine's logits processors during one call of `generate`.

    This class chooses every token itself, as `generate` would. It then hands the engine one-hot
    logits, so that the engine's greedy decoding picks the same tokens. Submit the batch's rows in
    order to a new engine, so that a request's id equals its row in the batch.
    """

    needs_whole_batch = True

    def __init__(
        self,
        input_ids: Tensor,
        *,
        processors: Any,
        criteria: Any,
        config: Any,
        max_new_tokens: int,
        streamer: Any,
    ) -> None:
        super().__init__()
        # `ids`, `scores` and `logits` grow with each token. They are what `generate` returns.
        self.ids = input_ids  # [batch, length]
        self.scores: tuple[Tensor, ...] = ()
        self.logits: tuple[Tensor, ...] = ()

        self._processors = processors
        self._criteria = criteria
        self._config = config
        self._streamer = streamer
        self._prompt_length = input_ids.shape[1]
        self._max_length = self._prompt_length + max_new_tokens
        self._unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
        self._final_lengths: dict[int, int] = {}  # This maps an ended row to its answer's length.

        stops_at_eos = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._pad_token = pad_token_of(config) if stops_at_eos else None

    def has_ended(self, generation: Generation) -> bool:
        """Say whether an answer has reached the token at which `generate` would end its row."""
        return self._final_lengths.get(generation.request_id) == len(generation.tokens)

    def __call__(
        self, answers: Sequence[Generation], tree: Tree, logits: Tensor
    ) -> tuple[Tree, Tensor]:
        """Walk down the tree and choose a token at each level, until one of them was not drafted.

        `logits` is [rows, nodes, vocab], with a row for each answer that is still running. The
        returned logits are 1 at each chosen token and 0 elsewhere. In the returned tree, every node
        below the level where the walk stopped holds `_NO_TOKEN`, so that the engine cannot accept
        it.
        """
        # The rows were submitted in order, so a request's id is its row in `generate`'s batch.
        batch_rows = self.ids.new_tensor([answer.request_id for answer in answers])
        rows = torch.arange(len(answers), device=logits.device)
        forced_logits = torch.zeros_like(logits)
        node = torch.zeros_like(rows)  # Every row starts at the root.
        token = torch.zeros_like(rows)
        is_walking = torch.ones_like(rows, dtype=torch.bool)

        while True:
            # The caller's processors see the whole batch. Rows that have ended get zeros.
            batch_logits = logits.new_zeros(len(self.ids), logits.shape[2], dtype=torch.float32)
            batch_logits[batch_rows] = logits[rows, node].float()
            batch_tokens = self._choose_tokens(batch_logits.to(self.ids.device))

            # A row that has ended during this walk keeps its last node and token.
            token = batch_tokens[batch_rows].to(token).where(is_walking, token)
            forced_logits[rows, node, token] = 1
            is_walking = self._running_rows()[batch_rows].to(is_walking)

            is_matching_child = tree.children_of(node) & (tree.tokens == token[:, None])
            has_match, matching_child = is_matching_child.max(1)
            if not is_walking.any() or not has_match[is_walking].all():
                break
            node = matching_child.where(is_walking, node)

        is_reached = tree.depths <= tree.depths[rows, node, None]
        return replace(tree, tokens=tree.tokens.where(is_reached, _NO_TOKEN)), forced_logits

    def _running_rows(self) -> Tensor:
        """Return a mask [batch] of the rows that `generate` would still decode.

        Without a token to pad with, transformers decodes every row until all of them are finished.
        """
        if self._pad_token is None:
            return self._unfinished.any().expand_as(self._unfinished)
        return self._unfinished

    def _choose_tokens(self, logits: Tensor) -> Tensor:
        """Do one step of `generate`'s loop on `logits` [batch, vocab], and return its tokens."""
        config = self._config
        if config.return_dict_in_generate and config.output_logits:
            self.logits += (logits.clone(),)
        scores = self._processors(self.ids, logits)
        if config.return_dict_in_generate and config.output_scores:
            self.scores += (scores,)

        tokens = scores.softmax(-1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(-1)
        if self._pad_token is not None:
            tokens = tokens.where(self._unfinished, self._pad_token)
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)
        if self._streamer is not None:
            self._streamer.put(tokens.cpu())

        self._note_ended_rows()
        return tokens

    def _note_ended_rows(self) -> None:
        """Apply the stopping criteria, and record the answer's length for each row that has ended.

        A row is finished once it meets a criterion or the length limit. It normally ends there too.
        But without a token to pad with, a finished row keeps running until all rows are finished.
        """
        length = self.ids.shape[1]
        meets_criteria = self._criteria(self.ids, self.scores if self.scores else None)
        is_finished = meets_criteria | (length >= self._max_length)
        self._unfinished = self._unfinished & ~is_finished

        ended_rows = (~self._running_rows()).nonzero()[:, 0]
        for row in ended_rows.tolist():
            self._final_lengths.setdefault(row, length - self._prompt_length)
