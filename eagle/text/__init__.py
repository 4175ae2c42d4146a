"""The one reader of an answer's structure: what is thought, what is content, and what is a call.

A chat model writes all three as one text, with marks such as `<think>` between them. A response
template, in transformers' format, describes those marks, and transformers' `ResponseParser` follows
it. The server, stop strings, JSON schemas, scoring and distilling all ask this package.

- `formats.py` finds a model's response template. It takes the tokenizer's own, or one from
  `known_formats.toml`, or one that `derived_calls.py` derives from the chat template.
- `spans.py` labels each part of a growing text.
- `messages.py` turns those labels into a message, whose calls `tool_calls.py` checks.
"""
