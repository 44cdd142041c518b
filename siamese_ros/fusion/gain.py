"""Fits the gain that compensates for two cameras' exposure, white balance and vignetting."""

import cv2
import numpy as np

from siamese_ros.arrays import resize_image
from siamese_ros.inference.resampling import GAIN_SIZE

# In grey levels. The black level dominates the ratio below this range, and the gain above it.
_DARK_RANGE = (10, 60)
# The error from blur alone in a block of weight 0.5, in grey levels. It grows at lower weights.
_BLUR_ERROR = 0.2
_LOG_GAIN_TOLERANCE = 0.005
_SHADING_SIGMA_BLOCKS, _LOCAL_SIGMA_BLOCKS = 1.5, 0.5
_MAX_LOCAL_LOG_GAIN = 0.15  # a larger one would conceal an object that is visible only in far
_ITERATION_COUNT = 3  # one iteration underfits at the borders, where vignetting is steepest


def fit_gain(near: np.ndarray, far: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the simplest gain map from `far` to `near` that fits: unit, uniform or varying.

    `near` and `far` are aligned thumbnails (H, W, C). `weights` has their shape, from 0 to 1.
    """
    near_sums, far_sums, weights = (
        np.atleast_3d(resize_image(x, GAIN_SIZE)).clip(1e-9)
        for x in (weights * near, weights * far, weights)
    )
    near_means, far_means = near_sums / weights + 0.1, far_sums / weights + 0.1
    blur_errors = _BLUR_ERROR * abs(1 / weights - 1) ** 0.5 / near_means
    brightness = np.clip((near_means - _DARK_RANGE[0]) / (_DARK_RANGE[1] - _DARK_RANGE[0]), 1e-3, 1)
    log_ratios = np.log(near_means / far_means)
    return np.exp(_fit_log_gain(log_ratios, weights * brightness * brightness, blur_errors))


def _fit_log_gain(
    log_ratios: np.ndarray, weights: np.ndarray, blur_errors: np.ndarray
) -> np.ndarray:
    channels = range(log_ratios.shape[2])
    uniform = np.array(
        [_compute_median(log_ratios[..., c], weights[..., c]) for c in channels], "f4"
    )
    log_ratios, field = log_ratios - uniform, np.zeros_like(log_ratios)
    deviation = _compute_median(abs(log_ratios) - blur_errors, weights)
    if deviation <= _LOG_GAIN_TOLERANCE:
        return field + uniform * (abs(uniform) > _LOG_GAIN_TOLERANCE)
    field_weights = weights**0.5  # the field must also cover textured regions
    for _ in range(_ITERATION_COUNT):
        residuals = log_ratios - field
        robust_weights = 1 / (1 + np.square((residuals / (4 * deviation + blur_errors)) ** 2))
        field += _smooth_field(residuals, field_weights * robust_weights, _SHADING_SIGMA_BLOCKS)
    # Flicker, local tone mapping and spectral differences leave residuals that are not vignetting.
    residuals = log_ratios - field
    if _compute_median(abs(residuals) - blur_errors, weights) > _LOG_GAIN_TOLERANCE:
        local = residuals.clip(-_MAX_LOCAL_LOG_GAIN, _MAX_LOCAL_LOG_GAIN)
        local_weights = field_weights / (
            1 + np.square((residuals / (2 * _MAX_LOCAL_LOG_GAIN)) ** 2)
        )
        first_pass = _smooth_field(local, local_weights, _LOCAL_SIGMA_BLOCKS)
        field += first_pass + _smooth_field(local - first_pass, local_weights, _LOCAL_SIGMA_BLOCKS)
    return uniform + min(deviation / _LOG_GAIN_TOLERANCE - 1, 1) * field


def _compute_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = values.argsort(axis=None)
    cumulative = weights.ravel()[order].cumsum()
    return float(values.flat[order[cumulative.searchsorted(cumulative[-1] / 2)]])


def _smooth_field(values: np.ndarray, weights: np.ndarray, sigma: float) -> np.ndarray:
    sums, weight_sums = (cv2.GaussianBlur(x, (0, 0), sigma) for x in (weights * values, weights))
    return np.atleast_3d(sums / (weight_sums + 0.005))
