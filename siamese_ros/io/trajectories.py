"""Readers of ground truth: poses from files or bags, and lists of matching frames."""

import itertools
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.geometry.timeline import MAX_STAMP_OFFSET_NS, StampedPose, Timeline
from siamese_ros.io.bags.bag import Bag
from siamese_ros.io.calibration.datasets import read_extrinsics
from siamese_ros.io.messages import get_stamp_ns
from siamese_ros.io.pose_columns import find_pose_columns, is_matrix_table
from siamese_ros.io.tables import read_table

log = logging.getLogger(__name__)

POSE_TYPES = (
    "nav_msgs/msg/Odometry",
    "geometry_msgs/msg/PoseStamped",
    "geometry_msgs/msg/PoseWithCovarianceStamped",
    "geometry_msgs/msg/TransformStamped",
)
_MIN_COVERAGE = 0.5  # fraction of the images
_MAX_POSITION_M = 1e9  # above this, path lengths lose the precision that evaluation requires
_ROTATION_TOLERANCE = 0.05
_EUROC_STATE_COLUMN_COUNT = 17


@dataclass(frozen=True, eq=False)
class Trajectory:
    """World-from-sensor poses: matrices (N, 3, 4), or stamps (N,) with x y z qx qy qz qw (N, 7).

    `sensor_from_body` (4, 4) is set for data set ground truth whose sensor is not the camera.
    """

    name: str
    values: np.ndarray
    stamps_ns: np.ndarray | None = None
    sensor_from_body: np.ndarray | None = None

    def check_count(self, image_count: int) -> None:
        """Raise `InputError` if the poses have no stamps and their count is not `image_count`."""
        if self.stamps_ns is None and len(self.values) != image_count:
            raise InputError(f"{self.name} has {len(self.values)} poses for {image_count} images")

    def interpolate_poses(self, stamps_ns: list[int | None]) -> np.ndarray:
        """Return the poses (N, 3, 4) at `stamps_ns`, with NaN where no pose is available."""
        if self.stamps_ns is None:
            self.check_count(len(stamps_ns))
            return self.values
        stamp_by_index = {
            index: stamp for index, stamp in enumerate(stamps_ns) if stamp is not None
        }
        query_stamps_ns = np.array([*stamp_by_index.values()] or [0], np.int64)
        self._check_coverage(query_stamps_ns, len(stamps_ns))
        timeline = Timeline(self.to_stamped_poses(query_stamps_ns))
        poses = np.full((len(stamps_ns), 3, 4), np.nan)
        for index, stamp_ns in stamp_by_index.items():
            with suppress(InputError):
                poses[index] = timeline.lookup_pose(stamp_ns).pose[:3]
        has_pose = np.isfinite(poses).all(axis=(1, 2))
        if not has_pose.any():
            raise InputError(f"{self.name} has no pose at any image timestamp")
        if has_pose.mean() < _MIN_COVERAGE:  # e.g. ground truth for the start and end only
            log.warning("%s has poses for %d of %d images", self.name, has_pose.sum(), len(poses))
        return poses

    def _check_coverage(self, times_ns: np.ndarray, image_count: int) -> None:
        assert self.stamps_ns is not None
        if len(times_ns) > 1 and np.ptp(times_ns) == 0:
            raise InputError(
                f"{self.name} cannot be associated with images that all have "
                f"the timestamp {times_ns[0] / 1e9:.3f} s"
            )
        start_ns, end_ns = self.stamps_ns.min(), self.stamps_ns.max()
        covered_count = np.sum(
            (start_ns - MAX_STAMP_OFFSET_NS <= times_ns)
            & (times_ns <= end_ns + MAX_STAMP_OFFSET_NS)
        )
        if covered_count < _MIN_COVERAGE * image_count:
            raise InputError(
                f"{self.name} covers only {covered_count} of {image_count} images "
                f"(minimum {_MIN_COVERAGE:.0%}): "
                f"the poses span {start_ns / 1e9:.3f} to {end_ns / 1e9:.3f} s, "
                f"and the images {times_ns.min() / 1e9:.3f} to {times_ns.max() / 1e9:.3f} s"
            )

    def to_stamped_poses(self, query_stamps_ns: np.ndarray | None = None) -> list[StampedPose]:
        """Return all poses, or those adjacent to `query_stamps_ns`, sorted by timestamp.

        A pose that the source marks as missing is NaN.
        """
        from scipy.spatial.transform import Rotation  # slow to import, and rarely required

        if self.stamps_ns is None:
            raise InputError(f"{self.name} has no stamps; expected `seconds x y z qx qy qz qw`")
        stamps, rows = np.unique(self.stamps_ns, return_index=True)
        if query_stamps_ns is not None:
            upper_indices = np.searchsorted(stamps, query_stamps_ns)
            adjacent = np.unique(np.clip([upper_indices - 1, upper_indices], 0, len(stamps) - 1))
            stamps, rows = stamps[adjacent], rows[adjacent]
        values, poses = self.values[rows], np.tile(np.eye(4), (len(rows), 1, 1))
        is_valid = np.isfinite(values).all(axis=1)
        quaternions = np.where(is_valid[:, None], values[:, 3:], 1)
        poses[:, :3] = np.dstack([Rotation.from_quat(quaternions).as_matrix(), values[:, :3]])
        poses[~is_valid] = np.nan
        return list(map(StampedPose, stamps.tolist(), poses))


def read_poses(path: Path) -> Trajectory:
    """Read a KITTI file (one 3x4 matrix per image), a TUM file (seconds x y z qx qy qz qw), or
    any table whose header names those eight columns."""
    table = read_table(path)
    if is_matrix_table(table):
        return _make_matrix_trajectory(str(path), table.parse_floats().reshape(-1, 3, 4))
    time_column, pose_columns, scales = find_pose_columns(table)
    stamps_ns = table.parse_stamps_ns(time_column)
    values = table.parse_floats(pose_columns, allow_nan_rows=True) * scales
    trajectory = _make_stamped_trajectory(str(path), values, stamps_ns)
    sensor_from_body = _find_sensor_from_body(path.resolve(), table.column_count)
    return replace(trajectory, sensor_from_body=sensor_from_body)


def _find_sensor_from_body(path: Path, column_count: int) -> np.ndarray | None:
    """Return the extrinsics for EuRoC and TUM-VI poses: of the IMU, or from `sensor.yaml`."""
    is_asl = path.name == "data.csv" and (path.parent.parent / "cam0").is_dir()
    sensor_path = path.parent / "sensor.yaml"
    has_sensor_file = is_asl and sensor_path.is_file()
    if has_sensor_file and (body_from_sensor := read_extrinsics(sensor_path)) is not None:
        return np.linalg.inv(body_from_sensor)
    is_imu = is_asl or path.name == "gt_imu.csv" or column_count == _EUROC_STATE_COLUMN_COUNT
    return np.eye(4) if is_imu else None


def read_pose_topic(bags: list[Bag], topic: str) -> Trajectory:
    """Read the odometry, pose or transform messages on `topic` from all `bags`."""
    stamps_ns, values = [], []
    streams = (bag.read_messages([bag.resolve_topic(topic, POSE_TYPES, "pose")]) for bag in bags)
    for _, message in itertools.chain.from_iterable(streams):
        if message is None:
            continue
        if hasattr(message, "transform"):
            position, q = message.transform.translation, message.transform.rotation
        else:
            pose = getattr(message.pose, "pose", message.pose)
            position, q = pose.position, pose.orientation
        stamps_ns.append(get_stamp_ns(message))
        values.append([position.x, position.y, position.z, q.x, q.y, q.z, q.w])
    name = f"{bags[0].path}: {topic}"
    return _make_stamped_trajectory(name, np.reshape(values, (-1, 7)), stamps_ns)


def _make_matrix_trajectory(name: str, poses: np.ndarray) -> Trajectory:
    rotations = poses[..., :3]
    rotation_errors = abs(rotations @ rotations.swapaxes(1, 2) - np.eye(3)).max(axis=(1, 2))
    _check_poses(name, rotation_errors, poses[..., 3])
    # A global reflection does not affect evaluation, so only mixed handedness is an error.
    handedness = np.sign(np.linalg.det(rotations))
    _reject_invalid_poses(handedness != np.median(handedness), name, "has inconsistent handedness")
    return Trajectory(name, poses)


def _make_stamped_trajectory(name: str, values: np.ndarray, stamps_ns: list[int]) -> Trajectory:
    if not len(values):
        raise InputError(f"{name} has no readable pose")
    quaternion_norms = np.linalg.norm(values[:, 3:].clip(-2, 2), axis=1)  # clipped against overflow
    quaternion_norms[np.isnan(values).all(axis=1)] = 1  # TUM mono marks missing poses with NaN
    _check_poses(name, abs(quaternion_norms - 1), values[:, :3])
    return Trajectory(name, values, np.array(stamps_ns, np.int64))


def _check_poses(name: str, rotation_errors: np.ndarray, positions: np.ndarray) -> None:
    """Validate the poses. NaN `positions` are allowed: topics use them to mark a missing pose."""
    reason = f"has an invalid rotation (normalisation tolerance {_ROTATION_TOLERANCE})"
    _reject_invalid_poses(~(rotation_errors < _ROTATION_TOLERANCE), name, reason)
    is_too_far = np.nan_to_num(abs(positions)).max(axis=1) > _MAX_POSITION_M
    _reject_invalid_poses(is_too_far, name, f"is over {_MAX_POSITION_M:,.0f} m from the origin")


def _reject_invalid_poses(is_invalid: np.ndarray, name: str, reason: str) -> None:
    if is_invalid.any():
        raise InputError(f"{name}: pose {is_invalid.argmax() + 1} {reason}")


def read_matches(path: Path) -> np.ndarray:
    """Read pairs (N, 2) of frame indices, with the larger index first regardless of file order."""
    table = read_table(path)
    table.check_column_count(2)
    for pair in zip(table.parse_decimals(0), table.parse_decimals(1), strict=True):
        for index in pair:
            if not 0 <= index < 2**53 or index != int(index):
                raise InputError(f"{path}: frame index {index:.24g} is not an integer in [0, 2^53)")
        if pair[0] == pair[1]:
            raise InputError(
                f"{path} matches frame {int(pair[0])} with itself; "
                "frame indices are consecutive across all sources"
            )
    return np.sort(table.parse_floats().astype(np.int64))[:, ::-1]
