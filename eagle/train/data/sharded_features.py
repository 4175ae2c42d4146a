"""Features from a target that transformers' tensor parallelism has sharded over a group of ranks.

Every rank of a group takes part in each forward pass. So the ranks exchange their conversations,
run those of each rank in turn, and keep their own features.
"""

import logging
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from eagle.core.target import Decoder
from eagle.errors import require
from eagle.models.hf.architecture import global_value
from eagle.models.hf.loading import load_model
from eagle.models.hf.probe import probed_decoder
from eagle.models.loaded import Models
from eagle.models.outer import OuterTarget
from eagle.nn.packing import Packing
from eagle.train.data.corpus import Sample
from eagle.train.data.features import OnlineFeatures

# The other ranks wait this long for one that reads the data, captures features or evaluates.
PATIENCE = timedelta(hours=12)


class ShardedFeatures(OnlineFeatures):
    def __init__(
        self, models: Models, taps: tuple[int, ...], packing: Callable[[], Packing], size: int
    ) -> None:
        super().__init__(models, taps, packing)
        assert isinstance(models.target, OuterTarget)
        self._target, self._size = models.target, size
        config = self._target.model.config.get_text_config()
        require(
            config.base_model_tp_plan,
            f"transformers cannot shard {self._target.name}; use --features server",
        )
        heads = global_value(config, "num_key_value_heads") or config.num_attention_heads
        require(heads % size == 0, f"--tensor-parallel must divide the target's {heads} KV heads")

    @cached_property
    def decoder(self) -> Decoder:
        from transformers.distributed import DistributedConfig

        target, placement = self._target, self.models.placement
        groups = torch.distributed.get_world_size() // self._size
        sharding = DistributedConfig(tp_size=self._size, dp_replicate_size=groups)
        model = load_model(target.files, placement.device, placement.dtype, None, sharding)
        whole = sum(each.numel() for each in model.parameters())
        shards = [getattr(each, "_local_tensor", each) for each in model.parameters()]
        for shard in shards:
            if shard.untyped_storage().nbytes() > shard.nbytes:  # It is a view of the whole tensor.
                shard.set_(shard.clone())
        own = sum(shard.numel() for shard in shards)
        message = "the target is sharded over %d ranks, and each holds %.0f%% of its weights"
        logging.getLogger(__name__).info(message, self._size, 100 * own / whole)
        return probed_decoder(model, target.shape.rope.positions, target.name)

    def start(self) -> None:
        """Every rank must load the target at the same time."""
        # The conversations go from host to host, so that exchanging them does not wait for a GPU.
        self._group, _ = torch.distributed.new_subgroups(
            self._size, timeout=PATIENCE, backend="gloo"
        )
        _ = self.decoder

    def read_all(self, samples: Sequence[Sample]) -> list[Tensor]:
        return self._take_turns(list(samples)) or []

    def join(self) -> None:
        while self._take_turns(None) is not None:
            pass

    def _take_turns(self, own: list[Sample] | None) -> list[Tensor] | None:
        """A rank that has joined gives None. Return None if they all have."""
        asked: list[Any] = [None] * self._size
        torch.distributed.all_gather_object(asked, own, self._group)
        kept = None
        for rank, samples in enumerate(asked):
            if samples is not None:
                features = super().read_all(samples)
                kept = features if rank == self._group.rank() else kept or []
        return kept
