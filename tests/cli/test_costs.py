"""A table of costs, under headings of its own, is the pump with every word turned round."""

from pathlib import Path

import pandas as pd
import pytest

from tests.cli.support import MODELS, NEW_RULE, OLD_RULE, PUMP, confbound, pump, true_return

COLUMNS = "--column", "cost=spent", "--column", "state=condition"
COSTS = [
    *(path.name for path in MODELS),
    "--discount",
    0.98,
    "--current-policy",
    OLD_RULE,
    *COLUMNS,
]


@pytest.fixture(autouse=True)
def tables_of_costs(in_empty_directory):
    for path in MODELS:
        table = pd.read_csv(path).rename(columns={"state": "condition"})
        table.assign(spent=-table.pop("reward")).to_csv(path.name, index=False)


@pytest.mark.parametrize(
    ("command", "label", "drawn"),
    [
        (["inspect"], "Cost", "cost to go"),
        (["certify", "--policy", NEW_RULE], "Current cost", "certified net saving"),
        (["improve", "--change", "policy"], "Starting cost", "certified ceiling"),
        (["tightness", "--policy", NEW_RULE, "--bound", "certify"], None, "true saving"),
    ],
    ids=["inspect", "certify", "improve", "tightness"],
)
@pytest.mark.sliced
def test_words_speak_of_costs_and_json_keeps_its_meaning(command, label, drawn):
    in_rewards = confbound(*command, *PUMP, "--json").json
    assert confbound(*command, *COSTS, "--json").json == in_rewards | {"costs": True}
    text = confbound(*command, *COSTS, "--plot", "costs.svg")
    assert not {"return", "gain", "gains"} & set(text.out.lower().split())
    assert drawn in Path("costs.svg").read_text()
    if label is not None:
        assert text.fact(label) == f"{-true_return(pump(), pump().pair):.4f}"


def test_costs_fall_by_the_saving_and_a_saved_problem_remembers():
    text = confbound("improve", *COSTS, "--change", "policy", "--save", "new.npz")
    before, after = float(text.fact("Starting cost")), float(text.fact("Final cost"))
    assert 2000 < before - after == pytest.approx(float(text.fact("True saving")), abs=2e-4)
    assert "update 1: cost" in text.err
    assert confbound("inspect", "new.npz").fact("Cost") == text.fact("Final cost")
