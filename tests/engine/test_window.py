"""A head's window changes what the head reads, and never the output."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.engine.graphs import Graphs
from eagle.heads.compiled import CompiledDrafting
from eagle.heads.eagle.base import EagleDrafting
from tests import support
from tests.engine.recording import Recorder
from tests.support import TOY, make_request

CHAIN = {"tree": "chain", "levels": 3}


@pytest.mark.parametrize("tree", [CHAIN, {}, "graphs"], ids=str)
def test_the_head_never_holds_much_more_than_its_window(toy, monkeypatch, tree):
    models, lengths = toy, []
    if tree == "graphs":
        models, tree = support.load_models(TOY / "target", kernels="plain"), CHAIN
        models.graphs = Graphs(Recorder(monkeypatch))
        models.graphs.run = lambda model, key, function, inputs, *_: function(*inputs)
    start_plain, start_compiled = EagleDrafting.start_at, CompiledDrafting._start_at

    def recording_plain(own, states):
        lengths.append(max(own.cache.host_lengths))
        start_plain(own, states)

    def recording_compiled(own, results):
        lengths.append(max(own._cache.host_lengths))
        start_compiled(own, results)

    monkeypatch.setattr(EagleDrafting, "start_at", recording_plain)
    monkeypatch.setattr(CompiledDrafting, "_start_at", recording_compiled)
    engine = support.replace(support.toy_engine(models, tree | {"head_window": 24}), max_rows=2)

    @settings(max_examples=6)
    @given(st.lists(st.tuples(st.integers(1, 70), st.integers(1, 60)), min_size=2, max_size=4))
    def check(sizes):
        requests = [make_request(list(range(length)), count) for length, count in sizes]
        ours, plain = (each.generate(requests) for each in (engine, support.toy_engine(toy)))
        assert [each.tokens for each in ours] == [each.tokens for each in plain]

    check()
    assert 20 < max(lengths) <= 24 + 2 * (engine.speculation.policy.levels + 1)


def test_only_the_automatic_tree_has_a_window_by_default(toy):
    options = [CHAIN, {}, {"head_window": 0}]
    windows = [support.make_method(toy, TOY / "eagle1", each).window for each in options]
    assert windows == [None, ("eagle", 512), None]
