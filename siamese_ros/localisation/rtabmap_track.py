"""Stores hours of odometry, because the match of a loop closure can be that old."""

from contextlib import suppress
from typing import Any

import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.geometry.se3 import compute_relative_pose
from siamese_ros.geometry.timeline import MAX_GAP_NS, StampedPose
from siamese_ros.io.messages import get_frame_id, get_stamp_ns
from siamese_ros.localisation.odometry import OdometryIntegrator
from siamese_ros.localisation.transform_buffer import ArcTimeline, TransformBuffer

_MIN_POSE_INTERVAL_NS = 30_000_000
_TRANSFORM_RETENTION_S = 10


class OdometryHistory:
    """The base poses of the last `retention_s` seconds, and a short buffer of all transforms."""

    def __init__(self, odom_frame: str, base_frame: str, retention_s: float) -> None:
        self.odom_frame, self.base_frame = odom_frame.lstrip("/"), base_frame.lstrip("/")
        self._buffer = TransformBuffer(_TRANSFORM_RETENTION_S)
        self._poses = ArcTimeline(retention_s=retention_s)
        self._integrator = OdometryIntegrator()
        self._jump_intervals_ns: list[tuple[int, int]] = []  # ambiguous after a jump or a reset

    @property
    def warning_message(self) -> str:
        """A warning if no odometry has been received, and an empty string otherwise."""
        if self._poses.span_ns:
            return ""
        return f"no transform from {self.odom_frame!r} to {self.base_frame!r} was received on /tf"

    def add_transform(self, message: Any, static: bool) -> None:
        """Add the `TransformStamped` `message`, which is from `/tf_static` if `static`."""
        self._buffer.add_transform(message, static)
        if not static and get_frame_id(message) == self.odom_frame:
            with suppress(InputError):  # the chain to `base_frame` may still be incomplete
                stamp_ns = get_stamp_ns(message)
                pose = self._buffer.lookup_transform(self.odom_frame, self.base_frame, stamp_ns)
                self._store_pose(stamp_ns, pose)

    def _store_pose(self, stamp_ns: int, pose: np.ndarray) -> None:
        span = self._poses.span_ns
        if span and -MAX_GAP_NS <= stamp_ns - span[1] < _MIN_POSE_INTERVAL_NS:
            return
        step = self._integrator.compute_step(pose, stamp_ns, None)
        if span and (step.is_pose_jump or stamp_ns < span[1]):
            self._jump_intervals_ns.append((min(stamp_ns, span[1]), max(stamp_ns, span[1])))
        self._poses.add_pose(StampedPose(stamp_ns, pose))

    def get_pose(self, stamp_ns: int) -> np.ndarray:
        """Return `odom_from_base` (4, 4) at `stamp_ns`."""
        try:
            return self._poses.lookup_pose(stamp_ns).pose
        except InputError as error:
            raise InputError(self.warning_message or f"odometry lookup failed: {error}") from error

    def get_motion(self, from_ns: int, to_ns: int) -> np.ndarray:
        """Return the base pose (4, 4) at `to_ns`, relative to the base pose at `from_ns`."""
        earlier_ns, later_ns = sorted((from_ns, to_ns))
        if any(start < later_ns and earlier_ns < end for start, end in self._jump_intervals_ns):
            raise InputError(f"the odometry or its clock jumped near {earlier_ns / 1e9:.3f} s")
        return compute_relative_pose(self.get_pose(from_ns), self.get_pose(to_ns))

    def get_extrinsics(self, frame_id: str, stamp_ns: int) -> np.ndarray:
        """Return `base_from_camera` (4, 4) for the camera `frame_id` at `stamp_ns`."""
        return self._buffer.lookup_transform(self.base_frame, frame_id, stamp_ns)
