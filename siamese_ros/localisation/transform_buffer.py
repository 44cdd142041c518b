"""Buffers odometry, `/tf` and `/tf_static`. It does not import ROS, so it also works on bags."""

import math
from typing import Any

import gtsam
import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.geometry.se3 import (
    MAX_TRANSLATION_M,
    compute_pose_magnitude,
    compute_relative_pose,
    make_transform,
    se3_exp,
    se3_log,
)
from siamese_ros.geometry.timeline import StampedPose, Timeline
from siamese_ros.io.messages import get_stamp_ns

_MAX_FRAMES = 10_000
_MAX_SPEEDS = (100.0, 30.0)  # m/s and rad/s, above which a step is a jump


def parse_pose(position: Any, orientation: Any) -> np.ndarray:
    """Return the matrix (4, 4) for the `position` and `orientation` of a ROS pose or transform."""
    quaternion = np.array([orientation.w, orientation.x, orientation.y, orientation.z])
    translation, length = np.array([position.x, position.y, position.z]), math.hypot(*quaternion)
    if not (abs(length - 1) < 0.05 and math.hypot(*translation) < MAX_TRANSLATION_M):
        raise InputError(
            f"a pose has the position {translation} and a quaternion of length {length:.3g}; "
            f"expected finite numbers within {MAX_TRANSLATION_M:g} m, and a length of 1"
        )
    return make_transform(gtsam.Rot3.Quaternion(*quaternion / length).matrix(), translation)


def parse_odometry(message: Any) -> StampedPose:
    """Return the stamp, pose (4, 4) and covariance (6, 6) of the `Odometry` `message`."""
    pose = parse_pose(message.pose.pose.position, message.pose.pose.orientation)
    return StampedPose(get_stamp_ns(message), pose, np.array(message.pose.covariance).reshape(6, 6))


class ArcTimeline(Timeline):
    """A timeline that interpolates at constant twist, as wheels move, and never across a jump."""

    def _interpolate_pose(
        self, first: StampedPose, last: StampedPose, fraction: float
    ) -> np.ndarray | None:
        motion, elapsed_s = (
            compute_relative_pose(first.pose, last.pose),
            (last.stamp_ns - first.stamp_ns) / 1e9,
        )
        if (np.divide(compute_pose_magnitude(motion), elapsed_s) < _MAX_SPEEDS).all():
            return first.pose @ se3_exp(fraction * se3_log(motion))
        return None


class TransformBuffer:
    """A tree of coordinate frames, which retains dynamic transforms for `retention_s` seconds."""

    def __init__(self, retention_s: float | None = None) -> None:
        self._retention_s = retention_s
        self._edges: dict[str, tuple[str, Timeline | np.ndarray]] = {}  # parent and pose, by child

    def add_transform(self, message: Any, static: bool) -> None:
        """Add the `TransformStamped` `message`, which is from `/tf_static` if `static`."""
        parent, child = message.header.frame_id.lstrip("/"), message.child_frame_id.lstrip("/")
        if child not in self._edges and len(self._edges) >= _MAX_FRAMES:
            raise InputError(f"frame {child!r} exceeds the limit of {_MAX_FRAMES:,} frames")
        if not (parent and child) or child in self._get_path_to_root(parent):
            raise InputError(
                f"the transform from {parent!r} to {child!r} has an empty frame or creates a cycle"
            )
        pose = parse_pose(message.transform.translation, message.transform.rotation)
        previous_parent, edge = self._edges.get(child, ("", None))
        if static:
            edge = pose
        else:
            if previous_parent != parent or not isinstance(edge, Timeline):
                edge = ArcTimeline(retention_s=self._retention_s)
            edge.add_pose(StampedPose(get_stamp_ns(message), pose))
        self._edges[child] = parent, edge

    def are_connected(self, target: str, source: str) -> bool:
        """Return whether the frames `target` and `source` have the same root."""
        return self._get_path_to_root(target)[-1] == self._get_path_to_root(source)[-1]

    def lookup_transform(self, target: str, source: str, stamp_ns: int) -> np.ndarray:
        """Return `target_from_source` (4, 4) at `stamp_ns`."""
        if not self.are_connected(target, source):
            raise InputError(f"no transform leads from {target!r} to {source!r}")
        poses = [np.eye(4), np.eye(4)]
        for index, branch in enumerate(self._get_branches(target, source)):
            for child in branch:
                poses[index] = self._get_parent_from_child(child, stamp_ns) @ poses[index]
        return compute_relative_pose(*poses)

    def resolve_body_frame(self, odometry_child: str, base: str) -> str:
        """Return `base` if it is connected to `odometry_child`, and otherwise `odometry_child`."""
        return base if self.are_connected(odometry_child, base) else odometry_child.lstrip("/")

    def lookup_extrinsics(self, body: str, camera: str, stamp_ns: int) -> np.ndarray | None:
        """Return `base_from_camera` (4, 4), or None if `camera` is `body` or is disconnected."""
        is_available = camera.lstrip("/") != body and self.are_connected(body, camera)
        return self.lookup_transform(body, camera, stamp_ns) if is_available else None

    def get_latest_stamp_ns(self, target: str, source: str) -> int | None:
        """Return the latest stamp common to all dynamic transforms between the frames, if any."""
        if not self.are_connected(target, source):
            return None
        branches = self._get_branches(target, source)
        edges = (self._edges[child][1] for branch in branches for child in branch)
        spans = (edge.span_ns for edge in edges if isinstance(edge, Timeline))
        return min((span[1] for span in spans if span), default=None)

    def _get_branches(self, target: str, source: str) -> list[list[str]]:
        """Return the paths from `target` and `source` up to, but excluding, the common ancestor."""
        paths = self._get_path_to_root(target), self._get_path_to_root(source)
        common_ancestors = set(paths[0]) & set(paths[1])
        return [[frame for frame in path if frame not in common_ancestors] for path in paths]

    def _get_path_to_root(self, frame: str) -> list[str]:
        path = [frame.lstrip("/")]
        while edge := self._edges.get(path[-1]):
            path.append(edge[0])
        return path

    def _get_parent_from_child(self, child: str, stamp_ns: int) -> np.ndarray:
        parent, edge = self._edges[child]
        try:
            return edge.lookup_pose(stamp_ns).pose if isinstance(edge, Timeline) else edge
        except InputError as error:
            message = f"lookup of the transform from {parent!r} to {child!r} failed: {error}"
            raise InputError(message) from error
