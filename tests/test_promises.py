"""Programs written against a release keep working, and the files that it saved still open.

released/ records each release: its interface, and the checksums of its examples and saved files.
"""

import ast
import hashlib
import re

import numpy as np
import pandas as pd
import pytest

import confbound as cb
from tests import ROOT
from tests.public import interface

RELEASED = ROOT / "tests" / "released"
FIXTURES = ROOT / "tests" / "fixtures"


def parsed(lines):
    """For each name: its positional parameters, its keyword-only ones, and attributes or flags."""
    entries = {}
    for line in lines:
        name, signature, rest = re.fullmatch(
            r"(confbound \w+|[\w.]+)(\(.*\))?(.*)", line.strip()
        ).groups()
        arguments = ast.parse(f"def f{signature or '()'}: ...").body[0].args
        defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
        positional, keywords = (
            [(x.arg, default and ast.unparse(default)) for x, default in zip(*both, strict=True)]
            for both in ((arguments.args, defaults), (arguments.kwonlyargs, arguments.kw_defaults))
        )
        entries[name] = positional, keywords, set(rest.split())
    return entries


def losses(old_lines, new_lines):
    """The names whose old uses might not work any more."""
    new = parsed(new_lines)

    def kept(name, positional, keywords, members):
        if name not in new:
            return False
        new_positional, new_keywords, new_members = new[name]
        old_parameters, parameters = {*positional, *keywords}, {*new_positional, *new_keywords}
        return (
            new_positional[: len(positional)] == positional
            and old_parameters <= parameters
            and all(default is not None for _, default in parameters - old_parameters)
            and members <= new_members
        )

    return [name for name, entry in parsed(old_lines).items() if not kept(name, *entry)]


@pytest.mark.parametrize("record", sorted(path.name for path in RELEASED.glob("interface*.txt")))
def test_the_released_interface_is_all_still_there(record):
    assert losses((RELEASED / record).read_text().splitlines(), interface()) == []


@pytest.mark.parametrize(
    ("new", "lost"),
    [
        ("f(a, b=1, d=3, *, c=2, e=4) .x .y .z", False),
        ("g(a, b=1, *, c=2) .x .y", True),
        ("f(a, d=3, b=1, *, c=2) .x .y", True),
        ("f(a, *, b=1, c=2) .x .y", True),
        ("f(a, b=0, *, c=2) .x .y", True),
        ("f(a, b=1) .x .y", True),
        ("f(a, b=1, *, c=2, needed) .x .y", True),
        ("f(a, b=1, *, c=2) .x", True),
    ],
)
def test_an_interface_may_gain_and_not_lose(new, lost):
    assert bool(losses(["f(a, b=1, *, c=2) .x .y"], [new])) == lost


def test_released_files_are_kept_as_they_were():
    """An example may change, once a copy is in released/examples/, where the tests run it."""
    for line in (RELEASED / "checksums.txt").read_text().splitlines():
        checksum, name = line.split()
        path = RELEASED / name if (RELEASED / name).exists() else ROOT / name
        assert hashlib.sha256(path.read_bytes()).hexdigest() == checksum, name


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
        for key in old:
            np.testing.assert_array_equal(new[key], old[key], key, strict=True)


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
