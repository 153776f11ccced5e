"""Environments that are wrapped, subclassed or numbered in their own way."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.spaces import Discrete

import confbound as cb
from tests.io.support import values


def corridor(first=0, reward=4):
    """Under the uniform policy at discount 0.5, its first state is worth two thirds of `reward`."""
    a, b = first, first + 1
    end = [(1.0, b, 0, True)]
    return {a: {a: [(1.0, a, 0, False)], b: [(1.0, b, reward, True)]}, b: {a: end, b: end}}


class Corridor(gymnasium.Env):
    def __init__(self, first=0):
        self.observation_space = Discrete(2, start=first)
        self.action_space = Discrete(2, start=first)


class Secretive(Corridor):
    def reset(self, **options):
        return 0, {}


class Tabled(gymnasium.Wrapper):
    def __init__(self, env, table):
        super().__init__(env)
        self.P = table


class Doubled(Tabled):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, 2 * reward, *rest


class HeadStart(FrozenLakeEnv):
    def reset(self, **options):
        super().reset(**options)
        self.s = 14
        return 14, {}


class RarelyAhead(FrozenLakeEnv):
    def reset(self, **options):
        super().reset(**options)
        self.s = 14 * (self.np_random.random() < 1e-4)
        return self.s, {}


class TimeLimit(gymnasium.RewardWrapper):
    """Has only its name in common with Gymnasium's."""


class Restarting(gymnasium.Wrapper):
    def reset(self, **options):
        self.unwrapped.s = 14
        return 14, {}


def having(env, **attributes):
    vars(env).update(attributes)
    return env


@pytest.mark.parametrize(
    "env, labels",
    [
        (corridor(), "01"),
        ([list(choices.values()) for choices in corridor().values()], "01"),
        (Tabled(Corridor(), corridor()), "01"),
        (gymnasium.wrappers.TimeLimit(Tabled(Corridor(), corridor()), 500), "01"),
        (Doubled(having(Corridor(), P=corridor(reward=2)), corridor()), "01"),
        (having(Corridor(1), P=corridor(1)), "12"),
        (having(Corridor(1), P=corridor()), "01"),
    ],
)
def test_a_table_loads_wherever_it_is(env, labels):
    problem = cb.io.from_gymnasium(env, 0.5)
    assert problem.state_labels == problem.action_labels == tuple(labels)
    assert values(problem) == pytest.approx([8 / 3, 0])


def test_a_dict_of_tables_holds_alternatives():
    assert cb.io.from_gymnasium({0: corridor(), 1: corridor()}, 0.5).config_labels == ("0", "1")


def test_a_wrapper_that_passes_a_table_on_does_not_vouch_for_it():
    lake = FrozenLakeEnv()
    assert cb.io.from_gymnasium(Tabled(lake, lake.P), 0.5).mdp.initial[0] == 1
    with pytest.raises(ValueError, match="wrapped in Doubled"):
        cb.io.from_gymnasium(Doubled(lake, lake.P), 0.5)


@pytest.mark.parametrize(
    "env",
    [
        HeadStart(),
        RarelyAhead(),
        Restarting(FrozenLakeEnv()),
        having(FrozenLakeEnv(), reset=lambda **_: (14, {})),
        having(gymnasium.make("FrozenLake-v1"), reset=lambda **_: (14, {})),
    ],
)
def test_another_reset_needs_the_start_to_be_given(env):
    with pytest.raises(ValueError, match="overrides reset.*`initial`"):
        cb.io.from_gymnasium(env, 0.9)
    problem = cb.io.from_gymnasium(env, 0.9, initial=np.eye(16)[14], time_limit=False)
    assert problem.mdp.initial @ values(problem) == pytest.approx(0.39149, abs=1e-5)


@pytest.mark.parametrize(
    "env, options, cause",
    [
        (having(FrozenLakeEnv(), step=print), {}, "overrides step"),
        (having(gymnasium.make("FrozenLake-v1"), step=print), {}, "wrapped in TimeLimit"),
        (having(Corridor(1), P=corridor(1)), {"policy": [1, 1]}, "actions or their positions"),
        (TimeLimit(FrozenLakeEnv()), {}, "wrapped in TimeLimit"),
        (Tabled(having(Corridor(), P=corridor(reward=2)), corridor()), {}, "different tables"),
        (
            Doubled(gymnasium.make("FrozenLake-v1"), corridor()),
            {"initial": [1, 0]},
            "time limit inside Doubled",
        ),
        (having(Secretive(), P=corridor()), {}, "where its episodes start.*`initial`"),
        ({0: {0: [(1, 0, 0, None)]}}, {}, "flag is missing"),
    ],
)
def test_refused(env, options, cause):
    with pytest.raises(ValueError, match=cause):
        cb.io.from_gymnasium(env, 0.9, **options)


def test_the_old_name_for_the_start_is_read():
    loops = {s: {0: [(1.0, s, s, False)]} for s in (0, 1)}
    problem = cb.io.from_gymnasium(SimpleNamespace(P=loops, isd=[1, 0]), 0.9)
    assert problem.mdp.initial @ values(problem) == 0
    with pytest.raises(ValueError, match="where its episodes start.*`initial`"):
        cb.io.from_gymnasium(SimpleNamespace(P=loops, start_state=0), 0.9)
