"""The matcher's per-camera subscriptions and publishers."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header

from siamese_ros import msg
from siamese_ros.errors import InputError
from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.rectification import RightImage
from siamese_ros.io.images.decoding import decode_message
from siamese_ros.io.messages import get_base_topic, get_stamp_ns, is_rectified
from siamese_ros.matching import Matcher, Result
from siamese_ros.matching.debug import draw_debug_image
from siamese_ros.matching.matcher import MAX_CAMERAS
from siamese_ros.nodes.inputs.paired_images import DepthInput, RightInput
from siamese_ros.nodes.inputs.subscriptions import CameraSubscription, Packet, Subscription
from siamese_ros.nodes.messages.results import to_motion_hint, to_similarity
from siamese_ros.nodes.messages.standard import to_image
from siamese_ros.nodes.runtime.process import NodeProcess
from siamese_ros.nodes.settings import InputSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CameraFrame:
    """A decoded greyscale image. `CameraTopics.read_frame` adds the optional fields."""

    source: "CameraTopics"
    arrival_s: float
    image: np.ndarray
    stamp_ns: int
    frame_id: str
    camera: Camera | None = None
    depth: np.ndarray | None = None
    right: RightImage | None = None


@dataclass(frozen=True, eq=False)
class QueuedImage:
    """A serialised or decoded image, with the latest `camera_info` at its arrival time."""

    source: "CameraTopics"
    content: Packet | CameraFrame
    camera_info: Packet | None

    @property
    def size_bytes(self) -> int:
        """The size of the image data."""
        content = self.content
        return content.image.nbytes if isinstance(content, CameraFrame) else len(content.data)

    def decode_frame(self) -> CameraFrame:
        """Return the decoded frame, without calibration or depth."""
        if isinstance(self.content, CameraFrame):
            return self.content
        message = self.content.message
        return CameraFrame(
            source=self.source,
            arrival_s=self.content.arrival_s,
            image=decode_message(message, grey=True),
            stamp_ns=get_stamp_ns(message),
            frame_id=message.header.frame_id,
        )

    def try_decode(self) -> "QueuedImage":
        """Return a decoded copy, or `self` on an `InputError`, which `decode_frame` re-raises."""
        with suppress(InputError):
            return replace(self, content=self.decode_frame())
        return self


class CameraTopics:
    """One camera's topics, prefixed by `name` if it is set. `frame_id` is its latest image's."""

    def __init__(
        self,
        process: NodeProcess,
        name: str,
        settings: InputSettings,
        image_kind: str,
        callback: Callable[[QueuedImage], None],
    ) -> None:
        node, prefix = process.node, f"{name}/" if name else ""
        self.name, self._image_kind, self._callback = name, image_kind, callback
        self.frame_id: str | None = None
        self._camera_info: Packet | None = None
        self._previous_image: np.ndarray | None = None
        self._recent_streams: deque[object] = deque(maxlen=MAX_CAMERAS)
        create_publisher = node.create_publisher
        self._similarity_publisher = create_publisher(msg.Similarity, f"{prefix}similarity", 100)
        self._motion_publisher = create_publisher(msg.MotionHint, f"{prefix}motion_hint", 100)
        self._debug_publisher = create_publisher(Image, f"{prefix}debug/image", 1)
        Subscription(process, CameraInfo, f"{prefix}camera_info", self._on_camera_info)
        self._depth_input = DepthInput(process, f"{prefix}depth", settings)
        self._subscription = CameraSubscription(process, f"{prefix}image", settings, self._on_image)
        self._right_input: RightInput | None = None
        right_topic = node.resolve_topic_name(f"{prefix}right/image")
        if get_base_topic(right_topic) != get_base_topic(self.topic):  # else this is that camera
            self._right_input = RightInput(process, f"{prefix}right", settings)

    def _on_camera_info(self, packet: Packet) -> None:
        self._camera_info = packet

    def _on_image(self, packet: Packet) -> None:
        """Queue `packet`. A raw image is made greyscale first: a fast 3:1 memory reduction."""
        queued = QueuedImage(self, packet, self._camera_info)
        self._callback(queued.try_decode() if packet.message_type is Image else queued)

    @property
    def topic(self) -> str:
        """The resolved name of the image topic."""
        return self._subscription.topic

    @property
    def is_shared(self) -> bool:
        """Whether images with different frame ids are interleaved on the topic."""
        return len(set(self._recent_streams)) > 1

    def read_frame(self, queued: QueuedImage) -> CameraFrame:
        """Decode `queued` and add its calibration, depth and right image, with a short timeout."""
        frame, camera_info = queued.decode_frame(), queued.camera_info or self._camera_info
        self.frame_id = frame.frame_id
        depth = self._depth_input.find_depth(
            frame.image, frame.stamp_ns, frame.frame_id, frame.arrival_s
        )
        camera = self._parse_calibration(camera_info, frame.image) if camera_info else None
        right = None
        if self._right_input:
            rectified = self._is_rectified(self.topic), self._is_rectified(self._right_input.topic)
            right = self._right_input.find_right_image(
                frame.stamp_ns, frame.arrival_s, camera_info, rectified
            )
        return replace(frame, camera=camera, depth=depth, right=right)

    def _is_rectified(self, topic: str) -> bool:
        kind = self._image_kind
        return is_rectified(topic) if kind == "auto" else kind == "rectified"

    def _parse_calibration(self, camera_info: Packet, image: np.ndarray) -> Camera | None:
        try:
            rectified = self._is_rectified(self.topic)
            return Camera.from_info(camera_info.message, rectified).get_if_compatible(image)
        except InputError as error:
            log.warning("ignoring camera_info for %s: %s", self.topic, error)
            return None

    def publish_result(self, result: Result, header: Header, matcher: Matcher) -> None:
        """Publish the motion hint, then the similarity, which marks the frame as complete."""
        self._recent_streams.append(matcher.stream)
        if self._motion_publisher.get_subscription_count():
            self._motion_publisher.publish(to_motion_hint(result, header))
        self._similarity_publisher.publish(to_similarity(result, header))

    def publish_debug_image(
        self, image: np.ndarray, result: Result, header: Header, matcher: Matcher
    ) -> None:
        """Draw and publish the debug image if its topic has a subscriber."""
        previous_image, self._previous_image = self._previous_image, image
        publisher = self._debug_publisher
        if result.similarity and previous_image is not None and publisher.get_subscription_count():
            match_image = matcher.map.load_image(result.loop.match.id) if result.loop else None
            debug_image = draw_debug_image(previous_image, image, result, match_image)
            publisher.publish(to_image(debug_image, header))

    def get_warnings(self) -> list[str]:
        """Return the warning of each input. An input without a fault gives an empty string."""
        inputs = self._subscription, self._depth_input, self._right_input
        return [source.get_warning() for source in inputs if source]
