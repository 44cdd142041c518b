"""Simulated imaging conditions: low light, lens borders, ego-vehicle pixels and occluders."""

import cv2
import numpy as np
from numpy.random import Generator, default_rng

from siamese_ros.simulation import textures


def apply_night_lighting(image: np.ndarray, depth_m: np.ndarray, rng: Generator) -> np.ndarray:
    """Return `image` lit by headlamps and uneven street lights, with a black sky and noise."""
    headlamps = np.nan_to_num(1 / (1 + (depth_m / 14) ** 2))
    street_lighting = np.exp(
        0.6 * textures.generate_smooth_noise(rng, image.shape, image.shape[1] / 5)
    )
    radiance = (image / 255.0) ** 1.6 * (headlamps * street_lighting)[..., None] * 230
    radiance = cv2.GaussianBlur(radiance, (0, 0), 0.9) + rng.normal(4, 3, (*image.shape[:2], 1))
    return np.clip(radiance, 0, 255).astype(np.uint8)


def add_fisheye_border(image: np.ndarray) -> np.ndarray:
    """Return `image` inside the circular, ribbed lens barrel of a fisheye camera."""
    height, width = image.shape[:2]
    aperture_mask = np.zeros((height, width), np.uint8)
    cv2.circle(aperture_mask, (width // 2, height // 2), int(0.56 * height), 1, cv2.FILLED)
    barrel = textures.add_surface_noise(default_rng(0), np.full_like(image, 20), 5)
    for radius in (0.6, 0.7, 0.85):
        cv2.circle(barrel, (width // 2, height // 2), int(radius * height), (90, 90, 90), 2)
    return cv2.copyTo(image, aperture_mask, barrel)


def add_ego_vehicle(image: np.ndarray) -> np.ndarray:
    """Return `image` with its lowest two fifths occluded by a high-contrast ego vehicle."""
    height, width = image.shape[:2]
    vehicle_mask = np.zeros((height, width), np.uint8)
    axes = (int(0.7 * width), int(0.42 * height))
    cv2.ellipse(vehicle_mask, (width // 2, height), axes, 0, 0, 360, 1, cv2.FILLED)
    texture = cv2.resize(textures.generate_facade(default_rng(0), 16, 9), (width, height))
    return cv2.copyTo(texture, vehicle_mask, image.copy())


def add_occluder(
    image: np.ndarray, centre: float, width_fraction: float, height_fraction: float, seed: int
) -> np.ndarray:
    """Overlay a textured rectangle at `centre`, from 0 (left edge) to 1 (right edge)."""
    height, width = image.shape[:2]
    size = (int(width_fraction * width), int(height_fraction * height))
    occluder = cv2.resize(
        textures.generate_facade(default_rng(seed), size[0] / 32, size[1] / 32), size
    )
    affine = np.array([[1, 0, centre * width - size[0] / 2], [0, 1, 0.9 * height - size[1]]])
    return cv2.warpAffine(
        occluder, affine, (width, height), image.copy(), cv2.INTER_NEAREST, cv2.BORDER_TRANSPARENT
    )


def overlay_object(
    image: np.ndarray,
    object_image: np.ndarray,
    mask: np.ndarray,
    area_fraction: float,
    centre: complex,
) -> np.ndarray:
    """Overlay the `mask` region of `object_image` on about `area_fraction` of `image`.

    `centre` is x + yj in normalised image coordinates, from 0 to 1 + 1j.
    """
    height, width = image.shape[:2]
    x, y, w, h = cv2.boundingRect(mask)
    area = area_fraction * width * height * w * h / np.count_nonzero(mask)
    scaled_height = min((area * h / w) ** 0.5, height)
    scale_x, scale_y = area / scaled_height / w, scaled_height / h
    left, top = (
        centre.real * width - scale_x * (x + w / 2),
        centre.imag * height - scale_y * (y + h / 2),
    )
    affine = np.array([[scale_x, 0, left], [0, scale_y, top]])
    object_image, mask = (
        cv2.warpAffine(layer, affine, (width, height)) for layer in (object_image, mask)
    )
    return cv2.copyTo(object_image, mask, image.copy())


def apply_roll(image: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate `image` by `degrees` about the optical axis, filling missing pixels with black."""
    height, width = image.shape[:2]
    rotation = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    return cv2.warpAffine(image, rotation, (width, height))


def add_projector_pattern(image: np.ndarray, count: int = 2500) -> np.ndarray:
    """Overlay `count` infrared projector dots, at the same pixels in every image."""
    image = image.copy()
    for centre in default_rng(0).integers(0, image.shape[1::-1], (count, 2)).tolist():
        cv2.circle(image, centre, 1, (255, 255, 255), cv2.FILLED)
    return image
