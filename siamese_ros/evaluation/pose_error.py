"""Error of a loop closure's relative pose, and its consistency with the reported covariance."""

from dataclasses import dataclass

import cv2
import numpy as np

from siamese_ros.evaluation.replay import ReplayLog
from siamese_ros.matching import Pose, PoseKind

# The 95% quantiles of χ² for the 3, 5 or 6 degrees of freedom of each pose kind.
_CHI_SQUARED_95 = {
    PoseKind.ROTATION_ONLY: 7.815,
    PoseKind.UP_TO_SCALE: 11.07,
    PoseKind.METRIC: 12.59,
}


@dataclass(frozen=True)
class PoseError:
    """The error of one pose. `translation_error_m` is NaN unless the pose is metric.

    `chi_squared` is the squared Mahalanobis distance under the pose's covariance. For a closure
    without a pose, `kind` is None, `chi_squared` is NaN and the rotation is taken as the identity.
    """

    kind: PoseKind | None
    rotation_error_deg: float
    translation_error_m: float
    chi_squared: float

    @property
    def is_in_confidence_region(self) -> bool:
        """Whether the true pose is in the 95% confidence region of the estimate."""
        return self.kind is not None and self.chi_squared < _CHI_SQUARED_95[self.kind]


def compare_poses(estimate: Pose | None, true_match_from_query: np.ndarray) -> PoseError:
    """Return the error of `estimate` with respect to `true_match_from_query` (4, 4)."""
    if estimate is None:
        angle_rad = np.linalg.norm(cv2.Rodrigues(true_match_from_query[:3, :3])[0])
        return PoseError(None, float(np.degrees(angle_rad)), np.nan, np.nan)
    error, true_translation = np.zeros(6), true_match_from_query[:3, 3]
    error[3:] = cv2.Rodrigues(true_match_from_query[:3, :3] @ estimate.rotation.T)[0][:, 0]
    if estimate.kind is PoseKind.UP_TO_SCALE:
        true_translation = true_translation / (np.linalg.norm(true_translation) or 1)
    if estimate.translation is not None:
        error[:3] = true_translation - estimate.translation
    is_metric = estimate.kind is PoseKind.METRIC
    return PoseError(
        kind=estimate.kind,
        rotation_error_deg=float(np.degrees(np.linalg.norm(error[3:]))),
        translation_error_m=float(np.linalg.norm(error[:3])) if is_metric else np.nan,
        chi_squared=float(error @ np.linalg.solve(estimate.covariance, error)),
    )


def compute_closure_errors(log: ReplayLog, world_from_camera: np.ndarray) -> dict[int, PoseError]:
    """Return the error of every intra-session loop closure in `log`, by query frame index.

    `world_from_camera` (N, 3 or 4, 4) holds the true pose of every frame, or NaN.
    """
    poses = np.tile(np.eye(4), (len(world_from_camera), 1, 1))
    poses[:, :3] = world_from_camera[:, :3]
    errors = {}
    for entry in log.entries:
        if not entry.loop or entry.match_session_id != log.session_id:
            continue
        match_pose, query_pose = poses[entry.loop.match.frame], poses[entry.frame]
        if np.isfinite([match_pose, query_pose]).all():
            true_pose = np.linalg.solve(match_pose, query_pose)
            errors[entry.frame] = compare_poses(entry.loop.match_from_query, true_pose)
    return errors


def compute_pose_errors(log: ReplayLog, world_from_camera: np.ndarray) -> list[PoseError]:
    """Return the `compute_closure_errors` of only those closures that have a pose."""
    errors = compute_closure_errors(log, world_from_camera)
    return [error for error in errors.values() if error.kind is not None]
