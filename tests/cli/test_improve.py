"""`improve`, and reading its results back."""

from pathlib import Path
from unittest.mock import Mock

import pytest

import confbound as cb
from confbound.cli import main
from confbound.cli._sections import _updates
from confbound.cli._sources._finite import FiniteSource
from tests.cli.support import PUMP, confbound, is_png, pump, true_gain, true_return

POLICY_GAP = "confbound.optimize._improve.policy_gap"


def certified_gains(*arguments):
    report = confbound("certify", *arguments, "--json").json
    return {entry["name"]: entry["lower"] for entry in report["candidates"]}


def test_the_bound_as_printed_is_never_worded_or_keyed_as_certified():
    command = "improve", *PUMP, "--discount", 0.1, "--bound", "decoupled-as-printed"
    outcome = confbound(*command, "--max-updates", 0, code=3)
    assert "no guarantee" in outcome.fact("Claimed gain") and "Certified" not in outcome.out
    report = confbound(*command, "--max-updates", 0, "--json", code=3).json
    assert (report["certified"], report["certified_gain"], report["claimed"]) == (None, None, [])


def test_the_report_says_what_was_gained_and_what_changed():
    outcome = confbound("improve", *PUMP, "--plot", "returns.png", "--save", "new.npz")
    assert outcome.fact("Starting return") == "1534.3813"
    certified, basis = outcome.fact("Certified gain").split()
    truth = true_gain(pump(), cb.io.load("new.npz").pair)
    assert truth - 0.01 < float(certified) <= truth
    assert 2000 < truth == pytest.approx(float(outcome.fact("True gain")), abs=1e-4)
    assert basis == "(proved)"
    assert outcome.fact("Stopped").startswith("converged")
    assert outcome.fact("Policy gap").startswith("no policy gains more than")
    assert "Changed: policy and config" in outcome.out
    assert outcome.fact("worn").split()[:2] == ["run", "service"]
    assert outcome.fact("bearings").split() == ["0.0000", "1.0000"]
    assert "update 1: return" in outcome.err
    assert "Warning" not in outcome.err
    assert is_png("returns.png")


def test_the_policy_file_alone_reproduces_a_change_of_policy():
    outcome = confbound("improve", *PUMP, "--change", "policy", "--output", "new.csv", "--json")
    report = outcome.json
    assert report["changed"] == ["policy"]
    assert report["weights"] == {"today": 1, "filter": 0, "bearings": 0}
    assert "Warning" not in outcome.err
    assert certified_gains(*PUMP, "--policy", "new.csv")["new.csv"] == pytest.approx(report["gain"])


def test_a_change_of_configuration_needs_the_saved_result():
    outcome = confbound("improve", *PUMP, "--output", "new.csv", "--save", "new.npz", "--json")
    assert "new.csv alone does not reproduce the gain" in outcome.err
    assert "--saved new.npz" in outcome.err
    gains = certified_gains(*PUMP, "--policy", "new.csv", "--saved", "new.npz")
    assert gains["new.csv"] + 1 < gains["new.npz"] == pytest.approx(outcome.json["gain"])
    resumed = confbound("improve", "new.npz", "--max-updates", 0, "--json", code=3).json
    assert resumed["returns"] == pytest.approx(outcome.json["returns"][-1:])
    assert (resumed["reason"], resumed["changed"]) == ("reached max_updates", [])


def test_ctrl_c_keeps_the_updates_certified_so_far(monkeypatch):
    def interrupt_after_one_update(line):
        if line.startswith("update 1"):
            raise KeyboardInterrupt

    monkeypatch.setattr(_updates, "print_notice", interrupt_after_one_update)
    command = "improve", *PUMP, "--output", "kept.csv", "--save", "kept.npz", "--json"
    report = confbound(*command, code=130).json
    assert (report["reason"], len(report["certified"])) == ("interrupted", 1)
    assert Path("kept.csv").read_text().startswith("state,action,probability")
    kept = certified_gains(*PUMP, "--saved", "kept.npz")["kept.npz"]
    assert kept == pytest.approx(report["gain"])


def test_ctrl_c_ends_the_process_without_tearing_down_the_compiler(monkeypatch, capsys):
    exits = []
    monkeypatch.setattr("confbound.cli.keep_compiled_code", Mock())
    monkeypatch.setattr("confbound.cli.gc", Mock())
    monkeypatch.setattr(FiniteSource, "load", Mock(side_effect=KeyboardInterrupt))
    monkeypatch.setattr("os._exit", exits.append)
    monkeypatch.setattr("sys.argv", ["confbound", "improve", "thermostat"])
    with pytest.raises(SystemExit):
        main()
    assert exits == [130]
    assert capsys.readouterr() == ("", "Interrupted.\n")


@pytest.mark.slow
def test_a_bound_that_does_not_apply_stops_with_its_constants():
    outcome = confbound("improve", *PUMP, "--bound", "coupled", code=3)
    assert outcome.fact("Stopped") == "the bound does not apply"
    assert "make it 1.9601" in outcome.out
    assert "Changed: nothing" in outcome.out


def test_ctrl_c_after_the_search_loses_only_the_policy_gap(monkeypatch):
    monkeypatch.setattr(POLICY_GAP, Mock(side_effect=KeyboardInterrupt))
    report = confbound("improve", *PUMP, "--output", "kept.csv", "--json", code=130).json
    assert (report["reason"], report["policy_gap"]) == ("converged", None)
    assert Path("kept.csv").exists()


@pytest.mark.slow
def test_a_family_of_code_shows_its_parameters_and_is_saved_as_tables(monkeypatch):
    # Nobody has asked for it, and it would compile a solver of its own.
    monkeypatch.setattr(POLICY_GAP, Mock(side_effect=AssertionError))
    options = "--change", "config", "--max-updates", 1
    outcome = confbound("improve", "thermostat", *options, "--save", "room.npz")
    assert outcome.fact("Starting return") == "-5.5760"
    assert outcome.fact("policy").split() == ["0.2000,", "0.0000"] * 2
    assert "Changed: config" in outcome.out
    saved = cb.io.load("room.npz")
    reached = true_return(saved, saved.pair)
    assert -5.57 < reached == pytest.approx(float(outcome.fact("Final return")), abs=1e-4)


@pytest.mark.slow
def test_a_continuous_problem_says_what_is_estimated():
    command = "improve", "linear_system", "--change", "policy", "--max-updates"
    outcome = confbound(*command, 0, code=3)
    assert outcome.fact("Final return").endswith("(estimated)")
    assert "statistical" in outcome.fact("Certified gain")
    assert "True gain" not in outcome.out
    report = confbound(*command, 1, "--seed", 7, "--json", "--plot", "returns.png").json
    assert is_png("returns.png")
    assert len(report["certified"]) == 1
    assert report["parameters"]["config"] == 0
    assert f"{report['returns'][0]:.4f}" not in outcome.fact("Starting return")
