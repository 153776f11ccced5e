"""Each episode draws from its own key, whatever kind of key the user works with."""

import dataclasses
import functools
import gc
import inspect
import random
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from confbound.continuous import System, certify, coupled, guard, improve
from confbound.continuous._system._simulator import Simulator
from confbound.continuous._system._tracing import Hazard, trace

KEY = jax.random.key(0)


def survive(chance, state, action, key):
    """Like brax, it ignores the key that it is given, and keeps one in its state."""
    kept, used = jax.random.split(state["key"])
    return {"key": kept, "done": jax.random.uniform(used) < chance}


def mortal(first_key):
    """Each step pays 1, and the params are the chance that it is the last."""
    return System(
        jax.jit(lambda key: {"key": first_key(key), "done": jax.random.uniform(key) > 1}),
        lambda *_: 0.0,
        survive,
        lambda *_: 1.0,
        0.9,
        terminated=lambda state: state["done"],
        return_range=(0, 10),
    )


@pytest.mark.parametrize(
    ("kind", "make", "stored"),
    [
        ("rbg", jax.random.key, jax.random.key_data),
        ("unsafe_rbg", jax.random.key, lambda key: key),
        ("rbg", jax.random.PRNGKey, jax.random.key_data),
    ],
)
@pytest.mark.sliced
def test_keys_that_vmap_does_not_keep_apart_give_true_intervals(kind, make, stored):
    system, truth = mortal(stored), 1 / (1 - 0.9 * 0.6) - 1 / (1 - 0.9 * 0.5)
    with jax.default_prng_impl(kind):
        keys = jax.random.split(make(0), 100)
        found = jax.lax.map(lambda key: certify(system, 0.5, 0.4, key, samples=1024), keys)
    assert ((found.lower > truth) | (found.upper < truth)).sum() <= 10
    assert found.improves.all() and np.ptp(found.estimate) > 0


def test_a_system_that_makes_such_keys_itself_is_refused():
    system = mortal(
        lambda key: jax.random.wrap_key_data(jax.random.bits(key, (4,), "uint32"), impl="rbg")
    )
    with pytest.raises(ValueError, match="vmap does not keep apart"):
        certify(system, 0.5, 0.4, KEY)


def bet(wins):
    """A stake of 1 wins 1 one time in five, and else loses 1. So it is worth -0.6."""
    return System(
        lambda key: {"time": 0, "won": False},
        lambda stake, state, key: stake,
        lambda stake, state, action, key: {"time": state["time"] + 1, "won": wins(state, key)},
        lambda state, stake, following: stake * jnp.where(following["won"], 1, -1),
        1,
        time_limit=1,
        return_range=(-1, 1),
    )


def rarely(key):
    return jax.random.uniform(key) < 0.2


FROZEN = {
    "closed over": lambda state, key: rarely(KEY),
    "a fixed seed": lambda state, key: jax.jit(rarely)(jax.random.PRNGKey(0)),
    "folded with the time": lambda state, key: rarely(jax.random.fold_in(KEY, state["time"])),
    "only the shape is fresh": lambda state, key: jax.random.gamma(KEY, 1.0 + rarely(key)) > 1,
    "a NumPy generator": lambda state, key: jnp.less(np.random.default_rng().random(), 0.2),
    "a new generator, unchanged": lambda state, key: np.random.default_rng().random() < 2,
    "the system's, unchanged": lambda state, key: random.SystemRandom().random() < 2,
    "NumPy's own, unchanged": lambda state, key: np.random.random() < 2,
    "Python's, unchanged": lambda state, key: random.random() < 2,
}


def assert_refused_on_every_way_in(system, message):
    gate = guard(system, attempts=1)
    calls = [
        lambda: certify(system, 0.0, 1.0, KEY),
        lambda: jax.jit(gate.step)(gate.init(0.0), 1.0, KEY),
        lambda: improve(system, jnp.zeros(()), KEY),
        lambda: coupled(system, 0.0, 1.0, KEY),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", FROZEN)
def test_noise_that_is_the_same_in_every_episode_is_refused_on_every_way_in(name):
    assert_refused_on_every_way_in(bet(FROZEN[name]), "noise is frozen")


class Dice(random.Random):
    pass


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, Dice])
def test_a_generator_of_ones_own_is_noticed_even_if_every_trace_is_the_same(kind):
    """It is made at its first use, as in Gymnasium. An honest system has the same program."""
    Simulator(bet(lambda state, key: False), 0.0, 1.0)
    generator = functools.cache(kind)
    assert_refused_on_every_way_in(bet(lambda *_: generator().random() < 1e-9), "outside JAX")


@pytest.mark.parametrize(
    ("honest", "generator"),
    [(rarely, np.random.default_rng(0)), (lambda key: False, np.random)],
)
def test_a_system_that_has_passed_is_refused_once_it_draws(honest, generator):
    cell = [honest]
    system = bet(lambda state, key: cell[0](key))
    Simulator(system, 0.0, 1.0)
    cell[0] = lambda key: generator.random() < 1e-9
    with pytest.raises(ValueError, match="outside JAX"):
        Simulator(system, 0.0, 1.0)


def test_the_global_generators_are_watched_if_the_collector_hides_them(monkeypatch):
    monkeypatch.setattr(gc, "get_objects", list)
    with pytest.raises(ValueError, match="outside JAX"):
        Simulator(bet(FROZEN["NumPy's own, unchanged"]), 0.0, 1.0)


def test_the_program_that_is_checked_is_the_one_that_runs():
    """JAX keeps running the first trace, though the function has been mended since."""
    cell = [lambda key: rarely(KEY)]
    wins = jax.jit(lambda key: cell[0](key))
    wins(KEY)
    cell[0] = rarely
    with pytest.raises(ValueError, match="noise is frozen"):
        certify(bet(lambda state, key: wins(key)), 0.0, 1.0, KEY)


def test_a_generator_that_is_made_anew_in_a_jitted_function_shows_in_its_constants():
    wins = jax.jit(lambda: jnp.less(random.Random().random(), 0.2))
    assert_refused_on_every_way_in(bet(lambda state, key: wins()), "outside JAX")


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: functools.partial(jax.lax.cond, True, f, f)])
def test_a_draw_is_noticed_where_jax_would_reuse_an_earlier_trace(wrap, has_run):
    wins = wrap(lambda: np.random.random() < 0.2)
    if has_run:
        wins()
    assert_refused_on_every_way_in(bet(lambda state, key: wins()), "outside JAX")


def test_a_draw_that_happens_only_once_is_innocent_and_the_search_is_not_repeated(monkeypatch):
    def wins(state, key):
        set_up()
        return rarely(key)

    set_up, system = functools.cache(random.random), bet(wins)
    Simulator(system, 0.0, 1.0)
    monkeypatch.setattr(gc, "get_objects", None)
    assert Simulator(system, 0.0, 1.0).steps[0].noise.hazards == set()


@pytest.mark.parametrize("profiler", [None, lambda *_: None])
def test_the_check_leaves_pythons_profiler_as_it_was(profiler):
    sys.setprofile(profiler)
    try:
        Simulator(bet(lambda state, key: rarely(key)), 0.0, 1.0)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


def test_episodes_cannot_share_a_mutable_array():
    """It is JAX that refuses this, under `vmap`."""
    count = jax.new_ref(jnp.zeros(()))

    def wins(state, key):
        count[...] += rarely(key)
        return count[...] > 0

    with pytest.raises(Exception, match="vmapped value"):
        certify(bet(wins), 0.0, 1.0, KEY, samples=256)


FLAG = jax.ShapeDtypeStruct((), bool)


def toss(*_):
    return np.array(np.random.default_rng().random() < 0.2)


CALLBACKS = {
    "pure": lambda state, key: jax.pure_callback(toss, FLAG),
    "ordered": lambda state, key: io_callback(toss, FLAG, ordered=True),
    "one draw for a batch": lambda state, key: jax.pure_callback(
        lambda x: np.full(x.shape, toss()), FLAG, rarely(key), vmap_method="expand_dims"
    ),
    "Equinox's": lambda state, key: eqx.filter_pure_callback(toss, result_shape_dtypes=FLAG),
    "in a branch": lambda state, key: jax.lax.cond(
        rarely(key), lambda: True, jax.jit(lambda: io_callback(toss, FLAG))
    ),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_is_refused_since_a_batch_of_episodes_would_share_its_draws(name):
    system = dataclasses.replace(bet(CALLBACKS[name]), frozen_noise=True)
    assert_refused_on_every_way_in(system, "through a callback")


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda key: jax.lax.rng_uniform(0.0, 1.0, ()), "takes no key"),
        (lambda key: jax.lax.rng_bit_generator(jax.random.bits(key, (4,), "uint32"), ())[1], "rbg"),
    ],
)
def test_no_declaration_excuses_the_generators_of_xla(draw, message):
    system = bet(lambda state, key: draw(key) < 0.2)
    declared = dataclasses.replace(system, frozen_noise=True, pure_callbacks=True)
    assert_refused_on_every_way_in(declared, message)


def test_a_callback_that_is_declared_pure_gets_the_true_gain_but_excuses_no_frozen_key():
    def wins(state, key):
        draw = jax.random.uniform(key)
        return jax.pure_callback(
            lambda x: np.asarray(x) < 0.2, FLAG, draw, vmap_method="expand_dims"
        )

    found = certify(dataclasses.replace(bet(wins), pure_callbacks=True), 0.0, 1.0, KEY)
    assert found.lower <= -0.6 <= found.upper < 0
    frozen = dataclasses.replace(bet(FROZEN["closed over"]), pure_callbacks=True)
    with pytest.raises(ValueError, match="noise is frozen"):
        certify(frozen, 0.0, 1.0, KEY)


def test_a_callback_that_only_logs_or_raises_needs_no_declaration():
    def wins(state, key):
        jax.debug.callback(lambda time: None, state["time"])
        io_callback(lambda: None, None)
        return eqx.error_if(rarely(key), state["time"] < 0, "The time is negative.")

    found = certify(bet(wins), 0.0, 1.0, KEY, samples=256)
    assert found.lower <= -0.6 <= found.upper < 0


def samplers():
    """Every function of `jax.random` that draws, with a value for each argument that it needs."""
    vector = np.ones(2) / 2
    values = {"logits": vector, "alpha": vector, "mean": vector, "p": vector[0], "n": 2.0}
    special = {
        "multinomial": (2.0, vector),
        "multivariate_normal": (vector, np.eye(2)),
        "orthogonal": (2,),
        "randint": ((), 0, 2),
    }
    for name, function in inspect.getmembers(jax.random, inspect.isfunction):
        first, *rest = inspect.signature(function).parameters.values()
        if first.name == "key" and name not in ("clone", "fold_in", "split"):
            needed = [values.get(x.name, 2) for x in rest if x.default is x.empty]
            yield function, special.get(name, needed)


def test_the_key_of_every_sampler_is_followed_whatever_primitive_it_uses():
    seen = {}
    for sampler, arguments in samplers():

        def draw(system, fixed, key, sampler=sampler, arguments=arguments):
            return sampler(key if fixed is None else fixed, *arguments)

        noises = [trace(draw, None, fixed, KEY, varies=[True])[0].noise for fixed in (None, KEY)]
        seen[sampler.__name__] = [Hazard.FROZEN in noise.hazards for noise in noises]
    assert {"normal", "gamma", "poisson"} < seen.keys()
    assert seen == dict.fromkeys(seen, [False, True])


def test_a_key_in_the_state_must_come_from_the_episodes_own():
    with pytest.raises(ValueError, match="noise is frozen"):
        certify(mortal(lambda key: jax.random.PRNGKey(0)), 0.5, 0.4, KEY)


def test_fresh_noise_gets_the_true_gain_and_a_declared_draw_gets_its_own():
    fresh = certify(bet(lambda state, key: rarely(key)), 0.0, 1.0, KEY, samples=1024)
    assert fresh.lower <= -0.6 <= fresh.upper < 0
    meant = dataclasses.replace(bet(FROZEN["closed over"]), frozen_noise=True)
    fixed = certify(meant, 0.0, 1.0, KEY, samples=1024)
    assert fixed.lower <= (1 if rarely(KEY) else -1) <= fixed.upper and fixed.penalty < 0.05
