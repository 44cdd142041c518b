"""Simulated defocus blur."""

import cv2
import numpy as np

_BLUR_LEVEL_COUNT = 5


def apply_disk_blur(image: np.ndarray, radius_px: float) -> np.ndarray:
    """Convolve `image` with a uniform disk, anti-aliased so that `radius_px` is continuous."""
    offsets = np.arange(-int(radius_px + 1), int(radius_px + 1) + 1)
    kernel = np.clip(radius_px + 0.5 - np.hypot(offsets[:, None], offsets), 0, 1).astype(np.float32)
    return cv2.filter2D(image, -1, kernel / kernel.sum(), borderType=cv2.BORDER_REFLECT)


def apply_defocus(image: np.ndarray, radius_px: np.ndarray) -> np.ndarray:
    """Return `image` as float32, blurred by the per-pixel disk radius `radius_px` (H, W)."""
    radius_step = max(float(radius_px.max()), 1e-3) / (_BLUR_LEVEL_COUNT - 1)
    levels = radius_px.reshape(*image.shape[:2], *[1] * (image.ndim - 2)) / radius_step
    sharp = image.astype(np.float32)
    weights = (np.maximum(1 - abs(levels - n), 0) for n in range(_BLUR_LEVEL_COUNT))
    layers = [weight * apply_disk_blur(sharp, n * radius_step) for n, weight in enumerate(weights)]
    return np.array(layers, np.float32).sum(axis=0)
