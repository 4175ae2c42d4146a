"""Turn conversations into token ids, and a model's tokens back into text and messages.

`Chat`, in `chat.py`, is the entry point. It holds a target's tokenizer and chat template.

**From messages to tokens.** `rendering.py` applies a chat template, and `control_tokens.py` keeps a
message's text from becoming the tokens that open and close turns. Templates differ in ways that no
config records, so `template.py` and `turns.py` learn about one by rendering *probes*: short
conversations with placeholders for their texts. `chat_templates.py` has templates for models that
ship none. `image_processor.py` turns a message's images into placeholder tokens, and
`prompt_images.py` records where they stand in a prompt.

**From tokens to text.** `detokenizer.py` decodes one token at a time, and `answer_text.py` collects
an answer's text and watches it for stop strings.

**From text to a message.** A chat model writes its *thought* (its reasoning), its *content* (the
reply itself) and its tool *calls* as one text, with *marks* such as `<think>` between them. A
*response template*, in transformers' format, describes those marks. The server, stop strings, JSON
schemas, scoring and distilling all read answers through it.

- `formats.py` finds a model's response template. The response template comes from the tokenizer or
  from `known_formats.toml`, or else `derived_calls.py` derives it from the chat template.
- `response_parser.py` runs transformers' parser, and `spans.py` uses it to label each part of a
  growing text.
- `messages.py` turns those labels into a message, whose calls `tool_calls.py` checks.
"""
