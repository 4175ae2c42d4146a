"""Find the folder of a local path or of a Hub id, so that the two behave alike."""

import glob
import logging
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, RemoteEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from eagle.errors import EagleError, first_line, require
from eagle.nn.checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX,
    MASK_EMBEDDING,
    WEIGHT_FILES,
    weight_files,
    weight_map,
)

_CONFIGS = ("config.json", ADAPTER_CONFIG)
# These are all that a config, a tokenizer or a template may need. Weights come in one format only.
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.codes"]
_SMALL_FILES += ["*.tokenizer", "tokenizer.model*", MASK_EMBEDDING]


def no_tensor(name: str) -> bool:
    return False


def locate(name: str, only: Callable[[str], bool] | None = None) -> Path:
    """Return the folder of a path, of owner/model or of owner/model@revision.

    With `only`, just the files that hold the tensors whose names it accepts are downloaded.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir():
        require(not folder.exists(), f"{name} is a file; give the folder that holds config.json")
        folder = _from_the_hub(name, only)
    require(any((folder / each).is_file() for each in _CONFIGS), f"{name} has no config.json")
    return folder


def _from_the_hub(name: str, only: Callable[[str], bool] | None) -> Path:
    repository, _, revision = name.partition("@")
    cached = None
    try:
        cached = _cached(repository, revision or None, is_whole=not only)
        if cached and huggingface_hub.is_offline_mode():
            return cached
        with disable_progress_bars() if cached else nullcontext():
            return _download(repository, revision or None, only)
    except HFValidationError:
        raise EagleError(f"{name} is not a folder, nor a Hub id like owner/model") from None
    except EagleError:
        raise
    except Exception as error:  # The Hub's client, httpx and Xet have no narrower common error.
        if cached:
            message = "the Hub did not serve %s, so its cached copy is used: %s"
            logging.getLogger(__name__).info(message, name, first_line(error))
            return cached
        if isinstance(error, GatedRepoError):
            fix = "request access on its Hub page, and run `hf auth login`"
            raise EagleError(f"{name} is a gated model; {fix}") from None
        raise EagleError(
            f"{name} is not a folder, and the Hub did not serve it: {first_line(error)}; "
            "if the download broke off, run the command again"
        ) from None


def _cached(repository: str, revision: str | None, *, is_whole: bool) -> Path | None:
    """Return a cached folder, whichever program downloaded it. A whole one has all its weights."""
    for config in _CONFIGS:
        found = huggingface_hub.try_to_load_from_cache(repository, config, revision=revision)
        if isinstance(found, str) and (not is_whole or _has_weights(Path(found).parent)):
            return Path(found).parent
    return None


def _download(repository: str, revision: str | None, only: Callable[[str], bool] | None) -> Path:
    try:
        config = huggingface_hub.hf_hub_download(repository, _CONFIGS[0], revision=revision)
    except RemoteEntryNotFoundError:
        config = huggingface_hub.hf_hub_download(repository, _CONFIGS[1], revision=revision)
    # A mirror may list one commit as main but serve another, so the served one is used.
    folder = Path(config).parent

    def fetch(patterns: list[str]) -> None:
        huggingface_hub.snapshot_download(repository, revision=folder.name, allow_patterns=patterns)

    fetch(_SMALL_FILES)
    if only is no_tensor:
        return folder
    if only and (folder / INDEX).exists():
        shards = {file for name, file in weight_map(folder / INDEX).items() if only(name)}
        fetch(list(map(glob.escape, shards)))
        return folder
    for choices in (WEIGHT_FILES, ADAPTER_WEIGHTS):
        if choices is WEIGHT_FILES or (folder / ADAPTER_CONFIG).exists():
            for choice in choices:
                files = weight_files(folder, [choice]) or [folder / choice]
                fetch([glob.escape(str(each.relative_to(folder))) for each in files])
                if (folder / choice).exists():
                    break
    if not _has_weights(folder):
        raise FileNotFoundError("neither the Hub nor the cache has all of its weights")
    return folder


def _has_weights(folder: Path) -> bool:
    files = weight_files(folder, (*WEIGHT_FILES, *ADAPTER_WEIGHTS))
    return bool(files) and all(file.exists() for file in files)
