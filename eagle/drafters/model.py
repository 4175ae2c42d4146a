"""Draft with a small language model, as in the original speculative sampling.

The draft model has a separate KV cache. It runs once for each level of the tree, under the same
kind of tree mask as the target. The nodes' keys and values go into *scratch slots*, the temporary
part of the cache after the committed text. When the target has accepted a path, the slots of that
path are committed, so an accepted draft is not run again.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.core.picking import BestTokens, RankingNoise
from eagle.core.target import Decoder, EncodedInputs, ForwardBatch
from eagle.core.tensors import padded
from eagle.core.tree_mask import TreeMask
from eagle.drafters.loader import DrafterLoader
from eagle.drafters.retokenized import Codec, RetokenizedDrafter
from eagle.errors import EagleError, require
from eagle.models.loaded import Models
from eagle.models.opening import open_target
from eagle.models.pool_size import bytes_per_token
from eagle.models.target import Target
from eagle.options import DraftOptions, Precision, TargetOptions


class ModelLoader(DrafterLoader):
    """The loader of --drafter model, which opens the language model at --drafter-path."""

    reads = ("drafter_path",)  # This option says where the drafter's files are.
    quantizes = True  # --quantize-drafter applies to this drafter.
    model: Target

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        super().__init__(name, models, options)
        path = options.drafter_path
        if path is None:
            raise EagleError(
                "--drafter model needs --drafter-path, a small model's folder or Hub id"
            )
        self._path = path
        self.model = open_target(TargetOptions(path, backend=models.options.wanted_backend))
        self.vocab_size = min(self.vocab_size, self.model.vocab_size)

        target = models.target
        # `needs_inputs` marks a model that reads more than its prompt, such as a source text.
        require(
            self.model.needs_inputs == target.needs_inputs
            and self.model.reads_speech == target.reads_speech,
            f"{path} is another kind of model than {target.name}; choose one of its family",
        )
        self._retokenizes = _has_another_tokenizer(target, self.model)
        if self._retokenizes and target.needs_inputs:
            raise EagleError(
                f"{path} has another tokenizer than {target.name}; choose one of its family"
            )

        # `is_probed` marks a model that runs on transformers' own code. Only loading such a model
        # shows whether it can be quantized, so it is quantized only if the user asks.
        fastest: Precision | None = None
        if not self.model.is_probed:
            # A draft model is faster in int4 than in int8, but fewer of its drafts are accepted. An
            # int4 target verifies so quickly that drafting takes much of a round. Only then does
            # the saved time outweigh the lost drafts.
            fastest = "int4" if models.placement.precision == "int4" else "int8"
        runs_on_our_kernels = self.model.is_tuned
        self._choose_precision(fastest, is_tuned=runs_on_our_kernels)

    @property
    def record(self) -> dict[str, Any]:
        """The fields that identify the draft model in a run's answer file."""
        # The draft model is opened as a `Target`, so the keys of its hashes start with "target_".
        identity = self.model.identity
        return {
            "drafter_path": self._path,
            "drafter_fingerprint": self.model.fingerprint,
            "drafter_weights": identity["target_weights"],
            "drafter_config": identity["target_config"],
        }

    def load(self) -> Drafter:
        placement = replace(self._models.draft_placement, precision=self.precision or "none")
        decoder = self.model.load(placement)
        # Record each fallback to slower code (a "step down") that loading the model needed.
        self._models.drafter_step_downs += decoder.step_downs
        self._models.add_drafter_cache(decoder.pages, bytes_per_token(decoder))
        if not self._retokenizes:
            return ModelDrafter(decoder, self.vocab_size)

        target = self._models.target
        require(
            decoder.supports == "tree",
            f"{self._path} has another tokenizer than {target.name}, which needs a draft model "
            "that runs trees",
        )
        return RetokenizedDrafter(
            decoder,
            draft_codec=Codec(self.model.chat.tokenizer),
            target_codec=Codec(target.chat.tokenizer),
            target_vocab_size=target.vocab_size,
        )


class ModelDrafter(Drafter):
    """A draft model that has the target's tokenizer."""

    skips_images = True  # The draft model reads only the text around an image.
    joins = True  # New requests can join a running batch.

    def __init__(self, decoder: Decoder, target_vocab_size: int) -> None:
        self.decoder = decoder
        # The two models may pad their vocabularies differently. Only common ids are drafted.
        self.shared_vocab_size = min(decoder.vocab_size, target_vocab_size)
        self.vocabulary = range(self.shared_vocab_size)

    def start(self, rows: int, capacity: int) -> "ModelDrafting":
        return ModelDrafting(self, rows)


class _Level(NamedTuple):
    """One level of the current tree, as `descend` was given it. Both fields are [rows, nodes]."""

    parents: Tensor
    tokens: Tensor


class ModelDrafting(Drafting):
    """A draft model's state for one batch.

    The cache holds each row's text up to and including the root. Its scratch slots hold the levels
    of the current tree, one after another.
    """

    _logits: Tensor  # These are the logits [rows, nodes, vocab] after each node of the frontier.
    _mask: TreeMask  # This is the mask of the frontier's nodes.

    def __init__(self, drafter: ModelDrafter, rows: int) -> None:
        self._decoder = drafter.decoder
        self._shared_vocab_size = drafter.shared_vocab_size
        self._cache: Any = drafter.decoder.new_cache(rows)
        self._levels: list[_Level] = []
        self._has_read_prompts = False

    def advance(self, committed: Committed) -> None:
        self._engine_device = committed.tokens.device
        # The cache ends with the previous round's root. The new tokens are those after that root.
        rows = zip(committed.next_tokens.tolist(), committed.counts, strict=True)
        new_tokens = [tokens[:count] for tokens, count in rows]

        if self._has_read_prompts:
            uncached_tokens = self._commit_accepted_drafts(new_tokens)
            self._prefill(uncached_tokens)
        else:
            # The first call brings the prompts. If the requests have inputs, it also brings each
            # row's source text or recording, in `committed.encoded`.
            uncached_tokens = self._uncached_prompts(committed, new_tokens)
            self._prefill(uncached_tokens, inputs=committed.encoded)
            self._has_read_prompts = True

    def guess(self) -> Guess:
        logits = self._logits[:, :, : self._shared_vocab_size].to(self._engine_device)
        return Guess(logits.float().log_softmax(-1))

    def best_tokens(self, count: int, noise: RankingNoise | None) -> BestTokens | None:
        picker = self._decoder.picker
        # The picker covers the draft model's whole vocabulary, so all of that must be shared.
        if picker is None or self._shared_vocab_size < self._decoder.vocab_size:
            return None
        return picker.best(self._logits, count, noise)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._mask = self._mask.below(parents.to(self._decoder.device), len(self._levels))
        self._levels.append(_Level(parents, tokens))
        known_tokens = self._replace_unknown_ids(tokens).to(self._decoder.device)
        batch = ForwardBatch(tokens=known_tokens, cache=self._cache, mask=self._mask)
        self._logits = self._decoder.forward(batch).logits

    def join(self, other: Self) -> None:
        self._cache.join(other._cache)
        self._start_tree(torch.cat([self._logits, other._logits]))

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._cache.keep_rows(rows)
        self._start_tree(self._logits[list(rows)])

    def save(self, row: int) -> object:
        return self._cache.save(row) if self._decoder.shares_prefixes else None

    def _uncached_prompts(
        self, committed: Committed, next_tokens: list[list[int]]
    ) -> list[list[int]]:
        """Return the tokens of each prompt that the draft model must still run.

        If a prompt starts like an earlier text, that prefix is restored to the cache and left out.
        """
        # `next_tokens` holds every token of a prompt but its first.
        rows = zip(committed.tokens[:, 0].tolist(), next_tokens, strict=True)
        prompts = [[first_token, *tokens] for first_token, tokens in rows]
        if not self._decoder.shares_prefixes:
            return prompts

        cached_counts = self._cache.restore_shared_prefixes(committed)
        return [prompt[count:] for prompt, count in zip(prompts, cached_counts, strict=True)]

    def _commit_accepted_drafts(self, new_tokens: list[list[int]]) -> list[list[int]]:
        """Commit the new tokens that the draft model has already run as nodes of the last tree.

        Return the rest of each row's `new_tokens`, which it must still run.
        """
        # The last token is the new root. It is always run, because its logits are needed.
        slots = [self._scratch_slots_of(row, tokens[:-1]) for row, tokens in enumerate(new_tokens)]
        counts = [len(row_slots) for row_slots in slots]
        if any(counts):
            self._cache.commit(padded(slots, self._decoder.device), counts)
        return [tokens[count:] for tokens, count in zip(new_tokens, counts, strict=True)]

    def _scratch_slots_of(self, row: int, path: Sequence[int]) -> list[int]:
        """Return the scratch slot of each token of `path`, as far as the row's last tree has it."""
        slots = []
        level_start = 0  # This is the scratch slot of the current level's first node.
        node = 0  # This is the index, within its level, of the node that was reached last.
        for token, level in zip(path, self._levels, strict=False):
            edges = list(zip(level.parents[row].tolist(), level.tokens[row].tolist(), strict=True))
            if (node, token) not in edges:
                break
            node = edges.index((node, token))
            slots.append(level_start + node)
            level_start += len(edges)
        return slots

    def _prefill(self, texts: list[list[int]], inputs: Sequence[EncodedInputs] = ()) -> None:
        """Append each row's tokens to the cache, and start a new tree below the last of them.

        `inputs` holds each row's source text or recording, for a model that reads one.
        """
        batch = ForwardBatch(
            tokens=self._replace_unknown_ids(padded(texts, self._decoder.device)),
            cache=self._cache,
            counts=[len(text) for text in texts],
            inputs=inputs,
        )
        self._start_tree(self._decoder.forward(batch).logits)

    def _start_tree(self, root_logits: Tensor) -> None:
        """Reset the frontier to the roots, whose logits are [rows, 1, vocab]."""
        self._logits = root_logits
        self._levels = []
        self._mask = TreeMask.empty(len(root_logits), self._decoder.device)

    def _replace_unknown_ids(self, tokens: Tensor) -> Tensor:
        """Return `tokens` with 0 in place of each id that is outside the shared vocabulary.

        The draft model then reads a wrong token, which can lower acceptance but cannot change the
        output.
        """
        return torch.where(tokens < self._shared_vocab_size, tokens, 0)


def _has_another_tokenizer(target: Target, draft: Target) -> bool:
    """Return whether some id stands for different tokens in the two models.

    Ids that only one of them has do not count, since either may add padding or chat tokens.
    """
    if not (target.has_tokenizer and draft.has_tokenizer):
        logging.getLogger(__name__).warning(
            "cannot compare the tokenizers of %s and %s, because files are missing: the output "
            "stays exact, but acceptance may be low",
            target.name,
            draft.name,
        )
        return False

    target_tokens = _tokens_by_id(target)
    draft_tokens = _tokens_by_id(draft)
    common_ids = target_tokens.keys() & draft_tokens.keys()
    # Models of one family may name their reserved special tokens differently.
    special_ids = target.chat.special_ids & draft.chat.special_ids
    return any(target_tokens[id_] != draft_tokens[id_] for id_ in common_ids - special_ids)


def _tokens_by_id(model: Target) -> dict[int, str]:
    return {id_: token for token, id_ in model.chat.tokenizer.get_vocab().items()}
