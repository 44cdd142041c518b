"""Two-view relative pose estimation from correspondences on the normalised image plane z = 1.

Points are (N, 2), and p_target = rotation @ p_source + direction * (unknown scale).
`noise_sigma`, or σ, is the error of an inlier on that plane.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.correspondences import Correspondences

_INLIER_THRESHOLD_SIGMAS = 3
_GENERATORS = np.cross(np.eye(3), np.eye(3)[:, None])  # the cross-product matrices of x, y and z
_IDENTITY = np.eye(6)


def _build_derivative_tensor() -> np.ndarray:
    """Return T such that p ⊗ p @ T @ rotation, with p = (t, 1), gives seven 3x3 matrices.

    They are the essential matrix's three derivatives with respect to the unit direction t, its
    three derivatives with respect to the rotation, and the essential matrix itself.
    """
    tensor = np.zeros((4, 4, 7, 3, 3))
    for axis in range(3):
        tensor[3, 3, axis], tensor[axis, :3, axis] = _GENERATORS[axis], -_GENERATORS
        tensor[3, :3, 3 + axis] = _GENERATORS @ _GENERATORS[axis]
    tensor[3, :3, 6] = _GENERATORS
    return tensor.reshape(4, -1)


_DERIVATIVE_TENSOR = _build_derivative_tensor()


@dataclass(frozen=True, eq=False)
class RelativePose:
    """A fitted pose. `information` (6, 6) is of direction then rotation, for errors of 1 σ."""

    rotation: np.ndarray
    direction: np.ndarray | None
    errors: np.ndarray  # (N,), in σ
    information: np.ndarray
    signed_distances: np.ndarray  # (N,), from the epipolar lines

    @cached_property
    def inliers(self) -> np.ndarray:
        """The inlier mask (N,)."""
        return np.abs(self.errors) < _INLIER_THRESHOLD_SIGMAS

    def compute_cost(self, max_error: float = 4) -> float:
        """Return the Cauchy cost of `errors`, truncated at `max_error` σ, for model selection."""
        squared_errors = np.square(self.errors).clip(max=max_error**2)
        return float(np.log1p(squared_errors).sum())


class NormalisedCorrespondences:
    """Points `target` and `source` (N, 2), with precomputed solver inputs of N columns each."""

    def __init__(self, target: np.ndarray, source: np.ndarray, noise_sigma: float) -> None:
        self.target, self.source, self.noise_sigma = target, source, noise_sigma
        self.inlier_threshold = _INLIER_THRESHOLD_SIGMAS * noise_sigma
        self.stacked_rays = rays = np.ones((6, len(target)))
        rays[:2], rays[3:5] = target.T, source.T
        self.target_rays, self.source_rays = rays[:3], rays[3:]
        self.squared_norms = np.square(rays).reshape(2, 3, -1).sum(axis=1)
        # `M.ravel() @ outer_products` evaluates targetᵀ M source for all correspondences.
        self.outer_products = (self.target_rays[:, None] * self.source_rays).reshape(9, -1)

    def __getitem__(self, selection: np.ndarray) -> "NormalisedCorrespondences":
        target, source = self.target[selection], self.source[selection]
        return NormalisedCorrespondences(target, source, self.noise_sigma)


def normalise_correspondences(
    pixels: Correspondences, source_camera: Camera, target_camera: Camera, sigma_px: float
) -> NormalisedCorrespondences:
    """Normalise `pixels`, whose image 0 is the source and whose error there is `sigma_px`."""
    return NormalisedCorrespondences(
        target=target_camera.normalise_pixels(pixels.points1),
        source=source_camera.normalise_pixels(pixels.points0),
        noise_sigma=sigma_px / source_camera.fx,
    )


def fit_rotation(points: NormalisedCorrespondences) -> RelativePose:
    """Fit a pure rotation to `points` by reweighted SVD. The remaining errors are parallax."""
    target_norms, source_norms = points.squared_norms
    products = points.outer_products / np.sqrt(target_norms * source_norms)
    variance, moments = points.noise_sigma**2, products.sum(axis=1)
    for _ in range(5):
        _, u, vt = cv2.SVDecomp(moments.reshape(3, 3))
        rotation = u.dot(vt)
        if cv2.determinant(rotation) < 0:
            rotation = (u * (1, 1, -1)).dot(vt)
        cosines = rotation.ravel().dot(products)
        weights = 0.5 / (1 + variance / 2 - cosines)  # 1 / (variance + angle²)
        moments = products.dot(weights)
    scatter = (points.target_rays * (weights / target_norms)).dot(points.target_rays.T)
    information = np.zeros((6, 6))
    information[3:, 3:] = _IDENTITY[:3, :3] * weights.sum() - scatter
    errors = np.sqrt(np.abs(1 - cosines) * (2 / variance))
    return RelativePose(rotation, None, errors, information, signed_distances=errors)


def refine_relative_pose(
    points: NormalisedCorrespondences,
    rotation: np.ndarray,
    direction: np.ndarray,
    kernel_widths: tuple[int, ...] = (8, 4, 2, 1, 1),
    ignore_outliers: bool = False,
) -> RelativePose:
    """Minimise the Sampson distances by robust Gauss-Newton, from `rotation` and `direction`.

    `kernel_widths` has the Cauchy kernel width of each iteration, in σ. Outliers bias that kernel,
    so a pose that is nearly right already should `ignore_outliers`.
    """
    p, line_matrix, variances = np.ones(4), np.zeros((4, 6)), np.full(4, points.noise_sigma**2)
    t = p[:3]
    t[:] = direction
    for width in kernel_widths:
        matrices = p.dot(p.dot(_DERIVATIVE_TENSOR).reshape(4, -1)).reshape(-1, 3).dot(rotation)
        values = matrices.reshape(7, 9).dot(points.outer_products)  # Jacobian, then residuals
        essential = matrices[-3:]
        line_matrix[:2, :3], line_matrix[2:, 3:] = essential.T[:2], essential[:2]
        line_normals = line_matrix.dot(points.stacked_rays)
        variance = variances.dot(np.square(line_normals)) + 1e-12 * points.noise_sigma**2
        denominators = variance + np.square(values[6] / width)
        if ignore_outliers:
            denominators[np.square(values[6]) > _INLIER_THRESHOLD_SIGMAS**2 * variance] = np.inf
        normal_matrix = (values / denominators).dot(values.T)
        information, gradient = normal_matrix[:6, :6], normal_matrix[:6, 6:]
        update = -cv2.solve(information + _IDENTITY, gradient, flags=cv2.DECOMP_CHOLESKY)[1][:, 0]
        t += update[:3]
        t /= math.sqrt(t.dot(t))
        rotation = cv2.Rodrigues(update[3:])[0].dot(rotation)
    sigmas = np.sqrt(variance)
    errors = (values[6] + update.dot(values[:6])) / sigmas

    # Cheirality: the distances are equal for t and -t, but only one sign gives positive depths.
    target_terms = rotation.ravel().dot(points.outer_products) * t.dot(points.target_rays)
    source_terms = points.squared_norms[0] * t.dot(rotation).dot(points.source_rays)
    parallax = (target_terms - source_terms) / sigmas
    votes = np.minimum(np.maximum(parallax, -3), 3)[np.abs(errors) < _INLIER_THRESHOLD_SIGMAS]
    sign = 1 if votes.sum() >= 0 else -1
    total_errors = np.hypot(errors, np.maximum(-sign * parallax - 1, 0))  # penalise negative depth
    return RelativePose(rotation, sign * t, total_errors, information, sign * errors)


def estimate_essential_ransac(points: NormalisedCorrespondences) -> RelativePose | None:
    """Estimate and refine the pose of points with few outliers. Return None if RANSAC fails."""
    for rotation, direction in _solve_essential(points, cv2.RANSAC, points.inlier_threshold, 60):
        return refine_relative_pose(points, rotation, direction)
    return None


def generate_pose_hypotheses(points: NormalisedCorrespondences) -> list[RelativePose]:
    """Return the refined poses of an essential matrix and of a homography, by increasing cost.

    A planar scene always fits two poses, of which the essential matrix is only one.
    """
    solutions = _solve_essential(points, cv2.USAC_DEFAULT, 2 * points.noise_sigma, 200)
    solutions += _solve_homography(points)
    poses = (
        refine_relative_pose(points, rotation, direction, (1, 1, 1, 1), ignore_outliers=True)
        for rotation, direction in solutions
    )
    return sorted(poses, key=RelativePose.compute_cost)


def _solve_essential(
    points: NormalisedCorrespondences, method: int, threshold: float, max_iterations: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the rotation and direction of RANSAC's essential matrix, if it finds one."""
    essential = None
    with suppress(cv2.error):  # the five-point solver asserts on a degenerate sample
        essential, _ = cv2.findEssentialMat(
            points.source,
            points.target,
            np.eye(3),
            method,
            0.999,
            threshold,
            maxIters=max_iterations,
        )
    if essential is None or not np.isfinite(essential).all():
        return []
    *rotations, direction = cv2.decomposeEssentialMat(essential[:3])
    # Overlapping views differ by less than 90°, so the smaller rotation of the twisted pair holds.
    return [(max(rotations, key=np.trace), direction.ravel())]


def _solve_homography(points: NormalisedCorrespondences) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the rotations and directions that explain the dominant plane."""
    homography, _ = cv2.findHomography(
        points.source, points.target, cv2.RANSAC, points.inlier_threshold, maxIters=40
    )
    if homography is None:
        return []
    _, rotations, translations, _ = cv2.decomposeHomographyMat(homography, np.eye(3))
    solutions = list(zip(rotations, translations, strict=True))[::2]  # skip the negated duplicates
    return [(r, t[:, 0] / np.linalg.norm(t)) for r, t in solutions if np.linalg.norm(t) > 1e-9]
