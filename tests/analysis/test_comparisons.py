import numpy as np
import pytest

from lowcross.analysis.comparisons import against_baseline
from lowcross.scoring.metrics import Scored
from lowcross.scoring.verdict import against


@pytest.mark.parametrize(
    ("rows", "shift", "words"),
    [(1000, 0.0, "within noise"), (1000, 1e-5, "too small to matter"), (8, 1.0, "too few rows or groups")],
)
def test_a_difference_is_within_noise_only_if_its_interval_holds_zero(rows, shift, words):
    labels, logits = np.arange(rows) % 2.0, np.random.default_rng(0).normal(size=rows)
    ours, theirs = (Scored(z, labels, np.ones(rows)) for z in (logits + shift * (2 * labels - 1), logits))
    assert words in against_baseline(against(ours, theirs)).split("log loss")[1]
