"""Knowledge of devices, of encoders and of transformers' insides stays in one folder each.

import-linter holds which modules may import which. These tests hold what it cannot see.
"""

import re

import pytest

from tests.support import ROOT

DEVICE_QUESTION = re.compile(
    r"torch\.cuda\.|\.is_cuda\b|device\.type *(==|!=|in |not in )|[!=]= *[\"']cuda[\"']"
)
ENCODER = re.compile(r"encoder|seq2seq", re.IGNORECASE)
# These only report an encoder's time, say what `Decoder.encode_image` runs, or are the names of two
# settings of a generation config.
ALLOWED_ENCODER = re.compile(
    r"encoder_time|encoder's time|encoder took|target's encoder|vision encoder|\"encoder\""
    r"|encoder_(repetition_penalty|no_repeat_ngram_size)"
)
TRANSFORMERS_SUBMODULE = re.compile(r"(from|import) transformers\.")
# transformers documents what these files import, although its top level does not export it.
PUBLIC_SUBMODULE_USERS = {"model/speculator.py", "nn/rope.py", "text/response_parser.py"}


def matching_lines(pattern, outside):
    """Return the file and the text of each matching line of the package, outside one folder."""
    package = ROOT / "eagle"
    return [
        (file.relative_to(package).as_posix(), line.strip())
        for file in sorted(package.rglob("*.py"))
        if not file.is_relative_to(package / outside)
        for line in file.read_text().splitlines()
        if pattern.search(line)
    ]


def test_only_the_back_ends_ask_which_device_runs():
    assert matching_lines(DEVICE_QUESTION, outside="backends") == []


def test_only_the_models_know_of_encoders():
    mentions = matching_lines(ENCODER, outside="models")
    assert [mention for mention in mentions if not ALLOWED_ENCODER.search(mention[1])] == []


def test_only_one_folder_reaches_into_transformers():
    imports = matching_lines(TRANSFORMERS_SUBMODULE, outside="models/hf")
    assert {file for file, _ in imports} == PUBLIC_SUBMODULE_USERS


@pytest.mark.parametrize(
    ("pattern", "home"),
    [(DEVICE_QUESTION, "backends"), (ENCODER, "models"), (TRANSFORMERS_SUBMODULE, "models/hf")],
)
def test_each_pattern_finds_the_code_that_belongs_in_its_folder(pattern, home):
    everywhere = matching_lines(pattern, outside="no such folder")
    assert any(file.startswith(home) for file, _ in everywhere)
