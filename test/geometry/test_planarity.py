import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from siamese_ros.geometry.correspondences import Correspondences
from siamese_ros.geometry.planarity import count_off_plane_points

NOISE_IMAGES = np.random.default_rng(0).integers(0, 256, (2, 400, 640), np.uint8)


def simulate_lateral_translation(rng, get_depths):
    points0 = rng.uniform(0, (640, 400), (300, 2)).astype(np.float32)
    points1 = points0 + rng.normal(0, 0.4, points0.shape).astype(np.float32)
    points1[:, 0] += 100 / get_depths(points0)
    return Correspondences(points0, points1)


@given(st.integers(0, 1000), st.floats(-1, 1))
def test_count_off_plane_points_ignores_mismatches_on_plane(seed, slant):
    rng = np.random.default_rng(seed)
    matches = simulate_lateral_translation(rng, lambda xy: 1 / (0.3 + slant * xy[:, 0] / 4000))
    matches.points1[:15] += rng.uniform(-60, 60, (15, 2)).astype(np.float32)
    assert count_off_plane_points(matches, *NOISE_IMAGES) < 5


@given(st.integers(0, 1000))
def test_count_off_plane_points_detects_second_depth_layer(seed):
    rng = np.random.default_rng(seed)
    matches = simulate_lateral_translation(rng, lambda xy: np.where(xy[:, 0] < 160, 2, 5))
    assert count_off_plane_points(matches, *NOISE_IMAGES) > 14


@given(st.integers(0, 1000))
def test_count_off_plane_points_ignores_drift_along_edges(seed):
    matches = simulate_lateral_translation(np.random.default_rng(seed), lambda _: 5)
    matches.points1[np.abs(matches.points0 - (320, 200)).max(axis=1) < 90, 0] += 10
    stripes = np.ascontiguousarray(NOISE_IMAGES[0, :, :1].repeat(640, axis=1))
    stripes = cv2.GaussianBlur(stripes, (0, 0), 2)
    assert count_off_plane_points(matches, stripes, stripes) < 5
    assert count_off_plane_points(matches, *NOISE_IMAGES) > 9


@given(st.floats(-170, 170))
def test_roll_deg_recovers_in_plane_rotation(roll_deg):
    points = np.random.default_rng(0).uniform(0, 400, (20, 2))
    rotated = points @ (1, 1j) * np.exp(1j * np.radians(roll_deg)) * 1.2 + 30
    matches = Correspondences(points, np.column_stack([rotated.real, rotated.imag]))
    assert np.isclose(matches.roll_deg, roll_deg)
