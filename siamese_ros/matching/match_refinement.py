"""Subpixel refinement of keypoint matches, whose error grows with the change of viewpoint."""

import cv2
import numpy as np

from siamese_ros.geometry.correspondences import Correspondences

# Pixels are those of the working image.
_PLANE_THRESHOLD_PX = 20
_MIN_AREA_RATIO = 0.01  # of the homography, which collapses if it is fitted to false matches
_WINDOW_SIZE = (16, 16)
_MAX_WINDOW_DIFFERENCE = 40  # the mean, in grey levels at normalised contrast
_MAX_CORRECTION_PX = 4


def refine_matches(
    grey0: np.ndarray, grey1: np.ndarray, matches: Correspondences
) -> tuple[Correspondences, np.ndarray]:
    """Return `matches` with refined `points1`, and the mask (N,) of those that converged.

    Image 1 is first warped to the viewpoint of image 0, so that only the parallax remains.
    """
    points0, points1 = matches.points0, matches.points1
    homography, _ = cv2.findHomography(
        points0, points1, cv2.RANSAC, _PLANE_THRESHOLD_PX, maxIters=30
    )
    if homography is None or not np.linalg.det(homography) > _MIN_AREA_RATIO:
        return matches, np.zeros(len(matches), bool)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpPerspective(
        grey1, homography, grey0.shape[::-1], None, flags, cv2.BORDER_REPLICATE
    )
    initial = cv2.perspectiveTransform(points1[None], np.linalg.inv(homography))[0]
    refined, status, differences = cv2.calcOpticalFlowPyrLK(
        _normalise_contrast(grey0),
        _normalise_contrast(warped),
        points0,
        initial.copy(),
        winSize=_WINDOW_SIZE,
        maxLevel=0,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    is_converged = (status[:, 0] > 0) & (differences[:, 0] < _MAX_WINDOW_DIFFERENCE)
    is_converged &= np.hypot(*(refined - initial).T) < _MAX_CORRECTION_PX
    refined = cv2.perspectiveTransform(refined[None], homography)[0]
    return Correspondences(points0, refined), is_converged


def _normalise_contrast(grey: np.ndarray) -> np.ndarray:
    """Return `grey` with the same local mean and contrast everywhere."""
    detail = cv2.addWeighted(grey, 1, cv2.blur(grey, (15, 15)), -1, 0, dtype=cv2.CV_32F)
    contrast = cv2.blur(cv2.convertScaleAbs(detail, alpha=2), (15, 15)) + np.float32(2)
    return cv2.addWeighted(detail / contrast, 80, contrast, 0, 128, dtype=cv2.CV_8U)
