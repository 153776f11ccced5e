"""`improve` with costs, constraints and limits."""

import os
from pathlib import Path

import numpy as np
import pytest

import confbound as cb
from benchmarks.decision_peers import Model
from confbound.cli._terminal import stdout_kept_clear
from tests.cli.support import PUMP, TABLES, confbound, pump, true_return

DOWNTIME = TABLES / "downtime.csv"


def test_a_ceiling_on_downtime_is_kept_and_reported():
    options = "--change", "policy", "--at-most", f"{DOWNTIME}=7", "--save", "new.npz"
    report = confbound("improve", *PUMP, *options, "--json").json
    saved = cb.io.load("new.npz")
    down = np.array([[0, 0, 0], [0, 1, 1], [0, 1, 1], [1, 0, 1]])
    weeks = Model.of(saved.mdp, saved.pair.config).value(saved.pair.policy, down)
    (entry,) = report["constraints"]
    assert (entry["side"], entry["level"]) == ("at most", 7)
    assert 0 <= entry["margin"] <= 7 - weeks < 1e-4
    assert sum(report["gain_by_state"].values()) == pytest.approx(report["gain"])
    broken = confbound("improve", *PUMP, "--at-most", f"{DOWNTIME}=1", code=1)
    assert "must be at most 1, but the start breaks that by" in broken.err


def test_a_ceiling_of_zero_says_never():
    Path("early.csv").write_text("state,action,reward\ngood,replace,1\n")
    options = "improve", *PUMP, "--change", "policy", "--json"
    never = confbound(*options, "--at-most", "early.csv=0").json
    assert never["constraints"][0]["margin"] == 0
    assert never["gain"] == pytest.approx(confbound(*options).json["gain"]) and never["gain"] > 1


def test_costs_and_one_allowed_change():
    Path("allowed.csv").write_text("state,action\nnoisy,service\nnoisy,replace\n")
    costs = "--cost", "bearings=5000", "--step-cost", "filter=1"
    limits = "--allowed", "allowed.csv", "--deterministic", "--max-changes", 1
    outcome = confbound("improve", *PUMP, *costs, *limits, "--save", "new.npz")
    assert "in 1 of 4 states" in outcome.out
    assert outcome.fact("noisy").split()[:2] == ["run", "service"]
    assert outcome.fact("filter").split() == ["0.0000", "1.0000"]
    gross = true_return(pump(), cb.io.load("new.npz").pair)
    assert float(outcome.fact("Final return")) == pytest.approx(gross - 1 / 0.02, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*PUMP, "--cost", "gold=1"], "one of today, filter, bearings"),
        ([*PUMP, "--at-least", "5"], "write TABLE=LEVEL"),
        ([*PUMP, "--at-least", f"{DOWNTIME}=lots"], "must be a finite number"),
        ([*PUMP, "--allowed", DOWNTIME], "the column 'reward' would be ignored"),
        ([*PUMP, "--horizon", 2, "--step-cost", "filter=1"], "steps depends on the policy"),
        (["thermostat", "--deterministic"], "cannot be set state by state"),
        (["thermostat", "--cost", "a=1"], "give several tables"),
        (["linear-system", "--max-changes", 0], "needs a finite model"),
    ],
)
def test_what_cannot_be_honoured_is_refused(arguments, message):
    assert message in confbound("improve", *arguments, code=1).err


def test_native_output_stays_out_of_the_report(capfd):
    with stdout_kept_clear():
        os.write(1, b"noise")
    os.write(1, b"report")
    assert capfd.readouterr() == ("report", "noise")
