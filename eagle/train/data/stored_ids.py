"""Decide whether the token ids that `eagle distill` stored with an answer can still be trained on.

The stored ids are preferred, because tokenizing the text again may not reproduce what the target
really decoded. But they are wrong if someone has edited the text, or if they belong to another
tokenizer.
"""

from collections.abc import Sequence

from eagle.conversations.schema import Decoded
from eagle.conversations.script import Message, text_of
from eagle.text.chat import Chat
from eagle.text.tool_calls import tools_by_name
from eagle.train.data.answer_texts import without_whitespace


def split_off_eos(decoded: Decoded) -> tuple[list[int], list[int]]:
    """Return two lists: an answer's ids without its closing EOS, and that EOS if it has one."""
    if decoded.stop_reason == "eos":
        return decoded.token_ids[:-1], decoded.token_ids[-1:]
    return decoded.token_ids, []


def ids_match_answer(
    chat: Chat, decoded: Decoded, answer: Message, prompt_text: str, tools: Sequence[Message]
) -> bool:
    """Say whether the stored ids decode to `answer`, as plain text or as a parsed message."""
    if max(decoded.token_ids) >= len(chat.tokenizer):
        return False
    is_plain_text = not answer.get("reasoning_content") and not answer.get("tool_calls")
    if is_plain_text and chat.is_text_of(decoded.token_ids, decoded.stop_reason, text_of(answer)):
        return True
    return _ids_parse_as(chat, decoded, answer, prompt_text, tools)


def _ids_parse_as(
    chat: Chat, decoded: Decoded, answer: Message, prompt_text: str, tools: Sequence[Message]
) -> bool:
    """Say whether the ids parse into the answer's thought, content and calls, whitespace aside."""
    tokens, eos = split_off_eos(decoded)
    reader = chat.response_format().message_reader(prompt_text, tools_by_name(tools))
    parsed = reader.finish(chat.decode(tokens), chat.decode(eos, keep_special=True))

    parsed_content = without_whitespace(parsed.content)
    without_thought = without_whitespace(text_of(answer))
    # The ids include the stop string, but the stored text does not.
    if decoded.stop_reason == "stop_string":
        parsed_content = parsed_content[: len(without_thought)]

    parsed_thought = without_whitespace(parsed.thought)
    stored_thought = without_whitespace(answer.get("reasoning_content", ""))
    parsed_calls = [call._asdict() for call in parsed.calls]
    stored_calls = [call["function"] for call in answer.get("tool_calls", ())]
    return (
        parsed_content == without_thought
        and parsed_thought == stored_thought
        and parsed_calls == stored_calls
    )
