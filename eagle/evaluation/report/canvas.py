"""The style and the frame that all the plots share."""

from collections.abc import Mapping, Sequence
from io import StringIO
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from eagle.utils.sequences import common_prefix_length

# The Okabe-Ito palette.
COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777"]
STYLE: Any = {
    "text.parse_math": False,  # A name with dollar signs is not mathematics.
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "legend.frameon": False,
}
_LONGEST_LABEL = 36


class _Plot(Figure):
    """A figure that a notebook can show without pyplot."""

    def _repr_svg_(self) -> str:
        text = StringIO()
        with matplotlib.rc_context(STYLE | {"svg.fonttype": "none", "svg.hashsalt": "eagle"}):
            self.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
        return text.getvalue()


def start(title: str, across: str, up: str) -> tuple[Figure, Axes]:
    figure = _Plot(figsize=(5.4, 3.3), layout="constrained")
    axes = figure.add_subplot()
    axes.set(title=title, xlabel=across, ylabel=up)
    return figure, axes


def finish(figure: Figure, handles: Mapping[str, Any]) -> Figure:
    if handles:
        labels = short_labels([*handles], 2 * _LONGEST_LABEL)
        columns = max(1, min(4, 84 // (max(map(len, labels)) + 6)))
        figure.set_figheight(3.1 + 0.2 * -(-len(labels) // columns))
        figure.legend(handles.values(), labels, loc="outside lower center", ncols=columns)
    else:
        axes = figure.axes[0]
        axes.set_axis_off()
        axes.text(0.5, 0.5, "these files do not record this", ha="center", transform=axes.transAxes)
    return figure


def short_labels(texts: Sequence[str], longest: int = _LONGEST_LABEL) -> list[str]:
    """Shorten the texts that are too long, and keep the part in which similar ones differ."""
    texts = ["".join(char if char.isprintable() else " " for char in text) for text in texts]
    labels = [_excerpt(text, 0, longest) for text in texts]
    for label in {label for label in labels if labels.count(label) > 1}:
        alike = [n for n, each in enumerate(labels) if each == label]
        for n in alike:
            others = [texts[other] for other in alike if other != n]
            shared = max(common_prefix_length(texts[n], other) for other in others)
            labels[n] = _excerpt(texts[n], max(0, shared - longest // 8), longest)
    is_unique = len({*labels}) == len(labels)
    return labels if is_unique else [f"{n}: {label}" for n, label in enumerate(labels, 1)]


def _excerpt(text: str, start: int, longest: int) -> str:
    """Keep the text from `start` on, and its end, which holds marks such as (lossy)."""
    if len(text) <= longest:
        return text
    text = f"…{text[start:]}" if start else text
    head = longest // 2 if start else longest // 3
    return text if len(text) <= longest else f"{text[:head]}…{text[head + 1 - longest :]}"
