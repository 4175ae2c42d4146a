"""An encoder-decoder model on disk."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

from eagle.errors import EagleError, first_line, on_out_of_memory, require, some_of
from eagle.models.files import TargetFiles
from eagle.models.hf.loading import refuse_unused
from eagle.models.hf.seq2seq.decoder import Seq2SeqDecoder
from eagle.models.hf.seq2seq.families import FAMILIES, Family
from eagle.models.hf.seq2seq.prompts import SourceChat, SpeechChat
from eagle.models.stored import StoredTarget, Templates
from eagle.nn.architecture import Architecture, parse_architecture
from eagle.nn.weights import Placement, check_shapes, load_frozen, stored_shapes
from eagle.text.token_prompt import TokenPrompt

_RELATIVE_LIMIT = 4096  # The most tokens of a source or an answer, where a model sets no limit.
_BIAS = "final_logits_bias"  # Most of BART's checkpoints leave it out, because it is zero.


class Seq2SeqTarget(StoredTarget):
    needs_inputs = True

    def __init__(
        self, files: TargetFiles, templates: Templates, task: str | None, language: str | None
    ) -> None:
        kind, name = files.config.get("model_type"), files.name
        require(
            kind in FAMILIES,
            f"{name} has an encoder and a decoder; of those, only {some_of(FAMILIES)} can be run",
        )
        self._family = family = FAMILIES[str(kind)]
        self.reads_speech, self.speech = family.reads_speech, {"task": task, "language": language}
        require(
            not (self.reads_speech and templates.given),
            f"{name} reads speech, and takes no template",
        )
        model = _empty_model(files, family)
        self._settings = _settings(files)
        super().__init__(files, _describe(model.config, family, name), templates)
        self._names = self._stored_names(model)
        expected = {name: shape for name, shape in stored_shapes(model).items() if name != _BIAS}
        found = {own: self.files.checkpoint.shapes[stored] for own, stored in self._names.items()}
        check_shapes(expected, {own: found[own] for own in found.keys() & expected.keys()}, name)
        self.files.checkpoint.require_floating(self._names.values())
        prefix, used = f"{model.base_model_prefix}.", {*self._names.values(), *model.state_dict()}
        unused = (n for n in self.files.checkpoint.shapes if not used & {n, prefix + n})
        refuse_unused(files, unused, model)
        if files.lora:
            files.lora.check_fit(model.state_dict())

    @cached_property
    def chat(self) -> SourceChat:
        folder = self.files.tokenizer_folder or self.folder
        if self.reads_speech:
            return SpeechChat(folder, self.name, self._settings, **self.speech)
        limit = self.shape.rope.positions
        return SourceChat(folder, self.name, self._templates.given, self._settings, limit)

    @cached_property
    def encoder_digest(self) -> str:
        """Hash the encoder's weights. Two models with one digest can share its output."""
        digest = hashlib.sha256()
        for own in sorted(name for name in self._names if "encoder" in name.split(".")[:2]):
            digest.update(self._read(own).float().numpy().data)
        return digest.hexdigest()

    def prompt_from_ids(self, ids: Sequence[int]) -> TokenPrompt:
        return self.chat.from_ids(ids)

    def short_prompt(self, prompt: TokenPrompt, tokens: int) -> TokenPrompt:
        return prompt if prompt.inputs else self.chat.blank_prompt()

    @property
    def generation_config(self) -> dict[str, Any]:
        return vars(self._settings)

    def load(self, placement: Placement) -> Seq2SeqDecoder:  # type: ignore[override]
        """The weights are read one at a time, and each linear layer is packed as it comes."""
        require(not placement.device_map, f"{self.name} has an encoder, and takes no --device-map")
        model = _empty_model(self.files, self._family)
        output_name = next(
            n for n, m in model.named_modules() if m is model.get_output_embeddings()
        )
        encoder, decoder = model.get_encoder(), model.get_decoder()
        base = getattr(model, "model", model)
        if hasattr(base, "shared"):  # One table then stands for all three of its names.
            if encoder.embed_tokens.weight is decoder.embed_tokens.weight:
                encoder.embed_tokens = decoder.embed_tokens
            base.shared = decoder.embed_tokens
        # T5's activations overflow float16 in these layers, so transformers leaves them wide.
        kept = model._keep_in_fp32_modules or () if placement.dtype == torch.float16 else ()
        wide = [path for path, _ in model.named_modules() if path.rpartition(".")[2] in kept]
        with on_out_of_memory("use --dtype bfloat16 or a smaller target"):
            load_frozen(model, self._read, placement, keep_int8=[output_name], keep_float32=wide)
        model.generation_config = self._settings
        return Seq2SeqDecoder(
            model,
            self._family.parts(model),
            self.chat.encoder_inputs,
            read_output_weight=lambda: self._read(f"{output_name}.weight"),
            positions=self.shape.rope.positions,
            encoder_digest=f"{self.encoder_digest} {placement.dtype}",
        )

    def load_hf_model(
        self, device: torch.device, dtype: torch.dtype, device_map: str | None = None
    ) -> Any:
        raise EagleError(
            "the peers run causal models only; leave them out, or run benchmarks/encoder_decoder.py"
        )

    def _stored_names(self, model: Any) -> dict[str, str]:
        """Map each tensor to its name in the files. Of tied tensors, only one need be stored."""
        tensors, prefix = model.state_dict(keep_vars=True), f"{model.base_model_prefix}."
        names = {}
        for own, tensor in tensors.items():
            tied = [own, *(name for name, other in tensors.items() if other is tensor)]
            spellings = (each for name in tied for each in (name, name.removeprefix(prefix)))
            if stored := next((n for n in spellings if n in self.files.checkpoint.shapes), None):
                names[own] = stored
        return names

    def _read(self, name: str) -> Tensor:
        if name == _BIAS and name not in self._names:
            return torch.zeros(1, self.shape.vocab_size)
        weight, lora = self.files.checkpoint.read(self._names[name]), self.files.lora
        return lora.merged(name, weight) if lora else weight


def _empty_model(files: TargetFiles, family: Family) -> Any:
    auto = "AutoModelForSpeechSeq2Seq" if family.reads_speech else "AutoModelForSeq2SeqLM"
    try:
        with torch.device("meta"):
            config = files.transformers_config()
            return getattr(transformers, auto).from_config(config).eval()
    except Exception as error:  # transformers' validators have no narrower common base class.
        raise EagleError(f"{files.name}: {first_line(error)}") from None


def _settings(files: TargetFiles) -> Any:
    """An older model keeps these settings in its config.json."""
    if not (fields := files.generation_config):
        known = vars(transformers.GenerationConfig())
        fields = {key: value for key, value in files.config.items() if key in known}
    older = ("decoder_start_token_id", "eos_token_id", "forced_decoder_ids")
    settings = SimpleNamespace()
    vars(settings).update({key: files.config.get(key) for key in older})
    vars(settings).update({key: value for key, value in fields.items() if value is not None})
    require(
        type(settings.decoder_start_token_id) is int,
        f"{files.name} has no decoder_start_token_id",
    )
    return settings


def _describe(config: Any, family: Family, name: str) -> Architecture:
    """Return the Llama-style sizes from which a head for the decoder is made."""
    hidden = config.d_model
    heads = range(getattr(config, family.heads), 0, -1)
    fields = {
        "model_type": "llama",
        "vocab_size": config.vocab_size,
        "hidden_size": hidden,
        "intermediate_size": getattr(config, family.intermediate_size),
        "num_hidden_layers": getattr(config, family.layers),
        "num_attention_heads": next((n for n in heads if hidden % (2 * n) == 0), 1),
        "max_position_embeddings": getattr(config, family.positions or "", _RELATIVE_LIMIT),
    }
    return parse_architecture(fields, name)
