"""Replay of frames through a `Matcher`, recording the per-frame results."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.geometry.rectification import RightImage, StereoError, process_with_fallback
from siamese_ros.io.frames import Frame, UnreadableFrame
from siamese_ros.matching import (
    Camera,
    LoopClosure,
    Matcher,
    Result,
    TranslationDirection,
    YawDirection,
)
from siamese_ros.matching.matcher import MAX_CAMERAS

logger = logging.getLogger(__name__)

_MAX_DESCRIPTOR_COUNT = 600
_EMPTY_POINTS = np.empty((0, 2, 2), np.float32)


@dataclass(frozen=True, slots=True)
class FrameRecord:
    """The result of one frame, small enough to retain for a sequence of any length.

    `frame`, `match` and `decided_at` are frame indices, and `keyframe` is a keyframe id.
    """

    frame: int
    stamp_ns: int | None
    latency_ms: float | None = None  # None for an unreadable frame.
    similarity: float | None = None
    travel: TranslationDirection = TranslationDirection.UNKNOWN
    turn: YawDirection = YawDirection.UNKNOWN
    yaw_pitch_roll_deg: tuple[float, float, float] | None = None
    keyframe: int | None = None
    match: int | None = None
    match_session_id: int | None = None
    score: float | None = None
    loop: LoopClosure | None = None
    decided_at: int | None = None


@dataclass
class ReplayLog:
    """The frame records of one session, and the descriptors of every `stride`-th frame."""

    session_id: int
    entries: list[FrameRecord] = field(default_factory=list)
    descriptors: dict[int, np.ndarray] = field(default_factory=dict)
    stride: int = 1

    def add_result(self, result: Result, latency_ms: float) -> None:
        """Append a record for `result`, and update the records of its loop closures' queries."""
        entry = FrameRecord(
            frame=result.frame,
            stamp_ns=result.stamp_ns,
            latency_ms=latency_ms,
            similarity=result.similarity.value if result.similarity else None,
            travel=result.motion.travel,
            turn=result.motion.turn,
            yaw_pitch_roll_deg=result.motion.yaw_pitch_roll_deg,
            keyframe=result.keyframe.id if result.keyframe else None,
        )
        if match := result.match:
            keyframe = match.keyframe
            entry = replace(
                entry, match=keyframe.frame, match_session_id=keyframe.run, score=match.score
            )
        self.entries.append(entry)
        for loop in result.loops:  # A delayed loop closure overwrites its query's best match.
            if (entry_index := loop.query_frame - self.entries[0].frame) < 0:
                continue
            self.entries[entry_index] = replace(
                self.entries[entry_index],
                match=loop.match.frame,
                match_session_id=loop.match.run,
                score=loop.score,
                loop=replace(loop, inlier_points=_EMPTY_POINTS),
                decided_at=result.frame,
            )
        if result.descriptor is not None and result.frame % self.stride == 0:
            self.descriptors[result.frame] = result.descriptor
        if len(self.descriptors) > _MAX_DESCRIPTOR_COUNT:
            self.stride *= 2
            self.descriptors = {
                index: descriptor
                for index, descriptor in self.descriptors.items()
                if index % self.stride == 0
            }


def replay_frames(
    matcher: Matcher,
    frames: Iterable[Frame | UnreadableFrame],
    on_result: Callable[[Frame, Result], None] = lambda *_: None,
    process_frame: Callable[[int, Frame, Camera | None, RightImage | None], Result] | None = None,
) -> ReplayLog:
    """Process `frames` with `matcher`. An invalid frame is skipped, but still consumes an index.

    If given, `process_frame(index, frame, validated_camera, right_image)` replaces
    `matcher.process`. An invalid stereo pair is processed as one camera, unless it is required.
    """

    def match_frame(
        _: int, frame: Frame, camera: Camera | None, right: RightImage | None
    ) -> Result:
        return matcher.process(
            frame.image,
            frame.stamp_ns,
            camera,
            frame.depth,
            frame_id=frame.frame_id,
            right_image=right,
        )

    def warn_once(template: str, error: InputError) -> None:
        if template not in logged_templates:
            logger.warning(template, len(log.entries), error)
        logged_templates.add(template)

    def report_invalid_pair(frame: Frame, error: StereoError) -> None:
        if frame.right and frame.right.is_required:
            raise error
        warn_once(
            "continuing with one camera at frame %d, and at any other invalid pair: %s", error
        )

    process_frame = process_frame or match_frame
    log = ReplayLog(matcher.run)
    logged_templates: set[str] = set()
    frame_ids: set[str] = set()
    for frame in frames:
        try:
            if isinstance(frame, UnreadableFrame):
                raise InputError(frame.reason)
            camera = frame.camera.get_if_compatible(frame.image) if frame.camera else None
            start_s = time.perf_counter()
            process = partial(process_frame, len(log.entries), frame, camera)
            result = process_with_fallback(
                process, frame.right, partial(report_invalid_pair, frame)
            )
        except StereoError:
            raise
        except InputError as error:
            is_new_camera = isinstance(frame, Frame) and frame.frame_id not in frame_ids
            if is_new_camera and len(frame_ids) == MAX_CAMERAS:
                warn_once("skipping frame %d, and all others with a new frame_id: %s", error)
            else:
                logger.warning("skipping frame %d: %s", len(log.entries), error)
            log.entries.append(FrameRecord(matcher.skip_frame(), frame.stamp_ns))
            continue
        frame_ids.add(frame.frame_id)
        log.add_result(result, 1000 * (time.perf_counter() - start_s))
        for warning in result.problems:
            # The log is throttled by the format string, so that has only the constant summary.
            summary, separator, detail = warning.partition(": ")
            template = f"frame %d: {summary.replace('%', '%%')}%s"
            logger.warning(template, result.frame, separator + detail)
        on_result(frame, result)
    if all(entry.latency_ms is None for entry in log.entries):
        raise InputError(f"none of the {len(log.entries)} frames could be read")
    return log
