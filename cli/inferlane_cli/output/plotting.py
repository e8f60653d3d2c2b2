"""Draws latency against throughput. matplotlib comes with the `plot` extra, and is imported when needed."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from inferlane_schemas.errors import SetupError, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Each series is a list of (requests a second, latency in milliseconds), joined in the order given.
Panel = Mapping[str, Sequence[tuple[float, float]]]

_SUFFIXES = (".png", ".svg", ".pdf")
_COLUMNS = 3
_MARKERS = "os^Dv<>P"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# Names are shown as they are, never as TeX, and the same figures give the same file.
_SETTINGS = {"text.parse_math": False, "text.usetex": False, "svg.hashsalt": "inferlane", "font.size": 9}
_NO_DATE = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}


def check_plot(path: Path) -> None:
    """Raise SetupError if no plot could be written there. Call it before a long measurement."""
    if path.suffix.lower() not in _SUFFIXES:
        raise SetupError(printable(f"cannot draw {path}; end the plot's name in {' or '.join(_SUFFIXES)}"))
    if not find_spec("matplotlib"):
        raise SetupError("a plot needs the plot extra; install it with: pip install 'inferlane[plot]'")
    if os.path.isdir(path) or not os.access(path.parent, os.W_OK | os.X_OK):  # noqa: PTH112
        raise SetupError(printable(f"cannot write {path}; name a file in a folder that you may write to"))


def latency_plot(path: Path | str, panels: Mapping[str, Panel]) -> None:
    """Write a chart for each title, as PNG, SVG or PDF. A series name keeps its colour across them."""
    check_plot(path := Path(path))
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for panel in panels.values() for name in panel))
    rows = math.ceil(len(panels) / _COLUMNS)
    columns = math.ceil(len(panels) / rows)
    width, height = (6.4, 4.2) if len(panels) == 1 else (4.2 * columns, 3.3 * rows)
    with rc_context(_SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type, unused-ignore]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, height), layout="constrained")
        for number, (title, panel) in enumerate(panels.items(), 1):
            _draw(figure.add_subplot(rows, columns, number), title, panel, names)
        try:
            figure.savefig(path, dpi=150, metadata=_NO_DATE.get(path.suffix.lower()))
        except OSError as error:
            raise SetupError(printable(f"cannot write {path}: {error.strerror}")) from None


def _draw(axes: "Axes", title: str, panel: Panel, names: Sequence[str]) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

    lines, latencies = [], []
    for name, series in panel.items():
        points = [(rate, ms) for rate, ms in series if math.isfinite(rate) and 0 < ms < math.inf]
        latencies += [ms for _, ms in points]
        style = names.index(name)
        lines += axes.plot(
            [rate for rate, _ in points],
            [ms for _, ms in points],
            color=_COLORS[style % len(_COLORS)],
            marker=_MARKERS[style % len(_MARKERS)],
            markersize=4,
        )
    low, high = min(latencies, default=1), max(latencies, default=1)
    axes.set(title=printable(title), xlabel="requests a second", ylabel="latency, ms")
    axes.set(ylim=(low / 1.6, high * 1.6), yscale="log")
    axes.set_xlim(left=0)
    plain = FuncFormatter(lambda value, _: f"{value:,.10g}")
    axes.xaxis.set(major_locator=MaxNLocator(5, steps=[1, 2, 5, 10]), major_formatter=plain)
    ticks = LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,))
    axes.yaxis.set(major_locator=ticks, major_formatter=plain, minor_formatter=NullFormatter())
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    # Pass the names explicitly, since matplotlib otherwise leaves out those that start with an underscore.
    axes.legend(
        lines, [printable(name) for name in panel], fontsize="small", framealpha=0.6, edgecolor="none"
    )
