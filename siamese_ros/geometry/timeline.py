"""A time series of poses, interpolated at image stamps."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from siamese_ros.errors import InputError

MAX_GAP_NS = 1_500_000_000  # for interpolation; a larger backward jump is a clock reset
MAX_STAMP_OFFSET_NS = 50_000_000  # from the nearest pose, where interpolation is not possible


@dataclass(frozen=True, eq=False, slots=True)
class StampedPose:
    """A pose (4, 4), with an optional covariance (6, 6) in ROS order."""

    stamp_ns: int
    pose: np.ndarray
    covariance: np.ndarray | None = None


class Timeline:
    """The poses of one coordinate frame.

    If `retention_s` is set, older poses are discarded, and a clock reset discards all poses.
    """

    def __init__(self, poses: Iterable[StampedPose] = (), retention_s: float | None = None) -> None:
        """Store `poses`, whose stamps must be strictly increasing."""
        self._poses, self._retention_ns = list(poses), retention_s and round(retention_s * 1e9)

    @property
    def span_ns(self) -> tuple[int, int] | None:
        """The first and the last stamp."""
        return (self._poses[0].stamp_ns, self._poses[-1].stamp_ns) if self._poses else None

    def add_pose(self, pose: StampedPose) -> None:
        """Insert `pose`, which may be out of order. It replaces a pose with the same stamp."""
        if self._retention_ns and (span := self.span_ns):
            if pose.stamp_ns < span[1] - MAX_GAP_NS:
                self._poses.clear()
            elif span[0] < pose.stamp_ns - 2 * self._retention_ns:
                del self._poses[: self._find_insertion_index(pose.stamp_ns - self._retention_ns)]
        index = self._find_insertion_index(pose.stamp_ns)
        self._poses.insert(index, pose)
        if index + 1 < len(self._poses) and self._poses[index + 1].stamp_ns == pose.stamp_ns:
            del self._poses[index + 1]

    def _find_insertion_index(self, stamp_ns: int) -> int:
        return bisect.bisect_left(self._poses, stamp_ns, key=lambda pose: pose.stamp_ns)

    def lookup_pose(self, stamp_ns: int) -> StampedPose:
        """Interpolate at `stamp_ns`, or else return a pose within `MAX_STAMP_OFFSET_NS` of it."""
        if not (span := self.span_ns):
            raise InputError("no pose has been received")
        index = self._find_insertion_index(stamp_ns)
        neighbours = self._poses[max(index - 1, 0) : index + 1]
        first, last = neighbours[0], neighbours[-1]
        nearest = min(neighbours, key=lambda neighbour: abs(neighbour.stamp_ns - stamp_ns))
        if first.stamp_ns < stamp_ns < last.stamp_ns <= first.stamp_ns + MAX_GAP_NS:
            fraction = (stamp_ns - first.stamp_ns) / (last.stamp_ns - first.stamp_ns)
            if (pose := self._interpolate_pose(first, last, fraction)) is not None:
                return StampedPose(stamp_ns, pose, nearest.covariance)
        if abs(nearest.stamp_ns - stamp_ns) <= MAX_STAMP_OFFSET_NS:
            return nearest
        raise InputError(
            f"no pose is within {MAX_STAMP_OFFSET_NS / 1e6:g} ms of the image stamp "
            f"{stamp_ns / 1e9:.3f} s; the poses span {span[0] / 1e9:.3f} to {span[1] / 1e9:.3f} s"
        )

    def _interpolate_pose(
        self, first: StampedPose, last: StampedPose, fraction: float
    ) -> np.ndarray | None:
        """Interpolate the translation linearly, as tf2 and evo do. Return None for a NaN pose."""
        pose = first.pose + fraction * (last.pose - first.pose)
        if np.isnan(pose).any():
            return None
        rotation_vector = cv2.Rodrigues(first.pose[:3, :3].T @ last.pose[:3, :3])[0]
        pose[:3, :3] = first.pose[:3, :3] @ cv2.Rodrigues(fraction * rotation_vector)[0]
        return pose
