"""ROS message and topic conventions shared by nodes and bag readers, without a ROS dependency."""

from functools import cache
from types import SimpleNamespace
from typing import Any

from siamese_ros.errors import InputError

RAW_TYPE, COMPRESSED_TYPE = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
INFO_TYPE = "sensor_msgs/msg/CameraInfo"
# Humble bags contain no message definitions, and `rosbags` does not include these two.
VIDEO_TYPES = {
    "foxglove_msgs/msg/CompressedVideo": (
        "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format"
    ),
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": (
        "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\n"
        "uint8 flags\nbool is_bigendian\nuint8[] data"
    ),
}
IMAGE_TYPES = (RAW_TYPE, COMPRESSED_TYPE, *VIDEO_TYPES)
# Topic name suffixes of the image_transport plug-ins, in order of preference.
CAMERA_TRANSPORTS = ("compressed", "ffmpeg", "foxglove", "h264", "h265")
DEPTH_TRANSPORTS = ("compressedDepth", "compressed")
_TRANSPORTS = ("", "compressedDepth", *CAMERA_TRANSPORTS, "zstd", "theora")


@cache
def load_typestore(ros_version: int) -> Any:
    """Return the `rosbags` typestore. The types used here are identical in all ROS 2 releases."""
    from rosbags.typesys import Stores, get_typestore  # slow to import

    return get_typestore(Stores.ROS2_HUMBLE if ros_version == 2 else Stores.ROS1_NOETIC)


@cache
def get_deserialiser(type_name: str, ros_version: int = 2) -> Any:
    """Return the deserialiser of `type_name`. Generation is slow, so nodes call this up front."""
    from rosbags.typesys import get_types_from_msg

    typestore = load_typestore(ros_version)
    if type_name in VIDEO_TYPES:
        typestore.register(get_types_from_msg(VIDEO_TYPES[type_name], type_name))
    return typestore.get_msgdef(type_name)


def deserialise_message(data: bytes, type_name: str, ros_version: int = 2) -> Any:
    """Deserialise `data` as `type_name`. Sequences become NumPy arrays; pixels are not copied."""
    try:
        deserialiser = get_deserialiser(type_name, ros_version)
        if ros_version == 2:
            return load_typestore(2).deserialize_cdr(memoryview(data), type_name)
        # ROS 1 ignores trailing bytes after the last field, which the RealSense recorder writes.
        return deserialiser.deserialize_ros1(data, 0, deserialiser.cls, load_typestore(1))[0]
    except Exception as error:  # the generated deserialiser can raise any exception type
        raise InputError(f"the message is malformed: {str(error)[:200]}") from error


def to_nanoseconds(time: Any) -> int:
    """Convert a `builtin_interfaces/Time` to nanoseconds."""
    return time.sec * 10**9 + time.nanosec


def get_header(message: Any) -> Any:
    """Return the header of `message`. For Foxglove messages, which have none, construct one."""
    if hasattr(message, "header"):
        return message.header
    return SimpleNamespace(stamp=message.timestamp, frame_id=message.frame_id)


def get_stamp_ns(message: Any) -> int:
    """Return the header timestamp of `message` in nanoseconds."""
    return to_nanoseconds(get_header(message).stamp)


def get_frame_id(message: Any) -> str:
    """Return the `frame_id` of `message` without the leading slash, which tf ignores."""
    return get_header(message).frame_id.lstrip("/")


def get_format(message: Any) -> str:
    """Return the `format` or `encoding` field of an image or video packet message."""
    return message.format if hasattr(message, "format") else message.encoding


def get_base_topic(image_topic: str) -> str:
    """Return `image_topic` without its image_transport suffix."""
    base, _, suffix = image_topic.rpartition("/")
    return base if base and suffix in _TRANSPORTS else image_topic


def get_transport_rank(image_topic: str) -> int:
    """Return the rank of the transport of `image_topic`. A lower rank is preferred."""
    return _TRANSPORTS.index(image_topic.removeprefix(get_base_topic(image_topic)).lstrip("/"))


def get_camera_info_topic(image_topic: str) -> str:
    """Return the `camera_info` topic in the namespace of `image_topic`."""
    namespace, slash, _ = get_base_topic(image_topic).rpartition("/")
    return f"{namespace}{slash}camera_info"


def is_rectified(image_topic: str) -> bool:
    """Return whether the name denotes rectified images, e.g. `image_rect_color` or `rect/image`."""
    tokens = image_topic.replace("/", "_").split("_")
    return "rect" in tokens or "rectified" in tokens
