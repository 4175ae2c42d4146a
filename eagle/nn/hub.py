"""Find the folder of a local path or of a Hub id, so that the two behave alike.

A Hub model is downloaded into the Hub's usual cache. Only the files that will be read are fetched,
and if the Hub cannot be reached, a complete cached copy is used.
"""

import glob
import logging
import re
from collections.abc import Callable, Sequence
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

_MODEL_CONFIG = "config.json"
_CONFIGS = (_MODEL_CONFIG, ADAPTER_CONFIG)
# These patterns match all that a config, a tokenizer or a template may need. Weights are fetched
# separately, because a repository may hold them in several formats and only one is needed.
_SMALL_FILES = [
    "*.json",
    "*.jinja",
    "*.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "*.codes",
    "*.tokenizer",
    "tokenizer.model*",
    MASK_EMBEDDING,
]

_FILE_ON_THE_HUB = re.compile(r"([^/]+/[^/@]+)(?:@([^/]+))?/(.+)")

_TensorFilter = Callable[[str], bool]


def no_tensor(name: str) -> bool:
    """Accept no tensor. Give this to `locate` to fetch only a model's config and tokenizer."""
    return False


def locate(name: str, only: _TensorFilter | None = None) -> Path:
    """Return the folder of a local path, of `owner/model` or of `owner/model@revision`.

    `only` is a filter on tensor names. If it is given, a shard is downloaded only if it holds a
    tensor that passes the filter.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir():
        require(
            not (folder.exists() and folder.suffix.lower() == ".gguf"),
            f"{name} is a GGUF file, which can only be the --base-model-path or the --drafter-path",
        )
        require(not folder.exists(), f"{name} is a file; give the folder that holds config.json")
        folder = _from_the_hub(name, only)

    has_a_config = any((folder / config).is_file() for config in _CONFIGS)
    if not has_a_config:
        gguf_file = min(folder.glob("*.gguf"), default=None)
        advice = f"; name one of its GGUF files, such as {gguf_file}" if gguf_file else ""
        raise EagleError(f"{name} has no config.json{advice}")
    return folder


def locate_file(name: str) -> Path:
    """Return a local file, or download `owner/model/FILE` or `owner/model@revision/FILE`."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    parts = _FILE_ON_THE_HUB.fullmatch(name)
    if parts is None or Path(path.parts[0]).exists():
        raise EagleError(f"{name} does not exist")
    try:
        repository, revision, file = parts.groups()
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # The Hub's client, httpx and Xet have no narrower common error.
        message = f"{name} is not a file, and the Hub did not serve it: {first_line(error)}"
        raise EagleError(message) from None


def _from_the_hub(name: str, tensor_filter: _TensorFilter | None) -> Path:
    """Download a model, or bring its cached copy up to date, and return its folder.

    With `tensor_filter`, only the shards that hold a tensor whose name it accepts are needed.
    """
    repository, _, named_revision = name.partition("@")
    revision = named_revision if named_revision else None
    cached = None
    try:
        cached = _cached_folder(repository, revision, needs_all_weights=tensor_filter is None)
        if cached and huggingface_hub.is_offline_mode():
            return cached
        # With a cached copy there is usually nothing to fetch, and progress bars would be noise.
        with disable_progress_bars() if cached else nullcontext():
            return _download(repository, revision, tensor_filter)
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


def _cached_folder(
    repository: str, revision: str | None, *, needs_all_weights: bool
) -> Path | None:
    """Return a model's folder in the Hub's cache, whichever program downloaded it, or None."""
    for config in _CONFIGS:
        config_path = huggingface_hub.try_to_load_from_cache(repository, config, revision=revision)
        if not isinstance(config_path, str):
            continue
        folder = Path(config_path).parent
        if not needs_all_weights or _has_all_weights(folder):
            return folder
    return None


def _download(repository: str, revision: str | None, tensor_filter: _TensorFilter | None) -> Path:
    """Fetch the small files, and then the weights that are needed. Return their folder."""
    try:
        config = huggingface_hub.hf_hub_download(repository, _MODEL_CONFIG, revision=revision)
    except RemoteEntryNotFoundError:
        config = huggingface_hub.hf_hub_download(repository, ADAPTER_CONFIG, revision=revision)
    folder = Path(config).parent

    _fetch(repository, folder, _SMALL_FILES)
    if tensor_filter is no_tensor:
        return folder
    if tensor_filter and (folder / INDEX).exists():
        shards = {file for name, file in weight_map(folder / INDEX).items() if tensor_filter(name)}
        _fetch(repository, folder, [glob.escape(shard) for shard in shards])
        return folder

    _fetch_first_format(repository, folder, WEIGHT_FILES)
    if (folder / ADAPTER_CONFIG).exists():
        _fetch_first_format(repository, folder, ADAPTER_WEIGHTS)
    if not _has_all_weights(folder):
        raise FileNotFoundError("neither the Hub nor the cache has all of its weights")
    return folder


def _fetch_first_format(repository: str, folder: Path, choices: Sequence[str]) -> None:
    """Fetch the first of the weight files `choices` that a repository has, or its shards."""
    for choice in choices:
        # A choice is either an index of shards or a single weight file. An index came with the
        # small files, so its shards are known. A single file is simply requested, and exists
        # afterwards only if the repository has it.
        files = weight_files(folder, [choice])
        if not files:
            files = [folder / choice]
        _fetch(repository, folder, [glob.escape(str(file.relative_to(folder))) for file in files])
        if (folder / choice).exists():
            return


def _fetch(repository: str, folder: Path, patterns: list[str]) -> None:
    """Download the files that match `patterns` into `folder`, which is a snapshot in the cache."""
    # A snapshot is named after its commit. Asking for that commit keeps all the files together,
    # even on a mirror that lists one commit as main but serves another.
    huggingface_hub.snapshot_download(repository, revision=folder.name, allow_patterns=patterns)


def _has_all_weights(folder: Path) -> bool:
    files = weight_files(folder, (*WEIGHT_FILES, *ADAPTER_WEIGHTS))
    return bool(files) and all(file.exists() for file in files)
