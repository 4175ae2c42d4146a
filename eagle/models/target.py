"""The interface of a target. `opening.py` chooses which kind a model's folder holds."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from eagle.errors import EagleError
from eagle.models.decoder import LoadedDecoder, OutputLayer
from eagle.models.description import Description, head_architecture
from eagle.models.placement import Placement
from eagle.nn.architecture import Architecture
from eagle.nn.checkpoint import Checkpoint
from eagle.nn.memory_checkpoint import MemoryCheckpoint
from eagle.text.chat import Chat
from eagle.text.image_processor import ImageProcessor
from eagle.text.token_prompt import TokenPrompt
from eagle.text.turns import turn_end_ids

# A `GetDecoder` returns the target's decoder, and loads the model first if necessary. It is passed
# to the methods that return weights, such as `embeddings`. A target does not call it if it can read
# those weights straight from its files.
GetDecoder = Callable[[], LoadedDecoder]


class Target(ABC):
    """A language model that has been opened. Opening checks what it can, but loads no weights."""

    implementation: ClassVar[Literal["fast", "transformers"]] = "transformers"
    """Whose layers run the model: this package's ("fast") or transformers'. See `--backend`.

    An answer file records this value as its `backend`.
    """
    is_probed: ClassVar[bool] = False
    """Whether the model must be loaded and tested to learn if it can verify trees or chains."""
    is_tuned: ClassVar[bool] = False
    """Whether the model can run on a back end's optimized kernels, quantization and CUDA graphs.

    "Tuned" means tuned for speed, and has nothing to do with fine-tuning.
    """
    needs_inputs: ClassVar[bool] = False
    """Whether a prompt needs `Inputs` besides its token ids, such as an encoder's input."""
    reads_speech = False
    """Whether the model's input is audio, as Whisper's is."""
    speech: Mapping[str, str | None] = {}
    """An encoder-decoder model's `--task` and `--language`."""

    def __init__(self, name: str, description: Description | Architecture) -> None:
        """Describe the model called `name`. Only a Llama-style model has an `Architecture`."""
        self.name = name
        self.description = description
        self.vocab_size = description.vocab_size
        self.hidden_size = description.hidden_size
        # A head for this target takes its sizes from `shape`.
        if isinstance(description, Architecture):
            self.shape = description
        else:
            self.shape = head_architecture(description, name)

    @property
    def context_length(self) -> int:
        """The most tokens that a text may have. YaRN may stretch this beyond the config's limit."""
        return self.shape.rope.positions

    @property
    def uses_own_layers(self) -> bool:
        """Whether this package's Llama layers run the model, and not transformers' code."""
        return self.implementation == "fast"

    @property
    def image_processor(self) -> ImageProcessor | None:
        """The processor of a vision-language model. It is None for a model that reads no images."""
        return None

    @property
    def image_options(self) -> dict[str, str]:
        """The options that change what the target sees of an image, as a run records them."""
        if self.image_processor is None:
            return {}
        return {"processor_kwargs": json.dumps(self.image_processor.options, sort_keys=True)}

    @property
    def is_adapter(self) -> bool:
        """Whether the model is a LoRA adapter, which is merged into its base as it loads."""
        return False

    @abstractmethod
    def load(self, placement: Placement) -> LoadedDecoder:
        """Read the weights, and return the fastest decoder that gives the model's own logits."""

    @abstractmethod
    def load_hf_model(
        self, device: torch.device, dtype: torch.dtype, device_map: str | None = None
    ) -> Any:
        """Return the model as transformers runs it, with nothing of this package inside."""

    @property
    @abstractmethod
    def folder(self) -> Path:
        """The folder that the target's name stands for."""

    @property
    @abstractmethod
    def weights_folder(self) -> Path | None:
        """The folder of the weights, which for an adapter is its base's. None means no files."""

    @property
    @abstractmethod
    def has_tokenizer(self) -> bool:
        """Whether `chat` exists. A model without a tokenizer takes only token ids."""

    @property
    @abstractmethod
    def chat(self) -> Chat:
        """The model's tokenizer and chat template."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A quick hash of the weights, which a head records. It is empty if they have no files."""

    @property
    def ancestors(self) -> frozenset[str]:
        """The fingerprints of these weights, of those first loaded, and of their folder's.

        A head that was made for any of those suits this target too.
        """
        return frozenset([self.fingerprint])

    @property
    def is_in_training(self) -> bool:
        """Whether the weights came from memory, and so are expected to change."""
        return False

    @property
    def updated_mtp_tensors(self) -> Checkpoint | None:
        """The tensors of an MTP head that an update has brought, in place of the stored ones."""
        return None

    def check_update(
        self, weights: MemoryCheckpoint, decoder: LoadedDecoder, dtype: torch.dtype
    ) -> None:
        """Refuse `weights` unless they can replace the weights that `decoder` runs in `dtype`."""
        raise EagleError(f"the weights of {self.name} cannot be updated; only a causal model's can")

    def write_update(self, weights: MemoryCheckpoint, decoder: LoadedDecoder) -> bool:
        """Write checked `weights` into `decoder`. Return whether any moved to new memory."""
        raise NotImplementedError

    @property
    @abstractmethod
    def identity(self) -> dict[str, str]:
        """Hashes of everything that determines the target's output. A resumed run checks them."""

    @property
    @abstractmethod
    def generation_config(self) -> Mapping[str, Any]:
        """The settings that the checkpoint gives to transformers' `generate`."""

    @property
    @abstractmethod
    def eos_token_ids(self) -> frozenset[int]:
        """The tokens at which transformers' `generate` stops."""

    @cached_property
    def turn_end_ids(self) -> frozenset[int]:
        """The tokens that end an answer in the chat template, but are not in `eos_token_ids`."""
        if not self.has_tokenizer:
            return frozenset()
        ends = turn_end_ids(self.chat.template, self.eos_token_ids)
        return frozenset(token for token in ends if token < self.vocab_size)

    @property
    @abstractmethod
    def stored_dtype(self) -> torch.dtype:
        """The floating-point type in which the model was saved."""

    @property
    def rope_parameters(self) -> dict[str, Any]:
        """The target's own RoPE parameters.

        `shape.rope` is the closest RoPE that a head supports. A subclass overrides this property if
        its model's RoPE may differ from that.
        """
        return self.shape.rope.parameters

    def embeddings(self, get_decoder: GetDecoder) -> Tensor:
        """Return the embeddings [vocab, hidden] on the CPU, as the first layer receives them."""
        return get_decoder().embed(torch.arange(self.vocab_size)).cpu()

    def output_layer(self, get_decoder: GetDecoder) -> OutputLayer:
        """Return the output layer's weights as ordinary tensors, not in a kernel's layout."""
        return get_decoder().output_layer()

    def output_rows(self, ids: Tensor | None, get_decoder: GetDecoder) -> Tensor:
        """Return the output layer's weight on the CPU, with only the rows of `ids` if given."""
        weight = self.output_layer(get_decoder).weight.cpu()
        return weight if ids is None else weight[ids]

    def layer_weight(self, layer: int, module: str) -> Tensor:
        """Read the weight of one module of a layer, such as "mlp.up_proj".

        Only a target that `uses_own_layers` has such modules.
        """
        raise EagleError(f"the layers of {self.name} are not Llama layers")

    def prompt_from_ids(self, ids: Sequence[int]) -> TokenPrompt:
        """Return the prompt for the token ids of a text that a caller has tokenized."""
        return TokenPrompt(list(ids))

    def prompt_as_decoded(self, prompt: TokenPrompt, stored_ids: list[int] | None) -> TokenPrompt:
        """Return `prompt` with the tokens from which a stored answer was really decoded.

        `stored_ids` are the prompt's tokens as `eagle distill` recorded them, if it did. For most
        targets, `prompt` already holds those tokens. `Seq2SeqTarget` overrides this method, because
        a Whisper prompt has a placeholder where decoding put the detected language.
        """
        return prompt

    def chat_of_earlier_formats(self) -> Chat:
        """Return a chat that tokenizes as the training runs of checkpoint formats 1 and 2 did.

        Those runs did not escape text such as `<|im_end|>` in a message, so it became a special
        token.
        """
        return self.chat.without_escapes

    def short_prompt(self, prompt: TokenPrompt, tokens: int) -> TokenPrompt:
        """Return a prompt of at most `tokens` tokens, for work whose text does not matter."""
        return TokenPrompt(prompt.tokens[-tokens:])  # Any placeholders are then ordinary tokens.
