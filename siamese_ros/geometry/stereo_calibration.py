"""The calibration of two cameras on one rig."""

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.geometry.camera import Camera

Vector = tuple[float, float, float]


@dataclass(frozen=True)
class RigCalibration:
    """Two cameras, and the transform from the near camera's optical frame to the far camera's.

    `rotation` is a rotation vector. `translation` is zero if unknown, and in metres for stereo.
    """

    near: Camera
    far: Camera
    rotation: Vector = (0, 0, 0)
    translation: Vector = (0, 0, 0)

    def __post_init__(self) -> None:
        for name in ("rotation", "translation"):
            vector = np.ravel(getattr(self, name)).astype(float)
            if len(vector) != 3 or not np.isfinite(vector).all():
                raise InputError(f"the rig's {name} is {vector}; expected three finite values")
            object.__setattr__(self, name, tuple(vector.tolist()))

    @classmethod
    def from_infos(
        cls, near: Any, far: Any, rectified: tuple[bool, bool] = (False, False)
    ) -> "RigCalibration":
        """Convert two `CameraInfo` of raw or `rectified` images. R and P give the extrinsics."""
        is_near_rectified, is_far_rectified = rectified
        near_rotation, near_offset = _read_rectification(near, is_near_rectified)
        far_rotation, far_offset = _read_rectification(far, is_far_rectified)
        return cls(
            near=Camera.from_info(near, is_near_rectified),
            far=Camera.from_info(far, is_far_rectified),
            rotation=cv2.Rodrigues(far_rotation.T @ near_rotation)[0],
            translation=tuple(far_rotation.T @ (far_offset - near_offset)),
        )

    def get_if_compatible(self, near: np.ndarray, far: np.ndarray) -> "RigCalibration | None":
        """Return this calibration if it is valid for both images, or else warn and return None."""
        is_compatible = self.near.get_if_compatible(near) and self.far.get_if_compatible(far)
        return self if is_compatible else None

    def scale_intrinsics(
        self, near_size: tuple[int, int], far_size: tuple[int, int]
    ) -> "RigCalibration":
        """Return the calibration for these (width, height), of the calibrated aspect ratios."""
        self.near.check_compatibility(*near_size)
        self.far.check_compatibility(*far_size)
        near, far = self.near.scale_intrinsics(*near_size), self.far.scale_intrinsics(*far_size)
        return replace(self, near=near, far=far)

    def project_to_far(self, near_pixels: np.ndarray) -> np.ndarray:
        """Return the far camera's pixels for points at infinity seen at `near_pixels` (N, 2)."""
        far_from_near = cv2.Rodrigues(np.array(self.rotation))[0]
        return project_points(self.far, unproject_pixels(self.near, near_pixels) @ far_from_near.T)

    @property
    def far_position_m(self) -> np.ndarray:
        """The position (3,) of the far camera, in the near camera's frame."""
        return -cv2.Rodrigues(np.array(self.rotation))[0].T @ self.translation

    @property
    def baseline(self) -> np.ndarray | None:
        """The unit vector to the far camera, in the near camera's frame."""
        position = self.far_position_m
        return position / np.linalg.norm(position) if position.any() else None


def _read_rectification(info: Any, is_rectified: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return a camera's rotation into the rectified stereo frame, and its offset in that frame."""
    names = "rp" if hasattr(info, "k") else "RP"
    r, p = (np.array(getattr(info, name), float) for name in names)
    rotation = r.reshape(3, 3) if r.any() and not is_rectified else np.eye(3)
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01):
        raise InputError(f"the calibration's R is {r.tolist()}; expected a rotation matrix")
    return rotation, np.array([p[3] / p[0], p[7] / p[5], 0]) if p[0] and p[5] else np.zeros(3)


def unproject_pixels(camera: Camera, pixels: np.ndarray) -> np.ndarray:
    """Convert `pixels` (N, 2) to points (N, 3) on the plane z = 1."""
    return np.column_stack([camera.normalise_pixels(pixels), np.ones(len(pixels))])


def project_points(camera: Camera, points: np.ndarray) -> np.ndarray:
    """Project `points` (N, 3) in front of `camera` to pixels (N, 2)."""
    normalised = points / points[:, 2:].clip(min=1e-3)
    if not camera.distortion:
        return normalised[:, :2] * (camera.fx, camera.fy) + (camera.cx, camera.cy)
    model = cv2.fisheye if camera.distortion_model == "equidistant" else cv2
    zero, intrinsics = np.zeros(3), (camera.matrix, np.array(camera.distortion))
    return model.projectPoints(normalised[:, None], zero, zero, *intrinsics)[0][:, 0]
