"""Synthetic sequences: the demo loop, and hard negatives for loop closure detection."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import default_rng

from siamese_ros.geometry.camera import Camera
from siamese_ros.simulation import conditions, textures, worlds
from siamese_ros.simulation.renderer import Panel, render_panels

CAMERA = Camera(480, 270, 300.0, 300.0, 239.5, 134.5)
PERIOD_NS = 100_000_000

BLOCK = worlds.RectangularCircuit(50, 42, corner_radius_m=9)
BUILDING = worlds.RectangularCircuit(30, 44, corner_radius_m=1.8)


@dataclass(frozen=True, eq=False)
class SyntheticFrame:
    """One rendered frame: a BGR image, depth in metres, and the camera pose (4, 4)."""

    image: np.ndarray
    depth_m: np.ndarray
    world_from_camera: np.ndarray
    stamp_ns: int


@dataclass(frozen=True, eq=False)
class SyntheticSequence:
    """A scene and a camera trajectory. `condition` maps an index and a frame to the final image."""

    panels: list[Panel]
    poses: np.ndarray
    camera: Camera = CAMERA
    condition: Callable[[int, SyntheticFrame], np.ndarray] = lambda _, rendered: rendered.image

    def __len__(self) -> int:
        return len(self.poses)

    def __iter__(self) -> Iterator[SyntheticFrame]:
        return map(self.render_frame, range(len(self)))

    def render_frame(self, index: int) -> SyntheticFrame:
        """Render the frame at `index`, and apply `condition`."""
        pose = self.poses[index]
        clean = SyntheticFrame(
            *render_panels(self.panels, self.camera, pose), pose, (index + 1) * PERIOD_NS
        )
        return replace(clean, image=self.condition(index, clean))


def make_yaw_transform(degrees: float) -> np.ndarray:
    """Return a camera-frame rotation (4, 4) of `degrees` to the right."""
    pose = np.eye(4)
    pose[:3, :3] = cv2.Rodrigues(np.array([0, np.radians(degrees), 0]))[0]
    return pose


def make_block_sequence(seed: int = 0) -> SyntheticSequence:
    """Return 1.22 laps of a town block, at 1 m per frame."""
    return SyntheticSequence(
        worlds.build_town(BLOCK, seed), BLOCK.generate_trajectory(1.22, 1.0, 0.6, seed)
    )


def make_corridor_sequence(seed: int = 0, exact: bool = False) -> SyntheticSequence:
    """Return a traversal of a corridor, an aliased one (identical if `exact`), and the first."""
    panels = worlds.build_aliased_corridors(BUILDING, seed, exact)
    return SyntheticSequence(panels, BUILDING.generate_trajectory(1.2, 0.6, 0.2, seed))


def make_poster_sequence(seed: int = 0) -> SyntheticSequence:
    """Return the block sequence with the same large poster at eight locations."""
    sequence = make_block_sequence(seed)
    return replace(sequence, panels=sequence.panels + worlds.build_repeated_posters(BLOCK, seed))


def _apply_to_images(
    sequence: SyntheticSequence, function: Callable[[np.ndarray], np.ndarray]
) -> SyntheticSequence:
    return replace(sequence, condition=lambda _, rendered: function(rendered.image))


def make_fisheye_border_sequence(seed: int = 0) -> SyntheticSequence:
    """Return the block sequence with a fisheye lens border."""
    return _apply_to_images(make_block_sequence(seed), conditions.add_fisheye_border)


def make_ego_vehicle_sequence(seed: int = 0) -> SyntheticSequence:
    """Return the block sequence with the ego vehicle in view."""
    return _apply_to_images(make_block_sequence(seed), conditions.add_ego_vehicle)


def make_night_sequence(seed: int = 0) -> SyntheticSequence:
    """Return the block sequence with night lighting from before the end of the first lap."""

    def apply_lighting(index: int, rendered: SyntheticFrame) -> np.ndarray:
        rng = default_rng([seed, index])
        if index < 140:
            return rendered.image
        return conditions.apply_night_lighting(rendered.image, rendered.depth_m, rng)

    return replace(make_block_sequence(seed), condition=apply_lighting)


def make_crowd_sequence(seed: int = 0) -> SyntheticSequence:
    """Return the block sequence with the same three pedestrians crossing repeatedly."""

    def add_occluders(index: int, rendered: SyntheticFrame) -> np.ndarray:
        image = rendered.image
        for person_index, speed in enumerate((0.031, -0.043, 0.057)):
            centre = (index * speed + 0.4 * person_index) % 1.4 - 0.2
            image = conditions.add_occluder(image, centre, 0.12, 0.65, seed + person_index)
        return image

    return replace(make_block_sequence(seed), condition=add_occluders)


def make_stationary_sequence(seed: int = 0) -> SyntheticSequence:
    """Return a stationary camera, mostly occluded by passing lorries."""

    def add_occluders(index: int, rendered: SyntheticFrame) -> np.ndarray:
        lorry_index, phase = divmod(index, 40)
        image = conditions.add_occluder(
            rendered.image, phase / 15 - 0.9, 0.9, 0.7, seed + lorry_index % 3
        )
        noise = default_rng([seed, index]).normal(0, 2, image.shape)
        return np.clip(image + noise, 0, 255).astype(np.uint8)

    sequence = make_block_sequence(seed)
    return replace(
        sequence, poses=np.repeat(sequence.poses[5:6], 200, axis=0), condition=add_occluders
    )


def make_room_sequence(seed: int = 0) -> SyntheticSequence:
    """Return a sequence in a room, with short revisits from different viewpoints."""
    return SyntheticSequence(
        worlds.build_room(seed), worlds.generate_handheld_trajectory(160, seed)
    )


def make_lorry_sequence(seed: int = 0) -> SyntheticSequence:
    """Return the block sequence with two identical lorries parked on opposite sides."""
    sequence = make_block_sequence(seed)
    return replace(sequence, panels=sequence.panels + worlds.build_identical_lorries(BLOCK, seed))


def make_van_sequence(seed: int = 0) -> SyntheticSequence:
    """Return the block sequence with one van covering 45% of the image at two locations."""
    texture = textures.generate_facade(default_rng(seed + 1), 9, 6)
    mask = np.ones(texture.shape[:2], np.uint8)

    def add_van(index: int, rendered: SyntheticFrame) -> np.ndarray:
        phase = index - (20 if index < 100 else 120)
        if not 0 <= phase < 12:
            return rendered.image
        centre = complex(0.35 + 0.025 * phase, 0.55)
        return conditions.overlay_object(rendered.image, texture, mask, 0.45, centre)

    return replace(make_block_sequence(seed), condition=add_van)


def make_multi_lap_sequence(seed: int = 0, count: int = 6) -> SyntheticSequence:
    """Return `count` laps of the block, with a different lateral offset on every lap."""
    return replace(
        make_block_sequence(seed), poses=BLOCK.generate_trajectory(count, 1.513, 0.6, seed)
    )


SEQUENCE_FACTORIES = {
    "block": make_block_sequence,
    "corridors": make_corridor_sequence,
    "posters": make_poster_sequence,
    "border": make_fisheye_border_sequence,
    "bonnet": make_ego_vehicle_sequence,
    "nightfall": make_night_sequence,
    "crowd": make_crowd_sequence,
    "parked": make_stationary_sequence,
    "room": make_room_sequence,
    "van": make_van_sequence,
    "lorries": make_lorry_sequence,
    "laps": make_multi_lap_sequence,
}
