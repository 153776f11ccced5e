"""The loaders, the saved format and the command line."""

from pathlib import Path

import numpy as np
import pytest

import confbound as cb
from tests import oracle
from tests.cli.support import confbound, is_png

# Servicing once worn costs 30 on one day in eleven. Running on costs 40 a day for ever.
MACHINE = """state,action,next state,probability,cost
new,run,new,0.9,0
new,run,worn,0.1,0
worn,run,worn,1,40
worn,service,new,1,30
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("machine.csv").write_text(MACHINE)
    Path("run.csv").write_text("state,action\nnew,run\nworn,run\n")
    Path("service.csv").write_text("state,action\nnew,run\nworn,service\n")


def gain_of(problem):
    return float(cb.evaluate(problem.mdp, problem.pair).expected_return)


def test_a_table_of_costs_is_saved_whole():
    cb.io.save("machine.npz", cb.io.read_csv("machine.csv", 1, policy="service.csv", average=True))
    problem = cb.io.load("machine.npz")
    assert problem.mdp.average and problem.costs
    assert gain_of(problem) == pytest.approx(-30 / 11)
    assert cb.plot.values(cb.evaluate(problem.mdp, problem.pair)).get_ylabel() == "bias"


def test_a_state_that_pays_nothing_for_ever_ends_no_episode():
    problem = cb.io.from_mdptoolbox([[[0.5, 0.5], [0, 1]]], [1, 0], 1, average=True)
    assert problem.mdp.terminal is None and gain_of(problem) == 0


def test_episodes_restart():
    """The chance of success, over the length of an episode."""
    episodic = cb.io.from_gymnasium("FrozenLake-v1", 1, time_limit=False)
    once = cb.evaluate(episodic.mdp, episodic.pair)
    rate = gain_of(cb.io.from_gymnasium("FrozenLake-v1", 1, average=True, time_limit=False))
    assert rate == pytest.approx(float(once.expected_return / once.expected_steps))

    table = "state,action,next state,p,reward,terminated\na,go,a,0.75,0,0\na,go,end,0.25,8,1\n"
    Path("ends.csv").write_text(table)
    assert gain_of(cb.io.read_csv("ends.csv", 1, initial=[1, 0], average=True)) == pytest.approx(2)
    with pytest.raises(ValueError, match="give `initial`"):
        cb.io.read_csv("ends.csv", 1, average=True)


def test_quantecon_whatever_its_beta():
    from quantecon.markov import DiscreteDP

    reward, moves = np.array([[1.0, 0], [3, 2]]), np.array([[[0.5, 0.5], [0, 1]], [[1, 0], [0, 1]]])
    problem = cb.io.from_quantecon(DiscreteDP(reward, moves, 0.5), average=True)
    truth = oracle.long_run(reward, [0.5, 0.5], problem.pair).gain
    assert gain_of(problem) == pytest.approx(truth)


START = "machine.csv", "--average", "--current-policy", "run.csv"


def test_improve_reports_costs_for_each_step():
    outcome = confbound("improve", *START, "--save", "best.npz", "--plot", "run.png")
    assert outcome.fact("Starting cost per step") == "40.0000"
    assert outcome.fact("Certified saving per step") == "37.2727 (proved)"
    assert is_png("run.png")
    again = confbound("inspect", "best.npz")
    assert again.fact("Cost per step") == "2.7273"
    assert again.fact("Closed classes").startswith("1 can be reached, with 2 ")


def test_a_limit_on_a_table_of_costs_is_on_its_numbers_as_written():
    Path("parts.csv").write_text("state,action,cost\nworn,service,1\n")
    report = confbound("improve", *START, "--at-most", "parts.csv=0.05", "--json").json
    services, days_run_worn = 0.05, 1 - 11 * 0.05
    assert report["returns"][-1] == pytest.approx(-30 * services - 40 * days_run_worn, abs=1e-3)


def test_certify():
    asked = "certify", *START, "--policy", "service.csv"
    (net,) = confbound(*asked, "--step-cost", "service.csv=2", "--json").json["candidates"]
    assert net["lower"] == pytest.approx(38 - 30 / 11)
    assert "need a discount" in confbound(*asked, "--bound", "coupled", code=3).out


@pytest.mark.slow
def test_counts_and_a_built_in_problem():
    counts = MACHINE.replace("probability", "count").replace("0.9", "900").replace("0.1", "100")
    Path("machine.csv").write_text(counts)
    asked = "certify", *START, "--policy", "service.csv", "--unlisted", "impossible", "--json"
    (robust,) = confbound(*asked).json["candidates"]
    assert 35 < robust["lower"] < 40 - 30 / 11 < robust["upper"] < 39
    report = confbound("improve", "teacher-student", "--average", "--json").json
    assert report["average"] and report["certified_gain"] > 0.6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", *START, "--discount", 0.9], "counts every step alike"),
        (["inspect", *START, "--horizon", 3], "endless run"),
        (["certify", *START, "--policy", "service.csv", "--cost", "service.csv=9"], "one payment"),
        (["improve", "continuous-thermostat", "--average"], "only a finite model"),
    ],
)
def test_mistakes(arguments, message):
    assert message in " ".join(confbound(*arguments, code=1).err.split())
