"""Compiled attention over a paged cache, under a tree's mask.

The queries that share a KV head are processed together, so that its keys and values are read once
for all of them. A *task* is a set of such queries from one row of the batch. It has three stages:

1. `_score_keys` multiplies the queries by the keys.
2. `_softmax_weights` masks each query's scores and exponentiates them.
3. `_sum_values` multiplies those weights by the values.

Every sum runs over a token's visible positions in their order, wherever the cache holds them. So a
token gets the same bits in any tree, batch or prefill. Quantized models need that, because rounding
their activations turns the smallest difference into a large one.

A *slot* is a place in a row's cache. In the committed prefix, a token's slot equals its position.
The scratch slots after the prefix hold the nodes of a tree, whose positions follow from their
depths.

`program.py` explains the three arguments of every compiled step: `run`, `arguments` and `share`.
`block_of(run)` returns the forward pass's *block*: its tree mask, its page table, and the number of
new tokens in each row of the batch.

The functions that take a `Vectors` emit SIMD instructions. A vector holds LANES floats, and
PANEL_WIDTH is two vectors. A *tile* is a few queries whose sums fit in the registers together.
`vectors.at(address, count, stride=1)` is the pointer that lies `count * stride` bytes past
`address`.
"""

import numpy as np

from eagle.backends.cpu.kernels.block import (
    Block,
    address_in_cache,
    block_of,
    cache_tensor_of,
    position_of,
    scratch_slot_of,
)
from eagle.backends.cpu.kernels.compiler import (
    CACHE_LINE_BYTES,
    FLOAT_BYTES,
    LANES,
    Array,
    aligned,
    ceil_div,
    copy_floats,
    floats,
    helper,
    rounded_up,
    start_of,
)
from eagle.backends.cpu.kernels.float_tile import MAX_TILE_ROWS, add_products
from eagle.backends.cpu.kernels.program import address_of, lazy_step, share_count, unpack
from eagle.backends.cpu.kernels.vectors import (
    FLOAT,
    FLOATS,
    INDEX,
    PANEL_ROW_BYTES,
    PANEL_WIDTH,
    VECTOR_BYTES,
    Value,
    Vectors,
    vector_loop,
)
from eagle.core.pages import PAGE

_QUERIES_PER_TASK = 24  # A task has at most this many queries.
_PREFETCH_PAGES = 2  # A page is prefetched this many pages before it is read.
# With at least this many tasks per thread, it matters little if some threads get one task more than
# others. With fewer, `attend` splits the leftover tasks among the threads.
_PLENTY_OF_TASKS = 4


@lazy_step
def attend(run: int, arguments: int, share: int) -> None:
    """Write each token's attention output [heads, head_dim] to the buffer `target`.

    A token's row of the buffer `source` starts with its queries [heads, head_dim].

    The cache's tensor is [pages, planes, kv_heads, PAGE, head_dim], where a plane holds one layer's
    keys or its values. The keys are in `key_plane`, and the values in the next plane. Both must
    already hold the new tokens.

    `window` is the length of a sliding window, or 0 for none. `sinks` is the address of one extra
    score for each head, which takes weight in the softmax but has no value, or 0 for none.
    """
    source, target, tensor_index, key_plane, heads, window, sinks = unpack(arguments, 7)
    block = block_of(run)
    cache = cache_tensor_of(run, tensor_index)
    shares = share_count(run)
    head_dim = cache.entry_floats // PAGE  # An entry is the last two axes, [PAGE, head_dim].
    kv_heads = cache.axis2
    group_size = heads // kv_heads
    scale = np.float32(1 / np.sqrt(head_dim))

    # The first `unsplit_tasks` tasks are dealt out whole, one thread each. If there are few tasks,
    # the remainder that cannot be dealt out evenly is split: every thread takes some of the queries
    # of each remaining task.
    queries_per_kv_head = block.tokens * group_size
    tasks_per_kv_head = ceil_div(queries_per_kv_head, _QUERIES_PER_TASK)
    tasks = len(block.lengths) * kv_heads * tasks_per_kv_head
    unsplit_tasks = tasks - tasks % shares if tasks < _PLENTY_OF_TASKS * shares else tasks

    # Allocate the working arrays. Each row of `scores` is padded to an odd number of vectors. Rows
    # that lay a power of two apart would compete for the same sets of the L1 cache.
    max_slots = rounded_up(block.lengths.max() + block.scratch_slots, PANEL_WIDTH)
    score_vectors = (max_slots // LANES) | 1
    scores = aligned(min(_QUERIES_PER_TASK, queries_per_kv_head), score_vectors * LANES)
    spare_vector = np.zeros(LANES, np.float32)  # `_softmax_weights` uses this as working memory.
    weight_sums = np.empty(_QUERIES_PER_TASK, np.float32)
    padded_dim = rounded_up(head_dim, PANEL_WIDTH)
    queries = aligned(_QUERIES_PER_TASK, padded_dim)
    value_sums = aligned(_QUERIES_PER_TASK, padded_dim)
    transposed_keys = aligned(padded_dim, PANEL_WIDTH)
    output_addresses = np.empty(_QUERIES_PER_TASK, np.int64)
    page_addresses = np.empty(2 * block.page_table.shape[1] + _PREFETCH_PAGES, np.int64)

    for task in range(tasks):
        # Find this thread's queries. They are numbered `token * group_size + head_in_group`.
        row_and_kv_head, part = divmod(task, tasks_per_kv_head)
        row, kv_head = divmod(row_and_kv_head, kv_heads)
        first_query = part * queries_per_kv_head // tasks_per_kv_head
        end_query = (part + 1) * queries_per_kv_head // tasks_per_kv_head
        if task >= unsplit_tasks:
            task_size = end_query - first_query
            end_query = first_query + (share + 1) * task_size // shares
            first_query = first_query + share * task_size // shares
        query_count = end_query - first_query
        if query_count == 0 or (task < unsplit_tasks and task % shares != share):
            continue

        # Gather the queries into one matrix, and note where their outputs go.
        for query in range(query_count):
            token, head_in_group = divmod(first_query + query, group_size)
            flat_token = row * block.tokens + token
            head_offset = FLOAT_BYTES * head_dim * (kv_head * group_size + head_in_group)
            query_address = address_of(run, source, flat_token) + head_offset
            copy_floats(query_address, start_of(queries[query]), head_dim)
            output_addresses[query] = address_of(run, target, flat_token) + head_offset

        # Find the range of slots that these queries can see. It ends after the last token's own
        # slot. Under a sliding window, it starts at the first page that the window can still reach.
        last_token = (first_query + query_count - 1) // group_size
        end_slot = block.lengths[row] + scratch_slot_of(block, last_token) + 1
        start_slot = max(0, block.lengths[row] - window) // PAGE * PAGE if window else 0

        # List the pages' addresses in the order of reading: first the keys, then the values. The
        # last address is repeated, so that prefetching ahead never runs off the list.
        page_count = (end_slot - 1 - start_slot) // PAGE + 1
        plane_bytes = FLOAT_BYTES * cache.entry_floats * kv_heads
        for page in range(page_count):
            slot = start_slot + page * PAGE
            page_addresses[page] = address_in_cache(block, cache, key_plane, row, kv_head, slot)
            page_addresses[page_count + page] = page_addresses[page] + plane_bytes
        listed = 2 * page_count
        page_addresses[listed : listed + _PREFETCH_PAGES] = page_addresses[listed - 1]

        task_queries = queries[:query_count]
        _score_keys(
            task_queries, page_addresses, head_dim, start_slot, end_slot, transposed_keys, scores
        )

        for query in range(query_count):
            token, head_in_group = divmod(first_query + query, group_size)
            weight_sum, max_score = _softmax_weights(
                scores[query], block, row, token, window, start_slot, end_slot, scale, spare_vector
            )
            weight_sums[query] = weight_sum
            if sinks:
                sink = floats(sinks, heads)[kv_head * group_size + head_in_group]
                weight_sums[query] += np.exp(sink - max_score * scale)

        value_pages = page_addresses[page_count:]
        _sum_values(scores, value_pages, head_dim, start_slot, end_slot, value_sums[:query_count])

        for query in range(query_count):
            output = floats(output_addresses[query], head_dim)
            unnormalized = value_sums[query]
            for i in range(head_dim):
                output[i] = unnormalized[i] / weight_sums[query]


@helper
def _score_keys(
    queries: Array,
    key_pages: np.ndarray,
    head_dim: int,
    start_slot: int,
    end_slot: int,
    transposed_keys: Array,
    scores: Array,
) -> None:
    """Write the dot product of each query with each slot's key to `scores` [queries, slots].

    The keys are taken PANEL_WIDTH at a time. They are transposed into the layout of a panel of
    weights (see `matmul.py`), so that the same inner loop can multiply them. `key_pages` holds the
    address of each page from `start_slot` on, followed by `_PREFETCH_PAGES` or more others.
    """
    query_count = len(queries)
    tiles = ceil_div(query_count, MAX_TILE_ROWS)
    query_stride = queries.strides[0]
    score_stride = scores.strides[0]
    panel = start_of(transposed_keys)

    for slot in range(start_slot, end_slot, PANEL_WIDTH):
        page = (slot - start_slot) // PAGE
        keys = key_pages[page] + FLOAT_BYTES * head_dim * (slot % PAGE)
        prefetch_distance = key_pages[page + _PREFETCH_PAGES] - key_pages[page]
        _transpose_keys((keys, head_dim, prefetch_distance, panel))

        for tile in range(tiles):
            first_query = tile * query_count // tiles
            tile_query_count = (tile + 1) * query_count // tiles - first_query
            tile_queries = start_of(queries) + first_query * query_stride
            tile_scores = start_of(scores) + first_query * score_stride + FLOAT_BYTES * slot
            _multiply_by_keys(
                (
                    tile_query_count,
                    head_dim,
                    tile_queries,
                    query_stride,
                    panel,
                    tile_scores,
                    score_stride,
                )
            )


@helper
def _softmax_weights(
    scores: Array,
    block: Block,
    row: int,
    token: int,
    window: int,
    start_slot: int,
    end_slot: int,
    scale: np.float32,
    spare_vector: Array,
) -> tuple[np.float32, np.float32]:
    """Turn one query's scores into unnormalized softmax weights, in place.

    Return the sum of the weights, and the largest visible score before it was scaled.
    `spare_vector` is working memory for LANES floats. `start_slot` must be a multiple of LANES.
    """
    length = block.lengths[row]
    visible = block.visible[row, token]
    oldest_position = 0
    if window:
        oldest_position = position_of(block, row, scratch_slot_of(block, token)) - window + 1

    # Mask the slots that have left the window, and the nodes that are not the token's ancestors.
    for slot in range(start_slot, min(oldest_position, length)):
        scores[slot] = -np.inf
    first_hidden_node = end_slot
    for scratch_slot in range(end_slot - length - 1, -1, -1):
        is_hidden = not visible[scratch_slot]
        if is_hidden:
            first_hidden_node = length + scratch_slot
        if is_hidden or length + block.depths[row, scratch_slot] < oldest_position:
            scores[length + scratch_slot] = -np.inf

    padded_scores = scores[start_slot : rounded_up(end_slot, LANES)]
    padded_scores[end_slot - start_slot :] = -np.inf
    scores_address = start_of(padded_scores)
    vector_count = len(padded_scores) // LANES
    # `_exponentiate` takes only integers, so `scale` is passed as its bits. The call also writes
    # the largest score to `spare_vector`.
    scale_bits = np.float32(scale).view(np.int32)
    _exponentiate((scores_address, vector_count, scale_bits, start_of(spare_vector)))
    max_score = spare_vector[0]

    # Sum the weights in an order that does not depend on which slots the tree's nodes have: the
    # weight of position p is always added to lane p % LANES. Up to the first masked node, slots
    # equal positions, so whole vectors can be added there.
    lane_sums = spare_vector
    end_of_vectors = first_hidden_node // LANES * LANES
    _sum_vectors((scores_address, (end_of_vectors - start_slot) // LANES, start_of(lane_sums)))
    for slot in range(end_of_vectors, end_slot):
        position = slot if slot < length else length + block.depths[row, slot - length]
        lane_sums[position % LANES] += scores[slot]

    weight_sum = np.float32(0)
    for lane in range(LANES):
        weight_sum += lane_sums[lane]
    return weight_sum, max_score


@helper
def _sum_values(
    weights: Array,
    value_pages: np.ndarray,
    head_dim: int,
    start_slot: int,
    end_slot: int,
    sums: Array,
) -> None:
    """Write `weights` [queries, slots] times the values [slots, head_dim] to `sums`.

    `value_pages` holds the address of each page of values from `start_slot` on. It ends with
    `_PREFETCH_PAGES` extra addresses, so that prefetching can always look that far ahead.
    """
    query_count = len(sums)
    tiles = ceil_div(query_count, MAX_TILE_ROWS)
    weight_stride = weights.strides[0]
    sum_stride = sums.strides[0]
    value_stride = FLOAT_BYTES * head_dim
    page_count = (end_slot - 1 - start_slot) // PAGE + 1

    sums[:] = 0
    for page in range(page_count):
        first_slot = start_slot + page * PAGE
        slot_count = min(end_slot - first_slot, PAGE)
        prefetch_distance = value_pages[page + _PREFETCH_PAGES] - value_pages[page]
        for tile in range(tiles):
            first_query = tile * query_count // tiles
            tile_query_count = (tile + 1) * query_count // tiles - first_query
            tile_weights = (
                start_of(weights) + first_query * weight_stride + FLOAT_BYTES * first_slot
            )
            for column in range(0, head_dim, PANEL_WIDTH):
                tile_sums = start_of(sums) + first_query * sum_stride + FLOAT_BYTES * column
                values = value_pages[page] + FLOAT_BYTES * column
                remaining_columns = head_dim - column
                _add_weighted_values(
                    (
                        tile_query_count,
                        slot_count,
                        tile_weights,
                        weight_stride,
                        values,
                        value_stride,
                        prefetch_distance,
                        remaining_columns,
                        tile_sums,
                        sum_stride,
                    )
                )


@vector_loop
def _transpose_keys(
    vectors: Vectors, keys: Value, head_dim: Value, prefetch_distance: Value, panel: Value
) -> None:
    """Transpose `keys` [PANEL_WIDTH, head_dim] to `panel`, in squares of LANES by LANES.

    Meanwhile the keys that lie `prefetch_distance` bytes further on are prefetched.
    """
    key_stride = vectors.builder.mul(head_dim, INDEX(FLOAT_BYTES))
    square_bytes = LANES * VECTOR_BYTES
    for half in vectors.loop(INDEX(2)):  # Each half of the keys fills one vector of a panel's row.
        half_keys = vectors.at(keys, vectors.builder.mul(half, INDEX(LANES)), key_stride)
        for byte_offset, remaining in vectors.loop_over_floats(head_dim):
            # Prefetch one square's worth of the later keys, as a contiguous range. The earlier
            # squares have covered `byte_offset * LANES` bytes of those keys, so start after them.
            later_keys = vectors.at(vectors.at(half_keys, prefetch_distance), byte_offset, LANES)
            for line_offset in range(0, square_bytes, CACHE_LINE_BYTES):
                vectors.prefetch(vectors.at(later_keys, line_offset))

            square = vectors.at(half_keys, byte_offset)
            rows = [
                vectors.load_first(vectors.at(square, key, key_stride), remaining)
                for key in range(LANES)
            ]
            columns = vectors.transposed(rows)
            # Each float of a key becomes a row of PANEL_WIDTH floats in `panel`. So the square's
            # first row lies `byte_offset * PANEL_WIDTH` bytes into the panel.
            destination = vectors.at(
                vectors.at(panel, byte_offset, PANEL_WIDTH), half, VECTOR_BYTES
            )
            for index, column in enumerate(columns):
                vectors.store(column, vectors.at(destination, index, PANEL_ROW_BYTES))


@vector_loop
def _multiply_by_keys(
    vectors: Vectors,
    query_count: Value,
    head_dim: Value,
    queries: Value,
    query_stride: Value,
    panel: Value,
    scores: Value,
    score_stride: Value,
) -> None:
    """Write `queries` [query_count, head_dim] times `panel` [head_dim, PANEL_WIDTH] to `scores`."""

    def load_keys(channel: Value, _tile_queries: int) -> list[Value]:
        """Load a row of `panel` as two vectors. The tile's number of queries is not needed."""
        panel_row = vectors.at(panel, channel, PANEL_ROW_BYTES)
        return [vectors.load(vectors.at(panel_row, half, VECTOR_BYTES)) for half in (0, 1)]

    add_products(
        vectors,
        query_count,
        head_dim,
        queries,
        query_stride,
        load_keys,
        scores,
        score_stride,
        starts_at_zero=True,
    )


@vector_loop
def _add_weighted_values(
    vectors: Vectors,
    query_count: Value,
    slot_count: Value,
    weights: Value,
    weight_stride: Value,
    values: Value,
    value_stride: Value,
    prefetch_distance: Value,
    remaining_columns: Value,
    sums: Value,
    sum_stride: Value,
) -> None:
    """Add `weights` [query_count, slot_count] times `values` [slot_count, PANEL_WIDTH] to `sums`.

    Columns from `remaining_columns` on lie beyond the head's end, and are read as zeros.
    """

    def load_values(slot: Value, _tile_queries: int) -> list[Value]:
        """Load one slot's PANEL_WIDTH values as two vectors, and prefetch a later slot's."""
        value = vectors.at(values, slot, value_stride)
        for line_offset in range(0, PANEL_ROW_BYTES, CACHE_LINE_BYTES):
            vectors.prefetch(vectors.at(vectors.at(value, prefetch_distance), line_offset))

        halves = []
        for column in (0, LANES):
            pointer = vectors.at(value, column, FLOAT_BYTES)
            count = vectors.builder.sub(remaining_columns, INDEX(column))
            halves.append(vectors.load_first(pointer, count))
        return halves

    add_products(
        vectors, query_count, slot_count, weights, weight_stride, load_values, sums, sum_stride
    )


@vector_loop
def _exponentiate(
    vectors: Vectors, scores: Value, vector_count: Value, scale_bits: Value, max_out: Value
) -> None:
    """Replace each score with exp((score - max) * scale).

    `scale_bits` holds the bits of the float32 `scale`, because a `vector_loop` takes only integers.
    The maximum score is also written to every lane of the vector at `max_out`.
    """
    builder = vectors.builder
    lane_maxima = vectors.variable(vectors.load(vectors.at(scores, 0)))
    for index in vectors.loop(vector_count):
        new = vectors.load(vectors.at(scores, index, VECTOR_BYTES))
        old = builder.load(lane_maxima)
        is_larger = builder.fcmp_ordered(">", new, old)
        builder.store(builder.select(is_larger, new, old), lane_maxima)

    reduce_max = f"llvm.vector.reduce.fmax.v{LANES}f32"
    max_score = vectors.broadcast(vectors.call(reduce_max, FLOAT, [builder.load(lane_maxima)]))
    vectors.store(max_score, vectors.at(max_out, 0))

    scale = vectors.broadcast_bits(scale_bits)
    for index in vectors.loop(vector_count):
        pointer = vectors.at(scores, index, VECTOR_BYTES)
        exponent = builder.fmul(builder.fsub(vectors.load(pointer), max_score), scale)
        vectors.store(vectors.exp(exponent), pointer)


@vector_loop
def _sum_vectors(vectors: Vectors, values: Value, vector_count: Value, out: Value) -> None:
    """Add up the vectors at `values`, lane by lane, and write the resulting vector to `out`."""
    builder = vectors.builder
    total = vectors.variable(FLOATS(None))  # `FLOATS(None)` is a vector of zeros.
    for index in vectors.loop(vector_count):
        old_total = builder.load(total)
        addend = vectors.load(vectors.at(values, index, VECTOR_BYTES))
        builder.store(builder.fadd(old_total, addend), total)
    vectors.store(builder.load(total), vectors.at(out, 0))
