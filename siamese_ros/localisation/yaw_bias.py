"""Estimates the odometry's yaw bias from loop closures, and removes it from every step.

Unequal wheel radii cause a bias per metre, and a wheelbase error causes a bias per radian. The
estimate from closed loops also corrects the parts of the trajectory that no loop spans.
"""

import math
from dataclasses import replace

import numpy as np

from siamese_ros.blas import limit_blas_threads
from siamese_ros.geometry.se3 import make_transform, se3_exp, se3_log
from siamese_ros.localisation.pose_graph import Constraint

_PRIOR_SIGMAS = np.array([0.02, 0.01])  # rad/m and rad/rad
_MAX_CLOSURES = 200
_DISABLED_YAW_VARIANCE = 1e4  # rad², across a disabled constraint


@limit_blas_threads
def remove_yaw_bias(constraints: list[Constraint]) -> list[Constraint]:
    """Return the `constraints` of one session, with the yaw bias removed from the odometry."""
    steps = [edge for edge in constraints if not edge.is_closure]
    if not steps:
        return constraints
    # By node: the dead-reckoned rotation, and the cumulative regressors and yaw variance.
    rotations, sums = {steps[0].first: np.eye(3)}, {steps[0].first: np.zeros(3)}
    for step in steps:
        variance = step.covariance[2, 2] if step.covariance[2, 2] < 1 else _DISABLED_YAW_VARIANCE
        rotations[step.second] = rotation = rotations[step.first] @ step.first_from_second[:3, :3]
        increment = (*(rotation[2, 2] * _compute_regressors(step)), variance)
        sums[step.second] = sums[step.first] + increment
    closures = [edge for edge in constraints if edge.is_closure and edge.first in sums]
    closures = sorted(closures, key=lambda edge: edge.covariance[2, 2])[:_MAX_CLOSURES]
    if not closures:
        return constraints

    residuals = [
        rotations[edge.second] @ (rotations[edge.first] @ edge.first_from_second[:3, :3]).T
        for edge in closures
    ]
    yaw_errors = np.array(
        [se3_log(make_transform(residual, np.zeros(3)))[2] for residual in residuals]
    )
    starts, ends = np.array([(sums[x.first], sums[x.second]) for x in closures]).swapaxes(0, 1)
    # The covariance of two loops is the yaw variance of the segment that both span.
    shared = np.minimum.outer(ends[:, 2], ends[:, 2]) - np.maximum.outer(starts[:, 2], starts[:, 2])
    covariance = shared.clip(min=0) + np.diag([edge.covariance[2, 2] for edge in closures])
    regressors = (ends - starts)[:, :2] * _PRIOR_SIGMAS
    bias = _estimate_bias(regressors, yaw_errors, covariance) * _PRIOR_SIGMAS
    return [
        edge if edge.is_closure else _add_yaw(edge, -bias @ _compute_regressors(edge))
        for edge in constraints
    ]


def _compute_regressors(step: Constraint) -> np.ndarray:
    """Return the distance of `step` in metres, and its anticlockwise yaw in radians."""
    motion = step.first_from_second
    return np.array([math.hypot(*motion[:3, 3]), math.atan2(motion[1, 0], motion[0, 0])])


def _estimate_bias(
    regressors: np.ndarray, yaw_errors: np.ndarray, covariance: np.ndarray
) -> np.ndarray:
    """Solve generalised least squares with a unit prior; shrink an insignificant result to 0."""
    weighted = np.linalg.solve(covariance, regressors).T
    bias = np.linalg.solve(weighted @ regressors + np.eye(2), weighted @ yaw_errors)
    chi_squared = bias @ weighted @ yaw_errors
    return bias * max(1 - 1 / (chi_squared + 1e-9), 0)


def _add_yaw(step: Constraint, yaw_rad: float) -> Constraint:
    half_rotation = se3_exp(np.array([0, 0, yaw_rad / 2, 0, 0, 0]))
    return replace(step, first_from_second=half_rotation @ step.first_from_second @ half_rotation)
