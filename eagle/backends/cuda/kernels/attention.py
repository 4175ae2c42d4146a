"""Tree attention over a KV cache, split along the keys as in Flash-Decoding.

A few tokens are too little work to fill a GPU, so the keys are split into *parts*, and each Triton
program attends to one part. The last part is the new tokens' own keys, and its program also writes
them to the cache. The other parts share out the cached keys. Each part gives an output and the log
of its softmax's denominator. A second kernel weighs the outputs by those denominators, and merges
them.

A row is one request of the batch. Its cache holds its committed text, the *prefix*, and then
*scratch slots* for the nodes of a tree. Every token sees the whole prefix, or as much as lies in
its sliding window. The mask says which scratch slots it sees.

`eagle.nn.cache.CachedAttention` has the plain definition.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle.backends.cuda.kernels.launching import on_its_device
from eagle.core.tree_mask import TreeMask

_MIN_BLOCK = 16  # `tl.dot` needs at least this many elements along each axis.
_MAX_KEY_BLOCK = 64  # A program reads this many keys in each step, or fewer if they are wide.
# A block of keys should take at most this many bytes. Five such blocks fit in the 99 kB of shared
# memory that sm_86 and sm_89 GPUs have.
_TILE_BYTES = 16384
_FEW_QUERIES = 48  # If a key head has at most this many queries, they go in blocks of `_MIN_BLOCK`.
_MAX_PARTS = 16
_ENOUGH_PROGRAMS = 256  # This many programs fill a GPU, so the keys are split no further.


@on_its_device
def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    mask: TreeMask,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Store `key` and `value` in the cache, and return the attention's output, shaped like `query`.

    - `query` is [rows, heads, tokens, head_dim], and `key` and `value` are
      [rows, kv_heads, tokens, head_dim].
    - `cache` [pages, 2, kv_heads, slots, head_dim] holds one layer's keys and values.
    - `table` [rows, pages] lists the cache's pages that belong to each row.
    - `lengths` [rows] is the length of each row's committed text.
    - `sinks` [heads] are extra scores, which take weight in the softmax but have no value.
    """
    rows, heads, tokens, head_dim = query.shape
    kv_heads = key.shape[1]
    group_size = heads // kv_heads
    page_size = cache.shape[3]

    # The queries that share a key head are multiplied together, in blocks.
    channel_block = max(_MIN_BLOCK, triton.next_power_of_2(head_dim))
    key_bytes = channel_block * query.itemsize
    key_block = max(_MIN_BLOCK, min(_MAX_KEY_BLOCK, _TILE_BYTES // key_bytes))
    queries_per_kv_head = tokens * group_size
    query_block = _MIN_BLOCK if queries_per_kv_head <= _FEW_QUERIES else key_block
    query_blocks = triton.cdiv(queries_per_kv_head, query_block)

    max_cached_keys = table.shape[1] * page_size
    if window:
        max_cached_keys = min(max_cached_keys, window)
    parts = _part_count(rows * kv_heads * query_blocks, max_cached_keys)

    query_count = rows * tokens * heads
    part_outputs = query.new_empty(query_count, parts, head_dim, dtype=torch.float32)
    part_log_sums = part_outputs.new_empty(query_count, parts)
    _attend[rows * kv_heads, query_blocks, parts](
        query=query,
        key=key,
        value=value,
        cached_keys=cache[:, 0],
        cached_values=cache[:, 1],
        table=table,
        lengths=lengths,
        visible=mask.visible,
        depths=mask.depths,
        part_outputs=part_outputs,
        part_log_sums=part_log_sums,
        query_row_stride=query.stride(0),
        query_head_stride=query.stride(1),
        query_token_stride=query.stride(2),
        key_row_stride=key.stride(0),
        key_head_stride=key.stride(1),
        key_token_stride=key.stride(2),
        value_row_stride=value.stride(0),
        value_head_stride=value.stride(1),
        value_token_stride=value.stride(2),
        visible_row_stride=mask.visible.stride(0),
        visible_token_stride=mask.visible.stride(1),
        depths_row_stride=mask.depths.stride(0),
        tokens=tokens,
        earlier_nodes=mask.visible.shape[2] - tokens,
        table_width=table.shape[1],
        page_stride=cache.stride(0),
        scale=head_dim**-0.5,
        KV_HEADS=kv_heads,
        GROUP_SIZE=group_size,
        HEAD_DIM=head_dim,
        CHANNEL_BLOCK=channel_block,
        QUERY_BLOCK=query_block,
        KEY_BLOCK=key_block,
        WINDOW=window or 0,
        PAGE=page_size,
        # With two pipeline stages, Triton loads the next keys early. That needs more shared memory.
        num_stages=2 if key_block * key_bytes <= _TILE_BYTES else 1,
    )

    out = query.new_empty(rows, tokens, heads, head_dim)
    _merge[(query_count,)](
        part_outputs,
        part_log_sums,
        part_log_sums if sinks is None else sinks,  # Without sinks, this argument is never read.
        out,
        parts,
        SINK_COUNT=0 if sinks is None else heads,
        HEAD_DIM=head_dim,
        CHANNEL_BLOCK=channel_block,
        PART_BLOCK=_MAX_PARTS,
        num_warps=1,
    )
    return out.transpose(1, 2)


def _part_count(programs_per_part: int, max_cached_keys: int) -> int:
    """Return the number of parts: one for the new keys, and at least one for the cached keys."""
    parts_that_fill_the_gpu = _ENOUGH_PROGRAMS // programs_per_part
    parts_that_have_keys = 1 + triton.cdiv(max_cached_keys, _MAX_KEY_BLOCK)
    return max(2, min(parts_that_fill_the_gpu, parts_that_have_keys, _MAX_PARTS))


@triton.jit(
    do_not_specialize=[
        "visible_row_stride",
        "visible_token_stride",
        "depths_row_stride",
        "tokens",
        "earlier_nodes",
        "table_width",
    ]
)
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
    part_outputs: tl.tensor,
    part_log_sums: tl.tensor,
    query_row_stride: int,
    query_head_stride: int,
    query_token_stride: int,
    key_row_stride: int,
    key_head_stride: int,
    key_token_stride: int,
    value_row_stride: int,
    value_head_stride: int,
    value_token_stride: int,
    visible_row_stride: int,
    visible_token_stride: int,
    depths_row_stride: int,
    tokens: int,
    earlier_nodes: int,
    table_width: int,
    page_stride: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """Attend from one block of queries, which all share a key head, to one part of the keys.

    `earlier_nodes` counts the scratch slots that the tree's upper levels have already filled. A
    `WINDOW` of 0 means that there is no sliding window.
    """
    row_and_kv_head = tl.program_id(0).to(tl.int64)
    part = tl.program_id(2)
    parts = tl.num_programs(2)
    row = row_and_kv_head // KV_HEADS
    kv_head = row_and_kv_head % KV_HEADS

    # Load the queries, which are numbered `token * GROUP_SIZE + head_in_group`.
    query_index = tl.program_id(1) * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    token = query_index // GROUP_SIZE
    head = kv_head * GROUP_SIZE + query_index % GROUP_SIZE
    channel = tl.arange(0, CHANNEL_BLOCK)[None, :]
    is_query = (token < tokens)[:, None]
    query_offset = row * query_row_stride + head * query_head_stride + token * query_token_stride
    queries = tl.load(
        query + query_offset[:, None] + channel, mask=is_query & (channel < HEAD_DIM), other=0
    )

    # Find this row's mask, depths and pages.
    visible_by_query = visible + row * visible_row_stride + token[:, None] * visible_token_stride
    prefix_length = tl.load(lengths + row).to(tl.int32)
    cached_length = prefix_length + earlier_nodes
    row_depths = depths + row * depths_row_stride
    first_slot = 0
    if WINDOW:
        # `oldest` is the first position in each query's window, relative to the prefix's end.
        query_depth = tl.load(row_depths + earlier_nodes + token, mask=token < tokens, other=0)
        oldest = query_depth[:, None] - WINDOW + 1
        first_slot = tl.maximum(prefix_length - WINDOW, 0)
    row_pages = table + row * table_width
    head_offset = kv_head * PAGE * HEAD_DIM + channel

    # These three hold each query's running softmax. The maximum starts at a finite number, because
    # with -inf a block without a visible key would compute inf - inf.
    max_score = tl.full([QUERY_BLOCK], -1e30, tl.float32)
    weight_sum = tl.zeros([QUERY_BLOCK], tl.float32)
    value_sum = tl.zeros([QUERY_BLOCK, CHANNEL_BLOCK], tl.float32)

    if part < parts - 1:
        # This program attends to its share of the cached keys, which is a whole number of blocks.
        part_length = tl.cdiv(tl.cdiv(cached_length - first_slot, parts - 1), KEY_BLOCK) * KEY_BLOCK
        part_start = first_slot + part * part_length
        part_end = tl.minimum(cached_length, part_start + part_length)
        for block_start in range(part_start, part_end, KEY_BLOCK):
            slot = block_start + tl.arange(0, KEY_BLOCK)
            is_cached = slot < cached_length
            exists = is_cached[:, None] & (channel < HEAD_DIM)
            page = tl.load(row_pages + slot // PAGE, mask=is_cached, other=0)
            read_offset = (page * page_stride + (slot % PAGE) * HEAD_DIM)[:, None] + head_offset
            keys = tl.load(cached_keys + read_offset, mask=exists, other=0)
            values = tl.load(cached_values + read_offset, mask=exists, other=0)

            is_node = (slot >= prefix_length) & is_cached
            needs_the_mask = is_query & is_node[None, :]
            is_in_prefix = slot < prefix_length
            is_seen = is_in_prefix[None, :] | tl.load(
                visible_by_query + (slot - prefix_length)[None, :], mask=needs_the_mask, other=0
            )
            if WINDOW:
                depth = tl.load(row_depths + slot - prefix_length, mask=is_node, other=0)
                key_position = tl.where(is_in_prefix, slot - prefix_length, depth)
                is_seen &= key_position[None, :] >= oldest

            max_score, weight_sum, value_sum = _accumulate(
                queries, keys, values, is_seen, scale, max_score, weight_sum, value_sum
            )
    else:
        # This program attends to the new tokens' keys, which it reads from the arguments.
        for block_start in range(0, tokens, KEY_BLOCK):
            new_token = (block_start + tl.arange(0, KEY_BLOCK))[:, None]
            exists = (new_token < tokens) & (channel < HEAD_DIM)
            head_keys = key + row * key_row_stride + kv_head * key_head_stride
            keys = tl.load(head_keys + new_token * key_token_stride + channel, mask=exists, other=0)
            head_values = value + row * value_row_stride + kv_head * value_head_stride
            values = tl.load(
                head_values + new_token * value_token_stride + channel, mask=exists, other=0
            )

            # Every block of queries reads the same new keys, so only the first block stores them.
            if tl.program_id(1) == 0:
                new_slot = cached_length + new_token
                new_page = tl.load(row_pages + new_slot // PAGE, mask=new_token < tokens, other=0)
                write_offset = new_page * page_stride + (new_slot % PAGE) * HEAD_DIM + head_offset
                tl.store(cached_keys + write_offset, keys, mask=exists)
                tl.store(cached_values + write_offset, values, mask=exists)

            column = (block_start + tl.arange(0, KEY_BLOCK))[None, :]
            is_seen = tl.load(
                visible_by_query + earlier_nodes + column,
                mask=is_query & (column < tokens),
                other=0,
            )
            if WINDOW:
                new_depth = tl.load(
                    row_depths + earlier_nodes + column, mask=column < tokens, other=0
                )
                is_seen &= new_depth >= oldest

            max_score, weight_sum, value_sum = _accumulate(
                queries, keys, values, is_seen, scale, max_score, weight_sum, value_sum
            )

    # A part that saw no key gets a very low log-sum, so the merge gives it no weight.
    weight_sum = tl.maximum(weight_sum, 1e-30)
    result_index = ((row * tokens + token) * KV_HEADS * GROUP_SIZE + head) * parts + part
    tl.store(part_log_sums + result_index, max_score + tl.log(weight_sum), mask=token < tokens)
    destination = part_outputs + result_index[:, None] * HEAD_DIM + channel
    tl.store(destination, value_sum / weight_sum[:, None], mask=is_query & (channel < HEAD_DIM))


@triton.jit
def _accumulate(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    is_seen: tl.tensor,
    scale: float,
    max_score: tl.tensor,
    weight_sum: tl.tensor,
    value_sum: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a block of keys to a running softmax, and return its new maximum and its two sums.

    The sums are relative to the maximum so far, so they are scaled down whenever it rises.
    """
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
    scores = tl.where(is_seen, scores, -float("inf"))
    new_max = tl.maximum(max_score, tl.max(scores, 1))
    weights = tl.exp(scores - new_max[:, None])
    rescale = tl.exp(max_score - new_max)

    block_value_sum = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
    new_weight_sum = weight_sum * rescale + tl.sum(weights, 1)
    new_value_sum = value_sum * rescale[:, None] + block_value_sum
    return new_max, new_weight_sum, new_value_sum


@triton.jit(do_not_specialize=["parts"])
def _merge(
    part_outputs: tl.tensor,
    part_log_sums: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    parts: int,
    SINK_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    PART_BLOCK: tl.constexpr,
) -> None:
    """Merge the parts' outputs for one query.

    `SINK_COUNT` is the number of heads if the layer has attention sinks, and 0 otherwise.
    """
    query = tl.program_id(0).to(tl.int64)
    part = tl.arange(0, PART_BLOCK)
    channel = tl.arange(0, CHANNEL_BLOCK)

    log_sums = tl.load(part_log_sums + query * parts + part, mask=part < parts, other=-float("inf"))
    exists = (part < parts)[:, None] & (channel < HEAD_DIM)[None, :]
    output_starts = part_outputs + (query * parts + part)[:, None] * HEAD_DIM
    outputs = tl.load(output_starts + channel[None, :], mask=exists, other=0)

    weights = tl.exp(log_sums - tl.max(log_sums))
    weight_sum = tl.sum(weights)
    if SINK_COUNT:
        sink = tl.load(sinks + query % SINK_COUNT).to(tl.float32)
        weight_sum += tl.exp(sink - tl.max(log_sums))
    merged = tl.sum(outputs * weights[:, None], 0) / weight_sum
    tl.store(out + query * HEAD_DIM + channel, merged, mask=channel < HEAD_DIM)
