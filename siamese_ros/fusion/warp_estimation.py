"""Tracks a rig's warp field over a stream, and adds the disparity of the current pair.

The field is averaged over fits to different views. Only a significantly better fit replaces it, so
a dark or occluded view has no lasting effect. Disparity is recomputed as soon as motion lowers
the inlier ratio.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from siamese_ros.fusion.alignment import update_warp_field
from siamese_ros.fusion.alignment_score import AlignmentScore
from siamese_ros.fusion.disparity import DisparityEstimator, update_epipolar_geometry
from siamese_ros.fusion.image_pair import ImagePair, get_size
from siamese_ros.fusion.initial_warps import compute_nominal_warp
from siamese_ros.geometry.stereo_calibration import RigCalibration

_MIN_CONVERGED_VIEWS = 6
_UNCONVERGED_FIT_INTERVAL, _CONVERGED_FIT_INTERVAL = 10, 300  # pairs
_MAX_DISPARITY_AGE = 15  # pairs
_DISPARITY_REUSE_FACTOR = 0.97  # of the inlier ratio when the disparity was computed
_MISALIGNMENT_FACTOR = 0.7  # of the previous pair's inlier ratio
_MIN_VIEW_CHANGE = 1.0  # mean absolute difference of a thumbnail, in grey levels


@dataclass(frozen=True, eq=False)
class WarpState:
    """The geometry of one rig. `warp_field` excludes disparity, and is None before any fit."""

    rig_key: tuple  # the layout, far size and calibration for which this state is valid
    calibration: RigCalibration | None  # resized to the images
    nominal_field: np.ndarray
    warp_field: np.ndarray | None = None
    view_count: int = 0
    epipolar_histogram: np.ndarray | float = 0
    disparity_estimator: DisparityEstimator | None = None
    disparity_score: AlignmentScore | None = None  # of the last pair whose disparity was computed
    disparity_age: int = 0
    fit_thumbnails: tuple[np.ndarray, ...] = ()
    pairs_since_fit: int = 0
    last_inlier_ratio: float = 0


def update_warp(
    pair: ImagePair, calibration: RigCalibration | None, state: WarpState | None = None
) -> tuple[AlignmentScore | None, WarpState]:
    """Return the alignment of `pair` with disparity (None on failure), and the next `state`."""
    layout, far_size = pair.layout, get_size(pair.far)
    rig_key = layout, far_size, calibration
    if state is None or state.rig_key != rig_key:
        calibration = calibration.scale_intrinsics(layout.size, far_size) if calibration else None
        state = WarpState(rig_key, calibration, compute_nominal_warp(layout, far_size, calibration))
    state = replace(state, pairs_since_fit=state.pairs_since_fit + 1)
    score, state = _apply_current_warp(pair, state)
    min_inlier_ratio = _MISALIGNMENT_FACTOR * state.last_inlier_ratio
    is_misaligned = bool(score and score.inlier_ratio < min_inlier_ratio)
    is_aligned = bool(score and score.is_aligned and not is_misaligned)
    is_converged = is_aligned and state.view_count >= _MIN_CONVERGED_VIEWS
    if is_misaligned or _is_fit_due(pair, state, is_converged):
        fitted_score, state = _fit_warp(pair, state, is_converged)
        score = fitted_score or score
    state = replace(state, last_inlier_ratio=score.inlier_ratio if score else 0)
    return (score if score and score.is_aligned else None), state


def _apply_current_warp(
    pair: ImagePair, state: WarpState
) -> tuple[AlignmentScore | None, WarpState]:
    """Score `pair` under `state.warp_field`, reusing the previous disparity while it fits."""
    if state.warp_field is None:
        return None, state
    previous, age = state.disparity_score, state.disparity_age + 1
    if previous and state.disparity_estimator and age < _MAX_DISPARITY_AGE:
        score = AlignmentScore.from_warp(pair, previous.warp_field)
        min_inlier_ratio = _DISPARITY_REUSE_FACTOR * previous.inlier_ratio
        if score.is_aligned and score.inlier_ratio > min_inlier_ratio:
            return score, replace(state, disparity_age=age)
    score = _score_with_disparity(pair, state.warp_field, state.disparity_estimator)
    return score, replace(state, disparity_score=score, disparity_age=0)


def _is_fit_due(pair: ImagePair, state: WarpState, is_converged: bool) -> bool:
    if not state.fit_thumbnails:
        return True
    interval = _CONVERGED_FIT_INTERVAL if is_converged else _UNCONVERGED_FIT_INTERVAL
    return state.pairs_since_fit >= interval and any(
        cv2.norm(current, previous, cv2.NORM_L1) > _MIN_VIEW_CHANGE * current.size
        for current, previous in zip(_get_thumbnails(pair), state.fit_thumbnails, strict=True)
    )


def _fit_warp(
    pair: ImagePair, state: WarpState, is_converged: bool
) -> tuple[AlignmentScore | None, WarpState]:
    """Update the geometry in `state` from `pair`. If alignment fails, record only the attempt."""
    state = replace(state, pairs_since_fit=0, fit_thumbnails=_get_thumbnails(pair))
    prior = state.nominal_field if state.warp_field is None else state.warp_field
    is_nominal = prior is state.nominal_field
    fit = update_warp_field(pair, prior, state.view_count, is_nominal, is_converged)
    if fit is None:
        return None, state
    warp_field, view_count = fit
    histogram, estimator = update_epipolar_geometry(
        pair, warp_field, state.epipolar_histogram, state.calibration
    )
    score = _score_with_disparity(pair, warp_field, estimator)
    if not score.is_aligned:
        return None, state
    return score, replace(
        state,
        warp_field=warp_field,
        view_count=view_count,
        epipolar_histogram=histogram,
        disparity_estimator=estimator,
        disparity_score=score,
        disparity_age=0,
    )


def _score_with_disparity(
    pair: ImagePair, warp_field: np.ndarray, estimator: DisparityEstimator | None
) -> AlignmentScore:
    if estimator:
        warp_field = estimator.apply_disparity(pair, warp_field)
    return AlignmentScore.from_warp(pair, warp_field)


def _get_thumbnails(pair: ImagePair) -> tuple[np.ndarray, np.ndarray]:
    return pair.thumbnails.near.image, pair.thumbnails.far.image
