"""A server that learns, and keeps its users' texts apart."""

import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from eagle.serve.history import History
from tests.support import TOY, read_lines


def test_an_idle_server_learns_and_its_page_plots_tau(serve, page, monkeypatch):
    monkeypatch.setattr("eagle.train.adapting.student._LEARNING_RATE_OF_TRAINED_HEAD", 0.03)
    own = {"ea_model_path": TOY / "eagle3", "adapt": "head", "answer_file": "log.jsonl"}
    server = serve(**own, tree="chain", max_new_tokens=32)
    (learner,) = server.server.service.method.speculation.learners
    teaching = server.server.service.worker._relay.engine.teaching
    plain = server.complete([9, 88, 8], extra_body={"speculate": False}).choices[0].text
    for _ in range(64):
        assert server.complete([9, 88, 8]).choices[0].text == plain
        teaching.wait()
        if learner.in_use.version:
            break
    assert server.complete([9, 88, 8]).choices[0].text == plain
    assert min(read_lines("log.jsonl")[-1]["choices"][0]["per_turn"][0]["rounds"]["version"]) > 0
    for _ in range(3):  # These complete the point in which the head changed.
        server.complete([9, 88, 8])
    page.goto(server.url)
    expect(page.locator("#tau-plot .version").last).to_have_text(re.compile(r"v\d"))
    assert len(page.locator("#tau-line").get_attribute("points").split()) > 2


@pytest.mark.parametrize("width", [1280, 390])
def test_the_plot_has_a_title_and_a_scale_and_marks_where_the_head_changed(serve, page, width):
    server = serve(drafter="eagle+memory", nodes=3)
    for accept_length, version in [(2, 0)] * 9 + [(4, 1)] * 7:
        server.server.service.metrics.history.add(rounds_of(accept_length, version))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(server.url)
    title = page.get_by_text("Tau over time")
    expect(title).to_be_visible()
    if width == 390:
        title.click()  # A phone has room for the plot only when it is asked for.
    expect(page.locator("#tau-plot")).to_be_in_viewport(ratio=0.99)
    expect(page.locator("#tau-caption")).to_contain_text("Each point is the tau of 4 answers")
    expect(page.locator("#tau-plot .tau-tick")).to_have_text(["1", "2", "3", "4"])
    expect(page.locator("#tau-plot .answer-tick")).to_have_text(["0", "5", "10", "15"])

    def numbers(selector, attribute):
        return [float(node.get_attribute(attribute)) for node in page.locator(selector).all()]

    lines = numbers("#tau-plot .grid", "y1")
    taus = [1 + (y - lines[0]) / (lines[1] - lines[0]) for y in numbers("#tau-plot circle", "cy")]
    assert taus == pytest.approx([2, 2, 3.5, 4])
    (start,) = numbers(".head-change", "x")
    (band_width,) = numbers(".head-change", "width")
    is_in_band = [start < x < start + band_width for x in numbers("#tau-plot circle", "cx")]
    assert is_in_band == [False, False, True, False]
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_no_trace_shows_anothers_text_and_a_salt_keeps_it_out_of_the_drafts(serve):
    own = {"drafter": "eagle+memory", "adapt": "head", "nodes": 12, "answer_file": "log.jsonl"}
    server = serve(**own, trace_trees=True)
    (learner, _) = server.server.service.method.speculation.learners
    secret = server.complete([9, 88, 8], temperature=5, seed=1).choices[0].text.split()
    prompt = [9, 88, 8, *(int(word[1:]) for word in secret[:4])]
    for salt in (None, "other", "other"):
        reply = server.complete(prompt, extra_body={"trace": True, "cache_salt": salt})
        shown = set(re.findall(r"\bt\d+\b", str(reply.choices[0].rounds)))
        assert shown <= {*reply.choices[0].text.split()} != shown | {*secret}
    turns = [line["choices"][0]["per_turn"][0] for line in read_lines("log.jsonl")]
    used = [any("memory" in each for each in turn["rounds"]["sources"]) for turn in turns]
    assert used[2:] == [False, True]
    assert len(learner.traffic.unseen) == 2
    assert "other" not in str(turns)
    assert all(
        {*tree["tokens"]} <= {*turn["token_ids"]} for turn in turns for tree in turn["trees"]
    )


def rounds_of(accept_length, *versions):
    return [SimpleNamespace(accept_length=accept_length, version=version) for version in versions]


def test_the_history_stays_bounded_and_keeps_the_place_where_the_head_changed():
    history = History()
    for _ in range(2100):
        history.add(rounds_of(1, 0, 0))
    for _ in range(1900):
        history.add(rounds_of(2, 1, 1))
    points = history.points()
    assert len(points) == 4000 // 128
    assert {point["answers"] for point in points} == {128}
    assert (points[0]["tau"], points[-1]["tau"]) == (1, 2)
    changes = [number for number, point in enumerate(points) if point["head_changed"]]
    assert changes == [2100 // 128]
