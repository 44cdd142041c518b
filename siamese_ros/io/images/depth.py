"""Decoding of depth images, and their synchronisation with camera images."""

import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from siamese_ros.arrays import check_depth, check_size, downscale_to_grey
from siamese_ros.errors import InputError
from siamese_ros.io.images.decoding import decode_file, unpack_pixels

SYNC_TOLERANCE_NS = 10_000_000  # depth within this offset is used regardless of camera motion
MAX_OFFSET_NS = 50_000_000
_MAX_RELATIVE_FLOW = 0.01  # fraction of the longer image side
_TRACKING_SIDE_PX = 160
_CONFIG_HEADER = struct.Struct("<iff")  # compressed_depth_image_transport's ConfigHeader


def decode_depth(message: Any) -> np.ndarray:
    """Decode an `Image` or a `CompressedImage` to (H, W) depth: raw uint16, or float metres."""
    if not hasattr(message, "format"):
        samples = unpack_pixels(message)
        return samples[..., 0] if samples.shape[2] == 1 else samples
    payload = memoryview(message.data).tobytes()
    if "compressedDepth" not in message.format or payload.startswith(b"\x89PNG"):
        return decode_file(payload)
    encoded = payload[_CONFIG_HEADER.size :]
    values = _decode_rvl(encoded) if "rvl" in message.format else decode_file(encoded)
    if not message.format.startswith("32F"):
        return values
    _, scale, offset = _CONFIG_HEADER.unpack_from(payload)  # inverse depth quantisation
    with np.errstate(all="ignore"):
        return np.where(values > 0, scale / (values.astype(np.float32) - offset), np.float32(0))


def _decode_rvl(encoded: bytes) -> np.ndarray:
    """Decode Wilson's RVL: repetitions of a zero count, a non-zero count and the depth deltas.

    Integers are stored in nibbles of three data bits and a continuation bit, lowest nibble first.
    """
    try:
        width, height = struct.unpack_from("<II", encoded)
        check_size(width, height)
        octets = np.frombuffer(encoded, "<u4", offset=8).byteswap().view(np.uint8)
        nibbles = np.column_stack([octets >> 4, octets & 15]).ravel()
        end_indices = np.flatnonzero(nibbles < 8)
        values, incomplete = nibbles[end_indices].astype(np.int32), np.arange(len(end_indices))
        lengths = np.diff(end_indices, prepend=-1)
        for offset in range(1, min(lengths.max(), 10)):
            incomplete = incomplete[lengths[incomplete] > offset]
            low_bits = nibbles[end_indices[incomplete] - offset] & 7
            values[incomplete] = values[incomplete] << 3 | low_bits
        run_indices, cursor, pixel_count = [], 0, 0
        while pixel_count < width * height:
            run_indices += [cursor, cursor + 1]
            pixel_count += values.item(cursor) + values.item(cursor + 1)
            cursor += 2 + values.item(cursor + 1)
        if pixel_count != width * height:
            raise ValueError(f"the runs cover {pixel_count} pixels; expected {width * height}")
        zigzag_deltas = np.delete(values[:cursor], run_indices)
        is_nonzero = np.repeat(np.arange(len(run_indices)) % 2 == 1, values[run_indices])
        depth = np.zeros(pixel_count, np.uint16)
        depth[is_nonzero] = np.cumsum(zigzag_deltas >> 1 ^ -(zigzag_deltas & 1))
    except (struct.error, IndexError, ValueError) as error:
        raise InputError(f"the RVL depth is corrupt or truncated: {error}") from error
    return depth.reshape(height, width)


@dataclass(frozen=True, eq=False)
class StampedImage:
    """A timestamped depth or right image that `read` decodes on demand."""

    stamp_ns: int
    read: Callable[[], np.ndarray]
    frame_id: str = ""


class ImageSynchroniser:
    """A queue of one topic's latest `max_size` images in arrival order, queried by time."""

    def __init__(self, max_size: int, max_offset_ns: int) -> None:
        self._queue: deque[StampedImage] = deque(maxlen=max_size)
        self.max_offset_ns = max_offset_ns

    def add(self, image: StampedImage) -> None:
        """Append `image` to the queue."""
        self._queue.append(image)

    def has_reached(self, stamp_ns: int) -> bool:
        """Return whether no future image can be closer to `stamp_ns` than a queued one."""
        return bool(self._queue) and self._queue[-1].stamp_ns >= stamp_ns

    def select_nearest(self, stamp_ns: int) -> StampedImage | None:
        """Return the image nearest `stamp_ns` if within `max_offset_ns`. Discard earlier ones."""
        if not self._queue:
            return None
        nearest = min(self._queue, key=lambda image: abs(image.stamp_ns - stamp_ns))
        while self._queue[0] is not nearest:
            self._queue.popleft()
        return nearest if abs(nearest.stamp_ns - stamp_ns) <= self.max_offset_ns else None


class DepthSynchroniser(ImageSynchroniser):
    """A synchroniser that accepts offsets above `sync_tolerance_ns` if the camera moves slowly."""

    def __init__(self, max_size: int, sync_tolerance_ns: int = SYNC_TOLERANCE_NS) -> None:
        super().__init__(max_size, MAX_OFFSET_NS)
        self._sync_tolerance_ns = sync_tolerance_ns
        self._previous: tuple[np.ndarray, int] | None = None  # image and stamp_ns

    def read_synchronised_depth(
        self, depth: StampedImage | None, image: np.ndarray, stamp_ns: int
    ) -> np.ndarray | None:
        """Decode `depth`, or return None if the camera moved between its timestamp and `stamp_ns`.

        Call this for every image: the motion is estimated from the previous one.
        """
        previous, self._previous = self._previous, (image, stamp_ns)
        if depth is None:
            return None
        if (offset_ns := abs(depth.stamp_ns - stamp_ns)) > self._sync_tolerance_ns:
            if previous is None:
                return None
            previous_image, previous_stamp_ns = previous
            if previous_image.shape != image.shape or stamp_ns <= previous_stamp_ns:
                return None
            flow = _estimate_relative_flow(previous_image, image)
            if flow * offset_ns / (stamp_ns - previous_stamp_ns) > _MAX_RELATIVE_FLOW:
                return None
        pixels = depth.read()
        check_depth(pixels, image.shape[1::-1])
        return pixels


def _estimate_relative_flow(image0: np.ndarray, image1: np.ndarray) -> float:
    """Return the 2/3 quantile of the corners' optical flow, divided by the longer image side."""
    image0, image1 = (downscale_to_grey(image, _TRACKING_SIDE_PX) for image in (image0, image1))
    points0 = cv2.goodFeaturesToTrack(image0, maxCorners=40, qualityLevel=0.01, minDistance=8)
    if points0 is None:
        return np.inf
    points1, status, _ = cv2.calcOpticalFlowPyrLK(image0, image1, points0, None, winSize=(11, 11))
    flow_px = np.where(status.ravel(), np.linalg.norm(points1 - points0, axis=-1).ravel(), np.inf)
    return float(np.sort(flow_px)[len(flow_px) * 2 // 3]) / max(image0.shape)
