"""A head's model card, which is the README.md of its folder.

A card is meant to be shared, so it must not reveal a path of the machine that trained the head.
"""

import json
import re
from pathlib import Path
from typing import Any

from eagle.heads.files import OWN_KEY, Fields
from eagle.utils.files import atomic

CARD = "README.md"
_SIGNATURE = "<!-- eagle-tree wrote this card. Remove this line to keep your changes to it. -->"
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+")
_PARENT_FOLDERS = re.compile(
    r"""
    (?:
        ^(?:[^/\\=]*[/\\])+       # The folders of a path that begins the text,
      | (?<=['"])[^'"]*[/\\]      # or of a path in quotes, such as a plug-in's argument,
    )
    (?=[^/\\])                    # provided that a file or folder name follows them.
    """,
    re.VERBOSE,
)
# A head's config records some hashes among its training options, under keys that match this
# pattern. A card leaves those keys out.
_HASH_KEYS = re.compile(r"target.*|data|tokenizer_or_chat_template")


def without_paths(value: Any) -> Any:
    """Return a JSON value with each path in it cut to its last component. Hub ids stay whole."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item) for item in value]
    if not isinstance(value, str) or _is_hub_id(value):
        return value
    return _PARENT_FOLDERS.sub("", value).rstrip("/\\")


def _is_hub_id(name: str) -> bool:
    """Return whether `name` has the form OWNER/MODEL, and OWNER is not a local folder."""
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).parent.exists()


def write_card(folder: Path, fields: Fields) -> None:
    """Write the card for a head's config `fields`. A README that someone else wrote is kept."""
    path = folder / CARD
    if path.exists() and _SIGNATURE.encode() not in path.read_bytes():
        return
    with atomic(path) as scratch:
        scratch.write_text(card_for(fields), encoding="utf-8")


def card_for(fields: Fields) -> str:
    """Return the text of a head's card, with as many facts as its config `fields` records."""
    provenance = without_paths(fields[OWN_KEY]) if fields.get(OWN_KEY) else {}
    command = "eagle generate Hello --base-model-path TARGET --ea-model-path HEAD"
    if "head" in provenance:
        command += _on_one_line(f" --head {provenance['head']}")

    lines = [
        *_front_matter(provenance),
        _SIGNATURE,
        "",
        "# A draft head for speculative decoding",
        "",
        *_fact_lines(provenance),
        "",
        "Use it with eagle-tree:",
        "",
        f"    {command}",
        *_option_lines(provenance),
    ]
    return "\n".join(lines) + "\n"


def _front_matter(provenance: Fields) -> list[str]:
    """Return the card's YAML header, which the Hub uses to categorize the head."""
    metadata = {"library_name": "eagle-tree", "tags": ["speculative-decoding", "eagle"]}
    target = provenance.get("about", {}).get("target")
    # `without_paths` has removed the folders from local paths, so only a Hub id still has a slash.
    if target and "/" in target:
        metadata["base_model"] = target
    entries = [f"{key}: {json.dumps(value)}" for key, value in metadata.items()]
    return ["---", *entries, "---"]


def _fact_lines(provenance: Fields) -> list[str]:
    """Return the card's bullet points about the head's target, kind, data and result."""
    about = provenance.get("about", {})
    options = provenance.get("training", {})

    lines = []
    if about.get("target"):
        lines.append(f"- Target: {_as_code(about['target'])}")
    if provenance.get("target_fingerprint"):
        fingerprint = _as_code(provenance["target_fingerprint"])
        lines.append(f"- Hash of the target's weights: {fingerprint}")
    if options.get("head"):
        lines.append(f"- Kind: {_as_code(options['head'])}")
    if about.get("data"):
        size = f"{about['conversations']:,} conversations, {about['tokens']:,} tokens"
        lines.append(f"- Data: {_as_code(about['data'])}: {size}")
    if provenance.get("step"):
        lines.append(f"- Step: {provenance['step']}")
    if about.get("held_out_tau"):
        method = f"a chain of {about['levels']} on {options.get('eval_text')} text"
        lines.append(f"- Held-out tau: {about['held_out_tau']:.2f}, with {method}")
    return lines


def _option_lines(provenance: Fields) -> list[str]:
    """Return the section that lists the training options, or nothing if none are recorded."""
    lines = []
    for key, value in provenance.get("training", {}).items():
        if not _HASH_KEYS.fullmatch(key):
            lines.append(f"    {_on_one_line(key)} = {json.dumps(value)}")
    if not lines:
        return []
    return ["", "## Training options", "", *lines]


def _on_one_line(text: str) -> str:
    return re.sub(r"\s", " ", text)


def _as_code(value: object) -> str:
    """Return `value` as a Markdown code span, which nothing in the value can break out of."""
    text = _on_one_line(str(value)).replace("`", " ")
    return f"`{text}`"
