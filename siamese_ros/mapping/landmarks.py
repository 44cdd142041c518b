"""A keyframe's keypoints with their depths, and their row in the table `keypoints`."""

from dataclasses import dataclass

import cv2
import numpy as np

from siamese_ros.mapping.schema import KEYPOINTS, append_checksum

DESCRIPTOR_LENGTH = 64

_DEPTH_RADIUS_PX = 3  # covers a keypoint's displacement when it is detected again in the JPEG
_POINT_SCALE = 64  # fixed-point steps in a pixel
_QUANTISATION_STEP = 0.335  # in σ: the optimal uniform 4-bit quantiser of a normal distribution


@dataclass(frozen=True, eq=False)
class Keypoints:
    """Pixels (N, 2) of a working image of `size`, with unit descriptors (N, 64).

    A keypoint is a landmark if its entry of `depths_m` (N,) is positive. That depth is along the
    image's own optical axis, so optimising the pose graph does not change it. It is from a depth
    image or a stereo pair unless `is_triangulated`, when it has the scale of the odometry.
    """

    size: tuple[int, int]
    points: np.ndarray
    descriptors: np.ndarray
    depths_m: np.ndarray
    is_triangulated: bool = False

    def __len__(self) -> int:
        return len(self.points)


def make_keypoint_row(keyframe_id: int, keypoints: Keypoints) -> tuple:
    """Serialise `keypoints`, in 38 bytes each.

    Column `descriptors` has each component's mean and quantisation step as float16, and then the
    components in 4 bits each.
    """
    descriptors = keypoints.descriptors
    statistics = np.ones((2, DESCRIPTOR_LENGTH), "<f2")
    if len(keypoints):
        statistics[:] = descriptors.mean(axis=0), _QUANTISATION_STEP * descriptors.std(axis=0)
    mean, step = statistics.astype(np.float32)
    levels = ((descriptors - mean) / (step + 1e-9) + 8).clip(0, 15).astype(np.uint8)
    packed = levels[:, ::2] << 4 | levels[:, 1::2]
    points = np.rint(keypoints.points.clip(min=0) * _POINT_SCALE).astype("<u2")
    return append_checksum(
        keyframe_id,
        *keypoints.size,
        int(keypoints.is_triangulated),
        points.tobytes(),
        statistics.tobytes() + packed.tobytes(),
        _encode_depths(keypoints.depths_m),
    )


def set_triangulated_depths(keypoint_row: tuple, depths_m: np.ndarray) -> tuple:
    """Return `keypoint_row` with `depths_m` (N,). The descriptors are not quantised again."""
    depths = _encode_depths(depths_m)
    return KEYPOINTS.replace_columns(keypoint_row, is_triangulated=1, depths=depths)


def _encode_depths(depths_m: np.ndarray) -> bytes:
    return depths_m.clip(0, np.finfo(np.float16).max).astype("<f2").tobytes()


def decode_depths(keypoint_row: tuple) -> np.ndarray:
    """Return the depths (N,) in metres in a row of `keypoints`."""
    return np.frombuffer(keypoint_row[6], "<f2").astype(np.float32)


def is_triangulated_row(keypoint_row: tuple) -> bool:
    """Return column `is_triangulated` of a row of `keypoints`."""
    return bool(keypoint_row[3])


def has_sensor_depths(keypoint_row: tuple) -> bool:
    """Return whether a row of `keypoints` has depths from a depth image or a stereo pair."""
    return not is_triangulated_row(keypoint_row) and any(keypoint_row[6])


def render_depth_png(keypoints: Keypoints) -> bytes:
    """Return a sparse depth image in millimetres, with a disc at each landmark within 65.535 m."""
    depth_mm = np.zeros(keypoints.size[::-1], np.uint16)
    pixels, depths_mm = np.rint(keypoints.points).astype(int), np.rint(1000 * keypoints.depths_m)
    for radius_px in range(_DEPTH_RADIUS_PX, -1, -1):  # A pixel gets its nearest landmark.
        for pixel, value_mm in zip(pixels.tolist(), depths_mm.tolist(), strict=True):
            if 0 < value_mm < 2**16:
                cv2.circle(depth_mm, pixel, radius_px, value_mm, cv2.FILLED)
    return cv2.imencode(".png", depth_mm)[1].tobytes()


def decode_keypoints(keypoint_row: tuple) -> Keypoints:
    """Deserialise a row of `keypoints`."""
    _, width, height, is_triangulated, points, blob, _, _ = keypoint_row
    statistics = np.frombuffer(blob, "<f2", 2 * DESCRIPTOR_LENGTH)
    mean, step = statistics.reshape(2, -1).astype(np.float32)
    packed = np.frombuffer(blob, np.uint8)[statistics.nbytes :]
    levels = np.column_stack([packed >> 4, packed & 15]).reshape(-1, DESCRIPTOR_LENGTH)
    descriptors = (levels.astype(np.float32) - 7.5) * step + mean
    descriptors /= np.sqrt(np.einsum("ij,ij->i", descriptors, descriptors))[:, None]
    return Keypoints(
        size=(width, height),
        points=np.frombuffer(points, "<u2").reshape(-1, 2).astype(np.float32) / _POINT_SCALE,
        descriptors=descriptors,
        depths_m=decode_depths(keypoint_row),
        is_triangulated=bool(is_triangulated),
    )
