"""Sparse depths from a rectified stereo pair, and checks that two images are such a pair."""

import cv2
import numpy as np

from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.rectification import StereoError
from siamese_ros.matching.ego_motion.tracking import detect_corners

SIDE_BY_SIDE_WARNING = (
    "the image holds the two views of a stereo camera side by side, so poses are wrong: "
    "split it into a left and a right image"
)

# Pixels are those of the working image.
_MIN_DISPARITY_PX = 0.5
_MAX_ROW_ERROR_PX = 1.5
_MAX_EPIPOLAR_SLOPE = 0.15  # the median in a fisheye image, whose epipolar lines are curved
_MAX_ROUND_TRIP_ERROR_PX = 1.0
_MIN_CORNERS = 20
_LAYOUT_CHECK_COUNT = 10
_MIN_SIDE_BY_SIDE_ASPECT_RATIO = 2


class StereoMonitor:
    """The checks of one camera's stereo input, which run until they reach a conclusion.

    `warning` is set while every checked image holds two views side by side.
    """

    def __init__(self) -> None:
        self.warning = ""
        self._is_pair_confirmed = False
        self._remaining_layout_checks = _LAYOUT_CHECK_COUNT

    def check_images(self, grey: np.ndarray, right_grey: np.ndarray | None) -> None:
        """Raise `StereoError` if the two images are not the left and right of a rectified pair."""
        if right_grey is not None:
            self._is_pair_confirmed = self._is_pair_confirmed or _check_pair(grey, right_grey)
        elif self._remaining_layout_checks and (has_two := _is_side_by_side(grey)) is not None:
            self.warning = SIDE_BY_SIDE_WARNING if has_two else ""
            self._remaining_layout_checks = self._remaining_layout_checks - 1 if has_two else 0


def compute_depths(
    left: np.ndarray, right: np.ndarray, pixels: np.ndarray, camera: Camera, position_m: np.ndarray
) -> np.ndarray:
    """Return the depth (N,) in metres at each of the `pixels` (N, 2) of `left`, or 0.

    Both images have the model `camera` and one orientation. `position_m` (3,) is the right
    camera's, in the left optical frame.
    """
    if not len(pixels):
        return np.zeros(0)
    offsets = np.nan_to_num(_track_points(left, right, pixels))
    right_points = camera.normalise_pixels(pixels - offsets)
    dx, dy = camera.fx * (camera.normalise_pixels(pixels) - right_points).T
    # A match satisfies depth * (dx, dy) = fx * (ex, ey), the direction of its epipolar line.
    ex, ey = (position_m[:2] - position_m[2] * right_points).T
    baselines_m = np.hypot(ex, ey)
    disparities, errors = (dx * ex + dy * ey) / baselines_m, (dy * ex - dx * ey) / baselines_m
    is_valid = (np.abs(errors) < _MAX_ROW_ERROR_PX) & (disparities > _MIN_DISPARITY_PX)
    return camera.fx * baselines_m / np.where(is_valid, disparities, np.inf)


def _check_pair(left: np.ndarray, right: np.ndarray) -> bool:
    """Return whether the images confirm a rectified pair, and raise if they contradict one."""
    offsets = _track_corners(left, right)
    offsets = offsets[np.isfinite(offsets[:, 0])]
    if len(offsets) < _MIN_CORNERS:
        return False
    if np.array_equal(left, right):
        raise StereoError("the right image is identical to the left one; expected two cameras")
    disparity, row_error = np.median(offsets[:, 0]), np.median(np.abs(offsets[:, 1]))
    if disparity < -_MIN_DISPARITY_PX:
        raise StereoError(
            f"the left and right cameras are swapped: the median disparity is {disparity:.1f} px "
            f"at a width of {left.shape[1]} px; expected a positive one"
        )
    max_row_error = max(_MAX_ROW_ERROR_PX, _MAX_EPIPOLAR_SLOPE * disparity)
    if row_error > max_row_error:
        raise StereoError(
            f"the stereo pair is not rectified or not synchronised: its rows differ by "
            f"{row_error:.1f} px at a width of {left.shape[1]} px; expected at most "
            f"{max_row_error:.1f} px"
        )
    return bool(disparity > _MIN_DISPARITY_PX)


def _is_side_by_side(grey: np.ndarray) -> bool | None:
    """Return whether most corners in the left half recur in the right one, or None if too few."""
    height, width = grey.shape
    if width < _MIN_SIDE_BY_SIDE_ASPECT_RATIO * height:
        return False
    offsets = _track_corners(grey[:, : width // 2], grey[:, width - width // 2 :])
    is_matched = np.abs(offsets[:, 1]) < 0.05 * height  # the views need not be rectified
    return bool(is_matched.mean() > 0.5) if len(offsets) >= _MIN_CORNERS else None


def _track_corners(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    corners = detect_corners(left, lambda size: np.ones(size[::-1], np.uint8))
    return _track_points(left, right, corners)


def _track_points(left: np.ndarray, right: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return the offsets (N, 2) of `pixels` from their matches in `right`, or NaN."""
    if not len(pixels):
        return np.empty((0, 2))
    # The high-pass filter removes the difference between the two cameras' exposures.
    left, right = (cv2.addWeighted(x, 1, cv2.blur(x, (41, 41)), -1, 128) for x in (left, right))
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03
    options = {"winSize": (8, 8), "maxLevel": 4, "criteria": criteria}
    matches, status, _ = cv2.calcOpticalFlowPyrLK(left, right, pixels, None, **options)
    round_trips, _, _ = cv2.calcOpticalFlowPyrLK(right, left, matches, None, **options)
    is_consistent = np.hypot(*(round_trips - pixels).T) < _MAX_ROUND_TRIP_ERROR_PX
    return np.where((status > 0) & is_consistent[:, None], pixels - matches, np.nan)
