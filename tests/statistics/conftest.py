import numpy as np
import pytest


@pytest.fixture
def grid_weights():
    """The share of the wealth that each bet of the grid starts with."""
    return np.array([34 / (15 * k * (k + 1)) for k in range(2, 17)])
