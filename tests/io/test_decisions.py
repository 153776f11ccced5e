"""Logs with features, from tables and from other libraries."""

import numpy as np
import pandas as pd
import pytest

import confbound as cb
from confbound.io._features import Input

HEAD = "age,plan,action,reward,propensity\n"
ROWS = "31,basic,call,1,0.2\n58,gold,email,0,0.8\n40,basic,email,0.5,0.7\n"
FEATURES = ["age", "plan"]


@pytest.fixture
def read(tmp_path):
    def from_text(text, features=FEATURES, **options):
        (tmp_path / "log.csv").write_text(text)
        return cb.io.read_decisions(tmp_path / "log.csv", features=features, **options)

    return from_text


@pytest.mark.parametrize(
    "text",
    [
        HEAD + ROWS,
        "Offers of May\n\n" + HEAD.upper() + ROWS.replace("\n", "\n\n"),
        (HEAD + ROWS).replace(",", ";").replace(".", ","),
        HEAD + ROWS.replace("0.2", "20%").replace("0.8", "80%").replace("0.7", "70%"),
    ],
    ids=["clean", "title", "european", "percent"],
)
def test_a_table_as_people_save_it(read, text):
    data = read(text)
    assert data.feature_labels == ("age", "plan=basic", "plan=gold")
    assert data.action_labels == ("call", "email")
    assert data.observation.tolist() == [[31, 1, 0], [58, 0, 1], [40, 1, 0]]
    assert (data.action.tolist(), data.reward.tolist()) == ([0, 1, 1], [1, 0, 0.5])
    assert data.probability.tolist() == pytest.approx([0.2, 0.8, 0.7])


def test_every_probability_costs_numbered_categories_and_unseen_actions(read):
    text = "zip,action,cost,p_email,p_call\n10,call,2,0.8,0.2\n7,email,1,0.5,0.5\n"
    options = {"probability": ["p_email", "p_call"], "actions": ["call", "email", "visit"]}
    data = read(text, ["zip"], categorical=["zip"], **options)
    assert data.feature_labels == ("zip=7", "zip=10")
    assert data.probability.tolist() == [[0.2, 0.8, 0], [0.5, 0.5, 0]]
    assert data.costs and data.reward.tolist() == [-2, -1]


def test_a_continuous_action_has_a_density(read):
    data = read("age,dose,reward,p\n31,0.5,1,2.5\n58,2,0,0.1\n", ["age"], action="dose")
    assert data.action.tolist() == [0.5, 2] and data.action_labels is None


def test_episodes_in_any_order():
    columns = {"patient": list("baab"), "step": [1, 1, 0, 0], "terminated": [0, 1, 0, 0]}
    steps = {"pulse": 70, "action": [0, 1, 0, 1], "reward": [1, 2, 3, 4], "propensity": 0.5}
    data = cb.io.read_decisions(pd.DataFrame(columns | steps), features=["pulse"])
    arranged = data.episodes.arranged(data.reward).tolist()
    assert arranged in ([4, 1, 3, 2], [3, 2, 4, 1])
    assert data.episodes.terminated.tolist() == [reward == 2 for reward in arranged]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (HEAD + ROWS.replace("0.8", "0"), {}, "row 3.*probability of 0"),
        (HEAD + ROWS.replace("0.8", "80"), {}, "row 3.*above 1"),
        (HEAD + ROWS.replace("0.8", ""), {}, "row 3"),
        (HEAD + ROWS.replace("58", "old"), {}, "row 3.*old"),
        (HEAD + ROWS, {"features": ["age", "reward"]}, "cannot be a feature"),
        (HEAD + ROWS, {"features": ["height"]}, "height"),
        (HEAD + ROWS, {"features": None}, "Give `features`"),
        (HEAD.replace("plan", "customer") + ROWS, {"features": ["age"]}, "row 4.*same 'customer'"),
        (HEAD.replace("plan", "user") + ROWS, {"features": ["user"]}, "row 4.*same 'user'"),
    ],
)
def test_faults_name_their_rows(read, text, options, message):
    with pytest.raises(ValueError, match=f"(?i){message}"):
        read(text, **options)


def test_missing_numbers_get_an_input_of_their_own(read):
    with pytest.warns(UserWarning, match="'age' is missing in 1 of the rows"):
        from_text = read(HEAD + ROWS.replace("58", "NA"), ["age"])
    rows = pd.DataFrame({"age": [31, None, 40], "action": list("aba"), "reward": 0, "p": 0.5})
    with pytest.warns(UserWarning, match="is missing"):
        from_frame = cb.io.read_decisions(rows, features=["age"])
    for data in (from_text, from_frame):
        assert data.feature_labels == ("age", "age=(empty)")
        assert data.observation.tolist() == [[31, 0], [0, 1], [40, 0]]


def test_prices_as_choices_and_a_cost_by_any_name(read):
    text = "age,price,cost_usd,p\n31,9.99,1,0.5\n58,14.99,0,0.5\n"
    options = {"action": "price", "categorical": ["price"]}
    data = read(text, ["age"], cost="cost_usd", **options)
    assert data.action_labels == ("9.99", "14.99") and data.reward.tolist() == [-1, 0]
    with pytest.warns(UserWarning, match="more is better"):
        read(text, ["age"], reward="cost_usd", **options)


def test_an_unused_column_that_may_name_customers_gets_a_warning(read):
    with pytest.warns(UserWarning, match="same 'account_id' are taken as independent"):
        read(HEAD.replace("plan", "account_id") + ROWS, ["age"])


@pytest.mark.parametrize("chances", [[0.8], [0.8, 0.8, 0.8, 0.3], np.linspace(0.1, 0.9, 50)])
def test_a_propensity_to_treat_is_told_from_that_of_the_action_taken(chances):
    random = np.random.default_rng(0)
    chance = random.choice(chances, 3000)
    rows = pd.DataFrame({"age": 1, "reward": 0, "action": 1 * (random.random(3000) < chance)})
    right = rows.assign(propensity=np.where(rows["action"], chance, 1 - chance))
    cb.io.read_decisions(right, features=["age"])
    with pytest.warns(UserWarning, match="propensity to treat"):
        cb.io.read_decisions(rows.assign(propensity=chance), features=["age"])


def test_open_bandit_pipeline():
    every = np.array([[0.2, 0.8], [0.6, 0.4]])
    feedback = {"n_rounds": 2, "n_actions": 2, "context": np.eye(2), "action": np.array([1, 0])}
    feedback |= {"reward": np.array([0, 1]), "pscore": np.array([0.8, 0.6]), "position": None}
    assert cb.io.read_decisions(feedback).probability.tolist() == [0.8, 0.6]
    data = cb.io.read_decisions(feedback | {"pi_b": every[..., None]})
    assert data.probability.tolist() == every.tolist()
    with pytest.raises(ValueError, match="disagree"):
        cb.io.read_decisions(feedback | {"pi_b": every[::-1, :, None]})


def test_the_terminal_of_scope_rl_is_its_step_limit():
    """The first trajectory ends at its second step, and the other meets the limit."""
    logged = {"step_per_trajectory": 3, "n_actions": 2, "state": np.arange(6.0)[:, None]}
    logged |= {"action": np.zeros(6), "reward": np.arange(6.0), "pscore": np.full(6, 0.5)}
    logged |= {"done": np.array([0, 1, 1, 0, 0, 1.0]), "terminal": np.array([0, 0, 1.0] * 2)}
    data = cb.io.read_decisions(logged)
    assert data.reward.tolist() == [0, 1, 3, 4, 5]
    assert np.flatnonzero(data.episodes.terminated).tolist() == [1]
    whole = cb.io.read_decisions(logged, terminated="done")
    assert np.flatnonzero(whole.episodes.terminated).tolist() == [1, 4]


def test_a_written_policy_applies_to_new_rows(tmp_path):
    inputs = [Input("age"), Input("=plan", "gold")]
    random = np.random.default_rng(0)
    layers = [(random.normal(size=(2, x)) / 9, random.normal(size=x)) for x in (2, 3)]
    cb.io.write_rule(tmp_path / "rule.csv", inputs, ["a", "=b", "c"], layers)
    assert ",=" not in (tmp_path / "rule.csv").read_text()
    rows = pd.DataFrame({"=plan": ["gold", "new"], "age": [3, 5]}, index=["x", "y"])
    with pytest.warns(UserWarning, match="no weight for the '=plan' 'new'"):
        found = cb.io.apply_policy(tmp_path / "rule.csv", rows)
    hidden = np.tanh(np.array([[3, 1], [5, 0]]) @ layers[0][0] + layers[0][1])
    scores = np.exp(hidden @ layers[1][0] + layers[1][1])
    assert (list(found), list(found.index)) == (["a", "=b", "c"], ["x", "y"])
    np.testing.assert_allclose(found, scores / scores.sum(1, keepdims=True))
