"""Message factories and bag writers for tests."""

import struct
from fractions import Fraction

import av
import cv2
import numpy as np
from mcap.writer import Writer
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

TYPESTORES = {1: get_typestore(Stores.ROS1_NOETIC), 2: get_typestore(Stores.ROS2_HUMBLE)}
FOXGLOVE_TYPE = "foxglove_msgs/msg/CompressedVideo"
FFMPEG_TYPE = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
for _typestore in TYPESTORES.values():
    for _type_name, _fields in (
        (
            FOXGLOVE_TYPE,
            "builtin_interfaces/Time timestamp,string frame_id,uint8[] data,string format",
        ),
        (
            FFMPEG_TYPE,
            "std_msgs/Header header,int32 width,int32 height,string encoding,uint64 pts,"
            "uint8 flags,bool is_bigendian,uint8[] data",
        ),
    ):
        _typestore.register(get_types_from_msg(_fields.replace(",", "\n"), _type_name))


def _make_message(ros_version, type_name, **fields):
    return TYPESTORES[ros_version].types[type_name](**fields)


def _make_header(stamp_ns, ros_version):
    sec, nanosec = divmod(stamp_ns, 10**9)
    stamp = _make_message(ros_version, "builtin_interfaces/msg/Time", sec=sec, nanosec=nanosec)
    ros1_fields = {"seq": 0} if ros_version == 1 else {}
    return _make_message(
        ros_version, "std_msgs/msg/Header", stamp=stamp, frame_id="eye", **ros1_fields
    )


def make_image(pixels, stamp_ns, ros_version=2, encoding=""):
    return _make_message(
        ros_version,
        "sensor_msgs/msg/Image",
        header=_make_header(stamp_ns, ros_version),
        height=pixels.shape[0],
        width=pixels.shape[1],
        encoding=encoding or ("bgr8" if pixels.ndim == 3 else "mono8"),
        is_bigendian=0,
        step=pixels[0].nbytes,
        data=np.frombuffer(pixels.tobytes(), np.uint8),
    )


def make_compressed_image(pixels, stamp_ns, ros_version=2):
    payload = cv2.imencode(".png", pixels)[1].tobytes()
    return make_encoded_message(payload, "png", stamp_ns, ros_version)


def make_encoded_message(
    payload, format_name, stamp_ns, ros_version=2, type_name="sensor_msgs/msg/CompressedImage"
):
    header, data = _make_header(stamp_ns, ros_version), np.frombuffer(payload, np.uint8)
    if type_name == FOXGLOVE_TYPE:
        return _make_message(
            ros_version,
            type_name,
            timestamp=header.stamp,
            frame_id="eye",
            data=data,
            format=format_name,
        )
    if type_name == FFMPEG_TYPE:
        unused_fields = dict.fromkeys(("width", "height", "pts", "flags", "is_bigendian"), 0)
        return _make_message(
            ros_version, type_name, header=header, encoding=format_name, data=data, **unused_fields
        )
    return _make_message(ros_version, type_name, header=header, format=format_name, data=data)


def encode_compressed_depth(depth):
    """Return compressed_depth_image_transport's payload and format for uint16 or metric `depth`."""
    scale, offset = 10_100, 1 - 10_100 / 100
    if depth.dtype == np.uint16:
        quantised, format_name = depth, "16UC1; compressedDepth"
    else:
        with np.errstate(all="ignore"):
            quantised = np.where((depth > 0) & (depth < 100), scale / depth + offset, 0)
        quantised, format_name = quantised.astype(np.uint16), "32FC1; compressedDepth png"
    config_header = struct.pack("<iff", 0, scale, offset)
    return config_header + cv2.imencode(".png", quantised)[1].tobytes(), format_name


def encode_video_packets(images, encoder="libx264", b_frames=0, key_frame_interval=250):
    """Encode `images`, and return (image index, packet bytes) in decoding order."""
    codec = av.CodecContext.create(encoder, "w")
    codec.height, codec.width = images[0].shape[:2]
    codec.pix_fmt, codec.time_base, codec.thread_count = "yuv420p", Fraction(1, 10), 1
    codec.gop_size, codec.max_b_frames = key_frame_interval, b_frames
    gop_parameters = (
        f"bframes={b_frames}:b-adapt=0:scenecut=0:keyint={key_frame_interval}:open-gop=0"
    )
    codec.options = {
        "libx264": {"preset": "veryfast", "x264-params": gop_parameters},
        "libx265": {
            "preset": "ultrafast",
            "x265-params": f"{gop_parameters}:log-level=none:pools=none",
        },
    }.get(encoder, {})
    packets = []
    for index, pixels in enumerate(images):
        frame = av.VideoFrame.from_ndarray(pixels, "bgr24" if pixels.ndim == 3 else "gray")
        frame.pts = index
        packets += codec.encode(frame)
    return [(packet.pts, bytes(packet)) for packet in packets + codec.encode(None)]


def set_frame_id(message, frame_id):
    message.header.frame_id = frame_id
    return message


def make_camera_info(camera, stamp_ns, ros_version=2):
    projection = np.column_stack([camera.matrix, np.zeros(3)])
    arrays = {
        "d": np.zeros(5),
        "k": camera.matrix.ravel(),
        "r": np.eye(3).ravel(),
        "p": projection.ravel(),
    }
    full_image_roi = {"x_offset": 0, "y_offset": 0, "height": 0, "width": 0}
    roi = _make_message(
        ros_version, "sensor_msgs/msg/RegionOfInterest", **full_image_roi, do_rectify=False
    )
    return _make_message(
        ros_version,
        "sensor_msgs/msg/CameraInfo",
        header=_make_header(stamp_ns, ros_version),
        height=camera.height,
        width=camera.width,
        distortion_model="plumb_bob",
        binning_x=0,
        binning_y=0,
        roi=roi,
        **{key.upper() if ros_version == 1 else key: value for key, value in arrays.items()},
    )


def make_pose_stamped(position, quaternion, stamp_ns):
    point = _make_message(2, "geometry_msgs/msg/Point", **dict(zip("xyz", position, strict=True)))
    rotation = _make_message(
        2, "geometry_msgs/msg/Quaternion", **dict(zip("xyzw", quaternion, strict=True))
    )
    pose = _make_message(2, "geometry_msgs/msg/Pose", position=point, orientation=rotation)
    return _make_message(
        2, "geometry_msgs/msg/PoseStamped", header=_make_header(stamp_ns, 2), pose=pose
    )


def make_odometry(pose_vector, stamp_ns):
    """Return an `Odometry` message for `pose_vector`, which is x y z qx qy qz qw."""
    zero_vector = _make_message(2, "geometry_msgs/msg/Vector3", x=0, y=0, z=0)
    twist = _make_message(2, "geometry_msgs/msg/Twist", linear=zero_vector, angular=zero_vector)
    pose, zeros = make_pose_stamped(pose_vector[:3], pose_vector[3:], stamp_ns).pose, np.zeros(36)
    return _make_message(
        2,
        "nav_msgs/msg/Odometry",
        header=_make_header(stamp_ns, 2),
        child_frame_id="base_link",
        pose=_make_message(2, "geometry_msgs/msg/PoseWithCovariance", pose=pose, covariance=zeros),
        twist=_make_message(
            2, "geometry_msgs/msg/TwistWithCovariance", twist=twist, covariance=zeros
        ),
    )


def make_tf_message(parent_frame, child_frame, pose_vector, stamp_ns):
    translation = _make_message(
        2, "geometry_msgs/msg/Vector3", **dict(zip("xyz", pose_vector[:3], strict=True))
    )
    rotation = make_pose_stamped(pose_vector[:3], pose_vector[3:], stamp_ns).pose.orientation
    transform = _make_message(
        2, "geometry_msgs/msg/Transform", translation=translation, rotation=rotation
    )
    type_name, header = "geometry_msgs/msg/TransformStamped", _make_header(stamp_ns, 2)
    stamped = set_frame_id(
        _make_message(2, type_name, header=header, child_frame_id=child_frame, transform=transform),
        parent_frame,
    )
    return _make_message(2, "tf2_msgs/msg/TFMessage", transforms=[stamped])


def write_bag(path, messages, storage="mcap", compression=None):
    """Write the (topic, message) pairs `messages` in order. `storage` is mcap, sqlite3 or ros1."""
    typestore = TYPESTORES[1 if storage == "ros1" else 2]
    if storage == "ros1":
        writer, serialize = rosbag1.Writer(path), typestore.serialize_ros1
        writer.chunk_threshold = 8000
        if compression:
            writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    else:
        plugin = rosbag2.StoragePlugin[storage.upper()]
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        serialize = typestore.serialize_cdr
        if compression:
            mode = rosbag2.CompressionMode[compression]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    with writer:
        connections = {}
        for sequence_number, (topic, message) in enumerate(messages, 1):
            type_name = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, type_name, typestore=typestore)
            writer.write(connections[topic], sequence_number * 10**6, serialize(message, type_name))
    return path


def write_mcap(path, messages, invalid_channels=(), **options):
    """Write `messages` in small chunks with the `mcap` library, logged at their header timestamps.

    `invalid_channels` are (topic, type name, schema encoding), one malformed message per entry.
    """
    with path.open("wb") as file:
        writer, channels = Writer(file, chunk_size=8000, **options), {}
        writer.start("ros2")
        for topic, type_name, encoding in invalid_channels:
            schema = writer.register_schema(type_name, encoding, b"no such/Type x")
            writer.add_message(writer.register_channel(topic, "cdr", schema), 0, b"?", 0)
        for topic, message in messages:
            type_name, stamp = message.__msgtype__, message.header.stamp
            if topic not in channels:
                schema = writer.register_schema(type_name, "ros2msg", b"")
                channels[topic] = writer.register_channel(topic, "cdr", schema)
            data = TYPESTORES[2].serialize_cdr(message, type_name)
            time_ns = stamp.sec * 10**9 + stamp.nanosec
            writer.add_message(channels[topic], time_ns, bytes(data), time_ns)
        writer.finish()
    return path


def make_stereo_messages(pairs, infos, topic="/stereo/{}/image_raw", right_offset_ns=0):
    """Return (topic, message) for the (left, right) `infos` and the image `pairs`, at 10 Hz."""
    sides = zip(("left", "right"), infos, strict=False)
    messages = [(f"/stereo/{side}/camera_info", info) for side, info in sides]
    for index, (left, right) in enumerate(pairs, 1):
        messages.append((topic.format("left"), make_image(left, index * 10**8)))
        if right is not None:
            stamp_ns = index * 10**8 + right_offset_ns
            messages.append((topic.format("right"), make_image(right, stamp_ns)))
    return messages
