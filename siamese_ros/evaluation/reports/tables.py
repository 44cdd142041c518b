"""Serialisation of a session to `summary.json`, `frames.csv` and `loops.g2o`."""

import csv
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from siamese_ros.evaluation.ground_truth import PoseGroundTruth
from siamese_ros.evaluation.metrics import LabelledSession, compute_percentile, score_motion
from siamese_ros.evaluation.replay import ReplayLog
from siamese_ros.geometry.rotations import quaternion_from_matrix
from siamese_ros.matching import LoopClosure, Matcher, Pose, PoseKind

VERTEX_IDS_PER_SESSION = 10_000_000

_COLUMNS = (
    *("frame", "stamp_ns", "similarity", "yaw_deg", "pitch_deg", "roll_deg", "travel", "turn"),
    *("keyframe", "match", "match_run", "score", "accepted", "inliers", "grade", "latency_ms"),
    *("decided_at", "pose_kind"),
)


def summarise_session(session: LabelledSession, matcher: Matcher) -> dict[str, Any]:
    """Return the statistics of `session` for `summary.json`."""
    log, ground_truth = session.log, session.ground_truth
    latencies_ms = [entry.latency_ms for entry in log.entries]
    loops = [entry.loop for entry in log.entries if entry.loop]
    summary = {
        "run": log.session_id,
        "backend": matcher.encoder.backend,
        "model": matcher.encoder.model.id,
        "frames": len(log.entries),
        "skipped": latencies_ms.count(None),
        "keyframes": len(matcher.map),
        "loops": len(loops),
        "metric_loops": sum(format_pose_kind(loop) == "metric" for loop in loops),
        "loop_events": len({loop.revisit_id for loop in loops}),
        "latency_median_ms": compute_percentile(latencies_ms, 50),
        "latency_p99_ms": compute_percentile(latencies_ms, 99),
    }
    if ground_truth:
        summary |= asdict(session.compute_loop_score())
    if isinstance(ground_truth, PoseGroundTruth):
        summary |= asdict(ground_truth.thresholds) | asdict(score_motion(log, ground_truth.poses))
        summary["truth_has_orientations"] = ground_truth.has_orientations
    return summary


def write_frames(path: Path, session: LabelledSession) -> None:
    """Write one CSV row per frame of `session` to `path`. Unknown values are empty."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        for entry in session.log.entries:
            label = session.match_labels.get(entry.frame)
            row = [
                *(entry.frame, entry.stamp_ns, entry.similarity),
                *(entry.yaw_pitch_roll_deg or [None] * 3),
                entry.travel.name.lower() if entry.travel else None,
                entry.turn.name.lower() if entry.turn else None,
                *(entry.keyframe, entry.match, entry.match_session_id, entry.score),
                *((1, entry.loop.inliers) if entry.loop else (0, None)),
                label.value if label else None,
                *(entry.latency_ms, entry.decided_at),
                format_pose_kind(entry.loop) if entry.loop else None,
            ]
            writer.writerow([f"{cell:.5f}" if isinstance(cell, float) else cell for cell in row])


def format_pose_kind(loop: LoopClosure) -> str:
    """Return the lower-case `PoseKind` name of `loop`, or "none" if it has no pose."""
    return loop.match_from_query.kind.name.lower() if loop.match_from_query else "none"


def write_g2o(path: Path, log: ReplayLog) -> None:
    """Write a match-to-query edge to `path` for every loop closure in `log` that has a pose."""
    with path.open("w") as file:
        for entry in log.entries:
            if entry.loop and (pose := entry.loop.match_from_query):
                match_id = entry.loop.match.run * VERTEX_IDS_PER_SESSION + entry.loop.match.frame
                query_id = log.session_id * VERTEX_IDS_PER_SESSION + entry.frame
                fields = (f"{value:.9g}" for value in _compute_edge_values(pose))
                print("EDGE_SE3:QUAT", match_id, query_id, *fields, file=file)


def _compute_edge_values(pose: Pose) -> list[float]:
    """Return the translation, quaternion and upper-triangular information matrix of `pose`."""
    # g2o's error is in the query frame, and uses the quaternion's vector part: half the angle.
    jacobian = np.kron(np.diag([1, 0.5]), pose.rotation.T)
    covariance = jacobian @ pose.covariance @ jacobian.T
    if pose.kind is PoseKind.METRIC and pose.translation is not None:
        translation, information = pose.translation, np.linalg.inv(covariance)
    else:  # An SE(3) edge cannot represent an unscaled direction, so it constrains only rotation.
        translation, information = np.zeros(3), np.eye(6) * 1e-9
        information[3:, 3:] = np.linalg.inv(covariance[3:, 3:])
    return [*translation, *quaternion_from_matrix(pose.rotation), *information[np.triu_indices(6)]]
