"""Open a transformers model that the caller holds, as if it had been saved to a folder.

Its config and its tokenizer are small, so they really are saved, to a temporary folder. All the
code that reads a target's folder then works unchanged. Its weights are read straight from memory.
The loaded target has its own copy of them, so training the model changes nothing here until
`Models.update_weights` is called.
"""

import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from torch import nn

from eagle.errors import require
from eagle.models.files import TargetFiles
from eagle.models.live_weights import unwrapped, weights_of


class ModelObjectFiles(TargetFiles):
    """The files of `model`. Without a `tokenizer`, that of the model's own folder is used."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        plain_model: Any = unwrapped(model) if isinstance(model, nn.Module) else None
        require(
            plain_model is not None,
            "base_model_path must be a folder, a Hub id or a model of transformers, but its type "
            f"is {type(model).__name__}",
        )
        name = plain_model.name_or_path or type(plain_model).__name__
        require(
            not plain_model.config.is_encoder_decoder,
            f"{name} has an encoder, so it must be loaded from its folder",
        )
        require(
            plain_model.get_output_embeddings() is not None,
            f"{name} is a {type(plain_model).__name__}, which has no output layer; load it with "
            "AutoModelForCausalLM",
        )
        require(
            tokenizer is None or hasattr(tokenizer, "save_pretrained"),
            "tokenizer must be a tokenizer or a processor of transformers",
        )

        folder = Path(tempfile.mkdtemp(prefix="eagle-model-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        _save_configs(plain_model, folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        super().__init__(str(folder))

        self.name = name
        self.step_downs.subject = name
        self.origin = _open_origin(plain_model)
        if tokenizer is None and self.origin:
            self.tokenizer_folder = self.origin.tokenizer_folder
            self.processor_folder = self.origin.processor_folder
        self.use_weights(weights_of(model, name))

    @property
    def weights_folder(self) -> Path | None:
        # transformers does not load an MTP head, so such a head is read from these files.
        return self.origin.base if self.origin else None


def _save_configs(model: Any, folder: Path) -> None:
    # `save_pretrained` would refuse a generation config that `generate` itself accepts.
    model.config.to_json_file(folder / "config.json")
    generation_config = getattr(model, "generation_config", None)
    if generation_config is not None:
        generation_config.to_json_file(folder / "generation_config.json")


def _open_origin(model: Any) -> TargetFiles | None:
    """Return the files that a model was loaded from, or None if they are not on this machine."""
    folder = model.name_or_path
    if not folder:
        return None
    try:
        if not Path(folder).is_dir():
            # Only the very revision that was loaded will do, and nothing is downloaded.
            revision = getattr(model.config, "_commit_hash", None)
            config_file = try_to_load_from_cache(folder, "config.json", revision=revision)
            if not isinstance(config_file, str):
                return None
            folder = str(Path(config_file).parent)
        origin = TargetFiles(folder)
        origin.fingerprint()  # The hash is kept, in case a trainer later saves over these files.
    except ValueError:  # This is our own error, or the Hub's for a name that is no repository's.
        return None
    return origin
