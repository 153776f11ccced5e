"""Policies as labelled files."""

import csv
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import confbound as cb
from confbound.io._tables import escaped, unescaped
from tests.io.support import HEADER, MACHINE, write

AWKWARD = ["=1+1", "'=1+1", "+x", "-x", "@x", "-1", "1.50", "01", "1", " a", "a", "a ", "'a '", ""]
AWKWARD += ["'", "a,b", "a;b", 'say "hi"', "two\nlines", "a\rb", "\t=x", "# x", "état", "state"]


def labelled(states, actions):
    shape = len(states), len(actions)
    mdp = cb.ConfMDP(np.zeros(shape), 0.9, np.full(shape[0], 1 / shape[0]))
    pair = cb.Pair(np.full(shape, 1 / shape[1]), np.full((*shape, shape[0]), 1 / shape[0]))
    return cb.Problem(mdp, *cb.families.tabular(mdp, pair), states, actions)


@pytest.fixture
def machine(tmp_path):
    return cb.io.read_csv(write(tmp_path, MACHINE), 0.9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_awkward_labels_round_trip_exactly_and_are_no_formulas(tmp_path, dtype):
    problem, path = labelled(AWKWARD, AWKWARD), tmp_path / "policy.csv"
    policy = np.random.default_rng(0).dirichlet([0.2] * len(AWKWARD), len(AWKWARD)).astype(dtype)
    cb.io.write_policy(path, problem, policy)
    assert np.array_equal(cb.io.read_policy(path, problem), policy)
    with path.open(encoding="utf-8-sig", newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {cell for cell in cells if cell[0] in "=+-@\t\r"} == {"-1"}


def test_the_file_is_plain(tmp_path, machine):
    cb.io.write_policy(tmp_path / "policy.csv", machine, machine.pair.policy)
    assert (tmp_path / "policy.csv").read_text() == (
        "state,action,probability\nnew,run,1.0\nworn,run,0.5\nworn,service,0.5\nbroken,replace,1.0\n"
    )


def test_labels_that_a_spreadsheet_retyped_are_recognised(tmp_path):
    path = write(tmp_path, "state;action\n0,5;TRUE\n7;=x\n")
    policy = cb.io.read_policy(path, labelled(["007", "0.50"], ["true", "=x"]))
    assert policy.tolist() == [[0, 1], [1, 0]]


def test_states_with_nothing_to_decide_may_be_left_out(tmp_path):
    table = HEADER + "a,x,b,1,0\na,y,end,1,0\nb,x,end,1,1\nend,x,end,1,0\nend,y,end,1,0\n"
    path = write(tmp_path, "state,action\na,y\n", "policy.csv")
    problem = cb.io.read_csv(write(tmp_path, table), 0.9)
    assert cb.io.read_policy(path, problem).tolist() == [[0, 1], [1, 0], [0.5, 0.5]]
    costly = cb.io.read_csv(write(tmp_path, table.replace("end,y,end,1,0", "end,y,end,1,-1")), 0.9)
    with pytest.raises(ValueError, match="no row gives an action for the state 'end'"):
        cb.io.read_policy(path, costly)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("state,action\nnew,run\n", "no row gives an action for the state 'worn'"),
        ("state,action\nworn,replace\n", "row 2.*'replace' is not available"),
        ("state,action\nworn,pray\n", "row 2: the action 'pray' is not in the problem"),
        ("state,action\nworn,run\nworn,service\n", "row 3.*add a probability column"),
        ("state,action,p\nworn,run,0.5\nworn,run,0.5\n", "row 3.*listed twice"),
        ("state,action,p\nworn,run,0.5\n", "row 2.*sum to 0.5"),
        ("state,action,p\nworn,run,2\nworn,service,-1\n", "row 3.*not a probability"),
    ],
)
def test_refused_files(tmp_path, machine, text, cause):
    with pytest.raises(ValueError, match=f"policy.csv.*{cause}"):
        cb.io.read_policy(write(tmp_path, text, "policy.csv"), machine)


@pytest.mark.parametrize(
    "policy, cause",
    [
        (np.ones((3, 2)) / 2, "must have shape"),
        (np.ones((3, 3)) / 3, "'service' in state 'new'"),
        (np.eye(3) * np.nan, "not a probability"),
    ],
)
def test_a_bad_policy_leaves_the_old_file(tmp_path, machine, policy, cause):
    path = write(tmp_path, "precious", "policy.csv")
    with pytest.raises(ValueError, match=cause):
        cb.io.write_policy(path, machine, policy)
    assert path.read_text() == "precious"


def test_the_problem_must_be_a_problem(tmp_path, machine):
    with pytest.raises(ValueError, match="must be a Problem, not ConfMDP"):
        cb.io.read_policy(tmp_path / "policy.csv", machine.mdp)


@pytest.mark.parametrize(
    "label", ["a;=1+1", "a; @x", 'a;"+1+cmd', "a\t-2*3", "a,=1", "a\n=1", "a;'=1"]
)
@pytest.mark.parametrize("ending", [".csv", ".tsv"])
def test_no_separator_turns_part_of_a_label_into_a_formula(tmp_path, label, ending):
    rows = {"state": [label], "action": label, "next state": label, "probability": 1, "reward": 0}
    problem, path = cb.io.read_csv(pd.DataFrame(rows), 0.9), tmp_path / f"policy{ending}"
    cb.io.write_policy(path, problem, [[1.0]])
    cells = re.split(r"[,;|\t\r\n]", path.read_text())
    assert not any(cell.lstrip(' "').startswith(tuple("=+-@")) for cell in cells)
    assert cb.io.read_policy(path, problem).tolist() == [[1.0]]


@settings(max_examples=500, derandomize=True, database=None)
@given(st.text("a1;,\t \"'=-)", max_size=6))
def test_every_escaped_label_reads_back(label):
    assert unescaped(escaped(label)) == label


def test_labels_made_of_numbers_are_written_as_they_are():
    assert [escaped(x) for x in ("(3, -1)", "(-0.5,-2, 4)")] == ["(3, -1)", "(-0.5,-2, 4)"]
