"""`confbound trials`: a table of real trials, and the verdict on the candidate.

With --budget, the user declares that the rows are in the order of the trials, and they get the
sequential test. The budget is never taken from the number of rows: a table that grows would then
get a new test each day, and the chances of failure would add up. Without --budget, the rows get
`certify_returns`, to which their order makes no difference.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import confbound as cb
from confbound.cli._report import Report, basis_in_words, from_to, nearest
from confbound.cli._request import DEFAULT_CONFIDENCE, Request
from confbound.cli._terminal import wait_for

if TYPE_CHECKING:
    from confbound.io import Trials

_SIDES = "current", "candidate"
_PASSING = "better", "wins more often", "no worse than the margin"


class Finding(NamedTuple):
    """A certificate, and how it came about.

    Attributes:
        outcomes: Each side's that were used, with NaN for a lost trial.
        history: The certificate after each step of a sequential test.
    """

    certificate: cb.Certificate
    method: str
    outcomes: list[np.ndarray]
    history: cb.Certificate | None = None


_METHODS = {
    "sequential": "a sequential test, on the rows in their order",
    "pairs": "pairs in any order. If the rows are in the order of the trials, --budget is tighter",
    "sorted": "a bound for each policy, since both look sorted. If the two policies' trials are "
    "independent, --unpaired is tighter",
    "two lists": "two independent lists in any order. If the rows are in the order of the trials, "
    "--budget is tighter",
}


def trials(request: Request) -> Report:
    """Reads the table, and reports on it."""
    if len(request.problem) > 1:
        raise ValueError("Give one table, with the trials of both policies in it.")
    if request.budget is not None:
        request.refuse("--unpaired", "--budget pairs the trials in their order")
    table: Trials = wait_for(
        "Reading",
        lambda: cb.io.read_trials(
            request.title,
            request.current,
            request.candidate,
            limits=(-math.inf, math.inf) if request.wins else request.return_range or (0, 1),
            costs=request.lower_is_better,
            columns=request.columns,
            ignore=request.ignored,
        ),
    )
    confidence = DEFAULT_CONFIDENCE if request.confidence is None else request.confidence
    if not 0 < confidence < 1:
        raise ValueError(f"--confidence must be between 0 and 1, not {confidence:g}.")
    # The candidate may have been picked for its results, so all of them share the risk.
    options = {
        "confidence": 1 - (1 - confidence) / (1 + len(table.rivals)),
        "return_range": _range_of(table, request),
        "wins": request.wins,
        "margin": request.margin,
    }
    judge = _in_any_order if request.budget is None else _in_order
    found = wait_for("Betting", lambda: judge(table, request, options))
    return _report(request, table, found, confidence)


def _range_of(table: "Trials", request: Request) -> tuple[float, float] | None:
    """Returns the range of the outcomes as rewards, and raises if a trial is outside it."""
    if request.wins:
        request.refuse("--return-range", "--wins needs no range")
        if table.shares_seeds:
            raise ValueError(
                "--wins needs pairs that are independent, but these tasks share their seeds. "
                "Judge one task at a time, or give --return-range."
            )
        return None
    if request.return_range is None and not table.are_successes:
        raise ValueError(
            "Give --return-range LO HI, the least and the greatest outcome that is possible, as in "
            "--return-range 0 1. If there are no limits, --wins compares the chance of winning."
        )
    least, greatest = request.return_range or (0, 1)
    rewards, rows = table.frame[["outcome", "row"]].to_numpy().T
    outcomes = 0 - rewards if request.lower_is_better else rewards
    if (is_outside := (outcomes < least) | (outcomes > greatest)).any():
        first = is_outside.argmax()
        raise ValueError(
            f"{table.origin}, row {rows[first]:.0f}: the outcome {outcomes[first]:.15g} is outside "
            f"--return-range {least:g} {greatest:g}, which must hold every one that is possible."
        )
    largest = np.abs(outcomes).max(where=~np.isnan(outcomes), initial=0)
    # A workbook stores 90% as 0.9, and a duration as a share of a day.
    if 0 < largest <= min((greatest - least) / 100, 2 * request.margin):
        raise ValueError(
            f"{table.origin}: no outcome is larger than {largest:.3g}, so --return-range and "
            "--margin seem to be in another unit. Give them in that of the stored numbers."
        )
    return (-greatest, -least) if request.lower_is_better else (least, greatest)


def _in_order(table: "Trials", request: Request, options: dict[str, Any]) -> Finding:
    """Plays the sequential test up to the last whole round. A gap before that is a lost trial."""
    assert request.budget is not None
    remedy = "If the order is not known, leave out --budget."
    if table.disorder is not None:
        raise ValueError(f"{table.disorder} {remedy}")
    outcomes = table.rounds()
    is_whole = ~np.isnan(outcomes).any(0)
    if not is_whole.all(-1).any():
        rarest = table.tasks[is_whole.sum(0).argmin()]
        of_task = f" of every task, and has the fewest of {rarest!r}" * (len(table.tasks) > 1)
        raise ValueError(f"{table.origin} has no finished pair{of_task}.")
    outcomes = outcomes[:, : np.flatnonzero(is_whole.all(-1))[-1] + 1]
    rounds = _independent(table, outcomes)
    budget = max(1, request.budget * rounds.shape[2] // outcomes.shape[2])
    test = cb.trials.sequential(budget=budget, tasks=rounds.shape[2], **options)
    try:
        state, history = test.replay(*np.ma.masked_invalid(rounds))
    except cb.trials.Unordered as error:
        raise ValueError(f"{table.origin}: {error.cause} {remedy}") from None
    if not state.certificate.applies:
        raise ValueError(f"{table.origin}: {cb.trials.Unordered.cause} {remedy}")
    return Finding(state.certificate, "sequential", list(outcomes), history)


def _independent(table: "Trials", outcomes: np.ndarray) -> np.ndarray:
    """Makes each round of `[2, rounds, tasks]` one pair, if its tasks depend on each other."""
    return outcomes.mean(2, keepdims=True) if table.shares_seeds else outcomes


def _in_any_order(table: "Trials", request: Request, options: dict[str, Any]) -> Finding:
    """Certifies from all the trials at once. Every empty outcome is a lost trial.

    That holds even at the foot of a column, since a spreadsheet sorts the empty cells to there.
    """
    counts = table.frame.groupby(["side", "task"]).size().unstack(fill_value=0).to_numpy()
    if (counts != counts[:, :1]).any():
        if_random = " If each trial's task was drawn at random, --ignore that column."
        raise ValueError(
            f"{table.origin}: some tasks have more trials than others, which could bias the "
            "comparison. Give each as many, or give --budget to judge the whole rounds so far."
            + ("" if table.tasks_differ else if_random)
        )
    if table.shares_seeds:
        request.refuse("--unpaired", "the table's trials share their seeds")
    is_paired = table.has_pairs and not request.unpaired
    if is_paired:
        sides = table.rounds()
        judged = _independent(table, sides).reshape(2, -1)
    else:
        judged = sides = [x.to_numpy() for _, x in table.frame.groupby("side")["outcome"]]
    certificate = cb.trials.in_any_order(*judged, paired=is_paired, **options)
    method = "pairs" if certificate.details["paired"] else "sorted" if is_paired else "two lists"
    return Finding(certificate, method, list(sides))


def _report(request: Request, table: "Trials", found: Finding, confidence: float) -> Report:
    """Words the finding."""
    report = Report(request, costs=request.lower_is_better)
    certificate, verdict = (
        found.certificate,
        cb.trials.verdict_on(found.certificate, request.margin),
    )
    report.uncertified = verdict not in _PASSING
    report.fact("Table", request.title, table=request.title)
    direction = f"{'lower' if request.lower_is_better else 'higher'} is better"
    of_column = "" if table.heading is None else f"{table.heading!r}, where "
    report.fact("Outcome", of_column + direction)
    is_waiting = found.history is not None and table.frame["round"] >= len(found.history)
    waiting = int(np.sum(is_waiting))
    for side, name, outcomes in zip(_SIDES, table.names, found.outcomes, strict=True):
        finished = outcomes[~np.isnan(outcomes)]
        mean, lost = finished.mean() if finished.size else math.nan, outcomes.size - finished.size
        text = f"{name}: " * (name.casefold() != side)
        text += f"a mean of {report.amount(mean)} in {finished.size:,} trials"
        text += f", and {lost:,} lost, which count as the worst case" * (lost > 0)
        values = {"name": name, "mean": mean, "trials": finished.size, "lost": lost}
        report.fact(side.capitalize(), text, **{side: values})
    report.record(
        tasks=len(table.tasks), waiting=waiting, budget=request.budget, margin=request.margin
    )
    if any(table.tasks):
        note = ". They share their seeds, so each round is one sample" * table.shares_seeds
        report.fact("Tasks", f"{cb.io.listing(table.tasks)}, in equal shares, and no others{note}")
    if waiting:
        report.fact("Waiting", f"{waiting:,} trials after the last finished pair or round")
    report.record(rivals=table.rivals)
    if table.rivals:
        note = "could have been the candidate, and so share the risk. --ignore a column that is not"
        report.fact("Others", f"{cb.io.listing(table.rivals)} {note}")
    report.fact("Method", _METHODS[found.method], method=found.method)
    if found.history is not None:
        report.fact("Pairs", f"{found.outcomes[0].size:,}, of a budget of {request.budget:,}")
    quantity = "wins less losses" if request.wins else report.gain
    note = ", as a share of pairs. This says nothing about the mean" * request.wins
    ends = {"lower": certificate.lower, "upper": certificate.upper}
    report.fact(quantity.capitalize(), from_to(certificate) + note, wins=request.wins, **ends)
    basis = basis_in_words(certificate.basis, confidence, 1 + len(table.rivals))
    report.fact("Basis", basis, basis=certificate.basis, confidence=confidence)
    of_margin = f" of {nearest(request.margin)}" * verdict.endswith("margin")
    report.fact("Verdict", verdict + of_margin, verdict=verdict)
    report.picture((7, 4), lambda ax: _draw(ax, request, table, found, quantity))
    return report


def _draw(ax: Any, request: Request, table: "Trials", found: Finding, quantity: str) -> None:
    """Draws the interval as the trials came in or, if their order is not known, just the last."""
    if found.history is None:
        cb.plot.intervals({table.names[1]: found.certificate}, ax, quantity)
        ax.set_xlabel(quantity)
    else:
        cb.plot.trials(found.history, margin=request.margin, ax=ax).set_ylabel(quantity)
