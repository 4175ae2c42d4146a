"""A release of transformers that has moved its parser is refused by name."""

import runpy
import sys

import pytest

from eagle import EagleError
from eagle.text import response_parser


def test_a_missing_parser_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.utils.chat_parsing.response_templates", None)
    with pytest.raises(EagleError, match=r"chat_parsing\.response_templates.*install the release"):
        runpy.run_path(response_parser.__file__)
