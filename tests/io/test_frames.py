"""Every reader takes a DataFrame and `columns`, and a frame's types change no result."""

import numpy as np
import pandas as pd
import pytest

import confbound as cb
from tests.io.support import MACHINE, same_problem, save_as, write

OPTIONS = {
    "policy": pd.DataFrame({"State": ["worn"], "action": ["service"]}),
    "initial": pd.DataFrame({"state": ["worn", "new"], "probability": [0.25, 0.75]}),
    "coordinates": pd.DataFrame({"state": ["broken", "new", "worn"], "wear": [3, 0, 1]}),
}
OFFERS = pd.DataFrame(
    {"age": [31, 58], "offer": ["call", "email"], "spent": [1, 2], "odds": 0.5, "sent": [9, 8]}
)


def test_options_may_be_frames(tmp_path):
    path = write(tmp_path, MACHINE)
    problem = cb.io.read_csv(path, 0.9, **OPTIONS)
    assert problem.pair.policy.tolist() == np.eye(3).tolist()
    assert problem.mdp.initial.tolist() == [0.75, 0.25, 0]
    assert problem.mdp.state_metric.points.tolist() == [0, 1, 3]
    files = {name: save_as(tmp_path / f"{name}.csv", frame) for name, frame in OPTIONS.items()}
    assert same_problem(problem, cb.io.read_csv(path, 0.9, **files))


def test_a_policy_may_have_headings_of_its_own(tmp_path):
    problem = cb.io.read_csv(write(tmp_path, MACHINE), 0.9)
    frame = pd.DataFrame({"wear": ["worn"], "do": ["service"]})
    policy = cb.io.read_policy(frame, problem, columns={"state": "wear", "action": "do"})
    assert policy.tolist() == np.eye(3).tolist()


def test_the_weights_of_a_policy_may_be_a_frame():
    weights = {"layer": 1, "unit": ["a", "b"], "input": ["age", ""], "category": ""}
    weights = pd.DataFrame(weights | {"weight": [0.1, 5.0]})
    found = cb.io.apply_policy(weights, pd.DataFrame({"age": [50]}))
    assert found.to_numpy().tolist() == [[0.5, 0.5]]


def test_decisions_name_their_columns_as_a_log_does():
    columns = {"action": "offer", "cost": "spent", "time": "sent"}
    data = cb.io.read_decisions(OFFERS, features=["age"], columns=columns, probability="odds")
    assert data.costs and data.reward.tolist() == [-1, -2]
    assert data.action_labels == ("call", "email")
    with pytest.raises(ValueError, match="action is given both in columns and by keyword"):
        cb.io.read_decisions(OFFERS, features=["age"], columns=columns, action="offer")


@pytest.mark.parametrize("dtype", [object, "string", "string[pyarrow]", "category"])
def test_text_may_be_stored_in_any_way(dtype):
    steps = {"state": [" 007", "7", "7"], "action": "go", "reward": ["0,5", "1.200,5", "2"]}
    frame = pd.DataFrame(steps | {"terminated": ["yes", None, "yes"]}).astype(dtype)
    with pytest.warns(UserWarning, match="look alike"):
        log = cb.io.read_log(frame)
    assert log.state_labels == ("007", "7") and log.reward.tolist() == [0.5, 1200.5, 2]
    assert log.terminated.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("last", "outcome"),
    [
        ("0,5", 1250),
        ("0.5", 1.25),
        ("2", "could have a decimal mark"),
        ("1e999", "not a finite"),
        ("1.000e3", 1.25),
    ],
)
def test_the_last_of_many_rows_can_settle_the_decimal_mark(tmp_path, last, outcome):
    rows = ["state;action;reward;terminated", *["a;go;1.250;1"] * 40, f"a;go;{last};1"]
    path = write(tmp_path, "\n".join(rows))
    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            cb.io.read_log(path)
    else:
        assert cb.io.read_log(path).reward[0] == outcome


def test_odd_rows_are_treated_alike_where_pandas_starts_a_new_block(tmp_path):
    """pandas parses a power of two of rows at a time. With 100 columns, that is 8,192."""
    header = "state,action,next state,probability,reward" + "," * 90
    rows = [header, *["x,go,x,0,0" + "," * 90] * 8191, "{}", "x,go,x,1,3"]
    for odd in ("", "# a comment"):
        problem = cb.io.read_csv(write(tmp_path, "\n".join(rows).format(odd)), 0)
        assert cb.evaluate(problem.mdp, problem.pair).expected_return == 3
    with pytest.raises(ValueError, match="row 8193: more cells"):
        cb.io.read_csv(write(tmp_path, "\n".join(rows).format("x,go,x,0" + ",0" * 200)), 0)


def test_a_note_may_end_in_half_of_an_emoji():
    notes = pd.Series(["ok \ud83d", "fine"], dtype=object)
    frame = pd.DataFrame(
        {"state": 0, "action": 0, "reward": [1, 2], "terminated": 1, "note": notes}
    )
    assert cb.io.read_log(frame).reward.tolist() == [1, 2]
