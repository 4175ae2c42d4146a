"""Each group of flags, and each flag, is described by words that were written for it.

tyro gives a comment above one field to all the undescribed fields that follow it.
"""

import re
from collections import Counter

import pytest
import tyro

from eagle.cli.main import _COMMANDS
from tests.support import eagle

# A group has a title and a description, with a rule under each.
GROUP = re.compile(r"^ (\w+) options *\n -+ *\n  (.*?) *\n  -+ *\n", re.MULTILINE)
# A flag's description follows a gap, and may run on over lines that are indented further.
FLAG = re.compile(r"^  --?\w(?:\S| (?! ))*\s+(\S.*(?:\n {4,}\S.*)*)", re.MULTILINE)


def help_of(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setitem(tyro._experimental_options, "utf8_boxes", False)
    assert eagle(command, "--help") == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("command", ["train", "check"])
def test_the_groups_of_training_have_their_own_headings(command, capsys, monkeypatch):
    groups = dict(GROUP.findall(help_of(command, capsys, monkeypatch)))
    assert groups["source"].startswith("The training data")
    assert groups["shape"].startswith("The head's kind and shape")
    assert groups["target"].startswith("The target model")
    assert groups["training"].startswith("How the head is trained")
    assert groups["client"].startswith("A server")


@pytest.mark.parametrize("command", _COMMANDS)
def test_no_two_groups_or_flags_share_a_description(command, capsys, monkeypatch):
    printed = help_of(command, capsys, monkeypatch)
    descriptions = [text for _, text in GROUP.findall(printed)]
    descriptions += [
        " ".join(text.split()).partition("(default")[0] for text in FLAG.findall(printed)
    ]
    assert descriptions
    assert [text for text, count in Counter(descriptions).items() if text and count > 1] == []
