"""Runs as_a_user.py without any of the settings that make the other tests quick."""

import os
import subprocess
import sys

import jax

from tests import ROOT


def test_the_main_paths_with_the_defaults_of_jax():
    ordinary = {name: x for name, x in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    # Neither the number of devices nor the cache changes how a program is compiled.
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
    }
    command = [sys.executable, "-W", "error", "-m", "tests.as_a_user"]
    done = subprocess.run(
        command, cwd=ROOT, env=ordinary | settings, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
