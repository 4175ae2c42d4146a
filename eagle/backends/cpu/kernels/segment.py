"""The attention of a few queries to one *segment* of the text, which is SEGMENT positions long.

`attend_to_segment` multiplies the queries by the keys, masks and exponentiates those scores, and
multiplies the resulting weights by the values. Each query's *partial result* has three parts:

    | the weighted sum of the values | the sum of the weights | the largest score |
    | head_dim floats, padded        | a vector of lane sums  | a vector          |

A weight is exp((score - largest score) * scale), so it cannot overflow. `fold_partials` brings two
results to the same largest score and adds them. `write_output` divides by the sum of the weights.

A *slot* is a place in a row's cache. In the committed text, a token's slot equals its position. The
scratch slots after the text hold the nodes of a tree, whose positions follow from their depths. A
node belongs to the segment of its position, even if its slot lies beyond that segment.

The names `partials`, `totals`, `queries` and `scores` stand for addresses.
"""

from typing import NamedTuple

import numpy as np

from eagle.backends.cpu.kernels import attention_loops as loops
from eagle.backends.cpu.kernels.block import (
    Block,
    CacheTensor,
    address_in_cache,
    position_of,
    scratch_slot_of,
)
from eagle.backends.cpu.kernels.compiler import (
    FLOAT_BYTES,
    LANES,
    Array,
    ceil_div,
    floats,
    helper,
    rounded_up,
    shared_helper,
)
from eagle.backends.cpu.kernels.float_tile import MAX_TILE_ROWS
from eagle.backends.cpu.kernels.vectors import PANEL_WIDTH, VECTOR_BYTES, bits_of
from eagle.core.pages import PAGE

SEGMENT = 4 * PAGE


class Layer(NamedTuple):
    """One attention layer, as the compiled steps see it."""

    source: int
    """The buffer in which each token's row starts with its queries [heads, head_dim]."""
    target: int
    """The buffer that gets each token's output [heads, head_dim]."""
    cache: CacheTensor
    """The tensor [pages, planes, kv_heads, PAGE, head_dim]. It already holds the new tokens."""
    key_plane: int
    """The plane of the layer's keys. Its values are in the next plane."""
    kv_heads: int
    group_size: int
    """The number of query heads that share one KV head."""
    head_dim: int
    scale: np.float32
    """The factor on the scores."""
    window: int
    """The length of a sliding window, or 0 for none."""
    sinks: int
    """The address of one extra score for each head, which has a weight but no value, or 0."""


class Task(NamedTuple):
    """Some queries that share a row of the batch and a KV head, and the slots that they may see."""

    row: int
    kv_head: int
    first_query: int
    """A KV head's queries are numbered `token * group_size + head_in_group`."""
    query_count: int
    start_slot: int
    """This is the first slot of a page."""
    end_slot: int


class WorkingMemory(NamedTuple):
    """The addresses and strides of two matrices, each with a row for each of a task's queries."""

    queries: int
    query_stride: int
    scores: int
    score_stride: int


@shared_helper
def partial_floats(head_dim: int) -> int:
    """Return the size of one query's partial result."""
    return rounded_up(head_dim, PANEL_WIDTH) + 2 * LANES


@helper
def attend_to_segment(
    layer: Layer, block: Block, task: Task, segment: int, memory: WorkingMemory, partials: int
) -> None:
    """Write each of the task's queries' partial result for one segment to `partials`."""
    start_slot = max(segment * SEGMENT, task.start_slot)
    end_position = (segment + 1) * SEGMENT
    end_slot = _end_of_slots(block, task, end_position)
    _score_keys(layer, block, task, start_slot, end_slot, memory)

    clear_partials(partials, task.query_count, layer.head_dim)
    partial_bytes = FLOAT_BYTES * partial_floats(layer.head_dim)
    for query in range(task.query_count):
        token = (task.first_query + query) // layer.group_size
        address = memory.scores + query * memory.score_stride
        scores = floats(address, rounded_up(end_slot - start_slot, LANES))
        slots_in_order = _mask(
            scores, layer, block, task.row, token, start_slot, end_slot, end_position
        )

        # The weight of position p is always added to lane p % LANES, so that the order of the sum
        # does not depend on the nodes' slots. Whole vectors can be added while slots equal
        # positions, and the remaining weights are added one at a time.
        lane_sums_address = partials + (query + 1) * partial_bytes - 2 * VECTOR_BYTES
        whole_vectors = slots_in_order // LANES
        scale = bits_of(layer.scale)
        loops.exponentiate((address, len(scores) // LANES, scale, whole_vectors, lane_sums_address))
        lane_sums = floats(lane_sums_address, LANES)
        for index in range(whole_vectors * LANES, end_slot - start_slot):
            position = _position_in_slot(block, task.row, start_slot + index)
            lane_sums[position & (LANES - 1)] += scores[index]

    _sum_values(layer, block, task, start_slot, end_slot, memory, partials)


@helper
def clear_partials(partials: int, count: int, head_dim: int) -> None:
    """Set `count` partial results to those of a segment in which nothing is visible."""
    size = partial_floats(head_dim)
    loops.clear((partials, count, size // LANES))


@helper
def fold_partials(totals: int, partials: int, count: int, layer: Layer) -> None:
    """Add `count` partial results to the same number of `totals`, which have the same layout."""
    size = partial_floats(layer.head_dim)
    for query in range(count):
        offset = FLOAT_BYTES * size * query
        largest_score = floats(partials + offset, size)[size - 1]
        # A query that saw nothing in the segment has no valid sums, and adds nothing.
        if largest_score != -np.inf:
            loops.fold((totals + offset, partials + offset, size // LANES, bits_of(layer.scale)))


@helper
def write_output(total: int, layer: Layer, head: int, output: int) -> None:
    """Turn the `total` of a query of the given `head` into its attention output."""
    size = partial_floats(layer.head_dim)
    result = floats(total, size)
    weight_sum = np.float32(0)
    for lane in range(LANES):
        weight_sum += result[size - 2 * LANES + lane]
    if layer.sinks:
        sink = floats(layer.sinks, head + 1)[head]
        largest_score = result[size - 1]
        weight_sum += np.exp(sink - largest_score * layer.scale)

    normalized = floats(output, layer.head_dim)
    for i in range(layer.head_dim):
        normalized[i] = result[i] / weight_sum


@helper
def _position_in_slot(block: Block, row: int, slot: int) -> int:
    length = block.lengths[row]
    return slot if slot < length else position_of(block, row, slot - length)


@helper
def _page_at(layer: Layer, block: Block, task: Task, plane: int, slot: int) -> int:
    """Return the address of the task's keys or values in the page that begins at `slot`."""
    return address_in_cache(block, layer.cache, plane, task.row, task.kv_head, slot)


@helper
def _end_of_slots(block: Block, task: Task, end_position: int) -> int:
    """Return the end of the task's slots that hold positions before `end_position`."""
    if end_position <= block.lengths[task.row]:
        return end_position
    # A node's position is never above its slot, so the search can stop at `end_position`.
    end_slot = task.end_slot
    while end_slot > end_position:
        if _position_in_slot(block, task.row, end_slot - 1) < end_position:
            break
        end_slot -= 1
    return end_slot


@helper
def _score_keys(
    layer: Layer, block: Block, task: Task, start_slot: int, end_slot: int, memory: WorkingMemory
) -> None:
    """Write each query's dot products with the keys of these slots, and prefetch their values."""
    for slot in range(start_slot, end_slot, PAGE):
        keys = _page_at(layer, block, task, layer.key_plane, slot)
        values = _page_at(layer, block, task, layer.key_plane + 1, slot)
        key_count = rounded_up(min(end_slot - slot, PAGE), LANES)
        loops.read_in_order((keys, key_count * layer.head_dim * layer.cache.item_bytes))
        for first_query in range(0, task.query_count, loops.MAX_SCORED_QUERIES):
            query_count = min(task.query_count - first_query, loops.MAX_SCORED_QUERIES)
            scores = memory.scores + first_query * memory.score_stride
            loops.score_keys(
                (
                    layer.cache.item_bytes,
                    query_count,
                    key_count,
                    layer.head_dim,
                    memory.queries + first_query * memory.query_stride,
                    memory.query_stride,
                    keys,
                    scores + FLOAT_BYTES * (slot - start_slot),
                    memory.score_stride,
                    values,
                )
            )


@helper
def _mask(
    scores: Array,
    layer: Layer,
    block: Block,
    row: int,
    token: int,
    start_slot: int,
    end_slot: int,
    end_position: int,
) -> int:
    """Set to -inf the scores of all that `token` does not see in this segment, and the padding.

    `scores[0]` belongs to `start_slot`. Return the number of leading slots in which every visible
    token's position equals its slot.
    """
    length = block.lengths[row]
    oldest_position = start_slot
    if layer.window:
        own_position = position_of(block, row, scratch_slot_of(block, token))
        oldest_position = max(oldest_position, own_position - layer.window + 1)

    for slot in range(start_slot, min(oldest_position, length, end_slot)):
        scores[slot - start_slot] = -np.inf
    for index in range(end_slot - start_slot, len(scores)):
        scores[index] = -np.inf

    first_displaced_slot = end_slot
    for slot in range(max(start_slot, length), end_slot):
        position = position_of(block, row, slot - length)
        is_ancestor = block.visible[row, token, slot - length]
        if not (is_ancestor and oldest_position <= position < end_position):
            scores[slot - start_slot] = -np.inf
        elif position != slot:
            first_displaced_slot = min(first_displaced_slot, slot)
    return len(scores) if first_displaced_slot == end_slot else first_displaced_slot - start_slot


@helper
def _sum_values(
    layer: Layer,
    block: Block,
    task: Task,
    start_slot: int,
    end_slot: int,
    memory: WorkingMemory,
    partials: int,
) -> None:
    """Add each query's weights times the values of these slots to its partial result.

    The weights are in `memory.scores`. Meanwhile the next segment's keys are prefetched.
    """
    tiles = ceil_div(task.query_count, MAX_TILE_ROWS)
    partial_bytes = FLOAT_BYTES * partial_floats(layer.head_dim)
    item_bytes = layer.cache.item_bytes

    for slot in range(start_slot, end_slot, PAGE):
        values = _page_at(layer, block, task, layer.key_plane + 1, slot)
        slot_count = min(end_slot - slot, PAGE)
        loops.read_in_order((values, slot_count * layer.head_dim * item_bytes))
        later_keys = values  # Prefetching what is being read anyway does nothing.
        if slot + SEGMENT < task.end_slot:
            later_keys = _page_at(layer, block, task, layer.key_plane, slot + SEGMENT)

        for tile in range(tiles):
            first_query = tile * task.query_count // tiles
            query_count = (tile + 1) * task.query_count // tiles - first_query
            weights = memory.scores + first_query * memory.score_stride
            for column in range(0, layer.head_dim, PANEL_WIDTH):
                loops.add_weighted_values(
                    (
                        item_bytes,
                        query_count,
                        slot_count,
                        weights + FLOAT_BYTES * (slot - start_slot),
                        memory.score_stride,
                        values + item_bytes * column,
                        item_bytes * layer.head_dim,
                        layer.head_dim - column,
                        partials + first_query * partial_bytes + FLOAT_BYTES * column,
                        partial_bytes,
                        later_keys + item_bytes * column * PAGE,
                    )
                )
