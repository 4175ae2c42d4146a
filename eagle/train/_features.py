"""The target's features: computed when asked for, or cached on disk (format: docs/formats.md)."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from eagle._errors import EagleError, require
from eagle._files import atomic
from eagle._terminal import progress_bar
from eagle._wiring import Models
from eagle.core._protocols import Decoder
from eagle.train._corpus import Corpus, Sample

FORMAT_VERSION = 1
_SHARD_SAMPLES = 32


class Features(Protocol):
    def read(self, sample: Sample) -> Tensor:
        """[length, width] in float32, unshifted: row t is the taps and last state of token t."""


@dataclass(frozen=True)
class OnlineFeatures:
    models: Models
    taps: tuple[int, ...]

    @torch.no_grad()
    def read(self, sample: Sample) -> Tensor:
        decoder: Decoder = self.models.decoder
        length = len(sample.tokens)
        tokens = sample.tokens[None].to(decoder.device)
        features, _ = decoder.prefill(tokens, [length], decoder.new_cache(1, length), self.taps)
        return checked(features[0].float(), sample, "; try --dtype float32 or bfloat16")


class CachedFeatures:
    """A shard is named by all that its contents depend on, so a stale one is never picked up."""

    def __init__(self, online: OnlineFeatures, folder: Path, corpus: Corpus, dtype: str) -> None:
        self._online, self.folder, self._corpus = online, folder, corpus
        self._dtype: torch.dtype = getattr(torch, dtype)
        target = online.models.target
        self._token_bytes = (1 + len(online.taps)) * target.shape.hidden_size * self._dtype.itemsize
        variant = "" if (online.taps, dtype) == ((), "float16") else f"{online.taps}{dtype}"
        self._paths: list[Path] = []
        self._missing: dict[int, int] = {}  # shard: tokens
        for shard in range(-(-len(corpus) // _SHARD_SAMPLES)):
            samples = self._samples(shard)
            contents = target.fingerprint + "".join(each.digest() for each in samples) + variant
            name = hashlib.sha256(contents.encode()).hexdigest()[:24]
            self._paths.append(folder / f"{name}.safetensors")
            if not _is_stored(self._paths[-1]):
                self._missing[shard] = sum(len(each.tokens) for each in samples)

    @property
    def missing_bytes(self) -> int:
        return sum(self._missing.values()) * self._token_bytes

    def capture(self, rank: int = 0, ranks: int = 1) -> None:
        """Write this rank's share of the shards that are not there yet."""
        own = {shard: tokens for shard, tokens in self._missing.items() if shard % ranks == rank}
        if not own:
            return
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "target": self._online.models.target.fingerprint,
            "taps": str(list(self._online.taps)),
        }
        advice = f" in {self._dtype}; try --feature-dtype bfloat16"
        with progress_bar("capturing features", sum(own.values()), "token") as bar:
            for shard in own:
                tensors = {}
                for place, sample in enumerate(self._samples(shard)):
                    features = self._online.read(sample).to("cpu", self._dtype)
                    tensors[f"{place}.features"] = checked(features, sample, advice)
                    tensors[f"{place}.tokens"] = sample.tokens
                    bar.update(len(sample.tokens))
                with atomic(self._paths[shard]) as scratch:
                    save_file(tensors, scratch, metadata)

    def holds(self, sample: Sample) -> bool:
        return self._paths[sample.index // _SHARD_SAMPLES].exists()

    def read(self, sample: Sample) -> Tensor:
        if not self.holds(sample):  # not captured yet, or on another node's disk
            return self._online.read(sample)
        shard, place = divmod(sample.index, _SHARD_SAMPLES)
        with safe_open(self._paths[shard], "pt") as file:
            features = file.get_tensor(f"{place}.features").float()
        return checked(features, sample, f"; delete {self._paths[shard]}")

    def _samples(self, shard: int) -> list[Sample]:
        places = range(shard * _SHARD_SAMPLES, len(self._corpus))[:_SHARD_SAMPLES]
        return [self._corpus[place] for place in places]


def checked(features: Tensor, sample: Sample, advice: str = "") -> Tensor:
    require(features.isfinite().all(), f"the features of {sample.where} are not finite{advice}")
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
