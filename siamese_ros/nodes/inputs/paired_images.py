"""Association of depth images and right images with camera frames by timestamp."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sensor_msgs.msg import CameraInfo, Image

from siamese_ros.errors import InputError
from siamese_ros.geometry.rectification import RightImage
from siamese_ros.geometry.stereo_calibration import RigCalibration
from siamese_ros.io.images.decoding import decode_message
from siamese_ros.io.images.depth import (
    SYNC_TOLERANCE_NS,
    DepthSynchroniser,
    ImageSynchroniser,
    StampedImage,
    decode_depth,
)
from siamese_ros.io.messages import (
    COMPRESSED_TYPE,
    DEPTH_TRANSPORTS,
    RAW_TYPE,
    get_frame_id,
    get_stamp_ns,
)
from siamese_ros.nodes.inputs.subscriptions import (
    CameraSubscription,
    ImageSubscription,
    Packet,
    Subscription,
)
from siamese_ros.nodes.runtime.process import NodeProcess
from siamese_ros.nodes.settings import InputSettings

_WAIT_TIMEOUT_S = 0.05
_STREAM_TIMEOUT_S = 1.0
_MIN_MISSES_FOR_WARNING = 10


def _get_buffer_size(settings: InputSettings) -> int:
    return 1000 if settings.reliability == "reliable" else 15


class _PairedInput:
    """An optional subscription that buffers images until the matcher reaches their stamps."""

    _subscription: ImageSubscription

    def __init__(
        self,
        process: NodeProcess,
        name: str,
        description: str,
        buffer: ImageSynchroniser,
        decode: Callable[[Any], np.ndarray],
    ) -> None:
        self._description, self._buffer, self._decode = description, buffer, decode
        self._buffer_updated = threading.Condition()
        self._miss_count, self._warning = 0, ""
        resolve_name = process.node.resolve_topic_name
        self._is_expected = resolve_name(name) != resolve_name(name, only_expand=True)

    @property
    def topic(self) -> str:
        """The resolved name of the image topic."""
        return self._subscription.topic

    def report_error(self, error: InputError) -> None:
        """Set the warning for an image that was rejected with `error`."""
        self._warning = f"ignoring {self._description} on {self.topic}: {error}"

    def _on_image(self, packet: Packet) -> None:
        try:
            message = packet.message
        except InputError as error:
            self.report_error(error)
            return
        read = partial(self._decode, message)
        with self._buffer_updated:
            self._buffer.add(StampedImage(get_stamp_ns(message), read, get_frame_id(message)))
            self._buffer_updated.notify()

    def _wait_for_nearest(self, stamp_ns: int, arrival_s: float) -> StampedImage | None:
        """Return the image for `stamp_ns` or None, waiting up to `_WAIT_TIMEOUT_S` from arrival."""
        is_active = arrival_s - self._subscription.last_arrival_s < _STREAM_TIMEOUT_S
        timeout_s = _WAIT_TIMEOUT_S if is_active or not self._miss_count else 0
        with self._buffer_updated:
            self._buffer_updated.wait_for(
                lambda: self._buffer.has_reached(stamp_ns - SYNC_TOLERANCE_NS),
                arrival_s + timeout_s - time.monotonic(),
            )
            nearest = self._buffer.select_nearest(stamp_ns)
        self._miss_count = 0 if nearest else self._miss_count + 1
        return nearest

    def get_warning(self) -> str:
        """Return the current warning. It is "" unless the topic is published or expected."""
        subscription = self._subscription
        prefix = f"no {self._description} on {self.topic}"
        if not subscription.offered_qos:
            is_missing = subscription.outage_s and (self._is_expected or subscription.type_error)
            return f"{prefix}: {subscription.diagnose_missing_publisher()}" if is_missing else ""
        if self._miss_count >= _MIN_MISSES_FOR_WARNING:
            return (
                f"{prefix} within {self._buffer.max_offset_ns / 1e6:.0f} ms of the images' stamps"
            )
        return self._warning


class DepthInput(_PairedInput):
    """A camera's depth topic."""

    _buffer: DepthSynchroniser

    def __init__(self, process: NodeProcess, name: str, settings: InputSettings) -> None:
        buffer = DepthSynchroniser(_get_buffer_size(settings))
        super().__init__(process, name, "depth", buffer, decode_depth)
        topic = process.node.resolve_topic_name(name)
        names = [name, *(f"{topic}/{transport}" for transport in DEPTH_TRANSPORTS)]
        self._subscription = ImageSubscription(
            process, Image, names, (RAW_TYPE, COMPRESSED_TYPE), self._on_image, settings.reliability
        )

    def find_depth(
        self, image: np.ndarray, stamp_ns: int, frame_id: str, arrival_s: float
    ) -> np.ndarray | None:
        """Return the depth for `image`, or None."""
        if not self._subscription.offered_qos:
            return None
        topic, nearest = self.topic, self._wait_for_nearest(stamp_ns, arrival_s)
        try:
            depth = self._buffer.read_synchronised_depth(nearest, image, stamp_ns)
        except InputError as error:
            self.report_error(error)
            return None
        if nearest and depth is None:
            self._warning = (
                f"depth on {topic} is stamped {abs(nearest.stamp_ns - stamp_ns) / 1e6:.0f} ms from "
                "the images, so it is used only while the camera moves slowly"
            )
        elif nearest and nearest.frame_id != frame_id.lstrip("/"):
            self._warning = (
                f"depth on {topic} has the frame_id {nearest.frame_id!r}; expected the images' "
                f"{frame_id.lstrip('/')!r}. Depth must be aligned with the images"
            )
        elif nearest:
            self._warning = ""
        return depth


class RightInput(_PairedInput):
    """The `image` and `camera_info` topics of a stereo pair's right camera, in `namespace`."""

    def __init__(self, process: NodeProcess, namespace: str, settings: InputSettings) -> None:
        name = f"{namespace}/image"
        buffer = ImageSynchroniser(_get_buffer_size(settings), SYNC_TOLERANCE_NS)
        super().__init__(process, name, "right image", buffer, partial(decode_message, grey=True))
        self._camera_info: Packet | None = None
        Subscription(process, CameraInfo, f"{namespace}/camera_info", self._on_camera_info)
        self._subscription = CameraSubscription(process, name, settings, self._on_image)

    def _on_camera_info(self, packet: Packet) -> None:
        self._camera_info = packet

    def find_right_image(
        self,
        stamp_ns: int,
        arrival_s: float,
        left_info: Packet | None,
        rectified: tuple[bool, bool],
    ) -> RightImage | None:
        """Return the right image for `stamp_ns`, or None. `rectified` is for (left, right)."""
        if not self._subscription.offered_qos:
            return None
        if not (nearest := self._wait_for_nearest(stamp_ns, arrival_s)):
            return None
        self._is_expected = True
        try:
            if not (left_info and self._camera_info):
                side = "right" if left_info else "left"
                raise InputError(
                    f"the {side} camera has no camera_info, so the baseline is unknown"
                )
            rig = RigCalibration.from_infos(left_info.message, self._camera_info.message, rectified)
            right = RightImage(nearest.read(), rig)
        except InputError as error:
            self.report_error(error)
            return None
        self._warning = ""
        return right
