"""A head's model card. Like all that is shared of a head, it holds no local path."""

import json
import re
from pathlib import Path
from typing import Any

from eagle.heads.base import OWN_KEY, Fields
from eagle.utils.files import atomic

CARD = "README.md"
_SIGNATURE = "<!-- eagle-tree wrote this card. Remove this line to keep your changes to it. -->"
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+")
_FOLDERS = re.compile(r"(?:^(?:[^/\\=]*[/\\])+|(?<=['\"])[^'\"]*[/\\])(?=[^/\\])")
_NOT_OPTIONS = re.compile(r"target.*|data|tokenizer_or_chat_template")  # These are hashes.


def without_paths(value: Any) -> Any:
    """Cut each path in a config down to its last name. A Hub id stays whole."""
    if isinstance(value, dict):
        return {key: without_paths(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_paths, value))
    if not isinstance(value, str) or is_hub_id(value):
        return value
    return _FOLDERS.sub("", value).rstrip("/\\")


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).parent.exists()


def write_card(folder: Path, fields: Fields) -> None:
    """A README that someone else wrote is left as it is."""
    path = folder / CARD
    if not path.exists() or _SIGNATURE.encode() in path.read_bytes():
        with atomic(path) as scratch:
            scratch.write_text(card_for(fields), encoding="utf-8")


def card_for(fields: Fields) -> str:
    """A head that this version did not train has only some of the facts."""
    own = without_paths(fields.get(OWN_KEY) or {})
    about, options = own.get("about", {}), own.get("training", {})
    target, data, tau = about.get("target"), about.get("data"), about.get("held_out_tau")
    header = {"library_name": "eagle-tree", "tags": ["speculative-decoding", "eagle"]}
    header |= {"base_model": target} if target and "/" in target else {}
    facts = {
        "Target": target and _code(target),
        "Hash of the target's weights": own.get("target_fingerprint")
        and _code(own["target_fingerprint"]),
        "Kind": options.get("head") and _code(options["head"]),
        "Data": data
        and f"{_code(data)}: {about['conversations']:,} conversations, {about['tokens']:,} tokens",
        "Step": own.get("step"),
        "Held-out tau": tau
        and f"{tau:.2f}, with a chain of {about['levels']} on {options.get('eval_text')} text",
    }
    plugin = f" --head {own['head']}" if "head" in own else ""
    shown = {key: value for key, value in options.items() if not _NOT_OPTIONS.fullmatch(key)}
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]
    lines += [_SIGNATURE, "", "# A draft head for speculative decoding", ""]
    lines += [f"- {name}: {value}" for name, value in facts.items() if value]
    lines += ["", "Use it with eagle-tree:", ""]
    lines += [
        f"    eagle generate Hello --base-model-path TARGET --ea-model-path HEAD{_line(plugin)}"
    ]
    lines += ["", "## Training options", ""] * bool(shown)
    lines += [f"    {_line(key)} = {json.dumps(value)}" for key, value in shown.items()]
    return "\n".join(lines) + "\n"


def _line(text: str) -> str:
    return re.sub(r"\s", " ", text)


def _code(text: object) -> str:
    return f"`{_line(str(text)).replace('`', ' ')}`"
