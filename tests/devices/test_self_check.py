"""`python -m benchmarks device` passes here, and fails where the arithmetic is wrong."""

import jax
import pytest

import confbound as cb
from benchmarks import device
from tests import soak

pytestmark = pytest.mark.slow


@pytest.mark.optimised
def test_it_passes(capsys):
    device.main()
    assert "float64" in (printed := capsys.readouterr().out) and "No interval missed" in printed


def test_every_case_can_fail(monkeypatch, capsys):
    def false(current, candidate, **_):
        return cb.Certificate(1e30 + 0 * candidate.policy.sum(), 0.0)

    monkeypatch.setattr(jax, "default_backend", lambda: "METAL")
    monkeypatch.setattr(cb, "certify", false)
    monkeypatch.setitem(soak.BOUNDS, "certify", false)
    jax.clear_caches()
    try:
        with pytest.raises(SystemExit, match=f"{4 * 500 + 256 + 1} intervals missed"):
            device.main()
    finally:
        # They hold traces that were made for another backend.
        jax.clear_caches()
    assert "float64" not in capsys.readouterr().out
