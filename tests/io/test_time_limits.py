"""An environment's time limit is part of the problem, unless the user says otherwise."""

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.wrappers import TimeLimit

import confbound as cb
from tests.cli.support import confbound
from tests.io.support import write


def truncated_return(env, policy, steps, discount=1.0):
    """By backward induction on the environment's own table. `policy` is [S, A] or [T, S, A]."""
    table = env.unwrapped.P
    policy = np.broadcast_to(policy, (steps, len(table), len(table[0])))
    outcomes = [(s, a, *outcome) for s in table for a in table[s] for outcome in table[s][a]]
    s, a, p, following, r, ends = map(np.array, zip(*outcomes, strict=True))
    v = np.zeros(len(table))
    for rows in policy[::-1]:
        v = np.bincount(s, rows[s, a] * p * (r + discount * ~ends * v[following]))
    return env.unwrapped.initial_state_distrib @ v


def return_of(problem):
    return float(cb.evaluate(problem.mdp, problem.pair).expected_return)


def best_policy(name, discount):
    problem = cb.io.from_gymnasium(name, discount, time_limit=False)
    return np.asarray(cb.improve(problem.mdp, problem.family, problem.params).pair.policy)


@pytest.mark.slow
def test_a_slower_and_safer_way_over_the_large_lake_is_a_loss():
    name = "FrozenLake8x8-v1"
    env, old = gymnasium.make(name), best_policy(name, 0.99)
    endless = cb.io.from_gymnasium(name, 1, policy=old, time_limit=False)
    safe = np.asarray(cb.improve(endless.mdp, endless.family, endless.params).pair.policy)
    problem = cb.io.from_gymnasium(name, 1, policy=old)
    current = cb.evaluate(problem.mdp, problem.pair)
    certificate = cb.certify(current, cb.Pair(np.tile(safe, (201, 1)), problem.pair.config))
    start = truncated_return(env, old, 200)
    assert certificate.lower <= truncated_return(env, safe, 200) - start <= certificate.upper
    # Several policies never fall in, and how slow the one that is found is depends on the ties.
    assert certificate.upper < -0.05

    result = cb.improve(problem.mdp, problem.family, problem.params)
    reached = truncated_return(env, np.reshape(result.pair.policy, (201, 64, 4))[:200], 200)
    assert 0.04 < result.certified.sum() <= reached - start


def lake(steps=8, **options):
    return TimeLimit(FrozenLakeEnv(desc=["SF", "HG"], **options), steps)


RIGHT_THEN_DOWN = np.eye(4)[[2, 1, 0, 0]]
BY_STEP = np.random.default_rng(0).dirichlet(np.ones(4), (9, 4))


@pytest.mark.parametrize("discount", [1, 0.9])
def test_nothing_is_earned_after_the_limit(discount):
    problem = cb.io.from_gymnasium(TimeLimit(lake(), 50), discount, policy=RIGHT_THEN_DOWN)
    assert problem.state_labels[-1] == "step 8: 3"
    truth = truncated_return(lake(), RIGHT_THEN_DOWN, 8, discount)
    assert return_of(problem) == pytest.approx(truth)


def test_the_table_and_the_limit_agree_with_the_running_environment():
    """The goal is two steps away, so a limit of 1 misses it and a limit of 2 does not."""
    for steps in (1, 2):
        env = lake(steps, is_slippery=False)
        (state, _), earned, over = env.reset(seed=0), 0, False
        while not over:
            state, reward, terminated, truncated, _ = env.step(RIGHT_THEN_DOWN[state].argmax())
            earned, over = earned + reward, terminated or truncated
        problem = cb.io.from_gymnasium(env, 1, policy=RIGHT_THEN_DOWN)
        assert return_of(problem) == pytest.approx(earned) == steps - 1


def test_the_current_policy_may_name_steps(tmp_path):
    problem = cb.io.from_gymnasium(lake(), 1, policy=BY_STEP.reshape(36, 4))
    cb.io.write_policy(tmp_path / "policy.csv", problem, problem.pair.policy)
    for loaded in (problem, cb.io.from_gymnasium(lake(), 1, policy=tmp_path / "policy.csv")):
        assert return_of(loaded) == pytest.approx(truncated_return(lake(), BY_STEP[:8], 8))


@pytest.mark.parametrize("horizon", [3, 20])
def test_the_earlier_of_a_horizon_and_the_limit_counts(horizon):
    problem = cb.with_horizon(cb.io.from_gymnasium(lake(), 1, policy=RIGHT_THEN_DOWN), horizon)
    truth = truncated_return(lake(), RIGHT_THEN_DOWN, min(horizon, 8))
    assert len(problem.state_labels) == 36 and return_of(problem) == pytest.approx(truth)


def test_a_limit_is_left_out_only_if_it_is_declared_away_or_cannot_matter():
    assert len(cb.io.from_gymnasium(lake(), 1, time_limit=False).state_labels) == 4
    assert len(cb.io.from_gymnasium(lake(10**6), 0.99).state_labels) == 4
    assert len(cb.io.from_gymnasium(lake(100), 0.5).state_labels) == 404


@pytest.mark.parametrize(
    "env, options, cause",
    [
        (lake(), {"average": True}, "limit of 8 steps.*`average`"),
        (lake(), {"coordinates": np.arange(4)}, "limit of 8 steps.*`coordinates`"),
        (lake(10**9), {}, "limit of 1,000,000,000 steps.*too large"),
        ({"a": lake(), "b": lake().unwrapped}, {}, "a has 8, b has none"),
    ],
)
def test_a_limit_that_cannot_be_kept_needs_a_declaration(env, options, cause):
    with pytest.raises(ValueError, match=f"{cause}.*time_limit=False"):
        cb.io.from_gymnasium(env, 1, **options)
    assert len(cb.io.from_gymnasium(env, 1, time_limit=False, **options).state_labels) == 4


@pytest.mark.slow
def test_the_command_line_keeps_the_limit(tmp_path):
    rows = "".join(f"{state},{state % 4}\n" for state in range(16))
    policy = write(tmp_path, "state,action\n" + rows)
    arguments = "certify", "gym:FrozenLake-v1", "--discount", 0.99, "--policy", policy, "--json"
    env, table = gymnasium.make("FrozenLake-v1"), np.eye(4)[np.arange(16) % 4]
    for options, steps in [((), 100), (("--no-time-limit",), 3000)]:
        old, new = (truncated_return(env, x, steps, 0.99) for x in (np.full(4, 0.25), table))
        (candidate,) = confbound(*arguments, *options, code=0 if new > old else 3).json[
            "candidates"
        ]
        assert candidate["lower"] <= new - old <= candidate["upper"] < candidate["lower"] + 1e-9


def test_the_command_line_says_how_to_lift_the_limit():
    arguments = "improve", "gym:FrozenLake-v1", "--discount", 0.99, "--error", "tv:1%"
    assert "--no-time-limit" in confbound(*arguments, code=1).err
