"""A simulated stereo rig with one near-focused and one far-focused camera."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import default_rng

from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.stereo_calibration import RigCalibration
from siamese_ros.simulation import textures
from siamese_ros.simulation.defocus import apply_defocus
from siamese_ros.simulation.renderer import Panel, render_panels

CAMERA = Camera(640, 400, 520.0, 520.0, 319.5, 199.5)

# A different camera model, with a longer focal length, barrel distortion and a mounting error.
HETEROGENEOUS_CAMERA = Camera(704, 440, 610.0, 610.0, 358.0, 214.0, (-0.12, 0.03, 0, 0))

_HETEROGENEOUS_ROTATION = (0.012, -0.02, 0.015)
_HETEROGENEOUS_GAIN = (0.86, 0.9, 0.95)
_FOCUS_M = (0.6, 5.0)
_BLUR_PX_PER_DIOPTRE = 3.0


@dataclass(frozen=True, eq=False)
class RigFrame:
    """The `near` and `far` images, and the all-in-focus ground truth `sharp` for `near`."""

    near: np.ndarray
    far: np.ndarray
    sharp: np.ndarray


class Rig:
    """A rig that views textured boards at 0.5 m or more, in front of a wall and above a floor.

    If `heterogeneous`, the far camera differs in intrinsics, resolution, orientation and exposure.
    """

    def __init__(
        self, seed: int = 0, baseline_m: float = 0.05, heterogeneous: bool = False
    ) -> None:
        rng, self._seed, self._baseline_m = default_rng(seed), seed, baseline_m
        far = HETEROGENEOUS_CAMERA if heterogeneous else CAMERA
        rotation = _HETEROGENEOUS_ROTATION if heterogeneous else (0.0, 0.0, 0.0)
        self._far_rotation = cv2.Rodrigues(np.array(rotation))[0]
        self._gain = _HETEROGENEOUS_GAIN if heterogeneous else 1
        self.calibration = RigCalibration(
            CAMERA, far, rotation, -baseline_m * self._far_rotation[:, 0]
        )
        x, y, z = np.eye(3)
        wall = cv2.resize(textures.generate_facade(rng, 32, 22), (1024, 704))
        self._background = [
            Panel(np.array([-4.5, -4.9, 5.0]), 9 * x + rng.uniform(-1, 1) * z, 6 * y, wall),
            Panel(np.array([-4.5, 1.0, 0.5]), 9 * x, 6 * z, textures.generate_paving(rng, 24)),
        ]
        self._boards = []
        for depth in (0.5, *rng.uniform(0.55, 1.6, 2)):
            width, height = rng.uniform(0.2, 0.42, 2) * depth
            corner = np.array([rng.uniform(-0.55, 0.25), rng.uniform(-0.35, 0.1), 1]) * depth
            texture = textures.add_surface_noise(rng, textures.generate_poster(rng, 260, 260), 7)
            width_vector = width * x + rng.uniform(0, 0.05) * z
            self._boards.append(Panel(corner, width_vector, height * y, texture))

    def render_frame(self, frame: int = 0, lag_m: float = 0.0, noise: float = 1.0) -> RigFrame:
        """Render `frame` of a lateral oscillation, with Gaussian `noise` (σ in grey levels).

        In the far image, the boards are displaced by `lag_m`, as with unsynchronised cameras.
        """
        pose = np.eye(4)
        pose[0, 3] = 0.03 * np.sin(frame / 6)
        sharp, depth = render_panels(self._background + self._boards, CAMERA, pose)
        pose[0, 3] += self._baseline_m
        pose[:3, :3] = self._far_rotation.T
        lag = np.array([lag_m, lag_m / 2, 0])
        shifted_boards = [replace(board, corner=board.corner + lag) for board in self._boards]
        far, far_depth = _render_with_distortion(
            self._background + shifted_boards, self.calibration.far, pose
        )
        views = (sharp, depth), (far * np.array(self._gain, np.float32), far_depth)
        rng, images = default_rng([self._seed, frame]), []
        for (image, depth_m), focus_m in zip(views, _FOCUS_M, strict=True):
            dioptres = abs(np.nan_to_num(1 / depth_m) - 1 / focus_m)
            blurred = apply_defocus(image, _BLUR_PX_PER_DIOPTRE * dioptres)
            noisy = blurred + noise * rng.standard_normal(blurred.shape, np.float32)
            images.append(np.clip(noisy + 0.5, 0, 255).astype(np.uint8))
        return RigFrame(images[0], images[1], sharp)


def _render_with_distortion(
    panels: list[Panel], camera: Camera, pose: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Render as `render_panels` does, and apply the distortion of `camera`."""
    if not camera.distortion:
        return render_panels(panels, camera, pose)
    # A wider field of view fills the corners, and a higher resolution avoids resampling blur.
    width, height, focal_px = round(1.7 * camera.width), round(1.7 * camera.height), 1.5 * camera.fx
    pinhole = Camera(width, height, focal_px, focal_px, width / 2, height / 2)
    pixels = np.indices((camera.height, camera.width))[::-1].transpose(1, 2, 0)
    points = camera.normalise_pixels(pixels.reshape(-1, 2)) * focal_px + (pinhole.cx, pinhole.cy)
    source_pixels = points.reshape(pixels.shape).astype(np.float32)
    return tuple(
        cv2.remap(x, source_pixels, None, cv2.INTER_LINEAR)
        for x in render_panels(panels, pinhole, pose)
    )
