"""The named question sets, and Spec-Bench's tasks.

Only the small `demo` set is shipped with the package. A public set is downloaded once, from a fixed
commit of its repository, and is checked against a hash so that every run asks the same questions.
"""

import hashlib
import logging
import os
from pathlib import Path
from typing import NamedTuple

from eagle.errors import EagleError, require
from eagle.utils.files import atomic, cache_folder, read_text

_HOST = "https://raw.githubusercontent.com"
_SPEC_BENCH = "hemingkx/Spec-Bench/fd2c1cd7d2201ef71db4c5f4e455008f017967bf/data"
_EAGLE = "SafeAILab/EAGLE/cb7e0841fe0c206c6ed74a197ad5e2a1f13f5a2b/eagle/data"
_DEEPSPEC = "deepseek-ai/DeepSpec/afdfa7c9382a3341a3e6f17756dd816da79f132c/eval_datasets"
_MAX_BYTES = 16 * 1024**2
_TIMEOUT_SECONDS = 30


class _Pin(NamedTuple):
    """Where a public set is downloaded from, and the hash that the download must have."""

    folder: str
    sha256: str
    file: str | None = None
    """The file's path within the folder. The default is NAME/question.jsonl."""


PUBLIC_SETS = {
    "spec_bench": _Pin(
        _SPEC_BENCH, "4b6d33e79484f9841c487ee87d1cf6aa8c6066f61d5d482ff09e5a007fafdf04"
    ),
    "mt_bench": _Pin(_EAGLE, "119565adbab82227089cefdb44c8d7e2cf04dc0a0ec233634c82e7d4e2a944f7"),
    "alpaca": _Pin(_EAGLE, "8ad3e5a7fc61b88d8e25edb81a52a2ce00a04494d5694c122cb11a5cc26a00df"),
    "gsm8k": _Pin(_EAGLE, "a55920b2f2aac724241124c59e5b8e8168dbbeb2ab0fdbee17d5b0ab6db5ff27"),
    "humaneval": _Pin(_EAGLE, "ce0244e2b228339e9a11afc63a151719beede1e389fdaec7cd9751d33902180e"),
    "qa": _Pin(_EAGLE, "04252e41ab00bcc03b11940b4a3766cf40ae0b76a09c4f56968ba952f0b029f3"),
    "sum": _Pin(_EAGLE, "916876f0c42f938a944de96eed16e51425f29f27438cca5c9ef4737c0fedf771"),
    "dspark_gsm8k": _Pin(
        _DEEPSPEC, "63330a20a17f416fdfca978ebcd5124f8da5546affb3a079b65a6e8daf42b41f", "gsm8k.jsonl"
    ),
    "dspark_math500": _Pin(
        _DEEPSPEC,
        "4f530d9d3126dca41c12a96e78ec0dd460b7202052ba86101c4da159cea33aac",
        "math500.jsonl",
    ),
    "dspark_humaneval": _Pin(
        _DEEPSPEC,
        "7aaed6a3987007ecee4851ee4572fde214aa2a36ae83fa21be9c5f443aa71675",
        "humaneval.jsonl",
    ),
    "dspark_mt_bench": _Pin(
        _DEEPSPEC,
        "df05defbcea350dff39f7d2996a7cba8a029e6e06069dfcdab11ceb998d743b0",
        "mt-bench.jsonl",
    ),
}
# These are Spec-Bench's tasks. MT-bench's eight categories together make up the first one.
TASKS = ("mt_bench", "translation", "summarization", "qa", "math_reasoning", "rag")
_MT_BENCH_CATEGORIES = (
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
)
_SETS_WITHOUT_TASKS = {"demo", *PUBLIC_SETS} - {"mt_bench", "spec_bench"}


def task_of(category: str | None, bench_name: str | None) -> str | None:
    """Return the Spec-Bench task of a question's category, or None if it belongs to no task.

    The sets in `_SETS_WITHOUT_TASKS` always give None, even for a category that is named like a
    task.
    """
    if bench_name in _SETS_WITHOUT_TASKS:
        return None
    name = (category or "").lower()
    if name in _MT_BENCH_CATEGORIES:
        return "mt_bench"
    return name if name in TASKS else None


def find_set(name: str) -> Path:
    """Return the file of a named question set, and download it first if necessary."""
    if name == "demo":
        return Path(__file__).parent / "demo.jsonl"
    if name in PUBLIC_SETS:
        return _public_set(name)
    local = Path("data") / name / "question.jsonl"  # Spec-Bench's users keep their copy here.
    require(
        local.is_file(),
        f"--bench-name {name} is not one of demo, {', '.join(PUBLIC_SETS)}, and there is no "
        f"{local}; give the questions as --question-file",
    )
    return local


def _public_set(name: str) -> Path:
    """Return the cached file of a public set, after checking it or downloading it."""
    pin = PUBLIC_SETS[name]
    path = cache_folder() / "questions" / name / "question.jsonl"
    if path.exists():
        # A copy that the user put there may have a byte-order mark or other line ends.
        text = read_text(path).rstrip("\n")
        variants = (path.read_bytes(), text.encode(), f"{text}\n".encode())
        require(
            pin.sha256 in map(_digest, variants),
            f"{path} is not the published {name} (its SHA-256 differs); remove it to download "
            "the set again, or give it as --question-file",
        )
        return path

    host = os.environ.get("EAGLE_QUESTIONS_URL") or _HOST
    file = pin.file or f"{name}/question.jsonl"
    url = f"{host.rstrip('/')}/{pin.folder}/{file}"
    advice = f"save the file as {path}, or give it as --question-file"
    contents = _download(url, advice)
    require(
        _digest(contents) == pin.sha256,
        f"{url} did not give the published {name} (its SHA-256 differs); {advice}",
    )
    with atomic(path) as scratch:
        scratch.write_bytes(contents)
    return path


def _download(url: str, advice: str) -> bytes:
    """Return the contents of a URL. If that fails, the error's message ends with `advice`."""
    # These modules are slow to import, and are seldom needed.
    from http.client import HTTPException
    from urllib.request import urlopen

    require(
        os.environ.get("HF_HUB_OFFLINE", "").lower() not in ("1", "true", "yes", "on"),
        f"HF_HUB_OFFLINE is set, so {url} is not downloaded; {advice}",
    )
    logging.getLogger(__name__).info("downloading %s", url)
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            return bytes(response.read(_MAX_BYTES))
    except (OSError, HTTPException, ValueError) as error:
        raise EagleError(f"cannot download {url} ({error}); {advice}") from None


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
