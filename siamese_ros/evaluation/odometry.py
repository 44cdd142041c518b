"""Odometry and camera extrinsics of a recording, from a TUM file or from its bag."""

import logging
from pathlib import Path

import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.evaluation.localisation_replay import OdometryReading
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.io.bags.bag import Bag
from siamese_ros.io.bags.source import BagSource
from siamese_ros.io.frames import Frame, Source
from siamese_ros.io.trajectories import read_poses
from siamese_ros.localisation.transform_buffer import ArcTimeline, TransformBuffer, parse_odometry

logger = logging.getLogger(__name__)

_ODOMETRY_TYPE, _TF_TYPE = "nav_msgs/msg/Odometry", "tf2_msgs/msg/TFMessage"
_ODOM_FRAME, _BASE_FRAME = "odom", "base_link"


def read_odometry(path: Path) -> ArcTimeline:
    """Read the TUM file `path`, omitting rows of NaN."""
    samples = read_poses(path).to_stamped_poses()
    return ArcTimeline(sample for sample in samples if not np.isnan(sample.pose[0, 0]))


class RecordedOdometry:
    """The odometry of one `source`.

    If `poses` is given, `name` is the file that they were read from. Otherwise `name` is a topic
    in the bag of `source`, which may be `/tf`.
    """

    def __init__(self, source: Source, name: str, poses: ArcTimeline | None = None) -> None:
        self._name, self._poses, self._transforms = name, poses, TransformBuffer()
        self._child_frame = _BASE_FRAME
        self._has_logged_default_extrinsics = False
        self.reading_count, self.last_error = 0, ""
        if isinstance(source, BagSource):
            self._read_bag(source.bag, "" if poses else name)
        elif not poses:
            raise InputError(f"--odometry-topic {name} requires every source to be a bag")

    def _read_bag(self, bag: Bag, odometry_topic: str) -> None:
        """Read TF and `odometry_topic` in one pass, because a pass decompresses most of `bag`."""
        if odometry_topic:
            odometry_topic = bag.resolve_topic(
                odometry_topic, (_ODOMETRY_TYPE, _TF_TYPE), "odometry"
            )
        poses = ArcTimeline()
        if bag.types.get(odometry_topic) == _ODOMETRY_TYPE:
            self._poses = poses
        for topic, message in bag.read_messages([odometry_topic, *bag.list_topics([_TF_TYPE])]):
            for pose_message in getattr(message, "transforms", [message] if message else []):
                try:
                    if bag.types[topic] == _TF_TYPE:
                        self._transforms.add_transform(
                            pose_message, static=topic.endswith("_static")
                        )
                    else:
                        poses.add_pose(parse_odometry(pose_message))
                        self._child_frame = pose_message.child_frame_id or _BASE_FRAME
                except InputError as error:
                    logger.warning("ignoring a pose on %s: %s", topic, error)

    def get_reading(self, frame: Frame) -> OdometryReading:
        """Return the odometry at `frame.stamp_ns`. If there is none, warn and omit the pose."""
        try:
            reading = self._interpolate_reading(frame)
        except InputError as error:
            self.last_error = f"no odometry from {self._name}: {error}"
            logger.warning("%s", self.last_error)
            return OdometryReading(None)
        self.reading_count += 1
        return reading

    def _interpolate_reading(self, frame: Frame) -> OdometryReading:
        transforms, stamp_ns = self._transforms, frame.stamp_ns
        base_frame = transforms.resolve_body_frame(self._child_frame, _BASE_FRAME)
        base_from_camera = transforms.lookup_extrinsics(base_frame, frame.frame_id, stamp_ns)
        if base_from_camera is None:
            if not self._has_logged_default_extrinsics:
                logger.info(
                    "no camera extrinsics are recorded; assuming a forward-facing camera at the "
                    "origin of %s",
                    base_frame,
                )
            self._has_logged_default_extrinsics = True
            base_from_camera = BODY_FROM_OPTICAL
        if not self._poses:
            odom_from_base = transforms.lookup_transform(_ODOM_FRAME, base_frame, stamp_ns)
            return OdometryReading(odom_from_base, base_from_camera)
        sample = self._poses.lookup_pose(stamp_ns)
        odom_from_base = sample.pose @ transforms.lookup_transform(
            self._child_frame, base_frame, stamp_ns
        )
        return OdometryReading(odom_from_base, base_from_camera, sample.covariance)
