"""Tiny vision-language models of each family, with its real processor and chat template."""

import json
from functools import cached_property
from importlib.resources import files

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from eagle.text.image_processor import _load_for_images
from tests import support

VOCAB = 320
TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_VIT = {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2}
QWEN_VIT |= {"out_hidden_size": 48}
QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "merge_size": 2}
QWEN_PIXELS |= {"size": {"shortest_edge": 1024, "longest_edge": 500_000}}
GEMMA_LAYERS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 7}
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


def _mrope(sections, **more):
    return {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **more}


# `text` and `vision` shrink any config of the family. `own` is used only without a real config.
IDEFICS3 = {
    "template": "smolvlm",
    "tokens": {"image_token": "<image>"},
    "other_tokens": ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILES],
    "text": {"model_type": "llama"},
    "vision": VIT | {"image_size": 32, "patch_size": 8},
    "top": {"scale_factor": 2, "pad_token_id": 0},
    "pixels": {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 64},
        "max_image_size": {"longest_edge": 32},
    },
    "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
}
LLAVA = {
    "template": "llava_next",
    "adds_bos": True,  # The tokenizer does, and the template writes none.
    "tokens": {"image_token": "<image>"},
    "text": {"model_type": "llama"},
    "vision": VIT | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8},
    "pixels": {"image_processor_type": "CLIPImageProcessor", "size": 32, "crop_size": 32},
    "processor": {
        "processor_class": "LlavaProcessor",
        "patch_size": 8,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    },
}
GEMMA3 = {
    "template": "gemma3",
    "adds_bos": True,  # The template writes one too.
    "tokens": {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
    "other_tokens": ["<start_of_turn>", "<end_of_turn>"],
    "text": GEMMA_LAYERS | {"head_dim": 16},
    "vision": VIT | {"image_size": 48, "patch_size": 8},
    "top": {"mm_tokens_per_image": 9},
    "pixels": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}},
    "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 9},
}
GEMMA4 = {
    "template": "gemma4",
    "real": "google--gemma-4-26B-A4B",
    "tokens": {
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "image_token": "<|image|>",
        "video_token": "<|video|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
    "other_tokens": ["<|turn>", "<turn|>"],
    "text": GEMMA_LAYERS | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "own": {
        "head_dim": 16,
        "global_head_dim": 16,
        "use_bidirectional_attention": "vision",
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCAB,
        "num_kv_shared_layers": 2,
    },
    "vision": VIT | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128},
    "pixels": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70},
    "processor": {"processor_class": "Gemma4Processor"},
}
FAMILIES = {
    "idefics3": IDEFICS3,
    "llava": LLAVA,
    "qwen2_5_vl": {
        "template": "qwen2_5_vl",
        "tokens": QWEN_TOKENS,
        "own": {"rope_parameters": _mrope([2, 2, 2])},
        "vision": QWEN_VIT | {"fullatt_block_indexes": [1]},
        "pixels": QWEN_PIXELS | {"patch_size": 14},
        "processor": {"processor_class": "Qwen2_5_VLProcessor"},
    },
    "qwen3_vl": {
        "template": "qwen3_vl",
        "real": "Qwen--Qwen3-VL-2B-Instruct",
        "tokens": QWEN_TOKENS,
        "own": {"head_dim": 16, "rope_parameters": _mrope([4, 2, 2])},
        "vision": QWEN_VIT | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
        "pixels": QWEN_PIXELS | {"patch_size": 16},
        "processor": {"processor_class": "Qwen3VLProcessor"},
    },
    "qwen3_5": {
        "template": "qwen3_5_think",
        "real": "Qwen--Qwen3.5-27B",
        "tokens": QWEN_TOKENS,
        "text": {
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
        },
        "own": {"head_dim": 32, "rope_parameters": _mrope([4, 2, 2], partial_rotary_factor=0.5)},
        "vision": QWEN_VIT | {"num_position_embeddings": 16},
        "pixels": QWEN_PIXELS | {"patch_size": 16},
        "processor": {"processor_class": "Qwen3VLProcessor"},
    },
    "gemma3": GEMMA3,
    "gemma4": GEMMA4,
}
# These vary a family, or belong to one for which the package has no code and no entry.
VARIANTS = {
    # The placeholder is the last token, and lies beyond the embedding table.
    "gemma3-outside": GEMMA3 | {"type": "gemma3", "cuts_vocabulary": True},
    "gemma4-causal": GEMMA4
    | {"type": "gemma4", "own": GEMMA4["own"] | {"use_bidirectional_attention": None}},
    "vipllava": LLAVA | {"top": {"vision_feature_layers": [-1, -2]}},
}
REAL_CONFIGS = [f"{name}-real" for name, family in FAMILIES.items() if "real" in family]


def picture(seed, size=(100, 70)):
    """Return a seeded image of coloured blocks."""
    blocks = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def asking(text, *images):
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def answering(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def transformers_inputs(processor, messages, **options):
    """Return a conversation as transformers' own processor prepares it, all in one call."""
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    parts = [part for message in messages for part in message["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    inputs = {"images": [images]} if images else {}
    adds_bos = not text.startswith(processor.tokenizer.bos_token)
    return processor(
        text=[text], **inputs, add_special_tokens=adds_bos, return_tensors="pt", **options
    )


@torch.inference_mode()
def transformers_ids(model, inputs, count, **options):
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False, **options)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


class TinyVisionModel:
    def __init__(self, folder, name):
        self.folder = folder / "target"
        family_name = name.removesuffix("-real")
        family = (FAMILIES | VARIANTS)[family_name]
        tokenizer = _tokenizer(family)
        tokenizer.save_pretrained(self.folder)
        (self.folder / "preprocessor_config.json").write_text(json.dumps(family["pixels"]))
        (self.folder / "processor_config.json").write_text(json.dumps(family["processor"]))

        fields = {"model_type": family.get("type", family_name)}
        text = family.get("own", {})
        if name.endswith("-real"):
            fields = json.loads(
                support.shared(f"data/configs/{family['real']}_config.json").read_text()
            )
            text = fields["text_config"]
        fields["text_config"] = text | TEXT | family.get("text", {})
        fields["vision_config"] = fields.get("vision_config", {}) | family["vision"]
        fields |= family.get("top", {})
        for role, token in family["tokens"].items():
            fields[f"{role}_id"] = fields[f"{role}_index"] = tokenizer.convert_tokens_to_ids(token)
        if family.get("cuts_vocabulary"):
            fields["text_config"]["vocab_size"] = fields["image_token_id"]

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**fields)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        support.randomize(model)
        with torch.no_grad():  # With tied embeddings, a large table makes a model repeat its input.
            model.get_input_embeddings().weight.mul_(0.1)
        model.generation_config = transformers.GenerationConfig()
        model.save_pretrained(self.folder)

    @cached_property
    def reference(self):
        return transformers.AutoModelForImageTextToText.from_pretrained(
            self.folder, dtype="float32"
        )

    @cached_property
    def processor(self):
        # AutoProcessor cannot load Qwen's and Gemma 4's processors without torchvision.
        config = json.loads((self.folder / "processor_config.json").read_text())
        return _load_for_images(self.folder, [config])

    @cached_property
    def models(self):
        return support.load_models(self.folder)

    @cached_property
    def head(self):
        folder = self.folder.parent / "head"
        support.random_head(folder, self.models.target.shape)
        return folder

    def greedy(self, messages, count):
        return transformers_ids(
            self.reference, transformers_inputs(self.processor, messages), count
        )

    def prompt(self, messages):
        return self.models.target.chat.prompt(messages)


def _tokenizer(family):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytes_only = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    bytes_only.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytes_only.decoder = decoders.ByteLevel()
    usual = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    bytes_only.add_special_tokens(
        [*usual, *family.get("other_tokens", []), *family["tokens"].values()]
    )
    if family.get("adds_bos"):
        bos = [("<s>", bytes_only.token_to_id("<s>"))]
        bytes_only.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    template = files("trl") / "chat_templates" / f"{family['template']}.jinja"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytes_only,
        chat_template=template.read_text(),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=family["tokens"],
    )
