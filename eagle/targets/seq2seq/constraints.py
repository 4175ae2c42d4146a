"""The tokens that a model's generation config forces or suppresses.

Each of them depends only on a token's position, so it holds at every node of a tree.
"""

import logging
from typing import Any

import torch
from torch import Tensor

# These change transformers' text, and are not applied. Each is given with its neutral value.
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "repetition_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("do_sample", "return_timestamps"), False),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "exponential_decay_length_penalty"), None),
    "length_penalty": 1,
}


def warn_of_unapplied(settings: Any, name: str) -> None:
    found = [
        f"{key}={value}"
        for key, neutral in _NOT_APPLIED.items()
        if (value := getattr(settings, key, None)) not in (None, neutral)
    ]
    if found:
        message = "the generation config of %s has %s, which is not applied here"
        logging.getLogger(__name__).warning(message, name, ", ".join(found))


class Constraints:
    def __init__(self, settings: Any, vocab_size: int, device: torch.device) -> None:
        def ids(name: str) -> Tensor:
            value = getattr(settings, name, None)
            listed = [] if value is None else [value] if isinstance(value, int) else value
            return torch.tensor([n for n in listed if n < vocab_size], dtype=torch.long).to(device)

        self._always, self._at_first = ids("suppress_tokens"), ids("begin_suppress_tokens")
        self._eos, self._bos, self._end = map(
            ids, ("eos_token_id", "forced_bos_token_id", "forced_eos_token_id")
        )
        self._min_length = settings.min_length or 0
        self._min_new_tokens = settings.min_new_tokens or 0

    def apply(self, logits: Tensor, places: Tensor, first: Tensor, last: Tensor) -> Tensor:
        """Change the `logits` of the tokens at `places` [rows, n], in transformers' order.

        `first` and `last` [rows, 1] are the places of each answer's first and last possible token.
        """
        if self._min_new_tokens or self._min_length:
            least = first + self._min_new_tokens if self._min_new_tokens else self._min_length
            _suppress(logits, self._eos, places < least)
        for forced, place in ((self._bos, 1), (self._end, last)):
            if len(forced):
                only = torch.full_like(logits[0, 0], -torch.inf).index_fill_(0, forced, 0)
                logits[places == place] = only
        if len(self._at_first):
            _suppress(logits, self._at_first, places == first)
        return logits.index_fill_(2, self._always, -torch.inf)


def _suppress(logits: Tensor, tokens: Tensor, where: Tensor) -> None:
    logits[:, :, tokens] = logits[:, :, tokens].masked_fill(where[:, :, None], -torch.inf)
