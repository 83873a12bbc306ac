import numpy as np
import pytest

from tb_layerview._samplers import screening
from tests.chains import by_element, correlated


@pytest.mark.parametrize("seed", range(12))
def test_the_estimates_follow_arviz_for_every_element(seed):
    rng = np.random.default_rng(seed)
    shape = (rng.integers(2, 6), rng.integers(20, 300), 8)
    values = correlated(shape, seed, rng.uniform(-0.6, 0.99, 8)) + rng.normal(size=(shape[0], 1, 8)) * 0.2
    if seed % 2:
        values = values.round(1)  # Rejected proposals make ties.
    found, expected = screening.estimates(values), by_element(values)
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-4)
    np.testing.assert_allclose(found[1:], expected[1:], rtol=1e-3)
