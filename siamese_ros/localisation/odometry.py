"""Converts odometry poses to validated relative motions with covariances."""

import math
from dataclasses import dataclass

import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.geometry.se3 import (
    MAX_TRANSLATION_M,
    compute_pose_magnitude,
    compute_relative_pose,
    convert_from_ros_covariance,
    make_diagonal_covariance,
    orthonormalise,
)

# Variances are proportional to distance and angle, and therefore independent of the frame rate.
_M_PER_SQRT_M, _RAD_PER_SQRT_M, _RAD_PER_SQRT_RAD = 0.025, 0.002, 0.015
_MIN_VARIANCE_RATIO, _MAX_VARIANCE_RATIO = 0.1, 1000  # of a reported variance to the default
_MAX_ORTHONORMALITY_ERROR = 0.01
_MIN_JUMP = np.array([0.5, 0.5])  # metres and radians
_MAX_SPEEDS = np.array([70.0, 10.0])  # m/s and rad/s, permitted before any speed is measured
_SPEED_MARGINS = np.array([3.0, 3.0])  # m/s and rad/s, permitted above twice the recent speeds
_DROPOUT_TIMEOUT_S, _MAX_TIME_GAP_S = 2.0, 30.0
_JUMP_COVARIANCE = make_diagonal_covariance(1.0, 0.3)


@dataclass(frozen=True, eq=False)
class OdometryStep:
    """The base's `motion` (4, 4) since the previous pose, which is the identity for a pose jump.

    `jump_description` gives the magnitude and limit of a pose jump, and is empty otherwise.
    `is_time_jump` marks a timestamp gap, in either direction, that suggests another recording.
    """

    motion: np.ndarray
    covariance: np.ndarray
    jump_description: str = ""
    is_time_jump: bool = False

    @property
    def is_pose_jump(self) -> bool:
        """Whether the reported motion was implausibly large."""
        return bool(self.jump_description)


def validate_pose(pose: np.ndarray, name: str) -> np.ndarray:
    """Return `pose` (4, 4) orthonormalised, or raise an `InputError` that refers to `name`."""
    pose = np.asarray(pose, float)
    if pose.shape != (4, 4):
        raise InputError(f"{name} has shape {pose.shape}; expected (4, 4)")
    if not (max_magnitude := np.abs(pose).max()) < MAX_TRANSLATION_M:
        raise InputError(
            f"{name} has an element of magnitude {max_magnitude:g}; "
            f"expected finite numbers below {MAX_TRANSLATION_M:g}"
        )
    rotation = pose[:3, :3]
    error, determinant = np.abs(rotation.T @ rotation - np.eye(3)).max(), np.linalg.det(rotation)
    if error > _MAX_ORTHONORMALITY_ERROR or determinant < 0:
        raise InputError(
            f"{name} is not a rigid transform; its rotation has orthonormality error {error:.3g} "
            f"(limit {_MAX_ORTHONORMALITY_ERROR}) and determinant {determinant:.3g} (expected 1)"
        )
    return orthonormalise(orthonormalise(pose))


def validate_covariance(covariance: np.ndarray | None) -> np.ndarray:
    """Return `covariance`, (6, 6) or (36,), as (6, 6). None and non-finite elements become 0."""
    if covariance is None:
        return np.zeros((6, 6))
    if (shape := np.shape(covariance)) not in ((6, 6), (36,)):
        raise InputError(f"odom_covariance has shape {shape}; expected (6, 6) or (36,)")
    return np.where(np.isfinite(covariance), covariance, 0.0).reshape(6, 6)


def compute_default_covariance(motion: np.ndarray) -> np.ndarray:
    """Return the covariance (6, 6) of `motion` (4, 4) for odometry that reports none."""
    distance_m, angle_rad = compute_pose_magnitude(motion)
    sigma_rad = np.hypot(_RAD_PER_SQRT_M * distance_m**0.5, _RAD_PER_SQRT_RAD * angle_rad**0.5)
    return make_diagonal_covariance(_M_PER_SQRT_M * distance_m**0.5, sigma_rad)


class OdometryIntegrator:
    """The state of an odometry stream. `pose` is the latest `odom_from_base`."""

    def __init__(self) -> None:
        self.pose: np.ndarray | None = None
        self._stamp_ns, self._covariance = 0, np.zeros((6, 6))
        self._speeds = _MAX_SPEEDS / 2
        self._has_measured_speeds = False

    def compute_step(
        self, pose: np.ndarray, stamp_ns: int, covariance: np.ndarray | None
    ) -> OdometryStep:
        """Return the step to `pose` (4, 4), whose cumulative `covariance` is in ROS order."""
        is_first, elapsed_s = self.pose is None, (stamp_ns - self._stamp_ns) / 1e9
        motion = np.eye(4) if self.pose is None else compute_relative_pose(self.pose, pose)
        covariance = validate_covariance(covariance)
        reported = convert_from_ros_covariance(
            covariance - self._covariance, pose[:3, :3]
        ).diagonal()
        self.pose, self._stamp_ns, self._covariance = pose, stamp_ns, covariance

        magnitude = np.array(compute_pose_magnitude(motion))
        # Another recording moves time backwards. A driver restarts at the origin after a dropout.
        has_restarted = elapsed_s < -_DROPOUT_TIMEOUT_S or (
            elapsed_s > _DROPOUT_TIMEOUT_S and compute_pose_magnitude(pose)[0] < magnitude[0] / 4
        )
        is_time_jump = not is_first and not -_DROPOUT_TIMEOUT_S < elapsed_s < _MAX_TIME_GAP_S
        duration_s = 0 if has_restarted else abs(elapsed_s)
        limit = _MIN_JUMP + duration_s * (2 * self._speeds + _SPEED_MARGINS)
        if (magnitude > limit).any():
            # Raise the speed estimate, in case the motion is real.
            self._speeds = np.minimum(2 * self._speeds + _SPEED_MARGINS / 2, _MAX_SPEEDS)
            description = (
                f"a step of {magnitude[0]:.2f} m, {math.degrees(magnitude[1]):.1f} deg "
                f"in {elapsed_s:.3f} s exceeds the limit of "
                f"{limit[0]:.2f} m, {math.degrees(limit[1]):.1f} deg"
            )
            return OdometryStep(np.eye(4), _JUMP_COVARIANCE, description, is_time_jump)
        if not is_first and duration_s:
            decayed_speeds = 0.95 * self._speeds if self._has_measured_speeds else 0.0
            self._speeds = np.maximum(magnitude / duration_s, decayed_speeds)
            self._has_measured_speeds = True
        default = compute_default_covariance(motion).diagonal()
        lower, upper = _MIN_VARIANCE_RATIO * default, _MAX_VARIANCE_RATIO * default
        variances = np.where((reported > lower) & (reported < upper), reported, default)
        return OdometryStep(motion, np.diag(variances), is_time_jump=is_time_jump)
