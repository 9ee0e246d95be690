"""What all charts share. matplotlib is an extra, imported only when a chart is asked for."""

from pathlib import Path
from typing import Any

from tracegraph.cli import streams
from tracegraph.core.base.errors import UsageError
from tracegraph.core.base.extras import require
from tracegraph.core.base.text import printable

FORMATS = (".png", ".svg", ".pdf")
# Okabe and Ito's colours, which stay distinct with any common colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")


def check_plot(target: Path | None) -> None:
    """Fail before the trace is read, if the chart could not be drawn."""
    if target is not None:
        if target.suffix.lower() not in FORMATS:
            raise UsageError(f"--plot writes {', '.join(FORMATS)} files, not {target.name!r}")
        require("matplotlib.figure", "plot", "--plot")


def new_figure(width_inches: float, height_inches: float) -> Any:
    """A figure that needs no display."""
    module = require("matplotlib.figure", "plot", "--plot")
    return module.Figure(figsize=(width_inches, height_inches), dpi=130, layout="constrained")


def literal(text: str) -> str:
    """Trace text that matplotlib will not read as mathematics."""
    return printable(text).replace("$", r"\$")


def save_figure(figure: Any, target: Path) -> None:
    with streams.open_output(target) as file:
        figure.savefig(file, format=target.suffix.lower().removeprefix("."))
