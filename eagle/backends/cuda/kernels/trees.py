"""The bookkeeping of a growing draft tree, with one kernel for each operation.

A tree grows level by level. `best_children` picks each node's likeliest tokens, `expand` chooses
which of those children grow further, and `below` extends the attention mask to them. Every child is
a *candidate*, and the candidates are numbered in the order in which they were made, with the root
as 0. At the end, `subtree` makes a tree of the best candidates.

A row is one request of the batch. The mask has one *slot* for each node that the drafter has run so
far. `eagle.core.tree_ops` and `TreeMask.below` do the same work in plain torch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle.backends.cuda.kernels.launching import on_its_device

MOST_CHOICES = 4096  # One Triton program picks the best among at most this many scores.
_NEGATIVE_INFINITY = tl.constexpr(-float("inf"))
_BEYOND_ANY_INDEX = tl.constexpr(2**30)


@on_its_device
def best_children(scores: Tensor, ids: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """Return the tokens and the scores [rows, nodes, count] of each node's `count` best children.

    `scores` is [rows, nodes, choices]. `ids` gives each choice's token, and is [choices] or has the
    shape of `scores`. If `ids` is None, a choice's index is its token.

    A vocabulary is too large for one program. So it is cut into parts, and the best choices of each
    part are kept. The function then calls itself on the kept choices.
    """
    rows, nodes, choices = scores.shape
    parts = triton.cdiv(choices, MOST_CHOICES)
    scores = scores.contiguous()
    best_scores = scores.new_empty(rows, nodes, parts * count)
    best_tokens = torch.empty_like(best_scores, dtype=torch.long)

    _choose[rows * nodes, parts](
        scores,
        best_tokens if ids is None else ids.contiguous(),  # Without ids, this is never read.
        best_scores,
        best_tokens,
        choices,
        IDS_AXES=0 if ids is None else ids.dim(),
        COUNT=count,
        BLOCK=min(MOST_CHOICES, triton.next_power_of_2(choices)),
        IS_LAST_PASS=parts == 1,
    )
    if parts == 1:
        return best_tokens, best_scores
    return best_children(best_scores, best_tokens, count)


@on_its_device
def expand(
    candidates: Tensor, path_scores: Tensor, children: Tensor, log_probabilities: Tensor, first: int
) -> tuple[Tensor, ...]:
    """Score the paths to one level's children, and choose the `width` best to grow further.

    `candidates` and `path_scores` [rows, nodes] describe the parents, and `children` and
    `log_probabilities` are [rows, nodes, width]. The first child becomes candidate number `first`.

    The result is six tensors. The first two [rows, nodes * width] hold each child's parent and path
    score. The other four [rows, width] are the fields of an `Expanded` for the chosen children.
    """
    rows, nodes, width = children.shape
    parents = children.new_empty(rows, nodes * width)
    scores = path_scores.new_empty(rows, nodes * width)
    best_candidates, best_parents, best_tokens = children.new_empty(3, rows, width)
    best_scores = path_scores.new_empty(rows, width)

    _expand[(rows,)](
        candidates=candidates.contiguous(),
        path_scores=path_scores.contiguous(),
        children=children.contiguous(),
        log_probabilities=log_probabilities.contiguous(),
        parents=parents,
        scores=scores,
        best_candidates=best_candidates,
        best_scores=best_scores,
        best_parents=best_parents,
        best_tokens=best_tokens,
        first_candidate=first,
        nodes=nodes,
        WIDTH=width,
        BLOCK=triton.next_power_of_2(nodes * width),
    )
    return parents, scores, best_candidates, best_scores, best_parents, best_tokens


@on_its_device
def subtree(
    tokens: Tensor, parents: Tensor, scores: Tensor, kept: Tensor, levels: int, floor: float
) -> tuple[Tensor, ...]:
    """Make a tree of the candidates whose numbers are in `kept` [rows, nodes].

    `tokens`, `parents` and `scores` are [rows, candidates]. A node is valid if its score is at
    least `floor`. No node may lie more than `levels` below the root.

    The first six results are the `Tree`'s fields `tokens`, `parents`, `valid`, `depths`,
    `ancestors` and `scores`. The seventh result is [rows, candidates]. It gives each candidate's
    parent as a node of the new tree, or -1 if that parent was not kept.
    """
    rows, nodes = kept.shape
    tree_tokens, tree_parents, depths = kept.new_empty(3, rows, nodes)
    valid = kept.new_empty(rows, nodes, dtype=torch.bool)
    ancestors = kept.new_empty(rows, nodes, nodes, dtype=torch.bool)
    tree_scores = scores.new_empty(rows, nodes)
    parent_nodes = parents.new_empty(parents.shape)

    _subtree[rows, nodes](
        tokens=tokens.contiguous(),
        parents=parents.contiguous(),
        scores=scores.contiguous(),
        kept=kept.contiguous(),
        tree_tokens=tree_tokens,
        tree_parents=tree_parents,
        valid=valid,
        depths=depths,
        ancestors=ancestors,
        tree_scores=tree_scores,
        parent_nodes=parent_nodes,
        floor=floor,
        levels=levels,
        nodes=nodes,
        candidate_count=tokens.shape[1],
        BLOCK=triton.next_power_of_2(nodes),
    )
    return tree_tokens, tree_parents, valid, depths, ancestors, tree_scores, parent_nodes


@on_its_device
def below(depths: Tensor, visible: Tensor, parents: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """Extend a `TreeMask` by one level at `depth`, and return its new `depths` and `visible`.

    `parents` [rows, nodes] index the nodes of the present level. Each new node sees the slots that
    its parent sees, and its own slot.
    """
    rows, upper_nodes, slots = visible.shape
    nodes = parents.shape[1]
    new_depths = depths.new_empty(rows, slots + nodes)
    new_visible = visible.new_empty(rows, nodes, slots + nodes)
    if slots == 0:
        # An empty tensor has no address to pass to a kernel, so the outputs stand in for the two
        # inputs. The kernel reads nothing from them.
        depths = new_depths
        visible = new_visible

    _below[rows, nodes](
        depths=depths.contiguous(),
        visible=visible.contiguous(),
        parents=parents.contiguous(),
        new_depths=new_depths,
        new_visible=new_visible,
        depth=depth,
        upper_nodes=upper_nodes,
        slots=slots,
        nodes=nodes,
        BLOCK=triton.next_power_of_2(slots + nodes),
    )
    return new_depths, new_visible


@triton.jit
def _next_best(
    scores: tl.tensor, is_available: tl.tensor, indices: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the highest available score and its first index, which is -1 if none is available."""
    best_score = tl.max(tl.where(is_available, scores, _NEGATIVE_INFINITY))
    is_best = is_available & (scores == best_score)
    best_index = tl.min(tl.where(is_best, indices, _BEYOND_ANY_INDEX))
    return best_score, tl.where(best_index < _BEYOND_ANY_INDEX, best_index, -1)


@triton.jit(do_not_specialize=["choices"])
def _choose(
    scores: tl.tensor,
    ids: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    choices: int,
    IDS_AXES: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_LAST_PASS: tl.constexpr,
) -> None:
    """Write the `COUNT` best scores, and their tokens, from one part of one node's scores.

    Each node has `choices` scores, which are cut into parts of `BLOCK`. If there are several parts,
    the kernel is launched again on their winners. `IS_LAST_PASS` is set once only one part is left.

    `ids` maps a score's index to its token, and has `IDS_AXES` axes. If `IDS_AXES` is 0, `ids` is
    not read, and the index itself is the token.
    """
    node = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    indices = part * BLOCK + tl.arange(0, BLOCK)
    is_available = indices < choices
    part_scores = tl.load(
        scores + node * choices + indices, mask=is_available, other=_NEGATIVE_INFINITY
    )
    # A drafter that overflows gives NaNs, which would break the ranking, so they become -inf. A NaN
    # is found as the one value that differs from itself.
    part_scores = tl.where(part_scores == part_scores, part_scores, _NEGATIVE_INFINITY)

    for rank in range(COUNT):
        score, index = _next_best(part_scores, is_available, indices)
        is_available &= indices != index

        # If the part has fewer than `COUNT` scores, the extra ranks get the index -1 and the score
        # -inf. Index 0 is used instead, to stay in bounds.
        token = tl.maximum(index, 0).to(tl.int64)
        if IDS_AXES > 1:
            token = tl.load(ids + node * choices + token)
        elif IDS_AXES == 1:
            token = tl.load(ids + token)

        result_index = (node * tl.num_programs(1) + part) * COUNT + rank
        tl.store(best_tokens + result_index, token)
        destination = best_scores + result_index
        if IS_LAST_PASS:
            # A log-probability above 0 would let a child's path score exceed its parent's. Earlier
            # passes do not clamp, because the next pass must still rank the true scores.
            score = tl.minimum(score, 0.0)
        tl.store(destination, score)


@triton.jit(do_not_specialize=["first_candidate", "nodes"])
def _expand(
    candidates: tl.tensor,
    path_scores: tl.tensor,
    children: tl.tensor,
    log_probabilities: tl.tensor,
    parents: tl.tensor,
    scores: tl.tensor,
    best_candidates: tl.tensor,
    best_scores: tl.tensor,
    best_parents: tl.tensor,
    best_tokens: tl.tensor,
    first_candidate: int,
    nodes: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Score the paths to one row's children, and choose the `WIDTH` best of them.

    The first four tensors are inputs. `candidates` and `path_scores` [rows, nodes] describe the
    parents, and `children` and `log_probabilities` are [rows, nodes, WIDTH]. The children are given
    candidate numbers from `first_candidate` on.

    The other six are outputs. For every child, `parents` [rows, nodes * WIDTH] gets the candidate
    number of its parent, and `scores` gets its path score. The four `best_` tensors [rows, WIDTH]
    describe the chosen children. Unlike `parents`, `best_parents` holds indices along `nodes`.
    """
    row = tl.program_id(0).to(tl.int64)
    child = tl.arange(0, BLOCK)
    is_available = child < nodes * WIDTH
    row_start = row * nodes * WIDTH
    parent_index = row * nodes + child // WIDTH

    parent_scores = tl.load(path_scores + parent_index, mask=is_available, other=0)
    step_scores = tl.load(log_probabilities + row_start + child, mask=is_available, other=0)
    child_scores = parent_scores + step_scores
    tl.store(scores + row_start + child, child_scores, mask=is_available)
    row_parents = parents + row_start + child
    parent_candidates = tl.load(candidates + parent_index, mask=is_available, other=0)
    tl.store(row_parents, parent_candidates, mask=is_available)

    for rank in range(WIDTH):
        score, best = _next_best(child_scores, is_available, child)
        is_available &= child != best
        tl.store(best_candidates + row * WIDTH + rank, first_candidate + best)
        tl.store(best_scores + row * WIDTH + rank, score)
        tl.store(best_parents + row * WIDTH + rank, best // WIDTH)
        tl.store(best_tokens + row * WIDTH + rank, tl.load(children + row_start + best))


@triton.jit(do_not_specialize=["levels", "nodes", "candidate_count"])
def _subtree(
    tokens: tl.tensor,
    parents: tl.tensor,
    scores: tl.tensor,
    kept: tl.tensor,
    tree_tokens: tl.tensor,
    tree_parents: tl.tensor,
    valid: tl.tensor,
    depths: tl.tensor,
    ancestors: tl.tensor,
    tree_scores: tl.tensor,
    parent_nodes: tl.tensor,
    floor: float,
    levels: int,
    nodes: int,
    candidate_count: int,
    BLOCK: tl.constexpr,
) -> None:
    """Write one node of one row's tree. Also fill in this program's share of `parent_nodes`."""
    row = tl.program_id(0).to(tl.int64)
    node = tl.program_id(1)
    all_nodes = tl.arange(0, BLOCK)
    row_start = row * candidate_count
    result_index = row * nodes + node
    # A candidate's node is found by comparing the candidate's number with all of these.
    kept_candidates = tl.load(kept + row * nodes + all_nodes, mask=all_nodes < nodes, other=-1)

    candidate = tl.load(kept + result_index)
    score = tl.load(scores + row_start + candidate)
    parent = tl.load(parents + row_start + candidate)
    tl.store(tree_tokens + result_index, tl.load(tokens + row_start + candidate))
    tl.store(tree_scores + result_index, score)
    tl.store(valid + result_index, score >= floor)
    parent_node = tl.max(tl.where(kept_candidates == parent, all_nodes, -1))
    tl.store(tree_parents + result_index, parent_node)

    # Climb to the root, and mark the nodes on the way. The root is its own parent.
    is_on_path = kept_candidates == candidate
    for _ in range(levels):
        candidate = tl.load(parents + row_start + candidate)
        is_on_path |= kept_candidates == candidate
    tl.store(ancestors + result_index * nodes + all_nodes, is_on_path, mask=all_nodes < nodes)
    tl.store(depths + result_index, tl.sum(is_on_path.to(tl.int64)) - 1)

    # Each of the row's programs finds the parent node of every `nodes`-th candidate. A candidate
    # whose score is -inf gets -1.
    for other in range(node, candidate_count, nodes):
        others_parent = tl.load(parents + row_start + other)
        others_parent_node = tl.max(tl.where(kept_candidates == others_parent, all_nodes, -1))
        is_real = tl.load(scores + row_start + other) > _NEGATIVE_INFINITY
        tl.store(parent_nodes + row_start + other, tl.where(is_real, others_parent_node, -1))


@triton.jit(do_not_specialize=["depth", "upper_nodes", "slots", "nodes"])
def _below(
    depths: tl.tensor,
    visible: tl.tensor,
    parents: tl.tensor,
    new_depths: tl.tensor,
    new_visible: tl.tensor,
    depth: int,
    upper_nodes: int,
    slots: int,
    nodes: int,
    BLOCK: tl.constexpr,
) -> None:
    """Write which slots one new node sees. A row's first program also writes the row's depths.

    The parents' level has `upper_nodes` nodes, and its mask `visible` is
    [rows, upper_nodes, slots]. The new level's mask `new_visible` is [rows, nodes, slots + nodes].
    """
    row = tl.program_id(0).to(tl.int64)
    node = tl.program_id(1)
    slot = tl.arange(0, BLOCK)
    new_slots = slots + nodes

    parent = tl.load(parents + row * nodes + node)
    parents_mask = visible + (row * upper_nodes + parent) * slots + slot
    is_old_slot = slot < slots
    parent_sees = tl.load(parents_mask, mask=is_old_slot, other=0)
    destination = new_visible + (row * nodes + node) * new_slots + slot
    is_own_slot = slot == slots + node
    tl.store(destination, parent_sees | is_own_slot, mask=slot < new_slots)

    if node == 0:
        old_depths = tl.load(depths + row * slots + slot, mask=is_old_slot, other=0)
        slot_depths = tl.where(is_old_slot, old_depths, depth)
        tl.store(new_depths + row * new_slots + slot, slot_depths, mask=slot < new_slots)
