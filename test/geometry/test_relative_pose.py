import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from siamese_ros.geometry.relative_pose import (
    NormalisedCorrespondences,
    estimate_essential_ransac,
    fit_rotation,
)
from siamese_ros.geometry.statistics import compute_median
from test.geometry.two_views import NOISE_SIGMA, compute_rotation_error_deg, directions, rotations


def simulate_correspondences(rotation, translation):
    """Return 150 noisy correspondences, of which the first 20 are outliers."""
    rng = np.random.default_rng(0)
    rays = np.column_stack([rng.uniform(-0.7, 0.7, (150, 2)), np.ones(150)])
    points = rays * rng.uniform(5, 30, (150, 1))
    target, source = (
        xyz[:, :2] / xyz[:, 2:] + rng.normal(0, NOISE_SIGMA / 2, (150, 2))
        for xyz in (points @ rotation.T + translation, points)
    )
    target[:20] += rng.uniform(-0.05, 0.05, (20, 2))
    return NormalisedCorrespondences(target, source, NOISE_SIGMA)


@given(rotations)
def test_fit_rotation_with_outliers(rotation):
    pose = fit_rotation(simulate_correspondences(rotation, 0))
    assert compute_rotation_error_deg(pose.rotation, rotation) < 0.01
    assert pose.inliers[20:].mean() > 0.95


@given(rotations, directions)
def test_estimate_essential_ransac_with_outliers(rotation, translation):
    pose = estimate_essential_ransac(simulate_correspondences(rotation, translation))
    assert compute_rotation_error_deg(pose.rotation, rotation) < 0.15
    assert pose.direction @ translation > 0.995 * np.linalg.norm(translation)


@given(st.lists(st.floats(-1e6, 1e6), min_size=1))
def test_compute_median_equals_numpy_median(values):
    assert compute_median(np.array(values)) == np.median(values)
