"""Load a target that transformers' tensor parallelism shards over a group of ranks."""

import logging
from typing import Any

import torch

from eagle.errors import require
from eagle.models.decoder import LoadedDecoder
from eagle.models.files import TargetFiles
from eagle.models.hf.architecture import config_value
from eagle.models.hf.loading import load_model
from eagle.models.hf.probe import probed_decoder
from eagle.models.placement import Placement

_log = logging.getLogger(__name__)


def check_sharding(model: Any, name: str, group_size: int) -> None:
    """Refuse transformers' `model`, called `name`, if `group_size` ranks cannot shard it."""
    config = model.config.get_text_config()
    require(
        config.base_model_tp_plan,
        f"transformers cannot shard {name}; use --features server",
    )
    kv_heads = config_value(config, "num_key_value_heads")
    if not kv_heads:
        kv_heads = config.num_attention_heads
    require(
        kv_heads % group_size == 0,
        f"--tensor-parallel must divide the target's {kv_heads} KV heads",
    )


def load_sharded_decoder(
    files: TargetFiles, placement: Placement, group_size: int, context_length: int
) -> LoadedDecoder:
    """Load this rank's shard of a target. Every rank must call this at the same time.

    Each group of `group_size` ranks together holds one copy of the target.
    """
    from transformers.distributed import DistributedConfig  # Only a sharded run needs this module.

    num_groups = torch.distributed.get_world_size() // group_size
    sharding = DistributedConfig(tp_size=group_size, dp_replicate_size=num_groups)
    model = load_model(files, placement.device, placement.dtype, device_map=None, sharding=sharding)

    local_share = _keep_only_local_shards(model)
    message = "the target is sharded over %d ranks, and each holds %.0f%% of its weights"
    _log.info(message, group_size, 100 * local_share)
    return probed_decoder(model, context_length, files.name)


def _keep_only_local_shards(model: Any) -> float:
    """Free the memory of other ranks' shards. Return the share of the weights that remains."""
    total_size = 0
    local_size = 0
    for parameter in model.parameters():
        shard = getattr(parameter, "_local_tensor", parameter)  # Only a DTensor has this attribute.
        # A shard may be a view that keeps the whole tensor alive. A copy of it does not.
        if shard.untyped_storage().nbytes() > shard.nbytes:
            shard.set_(shard.clone())
        total_size += parameter.numel()
        local_size += shard.numel()
    return local_size / total_size
