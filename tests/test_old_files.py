"""The files that each release saved still open, whole."""

import json

import numpy as np
import pandas as pd
import pytest

import confbound as cb
from tests import ROOT

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.mark.parametrize(
    ("name", "expected_return"),
    [
        ("dense", 3288.3815033918745),
        ("sparse", 363.7603305785122),
        ("euclidean", 4.132170767195898),
        ("graph", 4.194230690917853),
        ("matrix", 4.236531734466553),
    ],
)
def test_files_of_version_1_open_whole(name, expected_return, tmp_path):
    """The returns are those that the release computed. Saving again must lose nothing."""
    problem = cb.io.load(FIXTURES / f"version_1_{name}.npz")
    found = cb.evaluate(problem.mdp, problem.pair).expected_return
    assert found == pytest.approx(expected_return, rel=1e-6)
    cb.io.save(tmp_path / "again.npz", problem)
    with np.load(FIXTURES / f"version_1_{name}.npz") as old, np.load(tmp_path / "again.npz") as new:
        assert sorted(old) == sorted(new)
        assert (old["confbound_version"], new["confbound_version"]) == (1, 3)
        before, after = (json.loads(file["description"].tobytes()) for file in (old, new))
        after.pop("storage_error", None)
        assert before == after
        for key in set(old) - {"confbound_version", "description"}:
            np.testing.assert_array_equal(new[key], old[key], key, strict=True)


def test_a_file_with_a_copy_of_a_state_opens_and_no_table_may_miss_the_copy():
    problem = cb.io.load(FIXTURES / "version_1_copies.npz")
    assert problem.state_labels == ("new", "worn", "new (via b)")
    assert cb.evaluate(problem.mdp, problem.pair).expected_return == pytest.approx(805.859375)
    rows = {"state": ["new"], "action": ["run"], "reward": [100]}
    with pytest.raises(ValueError, match=r"not its copy 'new \(via b\)'"):
        cb.io.read_reward(pd.DataFrame(rows), problem)
    with pytest.raises(ValueError, match=r"not its copy 'new \(via b\)'"):
        cb.io.read_config(pd.DataFrame(rows | {"next state": ["new"], "probability": [1]}), problem)


def test_a_released_policy_file_opens():
    saved = cb.io.load(FIXTURES / "version_1_graph.npz")
    labels = ["=a", " é", "#1", "*"], ["go", "-stop"]
    problem = cb.Problem(saved.mdp, saved.family, saved.params, *labels)
    policy = cb.io.read_policy(FIXTURES / "version_1_policy.csv", problem)
    assert policy.tolist() == [[1, 0], [0.25, 0.75], [1 / 3, 2 / 3], [0, 1]]


def test_files_of_version_3_open_whole():
    """A machine that is serviced, for 30, on one day in eleven."""
    problem = cb.io.load(FIXTURES / "version_3_average.npz")
    assert problem.costs and problem.mdp.average and problem.state_labels == ("new", "worn")
    assert float(cb.evaluate(problem.mdp, problem.pair).expected_return) == pytest.approx(-30 / 11)


def test_a_released_policy_on_features_opens():
    rows = pd.DataFrame({"age": [50, None], "plan": ["gold", "gold"]})
    hidden = np.tanh([0.01 * 50 + 0.5 - 1, 2 + 0.5 - 1])
    found = cb.io.apply_policy(FIXTURES / "version_3_rule.csv", rows)
    np.testing.assert_allclose(found["call"], 1 / (1 + np.exp(1 - 3 * hidden)))
