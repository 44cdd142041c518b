"""A rendered flight with a downward camera over fields whose crop rows repeat."""

import cv2
import numpy as np

from siamese_ros.simulation import textures
from siamese_ros.simulation.renderer import Panel
from siamese_ros.simulation.sequences import SyntheticSequence

ALTITUDE_M = 20  # at which the image covers 32 m by 18 m
LAP_FRAME_COUNT = 90

_RADIUS_M = 60
_FIELD_SIDE_M = 20
_TEXELS_PER_M = 16
_CROP_TYPES = ((1.0, 70, 130), (1.6, 150, 90), (2.5, 110, 170))  # row pitch (m), two grey levels


def _generate_field(rng, crop_type):
    """Return a field with a track around it. Only soil and weeds distinguish those of one type."""
    pitch_m, soil_level, crop_level = _CROP_TYPES[crop_type]
    side_px = _FIELD_SIDE_M * _TEXELS_PER_M
    image = np.full((side_px, side_px, 3), soil_level, np.uint8)
    image[np.arange(side_px) / _TEXELS_PER_M % pitch_m < pitch_m / 2] = crop_level
    image = np.ascontiguousarray(np.rot90(image, crop_type))
    for x, y, radius_px, level in rng.integers((0, 0, 2, 30), (side_px, side_px, 5, 200), (25, 4)):
        cv2.circle(image, (int(x), int(y)), int(radius_px), [int(level)] * 3, cv2.FILLED)
    cv2.rectangle(image, (0, 0), (side_px - 1, side_px - 1), [200] * 3, _TEXELS_PER_M)
    return textures.add_surface_noise(rng, image, 4)


def make_farmland_sequence(seed, frame_count):
    """Return a circular flight at a constant heading. The second lap is 1.5 m outside the first."""
    rng = np.random.default_rng(seed)
    offsets_m = np.arange(-80, 80, _FIELD_SIDE_M)
    x_edge, y_edge = _FIELD_SIDE_M * np.eye(3)[:2]
    panels = [
        Panel(np.array([x, y, ALTITUDE_M]), x_edge, y_edge, _generate_field(rng, rng.integers(3)))
        for x in offsets_m
        for y in offsets_m
    ]
    laps = np.arange(frame_count) / LAP_FRAME_COUNT
    radii_m = _RADIUS_M + 1.5 * laps
    poses = np.tile(np.eye(4), (frame_count, 1, 1))
    poses[:, 0, 3] = radii_m * np.cos(2 * np.pi * laps)
    poses[:, 1, 3] = radii_m * np.sin(2 * np.pi * laps)
    return SyntheticSequence(panels, poses)
