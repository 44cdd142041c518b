"""Simulated geometric and photometric differences between two 8-bit cameras."""

from collections.abc import Callable

import cv2
import numpy as np

from siamese_ros.arrays import convert_to_grey
from siamese_ros.simulation.defocus import apply_disk_blur


def misalign_image(
    image: np.ndarray, scale: float, degrees: float, shift: tuple[int, int], gain: float
) -> np.ndarray:
    """Apply a similarity warp about the image centre with Lanczos resampling, and then `gain`."""
    warp = cv2.getRotationMatrix2D(((image.shape[1] - 1) / 2, (len(image) - 1) / 2), degrees, scale)
    warp[:, 2] += shift
    warped = cv2.warpAffine(
        image, warp, image.shape[1::-1], flags=cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT
    )
    return cv2.convertScaleAbs(warped, alpha=gain)


def add_gaussian_noise(image: np.ndarray, rng: np.random.Generator, sigma: float = 5) -> np.ndarray:
    """Add independent Gaussian noise of standard deviation `sigma` to every channel."""
    return np.clip(np.rint(image + rng.normal(0, sigma, image.shape)), 0, 255).astype(np.uint8)


def make_defocused_pair(sharp: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two images with opposite halves blurred (radius 14 px), the second misaligned."""
    blurred, half_width = apply_disk_blur(sharp, 14), sharp.shape[1] // 2
    first, second = (
        np.hstack([a[:, :half_width], b[:, half_width:]])
        for a, b in ((sharp, blurred), (blurred, sharp))
    )
    return first, misalign_image(second, 1.04, 0.5, (9, -4), 1)


def _to_uint8(values: np.ndarray) -> np.ndarray:
    return np.clip(values + 0.5, 0, 255).astype(np.uint8)


def _apply_vignetting(image: np.ndarray) -> np.ndarray:
    """Attenuate `image` radially, to 40% at the corners."""
    y, x = (np.linspace(-side, side, side) for side in image.shape[:2])
    squared_radii = np.add.outer(y * y, x * x)[..., None]
    return _to_uint8(image / (1 + 0.6 * squared_radii / squared_radii.max()) ** 2)


def _scale_saturation(image: np.ndarray, factor: float) -> np.ndarray:
    grey = convert_to_grey(image).astype(np.float32)[..., None]
    return _to_uint8(grey + factor * (image - grey))


def _compress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    _, payload = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.imdecode(payload, cv2.IMREAD_COLOR)


# Functions of a BGR image that simulate a camera of a different model or configuration.
PHOTOMETRIC_DEGRADATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gamma 2.2": lambda x: _to_uint8(255 * (x / 255) ** 2.2),
    "gamma 0.45": lambda x: _to_uint8(255 * (x / 255) ** 0.45),
    "an S-curve": lambda x: _to_uint8(127.5 + 138 * np.tanh((x - 127.5) / 80)),
    "video range": lambda x: _to_uint8(16 + x * (219 / 255)),
    "crushed shadows": lambda x: _to_uint8(1.3 * (x - 40.0)),
    "overexposed by 40%": lambda x: _to_uint8(1.4 * x),
    "white balance": lambda x: _to_uint8(x * (0.7, 1, 1.3)),
    "more saturation": lambda x: _scale_saturation(x, 1.5),
    "less saturation": lambda x: _scale_saturation(x, 0.4),
    "red and blue swapped": lambda x: x[..., ::-1].copy(),
    "grey, weighted to red": lambda x: _to_uint8(1.5 * x[..., 2] - 0.5 * x[..., 0]),
    "vignetting": _apply_vignetting,
    "flicker": lambda x: _to_uint8(x * (1 + 0.12 * np.sin(np.arange(len(x)) / 14))[:, None, None]),
    "JPEG of quality 25": lambda x: _compress_jpeg(x, 25),
    "sharpening": lambda x: cv2.addWeighted(x, 2, cv2.GaussianBlur(x, (0, 0), 1.2), -1, 0),
}
