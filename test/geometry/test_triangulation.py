import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from siamese_ros.geometry.se3 import make_transform
from siamese_ros.geometry.triangulation import triangulate_inverse_depths
from test.geometry.two_views import directions, rotations, seeds, simulate_views

COVARIANCE = np.diag(np.repeat([0.02, 0.01], 3) ** 2)  # metres, then radians
TRANSLATION = np.array([0.6, 0.0, 0.2])


@settings(max_examples=50)
@given(seeds, rotations, directions)
def test_triangulate_inverse_depths_weights_match_errors(seed, rotation, translation):
    points, depths_m = simulate_views(seed, rotation, translation)
    pose = make_transform(rotation, translation)
    inverse_depths, weights = triangulate_inverse_depths(points, pose, COVARIANCE)
    assert np.mean(weights > 0) > 0.95
    assert np.median(np.abs(inverse_depths * depths_m - 1)) < 0.02
    assert 0.3 < np.median(np.abs(inverse_depths - 1 / depths_m) * np.sqrt(weights)) < 2


@settings(max_examples=30)
@given(seeds, rotations, st.floats(-0.015, 0.015), st.floats(0.5, 2))
def test_triangulate_inverse_depths_corrects_rotation_and_keeps_prior_scale(
    seed, rotation, error_rad, scale
):
    points, depths_m = simulate_views(seed, rotation, TRANSLATION)
    rotation_error = cv2.Rodrigues(np.array([0, error_rad, 0]))[0]  # along the parallax
    prior = make_transform(rotation_error @ rotation, scale * TRANSLATION)
    inverse_depths, weights = triangulate_inverse_depths(points, prior, COVARIANCE)
    assert np.mean(weights > 0) > 0.95
    assert np.median(inverse_depths * depths_m * scale) == pytest.approx(1, abs=0.03)


@settings(max_examples=30)
@given(seeds, rotations)
def test_triangulate_inverse_depths_gives_outliers_no_weight(seed, rotation):
    points, _ = simulate_views(seed, rotation, TRANSLATION, outlier_count=30)
    pose = make_transform(rotation, TRANSLATION)
    _, weights = triangulate_inverse_depths(points, pose, COVARIANCE)
    # An outlier that is displaced along its epipolar line is undetectable.
    assert np.count_nonzero(weights[:30]) < 6 and np.mean(weights[30:] > 0) > 0.95


@pytest.mark.parametrize(("sigma_scale", "is_consistent"), [(1, False), (10, True)])
def test_triangulate_inverse_depths_rejects_contradicted_prior(sigma_scale, is_consistent):
    points, _ = simulate_views(0, np.eye(3), TRANSLATION)
    prior = make_transform(cv2.Rodrigues(np.array([0.08, 0, 0]))[0], TRANSLATION)
    _, weights = triangulate_inverse_depths(points, prior, sigma_scale**2 * COVARIANCE)
    assert weights.any() == is_consistent


@pytest.mark.parametrize(("point_count", "is_sufficient"), [(1, False), (19, False), (30, True)])
def test_triangulate_inverse_depths_requires_min_inliers(point_count, is_sufficient):
    points, _ = simulate_views(0, np.eye(3), TRANSLATION)
    pose = make_transform(np.eye(3), TRANSLATION)
    _, weights = triangulate_inverse_depths(points[np.arange(point_count)], pose, COVARIANCE)
    assert weights.shape == (point_count,) and weights.any() == is_sufficient
