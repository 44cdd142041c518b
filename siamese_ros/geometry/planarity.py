"""A planarity test that distinguishes a 3D scene from a poster or screen that shows it."""

import cv2
import numpy as np

from siamese_ros.geometry.correspondences import Correspondences

_HOMOGRAPHY_THRESHOLD_PX = 3.0
_MIN_SEPARATION_PX = 6.0  # closer points are one corner, detected at two scales
_NEIGHBOUR_RADIUS = 0.12  # fraction of the image width
_WINDOW_OFFSETS = (np.indices((15, 15), np.float32) - 7).reshape(2, -1).T
_MAX_OFF_PLANE_NCC = 0.9  # rejects corners that drift along a blurred edge (aperture problem)
_FALSE_POSITIVE_RATE = 0.02  # fraction of a planar scene's matches that pass all tests
_PARALLAX_TOLERANCE = 0.4  # fraction of the parallax


def count_off_plane_points(matches: Correspondences, grey0: np.ndarray, grey1: np.ndarray) -> int:
    """Count the corners of `matches` that lie off the dominant plane.

    A mismatch also violates the homography. A corner therefore counts only if the homography fails
    to align the window around it, and a neighbouring corner has the same parallax.
    """
    points0, points1 = matches.points0, matches.points1
    if len(matches) < 8:
        return 0
    homography, _ = cv2.findHomography(
        points0, points1, cv2.RANSAC, _HOMOGRAPHY_THRESHOLD_PX, maxIters=100, confidence=0.9999
    )
    if homography is None:
        return 0
    # RANSAC's inlier mask precedes refinement, and omits the plane's outermost corners.
    # Image vectors are complex numbers, x + iy.
    parallax = (cv2.perspectiveTransform(points0[None], homography)[0] - points1) @ (1, 1j)
    is_off_plane = np.abs(parallax) > _HOMOGRAPHY_THRESHOLD_PX
    if not is_off_plane.any():
        return 0
    windows0 = points0[is_off_plane, None] + _WINDOW_OFFSETS
    windows1 = cv2.perspectiveTransform(windows0, homography)
    ncc = _compute_ncc(_sample_windows(grey0, windows0), _sample_windows(grey1, windows1))
    is_off_plane[is_off_plane] = ncc < _MAX_OFF_PLANE_NCC
    positions, parallax = points0[is_off_plane] @ (1, 1j), parallax[is_off_plane]
    distances = np.abs(positions[:, None] - positions)
    is_neighbour = (distances > _MIN_SEPARATION_PX) & (
        distances < _NEIGHBOUR_RADIUS * grey0.shape[1]
    )
    tolerances = _PARALLAX_TOLERANCE * np.abs(parallax)[:, None]
    has_same_parallax = np.abs(parallax[:, None] - parallax) < tolerances
    is_confirmed = (has_same_parallax & is_neighbour).any(axis=1)
    corner_count = len(np.unique(np.round(positions[is_confirmed] / _MIN_SEPARATION_PX)))
    return max(corner_count - round(_FALSE_POSITIVE_RATE * len(matches)), 0)


def _sample_windows(image: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Return the zero-mean intensities (N, M) of `image` at the coordinates `windows` (N, M, 2)."""
    pixels = cv2.remap(image, windows, None, cv2.INTER_LINEAR).astype(np.float32)
    return pixels - pixels.mean(axis=1, keepdims=True)


def _compute_ncc(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the normalised cross-correlation (N,) of the zero-mean rows of `a` and `b`."""
    ab, aa, bb = (np.einsum("ij,ij->i", *operands) for operands in ((a, b), (a, a), (b, b)))
    return ab / np.sqrt(aa * bb + 1e-6)
