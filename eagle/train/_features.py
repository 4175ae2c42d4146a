"""The target's features, captured once and kept on disk (format: docs/formats.md)."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from eagle._errors import EagleError, require
from eagle._files import atomic
from eagle._progress import progress_bar
from eagle.decoders._llama import LlamaDecoder
from eagle.decoders._target import Target
from eagle.nn._weights import Placement
from eagle.train._data import Sample

FORMAT_VERSION = 1
_SHARD_SAMPLES = 32


class FeatureStore:
    """A shard is named by its target and its tokens, so a stale one is never picked up."""

    def __init__(self, folder: Path, target: Target, samples: Sequence[Sample]) -> None:
        self._folder, self._target = folder, target
        self._shards: dict[Path, Sequence[Sample]] = {}
        self._places: dict[int, tuple[Path, int]] = {}
        for start in range(0, len(samples), _SHARD_SAMPLES):
            group = samples[start : start + _SHARD_SAMPLES]
            contents = target.fingerprint + "".join(sample.digest() for sample in group)
            path = folder / f"{hashlib.sha256(contents.encode()).hexdigest()[:24]}.safetensors"
            self._shards[path] = group
            self._places |= {sample.number: (path, index) for index, sample in enumerate(group)}

    def capture(self, placement: Placement) -> None:
        """Write the shards that are not there yet."""
        missing = {path: group for path, group in self._shards.items() if not _is_stored(path)}
        if not missing:
            return
        tokens = sum(len(sample.tokens) for group in missing.values() for sample in group)
        needed = tokens * self._target.shape.hidden_size * torch.float16.itemsize
        self._folder.mkdir(parents=True, exist_ok=True)
        require(
            needed < shutil.disk_usage(self._folder).free,
            f"the features need {needed / 1e9:.1f} GB, more than is free in {self._folder}; "
            "choose another --feature-dir",
        )
        decoder = self._target.load(placement)
        metadata = {"format_version": str(FORMAT_VERSION), "target": self._target.fingerprint}
        with progress_bar(f"capturing features ({needed / 1e6:.0f} MB)", tokens, "token") as bar:
            for path, group in missing.items():
                tensors = {}
                for index, sample in enumerate(group):
                    tensors[f"{index}.tokens"] = sample.tokens
                    tensors[f"{index}.features"] = _features(decoder, sample)
                    bar.update(len(sample.tokens))
                with atomic(path) as scratch:
                    save_file(tensors, scratch, metadata)

    def read(self, sample: Sample) -> Tensor:
        """[length, hidden], unshifted: row t is the feature of token t."""
        path, index = self._places[sample.number]
        with safe_open(path, "pt") as shard:
            return shard.get_tensor(f"{index}.features").float()


@torch.no_grad()
def _features(decoder: LlamaDecoder, sample: Sample) -> Tensor:
    length = len(sample.tokens)
    tokens = sample.tokens[None].to(decoder.device)
    features = decoder.prefill(tokens, [length], decoder.new_cache(1, length))[0].half().cpu()
    require(
        features.isfinite().all(),
        f"the features of conversation {sample.number} are not finite in float16; "
        "try --dtype float32, or remove that conversation",
    )
    return features


def _is_stored(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with safe_open(path, "pt") as shard:
            version = (shard.metadata() or {}).get("format_version")
    except SafetensorError:
        raise EagleError(f"{path} is damaged; delete it, and it is captured again") from None
    require(
        version == str(FORMAT_VERSION),
        f"{path} has feature format {version}, which this version cannot read; upgrade eagle-tree",
    )
    return True
