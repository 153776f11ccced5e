"""The code in the manual and in the docstrings runs, and says what it is claimed to."""

import doctest
import inspect
import re

import pytest
from matplotlib import pyplot

from tests import ROOT
from tests.public import public_names


def test_readme(run_page):
    names = run_page("README.md")
    assert names["result"].returns[[0, -1]] == pytest.approx([33.33, 99.83], abs=0.005)
    assert float(names["certificate"].lower) == pytest.approx(66.5, abs=0.005)


@pytest.mark.parametrize(
    ("page", "claim"),
    [
        ("getting-started.md", lambda names: list(names["ranking"]) == ["buy", "lease"]),
        ("your-model.md", lambda names: names["certificate"].improves),
        ("decisions.md", lambda names: names["result"].certified.sum() > 0),
        ("guarantee.md", lambda names: 0 < 10 - names["certificate"].lower < 2e-4),
        ("episodes.md", lambda names: names["best"].returns[-1] == pytest.approx(14 / 17)),
        ("continuous.md", lambda names: names["certificate"].improves),
        pytest.param(
            "training.md",
            lambda names: (
                (names["states"].certified > 0).all() and names["result"].margins.min() > 0
            ),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "continuous-theorems.md",
            lambda names: names["certificate"].penalty < 0.01 < names["certificate"].lower,
            marks=pytest.mark.slow,
        ),
        (
            "logs.md",
            lambda names: names["certificate"].lower < 0.15 < names["found"].certificate.lower,
        ),
        ("average.md", lambda names: names["best"].returns[-1] == pytest.approx(-30 / 11)),
        (
            "offpolicy.md",
            lambda names: (
                names["found"].certificate.lower > 0.1 and names["certificates"].lower.argmax() == 1
            ),
        ),
        ("robust.md", lambda names: 0 < names["certificate"].lower <= names["world"].gain),
        ("bounds.md", lambda names: names["found"].certificate.lower > names["found"].improvement),
    ],
)
def test_manual(page, claim, run_page):
    assert claim(run_page(f"docs/{page}"))


PUBLIC = dict(public_names())
RETURN_NOTHING = "io.save", "io.write_policy"

SLOW = [f"continuous.{x}" for x in ("terms", "decoupled", "safe_update", "constants_on_box")]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in PUBLIC],
)
def test_docstring(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value = PUBLIC[name]
    example = doctest.DocTestParser().get_doctest(value.__doc__, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    pyplot.close("all")
    assert attempted and not failed
    assert inspect.isclass(value) or "Returns:" in value.__doc__ or name in RETURN_NOTHING


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
