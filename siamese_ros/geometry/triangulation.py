"""Triangulation of points from two views whose relative pose is approximately known."""

import cv2
import numpy as np

from siamese_ros.geometry.covariance import EPIPOLAR_NOISE_INFLATION, compute_pose_difference
from siamese_ros.geometry.relative_pose import NormalisedCorrespondences, refine_relative_pose

_MIN_INLIERS = 20
_MAX_CHI_SQUARED = 20.5  # of five degrees of freedom, at 99.9%


def triangulate_inverse_depths(
    points: NormalisedCorrespondences, target_from_source: np.ndarray, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the source points' inverse depths (N,) in 1/m, and their inverse variances (N,).

    The images correct the rotation and the direction of `target_from_source` (4, 4), as far as its
    `covariance` (6, 6) in ROS order allows. If they contradict it, all weights are 0.
    """
    rotation, translation = target_from_source[:3, :3], target_from_source[:3, 3]
    baseline_m = np.linalg.norm(translation)
    direction = translation / baseline_m
    fit = refine_relative_pose(points, rotation, direction, (16, 8, 4, 2))
    assert fit.direction is not None
    fit = refine_relative_pose(points, fit.rotation, fit.direction, (1, 1), ignore_outliers=True)
    assert fit.direction is not None

    # A Kalman update of the prior, in information form, since the images leave the scale free.
    scales = np.repeat([1 / baseline_m, 1], 3)
    prior_information = np.linalg.inv(covariance * np.outer(scales, scales))
    information = fit.information / EPIPOLAR_NOISE_INFLATION
    innovation = compute_pose_difference(fit.rotation, fit.direction, rotation, direction)
    update = np.linalg.solve(information + prior_information, information @ innovation)
    chi_squared = update @ prior_information @ innovation
    if np.count_nonzero(fit.inliers) < _MIN_INLIERS or chi_squared > _MAX_CHI_SQUARED:
        return np.zeros(len(points.source)), np.zeros(len(points.source))
    rotation = cv2.Rodrigues(update[3:])[0] @ rotation
    translation = translation + baseline_m * update[:3]

    # A point at the inverse depth ρ satisfies target × (rotation @ source + ρ translation) = 0.
    parallax = np.cross(points.target_rays.T, points.source_rays.T @ rotation.T)
    gradient = np.cross(translation, points.target_rays.T)
    sensitivities = np.square(gradient).sum(axis=1)
    inverse_depths = (parallax * gradient).sum(axis=1) / (sensitivities + 1e-12)
    return inverse_depths, fit.inliers * sensitivities / points.noise_sigma**2
