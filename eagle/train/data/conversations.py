"""Read conversations for training or distillation. A row that cannot be used is skipped."""

from collections.abc import Iterator

from pydantic import TypeAdapter

from eagle.conversations.rows import read_rows
from eagle.conversations.schema import Conversation
from eagle.errors import EagleError, require
from eagle.train.data.skipped import Skipped
from eagle.utils.records import validate


def read_conversations(
    source: str, skipped: Skipped, config: str | None = None, split: str = "train"
) -> Iterator[tuple[str, Conversation]]:
    adapter = TypeAdapter(Conversation)
    for where, row in read_rows(source, config, split):
        try:
            if isinstance(row, ValueError):
                raise EagleError(row)
            conversation = validate(adapter, row, "")
            require(
                conversation.kept or isinstance(conversation.text, str) or conversation.input_ids,
                "it has no user's message in `messages`, `conversations`, `turns`, `prompt` or "
                "`instruction`, and no `text` or `input_ids`",
            )
            conversation.refuse_placeholders()
        except EagleError as error:
            skipped.add(where, error)
        else:
            yield where, conversation
