"""Compiled attention over a paged cache, under a tree's mask. This file divides up the work.

The queries that share a KV head are processed together, so that its keys and values are read once
for all of them. A *task* is a set of such queries from one row of the batch. A task reads the text
in *segments* of SEGMENT positions. Each segment gives each query a *partial result*, which
`segment.py` computes, and those are folded together in order, as in FlashAttention.

Usually one thread does a whole task. If the tasks cannot be dealt out evenly, the remaining ones
are *shared*: each thread does a part of each, and leaves the partial results in the run's
workspace. The step `merge_segments` then folds them.

The segments and the order of every sum depend only on the positions in the text, and not on where
the cache holds them or on which thread does the work. So a token gets the same bits in any tree,
batch or prefill. Quantized models need that, because rounding their activations turns the smallest
difference into a large one.

`program.py` explains the three arguments of every compiled step: `run`, `arguments` and `share`.
"""

from typing import NamedTuple

import numpy as np

from eagle.backends.cpu.kernels.block import Block, block_of, cache_tensor_of, scratch_slot_of
from eagle.backends.cpu.kernels.compiler import (
    CACHE_LINE_BYTES,
    CACHE_LINE_FLOATS,
    FLOAT_BYTES,
    ceil_div,
    copy_floats,
    floats,
    helper,
    padded_row_stride,
    rounded_up,
    start_of,
)
from eagle.backends.cpu.kernels.program import (
    address_of,
    lazy_step,
    share_count,
    share_of,
    unpack,
    workspace_of,
)
from eagle.backends.cpu.kernels.segment import (
    SEGMENT,
    Layer,
    Task,
    WorkingMemory,
    attend_to_segment,
    clear_partials,
    fold_partials,
    partial_floats,
    write_output,
)
from eagle.core.pages import PAGE

# A task has at most this many queries. It is a multiple of the four that are scored together.
_QUERIES_PER_TASK = 24
# With at least this many tasks per thread, it matters little if some threads get one task more than
# others. No task is shared then.
_PLENTY_OF_TASKS = 4


class _Plan(NamedTuple):
    """How one layer's queries are cut into tasks."""

    tasks_per_kv_head: int
    tasks: int
    whole_tasks: int
    """The tasks up to this number are each done by one thread. The later ones are shared."""


def workspace_floats(pages: int, head_dim: int) -> int:
    """Return the workspace that attention needs for each thread, if a row has this many pages.

    There are fewer shared tasks than threads, so this is the room for one task's partial results.
    """
    return ceil_div(pages * PAGE, SEGMENT) * _QUERIES_PER_TASK * partial_floats(head_dim)


@lazy_step
def attend(run: int, arguments: int, share: int) -> None:
    """Write each token's attention output to a buffer. `_read_layer` describes the arguments.

    The outputs of the shared tasks are left for `merge_segments`, which must be the next step.
    """
    layer = _read_layer(run, arguments)
    block = block_of(run)
    shares = share_count(run)
    plan = _plan(layer, block, shares)

    # Each query has a row in each of four matrices: the query itself, its scores, its partial
    # result for one segment, and its total over the segments so far.
    partial_size = partial_floats(layer.head_dim)
    score_floats = padded_row_stride(SEGMENT + block.scratch_slots + PAGE)
    allocation = np.empty(
        _QUERIES_PER_TASK * (3 * partial_size + score_floats) + CACHE_LINE_FLOATS, np.float32
    )
    matrix_bytes = FLOAT_BYTES * _QUERIES_PER_TASK * partial_size
    queries = rounded_up(start_of(allocation), CACHE_LINE_BYTES)
    partials = queries + matrix_bytes
    totals = partials + matrix_bytes
    scores = totals + matrix_bytes
    memory = WorkingMemory(queries, FLOAT_BYTES * partial_size, scores, FLOAT_BYTES * score_floats)
    # The queries are read in whole vectors and in fours, so their padding must be zeros.
    floats(queries, _QUERIES_PER_TASK * partial_size)[:] = 0

    for number in range(plan.tasks):
        is_shared = number >= plan.whole_tasks
        if not is_shared and number % shares != share:
            continue
        task = _task(layer, block, plan, number)
        first_query_of_task = task.first_query
        segments = _segments_of(task)
        if is_shared:
            # The parts are rotated, so that one thread does not get every task's longest part.
            task, segments = _part_of_shared_task(run, (share + number) % shares, task)
        if len(segments) == 0 or task.query_count == 0:
            continue

        for query in range(task.query_count):
            address = _address_of_query(run, layer.source, layer, block, task, query)
            copy_floats(address, queries + query * memory.query_stride, layer.head_dim)
        clear_partials(totals, task.query_count, layer.head_dim)

        for segment in segments:
            results = partials
            if is_shared:
                results = _shared_partials(run, layer, block, number - plan.whole_tasks, segment)
                results += (task.first_query - first_query_of_task) * memory.query_stride
            attend_to_segment(layer, block, task, segment, memory, results)
            if not is_shared:
                fold_partials(totals, results, task.query_count, layer)

        if not is_shared:
            for query in range(task.query_count):
                _finish(run, layer, block, task, query, totals + query * memory.query_stride)

    # This write keeps `allocation` alive until here. numba frees an array after its last use, and
    # the loops above used only its address.
    allocation[0] = 0


@lazy_step
def merge_segments(run: int, arguments: int, share: int) -> None:
    """Fold the partial results that `attend` left for its shared tasks, and write their outputs."""
    layer = _read_layer(run, arguments)
    block = block_of(run)
    plan = _plan(layer, block, share_count(run))
    if plan.whole_tasks == plan.tasks:
        return

    total = np.empty(partial_floats(layer.head_dim), np.float32)
    for number in range(plan.whole_tasks, plan.tasks):
        task = _task(layer, block, plan, number)
        for query in share_of(run, share, task.query_count):
            clear_partials(start_of(total), 1, layer.head_dim)
            for segment in _segments_of(task):
                results = _shared_partials(run, layer, block, number - plan.whole_tasks, segment)
                fold_partials(start_of(total), results + query * total.nbytes, 1, layer)
            _finish(run, layer, block, task, query, start_of(total))
    total[0] = 0  # As in `attend`, this write keeps the array alive.


@helper
def _read_layer(run: int, arguments: int) -> Layer:
    """Read the arguments of `attend` and `merge_segments`, most of which are fields of `Layer`.

    `tensor_index` says which of the cache's tensors holds the layer's keys and values.
    """
    source, target, tensor_index, key_plane, heads, window, sinks = unpack(arguments, 7)
    cache = cache_tensor_of(run, tensor_index)
    head_dim = cache.entry_size // PAGE  # An entry is the last two axes, [PAGE, head_dim].
    kv_heads = cache.axis2
    group_size = heads // kv_heads
    scale = np.float32(1 / np.sqrt(head_dim))
    return Layer(
        source,
        target,
        cache,
        key_plane,
        kv_heads,
        group_size,
        head_dim,
        scale,
        window,
        sinks,
    )


@helper
def _plan(layer: Layer, block: Block, shares: int) -> _Plan:
    tasks_per_kv_head = ceil_div(block.tokens * layer.group_size, _QUERIES_PER_TASK)
    tasks = len(block.lengths) * layer.kv_heads * tasks_per_kv_head
    whole_tasks = tasks - tasks % shares if tasks < _PLENTY_OF_TASKS * shares else tasks
    return _Plan(tasks_per_kv_head, tasks, whole_tasks)


@helper
def _task(layer: Layer, block: Block, plan: _Plan, number: int) -> Task:
    row_and_kv_head, part = divmod(number, plan.tasks_per_kv_head)
    row, kv_head = divmod(row_and_kv_head, layer.kv_heads)
    queries_per_kv_head = block.tokens * layer.group_size
    first_query = part * queries_per_kv_head // plan.tasks_per_kv_head
    end_query = (part + 1) * queries_per_kv_head // plan.tasks_per_kv_head

    # The visible slots end after the last token's own slot. Under a sliding window, they start at
    # the first page that the window can still reach.
    length = block.lengths[row]
    last_token = (end_query - 1) // layer.group_size
    end_slot = length + scratch_slot_of(block, last_token) + 1
    start_slot = max(0, length - layer.window) // PAGE * PAGE if layer.window else 0
    return Task(row, kv_head, first_query, end_query - first_query, start_slot, end_slot)


@helper
def _segments_of(task: Task) -> range:
    return range(task.start_slot // SEGMENT, ceil_div(task.end_slot, SEGMENT))


@helper
def _part_of_shared_task(run: int, share: int, task: Task) -> tuple[Task, range]:
    """Return the queries and the segments of a shared task that one thread does.

    Dividing the segments is best, because each is then read from memory only once. A short text
    has too few segments to divide evenly, so its queries are divided instead.
    """
    segments = _segments_of(task)
    if len(segments) > 2 * share_count(run):
        part = share_of(run, share, len(segments))
        return task, range(segments.start + part.start, segments.start + part.stop)

    part = share_of(run, share, task.query_count)
    first_query = task.first_query + part.start
    fewer_queries = Task(
        task.row, task.kv_head, first_query, len(part), task.start_slot, task.end_slot
    )
    return fewer_queries, segments


@helper
def _shared_partials(run: int, layer: Layer, block: Block, shared_task: int, segment: int) -> int:
    """Return the address, in the run's workspace, of a shared task's results for one segment."""
    segments_per_task = ceil_div(block.page_table.shape[1] * PAGE, SEGMENT)
    matrix_bytes = FLOAT_BYTES * _QUERIES_PER_TASK * partial_floats(layer.head_dim)
    return workspace_of(run) + (shared_task * segments_per_task + segment) * matrix_bytes


@helper
def _head_of(layer: Layer, task: Task, query: int) -> int:
    return task.kv_head * layer.group_size + (task.first_query + query) % layer.group_size


@helper
def _address_of_query(
    run: int, buffer: int, layer: Layer, block: Block, task: Task, query: int
) -> int:
    """Return where one of a task's queries lies in a buffer whose rows are [heads, head_dim]."""
    token = (task.first_query + query) // layer.group_size
    row_address = address_of(run, buffer, task.row * block.tokens + token)
    return row_address + FLOAT_BYTES * layer.head_dim * _head_of(layer, task, query)


@helper
def _finish(run: int, layer: Layer, block: Block, task: Task, query: int, total: int) -> None:
    """Write one query's output, given the address of its `total` over all the segments."""
    output = _address_of_query(run, layer.target, layer, block, task, query)
    write_output(total, layer, _head_of(layer, task, query), output)
