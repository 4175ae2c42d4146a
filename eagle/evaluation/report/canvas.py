"""The style and the layout that all the plots share.

A plot begins with `new_plot` and ends with `finish_plot`. Every plot is equally wide, and each kind
of label has a share of that width. Labels that need more lines make the plot taller, so that the
area for the data stays about the same.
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

# These are the colours of the Okabe-Ito palette, which colour-blind readers can tell apart.
COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777"]
STYLE: Any = {
    "text.parse_math": False,  # A run's name may have dollar signs, which are not mathematics.
    "text.usetex": False,
    "font.size": FONT_SIZE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "legend.frameon": False,
}
# A reference line, such as the speed of plain decoding, is drawn in this style.
REFERENCE_LINE: dict[str, Any] = {"color": "black", "linewidth": 0.6, "linestyle": ":"}

# All widths, heights and gaps are in points.
_POINTS_PER_INCH = 72
_PLOT_WIDTH = 388
_PLOT_HEIGHT = 224  # The legend adds to this height.
_DATA_WIDTH = 300  # The area inside the axes is about this wide.
_DATA_HEIGHT = 170
_LINE_HEIGHT = 1.25 * FONT_SIZE
# A title is wrapped to this width as measured in the labels' font. In its own larger, bold font it
# comes out a third wider.
_TITLE_WIDTH = 190
_ROW_LABEL_WIDTH = 125
_SLANTED_LABEL_WIDTH = 100
_MIN_WRAPPED_LABEL_WIDTH = 70
_LEGEND_WIDTH = 370
_LEGEND_KEY_WIDTH = 26  # The key is the coloured mark before each label.
_LEGEND_COLUMN_GAP = 18
_LEGEND_ROW_GAP = 5

_MAX_LEGEND_COLUMNS = 4
_MAX_LABEL_LINES = 3
_ROW_GAP_IN_LINES = 0.4
_SLANTED_SPACING_IN_LINES = 1.2  # Slanted labels that are any closer would touch.


class _Plot(Figure):
    """A figure that a notebook can show without pyplot."""

    def _repr_svg_(self) -> str:
        svg = StringIO()
        # Text is saved as text, not as outlines. The fixed hash salt and the missing date make the
        # SVG identical for identical data.
        style = STYLE | {"svg.fonttype": "none", "svg.hashsalt": "eagle"}
        with matplotlib.rc_context(style), missing_glyphs_allowed():
            self.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        return svg.getvalue()


def new_plot(title: str, x_label: str = "", y_label: str = "") -> tuple[Figure, Axes]:
    """Return an empty figure of the standard size, and its axes."""
    size_in_inches = (_PLOT_WIDTH / _POINTS_PER_INCH, _PLOT_HEIGHT / _POINTS_PER_INCH)
    figure = _Plot(figsize=size_in_inches, layout="constrained")
    axes = figure.add_subplot()
    title = wrapped(title, _TITLE_WIDTH)
    axes.set(
        title=title, xlabel=wrapped(x_label, _DATA_WIDTH), ylabel=wrapped(y_label, _DATA_HEIGHT)
    )
    _add_height(axes, (line_count(title) - 1) * _LINE_HEIGHT)
    return figure, axes


def finish_plot(figure: Figure, legend: Mapping[str, Any]) -> Figure:
    """Add a legend below a plot. `legend` maps each label to its line, bars or markers.

    If nothing was drawn, the plot says that the files have no data for it.
    """
    axes = figure.axes[0]
    if not legend:
        axes.set_axis_off()
        axes.text(0.5, 0.5, "these files do not record this", ha="center", transform=axes.transAxes)
        return figure

    labels = fitted_labels(list(legend), _LEGEND_WIDTH - _LEGEND_KEY_WIDTH, _MAX_LABEL_LINES)
    column_width = _LEGEND_KEY_WIDTH + max(map(drawn_width, labels)) + _LEGEND_COLUMN_GAP
    fitting_columns = int((_LEGEND_WIDTH + _LEGEND_COLUMN_GAP) / column_width)
    columns = max(1, min(fitting_columns, _MAX_LEGEND_COLUMNS))
    rows = math.ceil(len(labels) / columns)
    extra_lines = sum(line_count(label) - 1 for label in labels)
    _add_height(axes, (rows + extra_lines) * _LINE_HEIGHT + rows * _LEGEND_ROW_GAP)
    figure.legend(legend.values(), labels, loc="outside lower center", ncols=columns)
    return figure


def label_rows(axes: Axes, names: Sequence[str], step: int = 1) -> None:
    """Write `names` beside the vertical axis, at the positions 0, `step`, 2 * `step` and so on."""
    labels = fitted_labels(names, _ROW_LABEL_WIDTH, _MAX_LABEL_LINES)
    row_height = (max(map(line_count, labels), default=1) + _ROW_GAP_IN_LINES) * _LINE_HEIGHT
    _add_height(axes, max(0.0, len(labels) * row_height - _DATA_HEIGHT))
    axes.set_yticks(range(0, step * len(labels), step), labels)


def label_columns(
    axes: Axes, names: Sequence[str], step: int = 1, width_share: float = 1.0
) -> None:
    """Write `names` below the horizontal axis. They are slanted if they have too little room.

    The names are put at the positions 0, `step`, 2 * `step` and so on. `width_share` is the width
    of this plot's data, as a share of the usual width.
    """
    positions = range(0, step * len(names), step)
    column_width = width_share * _DATA_WIDTH / max(1, len(names))
    label_width = column_width - FONT_SIZE
    fit_on_one_line = all(drawn_width(name) <= label_width for name in names)
    if fit_on_one_line or label_width >= _MIN_WRAPPED_LABEL_WIDTH:
        labels = fitted_labels(names, label_width, _MAX_LABEL_LINES)
        _add_height(axes, (max(map(line_count, labels), default=1) - 1) * _LINE_HEIGHT)
        axes.set_xticks(positions, labels)
        return

    labels = fitted_labels(names, _SLANTED_LABEL_WIDTH)
    degrees = _flattest_angle(column_width)
    _add_height(axes, max(map(drawn_width, labels)) * math.sin(math.radians(degrees)))
    axes.set_xticks(
        positions, labels, rotation=degrees, ha="right", va="center", rotation_mode="anchor"
    )


def _flattest_angle(column_width: float) -> int:
    """Return the smallest of 30, 45 and 90 degrees at which neighbouring labels do not touch."""
    for degrees in (30, 45):
        distance_between_labels = column_width * math.sin(math.radians(degrees))
        if distance_between_labels > _SLANTED_SPACING_IN_LINES * _LINE_HEIGHT:
            return degrees
    return 90


def _add_height(axes: Axes, points: float) -> None:
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.set_figheight(figure.get_figheight() + points / _POINTS_PER_INCH)
