"""Several tables as alternatives, and tables as candidates for an existing problem."""

import equinox as eqx
import numpy as np
import pytest

import confbound as cb
from tests.io.support import HEADER, MACHINE, best_return, dense, ring, solve, values, write

STURDY = MACHINE.replace("0.6,", "0.9,").replace("0.4,", "0.1,")
DEARER = STURDY.replace("-300", "-450")


def without_rewards(text):
    return "".join(line.rpartition(",")[0] + "\n" for line in text.splitlines())


def with_outcomes(**texts):
    rows = [f"{name},{row}\n" for name, text in texts.items() for row in text.splitlines()[1:]]
    return "idoutcome," + HEADER + "".join(rows)


def read(folder, *texts, **options):
    paths = [write(folder, text, f"{name}.csv") for name, text in zip("abc", texts, strict=False)]
    return cb.io.read_csv(paths, 0.9, **options)


def candidate(folder, text, problem):
    return cb.io.read_config(write(folder, text, "new.csv"), problem)["new"]


@pytest.fixture
def disputed(tmp_path):
    return read(tmp_path, MACHINE, DEARER, coordinates=[0, 1, 2], policy=[0, 1, 2])


def test_tables_are_aligned_by_label_and_start_at_the_first(tmp_path):
    upside_down = HEADER + "".join(reversed(STURDY.splitlines(keepends=True)[1:]))
    problem = read(tmp_path, MACHINE, upside_down)
    assert problem.config_labels == ("a", "b")
    assert np.array_equal(problem.pair.config, read(tmp_path, MACHINE).pair.config)
    assert np.array_equal(problem.family.config.vertex(1), read(tmp_path, STURDY).pair.config)


@pytest.mark.parametrize("weights", [[0.25, 0.75], {"sturdy": 0.75, "old": 0.25}])
def test_outcomes_are_alternatives_with_weights(tmp_path, weights):
    problem = read(tmp_path, with_outcomes(old=MACHINE, sturdy=STURDY), weights=weights)
    assert problem.config_labels == ("old", "sturdy")
    assert problem.pair.config[1, 0, 1] == pytest.approx(0.25 * 0.6 + 0.75 * 0.9)


def test_outcomes_in_several_files_are_named_after_both(tmp_path):
    problem = read(tmp_path, with_outcomes(x=MACHINE, y=STURDY), MACHINE)
    assert problem.config_labels == ("a/x", "a/y", "b")


@pytest.mark.parametrize(
    "weights, cause", [([1], "one number for each"), ({"c": 1}, "names 'c'"), ([1, 1], "sum to 2")]
)
def test_bad_weights(tmp_path, weights, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, MACHINE, STURDY, weights=weights)


def test_alternatives_that_pay_differently_keep_their_best_returns(tmp_path, disputed):
    for index, text in enumerate([MACHINE, DEARER]):
        best = best_return(disputed, disputed.family.config.vertex(index))
        assert best == pytest.approx(best_return(read(tmp_path, text)))


def test_a_reward_that_differs_is_paid_on_an_outcome(disputed):
    assert disputed.state_labels == ("new", "worn", "broken")
    for index, extra in enumerate([0, -150]):
        config = disputed.family.config.vertex(index)
        assert config.probability[1, 1] @ config.reward[1, 1] == extra


def test_a_reward_that_differs_says_nothing_of_unlisted_transitions(tmp_path):
    table = HEADER + "a,go,b,1,1\nb,go,a,1,0\n"
    assert not read(tmp_path, table, table).mdp.guessed
    assert read(tmp_path, table, table.replace("b,1,1", "b,1,2")).mdp.guessed


def test_every_mixture_is_exact_when_rewards_differ(tmp_path):
    rng = np.random.default_rng(1)
    p, r = rng.dirichlet(np.ones(3), (3, 3, 2)), rng.integers(0, 3, (3, 3, 2, 3))
    texts = [
        HEADER
        + "".join(f"{s},{a},{t},{x[s, a, t]},{y[s, a, t]}\n" for s, a, t in np.ndindex(x.shape))
        for x, y in zip(p, r, strict=True)
    ]
    weights, policy = np.array([0.2, 0.3, 0.5]), rng.dirichlet(np.ones(2), 3)
    problem = read(tmp_path, *texts, weights=weights, policy=policy)
    truth = solve(
        np.tensordot(weights, p, 1), np.tensordot(weights, (p * r).sum(-1), 1), 0.9, policy
    )
    assert values(problem) == pytest.approx(truth)


def test_alternatives_must_offer_the_same_actions(tmp_path):
    with pytest.raises(ValueError, match="a.csv has no action 'service' in state 'new'.*b.csv"):
        read(tmp_path, MACHINE, MACHINE + "new,service,new,1,-300\n")


def test_a_state_in_one_alternative_only(tmp_path):
    spare = MACHINE.replace("replace,new", "replace,spare") + "spare,run,new,1,7\n"
    with pytest.raises(ValueError, match="a.csv never mentions the state 'spare'.*`initial`"):
        read(tmp_path, MACHINE, spare)
    with pytest.raises(ValueError, match="a.csv never mentions the state 'Worn'.*has 'worn'"):
        read(tmp_path, MACHINE, MACHINE.replace("worn", "Worn"), initial=[1, 0, 0, 0])
    problem = read(tmp_path, MACHINE, spare, initial=[1, 0, 0, 0])
    assert values(problem)[:3] == pytest.approx(values(read(tmp_path, MACHINE)))
    second = values(problem, problem.family.config.vertex(1))
    assert second == pytest.approx(values(read(tmp_path, spare)))


@pytest.mark.parametrize("text", [STURDY, without_rewards(STURDY)])
def test_a_candidate_is_the_configuration_that_its_table_gives(tmp_path, text):
    config = candidate(tmp_path, text, read(tmp_path, MACHINE))
    assert np.array_equal(config, read(tmp_path, STURDY).pair.config)


def test_candidates_are_named_after_their_outcomes(tmp_path):
    path = write(tmp_path, with_outcomes(old=MACHINE, sturdy=STURDY))
    configs = cb.io.read_config(path, read(tmp_path, MACHINE))
    assert {name: config[1, 0, 1] for name, config in configs.items()} == {
        "old": 0.6,
        "sturdy": 0.9,
    }


def test_a_partial_candidate_keeps_the_rest(tmp_path):
    changed = HEADER + "worn,run,worn,0.9,800\nworn,run,broken,0.1,-2500.25\n"
    with pytest.warns(UserWarning, match=r"leaves out some states and actions \(3\)"):
        config = candidate(tmp_path, changed, read(tmp_path, MACHINE))
    assert np.array_equal(config, read(tmp_path, STURDY).pair.config)


def test_a_new_transition_is_accepted_when_its_reward_is_right(tmp_path):
    botched = MACHINE.replace("service,new", "service,worn")
    problem = read(tmp_path, MACHINE)
    config = candidate(tmp_path, botched, problem)
    assert values(problem, config) == pytest.approx(values(read(tmp_path, botched)))


def test_a_row_at_probability_zero_states_a_reward(tmp_path):
    problem = read(tmp_path, MACHINE + "worn,service,worn,0,-77\n")
    botched = MACHINE.replace("service,new,1,-300", "service,worn,1,-77")
    config = candidate(tmp_path, botched, problem)
    assert values(problem, config) == pytest.approx(values(read(tmp_path, botched)))


def test_a_reward_by_state_and_action_covers_new_transitions(tmp_path):
    problem = cb.io.from_mdptoolbox([np.eye(2)], [1, 2], 0.9)
    config = candidate(tmp_path, "s,a,next,p\n0,0,1,1\n1,0,0,1\n", problem)
    assert config.tolist() == [[[0, 1]], [[1, 0]]]


@pytest.mark.parametrize(
    "text, cause",
    [
        (DEARER, "row 6.*is -450, but in the problem it is -300"),
        (
            MACHINE.replace("new,1,-300", "worn,1,-5"),
            "row 6.*is -5, but the problem would pay -300",
        ),
        (without_rewards(MACHINE.replace("service,new", "service,worn")), "row 6.*has no reward"),
        (MACHINE + "new,service,new,1,0\n", "row 8.*not available"),
        (MACHINE.replace("broken,0.4", "scrap,0.4"), "row 5: the next state 'scrap' is not in"),
        (MACHINE.replace("0.4", "0.3"), "row 4.*sum to 0.9"),
    ],
)
def test_refused_candidates(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"new.csv, {cause}"):
        candidate(tmp_path, text, read(tmp_path, MACHINE))


def test_a_candidate_finds_the_outcome_that_pays_its_reward(tmp_path, disputed):
    for index, text in enumerate([MACHINE, DEARER]):
        config = candidate(tmp_path, text, disputed)
        assert eqx.tree_equal(config, disputed.family.config.vertex(index))
    with pytest.raises(ValueError, match="pays -450 or -300.*Add a reward column"):
        candidate(tmp_path, without_rewards(DEARER), disputed)


def test_sparse_candidates_and_alternatives_share_their_support(tmp_path):
    faster = ring(800).replace("0.75", "0.875").replace("0.25", "0.125")
    problem = read(tmp_path, ring(800), faster)
    config = candidate(tmp_path, without_rewards(faster), problem)
    assert np.array_equal(config.next_state, problem.pair.config.next_state)
    assert np.array_equal(config.probability, problem.family.config.vertex(1).probability)
    assert dense(config)[5, 0, 5:7].tolist() == [0.125, 0.875]
