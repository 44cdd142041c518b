"""The matcher's result types. Stamps are integer nanoseconds, and poses use optical frames."""

import math
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.pose import Pose
from siamese_ros.mapping.keyframe import Keyframe

MIN_YAW_RATE_DEG_PER_S = 10


class TranslationDirection(IntEnum):
    """The direction of translation along the optical axis, with the values of `MotionHint`."""

    UNKNOWN = 0
    STILL = 1
    FORWARD = 2
    BACKWARD = 3


class YawDirection(IntEnum):
    """The direction of yaw above `MIN_YAW_RATE_DEG_PER_S`, with the values of `MotionHint`."""

    UNKNOWN = 0
    NONE = 1
    LEFT = 2
    RIGHT = 3


@dataclass(frozen=True, eq=False)
class Similarity:
    """The similarity of two images, from 0 to 1. `phi` (N, N) is their correlation distribution."""

    value: float
    divergence: float
    phi: np.ndarray = field(repr=False)


@dataclass(frozen=True, eq=False)
class Motion:
    """The ego-motion since the previous frame. The rotation (3, 3) requires a calibration."""

    travel: TranslationDirection = TranslationDirection.UNKNOWN
    turn: YawDirection = YawDirection.UNKNOWN
    shift_px: tuple[float, float] | None = None
    expansion: float | None = None
    previous_from_current: np.ndarray | None = None
    confidence: float = 0.0

    @property
    def yaw_pitch_roll_deg(self) -> tuple[float, float, float] | None:
        """The rotation in REP 103 body axes, where yaw to the left is positive."""
        rotation = self.previous_from_current
        return None if rotation is None else compute_body_angles_deg(rotation)


def compute_body_angles_deg(rotation: np.ndarray) -> tuple[float, float, float]:
    """Return REP 103 yaw, pitch and roll for a `rotation` (3, 3) between optical frames."""
    yaw = math.atan2(-rotation[0, 2], rotation[2, 2])
    pitch = math.atan2(rotation[1, 2], math.hypot(rotation[1, 0], rotation[1, 1]))
    roll = math.atan2(rotation[1, 0], rotation[1, 1])
    return math.degrees(yaw), math.degrees(pitch), math.degrees(roll)


@dataclass(frozen=True)
class Match:
    """The best earlier keyframe, accepted or not, and the probability that it is correct."""

    keyframe: Keyframe
    score: float


@dataclass(frozen=True)
class LoopClosure:
    """An accepted match, for the current frame or an earlier one. A revisit has one `revisit_id`.

    `inlier_points` (N, 2, 2) has each inlier's (x, y) in the query and in the match, from 0 to 1.
    `query_camera`, like a keyframe's camera, is for the image at the working size.
    """

    match: Keyframe
    score: float
    inliers: int
    match_from_query: Pose | None
    revisit_id: int
    first_in_event: bool
    query_frame: int
    query_stamp_ns: int
    query_frame_id: str
    query_keyframe: Keyframe | None
    query_camera: Camera | None = field(repr=False)
    inlier_points: np.ndarray = field(repr=False, compare=False)


@dataclass(frozen=True, eq=False)
class Result:
    """The output for one image. `keyframe` is set if the image became a keyframe.

    `descriptor` is that of `keyframe`, or else of the keyframe candidate that represents the image.
    A blank image has no similarity or descriptor, and the next image has no similarity.
    `loops` has all closures that this image confirmed, oldest first. A `frozen` image is identical
    to the previous one. `problems` has warnings about inputs that were processed nonetheless.
    """

    frame: int
    stamp_ns: int
    previous_stamp_ns: int | None = None
    similarity: Similarity | None = None
    motion: Motion = field(default_factory=Motion)
    descriptor: np.ndarray | None = field(default=None, repr=False)
    keyframe: Keyframe | None = None
    match: Match | None = None
    loops: tuple[LoopClosure, ...] = ()
    frozen: bool = False
    problems: tuple[str, ...] = ()

    @property
    def loop(self) -> LoopClosure | None:
        """The closure whose query is this frame, if it is already confirmed."""
        return self.loops[-1] if self.loops and self.loops[-1].query_frame == self.frame else None
