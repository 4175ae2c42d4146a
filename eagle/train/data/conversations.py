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
    """Yield (location, conversation) for each usable row of a file, a folder or a Hub data set.

    The other rows are added to `skipped`. `config` and `split` choose a part of a Hub data set.
    """
    adapter = TypeAdapter(Conversation)
    for location, row in read_rows(source, config, split):
        try:
            conversation = _parse_row(row, adapter)
        except EagleError as error:
            skipped.add(location, error)
        else:
            yield location, conversation


def _parse_row(row: object, adapter: TypeAdapter[Conversation]) -> Conversation:
    # For a row that it cannot read, `read_rows` yields the error in place of the row.
    if isinstance(row, ValueError):
        raise EagleError(row)
    # The caller adds the row's location to any error, so none is given here.
    conversation = validate(adapter, row, where="")
    # `kept` is the row's messages, without any answers that come before the user's first message.
    has_messages = bool(conversation.kept)
    require(
        has_messages or isinstance(conversation.text, str) or conversation.input_ids,
        "it has no user's message in `messages`, `conversations`, `turns`, `prompt` or "
        "`instruction`, and no `text` or `input_ids`",
    )
    # In SPEED-Bench's published file, some rows hold a placeholder text instead of their question.
    conversation.refuse_placeholders()
    return conversation
