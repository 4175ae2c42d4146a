"""What each training step sees. It depends on the seed and the step alone, so a resume is exact."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.core._sampling import derive_seed
from eagle.train._data import Sample
from eagle.train._features import FeatureStore
from eagle.train._objective import Batch


def seeded(*keys: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*keys))


def steps_per_epoch(samples: int, per_step: int) -> int:
    return math.ceil(samples / per_step)


def samples_of_step(samples: Sequence[Sample], step: int, per_step: int, seed: int) -> list[Sample]:
    epoch, place = divmod(step, steps_per_epoch(len(samples), per_step))
    order = torch.randperm(len(samples), generator=seeded(seed, "epoch", epoch))
    return [samples[index] for index in order[place * per_step : (place + 1) * per_step].tolist()]


def make_batches(
    samples: Sequence[Sample],
    store: FeatureStore,
    rows: int,
    prompt_weight: float,
    device: torch.device,
) -> Iterator[Batch]:
    """Batches whose weights add up to 1, so that neither padding nor `rows` changes the loss."""

    def weights(sample: Sample) -> Tensor:
        # A draft starts from a token of the answer: the mask is shifted along with the tokens.
        return torch.where(sample.answered[1:], 1.0, prompt_weight)

    def padded(parts: list[Tensor]) -> Tensor:
        return pad_sequence(parts, batch_first=True).to(device)

    total = sum(weights(sample).sum() for sample in samples)
    ordered = sorted(samples, key=lambda sample: len(sample.tokens))  # less padding
    for start in range(0, len(ordered), rows):
        group = ordered[start : start + rows]
        features = padded([store.read(sample) for sample in group])
        yield Batch(
            features=features[:, :-1],
            next_tokens=padded([sample.tokens[1:] for sample in group]),
            next_features=features[:, 1:],
            weights=padded([weights(sample) / total for sample in group]),
        )


def commonest_tokens(samples: Sequence[Sample], vocab_size: int) -> Tensor:
    """All ids, by the number of conversations that use them; a loop counts once.

    Ties go to the lower id, which a BPE tokenizer gives to the commoner token.
    """
    counts = torch.zeros(vocab_size, dtype=torch.long)
    for sample in samples:
        counts[sample.tokens] += 1
    return counts.argsort(descending=True, stable=True)


def sample_vocabulary(
    ranked: Tensor, size: int | None, present: Tensor, generator: torch.Generator
) -> Tensor:
    """The ids of one batch's softmax: the commonest, a draw from the rest, and those `present`.

    Teacher and head are both normalized over it, so the best head is the same as over all ids.
    """
    if size is None or size >= len(ranked):
        return ranked
    common, rest = ranked[: size * 3 // 4], ranked[size * 3 // 4 :]
    drawn = rest[torch.randperm(len(rest), generator=generator)[: size - len(common)]]
    return torch.cat([common, drawn, present.flatten().cpu()]).unique()
