"""Load the HTML templates. They escape every value."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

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
    environment.filters |= {"printable": printable, "token": _visible}
    return environment.get_template(name)


def _visible(token: str) -> str:
    return printable(token).replace(" ", "·").replace("\n", "↵").replace("\t", "→") or "…"
