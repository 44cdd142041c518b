"""Pairs of views of one scene, with ground-truth patch correspondences."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator, default_rng

from siamese_ros.arrays import resize_image
from siamese_ros.geometry.camera import Camera
from siamese_ros.mapping.features import GRID_SIZE, INPUT_SIZE
from siamese_ros.matching.similarity import compute_grid_cells
from siamese_ros.simulation import textures, worlds
from siamese_ros.simulation.sequences import SyntheticSequence
from training.matching.augment import sample_homography
from training.matching.clips import Clip

_CELL_SIZE_PX = INPUT_SIZE[0] // GRID_SIZE[0]
_PATCH_CENTRES_PX = (compute_grid_cells(*GRID_SIZE) + 0.25) * _CELL_SIZE_PX
_OCCLUDED_TARGET = -9.0  # a coordinate outside the grid


@dataclass(frozen=True, eq=False)
class ViewPair:
    """Two greyscale images, and the grid coordinates in `second` of the patches of `first`.

    `targets` has shape (N, 2). The target of a patch that is not visible lies outside the grid.
    """

    first: np.ndarray
    second: np.ndarray
    targets: np.ndarray


def _convert_pixels_to_cells(pixels: np.ndarray) -> np.ndarray:
    return (pixels / _CELL_SIZE_PX - 0.25).astype(np.float32)


def sample_warped_pair(photo: np.ndarray, rng: Generator, magnitude: float = 1) -> ViewPair:
    """Return two homography warps of `photo`: equal at `magnitude` 0, and independent at 1."""
    warps = [sample_homography(rng, photo.shape, INPUT_SIZE) for _ in range(2)]
    warps[1] = magnitude * warps[1] + (1 - magnitude) * warps[0]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    first, second = (
        cv2.warpPerspective(photo, warp, INPUT_SIZE, flags=flags, borderMode=cv2.BORDER_REFLECT)
        for warp in warps
    )
    second_from_first = np.linalg.inv(warps[1]) @ warps[0]
    pixels = cv2.perspectiveTransform(_PATCH_CENTRES_PX[None], second_from_first)[0]
    return ViewPair(first, second, _convert_pixels_to_cells(pixels))


class RenderedClip(Clip):
    """Two laps of a world that is generated from `seed`, which provide pairs with parallax."""

    def __init__(self, seed: int, photos: Sequence[np.ndarray], frames_per_lap: int) -> None:
        rng = default_rng(seed)

        def sample_facade(rng: Generator, width_m: float, height_m: float) -> np.ndarray:
            if rng.random() < 0.25:
                return textures.generate_facade(rng, width_m, height_m)
            return cv2.cvtColor(photos[int(rng.integers(len(photos)))], cv2.COLOR_GRAY2BGR)

        if seed % 4 == 3:
            ring, step_m, offset_m = worlds.RectangularCircuit(15, 12, 2.5), 0.3, 0.5
            panels = worlds.build_aliased_corridors(ring, seed)
        else:
            ring, step_m, offset_m = (
                worlds.RectangularCircuit(60, 40, 14),
                rng.uniform(0.6, 1.1),
                2.0,
            )
            panels = worlds.build_town(ring, seed, sample_facade, kerb_m=rng.uniform(6, 11))
        width, height = INPUT_SIZE
        fx = rng.uniform(130, 220)
        self._camera = Camera(width, height, fx, fx * rng.uniform(1, 1.8), width / 2, height / 2)
        lap_poses = [
            ring.generate_trajectory(2, step_m, offset_m, seed + 999 * lap)[:frames_per_lap]
            for lap in (0, 1)
        ]
        for pose in lap_poses[1]:  # a revisit often starts at a junction, with a yaw offset
            pose[:3, :3] = pose[:3, :3] @ cv2.Rodrigues(worlds.DOWN * rng.normal(0, 0.3))[0]
        self._poses = np.concatenate(lap_poses)
        frames = list(SyntheticSequence(panels, self._poses, self._camera))
        depths_m = [np.nan_to_num(frame.depth_m, nan=1e3) for frame in frames]
        self._depths_m = np.array(depths_m, np.float16)
        self._lap_length = len(lap_poses[0])
        self._images = np.array([cv2.cvtColor(frame.image, cv2.COLOR_BGR2GRAY) for frame in frames])
        stamps_ns = np.array([frame.stamp_ns for frame in frames])
        super().__init__(self._images[: self._lap_length], stamps_ns[: self._lap_length])

    def sample_parallax_pair(self, rng: Generator) -> ViewPair:
        """Return frame `a` of the first lap, and a nearby frame `b` of the second lap."""
        a = int(rng.integers(self._lap_length))
        b = self._lap_length + int(np.clip(a + rng.integers(-3, 4), 0, self._lap_length - 1))
        x, y = _PATCH_CENTRES_PX.astype(int).T
        rays = np.column_stack([self._camera.normalise_pixels(_PATCH_CENTRES_PX), np.ones(len(x))])
        b_from_a = np.linalg.inv(self._poses[b]) @ self._poses[a]
        points = (rays * self._depths_m[a, y, x][:, None]) @ b_from_a[:3, :3].T + b_from_a[:3, 3]
        pixels = (points @ self._camera.matrix.T)[:, :2] / points[:, 2:].clip(min=1e-3)
        x, y = np.clip(pixels, 0, np.subtract(INPUT_SIZE, 1)).astype(int).T
        targets = _convert_pixels_to_cells(pixels)
        targets[self._depths_m[b, y, x] < 0.8 * points[:, 2]] = _OCCLUDED_TARGET
        return ViewPair(self._images[a], self._images[b], targets)


def add_occluder(image: np.ndarray, photo: np.ndarray, rng: Generator) -> np.ndarray:
    """Return a copy of `image` in which a random elliptical region is replaced from `photo`."""
    mask = np.zeros_like(image)
    centre = rng.integers((0, 50), INPUT_SIZE).tolist()
    cv2.ellipse(mask, centre, rng.integers((8, 20), (35, 60)).tolist(), 0, 0, 360, 1, cv2.FILLED)
    return cv2.copyTo(resize_image(photo, INPUT_SIZE), mask, image.copy())
