"""The default proposer on a simulator: gradients through it, raced against perturbations.

Nothing that a proposer does is certified, so it may use its own episodes as it likes.
"""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from confbound.continuous._adapters import default_trainable
from confbound.continuous._judge import Bound, Judge
from confbound.continuous._params import (
    Stack,
    check_params,
    mask_of,
    named_leaves,
    with_traced_floats,
)
from confbound.continuous._sampling import returns_of
from confbound.continuous._simulator import Program, Simulator, trace
from confbound.continuous._system import System, horizon_for
from confbound.numerics import MAX_COUNT, checked_certificate, concrete, finite_or_zero
from confbound.search import Ascent, Height, Point, Price, Sliding, ascend, search_sizes

if TYPE_CHECKING:
    import optax

Flat = Float[Array, " trained"]

# Steps that suit logits would throw a controller into saturation, where no gradient leads back.
LONGEST_STEP = 1 / 16
# A search leaves out this share of the return. It only has to rank candidates.
_SEARCH_NEGLECTS = 0.005
# Perturbations take long steps, which can saturate a controller. So this share of their gain wins.
_HEAD_START = 0.5
_GRADIENT_EPISODES = 256
_RACE_EPISODES = 512
_BOUND_CLIMBS = 3
# Perturbations come in opposite pairs, at each of these multiples of the present scale.
_SCALES = np.repeat([0.4, 1.0, 2.5], 24)
_EPISODES_PER_PERTURBATION = 2
# Steps are tried at these multiples of the scale, each on so many shared episodes.
_STEP_SIZES = (0.0, 0.1, 0.25, 0.6, 1.5)
_EPISODES_PER_STEP = 48
# What the scale is multiplied by when each of them wins.
_SCALE_FACTORS = (0.85, 0.95, 1.05, 1.2, 1.4)
_FIRST_SCALE = 0.1
_PLATEAU_SHARE = 0.25
_SCALE_LIMITS = (1e-6, 100.0)
# Under constraints a step is tried on this share of a certificate's episodes, and must clear each
# level by what the bet will lose and by so many standard errors of the two samples.
_STEERING_SHARE = 0.25
_FEWEST_STEERING = 256
_CLEARANCE = 1.5


def settled(judge: Judge, params: PyTree, ascent: Ascent) -> tuple[PyTree, Ascent]:
    """Fixes which leaves are trained, before tracing makes arrays of the Python floats too."""
    if judge.floors:
        ascent.refuse_optimizer()
    if ascent.trainable is None:
        ascent = dataclasses.replace(ascent, trainable=default_trainable(judge.system, params))
    free, fixed = ascent.partition(params)
    # No step leads away from an infinity.
    check_params("params", free, jax.tree.map(lambda _: 0, free))
    mask = mask_of(params, named_leaves(free))
    return eqx.combine(free, fixed), dataclasses.replace(ascent, trainable=mask)


@functools.cache
def _plain_gradient() -> "optax.GradientTransformation":
    """Adam would keep pushing a parameter whose gradient is fading, until it saturates."""
    import optax

    return optax.sgd(1.0)


class _Landscape(eqx.Module):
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
        return ravel_pytree(self.ascent.partition(params)[0])[0]

    def leaves(self, point: Flat) -> PyTree:
        return ravel_pytree(self.ascent.partition(self.params)[0])[1](point)

    def at(self, point: Flat) -> PyTree:
        return eqx.combine(self.leaves(point), self.params)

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
        return _mean(self.returns(points, keys)[0])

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


class _Memory(NamedTuple):
    """What one race hands on to the next.

    Attributes:
        resume: Where to go on from if its candidate is refused, so that small gains add up.
        scale: The size of perturbations.
    """

    resume: Flat
    scale: Float[Array, ""]
    prefers_gradient: Bool[Array, ""]


class Racer:
    """Keeps the memory of `_race` from one attempt to the next. Its first attempt is pure."""

    def __init__(self, judge: Judge, params: PyTree, ascent: Ascent, bound: Bound | None) -> None:
        system, sampling = judge.system, judge.sampling
        discount = concrete(system.discount)
        per_step = 1 if discount is None or discount == 1 else 1 - float(discount)
        enough = horizon_for(system, _SEARCH_NEGLECTS / per_step) or 1
        horizon = sampling.horizon or max(enough, sampling.shortest)

        def aside(_: None, params: PyTree) -> PyTree:
            return ascent.constrain(params, params), judge.price.cost(params)

        def survey(failure: Array, system: System, params: PyTree) -> _Landscape:
            simulator = Simulator(system, params, floors=judge.floors)
            statics = sampling.samples, horizon, trace(aside, None, params)[0]
            return _Landscape(simulator, params, ascent, judge.price, failure, *statics)

        self._survey = lambda params, failure: with_traced_floats(
            survey, failure / (1 + len(judge.floors)), system, params
        )
        landscape = self._survey(params, 0.5)
        start = landscape.flat(params)
        # A chance of failure has no gradient, so only perturbations can steer along one.
        may_climb = system.differentiable and not judge.floors and bound is None
        self._bound = bound
        # A bound that judges too must be asked about the step that it was climbed for.
        self._climbs = _BOUND_CLIMBS if judge.bound is None else 1
        self._has_gradient = may_climb and _has_gradient(landscape, start)
        self._memory = _Memory(start, jnp.array(_FIRST_SCALE, start.dtype), jnp.array(False))
        self._params = params

    def __call__(self, params: PyTree, key: PRNGKeyArray, failure: Array) -> PyTree:
        refused = jnp.array(params is self._params)
        self._params = params
        landscape = self._survey(params, failure)
        if self._bound is not None:
            free, self._memory = _climb_bound(
                landscape,
                self._memory,
                refused & (self._climbs > 1),
                key,
                self._bound,
                self._climbs,
            )
        else:
            free, self._memory = _race(landscape, self._memory, refused, key, self._has_gradient)
        return eqx.combine(free, params)


def _has_gradient(landscape: _Landscape, start: Flat) -> bool:
    """JAX cannot differentiate backwards through a while loop or a callback."""

    def worth(point: Flat) -> Array:
        return landscape.worths(point[None], jax.random.key(0)[None])[0]

    try:
        jax.eval_shape(jax.grad(worth), start)
    except (ValueError, TypeError, NotImplementedError):
        return False
    return True


@eqx.filter_jit
def _race(
    landscape: _Landscape, memory: _Memory, refused: Array, key: PRNGKeyArray, has_gradient: bool
) -> tuple[PyTree, _Memory]:
    """The trained leaves of a candidate, from gradients or from perturbations.

    A gradient through a simulator can be exact or misleading, and only a trial tells which. So
    both methods run at the start and after a refusal, and otherwise only the last winner does.
    """
    race_key, search_key = jax.random.split(key)
    here = landscape.flat(landscape.params)
    start = jnp.where(refused, memory.resume, here)
    perturbed, scale = jax.lax.cond(
        refused | ~memory.prefers_gradient,
        lambda: _by_perturbation(landscape, start, memory.scale, search_key),
        lambda: (start, memory.scale),
    )
    if not has_gradient:
        return landscape.leaves(perturbed), memory._replace(resume=perturbed, scale=scale)
    climb = functools.partial(_along_gradient, landscape, start, search_key)
    climbed = jax.lax.cond(refused | memory.prefers_gradient, climb, lambda: start)
    points = jnp.stack([here, perturbed, climbed])
    worths = landscape.worths(points, jax.random.split(race_key, _RACE_EPISODES))
    gains = worths - worths[0]
    keeps_up = gains[2] >= _HEAD_START * gains[1]
    prefers_gradient = jnp.where(refused, keeps_up, memory.prefers_gradient)
    winner = 1 + prefers_gradient
    resume = jnp.where(gains[winner] > 0, points[winner], here)
    return landscape.leaves(points[winner]), _Memory(resume, scale, prefers_gradient)


@eqx.filter_jit
def _climb_bound(
    landscape: _Landscape,
    memory: _Memory,
    refused: Array,
    key: PRNGKeyArray,
    bound: Bound,
    climbs: int,
) -> tuple[PyTree, _Memory]:
    """Maximises a bound's lower end, net of cost, and then again from where that leads.

    One step of a cautious bound may gain too little for paired episodes to show.
    """
    system, price = landscape.simulator.system, landscape.price
    ascent = dataclasses.replace(landscape.ascent, steps=-(-landscape.ascent.steps // climbs))

    def climb(point: Flat, key: PRNGKeyArray) -> tuple[Flat, None]:
        bound_key, floor_key = jax.random.split(key)
        params = landscape.at(point)

        def height(candidate: PyTree) -> Height:
            gross = checked_certificate(bound(system, params, candidate, bound_key))
            net = price.net(gross, price.cost(params), price.cost(candidate))
            if not landscape.simulator.floors:
                return Height(net.lower)
            keys = jax.random.split(floor_key, landscape.steering_episodes)
            return Height(net.lower, landscape.height(landscape.flat(candidate), keys)[1])

        return landscape.flat(ascend(height, params, ascent)[0]), None

    start = jnp.where(refused, memory.resume, landscape.flat(landscape.params))
    point, _ = jax.lax.scan(climb, start, jax.random.split(key, climbs))
    return landscape.leaves(point), memory._replace(resume=point)


def _along_gradient(landscape: _Landscape, start: Flat, key: PRNGKeyArray) -> Flat:
    """Climbs the mean return of some fixed episodes, by differentiating through the simulator."""
    keys = jax.random.split(key, _GRADIENT_EPISODES)
    baseline = landscape.worths(start[None], keys)[0]

    def gain(params: PyTree) -> Height:
        return Height(landscape.worths(landscape.flat(params)[None], keys)[0] - baseline)

    optimizer = landscape.ascent.optimizer or _plain_gradient()
    ascent = dataclasses.replace(landscape.ascent, optimizer=optimizer)
    return landscape.flat(ascend(gain, landscape.at(start), ascent)[0])


class _Evolution(NamedTuple):
    """It `is_at_top` once every episode is on a plateau, from which the only ways lead down."""

    point: Flat
    scale: Float[Array, ""]
    steps: Array
    is_at_top: Bool[Array, ""]


def _by_perturbation(
    landscape: _Landscape, start: Flat, scale: Array, key: PRNGKeyArray
) -> tuple[Flat, Array]:
    """An evolution strategy, which needs no gradient and searches for its own scale.

    Perturbations give the slopes, and a search on fresh episodes gives the length of each step,
    which the scale then follows.
    """

    def step(state: _Evolution) -> _Evolution:
        slope_key, line_key = jax.random.split(jax.random.fold_in(key, state.steps))
        slopes, is_flat, plateau = _slopes(landscape, state.point, state.scale, slope_key)
        keys = jax.random.split(line_key, landscape.steering_episodes)
        sizes = state.scale * jnp.array(_STEP_SIZES, start.dtype)
        if landscape.simulator.floors:
            point, rung = _best_slide(landscape, state.point, slopes, sizes, keys)
            is_at_top = jnp.array(False)
        else:
            trials = jax.vmap(landscape.projected)(state.point + sizes[:, None] * _unit(slopes[0]))
            returns = landscape.returns(trials, keys)[0]
            rung = _mean(returns).argmax()
            point, is_at_top = trials[rung], (returns[rung] == plateau).all()
        # The scale grows while perturbations change nothing or long steps win, and else shrinks.
        factor = jnp.where(is_flat, 2, jnp.array(_SCALE_FACTORS, scale.dtype)[rung])
        rescaled = jnp.clip(state.scale * factor, *_SCALE_LIMITS)
        return _Evolution(point, rescaled, state.steps + 1, is_at_top)

    def goes_on(state: _Evolution) -> Array:
        return (state.steps < min(landscape.ascent.steps, MAX_COUNT)) & ~state.is_at_top

    first = _Evolution(start, scale, jnp.array(0), jnp.array(False))
    return jax.lax.while_loop(goes_on, step, first)[:2]


def _slopes(
    landscape: _Landscape, point: Flat, scale: Array, key: PRNGKeyArray
) -> tuple[Float[Array, "constraints+1 trained"], Array, Array]:
    """Those of the net return and of each constraint.

    Also whether hardly anything changed, and the best return if that is a plateau: many episodes
    earn exactly that, though not all.
    """
    noise_key, trial_key = jax.random.split(key)
    multiples = jnp.asarray(_SCALES, point.dtype)
    noise = jax.random.normal(noise_key, (len(multiples), len(point)), point.dtype)
    shifts = scale * multiples[:, None] * noise
    episodes = max(_EPISODES_PER_PERTURBATION, landscape.steering_episodes // len(multiples))
    keys = jax.random.split(trial_key, (len(multiples), episodes))
    trials = jax.vmap(landscape.projected)(jnp.concatenate([point + shifts, point - shifts]))
    returns, constrained = landscape.returns(trials, jnp.tile(keys, (2, 1)))
    means = [_mean(returns)]
    for floor, own in zip(landscape.simulator.floors, constrained, strict=True):
        means.append(_mean(floor.scores(own, floor.threshold(own))))
    ahead, behind = jnp.split(jnp.stack(means).astype(point.dtype), 2, axis=1)
    sums = (ahead - behind) / jnp.sqrt(multiples) @ noise
    # With few params this is the gradient. With many, it is the part that the noise spans.
    slopes = sums / (2 * scale * jnp.sqrt(multiples).mean() * sum(noise.shape))
    ties = (returns == returns.max()).mean()
    plateau = jnp.where((ties > _PLATEAU_SHARE) & (ties < 1), returns.max(), jnp.nan)
    return slopes, (ahead == behind).all(0).mean() > 0.9, plateau


def _best_slide(
    landscape: _Landscape, start: Flat, slopes: Array, sizes: Array, keys: PRNGKeyArray
) -> tuple[Flat, Array]:
    """The best step along the constraints, and its size's place. Less breach beats any gain."""
    floors = landscape.simulator.floors
    widths = jnp.array([floor.return_range.upper - floor.return_range.lower for floor in floors])
    prices = jnp.zeros(len(floors), landscape.simulator.dtype)

    def visit(step: Flat, size: Array) -> Point:
        # The way back to a level may be far longer than the slopes hold.
        length = jnp.sqrt((step**2).mean())
        moved = landscape.projected(
            start + step * jnp.where(length > 2 * size, 2 * size / length, 1)
        )
        return Point(moved, *landscape.height(moved, keys), slopes, prices)

    def breach(trial: Point) -> Array:
        return (jnp.maximum(-trial.margins, 0) / widths).sum()

    def is_better(trial: Point, best: Point) -> Array:
        is_level = breach(trial) == breach(best)
        return jnp.where(is_level, trial.value > best.value, breach(trial) < breach(best))

    here = visit(jnp.zeros_like(start), sizes[-1])
    square = (slopes[0] ** 2).mean()
    squares = jnp.full_like(start, jnp.where(square > 0, square, 1))

    def slide(size: Array, _: Any) -> Point:
        return Sliding().attempt(functools.partial(visit, size=size), here, squares, size)

    found = search_sizes(slide, sizes[1:], here, is_better)
    # A step that only returns to the level says nothing for its size.
    rises = found.trial.value > here.value
    return found.trial.flat, jnp.where(rises | ~found.trial.is_feasible, found.rung + 1, 0)


def _mean(returns: Float[Array, "K E"]) -> Float[Array, " K"]:
    """An episode that gives NaN counts as the worst."""
    worst = jnp.where(jnp.isfinite(returns), returns, jnp.inf).min()
    return jnp.where(jnp.isfinite(returns), returns, finite_or_zero(worst) - 1).mean(1)


def _unit(direction: Flat) -> Flat:
    """Scaled to a root mean square of 1, like a perturbation."""
    largest = jnp.abs(direction).max()
    direction /= jnp.where(largest > 0, largest, 1)
    return direction * math.sqrt(len(direction)) / jnp.maximum(jnp.linalg.norm(direction), 1)
