"""What is released keeps working: interface.txt may gain lines and options, and never lose them."""

import ast
import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import typer.main

import confbound as cb
from confbound.cli._app import app

ROOT = Path(__file__).parents[1]
# A package may import only from those before it, and from the helpers named with an underscore.
LAYERS = [
    *("transport", "metrics", "model", "values", "lipschitz", "bounds", "occupancy_shift"),
    *("optimize", "families", "continuous", "problems", "io", "study", "plot", "cli"),
]


def public_names():
    for name in cb.__all__:
        value = getattr(cb, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{inner}", getattr(value, inner)) for inner in value.__all__)
        else:
            yield name, value


def describe(name, value):
    if name in ("metrics.Metric", "families.Family"):
        return name
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
    ]
    signature = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))
    if not dataclasses.is_dataclass(value):
        return name + signature
    attributes = [field.name for field in dataclasses.fields(value)]
    attributes += [key for key, member in vars(value).items() if isinstance(member, property)]
    shown = " ".join(f".{key}" for key in attributes if not key.startswith("_"))
    returned_only = name in ("Advantages", "Evaluation", "Improvement")
    return f"{name}{'' if returned_only else signature} {shown}"


def interface():
    lines = [describe(*item) for item in public_names()]
    for name, command in typer.main.get_command(app).commands.items():
        lines.append(" ".join(["confbound", name, *(x for p in command.params for x in p.opts)]))
    return lines


def test_names_signatures_and_flags_are_pinned():
    assert interface() == (ROOT / "tests/interface.txt").read_text().splitlines()


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name, _ in public_names() if not re.search(rf"`{name}[`(]", reference)] == []


def test_imports_point_one_way():
    for path in (ROOT / "confbound").rglob("*.py"):
        package = path.relative_to(ROOT / "confbound").parts[0].removesuffix(".py")
        if package == "__init__":
            continue
        allowed = LAYERS[: LAYERS.index(package) + 1] if package in LAYERS else []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("confbound"):
                targets = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert all(x in allowed or x not in LAYERS for x in targets), (path, node.module)


def test_use_changes_no_jax_setting_prints_nothing_and_loads_ott_late():
    script = """
import sys, jax
before = dict(jax.config.values)
import confbound as cb
[getattr(cb, name) for name in cb.__all__]
assert "ott" not in sys.modules
cb.wasserstein([1.0, 0.0], [0.0, 1.0], cb.metrics.matrix([[0, 1], [1, 0]]))
assert "ott" in sys.modules and dict(jax.config.values) == before
"""
    run = subprocess.run(
        [sys.executable, "-W", "error", "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (0, ""), run.stderr
    assert "Warning" not in run.stderr
