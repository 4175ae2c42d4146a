"""The target's features, which are computed when they are needed or cached on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from eagle.core.target import Decoder, TargetOutput
from eagle.engine.encoding import encode, read_text
from eagle.targets.models import Models
from eagle.train.data.corpus import Corpus, Sample
from eagle.train.data.shards import SHARD_SAMPLES, Shards, checked
from eagle.utils.terminal import progress_bar


class Features(Protocol):
    def read(self, sample: Sample) -> Tensor:
        """Return [length, width] in float32. Row t holds the taps and the last state of token t."""


@dataclass(frozen=True)
class OnlineFeatures:
    models: Models
    taps: tuple[int, ...]

    @torch.no_grad()
    def run(self, sample: Sample) -> TargetOutput:
        decoder: Decoder = self.models.decoder
        return read_text(decoder, sample.tokens, encode(decoder, sample.prompt(1)), self.taps)

    def read(self, sample: Sample) -> Tensor:
        features = self.run(sample).features
        return checked(features[0].float(), sample, "; try --dtype float32 or bfloat16")


class CachedFeatures:
    def __init__(self, online: OnlineFeatures, folder: Path, corpus: Corpus, dtype: str) -> None:
        self._online, self._corpus = online, corpus
        target = online.models.target
        self.shards = Shards(folder, online.models.identity, online.taps, dtype)
        width = (1 + len(online.taps)) * target.shape.hidden_size
        self._token_bytes = width * getattr(torch, dtype).itemsize
        blocks = range(-(-len(corpus) // SHARD_SAMPLES))
        self._missing = [sum(len(each.tokens) for each in self._lacking(n)) for n in blocks]

    @property
    def missing_bytes(self) -> int:
        return sum(self._missing) * self._token_bytes

    def capture(self, rank: int = 0, ranks: int = 1) -> None:
        """Write this rank's share of the conversations that are not cached yet."""
        if not (total := sum(self._missing[rank::ranks])):
            return
        with progress_bar("capturing features", total, "token") as bar:
            for block in range(rank, len(self._missing), ranks):
                captured = []
                for sample in self._lacking(block):
                    features = self.shards.narrowed(self._online.read(sample), sample)
                    captured.append((sample, features))
                    bar.update(len(sample.tokens))
                if captured:
                    self.shards.write(captured)

    def read(self, sample: Sample) -> Tensor:
        # The sample may not be cached yet, or may be on another node's disk.
        return (self.shards if sample in self.shards else self._online).read(sample)

    def _lacking(self, block: int) -> list[Sample]:
        places = range(block * SHARD_SAMPLES, len(self._corpus))[:SHARD_SAMPLES]
        samples = (self._corpus[place] for place in places)
        return [sample for sample in samples if sample not in self.shards]
