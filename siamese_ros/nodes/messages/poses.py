"""Conversion of poses (4, 4) to standard ROS messages."""

import numpy as np
from geometry_msgs.msg import (
    Point,
    Pose,
    PoseWithCovariance,
    PoseWithCovarianceStamped,
    Quaternion,
    Transform,
    TransformStamped,
    Vector3,
)
from std_msgs.msg import Header

from siamese_ros.geometry.rotations import quaternion_from_matrix


def to_quaternion(rotation: np.ndarray | None) -> Quaternion:
    """Convert `rotation` (3, 3) to a quaternion. None gives NaN components."""
    x, y, z, w = [np.nan] * 4 if rotation is None else quaternion_from_matrix(rotation).tolist()
    return Quaternion(x=x, y=y, z=z, w=w)


def to_point(position: np.ndarray | None) -> Point:
    """Convert `position` (3,) to a point. None gives NaN components."""
    x, y, z = [np.nan] * 3 if position is None else position.tolist()
    return Point(x=x, y=y, z=z)


def to_pose(pose: np.ndarray) -> Pose:
    """Convert `pose` (4, 4) to an unstamped pose."""
    return Pose(position=to_point(pose[:3, 3]), orientation=to_quaternion(pose[:3, :3]))


def to_pose_with_covariance(
    pose: np.ndarray, covariance: np.ndarray, header: Header
) -> PoseWithCovarianceStamped:
    """Convert `pose` (4, 4) and `covariance` (6, 6), in ROS order, to a stamped message."""
    estimate = PoseWithCovariance(pose=to_pose(pose), covariance=covariance.ravel())
    return PoseWithCovarianceStamped(header=header, pose=estimate)


def to_transform(parent_from_child: np.ndarray, header: Header, child: str) -> TransformStamped:
    """Convert `parent_from_child` (4, 4) to a transform whose parent is `header.frame_id`."""
    x, y, z = parent_from_child[:3, 3].tolist()
    rotation = to_quaternion(parent_from_child[:3, :3])
    transform = Transform(translation=Vector3(x=x, y=y, z=z), rotation=rotation)
    return TransformStamped(header=header, child_frame_id=child, transform=transform)
