"""Describe what decides a cell's head, so that a sweep notices when that has changed.

A description holds the options of training. Where an option names a file or a folder, it holds a
digest of the contents in place of the path. Hub ids and plug-ins are known only by their names.
"""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from eagle.errors import EagleError
from eagle.train.sweeping.plan import TrainingCell, Values
from eagle.utils.option_files import flat_values

# These options decide how fast a result comes, or where it goes, but not what it is.
_OPTIONS_WITHOUT_EFFECT = {
    "attention",
    "cache_tokens",
    "compile",
    "device",
    "feature_dir",
    "graphs",
    "kernels",
    "output",
    "output_dir",
    "recompute",
    "threads",
    "wandb",
    "wandb_project",
}
_OPTIONS_THAT_NAME_INPUTS = (
    "chat_template",
    "data",
    "deepspeed_config",
    "init_from",
    "prompts",
    "test_data",
)
_SUFFIXES_OF_A_HEADS_FILES = (".bin", ".json", ".safetensors")


def describe_cell(cell: TrainingCell, distillation: Values | None) -> Values:
    """Describe a cell. `distillation` holds the options with which the sweep writes its data."""
    options = flat_values(cell.options) | {"minutes": cell.minutes}
    if distillation and str(options["data"]) == str(distillation["output"]):
        # The data may not have been written yet, so it is known by how it is made.
        how_it_is_made = json.dumps(describe_options(distillation), sort_keys=True)
        description = describe_options(options | {"data": None})
        return description | {"[distill] or its prompts": how_it_is_made}
    return describe_options(options)


def describe_options(options: Values) -> Values:
    """Return the options that decide a result, as they read after a round trip through JSON."""
    description: dict[str, Any] = {
        name: value for name, value in options.items() if name not in _OPTIONS_WITHOUT_EFFECT
    }
    for name in _OPTIONS_THAT_NAME_INPUTS:
        if description.get(name):
            description[name] = _contents_of(Path(description[name]), is_head=name == "init_from")
    return dict(json.loads(json.dumps(description, default=str)))


def _contents_of(path: Path, is_head: bool) -> str:
    """Return a digest of a file or a folder. Any other name is returned as it is."""
    if path.is_file():
        return _digest(path.resolve(), path.stat().st_mtime_ns)
    if not path.is_dir():
        return str(path)

    if is_head:
        files = [file for file in path.iterdir() if file.suffix in _SUFFIXES_OF_A_HEADS_FILES]
        listing = {file.name: _contents_of(file, is_head=False) for file in files}
    else:  # A folder of features can hold terabytes, so only its names and sizes are read.
        files = [file for file in path.rglob("[!.]*") if file.is_file()]
        listing = {str(file.relative_to(path)): str(file.stat().st_size) for file in files}
    return hashlib.sha256(json.dumps(listing, sort_keys=True).encode()).hexdigest()


@cache
def _digest(path: Path, modification_time: int) -> str:
    """Hash a file once for all the cells. `modification_time` is only part of the cache's key."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise EagleError(f"cannot read {path}: {error.strerror}") from None
