"""The commands on a log, against a ward whose true gains are known."""

import os
import signal
import threading
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import confbound as cb
from tests.cli.support import NEW_RULE, PUMP, confbound, is_png

# A patient has two chances to recover, which pays 1. The new ward adds 0.1 to each chance.
RECOVERY = {"wait": 0.2, "treat": 0.7}
RANGE = ["--discount", 1, "--return-range", 0, 1]
TREAT = ["--policy", "treat.csv"]
JUDGE = ["certify", "stays.csv", *TREAT]


def survival(chance):
    return 1 - (1 - chance) ** 2


LOGGED = survival(0.45)


def simulate(stays, wards):
    rng = np.random.default_rng(0)
    rows = []
    for stay in range(stays):
        for state, worse in [("ill", "weak"), ("weak", "dead")]:
            action, ward = rng.choice(list(RECOVERY)), rng.choice(wards)
            cured = rng.random() < RECOVERY[action] + 0.1 * (ward == "new")
            reached = "well" if cured else worse
            rows.append((stay, state, action, int(cured), reached, reached != "weak", ward))
            if cured:
                break
    columns = ["episode", "state", "action", "reward", "next state", "terminated", "config"]
    return pd.DataFrame(rows, columns=columns)


STAYS = simulate(2000, ["old"]).drop(columns="config")
LOGS = {
    "stays.csv": STAYS.to_csv(index=False),
    "few.csv": STAYS[:60].to_csv(index=False),
    "wards.csv": simulate(4000, ["old", "new"]).to_csv(index=False),
    "bills.csv": STAYS.assign(cost=5 * (STAYS["next state"] == "dead"))
    .drop(columns="reward")
    .to_csv(index=False),
}


@pytest.fixture(autouse=True)
def files(in_empty_directory):
    for name, text in LOGS.items():
        Path(name).write_text(text)
    for action in ("wait", "treat", "operate"):
        Path(f"{action}.csv").write_text(f"state,action\nill,{action}\nweak,{action}\n")
    Path("weak.csv").write_text("state\nweak\n")
    Path("walk.csv").write_text("state,action,reward,next state\nill,wait,0,weak\nweak,wait,0,ill")


def test_inspect_counts_and_discounts():
    Path("tiny.csv").write_text(
        "episode,state,action,reward,terminated,config\n"
        "a,x,go,1,0,old\nb,x,go,-8,0,new\na,y,go,2,0,old\na,x,stay,4,0,old\na,x,go,16,1,old\n"
    )
    report = confbound("inspect", "tiny.csv", "--discount", 0.5, "--json", "--plot", "a.png").json
    counts = [report[key] for key in ("rows", "episodes", "terminated", "cut_short", "pairs_seen")]
    assert counts == [5, 2, 1, 1, 3]
    assert report["configs"] == {"new": 1, "old": 4}
    assert (report["returns"], report["returns_to_go"]) == ([-8, 5], [-8, 16])
    assert report["thinnest"][0] == {"state": "y", "action": "stay", "rows": 0, "state_rows": 1}
    assert is_png("a.png")
    outcome = confbound("inspect", "tiny.csv")
    assert outcome.fact("Episodes") == "2: 1 terminated, 1 cut short"
    assert "Markov" in outcome.fact("Certifying assumes")


def test_certify_splits_the_confidence_and_holds_the_truth():
    options = "--policy", "wait.csv", "--seed", 3, "--confidence", 0.9, "--train-rows", 100
    outcome = confbound(*JUDGE, *RANGE, *options, "--estimate", "--json", "--plot", "a.png")
    treat, wait = outcome.json["candidates"]
    assert (treat["verdict"], wait["verdict"]) == ("better", "worse")
    assert treat["lower"] < survival(0.7) - LOGGED < treat["upper"]
    assert wait["lower"] < survival(0.2) - LOGGED < wait["upper"]
    assert treat["estimate"]["lower"] == pytest.approx(survival(0.7) - LOGGED, abs=0.05)
    log = cb.io.read_log("stays.csv")
    setting = {"discount": 1, "return_range": (0, 1), "confidence": 0.95, "train_rows": 100}
    alone = cb.logs.certify(log, [0] * 4, jax.random.key(3), **setting)
    assert treat["lower"] == pytest.approx(float(alone.lower), abs=1e-12)
    assert "Certifying treat.csv" in outcome.err
    assert is_png("a.png")


def test_configurations_and_a_known_start():
    current = "--current-policy", "wait.csv", "--current-config", "old", "--initial", "weak.csv"
    command = "certify", "wards.csv", *RANGE, *current, "--config", "new"
    for policy, name, gain in [(TREAT, "treat.csv in new", 0.6), ([], "wait.csv in new", 0.1)]:
        report = confbound(*command, *policy, "--json").json
        (entry,) = report["candidates"]
        assert entry["name"] == name
        assert gain - 0.2 < entry["lower"] < gain < entry["upper"] < gain + 0.2
        assert '"current" is wait.csv in old' in report["assumptions"]


def test_an_action_that_was_never_logged_is_scarce():
    outcome = confbound("certify", "stays.csv", "--policy", "operate.csv", *RANGE, code=3)
    assert "never shows the action 'operate'" in outcome.err
    assert outcome.fact("operate.csv").endswith("undecided")
    assert outcome.fact("candidate").split()[:3] == ["ill", "operate", "0"]
    assert "whatever produced the log" in outcome.fact("Assumes")


def test_improve_writes_exactly_what_it_judged():
    options = "--train-rows", 3000, "--output", "new.csv", "--plot", "a.png", "--estimate"
    outcome = confbound("improve", "wards.csv", *RANGE, *options, "--json")
    report = outcome.json
    assert (report["verdict"], report["weights"]) == ("better", {"new": 1, "old": 0})
    assert "only under this configuration: new" in outcome.err
    assert is_png("a.png")
    log = cb.io.read_log("wards.csv")
    setting = {"discount": 1, "return_range": (0, 1), "train_rows": 3000}
    judged = cb.logs.improve(log, jax.random.key(0), **setting).policy
    assert cb.io.read_policy("new.csv", log).tolist() == judged.tolist()
    failures = 1 - judged[1:3] @ [0.8, 0.3]
    assert report["lower"] < 1 - failures.prod() - survival(0.5) < report["upper"]


@pytest.mark.parametrize("baseline", [[], ["--current-policy", "habit.csv"]], ids=["log", "given"])
def test_improve_lists_the_states_whose_action_changes(baseline):
    """Twelve busy states have nothing to change. In a rare one, the usual action is the worse."""
    rng = np.random.default_rng(0)
    busy = [f"busy {number}" for number in range(12)]
    state = rng.choice([*busy, "rare"], 3000, p=[0.08] * 12 + [0.04])
    action = np.where((state == "rare") & (rng.random(3000) < 0.4), "treat", "wait")
    columns = {"state": state, "action": action, "reward": 0 + (action == "treat"), "terminated": 1}
    pd.DataFrame(columns).rename_axis("episode").to_csv("rare.csv")
    pd.DataFrame({"state": [*busy, "rare"], "action": "wait"}).to_csv("habit.csv", index=False)
    command = "improve", "rare.csv", *RANGE, *baseline
    code = 0 if baseline else 3
    assert confbound(*command, "--json", code=code).json["changed_states"] == ["rare"]
    text = confbound(*command, code=code)
    before, _, after = text.fact("rare").partition("  ")
    assert before.startswith("wait") and after.strip().startswith("treat")
    assert "busy" not in text.out.split("is undecided")[0]


def test_a_log_of_costs_takes_its_range_in_costs():
    """A death costs 5."""
    command = "certify", "bills.csv", *TREAT, "--discount", 1, "--cost-range", 0, 5
    report = confbound(*command, "--json").json
    (entry,) = report["candidates"]
    assert (report["costs"], report["return_range"]) == (True, [-5, 0])
    assert 0 < entry["lower"] < 5 * (survival(0.7) - LOGGED) < entry["upper"]
    assert "every cost, from any step on, is from 0 to 5" in report["assumptions"]
    assert "Saving from" in confbound(*command).out
    text = confbound("inspect", "bills.csv")
    assert text.fact("Costs") == text.fact("Observed costs") == "0.0000 to 5.0000"
    assert float(text.fact("Mean cost")) == pytest.approx(5 * (1 - LOGGED), abs=0.15)


def test_columns_with_names_of_their_own():
    names = {"episode": "bus", "state": "mileage", "action": "replaced", "reward": "earned"}
    STAYS.rename(columns=names).to_csv("buses.csv", index=False)
    flags = [f"--column={role}={heading}" for role, heading in names.items()]
    for command in (["inspect"], ["certify", *TREAT, *RANGE]):
        own = confbound(*command, "buses.csv", *flags, "--json")
        assert own.json == confbound(*command, "stays.csv", "--json").json


def test_a_role_that_is_given_twice_is_a_label_of_two_columns():
    Path("two.csv").write_text("x,y,action,reward,terminated\n0,0,a,1,1\n0,1,a,1,1\n1,0,a,1,1\n")
    flags = "--column", "state=x", "--column", "state=y"
    assert confbound("inspect", "two.csv", *flags, "--json").json["pairs"] == 3


def test_improve_leaves_the_old_policy_alone_when_nothing_is_certified():
    Path("new.csv").write_text("deployed")
    outcome = confbound("improve", "few.csv", *RANGE, "--output", "new.csv", code=3)
    assert outcome.fact("Verdict").startswith("NOT CERTIFIED")
    assert "new.csv is not written" in outcome.err
    assert "would settle it" in outcome.out
    assert Path("new.csv").read_text() == "deployed"


def test_certify_does_not_judge_a_policy_by_the_rows_that_chose_it():
    confbound("improve", "stays.csv", *RANGE, "--output", "new.csv")
    judge = "certify", "stays.csv", *RANGE, "--policy", "new.csv"
    assert "train_rows=1024 (--train-rows)" in " ".join(confbound(*judge, code=1).err.split())
    assert confbound(*judge, "--train-rows", 1024).fact("new.csv").endswith("better")


def test_what_was_declared_is_among_the_assumptions():
    STAYS.assign(doctor=STAYS["action"] + STAYS["reward"].astype(str)).to_csv("a.csv", index=False)
    judge = "certify", "a.csv", *TREAT, *RANGE, "--json"
    assert "'doctor'" in confbound(*judge, code=1).err
    assumed = confbound(*judge, "--ignore", "doctor", "--assume", "markov").json["assumptions"]
    assert "'doctor' is harmless" in assumed and "declared, the state holds all" in assumed


def test_a_failed_file_does_not_cost_the_report(monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cb.io, "write_policy", full_disk)
    outcome = confbound("improve", "stays.csv", *RANGE, "--output", "new.csv", "--json", code=1)
    assert "new.csv was not written" in outcome.err
    assert outcome.json["verdict"] == "better"


def test_ctrl_c_stops_the_work_and_writes_nothing(monkeypatch):
    stopped = threading.Event()

    def endless(progress, **_):
        os.kill(os.getpid(), signal.SIGINT)
        try:
            while not stopped.wait(0.01):
                progress("Choosing", 0)
        finally:
            stopped.set()

    monkeypatch.setattr(cb.logs, "improve", endless)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        confbound("improve", "few.csv", *RANGE, "--output", "new.csv", code=130)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert stopped.wait(10)
    assert not Path("new.csv").exists()


def test_labels_stay_text():
    evil = "\x1b[2J[bold]$x_{$"
    STAYS.replace({"ill": evil, "treat": f"={evil}"}).to_csv("evil.csv", index=False)
    for command in (["inspect"], ["improve", *RANGE, "--output", "new.csv"]):
        outcome = confbound(*command, "evil.csv", "--plot", "a.svg")
        assert "\x1b" not in outcome.out + outcome.err
        assert r"\x1b[2J[bold]$x_{$" in outcome.out


def test_numbers_with_gaps_are_only_labels():
    STAYS.replace({"ill": "0", "weak": "1", "well": "5", "dead": "7"}).to_csv("a.csv", index=False)
    assert confbound("inspect", "a.csv").err == ""


REFUSALS = [
    ([*JUDGE, "--discount", 1], "--return-range LO HI"),
    ([*JUDGE, "--discount", 1], "from 0.0000 to 1.0000"),
    ([*JUDGE, "--return-range", -1, 1], "--discount 0.95"),
    ([*JUDGE, "--discount", 1, "--return-range", 1, 0], "the lower first"),
    ([*JUDGE, "--discount", 1, "--return-range", 0, 0.5], "Row "),
    ([*JUDGE, *RANGE, "--confidence", 95], "--confidence must"),
    ([*JUDGE, *RANGE, "--train-rows", 10**6], "--train-rows must"),
    ([*JUDGE, *RANGE, *TREAT], "given twice"),
    ([*JUDGE, *RANGE, "--config", "new"], "no such configuration"),
    ([*JUDGE, *RANGE, "--current-config", "old"], "without --current-policy"),
    ([*JUDGE, *RANGE, "--cost", "treat.csv=1"], "--cost cannot"),
    ([*JUDGE, *RANGE, "--bound", "coupled"], "--bound cannot"),
    ([*JUDGE, *RANGE, "--horizon", 3], "--horizon cannot"),
    ([*JUDGE, "--discount", 1, "--cost-range", 0, 1], "the log has rewards"),
    (["improve", "bills.csv", "--discount", 1, "--return-range", -5, 5], "give --cost-range"),
    (["improve", "bills.csv", "--discount", 1], "from 0.0000 to 5.0000"),
    (["improve", "bills.csv", "--discount", 1, "--cost-range", -5, 0], "is minus a cost"),
    (["certify", "stays.csv", *RANGE], "at least one candidate"),
    (["certify", "wards.csv", *TREAT, *RANGE], "Give --config one of 'new', 'old'"),
    (["improve", "wards.csv", *RANGE, "--current-policy", "wait.csv"], "Give --current-config"),
    (["improve", "walk.csv", *RANGE], "--initial"),
    (["improve", "stays.csv", *RANGE, "--save", "a.npz"], "--save cannot"),
    (["improve", "stays.csv", *RANGE, "--change", "policy"], "--change cannot"),
    (["improve", "stays.csv", *RANGE, "--output", "stays.csv"], "overwrite an input"),
    (["improve", "stays.csv", *RANGE, "--fitted"], "--fitted cannot"),
    (["improve", "thermostat", "--ignore", "note"], "--ignore cannot"),
    (["inspect", "stays.csv", "--initial", "weak.csv"], "--initial cannot"),
    (["inspect", "stays.csv", "few.csv"], "must be the only PROBLEM"),
    (["tightness", "stays.csv"], "is a log"),
    (["improve", *PUMP, "--return-range", 0, 1], "it is for logs"),
    (["improve", "thermostat", "--config", "new"], "it is for logs"),
    (["certify", *PUMP, "--policy", NEW_RULE, "--seed", 0], "it is for logs"),
]


@pytest.mark.parametrize("arguments, message", REFUSALS, ids=[message for _, message in REFUSALS])
def test_refusals_name_their_cause(arguments, message):
    assert message in confbound(*arguments, code=1).err
