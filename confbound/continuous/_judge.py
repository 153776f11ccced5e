"""The test that every update on a simulator must pass, on episodes of its own. It is pure."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from confbound.continuous._adapters import on_observations
from confbound.continuous._certify import answer, check_system, checked_sampling, posed
from confbound.continuous._floors import Floor, Standing, checked_floors
from confbound.continuous._limits import require_limits
from confbound.continuous._params import Stack, check_params
from confbound.continuous._sampling import Sampling
from confbound.continuous._system import System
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
    """What becomes of a candidate.

    Attributes:
        net: The certificate on its gain less the rise in cost, whatever its constraints say.
        is_allowed: Whether it meets each constraint, or reduces the breach of one that is broken.
    """

    net: Certificate
    compliance: Compliance | None
    is_allowed: Bool[Array, ""]
    is_accepted: Bool[Array, ""]

    @property
    def certificate(self) -> Certificate:
        """As a user gets it."""
        if self.compliance is None:
            return self.net
        return complying(self.net, self.compliance, self.is_allowed)

    def warn_of_breaches(self) -> None:
        breaches = None if self.compliance is None else concrete(self.compliance.breaches)
        for index, breach in enumerate(() if breaches is None else breaches):
            if breach > 0:
                warnings.warn(
                    f"The start breaks constraints[{index}] by at least {breach:.3g}. Steps that "
                    "reduce the breach come first, and they may lower the return.",
                    stacklevel=3,
                )


class Judge(NamedTuple):
    """A system, and all that is asked of an update on it.

    Attributes:
        bound: What judges in place of paired episodes, if the user has asked for that.
    """

    system: System
    sampling: Sampling
    floors: tuple[Floor, ...]
    price: Price
    bound: Bound | None = None

    @staticmethod
    def checked(
        system: System,
        samples: int,
        horizon: int | None,
        cost: Cost | None,
        constraints: Iterable[Constraint],
        critic: Any = None,
        estimate: bool = False,
    ) -> "Judge":
        check_system(system)
        floors = on_observations(system, checked_floors(system, constraints))
        sampling = checked_sampling(
            system, samples, horizon, critic, floors=floors, estimate=estimate
        )
        if any(floor.tail for floor in floors) and samples < 2:
            raise ValueError("samples must be at least 2 for a constraint on a tail.")
        return Judge(system, sampling, floors, Price.of(cost))

    def by(self, judge: str, bound: Bound | None) -> "Judge":
        """With the `judge` option of `safe_update`."""
        if judge not in ("episodes", "bound"):
            raise ValueError(f'judge must be "episodes" or "bound", not {judge!r}.')
        if judge == "bound" and (bound is None or self.floors):
            raise ValueError('judge="bound" needs a bound, and cannot certify constraints.')
        return self._replace(bound=bound if judge == "bound" else None)

    def starting_at(self, params: PyTree) -> "Judge":
        """Checks the params that a run starts from, and that the system declares enough."""
        check_params("params", params, params)
        if self.bound is None and not self.sampling.estimate:
            require_limits(self.system, params)
        self.price.check(params)
        return self

    def __call__(
        self, params: PyTree, candidate: PyTree, key: PRNGKeyArray, failure: Array
    ) -> Decision:
        """All that the decision claims holds together, except with chance `failure`."""
        params, candidate = frozen((params, candidate))
        if self.bound is None:
            stack = Stack.of_shared(candidate)
            question = posed(self.system, self.sampling, params, stack, self.floors)
            gross, standings = answer(question, key, failure)
        else:
            claim = self.bound(self.system, params, candidate, key, confidence=1 - failure)
            gross, standings = checked_certificate(claim), []
        old_cost, new_cost = (jnp.asarray(self.price.cost(x)) for x in (params, candidate))
        return _decided(gross, standings, self.price, old_cost, new_cost)


@eqx.filter_jit
def _decided(
    gross: Certificate,
    standings: list[Standing],
    price: Price,
    old_cost: Array,
    new_cost: Array,
) -> Decision:
    net = price.net(gross, old_cost, new_cost)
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
    is_eased = (breaches > 0) & (is_met | (rises > 0))
    is_allowed = (is_met | is_eased).all()
    repairs = is_allowed & is_eased.any()
    is_accepted = repairs | is_allowed & gains
    return Decision(net, Compliance(margins, breaches, repairs), is_allowed, is_accepted)
