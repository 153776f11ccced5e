"""Outcomes that share a next state and pay differently stay apart, so an error can act on them.

A loan earns 10, or loses 110 with probability p, and to pass earns nothing. At a discount of 0.9,
always lending gains 10·(10 - 120p), which is 4 at p = 0.08 and -5.6 at p = 0.088.
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import confbound as cb
from tests.cli.support import confbound
from tests.io.support import HEADER, same_problem, values, write

LOANS = HEADER + "open,pass,open,1,0\nopen,lend,open,0.92,10\nopen,lend,open,0.08,-110\n"
SAFER = LOANS.replace("0.92", "0.95").replace("0.08", "0.05")
TENTH = cb.robust.Uncertainty(relative=0.1)


def gain(default):
    return 10 * (10 - 120 * default)


def lending(problem, uncertainty=TENTH, config=None):
    """The certified ends of the gain of always lending."""
    states = len(problem.state_labels)
    pair = cb.Pair([1] * states, problem.pair.config if config is None else config)
    current = cb.evaluate(problem.mdp, problem.pair)
    certificate = cb.robust.certify(current, pair, uncertainty=uncertainty)
    return float(certificate.lower), float(certificate.upper)


def from_table(folder, text=LOANS, name="table.csv"):
    return cb.io.read_csv(write(folder, text, name), 0.9, policy=[0])


def from_gymnasium(folder):
    outcomes = [(0.92, 0, 10, False), (0.05, 0, -110, False), (0.03, 0, -110, False)]
    return cb.io.from_gymnasium({0: {0: [(1, 0, 0, False)], 1: outcomes}}, 0.9, policy=[0])


def from_mdpax(folder):
    class Loans:
        state_space = jnp.array([[0]])
        action_space = random_event_space = jnp.array([[0], [1]])

        def state_to_index(self, state):
            return state[0]

        def random_event_probability(self, state, action, event):
            return jnp.where(event == 1, 0.08, 0.92)

        def transition(self, state, action, event):
            return state, action * (10 - 120 * event)

    return cb.io.from_mdpax(Loans(), 0.9, policy=[0])


def from_saved_file(folder):
    cb.io.save(folder / "loans.npz", from_table(folder))
    return cb.io.load(folder / "loans.npz")


@pytest.mark.parametrize("load", [from_table, from_gymnasium, from_mdpax, from_saved_file])
def test_an_error_moves_probability_between_outcomes(tmp_path, load):
    assert lending(load(tmp_path)) == pytest.approx((gain(0.088), gain(0.072)))


def test_the_command_line_names_the_outcome_and_the_error_that_it_bears(tmp_path):
    table = write(tmp_path, LOANS)
    old = write(tmp_path, "state,action\nopen,pass\n", "old.csv")
    new = write(tmp_path, "state,action\nopen,lend\n", "new.csv")
    options = "--discount", 0.9, "--current-policy", old, "--policy", new, "--error", "2%"
    (candidate,) = confbound("certify", table, *options, "--json").json["candidates"]
    assert candidate["lower"] == pytest.approx(gain(0.0816))
    assert candidate["largest_error"]["size"] == pytest.approx((10 / 120) / 0.08 - 1, rel=2e-3)
    (row,) = candidate["worst_world"]["rows"]
    assert (row["reward"], *row["world"]) == pytest.approx((-110, 0.0816, 0.0816))


def test_ways_of_ending_that_pay_differently_stay_apart(tmp_path):
    """Both lead to the one state that the loader adds, since `open` also goes on."""
    rows = "open,pass,open,1,0,no\nopen,lend,open,0.92,10,yes\nopen,lend,lost,0.08,-110,yes\n"
    path = write(tmp_path, HEADER.replace("\n", ",terminated\n") + rows)
    problem = cb.io.read_csv(path, 0.9, policy=[0, 0], initial=[1, 0])
    assert lending(problem) == pytest.approx((gain(0.088) / 10, gain(0.072) / 10))


def test_limits_hold_each_outcome(tmp_path):
    rows = "open,pass,open,1,1,0\nopen,lend,open,0.8,1,10\nopen,lend,open,0.07,0.09,-110\n"
    path = write(tmp_path, "state,action,next state,lower,upper,reward\n" + rows)
    problem, limits = cb.io.read_uncertain(path, 0.9, policy=[0])
    assert lending(problem, limits) == pytest.approx((gain(0.09), gain(0.07)))


def test_counts_bound_each_outcome_as_they_would_a_next_state(tmp_path):
    rows = "open,pass,open,50,0\nopen,lend,open,920,10\nopen,lend,open,80,-110\n"
    path = write(tmp_path, "state,action,next state,count,reward\n" + rows)
    problem, limits = cb.io.read_uncertain(path, 0.9, policy=[0], unlisted="impossible")
    least, most = cb.statistics.probability_limits(80, 1000, np.log(0.05))
    assert lending(problem, limits) == pytest.approx((gain(most), gain(least)))

    mdp = cb.ConfMDP([0.0], 0.9, [1.0])
    counts = cb.Sparse(np.zeros((1, 2, 2), int), [[[50, 0], [920, 80]]], [[[0, 0], [10, -110]]])
    config, limits = cb.robust.from_counts(mdp, counts, possible=np.array([[[1, 0], [1, 1]]], bool))
    problem = cb.Problem(mdp, *cb.families.tabular(mdp, cb.Pair([0], config)))
    assert lending(problem, limits) == pytest.approx((gain(most), gain(least)))


def test_alternatives_and_candidates_share_the_slots_of_their_outcomes(tmp_path):
    paths = [write(tmp_path, LOANS, "loans.csv"), write(tmp_path, SAFER, "safer.csv")]
    problem = cb.io.read_csv(paths, 0.9, policy=[0])
    config = cb.io.read_config(paths[1], problem)["safer"]
    assert same_problem(config, problem.family.config.vertex(1))
    assert lending(problem, config=config) == pytest.approx((gain(0.055), gain(0.045)))


@pytest.mark.parametrize(
    "text, cause",
    [
        (LOANS.replace("-110", "-90"), "row 4.*is -90, but in the problem it is -110 or 10"),
        ("s,a,next,p\nopen,lend,open,1\n", "row 2.*pays -110 or 10.*Add a reward column"),
    ],
)
def test_a_candidate_must_say_which_outcome_it_means(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        cb.io.read_config(write(tmp_path, text, "new.csv"), from_table(tmp_path))


def test_a_dense_candidate_is_paid_the_mean_but_cannot_meet_an_error(tmp_path):
    problem = cb.io.read_csv(write(tmp_path, LOANS), 0.9, policy=[1])
    assert values(problem, np.ones((1, 2, 1))) == pytest.approx([gain(0.08)])
    with pytest.raises(ValueError, match="the candidate's has none"):
        lending(problem, config=np.ones((1, 2, 1)))


def test_random_lost_sales_tables_keep_every_outcome(tmp_path):
    """Demand beyond the stock is lost, so many demands lead to an empty shelf."""
    demand = np.random.default_rng(0).dirichlet(np.ones(6), 2)
    shelves = [(s, a, d, min(s + a, 3)) for s, a, d in np.ndindex(4, 2, 6)]
    outcomes = [(s, a, d, max(x - d, 0), 5 * min(x, d) - 2 * d - a) for s, a, d, x in shelves]
    texts = (
        HEADER + "".join(f"{s},{a},{t},{p[d]},{r}\n" for s, a, d, t, r in outcomes) for p in demand
    )
    problem = cb.io.read_csv([write(tmp_path, x, f"{i}.csv") for i, x in enumerate(texts)], 0.9)
    for index, p in enumerate(demand):
        config = problem.family.config.vertex(index)
        paid = (
            np.take_along_axis(np.asarray(problem.mdp.reward), config.next_state, -1)
            + config.reward
        )
        for s, a, d, t, r in outcomes:
            slots = (np.asarray(config.next_state)[s, a] == t) & np.isclose(paid[s, a], r)
            assert np.asarray(config.probability)[s, a, slots].sum() == pytest.approx(p[d])


def test_an_error_that_leads_anywhere_needs_the_reward_of_going_there(tmp_path):
    rows = "a,go,a,0.5,1\na,go,b,0.5,-1\nb,go,c,1,0\nc,go,c,1,0\n"
    anywhere = cb.robust.Uncertainty(total_variation=0.1)
    problem = cb.io.read_csv(write(tmp_path, HEADER + rows), 0.9)
    cb.io.save(tmp_path / "saved.npz", problem)
    for guessed in (problem, cb.io.load(tmp_path / "saved.npz")):
        current = cb.evaluate(guessed.mdp, guessed.pair)
        for judge in (cb.robust.certify, cb.robust.worst_world, cb.robust.largest_error):
            with pytest.raises(ValueError, match="only guesses.*probability 0"):
                judge(current, guessed.pair, uncertainty=anywhere)
    with pytest.raises(ValueError, match="only guesses.*`possible`"):
        cb.robust.from_counts(problem.mdp, np.ones((3, 1, 3)))
    assert cb.with_horizon(problem, 2).mdp.guessed

    stated = cb.io.read_csv(write(tmp_path, HEADER + rows + "a,go,c,0,-50\n"), 0.9)
    assert not stated.mdp.guessed and stated.mdp.reward[0, 0].tolist() == [1, -1, -50]


def test_a_horizon_keeps_an_outcome_of_probability_0(tmp_path):
    """The worst world moves 1% of the probability from the gain of 1 to the loss of 1,000."""
    table = HEADER + "open,pass,open,1,0\nopen,lend,open,1,1\nopen,lend,open,0,-1000\n"
    brief = cb.with_horizon(from_table(tmp_path, table), 1)
    lower, _ = lending(brief, cb.robust.Uncertainty(total_variation=0.01))
    assert -9.2 < lower <= 0.99 - 10


def test_an_alternative_keeps_the_reward_that_it_lists_with_probability_0(tmp_path):
    rest = HEADER + "open,pass,open,1,0\nshut,pass,shut,1,0\nshut,lend,shut,1,0\n"
    rare = write(tmp_path, rest + "open,lend,open,1,1\nopen,lend,shut,0,-1000\n", "rare.csv")
    even = write(tmp_path, rest + "open,lend,open,0.5,1\nopen,lend,shut,0.5,1\n", "even.csv")
    problem = cb.io.read_csv([rare, even], 0.9, initial=[1, 0], policy=[0, 0])
    lower, _ = lending(problem, cb.robust.Uncertainty(total_variation=0.01))
    assert -100 < lower <= (0.99 - 10) / (1 - 0.9 * 0.99)


@pytest.mark.usefixtures("in_32_bits")
@pytest.mark.parametrize(
    ("own", "stated", "agrees"),
    [
        (1000000.125, 999999.925, False),
        (1000000.125, 1000000.1, False),  # It rounds to the same float32, but nothing pays for it.
        (1000000.1, 1000000.1, True),
        (float(np.float32(0.1)), 0.1, True),
    ],
)
def test_a_candidate_reward_differs_only_by_rounding_that_is_paid(tmp_path, own, stated, agrees):
    table = HEADER + "open,pass,open,1,0\nopen,lend,open,1,{}\n"
    problem = from_table(tmp_path, table.format(own))
    candidate = write(tmp_path, table.format(stated), "new.csv")
    if agrees:
        assert cb.io.read_config(candidate, problem)["new"].tolist() == [[[1], [1]]]
    else:
        with pytest.raises(ValueError, match=f"is {stated}, but in the problem it is {own}"):
            cb.io.read_config(candidate, problem)


def test_a_candidate_may_not_change_the_reward_of_an_outcome_of_probability_0():
    def table(reward):
        rows = [("s", "go", "s", 1, 1), ("s", "go", "t", 0, reward), ("t", "go", "s", 1, 0)]
        return pd.DataFrame(rows, columns=["state", "action", "next", "probability", "reward"])

    problem = cb.io.read_csv(table(-5), 0.9)
    assert len(cb.io.read_config(table(-5), problem)) == 1
    with pytest.raises(ValueError, match="row 3"):
        cb.io.read_config(table(-1000), problem)
