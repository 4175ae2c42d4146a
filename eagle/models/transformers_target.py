"""A causal language model that transformers' own modules run.

A *step down* is a fallback to slower code. `step_downs.add` records which optimization is off and
why, and logs a warning.

A back end may *pack* weights into the layout that its kernels read. It may then *fuse* the forward
pass of the packed model into one compiled program.
"""

from typing import Any

import torch
from torch import Tensor

from eagle.errors import Unsupported, on_out_of_memory, require
from eagle.models.causal_target import CausalTarget
from eagle.models.decoder import LoadedDecoder
from eagle.models.files import TargetFiles
from eagle.models.hf.architecture import describe_files, stated_rope
from eagle.models.hf.image_prefill import ImagePrefill
from eagle.models.hf.network import HfNetwork
from eagle.models.hf.packing import load_packed, load_with_quantized_layers
from eagle.models.hf.probe import probed_decoder
from eagle.models.hf.unsharded import unsharded
from eagle.models.hf.vision import takes_encoded_images
from eagle.models.placement import Placement
from eagle.models.refill import refill
from eagle.models.stored import LESS_MEMORY, PromptOptions
from eagle.models.tuned_decoder import TunedDecoder
from eagle.nn.memory_checkpoint import MemoryCheckpoint


class TransformersTarget(CausalTarget):
    """Any causal language model that transformers knows. `load` picks its fastest decoder."""

    is_probed = True  # Only a test of the loaded model shows whether it can verify trees or chains.
    is_tuned = True  # The model may run on a back end's optimized kernels and CUDA graphs.

    def __init__(self, files: TargetFiles, prompt_options: PromptOptions) -> None:
        super().__init__(files, describe_files(files), prompt_options)

    @property
    def rope_parameters(self) -> dict[str, Any]:
        rope = stated_rope(self.files)
        return rope if rope else super().rope_parameters

    def _load(self, placement: Placement) -> LoadedDecoder:
        with on_out_of_memory(LESS_MEMORY), unsharded():
            # Packing is a step towards fusing, so a model that cannot be fused stays unpacked.
            if placement.can_fuse:
                decoder = self._load_fused(placement)
            else:
                decoder = self._load_unpacked(placement)
            # The decoder also reports any fallback that was needed while the weights were read.
            decoder.step_downs.extend(self.files.step_downs)

            # Only a `TunedDecoder` can use the back end's optimized kernels.
            if isinstance(decoder, TunedDecoder):
                decoder.tune(placement)
                self._connect_images(decoder, placement)
            else:
                require(
                    placement.cache_flag == "auto",
                    f"{self.name} runs on transformers' cache, so --cache-dtype cannot change it",
                )
            return decoder

    def check_update(self, weights: MemoryCheckpoint, decoder: Any, dtype: torch.dtype) -> None:
        tensors = decoder.model.state_dict(keep_vars=True)
        require(
            not any(tensor.is_meta for tensor in tensors.values()),
            f"--device-map has offloaded layers of {self.name}, so they cannot be updated",
        )
        super().check_update(weights, decoder, dtype)

        # Unless the layers are packed, tied tensors lie in one place, which cannot hold two values.
        for name, shared_name in self._expected.tied_to.items():
            if name in tensors and tensors[name] is tensors.get(shared_name):
                stored_name = self._expected.stored_name(name, weights)
                require(
                    weights.are_tied(stored_name, shared_name)
                    or torch.equal(weights.borrow(name), weights.borrow(shared_name)),
                    f"{self.name} ties {name} to {shared_name}, but they differ in {weights.name}; "
                    "load the model again",
                )

    def _refill(self, weights: MemoryCheckpoint, decoder: Any) -> bool:
        expected = self._expected

        def new_tensor(name: str) -> Tensor | None:
            if name not in expected.shapes:
                return None
            return weights.borrow(expected.stored_name(name, weights))

        is_tuned = isinstance(decoder, TunedDecoder)
        hf = decoder.network.hf if is_tuned else decoder.hf
        like = torch.empty(0, device=hf.device, dtype=hf.model.dtype)
        has_moved = refill(hf.model, expected.blueprint, new_tensor, like)

        output_path = next(
            path for path, module in hf.model.named_modules() if module is hf.output_module
        )
        hf.follow_output_weight(new_tensor(f"{output_path}.weight"))
        if is_tuned:
            decoder.network.refresh()
        return has_moved

    def _connect_images(self, decoder: TunedDecoder, placement: Placement) -> None:
        """Let the decoder read images, if the model has a processor and an encoder for them."""
        network = decoder.network
        if (
            self.image_processor
            and isinstance(network, HfNetwork)
            and takes_encoded_images(network.model)
        ):
            image_prefill = ImagePrefill(
                decoder, network, self.image_processor, is_quantized=placement.is_quantized
            )
            decoder.use_images(image_prefill)

    def _load_unpacked(self, placement: Placement) -> LoadedDecoder:
        if self.files.is_read_here and not placement.device_map:
            model = load_with_quantized_layers(self.files, placement)
        else:
            model = self.load_hf_model(placement.device, placement.dtype, placement.device_map)
        return probed_decoder(model, self.context_length, self.name)

    def _load_packed(self, placement: Placement) -> LoadedDecoder:
        model = load_packed(self.files, placement)
        return probed_decoder(
            model, self.context_length, self.name, is_quantized=placement.is_quantized
        )

    def _load_fused(self, placement: Placement) -> LoadedDecoder:
        """Load the model with packed weights, and compile its forward pass into one program.

        If compiling is unsupported, the packed model runs uncompiled. If packing is unsupported
        too, the model is loaded unpacked. Either fallback logs a warning.
        """
        decoder = None
        try:
            decoder = self._load_packed(placement)
            if isinstance(decoder, TunedDecoder) and isinstance(decoder.network, HfNetwork):
                decoder.network.fuse(placement.backend)
            return decoder
        except Unsupported as error:
            require(not placement.is_quantized, f"{self.name} cannot be quantized, because {error}")
            cause = str(error)

        # The fallback runs outside the `except` block, because the error's traceback refers to any
        # packed weights. They must be freed before the unpacked weights load.
        if decoder is None:
            decoder = self._load_unpacked(placement)
            decoder.step_downs.add(without="packed layers", cause=cause)
        else:
            decoder.step_downs.add(without="fused layers", cause=cause)
        return decoder
