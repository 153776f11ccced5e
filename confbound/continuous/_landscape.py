"""What a proposer sees of a simulator: returns and margins, as functions of one vector."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from confbound.continuous._params import Stack
from confbound.continuous._sampling import returns_of
from confbound.continuous._simulator import Simulator
from confbound.continuous._tracing import Program
from confbound.numerics import finite_or_zero
from confbound.search import Ascent, Price

Flat = Float[Array, " trained"]

# A step is tried on so many shared episodes.
_EPISODES_PER_STEP = 48
# Under constraints a step is tried on this share of a certificate's episodes, and must clear each
# level by what the bet will lose and by so many standard errors of the two samples.
_STEERING_SHARE = 0.25
_FEWEST_STEERING = 256
_CLEARANCE = 1.5


class Landscape(eqx.Module):
    """The net return near some params, as a function of their trained leaves in one vector.

    Attributes:
        samples: Those of the certificate that a candidate will face.
        failure: About the chance with which each of its constraints may be wrong.
        programs: Those of `project` and the cost, so that a change to them is compiled again.
    """

    simulator: Simulator
    params: PyTree
    ascent: Ascent
    price: Price
    failure: Float[Array, ""]
    samples: int = eqx.field(static=True)
    horizon: int = eqx.field(static=True)
    programs: Program = eqx.field(static=True)

    def flat(self, params: PyTree) -> Flat:
        return ravel_pytree(self.ascent.partition(params)[0])[0] / self.ascent.units

    def leaves(self, point: Flat) -> PyTree:
        return ravel_pytree(self.ascent.partition(self.params)[0])[1](point * self.ascent.units)

    def at(self, point: Flat) -> PyTree:
        return eqx.combine(self.leaves(point), self.params)

    def in_units(self, units: Flat) -> "Landscape":
        """The same landscape, with each trained number measured in its own unit."""
        return eqx.tree_at(lambda x: x.ascent.units, self, units)

    def projected(self, point: Flat) -> Flat:
        return self.flat(self.ascent.constrain(self.at(point), self.params))

    def returns(
        self, points: Float[Array, "K trained"], keys: PRNGKeyArray
    ) -> tuple[Float[Array, "K E"], list[Float[Array, "K E"]]]:
        """Each episode's net return, and the least that it returns under each constraint."""
        stack = Stack(jax.vmap(self.leaves)(points), self.ascent.partition(self.params)[1])
        returns, constrained = returns_of(self.simulator, stack, keys, self.horizon)
        costs = stack.map(lambda params: jnp.asarray(self.price.cost(params), returns.dtype))
        return returns - costs[:, None], constrained

    def worths(self, points: Float[Array, "K trained"], keys: PRNGKeyArray) -> Float[Array, " K"]:
        return mean_of(self.returns(points, keys)[0])

    def height(self, point: Flat, keys: PRNGKeyArray) -> tuple[Array, Float[Array, " constraints"]]:
        """The net return, and the margins that a certificate is likely to leave."""
        returns, constrained = self.returns(point[None], keys)
        margins = []
        for floor, (own,) in zip(self.simulator.floors, constrained, strict=True):
            shortfall, spread = floor.likely_shortfall(own, self.samples, self.failure)
            noise = spread * math.sqrt(1 / len(keys) + 1 / self.samples)
            reached = floor.scores(own, floor.threshold(own)).mean()
            margins.append(reached - floor.level - shortfall - _CLEARANCE * noise)
        return returns.mean(), jnp.array(margins, returns.dtype)

    @property
    def steering_episodes(self) -> int:
        if not self.simulator.floors:
            return _EPISODES_PER_STEP
        return max(_FEWEST_STEERING, int(_STEERING_SHARE * self.samples))


def mean_of(returns: Float[Array, "K E"]) -> Float[Array, " K"]:
    """An episode that gives NaN counts as the worst."""
    worst = jnp.where(jnp.isfinite(returns), returns, jnp.inf).min()
    return jnp.where(jnp.isfinite(returns), returns, finite_or_zero(worst) - 1).mean(1)
