"""Draft with Gemma 4's assistant, whose queries read the target's own keys and values.

Those of the target's last full and last sliding layer come with the features, so
 a replay, a pause and a
shared prefix work as they do for a head. Every node asks from the root's position.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.core.pages import ModelPages
from eagle.core.tensors import last_of, take
from eagle.core.tree_mask import TreeMask
from eagle.drafters.loader import DrafterLoader
from eagle.errors import EagleError, require
from eagle.heads.storage import head_path
from eagle.models.files import TargetFiles
from eagle.models.hf.loading import load_model
from eagle.models.hf.packing import pack_layers
from eagle.models.hf.tuned_decoder import TunedDecoder
from eagle.models.loaded import Models
from eagle.nn.architecture import config_digest
from eagle.nn.cache import AttentionLayers, CachedAttention, KVCache
from eagle.nn.hub import locate
from eagle.nn.sdpa import without_cudnn
from eagle.options import DraftOptions
from eagle.utils.records import read_config

_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_KINDS = ("full_attention", "sliding_attention")


class AssistantLoader(DrafterLoader):
    reads = ("ea_model_path",)
    quantizes = True

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        super().__init__("assistant", models, options)
        if not (options.ea_model_path and self.claims(options)):
            raise EagleError("--drafter assistant needs a Gemma 4 assistant as --ea-model-path")
        self._files, shape = TargetFiles(options.ea_model_path), models.target.shape
        config = self._files.transformers_config()
        sizes = config.backbone_hidden_size, config.get_text_config().vocab_size
        require(
            sizes == (shape.hidden_size, shape.vocab_size),
            f"{self._files.name} assists a target with a hidden size of {sizes[0]} and {sizes[1]} "
            f"tokens, and {models.target.name} has {shape.hidden_size} and {shape.vocab_size}",
        )
        self._choose_precision("int8")

    @classmethod
    def claims(cls, options: DraftOptions) -> bool:
        if not options.ea_model_path:
            return False
        config = read_config(locate(head_path(options.ea_model_path)) / "config.json")
        return config.get("model_type") in _TYPES

    @property
    def record(self) -> dict[str, Any]:
        files = self._files
        return {
            "ea_model_path": files.name,
            "head_fingerprint": files.fingerprint(),
            "head_weights": files.digest(),
            "head_config": config_digest(files.config),
        }

    def load(self) -> Drafter:
        decoder, name = self._models.decoder, self._files.name
        if not isinstance(decoder, TunedDecoder):
            raise EagleError(f"{name} needs a Gemma 4 target on one device")
        placement = replace(self._models.draft_placement, precision=self.precision or "none")
        model = load_model(self._files, placement.device, placement.dtype, None)
        layers = (each.self_attn for each in model.model.layers)
        sizes = dict(zip(_KINDS, (each.head_dim for each in decoder.last_layers), strict=True))
        require(
            all(each.head_dim == sizes[each.layer_type] for each in layers),
            f"{name} was made for a target with other attention heads",
        )
        if placement.compiles:  # Its ordered embeddings take single rows of the output layer.
            pack_layers(model, placement, model.lm_head if model.masked_embedding else None)
        assistant = Assistant(model, decoder)
        bytes_per_token = assistant.layers.numbers_per_token * placement.dtype.itemsize
        self._models.add_drafter_cache(assistant.pages, bytes_per_token)
        return assistant


class Assistant(Drafter):
    joins, noise_share = True, 0.75

    def __init__(self, model: Any, target: TunedDecoder) -> None:
        self.model = model
        self.embed = target.embed
        self.key_value_width = target.key_value_width
        self.layers = AttentionLayers([each._replace(reads=None) for each in target.last_layers])
        self._like = torch.empty(0, device=target.device, dtype=target.model.dtype)
        self.pages = ModelPages()

    def start(self, rows: int, capacity: int) -> Drafting:
        cache = KVCache(self.layers, rows, self.pages.store(), self._like, CachedAttention)
        return _Drafting(self, cache)

    def logits(self, states: Tensor) -> Tensor:
        ordered, output = self.model.masked_embedding, self.model.lm_head
        return output(states) if ordered is None else ordered(states, output.weight)


class _Drafting(Drafting):
    def __init__(self, drafter: Assistant, cache: KVCache) -> None:
        self._drafter, self._cache = drafter, cache

    def advance(self, committed: Committed) -> None:
        committed = committed.without_first(self._cache.resume(committed))
        shapes, features = self._drafter.layers.shapes, committed.features
        sizes = [each.kv_heads * each.head_dim for each in shapes for _ in "kv"]
        assert committed.keys_and_values is not None
        parts = committed.keys_and_values.split(sizes, 2)
        for columns, cached in self._cache.extend(committed.counts):
            for layer, shape in enumerate(shapes):
                pair = (each[:, columns] for each in parts[2 * layer : 2 * layer + 2])
                cached.write(layer, *(n.unflatten(2, shape[:2]).transpose(1, 2) for n in pair))
        width = self._drafter.model.backbone_hidden_size
        roots = self._drafter.embed(last_of(committed.next_tokens, committed.counts))
        self._start_at(torch.cat([roots, last_of(features[..., -width:], committed.counts)], 2))

    def guess(self) -> Guess:
        return Guess(self._drafter.logits(self._states).log_softmax(-1, dtype=torch.float32))

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        above = self._drafter.model.post_projection(take(self._states, parents))
        self._states = self._run(torch.cat([self._drafter.embed(tokens), above], 2))

    def join(self, other: Self) -> None:
        self._cache.join(other._cache)
        self._start_at(torch.cat([self._roots, other._roots]))

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._cache.keep_rows(rows)
        self._start_at(self._roots[list(rows)])

    def save(self, row: int) -> object:
        return self._cache.save(row)

    def _start_at(self, roots: Tensor) -> None:
        self._roots = roots
        for name in ("_states", "_context"):
            vars(self).pop(name, None)

    @cached_property
    def _states(self) -> Tensor:
        return self._run(self._roots)

    @cached_property
    def _context(self) -> dict[str, Any]:
        """The keys, the values and the masks, which all of a round's levels share."""
        lengths, dtype = self._cache.lengths, self._roots.dtype
        cached = self._cache.attention(TreeMask.causal(len(lengths), 1, lengths.device))
        ages = lengths[:, None] - 1 - torch.arange(cached.layout.span, device=lengths.device)
        window = self._drafter.model.config.get_text_config().sliding_window
        masks = (
            torch.zeros_like(ages, dtype=dtype).masked_fill(hidden, -torch.inf)[:, None, None]
            for hidden in (ages < 0, (ages < 0) | (ages > window))
        )
        return {
            "shared_kv_states": {kind: cached.read(n) for n, kind in enumerate(_KINDS)},
            "attention_mask": dict(zip(_KINDS, masks, strict=True)),
        }

    def _run(self, inputs: Tensor) -> Tensor:
        model, positions = self._drafter.model, self._cache.lengths[:, None]
        with without_cudnn():
            return model.model(
                inputs_embeds=model.pre_projection(inputs),
                position_ids=positions.expand(inputs.shape[:2]),
                use_cache=False,
                **self._context,
            ).last_hidden_state
