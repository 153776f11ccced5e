"""A search for counterexamples to a bound, by gradient ascent over small problems.

A problem, a current pair and a candidate are all smooth functions of some unconstrained numbers,
which are called logits here. Adam moves those to push the true gain out of the bound's interval,
from many random starts at once. The true gain comes from evaluating both pairs.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from confbound.bounds import Bound, as_bound
from confbound.metrics import Metric, line
from confbound.model import ConfMDP, Pair
from confbound.numerics import (
    Certificate,
    as_count,
    as_limit,
    finite_or_zero,
    map_chunks,
    pinned,
    refuse_large,
    select,
)
from confbound.robust import adverse_pairs
from confbound.study._tightness import between
from confbound.values import evaluate

_ADAM = optax.adam(0.15, b1=0.8, b2=0.95, eps=1e-20)
# Problems are made from logits and logarithms. This limit keeps them within float32's reach.
_LOGIT_LIMIT = 8.0
# These are the signs for the two ends of an interval. As arrays they share one compilation.
_LOWER_END = np.int8(1)
_UPPER_END = np.int8(-1)
_Logits = dict[str, Array]


class Counterexample(eqx.Module):
    """A problem on which the true `improvement` lies outside `certificate`.

    For a robust bound, `world` holds the two pairs under the model in the uncertainty set that
    gives that improvement.
    """

    mdp: ConfMDP
    pair: Pair
    candidate: Pair
    certificate: Certificate
    improvement: Float[Array, ""]
    world: list[Pair] | None = None


def falsify(
    bound: Bound,
    key: Array | None = None,
    *,
    states: int = 2,
    actions: int = 2,
    starts: int = 256,
    steps: int = 200,
    metric: Callable[[Array], Metric] = line,
    episodic: bool | None = None,
    average: bool = False,
    max_iterations: int | None = None,
) -> Counterexample | None:
    """Searches for a problem on which the true gain Δ lies outside the bound's interval.

    From each start, Adam changes the rewards, discount, distances and both pairs to raise
    lower - Δ, measured in units of the penalty. If that finds nothing, it raises Δ - upper. The
    starts differ in scale by many orders of magnitude. Only a violation beyond the rounding of Δ
    counts. None is evidence, and no proof.

    For a robust bound, Δ is the gain under the model in the uncertainty set that is worst for the
    bound, to first order.

    Args:
        bound: Any function `(current, candidate) -> Certificate` that works under `jit`.
        key: Seeds the starts. A fixed one by default.
        states, actions: The size of the problems.
        starts, steps: How many ascents to make, and how long each is.
        metric: Makes the state and action metrics from increasing positions on a line.
        episodic: Whether to try only problems that end, with γ = 1 and one more state, or only
            discounted ones. By default it tries the discounted ones, and then the others.
        average: Whether to try problems of average reward instead. Some of their moves are
            impossible, so that they have transient states and several closed classes.
        max_iterations: Cuts short the evaluation that the bound is given.

    Returns:
        None, or the offending `.mdp`, `.pair`, `.candidate`, `.certificate` and true
        `.improvement`. For a robust bound, `.world` has the two pairs under that model.

    Examples:
        >>> import confbound as cb
        >>> def hopeful(current, candidate):
        ...     return cb.Certificate(estimate=1.0, penalty=0.5)
        >>> found = cb.falsify(hopeful, starts=8, steps=1, episodic=False)
        >>> bool(found.improvement < found.certificate.lower)
        True
    """
    sizes = {"states": states, "actions": actions, "starts": starts, "steps": steps}
    states, actions, starts, steps = (as_count(*size) for size in sizes.items())
    refuse_large(
        "This search",
        "Counterexamples are usually tiny: use fewer states or starts.",
        elements=8 * starts * states * actions * states,
    )
    keys = jax.random.split(jax.random.key(0) if key is None else key, starts)
    if max_iterations is not None:
        max_iterations = as_limit("max_iterations", max_iterations)
    # A new function is compiled anew, so that it reads what the bound closes over as it is now.
    bound = functools.partial(as_bound(bound))
    if average and episodic:
        raise ValueError("A problem of average reward has no episodes. Set only one of the two.")
    if average:
        kinds = ["average"]
    elif episodic is None:
        kinds = ["discounted", "episodic"]
    else:
        kinds = ["episodic" if episodic else "discounted"]
    for kind, side in itertools.product(kinds, (_LOWER_END, _UPPER_END)):
        found, violated = _search(
            bound, metric, keys, side, states, actions, steps, kind, max_iterations
        )
        if violated:
            return found
    return None


class _Ascent(NamedTuple):
    """The state of one ascent, with the case that has come closest to a violation."""

    logits: _Logits
    optimizer_state: optax.OptState
    best: Counterexample
    best_score: Array


@eqx.filter_jit
def _search(
    bound: Bound,
    metric: Callable[[Array], Metric],
    keys: Array,
    side: np.int8,
    states: int,
    actions: int,
    steps: int,
    kind: str,
    max_iterations: int | None,
) -> tuple[Counterexample, Array]:
    """Attacks one end of the bound on one kind of problem, with an ascent from each key.

    It returns the case with the highest score, and whether that violates the bound.

    Args:
        side: 1 for the lower end, and -1 for the upper.
        kind: "discounted", "episodic" or "average". The other arguments are those of `falsify`.
    """

    def score(logits: _Logits) -> tuple[Array, Counterexample]:
        """Returns a score that is positive exactly where the bound is violated, and the case."""
        mdp, pair, candidate = _step_from(logits, metric)
        current = evaluate(mdp, pair)
        reached = evaluate(mdp, candidate)
        given = current
        if max_iterations is not None:
            given = evaluate(mdp, pair, max_iterations=max_iterations)
        certificate = bound(given, candidate)
        world, exists = None, True
        if certificate.worlds is not None:
            world, exists = adverse_pairs(current, reached, certificate.worlds.uncertainty, side)
            current, reached = (evaluate(mdp, each) for each in world)
        truth = reached.expected_return - current.expected_return
        truth_error = jax.lax.stop_gradient(current.error_bound + reached.error_bound)
        usable = jnp.isfinite(certificate.penalty) & current.valid & reached.valid & exists
        penalty = jnp.where(usable, certificate.penalty, 1)
        # The true gain is known only within `truth_error`, so a violation must exceed that too.
        ratio = side * (certificate.estimate - truth) / (penalty + truth_error) - 1
        case = Counterexample(mdp, pair, candidate, certificate, truth, world)
        return jnp.where(usable & ~jnp.isnan(ratio), ratio, -jnp.inf), case

    def step(_: Array, state: _Ascent) -> _Ascent:
        """Takes one step of Adam uphill, and keeps the case with the highest score so far."""
        (value, case), slope = jax.value_and_grad(score, has_aux=True)(state.logits)
        descent = jax.tree.map(lambda x: -finite_or_zero(x), slope)
        update, optimizer_state = _ADAM.update(descent, state.optimizer_state)
        moved = optax.apply_updates(state.logits, update)
        logits = jax.tree.map(lambda x: jnp.clip(x, -_LOGIT_LIMIT, _LOGIT_LIMIT), moved)
        # Where the bound does not apply there is no gradient. The candidate is then made smoother,
        # to meet a Lipschitz hypothesis, and the step is made longer.
        for name in ("policy roughness", "config roughness"):
            logits[name] = logits[name].at[1].add(jnp.where(value == -jnp.inf, -0.3, 0))
        logits["step"] += jnp.where(value == -jnp.inf, 0.3, 0)
        best = select(value > state.best_score, (case, value), (state.best, state.best_score))
        return _Ascent(logits, optimizer_state, *best)

    def climb(logits: _Logits) -> tuple[Counterexample, Array]:
        """Runs one ascent, and returns its best case with that case's score."""
        value, case = optax.tree.zeros_like(jax.eval_shape(score, logits))
        start = _Ascent(logits, _ADAM.init(logits), case, value - jnp.inf)
        return jax.lax.fori_loop(0, steps, step, start)[2:]

    # The draws are pinned, or XLA may copy the generator into everything that reads them.
    logits = pinned(jax.vmap(lambda key: _random_logits(key, states, actions, kind))(keys))
    cases, scores = map_chunks(jax.vmap(climb), logits, 64 * states * actions * states)
    return jax.tree.map(lambda x: x[scores.argmax()], cases), scores.max() > 0


def _random_logits(key: Array, states: int, actions: int, kind: str) -> _Logits:
    """Draws the numbers from which `_step_from` builds one problem of this kind.

    A leading axis of length 2 is for the current pair and for the target that the candidate steps
    to.
    """
    shapes = {
        "discount": (),
        "step": (),
        "initial": (states,),
        "state gaps": (states,),
        "action gaps": (actions,),
        "reward by state": (states, 1, 1),
        "reward by action": (actions, 1),
        "reward": (states, actions, states),
        "policies": (2, states, actions),
        "configs": (2, states, actions, states),
        "shared policy": (2, 1, actions),
        "shared config": (2, 1, 1, states),
        "reward scales": (3,),
        "policy roughness": (2, 1, 1),
        "config roughness": (2, 1, 1, 1),
    }
    if kind == "episodic":
        shapes |= {"length": (), "ending": (2, states, actions, 1)}
    if kind == "average":
        shapes |= {"possible": (2, states, 1, states), "density": ()}
    keys = jax.random.split(key, len(shapes))
    return {
        name: 2 * jax.random.normal(k, shapes[name]) for name, k in zip(shapes, keys, strict=True)
    }


def _step_from(logits: _Logits, metric: Callable[[Array], Metric]) -> tuple[ConfMDP, Pair, Pair]:
    """Builds a problem, its current pair and a candidate from the logits.

    The kind of problem is told from which logits there are. An episodic one gets one more state,
    which is terminal.
    """
    scales = jnp.exp(logits["reward scales"])
    parts = logits["reward by state"], logits["reward by action"], logits["reward"]
    reward = jnp.asarray(sum(scale * part for scale, part in zip(scales, parts, strict=True)))
    initial = jax.nn.softmax(2 * logits["initial"])
    state_gaps, action_gaps = (jnp.exp(logits[f"{x} gaps"] / 1.5) for x in ("state", "action"))

    def rows(side: str, own: Array) -> Array:
        """Returns rows of probabilities that differ from a shared one by a learnt roughness."""
        roughness = 2 * jax.nn.sigmoid(2 * logits[f"{side} roughness"])
        return jax.nn.softmax(2 * logits[f"shared {side}"] + roughness * own)

    policies = rows("policy", logits["policies"])
    configs = rows("config", logits["configs"])
    discount = jax.nn.sigmoid(logits["discount"])
    terminal = None
    if "ending" in logits:
        ending = jax.nn.sigmoid(logits["ending"] / 2 - 1.25 * logits["length"])
        configs = _with_terminal_row(jnp.concatenate([(1 - ending) * configs, ending], -1), 1)
        policies = _with_terminal_row(policies, 1)
        reward = _with_terminal_row(jnp.concatenate([reward, -reward[..., :1]], -1), 0)
        initial = _with_terminal_row(initial, 0)
        state_gaps = jnp.append(state_gaps, 1)
        discount = jnp.ones_like(discount)
        terminal = jnp.arange(len(initial)) == len(initial) - 1
    if "possible" in logits:
        # Some moves are made impossible, which gives transient states and several closed classes.
        # Each row keeps at least one.
        is_best = logits["possible"] == logits["possible"].max(-1, keepdims=True)
        configs = jnp.where(is_best | (logits["possible"] > logits["density"]), configs + 1e-30, 0)
        configs /= configs.sum(-1, keepdims=True)
        discount = jnp.ones_like(discount)

    metrics = metric(jnp.cumsum(state_gaps)), metric(jnp.cumsum(action_gaps))
    mdp = ConfMDP(
        reward, discount, initial, *metrics, terminal=terminal, average="possible" in logits
    )
    pair = Pair(policies[0], configs[0])
    target = Pair(policies[1], configs[1])
    return mdp, pair, between(pair, target, jax.nn.sigmoid(logits["step"] + 2))


def _with_terminal_row(rows: Array, axis: int) -> Array:
    """Appends zeros for the terminal state, along the axis of the states."""
    return jnp.pad(rows, [(0, int(i == axis)) for i in range(rows.ndim)])
