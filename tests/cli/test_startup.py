"""What a command imports, and the compiled code that it keeps for the next one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from confbound.cli._cache import keep_compiled_code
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
        assert (done.returncode, done.stderr) == (3, "") and "1534.3813" in done.stdout
        kept.append(entries())
    assert kept[0] and kept[0] == kept[1]


def test_the_cache_drops_old_entries_to_stay_within_its_size():
    keep_compiled_code()
    folder = Path(os.environ["JAX_COMPILATION_CACHE_DIR"])
    limit = int(os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"])
    (folder / "old-cache").write_bytes(bytes(limit))
    (folder / "old-atime").write_bytes(bytes(8))
    script = "import jax; jax.jit(abs)(1.0)"
    subprocess.run([sys.executable, "-W", "error", "-c", script], env=os.environ, check=True)
    assert 0 < sum(entries().values()) < limit


@pytest.mark.parametrize("damage", ["cut short", "no time of last use"])
def test_a_damaged_entry_is_replaced_without_a_word(damage):
    def compile_programs(count):
        """A command whose work is swapped for so many small programs."""
        script = f"""
import sys, confbound.cli as cli
def build(*_):
    import jax
    for function in (abs, jax.lax.neg, jax.lax.exp)[:{count}]:
        jax.jit(function)(1.0)
    sys.exit()
cli._app._build = build
cli.main()
"""
        command = [sys.executable, "-c", script, "inspect", "thermostat"]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ)
        assert (done.returncode, done.stderr) == (0, "")

    compile_programs(1)
    (entry,) = entries()
    if damage == "cut short":
        entry.write_bytes(entry.read_bytes()[:10])
    else:
        (entry.parent / "orphan-cache").write_bytes(b"code")
    compile_programs(3)
    # From jax 0.11 on, an entry without a time does no harm, and so may stay.
    sizes = [size for path, size in entries().items() if path.name != "orphan-cache"]
    assert entry.exists() and len(sizes) >= 2 and min(sizes) > 10


def test_a_cache_folder_that_cannot_be_made_is_done_without():
    Path("cache").touch()
    keep_compiled_code()
    assert not os.environ.keys() & SETTINGS


def test_a_folder_of_the_users_own_is_not_trimmed():
    os.environ["JAX_COMPILATION_CACHE_DIR"] = "mine"
    keep_compiled_code()
    assert os.environ["JAX_COMPILATION_CACHE_DIR"] == "mine"
    assert "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ
