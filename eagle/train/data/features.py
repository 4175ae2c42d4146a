"""The target's features of a sample, which are computed when they are needed or cached on disk.

A sample's features are a tensor [length, width]. Row t holds several of the target's hidden states
at token t, side by side. First come the inputs of the layers that the head reads, which are called
the *taps*. Then comes the last hidden state, after the final norm.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from eagle.core.target import ForwardBatch, ForwardOutput, encoded_inputs_of, prefill_text
from eagle.models.decoder import LoadedDecoder
from eagle.models.loaded import Models
from eagle.nn.packing import Packing
from eagle.nn.sdpa import without_cudnn
from eagle.train.data.corpus import Corpus, Sample
from eagle.train.data.shards import SAMPLES_PER_SHARD, Shards, require_finite
from eagle.utils.progress import progress_bar


class Features(ABC):
    """A source of the target's features."""

    reads_ahead = False
    """Whether `request` fetches in the background, so that it pays to call it a step early."""

    @abstractmethod
    def read(self, sample: Sample) -> Tensor:
        """Return one sample's features in float32, or raise if they are not finite."""

    def read_all(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Return the features of each sample of one training batch.

        An override may return any floating type, and need not check for inf or NaN.
        """
        return [self.read(sample) for sample in samples]

    def request(self, samples: Sequence[Sample]) -> None:  # noqa: B027
        """Begin to fetch features that will soon be read."""

    def wait_for(self, samples: Sequence[Sample]) -> None:  # noqa: B027
        """Wait for requested features, and raise if they could not be fetched."""

    def close(self) -> None:  # noqa: B027
        """Finish any open requests, because the run has ended."""


class OnlineFeatures(Features):
    """Computes features by running the target in this process.

    `get_packing` returns the `Packing`, or attention setup, for samples that share one forward
    pass.
    """

    def __init__(
        self, models: Models, taps: tuple[int, ...], get_packing: Callable[[], Packing]
    ) -> None:
        self.models = models
        self.taps = taps
        self._get_packing = get_packing

    @property
    def decoder(self) -> LoadedDecoder:
        return self.models.decoder

    @torch.no_grad()
    def run_target(self, sample: Sample, taps: Sequence[int]) -> ForwardOutput:
        """Run the target on one sample, to get its features and its last token's logits."""
        # Some targets also read a source text or audio. The prompt is built only to pass that on,
        # so its tokens do not matter.
        inputs = encoded_inputs_of(self.decoder, sample.prompt(length=1))
        return prefill_text(self.decoder, sample.tokens, inputs, taps, images=sample.images)

    def read(self, sample: Sample) -> Tensor:
        features = self.read_all([sample])[0].float()
        require_finite(features, sample, "; try --dtype float32 or bfloat16")
        return features

    def read_all(self, samples: Sequence[Sample]) -> list[Tensor]:
        # Samples of text share one packed pass of the target. Each sample with images runs alone.
        packed = []
        if samples and self.decoder.packs_texts:
            packed = [sample for sample in samples if not sample.images]
        packed_features = iter(self._read_packed(packed) if packed else ())
        return [
            next(packed_features) if packed and not sample.images else self._read_alone(sample)
            for sample in samples
        ]

    def _read_alone(self, sample: Sample) -> Tensor:
        return self.run_target(sample, self.taps).features[0]

    def start(self) -> None:
        """Prepare to read. Every rank must call this before any rank reads."""

    def help_other_ranks(self) -> None:
        """Take part in other ranks' passes of a sharded target, until every rank calls this."""

    @torch.no_grad()
    def _read_packed(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Run the target once, on all the samples laid end to end."""
        lengths = [len(sample.tokens) for sample in samples]
        tokens = torch.cat([sample.tokens for sample in samples])
        batch = ForwardBatch(
            tokens=tokens[None].to(self.decoder.device, non_blocking=True),
            packing=replace(self._get_packing(), lengths=lengths),
            taps=self.taps,
        )
        with without_cudnn():  # cuDNN's attention is slow to plan each new shape of input.
            features = self.decoder.forward(batch).features
        return list(features[0].split(lengths))


class CachedFeatures(Features):
    """Reads features from the cache files, or *shards*, that `capture` writes to `folder`.

    The features are stored in the type `dtype`.
    """

    def __init__(self, online: OnlineFeatures, folder: Path, corpus: Corpus, dtype: str) -> None:
        self._online = online
        self._corpus = corpus
        self.shards = Shards(folder, online.models.identity, online.taps, dtype)

        feature_width = (len(online.taps) + 1) * online.models.target.shape.hidden_size
        self._bytes_per_token = feature_width * getattr(torch, dtype).itemsize

        # The corpus is divided into blocks of samples. `capture` writes the uncached samples of
        # each block as one new shard.
        self._missing_tokens_by_block = []
        for block in range(math.ceil(len(corpus) / SAMPLES_PER_SHARD)):
            missing_tokens = sum(len(sample.tokens) for sample in self._uncached_samples(block))
            self._missing_tokens_by_block.append(missing_tokens)

    @property
    def missing_bytes(self) -> int:
        """The disk space of the features that the cache lacked when it was opened."""
        return sum(self._missing_tokens_by_block) * self._bytes_per_token

    def capture(self, rank: int = 0, ranks: int = 1) -> None:
        """Run the target on this rank's share of the samples that are not cached yet.

        The corpus is divided into *blocks* of consecutive samples, which the ranks take in turn.
        The features that each block lacks are written as one file, or *shard*.
        """
        blocks = range(rank, len(self._missing_tokens_by_block), ranks)
        missing_tokens = sum(self._missing_tokens_by_block[block] for block in blocks)
        if missing_tokens == 0:
            return

        with progress_bar("capturing features", missing_tokens, "token") as bar:
            for block in blocks:
                captured = []
                for sample in self._uncached_samples(block):
                    features = self.shards.in_stored_type(self._online.read(sample), sample)
                    captured.append((sample, features))
                    bar.update(len(sample.tokens))
                if captured:
                    self.shards.write(captured)

    def read(self, sample: Sample) -> Tensor:
        if sample in self.shards:
            return self.shards.read(sample)
        # The sample may not be cached yet, or its shard may be on another node's disk.
        return self._online.read(sample)

    def _uncached_samples(self, block: int) -> list[Sample]:
        start = block * SAMPLES_PER_SHARD
        end = min(start + SAMPLES_PER_SHARD, len(self._corpus))
        samples = (self._corpus[position] for position in range(start, end))
        return [sample for sample in samples if sample not in self.shards]
