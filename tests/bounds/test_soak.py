"""A seeded slice of `make soak`, and corners of floating point that random problems miss."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.bounds import _certify
from confbound.values import solve_candidate
from tests import oracle
from tests.soak import BOUNDS, Shape, soak

pytestmark = pytest.mark.optimised

RESIDUAL = "certify", "certify, lookahead 0"


@pytest.mark.parametrize(
    ("shape", "names", "exact"),
    [
        (Shape("line", 4, 2, 3), tuple(BOUNDS), False),
        (Shape("discrete", 5, 3, 3, slots=3, cut=1), (*RESIDUAL, "coupled"), False),
        (Shape("euclidean", 3, 1, 1, cut=1), ("coupled",), False),
        (Shape("line", 1, 3, 2), RESIDUAL, False),
        (Shape("line", 3, 2, 3), (*RESIDUAL, "total_variation"), True),
    ],
)
@pytest.mark.sliced
def test_no_certificate_misses(shape, names, exact):
    count = 150 if exact else 3000
    tally = soak(shape, count, seed=1, exact=exact, names=names)
    for name in names:
        assert tally[name, "missed"] == 0
        assert tally[name, "finite"] >= (count if name in RESIDUAL else count / 3)
    assert tally[names[0], "positive"] > count / 100


@pytest.mark.parametrize(
    ("shape", "exact"),
    [
        (Shape("discrete", 4, 2, 3, episodic=True), False),
        (Shape("discrete", 4, 2, 2, slots=3, cut=8, episodic=True), False),
        (Shape("discrete", 3, 2, 2, episodic=True), True),
    ],
)
@pytest.mark.sliced
def test_no_episodic_certificate_misses(shape, exact):
    count = 150 if exact else 3000
    tally = soak(shape, count, seed=1, exact=exact, names=RESIDUAL)
    for name in RESIDUAL:
        assert tally[name, "missed"] == 0
        assert tally[name, "finite"] > count / 2
        assert tally[name, "positive"] > count / 100


def test_a_chain_on_which_bicgstab_goes_astray():
    reward = np.float32([-1.1780511, 0.08727507, -1.4182466, 0.4018143])
    mdp = cb.ConfMDP(reward, np.float32(1 - 2**-21), np.float32([0, 0, 1, 0]))
    leaky = [
        [0.91976976, 0.080230244, 0, 0],
        [1.8075843e-6, 0.9999966, 1.5781022e-6, 0],
        [0, 1.8039799e-6, 0.99800259, 1.9956215e-3],
        [0, 0, 1.807566e-6, 0.99999821],
    ]
    old, new = (
        cb.Pair(np.ones((4, 1), "f"), np.float32(rows)[:, None])
        for rows in ([[1, 0, 0, 0]] * 4, leaky)
    )
    with warnings.catch_warnings(action="ignore"):
        certificate = cb.certify(cb.evaluate(mdp, old), new, kernel_lipschitz=None)
    assert_encloses(certificate, oracle.improvement(mdp, old, new))


@pytest.mark.parametrize("factor", [0, -1, 1e-3, 3, 1e-40, 1e38, np.inf, np.nan])
def test_visits_that_have_lost_their_mass_still_give_a_true_bound(factor, monkeypatch):
    """The residual bound takes half of ‖η‖₁, which is right only if η has no mass."""

    def astray(*step, **options):
        solution = solve_candidate(*step, **options)
        return solution._replace(visits=factor * solution.visits, values=0 * solution.values)

    monkeypatch.setattr(_certify, "solve_candidate", astray)
    mdp, pair = two_states(np.float32([0, 1]))
    old, new = pair(0.5, 0.5), pair(0.9, 0.7)
    certificate = cb.certify(cb.evaluate(mdp, old), new)
    assert np.isfinite(certificate.lower)
    assert_encloses(certificate, oracle.improvement(mdp, old, new))


def test_an_evaluation_in_float32_lends_no_clock_to_a_certificate_in_float64():
    mdp, stay = cb.ConfMDP(np.float32([[0, 1]]), np.float32(0.9), np.float32([1])), [[[1], [1]]]
    current = cb.evaluate(mdp, cb.Pair(np.float64([[1, 0]]), np.float32(stay)))
    candidate = cb.evaluate(mdp, cb.Pair(np.float32([[0, 1]]), np.float32(stay)))
    assert_encloses(cb.certify(current, candidate.pair), 1 / (1 - float(mdp.discount)))


def two_states(reward, metric=None):
    """A float32 problem, and pairs that go to state 1 with a given chance."""
    mdp = cb.ConfMDP(reward, 0.9, np.float32([1, 0]), metric)

    def pair(*chances):
        return cb.Pair(np.ones((2, 1), "f"), np.float32([[[1 - x, x]] for x in chances]))

    return mdp, pair


def assert_encloses(certificate, truth):
    assert float(certificate.lower) <= truth <= float(certificate.upper)


def test_many_repeats_of_a_successor_against_a_dense_configuration():
    mdp, pair = two_states(np.float32([0, 1]))
    slots = np.broadcast_to(np.arange(1000) < 700, (2, 1, 1000)).astype(int)
    sampled = cb.Pair(np.ones((2, 1), "f"), cb.Sparse(slots, np.full(slots.shape, 1e-3, "f")))
    current = cb.evaluate(mdp, sampled)
    for chance in 0.7 + 1e-7 * np.arange(-20, 20):
        candidate = pair(chance, chance)
        certificate = cb.certify(current, candidate, lookahead=0, kernel_lipschitz=None)
        assert_encloses(certificate, oracle.improvement(mdp, sampled, candidate))


@pytest.mark.parametrize(
    ("reward", "distance"), [(1e-10, 1e30), (1, 3e38), (1, 2e-38), (1e-30, 1e13)]
)
def test_distances_and_slopes_that_underflow(reward, distance):
    metric = cb.metrics.line(np.float32([0, distance]))
    mdp, pair = two_states(np.float32([0, reward]), metric)
    old, new = pair(0.1, 0.5), pair(0.5, 0.6)
    assert_encloses(
        cb.certify(cb.evaluate(mdp, old), new, lookahead=0), oracle.improvement(mdp, old, new)
    )
    assert float(cb.lipschitz.seminorm(mdp.reward, metric)) >= 0.999 * reward / distance
    assert (
        float(cb.wasserstein(old.config[0, 0], new.config[0, 0], metric).upper) >= 0.399 * distance
    )


def test_wider_rewards_and_candidates_are_not_narrowed():
    rewards = jnp.array([1e6, 1e6 + 0.02])
    mdp, pair = two_states(lambda s, a, s_next: rewards[s])
    old, new = pair(0, 0), pair(1, 1)
    assert cb.certify(cb.evaluate(mdp, old), new).lower == pytest.approx(0.18)

    narrow, _ = two_states(np.float32([0, 1]))
    wide = cb.Alternative("wide", jax.tree.map(np.float64, new), per_step_cost=0.17)
    truth = oracle.improvement(narrow, old, new) - 0.17 / (1 - float(narrow.discount))
    assert_encloses(cb.compare(cb.evaluate(narrow, old), [wide])["wide"], truth)
