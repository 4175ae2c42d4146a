"""Aborting many requests takes work in proportion to their number."""

import sys

import pytest

from eagle import SamplingParams
from eagle.core.records import Request
from tests import support


def lines_run_by(function):
    """Count the lines of Python that a call runs. Unlike a time, this is the same on every run."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    earlier_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(earlier_trace)
    return lines


@pytest.mark.parametrize("max_rows", [2, None], ids=["waiting", "running"])
def test_four_times_the_aborts_take_four_times_the_work(toy, max_rows):
    method = support.make_method(toy, support.TOY / "eagle1", "auto")

    def work_to_abort(count):
        engine = method.new_engine(max_rows)
        prompts = [[number % 90, number // 90] for number in range(count)]
        ids = [engine.add_request(prompt, SamplingParams(50)) for prompt in prompts]
        engine.step()
        lines = lines_run_by(lambda: [engine.abort(request_id) for request_id in reversed(ids)])
        assert not engine.has_unfinished_requests
        engine.pool.clear()
        assert engine.pool.tokens_held == 0
        return lines

    assert work_to_abort(400) < 4.4 * work_to_abort(100)


def test_the_rows_that_stay_are_not_disturbed_and_the_aborted_ones_keep_their_prefixes(toy):
    engine = support.toy_engine(toy, "dynamic")
    requests = [Request([first, 88, 8], SamplingParams(30)) for first in range(4)]
    wanted = support.toy_engine(toy).generate(requests)
    answers = [engine.submit(request) for request in requests]
    engine.step()
    engine.step()
    for answer in answers[::2]:
        engine.abort(answer.request_id)
    resumed = support.run(engine, answers[0].request.prompt + answers[0].tokens, 30)
    assert resumed.reused_tokens == answers[0].length - 1
    while engine.has_unfinished_requests:
        engine.step()
    assert [each.tokens for each in answers[1::2]] == [each.tokens for each in wanted[1::2]]
