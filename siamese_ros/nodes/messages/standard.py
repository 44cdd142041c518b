"""Conversion of arrays, stamps and calibrations to standard ROS messages."""

import array

import cv2
import numpy as np
from builtin_interfaces.msg import Time
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header

from siamese_ros.errors import InputError
from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.stereo_calibration import RigCalibration


def to_time(stamp_ns: int) -> Time:
    """Convert `stamp_ns` to a ROS time without rounding."""
    sec, nanosec = divmod(stamp_ns, 10**9)
    if not -(2**31) <= sec < 2**31:
        raise InputError(f"the stamp is {sec} s; expected {-(2**31)} to {2**31 - 1} s in a message")
    return Time(sec=sec, nanosec=nanosec)


def to_header(stamp_ns: int, frame_id: str) -> Header:
    """Create a header from `stamp_ns` and `frame_id`."""
    return Header(stamp=to_time(stamp_ns), frame_id=frame_id)


def to_image(pixels: np.ndarray, header: Header, encoding: str = "") -> Image:
    """Convert `pixels`. `encoding` is required unless they are 8- or 16-bit greyscale or BGR."""
    pixels = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("<"))
    data = array.array("B")  # rclpy validates any different sequence type byte by byte
    data.frombytes(pixels.data.cast("B"))
    return Image(
        header=header,
        height=pixels.shape[0],
        width=pixels.shape[1],
        encoding=encoding or f"{'bgr' if pixels.ndim == 3 else 'mono'}{8 * pixels.itemsize}",
        step=pixels[0].nbytes,
        data=data,
    )


def to_depth_image(depth: np.ndarray, header: Header) -> Image:
    """Convert `depth` to `16UC1` if it is uint16, otherwise to `32FC1` in metres."""
    if depth.dtype == np.uint16:
        return to_image(depth, header, "16UC1")
    return to_image(depth.astype(np.float32, copy=False), header, "32FC1")


def to_camera_info(camera: Camera, header: Header) -> CameraInfo:
    """Convert `camera` to the calibration message for unrectified images."""
    return CameraInfo(
        header=header,
        width=camera.width,
        height=camera.height,
        distortion_model=camera.distortion_model,
        d=list(camera.distortion or [0.0] * 5),
        k=camera.matrix.ravel(),
        r=np.eye(3).ravel(),
        p=np.column_stack([camera.matrix, np.zeros(3)]).ravel(),
    )


def to_stereo_infos(rig: RigCalibration, header: Header) -> tuple[CameraInfo, CameraInfo]:
    """Convert `rig` to the left and right calibration messages, with its extrinsics in R and P."""
    baseline_m = np.linalg.norm(rig.far_position_m)
    x_axis = rig.far_position_m / baseline_m
    y_axis = np.array([-x_axis[1], x_axis[0], 0]) / np.hypot(*x_axis[:2])
    rectified_from_left = np.array([x_axis, y_axis, np.cross(x_axis, y_axis)])
    left, right = to_camera_info(rig.near, header), to_camera_info(rig.far, header)
    left.r = rectified_from_left.ravel()
    right.r = (rectified_from_left @ cv2.Rodrigues(np.array(rig.rotation))[0].T).ravel()
    right.p[3] = -rig.far.fx * baseline_m
    return left, right
