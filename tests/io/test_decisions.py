"""Logs with features, from tables and from other libraries."""

import tracemalloc
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import norm

import confbound as cb
from confbound.io._logs import Input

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
    with pytest.warns(UserWarning, match="more of it is better"):
        read(text, ["age"], reward="cost_usd", **options)


def test_a_repeated_customer_is_a_unit_or_is_declared_harmless(read):
    text = HEAD.replace("plan", "customer") + ROWS
    assert read(text, ["age"], unit="customer").episodes.unit.tolist() == [0, 1, 0]
    assert read(text, ["age"], ignore=["customer"]).episodes.unit is None
    assert len(read(text, ["customer"], ignore="customer").feature_labels) == 2


@pytest.mark.parametrize("heading", ["fitted_propensity", "pHat", "p_call"])
def test_a_heading_that_raises_a_doubt_gets_a_question(read, heading):
    text = HEAD.replace("propensity", heading) + ROWS
    with pytest.raises(ValueError, match=f"heading '{heading}' suggests.*assume='propensities'"):
        read(text, probability=heading)
    assert not read(text, probability=heading, assume="propensities").fitted
    assert read(text, probability=heading, fitted=True).fitted


def test_half_precision_in_a_frame_is_refused():
    rows = pd.DataFrame({"age": 1, "action": [0, 1], "reward": 0, "p": np.float16([0.5, 0.5001])})
    with pytest.raises(ValueError, match="probability is float16"):
        cb.io.read_decisions(rows, features=["age"])


def test_bands_are_categories_and_a_word_among_numbers_names_the_remedy(read):
    bands = ROWS.replace("31", "18-24").replace("58", "65+").replace("40", "18-24")
    assert read(HEAD + bands, ["age"]).feature_labels == ("age=18-24", "age=65+")
    with pytest.raises(ValueError, match=r"row 3.*'65\+'.*`categorical`"):
        read(HEAD + ROWS.replace("58", "65+"), ["age"])


def test_many_categories_take_little_more_memory_than_the_result():
    shop = np.char.add("shop ", np.random.default_rng(0).integers(1000, size=20_000).astype(str))
    rows = pd.DataFrame({"shop": shop, "action": 0, "reward": 0, "p": 1})
    tracemalloc.start()
    data = cb.io.read_decisions(rows, features=["shop"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.observation.shape == (20_000, 1000) and peak < 1.2 * data.observation.nbytes


@pytest.mark.parametrize("chances", [[0.8], [0.8, 0.8, 0.8, 0.3], np.linspace(0.1, 0.9, 50)])
def test_a_propensity_to_treat_is_told_from_that_of_the_action_taken(chances):
    random = np.random.default_rng(0)
    chance = random.choice(chances, 3000)
    rows = pd.DataFrame({"age": 1, "reward": 0, "action": 1 * (random.random(3000) < chance)})
    right = rows.assign(propensity=np.where(rows["action"], chance, 1 - chance))
    cb.io.read_decisions(right, features=["age"])
    with pytest.raises(ValueError, match="propensity to treat"):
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
    assert cb.io.read_decisions(feedback | {"pi_b": every}).probability.tolist() == every.tolist()
    positions = feedback | {"position": np.arange(2)}
    assert cb.io.read_decisions(positions, assume="independent").observation.shape == (2, 4)
    for faulty, message in [
        (feedback | {"pi_b": every[0]}, "'pi_b' has shape"),
        (positions, "several positions"),
        (positions | {"slate_id": np.zeros(2), "context": np.ones((1, 2))}, "holds slates"),
    ]:
        with pytest.raises(ValueError, match=message):
            cb.io.read_decisions(faulty)


def test_scope_rl_stores_the_joint_density_in_every_column():
    """The reward is the cosine of the first of two standard normal actions."""
    action = np.random.default_rng(0).normal(size=(20_000, 2))
    joint, ones = norm.pdf(action).prod(1), np.ones(20_000)
    logged = {"step_per_trajectory": 1, "state": 0 * action, "action": action, "done": ones}
    logged |= {"reward": np.cos(action[:, 0]), "pscore": np.c_[joint, joint], "terminal": ones}
    data = cb.io.read_decisions(logged, terminated="done")

    def shifted(mean, _):
        return SimpleNamespace(log_prob=partial(jax.scipy.stats.norm.logpdf, loc=mean))

    found = cb.offpolicy.certify(data, shifted, np.array([0.3, 0]), return_range=(-1, 1))
    assert found.lower < np.exp(-0.5) * (np.cos(0.3) - 1) < found.upper < 0
    with pytest.raises(ValueError, match="columns of the dictionary's 'pscore' differ"):
        cb.io.read_decisions(logged | {"pscore": norm.pdf(action)})


def test_doses_are_never_mistaken_for_their_positions():
    """A dose from 1 to 5 pays a fifth of itself. The candidate is binomial on 2 to 5."""
    dose = np.random.default_rng(0).integers(1, 6, 5000)
    rows = pd.DataFrame({"age": 0, "action": dose, "reward": dose / 5, "p": 0.2})

    def binomial(chance, _):
        log_prob = partial(jax.scipy.stats.binom.logpmf, n=3, p=chance, loc=2)
        return SimpleNamespace(log_prob=log_prob)

    def judged(**options):
        data = cb.io.read_decisions(rows, features=["age"], **options)
        return cb.offpolicy.certify(data, binomial, np.array(0.2), return_range=(0, 1))

    with pytest.raises(ValueError, match="action 1 is stored as its position, 0.*actions=6"):
        judged()
    found = judged(actions=6)
    assert found.lower < -0.08 < found.upper < 0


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
    cb.io.write_rule(tmp_path / "rule.csv", cb.io.Rule(inputs, ["a", "=b", "c"], layers))
    assert ",=" not in (tmp_path / "rule.csv").read_text()
    rows = pd.DataFrame({"=plan": ["gold", "new"], "age": [3, 5]}, index=["x", "y"])
    with pytest.raises(ValueError, match="row 3: the policy does not know the '=plan' 'new'"):
        cb.io.apply_policy(tmp_path / "rule.csv", rows)
    found = cb.io.apply_policy(tmp_path / "rule.csv", rows, new_categories=True)
    hidden = np.tanh(np.array([[3, 1], [5, 0]]) @ layers[0][0] + layers[0][1])
    scores = np.exp(hidden @ layers[1][0] + layers[1][1])
    assert (list(found), list(found.index)) == (["a", "=b", "c"], ["x", "y"])
    np.testing.assert_allclose(found, scores / scores.sum(1, keepdims=True))


def written_rule(tmp_path, inputs, *widths):
    """Random weights, with hidden layers of these widths and three actions."""
    random, sizes = np.random.default_rng(0), [len(inputs), *widths, 3]
    layers = [(random.normal(size=x), random.normal(size=x[1])) for x in pairwise(sizes)]
    cb.io.write_rule(tmp_path / "rule.csv", cb.io.Rule(inputs, ["a", "b", "c"], layers))
    return tmp_path / "rule.csv", layers


@pytest.mark.parametrize(
    "categories", [["TRUE", "FALSE"], ["1.0", "2.0"], ["9.90", "14.50"], ["01234", "98765"]]
)
def test_categories_that_pandas_has_retyped_keep_their_weights(tmp_path, categories):
    path, [(weights, biases)] = written_rule(tmp_path, [Input("f", x) for x in categories])
    (tmp_path / "rows.csv").write_text("\n".join(["f", *categories]).lower())
    for rows in (tmp_path / "rows.csv", pd.read_csv(tmp_path / "rows.csv")):
        np.testing.assert_allclose(cb.io.apply_policy(path, rows), softmax(weights + biases, 1))


def test_categories_that_pandas_has_merged_are_refused(tmp_path):
    path, _ = written_rule(tmp_path, [Input("f", "9.90"), Input("f", "9.9")])
    with pytest.raises(ValueError, match="dtype=str"):
        cb.io.apply_policy(path, pd.DataFrame({"f": [9.9]}))


def test_every_row_of_a_frame_gets_an_answer(tmp_path):
    path, [(weights, biases)] = written_rule(tmp_path, [Input("f"), Input("f", "(empty)")])
    rows = pd.DataFrame({"f": [1, None, 2]})
    rows.to_parquet(tmp_path / "rows.parquet")
    expected = softmax(np.array([[1, 0], [0, 1], [2, 0]]) @ weights + biases, 1)
    for source in (rows, tmp_path / "rows.parquet"):
        np.testing.assert_allclose(cb.io.apply_policy(path, source), expected)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(ValueError, match="row 3: this may be a blank line or a missing value"):
        cb.io.apply_policy(path, tmp_path / "rows.csv")
    path, _ = written_rule(tmp_path, [Input("f", "#1"), Input("f", "f")])
    assert len(cb.io.apply_policy(path, pd.DataFrame({"f": ["#1", "f", "#1"]}))) == 3


def test_a_rule_that_was_cut_off_anywhere_is_refused(tmp_path):
    path, _ = written_rule(tmp_path, [Input("f")], 2)
    whole, rows = path.read_bytes().rstrip(), pd.DataFrame({"f": [1]})
    for length in range(len(whole) - 1, 80, -13):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError):
            cb.io.apply_policy(path, rows)
    for without_a_count in ("1,call,,,0.5\n1,call,f,,2", "1,h1,,,0.5\n1,h2,f,,2"):
        path.write_text(f"layer,unit,input,category,weight\n{without_a_count}")
        with pytest.raises(ValueError, match="cut off"):
            cb.io.apply_policy(path, rows)


def test_the_actions_may_be_an_array():
    table = pd.DataFrame({"x": [1, 2], "action": ["b", "a"], "reward": [0, 1], "propensity": 0.5})
    data = cb.io.read_decisions(table, features=["x"], actions=np.array(["b", "a"]))
    assert data.action.tolist() == [0, 1]


def test_each_of_three_columns_with_one_heading_is_checked():
    random = np.random.default_rng(0)
    action, noise = random.integers(2, size=(2, 2000))
    columns = [0 * noise, action, action, noise, action + random.normal(0, 0.3, 2000), noise]
    table = pd.DataFrame(dict(enumerate(columns))).assign(terminated=1)
    table.columns = ["state", "action", "reward", "note", "note", "note", "terminated"]
    with pytest.raises(ValueError, match=r"'note \(again\)' varies with"):
        cb.io.read_log(table)


TRIAL = "age,plan,action,reward\n31,basic,0.50,1\n58,gold,2,0\n40,basic,2,0.5\n"


def test_a_design_stands_in_for_the_propensities_and_keeps_the_order_of_the_labels(read):
    data = read(TRIAL, design={2: 0.75, 0.5: 0.25})
    assert data.action_labels == ("0.50", "2") and data.design.tolist() == [0.25, 0.75]
    assert data.propensity.tolist() == [0.25, 0.75, 0.75]
    assert read(TRIAL, design=[0.5, 0.5]).design.tolist() == [0.5, 0.5]
    listed = read(TRIAL, design=[0.5, 0.25, 0.25], actions=["2", "0.50", "9"])
    assert listed.propensity.tolist() == [0.25, 0.5, 0.5]
    rounded = HEAD + "31,basic,call,1,0.34\n58,gold,email,0,0.67\n"
    assert read(rounded, design={"Call": 1 / 3, "email": 2 / 3}).design[0] == 1 / 3
    bandit = {"context": np.eye(2), "action": np.arange(2), "reward": [0, 1], "pscore": [0.5, 0.5]}
    assert cb.io.read_decisions(bandit, design=[0.5, 0.5]).design is not None


@pytest.mark.parametrize(
    ("text", "design", "message"),
    [
        (TRIAL, [0.25, 0.75], "as a dict"),
        (TRIAL, {2: 0.75, 5: 0.25}, "the action '5'"),
        (TRIAL, {2: 0.5, "2.0": 0.5}, "'2' twice"),
        (TRIAL, {2: 1.0}, "row 2: the design gives this row's action no probability"),
        (HEAD + ROWS, {"call": 0.2, "email": 0.8}, "row 4: the logged probability is not"),
    ],
)
def test_a_design_that_does_not_fit_the_table_is_refused(read, text, design, message):
    with pytest.raises(ValueError, match=message):
        read(text, design=design)


@pytest.mark.parametrize("dates", [None, ["2024-05-01", "2024-05-02"]])
def test_an_experiment_may_be_sorted_by_its_actions_but_may_not_change_them_over_time(dates):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"action": random.choice(["a", "b"], 2000), "reward": random.random(2000)})
    rows = rows.assign(date=random.choice(dates, 2000)) if dates else rows
    read = partial(cb.io.read_decisions, features=[], design={"a": 0.5, "b": 0.5})
    assert len(read(rows.sort_values("action"))) == 2000
    if dates:
        with pytest.raises(ValueError, match="at some values of time"):
            read(rows.assign(date=np.where(rows["action"] == "a", *dates)))
