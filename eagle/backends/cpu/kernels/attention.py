"""Compiled attention over a cache. The queries that share a key head read it together.

Every sum runs over a token's visible positions in their order, wherever the cache holds them. So a
token gets the same bits in any tree, batch or prefill. Quantized models need that, because rounding
their activations turns the smallest difference into a large one.
"""

import numpy as np

from eagle.backends.cpu.kernels.block import Block, block_of, cached_vector, position_of, tensor_of
from eagle.backends.cpu.kernels.compiler import (
    LANES,
    Array,
    aligned,
    copy_floats,
    floats,
    helper,
    rounded_up,
    start_of,
)
from eagle.backends.cpu.kernels.float_tile import ROWS, add_products
from eagle.backends.cpu.kernels.program import address_of, lazy_step, share_count, unpack
from eagle.backends.cpu.kernels.vectors import (
    FLOAT,
    FLOATS,
    INDEX,
    WIDE,
    Value,
    Vectors,
    vector_loop,
)
from eagle.core.pages import PAGE

f32 = np.float32
_QUERIES = 24  # This many queries share one reading of the cache.
_AHEAD = 2  # A page is prefetched this many pages before it is read.


@lazy_step
def attend(run: int, arguments: int, share: int) -> None:
    """`source` starts with each token's queries. A `window` of 0 is none.

    `sinks` is 0, or the address of one more score for each head, which only takes weight away.
    """
    source, target, tensor, plane, heads, window, sinks = unpack(arguments, 7)
    block, stored, shares = block_of(run), tensor_of(run, tensor), share_count(run)
    size, kv_heads = stored.size // PAGE, stored.third
    group, pairs, scale = heads // kv_heads, len(block.lengths) * kv_heads, f32(1 / np.sqrt(size))
    queries = block.tokens * group  # For each key head.
    parts = -(-queries // _QUERIES)
    # Each thread takes whole tasks. If only a few are left over, all threads share their queries.
    tasks = pairs * parts
    whole = tasks - tasks % shares if tasks < 4 * shares else tasks
    width = rounded_up(block.lengths.max() + block.scratch, WIDE) // LANES | 1
    scores, spare = aligned(min(_QUERIES, queries), width * LANES), np.zeros(LANES, f32)
    columns, totals = -(-size // WIDE), np.empty(_QUERIES, f32)
    own, mixed = aligned(_QUERIES, columns * WIDE), aligned(_QUERIES, columns * WIDE)
    turned, places = aligned(columns * WIDE, WIDE), np.empty(_QUERIES, np.int64)
    # These are the addresses of the keys' pages and then of the values', in the order of reading.
    pages = np.empty(2 * block.table.shape[1] + _AHEAD, np.int64)
    for task in range(tasks):
        pair, part = divmod(task, parts)
        row, head = divmod(pair, kv_heads)
        first, last = part * queries // parts, (part + 1) * queries // parts
        if task >= whole:
            first, last = (
                first + share * (last - first) // shares,
                first + (share + 1) * (last - first) // shares,
            )
        count = last - first
        if count == 0 or (task < whole and task % shares != share):
            continue
        for query in range(count):
            token, member = divmod(first + query, group)
            flat, offset = row * block.tokens + token, 4 * size * (head * group + member)
            copy_floats(address_of(run, source, flat) + offset, start_of(own[query]), size)
            places[query] = address_of(run, target, flat) + offset
        # No token sees a slot after its own, or one before the window of the prefix's end.
        end = block.lengths[row] + block.scratch - block.tokens + (first + count - 1) // group + 1
        start = max(0, block.lengths[row] - window) // PAGE * PAGE if window else 0
        used = (end - 1 - start) // PAGE + 1
        for page in range(used):
            pages[page] = cached_vector(block, stored, plane, row, head, start + page * PAGE)
            pages[used + page] = pages[page] + 4 * stored.size * kv_heads
        pages[2 * used : 2 * used + _AHEAD] = pages[2 * used - 1]
        _score(own[:count], pages, size, start, end, turned, scores)
        for query in range(count):
            token, member = divmod(first + query, group)
            totals[query], largest = _weigh(
                scores[query], block, row, token, window, start, end, scale, spare
            )
            if sinks:
                sink = floats(sinks, heads)[head * group + member]
                totals[query] += np.exp(sink - largest * scale)
        _mix(scores, pages[used:], size, start, end, mixed[:count])
        for query in range(count):
            out, sums = floats(places[query], size), mixed[query]
            for i in range(size):
                out[i] = sums[i] / totals[query]


@helper
def _score(
    queries: Array, pages: np.ndarray, size: int, start: int, end: int, turned: Array, scores: Array
) -> None:
    """WIDE keys at a time are transposed, and then multiplied as a panel of weights is."""
    count, tiles = len(queries), -(-len(queries) // ROWS)
    for slot in range(start, end, WIDE):
        page, within = (slot - start) // PAGE, 4 * size * (slot % PAGE)
        _transpose(
            (pages[page] + within, size, pages[page + _AHEAD] - pages[page], start_of(turned))
        )
        for tile in range(tiles):
            low, high = tile * count // tiles, (tile + 1) * count // tiles
            left = start_of(queries) + low * queries.strides[0]
            out = start_of(scores) + low * scores.strides[0] + 4 * slot
            _dot_with_keys(
                (
                    high - low,
                    size,
                    left,
                    queries.strides[0],
                    start_of(turned),
                    out,
                    scores.strides[0],
                )
            )


@helper
def _weigh(
    scores: Array,
    block: Block,
    row: int,
    token: int,
    window: int,
    start: int,
    end: int,
    scale: np.float32,
    spare: Array,
) -> tuple[np.float32, np.float32]:
    """Turn one query's scores into unnormalized weights. Return their sum and the largest score."""
    length, visible = block.lengths[row], block.visible[row, token]
    oldest = (
        position_of(block, row, block.scratch - block.tokens + token) - window + 1 if window else 0
    )
    for slot in range(start, min(oldest, length)):
        scores[slot] = -np.inf
    solid = end  # Before this slot, each slot is its own position.
    for slot in range(end - length - 1, -1, -1):
        if not visible[slot]:
            solid = length + slot
        if not visible[slot] or length + block.depths[row, slot] < oldest:
            scores[length + slot] = -np.inf
    whole = scores[start : rounded_up(end, LANES)]
    whole[end - start :] = -np.inf
    first, sums = start_of(whole), start_of(spare)
    _exponentiate((first, len(whole) // LANES, f32(scale).view(np.int32), sums))
    largest = spare[0]
    # Position p is added to lane p % LANES.
    solid = solid // LANES * LANES
    _sum_lanes((first, (solid - start) // LANES, sums))
    for slot in range(solid, end):
        position = slot if slot < length else length + block.depths[row, slot - length]
        spare[position % LANES] += scores[slot]
    total = f32(0)
    for lane in range(LANES):
        total += spare[lane]
    return total, largest


@helper
def _mix(weights: Array, pages: np.ndarray, size: int, start: int, end: int, mixed: Array) -> None:
    count, tiles, stride = len(mixed), -(-len(mixed) // ROWS), weights.strides[0]
    mixed[:] = 0
    for page in range((end - 1 - start) // PAGE + 1):
        slot = start + page * PAGE
        steps, ahead = min(end - slot, PAGE), pages[page + _AHEAD] - pages[page]
        for tile in range(tiles):
            low, high = tile * count // tiles, (tile + 1) * count // tiles
            left = start_of(weights) + low * stride + 4 * slot
            for column in range(0, size, WIDE):
                sums = start_of(mixed) + low * mixed.strides[0] + 4 * column
                right = pages[page] + 4 * column, 4 * size, ahead, size - column
                _add_values((high - low, steps, left, stride, *right, sums, mixed.strides[0]))


@vector_loop
def _transpose(v: Vectors, keys: Value, size: Value, ahead: Value, out: Value) -> None:
    """Write WIDE keys of `size` numbers as [size, WIDE]. Prefetch what lies `ahead` of them."""
    stride = v.builder.mul(size, INDEX(4))
    for half in v.loop(INDEX(2)):
        first = v.at(keys, v.builder.mul(half, INDEX(LANES)), stride)
        for offset, rest in v.parts(size):
            coming = v.at(v.at(first, ahead), offset, LANES)  # These lines are asked for in order.
            for line in range(0, 4 * LANES * LANES, 64):
                v.prefetch(v.at(coming, line))
            rows = [v.load_first(v.at(v.at(first, offset), n, stride), rest) for n in range(LANES)]
            for number, column in enumerate(v.transposed(rows)):
                place = v.at(v.at(out, offset, WIDE), half, 4 * LANES)
                v.store(column, v.at(place, number, 4 * WIDE))


@vector_loop
def _dot_with_keys(
    v: Vectors, rows: Value, size: Value, queries: Value, stride: Value, keys: Value, *out: Value
) -> None:
    def columns(step: Value, _: int) -> list[Value]:
        return [v.load(v.at(v.at(keys, step, 4 * WIDE), half, 4 * LANES)) for half in (0, 1)]

    add_products(v, rows, size, queries, stride, columns, *out, starts_at_zero=True)


@vector_loop
def _add_values(
    v: Vectors,
    rows: Value,
    steps: Value,
    weights: Value,
    stride: Value,
    values: Value,
    gap: Value,
    ahead: Value,  # The distance to a later page, which is prefetched.
    rest: Value,
    *sums: Value,
) -> None:
    def columns(step: Value, _: int) -> list[Value]:
        first = v.at(values, step, gap)
        for line in range(0, 4 * WIDE, 64):
            v.prefetch(v.at(v.at(first, ahead), line))
        return [v.load_first(v.at(first, n, 4), v.builder.sub(rest, INDEX(n))) for n in (0, LANES)]

    add_products(v, rows, steps, weights, stride, columns, *sums)


@vector_loop
def _exponentiate(v: Vectors, values: Value, count: Value, scale: Value, out: Value) -> None:
    """Replace `count` vectors with exp((value - largest) * scale). Write the largest to `out`."""
    b, best = v.builder, v.variable(v.load(v.at(values, 0)))
    for number in v.loop(count):
        new, old = v.load(v.at(values, number, 4 * LANES)), b.load(best)
        b.store(b.select(b.fcmp_ordered(">", new, old), new, old), best)
    largest = v.repeat(v.call(f"llvm.vector.reduce.fmax.v{LANES}f32", FLOAT, [b.load(best)]))
    v.store(largest, v.at(out, 0))
    factor = v.repeat_bits(scale)
    for number in v.loop(count):
        place = v.at(values, number, 4 * LANES)
        v.store(v.exp(b.fmul(b.fsub(v.load(place), largest), factor)), place)


@vector_loop
def _sum_lanes(v: Vectors, values: Value, count: Value, out: Value) -> None:
    b, total = v.builder, v.variable(FLOATS(None))
    for number in v.loop(count):
        b.store(b.fadd(b.load(total), v.load(v.at(values, number, 4 * LANES))), total)
    v.store(b.load(total), v.at(out, 0))
