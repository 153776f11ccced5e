"""A function is judged as it is now, even if it closed over other values when `jit` saw it."""

import jax
import numpy as np
import pytest

import confbound as cb

STAY = np.ones((1, 2, 1), "f")
FIRST, SECOND = cb.Pair(np.float32([[1, 0]]), STAY), cb.Pair(np.float32([[0, 1]]), STAY)


@pytest.mark.usefixtures("in_32_bits")
@pytest.mark.parametrize("steps", [None, 2])
def test_a_reward_function_whose_table_is_edited(steps):
    prices = np.array([0.0, 1.0])
    mdp = cb.ConfMDP(lambda s, a, _: jax.numpy.take(prices, a), 0.5, [1])
    problem = cb.Problem(mdp, *cb.families.tabular(mdp, FIRST, change="policy"))
    problem = cb.with_horizon(problem, steps) if steps else problem
    current = cb.evaluate(problem.mdp, problem.pair)
    candidate = cb.Pair(1 - problem.pair.policy, problem.pair.config)
    length = 1.5 if steps else 2
    for price in 1, -3:
        prices[1] = price
        assert cb.evaluate(problem.mdp, candidate).expected_return == pytest.approx(length * price)
        certificate = cb.certify(current, candidate)
        assert length * price - 1e-3 < certificate.lower <= length * price <= certificate.upper


def test_a_bound_whose_option_is_rebound():
    options = {}

    def bound(current, candidate):
        return cb.Certificate(options["claim"] * candidate.policy[0, 1], 0.0)

    current = cb.evaluate(cb.ConfMDP([[0, 1.0]], 0.5, [1]), FIRST)
    for options["claim"] in 2.0, -1.0:
        batch = cb.certify_batch(current, cb.Pair(SECOND.policy[None], STAY), bound=bound)
        study = cb.tightness(current, SECOND, bounds={"own": bound}, sizes=[1.0])
        assert batch.lower == study.certificates["own"].lower == options["claim"]


def test_a_family_whose_direction_is_turned_round():
    options = {}

    def family(logit):
        share = jax.nn.sigmoid(options["sign"] * logit)
        return cb.Pair(jax.numpy.stack([1 - share, share])[None], STAY)

    mdp = cb.ConfMDP([[0, 1.0]], 0.5, [1])
    for options["sign"] in 1, -1:
        logit, certificate = cb.safe_update(mdp, family, np.zeros(()))
        assert 0.5 < certificate.lower <= 2 * family(logit).policy[0, 1] - 1
