"""A pandas object is read by its labels, and numbers that could be labels get a warning."""

import jax
import numpy as np
import pandas as pd
import pytest

import confbound as cb

POLICY = pd.DataFrame({"y": [1, 0.25], "x": [0, 0.75]}, index=["b", "a"])


@pytest.fixture
def table(tmp_path):
    rows = [(state, action, state, 1, 0) for state in "ab" for action in "xy"]
    headings = ["state", "action", "next_state", "probability", "reward"]
    pd.DataFrame(rows, columns=headings).to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


def test_a_loaders_options_and_a_written_policy(table, tmp_path):
    initial, places = pd.Series({"b": 0.875, "a": 0.125}), pd.Series({"b": 5.0, "a": 1.0})
    problem = cb.io.read_csv(table, 0.5, policy=POLICY, initial=initial, coordinates=places)
    assert problem.mdp.initial.tolist() == [0.125, 0.875]
    assert problem.mdp.state_metric.points.ravel().tolist() == [1, 5]
    cb.io.write_policy(tmp_path / "policy.csv", problem, POLICY)
    for policy in problem.pair.policy, cb.io.read_policy(tmp_path / "policy.csv", problem):
        np.testing.assert_allclose(policy, [[0.75, 0.25], [0, 1]])
    with pytest.raises(ValueError, match=r"initial must list each label once.*'b', 'c'"):
        cb.io.read_csv(table, 0.5, initial=pd.Series({"a": 0.5, "c": 0.5}))


def test_a_policy_on_a_log_whose_actions_start_at_one():
    actions = np.random.default_rng(0).integers(1, 3, 400)
    rows = {"state": 0, "action": actions, "reward": 1.0 * (actions == 2), "terminated": True}
    log, key = cb.io.read_log(pd.DataFrame(rows)), jax.random.key(0)
    options = {"discount": 1, "return_range": (0, 1)}
    certificate = cb.logs.certify(log, pd.DataFrame({2: [0.0], 1: [1.0]}), key, **options)
    assert certificate.lower <= -0.5 <= certificate.upper < 0
    with pytest.raises(ValueError, match="positions from 0"):
        cb.logs.certify(log, [1], key, **options)
