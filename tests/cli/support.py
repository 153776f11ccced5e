"""Runs the command line in this process, where compilations are shared between tests."""

import json
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import pytest

import confbound as cb
from confbound.cli import main
from tests import ROOT, oracle

TABLES = ROOT / "examples" / "pump"
MODELS = [TABLES / f"{name}.csv" for name in ("today", "filter", "bearings")]
OLD_RULE, NEW_RULE = TABLES / "run-to-failure.csv", TABLES / "service-early.csv"
PUMP = [*MODELS, "--discount", 0.98, "--current-policy", OLD_RULE]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} in JSON"))

    def fact(self, name):
        """What follows the name on the line that starts with it."""
        (line,) = (line for line in self.out.splitlines() if line.startswith(f"{name}  "))
        return line.removeprefix(name).strip()


def confbound(*arguments, code=0):
    out, err = StringIO(), StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert stop.value.code == code, err.getvalue()
    return Outcome(code, out.getvalue(), err.getvalue())


def pump():
    return cb.io.read_csv(MODELS, 0.98, policy=OLD_RULE)


def true_return(problem, pair):
    """By a linear solve in NumPy, which shares nothing with the commands."""
    return oracle.solve(problem.mdp, pair).J


def true_gain(problem, pair):
    return true_return(problem, pair) - true_return(problem, problem.pair)


def is_png(path):
    return Path(path).read_bytes().startswith(b"\x89PNG")
