"""Draft with Gemma 4's assistant, whose attention reads the target's own keys and values.

The assistant is a small transformer that computes only queries. Its full-attention layers attend to
the keys and values of the target's last full-attention layer. Its sliding-window layers attend to
the keys and values of the target's last sliding-window layer. For each node, the assistant computes

    state  = layers(pre_projection([embedding of the node's token, incoming hidden state]))
    logits = lm_head(state)

For the root, the incoming hidden state is the target's last hidden state at the last committed
token. For any other node, it is post_projection(the parent's state). Drafts add no keys, so every
node attends only to the committed text. Every node also has the root's position.

The target hands over its keys and values with each committed token, and the assistant copies them
into its own cache. Because it never reads the target's cache, the assistant works like a head when
it is scored on a finished answer, is paused for some rounds, or reuses a shared prefix.
"""

from collections.abc import Sequence
from dataclasses import replace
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
from eagle.models.loaded import Models
from eagle.models.tuned_decoder import TunedDecoder
from eagle.nn.architecture import config_digest
from eagle.nn.cache import AttentionLayers, AttentionShape, CachedAttention, KVCache
from eagle.nn.hub import locate
from eagle.nn.sdpa import without_cudnn
from eagle.options import DraftOptions
from eagle.utils.records import read_config

_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
# The assistant's cache has two layers. These are their kinds of attention, in order.
_LAYER_TYPES = ("full_attention", "sliding_attention")


class AssistantLoader(DrafterLoader):
    """The loader of --drafter assistant, which opens the assistant at --ea-model-path."""

    reads = ("ea_model_path",)  # This option says where the drafter's files are.
    quantizes = True  # --quantize-drafter applies to this drafter.

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        super().__init__("assistant", models, options)
        is_assistant_folder = self.claims(options)
        if not (options.ea_model_path and is_assistant_folder):
            raise EagleError("--drafter assistant needs a Gemma 4 assistant as --ea-model-path")
        self._files = TargetFiles(options.ea_model_path)

        config = self._files.transformers_config()
        hidden_size = config.backbone_hidden_size
        vocab_size = config.get_text_config().vocab_size
        target = models.target
        require(
            hidden_size == target.hidden_size and vocab_size == target.vocab_size,
            f"{self._files.name} assists a target with a hidden size of {hidden_size} and "
            f"{vocab_size} tokens, but {target.name} has {target.hidden_size} and "
            f"{target.vocab_size}",
        )
        self._choose_precision(fastest="int8")

    @classmethod
    def claims(cls, options: DraftOptions) -> bool:
        """Return whether --ea-model-path holds a Gemma 4 assistant."""
        if not options.ea_model_path:
            return False
        folder = locate(head_path(options.ea_model_path))
        return read_config(folder / "config.json").get("model_type") in _MODEL_TYPES

    @property
    def record(self) -> dict[str, Any]:
        """The fields that identify the assistant in a run's answer file."""
        sample_hash = self._files.fingerprint()  # This quick hash reads only a few of the weights.
        all_weights_hash = self._files.digest()
        return {
            "ea_model_path": self._files.name,
            "head_fingerprint": sample_hash,
            "head_weights": all_weights_hash,
            "head_config": config_digest(self._files.config),
        }

    def load(self) -> Drafter:
        decoder = self._models.decoder
        if not (isinstance(decoder, TunedDecoder) and decoder.returns_keys_and_values):
            raise EagleError(f"{self._files.name} needs a Gemma 4 target on one device")

        placement = replace(self._models.draft_placement, precision=self.precision or "none")
        model = load_model(self._files, placement.device, placement.dtype, device_map=None)
        self._check_attention_heads(model, decoder)

        if placement.can_fuse:
            # Packing converts a layer's weights for the fast kernels, after which its rows cannot
            # be indexed. An assistant with `masked_embedding` indexes the rows of its output layer,
            # to score only some tokens. So that layer is left unpacked.
            unpacked_layer = model.lm_head if model.masked_embedding else None
            pack_layers(model, placement, unpacked_layer)

        assistant = Assistant(model, decoder)
        bytes_per_token = assistant.layers.numbers_per_token * placement.dtype.itemsize
        self._models.add_drafter_cache(assistant.pages, bytes_per_token)
        return assistant

    def _check_attention_heads(self, model: Any, target: TunedDecoder) -> None:
        """Require that each of the assistant's layers has the `head_dim` of the keys it reads."""
        target_layers = dict(zip(_LAYER_TYPES, target.last_full_and_sliding_shapes, strict=True))
        for layer in model.model.layers:
            attention = layer.self_attn
            require(
                attention.head_dim == target_layers[attention.layer_type].head_dim,
                f"{self._files.name} was made for a target with other attention heads",
            )


class Assistant(Drafter):
    """Gemma 4's assistant as a drafter. `model` is the assistant as transformers loads it."""

    joins = True  # New requests can join a running batch.
    # The target samples by adding Gumbel noise to its logits. Drafts are ranked with this share of
    # the same noise added. The full noise would pick unlikely tokens too often.
    noise_share = 0.75

    def __init__(self, model: Any, target: TunedDecoder) -> None:
        self.model = model
        self.embed = target.embed
        self.key_value_width = target.key_value_width

        # In the target, these layers may reuse an earlier layer's keys and values. `reads=None`
        # gives each of them its own storage in the assistant's cache.
        self.layers = AttentionLayers(
            [layer._replace(reads=None) for layer in target.last_full_and_sliding_shapes]
        )
        self.pages = ModelPages()
        # This empty tensor only tells a new cache which device and type it should have.
        self._like = torch.empty(0, device=target.device, dtype=target.model.dtype)

    def start(self, rows: int, capacity: int) -> Drafting:
        cache = KVCache(self.layers, rows, self.pages.store(), self._like, CachedAttention)
        return _AssistantDrafting(self, cache)

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits [rows, nodes, vocab] for the assistant's output `states`."""
        if self.model.masked_embedding is None:
            return self.model.lm_head(states)
        # Despite its name, `masked_embedding` is a cheaper output layer. It scores only the tokens
        # in the likeliest clusters of the vocabulary, and gives all other tokens one low logit.
        return self.model.masked_embedding(states, self.model.lm_head.weight)


class _AssistantDrafting(Drafting):
    """The assistant's state for one batch.

    `advance` only stores its inputs. The model does not run until a round asks for a guess.
    """

    _root_inputs: Tensor
    """Each root's embedding and the target's last hidden state: [rows, 1, 2 * hidden size]."""
    _states: Tensor | None
    """The assistant's output at each node of the frontier, or None until the roots have run."""
    _attention_arguments: dict[str, Any]
    """The keys, values and masks that all the levels of the current round share."""

    def __init__(self, drafter: Assistant, cache: KVCache) -> None:
        self._drafter = drafter
        self._cache = cache

    def advance(self, committed: Committed) -> None:
        # A prefix that a prompt shares with an earlier text is restored instead of recomputed.
        num_restored_tokens = self._cache.restore_shared_prefixes(committed)
        committed = committed.without_first(num_restored_tokens)
        self._store_keys_and_values(committed)

        hidden_size = self._drafter.model.backbone_hidden_size
        last_hidden = last_of(committed.features[..., -hidden_size:], committed.counts)
        root_embeddings = self._drafter.embed(last_of(committed.next_tokens, committed.counts))
        self._start_tree(torch.cat([root_embeddings, last_hidden], 2))

    def guess(self) -> Guess:
        logits = self._drafter.logits(self._frontier_states())
        return Guess(logits.log_softmax(-1, dtype=torch.float32))

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        parent_states = take(self._frontier_states(), parents)
        parent_hidden = self._drafter.model.post_projection(parent_states)
        self._states = self._run(torch.cat([self._drafter.embed(tokens), parent_hidden], 2))

    def join(self, other: Self) -> None:
        self._cache.join(other._cache)
        self._start_tree(torch.cat([self._root_inputs, other._root_inputs]))

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._cache.keep_rows(rows)
        self._start_tree(self._root_inputs[list(rows)])

    def save(self, row: int) -> object:
        return self._cache.save(row)

    def _store_keys_and_values(self, committed: Committed) -> None:
        """Copy the target's keys and values of the committed tokens into the assistant's cache."""
        # The last axis holds the first layer's keys and values, and then the second layer's.
        assert committed.keys_and_values is not None
        shapes = self._drafter.layers.shapes
        widths = []
        for shape in shapes:
            width = shape.kv_heads * shape.head_dim
            widths += [width, width]
        parts = committed.keys_and_values.split(widths, 2)

        # The cache grows a chunk at a time. `chunk` is a slice of the token axis, and `attention`
        # writes to that chunk's place in the cache.
        for chunk, attention in self._cache.extend(committed.counts):
            for layer, shape in enumerate(shapes):
                keys = _split_heads(parts[2 * layer][:, chunk], shape)
                values = _split_heads(parts[2 * layer + 1][:, chunk], shape)
                attention.write(layer, keys, values)

    def _start_tree(self, root_inputs: Tensor) -> None:
        """Reset the frontier to the roots, without running them yet."""
        self._root_inputs = root_inputs
        self._states = None
        self._attention_arguments = {}

    def _frontier_states(self) -> Tensor:
        """Return the assistant's output at the frontier, first running the roots if need be."""
        if self._states is None:
            self._attention_arguments = self._read_cache()
            self._states = self._run(self._root_inputs)
        return self._states

    def _read_cache(self) -> dict[str, Any]:
        """Return the cached keys and values and their masks, as the model's keyword arguments."""
        lengths = self._cache.lengths
        # The cache can be read only through the attention of a forward pass. So a pass of one token
        # is set up, but never run, and its mask is not used.
        attention = self._cache.attention(TreeMask.causal(len(lengths), 1, lengths.device))

        # A cache slot's age is its distance back from the row's last token. A slot beyond that
        # token is unused, and has a negative age. As in transformers, an age equal to `window` is
        # still inside the sliding window.
        slots = torch.arange(attention.layout.span, device=lengths.device)
        ages = lengths[:, None] - 1 - slots
        window = self._drafter.model.config.get_text_config().sliding_window
        is_unused = ages < 0
        is_masked = {"full_attention": is_unused, "sliding_attention": is_unused | (ages > window)}

        keys_and_values = {}
        masks = {}
        for layer, layer_type in enumerate(_LAYER_TYPES):
            keys_and_values[layer_type] = attention.read(layer)
            zeros = torch.zeros_like(ages, dtype=self._root_inputs.dtype)
            masks[layer_type] = zeros.masked_fill(is_masked[layer_type], -torch.inf)[:, None, None]
        return {"shared_kv_states": keys_and_values, "attention_mask": masks}

    def _run(self, inputs: Tensor) -> Tensor:
        """Run the assistant on one level's `inputs` [rows, nodes, 2 * hidden size]."""
        model = self._drafter.model
        root_positions = self._cache.lengths[:, None]
        # cuDNN's attention is slow to plan each new shape, and the shapes here keep changing.
        with without_cudnn():
            output = model.model(
                inputs_embeds=model.pre_projection(inputs),
                position_ids=root_positions.expand(inputs.shape[:2]),
                use_cache=False,
                **self._attention_arguments,
            )
        return output.last_hidden_state


def _split_heads(states: Tensor, shape: AttentionShape) -> Tensor:
    """Reshape keys or values from [rows, tokens, heads * size] to [rows, heads, tokens, size]."""
    return states.unflatten(2, (shape.kv_heads, shape.head_dim)).transpose(1, 2)
