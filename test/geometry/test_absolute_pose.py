import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from siamese_ros.geometry.absolute_pose import MIN_PNP_POINTS, sample_depths, solve_pnp
from siamese_ros.geometry.covariance import compute_pose_difference
from siamese_ros.geometry.relative_pose import NormalisedCorrespondences
from test.geometry.two_views import (
    NOISE_SIGMA,
    POINT_COUNT,
    compute_rotation_error_deg,
    rotations,
    seeds,
    simulate_views,
)

translations = st.tuples(*[st.floats(-0.7, 0.7)] * 3).map(np.array)
TRANSLATION = np.array([0.4, -0.1, 0.2])


@settings(max_examples=50)
@given(seeds, rotations, translations, st.integers(0, 40))
def test_solve_pnp_with_outliers_and_missing_depths(seed, rotation, translation, outlier_count):
    points, depths_m = simulate_views(seed, rotation, translation, outlier_count)
    depths_m[-30:] = 0
    pose = solve_pnp(points, depths_m)
    assert compute_rotation_error_deg(pose.rotation, rotation) < 0.1
    np.testing.assert_allclose(pose.translation, translation, atol=0.005)
    assert pose.errors.shape == (POINT_COUNT - 30,)
    assert (pose.errors[:outlier_count] > 10).all() and pose.errors[outlier_count:].max() < 6


@settings(max_examples=20)
@given(seeds, rotations, st.floats(0.5, 2))
def test_solve_pnp_from_initial_pose_scales_translation_with_depth(seed, rotation, scale):
    points, depths_m = simulate_views(seed, rotation, TRANSLATION)
    pose = solve_pnp(points, scale * depths_m, initial=solve_pnp(points, depths_m))
    assert compute_rotation_error_deg(pose.rotation, rotation) < 0.1
    np.testing.assert_allclose(pose.translation / scale, TRANSLATION, atol=0.005)


@settings(max_examples=5)
@given(rotations)
def test_solve_pnp_information_is_consistent_with_errors(rotation):
    chi_squared = []
    for seed in range(40):
        pose = solve_pnp(*simulate_views(seed, rotation, TRANSLATION))
        error = compute_pose_difference(pose.rotation, pose.translation, rotation, TRANSLATION)
        chi_squared.append(error @ pose.information @ error)
    assert 4.5 < np.mean(chi_squared) < 9  # The mean for six degrees of freedom is 6.


@pytest.mark.parametrize("depth_count", [0, MIN_PNP_POINTS - 1, MIN_PNP_POINTS])
def test_solve_pnp_requires_min_depth_count(depth_count):
    points, depths_m = simulate_views(0, np.eye(3), TRANSLATION)
    depths_m[depth_count:] = 0
    assert (solve_pnp(points, depths_m) is not None) == (depth_count == MIN_PNP_POINTS)


@settings(max_examples=20)
@given(seeds)
def test_solve_pnp_returns_none_for_unrelated_points(seed):
    points, depths_m = simulate_views(seed, np.eye(3), TRANSLATION)
    mismatched = NormalisedCorrespondences(points.target[::-1], points.source, NOISE_SIGMA)
    assert solve_pnp(mismatched, depths_m) is None
    assert solve_pnp(points, depths_m) is not None


def test_sample_depths_rounds_and_clamps_pixels():
    depth_mm = np.array([[1000, 2000, 0], [4000, 5000, 65535]], np.uint16)
    pixels = np.array([[0.6, 0.4], [2, 0], [-3, 0.6], [9, 9]])
    assert sample_depths(depth_mm, pixels).tolist() == [2, 0, 4, 65.535]
