"""Make one training sequence for each answer, for a target whose prompts all have `Inputs`.

`Inputs` are what a target reads besides its tokens, such as a source text or audio. Each turn has
separate `Inputs`, so two turns can never share a sequence.
"""

from eagle.conversations.schema import Conversation
from eagle.conversations.script import text_of
from eagle.errors import require
from eagle.models.target import Target
from eagle.text.chat import Chat
from eagle.train.data.masked_sequence import MaskedSequence
from eagle.train.data.masks import Masker, assistant_positions
from eagle.train.data.stored_ids import split_off_eos


class PerAnswerMasker(Masker):
    """Makes a separate sequence for each answer, with that answer's prompt and `Inputs`."""

    # These prompts need not be checked against decoding's, because both come from `chat.prompt`.
    needs_audit = False

    def __init__(self, target: Target, chat: Chat, max_length: int) -> None:
        super().__init__(chat, max_length)
        self._target = target

    def sequences(self, conversation: Conversation) -> list[MaskedSequence]:
        messages = conversation.messages
        positions = assistant_positions(messages)
        require(positions, "it has no assistant's answer; `eagle distill` writes them")
        # A row that `eagle distill` wrote also stores the token ids of its answers.
        stored_ids_at = dict(zip(positions, conversation.decoded, strict=False))

        sequences = []
        for position in positions:
            prompt = self.chat.prompt(messages[:position], conversation.variables)
            stored_ids = stored_ids_at.get(position)
            if stored_ids and self._can_use_ids(stored_ids, messages[position]):
                answer, eos = split_off_eos(stored_ids)
                stored_prompt_ids = stored_ids.prompt_ids
            else:
                answer = self.chat.encode(text_of(messages[position]))
                eos = []
                stored_prompt_ids = None
            prompt = self._target.prompt_as_decoded(prompt, stored_prompt_ids)

            # The mask marks the tokens that a draft can start from, and no draft follows the EOS.
            answered = [False] * len(prompt.tokens) + [True] * len(answer) + [False] * len(eos)
            sequences.append(MaskedSequence(prompt.tokens + answer + eos, answered, prompt.inputs))
        return sequences


def masker_for(target: Target, max_length: int) -> Masker:
    """Return the masker that suits the prompts of `target`."""
    target.chat.require_template()
    if target.needs_inputs:
        return PerAnswerMasker(target, target.chat, max_length)
    return Masker(target.chat, max_length)
