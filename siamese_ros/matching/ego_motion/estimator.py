"""Estimation of the camera's ego-motion since the previous frame."""

from collections import deque
from dataclasses import dataclass, replace

import cv2
import numpy as np

from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.correspondences import Correspondences
from siamese_ros.mapping.features import ShallowFeatures
from siamese_ros.matching.background_model import BackgroundModel
from siamese_ros.matching.ego_motion.fitting import (
    MIN_POINTS,
    EgoMotionFit,
    fit_ego_motion,
    reject_dynamic_points,
)
from siamese_ros.matching.ego_motion.tracking import detect_corners, track_corners
from siamese_ros.matching.patch_matching import PatchMatches
from siamese_ros.matching.results import (
    MIN_YAW_RATE_DEG_PER_S,
    Motion,
    TranslationDirection,
    YawDirection,
    compute_body_angles_deg,
)

_MIN_MATCH_SCORE = 0.1
_MIN_SHARPNESS_RATIO = 0.4
_MAX_HISTORY_AGE_NS = 300_000_000
# Beyond this shift, the rotation masks as much translation as the longer interval reveals.
_MAX_HISTORY_SHIFT_PX = 12
_MAX_HISTORY_LENGTH = 64
_MIN_SCORE_FOR_TRACK_REUSE = 0.8  # from this match score, little new content has entered the image
_MIN_TRACKED_FRACTION = 0.9  # of the detected corners; below it, corners are detected again
_MAX_TRACK_AGE = 8  # frames; limits the tracking drift


@dataclass(frozen=True, eq=False)
class _HistoryFrame:
    """An earlier image, with the image shift since then in pixels, as x + iy."""

    grey: np.ndarray
    stamp_ns: int
    shift: complex


@dataclass(frozen=True, eq=False)
class _CornerTracks:
    """The remaining `points` (N, 2) of `detected_count` corners detected `age` frames ago."""

    points: np.ndarray
    detected_count: int
    age: int = 0

    @property
    def is_reusable(self) -> bool:
        min_count = _MIN_TRACKED_FRACTION * self.detected_count
        return len(self.points) >= min_count and self.age < _MAX_TRACK_AGE


class MotionEstimator:
    """A corner tracker, initialised by the patch matches, that fits the camera's motion.

    A translation too slow to observe between consecutive frames is measured from an earlier frame.
    `last_fit` is the two-frame fit of the latest estimate.
    """

    def __init__(self, background: BackgroundModel) -> None:
        self._background = background
        self._direction = np.array([0.0, 0.0, 1.0])
        self._history: deque[_HistoryFrame] = deque()
        self._is_stationary = False
        self._tracks: _CornerTracks | None = None
        self.last_fit: EgoMotionFit | None = None

    def estimate_motion(
        self,
        current: ShallowFeatures,
        previous: ShallowFeatures,
        patch_matches: PatchMatches,
        camera: Camera | None,
        stamps_ns: tuple[int, int],
        image_width: int,
    ) -> Motion:
        """Return the motion from `previous` to `current`, whose `stamps_ns` are in that order.

        `camera` is for the working image. The shift is scaled to an image of `image_width`.
        """
        history, was_stationary, tracks = self._history, self._is_stationary, self._tracks
        previous_ns, current_ns = stamps_ns
        self.reset()
        size, score = (current.grey.shape[1], current.grey.shape[0]), patch_matches.score
        warp = patch_matches.fit_warp(size, size)
        if warp is None or score < _MIN_MATCH_SCORE or not _are_comparable(current, previous):
            return Motion()
        if tracks and tracks.is_reusable and score >= _MIN_SCORE_FOR_TRACK_REUSE:
            corners, forward_warp = tracks.points, cv2.invertAffineTransform(warp)
            is_tracked, points = track_corners(previous.grey, current.grey, corners, forward_warp)
            matches = Correspondences(points, corners[is_tracked])
            self._tracks = _CornerTracks(points, tracks.detected_count, tracks.age + 1)
        else:
            corners = detect_corners(current.grey, self._background.get_scene_mask)
            if len(corners) < MIN_POINTS:
                return Motion()
            matches = _track_backward(current.grey, previous.grey, corners, warp)
            self._tracks = _CornerTracks(matches.points0, len(corners))

        def fit_tracks(tracked: Correspondences, start_ns: int) -> EgoMotionFit | None:
            lost_count = len(corners) - len(tracked)
            static = reject_dynamic_points(tracked, lost_count, size, was_stationary)
            elapsed_s = (current_ns - start_ns) / 1e9
            return fit_ego_motion(static, size, camera, elapsed_s, self._direction)

        self.last_fit = fit = fit_tracks(matches, previous_ns)
        if fit is None:
            return Motion()
        translation_fit, (shift, expansion) = fit, _fit_shift_and_expansion(fit.inliers, size)
        if fit.pose.direction is None:
            history.append(_HistoryFrame(previous.grey, previous_ns, shift=0))
            self._history = _advance_history(history, shift, current_ns)
        if len(self._history) > 1:
            oldest = self._history[0]
            oldest_warp = np.array([[1, 0, -oldest.shift.real], [0, 1, -oldest.shift.imag]])
            long_tracks = _track_backward(current.grey, oldest.grey, matches.points0, oldest_warp)
            translation_fit = fit_tracks(long_tracks, oldest.stamp_ns) or fit
        if translation_fit.pose.direction is not None:
            self._direction = translation_fit.pose.direction
        self._is_stationary = translation_fit.travel is TranslationDirection.STILL
        shift *= image_width / size[0]
        return Motion(
            travel=translation_fit.travel,
            turn=_classify_yaw(fit.pose.rotation, (current_ns - previous_ns) / 1e9),
            shift_px=(shift.real, shift.imag),
            expansion=expansion,
            previous_from_current=fit.pose.rotation if camera else None,
            confidence=len(fit.inliers) / len(corners),
        )

    def reset(self) -> None:
        """Discard the tracking state, because the next frame is not consecutive to the last."""
        self._history, self._is_stationary = deque(), False
        self._tracks = self.last_fit = None


def _track_backward(
    grey: np.ndarray, earlier_grey: np.ndarray, corners: np.ndarray, warp: np.ndarray
) -> Correspondences:
    is_tracked, earlier_points = track_corners(grey, earlier_grey, corners, warp)
    return Correspondences(corners[is_tracked], earlier_points)


def _advance_history(
    history: deque[_HistoryFrame], shift: complex, stamp_ns: int
) -> deque[_HistoryFrame]:
    """Add `shift` to all frames, and return those within the age and shift limits at `stamp_ns`."""
    shifted = (replace(frame, shift=frame.shift + shift) for frame in history)
    recent = (frame for frame in shifted if stamp_ns - frame.stamp_ns <= _MAX_HISTORY_AGE_NS)
    retained = (frame for frame in recent if abs(frame.shift) < _MAX_HISTORY_SHIFT_PX)
    return deque(retained, maxlen=_MAX_HISTORY_LENGTH)


def _are_comparable(first: ShallowFeatures, second: ShallowFeatures) -> bool:
    """Return whether two images have the same size and a similar sharpness."""
    lower, higher = sorted((first.sharpness, second.sharpness))
    return first.grey.shape == second.grey.shape and lower >= _MIN_SHARPNESS_RATIO * higher


def _fit_shift_and_expansion(
    matches: Correspondences, size: tuple[int, int]
) -> tuple[complex, float]:
    """Fit current - previous = shift + expansion * (previous - centre), with points as x + iy."""
    current, previous = matches.points0 @ (1, 1j), matches.points1 @ (1, 1j)
    flow, centred = current - previous, previous - previous.mean()
    expansion = np.vdot(centred, flow).real / np.vdot(centred, centred).real
    centre = complex(size[0] - 1, size[1] - 1) / 2
    return complex(flow.mean() - expansion * (previous.mean() - centre)), float(expansion)


def _classify_yaw(rotation: np.ndarray, elapsed_s: float) -> YawDirection:
    if elapsed_s <= 0:
        return YawDirection.UNKNOWN
    rate_deg_per_s = compute_body_angles_deg(rotation)[0] / elapsed_s
    if abs(rate_deg_per_s) <= MIN_YAW_RATE_DEG_PER_S:
        return YawDirection.NONE
    return YawDirection.LEFT if rate_deg_per_s > 0 else YawDirection.RIGHT
