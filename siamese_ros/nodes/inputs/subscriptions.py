"""Subscriptions that adapt to their publishers' QoS and message type, and diagnose timeouts."""

import importlib
import logging
import time
from collections.abc import Callable, Collection
from functools import cache, cached_property
from typing import Any

from rclpy.qos import DurabilityPolicy, HistoryPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from siamese_ros.errors import InputError
from siamese_ros.io.messages import (
    CAMERA_TRANSPORTS,
    IMAGE_TYPES,
    deserialise_message,
    get_base_topic,
    get_deserialiser,
)
from siamese_ros.io.video.decoder import DecodedFrame, VideoDecoder, is_video
from siamese_ros.nodes.runtime.dds import get_image_loss_hint
from siamese_ros.nodes.runtime.process import NodeProcess
from siamese_ros.nodes.settings import InputSettings

log = logging.getLogger(__name__)

_POLL_PERIOD_S = 0.1
_MESSAGE_TIMEOUT_S = 3


def _get_type_name(message_type: type) -> str:
    return f"{message_type.__module__.partition('.')[0]}/msg/{message_type.__name__}"


@cache
def _import_message_type(type_name: str) -> type | None:
    package, _, name = type_name.split("/")
    try:
        return getattr(importlib.import_module(f"{package}.msg"), name, None)
    except ImportError:
        return None


class Packet:
    """A serialised message and its monotonic arrival time. Parsing does not copy pixel data."""

    def __init__(self, data: Any, message_type: type) -> None:
        self.data, self.message_type = data, message_type
        self.arrival_s = time.monotonic()

    @cached_property
    def message(self) -> Any:
        """The parsed message, with sequence fields as NumPy arrays."""
        return deserialise_message(self.data, _get_type_name(self.message_type))

    def wrap_video_frame(self, decoded: DecodedFrame) -> "Packet":
        """Return a packet for `decoded`, the video frame that this packet completed."""
        data = memoryview(decoded.frame.planes[0]) if decoded.frame else b""
        packet = Packet(data, self.message_type)
        packet.message, packet.arrival_s = decoded, self.arrival_s
        return packet


class Subscription:
    """A subscription that is recreated when the QoS offered by its publishers changes.

    It is initially reliable. A best-effort publisher is not matched until it is recreated, so a
    publisher that waits for a subscriber loses no messages.
    """

    def __init__(
        self,
        process: NodeProcess,
        message_type: type,
        name: str,
        callback: Callable[[Packet], None],
        reliability: str = "auto",
        depth: int = 30,
    ) -> None:
        self._history_depth = depth
        self._node, self._callback, self._reliability = process.node, callback, reliability
        # `name` stays unresolved: rclpy would remap a resolved name a second time.
        self.message_type, self._name = message_type, name
        self.topic = ""
        self.offered_qos: list[QoSProfile] = []
        self.last_arrival_s = time.monotonic()
        self._handle: Any = None
        self._config: tuple | None = None
        self._update_subscription()
        process.create_steady_timer(_POLL_PERIOD_S, self._update_subscription)

    def _query_offered_qos(self) -> list[QoSProfile]:
        publishers = self._node.get_publishers_info_by_topic(self._name)
        type_name = _get_type_name(self.message_type)
        return [info.qos_profile for info in publishers if info.topic_type == type_name]

    def _update_subscription(self) -> None:
        self.offered_qos = offers = self._query_offered_qos()
        if self._config and not offers:
            return
        if self._reliability == "auto":
            reliable = all(offer.reliability == ReliabilityPolicy.RELIABLE for offer in offers)
        else:
            reliable = self._reliability == "reliable"
        # Only CameraInfo is latched: it may be published once, whereas a stale image is useless.
        message_type, durabilities = self.message_type, {offer.durability for offer in offers}
        latched = message_type is CameraInfo and durabilities == {DurabilityPolicy.TRANSIENT_LOCAL}
        config = (self._name, message_type, reliable, latched)
        if config == self._config:
            return
        if self._config:
            self._node.destroy_subscription(self._handle)
        lossless = self._reliability == "reliable"
        qos = QoSProfile(
            history=HistoryPolicy.KEEP_ALL if lossless else HistoryPolicy.KEEP_LAST,
            depth=self._history_depth,
            reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
            durability=DurabilityPolicy.TRANSIENT_LOCAL if latched else DurabilityPolicy.VOLATILE,
        )
        get_deserialiser(_get_type_name(message_type))
        self._handle = self._node.create_subscription(
            message_type, self._name, lambda data: self._on_data(data, message_type), qos, raw=True
        )
        self._config, self.topic = config, self._handle.topic_name

    def _on_data(self, data: bytes, message_type: type) -> None:
        packet = Packet(data, message_type)
        self.last_arrival_s = packet.arrival_s
        self._callback(packet)


class ImageSubscription(Subscription):
    """A subscription to the first of `names` that is published with a type in `type_names`.

    `type_error` describes an unsupported or uninstalled type on those topics, or is empty.
    """

    def __init__(
        self,
        process: NodeProcess,
        message_type: type,
        names: list[str],
        type_names: Collection[str],
        callback: Callable[[Packet], None],
        reliability: str,
    ) -> None:
        self._names, self._type_names, self.type_error = names, type_names, ""
        super().__init__(process, message_type, names[0], callback, reliability)

    def _update_subscription(self) -> None:
        self.type_error = ""
        for name in self._names:
            for publisher in self._node.get_publishers_info_by_topic(name):
                type_name = publisher.topic_type
                if type_name not in self._type_names:
                    expected = " or ".join(self._type_names)
                    self.type_error = f"its type is {type_name}; expected {expected}"
                elif message_type := _import_message_type(type_name):
                    self._name, self.message_type = name, message_type
                    return super()._update_subscription()
                else:
                    self.type_error = f"to read {type_name}, install {type_name.partition('/')[0]}"
        return super()._update_subscription()

    @property
    def outage_s(self) -> float:
        """The time since the last message, or 0 if it is below `_MESSAGE_TIMEOUT_S`."""
        elapsed_s = time.monotonic() - self.last_arrival_s
        return elapsed_s if elapsed_s >= _MESSAGE_TIMEOUT_S else 0

    def diagnose_missing_publisher(self) -> str:
        """Return `type_error`, or else a message that lists the available image topics."""
        output_topics = {publisher.topic_name for publisher in self._node.publishers}
        candidates = [
            name
            for name, type_names in self._node.get_topic_names_and_types()
            if set(type_names).intersection(self._type_names)
            and self._node.count_publishers(name)
            and "/debug/" not in name
            and name not in output_topics
        ]
        topic_list = ", ".join(candidates) or "none"
        return self.type_error or f"nothing publishes it. Image topics: {topic_list}"


class CameraSubscription(ImageSubscription):
    """A subscription to a raw image topic, or to a compressed one if requested or if none is raw.

    Video is decoded on arrival, before queueing, because a dropped packet would corrupt all
    frames up to the next key frame.
    """

    def __init__(
        self,
        process: NodeProcess,
        name: str,
        settings: InputSettings,
        callback: Callable[[Packet], None],
    ) -> None:
        topic = process.node.resolve_topic_name(name)
        transport_topics = [f"{topic}/{transport}" for transport in CAMERA_TRANSPORTS]
        self._image_callback, self._video_decoder = callback, VideoDecoder()
        has_transport_suffix = get_base_topic(topic) != topic
        if settings.compressed and not has_transport_suffix:
            names = [*transport_topics, name]
        else:
            names = [name, *transport_topics]
        message_type = CompressedImage if settings.compressed or has_transport_suffix else Image
        super().__init__(
            process, message_type, names, IMAGE_TYPES, self._on_packet, settings.reliability
        )

    def _on_packet(self, packet: Packet) -> None:
        try:
            contains_video = self.message_type is not Image and is_video(packet.message)
        except InputError:  # raised again, and reported, when the consumer parses the packet
            contains_video = False
        if not contains_video:
            self._image_callback(packet)
            return
        for decoded in self._video_decoder.decode(packet.message):
            self._image_callback(packet.wrap_video_frame(decoded))

    def get_warning(self) -> str:
        """Return the probable cause of an image timeout, or "" if images are arriving."""
        if not self.outage_s:
            return ""
        prefix = f"no image on {self.topic} for {self.outage_s:.0f} s"
        if not self.offered_qos:
            return f"{prefix}: {self.diagnose_missing_publisher()}"
        if all(offer.reliability == ReliabilityPolicy.RELIABLE for offer in self.offered_qos):
            return f"{prefix}: its publisher exists, but sends no messages"
        if self._reliability == "reliable":
            return f"{prefix}: its publisher is best-effort, so set reliability to auto"
        return f"{prefix}, though it has a publisher. {get_image_loss_hint()}"
