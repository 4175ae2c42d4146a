"""Write the config and the tokenizer that a GGUF file's header describes.

transformers converts the header, but leaves out some settings without a warning. Llama 3.1 would
lose its RoPE scaling, for example, and so be another model than the one that was converted. Those
settings are put back here.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor

from eagle.errors import EagleError, first_line, require
from eagle.models.hf.loading import quietly
from eagle.nn.quantized.gguf_file import GgufFile

ROPE_DIVISORS = "rope_freqs.weight"  # llama.cpp divides each of RoPE's frequencies by one of these.
_LAYERS_OF_GEMMA3_27B = 62


def save_config_and_tokenizer(file: GgufFile, folder: Path) -> None:
    path = file.path
    try:
        # transformers would also read any other model's tokenizer files that lie beside this file.
        # So it is shown a folder that holds nothing but a link to the file.
        with TemporaryDirectory() as alone, quietly():
            Path(alone, path.name).symlink_to(path.resolve())
            source: dict[str, Any] = {"gguf_file": path.name, "trust_remote_code": False}
            config = transformers.AutoConfig.from_pretrained(alone, **source)
            tokenizer = transformers.AutoTokenizer.from_pretrained(alone, **source)
    except Exception as error:  # Its converters raise whichever error a missing key leads to.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise EagleError(f"transformers cannot read the header of {path} ({cause})") from None

    _restore_settings(config, file)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    generation_config = transformers.GenerationConfig(eos_token_id=_end_tokens(file))
    generation_config.save_pretrained(folder)


def _end_tokens(file: GgufFile) -> list[int] | None:
    """Return the tokens that end a text, a turn or a message, at all of which llama.cpp stops."""
    keys = [f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom")]
    return sorted({file.metadata[key] for key in keys if key in file.metadata}) or None


def _restore_settings(config: Any, file: GgufFile) -> None:
    names = file.shapes
    config.vocab_size = names["token_embd.weight"][0]
    head_dim = file.setting("attention.key_length")
    if head_dim:
        config.head_dim = head_dim

    rope = config.rope_parameters
    if file.architecture == "llama":
        config.attention_bias = "blk.0.attn_q.bias" in names
        config.mlp_bias = "blk.0.ffn_up.bias" in names
    elif file.architecture == "qwen3moe":
        config.moe_intermediate_size = file.setting("expert_feed_forward_length")
    elif file.architecture == "gemma3":
        rope = rope["full_attention"]  # The layers with a sliding window have no RoPE scaling.
        # No GGUF file states this number. llama.cpp also tells the one exception by its depth.
        is_27b = config.num_hidden_layers == _LAYERS_OF_GEMMA3_27B
        head_share = config.hidden_size // config.num_attention_heads
        config.query_pre_attn_scalar = head_share if is_27b else config.head_dim

    rope.update(_stated_scaling(file))
    if ROPE_DIVISORS in names:
        divisors = file.read(ROPE_DIVISORS)
        rope.update(_llama3_scaling(divisors, rope["rope_theta"], file))


def _stated_scaling(file: GgufFile) -> dict[str, Any]:
    kind = file.setting("rope.scaling.type")
    if kind in (None, "none"):
        return {}
    require(
        kind in ("linear", "yarn"),
        f"{file.path} has the RoPE scaling {kind!r}, which cannot be read from GGUF",
    )
    scaling = {
        "rope_type": kind,
        "factor": file.setting("rope.scaling.factor"),
        "original_max_position_embeddings": file.setting("rope.scaling.original_context_length"),
        "attention_factor": file.setting("rope.scaling.yarn_attn_factor"),
        "beta_fast": file.setting("rope.scaling.yarn_beta_fast"),
        "beta_slow": file.setting("rope.scaling.yarn_beta_slow"),
        "truncate": file.setting("rope.scaling.yarn_truncate"),
    }
    return {key: value for key, value in scaling.items() if value is not None}


def _llama3_scaling(divisors: Tensor, theta: float, file: GgufFile) -> dict[str, Any]:
    """Return the settings that give these `divisors`. Llama 3's models differ only in `factor`."""
    scaling = {
        "rope_type": "llama3",
        "factor": float(divisors.max()),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    require(
        torch.allclose(
            _llama3_divisors(scaling, theta, len(divisors)), divisors.float(), rtol=1e-4
        ),
        f"{file.path} scales RoPE in a way that is not Llama 3's, which cannot be read",
    )
    return scaling


def _llama3_divisors(scaling: dict[str, Any], theta: float, count: int) -> Tensor:
    """Return what transformers divides each of `count` frequencies by, under `scaling`."""
    config = transformers.LlamaConfig(
        head_dim=2 * count,
        max_position_embeddings=2 * scaling["original_max_position_embeddings"],
        rope_parameters=scaling | {"rope_theta": theta},
    )
    scaled, _ = transformers.ROPE_INIT_FUNCTIONS["llama3"](config)
    unscaled = theta ** -(torch.arange(count) / count)
    return unscaled / scaled
