import equinox as eqx
import jax
import numpy as np
import pytest
from scipy.sparse import csr_array, identity
from scipy.sparse.linalg import spsolve

import confbound as cb
from confbound.values._linear import band, by_blocks
from tests import oracle


def sparse_pair(seed, states, actions, slots):
    random = np.random.default_rng(seed)
    next_state = random.integers(0, states, (states, actions, slots))
    config = cb.Sparse(next_state, random.dirichlet(np.ones(slots), (states, actions)))
    return cb.Pair(random.dirichlet(np.ones(actions), states), config)


def as_dense(pair):
    return cb.Pair(pair.policy, oracle.table(pair.config))


def everything(mdp, pair, candidate):
    current = cb.evaluate(mdp, pair)
    bounds = cb.bounds.coupled, cb.bounds.decoupled, cb.bounds.total_variation, cb.certify
    lowers = [bound(current, candidate).lower for bound in bounds]
    return (
        current.q,
        current.u,
        current.occupancy,
        cb.advantages(current, candidate).coupled_by_state,
        lowers,
    )


@pytest.mark.parametrize("slots", [2, 3, "dense"])
@pytest.mark.sliced
def test_sparse_gives_the_dense_answers_whatever_the_candidates_support(slots):
    mdp, _, _ = oracle.random_step(0, discount=0.02)
    pair, candidate = (
        sparse_pair(1, 5, 3, 2),
        sparse_pair(2, 5, 3, 3 if slots == "dense" else slots),
    )
    dense = everything(mdp, as_dense(pair), as_dense(candidate))
    if slots == 2:
        found = everything(mdp, pair, candidate)
        assert np.isfinite(found[-1]).all()
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-10), found, dense)
    else:
        other = as_dense(candidate) if slots == "dense" else candidate
        certificate = cb.bounds.total_variation(cb.evaluate(mdp, pair), other)
        assert certificate.lower == pytest.approx(dense[-1][2])


@pytest.mark.parametrize("kind", ["line", "discrete", "euclidean"])
def test_transport_on_the_supports_matches_pot(kind):
    points = np.random.default_rng(0).random((40, 2 if kind == "euclidean" else 1))
    distances = (
        np.linalg.norm(points[:, None] - points, axis=-1) if kind != "discrete" else 1 - np.eye(40)
    )
    metric = getattr(cb.metrics, kind)(
        {"line": points[:, 0], "discrete": 40, "euclidean": points}[kind]
    )
    pair = sparse_pair(3, 40, 1, 3)
    # Overlapping supports, so that mass has to cancel.
    pair = cb.Pair(pair.policy, cb.Sparse(pair.config.next_state % 3, pair.config.probability))
    truth = oracle.row_constant(oracle.table(pair.config)[:, 0], distances, distances)
    found = cb.lipschitz.kernel(cb.ConfMDP(np.zeros(40), 0.5, np.full(40, 1 / 40), metric), pair)
    assert truth <= found <= truth * (1.01 if kind == "euclidean" else 1 + 1e-9)


def scipy_return(mdp, pair):
    states = len(pair.policy)
    weights = (pair.policy[..., None] * pair.config.probability).reshape(states, -1)
    sources = np.repeat(np.arange(states), weights.shape[1])
    kernel = csr_array(
        (weights.ravel(), (sources, np.ravel(pair.config.next_state))), (states, states)
    )
    system = identity(states, format="csc") - float(mdp.discount) * kernel.tocsc()
    return np.asarray(mdp.initial) @ spsolve(system, np.asarray(mdp.reward))


@pytest.mark.parametrize("cycle", [False, True])
def test_iterative_solve_and_its_gradient_even_on_a_cycle(cycle):
    states = 700
    pair = sparse_pair(4, states, 2, 2)
    if cycle:
        ring = np.broadcast_to((np.arange(states)[:, None, None] + 1) % states, (states, 2, 2))
        pair = cb.Pair(pair.policy, cb.Sparse(ring, pair.config.probability))
    mdp = cb.ConfMDP(np.cos(np.arange(states)), 0.99, np.eye(states)[0])
    value, gradient = return_and_gradient(pair, mdp)
    assert value == pytest.approx(scipy_return(mdp, pair), abs=1e-10)
    direction = oracle.tangent_to(pair.policy)
    expected = oracle.central_difference(
        lambda x: scipy_return(mdp, cb.Pair(x, pair.config)), pair.policy, direction
    )
    assert np.vdot(gradient.policy, direction) == pytest.approx(expected, abs=1e-6)


@eqx.filter_jit
@eqx.filter_value_and_grad
def return_and_gradient(pair, mdp):
    return cb.evaluate(mdp, pair).expected_return


@pytest.mark.parametrize("transposed", [False, True])
def test_block_elimination_alone_is_exact_up_to_its_widest_band(transposed):
    """No iteration follows it here, to mend what it gets wrong. The last block is not full."""
    random = np.random.default_rng(0)
    hops = (np.arange(29)[:, None, None] + np.array([-4, -1, 0, 4, 4])) % 29
    kernel, b = cb.Sparse(hops, random.dirichlet(np.ones(5), (29, 1))), random.normal(size=29)
    matrix = np.eye(29) - 0.999 * oracle.table(kernel)[:, 0]
    found = jax.jit(by_blocks, static_argnums=(2, 4))(kernel, 0.999, 8, b, transposed)
    assert band(kernel) == 4
    np.testing.assert_allclose(found, np.linalg.solve(matrix.T if transposed else matrix, b))


@pytest.mark.optimised
@pytest.mark.parametrize(("states", "solver"), [(100, "dense LU"), (2000, "sparse LU")])
def test_a_slow_chain_is_certified_tightly_and_alike_when_traced(states, solver):
    """No affordable number of steps looks far enough ahead on a lazy walk."""
    line = np.arange(states)
    hops = np.clip(line[:, None, None] + np.array([[-1, 0], [0, 1]]), 0, states - 1)
    config = cb.Sparse(hops, np.full(hops.shape, 0.5))
    mdp = cb.ConfMDP(line / states, 0.9999, line == 0)
    pair, candidate = (cb.Pair(np.tile([x, 1 - x], (states, 1)), config) for x in (0.5, 0.49))
    current = cb.evaluate(mdp, pair)
    candidate = cb.Pair(candidate.policy, current.pair.config)
    eager = cb.certify(current, candidate)
    truth = scipy_return(mdp, eqx.tree_at(lambda x: x.config, candidate, config))
    truth -= scipy_return(mdp, pair)
    assert (1 - 1e-6) * truth < eager.lower <= truth <= eager.upper
    assert eager.details["solver"].name == solver
    if solver == "sparse LU":
        program = jax.jit(cb.certify).lower(current, candidate)
        traced = program.compile()(current, candidate)
        assert "callback" not in program.as_text()
        on_cpu = jax.default_backend() == "cpu"
        assert traced.details["solver"].name == ("sparse LU" if on_cpu else "block elimination")
        assert (1 - 1e-6) * truth < traced.lower <= truth <= traced.upper
        assert abs(traced.estimate - eager.estimate) <= eager.details["allowance"]
        assert traced.penalty <= 1.001 * eager.penalty


@pytest.mark.slow
def test_a_banded_chain_has_a_gradient_in_what_its_reward_closes_over():
    line = np.arange(600)
    hops = np.clip(line[:, None, None] + np.array([[-1, 1]]), 0, 599)
    pair = cb.Pair(np.ones((600, 1)), cb.Sparse(hops, np.full(hops.shape, 0.5)))

    def expected_return(wage):
        mdp = cb.ConfMDP(lambda s, a, s_next: wage + 0 * s, 0.9, line == 0)
        return cb.evaluate(mdp, pair).expected_return

    assert jax.grad(expected_return)(2.0) == pytest.approx(10)
    assert jax.vmap(expected_return)(np.array([1.0, 2.0])) == pytest.approx([10, 20])


def test_a_factorised_candidate_is_checked_like_any_other():
    line = np.arange(600)
    hops = np.clip(line[:, None, None] + np.array([[-1, 0], [0, 1]]), 0, 599)
    config = cb.Sparse(hops, np.full(hops.shape, 0.5))
    mdp = cb.ConfMDP(-np.ones(600), 1, line == 0, terminal=line == 599)
    current = cb.evaluate(mdp, cb.Pair(np.tile([0.25, 0.75], (600, 1)), config))

    def certify(row):
        return cb.certify(current, cb.Pair(np.tile(row, (600, 1)), config))

    # Each state takes two steps going right. At the start it is Σ 4(1 - 3^-k) over 599 states.
    truth = 4 * 599 - 2 - 2 * 599
    assert truth - 1e-6 < certify([0.0, 1.0]).lower <= truth <= certify([0.0, 1.0]).upper
    assert not certify([1.0, 0.0]).applies
    with pytest.raises(ValueError, match="candidate.policy is nan at state 0"):
        certify([np.nan, 1.0])


@pytest.mark.slow
def test_a_large_ring_is_certified_in_blocks():
    states = 150_001
    random = np.random.default_rng(5)
    hops = (np.arange(states)[:, None, None] + np.array([[-1, 0], [1, 2]])) % states
    config = cb.Sparse(hops, random.dirichlet(np.ones(2), (states, 2)))
    pair, candidate = (
        cb.Pair(np.tile(row, (states, 1)), config) for row in ([0.5, 0.5], [0.49, 0.51])
    )
    mdp = cb.ConfMDP(
        np.sin(np.arange(states) / 9), 0.8, oracle.normalised(np.cos(np.arange(states) / 9) > 0.9)
    )
    certificate = cb.certify(cb.evaluate(mdp, pair), candidate, lookahead=0)
    truth = scipy_return(mdp, candidate) - scipy_return(mdp, pair)
    assert 0.5 * truth < certificate.lower <= truth <= certificate.upper


def test_work_that_cannot_fit_is_refused_with_its_size_and_a_way_out():
    states = 10**6
    shapes = {"policy": (states, 1), "rows": (states, 1, 1), "states": (states,)}
    arrays = {name: jax.ShapeDtypeStruct(shape, float) for name, shape in shapes.items()}

    def attempt(function):
        def run(policy, rows, states):
            mdp = cb.ConfMDP(states, 0.9, states)
            return function(mdp, cb.Pair(policy, cb.Sparse(rows.astype(int), rows)))

        jax.eval_shape(run, **arrays)

    with pytest.raises(ValueError, match=r"5e\+11 pairs.*kernel_lipschitz=None"):
        attempt(cb.lipschitz.config)
    with pytest.raises(ValueError, match=r"1e\+12 numbers.*v and q"):
        attempt(lambda *x: cb.evaluate(*x).u)
    with pytest.raises(ValueError, match=r"5,000 points.*line, grid or discrete"):
        cb.wasserstein(*np.eye(2, 5000), cb.metrics.euclidean(np.arange(5000.0)[:, None]))
