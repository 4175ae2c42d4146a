"""Built-in templates for base models, and for old chat models that have no chat template."""

import re
from pathlib import Path

from eagle.utils.files import read_text
from eagle.utils.records import read_config

_BUILT_IN_TEMPLATES = ("vicuna", "llama2", "plain")
# A model whose name matches one of these patterns gets that template, if it ships none.
_MODEL_NAME_PATTERNS = {"vicuna": "vicuna", "llama2": r"llama[-_]?2\D.*chat"}


def read_template(choice: Path) -> str:
    """Return a template's source. `choice` is a file, or else the name of a built-in template."""
    if str(choice) in _BUILT_IN_TEMPLATES and not choice.is_file():
        choice = Path(__file__).parent / "templates" / f"{choice}.jinja"
    return read_text(choice)


def given_template(choice: Path | None) -> str | None:
    """Return the template that --chat-template names, or None to use the model's template."""
    if choice is None:
        return None
    if str(choice) == "own" and not choice.is_file():
        return None
    return read_template(choice)


def adapted_to_tokenizer(template: str, folder: Path) -> str:
    """Adapt the Vicuna template to the tokenizer in `folder`. Any other template is unchanged.

    The later turns of a conversation must get the same token ids as in upstream EAGLE's scripts.
    Those scripts run on transformers 4. Its SentencePiece tokenizers put a space after each special
    token, unless their config turned `legacy` off. transformers 5 adds no such space, so the
    template must write it.
    """
    is_vicuna = template == read_template(Path("vicuna"))
    is_sentencepiece = (folder / "tokenizer.model").exists()
    if not (is_vicuna and is_sentencepiece):
        return template

    config = folder / "tokenizer_config.json"
    if config.exists() and read_config(config).get("legacy") is False:
        return template
    return template.replace("+ eos_token -", '+ eos_token + ("" if loop.last else " ") -')


def guess_template(model: str) -> str | None:
    """Return the name of the built-in template that a model's name suggests, if any."""
    for template_name, pattern in _MODEL_NAME_PATTERNS.items():
        if re.search(pattern, model.lower()):
            return template_name
    return None
