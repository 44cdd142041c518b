"""Viewpoint, illumination and noise augmentation of greyscale photos."""

import cv2
import numpy as np
from numpy.random import Generator

from siamese_ros.simulation.textures import generate_smooth_noise


def sample_homography(
    rng: Generator, photo_shape: tuple[int, ...], size: tuple[int, int]
) -> np.ndarray:
    """Return a random homography (3, 3) from pixels in a view of `size` to pixels in the photo."""
    square = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32)
    half_extent = rng.uniform(0.62, 1.0) * np.array([1, rng.uniform(0.88, 1)])
    corners = square * half_extent
    corners[:, 1] *= 1 + rng.normal(0, 0.08) * square[:, 0]  # keystone distortion due to yaw
    corners += rng.uniform(-1, 1, 2) * (1 - half_extent) + rng.normal(0, 0.06, (4, 2))
    return cv2.getPerspectiveTransform(
        ((square + 1) / 2 * size).astype(np.float32),
        ((corners + 1) / 2 * photo_shape[1::-1]).astype(np.float32),
    )


def relight_image(rng: Generator, grey: np.ndarray) -> np.ndarray:
    """Return 8-bit `grey` with random exposure and shadows, at night with probability 0.5."""
    image = grey.astype(np.float32) / 255
    is_night = rng.random() < 0.5
    if is_night:
        # The brightest daytime regions (sky, windows) are black at night, and lamps saturate.
        bright = cv2.GaussianBlur((image > rng.uniform(0.65, 1.05)).astype(np.float32), (0, 0), 1)
        image *= 1 - bright * rng.uniform(0.5, 1)
        local_mean = cv2.blur(image, (41, 41)) + 0.05
        image *= (0.4 / local_mean) ** rng.uniform(0, 1)
        for _ in range(rng.integers(0, 6)):
            centre = rng.integers(0, grey.shape[::-1]).tolist()
            cv2.circle(image, centre, int(rng.integers(1, 6)), 3.0, cv2.FILLED)
    shading_amplitude = rng.uniform(0, 0.7 if is_night else 0.3)
    image *= np.exp(
        shading_amplitude * generate_smooth_noise(rng, grey.shape, rng.uniform(30, 120))
    )
    if rng.random() < 0.3:
        image *= 1 - 0.5 * np.clip(
            6 * generate_smooth_noise(rng, grey.shape, rng.uniform(20, 90)) - 3, 0, 1
        )
    image = image ** np.exp(rng.normal(0, 0.35)) * np.exp(rng.normal(0, 0.25))
    noise_sigma = rng.uniform(0, 0.06 if is_night else 0.015)
    image += noise_sigma * rng.standard_normal(grey.shape, np.float32)
    sigma_x, sigma_y = rng.uniform(0.2, 1.5 if is_night else 0.8, 2)
    image = cv2.GaussianBlur(image, (0, 0), sigmaX=sigma_x, sigmaY=sigma_y)
    relit = np.clip(image * 255, 0, 255).astype(np.uint8)
    return cv2.equalizeHist(relit) if rng.random() < 0.25 else relit


def add_sensor_noise(rng: Generator, grey: np.ndarray, sigma: float) -> np.ndarray:
    """Return 8-bit `grey` with Gaussian noise of `sigma` grey levels and a small gain error."""
    noise = rng.standard_normal(grey.shape, np.float32)
    return cv2.addWeighted(grey, rng.normal(1, 0.04), noise, sigma, 0, dtype=cv2.CV_8U)
