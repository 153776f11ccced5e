"""Policies with a memory, a distribution or a normaliser, from Flax and Equinox."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from confbound.continuous import Constants, System, certify, from_gymnax, guard, safe_update
from confbound.continuous._adapters._adapted import default_trainable

KEY = jax.random.key(0)


def paid_its_action(policy, steps=1, **options):
    return System(
        lambda key: jnp.ones(1),
        policy,
        lambda params, state, action, key: state,
        lambda state, action, following: jnp.clip(action, -1, 1),
        1,
        time_limit=steps,
        return_range=(-steps, steps),
        **options,
    )


def assert_brackets(certificate, truth, width):
    assert certificate.lower <= truth <= certificate.upper < certificate.lower + width


def test_a_recurrent_policy_remembers_within_an_episode_only():
    cell = nn.GRUCell(1)
    old, new = (cell.init(key, jnp.zeros(1), jnp.ones(1)) for key in jax.random.split(KEY))

    def by_hand(weights):
        carry, total = jnp.zeros(1), 0
        for _ in range(5):
            carry, action = cell.apply(weights, carry, jnp.ones(1))
            total += action[0]
        return total

    system = paid_its_action(
        lambda x, carry, s, key: cell.apply(x, carry, s), 5, carry=jnp.zeros(1)
    )
    assert_brackets(certify(system, old, new, KEY, samples=2048), by_hand(new) - by_hand(old), 0.06)
    with pytest.raises(ValueError, match=r"must return \(carry, action\)"):
        certify(dataclasses.replace(system, policy=lambda *_: 0.0), old, new, KEY)


def test_smoothness_says_nothing_of_a_memory():
    smooth = Constants(stretch=1, reward_slope=0, state_shift=0, reward_shift=0)
    system = paid_its_action(lambda aim, carry, s, key: (aim, carry), carry=0.0, constants=smooth)
    system = dataclasses.replace(system, return_range=None)
    with pytest.raises(ValueError, match="The other Constants do not count here"):
        certify(system, 0.0, 1.0, KEY)


class Coin(NamedTuple):
    """As in distrax and TensorFlow Probability."""

    chance: float

    def sample(self, *, seed):
        return 1.0 * jax.random.bernoulli(seed, self.chance)

    def mean(self):
        return self.chance

    def log_prob(self, value):
        return jnp.log(jnp.where(value, self.chance, 1 - self.chance))


class PositionalCoin(Coin):
    """As in NumPyro and distreqx."""

    def sample(self, key):
        return super().sample(seed=key)


@pytest.mark.parametrize("kind", [Coin, PositionalCoin])
def test_a_distribution_is_sampled(kind):
    system = paid_its_action(lambda chance, state, key: kind(chance))
    system = dataclasses.replace(system, reward=lambda s, action, following: 1.0 * (action == 1))
    assert_brackets(certify(system, 0.2, 0.7, KEY, samples=4096, confidence=0.999), 0.5, 0.1)


def test_a_system_that_wants_the_distribution_itself_gets_it():
    system = paid_its_action(lambda chance, state, key: Coin(chance))
    system = dataclasses.replace(system, reward=lambda s, coin, following: coin.mean() ** 2)
    assert_brackets(certify(system, 0.2, 0.7, KEY, samples=1024), 0.45, 0.03)


def test_gymnax_takes_a_carry_and_a_distribution():
    env, config = gymnax.make("CartPole-v1")

    def policy(gain, earlier, observation, key):
        tipping = observation[2] + 10 * (observation[2] - earlier)
        return observation[2], Coin(jax.nn.sigmoid(gain * tipping))

    system = from_gymnax(env, policy, 0.95, return_range=(0, 20), carry=0.0)
    old, new = ({"policy": gain, "config": config} for gain in (0.0, 100.0))
    assert certify(system, old, new, KEY, samples=256).lower > 5


class Noisy(nnx.Module):
    def __init__(self, aim):
        self.aim = nnx.Param(jnp.array(aim))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self):
        return self.aim[...] * self.dropout(jnp.ones(())) / 2


def test_the_dropout_of_an_nnx_module_is_fresh_at_each_step():
    """A step pays only if its mask differs from the last."""
    system = System(
        lambda key: jnp.zeros(()),
        lambda module, state, key: module(),
        lambda module, state, action, key: action,
        lambda state, action, following: jnp.abs(following - state),
        1,
        time_limit=4,
        return_range=(0, 4),
    )
    gate = guard(system, attempts=1, samples=1024, stop_early=False)
    state, certificate = jax.jit(gate.step)(gate.init(Noisy(0.0)), Noisy(1.0), KEY)
    assert_brackets(certificate, 2, 0.25)
    assert state.params.aim[...] == 1


def test_a_module_that_writes_to_itself_is_refused():
    def counting(module, state, key):
        module.aim[...] += 1
        return module()

    with pytest.raises(ValueError, match="Keep a policy's memory in `carry`"):
        certify(paid_its_action(counting), Noisy(0.0), Noisy(1.0), KEY)


def test_integers_keys_and_functions_among_the_params_are_left_alone():
    def policy(params, state, key):
        return params["network"](state) / params["count"]

    network = eqx.nn.MLP(1, "scalar", 2, 1, jnp.tanh, key=KEY)
    params = {"network": network, "count": jnp.array(2), "key": KEY}
    system = paid_its_action(policy, differentiable=False)
    new, certificate = eqx.filter_jit(safe_update)(system, params, KEY, samples=256, steps=5)
    gain = np.clip(policy(new, jnp.ones(1), None), -1, 1) - policy(params, jnp.ones(1), None)
    assert 0 < certificate.lower <= gain and new["count"] == 2 and new["key"] == KEY


def test_the_statistics_of_a_normaliser_are_not_trained():
    class RunningStatisticsState(NamedTuple):
        mean: jax.Array

    _, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "batch", mode="ema")
    params = [RunningStatisticsState(jnp.zeros(1)), state, jnp.zeros(1)]
    *statistics, weights = default_trainable(paid_its_action(lambda *_: 0.0), params)
    assert weights and not any(jax.tree.leaves(statistics))
