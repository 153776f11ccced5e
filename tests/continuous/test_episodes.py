"""Systems as people have them: ends, pytrees, batches, early stops, gymnax and brax."""

import dataclasses
import functools
from unittest import mock

import equinox as eqx
import flax.linen
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import confbound as cb
from benchmarks.continuous import jackpot, misses
from confbound.continuous import Constants, System, certify, certify_batch, from_gymnax
from confbound.continuous._episodes import _comparison

KEY = jax.random.key(0)


def reset(params, key):
    return {"alive": True, "coins": params["coins"], "age": 0}


def choose(params, state, key):
    return jax.random.bernoulli(key, params["caution"]).astype(int)


def step(params, state, action, key):
    alive = jax.random.uniform(key) < jnp.array([0.5, 0.9])[action]
    return state | {"alive": alive, "age": state["age"] + 1}


def reward(params, state, action, following):
    return params["wage"] * state["coins"]


# Each step pays wage × coins, and the careful action survives it more often.
GAME = System(
    reset,
    choose,
    step,
    reward,
    1.0,
    terminated=lambda state: ~state["alive"],
    time_limit=10,
    return_range=(0, 20),
    takes_params=["reset", "reward"],
)
RECKLESS = {"caution": 0.0, "coins": 1.0, "wage": 1.0}


def exact_return(params):
    survival = 0.5 + 0.4 * params["caution"]
    return params["wage"] * params["coins"] * (1 - survival**10) / (1 - survival)


def assert_covers(certificate, new, width):
    truth = exact_return(new) - exact_return(RECKLESS)
    assert certificate.basis == "statistical"
    assert certificate.lower <= truth <= certificate.upper < certificate.lower + width


def test_params_reach_the_policy_the_reward_and_the_start_and_floats_do_not_recompile(monkeypatch):
    counts, traces = [], mock.Mock(wraps=_comparison._sampled_bounds)
    monkeypatch.setattr(_comparison, "_sampled_bounds", traces)
    for change in ({"caution": 1.0}, {"wage": 2.0}, {"coins": 0.5}):
        assert_covers(certify(GAME, RECKLESS, RECKLESS | change, KEY), RECKLESS | change, 0.4)
        counts.append(traces.call_count)
    assert counts[0] == counts[-1]


def test_a_float_that_python_branches_on_stays_a_float():
    def branching(params, state, key):
        return 1 if params["caution"] > 0.5 else 0

    careful = RECKLESS | {"caution": 1.0}
    system = dataclasses.replace(GAME, policy=branching)
    found, expected = (certify(x, RECKLESS, careful, KEY) for x in (system, GAME))
    assert found.improves and found.lower == pytest.approx(expected.lower)


def test_an_episode_that_is_cut_off_is_paid_for_and_nothing_impossible_is_claimed():
    careful = RECKLESS | {"caution": 1.0}
    judge = functools.partial(certify, GAME, RECKLESS, careful, KEY, horizon=2)
    assert judge().details["mean"] < 1
    assert_covers(judge(), careful, 30)
    assert (judge(samples=1).lower, judge(samples=1).upper) == pytest.approx((-20, 20), rel=1e-12)


def test_an_integer_that_meets_a_float_only_on_the_second_step_is_not_cut_off():
    system = System(
        lambda key: {"place": 0, "speed": 0},
        lambda push, state, key: push,
        lambda _, x, push, key: {"place": x["place"] + x["speed"], "speed": x["speed"] + push},
        lambda state, push, following: 1e9 * following["place"],
        1,
        time_limit=6,
        return_range=(0, 1e10),
    )
    certificate = certify(system, np.float32(0), np.float32(0.1), KEY)
    assert 3.4e9 < certificate.lower < 1e8 * (1 + 3 + 6 + 10 + 15) < certificate.upper < 3.6e9


def test_a_range_that_an_episode_breaks_is_named():
    certificate = certify(GAME, RECKLESS, RECKLESS | {"wage": 3.0}, KEY)
    assert not certificate.applies and "violated=['return_range']" in repr(certificate)


def test_smoothness_says_nothing_across_an_end_and_the_span_holds_the_zero_after_it():
    careful = RECKLESS | {"caution": 1.0}
    smooth = dataclasses.replace(GAME, return_range=None, constants=Constants(None, 0, 0, 0, 0))
    with pytest.raises(ValueError, match="The other Constants do not count here"):
        certify(smooth, RECKLESS, careful, KEY)
    flat = dataclasses.replace(smooth, constants=Constants(reward_span=0.5))
    assert "violated=['reward_span']" in repr(certify(flat, RECKLESS, careful, KEY, samples=64))


def test_it_stops_as_soon_as_the_sign_or_the_width_is_reached():
    careful = RECKLESS | {"caution": 0.2}
    judge = functools.partial(certify, GAME, RECKLESS, careful, KEY, samples=100_000)
    sign, width = judge(stop_at_sign=True), judge(stop_at_width=0.1)
    # An accelerator runs larger rounds.
    most = 2048 if jax.default_backend() == "cpu" else 6250
    assert sign.improves and sign.details["samples"] <= most
    assert_covers(width, careful, 0.1)
    assert width.details["samples"] < 30_000


@pytest.mark.slow
def test_a_batch_holds_together_in_either_form():
    cautions = np.linspace(0, 1, 40)
    listed = [RECKLESS | {"caution": float(x)} for x in cautions]
    batch = certify_batch(GAME, RECKLESS, RECKLESS | {"caution": cautions}, KEY)
    for certificate, new in zip(batch, listed, strict=True):
        assert_covers(certificate, new, 0.6)
    np.testing.assert_allclose(certify_batch(GAME, RECKLESS, listed, KEY).lower, batch.lower)
    # With equal params every gain is 0, and the width shows the share of the confidence.
    alone = certify(GAME, RECKLESS, RECKLESS, KEY)
    assert batch.about == "simulator"
    assert batch.penalty[0] / alone.penalty == pytest.approx(np.log(1600) / np.log(40), rel=0.05)
    with pytest.raises(ValueError, match="one more leading axis"):
        certify_batch(GAME, RECKLESS, RECKLESS, KEY)


@pytest.mark.optimised
@pytest.mark.parametrize("stop", [False, True])
@pytest.mark.sliced
def test_rare_large_rewards_are_covered(stop):
    system, gain = jackpot(0.00105)
    stakes = np.zeros(200), np.ones(200)
    truth = np.full(200, gain)
    high, low, void = misses(system, stakes, truth, np.array(0.5), 512, stop_at_sign=stop)
    assert void == 0 and 0 < max(high, low) <= 65


class Linen(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, observation):
        return flax.linen.Dense(2, use_bias=False)(observation)


def linen(weights):
    return {"params": {"Dense_0": {"kernel": weights}}}


def with_nnx(weights):
    return nnx.Linear(4, 2, use_bias=False, kernel_init=lambda *_: weights, rngs=nnx.Rngs(0))


def with_equinox(weights):
    return eqx.tree_at(lambda x: x.weight, eqx.nn.Linear(4, 2, False, key=KEY), weights.T)


def called(network, observation, key):
    return network(observation).argmax()


def applied(variables, observation, key):
    return Linen().apply(variables, observation).argmax()


BALANCING = jnp.array([[0, 0], [0, 0], [0, 1], [0, 1]], "f")


@pytest.mark.parametrize(
    ("wrap", "policy"), [(linen, applied), (with_nnx, called), (with_equinox, called)]
)
@pytest.mark.sliced
def test_gymnax_episodes_end_at_the_fall_or_the_limit_under_every_kind_of_network(wrap, policy):
    """Pushing left for ever drops the pole in 8 to 11 steps. Balancing lasts to the limit."""
    with jax.enable_x64(False):
        env, config = gymnax.make("CartPole-v1")
        config = config.replace(max_steps_in_episode=30)
        system = from_gymnax(env, policy, 1.0, return_range=(0, 30))
        old, new = ({"policy": wrap(x), "config": config} for x in (0 * BALANCING, BALANCING))
        certificate = certify(system, old, new, KEY, samples=256)
    assert 18 < certificate.lower < 30 - 9.35 < certificate.upper < 23
    assert certificate.details["steps"] / 256 == pytest.approx(30 + 9.35, abs=0.2)


def test_a_longer_pole_falls_later():
    with jax.enable_x64(False):
        env, config = gymnax.make("CartPole-v1")
        system = from_gymnax(env, called, 0.99, return_range=(0, 100))
        old = {"policy": with_equinox(0 * BALANCING), "config": config}
        new = old | {"config": config.replace(length=1.0, polemass_length=0.1)}
        assert 2 < certify(system, old, new, KEY, samples=1024).lower < 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_gymnax(gymnax.make("CartPole-v1"), called, 0.9), "gymnax.make returns"),
        (lambda: cb.continuous.from_brax(None, called, 0.9), "must be a brax environment"),
        (
            lambda: certify(
                from_gymnax(gymnax.make("CartPole-v1")[0], called, 0.9), 0, 0, KEY, estimate=True
            ),
            'params must be {"policy"',
        ),
        (lambda: dataclasses.replace(GAME, takes_params=["step"]), "takes_params must list"),
        (lambda: dataclasses.replace(GAME, time_limit=0), "time_limit must be a positive"),
        (lambda: certify(GAME, RECKLESS, RECKLESS, KEY, stop_at_width=0), "one positive number"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
