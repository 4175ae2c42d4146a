"""The inner loops of attention, which `segment.py` calls. That file describes a partial result.

The functions here emit LLVM instructions through a `Vectors`, while a kernel is being compiled.
Their other arguments are integers: counts, addresses, and strides in bytes. `item_bytes` is the
size of one number in the cache, which is 4 for float32 and 2 for bfloat16.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

from eagle.backends.cpu.kernels.compiler import CACHE_LINE_BYTES, FLOAT_BYTES, LANES
from eagle.backends.cpu.kernels.float_tile import add_products
from eagle.backends.cpu.kernels.vectors import (
    FLOATS,
    INDEX,
    INT,
    PANEL_WIDTH,
    VECTOR_BYTES,
    Value,
    Vectors,
    constant,
    vector_loop,
)

MAX_SCORED_QUERIES = 4  # `score_keys` takes at most this many queries.
_BFLOAT16_BYTES = 2

# A `_Load` takes a pointer and a count. It loads up to that many of the cache's numbers as floats.
_Load = Callable[[Value, Value], Value]


def _for_each_cache_type(vectors: Vectors, item_bytes: Value) -> Iterator[tuple[int, _Load]]:
    """Emit the body of a `for` once for each type of the cache, and run the one that applies.

    The body gets that type's size in bytes, and the function that loads it.
    """
    is_float32 = vectors.builder.icmp_signed("==", item_bytes, INDEX(FLOAT_BYTES))
    with vectors.builder.if_else(is_float32) as (if_float32, if_bfloat16):
        with if_float32:
            yield FLOAT_BYTES, vectors.load_first
        with if_bfloat16:
            yield _BFLOAT16_BYTES, vectors.load_first_bfloat16


@vector_loop
def score_keys(
    vectors: Vectors,
    item_bytes: Value,
    query_count: Value,
    key_count: Value,
    head_dim: Value,
    queries: Value,
    query_stride: Value,
    keys: Value,
    scores: Value,
    score_stride: Value,
    to_prefetch: Value,
) -> None:
    """Write the dot products of `queries` with `keys` [key_count, head_dim] to `scores`.

    `key_count` is a multiple of LANES. Three queries are scored as four, so both matrices need a
    spare row then. Meanwhile as many bytes as the keys have are prefetched from `to_prefetch` on.

    A *tile* is LANES pairs of a query and a key: 1, 2 or 4 queries, and as many keys as that leaves
    room for. Each pair has one vector of partial sums, whose lanes are added up at the end.
    """
    builder = vectors.builder
    # The cases 1, 2 and 3 stand for tiles of 1, 2 and 4 queries.
    tile_case = vectors.call("llvm.smin.i64", INDEX, [query_count, INDEX(3)])
    for size, load in _for_each_cache_type(vectors, item_bytes):
        key_stride = builder.mul(head_dim, INDEX(size))
        for case in vectors.cases(tile_case, 3):
            tile_queries = 2 ** (case - 1)
            tile_keys = LANES // tile_queries
            for tile in vectors.loop(builder.udiv(key_count, INDEX(tile_keys))):
                first_key = builder.mul(tile, INDEX(tile_keys))
                sums = [vectors.variable(FLOATS(None)) for _ in range(LANES)]

                for query_offset, remaining in vectors.loop_over_floats(head_dim):
                    channel = builder.sub(head_dim, remaining)
                    later = vectors.at(to_prefetch, first_key, key_stride)
                    later = vectors.at(later, channel, tile_keys * size)
                    for line in range(0, tile_keys * LANES * size, CACHE_LINE_BYTES):
                        vectors.prefetch(vectors.at(later, line))

                    query_parts = [
                        vectors.load(vectors.at(vectors.at(queries, query_offset), i, query_stride))
                        for i in range(tile_queries)
                    ]
                    key_column = vectors.at(vectors.at(keys, first_key, key_stride), channel, size)
                    for key in range(tile_keys):
                        key_part = load(vectors.at(key_column, key, key_stride), remaining)
                        for query, query_part in enumerate(query_parts):
                            vectors.add_product(sums[query * tile_keys + key], query_part, key_part)

                dots = vectors.sum_of_each([builder.load(pair_sums) for pair_sums in sums])
                for query in range(tile_queries):
                    lanes = range(query * tile_keys, (query + 1) * tile_keys)
                    score_row = vectors.at(scores, query, score_stride)
                    destination = vectors.at(score_row, first_key, FLOAT_BYTES)
                    vectors.store(vectors.shuffle(dots, dots, lanes), destination)


@vector_loop
def exponentiate(
    vectors: Vectors,
    scores: Value,
    vector_count: Value,
    scale_bits: Value,
    summed_vectors: Value,
    results: Value,
) -> None:
    """Replace each score with its weight, exp((score - largest score) * scale).

    Two vectors are written to `results`: the sum of the first `summed_vectors` vectors of weights,
    and the largest score. `scale_bits` holds the bits of the float32 `scale`.
    """
    builder = vectors.builder
    lane_maxima = vectors.variable(constant(-math.inf))
    for index in vectors.loop(vector_count):
        part = vectors.load(vectors.at(scores, index, VECTOR_BYTES))
        builder.store(vectors.larger(builder.load(lane_maxima), part), lane_maxima)
    largest_score = vectors.maximum(builder.load(lane_maxima))

    scale = vectors.broadcast_bits(scale_bits)
    lane_sums = vectors.variable(FLOATS(None))
    for index in vectors.loop(vector_count):
        pointer = vectors.at(scores, index, VECTOR_BYTES)
        weights = vectors.exp(
            builder.fmul(builder.fsub(vectors.load(pointer), largest_score), scale)
        )
        vectors.store(weights, pointer)

        is_summed = builder.icmp_signed("<", index, summed_vectors)
        addend = builder.select(is_summed, weights, FLOATS(None))
        builder.store(builder.fadd(builder.load(lane_sums), addend), lane_sums)

    vectors.store(builder.load(lane_sums), vectors.at(results, 0))
    vectors.store(largest_score, vectors.at(results, VECTOR_BYTES))


@vector_loop
def add_weighted_values(
    vectors: Vectors,
    item_bytes: Value,
    query_count: Value,
    slot_count: Value,
    weights: Value,
    weight_stride: Value,
    values: Value,
    value_stride: Value,
    remaining_columns: Value,
    sums: Value,
    sum_stride: Value,
    to_prefetch: Value,
) -> None:
    """Add `weights` [query_count, slot_count] times `values` [slot_count, PANEL_WIDTH] to `sums`.

    Columns from `remaining_columns` on lie beyond the head's end, and are read as zeros. Meanwhile
    as many bytes as these values have are prefetched from `to_prefetch` on.
    """

    def load_values(size: int, load: _Load, slot: Value, _tile_queries: int) -> list[Value]:
        """Load one slot's PANEL_WIDTH values as two vectors."""
        later = vectors.at(to_prefetch, slot, PANEL_WIDTH * size)
        for line in range(0, PANEL_WIDTH * size, CACHE_LINE_BYTES):
            vectors.prefetch(vectors.at(later, line))

        value = vectors.at(values, slot, value_stride)
        halves = []
        for column in (0, LANES):
            count = vectors.builder.sub(remaining_columns, INDEX(column))
            halves.append(load(vectors.at(value, column, size), count))
        return halves

    for size, load in _for_each_cache_type(vectors, item_bytes):
        load_row = partial(load_values, size, load)
        add_products(
            vectors, query_count, slot_count, weights, weight_stride, load_row, sums, sum_stride
        )


@vector_loop
def clear(vectors: Vectors, partials: Value, count: Value, vector_count: Value) -> None:
    """Give `count` partial results sums of zero and a largest score of -inf.

    One partial result is `vector_count` vectors long, of which the last is its largest score.
    """
    builder = vectors.builder
    last_vector = builder.sub(vector_count, INDEX(1))
    partial_bytes = builder.mul(vector_count, INDEX(VECTOR_BYTES))
    for index in vectors.loop(count):
        result = vectors.at(partials, index, partial_bytes)
        for vector in vectors.loop(vector_count):
            is_last = builder.icmp_signed("==", vector, last_vector)
            value = builder.select(is_last, constant(-math.inf), FLOATS(None))
            vectors.store(value, vectors.at(result, vector, VECTOR_BYTES))


@vector_loop
def fold(
    vectors: Vectors, total: Value, addend: Value, vector_count: Value, scale_bits: Value
) -> None:
    """Add the partial result at `addend` to the one at `total`.

    Each result's weights are relative to its own largest score. So both are first multiplied by the
    factor that makes them relative to the larger of the two scores.
    """
    builder = vectors.builder
    sum_vectors = builder.sub(vector_count, INDEX(1))  # The last vector is the largest score.
    total_score = vectors.load(vectors.at(total, sum_vectors, VECTOR_BYTES))
    addend_score = vectors.load(vectors.at(addend, sum_vectors, VECTOR_BYTES))
    largest_score = vectors.larger(total_score, addend_score)
    vectors.store(largest_score, vectors.at(total, sum_vectors, VECTOR_BYTES))

    scale = vectors.broadcast_bits(scale_bits)
    total_factor = vectors.exp(builder.fmul(builder.fsub(total_score, largest_score), scale))
    addend_factor = vectors.exp(builder.fmul(builder.fsub(addend_score, largest_score), scale))
    for index in vectors.loop(sum_vectors):
        pointer = vectors.at(total, index, VECTOR_BYTES)
        rescaled = builder.fmul(vectors.load(pointer), total_factor)
        new_part = vectors.load(vectors.at(addend, index, VECTOR_BYTES))
        vectors.store(vectors.multiply_add(new_part, addend_factor, rescaled), pointer)


@vector_loop
def read_in_order(vectors: Vectors, address: Value, byte_count: Value) -> None:
    """Bring a range of memory into the CPU's caches, by reading a word from each of its lines.

    A CPU drops prefetches when it has too many, and streams memory at full speed only if it is read
    in order. The loops above read by columns, so they would wait for each missing line in turn.
    """
    builder = vectors.builder
    for line in vectors.loop(builder.udiv(byte_count, INDEX(CACHE_LINE_BYTES))):
        pointer = builder.bitcast(vectors.at(address, line, CACHE_LINE_BYTES), INT.as_pointer())
        # LLVM would remove an ordinary load whose result is not used, but keeps an atomic one.
        builder.load_atomic(pointer, "monotonic", align=4)
