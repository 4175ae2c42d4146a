"""Built-in templates for base models, and for old chat models that have no chat template."""

import re
from pathlib import Path

from eagle.utils.files import read_text
from eagle.utils.records import read_config

_MODEL_NAMES = {"vicuna": "vicuna", "llama2": r"llama[-_]?2\D.*chat"}


def read_template(choice: Path) -> str:
    """`choice` is a file, or the name of a built-in template."""
    if str(choice) in (*_MODEL_NAMES, "plain") and not choice.is_file():
        choice = Path(__file__).parent / "templates" / f"{choice}.jinja"
    return read_text(choice)


def given_template(choice: Path | None) -> str | None:
    """Read --chat-template. None stands for the model's own."""
    is_own = choice is None or (str(choice) == "own" and not choice.is_file())
    return None if choice is None or is_own else read_template(choice)


def for_tokenizer(template: str, folder: Path) -> str:
    """Give Vicuna's later turns the ids that upstream's scripts give them.

    transformers 4 put a space after each special token, unless the tokenizer's config turned
    `legacy` off. transformers 5 does not, so the template must write that space.
    """
    config = folder / "tokenizer_config.json"
    if template != read_template(Path("vicuna")) or not (folder / "tokenizer.model").exists():
        return template
    if config.exists() and read_config(config).get("legacy") is False:
        return template
    return template.replace("+ eos_token -", '+ eos_token + ("" if loop.last else " ") -')


def guess_template(model: str) -> str | None:
    """Return the built-in template that a model's name suggests."""
    found = (name for name, pattern in _MODEL_NAMES.items() if re.search(pattern, model.lower()))
    return next(found, None)
