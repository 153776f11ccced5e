"""The interval of a sequential test, as the trials came in."""

import numpy as np
from matplotlib.axes import Axes

from confbound.numerics import Certificate
from confbound.plot._axes import given_or_new, whole_ticks


def trials(history: Certificate, *, margin: float = 0.0, ax: Axes | None = None) -> Axes:
    """Draws the interval on the gain after each step, and the mean gain so far.

    Args:
        history: A batch of certificates from a sequential test. `trials.run` and `replay` give one,
            and so does a `lax.scan` of `step`.
        margin: The loss that you would put up with, which gets a line.
        ax: Where to draw. By default, on a new figure.

    Returns:
        The axes.

    Examples:
        >>> import confbound as cb
        >>> test = cb.trials.sequential(budget=20, return_range=(0, 1))
        >>> _, history = test.replay([0] * 20, [1] * 20)
        >>> cb.plot.trials(history).get_xlabel()
        'pairs of trials'
    """
    pairs = np.asarray(history.details.get("pairs", 0) if isinstance(history, Certificate) else 0)
    if pairs.ndim != 1:
        raise ValueError("history must hold a certificate for each step, like `run(...).history`.")
    ax = given_or_new(ax)
    ends = np.asarray(history.lower), np.asarray(history.upper)
    ax.fill_between(pairs, *ends, step="mid", alpha=0.3, label="certified interval")
    ax.plot(pairs, history.details["mean"], drawstyle="steps-mid", label="mean so far")
    ax.axhline(0, color="0.3", linewidth=0.8)
    if margin:
        ax.axhline(-margin, color="0.3", linewidth=0.8, linestyle="--", label="margin")
    ax.set(
        xlabel="pairs of trials", ylabel="wins less losses" if history.about == "wins" else "gain"
    )
    whole_ticks(ax.xaxis)
    ax.legend(frameon=False)
    return ax
