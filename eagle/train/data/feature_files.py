"""Read upstream EAGLE's and SpecForge's feature files, each a pickle of one conversation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from eagle.errors import EagleError, require
from eagle.nn.architecture import Architecture
from eagle.nn.checkpoint import load_weights_only
from eagle.train.data.corpus import Sample, make_sample
from eagle.train.data.features import Features
from eagle.train.data.shards import checked
from eagle.train.data.skipped import Skipped


def find_feature_files(source: str) -> list[Path]:
    folder = Path(source).expanduser()
    return sorted([*folder.rglob("*.ckpt"), *folder.rglob("*.ckpt.gz")]) if folder.is_dir() else []


@dataclass(frozen=True)
class FeatureFiles(Features):
    target: Architecture
    tap_count: int

    def samples(self, files: Iterable[Path], max_length: int, skipped: Skipped) -> Iterator[Sample]:
        for file in files:
            try:
                tokens, answered, _ = self._load(file)
                yield make_sample(str(file), tokens, answered, max_length, file)
            except EagleError as error:
                skipped.add(str(file), error)

    def read(self, sample: Sample) -> Tensor:
        assert sample.file
        return checked(self._load(sample.file)[2][: len(sample.tokens)].float(), sample)

    def _load(self, file: Path) -> tuple[Tensor, Tensor, Tensor]:
        stored = load_weights_only(file)
        hidden = self.target.hidden_size
        widths = {"aux_hidden_state": self.tap_count * hidden} if self.tap_count else {}
        widths["hidden_state"] = hidden
        for name in ("input_ids", "loss_mask", *widths):
            advice = "; EAGLE-3 needs it, so train on the conversations" if "aux" in name else ""
            found = isinstance(stored, dict) and isinstance(stored.get(name), Tensor)
            require(found, f"it has no tensor {name}{advice}")
        tokens, answered = stored["input_ids"].flatten().long(), stored["loss_mask"].flatten() > 0
        require(len(tokens) == len(answered) > 0, "input_ids and loss_mask differ in length")
        require(
            tokens.min() >= 0 and tokens.max() < self.target.vocab_size,
            "input_ids are outside the target's vocabulary",
        )
        for name, width in widths.items():
            size = list(stored[name].shape)
            require(
                size in ([len(tokens), width], [1, len(tokens), width]),
                f"{name} is {size}, where this target gives {[len(tokens), width]}",
            )
        parts = [stored[name].reshape(len(tokens), -1) for name in widths]
        return tokens, answered, torch.cat(parts, -1)
