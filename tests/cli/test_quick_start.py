"""What a warm start may import, and the results that it keeps from earlier runs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from eagle.nn.architecture import parse_architecture
from eagle.text.chat import Chat
from eagle.utils.remembering import remembered
from tests.support import TOY

SLOW_MODULES = ["torch._dynamo", "sympy", "transformers.modeling_utils", "transformers.activations"]
GENERATE = f"""
import sys
from eagle.cli.main import main
main(sys.argv[1:])
print([name for name in {SLOW_MODULES} if name in sys.modules])
"""


def test_a_warm_generate_imports_none_of_the_slow_modules():
    flags = ["--base-model-path", TOY / "target", "--ea-model-path", TOY / "eagle1"]
    command = [sys.executable, "-c", GENERATE, "generate", "t1 t2", "--device", "cpu", *flags]
    command += ["--max-new-tokens", "4", "--temperature", "0"]
    first, second = (
        subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2)
    )
    assert second.stdout.splitlines() == [first.stdout.splitlines()[0], "[]"]
    assert "leak" not in first.stderr + second.stderr


def test_a_result_is_computed_once_for_each_key():
    calls = []

    def compute():
        calls.append(1)
        return (len(calls), "text")

    results = [remembered("test", key, compute) for key in ("a", "a", "b")]
    assert results == [[1, "text"], [1, "text"], [2, "text"]]


@pytest.mark.parametrize(
    "damage", [b"", b"[]", b"{}", b'{"result": ', b"\xff", b'{"result": 7, "checksum": ""}']
)
def test_a_damaged_result_is_computed_again(damage):
    remembered("test", "key", lambda: 1)
    (file,) = Path("cache/test").iterdir()
    file.write_bytes(damage)
    assert remembered("test", "key", lambda: 2) == 2


def test_a_cache_that_cannot_be_written_is_no_error():
    Path("cache").touch()
    assert remembered("test", "key", lambda: 1) == 1


def test_a_remembered_config_gives_the_same_architecture():
    fields = json.loads((TOY / "target/config.json").read_text())
    fields["rope_parameters"] = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    first = parse_architecture(fields, "test")
    assert parse_architecture(fields, "test") == first
    assert first.rope.frequencies[0] == 0.5


def test_a_folder_that_changes_gets_its_new_kind_of_tokenizer():
    folder = Path(shutil.copytree(TOY / "target", "model"))
    for _ in range(2):
        assert type(Chat(folder, "toy").tokenizer) is type(AutoTokenizer.from_pretrained(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
    assert type(Chat(folder, "toy").tokenizer).__name__ == "ByT5Tokenizer"
