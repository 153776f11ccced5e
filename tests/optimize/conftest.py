import pytest

from confbound.optimize import _judge


@pytest.fixture(autouse=True)
def unclamped(request, monkeypatch):
    """`certified` is then the certificate itself, so no test passes because it was cut to fit."""
    if request.node.get_closest_marker("clamped") is None:
        monkeypatch.setattr(_judge, "at_most_the_rise", lambda gain, _: gain)
