"""Chat templates of each kind that targets have, and what such a target writes for an answer."""

import json

_TOOLS = "{% if tools %}<|s|>system\n{{ tools | tojson }}<|e|>\n{% endif %}"
_CALLS = (
    "{% for call in m.tool_calls or [] %}"
    "<call>{{ call.function.name }}{{ call.function.arguments | tojson }}</call>{% endfor %}"
)
_LAST_QUESTION = (
    "{% set last = namespace(n=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.n = loop.index0 %}{% endif %}{% endfor %}"
)


def _chatml(answer, before="", given=""):
    return (
        f"{before}{_TOOLS}{{% for m in messages %}}<|s|>{{{{ m.role }}}}\n"
        f"{{% if m.role == 'assistant' %}}{answer}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        f"<|e|>\n{{% endfor %}}{{% if add_generation_prompt %}}<|s|>assistant\n{given}{{% endif %}}"
    )


def thinking(opening, closing):
    """It shows the thoughts since the last question, and drops the earlier ones."""
    split = (
        "{% set thought = m.reasoning_content or '' %}{% set text = m.content %}"
        f"{{% if '{closing}' in text %}}"
        f"{{% set thought = text.split('{closing}')[0].split('{opening}')[-1] | trim %}}"
        f"{{% set text = text.split('{closing}')[-1] | trim %}}{{% endif %}}"
    )
    shown = f"{{% if loop.index0 > last.n %}}{opening} {{{{ thought }}}} {closing} {{% endif %}}"
    return _chatml(f"{split}{shown}{{{{ text }}}}{_CALLS}", _LAST_QUESTION)


TEMPLATES = {
    "plain": _chatml("{{ m.content }}"),
    "tool-calling": _chatml("{{ m.content }}" + _CALLS),
    "thought-dropping": thinking("<think>", "</think>"),
    "other marks": thinking("[MUSE]", "[DONE]"),
    # Its prompt opens the thought, and it never shows one.
    "thought-opening": _chatml("{{ m.content.split('</think>')[-1] }}", given="<think>"),
    "channel-marked": (
        _LAST_QUESTION + _TOOLS + "{% for m in messages %}<|s|>{{ m.role }}"
        "{% if m.role != 'assistant' %}<|m|>{{ m.content }}<|e|>"
        "{% elif '<|c|>' in m.content %}{{ raise_exception('a channel in the content') }}{% else %}"
        "{% if m.thinking and loop.index0 > last.n %}"
        "<|c|>analysis<|m|>{{ m.thinking }}<|e|><|s|>assistant{% endif %}"
        "{% if m.tool_calls %}<|c|>call<|m|>{{ m.content }}" + _CALLS + "<|call|>"
        "{% else %}<|c|>final<|m|>{{ m.content }}<|e|>{% endif %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|s|>assistant{% endif %}"
    ),
}
SPECIAL_TOKENS = ["<|c|>", "<|m|>", "<|call|>"]
THOUGHT_MARKS = {
    "thought-dropping": ("<think>", "</think>"),
    "other marks": ("[MUSE]", "[DONE]"),
    "thought-opening": ("<think>", "</think>"),
    "channel-marked": ("<|c|>analysis<|m|>", "<|e|><|s|>assistant<|c|>final<|m|>"),
}
CALLING = ("tool-calling", "thought-dropping", "other marks", "channel-marked")


def answer(kind, form, thought, text, call):
    """Return a stored answer, and the text that the target wrote after its prompt.

    `form` says where the message keeps its thought: in a field, inline, or inline and cut off.
    """
    message = {"role": "assistant", "content": text}
    if kind in THOUGHT_MARKS and form != "field":
        opening, closing = THOUGHT_MARKS[kind]
        inline = thought + "." if form == "cut" else thought + closing + text
        written = inline if kind == "thought-opening" else opening + inline
        return message | {"content": opening + inline}, written
    is_call = call and kind in CALLING
    if is_call:
        arguments = json.dumps({"x": call}, ensure_ascii=False)
        message["tool_calls"] = [{"function": {"name": "f", "arguments": arguments}}]
        message["content"], text = text or None, f"{text}<call>f{arguments}</call>"
    if kind not in THOUGHT_MARKS:
        return message, text
    opening, closing = THOUGHT_MARKS[kind]
    message["reasoning_content"] = thought
    if kind == "channel-marked":
        analysis = f"{opening}{thought}<|e|><|s|>assistant" if thought else ""
        return message, f"{analysis}<|c|>{'call' if is_call else 'final'}<|m|>{text}"
    if kind == "thought-opening":
        return message, thought + closing + text
    return message, f"{opening} {thought} {closing} {text}"
