"""Compares two aligned grey images with values from 0 to 255, invariantly to defocus blur.

Local statistics use windows of 10x10 pixels, and have half the resolution of the images.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from siamese_ros.arrays import resize_image

NOISE_FLOOR = 0.3  # squared grey levels

# The box filters are cascaded. The whole cascade approximates a disk of radius 15 px.
_BOX_SIZES_PX = (3, 3, 5, 7, 9, 13, 19)
# The radius of the disk with the same variance as the cascade, per cascade length.
_BLUR_RADII_PX = np.sqrt(np.cumsum(np.square(_BOX_SIZES_PX) - 1) / 3).astype(np.float32)
# Lenses differ in vignetting, so a local offset is weighted less than a structural difference.
_OFFSET_SUPPRESSION = 0.9
_MAX_BLUR_CONTRAST_RATIO = 1.15
_MIN_TEXTURE_VARIANCE = 4.0  # squared grey levels
_MAX_UNEXPLAINED_FRACTION = 0.15
_TYPICAL_RESIDUAL = 0.1  # as a fraction of the texture variance


def compute_local_mean(image: np.ndarray) -> np.ndarray:
    """Return the mean of `image` per window."""
    half_size = max(image.shape[1] // 2, 1), max(len(image) // 2, 1)
    return cv2.blur(resize_image(image, half_size), (5, 5))


def compute_local_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the mean of `a * b` per window, minus most of the product of their means."""
    mean_a = compute_local_mean(a)
    mean_b = mean_a if b is a else compute_local_mean(b)
    return compute_local_mean(a * b) - _OFFSET_SUPPRESSION * mean_a * mean_b


def _compute_local_variance(image: np.ndarray) -> np.ndarray:
    return compute_local_mean(image * image) - compute_local_mean(image) ** 2


def _normalise_intensity(
    near: np.ndarray, far: np.ndarray, valid_mask: np.ndarray
) -> list[np.ndarray]:
    """Return `near` and `far` denoised, and scaled to a mean of 128 over `valid_mask`.

    The contrast of `far` is matched to that of `near`, except for the ratio that blur can explain.
    """
    images = [cv2.GaussianBlur(image, (5, 5), 0.8) for image in (near, far)]
    means, sigmas = np.hstack([cv2.meanStdDev(x, mask=valid_mask.view("u1")) for x in images])[
        ..., 0
    ]
    gains = 128 / means.clip(0.1)
    contrast_ratio = np.divide(*(gains * sigmas + 1))
    blur_ratio = np.clip(contrast_ratio, 1 / _MAX_BLUR_CONTRAST_RATIO, _MAX_BLUR_CONTRAST_RATIO)
    gains[1] *= np.clip(contrast_ratio / blur_ratio, 0.5, 2)
    return [
        cv2.addWeighted(image, gain, image, 0, 128 - gain * mean, image)
        for image, gain, mean in zip(images, gains, means, strict=True)
    ]


def _generate_blurs(images: list[np.ndarray], blur_count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (image index, blurred image) for `blur_count` increasing blurs of both `images`."""
    for side, image in enumerate(images):
        for box_px in _BOX_SIZES_PX[:blur_count]:
            image = cv2.blur(image, (box_px, box_px))
            yield side, image


def classify_windows(
    near: np.ndarray, far: np.ndarray, valid_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of textured windows of two thumbnails, and the mask of those that match."""
    near, far = _normalise_intensity(near, far, valid_mask)
    variance = _compute_local_variance(near) + _compute_local_variance(far)
    is_valid = compute_local_mean(valid_mask.astype(np.float32)) > 0.9
    is_textured = (variance > _MIN_TEXTURE_VARIANCE) & is_valid
    is_explained = _compute_local_variance(near - far) < _MAX_UNEXPLAINED_FRACTION * variance
    return is_textured, is_textured & is_explained


@dataclass(frozen=True, eq=False)
class Comparison:
    """Per-window statistics of two images, after the locally sharper one is blurred to match.

    `residual` is the remaining mean squared difference, and is at least `NOISE_FLOOR`.
    """

    _images: list[np.ndarray]
    _blur_count: int
    _blur_indices: np.ndarray  # 0 for no blur, then the blurs of near, then those of far
    residual: np.ndarray
    valid_mask: np.ndarray

    @classmethod
    def from_images(
        cls, near: np.ndarray, far: np.ndarray, valid_mask: np.ndarray, blur_count: int
    ) -> "Comparison":
        """Select per window the best of `blur_count` increasing blurs of either image."""
        images = _normalise_intensity(near, far, valid_mask)
        difference = images[0] - images[1]
        min_residual = compute_local_product(difference, difference)
        blur_indices = np.zeros(min_residual.shape, np.uint8)
        for index, (side, blurred) in enumerate(_generate_blurs(images, blur_count), 1):
            difference = blurred - images[1 - side]
            residual = compute_local_product(difference, difference)
            blur_indices[residual < min_residual] = index
            min_residual = np.minimum(min_residual, residual)
        valid_windows = compute_local_mean(valid_mask.astype(np.float32)) > 0.99
        residual = min_residual.clip(0) + NOISE_FLOOR
        return cls(images, blur_count, blur_indices, residual, valid_windows)

    @cached_property
    def blur_matched_images(self) -> list[np.ndarray]:
        """Near and far with the selected blurs, which are recomputed on demand to save memory."""
        images, size = self._images, self._images[0].shape[::-1]
        blur_indices = cv2.resize(self._blur_indices, size, interpolation=cv2.INTER_NEAREST)
        for index, (side, blurred) in enumerate(_generate_blurs(images, self._blur_count), 1):
            cv2.copyTo(blurred, (blur_indices == index).view(np.uint8), images[side])
        return images

    @property
    def is_far_sharper(self) -> np.ndarray:
        """The mask of windows in which far is the sharper image."""
        return self._blur_indices > self._blur_count

    @property
    def blur_radius_px(self) -> np.ndarray:
        """The disk radius of the selected blur, per window."""
        return np.r_[0, np.tile(_BLUR_RADII_PX[: self._blur_count], 2)][self._blur_indices]

    @property
    def weights(self) -> np.ndarray:
        """The weight per window, highest where far is sharper, since far is used only there."""
        return self.valid_mask * np.where(self.is_far_sharper, np.float32(1), np.float32(0.3))

    @cached_property
    def texture(self) -> np.ndarray:
        """The local variance of the mean of `blur_matched_images`."""
        return _compute_local_variance(np.add(*self.blur_matched_images) / 2).clip(0)

    @property
    def similarity(self) -> np.ndarray:
        """A score per window, from 1 for a residual at noise level to 0 for different content."""
        return 1 / (1 + (self.residual / (_TYPICAL_RESIDUAL * self.texture + 4 * NOISE_FLOOR)) ** 2)

    def compute_improvement(self, reference: "Comparison") -> np.ndarray:
        """Return log(`reference.residual` / `residual`) per window, or 0 if either is invalid."""
        return np.log(reference.residual / self.residual) * (self.valid_mask & reference.valid_mask)
