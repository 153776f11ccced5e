"""Folders of Parquet parts, whose columns and types need not agree."""

import numpy as np
import pandas as pd
import pytest

import confbound as cb
from tests.io.support import values

COLUMNS = ["state", "action", "next state", "probability", "reward"]
WAIT = pd.DataFrame([["on", "wait", "on", 1.0, 1.0]], columns=COLUMNS)
SELL = pd.DataFrame([["on", "sell", "on", 1.0, 5.0]], columns=COLUMNS)
READERS = {
    "model": lambda path: cb.io.read_csv(path, 0.9),
    "counts": lambda path: cb.io.read_uncertain(path, 0.9),
    "policy": lambda path: cb.io.read_policy(path, cb.io.read_csv(WAIT, 0.9)),
    "log": cb.io.read_log,
    "decisions": lambda path: cb.io.read_decisions(path, features=["state"]),
}


def folder_of(path, *parts):
    for number, part in enumerate(parts):
        part.to_parquet(path / f"part-{number}.parquet")
    return path


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("order", [1, -1])
def test_a_column_that_only_some_parts_have_is_refused(tmp_path, read, order):
    folder = folder_of(tmp_path, *[WAIT, SELL.assign(terminated=True)][::order])
    with pytest.raises(ValueError, match="part-0.parquet and part-1.parquet has.*'terminated'"):
        read(folder)


def test_parts_may_differ_in_their_index_and_in_the_order_of_their_columns(tmp_path):
    waiting = WAIT.assign(terminated=False).set_index("action")
    selling = SELL.assign(terminated=True).iloc[:, ::-1].set_axis([7])
    folder = folder_of(tmp_path, waiting, selling, WAIT[:0])
    wait, sell = (values(cb.io.read_csv(folder, 0.9, policy=[x]))[0] for x in (0, 1))
    assert sell - wait == pytest.approx(-5)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_the_first_part_does_not_round_the_others(tmp_path, dtype):
    folder = folder_of(tmp_path, WAIT.astype({"reward": dtype}), SELL.assign(reward=1e6 + 0.01))
    assert cb.io.read_csv(folder, 0.9).mdp.reward.ravel().tolist() == [1, 1e6 + 0.01]


def test_folder_names_have_one_type_for_all_parts(tmp_path):
    for name in ("007", "north"):
        (tmp_path / f"config={name}").mkdir()
        folder_of(tmp_path / f"config={name}", WAIT)
    assert cb.io.read_csv(tmp_path, 0.9).config_labels == ("007", "north")
