"""Rendered images with object masks, which supplement or replace the training photos."""

import cv2
import numpy as np
from numpy.random import Generator, default_rng

from siamese_ros.arrays import convert_to_grey
from siamese_ros.simulation import textures
from training.fusion.objects import MaskedPhoto

_SIDE_PX = 320


def render_masked_photos(count: int, seed: int) -> list[MaskedPhoto]:
    """Return `count` greyscale images of dead-leaves patterns, posters and facades, with masks."""
    rng = default_rng([seed, count])
    return [MaskedPhoto(_render_image(rng), _render_mask(rng)) for _ in range(count)]


def _render_image(rng: Generator) -> np.ndarray:
    type_draw = rng.random()
    if type_draw < 0.2:
        return convert_to_grey(textures.generate_facade(rng, 10, 10))
    if type_draw < 0.4:
        image = textures.generate_poster(rng, _SIDE_PX, _SIDE_PX)
        return convert_to_grey(textures.add_surface_noise(rng, image, rng.uniform(0, 7)))
    return _render_dead_leaves(rng)


def _render_dead_leaves(rng: Generator) -> np.ndarray:
    """Render overlapping polygons at all scales, which approximate natural image statistics."""
    side_px, intensity_sigma = 2 * _SIDE_PX, rng.uniform(20, 70)
    image = np.full((side_px, side_px), rng.uniform(0, 255), np.uint8)
    polygon_count = int(10 ** rng.uniform(2, 3.3))
    for radius_px in np.sort(4 / rng.uniform(0.01, 1, polygon_count) ** 0.9)[::-1]:
        x, y = centre = rng.integers(0, side_px, 2)
        intensity = rng.normal(0.6 * image[y, x] + 50, intensity_sigma)
        vertices = centre + rng.normal(0, radius_px, (rng.integers(2, 6), 2))
        cv2.fillPoly(image, [vertices.astype(np.int32)], intensity)
    image = cv2.resize(image, (_SIDE_PX,) * 2, interpolation=cv2.INTER_AREA)
    noise = sum(
        rng.exponential(2) * textures.generate_smooth_noise(rng, image.shape, cell)
        for cell in (1, 3, 9)
    )
    shading = 1 + 0.15 * textures.generate_smooth_noise(rng, image.shape, 60)
    return np.clip((image + noise) * shading, 0, 255).astype(np.uint8)


def _render_mask(rng: Generator) -> np.ndarray:
    """Render an irregular blob or a convex polygon, and up to three thin lines."""
    shape = (_SIDE_PX,) * 2
    mask = np.zeros(shape, np.uint8)
    if rng.random() < 0.5:
        mask[
            sum(cell * textures.generate_smooth_noise(rng, shape, cell) for cell in (8, 30, 120))
            > 30
        ] = 1
    else:
        cv2.fillPoly(mask, [cv2.convexHull(rng.integers(0, _SIDE_PX, (6, 2), np.int32))], 1)
    for endpoints in rng.integers(0, _SIDE_PX, (rng.integers(4), 2, 2)).tolist():
        cv2.line(mask, *endpoints, 1, int(rng.integers(2, 14)))
    return mask
