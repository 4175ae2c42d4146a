"""The boundary between the engine and a language model.

The engine knows a model only as a `Decoder`. It gives the decoder one `ForwardBatch` for each
forward pass, and gets one `ForwardOutput` back. The target and a draft model both implement this
interface. So does the stand-in target of a *replay*, which works out the rounds of an answer that
is already recorded.

A forward pass is one of three kinds:

- A *prefill* runs prompts, and adds all of their tokens to the cache.
- A *verification* runs a draft tree under its mask. The nodes go into scratch slots beyond each
  row's text, and `Cache.commit` later keeps only the accepted path.
- A *packed* pass runs training texts that lie end to end in one row, and uses no cache.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from eagle.core.pages import ModelPages
from eagle.core.picking import Picker
from eagle.core.step_downs import StepDown
from eagle.core.tree_mask import TreeMask
from eagle.errors import BadImage, EagleError
from eagle.text.prompt_images import Images, PromptImage
from eagle.text.token_prompt import TokenPrompt

# The most general shape of draft that a decoder can verify. "plain" means no drafts at all.
DraftSupport = Literal["tree", "chain", "plain"]
IMAGES_NEED_TUNED_PATH = (
    "the prompt holds an image, which needs the target's vision encoder and the tuned path; leave "
    "out --device-map, and see whether a warning at the start says why that path is off"
)


class Cache(Protocol):
    """A batch's KV cache. Each row is a committed text, followed by scratch slots."""

    def commit(self, path: Tensor | None, counts: Sequence[int]) -> None:
        """Append the scratch slots `path[row, :counts[row]]` to each row's committed text.

        `path` is [rows, path length]. A `path` of None stands for the slots 0, 1, 2 and so on.
        """

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Keep only these rows, in this order."""

    def join(self, other: Any) -> None:
        """Append the rows of another cache of the same model."""


class SavedPrefix(Protocol):
    """The cache of one text, kept so that a later prompt with the same start can reuse it."""

    def reusable(self, length: int) -> int:
        """Return how many of the first `length` tokens a new row can skip.

        A model with recurrent layers saves its state at only a few positions, so the result may be
        less than `length`.
        """


class ShareableCache(Cache, Protocol):
    """A cache whose rows can be saved, and used as the start of later rows."""

    def save(self, row: int) -> SavedPrefix:
        """Return the row's committed text. Later changes to the row do not affect the result."""

    def restore(self, row: int, saved: Any, length: int) -> None:
        """Fill an empty row with the first `saved.reusable(length)` tokens of a saved text."""


@dataclass(frozen=True, eq=False)
class EncodedInputs:
    """A request's source text or recording, as `Decoder.encode_inputs` has encoded it."""

    prompt: TokenPrompt
    """The request's prompt. The model may have added to it, as Whisper adds the language token."""
    states: Tensor
    """[1, length, width] The hidden states of the source text or recording."""
    made_by: Hashable
    """An id of the weights that computed `states`.

    A draft model that has those same weights reuses `states`.
    """


class EncodedImage(NamedTuple):
    """One image of a prompt, as `Decoder.encode_image` has encoded it."""

    image: PromptImage
    features: Any = None
    """The vision encoder's output. It is needed only by the pass that runs the image's tokens."""


@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """Everything that one forward pass reads. Give one of `counts`, `mask` and `packing`."""

    tokens: Tensor
    """[rows, tokens] The token ids to run."""
    cache: Any = None
    """The `Cache` that this decoder's `new_cache` made. A packed pass has none."""
    counts: Sequence[int] = ()
    """For a prefill, the number of tokens in each row. The rest of a row is padding."""
    mask: TreeMask | None = None
    """For a verification, each node's depth and the nodes that it attends to."""
    packing: Any = None
    """For a packed pass, the `eagle.nn.packing.Packing` that says where each text lies."""
    inputs: Sequence[EncodedInputs] = ()
    """Each row's encoded source text or recording, if any. Only a row's first pass carries it."""
    images: Sequence[Sequence[EncodedImage]] = ()
    """For a prefill, all the images of each row's text, including any that are already cached.

    A row's tokens must hold the whole of an image or none of it.
    """
    taps: Sequence[int] = ()
    """The layers whose input hidden states are returned in `ForwardOutput.features`."""
    wants_keys_and_values: bool = False
    """Whether to fill in `ForwardOutput.keys_and_values`."""
    wants_experts: bool = False
    """Whether to fill in `ForwardOutput.experts`."""


class ForwardOutput(NamedTuple):
    """Everything that one forward pass returns."""

    features: Tensor
    """[rows, tokens, width] The hidden states of each token of the pass.

    The last axis holds the inputs of the layers in `ForwardBatch.taps`, and then the last hidden
    state.
    """
    logits: Tensor
    """[rows, tokens, vocab] The logits after each token.

    A prefill returns only those after each row's last token, as [rows, 1, vocab].
    """
    keys_and_values: Tensor | None = None
    """[rows, tokens, width] The keys and values of two layers, if `wants_keys_and_values` is set.

    The last axis holds the keys and then the values of the last full-attention layer, followed by
    the keys and values of the last sliding-window layer.
    """
    experts: Tensor | None = None
    """[1] How many distinct experts a layer used, on average. A dense model returns None."""
    next_tokens: Tensor | None = None
    """[rows, nodes] The token after each node, if that is already known, as it is in a replay.

    The engine then follows these tokens in place of sampling, and `logits` is empty.
    """


class Decoder(Protocol):
    """A loaded language model."""

    supports: DraftSupport
    device: torch.device
    vocab_size: int
    shares_prefixes: bool = False
    """Whether `new_cache` returns a `ShareableCache`. Prefilling in chunks needs one too."""
    reads_images: bool = False
    """Whether `encode_image` works, and a prefill takes `ForwardBatch.images`."""
    needs_whole_batch: bool = False
    """Whether all of an engine's requests must start together, as one batch."""
    pages: ModelPages | None = None
    """The paged memory of this model's caches. It is None if the model uses transformers' cache."""
    token_bytes: int = 0
    """The cache memory that each token takes."""
    state_bytes: int = 0
    """The cache memory that each text takes regardless of its length, such as recurrent states."""
    state_tokens: int = 0
    """`state_bytes` converted into tokens of cache, because the engine counts memory in tokens."""
    step_downs: Iterable[StepDown] = ()
    """The fast paths that this decoder could not use, each with the reason."""
    weights_version: int = 0
    """This counts the updates of the weights. What was cached under another version is stale."""
    has_mixed_weights: bool = False
    """Whether an update was interrupted, which leaves some of the old weights beside new ones."""
    picker: Picker | None = None
    """A kernel that chooses tokens from this decoder's logits, if its back end has one."""

    def new_cache(self, rows: int, tokens: int = 0) -> Cache:
        """Return a cache with `rows` empty rows, and reserve memory for `tokens` tokens in all."""
        raise NotImplementedError

    def encode_inputs(self, prompt: TokenPrompt) -> EncodedInputs:
        """Encode a prompt's source text or recording, for `ForwardBatch.inputs`."""
        raise EagleError("this model reads only tokens, but the prompt came with other inputs")

    def encode_image(self, image: PromptImage) -> EncodedImage:
        """Run the vision encoder on one image of a prompt, for `ForwardBatch.images`."""
        raise BadImage(IMAGES_NEED_TUNED_PATH)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        """Run one forward pass."""
        raise NotImplementedError


def encoded_inputs_of(decoder: Decoder, prompt: TokenPrompt) -> list[EncodedInputs]:
    """Return a list of the prompt's encoded source text or recording, or [] if it has neither."""
    if prompt.inputs is None:
        return []
    return [decoder.encode_inputs(prompt)]


def prefill_text(
    decoder: Decoder,
    tokens: Tensor,
    inputs: Sequence[EncodedInputs] = (),
    taps: Sequence[int] = (),
    *,
    images: Images = (),
    wants_keys_and_values: bool = False,
) -> ForwardOutput:
    """Run the decoder over one whole text, `tokens` [length], with a new cache."""
    batch = ForwardBatch(
        tokens=tokens[None].to(decoder.device, non_blocking=True),
        cache=decoder.new_cache(1, len(tokens)),
        counts=[len(tokens)],
        inputs=inputs,
        images=[[decoder.encode_image(image) for image in images]],
        taps=taps,
        wants_keys_and_values=wants_keys_and_values,
    )
    return decoder.forward(batch)
