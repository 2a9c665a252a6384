"""How charts look, and how they become SVG whose words stay words."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, MUTED, RULE, RED = "#1d2733", "#667085", "#e3e7ed", "#d92d20"
# No colour is near RED, which marks failures. The last is also for the groups that are merged.
COLOURS = ("#2f6fd0", "#12a594", "#e9a23b", "#8a63d2", "#56b4e9", "#7a9a2e", "#c77dab", "#98a2b3")
WIDE_INCHES, HALF_INCHES = 11.0, 5.3
_RASTER_DPI = 150
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",  # the browser sets the text, in whatever script it is
    "svg.hashsalt": "bagflow",
    "font.size": 9,
    "text.color": INK,
    "axes.edgecolor": RULE,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": RULE,
    "legend.frameon": False,
    "xtick.color": RULE,
    "ytick.color": RULE,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
}


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """The style of all charts. It overrides the user's matplotlibrc, which might hand names to TeX."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def new_chart(width_inches: float, height_inches: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width_inches, height_inches), layout="constrained")
    return figure, figure.add_subplot()


def as_svg(figure: Figure) -> str:
    document = io.StringIO()
    figure.savefig(
        document, format="svg", dpi=_RASTER_DPI, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + document.getvalue().partition("<svg")[2]
