"""No work is lost to a full disk or to Ctrl-C, and no label commands the terminal."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest

import confbound as cb
from tests.cli.support import MODELS, NEW_RULE, OLD_RULE, PUMP, confbound, is_png

resource = pytest.importorskip("resource")


@pytest.mark.parametrize(
    "command, key, picture",
    [
        (["inspect"], "return", "old.png"),
        (["certify", "--policy", NEW_RULE], "candidates", "old.pdf"),
        (["tightness", "--policy", NEW_RULE, "--bound", "certify"], "bounds", "old.svg"),
        (["improve", "--max-updates", 0], "returns", "old.png"),
    ],
)
@pytest.mark.sliced
@pytest.mark.cpu_only
def test_a_full_disk_keeps_the_old_picture_and_the_report(command, key, picture):
    """A GPU's compiler writes files, and so would meet the limit first."""
    Path(picture).write_text("precious")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        outcome = confbound(*command, *PUMP, "--plot", picture, "--json", code=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"Error: {picture} was not written: File too large" in outcome.err
    assert key in outcome.json
    assert os.listdir() == [picture]
    assert Path(picture).read_text() == "precious"


@pytest.mark.parametrize("writer, lost", [("save", "new.npz"), ("write_policy", "new.csv")])
def test_one_failed_file_costs_nothing_else(monkeypatch, writer, lost):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cb.io, writer, full_disk)
    outputs = "--save", "new.npz", "--output", "new.csv", "--plot", "new.png"
    outcome = confbound("improve", *PUMP, "--max-updates", 1, *outputs, code=1)
    assert f"Error: {lost} was not written: No space left" in outcome.err
    assert outcome.fact("Starting return") == "1534.3813"
    assert set(os.listdir()) == {"new.npz", "new.csv", "new.png"} - {lost}
    assert is_png("new.png")


# The search is one compiled call that never returns, so no timing needs to be tight.
ENDLESS_SEARCH = """
import signal, sys, jax, numpy as np
from confbound import Improvement
from confbound.cli import main
from confbound.cli._models import _improve

def search(mdp, family, params, *, callback, **_):
    spin = jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0] < 2, jax.numpy.sin, x))
    spin(np.full(10**4, 3.0)).block_until_ready()
    history = np.array([1.0, 3.0]), np.array([2.0])
    state = "in progress", "proved", 0.0
    callback(Improvement(params, family(params), *history, *state, margins=np.zeros((2, 0))))
    spin(np.ones(10**4)).block_until_ready()

signal.signal(signal.SIGINT, signal.default_int_handler)
_improve.improve = search
main()
"""


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_compiled_code():
    arguments = ["improve", *map(str, PUMP), "--output", "kept.csv", "--save", "kept.npz", "--json"]
    command = [sys.executable, "-c", ENDLESS_SEARCH, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert any(line.startswith(b"update 1") for line in process.stderr)
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            out, _ = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130
    assert json.loads(out)["reason"] == "interrupted"
    kept = cb.io.load("kept.npz")
    assert cb.io.read_policy("kept.csv", kept).tolist() == kept.pair.policy.tolist()


def test_control_characters_are_shown_as_text():
    evil = "\x1b[2J\x9b\u202e"
    names = [f"{evil}{path.name}" for path in MODELS]
    for name, path in zip(names, MODELS, strict=True):
        Path(name).write_text(path.read_text().replace("worn", f"w{evil}"), "utf-8")
    with Path(names[0]).open("a", encoding="utf-8") as file:
        file.write("#good,run,good,1,0\n")
    for arguments, code in [
        (["inspect", *names[1:], "--plot", f"{evil}.svg"], 0),
        (["certify", *names[1:], "--config", f"{evil}bearings", "--plot", "ranks.svg"], 0),
        (["certify", names[0], "--config", evil], 1),
    ]:
        outcome = confbound(*arguments, "--discount", 0.98, code=code)
        assert not set(outcome.out + outcome.err) & set("\x1b\x9b\u202e")
        assert r"\x1b[2J\x9b\u202e" in (outcome.err if code else outcome.out)
    for picture in Path().glob("*.svg"):
        ElementTree.parse(picture)
        assert r"\x1b[2J" in picture.read_text("utf-8")


def test_every_type_of_table_is_taken():
    today, filtered, bearings, rule = map(pd.read_csv, [*MODELS, OLD_RULE])
    names = ["today.tsv", "filter.csv.gz", "bearings.xlsx", "rule.parquet"]
    today.to_csv(names[0], sep="\t", index=False)
    filtered.to_csv(names[1], index=False)
    bearings.to_excel(names[2], index=False)
    rule.to_parquet(names[3])
    options = "--discount", 0.98, "--current-policy", names[3]
    outcome = confbound("certify", *names[:3], *options, "--config", "filter", "--config", names[1])
    assert outcome.fact("Current return") == "1534.3813"
    assert outcome.fact("filter") == outcome.fact("filter.csv.gz")
