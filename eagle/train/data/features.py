"""The target's features, which are computed when they are needed or cached on disk."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from eagle.core.target import Decoder, ForwardBatch, ForwardOutput, encoded_inputs_of, prefill_text
from eagle.models.hf.tuned_decoder import TunedDecoder
from eagle.models.llama import LlamaDecoder
from eagle.models.loaded import Models
from eagle.nn.packing import Packing
from eagle.nn.sdpa import without_cudnn
from eagle.train.data.corpus import Corpus, Sample
from eagle.train.data.shards import SHARD_SAMPLES, Shards, checked
from eagle.utils.terminal import progress_bar

SAME = 0.1  # Features are equal within this relative error. Rounding to half precision is far less.


class Features(ABC):
    """A conversation's features are [length, width]. Row t has the taps and the last state of t."""

    reads_ahead = False  # It has a use for `request`.

    @abstractmethod
    def read(self, sample: Sample) -> Tensor:
        """Return them in float32, or raise if they are not finite."""

    def read_all(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Return those of one forward pass. They may have any type, and need not be checked."""
        return list(map(self.read, samples))

    def request(self, samples: Sequence[Sample]) -> None:  # noqa: B027
        """Begin to fetch features that will soon be read."""

    def wait_for(self, samples: Sequence[Sample]) -> None:  # noqa: B027
        """Wait for requested features, and raise if they could not be fetched."""

    def close(self) -> None:  # noqa: B027
        """The run has ended."""


class OnlineFeatures(Features):
    def __init__(
        self, models: Models, taps: tuple[int, ...], packing: Callable[[], Packing]
    ) -> None:
        self.models, self.taps, self._packing = models, taps, packing

    @property
    def decoder(self) -> Decoder:
        return self.models.decoder

    @torch.no_grad()
    def run(self, sample: Sample, taps: Sequence[int]) -> ForwardOutput:
        inputs = encoded_inputs_of(self.decoder, sample.prompt(1))
        return prefill_text(self.decoder, sample.tokens, inputs, taps)

    def read(self, sample: Sample) -> Tensor:
        (features,) = self.read_all([sample])
        return checked(features.float(), sample, "; try --dtype float32 or bfloat16")

    @torch.no_grad()
    def read_all(self, samples: Sequence[Sample]) -> list[Tensor]:
        decoder = self.decoder
        if not (
            samples and isinstance(decoder, LlamaDecoder | TunedDecoder) and decoder.packs_texts
        ):
            return [self.run(sample, self.taps).features[0] for sample in samples]
        lengths, tokens = [len(s.tokens) for s in samples], torch.cat([s.tokens for s in samples])
        tokens = tokens[None].to(decoder.device, non_blocking=True)
        packing = replace(self._packing(), lengths=lengths)
        with without_cudnn():
            batch = ForwardBatch(tokens=tokens, packing=packing, taps=self.taps)
            features = decoder.forward(batch).features
        return list(features[0].split(lengths))

    def start(self) -> None:
        """Every rank calls this before any of them reads."""

    def join(self) -> None:
        """If ranks share the target, help the others to read until each has called this."""


class CachedFeatures(Features):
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


def relative_errors(found: Tensor, wanted: Tensor, parts: int) -> Tensor:
    """Return the median token's error in each of the `parts` of its features."""
    found, wanted = (each.float().cpu().unflatten(1, (parts, -1)) for each in (found, wanted))
    sizes = wanted.norm(dim=2).clamp(min=1e-12)  # A padding token's state can be all zeros.
    return ((found - wanted).norm(dim=2) / sizes).median(0).values
