"""Prefill prompts that hold images, on a tuned decoder's cache.

A prompt is run in pieces, each of which is either text or a part of one image:

    User: <fake> | <image> <image> ... <image> | <fake> What is this? Assistant:
    text           image                         text

Text runs as it always does, through the compiled layers. An image runs through transformers'
modules, which put the encoder's output in the place of its placeholders. Both write to the same
cache, so the rounds that follow need to know nothing of images.

Each row is run by itself, and an image is always cut into the same pieces. So an image gets the
same bits in any batch.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.backends.logit_errors import fault_of
from eagle.core.target import Decoder, EncodedImage, ForwardBatch, ForwardOutput
from eagle.core.tree_mask import TreeMask
from eagle.errors import Unsupported, require
from eagle.models.hf.network import HfNetwork
from eagle.models.hf.vision import Vision, on_device_of, part_of
from eagle.nn.cache import BidirectionalAttention, CachedAttention, KVCache
from eagle.text.image_processor import ImageProcessor
from eagle.text.prompt_images import PromptImage

# The check of a new family puts the image between these two texts.
_CHECKED_TEXTS = ("Look at this picture: ", " What does it show?")


class ImagePrefill:
    """Encodes images for one decoder, and prefills the prompts that hold them."""

    def __init__(
        self, decoder: Decoder, network: HfNetwork, processor: ImageProcessor, *, is_quantized: bool
    ) -> None:
        # A strong reference would form a cycle, which keeps the weights in memory.
        self._decoder = weakref.proxy(decoder)
        self._network = network
        self._processor = processor
        self._is_quantized = is_quantized
        self._vision = Vision(network.model, network.attention_layers)

    def encode(self, image: PromptImage) -> EncodedImage:
        features = self._vision.encode(self._processor.tensors_of(image), image.source.name)
        if not self._vision.is_checked:
            self._check_against_transformers(EncodedImage(image, features))
            self._vision.is_checked = True
        return EncodedImage(image, features)

    def run(self, batch: ForwardBatch, key_value_layers: Sequence[int]) -> ForwardOutput:
        """Prefill `batch`. `key_value_layers` lists the layers whose keys and values are wanted."""
        outputs = []
        with batch.cache.rows_apart() as caches:
            for row, cache in enumerate(caches):
                tokens = batch.tokens[row : row + 1, : batch.counts[row]]
                row_batch = replace(batch, tokens=tokens, cache=cache, images=())
                pieces = list(self._run_row(row_batch, batch.images[row], key_value_layers))
                outputs.append(
                    _joined(pieces, lambda parts: torch.cat(parts, 1), pieces[-1].logits)
                )

        logits = torch.cat([output.logits for output in outputs])
        return _joined(outputs, _as_padded_rows, logits)

    def _run_row(
        self, batch: ForwardBatch, images: Sequence[EncodedImage], key_value_layers: Sequence[int]
    ) -> Iterator[ForwardOutput]:
        """Run a batch of one row, and yield the output of each piece.

        `images` are all of the row's images, also those that lie before or after these tokens.
        """
        cache: KVCache = batch.cache
        first = cache.host_lengths[0]
        end = first + batch.tokens.shape[1]

        def text_up_to(stop: int) -> Iterator[ForwardOutput]:
            tokens = batch.tokens[:, cache.host_lengths[0] - first : stop - first]
            count = tokens.shape[1]
            if count:
                yield self._decoder.forward(replace(batch, tokens=tokens, counts=[count]))

        shift = 0
        for encoded in images:
            image = encoded.image
            if image.start >= end:
                break
            cache.set_position_shift(shift)
            if image.stop > first:
                positions = self._vision.positions(image) + image.start + shift
                for piece in self._pieces_of(image, cache.chunk):
                    yield from text_up_to(image.start + piece.start)
                    yield self._run_piece(batch, encoded, piece, positions, key_value_layers)
                # Other questions about this image will start from here.
                cache.mark_branch()
            shift += self._vision.shift_after(image)

        cache.set_position_shift(shift)
        yield from text_up_to(end)

    def _pieces_of(self, image: PromptImage, chunk: int) -> list[slice]:
        """Divide an image's span into the pieces that run together, counted from its start."""
        length = len(image.tokens)
        if not self._vision.bidirectional_layers:
            return [slice(start, min(start + chunk, length)) for start in range(0, length, chunk)]

        # Each run of placeholders sees itself whole, so it is one piece. The rest is text.
        pieces = []
        start = 0
        for token, repeats in groupby(image.tokens):
            stop = start + len(list(repeats))
            if token == image.placeholder:
                pieces.append(slice(start, stop))
            start = stop
        return pieces

    def _run_piece(
        self,
        batch: ForwardBatch,
        encoded: EncodedImage,
        piece: slice,
        positions: Tensor,
        key_value_layers: Sequence[int],
    ) -> ForwardOutput:
        """Run and commit one piece of an image. `positions` are those of the image's whole span."""
        image = encoded.image
        cache: KVCache = batch.cache
        assert cache.host_lengths == [image.start + piece.start], "A text was cut inside an image."
        ids = image.tokens[piece]
        earlier_placeholders = image.tokens[: piece.start].count(image.placeholder)
        placeholders = slice(
            earlier_placeholders, earlier_placeholders + ids.count(image.placeholder)
        )
        features = part_of(encoded.features, placeholders)

        mask = TreeMask.causal(1, len(ids), cache.device)
        attention: CachedAttention
        if self._vision.bidirectional_layers:
            attention = BidirectionalAttention(cache, mask, self._vision.bidirectional_layers)
        else:
            attention = cache.attention(mask)

        with self._vision.recording_taps(features, batch.taps) as layer_inputs:
            output = self._network.run_modules(
                batch.tokens.new_tensor([ids]),
                attention,
                batch.taps,
                scored=batch.tokens.new_tensor([[len(ids) - 1]]),
                key_value_layers=key_value_layers,
                position_ids=positions[..., piece].to(cache.device),
                mm_encoder_outputs={"image": features},
            )
        cache.commit(path=None, counts=[len(ids)])

        states = output.features
        if layer_inputs:
            last_state = states[..., -self._network.hidden_size :]
            states = torch.cat([*(layer_inputs[tap] for tap in batch.taps), last_state], -1)
        assert output.logits is not None
        return ForwardOutput(states, output.logits, output.keys_and_values)

    def _check_against_transformers(self, encoded: EncodedImage) -> None:
        """Refuse a family whose logits after an image differ from those of its own `forward`.

        Such a family does more with an image than `vision.py` knows of.
        """
        source = encoded.image.source
        inputs = self._processor.process([source], _CHECKED_TEXTS)
        model = self._vision.model
        expected = model(**on_device_of(model, inputs), use_cache=False).logits[0, -1:]

        prompt = self._processor.prompt(inputs["input_ids"][0].tolist(), [source])
        batch = ForwardBatch(
            tokens=torch.tensor([prompt.tokens], device=self._decoder.device),
            cache=self._decoder.new_cache(1),
            counts=[len(prompt)],
            images=[[EncodedImage(prompt.images[0], encoded.features)]],
        )
        logits = self.run(batch, key_value_layers=()).logits[0]
        fault = fault_of(logits, expected, model.dtype, is_quantized=self._is_quantized)
        require(
            not fault,
            f"images are not supported for the model type {model.config.model_type}: after an "
            f"image, {fault}",
            Unsupported,
        )


def _joined(
    outputs: Sequence[ForwardOutput], join: Callable[[list[Tensor]], Tensor], logits: Tensor
) -> ForwardOutput:
    """Join the features of `outputs` with `join`, and likewise any keys and values."""
    features = join([output.features for output in outputs])
    parts = [output.keys_and_values for output in outputs if output.keys_and_values is not None]
    return ForwardOutput(features, logits, join(parts) if parts else None)


def _as_padded_rows(rows: list[Tensor]) -> Tensor:
    """Stack tensors [1, tokens, width] of different lengths into one [rows, tokens, width]."""
    return pad_sequence([row[0] for row in rows], batch_first=True)
