"""What a command has found, and the one renderer, which prints it as text or as JSON."""

import io
import json
import math
from collections.abc import Callable, Iterable, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Decimal, localcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

from rich import box, table

import confbound as cb
from confbound._text import visible
from confbound.cli._request import DEFAULT_CONFIDENCE, Request
from confbound.cli._terminal import OUT, print_line, print_notice

Panel = Callable[[Any], object]
"""Draws on the matplotlib axes that it is given."""


class Table(NamedTuple):
    """A heading that starts with ">" is aligned to the right, and so is its column."""

    headings: Sequence[str]
    rows: list[Sequence[str]]


class File(NamedTuple):
    """A file to write, and the warnings that go with it once it exists."""

    path: Path
    writer: Callable[[Path], object]
    caveats: Sequence[str]

    def write(self) -> bool:
        """Whether it was written. A failure costs neither the other files nor the report."""
        try:
            self.writer(self.path)
        except Exception as error:
            cause = getattr(error, "strerror", None) or error
            print_notice(f"Error: {self.path} was not written: {cause}")
            return False
        print_notice(f"Wrote {self.path}")
        for caveat in self.caveats:
            print_notice(f"Warning: {caveat}")
        return True


class Report:
    """Each part has words for a person, and as keyword arguments the values behind them.

    Values are always in units of reward. For a problem of costs, the words turn them round.

    Attributes:
        values: The JSON object.
        blocks: The text: runs of facts, tables and paragraphs.
        total, gain: What to call a return, and a rise in it.
        unit: What follows an amount of either.
        uncertified: Whether the command looked for an improvement, and certified none.
    """

    def __init__(self, request: Request, costs: bool = False, average: bool = False) -> None:
        self.request, self.costs = request, costs
        self.unit = " per step" if average else ""
        total, gain = ("cost", "saving") if costs else ("reward" if average else "return", "gain")
        self.total, self.gain = total + self.unit, gain + self.unit
        self.values: dict[str, Any] = {}
        self.blocks: list[dict[str, str] | Table | str] = []
        self.files: list[File] = []
        self.interrupted = False
        self.uncertified = False

    def amount(self, reward: SupportsFloat) -> str:
        """A reward or return, with the sign that the user's table gave it."""
        return nearest(-float(reward) if self.costs else reward)

    def span(self, least: SupportsFloat, most: SupportsFloat) -> str:
        return " to ".join(map(self.amount, (most, least) if self.costs else (least, most)))

    def record(self, **values: Any) -> None:
        self.values |= values

    def fact(self, label: str, text: str, /, **values: Any) -> None:
        self.record(**values)
        if self.blocks and isinstance(self.blocks[-1], dict):
            self.blocks[-1][label] = text
        else:
            self.blocks.append({label: text})

    def paragraph(self, text: str, /, **values: Any) -> None:
        self.record(**values)
        self.blocks.append(text)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[str]], **values: Any) -> None:
        self.record(**values)
        if rows := list(rows):
            self.blocks.append(Table(headings, rows))

    def file(self, path: Path | None, writer: Callable[[Path], object], *caveats: str) -> None:
        if path is not None:
            self.files.append(File(path, writer, caveats))

    def policy_file(
        self, path: Path | None, writer: Callable[[Path], object], *caveats: str
    ) -> None:
        """A file that somebody may deploy, so it is written only if something was certified."""
        if not self.uncertified:
            self.file(path, writer, *caveats)
        elif path is not None:
            print_notice(f"Nothing was certified, so {path} is not written.")

    def picture(self, size: tuple[float, float], *panels: Panel) -> None:
        """What --plot draws, side by side."""
        self.file(self.request.plot, partial(_draw, self.request.title, size, panels))


def render(report: Report, *, as_json: bool) -> None:
    if as_json:
        OUT.out(json.dumps(_strict(report.values), indent=2, allow_nan=False))
        return
    for number, block in enumerate(report.blocks):
        if number:
            print_line()
        if isinstance(block, Table):
            OUT.print(_laid_out(block))
        elif isinstance(block, dict):
            width = max(map(len, block))
            for label, text in block.items():
                print_line(f"{label:<{width}}  {text}")
        else:
            print_line(block)


def _laid_out(block: Table) -> table.Table:
    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in block.headings:
        side = "right" if heading.startswith(">") else "left"
        # Folded, never cut short: part of a number would be another number.
        grid.add_column(heading.removeprefix(">"), justify=side, overflow="fold")
    for row in block.rows:
        grid.add_row(*map(visible, row))
    return grid


def _strict(value: Any) -> Any:
    """Plain data, with None for the infinities that JSON lacks."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _draw(title: str, size: tuple[float, float], panels: Sequence[Panel], path: Path) -> None:
    # Slow to import. A bare figure needs no display.
    from matplotlib.figure import Figure

    page = Figure(figsize=size, layout="constrained")
    page.suptitle(visible(title), parse_math=False)
    (row,) = page.subplots(1, len(panels), squeeze=False, gridspec_kw={"wspace": 0.08})
    for panel, ax in zip(panels, row, strict=True):
        panel(ax)
    # Drawn in memory, since not every backend survives a write that fails.
    picture = io.BytesIO()
    page.savefig(picture, format=path.suffix[1:], dpi=120)
    with cb.io.replacing(path) as file:
        file.write(picture.getvalue())


def basis_in_words(basis: str, confidence: float | None = None, intervals: int = 1) -> str:
    subject = "it holds" if intervals == 1 else f"the {intervals} intervals hold together"
    percent = 100 * (confidence or DEFAULT_CONFIDENCE)
    return {
        "proved": "proved",
        "statistical": f"statistical: {subject} with {percent:.12g}% confidence",
        "estimated": "estimated from samples: no guarantee",
        "as printed": "as printed in the paper, which can be false: no guarantee",
    }[basis]


def verdict(certificate: "cb.Certificate") -> str:
    # JAX must not be imported before `main` has turned on its cache.
    from confbound.numerics import is_guaranteed

    if not certificate.applies:
        return "does not apply"
    if not is_guaranteed(certificate.basis):
        return "no guarantee"
    if float(certificate.lower) > 0:
        return "better"
    return "worse" if float(certificate.upper) < 0 else "undecided"


def from_to(certificate: "cb.Certificate") -> str:
    return f"from {down(certificate.lower)} to {up(certificate.upper)}"


def _rounded(rounding: str, value: SupportsFloat) -> str:
    """Four decimals, or four digits where decimals would hide the sign or run too long."""
    value = float(value)
    if not math.isfinite(value):
        return str(value)
    if value == 0:
        return "0.0000"
    with localcontext(rounding=rounding):
        return format(Decimal(value), ".4f" if 1e-3 <= abs(value) < 1e9 else ".3e")


nearest = partial(_rounded, ROUND_HALF_EVEN)
# A bound is rounded outwards, so that what is printed is still true.
down = partial(_rounded, ROUND_FLOOR)
up = partial(_rounded, ROUND_CEILING)
