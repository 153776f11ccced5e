"""The test that every update on a simulator must pass, on episodes of its own.

A candidate passes if its certified gain is more than the rise in cost, and it is certified to meet
every constraint. If the current params are certified to break a constraint, a candidate that
certainly does better on it passes whatever its gain. The test is a pure function.
"""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from confbound.continuous._adapters._adapted import on_observations
from confbound.continuous._episodes._comparison import certify_posed, posed
from confbound.continuous._episodes._limits import require_limits
from confbound.continuous._episodes._sampling import Sampling, checked_sampling
from confbound.continuous._system._constraints import (
    SimulatedConstraint,
    Standing,
    simulated_constraints,
)
from confbound.continuous._system._params import check_params
from confbound.continuous._system._stack import Stack
from confbound.continuous._system._system import System, check_system
from confbound.numerics import (
    Certificate,
    Compliance,
    checked_certificate,
    complying,
    concrete,
    frozen,
    widened,
)
from confbound.search import Constraint, Cost, Price

Bound = Callable[..., Certificate]


class Decision(NamedTuple):
    """The outcome of testing one candidate.

    Attributes:
        net: The certificate on its gain less the rise in cost, whatever its constraints say.
        compliance: Where it stands with the constraints, or None if there are none.
        is_allowed: Whether it meets each constraint, or reduces the breach of one that is broken.
        is_accepted: Whether it replaces the current params.
    """

    net: Certificate
    compliance: Compliance | None
    is_allowed: Bool[Array, ""]
    is_accepted: Bool[Array, ""]

    @property
    def certificate(self) -> Certificate:
        """Returns the user's certificate, which claims no gain that a constraint rules out."""
        if self.compliance is None:
            return self.net
        return complying(self.net, self.compliance, self.is_allowed)

    def warn_of_breaches(self) -> None:
        """Warns, outside `jit`, of each constraint that the current params certainly break."""
        breaches = None if self.compliance is None else concrete(self.compliance.breaches)
        for index, breach in enumerate(() if breaches is None else breaches):
            if breach > 0:
                warnings.warn(
                    f"The start breaks constraints[{index}] by at least {breach:.3g}. Steps that "
                    "reduce the breach come first, and they may lower the return.",
                    stacklevel=3,
                )


class SimulatorJudge(NamedTuple):
    """A system, and everything that is asked of an update on it.

    Attributes:
        bound: What judges in place of paired episodes, if the user has asked for that.
        stop_early: Whether the episodes stop once the verdict is clear.
    """

    system: System
    sampling: Sampling
    constraints: tuple[SimulatedConstraint, ...]
    price: Price
    bound: Bound | None = None
    stop_early: bool = False

    @staticmethod
    def checked(
        system: System,
        samples: int,
        horizon: int | None,
        cost: Cost | None,
        constraints: Iterable[Constraint],
        estimate: bool = False,
    ) -> "SimulatorJudge":
        """Builds a judge from the arguments of a public function, and checks them."""
        check_system(system)
        checked = on_observations(system, simulated_constraints(system, constraints))
        sampling = checked_sampling(
            system, samples, horizon, constraints=checked, estimate=estimate
        )
        if any(constraint.tail for constraint in checked) and samples < 2:
            raise ValueError("samples must be at least 2 for a constraint on a tail.")
        return SimulatorJudge(system, sampling, checked, Price.of(cost))

    def by(self, judge: str, bound: Bound | None) -> "SimulatorJudge":
        """Returns the judge that the `judge` option of `safe_update` asks for."""
        if judge not in ("episodes", "bound"):
            raise ValueError(f'judge must be "episodes" or "bound", not {judge!r}.')
        if judge == "bound" and (bound is None or self.constraints):
            raise ValueError('judge="bound" needs a bound, and cannot certify constraints.')
        return self._replace(bound=bound if judge == "bound" else None)

    def starting_at(self, params: PyTree) -> "SimulatorJudge":
        """Checks the params that a run starts from, and that the system declares enough."""
        check_params("params", params, params)
        if self.bound is None and not self.sampling.estimate:
            require_limits(self.system, params)
        self.price.check(params)
        return self

    def __call__(
        self, params: PyTree, candidate: PyTree, key: PRNGKeyArray, failure: Array
    ) -> Decision:
        """Tests a candidate. All that it claims holds, except with probability `failure`."""
        params, candidate = frozen((params, candidate))
        old_cost, new_cost = (jnp.asarray(self.price.cost(x)) for x in (params, candidate))
        if self.bound is None:
            hurdle = new_cost - old_cost if self.stop_early else None
            sampling = dataclasses.replace(self.sampling, hurdle=hurdle)
            stack = Stack.of_shared(candidate)
            comparison = posed(self.system, sampling, params, stack, self.constraints)
            gross, standings = certify_posed(comparison, key, failure)
        else:
            claim = self.bound(self.system, params, candidate, key, confidence=1 - failure)
            gross, standings = checked_certificate(claim), []
        return _decided(gross, standings, self.price, old_cost, new_cost)


@eqx.filter_jit
def _decided(
    gross: Certificate,
    standings: list[Standing],
    price: Price,
    old_cost: Array,
    new_cost: Array,
) -> Decision:
    """Decides on a candidate, from its certified gain and its standing with each constraint."""
    net = price.net(gross, old_cost, new_cost)
    # The sample mean is made net of the cost too. A user's bound may report none.
    mean = gross.details.get("mean", gross.estimate)
    net = widened(net, 0, details={"mean": mean - (new_cost - old_cost)})
    # An estimate never `improves`, but it judges only if the user has asked for that.
    gains = net.lower > 0
    if not standings:
        return Decision(net, None, jnp.array(True), gains)
    margins, breaches, rises = map(jnp.stack, zip(*standings, strict=True))
    margins = jnp.where(net.applies, margins, -jnp.inf)
    breaches = jnp.where(net.applies, breaches, 0)
    is_met = margins >= 0
    # A constraint is eased if the current params certainly break it, and the candidate does better.
    is_eased = (breaches > 0) & (is_met | (rises > 0))
    is_allowed = (is_met | is_eased).all()
    repairs = is_allowed & is_eased.any()
    is_accepted = repairs | is_allowed & gains
    return Decision(net, Compliance(margins, breaches, repairs), is_allowed, is_accepted)
