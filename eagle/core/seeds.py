"""Give each sample a different seed, so that two samples of one prompt are not the same text.

Sampling is a function of the seed and the position (see `noise.py`), so two requests with the same
prompt and seed get the same answer. A caller who asks for one prompt several times wants several
samples. So wherever many prompts share one seed or have no seed, `SampleSeeds` gives each sample a
separate seed.
"""

from collections import Counter

import torch

from eagle.core.noise import derive_seed
from eagle.text.token_prompt import TokenPrompt

# Seeds are written to JSON logs, and some readers of JSON round an integer of over 53 bits.
SEED_BITS = 53


class SampleSeeds:
    """Hands out the seeds for a sequence of prompts.

    If a `seed` is given, a prompt's first sample uses that seed itself, and its later samples use
    seeds that are derived from it. An answer therefore does not depend on which other prompts are
    asked. Without a seed, each sample draws one from torch's generator, so `torch.manual_seed`
    applies.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._samples_so_far = Counter[int]()  # The keys are hashes of the prompts.

    def next_for(self, prompt: TokenPrompt) -> int:
        """Return the seed of one more sample of `prompt`."""
        if self._seed is None:
            return int(torch.randint(2**SEED_BITS, (), device="cpu"))
        prompt_hash = hash((tuple(prompt.tokens), prompt.inputs, prompt.images))
        earlier_samples = self._samples_so_far[prompt_hash]
        self._samples_so_far[prompt_hash] += 1
        if earlier_samples == 0:
            return self._seed
        return derive_seed(self._seed, earlier_samples)
