"""Load the HTML templates. They escape every value."""

import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup, escape

from eagle.utils.terminal import printable


@cache
def template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("eagle.evaluation.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "printable": printable,
        "token": _visible,
        "probability": _probability,
        "prose": _prose,
        "setting": _setting,
    }
    return environment.get_template(name)


def _visible(token: str) -> str:
    return printable(token).replace(" ", "·").replace("\n", "↵").replace("\t", "→") or "…"


def _probability(value: float) -> str:
    return "<0.01" if value < 0.005 else f"{value:.2f}"


def _prose(sentence: str) -> Markup:
    """Our messages put commands between backticks, for a terminal."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(sentence))))


def _setting(value: object) -> str:
    """Write a recorded option's value in words."""
    if isinstance(value, dict):
        given = {str(key).replace("_", " "): each for key, each in value.items()}
        return ", ".join(f"{name} {_setting(each)}" for name, each in given.items())
    if isinstance(value, list):
        return f"[{', '.join(map(_setting, value))}]" if value else "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else str(value)
