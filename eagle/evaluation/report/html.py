"""Load the HTML templates, with the filters that they use. The templates escape every value."""

import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup, escape

from eagle.evaluation.report.formatting import in_words
from eagle.utils.terminal import printable


@cache
def template(name: str) -> Template:
    """Return the Jinja template in the file `templates/<name>`."""
    environment = Environment(
        loader=PackageLoader("eagle.evaluation.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "printable": printable,
        "token": _visible_token,
        "probability": _short_probability,
        "prose": _with_code_tags,
        "setting": _setting_in_words,
    }
    return environment.get_template(name)


def _visible_token(token: str) -> str:
    """Replace a token's whitespace with visible marks. A token without text becomes an ellipsis."""
    return printable(token).replace(" ", "·").replace("\n", "↵").replace("\t", "→") or "…"


def _short_probability(value: float) -> str:
    """Write a probability with two decimals, but never as 0.00."""
    return "<0.01" if value < 0.005 else f"{value:.2f}"


def _with_code_tags(sentence: str) -> Markup:
    """Escape a message, and turn what it has between backticks into a `<code>` element."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(sentence))))


def _setting_in_words(value: object) -> str:
    """Write the value of a recorded option for a reader, without Python's or JSON's notation."""
    if isinstance(value, dict):
        entries = [f"{in_words(str(key))} {_setting_in_words(item)}" for key, item in value.items()]
        return ", ".join(entries)
    if isinstance(value, list):
        return f"[{', '.join(map(_setting_in_words, value))}]" if value else "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else str(value)
