"""The public names are those of interface.txt, and the packages keep to their layers."""

import ast
import inspect
import re
import subprocess
import sys

import confbound as cb
from tests import ROOT
from tests.public import interface

# A package may import only from those before it.
LAYERS = """
    numerics statistics trials transport metrics model values lipschitz bounds occupancy_shift
    robust families search optimize parametric continuous steps logs offpolicy problems io study
    plot cli
""".split()  # noqa: SIM905


def test_names_signatures_and_flags_are_pinned():
    assert interface() == (ROOT / "tests/interface.txt").read_text().splitlines()


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    assert sorted(re.findall(r"::: confbound\.(\w+)\n", reference)) == cb.__all__


def test_only_public_names_are_offered_for_completion():
    members = [getattr(cb, name) for name in cb.__all__]
    for module in [cb, *filter(inspect.ismodule, members)]:
        assert dir(module) == sorted(module.__all__), module.__name__


def imports():
    """Each module of the library, with each dotted name that it imports from the library."""
    for path in (ROOT / "confbound").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT / "confbound").with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("confbound"):
                for alias in node.names:
                    yield module, f"{node.module}.{alias.name}".removeprefix("confbound.")


def layer(name):
    return max((i for i, x in enumerate(LAYERS) if f"{name}.".startswith(f"{x}.")), default=-1)


def test_imports_point_one_way():
    upwards = [(x, y) for x, y in imports() if layer(y) > layer(x) and "__init__" not in x]
    assert upwards == []


def test_an_underscore_keeps_a_module_inside_its_package():
    def owner(name):
        return re.sub(r"(^|\.)_.*", r"\1", name)

    private = [(x, y) for x, y in imports() if owner(y) != y]
    assert private and [(x, y) for x, y in private if not x.startswith(owner(y))] == []
    modules = {path.stem for path in (ROOT / "confbound").rglob("[!_]*.py")}
    assert modules <= set(cb.__all__)


def test_use_changes_no_jax_setting_prints_nothing_and_loads_ott_late():
    script = """
import sys, jax
before = dict(jax.config.values)
import confbound as cb
[getattr(cb, name) for name in cb.__all__]
assert "ott" not in sys.modules
cb.sinkhorn_divergence([1.0, 0.0], [0.0, 1.0], cb.metrics.discrete(2))
assert "ott" in sys.modules and before.items() <= jax.config.values.items()
"""
    run = subprocess.run(
        [sys.executable, "-W", "error", "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (0, ""), run.stderr
    assert "Warning" not in run.stderr
