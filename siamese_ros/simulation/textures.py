"""Procedural BGR textures. Sizes are in metres."""

import string

import cv2
import numpy as np
from numpy.random import Generator

_OUTDOOR_TEXELS_PER_M = 32
_INDOOR_TEXELS_PER_M = 96


def _sample_colour(rng: Generator, low: float = 20, high: float = 235) -> list[float]:
    return np.clip(rng.uniform(low, high) + rng.normal(0, 22, 3), 0, 255).tolist()


def _make_solid_image(colour: list[float], width: float, height: float) -> np.ndarray:
    return np.full((max(round(height), 8), max(round(width), 8), 3), colour, np.uint8)


def _fill_rectangle(
    image: np.ndarray, x: float, y: float, w: float, h: float, colour: list[float]
) -> None:
    cv2.rectangle(image, (round(x), round(y)), (round(x + w), round(y + h)), colour, cv2.FILLED)


def _paste_patch(image: np.ndarray, patch: np.ndarray, x: float, y: float) -> None:
    target = image[round(y) :, round(x) :][: patch.shape[0], : patch.shape[1]]
    target[:] = patch[: target.shape[0], : target.shape[1]]


def generate_smooth_noise(rng: Generator, shape: tuple[int, ...], cell_px: float) -> np.ndarray:
    """Return value noise (H, W) of about unit variance, with a correlation length of `cell_px`."""
    cells = rng.standard_normal([int(side / cell_px) + 2 for side in shape[:2]], np.float32)
    return cv2.resize(cells, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def add_surface_noise(rng: Generator, image: np.ndarray, strength: float) -> np.ndarray:
    """Add multi-scale intensity noise to `image`, with an amplitude of `strength` per scale."""
    grain = strength * sum(generate_smooth_noise(rng, image.shape, cell) for cell in (3, 8, 24, 70))
    return np.clip(image + np.dstack([grain]), 0, 255).astype(np.uint8)


def generate_poster(rng: Generator, width_px: float, height_px: float) -> np.ndarray:
    """Return random polygons and text on a coloured background."""
    image = _make_solid_image(_sample_colour(rng, 60), width_px, height_px)
    height, width = image.shape[:2]
    for _ in range(rng.integers(2, 6)):
        vertices = rng.uniform(0, (width, height), (rng.integers(3, 6), 2)).astype(np.int32)
        cv2.fillPoly(image, [vertices], _sample_colour(rng), cv2.LINE_AA)
    scale = min(width, height) / rng.uniform(50, 90)
    for y in rng.uniform(0.3, 0.95, 2):
        word = "".join(rng.choice(list(string.ascii_uppercase), 6))
        text_colour = [255.0 * rng.integers(2)] * 3
        cv2.putText(
            image, word, (width // 12, int(y * height)), 0, scale, text_colour, 1 + int(scale)
        )
    return image


def generate_facade(rng: Generator, width_m: float, height_m: float) -> np.ndarray:
    """Return a building facade with rows of windows, a door and shop signs."""
    m = _OUTDOOR_TEXELS_PER_M  # texels per metre
    image = _make_solid_image(_sample_colour(rng, 80, 220), width_m * m, height_m * m)
    window_pitch, storey_height = rng.uniform(1.6, 3.2) * m, rng.uniform(2.4, 3.4) * m
    w, h, frame_colour = (
        window_pitch * rng.uniform(0.3, 0.75),
        storey_height * rng.uniform(0.3, 0.65),
        _sample_colour(rng),
    )
    for y in np.arange(0.6 * m, image.shape[0] - h, storey_height):
        if rng.random() < 0.4:
            _fill_rectangle(image, 0, y - 0.4 * m, image.shape[1], 0.15 * m, frame_colour)
        for x in np.arange(0.5 * m, image.shape[1] - w, window_pitch):
            if rng.random() < 0.85:
                _fill_rectangle(image, x - 3, y - 3, w + 6, h + 6, frame_colour)
                _fill_rectangle(image, x, y, w, h, _sample_colour(rng, 15, 90))
                _fill_rectangle(
                    image, x, y, w * rng.random(), h * rng.random(), _sample_colour(rng)
                )
    door_x = rng.uniform(0, image.shape[1])
    _fill_rectangle(
        image, door_x, image.shape[0] - 2.2 * m, 1.2 * m, 2.2 * m, _sample_colour(rng, 20, 120)
    )
    for _ in range(rng.integers(1, 4)):
        sign = generate_poster(rng, rng.uniform(1, 3.5) * m, rng.uniform(0.7, 2) * m)
        x, y = rng.uniform(0, 0.7) * image.shape[1], rng.uniform(0.3, 0.8) * len(image)
        _paste_patch(image, sign, x, y)
    return add_surface_noise(rng, image, rng.uniform(3, 9))


def generate_paving(rng: Generator, side_m: float) -> np.ndarray:
    """Return a square of patched asphalt."""
    side = side_m * _OUTDOOR_TEXELS_PER_M
    image = _make_solid_image([105.0] * 3, side, side)
    for _ in range(6):
        x, y, w, h = rng.uniform(0, (side, side, side / 6, side / 6))
        _fill_rectangle(image, x, y, w, h, [rng.uniform(70, 150)] * 3)
    return add_surface_noise(rng, image, 6)


def generate_corridor_wall(
    layout_rng: Generator, detail_rng: Generator, width_m: float, height_m: float
) -> np.ndarray:
    """Return a wall: paint, door and board from `layout_rng`; notices, noise from `detail_rng`."""
    m = _INDOOR_TEXELS_PER_M  # texels per metre
    image = _make_solid_image(_sample_colour(layout_rng, 170, 205), width_m * m, height_m * m)
    height, width = image.shape[:2]
    _fill_rectangle(image, 0, height - 0.12 * m, width, 0.12 * m, [60.0] * 3)
    door_x = layout_rng.uniform(0.1 * m, max(width - 1.1 * m, 0.2 * m))
    _fill_rectangle(
        image,
        door_x - 6,
        height - 2.1 * m - 6,
        0.9 * m + 12,
        2.2 * m,
        _sample_colour(layout_rng, 20, 70),
    )
    _fill_rectangle(
        image, door_x, height - 2.1 * m, 0.9 * m, 2.1 * m, _sample_colour(layout_rng, 40, 150)
    )
    _fill_rectangle(image, door_x + 8, height - 1.05 * m, 0.14 * m, 0.04 * m, [230.0] * 3)
    board_x = (door_x + layout_rng.uniform(1.2, 1.8) * m) % width
    _fill_rectangle(
        image,
        board_x,
        0.8 * m,
        layout_rng.uniform(0.5, 1.2) * m,
        0.7 * m,
        _sample_colour(layout_rng, 70, 160),
    )
    for _ in range(detail_rng.integers(1, 4)):
        notice = generate_poster(
            detail_rng, detail_rng.uniform(0.2, 0.45) * m, detail_rng.uniform(0.25, 0.5) * m
        )
        _paste_patch(
            image, notice, detail_rng.uniform(0, 0.9 * width), detail_rng.uniform(0.7, 1.4) * m
        )
    return add_surface_noise(detail_rng, image, 2)


def generate_corridor_tiles(
    layout_rng: Generator, detail_rng: Generator, width_m: float, length_m: float
) -> np.ndarray:
    """Return a floor or ceiling: tiles and a lamp from `layout_rng`; noise from `detail_rng`."""
    m = _INDOOR_TEXELS_PER_M // 2  # texels per metre
    image = _make_solid_image([150.0] * 3, width_m * m, length_m * m)
    image[:: m // 2] = image[:, :: m // 2] = 125
    _fill_rectangle(
        image, (width_m / 2 - 0.3) * m, layout_rng.uniform(0.2, 1.5) * m, 0.6 * m, m, [235.0] * 3
    )
    return add_surface_noise(detail_rng, image, 2.5)
