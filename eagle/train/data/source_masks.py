"""The sequences that training reads for an encoder-decoder target: one for each answer."""

from dataclasses import replace
from typing import TYPE_CHECKING

from eagle.conversations.script import text_of
from eagle.errors import require
from eagle.models.target import Target
from eagle.text.token_prompt import Inputs
from eagle.train.data.masks import Masked, Masker

if TYPE_CHECKING:
    from eagle.conversations.schema import Conversation


class SourceMasker(Masker):
    """Each prompt is the very one that decoding builds, so these masks need no audit."""

    def sequences(self, conversation: "Conversation") -> list[Masked]:
        chat, messages, sequences = self.chat, conversation.messages, []
        places = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        require(places, "it has no assistant's answer; `eagle distill` writes them")
        decoded = dict(zip(places, conversation.decoded, strict=False))
        for place in places:
            token_prompt = chat.prompt(messages[:place], conversation.variables)
            prompt = token_prompt.tokens
            source = token_prompt.inputs or Inputs()
            if (stored := decoded.get(place)) and self._still_holds(stored, messages[place]):
                tokens, ends = stored.token_ids, stored.stop_reason == "eos"
                if stored.prompt_ids:
                    prompt, source = stored.prompt_ids, replace(source, detects_language=False)
            else:
                tokens, ends = chat.encode(text_of(messages[place])), False
            require(not source.detects_language, "its language is not known; give --language")
            answered = [False] * len(prompt) + [True] * (len(tokens) - ends) + [False] * ends
            sequences.append(Masked(prompt + tokens, answered, source))
        return sequences


def masker_for(target: Target, max_length: int) -> Masker:
    target.chat.require_template()
    return (SourceMasker if target.needs_inputs else Masker)(target.chat, max_length)
