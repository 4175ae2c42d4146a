"""The report, in a real browser."""

import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from eagle.evaluation.report.labels import drawn_width, fitted_labels
from tests.evaluation.test_report import Page
from tests.support import TOY_FLAGS, eagle, foreign, is_dark, read_lines, write_lines

NAMES = [
    f"{first}-with-a-very-long-name-that-is-the-same-from-here-on-in-every-run" for first in "ab"
]
A4_WIDTH = 718  # In CSS pixels, between the margins.
WIDE_NAMES = [
    "在全部训练数据上蒸馏三轮之后得到的草稿头与动态树" * repeats + end
    for repeats, end in ((1, "甲"), (3, "乙"), (3, "丙"))
]
# It returns what is wrong with the plot that the page holds, as the browser draws it.
PLOT_FAULTS = """() => {
  const box = node => node.getBoundingClientRect();
  const frame = box(document.querySelector("svg"));
  const data = box(document.querySelector("#axes_1 > g > path"));
  const texts = [...document.querySelectorAll("text")];
  const faults = texts
    .filter(text => box(text).left < frame.left - 1 || box(text).right > frame.right + 1
      || box(text).top < frame.top - 1 || box(text).bottom > frame.bottom + 1)
    .map(text => `outside: ${text.textContent}`);
  const level = texts.filter(text => Math.abs(text.getCTM().b) < 0.01);
  const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 6;
  level.forEach((text, n) => level.slice(n + 1)
    .filter(other => overlap(box(text), box(other)))
    .forEach(other => faults.push(`overlap: ${text.textContent}, ${other.textContent}`)));
  if (data.width < 0.4 * frame.width || data.height < 0.35 * frame.width) {
    faults.push(`collapsed to ${data.width} by ${data.height}`);
  }
  return faults;
}"""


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
    assert [label[0] for label in fitted_labels(NAMES, 125)] == ["a", "b"]
    middles = [f"{'x' * 50}-{each}-{'y' * 50}" for each in ("one", "two")]
    assert all(
        word in label
        for word, label in zip(("one", "two"), fitted_labels(middles, 125), strict=True)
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


def plot_faults(page):
    """Draw each plot of report.html by itself, and return the faults of those that have any."""
    images = Page().images()
    assert len(images) > 5
    faults = {}
    for title, svg in images.items():
        page.set_content(svg.decode())
        faults[title] = page.evaluate(PLOT_FAULTS)
    return {title: listed for title, listed in faults.items() if listed}


def opened_report(page, *arguments):
    assert eagle("report", *arguments) == 0
    page.goto(Path("report.html").absolute().as_uri())
    return page


def plot_text(title):
    return Page().images()[title].decode()


def test_chinese_names_leave_every_label_inside_its_plot(ours, page):
    lines = read_lines("eagle.jsonl")
    for line, category in zip(lines, WIDE_NAMES, strict=True):
        line["category"] = category
    files = [write_lines(f"{name}.jsonl", lines) for name in WIDE_NAMES]
    page.set_viewport_size({"width": 390, "height": 844})
    opened_report(page, *files, "--base", "plain.jsonl")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.locator("#run-1").get_by_text("All figures").click()
    name_cells = page.locator("#run-1 td:first-child")
    assert max(name_cells.evaluate_all("cells => cells.map(cell => cell.offsetWidth)")) < 200
    assert plot_faults(page) == {}
    assert all(end in plot_text("Where the time goes") for end in "甲乙丙")


def test_a_sweeps_own_names_leave_every_label_inside_its_plot(ours, page):
    heads = [f"/data/WORKSPACE/MODELS/heads-trained-on-{name}/checkpoint-12000" for name in "AB"]
    files = []
    for number, (head, threshold) in enumerate((h, t) for h in heads for t in (0.25, 0.5)):
        lines = read_lines("eagle.jsonl")
        swept = {"ea_model_path": head, "confidence_threshold": threshold}
        for line in lines:
            line["run"]["swept"] = swept
        files.append(write_lines(f"{number}.jsonl", lines))
    assert eagle("report", *files, "--base", "plain.jsonl") == 0
    assert "Speedup by ea model path and confidence threshold" in Page().images()
    assert plot_faults(page) == {}


@given(
    st.lists(st.text("iW 漢🦊-\u0301\n", max_size=150), min_size=1, max_size=6),
    st.integers(60, 350),
    st.integers(1, 3),
)
def test_labels_fit_their_width_and_stay_distinct(texts, width, lines):
    labels = fitted_labels(texts, width, lines)
    assert len(set(labels)) == len(texts)
    assert max(map(drawn_width, labels)) <= width + 1e-6
    assert max(label.count("\n") for label in labels) <= 2 * lines


def test_a_label_wraps_between_its_words():
    assert fitted_labels(["tree=auto, temperature=0.9"], 125, 3) == ["tree=auto,\ntemperature=0.9"]


def test_the_accepted_share_a_calibrated_tree_and_each_temperature_are_named(ours, page):
    flags = ["--question-file", "questions.jsonl", "--max-new-tokens", 12, "--trace-trees"]
    assert eagle("eval", *TOY_FLAGS, *flags, "--temperature", 0.9, "--answer-file", "a.jsonl") == 0
    opened_report(page, "eagle.jsonl", "a.jsonl")

    names = page.locator("#leaderboard td:first-child").all_text_contents()
    assert sorted(names) == ["a (temperature=0.9)", "eagle (temperature=0)"]
    expect(page.locator("#leaderboard")).to_contain_text("these runs differ in --temperature")
    assert "a (temperature=0.9)" in plot_text("Accept length")

    fixed, automatic = page.locator("#run-1"), page.locator("#run-2")
    automatic.get_by_text("All figures").click()
    expect(automatic.get_by_text("--tree auto has already calibrated these")).to_be_visible()
    expect(fixed).not_to_contain_text("calibrated")
    assert plot_text("Calibration").count("(already calibrated)") == 1

    header = automatic.locator("table", has=page.locator("th", has_text="rejected")).first
    assert header.locator("th").all_text_contents()[-2:] == ["rejected", "share accepted"]


def test_an_automatic_tree_that_drafted_nothing_is_said_to_have_paused(
    questions, page, monkeypatch
):
    monkeypatch.setattr("eagle.tree.auto.pacer.Pacer.is_resting", True)
    flags = [*questions, "--max-new-tokens", 12, "--paired", "--answer-file", "auto.jsonl"]
    assert eagle("eval", *TOY_FLAGS, *flags) == 0
    opened_report(page, "auto.jsonl")
    expect(page.locator("#leaderboard td").last).to_have_text("drafting was paused")
    expect(page.locator("#leaderboard")).to_contain_text("this run does not measure the drafter")
    expect(page.locator("#run-1")).to_contain_text("paused drafting in 60 of 66 rounds")
    text = page.locator("body").text_content()
    assert not re.search("another target's|almost no draft is kept|more --levels", text)
    assert "drafting was paused" in plot_text("Why rounds end")
    assert "n-alpha" not in Page().images()
