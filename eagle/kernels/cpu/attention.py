"""Compiled attention over a cache. The queries that share a key head read it together.

Every sum runs over a token's visible positions in their order, wherever the cache holds them. So a
token gets the same bits in any tree, batch or prefill. Quantized models need that, because rounding
their activations turns the smallest difference into a large one.
"""

import numpy as np

from eagle.core.pages import PAGE
from eagle.kernels.cpu.block import Block, block_of, cached_vector, position_of, tensor_of
from eagle.kernels.cpu.compiler import LANES, Array, floats, helper, rounded_up, start_of
from eagle.kernels.cpu.float_tile import ROWS, add_products
from eagle.kernels.cpu.program import address_of, lazy_step, share_count, unpack
from eagle.kernels.cpu.vectors import FLOAT, FLOATS, INDEX, WIDE, Value, Vectors, vector_loop

f32 = np.float32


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
    parts = -(-queries // ROWS)
    if pairs * parts < 4 * shares and pairs * parts % shares:  # The threads get equal work.
        parts = min(rounded_up(parts, shares), queries)
    width = rounded_up(block.lengths.max() + block.scratch, LANES) // LANES | 1
    scores = np.empty((min(ROWS, queries), width * LANES), f32)
    mixed, totals = np.empty((-(-size // WIDE), ROWS, WIDE), f32), np.empty(ROWS, f32)
    places, spare = np.empty((2, ROWS), np.int64), np.zeros(LANES, f32)
    pages = np.empty((2, block.table.shape[1]), np.int64)  # The addresses of keys and of values.
    for task in range(share, pairs * parts, shares):
        pair, part = divmod(task, parts)
        row, head = divmod(pair, kv_heads)
        first = part * queries // parts
        count = (part + 1) * queries // parts - first
        for query in range(count):
            token, member = divmod(first + query, group)
            flat, offset = row * block.tokens + token, 4 * size * (head * group + member)
            places[0, query] = address_of(run, source, flat) + offset
            places[1, query] = address_of(run, target, flat) + offset
        # No token sees a slot after its own, or one before the window of the prefix's end.
        end = block.lengths[row] + block.scratch - block.tokens + (first + count - 1) // group + 1
        start = max(0, block.lengths[row] - window) // LANES * LANES if window else 0
        for page in range(start // PAGE, (end - 1) // PAGE + 1):
            pages[0, page] = cached_vector(block, stored, plane, row, head, page * PAGE)
            pages[1, page] = cached_vector(block, stored, plane + 1, row, head, page * PAGE)
        _score(places[0, :count], pages, size, start, end, scores)
        for query in range(count):
            token, member = divmod(first + query, group)
            totals[query], largest = _weigh(
                scores[query], block, row, token, window, start, end, scale, spare
            )
            if sinks:
                sink = floats(sinks, heads)[head * group + member]
                totals[query] += np.exp(sink - largest * scale)
        _mix(scores, count, pages[1], size, start, end, mixed)
        for query in range(count):
            out = floats(places[1, query], size)
            for column in range(len(mixed)):
                own, results = mixed[column, query], out[column * WIDE :]
                for i in range(min(WIDE, len(results))):
                    results[i] = own[i] / totals[query]


@helper
def _score(
    queries: np.ndarray, pages: np.ndarray, size: int, start: int, end: int, scores: Array
) -> None:
    """LANES divides PAGE, so a vector of keys never leaves its page."""
    lines = -(-size * LANES // (16 * len(queries)))
    for slot in range(start, end, LANES):
        page, within = slot // PAGE, 4 * size * (slot % PAGE)
        here = pages[0, page] + within
        # Each query prefetches a part of what comes later: more keys, or else the first values.
        is_last = (page + 1) * PAGE >= end
        ahead = (pages[1, start // PAGE] if is_last else pages[0, page + 1]) + within
        for query in range(len(queries)):
            _prefetch((ahead + 64 * lines * query, lines))
            out = start_of(scores) + query * scores.strides[0] + 4 * slot
            _dot_with_keys((queries[query], here, size, out))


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
def _mix(
    weights: Array, count: int, pages: np.ndarray, size: int, start: int, end: int, mixed: Array
) -> None:
    for column in range(len(mixed)):
        mixed[column, :count] = 0
    last = (end - 1) // PAGE
    for page in range(start // PAGE, last + 1):
        slot = max(start, page * PAGE)
        left, steps = start_of(weights) + 4 * slot, min(end, (page + 1) * PAGE) - slot
        stride, ahead = weights.strides[0], pages[min(page + 1, last)] - pages[page]
        for column in range(len(mixed)):
            right = pages[page] + 4 * (slot % PAGE * size + column * WIDE)
            rest, sums = size - column * WIDE, start_of(mixed) + column * mixed.strides[0]
            _add_values((count, steps, left, stride, right, 4 * size, ahead, rest, sums))


@vector_loop
def _dot_with_keys(v: Vectors, query: Value, keys: Value, size: Value, out: Value) -> None:
    """Write the dot products of one query with LANES keys."""
    b, totals = v.builder, [v.variable(FLOATS(None)) for _ in range(LANES)]
    stride = b.mul(size, INDEX(4))
    for offset, rest in v.parts(size):
        first, factor = v.at(keys, offset), v.load_first(v.at(query, offset), rest)
        for key, total in enumerate(totals):
            v.add_product(total, factor, v.load_first(v.at(first, key, stride), rest))
    sums = [b.load(total) for total in totals]
    while len(sums) > 1:  # Neighbouring lanes are added, until each key has one lane left.
        sums = [
            b.fadd(*(v.pick(sums[n], sums[n + 1], range(odd, 2 * LANES, 2)) for odd in (0, 1)))
            for n in range(0, len(sums), 2)
        ]
    v.store(sums[0], v.at(out, 0))


@vector_loop
def _add_values(
    v: Vectors,
    rows: Value,
    steps: Value,
    weights: Value,
    stride: Value,
    values: Value,
    gap: Value,
    ahead: Value,  # The distance to the next page, which is prefetched.
    rest: Value,
    sums: Value,
) -> None:
    def columns(step: Value, _: int) -> list[Value]:
        first = v.at(values, step, gap)
        for line in range(0, 4 * WIDE, 64):
            v.prefetch(v.at(v.at(first, ahead), line))
        return [v.load_first(v.at(first, n, 4), v.builder.sub(rest, INDEX(n))) for n in (0, LANES)]

    add_products(v, rows, steps, weights, stride, columns, sums)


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


@vector_loop
def _prefetch(v: Vectors, first: Value, lines: Value) -> None:
    for line in v.loop(lines):
        v.prefetch(v.at(first, line, 64))
