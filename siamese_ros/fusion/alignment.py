"""Fits a smooth warp field to a pair of images with different blur, by Gauss-Newton iteration."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from siamese_ros.fusion.alignment_score import AlignmentScore
from siamese_ros.fusion.comparison import Comparison, compute_local_product
from siamese_ros.fusion.image_pair import THUMBNAIL_PIXELS, ImagePair, ScaledImage, get_size
from siamese_ros.fusion.initial_warps import estimate_keypoint_warps
from siamese_ros.fusion.layout import Layout


class _PyramidLevel(NamedTuple):
    max_pixels: int
    blur_count: int
    max_iterations: int


_COARSE_LEVELS = (
    _PyramidLevel(max_pixels=1500, blur_count=2, max_iterations=8),
    _PyramidLevel(max_pixels=THUMBNAIL_PIXELS, blur_count=4, max_iterations=6),
)
_MEDIUM_LEVEL = _PyramidLevel(max_pixels=20_000, blur_count=5, max_iterations=4)
_FINE_LEVEL = _PyramidLevel(max_pixels=80_000, blur_count=7, max_iterations=4)
_FINEST_LEVEL = _PyramidLevel(max_pixels=320_000, blur_count=7, max_iterations=1)

_AFFINE_TERM_COUNT, _FULL_TERM_COUNT = 6, 9
_BLOCK_COUNTS = (32, 24)
_CONVERGENCE_PX = 0.03  # in pixels of the pyramid level
_MIN_IMPROVEMENT = 0.05  # of the mean log residual
_GOOD_INLIER_RATIO = 0.9
_MAX_ANISOTROPY = 1.3
_MAX_AVERAGED_VIEWS = 20


def update_warp_field(
    pair: ImagePair, prior: np.ndarray, view_count: int, is_nominal: bool, is_converged: bool
) -> tuple[np.ndarray, int] | None:
    """Add the fit to `pair` to `prior`, the mean of `view_count` fits. Return the field and count.

    A significantly better fit replaces `prior`, and a significantly worse one is ignored. If
    `is_nominal`, `prior` is not averaged, so that an already registered pair is not resampled.
    The result is None if the images show different scenes.
    """
    estimate = estimate_warp(pair, prior, is_converged)
    if estimate is None:
        return None
    estimate_fit, prior_fit = (
        _compare_pair(pair, field, _FINE_LEVEL) for field in (estimate, prior)
    )
    if _is_significantly_better(estimate_fit, prior_fit):
        return estimate, 1
    view_count = min(view_count + 1, _MAX_AVERAGED_VIEWS)
    if is_nominal or _is_significantly_better(prior_fit, estimate_fit):
        return prior, view_count
    return prior + (estimate - prior) / view_count, view_count


def estimate_warp(pair: ImagePair, initial: np.ndarray, is_converged: bool) -> np.ndarray | None:
    """Return the warp field of the surface where far adds most detail, or None if none fits.

    If `is_converged`, `initial` is known to be close, and no further surface is searched for.
    """
    candidates = [_refine_warp(pair, initial, [*_COARSE_LEVELS, _MEDIUM_LEVEL], _AFFINE_TERM_COUNT)]
    if not is_converged and (
        AlignmentScore.from_warp(pair, candidates[0]).inlier_ratio < _GOOD_INLIER_RATIO
    ):
        for field in estimate_keypoint_warps(pair, initial):
            candidates.append(_refine_warp(pair, field, [_MEDIUM_LEVEL], _AFFINE_TERM_COUNT))
    candidates = [field for field in candidates if _is_plausible(field, initial)]
    if not candidates:
        return None
    affine = max(candidates, key=lambda field: _compute_explained_texture(pair, field))
    affine = _refine_warp(pair, affine, [_FINE_LEVEL], _AFFINE_TERM_COUNT)
    # The higher-order terms model a slanted surface and lens distortion, but also overfit noise.
    nonlinear = _refine_warp(pair, affine, [_MEDIUM_LEVEL, _FINE_LEVEL], _FULL_TERM_COUNT)
    nonlinear_fit, affine_fit = (
        _compare_pair(pair, field, _FINE_LEVEL) for field in (nonlinear, affine)
    )
    if _is_significantly_better(nonlinear_fit, affine_fit):
        return _refine_warp(pair, nonlinear, [_FINEST_LEVEL], _FULL_TERM_COUNT)
    return _refine_warp(pair, affine, [_FINEST_LEVEL], _AFFINE_TERM_COUNT)


def _is_significantly_better(candidate: Comparison, reference: Comparison) -> bool:
    weights = np.maximum(candidate.weights, reference.weights)
    improvement = (candidate.compute_improvement(reference) * weights).sum()
    return bool(improvement > _MIN_IMPROVEMENT * weights.sum())


def _compare_pair(pair: ImagePair, warp_field: np.ndarray, level: _PyramidLevel) -> Comparison:
    near, far, valid_mask = pair.get_pyramid_level(level.max_pixels).apply_warp(warp_field)
    return Comparison.from_images(near, far, valid_mask, level.blur_count)


def _compute_explained_texture(pair: ImagePair, warp_field: np.ndarray) -> float:
    comparison = _compare_pair(pair, warp_field, _MEDIUM_LEVEL)
    explained = np.log((comparison.texture + comparison.residual) / comparison.residual)
    return float((comparison.weights * comparison.similarity * explained).sum())


def _is_plausible(warp_field: np.ndarray, initial: np.ndarray) -> bool:
    """Return True if `warp_field` is neither mirrored nor anisotropic relative to `initial`."""
    centre = len(warp_field) // 2, warp_field.shape[1] // 2
    jacobian, initial_jacobian = (_compute_jacobians(x)[centre] for x in (warp_field, initial))
    relative = jacobian @ np.linalg.pinv(initial_jacobian)
    scales = np.linalg.svd(relative, compute_uv=False)
    return bool(np.linalg.det(relative) > 0 and scales[0] < _MAX_ANISOTROPY * scales[1])


def _compute_jacobians(warp_field: np.ndarray) -> np.ndarray:
    """Return the derivatives (..., 2, 2) of the far pixel by the cell's column and row."""
    return np.stack(np.gradient(warp_field, axis=(1, 0)), -1)


def _compute_basis(pixels: np.ndarray, layout: Layout, term_count: int) -> np.ndarray:
    """Return the displacement (N, 2, term_count) per term: affine, perspective, then radial."""
    x, y = ((pixels.reshape(-1, 2) - np.divide(layout.size, 2)) / (max(layout.size) / 2)).T
    basis = np.zeros((len(x), 2, _FULL_TERM_COUNT))
    basis[:, 0, 0:3] = basis[:, 1, 3:6] = np.column_stack([np.ones_like(x), x, y])
    radial_scales = np.column_stack([x, y, x * x + y * y])
    basis[:, 0, 6:], basis[:, 1, 6:] = x[:, None] * radial_scales, y[:, None] * radial_scales
    return basis[..., :term_count]


def _refine_warp(
    pair: ImagePair, initial: np.ndarray, levels: Sequence[_PyramidLevel], term_count: int
) -> np.ndarray:
    layout, warp_field = pair.layout, initial
    jacobians = _compute_jacobians(initial).reshape(-1, 2, 2) / layout.cell_px
    cell_basis = jacobians @ _compute_basis(layout.centres, layout, term_count)
    cell_basis = cell_basis.reshape(-1, term_count).astype(np.float32)
    for level in levels:
        near = pair.get_pyramid_level(level.max_pixels).near
        block_basis = _compute_basis(_compute_block_centres(near), layout, term_count)
        for _ in range(level.max_iterations):
            step = _solve_step(_compare_pair(pair, warp_field, level), block_basis)
            displacements = cell_basis @ np.float32(step * near.stride_px)
            warp_field = warp_field + displacements.reshape(warp_field.shape)
            if np.abs(block_basis @ step).max() < _CONVERGENCE_PX:
                break
    return warp_field


def _compute_block_centres(near: ScaledImage) -> np.ndarray:
    """Return the block centres (rows, columns, 2), in full-resolution pixels."""
    extent_px = np.multiply(get_size(near.image), near.stride_px)
    return (np.indices(_BLOCK_COUNTS).T + 0.5) * extent_px / _BLOCK_COUNTS - 0.5


def _solve_step(comparison: Comparison, basis: np.ndarray) -> np.ndarray:
    """Return a Gauss-Newton step on the sum of log residuals, a cost that is robust to outliers."""
    near, far = comparison.blur_matched_images
    mean, difference = (near + far) / 2, near - far
    x, y = (cv2.Sobel(mean, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    weights = comparison.weights * (comparison.similarity + 0.02) / comparison.residual
    products = (
        weights * compute_local_product(*factors)
        for factors in ((x, x), (x, y), (y, y), (x, difference), (y, difference))
    )
    xx, xy, yy, xd, yd = (
        cv2.resize(product, _BLOCK_COUNTS, interpolation=cv2.INTER_AREA).ravel()
        for product in products
    )
    flat_basis = basis.reshape(-1, basis.shape[2])
    structure_tensors = np.stack([xx, xy, xy, yy], -1).reshape(-1, 2, 2)
    hessian = flat_basis.T @ (structure_tensors @ basis).reshape(flat_basis.shape)
    damping = (1e-4 * np.trace(hessian) + 1e-6) * np.eye(len(hessian))
    return np.linalg.solve(hessian + damping, flat_basis.T @ np.column_stack([xd, yd]).ravel())
