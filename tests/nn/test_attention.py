"""The CPU's compiled attention, across the borders of its segments and with any thread count."""

import numba
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.backends.cpu.kernels.attention import attend, merge_segments, workspace_floats
from eagle.backends.cpu.kernels.block import describe_block
from eagle.backends.cpu.kernels.copies import store_keys_and_values
from eagle.backends.cpu.kernels.program import Program
from eagle.backends.cpu.kernels.segment import SEGMENT
from eagle.core.pages import PAGE
from eagle.core.tree_mask import TreeMask

PAGES_PER_ROW = 24
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
THREADS = st.integers(1, min(2, numba.config.NUMBA_NUM_THREADS))
# Half of the texts end just before a segment does, so that a tree lies across the border.
LENGTHS = st.integers(0, 5 * SEGMENT) | st.builds(
    lambda segments, gap: segments * SEGMENT - gap, st.integers(1, 5), st.integers(0, 6)
)
WINDOWS = st.sampled_from([0, 3, 40, 200])


def random_tree(rows, nodes):
    return TreeMask.of_tree((torch.rand(rows, nodes) * torch.arange(nodes)).long(), nodes)


def compiled_attention(queries, store, table, lengths, mask, window):
    """Attend from `queries` [rows, tokens, heads, head_dim] to keys that are in `store`."""
    *_, heads, head_dim = queries.shape
    program = Program(heads * head_dim, heads * head_dim)
    for step in (attend(), merge_segments()):
        program.add(step, program.input, program.output, 0, 0, heads, window)
    depths, visible = mask.depths.contiguous(), mask.visible.contiguous()
    context = describe_block(lengths, depths, visible, table, lengths, [store])
    return program.run(queries.flatten(2), context, workspace_floats(table.shape[1], head_dim))


@settings(max_examples=60)
@given(
    lengths=st.lists(LENGTHS, min_size=1, max_size=3),
    nodes=st.integers(1, 12),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 5),
    head_dim=st.sampled_from([2, 24, 64]),
    window=WINDOWS,
    dtype=DTYPES,
    threads=THREADS,
)
def test_it_equals_torchs_attention_under_any_tree(
    lengths, nodes, kv_heads, group, head_dim, window, dtype, threads
):
    torch.set_num_threads(threads)
    rows, span, lengths = len(lengths), max(lengths) + nodes, torch.tensor(lengths)
    mask = random_tree(rows, nodes)
    queries = torch.randn(rows, nodes, kv_heads * group, head_dim)
    store = torch.randn(rows * PAGES_PER_ROW, 2, kv_heads, PAGE, head_dim).to(dtype)
    table = torch.randperm(len(store)).view(rows, -1)

    ours = compiled_attention(queries, store, table, lengths, mask, window)
    seen = mask.dense(lengths, span, window or None)[:, None]
    cached = store[table].permute(2, 0, 3, 1, 4, 5).flatten(3, 4)[:, :, :, :span].float()
    wanted = F.scaled_dot_product_attention(queries.transpose(1, 2), *cached, seen, enable_gqa=True)
    torch.testing.assert_close(ours, wanted.transpose(1, 2).flatten(2), atol=1e-5, rtol=0)


@settings(max_examples=60)
@given(LENGTHS, st.integers(2, 40), st.integers(1, 4), WINDOWS, DTYPES, THREADS)
def test_a_node_gets_the_bits_of_a_plain_step(length, nodes, group, window, dtype, threads):
    mask = random_tree(1, nodes)
    queries = torch.randn(1, nodes, group, 24)
    by_slot = torch.randn(PAGES_PER_ROW * PAGE, 2, 1, 24).to(dtype)
    table = torch.arange(PAGES_PER_ROW)[None]

    def in_pages(slots):
        return slots.unflatten(0, (-1, PAGE)).permute(0, 2, 3, 1, 4).contiguous()

    torch.set_num_threads(threads)
    lengths = torch.tensor([length])
    in_tree = compiled_attention(queries, in_pages(by_slot), table, lengths, mask, window)

    # Commit the last node's path, and run that node alone on one thread.
    torch.set_num_threads(1)
    path = mask.visible[0, -1].nonzero()[:, 0]
    by_slot[length : length + len(path)] = by_slot[length + path]
    lengths += len(path) - 1
    step = TreeMask.causal(1, 1, "cpu")
    alone = compiled_attention(queries[:, -1:], in_pages(by_slot), table, lengths, step, window)
    assert torch.equal(in_tree[:, -1:], alone)


@pytest.mark.parametrize("scale", [1e-40, 1.0, 1e30])
def test_a_narrow_cache_rounds_as_torch_does(scale):
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, torch.inf])
    keys_and_values = torch.cat([ties, scale * torch.randn(60)])
    store = torch.zeros(1, 2, 1, PAGE, 32, dtype=torch.bfloat16)
    zero, visible = torch.zeros(1, 1).long(), torch.ones(1, 1, 1).bool()

    program = Program(64, 1)
    program.add(store_keys_and_values(), program.input, 0, 0, 0)
    program.run(keys_and_values[None], describe_block(zero, zero, visible, zero, zero, [store]))
    assert torch.equal(store[0, :, 0, 0].flatten(), keys_and_values.bfloat16())
