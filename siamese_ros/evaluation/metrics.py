"""Loop closure, ego-motion and trajectory metrics against ground truth."""

import itertools
from dataclasses import dataclass

import numpy as np

from siamese_ros.evaluation.ground_truth import (
    GroundTruth,
    MatchLabel,
    PoseGroundTruth,
    has_orientations,
)
from siamese_ros.evaluation.pose_error import compute_closure_errors
from siamese_ros.evaluation.replay import ReplayLog
from siamese_ros.matching import TranslationDirection, YawDirection
from siamese_ros.matching.results import MIN_YAW_RATE_DEG_PER_S, compute_body_angles_deg

MAX_ACCURATE_ERROR_DEG = 5.0
_MAX_STATIONARY_SPEED_M_PER_S = 0.2


@dataclass(frozen=True)
class LoopScore:
    """Loop closure counts. The field names are keys of `summary.json`.

    `found` counts the revisits with an accepted true positive. `recall` is None without revisits.
    """

    revisits: int
    found: int
    recall: float | None
    false_loops: int


@dataclass(frozen=True)
class MotionScore:
    """Ego-motion and loop pose accuracy. The field names are keys of `summary.json`.

    Yaw errors cover the frames with a rotation estimate. The fractions `travel_right` and
    `turn_right` count an unknown estimate as incorrect. The `loop_` fields require true
    orientations. A closure without a pose counts as the identity in the rotation errors, and is
    excluded from the fraction `loop_in_95_region`.
    """

    yaw_known: float
    yaw_error_median_deg: float | None
    yaw_error_p95_deg: float | None
    travel_right: float | None
    turn_right: float | None
    loop_rotation_error_median_deg: float | None
    loop_position_error_median_m: float | None
    loop_rotation_within_5_deg: float | None
    loop_in_95_region: float | None


class LabelledSession:
    """A replay log with its optional ground truth.

    `match_labels` maps a frame index to the label of its best match. Matches to a different session
    are ignored, because the ground truth does not cover them. Only an accepted closure has its
    rotation checked, because other matches have no pose estimate.
    """

    def __init__(self, log: ReplayLog, ground_truth: GroundTruth | None) -> None:
        self.log, self.ground_truth = log, ground_truth
        self.revisits = ground_truth.revisits if ground_truth else set()
        self.poses = ground_truth.poses if isinstance(ground_truth, PoseGroundTruth) else None
        self.match_labels: dict[int, MatchLabel] = {}
        for entry in log.entries:
            if not ground_truth or entry.match is None:
                continue
            if entry.match_session_id != log.session_id:
                label = MatchLabel.IGNORED
            elif entry.loop and isinstance(ground_truth, PoseGroundTruth):
                pose = entry.loop.match_from_query
                rotation = pose.rotation if pose else None
                label = ground_truth.classify_closure(entry.frame, entry.match, rotation)
            else:
                label = ground_truth.classify_match(entry.frame, entry.match)
            self.match_labels[entry.frame] = label

    def compute_loop_score(self) -> LoopScore:
        """Return the recall and the false-positive count of the accepted loop closures."""
        entries = self.log.entries
        labels = {index: label for index, label in self.match_labels.items() if entries[index].loop}
        detected_count = sum(
            labels.get(index) is MatchLabel.TRUE_POSITIVE for index in self.revisits
        )
        return LoopScore(
            revisits=len(self.revisits),
            found=detected_count,
            recall=detected_count / len(self.revisits) if self.revisits else None,
            false_loops=list(labels.values()).count(MatchLabel.FALSE_POSITIVE),
        )

    def compute_precision_recall(self) -> tuple[np.ndarray, np.ndarray]:
        """Return precision and recall for a decreasing score threshold."""
        labels = self.match_labels
        indices = [index for index, label in labels.items() if label is not MatchLabel.IGNORED]
        indices.sort(key=lambda index: -(self.log.entries[index].score or 0))
        is_true = np.array([labels[index] is MatchLabel.TRUE_POSITIVE for index in indices], bool)
        is_revisit = np.array([index in self.revisits for index in indices], bool)
        precision = is_true.cumsum() / np.arange(1, len(indices) + 1)
        recall = (is_true & is_revisit).cumsum() / max(len(self.revisits), 1)
        return precision, recall


def score_loops(log: ReplayLog, ground_truth: GroundTruth) -> LoopScore:
    """Return the `LoopScore` of `log`, for callers that need no per-frame labels."""
    return LabelledSession(log, ground_truth).compute_loop_score()


def compute_relative_yaws_deg(poses: np.ndarray) -> np.ndarray:
    """Return the frame-to-frame yaw (N,) of optical-frame `poses` (N, 3, 4). Element 0 is NaN."""
    rotations = poses[:-1, :, :3].swapaxes(1, 2) @ poses[1:, :, :3]
    return np.array([np.nan, *(compute_body_angles_deg(rotation)[0] for rotation in rotations)])


def score_motion(log: ReplayLog, poses: np.ndarray) -> MotionScore:
    """Score the ego-motion and loop poses of `log` against optical-frame `poses` (N, 3, 4)."""
    yaw_errors_deg, is_travel_correct, is_turn_correct = [], [], []
    true_yaws_deg = compute_relative_yaws_deg(poses)
    for previous, entry in itertools.pairwise(log.entries):
        true_yaw_deg = true_yaws_deg[entry.frame]
        if np.isnan(true_yaw_deg) or entry.stamp_ns is None or previous.stamp_ns is None:
            continue
        angles_deg = entry.yaw_pitch_roll_deg
        yaw_errors_deg.append(abs(angles_deg[0] - true_yaw_deg) if angles_deg else np.nan)
        if (elapsed_s := (entry.stamp_ns - previous.stamp_ns) / 1e9) > 0:
            previous_pose, pose = poses[previous.frame], poses[entry.frame]
            translation = previous_pose[:, :3].T @ (pose[:, 3] - previous_pose[:, 3])
            direction = (
                TranslationDirection.FORWARD
                if translation[2] > 0
                else TranslationDirection.BACKWARD
            )
            is_stationary = np.linalg.norm(translation) < _MAX_STATIONARY_SPEED_M_PER_S * elapsed_s
            is_travel_correct.append(
                entry.travel is (TranslationDirection.STILL if is_stationary else direction)
            )
            yaw_direction = YawDirection.LEFT if true_yaw_deg > 0 else YawDirection.RIGHT
            is_rotating = abs(true_yaw_deg) > MIN_YAW_RATE_DEG_PER_S * elapsed_s
            is_turn_correct.append(
                entry.turn is (yaw_direction if is_rotating else YawDirection.NONE)
            )
    errors = list(compute_closure_errors(log, poses).values()) if has_orientations(poses) else []
    rotation_errors_deg = [error.rotation_error_deg for error in errors]
    translation_errors_m = [error.translation_error_m for error in errors]
    is_accurate = [error_deg <= MAX_ACCURATE_ERROR_DEG for error_deg in rotation_errors_deg]
    is_in_region = [error.is_in_confidence_region for error in errors if error.kind is not None]
    return MotionScore(
        yaw_known=float(np.isfinite(yaw_errors_deg).sum() / max(len(yaw_errors_deg), 1)),
        yaw_error_median_deg=compute_percentile(yaw_errors_deg, 50),
        yaw_error_p95_deg=compute_percentile(yaw_errors_deg, 95),
        travel_right=float(np.mean(is_travel_correct)) if is_travel_correct else None,
        turn_right=float(np.mean(is_turn_correct)) if is_turn_correct else None,
        loop_rotation_error_median_deg=compute_percentile(rotation_errors_deg, 50),
        loop_position_error_median_m=compute_percentile(translation_errors_m, 50),
        loop_rotation_within_5_deg=float(np.mean(is_accurate)) if is_accurate else None,
        loop_in_95_region=float(np.mean(is_in_region)) if is_in_region else None,
    )


def align_positions(positions: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Rigidly align `positions` (N, 3) to `reference` by least squares. Either may contain NaN."""
    is_valid = np.isfinite(positions + reference).all(axis=1)
    if not is_valid.any():
        return positions * np.nan
    source, target = positions[is_valid], reference[is_valid]
    source_centroid, target_centroid = source.mean(axis=0), target.mean(axis=0)
    u, _, vt = np.linalg.svd((target - target_centroid).T @ (source - source_centroid))
    rotation = (u * (1, 1, np.linalg.det(u @ vt))) @ vt
    return (positions - source_centroid) @ rotation.T + target_centroid


def compute_position_rmse_m(positions: np.ndarray, reference: np.ndarray) -> float | None:
    """Return the absolute trajectory error (RMSE) of `positions` (N, 3) after rigid alignment."""
    squared_errors = np.square(align_positions(positions, reference) - reference).sum(axis=1)
    return float(np.sqrt(np.nanmean(squared_errors))) if np.isfinite(squared_errors).any() else None


def compute_percentile(values: list, percent: float) -> float | None:
    """Return percentile `percent` of the finite `values`, or None if there are none."""
    samples = np.array(values, float)
    samples = samples[np.isfinite(samples)]
    return float(np.percentile(samples, percent)) if len(samples) else None
