import dataclasses
from functools import partial

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import confbound as cb
from tests import oracle

# The starting return, and the best one in the family.
KNOWN = {
    "teacher_student": (33.3333, 99.8333),
    "racetrack": (0.061013, 0.526586),
    "frozen_lake": (0.0011, 0.7365),
    "thermostat": (-5.576, -1.8376),
}


def claimed(result):
    """The certificates' own lower ends, so that no test passes because a claim was cut to fit."""
    return np.array([certificate.lower for certificate in result.certificates])


def improve_truthfully(mdp, family, params, **options):
    """`improve`, with each claim checked against NumPy. The loop's own check must not act."""
    pairs = []
    result = cb.improve(mdp, family, params, callback=lambda x: pairs.append(x.pair), **options)
    # Without the level of the rewards, NumPy's own rounding stays below the last, tiny gains.
    level = (1 - float(mdp.discount)) * oracle.solve(mdp, result.pair).J
    centred = eqx.tree_at(lambda mdp: mdp.reward, mdp, np.asarray(mdp.reward, float) - level)
    gains = np.diff([oracle.solve(centred, pair).J for pair in pairs])
    assert result.reason != "the bound was wrong"
    assert len(gains) and (claimed(result) <= gains).all()
    assert (result.certified <= claimed(result)).all()
    return result


def assert_reaches(name, updates, *, family=None, params=None, **options):
    problem, (start, best) = getattr(cb.problems, name)(), KNOWN[name]
    family, params = family or problem.family, params or problem.params
    result = improve_truthfully(problem.mdp, family, params, max_updates=updates, **options)
    assert result.returns[0] == pytest.approx(start, rel=5e-4)
    assert start + 0.99 * (best - start) <= result.returns[-1] <= best + 1e-4
    assert result.returns[-1] == pytest.approx(oracle.solve(problem.mdp, result.pair).J, rel=1e-5)
    gap = (
        oracle.best_return(problem.mdp, result.pair.config)
        - oracle.solve(problem.mdp, result.pair).J
    )
    assert gap - 1e-12 <= result.policy_gap <= gap + (1e-8 if jax.config.jax_enable_x64 else 3e-3)
    return result


@pytest.mark.parametrize(
    "name",
    ["teacher_student", pytest.param("racetrack", marks=pytest.mark.optimised), "frozen_lake"],
)
@pytest.mark.sliced
def test_built_in_families_reach_the_top_in_five_updates(name):
    result, problem = assert_reaches(name, 5), getattr(cb.problems, name)()
    if problem.mdp.available is not None:
        assert (result.pair.policy[~problem.mdp.available] == 0).all()
    assert (result.pair.config[problem.pair.config == 0] == 0).all()


@pytest.mark.optimised
@pytest.mark.slow
def test_the_thermostat_reaches_the_top_in_float32():
    with jax.enable_x64(False):
        assert assert_reaches("thermostat", 10).pair.policy.dtype == np.float32


def test_ones_own_softmax_does_not_settle_on_slippery_ice():
    slippery, gritted = cb.problems.frozen_lake().family.config.vertices

    def family(params):
        logits, w = params
        return cb.Pair(jax.nn.softmax(logits), slippery + jax.nn.sigmoid(w) * (gritted - slippery))

    assert_reaches("frozen_lake", 5, family=family, params=(jnp.zeros((64, 4)), jnp.array(-2.0)))


def test_teacher_student_without_lookahead():
    assert_reaches("teacher_student", 13, bound=partial(cb.certify, lookahead=0))


@pytest.mark.optimised
@pytest.mark.slow
def test_the_papers_bound_improves_the_thermostat():
    problem = cb.problems.thermostat()
    result = improve_truthfully(
        problem.mdp, problem.family, problem.params, bound=cb.bounds.coupled, max_updates=60
    )
    assert result.returns[-1] >= -2.2


@pytest.mark.parametrize(
    ("length", "discount", "bound"),
    [(600, 0.999, None), (30, 0.95, partial(cb.certify, kernel_lipschitz=None))],
)
def test_a_distant_reward_is_found_from_a_deterministic_policy(length, discount, bound):
    """No single greedy step changes the return, as the states that it mends are never reached."""
    states = np.arange(length)
    moves = np.clip(states[:, None] + [-1, 1], 0, length - 1)[..., None]
    mdp = cb.ConfMDP(0.01 * (states == 0) + (states == length - 1), discount, states == 0)
    pair = cb.Pair(np.tile([1.0, 0.0], (length, 1)), cb.Sparse(moves, np.ones(moves.shape)))
    family, params = cb.families.tabular(mdp, pair, change="policy")
    np.testing.assert_array_equal(family(params).policy, pair.policy)
    result = cb.improve(mdp, family, params, bound=bound)
    assert result.reason == "converged"
    best = 0.01 + discount ** (length - 1) / (1 - discount)
    assert result.returns[-1] == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize("wide", [True, False])
@pytest.mark.parametrize("problem", ["queue", "anywhere"])
@pytest.mark.sliced
def test_a_tabular_policy_reaches_the_optimum_in_one_update(problem, wide):
    """The queue's chain is factorised, and the other's is solved by iterating."""
    with jax.enable_x64(wide):
        queue = cb.problems.tandem_queue(24)
        mdp, pair = queue.mdp, queue.pair
        if problem == "anywhere":
            hops = np.random.default_rng(0).integers(0, 24**2, pair.config.next_state.shape)
            pair = cb.Pair(pair.policy, cb.Sparse(hops, pair.config.probability))
        result = cb.improve(mdp, *cb.families.tabular(mdp, pair, change="policy"))
    start, reached = (oracle.solve(mdp, x).J for x in (pair, result.pair))
    gap = oracle.best_return(mdp, pair.config) - reached
    (certified,) = claimed(result)
    assert result.reason == "converged"
    assert (1 - (1e-8 if wide else 0.2)) * (reached - start) < certified <= reached - start
    assert gap <= result.policy_gap and gap < (1e-6 if wide else 1e-3) * certified


def test_a_mixture_of_sparse_configurations_is_their_mean():
    mdp, pair, _ = oracle.random_step(0)
    random = np.random.default_rng(0)
    configs = [
        cb.Sparse(random.integers(0, 5, (5, 3, k)), random.dirichlet(np.ones(k), (5, 3)))
        for k in (1, 2)
    ]
    for change, keys in (
        ("both", {"policy", "config"}),
        ("config", {"config"}),
        ("policy", {"policy"}),
    ):
        family, params = cb.families.mixture(mdp, pair.policy, configs, [0.3, 0.7], change=change)
        assert params.keys() == keys and isinstance(family(params).config, cb.Sparse)
        mean = 0.3 * oracle.table(configs[0]) + 0.7 * oracle.table(configs[1])
        np.testing.assert_allclose(oracle.table(family(params).config), mean, atol=1e-15)


MDP, PAIR, _ = oracle.random_step(0, roughness=1)
QUICK = partial(cb.certify, lookahead=0, kernel_lipschitz=None)


def softmax_policy(logits):
    return cb.Pair(jax.nn.softmax(logits), PAIR.config)


def test_the_learning_rate_does_not_matter_and_the_update_is_pure():
    def update(rate):
        return cb.safe_update(
            MDP, softmax_policy, jnp.zeros((5, 3)), bound=QUICK, optimizer=optax.sgd(rate)
        )

    params, certificates = jax.jit(jax.vmap(update))(jnp.array([2.0**-30, 2.0**30]))
    np.testing.assert_allclose(params[0], params[1], atol=1e-9)
    gain = oracle.improvement(MDP, softmax_policy(jnp.zeros((5, 3))), softmax_policy(params[0]))
    assert 0 < certificates.lower[0] <= gain


@pytest.mark.slow
def test_lbfgs_on_an_equinox_model_with_frozen_and_limited_parts_compiles_once():
    model = eqx.nn.MLP(1, 3, 4, 1, key=jax.random.key(0))
    traces = []

    def family(model):
        traces.append(isinstance(model.layers[0].weight, jax.core.Tracer))
        return softmax_policy(jax.vmap(model)(jnp.arange(5.0)[:, None]))

    def project(model):
        return jax.tree.map(lambda x: jnp.clip(x, -2, 2) if eqx.is_array(x) else x, model)

    counts = []
    result = cb.improve(
        MDP,
        family,
        model,
        bound=QUICK,
        optimizer=optax.lbfgs(),
        max_updates=3,
        steps=3,
        trainable=lambda leaf: eqx.is_array(leaf) and leaf.shape != (4, 1),
        project=project,
        callback=lambda _: counts.append(sum(traces)),
    )
    assert result.reason == "reached max_updates" and len(result.certified) == 3
    assert counts[1] == counts[-1]
    np.testing.assert_array_equal(result.params.layers[0].weight, model.layers[0].weight)
    assert jnp.abs(result.params.layers[1].weight).max() <= 2


@pytest.mark.parametrize(
    "optimizer",
    [optax.lookahead(optax.sgd(0.1), 3, 0.5), optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01))],
)
def test_an_optimiser_that_gives_no_plain_direction_is_refused(optimizer):
    with pytest.raises(ValueError, match="pass the optimiser that it wraps"):
        cb.safe_update(MDP, softmax_policy, jnp.zeros((5, 3)), bound=boastful, optimizer=optimizer)


def test_a_python_float_is_named_and_either_remedy_works():
    def family(params):
        return softmax_policy(params["logits"] + params["mu"] * jnp.arange(3))

    def run(mu, **options):
        params = {"logits": jnp.zeros((5, 3)), "mu": mu, "dropout": eqx.nn.Dropout(0.5)}
        return cb.improve(MDP, family, params, bound=QUICK, max_updates=1, **options)

    with pytest.raises(ValueError, match=r"params\['mu'\] is a Python float.*trainable"):
        run(0.0)
    assert run(jnp.array(0.0)).params["mu"] != 0
    kept = run(0.0, trainable=eqx.is_array)
    assert kept.params["mu"] == 0 and kept.certified.sum() > 0


def never_applies(current, candidate):
    return cb.Certificate(candidate.policy[0, 0], 0.0, applies=False)


def never_positive(current, candidate):
    return cb.Certificate(candidate.policy[0, 0], 2.0)


def boastful(current, candidate):
    return cb.Certificate(100 * (1 + candidate.policy[0, 0]), 0.0)


@pytest.mark.parametrize(
    ("bound", "reason"),
    [
        (never_applies, "the bound does not apply"),
        (never_positive, "converged"),
        (boastful, "the bound was wrong"),
    ],
)
def test_nothing_moves_without_a_true_certificate_and_the_reason_says_why(bound, reason):
    start = jnp.zeros((5, 3))
    result = cb.improve(MDP, softmax_policy, start, bound=bound)
    assert result.reason == reason and len(result.returns) == 1
    np.testing.assert_array_equal(result.params, start)
    params, certificate = cb.safe_update(MDP, softmax_policy, start, bound=bound)
    assert (params != start).any() == (bound is boastful) and not certificate.improves


@pytest.mark.parametrize("basis", ["estimated", "as printed"])
def test_a_bound_that_is_no_guarantee_makes_updates_and_certifies_none(basis):
    def unproved(current, candidate):
        return dataclasses.replace(QUICK(current, candidate), basis=basis)

    result = improve_truthfully(
        MDP, softmax_policy, jnp.zeros((5, 3)), bound=unproved, max_updates=1
    )
    (claim,) = result.certificates
    assert claim.lower > 0 and not claim.improves
    assert (result.basis, result.certified.tolist()) == (basis, [-np.inf])
    better = cb.Alternative("better", result.pair)
    start = cb.evaluate(MDP, softmax_policy(jnp.zeros((5, 3))))
    (net,) = cb.compare(start, [better], bound=unproved).values()
    assert net.lower > 0 and not net.improves


def test_the_frozen_lake_is_gymnasiums():
    tables = np.zeros((2, 64, 4, 64))
    for table, slippery in zip(tables, (True, False), strict=True):
        model = gymnasium.make("FrozenLake-v1", map_name="8x8", is_slippery=slippery).unwrapped.P
        for state, action in np.ndindex(64, 4):
            for probability, next_state, *_ in model[state][action]:
                table[state, action, next_state] += probability
    weight = 0.8 / (1 + np.exp(2))
    np.testing.assert_allclose(
        cb.problems.frozen_lake().pair.config,
        (1 - weight) * tables[0] + weight * tables[1],
        atol=1e-15,
    )


def test_an_equal_bound_makes_the_same_run():
    lake = cb.io.from_gymnasium("FrozenLake-v1", 0.99, time_limit=False)
    bounds = None, cb.certify, partial(cb.certify), lambda *step: cb.certify(*step)
    runs = [cb.improve(lake.mdp, lake.family, lake.params, bound=bound) for bound in bounds]
    assert [run.certified.tolist() for run in runs] == 4 * [[runs[0].certified[0]]]
    assert runs[0].returns[-1] == pytest.approx(0.542026, abs=1e-6)


def test_no_certified_gain_is_above_the_rise_in_the_rounded_returns():
    """At this level the returns are rounded more coarsely than the certificate."""
    mdp = eqx.tree_at(lambda mdp: mdp.reward, MDP, MDP.reward + 1e9)
    excesses = []
    for seed in range(8):
        start = cb.Pair(np.random.default_rng(seed).dirichlet([1, 1, 1], 5), PAIR.config)
        result = cb.improve(mdp, *cb.families.tabular(mdp, start, change="policy"))
        assert len(result.certified) and (np.diff(result.returns) >= result.certified).all()
        assert (result.certified <= claimed(result)).all()
        excesses.extend(claimed(result) - np.diff(result.returns))
    assert min(excesses) < 0 < max(excesses)
