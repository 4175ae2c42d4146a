"""An engine's cache pool, which limits the memory of its requests and keeps prefixes for reuse.

The pool does not own the target's KV cache. It owns a store of the target's features, whose pages
are taken, shared and freed exactly as the target's are. Counting its own pages therefore counts the
target's, whatever kind of cache the target has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.core.pages import PAGE, Ahead, PageStore, PageTable, pages_for
from eagle.core.records import Generation
from eagle.core.tensors import to_device
from eagle.engine.prefixes import Match, Prefix, Prefixes
from eagle.text.prompt_images import Images, image_across


@dataclass(frozen=True)
class PoolLimits:
    """The limits on an engine's cache memory. None means no limit."""

    tokens: int | None = None
    """The most tokens to cache. New requests wait for room, but a lone request may exceed this."""
    reserved: int = 0
    """The target's cache is allocated for this many tokens at the start."""
    prefixes: int | None = None
    """At most this many finished texts are kept for later prompts."""


class FeatureRows(PageTable):
    """The target's features for every token of each row.

    When a prompt reuses a cached prefix, the drafters get that prefix's features from here. Plain
    decoding stores no features, but still takes the pages, so that the pool can count them.
    """

    def append(self, features: Tensor | None, counts: Sequence[int]) -> None:
        """Add the first `counts[row]` of `features` [rows, tokens, width] to each row.

        If `features` is None, the rows grow and take pages, but nothing is stored.
        """
        self._write(features, max(counts))
        self.commit(path=None, counts=counts)  # The features are already in their final slots.

    def append_ahead(self, features: Tensor | None, ahead: Ahead) -> None:
        """Add features, as `append` does, before the host knows how many tokens each row accepted.

        `ahead.counts` holds those numbers on the device, and `ahead.max_count` is an upper bound on
        them.
        """
        self._write(features, ahead.max_count)
        self.commit_ahead(path=None, ahead=ahead)  # The features are already in their final slots.

    def _write(self, features: Tensor | None, count: int) -> None:
        """Copy `features[:, :count]` into the scratch slots that follow each row's text."""
        self.make_room(count)
        if features is None:
            return
        # A store's tensors are [pages, planes, heads, PAGE, width], where a plane is one layer's
        # keys or values. Features need only one plane and one head, so those two axes are dropped.
        stored = self.store.tensor("features", planes=1, like=features[:, None])[:, 0, 0]

        start = self.host_lengths[0]
        page_index, offset = divmod(start, PAGE)
        # `self.longest` is an upper bound on the row's length. It equals `start` only if the host
        # has counted all the tokens that the device has committed.
        is_one_row_of_known_length = len(features) == 1 and start == self.longest
        if is_one_row_of_known_length and offset + count <= PAGE:
            # This common case needs only a slice, which is much cheaper than indexing with tensors.
            page = self.pages[0][page_index]
            stored[page.number, offset : offset + count] = features[0, :count]
        elif count == 1 and not self._max_uncounted_tokens:
            # A step without drafts adds one token to each row, whose place the host knows.
            places = [
                pages[length // PAGE].number * PAGE + length % PAGE
                for pages, length in zip(self.pages, self.host_lengths, strict=True)
            ]
            stored.flatten(0, 1).index_copy_(0, to_device(places, self.device), features[:, 0])
        else:
            slots = self.lengths[:, None] + torch.arange(count, device=self.device)
            pages, offsets = self.locate(slots)
            stored[pages, offsets] = features[:, :count]

    def read(self, rows: slice = slice(None)) -> Tensor:
        """Return the features of these rows as one padded tensor [rows, longest, width]."""
        longest = max(self.host_lengths[rows])
        table = self.table(longest)[rows]
        row_count, pages_per_row = table.shape
        pages = self.store.tensors["features"].index_select(0, table.flatten())
        return pages.view(row_count, pages_per_row * PAGE, -1)[:, :longest]


class CachePool:
    """Counts one engine's pages, and keeps its prefixes. Two engines never share a prefix."""

    def __init__(self, limits: PoolLimits, device: torch.device, state_tokens: int = 0) -> None:
        self.limits = limits
        self.pages = math.inf if limits.tokens is None else pages_for(limits.tokens)
        # A model with recurrent layers keeps a fixed-size state for each row and each cached
        # prefix. One such state counts as this many pages.
        self.state_pages = pages_for(state_tokens)
        self._device = device
        self._prefixes = Prefixes()
        self._store = PageStore()
        if limits.tokens is not None:
            self._store.limit_to(limits.tokens)

    @property
    def tokens_held(self) -> int:
        """The number of slots in the running rows and the prefixes. A shared page counts once."""
        return self._store.pages_in_use * PAGE

    def new_rows(self, rows: int) -> FeatureRows:
        return FeatureRows(self._store, rows, self._device)

    def match(self, answer: Generation) -> Match | None:
        """Find the cached prefix from which a request can skip the most tokens."""
        if answer.request.scores_prompt and not answer.tokens:
            return None  # Scoring a prompt needs the logits of every token, so none can be skipped.

        # The last token of the context must always run, because its logits are needed.
        tokens = answer.cache_keys[:-1]
        images = answer.request.images
        matches = [
            self._prefixes.match(cache_scope_of(answer), _before_split_image(tokens, images))
        ]
        # A request that quotes an earlier exchange may also reuse the cache of that exchange, even
        # though it is stored under another salt.
        earlier_text = answer.request.earlier_text
        if earlier_text:
            earlier_scope = cache_scope_of(answer, earlier_text.cache_salt)
            quoted = _before_split_image(tokens[: earlier_text.length], images)
            matches.append(self._prefixes.match(earlier_scope, quoted))
        return max(filter(None, matches), key=lambda match: match.length, default=None)

    def keep(self, answer: Generation, prefix: Prefix) -> None:
        """Keep `prefix`, the cache of the answer's context, for later requests to reuse.

        Only requests for which `cache_scope_of` gives the same result as for `answer` can reuse it.
        """
        self._prefixes.add(cache_scope_of(answer), answer.cache_keys, prefix)
        if self.limits.prefixes is not None and len(self._prefixes) > self.limits.prefixes:
            self._prefixes.drop_oldest()

    def drop_prefixes_to_fit(self, rows: int) -> bool:
        """Drop old prefixes until the pool is within its limit, and return whether it now is.

        `rows` is the number of running requests.
        """
        while self._is_over_limit(rows) and self._prefixes:
            self._prefixes.drop_oldest()
        return not self._is_over_limit(rows)

    def _is_over_limit(self, rows: int) -> bool:
        state_pages = self.state_pages * (rows + len(self._prefixes))
        return self._store.pages_in_use + state_pages > self.pages

    def forget_drafters(self) -> None:
        """Drop the drafters' part of every prefix. Call this when a drafter has been replaced."""
        self._prefixes.forget_drafters()

    def clear(self) -> None:
        self._prefixes = Prefixes()


def _before_split_image(tokens: list[int], images: Images) -> list[int]:
    """Return the start of a text without its last image, if `tokens` hold only a part of that."""
    image = image_across(len(tokens), images)
    return tokens[: image.start] if image else tokens


def cache_scope_of(answer: Generation, cache_salt: str | None = None) -> str:
    """Return a name that is equal for exactly those requests which may share prefixes.

    Such requests have the same cache salt, and the same inputs besides the prompt, such as audio or
    a source text. They also have the same value of `speculates`, because a plain request stores no
    features. If `cache_salt` is given, it is used in place of the request's own salt.
    """
    request = answer.request
    salt = request.cache_salt if cache_salt is None else cache_salt
    inputs_key = request.inputs.key if request.inputs else None
    return repr((request.speculates, salt, inputs_key))
