"""Add the generated pages to the manual's site. MkDocs calls the `on_` functions (see mkdocs.yml).

Three kinds of page are generated:

- Each command gets a page from the same records that its `--help` prints.
- Each public module gets a page on which mkdocstrings renders the names in its `__all__`.
- Each file or folder outside the manual that a page links to gets a page under repository/. The
  Markdown pages use relative links into the checkout, and these copies let the same links work on
  the site.
"""

import json
import posixpath
import re
import textwrap
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

from eagle.cli.catalog import COMMAND_GROUPS, command_help
from eagle.cli.help_page import Option

ROOT = Path(__file__).resolve().parents[2]
PUBLIC_MODULES = (
    "eagle",
    "eagle.drafters",
    "eagle.tree",
    "eagle.acceptance",
    "eagle.heads",
    "eagle.testing",
    "eagle.train",
    "eagle.evaluation",
    "eagle.evaluation.tables",
    "eagle.evaluation.plots",
    "eagle.rollouts",
    "eagle.model.ea_model",
    "eagle.model.speculator",
)
COMMANDS = {name: summary for group in COMMAND_GROUPS for name, summary in group.commands.items()}

# This matches the path of a relative Markdown link, without its anchor.
_LINK_PATH = re.compile(r"(?<=\]\()(?![a-z]+:)[\w./-]+(?=[)#])")
_CODE_SPAN_OR_FLAG = re.compile(r"`[^`]*`|(?<![\w-])--[a-z][a-z0-9-]*")
_LANGUAGES = {".py": "python", ".toml": "toml", ".yml": "yaml", ".slurm": "sh", ".json": "json"}
_LONG_CELL_CHARACTERS = 70
_NOT_SEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def on_config(config: MkDocsConfig) -> None:
    """List the generated pages in the navigation."""
    sections = {title: pages for section in config["nav"] for title, pages in section.items()}
    sections["Commands"] += [f"reference/commands/{name}.md" for name in COMMANDS]
    sections["Classes and functions"] += [f"reference/modules/{name}.md" for name in PUBLIC_MODULES]


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Fill in the manual's own pages, and add the generated ones."""
    linked_paths: list[str] = []
    for page in files.documentation_pages():
        markdown = _with_site_links(page.content_string, f"docs/{page.src_uri}", linked_paths)
        markdown = markdown.replace("<!-- generated: commands -->", _command_list())
        page.content_string = markdown.replace("<!-- generated: modules -->", _module_list())

    for path in linked_paths:  # This list grows, because a copied page may have links too.
        markdown = _repository_page(path, linked_paths)
        files.append(
            File.generated(
                config, _site_path(path), content=markdown, inclusion=InclusionLevel.NOT_IN_NAV
            )
        )
    for name in COMMANDS:
        page_path = f"reference/commands/{name}.md"
        files.append(File.generated(config, page_path, content=_command_page(name)))
    package = griffe.load("eagle", search_paths=[ROOT])
    for name in PUBLIC_MODULES:
        module = package.modules_collection[name]
        page_path = f"reference/modules/{name}.md"
        files.append(File.generated(config, page_path, content=_module_page(module)))


def on_page_content(html: str, **_: object) -> str:
    """Mark the table cells that hold sentences, so that site.css can keep them wide."""

    def marked(cell: re.Match[str]) -> str:
        text = re.sub(r"<[^>]+>", "", cell[1])
        is_long = len(text) > _LONG_CELL_CHARACTERS
        return f'<td class="long">{cell[1]}</td>' if is_long else cell[0]

    return re.sub(r"<td>(.*?)</td>", marked, html)


def _is_in_manual(path: str) -> bool:
    return path.startswith("docs/") and not path.startswith("docs/tools")


def _site_path(path: str) -> str:
    """Return the site's page for a path that is relative to the repository's root."""
    if _is_in_manual(path):
        return path.removeprefix("docs/")
    return f"repository/{path.removesuffix('.md')}.md"


def _with_site_links(markdown: str, path: str, linked_paths: list[str]) -> str:
    """Point the links of the page at `path` to the site's pages.

    Targets outside the manual are added to `linked_paths`. A target that does not exist gets no
    page, so MkDocs reports the link as broken.
    """
    site_folder = posixpath.dirname(_site_path(path))

    def site_link(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
        needs_copy = not _is_in_manual(target) and (ROOT / target).exists()
        if needs_copy and target not in linked_paths:
            linked_paths.append(target)
        return posixpath.relpath(_site_path(target), site_folder or ".")

    return _LINK_PATH.sub(site_link, markdown)


def _repository_page(path: str, linked_paths: list[str]) -> str:
    """Return the Markdown that shows a file or a folder of the repository."""
    location = ROOT / path
    if location.suffix == ".md":
        return _with_site_links(location.read_text(), path, linked_paths)

    if location.is_dir():
        names = sorted(file.name for file in location.iterdir() if file.suffix in _LANGUAGES)
        listing = "\n".join(f"- [`{name}`]({location.name}/{name})" for name in names)
        body = _with_site_links(listing, path, linked_paths)
    elif location.suffix == ".ipynb":
        cells = json.loads(location.read_text())["cells"]
        body = "\n\n".join(_notebook_cell(cell) for cell in cells)
    else:
        body = _code_block(location.read_text(), _LANGUAGES.get(location.suffix, "text"))
    return f"{_NOT_SEARCHED}# `{path}`\n\n{body}\n"


def _notebook_cell(cell: dict[str, str]) -> str:
    source = "".join(cell["source"])
    return _code_block(source, "python") if cell["cell_type"] == "code" else source


def _code_block(code: str, language: str) -> str:
    """Return a fenced block, with a fence that is longer than any inside the code."""
    return f"`````{language}\n{code.rstrip()}\n`````"


def _command_list() -> str:
    lines = []
    for group in COMMAND_GROUPS:
        lines.append(f"\n**{group.title}**\n")
        for name, summary in group.commands.items():
            lines.append(f"- [`eagle {name}`](commands/{name}.md): {summary}")
    return "\n".join(lines)


def _command_page(name: str) -> str:
    help_page = command_help(name)
    parts = [f"# eagle {name}", _code_block(help_page.usage, "text")]
    for paragraph in help_page.description.split("\n\n"):
        prose, _, example = paragraph.partition("\n  ")
        parts.append(_as_markdown(prose))
        if example:
            parts.append(_code_block(textwrap.dedent(f"  {example}"), "sh"))
    for section in help_page.sections:
        parts += [f"## {section.title}", _as_markdown(section.description)]
        parts += [_option_entry(option) for option in section.options]
    return "\n\n".join(parts)


def _option_entry(option: Option) -> str:
    """Return an option as one entry of a definition list."""
    spellings = [f"{flag} {option.value}".strip() for flag in option.flags] or [option.value]
    term = ", ".join(f"`{spelling}`" for spelling in spellings)
    definition = _as_markdown(option.help)
    if option.is_required:
        definition += " **Required.**"
    elif option.default is not None:
        definition += f" Default: `{option.default}`."
    return f"{term}\n:   {definition}"


def _as_markdown(help_text: str) -> str:
    """Set the flags in a help text as code, and keep its angle brackets from being read as HTML."""
    as_code = _CODE_SPAN_OR_FLAG.sub(lambda match: f"`{match[0].strip('`')}`", help_text)
    pieces = as_code.split("`")
    pieces[::2] = [prose.replace("<", "&lt;") for prose in pieces[::2]]
    return "`".join(pieces)


def _module_list() -> str:
    return "\n".join(f"- [`{name}`](modules/{name}.md)" for name in PUBLIC_MODULES)


def _module_page(module: griffe.Module) -> str:
    parts = [f"# {module.path}"]
    if module.docstring:
        parts.append(module.docstring.value)
    parts += [f"::: {module.path}.{name}" for name in module.exports or ()]
    return "\n\n".join(parts)
