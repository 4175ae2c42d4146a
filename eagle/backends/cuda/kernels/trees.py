"""The bookkeeping of a growing tree, in few kernels. `eagle.core.tree_ops` has the definitions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle.backends.cuda.kernels.launching import on_its_device

MOST_CHOICES = 4096  # One program chooses among this many scores at most.
_LOWEST = tl.constexpr(-float("inf"))


@on_its_device
def best_children(scores: Tensor, ids: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """`ids` is [k] or has the shape of `scores`. Each pass keeps the best of every part."""
    rows, nodes, size = scores.shape
    parts, scores = triton.cdiv(size, MOST_CHOICES), scores.contiguous()
    best = scores.new_empty(rows, nodes, parts * count)
    tokens = torch.empty_like(best, dtype=torch.long)
    _choose[rows * nodes, parts](
        scores,
        tokens if ids is None else ids.contiguous(),
        best,
        tokens,
        size,
        IDS=0 if ids is None else ids.dim(),
        COUNT=count,
        BLOCK=min(MOST_CHOICES, triton.next_power_of_2(size)),
        IS_LAST=parts == 1,
    )
    return (tokens, best) if parts == 1 else best_children(best, tokens, count)


@on_its_device
def expand(
    candidates: Tensor, path_scores: Tensor, children: Tensor, log_probabilities: Tensor, first: int
) -> tuple[Tensor, ...]:
    """Return the children's parents and path scores, and then the fields of an `Expanded`."""
    rows, nodes, width = children.shape
    parents, scores = (
        children.new_empty(rows, nodes * width),
        path_scores.new_empty(rows, nodes * width),
    )
    numbers, places, tokens = children.new_empty(3, rows, width)
    results = parents, scores, numbers, path_scores.new_empty(rows, width), places, tokens
    inputs = (each.contiguous() for each in (candidates, path_scores, children, log_probabilities))
    _expand[(rows,)](*inputs, *results, first, nodes, width, triton.next_power_of_2(nodes * width))
    return results


@on_its_device
def subtree(
    tokens: Tensor, parents: Tensor, scores: Tensor, kept: Tensor, levels: int, floor: float
) -> tuple[Tensor, ...]:
    """Return a tree's tokens, parents, valid, depths, ancestors, scores and candidates' parents."""
    rows, nodes = kept.shape
    own_tokens, own_parents, depths = kept.new_empty(3, rows, nodes)
    valid, ancestors = (
        kept.new_empty(rows, nodes, *more, dtype=torch.bool) for more in ((), (nodes,))
    )
    results = own_tokens, own_parents, valid, depths, ancestors, scores.new_empty(rows, nodes)
    inputs = (each.contiguous() for each in (tokens, parents, scores, kept))
    linked, sizes = parents.new_empty(parents.shape), (levels, nodes, tokens.shape[1])
    _subtree[rows, nodes](*inputs, *results, linked, floor, *sizes, triton.next_power_of_2(nodes))
    return *results, linked


@on_its_device
def below(depths: Tensor, visible: Tensor, parents: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    (rows, above, slots), nodes = visible.shape, parents.shape[1]
    results = depths.new_empty(rows, slots + nodes), visible.new_empty(rows, nodes, slots + nodes)
    # An empty tensor has no address. The kernel does not read what stands in for it.
    inputs = (depths.contiguous(), visible.contiguous()) if slots else results
    sizes = depth, above, slots, nodes, triton.next_power_of_2(slots + nodes)
    _below[rows, nodes](*inputs, parents.contiguous(), *results, *sizes)
    return results


@triton.jit
def _next_best(
    scores: tl.tensor, left: tl.tensor, places: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the highest of the scores that are `left`, and its first place. None is left: -1."""
    best = tl.max(tl.where(left, scores, _LOWEST))
    place = tl.min(tl.where(left & (scores == best), places, 2**30))
    return best, tl.where(place < 2**30, place, -1)


@triton.jit(do_not_specialize=["size"])
def _choose(
    scores: tl.tensor,
    ids: tl.tensor,
    best: tl.tensor,
    tokens: tl.tensor,
    size: int,
    IDS: tl.constexpr,  # The axes of `ids`. With 0, a token is its place.
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_LAST: tl.constexpr,
) -> None:
    node, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    places = part * BLOCK + tl.arange(0, BLOCK)
    left = places < size
    own = tl.load(scores + node * size + places, left, _LOWEST)
    own = tl.where(own == own, own, _LOWEST)
    for rank in range(COUNT):
        score, place = _next_best(own, left, places)
        left &= places != place
        token = tl.maximum(place, 0).to(tl.int64)
        if IDS:
            token = tl.load(ids + (node * size if IDS > 1 else 0) + token)
        target = (node * tl.num_programs(1) + part) * COUNT + rank
        tl.store(tokens + target, token)
        tl.store(best + target, tl.minimum(score, 0.0) if IS_LAST else score)


@triton.jit(do_not_specialize=["first", "nodes"])
def _expand(
    candidates: tl.tensor,
    path_scores: tl.tensor,
    children: tl.tensor,
    log_probabilities: tl.tensor,
    parents: tl.tensor,
    scores: tl.tensor,
    best_numbers: tl.tensor,
    best_scores: tl.tensor,
    best_parents: tl.tensor,
    best_tokens: tl.tensor,
    first: int,
    nodes: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    left, start, above = places < nodes * WIDTH, row * nodes * WIDTH, row * nodes + places // WIDTH
    own = tl.load(path_scores + above, left, 0) + tl.load(
        log_probabilities + start + places, left, 0
    )
    tl.store(scores + start + places, own, left)
    tl.store(parents + start + places, tl.load(candidates + above, left, 0), left)
    for rank in range(WIDTH):
        score, place = _next_best(own, left, places)
        left &= places != place
        tl.store(best_numbers + row * WIDTH + rank, first + place)
        tl.store(best_scores + row * WIDTH + rank, score)
        tl.store(best_parents + row * WIDTH + rank, place // WIDTH)
        tl.store(best_tokens + row * WIDTH + rank, tl.load(children + start + place))


@triton.jit(do_not_specialize=["levels", "nodes", "count"])
def _subtree(
    tokens: tl.tensor,
    parents: tl.tensor,
    scores: tl.tensor,
    kept: tl.tensor,
    own_tokens: tl.tensor,
    own_parents: tl.tensor,
    valid: tl.tensor,
    depths: tl.tensor,
    ancestors: tl.tensor,
    own_scores: tl.tensor,
    linked: tl.tensor,
    floor: float,
    levels: int,
    nodes: int,
    count: int,  # The number of candidates.
    BLOCK: tl.constexpr,
) -> None:
    """A program writes one node, and a share of the candidates."""
    row, node, numbers = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    start, target = row * count, row * nodes + node
    all_kept, candidate = (
        tl.load(kept + row * nodes + numbers, numbers < nodes, -1),
        tl.load(kept + target),
    )
    score, parent = tl.load(scores + start + candidate), tl.load(parents + start + candidate)
    tl.store(own_tokens + target, tl.load(tokens + start + candidate))
    tl.store(own_scores + target, score)
    tl.store(valid + target, score >= floor)
    tl.store(own_parents + target, tl.max(tl.where(all_kept == parent, numbers, -1)))
    on_path = all_kept == candidate
    for _ in range(levels):
        candidate = tl.load(parents + start + candidate)
        on_path |= all_kept == candidate
    tl.store(ancestors + target * nodes + numbers, on_path, numbers < nodes)
    tl.store(depths + target, tl.sum(on_path.to(tl.int64)) - 1)
    for other in range(node, count, nodes):
        number = tl.max(tl.where(all_kept == tl.load(parents + start + other), numbers, -1))
        tl.store(
            linked + start + other, tl.where(tl.load(scores + start + other) > _LOWEST, number, -1)
        )


@triton.jit(do_not_specialize=["depth", "above", "slots", "nodes"])
def _below(
    depths: tl.tensor,
    visible: tl.tensor,
    parents: tl.tensor,
    new_depths: tl.tensor,
    new_visible: tl.tensor,
    depth: int,
    above: int,  # The nodes of the frontier above.
    slots: int,
    nodes: int,
    BLOCK: tl.constexpr,
) -> None:
    row, node, slot = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    total, parent = slots + nodes, tl.load(parents + row * nodes + node)
    seen = tl.load(visible + (row * above + parent) * slots + slot, slot < slots, 0)
    tl.store(
        new_visible + (row * nodes + node) * total + slot,
        seen | (slot == slots + node),
        slot < total,
    )
    if node == 0:
        own = tl.where(slot < slots, tl.load(depths + row * slots + slot, slot < slots, 0), depth)
        tl.store(new_depths + row * total + slot, own, slot < total)
