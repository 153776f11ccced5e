"""Every script in examples/ runs, and its output says what it set out to show."""

import re
import runpy
from pathlib import Path

import jax
import pytest
from matplotlib import pyplot

import confbound as cb
from tests import ROOT, oracle
from tests.cli.support import is_png

EXAMPLES = sorted(ROOT.glob("examples/*.py"))


def numbers_after(words, text):
    return [float(number) for number in re.findall(rf"{words}:? (-?[\d.]+)", text)]


def certified_gains_are_true(out):
    certified, true = numbers_after("certified gain", out), numbers_after("true gain", out)
    assert certified
    assert all(0 < claim <= gain for claim, gain in zip(certified, true, strict=True))


def batch_evaluation(out):
    assert numbers_after("inside the interval", out) == [1000]
    assert numbers_after("certified better", out) == numbers_after("truly better", out) > [100]


def bound_as_loss(out):
    """The return starts at -13.9, and the best is -8.33."""
    assert max(numbers_after("from", out)) < -13 and min(numbers_after(" to", out)) > -9


def brax_motor(out):
    lower, upper = map(float, re.search(r"\[(\S+), (\S+)\], statistical", out).groups())
    assert 0 < lower < upper < 100


def gymnasium_trials(out):
    assert out.count(": better after") == 2
    assert len((ROOT / "examples/gymnasium_trials.py").read_text().splitlines()) < 20


def guarded_ppo(out):
    assert numbers_after("return", out)[-1] > 60 and "statistical" in out


def compiled_ppo(out):
    certified_gains_are_true(out)
    assert min(numbers_after("true gain", out)) > 40 and is_png("compiled_ppo.png")


def crane_design(out):
    assert max(numbers_after("at most", out)) <= 0.05
    today, designed = numbers_after("damper", out)
    assert designed != today and numbers_after("net gain", out)[0] > 5


def continuous_cart(out):
    better, worse = re.findall(r"\[(\S+), (\S+)\], statistical", out)
    assert float(better[0]) > 0 > float(worse[1])


def continuous_thermostat(out):
    returns = numbers_after("return", out)
    assert min(numbers_after("gains at least", out)) > 0
    assert returns == sorted(returns)
    assert "statistical" in out


def icu_sepsis(out):
    today, best = numbers_after("today", out) + numbers_after("updates", out)
    assert (today, best) == (0.7818449, 0.8751417)
    lower, upper = map(float, re.search(r"\[(\S+), (\S+)\]", out).groups())
    assert best - today - 2e-7 < lower < upper < best - today + 2e-7


def maintenance(out):
    assert "When worn: service" in out
    assert re.search(
        r"and filter: .* certified better\n.* certified better\nbearings: .* not ", out
    )
    assert "noisy,service" in Path("new-rule.csv").read_text()


def own_bound(out):
    with jax.enable_x64(False):
        problem = cb.problems.random_mdp(jax.random.key(0), states=10, actions=3)
    (claimed,), (true,) = (numbers_after(f"{x} gain", out) for x in ("claimed", "true"))
    assert 0.1 * true < claimed < 0.99 * true < 10 - oracle.solve(problem.mdp, problem.pair).J
    assert "basis: estimated" in out
    assert is_png("own_bound.png")


def playground_design(out):
    lower, upper = map(float, re.search(r"\[(\S+), (\S+)\], statistical", out).groups())
    assert 0 < lower < numbers_after("estimate", out)[0] < upper
    today, designed = numbers_after("gear", out)
    assert designed > 2 * today


def priced_insulation(out):
    today, free, fair, dear = numbers_after("thickness", out)
    assert dear < today < fair < free and free > 0.95
    assert min(numbers_after("net gain", out)) > 1


def service_rate(out):
    (certified,), (found,) = (numbers_after(x, out) for x in ("net gain", "gain found"))
    assert 0 < 0.9 * found < certified <= found
    arrival, leaving = numbers_after("costs", out)
    assert arrival > leaving > 0 and is_png("service_rate.png")


def tandem_queue(out):
    assert 0.45 < numbers_after("->", out)[0] < 0.7
    assert numbers_after("net gain", out)[0] > 10 and numbers_after("away", out)[0] <= 1
    gains = [float(line.split()[-1]) for line in out.splitlines() if line.startswith("(")]
    assert len(gains) == 5 and gains == sorted(gains, reverse=True)


def tightness_study(out):
    assert numbers_after("above the truth in", out) == [0] * 4
    assert min(numbers_after("applies in", out)) > 4500
    assert is_png("tightness_study.png")


CHECKS = {
    "batch_evaluation": batch_evaluation,
    "bound_as_loss": bound_as_loss,
    "brax_motor": brax_motor,
    "compiled_ppo": compiled_ppo,
    "crane_design": crane_design,
    "guarded_ppo": guarded_ppo,
    "gymnasium_trials": gymnasium_trials,
    "continuous_cart": continuous_cart,
    "continuous_thermostat": continuous_thermostat,
    "icu_sepsis": icu_sepsis,
    "maintenance": maintenance,
    "own_bound": own_bound,
    "playground_design": playground_design,
    "priced_insulation": priced_insulation,
    "service_rate": service_rate,
    "tandem_queue": tandem_queue,
    "safe_updates": certified_gains_are_true,
    "tightness_study": tightness_study,
}


@pytest.fixture
def default_settings(tmp_path, monkeypatch):
    """An empty directory and JAX's default precision, as a user has. All is put back afterwards."""
    monkeypatch.chdir(tmp_path)
    settings = dict(jax.config.values)
    jax.config.update("jax_enable_x64", False)
    yield
    pyplot.close("all")
    for name, value in settings.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)


def case(script):
    quick = "batch_evaluation", "continuous_cart", "maintenance"
    marks = () if script.stem in quick else (pytest.mark.slow, pytest.mark.optimised)
    return pytest.param(script, id=script.stem, marks=marks)


@pytest.mark.filterwarnings("ignore:Brax System", "ignore:JAXopt", "ignore:Accessing `ncon`")
@pytest.mark.parametrize("script", list(map(case, EXAMPLES)))
def test_example(script, default_settings, capsys):
    runpy.run_path(str(script), run_name="__main__")
    CHECKS[script.stem](capsys.readouterr().out)
