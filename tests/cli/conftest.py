import jax
import pytest


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="package")
def fresh_caches():
    """These modules run the same few problems, so they keep each other's compiled programs."""
    yield
    jax.clear_caches()
