"""The code in the manual and in the docstrings runs, and says what it is claimed to."""

import doctest
import re

import pytest

from tests import ROOT
from tests.test_interface import public_names


def run_page(page, directory, monkeypatch):
    """Runs a page's Python blocks as one script, beside the first table that it shows."""
    text = (ROOT / page).read_text()
    if table := re.search(r"Save this as `(.+?)`:\s+```csv\n(.*?)```", text, re.DOTALL):
        (directory / table[1]).write_text(table[2])
    monkeypatch.chdir(directory)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def test_readme(tmp_path, monkeypatch):
    names = run_page("README.md", tmp_path, monkeypatch)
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
        (
            "logs.md",
            lambda names: names["certificate"].lower < 0.15 < names["found"].certificate.lower,
        ),
        ("robust.md", lambda names: 0 < names["certificate"].lower <= names["world"].gain),
        ("bounds.md", lambda names: names["found"].certificate.lower > names["found"].improvement),
    ],
)
def test_manual(page, claim, tmp_path, monkeypatch):
    assert claim(run_page(f"docs/{page}", tmp_path, monkeypatch))


EXAMPLES = {name: value for name, value in public_names() if ">>>" in (value.__doc__ or "")}


@pytest.mark.parametrize("name", EXAMPLES)
def test_docstring(name):
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name].__doc__, {}, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
