"""Hypothesis strategies and simulated correspondences for the pose solvers."""

import cv2
import numpy as np
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from siamese_ros.geometry.relative_pose import NormalisedCorrespondences

NOISE_SIGMA = 0.2 / 400
POINT_COUNT = 150

seeds = st.integers(0, 2**32 - 1)
rotations = st.tuples(*[st.floats(-0.15, 0.15)] * 3).map(lambda v: cv2.Rodrigues(np.array(v))[0])
directions = (
    st.tuples(*[st.floats(-1, 1)] * 3).map(np.array).filter(lambda v: np.linalg.norm(v) > 0.5)
)


def compute_rotation_error_deg(actual, expected):
    return np.degrees(Rotation.from_matrix(actual.T @ expected).magnitude())


def simulate_views(seed, rotation, translation, outlier_count=0):
    """Return correspondences with noisy target points, and the depths (m) of the source points.

    The first `outlier_count` target points are displaced by 40 to 200 σ.
    """
    rng = np.random.default_rng(seed)
    source, depths_m = rng.uniform(-0.6, 0.6, (POINT_COUNT, 2)), rng.uniform(3, 9, POINT_COUNT)
    landmarks = np.column_stack([source, np.ones(POINT_COUNT)]) * depths_m[:, None]
    landmarks = landmarks @ rotation.T + translation
    target = landmarks[:, :2] / landmarks[:, 2:] + rng.normal(0, NOISE_SIGMA, source.shape)
    angles = rng.uniform(0, 2 * np.pi, outlier_count)
    distances = NOISE_SIGMA * rng.uniform(40, 200, outlier_count)
    target[:outlier_count] += (distances * [np.cos(angles), np.sin(angles)]).T
    return NormalisedCorrespondences(target, source, NOISE_SIGMA), depths_m
