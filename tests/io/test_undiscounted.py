"""A discount of 1 and a fixed horizon: the loaders, the saved format and the command line."""

import warnings

import equinox as eqx
import numpy as np
import pytest
from quantecon.markov import DiscreteDP, backward_induction

import confbound as cb
from tests import FIXTURES, oracle
from tests.cli.support import confbound
from tests.io.support import HEADER, MACHINE, ring, solve, tables, write

# Waiting takes two steps on average, and paying takes one.
QUEUE = HEADER + (
    "in,wait,in,0.5,-2\nin,wait,out,0.5,-2\nin,pay,out,1,-3\nin,rest,in,1,-1\nout,rest,out,1,0\n"
)


def terminal_labels(problem):
    return [x for x, end in zip(problem.state_labels, problem.mdp.terminal, strict=True) if end]


def return_of(problem):
    return float(cb.evaluate(problem.mdp, problem.pair).expected_return)


@pytest.mark.parametrize(
    ("name", "terminal", "best"),
    [
        ("FrozenLake-v1", [5, 7, 11, 12, 15], 14 / 17),
        ("CliffWalking-v1", [47], -13),
        ("Taxi-v4", [0, 85, 410, 475], 7.93),
    ],
)
@pytest.mark.sliced
def test_improve_reaches_the_optimum_of_gymnasiums_problems(name, terminal, best):
    problem = cb.io.from_gymnasium(name, 1, time_limit=False)
    assert terminal_labels(problem) == list(map(str, terminal))
    assert cb.io.from_gymnasium(name, 0.99, time_limit=False).mdp.terminal is None
    result = cb.improve(problem.mdp, problem.family, problem.params)
    assert result.returns[-1] == pytest.approx(best, abs=1e-6)
    p, r = tables(problem)
    p = p * ~np.isin(np.arange(len(p)), terminal)[:, None, None]
    start = problem.mdp.initial @ solve(p, r, 1, np.asarray(problem.pair.policy))
    assert 0.999 * (best - start) < result.certified.sum() <= best - start


@pytest.mark.parametrize(
    ("text", "terminal", "expected"),
    [
        (QUEUE, ["out"], -4),
        (HEADER[:-1] + ",terminated\nin,go,out,1,-4,yes\n", ["out"], -4),
        (HEADER[:-1] + ",terminated\nin,go,in,.5,-2,no\nin,go,in,.5,-2,yes\n", ["terminal"], -4),
    ],
)
def test_the_terminal_states_of_a_table(text, terminal, expected, tmp_path):
    start = write(tmp_path, "state\nin\n", "start.csv")
    problem = cb.io.read_csv(write(tmp_path, text), 1, initial=start)
    assert terminal_labels(problem) == terminal
    assert pytest.approx(expected) == oracle.solve(problem.mdp, problem.pair).J


def test_a_state_that_ends_one_alternative_and_not_another(tmp_path):
    short = write(tmp_path, HEADER + "a,go,b,1,1\nb,go,b,1,0\n", "short.csv")
    long = write(tmp_path, HEADER + "a,go,b,1,1\nb,go,c,1,2\nc,go,c,1,0\n", "long.csv")
    problem = cb.io.read_csv([short, long], 1, initial=[1, 0, 0])
    pairs = (cb.Pair(problem.pair.policy, problem.family.config.vertex(i)) for i in range(2))
    assert [oracle.solve(problem.mdp, pair).J for pair in pairs] == [1, 3]


def test_a_candidate_table_ends_only_in_terminal_states(tmp_path):
    problem = cb.io.read_csv(write(tmp_path, QUEUE), 1)
    faster = HEADER[:-1] + ",terminated\nin,wait,out,1,-2,1\nin,pay,out,1,-3,1\nin,rest,in,1,-1,"
    (config,) = cb.io.read_config(write(tmp_path, faster + "0"), problem).values()
    assert config[0].tolist() == [[0, 1], [0, 1], [1, 0]]
    with pytest.raises(ValueError, match="row 4.* not terminal in the problem"):
        cb.io.read_config(write(tmp_path, faster + "1"), problem)


def test_matrices_with_zero_rows_and_terminal_states_in_one_place():
    transitions = np.array([[[0.5, 0.25, 0.25], [0, 0, 0], [0, 0, 1]]])
    options = {"policy": [[1], [0], [0]], "coordinates": [5, 0, 0], "initial": [1, 0, 0]}
    problem = cb.io.from_mdptoolbox(transitions, [3, 0, 0], 1, **options)
    assert terminal_labels(problem) == ["1", "2"]
    assert oracle.solve(problem.mdp, problem.pair).J == 6
    marked = cb.io.from_mdptoolbox(transitions, [3, 9, 9], 0.5, terminal=[0, 1, 1], **options)
    assert oracle.solve(marked.mdp, marked.pair).J == 4


@pytest.mark.parametrize("discount", [1.0, 0.9])
def test_a_horizon_agrees_with_backward_induction(discount):
    random = np.random.default_rng(0)
    reward = np.where(random.random((4, 3)) < 0.2, -np.inf, random.normal(size=(4, 3)))
    with warnings.catch_warnings(action="ignore"):
        ddp = DiscreteDP(reward, random.dirichlet(np.full(4, 0.3), (4, 3)), discount)
    values, actions = backward_induction(ddp, 6)
    timed = cb.with_horizon(cb.io.from_quantecon(ddp), 6)
    planned = cb.Pair(np.append(actions, [0] * 4), timed.pair.config)
    np.testing.assert_allclose(cb.evaluate(timed.mdp, planned).v, values.ravel(), atol=1e-12)
    best = cb.improve(timed.mdp, timed.family, timed.params)
    assert best.returns[-1] == pytest.approx(values[0].mean(), abs=1e-6)
    assert best.policy_gap < 1e-5


def summed_rewards(problem, steps):
    """By pushing the start forward, for a pair that is the same at every step."""
    mdp, pair = problem.mdp, problem.pair
    config = oracle.table(pair.config)
    reward = np.asarray(mdp.reward).reshape(mdp.reward.shape + (1,) * (3 - mdp.reward.ndim))
    flow = np.asarray(pair.policy)[..., None] * config
    share, total = np.asarray(mdp.initial), 0.0
    for step in range(steps):
        total += float(mdp.discount) ** step * share @ (flow * reward).sum((1, 2))
        share = share @ flow.sum(1)
    return total


@pytest.mark.parametrize(
    ("name", "steps"), [("thermostat", 3), ("teacher_student", 300), ("frozen_lake", 20)]
)
@pytest.mark.sliced
def test_every_kind_of_family_takes_a_horizon(name, steps):
    problem = getattr(cb.problems, name)()
    timed = cb.with_horizon(problem, steps)
    assert return_of(timed) == pytest.approx(summed_rewards(problem, steps), rel=1e-10)
    assert timed.params.keys() == problem.params.keys()


def test_a_successor_out_of_range_stays_so():
    def family(hop):
        return cb.Pair([0], cb.Sparse(hop.reshape(1, 1, 1), np.ones((1, 1, 1))))

    timed = cb.with_horizon(cb.Problem(cb.ConfMDP([1], 0.5, [1]), family, np.array(0)), 3)
    with pytest.raises(ValueError, match="out of range"):
        cb.evaluate(timed.mdp, timed.family(np.array(1)))


def test_a_horizon_that_is_no_count_or_too_long_is_refused():
    with pytest.raises(ValueError, match="steps must be a positive integer"):
        cb.with_horizon(cb.problems.teacher_student(), 0)
    with pytest.raises(ValueError, match="100,000,000 steps is too large"):
        cb.with_horizon(cb.problems.teacher_student(), 10**8)


@pytest.mark.parametrize("text", [QUEUE, ring(800)], ids=["array", "sparse"])
def test_terminal_states_and_horizons_are_saved(text, tmp_path):
    problem = cb.io.read_csv(write(tmp_path, text), 1)
    for each in (problem, cb.with_horizon(problem, 2)):
        cb.io.save(tmp_path / "saved.npz", each)
        assert eqx.tree_equal(cb.io.load(tmp_path / "saved.npz"), each)


def test_the_fixture_of_version_2():
    """The queue, waiting for at most three steps."""
    problem = cb.io.load(FIXTURES / "version_2_horizon.npz")
    assert problem.state_labels[2:4] == ("step 1: in", "step 1: out")
    assert problem.mdp.terminal.tolist() == [False, True] * 3 + [True, True]
    assert return_of(problem) == pytest.approx(-2 - 1 - 0.5)


def test_the_command_line_names_a_trap_and_says_why_there_is_no_certificate(tmp_path):
    queue = write(tmp_path, QUEUE), "--discount", 1
    rest, pay = (write(tmp_path, f"state,action\nin,{x}\n", f"{x}.csv") for x in ("rest", "pay"))
    assert (
        "state 'in', and is trapped"
        in confbound("inspect", *queue, "--current-policy", rest, code=1).err
    )
    report = confbound("inspect", *queue, "--json").json
    assert report["terminal"] == ["out"] and report["expected_steps"] == pytest.approx(1)
    better, never = confbound("certify", *queue, "--policy", rest, "--policy", pay, "--json").json[
        "candidates"
    ]
    assert (better["verdict"], better["lower"]) == ("better", pytest.approx(0.5))
    assert (never["verdict"], never["cause"]) == ("does not apply", "An episode may never end.")
    paper = confbound("certify", *queue, "--policy", pay, "--bound", "coupled", code=3)
    assert "do not cover episodes that end" in paper.out


@pytest.mark.slow
def test_the_command_line_takes_a_horizon(tmp_path):
    rule = write(tmp_path, "state,action\nworn,service\n", "rule.csv")
    start = write(tmp_path, "state\nworn\n", "start.csv")
    machine = write(tmp_path, MACHINE), "--discount", 1, "--initial", start
    assert "set a horizon" in confbound("inspect", *machine, code=1).err
    timed = write(tmp_path, "state,action\nstep 0: worn,service\nstep 1: worn,run\n", "timed.csv")
    options = "--horizon", 2, "--policy", rule, "--current-policy", timed, "--json"
    report = confbound("certify", *machine, *options, code=3).json
    assert report["return"] == pytest.approx(-300 + 1200.5)
    assert report["candidates"][0]["upper"] == pytest.approx(0, abs=1e-6)
    assert (
        "for finite problems" in confbound("improve", "linear-system", "--horizon", 2, code=1).err
    )
