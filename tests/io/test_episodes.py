"""Tables that say where episodes end, and other columns that could change their meaning."""

import re
from functools import partial

import gymnasium
import numpy as np
import pytest

import confbound as cb
from tests.io.support import HEADER, best_return, same_problem, solve, values, write

FLAGGED = HEADER.replace("\n", ",terminated\n")
# The way back from `sold` is open only to an episode that starts there.
SHOP = (
    FLAGGED
    + "stock,sell,sold,0.5,8,True\nstock,sell,stock,0.5,0,False\nsold,buy,stock,1,-2,False\n"
)
QUICKER = SHOP.replace("sold,0.5", "sold,0.75").replace("stock,0.5", "stock,0.25")


def shop_values(chance):
    stock = 8 * chance / (1 - 0.5 * (1 - chance))
    return [stock, -2 + 0.5 * stock]


def read(folder, text, **options):
    return cb.io.read_csv(write(folder, text), 0.5, **options)


def candidate(folder, text, problem):
    return cb.io.read_config(write(folder, text, "new.csv"), problem)["new"]


def without_flags(text):
    return "".join(line.rpartition(",")[0] + "\n" for line in text.splitlines())


def table_of(name):
    table = gymnasium.make(name).unwrapped.P
    return FLAGGED + "".join(
        f"{s},{a},{t},{p},{r},{ends}\n"
        for s in table
        for a in table[s]
        for p, t, r, ends in table[s][a]
    )


@pytest.mark.parametrize(
    "heading, true, false",
    [
        ("terminated", "True", "False"),
        ("Done", "1", "0"),
        ("is_terminal", "1.0", "0.0"),
        ("Terminal?", "yes", "no"),
        ("terminated", "WAHR", "FALSCH"),
        ("terminated", "x", ""),
    ],
)
def test_nothing_is_earned_after_the_end(tmp_path, heading, true, false):
    text = SHOP.replace("terminated", heading).replace("True", true).replace("False", false)
    problem = read(tmp_path, text, policy=[0, 1], initial=[1, 0], coordinates=[0, 1])
    assert problem.state_labels == ("stock", "sold", "terminal")
    assert values(problem) == pytest.approx([*shop_values(0.5), 0])


def test_cliff_walking_as_a_table(tmp_path):
    path = write(tmp_path, table_of("CliffWalking-v1"))
    problem = cb.io.read_csv(path, 0.99, initial=np.eye(48)[36])
    assert best_return(problem) == pytest.approx(-(1 - 0.99**13) / 0.01)


def test_the_table_of_an_environment_is_a_candidate_for_it(tmp_path):
    problem = cb.io.from_gymnasium("CliffWalking-v1", 0.99)
    config = candidate(tmp_path, table_of("CliffWalking-v1"), problem)
    assert np.array_equal(config, problem.pair.config)


@pytest.mark.parametrize(
    "rest", ["end,go,end,1,0,True\n", "end,go,end,1,0,False\n", "end,go,b,1,0,0\nb,go,b,1,0,0\n"]
)
def test_flags_that_change_no_value_change_nothing(tmp_path, rest):
    text = FLAGGED + "a,go,end,1,3,True\n" + rest
    assert same_problem(read(tmp_path, text), read(tmp_path, without_flags(text)))


def test_a_column_that_is_never_true_changes_nothing(tmp_path):
    text = SHOP.replace("True", "False")
    problem = read(tmp_path, text)
    assert same_problem(problem, read(tmp_path, without_flags(text)))
    assert np.array_equal(candidate(tmp_path, text, problem), problem.pair.config)


def test_a_state_in_which_episodes_end_needs_no_rows(tmp_path):
    text = FLAGGED + "a,go,end,1,3,True\na,wait,a,1,0,False\n"
    unflagged = read(tmp_path, without_flags(text) + "end,go,end,1,0\nend,wait,end,1,0\n")
    assert same_problem(read(tmp_path, text), unflagged)


def test_random_flags_agree_with_a_process_that_stops(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(5):
        p = rng.dirichlet(np.ones(4), (3, 2))
        r = rng.normal(size=p.shape)
        ends = rng.random(p.shape) < 0.4
        ends[..., 3] = True
        labels = ["a", "b", "terminal", "out"]
        rows = (
            f"{labels[s]},{a},{labels[t]},{p[s, a, t]},{r[s, a, t]},{ends[s, a, t]}\n"
            for s, a, t in np.ndindex(p.shape)
        )
        problem = read(tmp_path, FLAGGED + "".join(rows))
        truth = solve((p * ~ends)[..., :3], (p * r).sum(-1), 0.5, np.full((3, 2), 0.5))
        assert problem.state_labels == (*labels, "terminal #2")
        assert values(problem) == pytest.approx([*truth, 0, 0])


def test_each_alternative_ends_in_its_own_way(tmp_path):
    texts = {"slow": SHOP, "quick": QUICKER, "endless": without_flags(SHOP)}
    problem = cb.io.read_csv({k: write(tmp_path, text, k) for k, text in texts.items()}, 0.5)
    for index, truth in enumerate([shop_values(0.5), shop_values(0.75), [5.6, 0.8]]):
        assert values(problem, problem.family.config.vertex(index))[:2] == pytest.approx(truth)


def test_a_candidate_ends_as_its_table_says(tmp_path):
    problem = read(tmp_path, SHOP)
    config = candidate(tmp_path, QUICKER, problem)
    assert values(problem, config)[:2] == pytest.approx(shop_values(0.75))


def test_a_candidate_whose_ends_cannot_be_kept_is_refused(tmp_path):
    with pytest.raises(ValueError, match="new.csv, row 2.*would go on paying"):
        candidate(tmp_path, SHOP, read(tmp_path, without_flags(SHOP)))
    with pytest.raises(ValueError, match="new.csv, row 2.*Add a reward column"):
        candidate(tmp_path, "s,a,next,p,done\nstock,sell,sold,1,1\n", read(tmp_path, SHOP))


def test_a_candidate_that_forgets_the_column_is_refused(tmp_path):
    text = FLAGGED + "a,go,b,1,1,True\nb,go,a,1,0,False\n"
    with pytest.raises(ValueError, match="row 2.*Add a column 'terminated'"):
        candidate(tmp_path, without_flags(text), read(tmp_path, text))


def test_a_flag_must_be_true_or_false(tmp_path):
    with pytest.raises(ValueError, match="row 2: 'maybe' in column 'terminated' is neither"):
        read(tmp_path, SHOP.replace("True", "maybe"))


def with_column(heading, cells):
    rows = zip(SHOP.splitlines(), [heading, *cells.split()], strict=True)
    return "".join(row.replace(",", f",{cell},", 1) + "\n" for row, cell in rows)


@pytest.mark.parametrize(
    "heading, cells",
    [
        ("truncated", "False True False"),
        ("Discount", "0.5 0.5 0.9"),
        ("duration (days)", "1 1 30"),
        ("repair cost", "0 0 $5"),
        ("is_available", "1 1 0"),
        ("goal", "no no yes"),
        ("start", "1 1 0"),
    ],
)
def test_a_column_that_would_change_the_model_needs_a_declaration(tmp_path, heading, cells):
    path, problem = write(tmp_path, with_column(heading, cells), "more.csv"), read(tmp_path, SHOP)
    for load in (partial(cb.io.read_csv, path, 0.5), partial(cb.io.read_config, path, problem)):
        with pytest.raises(ValueError, match=f"{re.escape(heading)}' would change the model"):
            load()
        load(ignore=heading)
    assert same_problem(cb.io.read_csv(path, 0.5, ignore=[heading]), problem)


@pytest.mark.parametrize(
    "heading, cells",
    [
        ("truncated", "False False False"),
        ("done", "True False False"),
        ("terminal", "A B B"),
        ("epoch", "first first second"),
        ("discount", "0.5 0.50 0.5"),
        ("repair cost", "0 0.0 0"),
        ("available", "yes yes yes"),
        ("start", "2024 2025 2025"),
        ("fee", "$5 $5 $5"),
        ("", "5 5 5"),
    ],
)
def test_other_columns_that_may_be_meant_to_count_get_a_warning(tmp_path, heading, cells):
    with pytest.warns(UserWarning, match=f"column '?{heading or 2}.* are not used"):
        problem = read(tmp_path, with_column(heading, cells))
    assert values(problem)[:2] == pytest.approx(shop_values(0.5))
