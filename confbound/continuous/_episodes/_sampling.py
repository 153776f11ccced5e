"""The plan for sampling: how many paired episodes to run, for how long, and in how many rounds."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from confbound.continuous._system._constraints import SimulatedConstraint
from confbound.continuous._system._system import System, check_system, horizon_for
from confbound.numerics import Basis, as_array, as_count, concrete, refuse_large

DEFAULT_SAMPLES = 4096
# The longest horizon leaves out this share of one step's reward, divided by the number of samples.
_NEGLECTED = 0.01
# These are the rounds to aim at, and the fewest episodes in one. A verdict is often clear after a
# few dozen episodes, so it gets smaller rounds. They would save an accelerator no time.
_ROUNDS = 16, 256
_ROUNDS_TO_A_VERDICT = 64, 32


class Sampling(eqx.Module):
    """Holds the checked options of `certify`, whose docstring describes the other fields.

    Attributes:
        longest: The most steps that any episode is run for.
        shortest: The fewest steps that episodes are run for, because the constraints need them.
        ends_by: An environment's own limit on steps, if the certificate relies on it.
        hurdle: The gain that an update must beat, if sampling stops once its verdict is clear.
    """

    samples: int = eqx.field(static=True)
    horizon: int | None = eqx.field(static=True)
    longest: int = eqx.field(static=True)
    stop_at_sign: bool = eqx.field(static=True, default=False)
    stop_at_width: Float[Array, ""] | None = None
    ends_by: int | None = eqx.field(static=True, default=None)
    shortest: int = eqx.field(static=True, default=1)
    estimate: bool = eqx.field(static=True, default=False)
    hurdle: Float[Array, ""] | None = None

    @property
    def basis(self) -> Basis:
        """Returns what a certificate from these episodes rests on."""
        return "estimated" if self.estimate else "statistical"

    @property
    def rounds(self) -> int:
        """Returns the number of batches in which the episodes are run.

        It aims at a fixed number, within limits on the size of a batch. An accelerator takes larger
        ones.
        """
        on_cpu = jax.default_backend() == "cpu"
        rounds, fewest = _ROUNDS_TO_A_VERDICT if on_cpu and self.hurdle is not None else _ROUNDS
        per_round = int(np.clip(self.samples // rounds, fewest, 1024 if on_cpu else 2**15))
        return math.ceil(self.samples / per_round)

    @property
    def per_round(self) -> int:
        """Returns the episodes in each round. The last round may have a few to spare."""
        return math.ceil(self.samples / self.rounds)


def checked_sampling(
    system: System,
    samples: int,
    horizon: int | None,
    stop_at_sign: bool = False,
    stop_at_width: Any = None,
    constraints: tuple[SimulatedConstraint, ...] = (),
    estimate: bool = False,
) -> Sampling:
    """Checks the system and a user's options for sampling, and works out the episodes' length."""
    check_system(system)
    samples = as_count("samples", samples)
    longest = horizon_for(system, _NEGLECTED / samples) or system.default_horizon
    # A constraint may have a discount of its own, and then needs episodes of another length.
    lengths = [
        horizon_for(system, _NEGLECTED / samples, constraint.discount) for constraint in constraints
    ]
    shortest = max((steps or longest or 1 for steps in lengths), default=1)
    # `longest` stays None if the discount is traced and there is no time limit.
    longest = longest and max(longest, shortest)
    if horizon is not None:
        horizon = min(as_count("horizon", horizon), system.time_limit or horizon)
        longest = max(horizon, longest or 1)
    if longest is None:
        raise ValueError("horizon must be given when the system's discount is traced.")
    refuse_large(
        f"Keeping {samples:,} episodes of up to {longest:,} steps",
        "Use fewer samples, or set a time_limit.",
        elements=8 * (samples + longest),
    )
    stopping = bool(stop_at_sign), _as_width(stop_at_width)
    return Sampling(
        samples, horizon, longest, *stopping, shortest=shortest, estimate=bool(estimate)
    )


def _as_width(width: Any) -> Array | None:
    """Checks the `stop_at_width` argument, and returns it as an array."""
    if width is None:
        return None
    array = as_array("stop_at_width", width, float)
    if array.ndim or ((known := concrete(array)) is not None and not 0 < known < float("inf")):
        raise ValueError(f"stop_at_width must be one positive number, not {width}.")
    return array
