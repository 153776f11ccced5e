"""Removes each rounding margin in turn, and reports those that no test misses.

A margin is a line of the library that calls one of the functions in `WITHOUT`.
"""

import ast
import contextlib
import io
import sys
from collections import defaultdict
from pathlib import Path

import jax
import pytest

import confbound as cb
from tests import (
    ROOT,
    conftest,  # noqa: F401
)

TESTS = [
    str(path)
    for name in ("test_allowance.py", "test_margins.py", "test_theorem_biases.py")
    for path in sorted((ROOT / "tests").rglob(name))
]
WITHOUT = {
    "growth": lambda margin, *_: 0 * margin,
    "round_up": lambda _, value, *__: value,
    "underflow": lambda *_: 0.0,
    "narrowing": lambda *_: 0.0,
}


def margins():
    for path in sorted((ROOT / "confbound").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in WITHOUT:
                yield str(path), node.lineno


class Mutator:
    """A pytest plugin that notes which tests reach which margins, and can remove one."""

    def __init__(self):
        self.removed = self.running = None
        self.reached = defaultdict(set)
        for name in cb.__all__:
            getattr(cb, name)
        for name, module in list(sys.modules.items()):
            for function in WITHOUT.keys() & vars(module) if name.startswith("confbound") else ():
                setattr(module, function, self.watched(function, getattr(module, function)))

    def watched(self, name, function):
        def call(*arguments):
            caller = sys._getframe(1)
            margin = caller.f_code.co_filename, caller.f_lineno
            self.reached[margin].add(self.running)
            result = function(*arguments)
            return WITHOUT[name](result, *arguments) if margin == self.removed else result

        return call

    def pytest_runtest_setup(self, item):
        self.running = item.nodeid
        jax.clear_caches()

    def passes(self, tests):
        with contextlib.redirect_stdout(io.StringIO()):
            options = "-x", "--assert=plain", "--disable-plugin-autoload", "--jax-defaults"
            return pytest.main([*options, *tests], [self]) == pytest.ExitCode.OK


def main():
    mutator = Mutator()
    if not mutator.passes(TESTS):
        sys.exit("The tests fail as they are.")
    reached = {margin: set(tests) for margin, tests in mutator.reached.items()}
    survivors = 0
    for margin in margins():
        if sys.argv[1:] and not any(part in f"{margin[0]}:{margin[1]}" for part in sys.argv[1:]):
            continue
        mutator.removed = margin
        # The narrowest test is the likeliest to have been written for it.
        tests = sorted(reached.get(margin, ()), key=lambda x: sum(x in y for y in reached.values()))
        survives = not tests or mutator.passes(tests)
        survivors += survives
        verdict = "NO TEST FAILS" if survives else mutator.running.partition("::")[2]
        print(f"{Path(margin[0]).relative_to(ROOT)}:{margin[1]}: {verdict}", flush=True)
    sys.exit(bool(survivors))


if __name__ == "__main__":
    main()
