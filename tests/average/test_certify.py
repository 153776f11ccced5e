from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.model import Chain, classes_of
from tests import oracle, soak_average
from tests.average.support import MIXING, chain, endless, gain, random_step


@pytest.mark.parametrize("kind", MIXING)
def test_gains_biases_and_shares(kind):
    for seed in range(12):
        mdp, pair, candidate = random_step(kind, seed)
        current, truth = cb.evaluate(mdp, pair), oracle.long_run(mdp.reward, mdp.initial, pair)
        assert abs(current.expected_return - truth.gain) <= current.error_bound < 1e-10
        np.testing.assert_allclose(current.v, truth.bias(), atol=1e-9)
        np.testing.assert_allclose(current.occupancy, truth.occupancy, atol=1e-10)
        np.testing.assert_allclose((pair.policy * current.q).sum(1), current.v, atol=1e-9)
        one_action = (pair.policy * mdp.reward).sum(1, keepdims=True), mdp.initial
        kernel = np.einsum("sa,sat->st", pair.policy, pair.config)[:, None]
        assert truth.gain == pytest.approx(oracle.best_gain(*one_action, kernel), abs=1e-7)
        certificate = cb.certify(current, candidate)
        assert certificate.lower <= gain(mdp, candidate) - truth.gain <= certificate.upper
        assert certificate.penalty < 1e-9


def queue(places, arrival, service):
    """M/M/1/K, made discrete. Each job costs 1 for each step."""
    jobs = np.arange(places + 1)
    following = np.stack([np.minimum(jobs + 1, places), np.maximum(jobs - 1, 0), jobs], -1)
    chances = np.broadcast_to([arrival, service, 1 - arrival - service], following.shape)
    pair = cb.Pair(np.ones((places + 1, 1)), cb.Sparse(following[:, None], chances[:, None]))
    load = arrival / service
    waiting = load / (1 - load) - (places + 1) * load ** (places + 1) / (1 - load ** (places + 1))
    return endless(-1.0 * jobs, jobs == 0), pair, -waiting


@pytest.mark.parametrize(
    ("places", "way", "solver"),
    [
        (10, cb.evaluate, "dense LU"),
        (600, cb.evaluate, "sparse LU"),
        pytest.param(600, jax.jit(cb.evaluate), "iteration", marks=pytest.mark.slow),
    ],
)
def test_the_closed_form_of_a_queue(places, way, solver):
    for arrival in (0.3, 0.45):
        mdp, pair, exact = queue(places, arrival, 0.4)
        current = way(mdp, pair)
        assert abs(current.expected_return - exact) <= current.error_bound + 1e-10 < 1e-6
        assert current.solver.name == solver


def test_sweeps_find_the_classes_that_scipy_does():
    random = np.random.default_rng(0)
    mdp = endless(np.zeros(30), np.arange(30) == 7)
    for _ in range(30):
        slots = (np.arange(30)[:, None, None] + random.integers(-3, 4, (30, 2, 2))) % 30
        chances = oracle.normalised(random.random((30, 2, 2)) < [2, 0.5])
        found = Chain.of(
            mdp, cb.Pair(np.eye(2)[random.integers(2, size=30)], cb.Sparse(slots, chances))
        )
        ways = jax.jit(classes_of)(mdp, found), classes_of(mdp, found)
        np.testing.assert_array_equal(ways[0][:3], ways[1][:3])


@pytest.mark.parametrize("kind", MIXING)
@pytest.mark.parametrize("lookahead", [None, 0])
def test_the_gradient_at_the_current_pair_is_that_of_the_gain(kind, lookahead):
    for seed in range(4):
        mdp, pair, _ = random_step(kind, seed)
        direction = oracle.tangent_to(pair, seed)
        expected = oracle.central_difference(partial(gain, mdp), pair, direction)
        for slope in _slopes(mdp, pair, lookahead):
            assert oracle.inner(slope, direction) == pytest.approx(expected, abs=1e-7)


@partial(jax.jit, static_argnums=2)
def _slopes(mdp, pair, lookahead):
    current = cb.evaluate(mdp, pair)
    of_the_bound = jax.grad(lambda x: cb.certify(current, x, lookahead=lookahead).lower)(pair)
    return of_the_bound, jax.grad(lambda x: cb.evaluate(mdp, x).expected_return)(pair)


def test_looking_ahead_narrows_the_interval_even_on_a_periodic_chain():
    mdp, pair, candidate = random_step("periodic", 1)
    current, truth = cb.evaluate(mdp, pair), gain(mdp, candidate) - gain(mdp, pair)
    near, far = (cb.certify(current, candidate, lookahead=steps) for steps in (0, 200))
    assert near.lower <= far.lower <= truth <= far.upper <= near.upper
    assert far.penalty < 1e-6 * near.penalty


def test_a_batch_and_a_study():
    mdp, pair, _ = random_step("multichain", 0)
    candidates = [random_step("multichain", seed)[2] for seed in range(5)]
    current = cb.evaluate(mdp, pair)
    batch = cb.certify_batch(current, jax.tree.map(lambda *x: np.stack(x), *candidates))
    gains = [gain(mdp, each) - gain(mdp, pair) for each in candidates]
    np.testing.assert_allclose(batch.lower, gains, atol=1e-9)
    bounds = {"coupled": cb.bounds.coupled, "printed": cb.bounds.decoupled_as_printed}
    study = cb.tightness(current, candidates[1], bounds=bounds, sizes=[1.0])
    assert float(study.improvement[0]) == pytest.approx(gains[1])
    assert not any(x.applies.any() for x in study.certificates.values())
    assert cb.occupancy_shift.coupled(current, candidates[1]) == np.inf


def test_costs_are_for_each_step():
    mdp, pair, candidate = random_step("unichain", 0)
    current = cb.evaluate(mdp, pair)
    net = cb.compare(current, [cb.Alternative("lease", candidate, per_step_cost=0.25)])["lease"]
    assert float(net.lower) == pytest.approx(gain(mdp, candidate) - gain(mdp, pair) - 0.25)
    with pytest.raises(ValueError, match="does not change an average"):
        cb.compare(current, [cb.Alternative("buy", candidate, one_off_cost=1.0)])


@pytest.mark.optimised
@pytest.mark.parametrize("way", [cb.certify, jax.jit(cb.certify)], ids=["eager", "jit"])
def test_a_subnormal_probability_is_a_way_out(in_32_bits, way):
    """In the long run the leak decides all, whether the policy or the configuration has it."""
    mdp = endless(np.float32([1, 0]), np.float32([1, 0]))
    moves = np.float32([[[1, 0], [0, 1]], [[0, 1], [0, 1]]])
    stay = np.float32([[1, 0], [1, 0]])
    current = cb.evaluate(mdp, cb.Pair(stay, moves))
    leak = np.float32([[0, 1e-44], [0, 0]])
    for candidate in cb.Pair(stay + leak, moves), cb.Pair(stay, moves + leak[..., None, :]):
        certificate = way(current, candidate)
        assert -1.001 < certificate.lower <= -1 <= certificate.upper < -0.999


def test_a_subnormal_change_is_a_change(in_32_bits):
    mdp = endless(np.float32([1, 0]), np.float32([1, 0]))
    closed, leaky = (chain(np.float32([[1, leak], [0, 1]])) for leak in (0, 1e-40))
    current = cb.evaluate(mdp, closed)
    assert cb.certify_batch(current, cb.Pair(leaky.policy[None], leaky.config)).upper[0] < -0.999
    edited = eqx.tree_at(lambda x: x.pair.config, current, jnp.asarray(leaky.config))
    assert cb.certify(edited, closed).lower > 0.999
    barred = cb.ConfMDP([[0, -1e38]], 1, [1], available=[[True, False]], average=True)
    with pytest.raises(ValueError, match="not available"):
        cb.evaluate(barred, cb.Pair(np.float32([[1, 1e-44]]), np.ones((1, 2, 1))))


def test_a_change_of_dtype_keeps_a_way_out():
    narrow = chain(np.float32([[1, 1e-44], [0, 1]]))
    assert cb.evaluate(endless([1.0, 0.0], [1.0, 0.0]), narrow).expected_return == 0
    with jax.enable_x64(False):
        wide = chain([[1, 1e-60], [0, 1]])
        assert cb.evaluate(endless([1.0, 0.0], [1.0, 0.0]), wide).expected_return == 0


def test_a_nearly_decomposable_chain_gets_a_warning_and_a_wide_interval():
    mdp = endless([1.0, 0.0], [1.0, 0.0])
    with pytest.warns(UserWarning, match="The gain may be off"):
        current = cb.evaluate(mdp, chain([[1, 1e-30], [3e-30, 1]]))
    assert abs(current.expected_return - 0.75) <= current.error_bound


def test_bad_input():
    with pytest.raises(ValueError, match="the discount must be 1"):
        cb.ConfMDP([0.0], 0.9, [1.0], average=True)
    with pytest.raises(ValueError, match="no terminal states"):
        cb.ConfMDP([0.0], 1, [1.0], terminal=[True], average=True)
    mdp, pair, candidate = random_step("multichain", 0)
    current = cb.evaluate(mdp, pair)
    lower = jax.jit(jax.value_and_grad(lambda x: cb.certify(current, x).lower))
    value, slope = lower(cb.Pair(jnp.nan * candidate.policy, candidate.config))
    assert value == -np.inf and np.isfinite(slope.config).all()


@pytest.mark.slow
def test_falsify_finds_a_flaw_only_where_there_is_one():
    def as_if_unichain(current, candidate):
        gains = cb.advantages(current, candidate).coupled_by_state
        return cb.Certificate((gains.max() + gains.min()) / 2, jnp.ptp(gains) / 2 + 1e-6)

    options = {"average": True, "states": 3, "starts": 64, "steps": 30}
    assert cb.falsify(as_if_unichain, **options).mdp.average
    assert cb.falsify(cb.certify, **options) is None


@pytest.mark.optimised
@pytest.mark.sliced
@pytest.mark.parametrize("way", soak_average.WAYS)
def test_a_slice_of_the_soak(way):
    for kind in soak_average.KINDS:
        misses, widths = soak_average.run(kind, way, seed=99, count=200)
        assert misses == 0 and widths.max() < 2.01
        assert way[0] is not None or kind not in MIXING or np.quantile(widths, 0.9) < 1e-3
