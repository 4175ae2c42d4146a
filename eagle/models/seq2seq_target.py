"""An encoder-decoder model on disk."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from eagle.errors import EagleError, on_out_of_memory, require, some_of
from eagle.models.files import TargetFiles
from eagle.models.frozen import load_frozen
from eagle.models.hf.loading import refuse_unused
from eagle.models.hf.seq2seq import loading, stored_data
from eagle.models.hf.seq2seq.decoder import Seq2SeqDecoder
from eagle.models.hf.seq2seq.families import FAMILIES
from eagle.models.hf.seq2seq.prompts import SourceChat, SpeechChat
from eagle.models.placement import Placement
from eagle.models.stored import PromptOptions, StoredTarget
from eagle.nn.weights import check_shapes, stored_shapes
from eagle.text.chat import Chat
from eagle.text.token_prompt import TokenPrompt

_LOGITS_BIAS = "final_logits_bias"  # Most of BART's checkpoints leave this out, because it is zero.


class Seq2SeqTarget(StoredTarget):
    """A T5, BART or Whisper model. Heads and trees concern only its decoder."""

    needs_inputs = True  # Every prompt must carry a text or a recording for the encoder.

    def __init__(
        self,
        files: TargetFiles,
        prompt_options: PromptOptions,
        task: str | None,
        language: str | None,
    ) -> None:
        """Check the files. `task` and `language` are Whisper's `--task` and `--language`."""
        model_type = files.config.get("model_type")
        require(
            model_type in FAMILIES,
            f"{files.name} has an encoder and a decoder; of those, only {some_of(FAMILIES)} "
            "can be run",
        )
        self._family = FAMILIES[str(model_type)]
        self.reads_speech = self._family.reads_speech
        self.speech = {"task": task, "language": language}
        require(
            not (self.reads_speech and prompt_options.override),
            f"{files.name} reads speech, and takes no template",
        )

        model = loading.empty_seq2seq_model(files, self._family)
        self._settings = loading.generation_settings(files)
        super().__init__(
            files, loading.describe_decoder(model.config, self._family), prompt_options
        )
        self._stored_names = loading.stored_names(model, files.checkpoint.shapes)
        self._check_tensors(model)

    def _check_tensors(self, model: Any) -> None:
        """Raise an error unless the checkpoint has exactly the tensors that `model` needs."""
        checkpoint = self.files.checkpoint
        expected = stored_shapes(model)
        expected.pop(_LOGITS_BIAS, None)
        stored = {
            name: checkpoint.shapes[stored_name]
            for name, stored_name in self._stored_names.items()
            if name in expected
        }
        check_shapes(expected, stored, self.name)
        checkpoint.require_floating(self._stored_names.values())

        used = {*self._stored_names.values(), *model.state_dict()}
        prefix = f"{model.base_model_prefix}."
        unused = [
            name for name in checkpoint.shapes if name not in used and prefix + name not in used
        ]
        refuse_unused(self.files, unused, model)
        if self.files.lora:
            self.files.lora.check_fit(model.state_dict())

    @cached_property
    def chat(self) -> SourceChat:
        if self.reads_speech:
            return SpeechChat(self._chat_folder, self.name, self._settings, **self.speech)
        template = self._prompt_options.override
        return SourceChat(
            self._chat_folder, self.name, template, self._settings, self.context_length
        )

    @property
    def generation_config(self) -> dict[str, Any]:
        return vars(self._settings)

    @cached_property
    def encoder_digest(self) -> str:
        """A hash of the encoder's weights. Models with equal hashes can share its output."""
        # A name starts with "encoder." in T5, and with "model.encoder." in the other families.
        encoder_names = [name for name in self._stored_names if "encoder" in name.split(".")[:2]]
        digest = hashlib.sha256()
        for name in sorted(encoder_names):
            digest.update(self._read(name).float().numpy().data)
        return digest.hexdigest()

    def prompt_from_ids(self, ids: Sequence[int]) -> TokenPrompt:
        return self.chat.from_ids(ids)

    def prompt_as_decoded(self, prompt: TokenPrompt, stored_ids: list[int] | None) -> TokenPrompt:
        return stored_data.prompt_as_decoded(prompt, stored_ids)

    def chat_of_earlier_formats(self) -> Chat:
        return stored_data.with_audio_of_format_2(super().chat_of_earlier_formats())

    def short_prompt(self, prompt: TokenPrompt, tokens: int) -> TokenPrompt:
        return prompt if prompt.inputs else self.chat.blank_prompt()

    def load(self, placement: Placement) -> Seq2SeqDecoder:
        require(not placement.device_map, f"{self.name} has an encoder, and takes no --device-map")
        model = loading.empty_seq2seq_model(self.files, self._family)
        output_layer = model.get_output_embeddings()
        output_path = next(path for path, module in model.named_modules() if module is output_layer)
        loading.share_embedding_modules(model)

        with on_out_of_memory("use --dtype bfloat16 or a smaller target"):
            load_frozen(
                model,
                self._read,
                placement,
                keep_int8=[output_path],  # Under int4 quantization, the output layer stays int8.
                keep_float32=loading.float32_paths(model, placement.dtype),
            )
        model.generation_config = self._settings
        return Seq2SeqDecoder(
            model,
            self._family.parts(model),
            name=self.name,
            read_source=self.chat.encoder_inputs,
            read_output_weight=lambda: self._read(f"{output_path}.weight"),
            max_positions=self.context_length,
            encoder_digest=f"{self.encoder_digest} {placement.dtype}",
        )

    def load_hf_model(
        self, device: torch.device, dtype: torch.dtype, device_map: str | None = None
    ) -> Any:
        raise EagleError(
            "the peers run causal models only; leave them out, or run benchmarks/encoder_decoder.py"
        )

    def _read(self, name: str) -> Tensor:
        """Read the tensor that the model calls `name`, with any adapter merged into it."""
        if name == _LOGITS_BIAS and name not in self._stored_names:
            return torch.zeros(1, self.vocab_size)
        weight = self.files.checkpoint.read(self._stored_names[name])
        if self.files.lora is None:
            return weight
        return self.files.lora.merged(name, weight)
