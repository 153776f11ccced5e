"""Worlds with a known truth, taken through brax, gymnax and Flax into a certificate."""

import dataclasses
import functools
import re
import warnings
from pathlib import Path

import equinox as eqx
import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gymnax.wrappers import LegacyStepAPIWrapper

import confbound as cb
from confbound.continuous import (
    Constants,
    System,
    certify,
    certify_batch,
    from_brax,
    from_gymnax,
    guard,
    improve,
)
from confbound.continuous._adapters._adapted import default_trainable

# brax imports JAXopt, which warns that it is deprecated.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from brax import envs
    from brax.io import mjcf

pytestmark = [
    pytest.mark.usefixtures("in_32_bits"),
    pytest.mark.filterwarnings("ignore:Brax System", "ignore:Accessing `ncon`"),
]

KEY = jax.random.key(0)


def judge(system, old, new):
    return certify(system, old, new, KEY, samples=256)


def traced(system, old, new):
    """Makes every check, and compiles nothing."""
    return jax.eval_shape(lambda: judge(system, old, new))


def assert_brackets(certificate, truth, width):
    assert (certificate.basis, certificate.about) == ("statistical", "simulator")
    assert certificate.lower <= truth <= certificate.upper < certificate.lower + width


def one_step(policy, **options):
    """The action is the return."""
    return System(
        lambda key: jnp.zeros(1),
        policy,
        lambda params, state, action, key: state,
        lambda state, action, following: action,
        1,
        time_limit=1,
        return_range=(-1, 1),
        **options,
    )


def rest(params, observation, key):
    return jnp.zeros(1)


@pytest.fixture(scope="module")
def pendulum():
    with jax.enable_x64(False):
        return envs.get_environment("inverted_pendulum")


class Motor(envs.Env):
    """Each step pays a hundredth of the gear. The start shows it too."""

    observation_size, action_size, backend = 1, 1, "none"

    def __init__(self, sys):
        self.sys = sys.tree_replace({"actuator.gear": jnp.array([10.0])})

    def reset(self, rng):
        return envs.State(None, self.sys.actuator.gear, jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        return state.replace(reward=self.sys.actuator.gear[0] / 100)


class Compiled(envs.Wrapper):
    def __init__(self, env, step):
        super().__init__(env)
        self._step = jax.jit(step)

    def step(self, state, action):
        return self._step(state, action)


def motor_system(env):
    env = envs.training.EpisodeWrapper(env, episode_length=2, action_repeat=1)
    return from_brax(env, rest, 1, constants=Constants(reward_span=1))


def geared(gear):
    return {"policy": None, "config": {"actuator.gear": jnp.array([gear])}}


def test_a_configuration_reaches_a_brax_step_that_was_compiled(pendulum):
    motor = Motor(pendulum.sys)
    wrapped = Compiled(motor, motor.step)
    wrapped.step = jax.jit(wrapped.step)
    wrapped.step(wrapped.reset(KEY), None)
    assert_brackets(judge(motor_system(wrapped), geared(10.0), geared(60.0)), 2 * 0.5, 0.2)


def test_a_configuration_that_cannot_reach_a_brax_step_is_refused(pendulum):
    motor = Motor(pendulum.sys)
    hidden = motor_system(Compiled(motor, lambda state, action: motor.step(state, action)))
    for old in (10.0, 60.0):
        with pytest.raises(ValueError, match=r"\['actuator.gear'\] is not that of env.sys"):
            judge(hidden, geared(old), geared(60.0))
    with pytest.raises(ValueError, match="never reads it"):
        jax.jit(lambda gear: judge(hidden, geared(10.0), geared(gear)))(60.0)
    traced(hidden, geared(10.0), geared(10.0))
    heavy = {"policy": None, "config": {"body_mass": 2 * motor.sys.body_mass}}
    with pytest.raises(ValueError, match="pipeline does not use that field"):
        judge(motor_system(motor), heavy, heavy)


@pytest.mark.slow
def test_the_whole_of_a_brax_system_is_a_configuration(pendulum):
    """Its limits on forces are infinite."""
    motor = Motor(pendulum.sys)
    strong = motor.sys.tree_replace(geared(60.0)["config"])
    old, new = ({"policy": None, "config": x} for x in (motor.sys, strong))
    assert np.isinf(motor.sys.actuator.force_range).all()
    assert_brackets(judge(motor_system(motor), old, new), 2 * 0.5, 0.2)
    limited = {
        "policy": None,
        "config": strong.tree_replace({"actuator.force_range": jnp.ones((1, 2))}),
    }
    with pytest.warns(UserWarning, match="force_range, which the simulator never reads"):
        traced(motor_system(motor), old, limited)


def test_a_brax_system_may_be_loaded_from_an_edited_file(pendulum):
    xml = (Path(envs.__file__).parent / "assets" / "inverted_pendulum.xml").read_text()
    old, again, new = (
        {"policy": None, "config": mjcf.loads(xml.replace('gear="100"', f'gear="{gear}"'))}
        for gear in (10, 10, 60)
    )
    system = motor_system(Motor(old["config"]))
    # MuJoCo keeps its own copy of the gear, which brax does not use.
    with pytest.warns(UserWarning, match="actuator_gear"):
        assert_brackets(judge(system, old, new), 2 * 0.5, 0.2)
    traced(system, old, again)
    gate = guard(system, attempts=1)
    with pytest.raises(ValueError, match=r"mj_model.*a dict of changes") as caught:
        gate.step(gate.init(old), new, KEY)
    assert len(str(caught.value)) < 400


def test_checkpoints_may_be_networks_of_different_sizes():
    system = one_step(lambda network, state, key: network(state))
    shapes = (2, 1), (5, 1), (3, 2)
    small, *others = networks = [
        eqx.nn.MLP(1, "scalar", *shape, final_activation=jnp.tanh, key=KEY) for shape in shapes
    ]
    before, *after = (float(network(jnp.zeros(1))) for network in networks)
    batch = certify_batch(system, small, others, KEY, samples=256)
    for certificate, reached in zip(batch, after, strict=True):
        assert_brackets(certificate, reached - before, 0.1)
    alone = judge(system, small, others[0])
    assert_brackets(alone, after[0] - before, 0.1)
    assert alone.penalty < batch.penalty[0]


class Wage:
    """It has gymnax's reset and step, and nothing else. Its one step pays the wage."""

    def reset(self, key, params):
        return jnp.zeros(1), 0

    def step(self, key, state, action, params):
        return jnp.zeros(1), state + 1, params["wage"], True, {}


def test_an_environment_needs_no_default_params():
    system = from_gymnax(Wage(), rest, 1, return_range=(0, 1))
    old, new = ({"policy": jnp.zeros(1), "config": {"wage": jnp.array(x)}} for x in (0.2, 0.7))
    assert_brackets(judge(system, old, new), 0.5, 0.1)
    assert trained(system, old) == {"['policy']"}
    floor = cb.Constraint(lambda *_: 0.0, -0.5, return_range=(-1, 0))
    with pytest.raises(ValueError, match="With constraints, env needs gymnax's default_params"):
        guard(system, attempts=1, constraints=[floor])


def in_gymnasium(name):
    """A system that calls a Gymnasium environment from its own functions."""
    env = gymnasium.make(name)
    return dataclasses.replace(
        one_step(lambda aim, state, key: (aim > 0).astype(int)),
        reset=lambda key: env.reset(seed=0)[0],
        step=lambda params, state, action, key: env.step(action)[0],
    )


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    "call",
    [
        lambda env: judge(env, 0.0, 1.0),
        lambda env: from_gymnax(env, rest, 0.9),
        lambda env: from_gymnax("CartPole-v1", rest, 0.9),
        lambda env: from_brax(env, rest, 0.9),
        lambda env: System(env.reset, rest, env.step, rest, 0.9),
        lambda env: judge(in_gymnasium("CartPole-v1"), 0.0, 1.0),
        lambda env: judge(in_gymnasium("FrozenLake-v1"), 0.0, 1.0),
        lambda env: judge(one_step(lambda aim, s, key: aim * np.tanh(s)), 0.0, 1.0),
        lambda env: judge(one_step(lambda aim, s, key: aim if s[0] > 0 else 0), 0.0, 1.0),
        lambda env: improve(one_step(lambda aim, s, key: np.dot(aim, s)), jnp.ones(1), KEY),
    ],
)
def test_code_that_is_not_jax_is_told_what_to_use(call):
    with pytest.raises(ValueError, match=r"confbound\.certify_returns"):
        call(gymnasium.make("CartPole-v1"))


def balance(gain, observation, key):
    return (gain * (observation[2] + observation[3]) > 0).astype(int)


def cart_pole(gain, steps=30):
    config = gymnax.make("CartPole-v1")[1]
    return {"policy": gain, "config": config.replace(max_steps_in_episode=steps)}


def test_gymnax_limits_the_steps_of_an_undiscounted_episode_in_either_interface():
    """Pushing left for ever drops the pole after 9.35 steps. Balancing lasts to the limit."""
    env = LegacyStepAPIWrapper(gymnax.make("CartPole-v1")[0])
    system = from_gymnax(env, balance, 1, constants=Constants(reward_span=1))
    assert_brackets(judge(system, cart_pole(0.0, 20), cart_pole(1.0, 30)), 30 - 9.35, 2)


def test_a_configuration_that_gymnax_ignores_is_refused_beside_a_change_of_policy():
    system = from_gymnax(gymnax.make("CartPole-v1")[0], balance, 1, return_range=(0, 30))
    heavy = {"policy": 1.0, "config": cart_pole(1.0)["config"].replace(masscart=5.0)}
    with pytest.raises(ValueError, match=r"masscart, but the environment never reads it"):
        traced(system, cart_pole(0.0), heavy)


class Endless(LegacyStepAPIWrapper):
    def step(self, *arguments):
        *outcome, info = self._env.step(*arguments)
        return *outcome[:-1], info


def test_a_limit_on_steps_that_the_environment_ignores_is_named():
    system = from_gymnax(Endless(gymnax.make("CartPole-v1")[0]), balance, 1, constants=Constants(1))
    certificate = judge(system, cart_pole(0.0), cart_pole(1.0))
    assert not certificate.applies and "limit on steps" in repr(certificate)


def trained(system, params):
    chosen = eqx.filter(eqx.filter(params, default_trainable(system, params)), eqx.is_array)
    return {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(chosen)}


def test_only_what_was_asked_for_is_trained():
    env, stock = gymnax.make("Acrobot-v1")
    system = from_gymnax(env, lambda bias, *_: bias.argmax(), 0.5, return_range=(-2, 0))
    start = functools.partial(trained, system)
    assert start({"policy": jnp.zeros(3), "config": stock}) == {"['policy']"}
    assert start({"policy": jnp.zeros(3), "config": jax.device_put(stock)}) == {"['policy']"}
    asked = stock.replace(link_mass_1=jnp.array(1.0))
    assert start({"policy": None, "config": asked}) == {"['config'].link_mass_1"}
    with pytest.raises(ValueError, match="nothing to train"):
        improve(system, {"policy": 0.0, "config": stock}, KEY)


def test_the_python_numbers_of_an_environment_need_no_declaration():
    system = from_gymnax(Wage(), rest, 1, return_range=(0, 1))
    params = {"policy": jnp.zeros(1), "config": {"wage": jnp.array(0.2), "tax": 0.1}}

    def propose(params, key):
        return params | {"config": {"wage": jnp.array(0.7), "tax": 0.0}}

    result = improve(
        system, params, KEY, propose=propose, trainable=True, max_updates=1, samples=256
    )
    assert result.params["config"] == pytest.approx({"wage": 0.7, "tax": 0.1})


def test_batch_statistics_are_not_trained():
    norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    variables = {"params": jnp.zeros(1), "batch_stats": jnp.zeros(1)}
    names = trained(one_step(rest), [norm, nnx.state(norm), variables])
    assert len(names) == 5 and all(re.search("bias|scale|params", name) for name in names)


def test_state_that_a_function_closes_over_is_read_afresh():
    statistic, table, settings = nnx.BatchStat(jnp.array(-1.0)), np.ones(2), {"act": jnp.add}

    def policy(aim, state, key):
        sign = statistic[...] * jnp.asarray(table)[jnp.int32(state[0])]
        return settings["act"](0, aim * sign)

    system = one_step(policy)
    assert_brackets(judge(system, 0.0, 0.5), -0.5, 0.1)
    statistic[...] = 1.0
    assert_brackets(judge(system, 0.0, 0.5), 0.5, 0.1)
    table[0] = 2
    assert_brackets(judge(system, 0.0, 0.5), 1, 0.1)
    settings["act"] = jnp.subtract
    assert_brackets(judge(system, 0.0, 0.5), -1, 0.1)


def test_what_the_constants_close_over_is_read_afresh_in_a_batch_too():
    spans = [0.1]
    system = one_step(lambda aim, *_: aim, constants=lambda *_: Constants(reward_span=spans[-1]))
    assert not certify_batch(system, 0.0, [0.5], KEY, samples=256).applies.any()
    spans.append(1.0)
    assert_brackets(certify_batch(system, 0.0, [0.5], KEY, samples=256)[0], 0.5, 0.1)


def test_dropout_is_fresh_if_its_stream_is_among_the_params_and_else_is_refused():
    graph, rngs = nnx.split(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    def policy(closes_over, params, state, key):
        dropout = nnx.merge(graph, rngs if closes_over else params["rngs"], copy=True)
        return params["aim"] * (dropout(jnp.ones(())) - 1)

    old, new = ({"aim": aim, "rngs": rngs} for aim in (0.0, 1.0))
    with pytest.raises(ValueError, match=r"noise is frozen.*rngs=nnx.Rngs\(key\)"):
        traced(one_step(functools.partial(policy, True)), old, new)
    assert_brackets(judge(one_step(functools.partial(policy, False)), old, new), 0, 0.35)


def test_a_network_that_the_policy_closes_over_is_refused_beside_a_change_that_is_read():
    network, trained_network = (eqx.nn.Linear(1, "scalar", key=x) for x in jax.random.split(KEY))
    system = one_step(lambda params, state, key: params["aim"] * network(state))
    with pytest.raises(ValueError, match=r"params\['network'\].* closes over the old value"):
        traced(system, {"aim": 0.0, "network": network}, {"aim": 0.5, "network": trained_network})


def test_a_change_that_the_simulator_never_reads_is_named():
    old = {"aim": np.array(0.0), "drag": np.array(0.0), "layers": 1}
    system = one_step(jax.jit(lambda params, *_: params["aim"]))
    for name, value in (("drag", np.array(1.0)), ("layers", 2)):
        with pytest.warns(UserWarning, match=rf"differ in params\['{name}'\], which") as caught:
            traced(system, old, old | {"aim": np.array(0.5), name: value})
        assert caught[0].filename == __file__
    with pytest.raises(ValueError, match=r"differ only in params\['drag'\]"):
        traced(system, old, old | {"drag": np.array(1.0)})
    with pytest.raises(ValueError, match="drag"):
        jax.eval_shape(lambda: certify_batch(system, old, old | {"drag": np.arange(2.0)}, KEY))
    with pytest.raises(ValueError, match="drag"):
        jax.eval_shape(lambda drag: judge(system, old, old | {"drag": drag}), 0.0)
    jax.eval_shape(functools.partial(judge, system), old, old)
    layered = dataclasses.replace(system, policy=lambda params, *_: params["layers"] / 2)
    traced(layered, old, old | {"layers": 2})


def test_a_static_field_is_a_change_even_if_no_array_that_differs_is_read():
    class Aim(eqx.Module):
        spare: np.ndarray
        sign: int = eqx.field(static=True)

    system = one_step(lambda params, *_: params.sign / 2)
    with pytest.warns(UserWarning, match="spare"):
        traced(system, Aim(np.zeros(1), -1), Aim(np.ones(1), 1))
