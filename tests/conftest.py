import gc
import os
from pathlib import Path

import jax
import matplotlib
import pytest

from tests import ROOT

jax.config.update("jax_enable_x64", True)
matplotlib.use("Agg")
# Workers share what they compile, and so do later runs.
cache = os.environ.get("CONFBOUND_TEST_CACHE", ROOT / "build" / "compiled")
jax.config.update("jax_compilation_cache_dir", str(cache))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# On a CPU, XLA logs each load from that cache as an error.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Test workers and the commands that they start share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tracing makes millions of small objects, and would record where each operation came from.
gc.set_threshold(100_000)
jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_addoption(parser):
    parser.addoption(
        "--jax-defaults",
        action="store_true",
        help="compile everything as JAX does for a user, which takes several times as long",
    )


def pytest_configure(config):
    """Compiling is most of the tests' time, and these flags halve it. Later versions lack them."""
    if not config.getoption("jax_defaults") and jax.__version_info__ < (0, 11):
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ.setdefault("XLA_FLAGS", flags)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """All but the first case of a sliced test are slow."""
    seen = set()
    for item in items:
        if item.get_closest_marker("sliced") and item.function in seen:
            item.add_marker("slow")
        seen.add(item.function)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_only") and jax.default_backend() != "cpu":
        pytest.skip("An accelerator does this in another way.")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """The commands that tests start keep out of the user's own."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def optimisation(request, monkeypatch):
    """XLA's optimisations take most of the rest. They stay on where rounding or speed matters."""
    is_marked = request.node.get_closest_marker("optimised") is not None
    disabled = not (is_marked or request.config.getoption("jax_defaults"))
    if not disabled and jax.config.read("jax_disable_most_optimizations"):
        # This setting is not in jit's cache key, so the test would reuse unoptimised programs.
        jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", disabled)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(disabled))


@pytest.fixture(autouse=True, scope="module")
def fresh_caches():
    """Modules share many programs, but thousands of them would slow the tests that follow.

    Each compiled kernel also takes memory maps. Linux allows 65,530, and XLA crashes beyond that.
    """
    yield
    listing = Path("/proc/self/maps")
    maps = listing.read_bytes().count(b"\n") if listing.exists() else 0
    if maps > 30_000 or len(jax.devices()[0].client.live_executables()) > 1500:
        jax.clear_caches()


@pytest.fixture
def in_32_bits():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def compilations():
    """The name of each program that is compiled, or loaded from the cache, during the test."""
    names = []

    def note(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)
