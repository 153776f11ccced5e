"""Models from Gymnasium, pymdptoolbox and QuantEcon."""

import subprocess
import sys
from types import SimpleNamespace

import gymnasium
import mdptoolbox.example
import numpy as np
import pytest
import scipy.sparse
from gymnasium.envs.toy_text import FrozenLakeEnv
from quantecon.markov import DiscreteDP

import confbound as cb
from tests.io.support import (
    best_return,
    best_values,
    dense,
    policy_iteration,
    solve,
    tables,
    values,
)

R = [[5, 10], [-1, -np.inf]]
Q = [[(0.5, 0.5), (0, 1)], [(0, 1), (0.5, 0.5)]]


def episodic_return(env, discount, initial=None):
    """The uniform policy's return, straight from P: a terminated transition has no future."""
    env = env.unwrapped
    p, r = np.zeros((len(env.P), 1, len(env.P))), np.zeros((len(env.P), 1))
    for state, choices in env.P.items():
        for outcomes in choices.values():
            for probability, following, reward, terminated in outcomes:
                p[state, 0, following] += probability * (not terminated) / len(choices)
                r[state] += probability * reward / len(choices)
    start = env.initial_state_distrib if initial is None else initial
    return start @ solve(p, r, discount, np.ones_like(r))


@pytest.mark.parametrize(
    "name, states, best",
    [
        ("FrozenLake-v1", 16, 0.542026),
        ("Taxi-v4", 500, 6.327464),
        ("CliffWalkingSlippery-v1", 48, -46.352672),
        ("CliffWalking-v1", 48, -(1 - 0.99**13) / 0.01),
    ],
)
def test_toy_text(name, states, best):
    problem = cb.io.from_gymnasium(name, 0.99, time_limit=False)
    assert problem.state_labels == tuple(map(str, range(states)))
    assert isinstance(problem.pair.config, cb.Sparse) == (
        name in ("Taxi-v4", "CliffWalkingSlippery-v1")
    )
    assert best_return(problem) == pytest.approx(best, abs=1e-6)
    uniform = episodic_return(gymnasium.make(name), 0.99)
    assert problem.mdp.initial @ values(problem) == pytest.approx(uniform)


def test_improve_solves_cliff_walking():
    problem = cb.io.from_gymnasium("CliffWalking-v1", 0.99)
    policy = cb.improve(problem.mdp, problem.family, problem.params).pair.policy
    reached = solve(*tables(problem), 0.99, np.asarray(policy))[36]
    assert reached == pytest.approx(-(1 - 0.99**13) / 0.01, abs=0.01)


def test_a_terminal_state_is_added_when_an_episode_can_go_on_from_the_goal():
    env, start = gymnasium.make("CliffWalking-v1"), np.full(48, 1 / 48)
    options = {"policy": np.full((48, 4), 0.25), "coordinates": np.arange(48)}
    problem = cb.io.from_gymnasium(env, 0.9, initial=start, **options)
    assert problem.state_labels[-2:] == ("47", "terminal")
    assert problem.mdp.initial @ values(problem) == pytest.approx(episodic_return(env, 0.9, start))
    assert problem.mdp.state_metric.size == 49


def test_lakes_with_different_holes_are_each_exact():
    envs = {
        name: FrozenLakeEnv(desc=rows) for name, rows in [("a", ["SH", "FG"]), ("b", ["SF", "HG"])]
    }
    problem = cb.io.from_gymnasium(envs, 0.9)
    assert problem.config_labels == ("a", "b")
    for index, env in enumerate(envs.values()):
        v = values(problem, problem.family.config.vertex(index))
        assert v[0] == pytest.approx(episodic_return(env, 0.9))


def test_environments_with_one_id_get_distinct_names():
    envs = [gymnasium.make("FrozenLake-v1", is_slippery=slips) for slips in (True, False)]
    problem = cb.io.from_gymnasium(envs, 0.99, time_limit=False)
    assert problem.config_labels == ("FrozenLake-v1 #1", "FrozenLake-v1 #2")
    assert best_return(problem) == pytest.approx(0.542026, abs=1e-6)
    assert best_return(problem, problem.family.config.vertex(1)) == pytest.approx(0.99**5)


class WindyLake(FrozenLakeEnv):
    def step(self, a):
        return super().step(0)


def table_env(*outcomes):
    return SimpleNamespace(P={0: {0: list(outcomes)}})


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (lambda: "Blackjack-v1", "Blackjack-v1 has no transition table"),
        (lambda: "CartPole-v1", "CartPole-v1 has no transition table"),
        (lambda: "Nowhere-v0", "cannot make 'Nowhere-v0'"),
        (lambda: gymnasium.wrappers.ClipReward(FrozenLakeEnv(), 0, 0.5), "wrapped in ClipReward"),
        (WindyLake, "overrides step"),
        (lambda: ["FrozenLake-v1", "FrozenLake8x8-v1"], "same states"),
        (lambda: [FrozenLakeEnv(desc=["SG"]), FrozenLakeEnv(desc=["GS"])], "start differently"),
        (list, "env is empty"),
        (lambda: None, "no transition table"),
        (lambda: table_env((1, 0, 0)), "must list tuples"),
        (lambda: table_env(), "must give an action"),
        (lambda: table_env((1, 3, 0, False)), "leads to 3"),
        (lambda: table_env((0.5, 0, 0, False)), "sum to 0.5"),
        (lambda: table_env((1, 0, np.nan, False)), "reward is nan"),
    ],
)
def test_refused_environments(make, cause):
    with pytest.raises(ValueError, match=cause):
        cb.io.from_gymnasium(make(), 0.9)


def forest_forms():
    p, r = mdptoolbox.example.forest()
    by_next_state = np.repeat(r.T[:, :, None], 3, 2)
    matrices = np.empty(2, object)
    matrices[:] = [scipy.sparse.csr_matrix(each) for each in p]
    return [
        (p, r),
        (p.tolist(), r.tolist()),
        mdptoolbox.example.forest(is_sparse=True),
        (matrices, by_next_state),
        (p, [scipy.sparse.csr_array(each) for each in by_next_state]),
    ]


@pytest.mark.parametrize("transitions, reward", forest_forms())
def test_forest(transitions, reward):
    problem = cb.io.from_mdptoolbox(transitions, reward, 0.9)
    assert best_values(problem) == pytest.approx([26.244, 29.484, 33.484])


@pytest.mark.parametrize("shape", [(3,), (3, 3), (3, 3, 3)])
def test_as_many_actions_as_states_agrees_with_the_toolbox(shape):
    rng = np.random.default_rng(0)
    p, r = rng.multinomial(8, [1 / 3] * 3, (3, 3)) / 8, rng.normal(size=shape)
    # The toolbox itself cannot take a reward [S] when S = A.
    solver = mdptoolbox.mdp.PolicyIteration(p, np.c_[r, r, r] if r.ndim == 1 else r, 0.9)
    solver.run()
    assert best_values(cb.io.from_mdptoolbox(p, r, 0.9)) == pytest.approx(solver.V)


@pytest.mark.parametrize("by_next_state", [False, True])
def test_minus_infinity_makes_an_action_unavailable(by_next_state):
    p = np.array([[[0, 0], [0, 1]], [[0, 1], [1, 0]]])
    r = np.array([[-np.inf, -3], [-1, -np.inf]])
    reward = np.repeat(r.T[:, :, None], 2, 2) if by_next_state else r
    problem = cb.io.from_mdptoolbox(p, reward, 0.5)
    assert problem.mdp.available.tolist() == [[False, True], [True, False]]
    assert best_values(problem) == pytest.approx([-4, -2])


@pytest.mark.parametrize("sparse", [False, True])
def test_the_arrays_of_a_solver(sparse):
    solver = mdptoolbox.mdp.MDP(*mdptoolbox.example.forest(), 0.9, None, None)
    transitions = tuple(map(scipy.sparse.csr_matrix, solver.P)) if sparse else solver.P
    problem = cb.io.from_mdptoolbox(transitions, solver.R, 0.9)
    assert best_values(problem) == pytest.approx([26.244, 29.484, 33.484])


def test_vectors_that_could_be_read_both_ways_are_not_transposed_in_silence():
    reward = np.array([[1.0, 2], [3, 4]])
    solver = mdptoolbox.mdp.MDP(np.array([np.eye(2)] * 2), reward, 0.9, None, None)
    with pytest.raises(ValueError, match="column_stack"):
        cb.io.from_mdptoolbox(solver.P, solver.R, 0.9)
    with pytest.raises(ValueError, match="column_stack"):
        cb.io.from_mdptoolbox(solver.P, list(reward), 0.9)


def test_small_integers_do_not_wrap_as_they_are_added():
    reward = scipy.sparse.coo_array((np.int8([100, 100]), ([0, 0], [0, 0])), (1, 1))
    assert values(cb.io.from_mdptoolbox([[[1]]], [reward], 0)).tolist() == [200]


def test_large_toolbox_rewards_keep_their_value_off_the_support():
    stay = scipy.sparse.eye_array(1200)
    reward = 2 * stay + 7 * scipy.sparse.eye_array(1200, k=5)
    problem = cb.io.from_mdptoolbox([stay], [reward], 0.9)
    assert problem.pair.config.next_state.shape == (1200, 1, 1)
    assert problem.mdp.reward(3, 0, np.array([3, 4, 8])).tolist() == [2, 0, 7]


FOREST, FOREST_REWARD = mdptoolbox.example.forest()


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"transitions": FOREST.transpose(1, 0, 2)}, "action first"),
        ({"transitions": FOREST[0]}, r"\[A, S, S\]"),
        ({"transitions": None}, r"\[A, S, S\]"),
        ({"transitions": FOREST.transpose(0, 2, 1)}, "state '0', action '0'.*sum to 0.3"),
        ({"transitions": FOREST * [[[1]], [[0]]]}, "action '1'.*sum to 0,"),
        ({"transitions": -FOREST}, "not a probability"),
        ({"transitions": FOREST * np.nan}, "nan is not a probability"),
        ({"transitions": FOREST + 0j}, "complex"),
        ({"reward": FOREST_REWARD.T}, "reward must have shape"),
        ({"reward": np.ones((3, 3, 3))}, "reward must have shape"),
        ({"reward": FOREST_REWARD - np.inf}, "not finite"),
        ({"reward": FOREST + np.inf}, "not finite"),
        ({"reward": np.where(FOREST > 0, 0, -np.inf)}, "set its whole row"),
        ({"reward": [10**400] * 3}, "real numbers"),
        ({"reward": np.ma.masked_equal(FOREST_REWARD, 4)}, "masked"),
        ({"reward": "high"}, "real numbers"),
        ({"discount": 1.5}, "discount"),
        ({"discount": np.nan}, "discount"),
        ({"policy": [0, 1, 2]}, "one action from 0 to 1"),
        ({"policy": np.ones((3, 2))}, "policy sums to 2"),
        ({"initial": [1, 0]}, "initial must have shape"),
        ({"initial": [1, 1, -1]}, "initial: -1 is not a probability"),
        ({"coordinates": [0, 1]}, "coordinates must have shape"),
        ({"coordinates": [0, 1, np.nan]}, "state '2' are not finite"),
        ({"coordinates": [0, 1, 0]}, "'0', '2' coincide"),
    ],
)
def test_refused_arrays(change, cause):
    arguments = {"transitions": FOREST, "reward": FOREST_REWARD, "discount": 0.9} | change
    with pytest.raises(ValueError, match=cause):
        cb.io.from_mdptoolbox(**arguments)


@pytest.mark.parametrize("form", ["product", "pairs", "sparse", "unsorted"])
def test_quantecon(form):
    rows = np.array([(0, 1), (0.5, 0.5), (0, 1)])
    ddp = {
        "product": lambda: DiscreteDP(R, Q, 0.95),
        "pairs": lambda: DiscreteDP(R, Q, 0.95).to_sa_pair_form(sparse=False),
        "sparse": lambda: DiscreteDP(R, Q, 0.95).to_sa_pair_form(sparse=True),
        "unsorted": lambda: DiscreteDP([-1, 5, 10], rows, 0.95, [1, 0, 0], [0, 0, 1]),
    }[form]()
    problem = cb.io.from_quantecon(ddp)
    assert best_values(problem) == pytest.approx([-8.571429, -20])
    assert problem.mdp.available.tolist() == [[True, True], [True, False]]
    assert problem.pair.policy.tolist() == [[0.5, 0.5], [1, 0]]
    assert dense(problem.pair.config)[1].tolist() == [[0, 1], [0, 1]]
    assert tables(problem)[1][1].tolist() == [-1, -1]


def test_quantecon_alternatives():
    steady = [[(1, 0), (0, 1)], [(0, 1), (0, 0)]]
    problem = cb.io.from_quantecon([DiscreteDP(R, Q, 0.95), DiscreteDP(R, steady, 0.95)])
    assert problem.mdp.reward.shape == (2, 2)
    assert best_values(problem, problem.family.config.vertex(1)) == pytest.approx([100, -20])
    with pytest.raises(ValueError, match="share one beta"):
        cb.io.from_quantecon([DiscreteDP(R, Q, 0.95), DiscreteDP(R, Q, 0.9)])
    with pytest.raises(ValueError, match="must be a DiscreteDP"):
        cb.io.from_quantecon("model")


def test_importing_io_needs_none_of_the_libraries():
    code = (
        "import sys, confbound.io; print({'gymnasium', 'quantecon', 'mdptoolbox'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_oracle_waits_for_the_larger_reward():
    p = np.array([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], float)
    r = np.array([[1, 0], [3, 99]], float)
    available = np.array([[True, True], [True, False]])
    assert policy_iteration(p, r, 0.5, available) == pytest.approx([3, 6])
