"""The default search on a simulator: gradients through it, raced against an evolution strategy.

A gradient through a simulator is exact if the dynamics are smooth, and can mislead if they are not.
So both methods propose a candidate, and fresh episodes pick one. If the user gives a bound, its
lower end is maximised instead. Nothing here is certified, so it may use its episodes as it likes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from confbound.continuous._adapters._adapted import default_trainable, without_idle_numbers
from confbound.continuous._episodes._judge import Bound, SimulatorJudge
from confbound.continuous._search._evolution import by_perturbation
from confbound.continuous._search._landscape import Flat, Landscape
from confbound.continuous._search._units import measured_units
from confbound.continuous._system._params import check_params, mask_of, named_leaves
from confbound.continuous._system._policies import any_key
from confbound.continuous._system._simulator import Simulator
from confbound.continuous._system._system import System, horizon_for
from confbound.continuous._system._tracing import trace, with_traced_floats
from confbound.numerics import checked_certificate, concrete
from confbound.search import Ascent, Height, ascend

if TYPE_CHECKING:
    import optax


# Steps that suit logits would throw a controller into saturation, where no gradient leads back.
LONGEST_STEP = 1 / 16
# A search leaves out this share of the return. It only has to rank candidates.
_SEARCH_NEGLECTS = 0.005
# Perturbations take long steps, which can saturate a controller. So the gradient wins the race if
# it gains at least this share of what they do.
_HEAD_START = 0.5
_GRADIENT_EPISODES = 256
_RACE_EPISODES = 512
_BOUND_CLIMBS = 3
_FIRST_SCALE = 0.1
# A key that is folded in with this meets none that the searches get from `split`.
_FOR_UNITS = 2**31 - 1


# Where a search ends, with the scale of perturbations to go on with. A gradient search
# leaves that scale as it was.
_Found = tuple[Flat, Array]


def settled(judge: SimulatorJudge, params: PyTree, ascent: Ascent) -> tuple[PyTree, Ascent]:
    """Fixes which leaves are trained, and returns the params and the options with that mask.

    It must come before tracing, which turns Python floats into arrays that would look trainable.
    """
    if judge.constraints:
        ascent.refuse_optimizer()
    if ascent.trainable is None:
        ascent = dataclasses.replace(ascent, trainable=default_trainable(judge.system, params))
    ascent = without_idle_numbers(ascent, judge.system, params)
    free, fixed = ascent.partition(params)
    # The trained leaves must be finite, since no step leads away from an infinity.
    check_params("params", free, jax.tree.map(lambda _: 0, free))
    mask = mask_of(params, named_leaves(free))
    return eqx.combine(free, fixed), dataclasses.replace(ascent, trainable=mask)


@functools.cache
def _plain_gradient() -> "optax.GradientTransformation":
    """Returns plain gradient ascent, as one shared object so that it is compiled for only once.

    Adam would keep pushing a parameter whose gradient is fading, until it saturates.
    """
    import optax

    return optax.sgd(1.0)


class _Memory(NamedTuple):
    """What one race hands on to the next.

    Attributes:
        resume: Where to go on from if its candidate is refused, so that small gains add up.
        scales: The scale of perturbations, in each of the two units of `_in_both_units`.
        prefers_gradient: Whether the gradient won the last race in which both methods ran.
    """

    resume: Flat
    scales: Float[Array, "2"]
    prefers_gradient: Bool[Array, ""]


class Racer:
    """Proposes a candidate at each call, and remembers what it has learnt for the next one.

    A new racer's first call is a pure function, so `safe_update` can use one under `jit`.
    """

    def __init__(
        self, judge: SimulatorJudge, params: PyTree, ascent: Ascent, bound: Bound | None
    ) -> None:
        system, sampling = judge.system, judge.sampling
        discount = concrete(system.discount)
        per_step = 1 if discount is None or discount == 1 else 1 - float(discount)
        enough = horizon_for(system, _SEARCH_NEGLECTS / per_step) or 1
        horizon = sampling.horizon or max(enough, sampling.shortest)

        def aside(_: None, params: PyTree) -> PyTree:
            """Calls the user's `project` and cost, so that a trace can tell when they change."""
            return ascent.constrain(params, params), judge.price.cost(params)

        def survey(failure: Array, system: System, params: PyTree) -> Landscape:
            simulator = Simulator(system, params, constraints=judge.constraints)
            statics = sampling.samples, horizon, trace(aside, None, params)[0]
            return Landscape(simulator, params, ascent, judge.price, failure, *statics)

        self._survey = lambda params, failure: with_traced_floats(
            survey, failure / (1 + len(judge.constraints)), system, params
        )
        landscape = self._survey(params, 0.5)
        start = landscape.flat(params)
        # A chance of failure has no gradient, so only perturbations can steer along one.
        may_climb = system.differentiable and not judge.constraints and bound is None
        self._bound = bound
        # A bound that judges too must be asked about the step that it was climbed for.
        self._climbs = _BOUND_CLIMBS if judge.bound is None else 1
        self._has_gradient = may_climb and _has_gradient(landscape, start)
        self._memory = _Memory(start, jnp.full(2, _FIRST_SCALE, start.dtype), jnp.array(False))
        self._params = params

    def __call__(self, params: PyTree, key: PRNGKeyArray, failure: Array) -> PyTree:
        """Returns a candidate, which will be tested with error probability `failure`."""
        # Getting the very same params again means that the last candidate was refused. The first
        # call counts as such too.
        refused = jnp.array(params is self._params)
        self._params = params
        landscape = self._survey(params, failure)
        resumes = refused & (self._bound is None or self._climbs > 1)
        start = jnp.where(resumes, self._memory.resume, landscape.flat(params))
        units = measured_units(landscape, start, jax.random.fold_in(key, _FOR_UNITS))
        state = landscape, self._memory, start, units, key
        if self._bound is None:
            free, self._memory = _race(*state, refused, self._has_gradient)
        else:
            free, self._memory = _climb_bound(*state, self._bound, self._climbs)
        return eqx.combine(free, params)


def _has_gradient(landscape: Landscape, start: Flat) -> bool:
    """Says whether JAX can differentiate an episode, which a while loop or a callback prevents."""

    def worth(point: Flat) -> Array:
        return landscape.worths(point[None], any_key()[None])[0]

    try:
        jax.eval_shape(jax.grad(worth), start)
    except (ValueError, TypeError, NotImplementedError):
        return False
    return True


@eqx.filter_jit
def _race(
    landscape: Landscape,
    memory: _Memory,
    start: Flat,
    units: Flat,
    key: PRNGKeyArray,
    refused: Array,
    has_gradient: bool,
) -> tuple[PyTree, _Memory]:
    """Searches by gradients or by perturbations, and returns the candidate's trained leaves.

    A gradient through a simulator can be exact or misleading, and only a trial tells which. So
    both methods run at the start and after a refusal, and otherwise only the last winner does.
    """
    race_key, search_key = jax.random.split(key)
    here = landscape.flat(landscape.params)
    perturbed, scales = jax.lax.cond(
        refused | ~memory.prefers_gradient,
        lambda: _in_both_units(by_perturbation, landscape, start, units, memory.scales, search_key),
        lambda: (start, memory.scales),
    )
    if not has_gradient:
        return landscape.leaves(perturbed), memory._replace(resume=perturbed, scales=scales)
    climbed = jax.lax.cond(
        refused | memory.prefers_gradient,
        lambda: _in_both_units(_along_gradient, landscape, start, units, scales, search_key)[0],
        lambda: start,
    )
    points = jnp.stack([here, perturbed, climbed])
    worths = landscape.worths(points, jax.random.split(race_key, _RACE_EPISODES))
    gains = worths - worths[0]
    _, perturbed_gain, climbed_gain = gains
    keeps_up = climbed_gain >= _HEAD_START * perturbed_gain
    prefers_gradient = jnp.where(refused, keeps_up, memory.prefers_gradient)
    winner = 1 + prefers_gradient
    resume = jnp.where(gains[winner] > 0, points[winner], here)
    return landscape.leaves(points[winner]), _Memory(resume, scales, prefers_gradient)


@eqx.filter_jit
def _climb_bound(
    landscape: Landscape,
    memory: _Memory,
    start: Flat,
    units: Flat,
    key: PRNGKeyArray,
    bound: Bound,
    climbs: int,
) -> tuple[PyTree, _Memory]:
    """Maximises a bound's lower end net of cost, `climbs` times, each from where the last ended.

    One step of a cautious bound may gain too little for paired episodes to show.
    """
    system, price = landscape.simulator.system, landscape.price

    def climb(landscape: Landscape, point: Flat, scale: Array, key: PRNGKeyArray) -> _Found:
        # The climbs share the steps, rounded up.
        steps = (landscape.ascent.steps + climbs - 1) // climbs
        ascent = dataclasses.replace(landscape.ascent, steps=steps)
        bound_key, constraint_key = jax.random.split(key)
        params = landscape.at(point)

        def height(candidate: PyTree) -> Height:
            gross = checked_certificate(bound(system, params, candidate, bound_key))
            net = price.net(gross, price.cost(params), price.cost(candidate))
            if not landscape.simulator.constraints:
                return Height(net.lower)
            keys = jax.random.split(constraint_key, landscape.steering_episodes)
            return Height(net.lower, landscape.height(landscape.flat(candidate), keys)[1])

        return landscape.flat(ascend(height, params, ascent)[0]), scale

    def go_on(point: Flat, key: PRNGKeyArray) -> tuple[Flat, None]:
        return _in_both_units(climb, landscape, point, units, memory.scales, key)[0], None

    point, _ = jax.lax.scan(go_on, start, jax.random.split(key, climbs))
    return landscape.leaves(point), memory._replace(resume=point)


def _in_both_units(
    search: Callable[[Landscape, Flat, Array, PRNGKeyArray], _Found],
    landscape: Landscape,
    start: Flat,
    units: Flat,
    scales: Float[Array, "2"],
    key: PRNGKeyArray,
) -> _Found:
    """Searches in the measured units, and then with none of them above 1.

    A unit is measured on the return alone. A constraint or a cautious bound may allow only far
    shorter steps, so the second search is never left out. With no unit above 1, it is the only one.
    """

    def one_search(turn: Array, found: _Found) -> _Found:
        point, scales = found
        own = jnp.where(turn == 0, units, jnp.minimum(units, 1))
        point, scale = search(landscape.in_units(own), point / own, scales[turn], key)
        return point * own, scales.at[turn].set(scale)

    return jax.lax.fori_loop(jnp.where((units > 1).any(), 0, 1), 2, one_search, (start, scales))


def _along_gradient(landscape: Landscape, start: Flat, scale: Array, key: PRNGKeyArray) -> _Found:
    """Climbs the mean return of some fixed episodes, by differentiating through the simulator."""
    keys = jax.random.split(key, _GRADIENT_EPISODES)
    baseline = landscape.worths(start[None], keys)[0]

    def gain(params: PyTree) -> Height:
        return Height(landscape.worths(landscape.flat(params)[None], keys)[0] - baseline)

    optimizer = landscape.ascent.optimizer or _plain_gradient()
    ascent = dataclasses.replace(landscape.ascent, optimizer=optimizer)
    return landscape.flat(ascend(gain, landscape.at(start), ascent)[0]), scale
