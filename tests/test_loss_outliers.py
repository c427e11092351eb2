"""Which image losses are reported at the end of a run."""

import pytest

from trainer_core.picture_losses import get_outlier_threshold

DEMO_RATIOS = [1.53, 1.43, 1.29, 1.22, 1.19, 1.19, 1.03, 1, 0.99, 0.98]
DEMO_RATIOS += [0.97, 0.96, 0.96, 0.95, 0.93, 0.89, 0.87, 0.87, 0.83, 0.76]
"""Measured on the demo's 20 training images, all of which are valid."""


def test_outlier_threshold_exceeds_the_spread_of_valid_images():
    assert get_outlier_threshold(DEMO_RATIOS) == pytest.approx(1.19 * (1.19 / 0.92) ** 1.5)


def test_outlier_threshold_stays_low_among_similar_images():
    assert get_outlier_threshold([0.95, 1, 1, 1.05, 1.6]) == 1.5
