"""Read conversations and turn them into training samples."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field
from torch import Tensor

from eagle._errors import EagleError, require
from eagle._files import read_records
from eagle._progress import progress_bar
from eagle.decoders._chat import Chat

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def _standard_role(role: object) -> object:
    return _SHAREGPT_ROLES.get(role, role) if isinstance(role, str) else role


class _Message(BaseModel):
    role: Annotated[Literal["system", "user", "assistant"], BeforeValidator(_standard_role)] = (
        Field(validation_alias=AliasChoices("role", "from"))
    )
    content: str = Field(validation_alias=AliasChoices("content", "value"))


class _Conversation(BaseModel):
    messages: list[_Message] = Field(
        validation_alias=AliasChoices("messages", "conversations"), min_length=1
    )


@dataclass(frozen=True)
class Sample:
    number: int  # of the conversation in its file, from 1
    tokens: Tensor  # [length]
    answered: Tensor  # [length] whether the assistant wrote the token

    def digest(self) -> str:
        return hashlib.sha256(self.tokens.numpy().tobytes()).hexdigest()


def read_samples(path: Path, chat: Chat, max_length: int) -> tuple[list[Sample], int]:
    """Return the conversations that have an answer to learn from, and the count of the others."""
    conversations = read_records(path, _Conversation)
    samples = []
    with progress_bar("tokenizing", len(conversations), "conversation") as bar:
        for number, conversation in enumerate(conversations, 1):
            try:
                tokens, answered = chat.transcript([m.model_dump() for m in conversation.messages])
            except EagleError as error:
                raise EagleError(f"{path}, conversation {number}: {error}") from None
            if any(answered[1:max_length]):  # the first token has no feature before it
                kept = torch.tensor(tokens[:max_length]), torch.tensor(answered[:max_length])
                samples.append(Sample(number, *kept))
            bar.update()
    require(
        samples,
        f"none of the {len(conversations)} conversations in {path} has an assistant's answer "
        f"within its first {max_length} tokens; check the roles and --max-length",
    )
    return samples, len(conversations) - len(samples)


def split_held_out(samples: Sequence[Sample], share: float) -> tuple[list[Sample], list[Sample]]:
    """Split by content, so that neither the seed nor a duplicate moves text across the line."""
    digests = [sample.digest() for sample in samples]
    distinct = sorted(set(digests))
    held = set(distinct[: int(len(distinct) * share)])
    return (
        [sample for sample, digest in zip(samples, digests, strict=True) if digest not in held],
        [sample for sample, digest in zip(samples, digests, strict=True) if digest in held],
    )
