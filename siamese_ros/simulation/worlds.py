"""Synthetic scenes (streets, corridors and a room), and camera trajectories through them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator, default_rng

from siamese_ros.simulation import textures
from siamese_ros.simulation.renderer import Panel

DOWN = np.array([0.0, 1.0, 0.0])
CAMERA_HEIGHT_M = 1.5
_DEFAULT_KERB_M = 6

FacadeGenerator = Callable[[Generator, float, float], np.ndarray]


@dataclass(frozen=True)
class RectangularCircuit:
    """A rectangular ground path that starts along z from the origin and turns right."""

    length_m: float
    width_m: float
    corner_radius_m: float

    def iterate_sides(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, float]]:
        """Yield the start point, forward and right unit vectors, and length of every side."""
        start, forward = DOWN * CAMERA_HEIGHT_M, np.array([0.0, 0.0, 1.0])
        for length in (self.length_m, self.width_m) * 2:
            right = np.cross(DOWN, forward)
            yield start, forward, right, length
            start, forward = start + length * forward, right

    def generate_trajectory(
        self, lap_count: float, step_m: float, lateral_amplitude_m: float, seed: int = 0
    ) -> np.ndarray:
        """Return `world_from_camera` poses (N, 4, 4), with a lateral offset that varies by lap."""
        corners = np.array([start for start, *_ in self.iterate_sides()]) - DOWN * CAMERA_HEIGHT_M
        corner_distances = np.cumsum([0, self.length_m, self.width_m, self.length_m])
        perimeter = 2 * (self.length_m + self.width_m)
        radius_m = self.corner_radius_m
        arc_lengths = np.arange(0, lap_count * perimeter, step_m) + radius_m

        def smooth_positions(distances: np.ndarray) -> np.ndarray:
            window = distances[:, None] + np.linspace(-radius_m, radius_m, 201)
            axes = [np.interp(window, corner_distances, x, period=perimeter) for x in corners.T]
            return np.stack(axes, axis=-1).mean(axis=1)

        phases = default_rng(seed).uniform(0, 2 * np.pi, 4)
        angles = 2 * np.pi * arc_lengths[:, None] / perimeter * (3.5, 11.3, 17.7, 7.5) + phases
        poses = np.tile(np.eye(4), (len(arc_lengths), 1, 1))
        centres = smooth_positions(arc_lengths)
        headings = smooth_positions(arc_lengths + 0.5) - smooth_positions(arc_lengths - 0.5)
        for pose, centre, heading, sines in zip(
            poses, centres, headings, np.sin(angles), strict=True
        ):
            yaw_rotation = cv2.Rodrigues(DOWN * np.arctan2(heading[0], heading[2]))[0]
            perturbation = cv2.Rodrigues(np.radians([0.6, 1.5, 0.5] * sines[[2, 3, 1]]))[0]
            pose[:3, :3] = yaw_rotation @ perturbation
            pose[:3, 3] = centre + yaw_rotation[:, 0] * lateral_amplitude_m * sines[0]
        return poses


def _make_wall(
    origin: np.ndarray, width_vector: np.ndarray, height_m: float, texture: np.ndarray
) -> Panel:
    """Return a vertical panel whose lower edge is `width_vector` from `origin`."""
    return Panel(origin - DOWN * height_m, width_vector, DOWN * height_m, texture)


def build_town(
    circuit: RectangularCircuit,
    seed: int,
    facade_generator: FacadeGenerator = textures.generate_facade,
    kerb_m: float = _DEFAULT_KERB_M,
) -> list[Panel]:
    """Return buildings of random size on both sides of `circuit`, with billboards in front."""
    rng = default_rng(seed)
    tile_m, margin_m = 10, kerb_m + 5
    tiles = [textures.generate_paving(rng, tile_m) for _ in range(12)]
    panels = [
        Panel(
            np.array([x, CAMERA_HEIGHT_M, z]),
            np.array([tile_m, 0.0, 0.0]),
            np.array([0.0, 0.0, tile_m]),
            np.rot90(tiles[rng.integers(len(tiles))], int(rng.integers(4))).copy(),
        )
        for x in np.arange(-margin_m, circuit.width_m + margin_m, tile_m)
        for z in np.arange(-margin_m, circuit.length_m + margin_m, tile_m)
    ]
    for start, forward, right, length in circuit.iterate_sides():
        for side in (-1, 1):
            distance, end = side * (kerb_m + 2), length - side * (kerb_m + 2)
            while distance < end - 1:
                width, height = min(rng.uniform(5, 11), end - distance), rng.uniform(4, 12)
                origin = start + distance * forward + side * (kerb_m + rng.uniform(0, 2)) * right
                front_texture = facade_generator(rng, width, height)
                side_texture = facade_generator(rng, 4, height)
                panels.append(_make_wall(origin, width * forward, height, front_texture))
                panels.append(_make_wall(origin, side * 4 * right, height, side_texture))
                is_straight = circuit.corner_radius_m < distance < length - circuit.corner_radius_m
                if is_straight and rng.random() < 0.7:
                    origin = start + distance * forward + side * (kerb_m - 2.5) * right
                    board = textures.generate_poster(rng, 96, 96)
                    panels.append(
                        _make_wall(origin, side * 1.5 * right, rng.uniform(1, 2.5), board)
                    )
                distance += width
    return panels


def build_aliased_corridors(
    circuit: RectangularCircuit, seed: int, exact: bool = False
) -> list[Panel]:
    """Return four corridors. The first and third differ in details only, or not if `exact`."""
    detail_rng, half_width_m, height_m = default_rng(seed), 1.3, 2.7
    panels = []
    for layout_id, (start, forward, right, length) in zip(
        (0, 1, 0, 2), circuit.iterate_sides(), strict=True
    ):
        layout_rng = default_rng([seed, layout_id + 1])
        detail_rng = default_rng([seed, layout_id + 1, 1]) if exact else detail_rng
        segment_count = round(length / 3)
        for side in (-1, 1):
            width = (length - 2 * side * half_width_m) / segment_count
            for segment in range(segment_count):
                distance = side * half_width_m + segment * width
                origin = start + distance * forward + side * half_width_m * right
                wall = textures.generate_corridor_wall(layout_rng, detail_rng, width, height_m)
                panels.append(_make_wall(origin, width * forward, height_m, wall))
        width_m, segment_m = 2 * half_width_m, length / segment_count
        for segment in range(segment_count):
            distance = segment * length / segment_count - half_width_m
            corner = start + distance * forward - half_width_m * right
            for origin in (corner, corner - DOWN * height_m):
                tiles = textures.generate_corridor_tiles(layout_rng, detail_rng, width_m, segment_m)
                panels.append(Panel(origin, width_m * right, segment_m * forward, tiles))
    return panels


def build_repeated_posters(circuit: RectangularCircuit, seed: int) -> list[Panel]:
    """Return two copies of one large poster for every side of `circuit`, facing the camera."""
    texture = textures.generate_poster(default_rng(seed), 320, 280)
    lateral_m = _DEFAULT_KERB_M + 0.5
    return [
        _make_wall(start + fraction * length * forward - lateral_m * right, 4.5 * right, 4, texture)
        for start, forward, right, length in circuit.iterate_sides()
        for fraction in (0.45, 0.8)
    ]


def build_identical_lorries(circuit: RectangularCircuit, seed: int) -> list[Panel]:
    """Return identical lorries with trailers, near the path on two sides of `circuit`."""
    rng, panels = default_rng([seed, 1]), []
    part_textures = [textures.generate_facade(rng, 7, 5) for _ in range(4)]
    for start, forward, right, length in list(circuit.iterate_sides())[::2]:
        offsets_m = (0.55 * length, 1.6), (0.55 * length + 5, 1.2)
        for part, (distance, lateral_m) in enumerate(offsets_m):
            origin = start + distance * forward + lateral_m * right
            panels.append(_make_wall(origin, 2.6 * right, 3.8, part_textures[2 * part]))
            panels.append(_make_wall(origin, 5 * forward, 3.8, part_textures[2 * part + 1]))
    return panels


def build_room(seed: int) -> list[Panel]:
    """Return a room of 8 × 8 m centred on the origin, with cupboards along its walls."""
    rng, half_width_m, height_m = default_rng(seed), 4.0, 3.0
    corner = np.array([-half_width_m, CAMERA_HEIGHT_M, -half_width_m])
    floor = textures.generate_paving(rng, 16)
    x, _, z = 2 * half_width_m * np.eye(3)
    panels = [Panel(corner, x, z, floor), Panel(corner - DOWN * height_m, x, z, floor // 4 + 170)]
    outline = RectangularCircuit(2 * half_width_m, 2 * half_width_m, 0)
    for start, forward, right, length in outline.iterate_sides():
        for distance in (0, length / 2):
            origin = start - (half_width_m, 0, half_width_m) + distance * forward
            wall = textures.generate_corridor_wall(rng, rng, length / 2, height_m)
            panels.append(_make_wall(origin, length / 2 * forward, height_m, wall))
            cupboard_corner = origin + rng.uniform(0.8, 2) * forward
            depth_vector = rng.uniform(0.6, 1.2) * right
            front_vector = rng.uniform(0.8, 1.5) * forward
            cupboard_height_m = rng.uniform(1.5, 2.2)
            for edge, width_vector in (
                (cupboard_corner, depth_vector),
                (cupboard_corner + depth_vector, front_vector),
                (cupboard_corner + front_vector, depth_vector),
            ):
                poster_texture = textures.generate_poster(rng, 128, 192)
                texture = textures.add_surface_noise(rng, poster_texture, 6)
                panels.append(_make_wall(edge, width_vector, cupboard_height_m, texture))
    return panels


def generate_handheld_trajectory(frame_count: int, seed: int, speed: float = 1) -> np.ndarray:
    """Return poses (N, 4, 4) of a hand-held camera that crosses the room while panning.

    At a `speed` of 1, it rotates by about 7° per frame.
    """
    phases, time = default_rng(seed).uniform(0, 2 * np.pi, 4), speed * np.arange(frame_count)
    x, z, yaw_oscillation, pitch_oscillation = np.sin(time[:, None] / (9, 13, 7, 5) + phases).T
    poses = np.tile(np.eye(4), (frame_count, 1, 1))
    poses[:, 0, 3], poses[:, 2, 3] = 1.3 * x, 1.3 * z
    yaws, pitches = time / 8 + 0.6 * yaw_oscillation, 0.1 * pitch_oscillation - 0.1
    for pose, yaw, pitch in zip(poses, yaws, pitches, strict=True):
        pose[:3, :3] = cv2.Rodrigues(DOWN * yaw)[0] @ cv2.Rodrigues(np.array([pitch, 0, 0]))[0]
    return poses
