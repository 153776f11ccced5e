"""MuJoCo Playground's environments, and physics that are drawn for each episode."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from mujoco import mjx

from confbound.continuous import (
    Constants,
    certify,
    certify_batch,
    coupled,
    from_brax,
    from_gymnax,
    from_mjx,
    improve,
)
from confbound.continuous._adapters._adapted import episode_limit
from tests.continuous.test_producers import (
    KEY,
    Motor,
    Wage,
    assert_brackets,
    balance,
    cart_pole,
    envs,
    geared,
    gymnax,
    judge,
    pendulum,  # noqa: F401
    pytestmark,  # noqa: F401
    rest,
    traced,
)

SLIDER = """<mujoco>
<worldbody><body><joint name="x" type="slide"/><geom size="1" mass="1"/></body></worldbody>
<actuator><motor joint="x" gear="10"/></actuator>
</mujoco>"""


class Slider:
    """It has Playground's interface, and each step pays a hundredth of the gear over the mass."""

    def __init__(self, **settings):
        self._mjx_model = mjx.put_model(mujoco.MjModel.from_xml_string(SLIDER), impl="jax")
        self._config = types.SimpleNamespace(**settings)
        self._pay = self.acceleration

    unwrapped = property(lambda self: self)
    mjx_model = property(lambda self: self._mjx_model)

    def acceleration(self):
        return self.mjx_model.actuator_gear[0, 0] / self.mjx_model.body_mass[1]

    def reset(self, rng):
        return envs.State(None, jnp.zeros(1), jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        return state.replace(reward=self._pay() / 100)


def with_gear(gear):
    return {"policy": None, "config": {"actuator_gear": jnp.zeros((1, 6)).at[0, 0].set(gear)}}


def any_mass(config, key):
    return config | {"body_mass": jax.random.uniform(key, (2,), minval=1, maxval=2)}


def test_playground_keeps_its_own_limit_and_repeats_under_drawn_physics():
    """Three actions last two steps each, and the mean of 1/mass is log 2."""
    env = Slider(episode_length=5, action_repeat=2)
    system = from_mjx(env, rest, 1, return_range=(0, 3.6), randomize=any_mass)
    assert_brackets(judge(system, with_gear(10), with_gear(60)), 6 * 0.5 * np.log(2), 0.5)
    assert env.acceleration() == 10


def test_a_whole_model_is_a_configuration_and_may_be_traced():
    env = Slider(episode_length=2)

    def any_model(model, key):
        return model.tree_replace(any_mass({}, key))

    def gain(gear):
        models = env.mjx_model, env.mjx_model.tree_replace(with_gear(gear)["config"])
        return judge(system, *({"policy": None, "config": x} for x in models))

    system = from_mjx(env, rest, 1, return_range=(0, 2), randomize=any_model)
    assert jax.eval_shape(gain, 60.0).basis == "statistical"


def test_a_playground_environment_may_come_with_a_limit_of_its_own():
    env = envs.training.EpisodeWrapper(Slider(episode_length=1000), 4, 2)
    system = from_mjx(env, rest, 1, constants=Constants(reward_span=1))
    assert (system.time_limit, episode_limit(system, (with_gear(10),))) == (None, 2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gear": np.ones(1)}, "no field 'gear'"),
        ({"actuator_gear": np.array(20.0)}, r"shape \(1, 6\)"),
        ({"jnt_limited": np.ones(1)}, "compiles 'jnt_limited' into its program"),
        ({"dof_damping": np.ones(1)}, "not that of env.mjx_model, but .* never reads it"),
    ],
)
def test_changes_that_cannot_reach_mjx_are_refused(config, message):
    system = from_mjx(Slider(episode_length=2), rest, 1, return_range=(0, 2))
    with pytest.raises(ValueError, match=message):
        traced(system, with_gear(10), {"policy": None, "config": config})


def test_a_whole_model_must_keep_the_time_step_of_the_task():
    """Playground overrides the time step of the XML file, so a reloaded model would run faster."""
    env = Slider(episode_length=2)
    reloaded = mujoco.MjModel.from_xml_string(SLIDER)
    reloaded.actuator_gear[0, 0], reloaded.opt.timestep = 60, 0.004
    old, new = ({"policy": None, "config": x} for x in (env.mjx_model, mjx.put_model(reloaded)))
    system = from_mjx(env, rest, 1, return_range=(0, 2))
    for sides in (old, new), (new, old):
        with pytest.raises(ValueError, match=r"opt\.timestep of 0\.004"):
            traced(system, *sides)


def test_what_is_no_single_playground_environment_is_refused():
    with pytest.raises(ValueError, match="must be a MuJoCo Playground environment"):
        from_mjx("CartpoleBalance", rest, 0.9)
    with pytest.raises(ValueError, match="leave out wrap_for_brax_training"):
        from_mjx(envs.training.VmapWrapper(Slider()), rest, 0.9)
    warped = Slider()
    warped._mjx_model = types.SimpleNamespace(impl=mjx.Impl.WARP)
    with pytest.raises(ValueError, match=r'config_overrides={"impl": "jax"}'):
        from_mjx(warped, rest, 0.9)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:JAXopt")
def test_a_playground_task_agrees_with_mujoco_itself():
    """The reference is MuJoCo's C engine, with the gear and the damping set in its own model."""
    from mujoco_playground import registry

    env = registry.load("PendulumSwingup", config_overrides={"impl": "jax", "episode_length": 30})
    gains = np.array([-20.0, 0, -3])

    def any_damping(config, key):
        return config | {"dof_damping": jax.random.uniform(key, (1,), maxval=2)}

    def mean_return(gear):
        model, total = env.mj_model.__copy__(), 0
        model.actuator_gear[0, 0] = gear
        for angle, damping in np.random.default_rng(0).uniform(0, [np.pi, 2], (3000, 2)):
            model.dof_damping[0], data = damping, mujoco.MjData(model)
            data.qpos[0] = angle
            mujoco.mj_forward(model, data)
            for _ in range(30):
                data.ctrl[0] = np.tanh(gains @ [*data.xmat[1, [2, 8]], data.qvel[0]])
                mujoco.mj_step(model, data, nstep=2)
                total += data.xmat[1, 8] >= np.cos(np.deg2rad(8))
        return total / 3000

    def policy(gains, observation, key):
        return jnp.tanh(gains @ observation)[None]

    system = from_mjx(env, policy, 1, return_range=(0, 30), randomize=any_damping)
    old, new = (with_gear(x) | {"policy": jnp.array(gains)} for x in (1, 6))
    certificate = certify(system, old, new, KEY, samples=1024)
    assert certificate.improves
    assert_brackets(certificate, mean_return(6) - mean_return(1), 2)


class Contract(Wage):
    """The start shows the wage. Each of two steps pays it, if it has stayed the same."""

    def reset(self, key, params):
        return jnp.full(1, params["wage"]), (params["wage"], 0)

    def step(self, key, state, action, params):
        wage, steps = state
        pay = jnp.where(params["wage"] == wage, wage, 0)
        return jnp.full(1, wage), (wage, steps + 1), pay, steps == 1, {}


def with_bonus(config, key):
    config["wage"] += jax.random.randint(key, (), 0, 5)
    return config


def paying(wage):
    return {"policy": None, "config": {"wage": jnp.array(wage), "tax": jnp.array(0.1)}}


def test_a_draw_lasts_the_episode_and_is_the_same_on_both_sides():
    system = from_gymnax(Contract(), rest, 1, return_range=(0, 10), randomize=with_bonus)
    old = paying(0.25)
    certificate = judge(system, old, paying(0.75))
    assert_brackets(certificate, 1, 1)
    assert certificate.details["spread"] < 1e-5 and old == paying(0.25)


@pytest.mark.slow
def test_each_episode_of_brax_has_a_draw_of_its_own(pendulum):  # noqa: F811
    def any_gear(config, key):
        return {"actuator.gear": config["actuator.gear"] * jax.random.uniform(key)}

    env = envs.training.EpisodeWrapper(Motor(pendulum.sys), episode_length=2, action_repeat=1)
    system = from_brax(env, rest, 1, return_range=(0, 1.2), randomize=any_gear)
    certificate = judge(system, geared(10.0), geared(60.0))
    assert_brackets(certificate, 0.5, 0.2)
    assert certificate.details["spread"] == pytest.approx(12**-0.5, rel=0.1)


@pytest.mark.parametrize(
    ("randomize", "message"),
    [
        (lambda x, key: x | {"wage": jax.random.uniform(key)}, "that randomize overwrites"),
        (lambda x, key: x | {"tax": jax.random.uniform(key)}, r"draws params.*\['tax'\], but"),
        (lambda x, key: with_bonus(x, KEY), "noise is frozen"),
        (lambda x, key: (x, 0), "no batch or in_axes"),
        (lambda x, key: None, "must return the configuration"),
        (0.1, "randomize must be a function"),
    ],
)
def test_a_draw_that_is_not_what_it_seems_is_refused(randomize, message):
    with pytest.raises(ValueError, match=message):
        system = from_gymnax(Wage(), rest, 1, return_range=(0, 5), randomize=randomize)
        traced(system, paying(0.25), paying(0.75))


def both_from_a_vector(config, key):
    wage, tax = jax.random.uniform(key, (2,))
    return {"wage": config["wage"] + wage, "tax": tax}


def both_from_one_draw(config, key):
    """The wage follows from the tax, as CartPole's total mass does from that of its cart."""
    draws = jax.random.uniform(key, (2,))
    return {"wage": config["wage"] + draws[1] / 2, "tax": draws[1]}


def test_a_drawn_field_is_refused_unless_its_draw_reaches_one_that_is_read():
    def judged(randomize):
        system = from_gymnax(Wage(), rest, 1, return_range=(0, 5), randomize=randomize)
        return traced(system, paying(0.25), paying(0.75))

    def apart(config, key):
        return with_bonus(config, key) | {"tax": jax.random.uniform(key)}

    for randomize in (apart, both_from_a_vector, jax.jit(both_from_a_vector)):
        with pytest.raises(ValueError, match=r"draws params\['config'\]\['tax'\]"):
            judged(randomize)
    assert judged(both_from_one_draw).basis == "statistical"


class Wages(Wage):
    """Its one step pays the sum of the wages."""

    def step(self, key, state, action, params):
        return jnp.zeros(1), state, params["wages"].sum(), True, {}


def wages(*values):
    return {"policy": None, "config": {"wages": jnp.array(values)}}


def drawing(change):
    def randomize(config, key):
        return {"wages": change(config["wages"], jax.random.uniform(key))}

    return from_gymnax(Wages(), rest, 1, return_range=(0, 5), randomize=randomize)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, u: x.at[0].set(u),
        lambda x, u: (x * u).at[:1].set(u),
        lambda x, u: jnp.where(jnp.arange(2) == 0, u, x),
        jax.jit(lambda x, u: jnp.array([u, x[1]])),
    ],
)
def test_a_change_to_an_entry_that_each_draw_overwrites_is_refused(change):
    """Playground's own functions set one entry, such as the floor's friction, and keep the rest."""
    system, old = drawing(change), wages(0.0, 0.0)
    kept, lost, both = wages(0.0, 1.0), wages(1.0, 0.0), wages(1.0, 1.0)
    assert traced(system, old, kept).basis == "statistical"
    for new in (lost, both):
        with pytest.raises(ValueError, match=r"\['wages'\] that randomize overwrites"):
            traced(system, old, new)
    with pytest.raises(ValueError, match="that randomize overwrites"):
        certify_batch(system, old, [kept, both], KEY)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, u: jnp.where(u < 1e-9, x, u),
        lambda x, u: 1.0 * (u < 1e-9 * x),
        lambda x, u: x.at[(2 * u).astype(int)].set(0),
        lambda x, u: x.at[0].multiply(u),
        lambda x, u: x.at[0].set(u * x[1]),
    ],
)
def test_a_change_that_matters_in_rare_draws_or_is_worked_out_again_is_accepted(change):
    assert traced(drawing(change), wages(0.0, 0.0), wages(1.0, 1.0)).basis == "statistical"


def test_an_overwritten_change_that_is_traced_does_not_apply():
    system = drawing(lambda x, u: x.at[0].set(u))
    gain = jax.jit(lambda new: judge(system, wages(0.0, 0.0), new))
    assert_brackets(gain(wages(0.0, 1.0)), 1, 1)
    lost = gain(wages(1.0, 1.0))
    assert not lost.applies and "randomize keeps the change" in repr(lost)


def test_an_overwritten_field_that_only_one_side_names_is_refused():
    system = from_mjx(Slider(episode_length=2), rest, 1, return_range=(0, 2), randomize=any_mass)
    heavy = with_gear(60)
    heavy["config"]["body_mass"] = jnp.array([0.0, 3.0])
    for sides in (with_gear(10), heavy), (heavy, with_gear(10)):
        with pytest.raises(ValueError, match=r"\['body_mass'\] that randomize overwrites"):
            traced(system, *sides)


@pytest.mark.slow
def test_the_search_leaves_overwritten_entries_as_they_are():
    def project(params):
        return jax.tree.map(lambda x: x.clip(0, 2), params)

    system, start = drawing(lambda x, u: x.at[0].set(u)), wages(0.3, 0.3)
    found = improve(system, start, KEY, trainable=True, project=project, max_updates=2, samples=256)
    first, second = found.params["config"]["wages"]
    assert first == start["config"]["wages"][0] and second > 1


def test_a_function_that_writes_into_its_configuration_leaves_the_params_alone():
    declared, params = Constants(reward_span=5), paying(0.25)
    system = from_gymnax(Wage(), rest, 1, constants=declared, randomize=with_bonus)
    wage = params["config"]["wage"]
    assert episode_limit(system, (params,)) is None and params["config"]["wage"] is wage


def test_a_limit_on_steps_is_relied_on_only_if_every_draw_keeps_it():
    def limit(**ranges):
        def randomize(config, key):
            return config.replace(**{k: jax.random.randint(key, (), *x) for k, x in ranges.items()})

        env, declared = gymnax.make("CartPole-v1")[0], Constants(reward_span=1)
        system = from_gymnax(env, balance, 1, constants=declared, randomize=randomize)
        return episode_limit(system, (cart_pole(1.0),))

    assert (limit(gravity=(5, 15)), limit(max_steps_in_episode=(30, 10**6))) == (30, None)


def test_the_theorems_refuse_drawn_physics_and_say_why():
    """No step forgets the draw, so no distance contracts. That holds even if episodes never end."""
    system = from_gymnax(Contract(), rest, 0.9, randomize=with_bonus)
    endless = dataclasses.replace(system, terminated=None)
    for each, cause in (system, "episodes never end"), (endless, "states are floats"):
        certificate = coupled(each, paying(0.25), paying(0.75), KEY)
        assert not certificate.applies and cause in repr(certificate)


class Rig(Wage):
    """Its one step pays most at a gear of 160, a drag of 0.002, 294 degrees and an action of 1."""

    def step(self, key, state, action, params):
        misses = [
            (params["gear"] - 160) / 100,
            (params["drag"] - 0.002) / 0.002,
            params["temperature"] - 294,
            action - 1,
        ]
        return jnp.zeros(1), state, jnp.exp(-(jnp.array(misses) ** 2)).mean(), True, {}


@pytest.mark.slow
def test_numbers_of_different_units_are_all_found_while_the_policy_learns():
    system = from_gymnax(Rig(), lambda weights, *_: weights.sum() / 4, 1, return_range=(0, 1))
    config = jax.tree.map(jnp.array, {"gear": 100.0, "drag": 0.001, "temperature": 293.0})
    params = {"policy": jnp.zeros(32), "config": config}
    result = improve(system, params, KEY, trainable=True, samples=1024, max_updates=2)
    assert result.params["config"]["gear"] == pytest.approx(160, abs=10)
    assert result.returns[-1] > 0.99
