"""Estimates sensor noise globally, because locally it is indistinguishable from fine texture."""

import cv2
import numpy as np

from siamese_ros.arrays import convert_to_grey

_BLOCK_COUNT, _BLOCK_PX = 14, 8  # per side
_CLIPPING_MARGIN = 8  # grey levels
_ENERGY_QUANTILE = 0.04
_LAPLACIAN_NORM = 20**0.5


def estimate_noise_sigma(image: np.ndarray, white_level: float, downscale_factor: int = 1) -> float:
    """Return σ in 8-bit grey levels, from the least textured blocks of the downscaled `image`."""
    rows, columns = (_select_indices(side, downscale_factor) for side in image.shape[:2])
    grey = convert_to_grey(image.take(rows, 0).take(columns, 1)) * np.float32(255 / white_level)
    shape = _BLOCK_COUNT, _BLOCK_PX, _BLOCK_COUNT, _BLOCK_PX
    means = cv2.resize(grey, (_BLOCK_COUNT, _BLOCK_COUNT), interpolation=cv2.INTER_AREA)
    laplacian = cv2.Laplacian(grey, -1).reshape(shape)[:, 1:-1, :, 1:-1]
    energies = np.einsum("aibj,aibj->ab", laplacian, laplacian) / (_BLOCK_PX - 2) ** 2
    unclipped = np.sort(energies[(means > _CLIPPING_MARGIN) & (means < 255 - _CLIPPING_MARGIN)])
    energy = unclipped[int(_ENERGY_QUANTILE * len(unclipped))] if len(unclipped) else 0
    # Bilinear downscaling averages 2x2 pixels, which halves σ.
    return float(energy**0.5 / _LAPLACIAN_NORM / min(downscale_factor, 2))


def _select_indices(side_px: int, stride: int) -> np.ndarray:
    starts = np.arange(_BLOCK_COUNT) * max(side_px - _BLOCK_PX * stride, 0) // (_BLOCK_COUNT - 1)
    return np.minimum(np.add.outer(starts, stride * np.arange(_BLOCK_PX)).ravel(), side_px - 1)
