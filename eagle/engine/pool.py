"""An engine's pool of cache: how many pages it holds, and which prefixes it keeps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.core.pages import PAGE, Ahead, PageStore, PageTable, pages_for
from eagle.core.records import Generation
from eagle.engine.prefixes import Match, Prefix, Prefixes


@dataclass(frozen=True)
class PoolLimits:
    tokens: int | None = None  # Requests wait rather than hold more. A lone request never waits.
    reserved: int = 0  # The target's store starts with room for this many tokens.
    prefixes: int | None = None  # The most texts that are kept for later prompts.


class FeatureRows(PageTable):
    """The target's features of each row. A drafter reads those of a shared prefix from here.

    These pages are taken and shared as the target's are, so they also measure the pool. In plain
    decoding they do only that, and hold nothing.
    """

    def append(self, features: Tensor | None, counts: Sequence[int]) -> None:
        """Add the first `counts[row]` of `features` [rows, n, width] to each row."""
        self._write(features, max(counts))
        self.commit(None, counts)

    def append_ahead(self, features: Tensor | None, ahead: Ahead) -> None:
        self._write(features, ahead.most)
        self.commit_ahead(None, ahead)

    def _write(self, features: Tensor | None, count: int) -> None:
        self.make_room(count)
        if features is None:
            return
        tensor, start = self.store.tensor("features", 1, features[:, None]), self.host_lengths[0]
        if len(features) == 1 and start == self.longest and start % PAGE + count <= PAGE:
            page, first = self.pages[0][start // PAGE].number, start % PAGE
            tensor[page, 0, 0, first : first + count] = features[0, :count]
        else:
            pages, places = self.locate(
                self.lengths[:, None] + torch.arange(count, device=self.device)
            )
            tensor[:, 0, 0][pages, places] = features[:, :count]

    def read(self, rows: slice = slice(None)) -> Tensor:
        """Return [rows, longest, width]."""
        longest = max(self.host_lengths[rows])
        table = self.table(longest)[rows]
        found = self.store.tensors["features"].index_select(0, table.flatten())
        return found.view(len(table), table.shape[1] * PAGE, -1)[:, :longest]


class CachePool:
    """Each engine has its own, so two engines never share a prefix."""

    def __init__(self, limits: PoolLimits, device: torch.device, state_tokens: int = 0) -> None:
        self.limits, self._device = limits, device
        self.state_pages = pages_for(state_tokens)  # Each row and each prefix counts these too.
        self.pages = math.inf if limits.tokens is None else pages_for(limits.tokens)
        self._store, self._prefixes = PageStore(), Prefixes()
        if limits.tokens is not None:
            self._store.limit_to(limits.tokens)

    @property
    def tokens_held(self) -> int:
        """The slots of the running rows and of the kept prefixes. Shared ones count once."""
        return self._store.pages_in_use * PAGE

    def new_rows(self, rows: int) -> FeatureRows:
        return FeatureRows(self._store, rows, self._device)

    def match(self, answer: Generation) -> Match | None:
        """The last token of the context always runs, because its logits are needed."""
        if answer.request.scores_prompt and not answer.tokens:
            return None
        tokens = answer.context[:-1]
        matches = [self._prefixes.match(scope_of(answer), tokens)]
        if earlier := answer.request.earlier_text:
            scope = scope_of(answer, earlier.cache_salt)
            matches.append(self._prefixes.match(scope, tokens[: earlier.length]))
        return max(filter(None, matches), key=lambda match: match.length, default=None)

    def keep(self, answer: Generation, tokens: Sequence[int], prefix: Prefix) -> None:
        self._prefixes.add(scope_of(answer), tokens, prefix)
        if self.limits.prefixes is not None and len(self._prefixes) > self.limits.prefixes:
            self._prefixes.drop_oldest()

    def shrink(self, rows: int) -> bool:
        """Drop prefixes until they and the running `rows` fit. Return whether that was enough."""
        while self._is_full(rows) and self._prefixes:
            self._prefixes.drop_oldest()
        return not self._is_full(rows)

    def _is_full(self, rows: int) -> bool:
        states = self.state_pages * (rows + len(self._prefixes))
        return self._store.pages_in_use + states > self.pages

    def forget_drafters(self) -> None:
        """A drafter has been replaced, so its work on the prefixes no longer holds."""
        self._prefixes.forget_drafters()

    def clear(self) -> None:
        self._prefixes = Prefixes()


def scope_of(answer: Generation, cache_salt: str | None = None) -> str:
    """Name the texts that an answer shares with, under its own salt or under `cache_salt`.

    A plain request keeps no features, so it shares nothing with one that drafts.
    """
    salt = answer.request.cache_salt if cache_salt is None else cache_salt
    inputs = answer.request.inputs
    return repr((answer.request.speculates, salt, inputs.key if inputs else None))
