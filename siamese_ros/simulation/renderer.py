"""Rasterises textured rectangles through a pinhole camera, with a depth buffer.

The world axes are those of a level optical frame: x right, y down, z forward, in metres.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from siamese_ros.geometry.camera import Camera

_NEAR_PLANE_M = 0.1
_SUPERSAMPLING = 2
_SKY_BGR = (235, 215, 195)


@dataclass(frozen=True, eq=False)
class Panel:
    """A rectangle with a top-left `corner` (3,), two edge vectors (3,) and a BGR `texture`."""

    corner: np.ndarray
    width_vector: np.ndarray
    height_vector: np.ndarray
    texture: np.ndarray

    @cached_property
    def corners(self) -> np.ndarray:
        """The vertices (4, 3), in perimeter order."""
        return self.corner + np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) @ [
            self.width_vector,
            self.height_vector,
        ]

    @cached_property
    def pyramid(self) -> list[np.ndarray]:
        """The mipmap levels of `texture`, which prevent aliasing on distant panels."""
        levels = [self.texture]
        while min(levels[-1].shape[:2]) >= 8:
            downsampled = cv2.resize(levels[-1], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            levels.append(downsampled)
        return levels


def render_panels(
    panels: Sequence[Panel], camera: Camera, world_from_camera: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the BGR image and the z depth in metres (NaN for sky), ignoring lens distortion."""
    supersampled = camera.scale_intrinsics(
        camera.width * _SUPERSAMPLING, camera.height * _SUPERSAMPLING
    )
    image = np.empty((supersampled.height, supersampled.width, 3), np.uint8)
    image[:] = np.tile(np.array(_SKY_BGR, np.uint8), (supersampled.width, 1))
    inverse_depth = np.zeros(image.shape[:2], np.float32)

    # Homogeneous pixels (panels, 4, 3), and their signed distances to the frustum planes.
    rotation, position = world_from_camera[:3, :3], world_from_camera[:3, 3]
    corners = (
        (np.array([panel.corners for panel in panels]) - position)
        @ rotation
        @ supersampled.matrix.T
    )
    right, bottom = supersampled.width - 1, supersampled.height - 1
    frustum = np.array([[0, 0, 1], [1, 0, 0], [0, 1, 0], [-1, 0, right], [0, -1, bottom]])
    margins = np.array([_NEAR_PLANE_M, 0, 0, 0, 0])
    in_view = (corners @ frustum.T > margins).any(axis=1).all(axis=1)
    for index in sorted(np.flatnonzero(in_view).tolist(), key=lambda i: corners[i, :, 2].mean()):
        polygon = corners[index]
        for plane, margin in zip(frustum, margins, strict=True):
            polygon = _clip_polygon(polygon, polygon @ plane - margin)
        if len(polygon) >= 3:
            _rasterise_panel(
                panels[index], corners[index], polygon, supersampled.fx, image, inverse_depth
            )

    size = (camera.width, camera.height)
    block_shape = (camera.height, _SUPERSAMPLING, camera.width, _SUPERSAMPLING)
    sky_mask = inverse_depth.reshape(block_shape)[:, 0, :, 0] == 0
    inverse_depth = cv2.resize(inverse_depth, size, interpolation=cv2.INTER_AREA)
    inverse_depth[sky_mask] = np.nan
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA), 1 / inverse_depth


def _clip_polygon(polygon: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return the part of the convex `polygon` (N, 3) with positive `distances` (N,) to a plane."""
    if (distances >= 0).all():
        return polygon
    vertices = []
    for i in range(len(polygon)):
        if (distances[i - 1] > 0) != (distances[i] > 0):
            fraction = distances[i - 1] / (distances[i - 1] - distances[i])
            vertices.append(polygon[i - 1] + fraction * (polygon[i] - polygon[i - 1]))
        if distances[i] > 0:
            vertices.append(polygon[i])
    return np.array(vertices).reshape(-1, 3)


def _rasterise_panel(
    panel: Panel,
    corners: np.ndarray,
    polygon: np.ndarray,
    focal_px: float,
    image: np.ndarray,
    inverse_depth: np.ndarray,
) -> None:
    pixels = polygon[:, :2] / polygon[:, 2:]
    left, top = np.maximum(np.floor(pixels.min(axis=0)), 0).astype(int)
    right, bottom = np.minimum(np.ceil(pixels.max(axis=0)) + 1, image.shape[1::-1]).astype(int)
    box, size = np.s_[top:bottom, left:right], (right - left, bottom - top)
    origin = corners[0]
    pixel_from_panel = np.column_stack([corners[1] - origin, corners[3] - origin, origin])
    if abs(np.linalg.det(pixel_from_panel)) < 1e-3:  # the panel is edge-on
        return
    panel_from_box = np.linalg.inv(pixel_from_panel) @ [[1, 0, left], [0, 1, top], [0, 0, 1]]

    a, b, c = panel_from_box[2].astype(np.float32)
    x, y = (np.arange(side, dtype=np.float32) for side in size)
    panel_inverse_depth = np.add.outer(b * y + c, a * x)
    visible = np.zeros(panel_inverse_depth.shape, np.uint8)
    cv2.fillConvexPoly(visible, np.round((pixels - (left, top)) * 16).astype(np.int32), 1, shift=4)
    visible &= panel_inverse_depth > inverse_depth[box]
    if not visible.any():
        return

    texels_per_m = panel.texture.shape[1] / np.linalg.norm(panel.width_vector)
    level = np.log2(max(1.5 * texels_per_m * polygon[:, 2].mean() / focal_px, 1))
    texture = panel.pyramid[min(int(level), len(panel.pyramid) - 1)]
    height, width = texture.shape[:2]
    texel_from_panel = np.array([[width, 0, -0.5], [0, height, -0.5], [0, 0, 1]])
    colours = cv2.warpPerspective(
        texture,
        texel_from_panel @ panel_from_box,
        size,
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    cv2.copyTo(colours, visible, image[box])
    cv2.copyTo(panel_inverse_depth, visible, inverse_depth[box])
