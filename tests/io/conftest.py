import jax
import pytest


@pytest.fixture(autouse=True, scope="package")
def fresh_caches():
    """These modules load the same few tables, so they keep what they compile until all are done."""
    yield
    jax.clear_caches()
