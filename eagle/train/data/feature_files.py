"""Read upstream EAGLE's and SpecForge's feature files, each of which holds one conversation.

Such a file is a dict from `torch.save`. It has `input_ids`, `loss_mask` and the last
`hidden_state`. For EAGLE-3 it also has `aux_hidden_state`, which holds the inputs of several of the
target's layers, the *taps*, side by side.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eagle.errors import EagleError, require
from eagle.nn.architecture import Architecture
from eagle.nn.checkpoint import load_weights_only
from eagle.train.data.corpus import Sample, cut_to_length
from eagle.train.data.features import Features
from eagle.train.data.shards import require_finite
from eagle.train.data.skipped import Skipped


def find_feature_files(source: str) -> list[Path]:
    """Return the feature files under the folder `source`, or an empty list if it is no folder."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        return []
    return sorted([*folder.rglob("*.ckpt"), *folder.rglob("*.ckpt.gz")])


@dataclass(frozen=True)
class FeatureFiles(Features):
    """Reads both the samples and their features from feature files."""

    target_shape: Architecture
    num_taps: int

    def samples(self, files: Iterable[Path], max_length: int, skipped: Skipped) -> Iterator[Sample]:
        """Yield a sample for each usable file, and add the other files to `skipped`."""
        for file in files:
            try:
                sample, _ = self._load(file)
                yield cut_to_length(sample, max_length)
            except EagleError as error:
                skipped.add(str(file), error)

    def read(self, sample: Sample) -> Tensor:
        assert sample.feature_file is not None
        _, uncut_features = self._load(sample.feature_file)
        features = uncut_features[: len(sample.tokens)].float()
        require_finite(features, sample)
        return features

    def _load(self, file: Path) -> tuple[Sample, Tensor]:
        """Return a file's sample and its features [length, width], or raise if they do not fit."""
        contents = load_weights_only(file)
        tokens = _tensor_in(contents, "input_ids").flatten().long()
        answered = _tensor_in(contents, "loss_mask").flatten() > 0
        require(len(tokens) == len(answered), "input_ids and loss_mask differ in length")
        require(len(tokens) > 0, "input_ids is empty")
        require(
            tokens.min() >= 0 and tokens.max() < self.target_shape.vocab_size,
            "input_ids are outside the target's vocabulary",
        )

        hidden_size = self.target_shape.hidden_size
        states = []
        if self.num_taps:
            advice = "; EAGLE-3 needs it, so train on the conversations"
            taps = _tensor_in(contents, "aux_hidden_state", advice)
            taps_width = self.num_taps * hidden_size
            states.append(_as_matrix(taps, "aux_hidden_state", len(tokens), taps_width))
        last_state = _tensor_in(contents, "hidden_state")
        states.append(_as_matrix(last_state, "hidden_state", len(tokens), hidden_size))

        return Sample(str(file), tokens, answered, feature_file=file), torch.cat(states, -1)


def _tensor_in(contents: Any, name: str, advice: str = "") -> Tensor:
    tensor = contents.get(name) if isinstance(contents, dict) else None
    if not isinstance(tensor, Tensor):
        raise EagleError(f"it has no tensor {name}{advice}")
    return tensor


def _as_matrix(states: Tensor, name: str, length: int, width: int) -> Tensor:
    """Return stored `states` as [length, width]. A file may give them a leading axis of size 1."""
    shape = list(states.shape)
    require(
        shape in ([length, width], [1, length, width]),
        f"{name} is {shape}, where this target gives {[length, width]}",
    )
    return states.reshape(length, width)
