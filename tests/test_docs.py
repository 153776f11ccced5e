"""The code in the manual and in the docstrings runs, and says what it is claimed to."""

import doctest
import inspect
import re

import minari
import pytest
from gymnasium import spaces
from matplotlib import pyplot

from tests import ROOT, oracle
from tests.public import public_names

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW_BLOCK = "<!-- slow -->\n"


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    """Runs a page's Python blocks as one script, beside the tables that it asks to be saved.

    A block that follows the comment `<!-- slow -->` is left out, unless `slow` is true.
    """
    monkeypatch.chdir(tmp_path)

    def run(page, slow=False):
        text = (ROOT / page).read_text()
        for name, rows in re.findall(r"Save this as\s+`(.+?)`:\s+```\w+\n([^`]*)```", text):
            (tmp_path / name).write_text(rows)
        blocks = re.findall(f"({SLOW_BLOCK})?```python\n(.*?)```", text, re.DOTALL)
        names = {}
        exec("\n".join(code for is_slow, code in blocks if slow or not is_slow), names)
        pyplot.close("all")
        return names

    return run


def test_readme(run_page, in_32_bits):
    names = run_page("README.md")
    mdp, pair = names["problem"].mdp, names["problem"].pair
    best_gain = oracle.best_return(mdp, pair.config) - oracle.solve(mdp, pair).J
    assert best_gain == pytest.approx(2.46, abs=0.005)
    assert 2.4 < names["gains"].min() <= names["gains"].max() <= best_gain


# What each page claims of the variables that its program leaves behind.
QUICK_CLAIMS = {
    "getting-started.md": lambda names: list(names["ranking"]) == ["buy", "lease"],
    "your-model.md": lambda names: (
        names["certificate"].improves and names["both"].config_labels == ("current", "sturdy")
    ),
    "decisions.md": lambda names: names["result"].certified.sum() > 0,
    "guarantee.md": lambda names: 0 < 10 - names["certificate"].lower < 2e-4,
    "episodes.md": lambda names: names["best"].returns[-1] == pytest.approx(14 / 17),
    "storm.md": lambda names: names["best"].returns[-1] == pytest.approx(0.95**3),
    "continuous.md": lambda names: names["certificate"].improves,
    "logs.md": lambda names: names["certificate"].lower < 0.15 < names["found"].certificate.lower,
    "log-checks.md": lambda names: names["log"].episodes == 2,
    "average.md": lambda names: names["best"].returns[-1] == pytest.approx(-30 / 11),
    "offpolicy.md": lambda names: (
        names["found"].certificate.lower > 0.1
        and names["certificates"].lower.argmax() == 1
        and -0.06 < names["effect"].lower < 0 < names["effect"].upper < 0.06
    ),
    "robust.md": lambda names: (
        0 < names["certificate"].lower <= names["world"].gain
        and names["frequencies"].probability[0, 0].max() == pytest.approx(0.7, abs=0.05)
    ),
    "parametric.md": lambda names: (
        (round(names["low"], 3), round(names["high"], 3)) == (0.285, 0.326)
    ),
    "trials.md": lambda names: (
        names["found"].verdict == names["winner"].verdict == "better"
        and (names["winner"].index, int(names["state"].pairs)) == (2, 2)
    ),
    "bounds.md": lambda names: names["found"].certificate.lower > names["found"].improvement,
}
SLOW_CLAIMS = {
    "storm.md": lambda names: (
        names["slope"] == pytest.approx(-3 * 0.95**2)
        and names["gains"].improves.tolist() == [True, True, False]
    ),
    "your-model.md": lambda names: names["from_counts"].improves,
    "robust.md": lambda names: names["from_data"].improves and names["result"].certified.sum() > 0,
    "continuous.md": lambda names: names["result"].returns[-1] > 90 and names["motor"].improves,
    "training.md": lambda names: (
        (names["states"].certified > 0).all() and names["result"].margins.min() > 0
    ),
    "continuous-theorems.md": lambda names: (
        names["certificate"].penalty < 0.01 < names["certificate"].lower
        and names["result"].certified.sum() > 0
        and names["found"].applies
        and names["found"].kernel_lipschitz < 1
    ),
    "parametric.md": lambda names: (
        0 < names["net_gain"] < names["safest"] and names["result"].certified.sum() > 0
    ),
    "plots.md": lambda names: names["certificates"].improves[0],
}


@pytest.mark.parametrize("page", QUICK_CLAIMS)
def test_manual(page, run_page):
    assert QUICK_CLAIMS[page](run_page(f"docs/{page}"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:JAXopt")
@pytest.mark.parametrize("page", SLOW_CLAIMS)
def test_manual_with_its_slow_blocks(page, run_page):
    assert SLOW_CLAIMS[page](run_page(f"docs/{page}", slow=True))


def test_log_files(run_page, tmp_path, monkeypatch):
    """This page also loads a Minari dataset, which the reader is expected to have."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = minari.data_collector.EpisodeBuffer(
        observations=[0, 1], actions=[0], rewards=[1.0], terminations=[True], truncations=[False]
    )
    # Minari asks for an author, a link and more.
    with pytest.warns(UserWarning):
        minari.create_dataset_from_buffers(
            "walk-v0",
            [episode],
            observation_space=spaces.Discrete(2),
            action_space=spaces.Discrete(2),
        )
    names = run_page("docs/log-files.md")
    assert (names["log"].state_labels, names["log"].episodes) == (("ill", "weak", "well"), 3)
    assert (names["renamed"].episodes, names["recorded"].episodes) == (3, 1)
    assert names["ordered"].state_labels == ("well", "ill", "weak", "dead")


def test_every_program_is_run():
    tested = {"README.md", "log-files.md", *QUICK_CLAIMS, *SLOW_CLAIMS}
    for page in PAGES:
        text = page.read_text()
        assert "```py\n" not in text, page.name
        assert "```python" not in text or page.name in tested, page.name
        assert SLOW_BLOCK not in text or page.name in SLOW_CLAIMS, page.name


PUBLIC = dict(public_names())
RETURN_NOTHING = "io.save", "io.write_policy", "trials.save"

SLOW = [f"continuous.{x}" for x in ("terms", "decoupled", "safe_update", "constants_on_box")]
SLOW += ["continuous.coupled", "continuous.from_mjx", "offpolicy.improve"]
SLOW += ["parametric.best", "parametric.certify", "plot.parameters"]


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
    for page in PAGES:
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
