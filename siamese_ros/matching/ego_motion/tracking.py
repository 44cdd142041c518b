"""Corner detection and Lucas-Kanade tracking between two images."""

from collections.abc import Callable
from functools import lru_cache

import cv2
import numpy as np

_CELL_COUNT = 140
_MARGIN_PX = 3


@lru_cache(maxsize=1)
def _build_grid(height: int, width: int) -> tuple[int, int, int, np.ndarray]:
    """Return the row count, column count and cell side for a half-resolution image.

    The last value has the full-resolution coordinates (cells * side², 2) of the cells' pixels.
    """
    height, width = height - 2 * _MARGIN_PX, width - 2 * _MARGIN_PX
    side = max(int((height * width / _CELL_COUNT) ** 0.5), 1)
    row, column, y, x = np.indices((height // side, width // side, side, side)).reshape(4, -1)
    coordinates = 2 * (np.column_stack([column * side + x, row * side + y]) + _MARGIN_PX) + 0.5
    return height // side, width // side, side, coordinates.astype(np.float32)


def detect_corners(
    grey: np.ndarray, get_mask: Callable[[tuple[int, int]], np.ndarray]
) -> np.ndarray:
    """Return the strongest corner (N, 2) of each grid cell, so that no single object dominates."""
    if min(grey.shape) < 32:
        return np.empty((0, 2), np.float32)
    half = cv2.resize(grey, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    response = cv2.copyTo(cv2.cornerMinEigenVal(half, 3), get_mask(half.shape[::-1]))
    rows, columns, side, coordinates = _build_grid(*half.shape)
    cells = response[_MARGIN_PX:, _MARGIN_PX:][: rows * side, : columns * side]
    cells = cells.reshape(rows, side, columns, side).swapaxes(1, 2).reshape(-1, side * side)
    peak_indices = cells.argmax(axis=1) + np.arange(0, cells.size, side * side)
    peaks = cells.take(peak_indices)
    return coordinates.take(peak_indices[peaks > max(0.003 * peaks.max(initial=0), 2e-5)], axis=0)


def track_corners(
    source: np.ndarray, target: np.ndarray, corners: np.ndarray, initial_warp: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Track `corners` (N, 2) from `source` to `target`, starting at `initial_warp` (2, 3).

    Return the mask (N,) of tracked corners and their positions in `target`.
    """
    points, status, error = cv2.calcOpticalFlowPyrLK(
        source,
        target,
        corners,
        cv2.transform(corners[None], initial_warp)[0],
        winSize=(8, 8),
        maxLevel=3,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 0.02),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    is_tracked = (status[:, 0] == 1) & (error[:, 0] < 30)
    return is_tracked, points[is_tracked]
