import base64
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from eagle.evaluation.report import transcripts
from tests.support import eagle, foreign, read_lines, refusal, write_lines

MARKUP = '</span></style>"><script>alert(1)</script><img src=//a.invalid> $\\frac$ {{ 7 * 7 }} 漢'


class Page(HTMLParser):
    """Each element's tag, attributes, and the text that follows its opening tag."""

    def __init__(self, path="report.html"):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "class": "", "text": None, **dict(attributes)})

    def handle_data(self, data):
        self.text += data
        if self.elements and self.elements[-1]["text"] is None:
            self.elements[-1]["text"] = data

    def having(self, key, value):
        return [each for each in self.elements if each.get(key) == value]

    def images(self):
        return {
            image["alt"]: base64.b64decode(image["src"].removeprefix("data:image/svg+xml;base64,"))
            for image in self.having("tag", "img")
        }


def test_the_page_shows_the_figures_the_drafted_tokens_and_every_rounds_tree(ours):
    assert eagle("report", "eagle.jsonl", "plain.jsonl", "--base", "plain.jsonl") == 0
    page = Page()
    assert set(page.images()) == {
        *("Accept length", "n-alpha", "Where the time goes", "What a round costs and yields"),
        *("Why rounds end", "Tau by turn", "Speedup by turn"),
        *("Calibration", "The most rejected tokens"),
    }
    turns = [turn for line in read_lines("eagle.jsonl") for turn in line["choices"][0]["per_turn"]]
    trees = [tree for turn in turns for tree in turn["trees"]]
    accepted = [f" t{tree['tokens'][node]}" for tree in trees for node in tree["path"][1:]]
    assert [each["text"] for each in page.having("class", "drafted")][1:] == accepted  # a legend
    assert len(page.having("class", "tree")) == len(trees)
    assert len(page.having("class", "node")) == sum(len(tree["tokens"]) for tree in trees)
    assert len(page.having("class", "branch taken")) == len(trees) + len(accepted)
    assert sum("checked" in each for each in page.elements) == len(turns)


def test_text_stays_text_and_nothing_is_fetched(ours):
    lines = read_lines("eagle.jsonl")
    lines[0].update(question_id=MARKUP, category=MARKUP, model_id=MARKUP, questions=[MARKUP] * 2)
    lines[1]["category"] = "_other"
    lines[0]["run"]["hardware"]["gpu"] = lines[0]["choices"][0]["failed"] = MARKUP
    turn = lines[0]["choices"][0]["per_turn"][0]
    turn["token_texts"][1] = turn["trees"][0]["texts"][1] = MARKUP
    assert eagle("report", write_lines("<b>$x^$.jsonl", lines)) == 0
    page = Page()
    assert page.text.count(MARKUP) >= 8
    assert not page.having("tag", "script")
    links = [each[key] for each in page.elements for key in ("src", "href") if key in each]
    assert all(link.startswith(("data:image/svg+xml;base64,", "#")) for link in links)
    labels = "".join(ElementTree.fromstring(page.images()["Tau by category"]).itertext())
    assert "$\\frac$" in labels
    assert "<b>$x^$" in labels


def test_a_foreign_file_gets_the_parts_that_it_can_fill():
    file = foreign("ea.jsonl", turns=["first", "second"], new_tokens=[10, 20], idxs=[3, 7])
    assert eagle("report", file, "-o", "out/page.html") == 0
    page = Page("out/page.html")
    assert set(page.images()) == {"Tau by turn", "Tokens per second by turn"}
    assert all(
        words in page.text for words in ("2.500", "second", "does not record accept lengths")
    )


def test_the_page_is_kept_to_its_limits(ours, monkeypatch):
    monkeypatch.setattr(transcripts, "MAX_TREE_NODES", 18)
    assert eagle("report", "eagle.jsonl", "--max-answers", 2) == 0
    page = Page()
    assert len(page.having("class", "tree")) == 2
    assert "trees are left out" in page.text
    assert ("Question b" in page.text, "Question 9" in page.text) == (True, False)


@pytest.mark.parametrize("output", ["plain.jsonl", "."])
def test_only_an_earlier_report_is_overwritten(ours, capsys, output):
    before = Path("plain.jsonl").read_bytes()
    assert "not an earlier report" in refusal(capsys, "report", "eagle.jsonl", "-o", output)
    assert Path("plain.jsonl").read_bytes() == before


def test_a_report_replaces_an_earlier_one():
    for tokens in (10, 30):
        assert (
            eagle("report", foreign("ea.jsonl", new_tokens=[tokens, 0], turns=["a", "ERROR"])) == 0
        )
    assert "30.0" in Page().text
