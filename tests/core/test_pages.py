"""Rows of pages hold what plain lists would hold, however they join, leave and share."""

import weakref

import torch
from hypothesis import given
from hypothesis import strategies as st

from eagle.core.pages import PAGE, ModelPages, PageStore, PageTable, pages_for

CPU = torch.device("cpu")


def new_table(store):
    store.tensor("values", 1, torch.empty(0, 1, 0, 1))
    return PageTable(store, 1, CPU)


def append(table, values):
    """Every row gets `values`, as the odd nodes of a tree."""
    rows, count = len(table.pages), len(values)
    table.make_room(2 * count)
    pages, places = table.locate(table.lengths[:, None] + torch.arange(2 * count))
    scratch = torch.tensor([[-1.0, value] for value in values]).flatten()
    table.store.tensors["values"][pages, 0, 0, places, 0] = scratch
    table.commit(torch.arange(1, 2 * count, 2).expand(rows, -1), [count] * rows)


def contents(table):
    tensor = table.store.tensors["values"]
    return [
        tensor[[page.number for page in pages]].flatten()[:length].tolist()
        for pages, length in zip(table.pages, table.host_lengths, strict=True)
    ]


@given(st.data())
def test_rows_hold_their_own_text_and_free_their_pages(data):
    store = PageStore()
    table, wanted, saved = new_table(store), [[]], []
    for step in range(data.draw(st.integers(1, 12))):
        values = [100 * step + n for n in range(data.draw(st.integers(1, 70)))]
        append(table, values)
        wanted = [row + values for row in wanted]
        row = data.draw(st.integers(0, len(wanted) - 1))
        saved.append((table.save(row), wanted[row]))
        prefix, text = saved[data.draw(st.integers(0, step))]
        length, other = data.draw(st.integers(0, len(text))), new_table(store)
        other.restore(0, prefix, length)
        table.join(other)
        wanted.append(text[:length])
        kept = data.draw(st.lists(st.integers(0, len(wanted) - 1), min_size=1, unique=True))
        table.keep_rows(kept)
        wanted = [wanted[row] for row in kept]
        assert contents(table) == wanted
    del prefix, other, table
    saved.clear()
    assert store.pages_in_use == 0


def test_a_shared_prefix_takes_only_the_page_that_it_does_not_fill():
    store = PageStore()
    first, second = new_table(store), new_table(store)
    append(first, range(3 * PAGE + 5))
    before = store.pages_in_use
    second.restore(0, first.save(0), 3 * PAGE + 2)
    first.join(second)
    assert (store.pages_in_use, pages_for(3 * PAGE + 2)) == (before + 1, 4)


def test_a_page_forgets_an_earlier_overflow():
    table = new_table(store := PageStore())
    append(table, [torch.nan] * 5)
    del table
    (page,) = store.take(1)
    assert (page.number, store.tensors["values"][0].any()) == (0, False)


def test_a_models_store_lives_only_while_it_is_used():
    pages = ModelPages()
    table = new_table(pages.store())
    store = weakref.ref(pages.store())
    assert store() is table.store
    del table
    assert store() is None


@given(st.integers(1, 50_000), st.lists(st.integers(1, 300), min_size=1, max_size=30))
def test_a_store_grows_only_as_far_as_its_limit(tokens, counts):
    store = PageStore()
    store.limit_to(tokens)
    store.tensor("values", 1, torch.empty(0, 1, 0, 1, device="meta"))
    pages = []
    for count in counts:
        room_before = len(store.tensors["values"])
        pages += store.take(count)
        room = len(store.tensors["values"])
        assert room >= len(pages)
        if len(pages) <= store.max_pages:
            assert room <= store.max_pages <= pages_for(tokens * 9 // 8)
            assert room == room_before or room >= 2 * room_before
        else:  # A lone request may outgrow the pool, and takes little more than it needs.
            assert room <= len(pages) * 9 // 8
