"""Let the target write a short text, on which a drafter can be tried before it is used."""

import math

from eagle.acceptance.exact import ExactRule
from eagle.core.records import Request
from eagle.engine.engine import Engine
from eagle.engine.stops import Stops
from eagle.models.loaded import Models
from eagle.options import SamplingParams
from eagle.text.token_prompt import TokenPrompt

_QUESTION = "Explain how a bicycle's gears work, and then describe a ride through a town."
# The answer is sampled, because a small target that decodes greedily tends to repeat itself.
_SAMPLING = SamplingParams(max_new_tokens=96, temperature=0.7, seed=0)


def sample_text(models: Models) -> tuple[TokenPrompt, list[int]]:
    """Return a prompt, and the answer that the target writes for it."""
    target = models.target
    context_length = models.stops.context_length

    # A target that cannot be asked a question in a chat gets an arbitrary short prompt.
    arbitrary_token = 1
    prompt = target.short_prompt(TokenPrompt([arbitrary_token]), tokens=1)
    if target.has_tokenizer and not target.needs_inputs and target.chat.tokenizer.chat_template:
        question = target.chat.prompt([{"role": "user", "content": _QUESTION}])
        max_prompt_tokens = math.ceil(context_length / 4)  # This leaves room for the answer.
        prompt = TokenPrompt(question.tokens[-max_prompt_tokens:])

    if models.server_writer:
        return prompt, models.server_writer.answer(Request.of(prompt, _SAMPLING)).tokens
    engine = Engine(models.decoder, speculation=None, rule=ExactRule(), stops=Stops(context_length))
    (answer,) = engine.generate([Request.of(prompt, _SAMPLING)])
    return answer.request.token_prompt, answer.tokens
