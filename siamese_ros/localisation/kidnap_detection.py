"""Detects robot motion that the odometry did not measure."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from siamese_ros.geometry.se3 import compute_pose_magnitude
from siamese_ros.localisation.odometry import OdometryStep
from siamese_ros.matching import Result, TranslationDirection

MIN_KIDNAP_FRAMES = 5  # frames of visual translation with stationary odometry
_MIN_TRACKING_SIMILARITY = 0.5
_MIN_SAME_VIEW_COSINE = 0.97  # between global descriptors
_VIEW_CHANGING_MOTION = (2.0, 0.1)  # metres or radians from which a step can change the whole view
_MAX_STATIONARY_MOTION = (0.02, 0.02)  # metres and radians since the robot stopped


class Discontinuity(Enum):
    """The reason why an odometry step may differ from the true motion."""

    OCCLUSION = "tracking loss or a blank image while the odometry moves: usually an occlusion"
    POSE_JUMP = "an odometry jump, the end of a kidnap, or tracking loss while stationary"
    TIME_JUMP = "a timestamp jump: probably a different recording"


@dataclass(frozen=True)
class OdometryStatus:
    """The consistency of the odometry step to one frame with the images.

    If `same_view_frame` is set, the view is unchanged since that frame, so later discontinuities
    were false positives. `unmeasured_frame_count` counts frames of visual translation with
    stationary odometry.
    """

    discontinuity: Discontinuity | None = None
    same_view_frame: int | None = None
    unmeasured_frame_count: int = 0
    is_stationary: bool = False

    @property
    def is_kidnapped(self) -> bool:
        """Whether the camera is moving while the odometry is not."""
        return self.unmeasured_frame_count >= MIN_KIDNAP_FRAMES


class KidnapDetector:
    """A comparison of the odometry with the visual motion of every camera."""

    def __init__(self) -> None:
        self._motion_since_stop = np.eye(4)
        # The frame index and descriptor at the start of the current stop, by `frame_id`.
        self._views_at_stop: dict[str, tuple[int, np.ndarray]] = {}
        self._unmeasured_count = 0
        self._frame_ids: set[str] = set()

    def process_frame(self, result: Result, step: OdometryStep, frame_id: str) -> OdometryStatus:
        """Classify the odometry `step` to the frame of `result`, from the camera `frame_id`."""
        was_kidnapped, travel = self._unmeasured_count >= MIN_KIDNAP_FRAMES, result.motion.travel
        self._motion_since_stop = self._motion_since_stop @ step.motion
        has_moved = not np.less(
            compute_pose_magnitude(self._motion_since_stop), _MAX_STATIONARY_MOTION
        ).all()
        is_stationary = not (has_moved or step.is_pose_jump)
        if not is_stationary:
            self._motion_since_stop, self._views_at_stop = np.eye(4), {}
        if compute_pose_magnitude(step.motion)[0] > 1e-4 or travel is TranslationDirection.STILL:
            self._unmeasured_count = 0
        if is_stationary and travel in (
            TranslationDirection.FORWARD,
            TranslationDirection.BACKWARD,
        ):
            self._unmeasured_count += 1
        discontinuity = None
        if step.is_time_jump:
            discontinuity = Discontinuity.TIME_JUMP
        elif step.is_pose_jump or (was_kidnapped and self._unmeasured_count < MIN_KIDNAP_FRAMES):
            discontinuity = Discontinuity.POSE_JUMP
        if result.descriptor is None:
            return OdometryStatus(discontinuity, unmeasured_frame_count=self._unmeasured_count)

        is_similar = result.similarity and result.similarity.value >= _MIN_TRACKING_SIMILARITY
        tracking_lost = not is_similar and result.motion.shift_px is None
        is_small_step = np.less(compute_pose_magnitude(step.motion), _VIEW_CHANGING_MOTION).all()
        if not discontinuity and tracking_lost and is_small_step and frame_id in self._frame_ids:
            discontinuity = Discontinuity.POSE_JUMP if is_stationary else Discontinuity.OCCLUSION
        self._frame_ids.add(frame_id)
        current_view = result.frame, result.descriptor
        stop_frame, stop_descriptor = self._views_at_stop.setdefault(frame_id, current_view)
        is_same_view = stop_descriptor @ result.descriptor > _MIN_SAME_VIEW_COSINE
        return OdometryStatus(
            discontinuity,
            same_view_frame=stop_frame if is_same_view else None,
            unmeasured_frame_count=self._unmeasured_count,
            is_stationary=is_stationary,
        )
