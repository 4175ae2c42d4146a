"""Draft with a small language model (speculative sampling)."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.core.target import Decoder, EncodedInputs, ForwardBatch
from eagle.core.tensors import padded
from eagle.core.tree_mask import TreeMask
from eagle.drafters.loader import DrafterLoader
from eagle.drafters.retokenized import Codec, RetokenizedDrafter
from eagle.errors import EagleError, require
from eagle.models.devices import bytes_per_token
from eagle.models.loaded import Models
from eagle.models.opening import open_target
from eagle.models.target import Target
from eagle.options import DraftOptions, Precision, TargetOptions


class ModelLoader(DrafterLoader):
    reads = ("drafter_path",)
    quantizes = True
    model: Target

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        super().__init__(name, models, options)
        if (path := options.drafter_path) is None:
            raise EagleError(
                "--drafter model needs --drafter-path, a small model's folder or Hub id"
            )
        target = models.target
        self.model = open_target(TargetOptions(path, backend=models.options.wanted_backend))
        require(
            (self.model.needs_inputs, self.model.reads_speech)
            == (target.needs_inputs, target.reads_speech),
            f"{path} is another kind of model than {target.name}; choose one of its family",
        )
        self._retokenizes = _has_another_tokenizer(target, self.model)
        require(
            not (self._retokenizes and target.needs_inputs),
            f"{path} has another tokenizer than {target.name}; choose one of its family",
        )
        self.vocab_size = min(self.vocab_size, self.model.shape.vocab_size)
        self._path = path
        # Only loading a transformers model shows whether it can be quantized.
        fastest: Precision | None = None if self.model.is_probed else "int8"
        self._choose_precision(fastest, is_tuned=self.model.is_tuned)

    @property
    def record(self) -> dict[str, Any]:
        identity = self.model.identity
        return {
            "drafter_path": self._path,
            "drafter_fingerprint": self.model.fingerprint,
            "drafter_weights": identity["target_weights"],
            "drafter_config": identity["target_config"],
        }

    def load(self) -> Drafter:
        placement = replace(self._models.draft_placement, precision=self.precision or "none")
        decoder, target = self.model.load(placement), self._models.target
        self._models.drafter_step_downs += decoder.step_downs
        self._models.add_drafter_cache(decoder.pages, bytes_per_token(decoder))
        if not self._retokenizes:
            return ModelDrafter(decoder, self.vocab_size)
        require(
            decoder.supports == "tree",
            f"{self._path} has another tokenizer than {target.name}, which needs a draft model "
            "that runs trees",
        )
        own, theirs = Codec(self.model.chat.tokenizer), Codec(target.chat.tokenizer)
        return RetokenizedDrafter(decoder, own, theirs, target.shape.vocab_size)


class ModelDrafter(Drafter):
    joins = True

    def __init__(self, decoder: Decoder, target_vocab_size: int) -> None:
        """The two models may pad their vocabularies differently. Only shared ids are drafted."""
        self.decoder = decoder
        self.shared = min(decoder.vocab_size, target_vocab_size)
        self.vocabulary = range(self.shared)

    def start(self, rows: int, capacity: int) -> "ModelDrafting":
        return ModelDrafting(self, rows)


class ModelDrafting(Drafting):
    """The cache holds the text up to the root. An accepted node is not run a second time."""

    _logits: Tensor  # [rows, nodes, vocab] After each node of the frontier.
    _mask: TreeMask

    def __init__(self, drafter: ModelDrafter, rows: int) -> None:
        self._decoder, self._shared = drafter.decoder, drafter.shared
        self._cache: Any = drafter.decoder.new_cache(rows)
        self._levels: list[tuple[Tensor, Tensor]] = []  # Each level's parents and tokens.
        self._has_prompt = False

    def advance(self, committed: Committed) -> None:
        self._device = committed.tokens.device
        pairs = zip(committed.next_tokens.tolist(), committed.counts, strict=True)
        texts = [row[:count] for row, count in pairs]
        inputs: Sequence[EncodedInputs] = ()
        if not self._has_prompt:
            firsts = committed.tokens[:, 0].tolist()
            texts = [[first, *text] for first, text in zip(firsts, texts, strict=True)]
            inputs = committed.encoded
            if self._decoder.shares_prefixes:
                skipped = self._cache.resume(committed)
                texts = [text[count:] for text, count in zip(texts, skipped, strict=True)]
            self._has_prompt = True
        # The root is always run, because its logits are needed.
        paths = [self._slots_of(row, text[:-1]) for row, text in enumerate(texts)]
        if any(paths):
            self._cache.commit(padded(paths, self._decoder.device), list(map(len, paths)))
        rest = [text[len(path) :] for text, path in zip(texts, paths, strict=True)]
        tokens = self._readable(padded(rest, self._decoder.device))
        counts = list(map(len, rest))
        batch = ForwardBatch(tokens=tokens, cache=self._cache, counts=counts, inputs=inputs)
        self._start_at(self._decoder.forward(batch).logits)

    def guess(self) -> Guess:
        return Guess(self._logits[:, :, : self._shared].to(self._device).float().log_softmax(-1))

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._mask = self._mask.below(parents.to(self._decoder.device), len(self._levels))
        self._levels.append((parents, tokens))
        batch = ForwardBatch(tokens=self._readable(tokens), cache=self._cache, mask=self._mask)
        self._logits = self._decoder.forward(batch).logits

    def join(self, other: Self) -> None:
        self._cache.join(other._cache)
        self._start_at(torch.cat([self._logits, other._logits]))

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._cache.keep_rows(rows)
        self._start_at(self._logits[list(rows)])

    def save(self, row: int) -> object:
        return self._cache.save(row) if self._decoder.shares_prefixes else None

    def _start_at(self, logits: Tensor) -> None:
        self._logits, self._levels = logits, []
        self._mask = TreeMask.empty(len(logits), self._decoder.device)

    def _slots_of(self, row: int, text: Sequence[int]) -> list[int]:
        """Return the scratch slots that already hold the start of `text`."""
        slots, first, node = [], 0, 0
        for token, (parents, tokens) in zip(text, self._levels, strict=False):
            level = list(zip(parents[row].tolist(), tokens[row].tolist(), strict=True))
            if (node, token) not in level:
                break
            node = level.index((node, token))
            slots.append(first + node)
            first += len(level)
        return slots

    def _readable(self, tokens: Tensor) -> Tensor:
        """An id that only the target has is read as 0. This can cost only acceptance."""
        return tokens.where(tokens < self._shared, 0).to(self._decoder.device)


def _has_another_tokenizer(target: Target, draft: Target) -> bool:
    """Either tokenizer may have further ids at its end, such as padding or chat tokens."""
    if not (target.has_tokenizer and draft.has_tokenizer):
        logging.getLogger(__name__).warning(
            "cannot compare the tokenizers of %s and %s, because files are missing: the output "
            "stays exact, but acceptance may be low",
            target.name,
            draft.name,
        )
        return False
    ours, theirs = (
        {number: token for token, number in each.chat.tokenizer.get_vocab().items()}
        for each in (target, draft)
    )
    # Models of one family may name their reserved special tokens differently.
    special = target.chat.special_ids & draft.chat.special_ids
    return any(ours[n] != theirs[n] for n in ours.keys() & theirs.keys() - special)
