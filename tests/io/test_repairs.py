"""A table with something missing is refused, and one that is only rounded is read."""

import numpy as np
import pandas as pd
import pytest

import confbound as cb
from confbound.io._models._sums import distributions
from tests.io.support import HEADER, MACHINE, same_problem, values, write

PLANT = HEADER + ("ok,slow,ok,1,1\nok,fast,ok,0.99,2\nok,fast,down,0.01,0\ndown,repair,ok,1,-500\n")
QUEUE = HEADER + "".join(
    f"{n},serve,{n + 1},0.4,0\n{n},serve,{max(n - 1, 0)},0.6,1\n" for n in range(3)
)


def read(folder, text, discount=0.95, **options):
    return cb.io.read_csv(write(folder, text), discount, **options)


def row_of(cells):
    """A table whose first state and action has these probabilities."""
    first = "".join(f"0,go,{i},{cell},0\n" for i, cell in enumerate(cells.split()))
    return HEADER + first + "".join(f"{i},go,0,1,0\n" for i in range(1, len(cells.split())))


def test_the_whole_table_shows_the_loss(tmp_path):
    slow, fast = (values(read(tmp_path, PLANT, policy=[x, 2]))[0] for x in (0, 1))
    assert fast - slow == pytest.approx((1.98 - 0.95 * 5) / (1 - 0.9405 - 0.009025) - 20)


@pytest.mark.parametrize("discount", [0.95, 1])
@pytest.mark.parametrize(
    "text, cause",
    [
        (PLANT.replace("ok,fast,down,0.01,0\n", ""), "row 3.*sum to 0.99, not 1.*missing"),
        (PLANT.replace("fast,down", "fast,dwon"), "row 4.*no row leaves the next state 'dwon'"),
        (QUEUE, "row 6.*no row leaves the next state '3'"),
        (PLANT + "OK,idle,ok,1,0\n", "'ok' and 'OK' look alike, and have no action in common"),
    ],
)
def test_a_damaged_table_is_not_repaired(tmp_path, text, cause, discount):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, text, discount)


def test_one_alternative_cannot_lean_on_the_rows_of_another(tmp_path):
    short = write(tmp_path, PLANT.replace("down,repair,ok,1,-500\n", ""), "short.csv")
    with pytest.raises(ValueError, match="short.csv, row 4.*no row leaves"):
        cb.io.read_csv([write(tmp_path, PLANT), short], 0.95)


def test_every_way_in_refuses_a_lost_outcome(tmp_path):
    problem = read(tmp_path, PLANT)
    lost = write(tmp_path, "s,a,next,p\nok,fast,ok,0.99\n", "lost.csv")
    for load in [
        lambda: cb.io.read_config(lost, problem),
        lambda: cb.io.read_policy(write(tmp_path, "s,a,p\nok,fast,0.99\n"), problem),
        lambda: read(tmp_path, PLANT, initial=[0.99, 0]),
        lambda: cb.io.from_gymnasium({0: {0: [(0.99, 0, 2, False)]}}, 0.95),
        lambda: cb.io.from_mdptoolbox([[[0.99, 0], [1, 0]]], [2, 0], 0.95),
    ]:
        with pytest.raises(ValueError, match="sum to 0.99, not 1"):
            load()


@pytest.mark.parametrize(
    "cells",
    [
        "0.33 0.33 0.33",
        "0.333 0.333 0.333",
        "33% 33% 33%",
        "0.88 0.13",
        "0.988 0.0123",
        "0.2 0.27 0.27 0.27",
    ],
)
def test_a_gap_that_the_digits_explain_is_rescaled(tmp_path, cells):
    with pytest.warns(UserWarning, match="row 2.*were rescaled"):
        problem = read(tmp_path, row_of(cells))
    written = np.array(cells.replace("%", "").split(), float)
    assert problem.pair.config[0, 0].tolist() == pytest.approx(written / written.sum(), abs=1e-15)


@pytest.mark.parametrize(
    "cells",
    [
        "0.5 0.49",
        "0.99 0 0",
        "0.99 0.005",
        "0.999 0.0005",
        "0.900 0.050 0.040",
        "90.0% 5.0% 4.0%",
        "0.3 0.3 0.3",
    ],
)
def test_a_gap_that_they_do_not_explain_is_refused(tmp_path, cells):
    with pytest.raises(ValueError, match="row 2.*the probabilities sum to"):
        read(tmp_path, row_of(cells))


@pytest.mark.parametrize("style", [".2f", ".3f", ".4f", ".4g"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_honestly_rounded_rows_are_read(style, dtype):
    exact = 0.05 + 0.85 * np.random.default_rng(0).dirichlet(np.ones(3), 1000)
    written = np.array([format(x, style) for x in exact.ravel()], dtype).astype(float)
    with pytest.warns(UserWarning, match="were rescaled"):
        read_back = distributions(written, np.arange(3000) // 3, str)
    assert read_back.reshape(-1, 3).sum(1) == pytest.approx(1, abs=1e-5)


def test_rounded_rows_are_judged_before_episodes_are_restarted(tmp_path):
    rows = "a,go,a,0.33,3,no\na,go,b,0.33,0,no\na,go,b,0.33,0,yes\nb,go,a,1,0,no\n"
    text = HEADER.replace("\n", ",terminated\n") + rows
    with pytest.warns(UserWarning, match="were rescaled"):
        problem = read(tmp_path, text, 1, initial=[1 / 7, 6 / 7], average=True)
    assert np.sum(problem.pair.config.probability[0]) == pytest.approx(1)


def frame_of(folder, text):
    return pd.read_csv(write(folder, text))


def test_a_dataframe_reads_as_its_file_does(tmp_path):
    problem, frame = read(tmp_path, MACHINE), frame_of(tmp_path, MACHINE)
    assert same_problem(cb.io.read_csv(frame, 0.95), problem)
    assert cb.io.read_csv([frame, frame], 0.95).config_labels == ("0", "1")
    assert np.array_equal(cb.io.read_config(frame, problem)["table"], problem.pair.config)
    limits = frame.assign(lower=frame["probability"]).rename(columns={"probability": "upper"})
    assert np.array_equal(cb.io.read_uncertain(limits, 0.95)[1].lower, problem.pair.config)


def test_errors_tell_dataframes_apart(tmp_path):
    good = frame_of(tmp_path, MACHINE)
    with pytest.raises(ValueError, match="The DataFrame 'new', row 1: no column for 'reward'"):
        cb.io.read_csv({"old": good, "new": good.drop(columns="reward")}, 0.95)
    with pytest.raises(ValueError, match="The DataFrame '1', row 2.*sum to 0.125"):
        cb.io.read_csv([good, good[1:]], 0.95)
