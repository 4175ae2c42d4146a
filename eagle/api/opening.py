"""Open the target that the keywords of `eagle.load` name."""

import os
from collections.abc import Mapping
from typing import Any

from eagle.api.keywords import HOST_OPTION_NAMES, TARGET_OPTION_NAMES, GenerateOptions
from eagle.backends.devices import device_flag
from eagle.errors import require
from eagle.models.loaded import Models
from eagle.models.model_object import ModelObjectFiles
from eagle.options import HostOptions, TargetOptions
from eagle.utils.option_files import make_options

_CALLER = "eagle.load()"


def open_with_defaults(options: Mapping[str, Any]) -> tuple[Models, dict[str, Any]]:
    """Open the target that the options of `load` name. Return it, and the remaining options."""
    defaults = dict(options)
    tokenizer = defaults.pop("tokenizer", None)
    target_values = {name: defaults.pop(name) for name in options if name in TARGET_OPTION_NAMES}
    host_values = {name: defaults.pop(name) for name in options if name in HOST_OPTION_NAMES}
    make_options(GenerateOptions, defaults, _CALLER)  # A mistake is refused before any download.
    host = make_options(HostOptions, host_values, _CALLER)

    source = target_values.get("base_model_path", "")
    files = None
    if isinstance(source, str | os.PathLike):
        require(tokenizer is None, "give `tokenizer` only with a model object as base_model_path")
    else:
        files = ModelObjectFiles(source, tokenizer)
        target_values["base_model_path"] = files.name
        if not target_values.get("device_map"):
            target_values.setdefault("device", device_flag(next(source.parameters()).device))
    target = make_options(TargetOptions, target_values, _CALLER)
    return Models(target, files=files, host=host), defaults
