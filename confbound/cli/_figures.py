"""The pictures that --plot writes. They need no display."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from confbound.cli._terminal import tell


@contextmanager
def figure(
    path: Path, title: str, size: tuple[float, float], panels: int = 1
) -> Iterator[list[Axes]]:
    """Axes side by side, which are written to `path` once they are drawn."""
    page = Figure(figsize=size, layout="constrained")
    page.suptitle(title, parse_math=False)
    yield list(page.subplots(1, panels, squeeze=False, gridspec_kw={"wspace": 0.08})[0])
    page.savefig(path, dpi=120)
    tell(f"Wrote {path}")
