"""Selection of a bag's camera topic, and of the associated calibration and depth topics."""

import itertools
import logging
import re
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.geometry.camera import Camera
from siamese_ros.io.bags.bag import Bag
from siamese_ros.io.messages import (
    COMPRESSED_TYPE,
    IMAGE_TYPES,
    INFO_TYPE,
    RAW_TYPE,
    get_base_topic,
    get_camera_info_topic,
    get_format,
    get_frame_id,
    get_transport_rank,
)

log = logging.getLogger(__name__)

_DEPTH_PATTERN = re.compile("depth|/stereo/image", re.IGNORECASE)  # DepthAI uses /stereo/image
_ALIGNED_PATTERN = re.compile("aligned|registered|_to_")
_LEFT_PATTERN = re.compile("(?<![a-zA-Z])left(?![a-z])")
_INTRINSICS_TOLERANCE = 0.004  # fraction of the focal length


def _is_depth_topic(bag: Bag, topic: str) -> bool:
    encoding = get_format(message) if (message := bag.read_first_message(topic)) else ""
    if encoding.startswith(("32F", "64F")) or "compressedDepth" in encoding:
        return True
    # Thermal and infrared cameras also use 16 bits, so the topic name must indicate depth.
    return encoding.startswith(("16UC1", "mono16")) and bool(_DEPTH_PATTERN.search(topic))


def _deduplicate_transports(topics: list[str]) -> list[str]:
    """Return one of `topics` per base topic: the one with the preferred transport."""
    preferred_last = sorted(topics, key=get_transport_rank, reverse=True)
    return sorted({get_base_topic(name): name for name in preferred_last}.values())


def _count_shared_namespaces(topic0: str, topic1: str) -> int:
    """Return the number of namespaces, including the root, that contain both topics."""
    parents0, parents1 = (set(PurePosixPath("/", name, "_").parents) for name in (topic0, topic1))
    return len(parents0 & parents1)


def select_camera_topic(bag: Bag, requested_topic: str, right_topic: str = "") -> str:
    """Resolve `requested_topic` or, if it is empty, return the only camera topic of `bag`.

    `right_topic` is no candidate, nor is the right topic of a bag with only a stereo pair.
    """
    if requested_topic:
        topic = bag.resolve_topic(requested_topic, IMAGE_TYPES, "image")
        if _is_depth_topic(bag, topic):
            raise InputError(f"{bag.path}: {topic} contains depth images; expected camera images")
        return topic
    image_topics = bag.list_topics(IMAGE_TYPES)
    image_topics = [name for name in image_topics if bag.read_first_message(name)] or image_topics
    camera_topics = _deduplicate_transports(
        [name for name in image_topics if not _is_depth_topic(bag, name)]
    )
    if len(camera_topics) == 2 and not right_topic:
        right_topic = max(find_right_topic(bag, name) for name in camera_topics)
    if len(camera_topics) > 1:
        right_base = get_base_topic(right_topic)
        camera_topics = [name for name in camera_topics if get_base_topic(name) != right_base]
    if len(camera_topics) == 1:
        return camera_topics[0]
    if camera_topics:
        reason = f"several camera topics; choose one of {', '.join(camera_topics)}"
    elif image_topics:
        reason = f"no camera topic, only depth images on {', '.join(image_topics)}"
    elif bag.is_corrupt:
        reason = "no complete image: it is corrupt or truncated"
    else:
        reason = f"no image topic among {', '.join(sorted(bag.types)) or 'no topics'}"
    raise InputError(f"{bag.path} has {reason}")


def find_right_topic(bag: Bag, image_topic: str) -> str:
    """Return the image topic named as `image_topic` with `right` for `left`, or ""."""
    right_base, count = _LEFT_PATTERN.subn("right", get_base_topic(image_topic))
    names = [name for name in bag.list_topics(IMAGE_TYPES) if get_base_topic(name) == right_base]
    return min(names, key=get_transport_rank) if count and names else ""


def find_info_topic(bag: Bag, image_topic: str) -> str:
    """Return the `CameraInfo` topic of `image_topic`, or "" if it is missing or ambiguous.

    The sibling `camera_info` topic takes precedence. The fallback is the topic that shares the most
    namespaces with `image_topic`, has its `frame_id` or none, and is no closer to a second camera.
    """
    info_topics = [name for name in bag.list_topics([INFO_TYPE]) if bag.read_first_message(name)]
    image = bag.read_first_message(image_topic)
    if (sibling_topic := get_camera_info_topic(image_topic)) in info_topics:
        return sibling_topic
    scores, image_topics = {}, bag.list_topics(IMAGE_TYPES)
    for name in info_topics:
        if image and get_frame_id(bag.read_first_message(name)) in (get_frame_id(image), ""):
            score = _count_shared_namespaces(name, image_topic)
            if all(_count_shared_namespaces(name, topic) <= score for topic in image_topics):
                scores[name] = score
    best_topics = [name for name, score in scores.items() if score == max(scores.values())]
    return best_topics[0] if len(best_topics) == 1 else ""


def select_depth_topic(bag: Bag, image_topic: str, requested_topic: str) -> str:
    """Resolve `requested_topic` or, if it is empty, find depth registered to `image_topic`."""
    types, image = (RAW_TYPE, COMPRESSED_TYPE), bag.read_first_message(image_topic)
    if requested_topic:
        return bag.resolve_topic(requested_topic, types, "depth")
    depth_topics = _deduplicate_transports(
        [name for name in bag.list_topics(types) if _is_depth_topic(bag, name)]
    )
    image_info = bag.read_first_message(find_info_topic(bag, image_topic))
    registered_topics = [
        name
        for name in depth_topics
        if image and get_frame_id(bag.read_first_message(name)) == get_frame_id(image)
        if not _intrinsics_differ(image_info, bag.read_first_message(find_info_topic(bag, name)))
    ]
    if depth_topics and not registered_topics:
        log.warning(
            "%s: continuing without depth: the frame_id or calibration of %s differs from that of "
            "%s. If the depth is registered to the camera, specify it as the depth topic",
            bag.path,
            ", ".join(depth_topics),
            image_topic,
        )

    def compute_priority(name: str) -> tuple[bool, int, bool]:
        has_depth_name = bool(_DEPTH_PATTERN.search(name))  # confidence maps are also float images
        has_aligned_name = bool(_ALIGNED_PATTERN.search(name))
        return has_depth_name, _count_shared_namespaces(name, image_topic), has_aligned_name

    return max(registered_topics, key=compute_priority, default="")


def _intrinsics_differ(image_info: Any, depth_info: Any) -> bool:
    """Return whether two valid `CameraInfo`s differ in every pairing of raw and rectified."""
    if not (image_info and depth_info):
        return False
    for is_image_rectified, is_depth_rectified in itertools.product((False, True), repeat=2):
        try:
            image_camera = Camera.from_info(image_info, is_image_rectified)
            depth_camera = Camera.from_info(depth_info, is_depth_rectified)
        except InputError:
            return False
        resized_camera = image_camera.scale_intrinsics(depth_camera.width, depth_camera.height)
        difference_px = abs(resized_camera.matrix - depth_camera.matrix)
        if np.all(difference_px <= max(_INTRINSICS_TOLERANCE * depth_camera.fx, 1)):
            return False
    return True


def read_depth_unit_m(bag: Bag, depth_topic: str) -> float | None:
    """Return the unit of `depth_topic` in metres. Only the RealSense recorder stores it."""
    for name in bag.list_topics(["std_msgs/msg/Float32"]):
        sensor, option, _ = name.replace("_Units", " Units").partition("option/Depth Units/")
        if option and depth_topic.startswith(sensor) and (unit := bag.read_first_message(name)):
            return unit.data
    return None
