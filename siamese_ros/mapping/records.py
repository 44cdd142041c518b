"""Serialisation of keyframes to and from rows of the map's tables."""

import json
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from siamese_ros.geometry.camera import Camera
from siamese_ros.mapping.features import GRID_SIZE, DeepFeatures
from siamese_ros.mapping.keyframe import Keyframe
from siamese_ros.mapping.landmarks import Keypoints
from siamese_ros.mapping.schema import append_checksum

_PATCH_SCALE = 255  # The int8 quantisation scale. Components of a unit patch rarely exceed 0.5.
_MAX_JPEG_BYTES = 35_000


@dataclass(frozen=True, eq=False)
class KeyframeRecord:
    """The data that the map stores for one keyframe. `depth_mm` has the working image's size."""

    keyframe: Keyframe
    features: DeepFeatures
    depth_mm: np.ndarray | None
    keypoints: Keypoints

    def make_keyframe_row(self) -> tuple:
        """Serialise the record as a row of `keyframes`."""
        *metadata, camera = vars(self.keyframe).values()
        png = None if self.depth_mm is None else cv2.imencode(".png", self.depth_mm)[1].tobytes()
        camera_json = json.dumps(vars(camera) if camera else None)
        return append_checksum(*metadata, camera_json, encode_jpeg(self.features.grey), png)


def make_encoding_row(keyframe_id: int, features: DeepFeatures) -> tuple:
    """Serialise `features` as a row of `encodings`, with patches quantised to int8."""
    patches = features.patches
    quantised = cv2.addWeighted(patches, _PATCH_SCALE, patches, 0, 0, dtype=cv2.CV_8S)
    descriptor = features.descriptor.astype("<f4")
    return append_checksum(keyframe_id, descriptor.tobytes(), quantised.tobytes())


def encode_jpeg(grey: np.ndarray) -> bytes:
    """Compress `grey`, lowering the quality to as little as 20 to fit `_MAX_JPEG_BYTES`."""
    for quality in (80, 60, 40, 20):
        jpeg = cv2.imencode(".jpg", grey, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
        if len(jpeg) <= _MAX_JPEG_BYTES:
            break
    return jpeg.tobytes()


def decode_keyframe(keyframe_row: tuple) -> Keyframe:
    """Deserialise the metadata in a row of `keyframes`."""
    keyframe_id, session_id, frame_index, stamp_ns, frame_id, sequence_index = keyframe_row[:6]
    return Keyframe(
        id=keyframe_id,
        run=session_id,
        frame=frame_index,
        stamp_ns=stamp_ns,
        frame_id=frame_id,
        place=sequence_index,
        camera=_decode_camera(keyframe_row[6]),
    )


def get_row_sequence_index(keyframe_row: tuple) -> int:
    """Return column `place` of a row of `keyframes`."""
    return keyframe_row[5]


def get_pose_keyframe_id(pose_row: tuple) -> int:
    """Return column `keyframe` of a row of `poses`."""
    return pose_row[4]


def get_jpeg(keyframe_row: tuple) -> bytes:
    """Return column `jpeg` of a row of `keyframes`."""
    return keyframe_row[7]


def get_depth_png(keyframe_row: tuple) -> bytes | None:
    """Return column `depth_png` of a row of `keyframes`."""
    return keyframe_row[8]


@lru_cache(maxsize=8)
def _decode_camera(camera_json: str) -> Camera | None:
    fields = json.loads(camera_json)
    return fields and Camera(**{**fields, "distortion": tuple(fields["distortion"])})


def decode_descriptor(encoding_row: tuple) -> np.ndarray:
    """Return the global descriptor (D,) in a row of `encodings`."""
    return np.frombuffer(encoding_row[1], "<f4")


def decode_patches(encoding_row: tuple) -> np.ndarray:
    """Return the dequantised patch descriptors (N, D) in a row of `encodings`."""
    quantised = np.frombuffer(encoding_row[2], np.int8).reshape(GRID_SIZE[0] * GRID_SIZE[1], -1)
    patches = quantised.astype(np.float32)
    patches *= 1 / _PATCH_SCALE
    return patches


def decode_image(blob: bytes) -> np.ndarray:
    """Decode `blob`, the JPEG of a working image or the PNG of a depth image."""
    return cv2.imdecode(np.frombuffer(blob, np.uint8), cv2.IMREAD_UNCHANGED)
