"""Tables of counts and of limits."""

from functools import partialmethod

import numpy as np
import pytest

import confbound as cb
from confbound.io._models import _layout
from confbound.model import all_rewards, dense

COUNTS = """state,action,next state,count,reward
new,run,new,900,100
new,run,worn,100,100
worn,run,worn,300,60
worn,run,broken,200,60
worn,service,new,400,-30
worn,service,worn,0,-30
broken,replace,new,40,-500
"""
LIMITS = """state,action,next state,lower,upper,reward
new,run,new,0.85,0.95,100
new,run,worn,5%,15%,100
worn,run,worn,0.5,0.7,60
worn,run,broken,0.3,0.6,-200
worn,service,new,1,1,-30
broken,replace,new,1,1,-500
"""
GAME = """state,action,next state,count,reward,terminated
play,bet,won,30,1,true
play,bet,lost,20,-1,true
play,bet,play,50,0,false
"""


@pytest.fixture
def read(tmp_path):
    def read(text, discount=0.9, **options):
        (tmp_path / "table.csv").write_text(text)
        return cb.io.read_uncertain(tmp_path / "table.csv", discount, **options)

    return read


@pytest.fixture(params=["dense", "sparse"])
def layout(request, monkeypatch):
    forced = partialmethod(_layout.Layout.__init__, dense=request.param == "dense")
    monkeypatch.setattr(_layout.Layout, "__init__", forced)


def by_state(problem, slots):
    config = problem.pair.config
    return np.asarray(
        dense(cb.Sparse(config.next_state, slots)) if isinstance(config, cb.Sparse) else slots
    )


def test_limits_are_read_as_written_and_hold_the_model(read, layout):
    problem, limits = read(LIMITS)
    assert problem.state_labels == ("new", "worn", "broken") and limits.basis == "proved"
    assert by_state(problem, limits.lower)[:2, 0].tolist() == [[0.85, 0.05, 0], [0, 0.5, 0.3]]
    assert by_state(problem, limits.upper)[:2, 0].tolist() == [[0.95, 0.15, 0], [0, 0.7, 0.6]]
    model = np.asarray(dense(problem.pair.config))
    assert model[1, 0] == pytest.approx([0, 0.58, 0.42])
    assert (by_state(problem, limits.lower) <= model).all()
    assert (model <= by_state(problem, limits.upper)).all() and limits.elsewhere is None


def test_counts_give_frequencies_and_a_listed_zero_stays_possible(read, layout):
    problem, limits = read(COUNTS + "new,run,new,1000,100\n", unlisted="impossible")
    assert np.asarray(dense(problem.pair.config))[0, 0] == pytest.approx([0.95, 0.05, 0])
    upper = by_state(problem, limits.upper)
    assert limits.basis == "statistical" and limits.elsewhere is None
    assert 0 < upper[1, 1, 1] < 0.03 and upper[1, 1, 2] == 0
    _, surer = read(COUNTS + "new,run,new,1000,100\n", unlisted="impossible", confidence=0.999)
    assert by_state(problem, surer.upper)[1, 1, 1] > upper[1, 1, 1]


@pytest.mark.parametrize(("unlisted", "paid"), [("same-reward", -30), (-7, -7)])
def test_an_unlisted_transition_pays_what_was_declared(read, layout, unlisted, paid):
    problem, limits = read(COUNTS, unlisted=unlisted)
    assert all_rewards(problem.mdp, 3)[1, 1].tolist() == [-30, -30, paid]
    assert 0 < limits.elsewhere[1, 1] < 0.05


def test_episodes_end_in_states_without_rows(read):
    problem, limits = read(GAME, 1.0, initial=[1, 0, 0])
    assert problem.mdp.terminal.tolist() == [False, True, True]
    assert float(cb.evaluate(problem.mdp, problem.pair).expected_return) == pytest.approx(0.2)
    assert limits.lower[0, 0, 1] < 0.3 < limits.upper[0, 0, 1]


def test_an_outcome_that_was_never_seen_can_keep_a_state_from_being_terminal(read):
    table = "s,a,s',n,r\nidle,wait,idle,9,0\nidle,wait,busy,0,5\nbusy,wait,busy,9,0\n"
    assert read(table, 1.0, unlisted="impossible")[0].mdp.terminal.tolist() == [False, True]


def test_a_terminal_state_may_have_counts_for_several_successors(read, layout):
    table = GAME + "won,bet,won,3,0,false\nwon,bet,lost,4,0,true\n"
    problem, _ = read(table, 1.0, unlisted="impossible", initial=[1, 0, 0])
    assert problem.mdp.terminal.tolist() == [False, True, True]
    assert float(cb.evaluate(problem.mdp, problem.pair).expected_return) == pytest.approx(0.2)


def test_rows_that_the_loader_adds_are_certain(read):
    table = GAME.replace("lost,20,-1", "play,20,1")
    problem, limits = read(table, unlisted=0)
    assert problem.state_labels == ("play", "won", "terminal")
    assert problem.pair.config[0, 0].tolist() == [0.5, 0, 0.5]
    assert limits.lower[1, 0].tolist() == [0, 0, 1] and limits.elsewhere[1, 0] == 0


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (COUNTS, {}, "leaves out some transitions"),
        (COUNTS, {"unlisted": "never"}, "cannot be 'never'"),
        (COUNTS.replace("200,60", "200,0"), {"unlisted": "same-reward"}, "row 5.*depends on"),
        (COUNTS.replace("900", "0.9"), {}, "row 2.*0, 1, 2"),
        (COUNTS.replace("900", "-9"), {}, "row 2.*0, 1, 2"),
        (COUNTS + "new,run,new,5,99\n", {}, "row 9.*another reward"),
        (COUNTS + "new,run,gone,5,0\n", {}, "row 9.*no row leaves"),
        (COUNTS.replace("worn,run,broken", "worn,Run,broken"), {}, "'run' and 'Run' look alike"),
        (COUNTS.replace("count", "p"), {}, "either a column 'count'"),
        (GAME.replace("lost", "play"), {}, "row 3.*another reward"),
        (GAME + "won,bet,won,3,0,false\n", {"unlisted": 0}, "row 5.*delete its rows"),
        (GAME.replace("terminated", "scenario"), {}, "names alternatives"),
        (LIMITS, {"confidence": 0.9}, "are for counts"),
        (LIMITS.replace("upper", "note"), {}, "both 'lower' and 'upper'"),
        (LIMITS.replace("5%,15%", "5,15"), {}, "row 3.*% sign"),
        (LIMITS.replace("5%,15%", "15%,5%"), {}, "row 3.*above the upper"),
        (LIMITS.replace("5%,15%", "20%,25%"), {}, "row 2.*more than 1"),
        (LIMITS.replace("5%,15%", "0,1%"), {}, "row 2.*less than 1"),
    ],
)
def test_faults_are_named(read, table, options, message):
    with pytest.raises(ValueError, match=message):
        read(table, **options)


@pytest.mark.parametrize("initial", [None, [1, 0, 0, 0]])
def test_counts_from_a_misspelt_state_are_refused(read, initial):
    table = COUNTS.replace("worn,run,broken", "warn,run,broken")
    with pytest.raises(ValueError, match=r"row 5 \(state 'warn'.*no row enters this state"):
        read(table, unlisted="impossible", initial=initial)


def test_a_state_that_no_row_enters_may_be_declared_as_a_start(read):
    table = COUNTS + "boxed,run,new,10,0\n"
    assert read(table, unlisted="impossible", initial=[0, 0, 0, 1])[0].mdp.initial[3] == 1
    problem, _ = read(table + "new,run,boxed,0,100\n", unlisted="impossible")
    assert problem.state_labels[3] == "boxed"


def test_the_other_readers_point_here(tmp_path):
    path = tmp_path / "counts.csv"
    path.write_text(COUNTS)
    for reader in (lambda: cb.io.read_csv(path, 0.9), lambda: cb.io.read_log(path)):
        with pytest.raises(ValueError, match="read_uncertain"):
            reader()
