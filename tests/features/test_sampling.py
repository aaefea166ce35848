import numpy as np
import pytest

from lowcross.features.sampling import kept_share


@pytest.mark.parametrize("kept", [1.0, 0.1, 0.01])
@pytest.mark.parametrize("drift", [0.5, 1, 2])
def test_a_logs_click_rate_tells_how_many_non_clicks_it_kept(kept, drift):
    random = np.random.default_rng(0)
    clicks = random.binomial(100_000, 0.02 * drift)
    assert kept_share(clicks, random.binomial(100_000 - clicks, kept), 0.02 / 0.98, [0.1, 0.01]) == kept


def test_a_log_without_rows_or_without_clicks_is_whole():
    assert kept_share(0, 0, 0.02, [0.1]) == kept_share(0, 50, 0.02, [0.1]) == 1
