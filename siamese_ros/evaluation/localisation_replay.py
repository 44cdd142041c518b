"""Replay of frames and odometry through a `Localiser`, recording the trajectories."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from siamese_ros.evaluation.replay import ReplayLog, replay_frames
from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.rectification import RightImage
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.io.frames import Frame, UnreadableFrame
from siamese_ros.localisation import LocalisationResult, Localiser
from siamese_ros.localisation.pose_filter import Anchor
from siamese_ros.matching import Result

_NAN_POSE = np.full((4, 4), np.nan)


@dataclass(frozen=True, eq=False)
class OdometryReading:
    """The odometry and camera extrinsics of one frame, as arguments for `Localiser.process`."""

    odom_from_base: np.ndarray | None
    base_from_camera: np.ndarray = field(default_factory=BODY_FROM_OPTICAL.copy)
    covariance: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class ReplayTrajectories:
    """Base poses (N, 4, 4), NaN if unknown: from odometry, as published, and after optimisation."""

    odometry: np.ndarray
    live: np.ndarray
    final: np.ndarray


def replay_with_odometry(
    localiser: Localiser,
    frames: Iterable[Frame | UnreadableFrame],
    get_odometry: Callable[[int, Frame], OdometryReading],
    on_result: Callable[[Frame, Result], None] = lambda *_: None,
) -> tuple[ReplayLog, ReplayTrajectories]:
    """Replay `frames` through `localiser`, with odometry from `get_odometry(index, frame)`."""
    states: dict[int, tuple[np.ndarray | None, np.ndarray | None, Anchor | None]] = {}

    def localise_frame(
        index: int, frame: Frame, camera: Camera | None, right: RightImage | None
    ) -> Result:
        reading = get_odometry(index, frame)
        estimate: LocalisationResult = localiser.process(
            frame.image,
            frame.stamp_ns,
            reading.odom_from_base,
            camera,
            frame.depth,
            frame_id=frame.frame_id,
            right_image=right,
            base_from_camera=reading.base_from_camera,
            odom_covariance=reading.covariance,
        )
        states[index] = reading.odom_from_base, estimate.map_from_base, estimate.anchor
        return estimate.result

    log = replay_frames(localiser.matcher, frames, on_result, localise_frame)
    localiser.optimise()
    trajectories = np.tile(_NAN_POSE, (3, len(log.entries), 1, 1))
    for index, (odometry_pose, live_pose, anchor) in states.items():
        poses = odometry_pose, live_pose, localiser.get_pose_at(anchor) if anchor else None
        for trajectory, pose in zip(trajectories, poses, strict=True):
            trajectory[index] = _NAN_POSE if pose is None else pose
    return log, ReplayTrajectories(*trajectories)
