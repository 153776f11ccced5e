"""`certify` and `improve` on a model that may be wrong."""

import numpy as np
import pytest

import confbound as cb
from tests.cli.support import confbound, is_png
from tests.io.test_uncertain import COUNTS, LIMITS

MODEL = """state,action,next state,probability,reward
new,run,new,0.9,100
new,run,worn,0.1,100
worn,run,worn,0.6,60
worn,run,broken,0.4,60
worn,service,new,1,-30
broken,replace,new,1,-500
"""
FILES = {
    "model.csv": MODEL,
    "fined.csv": MODEL.replace("0.4,60", "0.4,-200"),
    "ending.csv": MODEL.replace("broken,replace,new,1,-500\n", ""),
    "counts.csv": COUNTS,
    "limits.csv": LIMITS,
    "log.csv": "episode,state,action,reward\n1,new,run,1\n2,new,run,1\n",
    "old.csv": "state,action\nworn,run\n",
    "[b]$new$.csv": "state,action\nworn,service\n",
}
CURRENT = "--discount", 0.9, "--current-policy", "old.csv"
STEP = *CURRENT, "--policy", "[b]$new$.csv"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)


def gain(wear, failure, fine=60):
    """Of servicing a worn machine, from a uniform start."""
    returns = []
    running = [0, 1 - failure, failure], (1 - failure) * 60 + failure * fine
    for row, paid in [running, ([1, 0, 0], -30)]:
        kernel = np.array([[1 - wear, wear, 0], row, [1, 0, 0]])
        returns.append(np.linalg.solve(np.eye(3) - 0.9 * kernel, [100, paid, -500]).mean())
    return returns[1] - returns[0]


def test_a_relative_error():
    arguments = "certify", "model.csv", *STEP, "--error", "10%", "--cost", "[b]$new$.csv=100"
    report = confbound(*arguments, "--json").json
    (entry,) = report["candidates"]
    corners = [gain(wear, failure) - 100 for wear in (0.09, 0.11) for failure in (0.36, 0.44)]
    assert entry["lower"] <= min(corners) and max(corners) <= entry["upper"]
    assert entry["verdict"] == "better" and not report["error"]["reaches_any_state"]
    world = entry["worst_world"]
    assert world["gain"] == pytest.approx(min(corners))
    assert world["model_gain"] == pytest.approx(gain(0.1, 0.4) - 100)
    alone = {"new": gain(0.09, 0.4), "worn": gain(0.1, 0.36)}
    assert [row["state"] for row in world["rows"]] == sorted(alone, key=alone.get)
    largest = entry["largest_error"]["size"]
    assert largest > 0.1 and gain(0.1 * (1 - largest), 0.4 * (1 - largest)) > 100

    text = confbound(*arguments, "--plot", "error.png")
    assert text.fact("Successors") == "the world reaches no successor that the model rules out"
    shown = float(text.fact("Certified as better").split()[-1].removesuffix("%")) / 100
    assert largest - 0.001 < shown <= largest
    assert "[b]$new$.csv" in text.out and is_png("error.png")


def test_a_table_of_limits():
    text = confbound("certify", "limits.csv", *STEP, "--config", "fined.csv", "--json")
    entry, changed = text.json["candidates"]
    corners = [gain(wear, failure, -200) for wear in (0.05, 0.15) for failure in (0.3, 0.5)]
    assert entry["lower"] <= min(corners) and max(corners) <= entry["upper"]
    assert entry["worst_world"]["gain"] == pytest.approx(min(corners))
    assert changed["verdict"] == "does not apply" and "--shared-error" in changed["cause"]


def test_a_table_of_counts():
    options = "--unlisted", "same-reward", "--confidence", 0.99
    text = confbound("certify", "counts.csv", *STEP, *options)
    assert text.fact("Bound") == "robust (statistical: it holds with 99% confidence)"
    assert "may reach" in text.fact("Successors") and "unlisted" in text.fact("Assumed")
    assert "better" in text.out.split("Verdict")[1].splitlines()[2]


def test_improve_certifies_no_more_than_the_worst_world_gains():
    text = confbound("improve", "model.csv", *CURRENT, "--error", "0.1")
    certified = float(text.fact("Certified gain").split()[0])
    assert 0.7 * gain(0.09, 0.36) < certified <= gain(0.09, 0.36)
    assert text.fact("Gain").endswith("(in the model)")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("certify model.csv --error 10", "write 10% or 1000%"),
        ("certify model.csv --error kl:1%", "like 10%"),
        ("certify model.csv --error nan", "like 10%"),
        ("certify model.csv --shared-error", "needs --error"),
        ("certify model.csv --error 1% --confidence 0.9", "--confidence cannot"),
        ("certify model.csv --error 1% --unlisted 0", "table of counts"),
        ("certify model.csv --error tv:1% --horizon 3", "only a relative"),
        ("certify fined.csv --error tv:1%", "from the state 'worn' under 'run'"),
        ("certify counts.csv", "--unlisted"),
        ("certify counts.csv model.csv", "only PROBLEM"),
        ("certify limits.csv --error 1%", "its own limits"),
        ("certify log.csv --error 1%", "without a model"),
        ("improve model.csv --error 1% --bound coupled", "a bound of its own"),
        ("improve limits.csv --save all.npz", "lose the table's limits"),
        ("improve mass-spring --error 1%", "finite problems"),
        ("inspect counts.csv", "no one model"),
    ],
)
def test_refusals(arguments, message):
    assert message in confbound(*arguments.split(), "--discount", 0.9, code=1).err


def test_a_step_cost_is_refused_where_the_world_decides_how_many_steps_there_are():
    arguments = "ending.csv --discount 1 --policy old.csv --step-cost old.csv=1 --error 1%"
    assert "how long episodes last" in confbound("certify", *arguments.split(), code=1).err


def test_the_plot_leaves_a_gap_where_there_is_no_certificate():
    batch = cb.Certificate([2.0, 2.0, 2.0], [1.5, 0.0, np.inf], basis="statistical")
    ax = cb.plot.robustness([0.1, 0.0, 0.2], batch)
    lower, upper = (line.get_ydata() for line in ax.lines[1:])
    np.testing.assert_array_equal([lower, upper], [[2, 0.5, np.nan], [2, 3.5, np.nan]])
    assert ax.get_legend().get_texts()[0].get_text() == "certified gain (statistical)"
    with pytest.raises(ValueError, match="has 3 entries"):
        cb.plot.robustness([0.1], batch)
