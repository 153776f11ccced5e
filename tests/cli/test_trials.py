"""`confbound trials`, on tables as labs keep them."""

import re

import numpy as np
import pandas as pd
import pytest

import confbound as cb
from confbound.io._trials._arrangement import _is_arranged, differ
from tests.cli.support import confbound, is_png

OLD, NEW = np.random.default_rng(0).random((2, 12)).round(2) * 0.2 + [[0], [0.8]]
PAIRS = pd.DataFrame({"current": OLD, "candidate": NEW})
TRIALS = PAIRS.rename(columns={"current": "v1", "candidate": "v2"}).melt(
    var_name="Policy", value_name="Score", ignore_index=False
)
TWICE = pd.concat([PAIRS, PAIRS])
EACH_SORTED = PAIRS.apply(np.sort)
RANGE = "--return-range", 0, 1
IN_ORDER = *RANGE, "--budget", 50
V1 = *RANGE, "--current", "v1"
MANY = pd.concat([TRIALS, TRIALS]).sort_values("Policy", kind="stable")


@pytest.fixture
def trials(tmp_path):
    def run(table, *options, code=0):
        text = table if isinstance(table, str) else table.to_csv(index=False)
        (tmp_path / "results.csv").write_text(text)
        return confbound("trials", tmp_path / "results.csv", *options, code=code)

    return run


def ends(found):
    return pytest.approx([float(found.lower), float(found.upper)])


def reported(outcome):
    return [outcome.json["lower"], outcome.json["upper"]]


def in_order(current, candidate, **options):
    test = cb.trials.sequential(**{"budget": 50, "return_range": (0, 1)} | options)
    return ends(test.replay(current, candidate)[0].certificate)


def test_both_layouts_give_the_sequential_test(trials, tmp_path):
    by_seed = TRIALS.assign(seed=TRIALS.index).iloc[np.r_[0:12, 23:11:-1]]
    for table, *options in [
        (PAIRS,),
        ("Grasping\n\n" + PAIRS.to_csv(sep=";", decimal=",", header=["Baseline", "NEW"]),),
        (PAIRS.set_axis(["a", "b"], axis=1), "--current", "a", "--candidate", "b"),
        (TRIALS, "--current", "v1"),
        (by_seed, "--current", "v1"),
        (TRIALS.rename(columns={"Score": "x"}), "--current", "v1", "--column", "outcome=x"),
    ]:
        assert reported(trials(table, *IN_ORDER, *options, "--json")) == in_order(OLD, NEW)
    shown = trials(PAIRS, *IN_ORDER, "--plot", tmp_path / "gain.png")
    assert (shown.fact("Verdict"), shown.fact("Pairs")) == ("better", "12, of a budget of 50")
    assert is_png(tmp_path / "gain.png")


def test_the_status_says_whether_to_release(trials):
    assert trials(PAIRS, *IN_ORDER, "--lower-is-better", code=3).fact("Verdict") == "worse"
    alike = PAIRS.assign(candidate=OLD)
    assert trials(alike, *IN_ORDER, code=3).fact("Verdict") == "cannot tell"
    assert trials(alike, *IN_ORDER, "--margin", 0.8).fact("Verdict").startswith("no worse")


def test_a_gap_is_a_lost_trial_and_a_gap_at_the_end_waits(trials):
    found = trials(
        PAIRS.to_csv(index=False).replace(f",{NEW[3]}", ",") + "0.1,\n", *IN_ORDER, "--json"
    )
    assert reported(found) == in_order(OLD, np.where(np.arange(12) == 3, None, NEW))
    assert (found.json["candidate"]["lost"], found.json["waiting"]) == (1, 2)


def test_every_candidate_in_the_table_shares_the_risk(trials):
    table = pd.concat([TRIALS, TRIALS[:3].assign(Policy="v3")])
    found = trials(table, *IN_ORDER, "--current", "v1", "--candidate", "v2", "--json")
    assert reported(found) == in_order(OLD, NEW, confidence=0.975)
    table = PAIRS.assign(v3=OLD, v4=NEW, seconds=30 + OLD, note="fine")
    found = trials(table, *IN_ORDER, "--ignore", "v4", "--json")
    assert reported(found) == in_order(OLD, NEW, confidence=0.975)
    assert found.json["rivals"] == ["v3"]


def test_tasks_that_share_their_seeds_are_one_pair(trials):
    table = pd.concat([PAIRS.assign(task=x, seed=range(12)) for x in ("fold", "pick")])
    found = trials(table, *RANGE, "--budget", 100, "--json")
    assert reported(found) == in_order(OLD, NEW) and found.json["tasks"] == 2


@pytest.mark.slow
def test_tasks_in_turn_and_wins(trials):
    table = PAIRS.assign(task=["fold", "pick"] * 6, seed=range(12))
    found = trials(table, *IN_ORDER, "--json")
    assert reported(found) == in_order(OLD.reshape(6, 2), NEW.reshape(6, 2), tasks=2)
    for options in ("--budget", 50), ():
        found = trials(1e6 * PAIRS, "--wins", *options)
        assert found.fact("Verdict") == "wins more often" and "nothing about the mean" in found.out


def test_rows_in_no_known_order_get_the_bound_for_two_lists(trials, tmp_path):
    results = ["Success"] * 55 + ["FAIL"] * 45 + ["yes"] * 82 + ["no"] * 17 + [""]
    table = pd.DataFrame({"policy": ["baseline"] * 100 + ["ours"] * 100, "result": results})
    found = trials(table, "--json", "--plot", tmp_path / "gain.png")
    worst, best = (
        cb.certify_returns(np.arange(100) < 55, np.arange(100) < x, return_range=(0, 1))
        for x in (82, 83)
    )
    assert reported(found) == ends(cb.Interval(worst.lower, best.upper))
    assert (found.json["verdict"], found.json["method"]) == ("better", "two lists")


def test_pairs_in_no_known_order_stay_pairs_unless_they_are_declared_independent(trials):
    paired = cb.certify_returns(OLD, NEW, return_range=(0, 1), paired=True)
    assert reported(trials(PAIRS, *RANGE, "--json")) == ends(paired)
    found = trials(PAIRS, *RANGE, "--unpaired", "--json")
    assert reported(found) == ends(cb.certify_returns(OLD, NEW, return_range=(0, 1)))


def test_gaps_that_a_sort_has_moved_to_the_foot_are_still_lost_trials(trials):
    table = pd.DataFrame({"current": [0.5] * 40, "candidate": [1.0] * 20 + [np.nan] * 20})
    assert trials(table, *RANGE, "--unpaired", "--json", code=3).json["candidate"]["lost"] == 20


def test_seeds_that_only_some_trials_share_still_make_pairs(trials):
    seeds = np.r_[0:12, 0:3, 20:29]
    found = trials(TRIALS.assign(seed=seeds), *RANGE, "--current", "v1", "--json", code=3)
    assert found.json["method"] != "two lists" and found.json["current"]["lost"] == 9


def test_numbers_may_start_again_each_day_and_the_last_pairs_may_wait(trials):
    days = np.repeat(["2026-03-02", "2026-03-03"], 7)
    table = PAIRS.reindex(range(14)).assign(date=days, trial=np.arange(14) % 7)
    found = trials(table, *IN_ORDER, "--json")
    assert reported(found) == in_order(OLD, NEW) and found.json["waiting"] == 4


def test_columns_in_random_order_are_seldom_taken_for_tasks():
    random, alarms = np.random.default_rng(0), 0
    for chances in [0.5, 0.5], [0.97, 0.02, 0.01], [0.1] * 10:
        for size in 6, 20, 200:
            for codes in random.choice(len(chances), (1000, size), p=chances):
                alarms += _is_arranged(codes, 1e-4)
            for codes in random.choice(len(chances), (50, size), p=chances):
                alarms += differ(codes, np.arange(size) % 2)
    assert alarms <= 4


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (PAIRS, (), "Give --return-range"),
        (PAIRS.round(), (), "Give --return-range"),
        (PAIRS, ("--return-range", 0, 0.5), "row 2: the outcome 0.972 is outside"),
        (PAIRS.sort_values("candidate"), IN_ORDER, "sorted or grouped.*leave out --budget"),
        (PAIRS.assign(trial=range(12, 0, -1)), IN_ORDER, "row 3: the trial is earlier"),
        (PAIRS.assign(seed=7), IN_ORDER, "row 3: this seed has been tried before"),
        (PAIRS.assign(task=["a"] * 11 + ["b"]), RANGE, "some tasks have more trials"),
        (PAIRS.assign(task=["pick", "Pick", "place"] * 4), RANGE, "'pick' and 'Pick' look alike"),
        (TRIALS.assign(robot=TRIALS["Policy"]), V1, "differ in 'robot'.*--ignore robot"),
        (MANY.assign(load=np.arange(48) * 0.7), V1, "differ in 'load'"),
        (TRIALS.assign(date=["2026-03-02"] * 12 + ["2026-03-09"] * 12), V1, "differ in 'date'"),
        (MANY.assign(task=[*"a" * 21, *"b" * 24, *"aaa"]), V1, "whole rounds so far.$"),
        ("current,candidate\n90%,40%\n", ("--return-range", 0, 100), "'90%' is read as a share"),
        ("current,candidate\n4/5,1/5\n", ("--return-range", 0, 5), "'4/5' is read as a share"),
        (PAIRS, ("--return-range", 0, 100, "--margin", 5), "seem to be in another unit"),
        ("current,candidate\nfail,ok\n", ("--lower-is-better",), "'fail' already says"),
        (PAIRS.assign(note=[""] * 11 + ["Mean"]), RANGE, "row 13: 'Mean' marks a summary"),
        (PAIRS.set_axis(["a", "b"], axis=1), RANGE, "--current and --candidate"),
        (TRIALS, RANGE, "has the policies 'v1', 'v2'. Say by --current"),
        (TRIALS, ("--current", "v1", "--wins"), "Wins need pairs"),
        ("current,candidate\nyes,aborted\n", (), "row 2: 'aborted' is no number"),
        ("current,candidate\nok,x\n", (), "row 2: 'x' is no number, and not plainly"),
        ("current,candidate\nlost,ok\n", (), "row 2: 'lost' is no number"),
        (TWICE.assign(scene=np.arange(24) // 12), IN_ORDER, "'scene' come in blocks.*task=scene"),
        (TWICE.assign(scene=np.arange(24) // 2), RANGE, "'scene' come in blocks"),
        (TWICE.assign(scene=np.arange(24) % 8), IN_ORDER, "'scene' come in blocks or take turns"),
        (PAIRS, (*RANGE, "--ignore", "scene"), "no column 'scene'"),
        (EACH_SORTED, ("--wins", "--budget", 50), "sorted or grouped"),
        (EACH_SORTED, ("--wins",), "Both policies' outcomes look sorted"),
        (
            TWICE.assign(task=np.arange(24) // 12, seed=TWICE.index),
            ("--wins",),
            "share their seeds",
        ),
        (
            PAIRS.assign(task=[*"abc"] * 4, seed=np.arange(12) // 2),
            RANGE,
            "some tasks share a seed",
        ),
        ("current,candidate\n1,\n", IN_ORDER, "no finished pair"),
    ],
)
def test_what_could_void_the_certificate_is_named(trials, table, options, message):
    assert re.search(message, trials(table, *options, code=1).err)
