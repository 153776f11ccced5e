"""A table with features and the logger's probabilities."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import confbound as cb
from tests.cli.support import confbound, is_png

LOG = "offers.csv", "--return-range", 0, 1


def renewal(rows, call):
    """A call helps the old and annoys the young."""
    return 0.5 + call * np.where(rows["age"] > 50, 0.4, -0.4)


@pytest.fixture(autouse=True)
def offers(in_empty_directory):
    return write_offers(seed=0)


def write_offers(seed):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"age": np.tile(np.arange(21, 81), 50)})
    rows["plan"] = random.choice(["basic", "gold"], len(rows))
    call = random.random(len(rows)) < 0.3
    rows["action"] = np.where(call, "call", "email")
    rows["reward"] = 1 * (random.random(len(rows)) < renewal(rows, call))
    rows["propensity"] = np.where(call, 0.3, 0.7)
    rows["by age"] = 1.0 * (call == (rows["age"] > 50))
    rows["never"] = 1.0 * ~call
    rows.to_csv("offers.csv", index=False)
    return rows


def test_certify_judges_columns():
    arguments = "certify", *LOG, "--policy", "by age", "--policy", "never"
    good, idle = confbound(*arguments, "--json").json["candidates"]
    assert 0.1 < good["lower"] < 0.2 < good["upper"] and good["verdict"] == "better"
    assert idle["lower"] < 0 < idle["upper"] and idle["effective_episodes"] < 3000
    text = " ".join(confbound(*arguments, "--plot", "ends.png").out.split())
    assert "never: Once weighted" in text and "no policy was fitted" in text
    assert "(--design)" in text and good["design"] == [0.3, 0.7]
    assert is_png("ends.png")


def test_a_policy_may_be_given_by_its_actions_or_by_their_probabilities(offers):
    offers["advice"] = np.where(offers["age"] > 50, "call", "email")
    offers["p_call"] = 1.0 * (offers["age"] > 50)
    offers.to_csv("offers.csv", index=False)
    asked = [x for name in ("by age", "advice", "call=p_call") for x in ("--policy", name)]
    candidates = confbound("certify", *LOG, *asked, "--json").json["candidates"]
    assert len(candidates) == 3 and len({each["lower"] for each in candidates}) == 1
    assert "or call=p_call" in confbound("certify", *LOG, "--policy", "p_call", code=1).err

    offers["action"] = 1 * (offers["action"] == "call")
    offers.to_csv("offers.csv", index=False)
    assert "or action=never" in confbound("certify", *LOG, "--policy", "never", code=1).err
    asked[1::2] = "probability=by age", "action=p_call", "1=p_call"
    again = confbound("certify", *LOG, *asked, "--json").json["candidates"]
    assert {each["lower"] for each in again} == {candidates[0]["lower"]}


@pytest.mark.sliced
@pytest.mark.parametrize("options", [[], ["--hidden", 4], ["--design", "call=0.3,email=0.7"]])
def test_improve_writes_the_policy_that_it_certified(offers, options):
    asked = "--features", "age,plan", "--output", "rule.csv", "--json"
    report = confbound("improve", *LOG, *asked, *options).json
    gain = renewal(offers, cb.io.apply_policy("rule.csv", offers)["call"]).mean() - 0.5
    assert 0 < report["lower"] < gain < report["upper"] and gain > 0.15
    assert report["shares"]["call"] == pytest.approx(0.5, abs=0.05)
    assert 0 < report["over_constant"]["lower"] < gain < report["over_constant"]["upper"]
    assert report["estimated_gain"] == pytest.approx(gain, abs=0.03)
    # The rows that trained it cannot judge it, in any order and whatever follows them.
    pd.concat([offers[::-1], offers[:9]]).to_csv("offers.csv", index=False)
    judge = "certify", *LOG, "--policy", "rule.csv", "--json"
    assert "rule.csv was trained on offers.csv" in confbound(*judge, code=1).err
    write_offers(seed=1)
    (again,) = confbound(*judge).json["candidates"]
    assert again["lower"] < gain < again["upper"]


def test_an_uncertified_policy_says_so_and_has_a_status_of_its_own(offers):
    offers["reward"] = np.random.default_rng(1).integers(2, size=len(offers))
    offers.to_csv("offers.csv", index=False)
    outcome = confbound("improve", *LOG, "--features", "age,plan", "--output", "rule.csv", code=3)
    assert outcome.fact("Verdict").startswith("NOT CERTIFIED")
    assert "rule.csv is not written" in outcome.err and not Path("rule.csv").exists()


def test_fitted_probabilities_certify_nothing():
    report = confbound("certify", *LOG, "--policy", "by age", "--fitted", "--json", code=3).json
    assert (report["basis"], report["candidates"][0]["verdict"]) == ("estimated", "no guarantee")
    assert report["candidates"][0]["lower"] > 0


def test_a_candidate_is_not_taken_for_the_step(offers):
    offers.rename(columns={"by age": "t"}).to_csv("offers.csv", index=False)
    assert confbound("certify", *LOG, "--policy", "t").fact("t").endswith("better")


def test_inspect_asks_for_a_column_that_it_cannot_find(offers):
    offers.rename(columns={"action": "offer"}).to_csv("offers.csv", index=False)
    assert "no column for 'action'" in confbound("inspect", "offers.csv", code=1).err
    offers.add_prefix("my ").to_csv("offers.csv", index=False)
    assert "--column state=" in confbound("inspect", "offers.csv", code=1).err


def test_units(offers):
    offers.assign(home=np.arange(len(offers)) // 2).to_csv("offers.csv", index=False)
    outcome = confbound("certify", *LOG, "--policy", "by age", "--column", "unit=home")
    assert outcome.fact("Judged on") == "1,500 units"


DESIGN = "--design", "call=30%,email=7/10"


def test_a_design_needs_no_propensities(offers):
    offers["advice"] = np.where(offers["age"] > 50, "call", "email")
    offers.drop(columns=["propensity", "by age", "never"]).to_csv("offers.csv", index=False)
    (found,) = confbound("certify", *LOG, *DESIGN, "--policy", "advice", "--json").json[
        "candidates"
    ]
    assert 0.16 < found["lower"] < 0.2 < found["upper"] < 0.24 and found["design"] is None


def test_an_action_may_be_called_always(offers):
    offers = offers.assign(p_call=0.4, p_email=0.6)
    ends = []
    for label in "call", "always":
        offers.replace({"action": {"call": label}}).to_csv("offers.csv", index=False)
        policy = f"{label}=p_call,email=p_email"
        (found,) = confbound("certify", *LOG, "--policy", policy, "--json", code=3).json[
            "candidates"
        ]
        ends.append((found["lower"], found["upper"]))
    assert ends[0] == ends[1]


def test_a_policy_may_be_one_action(offers):
    offers.assign(calls="call", emails="email").to_csv("offers.csv", index=False)

    def ends(policy, current):
        options = "--policy", policy, "--current-policy", current, "--json"
        (found,) = confbound("certify", *LOG, *DESIGN, *options, code=3).json["candidates"]
        return found["lower"], found["upper"]

    assert ends("always=call", "always=email") == ends("calls", "emails")
    assert "has no 'post'" in confbound("certify", *LOG, "--policy", "always=post", code=1).err


@pytest.mark.slow
def test_a_design_with_units_and_a_current_policy(offers):
    """The last policy sends letters, which the experiment never did, so they count at the worst."""
    offers["home"] = np.arange(len(offers)) // 2
    offers["p_call"], offers["today"] = 1.0 * (offers["age"] > 50), "email"
    offers["wild"] = np.where(offers["age"] > 50, "call", "letter")
    offers.to_csv("offers.csv", index=False)
    asked = "--column", "unit=home", "--current-policy", "today", "--json"
    report = confbound("certify", *LOG, *DESIGN, *asked, "--policy", "call=p_call").json
    options = {"features": ["age"], "unit": "home", "design": {"call": 0.3, "email": 0.7}}
    data = cb.io.read_decisions("offers.csv", **options)

    def from_age(least, seen):
        return jnp.where((seen[0] > least) == jnp.array([True, False]), 0, -jnp.inf)

    gain = cb.offpolicy.certify(data, from_age, 50, current=99, return_range=(0, 1))
    (found,) = report["candidates"]
    assert [found["lower"], found["upper"]] == pytest.approx([float(gain.lower), float(gain.upper)])
    assert found["episodes"] == 1500
    wild = confbound("certify", *LOG, *DESIGN, *asked, "--policy", "wild", code=3).json
    assert wild["candidates"][0]["lower"] < -0.05 and wild["candidates"][0]["upper"] > 0.45


def test_inspect(offers):
    report = confbound("inspect", "offers.csv", "--features", "age,plan", "--json").json
    assert report["inputs"] == ["age", "plan=basic", "plan=gold"]
    assert report["actions"] == offers["action"].value_counts().to_dict()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["improve", *LOG], "Give --features"),
        (["certify", *LOG], "Give each candidate"),
        (["certify", *LOG, "--policy", "age"], "row 2: the 'age' is not a probability"),
        (["certify", "offers.csv", "--policy", "never"], "--return-range"),
        (["certify", *LOG, "--policy", "nowhere"], "'nowhere' for the policy"),
        (["certify", *LOG[:-1], 0.5, "--policy", "never"], "contradicts --return-range"),
        (["certify", *LOG, *DESIGN, "--policy", "never"], "Give action=HEADING"),
        (["inspect", "offers.csv", "--design", "call=half,email=1/2"], "write ACTION=CHANCE"),
        (["inspect", "offers.csv", "--design", "call=1/0,email=1"], "write ACTION=CHANCE"),
        (["inspect", "offers.csv", "--design", "call=0.5,email=0.5"], "not that of the design"),
        (["improve", "thermostat", *DESIGN], "logs with features"),
        (["tightness", "offers.csv"], "log"),
        (["improve", "thermostat", "--features", "age"], "logs with features"),
    ],
)
def test_mistakes(arguments, message):
    assert message in " ".join(confbound(*arguments, code=1).err.split())
