"""Limits from counts hold the truth as often as they promise, whenever the counting stops."""

import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import confbound as cb
from confbound.robust import from_counts
from confbound.statistics import probability_limits

MDP = cb.ConfMDP(np.zeros(3), 0.9, [1, 0, 0])
TRUTH = np.array([[[0.7, 0.29, 0.01], [0.2, 0.8, 0]], [[0.5, 0.25, 0.25], [1, 0, 0]]])[[0, 1, 0]]


def wealth(hits, trials, chance):
    """Exactly, as a product of the gambler's forecasts over the chances."""
    forecasts = math.prod(Fraction(2 * i + 1, 2) for n in (hits, trials - hits) for i in range(n))
    chance = Fraction(chance)
    return forecasts / math.factorial(trials) / chance**hits / (1 - chance) ** (trials - hits)


@pytest.mark.parametrize(("hits", "trials"), [(1, 2), (3, 10), (150, 200), (0, 50), (7, 7), (0, 0)])
def test_each_limit_is_where_the_wealth_reaches_its_target(hits, trials):
    lower, upper = map(float, probability_limits(hits, trials, math.log(0.01)))
    assert lower == 0 if hits == 0 else 100 <= wealth(hits, trials, lower) < 100.001
    assert upper == 1 if hits == trials else 100 <= wealth(hits, trials, upper) < 100.001


@pytest.mark.parametrize("chance", [0.03, 0.5])
def test_a_logger_that_stops_at_the_first_miss_rarely_gets_one(chance):
    trials = np.arange(1, 301)
    hits = (np.random.default_rng(0).random((1000, 300)) < chance).cumsum(1)
    lower, upper = probability_limits(hits, trials, math.log(0.2))
    assert 0.03 < ((chance < lower) | (chance > upper)).any(1).mean() < 0.2


def holds(truth, config, limits):
    lower, upper = (np.asarray(limit) for limit in (limits.lower, limits.upper))
    if isinstance(config, cb.Sparse):
        slots = np.asarray(config.next_state)[..., None] == np.arange(truth.shape[-1])
        lower, upper = ((limit[..., None] * slots).sum(2) for limit in (lower, upper))
    elsewhere = 0 if limits.elsewhere is None else np.asarray(limits.elsewhere)
    return (truth >= lower).all() and (np.maximum(truth - upper, 0).sum(-1) <= elsewhere).all()


@pytest.mark.parametrize("layout", ["dense", "declared", "sparse"])
def test_all_rows_are_held_together_although_the_logger_hunts_for_a_miss(layout):
    random, misses, runs = np.random.default_rng(1), 0, 25
    for _ in range(runs):
        counts = np.zeros_like(TRUTH)
        for _ in range(6):
            # It returns most often to the rows that have strayed furthest.
            visits = counts.sum(-1, keepdims=True)
            astray = np.abs(counts - visits * TRUTH).max(-1) / np.sqrt(visits[..., 0] + 1)
            counts += random.multinomial(np.where(astray > 0.4, 10, 2), TRUTH)
            given = cb.Sparse(np.indices(TRUTH.shape)[2], counts) if layout == "sparse" else counts
            possible = TRUTH > 0 if layout == "declared" else None
            if not holds(TRUTH, *from_counts(MDP, given, possible=possible, confidence=0.8)):
                misses += 1
                break
    assert misses <= 0.2 * runs


def test_the_mass_of_many_rare_successors_is_held():
    states = 300
    truth = np.full((states, 1, states), 0.5 / (states - 1))
    truth[..., 0] = 0.5
    counts = np.random.default_rng(2).multinomial(40, truth)
    mdp = cb.ConfMDP(np.zeros(states), 0.9, np.eye(states)[0])
    _, limits = from_counts(mdp, cb.Sparse(np.indices(truth.shape)[2], counts))
    assert ((truth * (counts == 0)).sum(-1) <= np.asarray(limits.elsewhere)).all()


def test_what_was_never_seen_stays_possible_unless_it_is_ruled_out():
    counts = (1000 * TRUTH).round() * [[[1]], [[1]], [[0]]]
    config, limits = from_counts(MDP, counts)
    assert limits.basis == "statistical" and 0 < limits.upper[0, 1, 2] < 0.02
    assert np.asarray(config[:2]) == pytest.approx(TRUTH[:2])
    assert not limits.lower[2].any() and (limits.upper[2] == 1).all()
    _, declared = from_counts(MDP, counts, possible=TRUTH > 0)
    assert declared.upper[0, 1, 2] == 0 and declared.lower[1, 1, 0] == 1
    _, sparse = from_counts(MDP, cb.Sparse(np.indices(TRUTH.shape)[2], counts))
    assert 0 < sparse.elsewhere[0, 1] < 0.02 and (sparse.elsewhere[2] == 1).all()


def test_float32_limits_are_rounded_outwards():
    counts = (10**9 * TRUTH).round()
    narrow = cb.ConfMDP(np.zeros(3, "float32"), np.float32(0.9), np.float32([1, 0, 0]))
    (_, exact), (_, rounded) = from_counts(MDP, counts), from_counts(narrow, counts)
    assert rounded.lower.dtype == "float32"
    assert (rounded.lower <= exact.lower).all() and (rounded.upper >= exact.upper).all()


@pytest.mark.parametrize("possible", [None, np.ones((3, 1, 3), bool)])
def test_a_log_that_records_only_the_ends_does_not_make_them_certain(possible):
    # Each episode is cut short after a step, and where it would have gone on is not known.
    ends = np.random.default_rng(3).random(2000) < 0.3
    zeros = np.zeros(2000, int)
    log = cb.logs.Log(zeros, zeros, zeros, None, ends, np.arange(2000), states=2, actions=1)
    mdp = cb.ConfMDP(np.zeros(3), 1.0, [1, 0, 0], terminal=[False, False, True])
    config, limits = from_counts(mdp, log, possible=possible)
    assert holds(np.array([[[0.1, 0.6, 0.3]]] * 3), config, limits)
    assert 0.25 < limits.lower[0, 0].max() < 0.3


def test_a_log_gives_the_frequencies_of_its_steps():
    state, action = [0, 1, 0, 0, 2, 0], [0, 1, 0, 0, 1, 0]
    log = cb.logs.Log(
        state, action, [0] * 6, [1, 0, 0, 2, 0, 1], [False] * 6, None, states=3, actions=2
    )
    config, _ = from_counts(MDP, log)
    assert config.next_state[0, 0].tolist() == [0, 1, 2]
    assert config.probability[0, 0].tolist() == [0.25, 0.5, 0.25]


@pytest.mark.parametrize("ends", [False, True])
def test_a_log_of_outcomes_that_the_model_has_merged_needs_a_declaration(ends):
    # Steps that end their episode all lead to the one terminal state, whatever the log calls it.
    following = [0, 0, 1 * ends]
    steps = [0] * 3, [0] * 3, [10, 10, -110], following, [ends] * 3, [0, 1, 2]
    log = cb.logs.Log(*steps, states=2, actions=1)
    with pytest.raises(ValueError, match="Steps 0 and 2.*pay 10 and -110.*known_means=True"):
        from_counts(ENDING, log)
    config, _ = from_counts(ENDING, log, known_means=True)
    assert config.next_state[0, 0].tolist() == [2 * ends]


def logged(states, actions=(0, 1), /, **labels):
    """The second action keeps the first state 19 times in 20."""
    first, second = states
    rows = [(first, actions[1], first)] * 19 + [(first, actions[1], second)]
    rows += [(second, actions[0], first)]
    table = pd.DataFrame(rows, columns=["state", "action", "next_state"])
    return cb.io.read_log(table.assign(reward=0.0, terminated=False), **labels)


ENDING = cb.ConfMDP(np.zeros(3), 0.9, [1, 0, 0], terminal=[False, False, True])


@pytest.mark.parametrize(("mdp", "states"), [(MDP, (1, 2)), (ENDING, (1, 2)), (MDP, "ba")])
def test_labels_that_may_skip_some_of_the_models_states_are_not_positions(mdp, states):
    with pytest.raises(ValueError, match="nothing says which of those.*Give read_log `states`"):
        from_counts(mdp, logged(states))


@pytest.mark.parametrize(("seen", "states"), [((1, 2), 3), ("ba", ["c", "b", "a"])])
def test_labels_in_the_models_order_give_its_rows(seen, states):
    log = logged(seen, ("wait", "go"), states=states, actions=["wait", "go"])
    config, _ = from_counts(MDP, log, possible=np.ones((3, 2, 3), bool))
    assert config[1, 1].tolist() == [0, 0.95, 0.05]


def test_an_order_that_the_reader_chose_is_refused():
    with pytest.raises(ValueError, match="states 'a', 'b', and nothing says.*read_log `states`"):
        from_counts(ENDING, logged("ba"))
    with pytest.raises(ValueError, match="actions '1', '2', and nothing says.*read_log `actions`"):
        from_counts(MDP, logged((0, 1), (1, 2)))


ONES = np.ones((3, 2, 3))
ENDED = cb.logs.Log([0], [0], [0.0], [1], [True], None, states=3, actions=2)
MIXED = cb.logs.Log([0], [0], [0.0], [1], [False], None, states=3, actions=2, config=[1])


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        (TRUTH, {}, "0.7 at state 0, action 0, successor 0"),
        (-ONES, {}, "must be 0, 1, 2"),
        (ONES[:2], {}, "S = 3"),
        (ONES, {"possible": TRUTH > 0}, "that transition was seen"),
        (ONES, {"possible": TRUTH}, "must be booleans"),
        (ONES, {"confidence": 95}, "between 0 and 1"),
        (cb.Sparse(0 * ONES, ONES), {}, "two slots"),
        (cb.Sparse(3 * ONES, ONES), {}, "from 0 to 2"),
        (ENDED, {}, "not in a terminal state"),
        (MIXED, {}, "several configurations"),
    ],
)
def test_bad_input_is_named(counts, options, message):
    with pytest.raises(ValueError, match=message):
        from_counts(MDP, counts, **options)


def test_a_step_that_may_have_ended_may_lead_to_the_terminal_state():
    zeros = np.zeros(500, int)
    log = cb.logs.Log(zeros, zeros, zeros, zeros, np.full(500, np.nan), None, states=1, actions=1)
    mdp = cb.ConfMDP(np.zeros((2, 1)), 0.9, np.array([1.0, 0]), terminal=np.array([False, True]))
    assert holds(np.array([[[0.0, 1]]] * 2), *from_counts(mdp, log))
