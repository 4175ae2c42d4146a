"""Build a whole model in a process whose trainer shards every model that it sees.

Once a trainer has been set up for ZeRO-3 or FSDP, transformers applies that to all later models of
the process: it partitions their weights, or leaves them empty on every rank but the first.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from eagle.models.hf.private import private

_ZERO_CONFIG = "_hf_deepspeed_config_weak_ref"
_FSDP_VARIABLE = "FSDP_CPU_RAM_EFFICIENT_LOADING"


@contextmanager
def unsharded() -> Iterator[None]:
    """Within this context, transformers builds and loads models as it would without a trainer."""
    from transformers.integrations import deepspeed

    zero_config = private(deepspeed, _ZERO_CONFIG)
    deepspeed.unset_hf_deepspeed_config()
    fsdp_setting = os.environ.pop(_FSDP_VARIABLE, None)
    try:
        yield
    finally:
        setattr(deepspeed, _ZERO_CONFIG, zero_config)
        if fsdp_setting is not None:
            os.environ[_FSDP_VARIABLE] = fsdp_setting
