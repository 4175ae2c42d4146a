"""Tree attention over a KV cache, split along the keys as in Flash-Decoding.

A few tokens are too little work to fill a GPU, so several programs each attend to a part of the
cached keys. One more program attends to the new keys, and writes them to the cache. A second
kernel then merges the parts by their log-sum-exps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle.backends.cuda.kernels.launching import on_its_device
from eagle.core.tree_mask import TreeMask

_KEYS = 64  # A program reads this many keys in each step, or fewer if they are wide.
_TILE_BYTES = 16384  # Five such tiles fit in the 99 kB of shared memory that sm_86 and sm_89 have.
_MOST_PARTS = 16
_ENOUGH_PROGRAMS = 256


@on_its_device
def tree_attention(
    query: Tensor,  # [rows, heads, tokens, head_dim]
    key: Tensor,  # [rows, kv_heads, tokens, head_dim]
    value: Tensor,
    cache: Tensor,  # [pages, 2, kv_heads, slots, head_dim] One layer's part of a `PageStore`.
    table: Tensor,  # [rows, n] Each row's pages.
    lengths: Tensor,  # [rows] The lengths of the prefixes.
    mask: TreeMask,
    window: int | None = None,
    sinks: Tensor | None = None,  # [heads] A score that only takes weight from the keys.
) -> Tensor:
    """Store `key` and `value` in the cache. Return the attention's output, shaped like `query`."""
    (rows, heads, tokens, size), kv_heads = query.shape, key.shape[1]
    group, channels = heads // kv_heads, max(16, triton.next_power_of_2(size))
    visible, keys = mask.visible, max(16, min(_KEYS, _TILE_BYTES // (channels * query.itemsize)))
    queries = 16 if tokens * group <= 48 else keys
    blocks = triton.cdiv(tokens * group, queries)
    span = min(table.shape[1] * cache.shape[3], window or 2**31)
    wanted = min(_ENOUGH_PROGRAMS // (rows * kv_heads * blocks), 1 + triton.cdiv(span, _KEYS))
    parts = max(2, min(wanted, _MOST_PARTS))
    partial = query.new_empty(rows * tokens * heads, parts, size, dtype=torch.float32)
    log_sums = partial.new_empty(len(partial), parts)
    _attend[rows * kv_heads, blocks, parts](
        query=query,
        key=key,
        value=value,
        cached_keys=cache[:, 0],
        cached_values=cache[:, 1],
        table=table,
        lengths=lengths,
        visible=visible,
        depths=mask.depths,
        partial=partial,
        log_sums=log_sums,
        query_row=query.stride(0),
        query_head=query.stride(1),
        query_token=query.stride(2),
        key_row=key.stride(0),
        key_head=key.stride(1),
        key_token=key.stride(2),
        value_row=value.stride(0),
        value_head=value.stride(1),
        value_token=value.stride(2),
        mask_row=visible.stride(0),
        mask_token=visible.stride(1),
        depth_row=mask.depths.stride(0),
        tokens=tokens,
        earlier=visible.shape[2] - tokens,
        pages=table.shape[1],
        page_stride=cache.stride(0),
        scale=size**-0.5,
        KV_HEADS=kv_heads,
        GROUP=group,
        SIZE=size,
        CHANNELS=channels,
        QUERIES=queries,
        KEYS=keys,
        WINDOW=window or 0,
        PAGE=cache.shape[3],
        num_stages=2 if keys * channels * query.itemsize <= _TILE_BYTES else 1,
    )
    out = query.new_empty(rows, tokens, heads, size)
    sizes = 0 if sinks is None else heads, size, channels, _MOST_PARTS
    sinks = log_sums if sinks is None else sinks
    _merge[(len(partial),)](partial, log_sums, sinks, out, parts, *sizes, num_warps=1)
    return out.transpose(1, 2)


@triton.jit(do_not_specialize=["mask_row", "mask_token", "depth_row", "tokens", "earlier", "pages"])
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    visible: tl.tensor,
    depths: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    query_row: int,  # These twelve are strides.
    query_head: int,
    query_token: int,
    key_row: int,
    key_head: int,
    key_token: int,
    value_row: int,
    value_head: int,
    value_token: int,
    mask_row: int,
    mask_token: int,
    depth_row: int,
    tokens: int,
    earlier: int,  # The scratch slots that the tree's upper levels fill.
    pages: int,  # The width of the table.
    page_stride: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,  # 0 is none.
    PAGE: tl.constexpr,
) -> None:
    pair, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    row, kv_head = pair // KV_HEADS, pair % KV_HEADS
    number = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    token, head = number // GROUP, kv_head * GROUP + number % GROUP
    channel = tl.arange(0, CHANNELS)[None, :]
    is_query = (token < tokens)[:, None]
    place = row * query_row + head * query_head + token * query_token
    queries = tl.load(query + place[:, None] + channel, is_query & (channel < SIZE), 0)
    mask = visible + row * mask_row + token[:, None] * mask_token
    length = tl.load(lengths + row).to(tl.int32)
    cached = length + earlier
    own_depths, first = depths + row * depth_row, 0
    if WINDOW:  # `oldest` is the first position that a token sees, counted from the prefix's end.
        oldest = tl.load(own_depths + earlier + token, token < tokens, 0)[:, None] - WINDOW + 1
        first = tl.maximum(length - WINDOW, 0)
    own_pages, in_page = table + row * pages, kv_head * PAGE * SIZE + channel

    best = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, CHANNELS], tl.float32)
    if part < parts - 1:
        share = tl.cdiv(tl.cdiv(cached - first, parts - 1), KEYS) * KEYS
        begin = first + part * share
        for start in range(begin, tl.minimum(cached, begin + share), KEYS):
            slot = start + tl.arange(0, KEYS)
            exists = (slot < cached)[:, None] & (channel < SIZE)
            page = tl.load(own_pages + slot // PAGE, slot < cached, 0)
            read = (page * page_stride + slot % PAGE * SIZE)[:, None] + in_page
            keys = tl.load(cached_keys + read, exists, 0)
            values = tl.load(cached_values + read, exists, 0)
            in_tree = is_query & ((slot >= length) & (slot < cached))[None, :]
            seen = (slot < length)[None, :] | tl.load(mask + (slot - length)[None, :], in_tree, 0)
            if WINDOW:
                depth = tl.load(own_depths + slot - length, (slot >= length) & (slot < cached), 0)
                seen &= tl.where(slot < length, slot - length, depth)[None, :] >= oldest
            best, total, mixed = _accumulate(queries, keys, values, seen, scale, best, total, mixed)
    else:
        for start in range(0, tokens, KEYS):
            new = (start + tl.arange(0, KEYS))[:, None]
            exists = (new < tokens) & (channel < SIZE)
            keys = tl.load(
                key + row * key_row + kv_head * key_head + new * key_token + channel, exists, 0
            )
            values = tl.load(
                value + row * value_row + kv_head * value_head + new * value_token + channel,
                exists,
                0,
            )
            if tl.program_id(1) == 0:
                new_page = tl.load(own_pages + (cached + new) // PAGE, new < tokens, 0)
                written = new_page * page_stride + (cached + new) % PAGE * SIZE + in_page
                tl.store(cached_keys + written, keys, exists)
                tl.store(cached_values + written, values, exists)
            column = (start + tl.arange(0, KEYS))[None, :]
            seen = tl.load(mask + earlier + column, is_query & (column < tokens), 0)
            if WINDOW:
                seen &= tl.load(own_depths + earlier + column, column < tokens, 0) >= oldest
            best, total, mixed = _accumulate(queries, keys, values, seen, scale, best, total, mixed)

    # A part that saw no key keeps a very low log-sum, so the merge gives it no weight.
    total = tl.maximum(total, 1e-30)
    place = ((row * tokens + token) * KV_HEADS * GROUP + head) * parts + part
    tl.store(log_sums + place, best + tl.log(total), token < tokens)
    target = partial + place[:, None] * SIZE + channel
    tl.store(target, mixed / total[:, None], is_query & (channel < SIZE))


@triton.jit
def _accumulate(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    seen: tl.tensor,
    scale: float,
    best: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a block of keys to a running softmax."""
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
    scores = tl.where(seen, scores, -float("inf"))
    highest = tl.maximum(best, tl.max(scores, 1))
    weights, decay = tl.exp(scores - highest[:, None]), tl.exp(best - highest)
    update = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
    return highest, total * decay + tl.sum(weights, 1), mixed * decay[:, None] + update


@triton.jit(do_not_specialize=["parts"])
def _merge(
    partial: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    parts: int,
    SINKS: tl.constexpr,  # Their number, which is 0 or that of the heads.
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    query, part, channel = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, PARTS),
        tl.arange(0, CHANNELS),
    )
    logs = tl.load(log_sums + query * parts + part, part < parts, -float("inf"))
    exists = (part < parts)[:, None] & (channel < SIZE)[None, :]
    outputs = tl.load(
        partial + (query * parts + part)[:, None] * SIZE + channel[None, :], exists, 0
    )
    weights = tl.exp(logs - tl.max(logs))
    total = tl.sum(weights)
    if SINKS:
        total += tl.exp(tl.load(sinks + query % SINKS).to(tl.float32) - tl.max(logs))
    merged = tl.sum(outputs * weights[:, None], 0) / total
    tl.store(out + query * SIZE + channel, merged, channel < SIZE)
