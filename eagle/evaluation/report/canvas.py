"""The style and the frame that all the plots share.

Every plot is equally wide, and each kind of label has a share of that width. Labels that need more
lines make the plot taller, so that the area for the data stays about the same.
"""

import math
from collections.abc import Mapping, Sequence
from io import StringIO
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from eagle.evaluation.report.labels import (
    FONT_SIZE,
    drawn_width,
    fitted_labels,
    line_count,
    missing_glyphs_allowed,
    wrapped,
)

# The Okabe-Ito palette.
COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777"]
STYLE: Any = {
    "text.parse_math": False,  # A name with dollar signs is not mathematics.
    "text.usetex": False,
    "font.size": FONT_SIZE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "legend.frameon": False,
}
# These sizes are in points.
_POINTS_PER_INCH = 72
_PLOT_WIDTH = 388
_PLOT_HEIGHT = 224  # Without the legend.
_DATA_WIDTH = 300  # About what the data get of those two.
_DATA_HEIGHT = 170
_LINE_HEIGHT = 1.25 * FONT_SIZE
_TITLE_WIDTH = 190  # As measured in the labels' font. The title's is a third wider.
_ROW_LABEL_WIDTH = 125
_SLANTED_LABEL_WIDTH = 100
_NARROWEST_WRAPPED_LABEL = 70
_LEGEND_WIDTH = 370
_LEGEND_KEY_WIDTH = 26  # The coloured mark before a label.
_LEGEND_COLUMN_GAP = 18
_LEGEND_ROW_GAP = 5
_MOST_LEGEND_COLUMNS = 4


class _Plot(Figure):
    """A figure that a notebook can show without pyplot."""

    def _repr_svg_(self) -> str:
        text = StringIO()
        style = STYLE | {"svg.fonttype": "none", "svg.hashsalt": "eagle"}
        with matplotlib.rc_context(style), missing_glyphs_allowed():
            self.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
        return text.getvalue()


def start(title: str, across: str, up: str) -> tuple[Figure, Axes]:
    size = _PLOT_WIDTH / _POINTS_PER_INCH, _PLOT_HEIGHT / _POINTS_PER_INCH
    figure = _Plot(figsize=size, layout="constrained")
    axes = figure.add_subplot()
    title = wrapped(title, _TITLE_WIDTH)
    axes.set(title=title, xlabel=wrapped(across, _DATA_WIDTH), ylabel=wrapped(up, _DATA_HEIGHT))
    _grow(axes, (line_count(title) - 1) * _LINE_HEIGHT)
    return figure, axes


def finish(figure: Figure, handles: Mapping[str, Any]) -> Figure:
    """Add a legend of `handles` below the plot. Without any, say that there is nothing to show."""
    axes = figure.axes[0]
    if not handles:
        axes.set_axis_off()
        axes.text(0.5, 0.5, "these files do not record this", ha="center", transform=axes.transAxes)
        return figure
    labels = fitted_labels([*handles], _LEGEND_WIDTH - _LEGEND_KEY_WIDTH, lines=3)
    column_width = _LEGEND_KEY_WIDTH + max(map(drawn_width, labels)) + _LEGEND_COLUMN_GAP
    fitting_columns = int((_LEGEND_WIDTH + _LEGEND_COLUMN_GAP) / column_width)
    columns = max(1, min(fitting_columns, _MOST_LEGEND_COLUMNS))
    rows = math.ceil(len(labels) / columns)
    lines = rows + sum(line_count(label) - 1 for label in labels)
    _grow(axes, lines * _LINE_HEIGHT + rows * _LEGEND_ROW_GAP)
    figure.legend(handles.values(), labels, loc="outside lower center", ncols=columns)
    return figure


def label_rows(axes: Axes, names: Sequence[str], step: int = 1) -> None:
    """Write `names` beside the vertical axis, at 0, `step`, twice that and so on."""
    labels = fitted_labels(names, _ROW_LABEL_WIDTH, lines=3)
    row_height = (max(map(line_count, labels), default=1) + 0.4) * _LINE_HEIGHT
    _grow(axes, max(0.0, len(labels) * row_height - _DATA_HEIGHT))
    axes.set_yticks(range(0, step * len(labels), step), labels)


def label_columns(
    axes: Axes, names: Sequence[str], step: int = 1, width_share: float = 1.0
) -> None:
    """Write `names` below the horizontal axis, level if they have the room and else slanted.

    `width_share` is how much of the usual width the plot's data have.
    """
    positions = range(0, step * len(names), step)
    column_width = width_share * _DATA_WIDTH / max(1, len(names))
    room = column_width - FONT_SIZE
    if room >= _NARROWEST_WRAPPED_LABEL or all(drawn_width(name) <= room for name in names):
        labels = fitted_labels(names, room, lines=3)
        _grow(axes, (max(map(line_count, labels), default=1) - 1) * _LINE_HEIGHT)
        axes.set_xticks(positions, labels)
        return
    labels = fitted_labels(names, _SLANTED_LABEL_WIDTH)
    # Two slanted neighbours lie apart by the column's width times the sine of their angle.
    sines = {degrees: math.sin(math.radians(degrees)) for degrees in (30, 45, 90)}
    angle = next((a for a, sine in sines.items() if column_width * sine > 1.2 * _LINE_HEIGHT), 90)
    _grow(axes, max(map(drawn_width, labels)) * sines[angle])
    axes.set_xticks(
        positions, labels, rotation=angle, ha="right", va="center", rotation_mode="anchor"
    )


def _grow(axes: Axes, points: float) -> None:
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.set_figheight(figure.get_figheight() + points / _POINTS_PER_INCH)
