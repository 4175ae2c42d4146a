"""Chats with any template, and answers that are read as the server reads them."""

from itertools import pairwise

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from eagle.core.processor import LogitsProcessor
from eagle.logits.processors import Processors
from eagle.text.chat import Chat
from eagle.text.messages import Parts
from tests import support


def chat_with(folder, template, special_tokens=(), **settings):
    """Return a `Chat` whose tokenizer has a token for each byte, and `special_tokens`."""
    backend = Tokenizer.from_str(support.byte_tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens(list(special_tokens))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, bos_token="<|s|>", eos_token="<|e|>"
    )
    tokenizer.response_template = settings.get("response_template")
    tokenizer.save_pretrained(folder)
    return Chat(folder, "test")


def read(chat, prompt, text, tools=None, cuts=(), end_token=""):
    """Feed `text` in pieces that end at `cuts`, and return the whole message."""
    reader = chat.response_format().message_reader(prompt, tools)
    places = [0, *sorted(cuts)]
    parts = [reader.feed(text[start:end]) for start, end in pairwise(places)]
    parts.append(reader.finish(text[places[-1] :], end_token))
    return Parts(
        "".join(part.thought for part in parts),
        "".join(part.content for part in parts),
        [call for part in parts for call in part.calls],
    )


def read_in_any_pieces(chat, prompt, text, tools=None, end_token=""):
    """Return the message, after checking that a stream of single characters gives the same."""
    whole = read(chat, prompt, text, tools, end_token=end_token)
    assert read(chat, prompt, text, tools, range(len(text)), end_token) == whole
    return whole


def make_it_write(chat, monkeypatch, text):
    """Make a random target write `text` and then <|e|>. Return the prompts that it gets."""
    prompts = []
    tokens = chat.encode(f"{text}<|e|>")

    class Writer(LogitsProcessor):
        def __call__(self, nodes, logits):
            for node, path in nodes.paths.items():
                place = min(len(nodes.answer.tokens) + len(path), len(tokens) - 1)
                logits[node, tokens[place]] = 99

    def start(self, answer, target):
        prompts.append(chat.decode(answer.request.prompt, keep_special=True))
        return [Writer()]

    monkeypatch.setattr(Processors, "start", start)
    return prompts
