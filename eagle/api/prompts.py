"""Turn each form of prompt that the Python API takes into tokens."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from eagle.conversations.audio import AUDIO
from eagle.conversations.image_parts import (
    is_image_file_name,
    with_absolute_paths,
    with_standard_images,
)
from eagle.errors import EagleError, require
from eagle.models.target import Target
from eagle.text.token_prompt import TokenPrompt

# A prompt is a text, a list of messages, token ids, or the path of an audio file.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Path


def tokenize_prompt(target: Target, prompt: Prompt, system_prompt: str | None) -> TokenPrompt:
    """Return a prompt's tokens. A text or a list of messages goes through the chat template."""
    if isinstance(prompt, TokenPrompt):
        return prompt
    if isinstance(prompt, Path):
        require(
            not is_image_file_name(prompt.name),
            f"{prompt} is an image, but a path by itself stands for a recording; put it into a "
            'message, as the part {"type": "image", "image": PATH}',
        )
        return target.chat.prompt([], {AUDIO: prompt})
    if isinstance(prompt, str):
        require(prompt.strip(), "the prompt is empty")
        return _chat_prompt(target, [{"role": "user", "content": prompt}], system_prompt)

    items: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt  # Ids may be a tensor.
    if isinstance(items, list | tuple):
        if all(isinstance(item, Integral) for item in items):
            return target.prompt_from_ids([int(token) for token in items])
        if all(isinstance(item, Mapping) and "role" in item for item in items):
            messages = with_absolute_paths(map(with_standard_images, items), Path.cwd())
            return _chat_prompt(target, messages, system_prompt)
    raise EagleError(
        "a prompt must be a text, a list of messages with a role and a content, or a list of "
        f"token ids, not {str(prompt)[:80]!r}; generate() takes a list of such prompts"
    )


def is_raw(prompt: Prompt) -> bool:
    """Say whether a prompt is token ids. Those are continued without the chat template."""
    if isinstance(prompt, str | Path):
        return False
    return not any(isinstance(item, Mapping) for item in prompt)


def _chat_prompt(target: Target, messages: list[Any], system_prompt: str | None) -> TokenPrompt:
    """Apply the chat template. `system_prompt` is ignored if a system message comes first."""
    require(
        target.has_tokenizer or not target.is_in_training,
        f"{target.name} has no tokenizer; give one to eagle.load, or give token ids as the prompt",
    )
    if system_prompt and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system_prompt}, *messages]
    return target.chat.prompt(messages)
