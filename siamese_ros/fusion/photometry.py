"""Calibrates the far camera's tone curve, colour, exposure and vignetting against the near one."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from siamese_ros.arrays import convert_to_grey, resize_image
from siamese_ros.fusion.alignment_score import AlignmentScore
from siamese_ros.fusion.gain import fit_gain
from siamese_ros.fusion.image_pair import get_size
from siamese_ros.fusion.response import fit_response
from siamese_ros.inference.resampling import PhotometricModel

# Pairs between fits of the response, if the cameras' responses are equal and if they differ.
_EQUAL_RESPONSE_INTERVAL, _UNEQUAL_RESPONSE_INTERVAL = 100, 30
_MAX_RESPONSE_ERROR_RATIO = 0.85
_EXPOSURE_TOLERANCE = 0.005
_UNCLIPPED_RANGE = (2.5, 252.5)  # grey levels
_MAX_BLUR_KERNEL_PX = (7, 7)  # the extent of the strongest defocus in a thumbnail
_TEXTURE_SCALE = 2.0  # grey levels
_OUTLIER_WEIGHT = 0.1
_MAX_MONOCHROME_CHROMA_RATIO = 0.1


@dataclass(frozen=True, eq=False)
class PhotometricState:
    """A rig's current `model`, and the near/far `exposure_ratio` per channel at its gain's fit."""

    model: PhotometricModel
    exposure_ratio: np.ndarray
    pairs_until_fit: int


def update_photometry(score: AlignmentScore, state: PhotometricState | None) -> PhotometricState:
    """Return the next `state`, with the simplest model that maps `score.far` to `score.near`.

    The gain may be refitted for every pair, and the response is refitted at intervals.
    """
    if is_monochrome(score.far, score.near):
        score = replace(score, far=convert_to_grey(score.far))
    near, far = np.atleast_3d(score.near), np.atleast_3d(score.far)
    mask = score.valid_mask.view(np.uint8)
    near_mean, far_mean = (np.add(cv2.mean(x, mask)[: x.shape[2]], 0.1) for x in (near, far))
    exposure_ratio = near_mean / far_mean
    channel_counts = far.shape[2], near.shape[2]
    if state is None or state.pairs_until_fit <= 1 or state.model.spectrum.shape != channel_counts:
        model = _fit_model(near, far, _compute_weights(score))
        interval = _UNEQUAL_RESPONSE_INTERVAL if model.has_response else _EQUAL_RESPONSE_INTERVAL
        return PhotometricState(model, exposure_ratio, interval)
    is_uniform = (state.model.gain == state.model.gain[0, 0]).all()
    if is_uniform and abs(exposure_ratio / state.exposure_ratio - 1).max() < _EXPOSURE_TOLERANCE:
        return replace(state, pairs_until_fit=state.pairs_until_fit - 1)
    model = _refit_gain(state.model, near, far, _compute_weights(score))
    return PhotometricState(model, exposure_ratio, state.pairs_until_fit - 1)


def is_monochrome(far: np.ndarray, near: np.ndarray) -> bool:
    """Return True if the thumbnail `far` is BGR, but has almost none of the chroma of `near`.

    Monochrome cameras are often published as BGR.
    """
    if far.ndim == 2:
        return False
    far_chroma, near_chroma = (
        cv2.norm(image[..., :2], image[..., 1:], cv2.NORM_L1) / image.size for image in (far, near)
    )
    return far_chroma < _MAX_MONOCHROME_CHROMA_RATIO * near_chroma


def _fit_model(near: np.ndarray, far: np.ndarray, weights: np.ndarray) -> PhotometricModel:
    """Fit a gain, with a curve and a colour matrix only if they lower the error significantly."""
    identity = PhotometricModel.make_identity(near.shape[2], far.shape[2])
    responses = identity, fit_response(near, far, weights)
    gain_only, full = (_refit_gain(response, near, far, weights) for response in responses)
    gain_error, full_error = (_compute_error(x, near, far, weights**0.5) for x in (gain_only, full))
    return full if full_error < _MAX_RESPONSE_ERROR_RATIO * gain_error else gain_only


def _refit_gain(
    model: PhotometricModel, near: np.ndarray, far: np.ndarray, weights: np.ndarray
) -> PhotometricModel:
    gain = fit_gain(model.apply_spectrum(near), model.apply_response(far), weights)
    return replace(model, gain=gain)


def _compute_weights(score: AlignmentScore) -> np.ndarray:
    """Return weights (H, W, C) from 0 to 1. Flat regions, invariant to blur and shift, get most."""
    near, far = convert_to_grey(score.near), convert_to_grey(score.far)
    far = far * (cv2.mean(near)[0] / max(cv2.mean(far)[0], 0.1))
    near_detail, far_detail = (
        cv2.absdiff(x, cv2.blur(x, _MAX_BLUR_KERNEL_PX)) for x in (near, far)
    )
    flatness = 1 / (1 + (cv2.blur(near_detail + far_detail, (3, 3)) / _TEXTURE_SCALE) ** 2)
    outlier_mask = score.texture_mask & ~score.inlier_mask
    match_weights = np.where(outlier_mask, np.float32(_OUTLIER_WEIGHT), np.float32(1))
    weights = flatness * resize_image(match_weights, near.shape[::-1]) * score.valid_mask
    far = np.atleast_3d(score.far)
    is_unclipped = (far > _UNCLIPPED_RANGE[0]) & (far < _UNCLIPPED_RANGE[1])
    return cv2.merge([weights] * far.shape[2]).reshape(far.shape) * is_unclipped


def _compute_error(
    model: PhotometricModel, near: np.ndarray, far: np.ndarray, weights: np.ndarray
) -> float:
    """Return the error relative to far's contrast, so that flattening far does not reduce it."""
    gain = cv2.resize(model.gain, get_size(far)).reshape(far.shape)
    corrected = (gain * model.apply_response(far)).clip(max=255)
    root_errors = abs(model.apply_spectrum(near) - corrected) ** 0.5  # robust to outliers
    blurred = cv2.blur(corrected, _MAX_BLUR_KERNEL_PX).reshape(far.shape)
    contrast = abs(corrected - blurred).mean() + 0.1
    return float(((weights * root_errors).sum() / (weights.sum() + 1e-9)) ** 2 / contrast)
