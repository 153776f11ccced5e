"""Tables in other types of file, and numbers on their way into JAX."""

import io
import sys

import jax
import numpy as np
import openpyxl
import pandas as pd
import pytest

import confbound as cb
from tests.io.support import HEADER, MACHINE, ring, same_problem, save_as, values, write

ENDINGS = [".tsv", ".csv.gz", ".xlsx", ".parquet"]
TYPED = [".xlsx", ".parquet"]
COLUMNS = HEADER.strip().split(",")


def frame(text):
    return pd.read_csv(io.StringIO(text))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_table_can_be_of_every_type(tmp_path, ending):
    texts = {
        "path": MACHINE,
        "policy": "state,action,p\nworn,run,0.125\nworn,service,0.875\n",
        "initial": "state\nworn\n",
        "coordinates": "state,x\nnew,0\nworn,1.125\nbroken,3\n",
    }
    plain = {name: write(tmp_path, text, f"{name}.csv") for name, text in texts.items()}
    typed = {name: save_as(tmp_path / f"{name}{ending}", frame(x)) for name, x in texts.items()}
    problem = cb.io.read_csv(discount=0.9, **typed)
    assert same_problem(problem, cb.io.read_csv(discount=0.9, **plain))
    assert np.array_equal(cb.io.read_config(typed["path"], problem)["path"], problem.pair.config)


def test_names_drop_the_whole_ending(tmp_path):
    paths = [save_as(tmp_path / name, frame(MACHINE)) for name in ("a.CSV.gz", "v1.2.parquet")]
    assert cb.io.read_csv(paths, 0.9).config_labels == ("a", "v1.2")


@pytest.mark.parametrize("ending", TYPED)
def test_stored_numbers_keep_their_value_and_their_label(tmp_path, ending):
    rows = [[1, 0.5, 20.0, 1, 1.125, True], [20, 0.5, 1.0, 1, -2.375, None]]
    table = pd.DataFrame(rows, columns=[*COLUMNS, "terminated"])
    problem = cb.io.read_csv(save_as(tmp_path / f"t{ending}", table), 0.5)
    assert problem.state_labels == ("1", "20", "terminal")
    assert problem.action_labels == ("0.5",)
    assert values(problem).tolist() == [1.125, -2.375 + 1.125 / 2, 0]


def test_parquet_keeps_its_index_its_categories_and_its_long_integers(tmp_path):
    ids = [2**60, 2**60 + 1]
    table = pd.DataFrame(
        {"state": ids, "a": pd.Categorical(["go", "go"]), "next": ids, "p": 1, "notes": [[], ["x"]]}
    )
    table["r"] = np.float32([0.1, 0.2])
    table.set_index("state").to_parquet(tmp_path / "t.parquet")
    problem = cb.io.read_csv(tmp_path / "t.parquet", 0)
    assert problem.state_labels == tuple(map(str, ids))
    assert values(problem).tolist() == table["r"].tolist()


def test_a_workbook_may_have_a_title_comments_and_numbers_as_text(tmp_path):
    rows = [[], ["Plan"], COLUMNS, ["# a", "b"], ["x", "go", "y", "100%", 1.125], []]
    path = workbook(tmp_path / "t.xlsx", plan=[*rows, ["y", "go", "y", 1, "0,5"]])
    assert values(cb.io.read_csv(path, 0)).tolist() == [1.125, 0.5]


@pytest.mark.parametrize(
    "sheets, cause",
    [
        ({}, "holds no table"),
        ({"old": [COLUMNS], "new": [COLUMNS]}, "several sheets.*'old', 'new'"),
        ({"a": [[], COLUMNS, [], ["x", "go", "x", 1]]}, "row 4: the reward is empty"),
        ({"a": [COLUMNS, ["#N/A"] * 5]}, "row 2: the state is a spreadsheet's error"),
        ({"a": [COLUMNS, ["x", "go", "x", 1, "1.125"]]}, "row 2.*could have a decimal mark"),
        (
            {"a": [COLUMNS, ["x", "go", "x", 1, False], ["y", "go", "x", 1, 5]]},
            "row 2.*'False' is not a finite number",
        ),
    ],
)
def test_refused_workbooks(tmp_path, sheets, cause):
    with pytest.raises(ValueError, match=f"t.xlsx.*{cause}"):
        cb.io.read_csv(workbook(tmp_path / "t.xlsx", **sheets), 0.9)


@pytest.mark.parametrize("reward, cause", [(None, "is empty"), (np.inf, "not a finite number")])
def test_refused_parquet(tmp_path, reward, cause):
    table = pd.DataFrame([["x", "go", "x", 1, 0.0], ["x", "no", "x", 1, reward]], columns=COLUMNS)
    with pytest.raises(ValueError, match=f"t.parquet, row 3: the reward .*{cause}"):
        cb.io.read_csv(save_as(tmp_path / "t.parquet", table), 0.9)


@pytest.mark.parametrize("ending", ENDINGS[1:])
def test_a_damaged_file_is_named(tmp_path, ending):
    good = save_as(tmp_path / f"t{ending}", frame(MACHINE)).read_bytes()
    for content in (good[: len(good) // 2], MACHINE):
        with pytest.raises(ValueError, match=f"t{ending}: the file is damaged"):
            cb.io.read_csv(write(tmp_path, content, f"t{ending}"), 0.9)
    with pytest.raises(FileNotFoundError):
        cb.io.read_csv(tmp_path / f"absent{ending}", 0.9)


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match=r"confbound\[excel\]"):
        cb.io.read_csv("t.xlsx", 0.9)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_policy_is_written_as_its_name_says(tmp_path, ending):
    problem = cb.io.read_csv(write(tmp_path, MACHINE.replace("worn", "=1+1")), 0.9)
    policy = [[1, 0, 0], [0.1 + 0.2, 0.7, 0], [0, 0, 1]]
    cb.io.write_policy(tmp_path / f"p{ending}", problem, policy)
    assert cb.io.read_policy(tmp_path / f"p{ending}", problem).tolist() == policy


def test_a_file_name_cannot_command_the_terminal(tmp_path):
    with pytest.raises(ValueError, match=r"\\x1b\[2J.csv"):
        cb.io.read_csv(write(tmp_path, "", "\x1b[2J.csv"), 0.9)


@pytest.mark.parametrize("states", [3, 800], ids=["dense", "sparse"])
def test_a_reward_that_overflows_float32_is_refused(tmp_path, states):
    path = write(tmp_path, ring(states).replace(",-1\n", ",-1e39\n"))
    cb.io.save(tmp_path / "wide.npz", cb.io.read_csv(path, 0.9))
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match="reward.*float32"):
            cb.io.read_csv(path, 0.9)
        with pytest.raises(ValueError, match="wide.npz: reward.*float32"):
            cb.io.load(tmp_path / "wide.npz")
