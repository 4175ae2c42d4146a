"""Merge a LoRA adapter, as PEFT saves it, into its base model's weights as they are read."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from torch import Tensor

from eagle.errors import EagleError, require, some_of
from eagle.nn.architecture import read_config
from eagle.nn.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint

_PART = re.compile(r"(.*)\.lora_(?:(?:embedding_)?([AB])|(magnitude)_vector)(?:\.weight)?")
# These make an adapter more than a sum onto the base's own weights.
_OTHER_METHODS = """alora_invocation_tokens arrow_config layer_replication target_parameters
    trainable_token_indices use_qalora use_bdlora""".split()  # noqa: SIM905
_KEEP_THE_BASE = ("True", "False", "gaussian", "eva", "orthogonal")  # Others change its weights.


class Lora:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self._name = folder, name
        self.config = config = read_config(folder / ADAPTER_CONFIG)
        kind = config.get("peft_type")
        require(kind == "LORA", f"{name} is an adapter of the type {kind}, and only LORA is merged")
        found = [key for key in _OTHER_METHODS if config.get(key)]
        if str(config.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
            found.append(f"init_lora_weights {config['init_lora_weights']}")
        require(not found, f"{name} has {some_of(found)}; merge it with PEFT's merge_and_unload")
        self.checkpoint = Checkpoint(folder, ADAPTER_WEIGHTS)
        # Each changed tensor of the model has its parts: A, B, a magnitude, or a whole new value.
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)
        for stored in self.checkpoint.shapes:
            own = stored.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if match := _PART.fullmatch(own):
                self._parts[f"{match[1]}.weight"][match[2] or match[3]] = stored
            else:
                self._parts[own]["whole"] = stored

    @property
    def base(self) -> str:
        """The base model's folder or Hub id."""
        base, revision = self.config.get("base_model_name_or_path"), self.config.get("revision")
        if not (base and isinstance(base, str)):
            raise EagleError(f"{self._name}: {ADAPTER_CONFIG} has no base_model_name_or_path")
        return f"{base}@{revision}" if revision and not Path(base).is_dir() else base

    @property
    def changed(self) -> list[str]:
        return list(self._parts)

    def check_fit(self, names: Collection[str]) -> None:
        """`names` are the base model's tensors."""
        extra = self._parts.keys() - {*names}
        require(not extra, f"{self._name} changes tensors that its base lacks: {some_of(extra)}")

    def merged(self, name: str, weight: Tensor) -> Tensor:
        """The sum is in float32, because a narrower type would round much of the change away."""
        if name not in self._parts:
            return weight
        stored = self._parts[name]
        parts = {
            part: self.checkpoint.read(each).to(weight.device).float()
            for part, each in stored.items()
        }
        merged = parts.get("whole", weight.float())
        try:
            if parts.keys() - {"whole"}:
                is_flipped = "embedding" in stored["A"].rpartition(".")[2] or self._is_flipped(name)
                change = parts["B"] @ parts["A"] * self._scale(name, len(parts["A"]))
                rows = (merged.T if is_flipped else merged) + change
                if "magnitude" in parts:  # DoRA gives each output's weights a length of their own.
                    rows = rows * (parts["magnitude"] / rows.norm(dim=1))[:, None]
                merged = rows.T.contiguous() if is_flipped else rows
            require(merged.shape == weight.shape, "its shape differs")
        except (KeyError, RuntimeError, TypeError, EagleError):
            raise EagleError(f"{self._name} does not fit {name} of its base model") from None
        return merged

    def _is_flipped(self, name: str) -> bool:
        """GPT-2 stores its matrices as [inputs, outputs], all but its output layer."""
        return bool(self.config.get("fan_in_fan_out")) and name != "lm_head.weight"

    def _scale(self, name: str, rank: int) -> float:
        module, patterns = name.removesuffix(".weight"), self.config.get("alpha_pattern") or {}
        own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(own, self.config.get("lora_alpha", 8))
        return float(alpha / (rank**0.5 if self.config.get("use_rslora") else rank))
