"""The report, in a real browser."""

import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from eagle.evaluation.report.canvas import short_labels
from tests.support import eagle, foreign, is_dark

NAMES = [
    f"{first}-with-a-very-long-name-that-is-the-same-from-here-on-in-every-run" for first in "ab"
]
A4_WIDTH = 718  # In CSS pixels, between the margins.


@pytest.fixture
def report(ours, page):
    files = [shutil.copy("eagle.jsonl", f"{name}.jsonl") for name in NAMES]
    assert eagle("report", *files, "plain.jsonl", "--base", "plain.jsonl") == 0
    page.goto(Path("report.html").absolute().as_uri())
    return page


def style(locator, name):
    return locator.evaluate("(node, name) => getComputedStyle(node)[name]", name)


def test_all_of_it_prints(report):
    report.set_viewport_size({"width": A4_WIDTH, "height": 1000})
    report.emulate_media(media="print", color_scheme="dark")
    overflowing = (
        "nodes => nodes.filter(node => node.getBoundingClientRect().right > innerWidth + 1).length"
    )
    assert report.locator("td, .node, img").evaluate_all(overflowing) == 0
    hidden = "nodes => nodes.filter(node => !node.checkVisibility()).length"
    assert report.locator("details table, details dl, .answer").evaluate_all(hidden) == 0
    assert style(report.locator(".answer .drafted").first, "printColorAdjust") == "exact"
    assert not is_dark(style(report.locator("body"), "backgroundColor"))


def test_long_names_keep_what_differs_and_leave_the_speedup_in_view(report):
    report.set_viewport_size({"width": 390, "height": 844})
    assert report.locator("#leaderboard th").nth(1).text_content() == "speedup"
    cell = report.locator("#leaderboard td").nth(1)
    cell.evaluate("node => scrollBy(0, node.getBoundingClientRect().top - 20)")
    expect(cell).to_be_in_viewport(ratio=1)
    assert [label[0] for label in short_labels(NAMES)] == ["a", "b"]
    middles = [f"{'x' * 50}-{each}-{'y' * 50}" for each in ("one", "two")]
    assert all(
        word in label for word, label in zip(("one", "two"), short_labels(middles), strict=True)
    )


def test_on_a_phone_a_tree_has_the_width_under_its_answer_and_can_be_closed(report):
    report.set_viewport_size({"width": 390, "height": 844})
    turn = report.locator(".turn").first
    turn.locator(".answer label").first.click()
    expect(tree := turn.locator(".tree:visible")).to_contain_text("Round 1:")
    turn.evaluate("node => node.scrollIntoView()")
    answer, box = turn.locator(".answer").bounding_box(), tree.bounding_box()
    assert box["width"] > 350
    assert box["y"] >= answer["y"] + answer["height"]
    report.keyboard.press("ArrowRight")
    expect(tree).to_contain_text("Round 2:")
    tree.get_by_text("Close").click()
    expect(tree).to_have_count(0)
    assert report.evaluate("document.documentElement.scrollWidth") <= 390


def test_it_reads_as_words_names_its_baseline_and_links_each_row(report):
    expect(report.locator("header")).to_contain_text("The baseline is plain.jsonl")
    expect(report.locator("#leaderboard th", has_text="n-alpha")).to_be_visible()
    expect(report.get_by_text("Acceptance by level").first).to_be_visible()
    report.locator("#leaderboard td").get_by_role("link", name=NAMES[1]).click()
    expect(report.get_by_role("heading", name=NAMES[1])).to_be_in_viewport()

    files = [
        foreign(f"{n}.jsonl", new_tokens=[10, 20], idxs=i) for n, i in enumerate([[3, 7], [9, 19]])
    ]
    assert eagle("report", files[0], "--base", files[1]) == 0
    report.reload()
    text = report.locator("body").text_content()
    assert "a round's cost" in text
    assert "eagle eval --paired" in text
    assert not re.search("`|round_cost", text)


def test_it_follows_a_dark_system(report):
    report.emulate_media(color_scheme="dark")
    for each in ("body", ".answer .drafted", ".answer .own", ".tree:visible"):
        assert is_dark(style(report.locator(each).first, "backgroundColor"))
        assert not is_dark(style(report.locator(each).first, "color"))
    assert "invert" in style(report.locator("img").first, "filter")
