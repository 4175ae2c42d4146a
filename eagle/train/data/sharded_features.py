"""Features from a target that is sharded over a group of ranks (--tensor-parallel).

Every rank of a group must take part in each forward pass of the target, although each rank trains
on other samples. So the ranks exchange their samples, and together run the target on each rank's
samples in turn. A rank keeps only the features of its own samples.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from eagle.models.decoder import LoadedDecoder
from eagle.models.hf.sharded import check_sharding, load_sharded_decoder
from eagle.models.loaded import Models
from eagle.models.outer import OuterTarget
from eagle.nn.packing import Packing
from eagle.train.data.corpus import Sample
from eagle.train.data.features import OnlineFeatures
from eagle.utils.progress import stage

# While one rank reads the data, captures features or evaluates, the others wait at most this long.
RANK_TIMEOUT = timedelta(hours=12)


class ShardedFeatures(OnlineFeatures):
    """Computes features together with the other ranks of a group of `group_size`."""

    def __init__(
        self,
        models: Models,
        taps: tuple[int, ...],
        get_packing: Callable[[], Packing],
        group_size: int,
    ) -> None:
        super().__init__(models, taps, get_packing)
        # An `OuterTarget` holds only the embeddings, the last norm and the output layer. `start`
        # loads the layers in between, sharded over the group.
        assert isinstance(models.target, OuterTarget)
        check_sharding(models.target.model, models.target.name, group_size)
        self._target = models.target
        self._group_size = group_size

    @property
    def decoder(self) -> LoadedDecoder:
        return self._sharded_decoder

    def start(self) -> None:
        """Form the groups and load the target, which all ranks must do at the same time."""
        # With gloo the samples go from host to host, so exchanging them does not wait for a GPU.
        self._group, _ = torch.distributed.new_subgroups(
            self._group_size, timeout=RANK_TIMEOUT, backend="gloo"
        )
        with stage(f"loading a shard of {self._target.name}"):
            self._sharded_decoder = load_sharded_decoder(
                self._target.files,
                self.models.placement,
                self._group_size,
                self._target.context_length,
            )

    def read_all(self, samples: Sequence[Sample]) -> list[Tensor]:
        return self._run_requests(self._exchange_requests(list(samples)))

    def help_other_ranks(self) -> None:
        while True:
            requests = self._exchange_requests(None)
            if all(samples is None for samples in requests):
                return
            self._run_requests(requests)

    def _exchange_requests(self, samples: list[Sample] | None) -> list[list[Sample] | None]:
        """Return the samples that each rank of the group wants features for.

        The entry is None for a rank that is in `help_other_ranks`, and so wants none.
        """
        requests: list[Any] = [None] * self._group_size
        torch.distributed.all_gather_object(requests, samples, self._group)
        return requests

    def _run_requests(self, requests: list[list[Sample] | None]) -> list[Tensor]:
        """Run the target on each rank's samples in turn, and return this rank's features."""
        features_of_this_rank: list[Tensor] = []
        for rank, samples in enumerate(requests):
            if samples is None:
                continue
            features = super().read_all(samples)
            if rank == self._group.rank():
                features_of_this_rank = features
        return features_of_this_rank
