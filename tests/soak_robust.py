"""`make soak`: float32 robust certificates against float64 worlds, with no tolerance.

The worlds are random, at vertices of the sets, and found by Frank-Wolfe towards either end. None of
the library's code makes or evaluates them. tests/robust runs a slice. It also points
`falsify` at the bound.
"""

import sys
from collections import Counter
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

import confbound as cb
from tests import conftest  # noqa: F401
from tests.soak import counted

ACTIONS = 2
FRANK_WOLFE_STEPS = 5
# A batch runs for as long as its slowest case.
SWEEPS = 200


class Shape(NamedTuple):
    """What is static. `slots` makes it sparse, and `paid` gives its outcomes rewards."""

    kind: str
    states: int
    slots: int | None = None
    shared: bool = False
    terminal: bool = False
    paid: bool = False
    cut: int | None = None


SHAPES = [
    Shape("relative", 3),
    Shape("total_variation", 3, slots=2, shared=True, terminal=True, paid=True),
    Shape("wasserstein", 4, shared=True),
    Shape("limits", 4, slots=3, cut=2),
    Shape("relative", 4, slots=3, shared=True, paid=True),
    Shape("relative", 4, slots=2, terminal=True),
    Shape("relative", 12, shared=True, cut=1),
    Shape("total_variation", 10),
    Shape("total_variation", 3, terminal=True, cut=3),
    Shape("wasserstein", 3, slots=2, terminal=True),
    Shape("wasserstein", 5, slots=2, cut=1),
    Shape("limits", 3, shared=True, terminal=True),
]
# The kind of error, whether it is shared, and whether episodes end.
SEARCHES = [
    ("relative", False, False),
    ("total_variation", True, True),
    ("wasserstein", True, False),
]


def sample(shape, count, seed):
    """Float32 arrays for `count` cases, whose every scale varies over orders of magnitude."""
    random = np.random.default_rng(seed)
    states, slots = shape.states, shape.slots or shape.states
    rows = count, states, ACTIONS

    def each(options, axes):
        return random.choice(options, count).reshape(-1, *(1,) * axes)

    def distributions(*size):
        weights = softmax(each([0.3, 1, 4, 1e4], len(size) - 1) * random.normal(size=size), -1)
        return weights * (weights > 1e-20)

    def moved(start):
        """Some rows, by a step of any size."""
        chosen = random.random((*start.shape[:-1], 1)) < each([0, 0.3, 1], start.ndim - 1)
        size = chosen * each([1e-4, 1e-2, 0.3, 1], start.ndim - 1)
        return start + size * (distributions(*start.shape) - start)

    scale, level = each([1e-3, 1, 1e3], 3), each([0, 0, 1e3], 3)
    reward = random.normal(size=(*rows, 1)) + each([0, 1], 3) * random.normal(size=(*rows, states))
    policy, probability = distributions(*rows), distributions(*rows, slots)
    radius = each([0, 1e-4, 0.01, 0.1, 0.5, 2], 2) * random.random(rows) ** each([0, 1], 2)
    paid = shape.paid * scale * random.normal(size=(*rows, slots))
    repriced = (random.random((*rows, 1)) < each([0, 0.3], 3)) * random.normal(size=paid.shape)
    centre = probability + each([0, 0.3], 3) * (distributions(*rows, slots) - probability)
    unchanged = shape.kind == "limits" and not shape.shared
    case = {
        "reward": scale * (reward + level),
        "discount": each([0.5, 0.9, 1] if shape.terminal else [0, 0.5, 0.9, 0.99], 0),
        "initial": distributions(count, states),
        "points": np.cumsum(0.05 + random.random((count, states)), 1),
        "policy": np.stack([policy, moved(policy)], 1),
        "probability": np.stack([probability, probability if unchanged else moved(probability)], 1),
        "paid": np.stack([paid, paid + shape.paid * scale * repriced], 1),
        "radius": radius,
        "centre": centre,
        "lower": np.maximum(centre - 1e-6 - radius[..., None] * random.random(centre.shape), 0),
        "upper": centre + 1e-6 + radius[..., None] * random.random(centre.shape),
    }
    successors = random.integers(states, size=(*rows, slots)) if shape.slots else np.arange(states)
    case = {name: array.astype(np.float32) for name, array in case.items()}
    return case | {"next_state": np.broadcast_to(successors, (*rows, slots)).astype(np.int32)}


def terminal_states(shape):
    return np.arange(shape.states) == shape.states - 1 if shape.terminal else None


@cache
def judge(shape):
    def certificate(case):
        metric = cb.metrics.line(case["points"])
        given = case["reward"], case["discount"], case["initial"], metric
        mdp = cb.ConfMDP(*given, terminal=terminal_states(shape))

        def pair(side):
            config = case["probability"][side]
            if shape.slots:
                paid = case["paid"][side] if shape.paid else None
                config = cb.Sparse(case["next_state"], config, paid)
            return cb.Pair(case["policy"][side], config)

        sets = {shape.kind: case["radius"]}
        if shape.kind == "limits":
            sets = {"lower": case["lower"], "upper": case["upper"], "elsewhere": case["radius"] / 8}
        uncertainty = cb.robust.Uncertainty(**sets, shared=shape.shared)
        current = cb.evaluate(mdp, pair(0), max_iterations=shape.cut)
        found = cb.robust.certify(
            current, pair(1), uncertainty=uncertainty, max_iterations=shape.cut or SWEEPS
        )
        return found.lower, found.upper

    return jax.jit(jax.vmap(certificate))


class Worlds:
    """Arrays `[case, side, S, A, outcomes]`. After a row's slots comes one for every state."""

    def __init__(self, shape, case, random):
        self.shape, self.random = shape, random
        case = {name: x if name == "next_state" else np.float64(x) for name, x in case.items()}
        self.case = case
        self.policy = normalised(case["policy"])
        self.model = self.padded(normalised(case["probability"]))
        anywhere = np.broadcast_to(np.arange(shape.states), case["reward"].shape)
        self.next_state = np.concatenate([case["next_state"], anywhere], -1)[:, None]
        self.arrives = self.next_state[..., None] == np.arange(shape.states)
        extreme = np.min if random.random() < 0.5 else np.max
        paid = self.padded(case["paid"], extreme(case["paid"], -1, keepdims=True))
        self.reward = np.take_along_axis(case["reward"][:, None], self.next_state, -1) + paid
        if not shape.terminal:
            # The level of the rewards would swamp the gain.
            self.reward -= self.reward[:, :1, :1, :1, :1]
        moves = np.abs(np.diff(self.model, axis=1))
        unchanged = (moves <= 1e-5 * self.model[:, 1:] + 1e-13).all(-1, keepdims=True)
        repriced = np.diff(paid, axis=1).any(-1, keepdims=True)
        self.kept = shape.shared | (unchanged & ~repriced)

    def padded(self, slots, value=0):
        extra = np.broadcast_to(value, (*slots.shape[:-1], self.shape.states))
        return np.concatenate([slots, extra], -1)

    def gain(self, errors):
        """Δ, or NaN if a pair may never end, and its slope in each side's errors."""
        flow = self.policy[..., None] * np.maximum(self.model + errors, 0)
        kernel = np.einsum("cdsao,cdsaot->cdst", flow, self.arrives)
        discount, initial = (
            self.case["discount"][:, None],
            normalised(self.case["initial"])[:, None],
        )
        problem = {
            "terminal": terminal_states(self.shape),
            "initial": initial,
            "discount": discount,
        }
        visited, ends = counted(kernel, problem)
        system = np.eye(self.shape.states) - discount[..., None, None] * kernel * visited[..., None]
        solvable = np.linalg.slogdet(system).sign != 0
        system[~solvable] = np.eye(self.shape.states)
        inverse = np.linalg.inv(system)
        v = np.einsum("cdst,cdt->cds", inverse, visited * (flow * self.reward).sum((3, 4)))
        visits = visited * np.einsum("cds,cdst->cdt", initial, inverse)
        returns = np.where(ends & solvable, (initial * v).sum(-1), np.nan)
        u = self.reward + np.einsum("cdsaot,cdt->cdsao", self.arrives, discount[..., None] * v)
        slope = (
            np.array([-1, 1])[:, None, None, None] * (visits[..., None] * self.policy)[..., None]
        )
        return returns[:, 1] - returns[:, 0], slope * u

    def vertex(self, costs):
        """Errors that make `costs` small. Where both sides keep one error, so do their costs."""
        costs = np.where(self.kept, costs.sum(1, keepdims=True), costs)
        origin = np.where(self.kept, self.model[:, :1], self.model)
        available = np.where(self.kept, self.model.min(1, keepdims=True), self.model)
        radius = self.case["radius"][:, None, ..., None]
        if self.shape.kind == "relative":
            return cheapest(costs, np.minimum(radius * origin, available), radius * origin, 1)
        if self.shape.kind == "total_variation":
            return cheapest(costs, available, np.ones_like(costs), radius)
        if self.shape.kind == "wasserstein":
            return self.transported(costs, available, radius)
        centre, lower, upper = (self.padded(self.case[x])[:, None] for x in LIMITS)
        centre = normalised(centre)
        best = (
            costs
            == np.where(np.arange(costs.shape[-1]) < self.slots, np.inf, costs).min(-1)[..., None]
        )
        first = best & (best.cumsum(-1) == 1)
        room = np.maximum(upper - centre, 0) + first * radius / 8
        return centre - origin + cheapest(costs, np.maximum(centre - lower, 0), room, 1)

    @property
    def slots(self):
        return self.case["next_state"].shape[-1]

    def transported(self, costs, available, radius):
        """Each outcome's mass has a best target, and the best bargains are bought first."""
        points = np.take_along_axis(self.case["points"][:, None, None, None], self.next_state, -1)
        distances = np.abs(points[..., None] - points[..., None, :])
        bargains = (costs[..., None] - costs[..., None, :]) / np.where(
            distances > 0, distances, np.inf
        )
        target = bargains.argmax(-1)[..., None] == np.arange(costs.shape[-1])
        distance = (distances * target).sum(-1)
        wanted = available * distance * (bargains.max(-1) > 0)
        moved = in_order(wanted, -bargains.max(-1), radius) / np.where(distance > 0, distance, 1)
        return (moved[..., None] * target).sum(-2) - moved

    def gains(self):
        """Of many worlds. A shared error can leave a row with no distribution, and is skipped."""

        def noise():
            return self.vertex(self.random.normal(size=self.model.shape))

        def checked(errors):
            gain, slope = self.gain(errors)
            return gain, (self.model + errors).min((1, 2, 3, 4)) > -1e-15, slope

        share = self.random.random((len(self.model), 1, *self.model.shape[2:-1], 1))
        yield checked(share * noise() + (1 - share) * noise())[:2]
        for direction in (1, -1):
            errors = noise()
            for step in range(FRANK_WOLFE_STEPS):
                *found, slope = checked(errors)
                yield found
                errors += (self.vertex(direction * slope) - errors) / max(1, step - 1)


LIMITS = "centre", "lower", "upper"


def normalised(rows):
    return rows / rows.sum(-1, keepdims=True)


def in_order(capacity, keys, amount):
    """Fills the capacities with an amount, from the smallest key up."""
    order = np.argsort(keys, -1)
    ordered = np.take_along_axis(np.broadcast_to(capacity, keys.shape), order, -1)
    filled = np.clip(amount - (ordered.cumsum(-1) - ordered), 0, ordered)
    return np.take_along_axis(filled, order.argsort(-1), -1)


def cheapest(costs, removable, room, most):
    """The cheapest error that takes at most `removable`, adds at most `room`, and sums to 0."""
    cheaper = costs[..., None, :] <= costs[..., None]
    amounts = np.minimum(
        (room[..., None, :] * cheaper).sum(-1), (removable[..., None, :] * ~cheaper).sum(-1)
    )
    amount = np.minimum(amounts.max(-1, keepdims=True), most)
    return in_order(room, costs, amount) - in_order(removable, -costs, amount)


def soak(shape, count, seed):
    case = sample(shape, count, seed)
    with jax.enable_x64(False):
        lower, upper = map(np.float64, judge(shape)(case))
    finite = np.isfinite(lower)
    tally = Counter(cases=count, finite=finite.sum(), positive=(lower > 0).sum())
    for gain, exists in Worlds(shape, case, np.random.default_rng(seed)).gains():
        tally["worlds"] += exists.sum()
        tally["missed"] += (exists & finite & ~((lower <= gain) & (gain <= upper))).sum()
    return tally


def counterexample(kind, shared, episodic):
    with jax.enable_x64(False):
        uncertainty = cb.robust.Uncertainty(**{kind: 0.05}, shared=shared)
        bound = partial(cb.robust.certify, uncertainty=uncertainty, max_iterations=SWEEPS)
        return cb.falsify(bound, starts=32, steps=30, episodic=episodic)


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 9
    tallies = []
    for shape in SHAPES:
        tallies.append(sum((soak(shape, 1000, seed) for seed in range(rounds)), Counter()))
        print(shape, {name: int(count) for name, count in tallies[-1].items()}, flush=True)
    everything = sum(tallies, Counter())
    for name in ("cases", "finite", "positive", "worlds", "missed"):
        print(f"{name}: {everything[name]:,}")
    broken = False
    for search in SEARCHES:
        # Without this, the programs could use up the process's memory maps.
        jax.clear_caches()
        found = counterexample(*search)
        broken |= found is not None
        print(f"falsify, {search}: {found or 'nothing found'}", flush=True)
    sys.exit(broken or bool(everything["missed"]))
