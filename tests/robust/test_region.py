"""Sets that have no distribution in common, against a linear programme."""

import itertools

import jax
import numpy as np
import pytest
from scipy.optimize import linprog

import confbound as cb
from confbound.robust import Uncertainty, certify, largest_error, worst_world
from confbound.robust._region import has_worlds

POINTS = np.array([0.0, 0.4, 1.5, 2.0])
DISTANCE = np.abs(POINTS[:, None] - POINTS)
MDP = cb.ConfMDP(POINTS, 0.5, np.eye(4)[0], cb.metrics.line(POINTS))
MODEL = np.broadcast_to([0.3, 0.3, 0.2, 0.2], (4, 2, 4))
STAY, SWITCH = (cb.Pair(np.full(4, action), MODEL) for action in (0, 1))


def limits(lower=(0.8, 0, 0, 0), upper=(1, 1, 1, 1)):
    """Only the row of state 2 and action 1 is limited."""
    tables = {"lower": np.zeros(MODEL.shape), "upper": np.ones(MODEL.shape)}
    tables["lower"][2, 1], tables["upper"][2, 1] = lower, upper
    return tables


@pytest.mark.parametrize(
    ("kind", "least"), [("relative", 5 / 3), ("total_variation", 0.5), ("wasserstein", 0.42)]
)
def test_limits_beyond_a_radius_leave_no_world(kind, least):
    current = cb.evaluate(MDP, STAY)
    empty, tight = (Uncertainty(**limits(), **{kind: least * x}) for x in (0.999, 1))
    for function in (certify, worst_world, largest_error):
        with pytest.raises(ValueError, match="at state 2, action 1.* in all of the sets"):
            function(current, SWITCH, uncertainty=empty)
    with pytest.raises(ValueError, match="at state 2, action 1"):
        jax.jit(lambda x: certify(current, cb.Pair(x, MODEL), uncertainty=empty))(np.eye(4, 2))
    traced = jax.jit(lambda uncertainty: has_worlds(MDP, MODEL, MODEL, uncertainty))
    assert traced(tight) and not traced(empty) and has_worlds(MDP, MODEL, MODEL, tight)


def test_traced_sets_without_a_world_do_not_apply():
    current = cb.evaluate(MDP, STAY)

    @jax.jit
    def judge(share):
        return certify(current, SWITCH, uncertainty=Uncertainty(relative=share, **limits()))

    assert judge(2.0).applies and judge(0.1).lower == -np.inf


def test_a_rare_outcome_is_held_to_its_own_size():
    rare = np.broadcast_to([1e-9, 0.5, 0.25, 0.25], MODEL.shape)
    with pytest.raises(ValueError, match="at state 2, action 1"):
        has_worlds(MDP, rare, rare, Uncertainty(relative=0.1, **limits((2e-9, 0, 0, 0))))
    assert has_worlds(MDP, rare, rare, Uncertainty(relative=0.0, lower=rare, upper=rare))


def test_a_row_that_may_be_anywhere_is_not_refused_for_its_rounding():
    for rows in np.random.default_rng(0).dirichlet(np.ones(4), (10, 4, 2)):
        anywhere = Uncertainty(lower=0 * rows, upper=0 * rows, elsewhere=1.0, total_variation=0.0)
        assert has_worlds(MDP, rows, rows, anywhere)


def exists(row, other, lower, upper, elsewhere, radii):
    """The variables are a plan that carries the row, and the excess over each upper limit."""
    leaving, arriving = np.kron(np.eye(4), np.ones(4)), np.kron(np.ones(4), np.eye(4))
    error = radii.get("relative", 1e9) * row + 9 * ("relative" not in radii)
    least = np.max([lower, row - error, row - other], 0)
    plan = [arriving, arriving, -arriving, np.zeros(16), DISTANCE.ravel() > 0, DISTANCE.ravel()]
    excess = [-np.eye(4), np.zeros((8, 4)), np.ones(4), np.zeros((2, 4))]
    sizes = [radii.get(kind, 9) for kind in ("total_variation", "wasserstein")]
    most = np.r_[upper, row + error, -least, elsewhere, sizes]
    matrix = np.c_[np.vstack(plan), np.vstack(excess)]
    return linprog(np.zeros(20), matrix, most, np.c_[leaving, np.zeros((4, 4))], row).success


KINDS = "relative", "total_variation", "wasserstein"


@pytest.mark.parametrize(
    "kinds", [x for n in range(4) for x in itertools.combinations(KINDS, n)], ids="+".join
)
def test_a_row_is_refused_exactly_if_no_distribution_is_in_its_sets(kinds):
    random, verdicts = np.random.default_rng(len(kinds)), []
    traced = jax.jit(lambda *given: has_worlds(MDP, *given))
    for _ in range(40):
        row, far, other = random.dirichlet(np.full(4, 2), 3)
        other = other if not kinds or random.random() < 0.3 else row
        middle = row + random.random() * (far - row)
        lower, upper = middle * random.uniform(0.7, 1, 4), middle * random.uniform(1, 1.3, 4)
        radii = {kind: random.random() * (2 if kind == "relative" else 0.3) for kind in kinds}
        elsewhere = random.choice([0, 0.05])
        sets = Uncertainty(**limits(lower, upper), **radii, elsewhere=elsewhere, shared=True)
        before, after = MODEL.copy(), MODEL.copy()
        before[2, 1], after[2, 1] = row, other
        verdicts.append(exists(row, other, lower, upper, elsewhere, radii))
        if verdicts[-1]:
            assert has_worlds(MDP, before, after, sets)
            assert traced(before, after, sets) or "wasserstein" in kinds
        else:
            assert not traced(before, after, sets)
            with pytest.raises(ValueError, match="at state 2, action 1"):
                has_worlds(MDP, before, after, sets)
    assert 4 < sum(verdicts) < 39


def test_a_wasserstein_radius_that_only_the_best_plan_meets():
    """Each surplus is next to a lack, and sharing them out evenly would cost more."""
    exact = np.broadcast_to([0.2, 0.4, 0.3, 0.1], MODEL.shape)
    slots = cb.Sparse(np.indices(MODEL.shape)[2], MODEL)
    assert has_worlds(MDP, slots, slots, Uncertainty(lower=exact, upper=exact, wasserstein=0.091))
    with pytest.raises(ValueError, match="at state 0, action 0"):
        has_worlds(MDP, slots, slots, Uncertainty(lower=exact, upper=exact, wasserstein=0.089))
