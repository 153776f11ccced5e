"""What a command imports, and the compiled code that it keeps for the next one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from confbound.cli import _keep_compiled_code
from tests.cli.support import OLD_RULE, PUMP

SETTINGS = "JAX_COMPILATION_CACHE_DIR", "JAX_COMPILATION_CACHE_MAX_SIZE", "TF_CPP_MIN_LOG_LEVEL"
CERTIFY = "certify", *map(str, PUMP), "--policy", str(OLD_RULE), "--lookahead", "0"


@pytest.fixture(autouse=True)
def environment(in_empty_directory, monkeypatch):
    """A copy, without what the tests' own process has set."""
    copy = {name: value for name, value in os.environ.items() if name not in SETTINGS}
    monkeypatch.setattr(os, "environ", copy | {"XDG_CACHE_HOME": str(Path("cache").resolve())})


def run(arguments, *unwanted):
    """In a process of its own, which cannot import the unwanted modules."""
    script = f"import sys; sys.modules.update(dict.fromkeys({unwanted})); import confbound.cli as c"
    command = [sys.executable, "-c", f"{script}; c.main()", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ)


def entries():
    return {path: path.stat().st_size for path in Path("cache").rglob("*-cache")}


@pytest.mark.slow
def test_compiled_code_is_kept_and_found_again():
    kept = []
    for _ in range(2):
        done = run(CERTIFY, "matplotlib")
        assert (done.returncode, done.stderr) == (0, "") and "1534.3813" in done.stdout
        kept.append(entries())
    assert kept[0] and kept[0] == kept[1]


def test_the_cache_drops_old_entries_to_stay_within_its_size():
    _keep_compiled_code()
    folder = Path(os.environ["JAX_COMPILATION_CACHE_DIR"])
    limit = int(os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"])
    (folder / "old-cache").write_bytes(bytes(limit))
    (folder / "old-atime").write_bytes(bytes(8))
    script = "import jax; jax.jit(abs)(1.0)"
    subprocess.run([sys.executable, "-W", "error", "-c", script], env=os.environ, check=True)
    assert 0 < sum(entries().values()) < limit


def test_a_cache_folder_that_cannot_be_made_is_done_without():
    Path("cache").touch()
    _keep_compiled_code()
    assert not os.environ.keys() & SETTINGS


def test_a_folder_of_the_users_own_is_not_trimmed():
    os.environ["JAX_COMPILATION_CACHE_DIR"] = "mine"
    _keep_compiled_code()
    assert os.environ["JAX_COMPILATION_CACHE_DIR"] == "mine"
    assert "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ
