"""Cells that differ stay apart, and a cell with no value is never given one."""

import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow.parquet
import pytest

import confbound as cb
from tests.io.support import MACHINE, save_as, write


def bandit(**columns):
    return pd.DataFrame({"state": 0, "action": 0, "reward": 0, "terminated": True} | columns)


ALIKE = {
    "long": list(np.eye(1024)[[100, 200, 300]]),
    "close": [np.array([0.1 + i * 1e-12]) for i in range(3)],
    "nested": [{"pixels": row} for row in np.eye(1024)[[100, 200, 300]]],
    "bytes": [np.int16(i).tobytes() for i in (9, 10, 11)],
}


@pytest.mark.parametrize("kind", ALIKE)
def test_cells_that_print_alike_are_different_states(kind, tmp_path):
    table = bandit(state=ALIKE[kind] * 2)
    path = save_as(tmp_path / "log.parquet", table)
    for source in (table, path, pd.read_parquet(path, dtype_backend="pyarrow")):
        log = cb.io.read_log(source)
        assert log.states == 3 and log.state[:3].tolist() == log.state[3:].tolist()
    assert cb.io.read_log(table, states=ALIKE[kind]).state.tolist() == [0, 1, 2] * 2


@pytest.mark.parametrize(
    "times",
    [
        [1700000000000000100, 1700000000000000001],
        ["1700000000.000000100", "1700000000.000000001"],
        ["1 Apr 2024", "2 Mar 2024"],
        ["June 1, 2024 1:00 PM", "1 Jun 2024 11:00"],
        ["01.04.2024", "31.03.2024"],
        ["4/1/2024 09:00", "3/31/2024 10:00"],
    ],
)
def test_the_second_row_comes_first(times, tmp_path):
    for episode in ([0, 1], [0, 0]):
        table = bandit(reward=[1, 2], timestamp=times, episode=episode, terminated=False)
        for source in (table, save_as(tmp_path / "log.csv", table)):
            assert cb.io.read_log(source).reward.tolist() == [2, 1]


def test_long_integers_beside_an_empty_cell_keep_their_digits(tmp_path):
    ids = [2**60 + 1, 2**60 + 2]
    steps = {"state": ids, "action": [0, 0], "reward": [0, 0], "next state": [ids[1], None]}
    pyarrow.parquet.write_table(pyarrow.table(steps), tmp_path / "log.parquet")
    assert cb.io.read_log(tmp_path / "log.parquet").state_labels == tuple(map(str, ids))


def with_results(path, cell, calculation):
    """The workbook as a program that stores the results of formulas would have saved it."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in members.items():
            text = re.sub(r"><f>(.*?)</f><v ?/?>(</v>)?", cell, text)
            archive.writestr(name, re.sub("<calcPr.*?>", calculation, text))


@pytest.mark.parametrize("stored", [None, r"><f>\1</f><v>0</v>"], ids=["openpyxl", "XlsxWriter"])
@pytest.mark.parametrize("heading", ["terminated", "done"])
def test_a_formula_that_was_never_computed_is_named(heading, stored, tmp_path):
    path = tmp_path / "t.xlsx"
    table = bandit(next=[0, 0], p=0.5).drop(columns="terminated").assign(**{heading: "=1=1"})
    table.to_excel(path, index=False, engine="openpyxl")
    if stored:
        with_results(path, stored, '<calcPr calcId="124519"/>')
    for read in (cb.io.read_log, lambda path: cb.io.read_csv(path, 0.9)):
        with pytest.raises(ValueError, match=f"row 2: the '?{heading}.*has not been computed"):
            read(path)


@pytest.mark.parametrize(
    ("stored", "ended"),
    [(r' t="b"><f>\1</f><v>1</v>', True), (r' t="str"><f>\1</f><v></v>', False)],
)
def test_a_computed_formula_is_its_result(stored, ended, tmp_path):
    path = tmp_path / "t.xlsx"
    bandit(terminated=["=F1"]).to_excel(path, index=False, engine="openpyxl")
    with_results(path, stored, "")
    assert cb.io.read_log(path).terminated.tolist() == [ended]


@pytest.mark.parametrize("twin", ["ill.", "\uff49\uff4c\uff4c"])
def test_labels_that_look_alike_are_pointed_out(twin):
    with pytest.warns(UserWarning, match="look alike"):
        assert cb.io.read_log(bandit(state=["ill", twin])).states == 2


def test_an_empty_flag_among_spelled_out_ones_is_refused():
    with pytest.raises(ValueError, match="row 3: the cell in column 'terminated' is empty"):
        cb.io.read_log(bandit(terminated=[False, None, True]))


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_no_rival(state, tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="openpyxl") as writer:
        bandit(reward=[1]).to_excel(writer, sheet_name="old", index=False)
        bandit(reward=[2]).to_excel(writer, sheet_name="new", index=False)
        writer.sheets["old"].sheet_state = state
    assert cb.io.read_log(tmp_path / "t.xlsx").reward.tolist() == [2]


def test_a_sheet_of_notes_is_no_rival(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="openpyxl") as writer:
        pd.DataFrame({"About": ["A trial"]}).to_excel(writer, sheet_name="Read me")
        bandit(reward=[2]).to_excel(writer, sheet_name="Steps", index=False)
    assert cb.io.read_log(tmp_path / "t.xlsx").reward.tolist() == [2]


def test_numbers_in_a_policy_that_could_be_labels_are_refused(tmp_path):
    path = write(tmp_path, "s,a,next,p,r\n0,1,0,1,0\n0,2,0,1,5\n")
    with pytest.raises(ValueError, match=r"positions from 0 among the actions \['1', '2'\]"):
        cb.io.read_csv(path, 0.9, policy=[1])
    assert cb.io.read_csv(path, 0.9, policy=np.eye(2)[[1]]).pair.policy.tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="or their labels"):
        cb.io.write_policy(path, cb.io.read_log(bandit(action=[1, 2])), [1])


def test_parts_without_a_time_follow_their_numbers(tmp_path):
    for part in (10, 2, 1):
        bandit(reward=[part]).to_parquet(tmp_path / f"part-{part}.parquet")
    with pytest.raises(ValueError, match="in the order of their names"):
        cb.io.read_log(tmp_path)
    assert cb.io.read_log(tmp_path, assume="in-order").reward.tolist() == [1, 2, 10]
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="is a Delta table"):
        cb.io.read_log(tmp_path)


@pytest.mark.parametrize("ending", [".xlsx", ".csv"])
def test_labels_that_a_spreadsheet_would_interpret_stay_text(ending, tmp_path):
    labels = ["#REF!", "#N/A", "=A1", "TRUE", "1-2", "007", "7", "1e3", "50%", "a\nb", "_x0041_"]
    log = cb.io.read_log(bandit(state=labels, action=labels), states=labels, actions=labels)
    path = tmp_path / f"policy{ending}"
    cb.io.write_policy(path, log, np.arange(len(labels)))
    np.testing.assert_array_equal(cb.io.read_policy(path, log), np.eye(len(labels)))
    if ending == ".xlsx":
        cells = [cell for row in openpyxl.load_workbook(path).active for cell in row]
        assert {(cell.data_type, cell.number_format) for cell in cells} == {("s", "@")}


@pytest.mark.parametrize("label", ["a\x07", "a\rb", "a" * 40_000], ids=["bell", "return", "long"])
def test_a_label_that_a_workbook_would_change_is_refused(label, tmp_path):
    problem = cb.io.read_csv(write(tmp_path, MACHINE.replace("worn", f'"{label}"')), 0.9)
    with pytest.raises(ValueError, match="which a workbook cannot"):
        cb.io.write_policy(tmp_path / "policy.xlsx", problem, problem.pair.policy)


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("episode", pd.array(["a", None], "string")),
        ("episode", ["a", None]),
        ("terminated", pd.array([True, None], "boolean")),
    ],
)
def test_a_missing_value_in_an_array_is_named(name, column):
    arrays = {"terminated": [True, True], "episode": None} | {name: column}
    with pytest.raises(ValueError, match="Row 1: the episode is missing|terminated .* in row 1"):
        cb.logs.Log([0, 0], [0, 0], [0, 0], None, **arrays, states=1, actions=1)
