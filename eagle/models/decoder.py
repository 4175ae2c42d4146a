"""What every loaded model offers to drafters and to training, beyond the engine's `Decoder`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.core.step_downs import StepDowns
from eagle.core.target import Decoder, ForwardBatch, ForwardOutput
from eagle.core.tree_mask import TreeMask
from eagle.nn.cache import Attention, CachedAttention
from eagle.nn.elementwise import PLAIN_OPS, ElementwiseOps

# A `RunChunk` runs the model on one chunk of a prefill, which is a slice of every row's tokens. It
# takes the token ids [rows, chunk_length], their mask, and the indices [rows, scored_tokens] of the
# tokens whose logits are needed.
RunChunk = Callable[[Tensor, TreeMask, Tensor], ForwardOutput]


class OutputLayer(NamedTuple):
    """The weights that turn a model's last hidden state into its logits."""

    weight: Tensor  # [vocab, hidden] Any constant factor on the logits is multiplied in.
    bias: Tensor | None = None
    soft_cap: float | None = None  # With a cap c, the logits become c * tanh(logits / c).


class LoadedDecoder(Decoder):
    """The base of the decoders that a `Target` loads."""

    capturable = False
    """Whether this decoder's forward pass can be captured in a CUDA graph."""
    attention: Attention = CachedAttention
    """The attention implementation. A faster kernel is used only after it passes a self-check.

    A head that drafts for this model uses the same implementation.
    """

    def __init__(self, name: str) -> None:
        """Start a decoder. `name` identifies the model in warnings."""
        # This lists the optimizations that had to be switched off, and warns of each one.
        self.step_downs: StepDowns = StepDowns(name)

    @property
    def ops(self) -> ElementwiseOps:
        """The elementwise operations that have passed their self-check. A head uses them too."""
        return PLAIN_OPS

    @property
    def packs_texts(self) -> bool:
        """Whether training should join many texts into one row, with `ForwardBatch.packing`."""
        return False

    @property
    def returns_keys_and_values(self) -> bool:
        """Whether `forward` can fill in `ForwardOutput.keys_and_values`."""
        return False

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the embeddings [..., hidden] of `tokens`, as the first layer receives them."""
        raise NotImplementedError

    def logits(self, features: Tensor) -> Tensor:
        """Apply the output layer to the last hidden state in `features` [..., width].

        A vector of `features` may join the hidden states of several layers. Only its last
        `hidden_size` numbers are used.

        A head calls this to compute its draft logits. If the model soft-caps its logits, the cap is
        not applied here.
        """
        raise NotImplementedError

    def output_layer(self) -> OutputLayer:
        """Return the output layer's weights.

        Some targets read these from their files in `Target.output_layer`, and never call this.
        """
        raise NotImplementedError

    def kernel_names(self) -> list[str]:
        """Name the kernels and fast paths that are switched on, as an answer file records them."""
        return []


def tokens_for_states(state_bytes: int, token_bytes: int, hidden_state_bytes: int) -> int:
    """Return how many tokens take as much memory as one text's recurrent states.

    Each token counts as `token_bytes` in the cache, plus `hidden_state_bytes` for its last hidden
    state, which is kept too.
    """
    return math.ceil(state_bytes / (token_bytes + hidden_state_bytes))


def prefill_with_scored_chunks(batch: ForwardBatch, run_chunk: RunChunk) -> ForwardOutput:
    """Prefill a batch in chunks, for a model that computes its logits within each forward pass.

    Each chunk computes the logits of one token in each row. A row keeps the logits from the chunk
    that holds its last token.
    """
    last_columns = batch.tokens.new_tensor(batch.counts)[:, None] - 1
    chunks = []
    logits = None
    for columns, mask in batch.cache.chunks(batch.counts):
        scored_indices = last_columns.clamp(columns.start, columns.stop - 1) - columns.start
        chunk = run_chunk(batch.tokens[:, columns], mask, scored_indices)
        chunks.append(chunk)
        if logits is None:
            logits = chunk.logits
        else:
            reaches_chunk = last_columns[:, None] >= columns.start
            logits = chunk.logits.where(reaches_chunk, logits)
    assert logits is not None

    features = torch.cat([chunk.features for chunk in chunks], 1)
    keys_and_values = [
        chunk.keys_and_values for chunk in chunks if chunk.keys_and_values is not None
    ]
    if not keys_and_values:
        return ForwardOutput(features, logits)
    return ForwardOutput(features, logits, torch.cat(keys_and_values, 1))
