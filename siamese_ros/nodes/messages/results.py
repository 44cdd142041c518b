"""Conversion of the matcher's results to `siamese_ros.msg` messages."""

import array
from math import nan

import numpy as np
from geometry_msgs.msg import Pose
from std_msgs.msg import Header

from siamese_ros import msg
from siamese_ros.geometry.loop_pose import UNKNOWN_VARIANCE
from siamese_ros.matching import Keyframe, LoopClosure, Result
from siamese_ros.nodes.messages.poses import to_point, to_quaternion
from siamese_ros.nodes.messages.standard import to_header, to_time


def to_similarity(result: Result, header: Header) -> msg.Similarity:
    """Convert `result.similarity`. If it is None, `valid` is false and the values are NaN."""
    similarity = result.similarity
    return msg.Similarity(
        header=header,
        previous_stamp=to_time(result.previous_stamp_ns or 0),
        valid=similarity is not None,
        similarity=similarity.value if similarity else nan,
        divergence=similarity.divergence if similarity else nan,
    )


def to_motion_hint(result: Result, header: Header) -> msg.MotionHint:
    """Convert `result.motion`. Unknown values become NaN."""
    motion = result.motion
    x, y = motion.shift_px or (nan, nan)
    yaw, pitch, roll = motion.yaw_pitch_roll_deg or (nan, nan, nan)
    return msg.MotionHint(
        header=header,
        previous_stamp=to_time(result.previous_stamp_ns or 0),
        travel=int(motion.travel),
        turn=int(motion.turn),
        shift_x_px=x,
        shift_y_px=y,
        expansion=nan if motion.expansion is None else motion.expansion,
        has_rotation=motion.previous_from_current is not None,
        previous_from_current=to_quaternion(motion.previous_from_current),
        yaw_deg=yaw,
        pitch_deg=pitch,
        roll_deg=roll,
        confidence=motion.confidence,
    )


def to_loop_closure(loop: LoopClosure, session_id: int) -> msg.LoopClosure:
    """Convert `loop`. The header is the query frame's, also for a delayed loop closure."""
    pose = loop.match_from_query
    return msg.LoopClosure(
        header=to_header(loop.query_stamp_ns, loop.query_frame_id),
        match_header=to_header(loop.match.stamp_ns, loop.match.frame_id),
        query_keyframe_id=loop.query_keyframe.id if loop.query_keyframe else -1,
        match_keyframe_id=loop.match.id,
        query_run_id=session_id,
        match_run_id=loop.match.run,
        event_id=loop.revisit_id,
        first_in_event=loop.first_in_event,
        score=loop.score,
        inliers=loop.inliers,
        pose_kind=int(pose.kind) if pose else msg.LoopClosure.POSE_NONE,
        match_from_query=Pose(
            position=to_point(pose.translation if pose else None),
            orientation=to_quaternion(pose.rotation if pose else None),
        ),
        covariance=(pose.covariance if pose else UNKNOWN_VARIANCE * np.eye(6)).ravel(),
    )


def to_place_descriptor(
    keyframe: Keyframe, descriptor: np.ndarray, model_id: str, header: Header
) -> msg.PlaceDescriptor:
    """Convert the global `descriptor` (float32) of `keyframe`."""
    return msg.PlaceDescriptor(
        header=header,
        keyframe_id=keyframe.id,
        run_id=keyframe.run,
        model_id=model_id,
        descriptor=array.array("f", descriptor.tobytes()),
    )
