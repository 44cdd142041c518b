"""Simulated wheel odometry for synthetic sequences."""

import itertools

import cv2
import numpy as np
from numpy.random import default_rng
from numpy.typing import ArrayLike

from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL

_SCALE_FACTOR, _YAW_BIAS_RAD_PER_M = 1.01, 0.001
_M_PER_SQRT_M, _RAD_PER_SQRT_M = 0.015, 0.001


def compute_body_poses(world_from_camera: ArrayLike) -> np.ndarray:
    """Return z-up base poses (N, 4, 4), for a forward-facing camera at the base origin."""
    return BODY_FROM_OPTICAL @ np.asarray(world_from_camera) @ BODY_FROM_OPTICAL.T


def simulate_odometry(poses: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return odometry (N, 4, 4) for `poses` from the identity, with noise and a left yaw bias."""
    rng, steps = default_rng(seed), np.linalg.solve(poses[:-1], poses[1:])
    for step in steps:
        distance_m = np.linalg.norm(step[:3, 3])
        translation_noise, rotation_noise = rng.normal(size=(2, 3)) * distance_m**0.5
        yaw_bias = np.array([0, 0, _YAW_BIAS_RAD_PER_M * distance_m])
        step[:3, :3] = step[:3, :3] @ cv2.Rodrigues(_RAD_PER_SQRT_M * rotation_noise + yaw_bias)[0]
        step[:3, 3] = _SCALE_FACTOR * step[:3, 3] + _M_PER_SQRT_M * translation_noise
    return np.array(list(itertools.accumulate(steps, np.matmul, initial=np.eye(4))))
