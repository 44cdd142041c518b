"""Classification of frame matches against poses, paired traversals or a match list."""

import itertools
from collections import defaultdict
from dataclasses import asdict, astuple, dataclass, replace
from enum import Enum
from typing import Protocol

import cv2
import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.settings import Settings, declare_setting

MAX_ROTATION_ERROR_DEG = 30.0


class MatchLabel(str, Enum):
    """The ground-truth class of a match. The values are those of `grade` in `frames.csv`."""

    TRUE_POSITIVE = "right"
    IGNORED = "neutral"
    FALSE_POSITIVE = "false"


class GroundTruth(Protocol):
    """Loop closure ground truth. `revisits` holds the frame indices that should close a loop."""

    revisits: set[int]

    def classify_match(self, query_index: int, match_index: int) -> MatchLabel:
        """Label the match of frame `query_index` to the earlier frame `match_index`."""


def _classify_error(error: float, max_true_error: float, max_ignored_error: float) -> MatchLabel:
    if error <= max_true_error:
        return MatchLabel.TRUE_POSITIVE
    return MatchLabel.IGNORED if error <= max_ignored_error else MatchLabel.FALSE_POSITIVE


@dataclass(frozen=True)
class ScoringThresholds:
    """Thresholds of pose-based scoring, defined in `ScoringSettings`. The defaults suit a car."""

    revisit_m: float = 6.0
    revisit_deg: float = 30.0
    right_m: float = 15.0
    neutral_m: float = 40.0
    left_m: float = 40.0


_DESK_SCALE = ScoringThresholds(revisit_m=0.3, right_m=1, neutral_m=2, left_m=0.5)
_ROOM_SCALE = ScoringThresholds(revisit_m=1, right_m=2.5, neutral_m=5, left_m=1.5)
# Keys are diagonals of the trajectory's bounding box. Interpolation is linear in log-log space.
_THRESHOLDS_BY_EXTENT_M = {
    2: _DESK_SCALE,
    5: _ROOM_SCALE,
    12: _ROOM_SCALE,
    100: ScoringThresholds(),
}


@dataclass(frozen=True)
class ScoringSettings(Settings):
    """User overrides of `ScoringThresholds`."""

    revisit_m: float = declare_setting(
        0.0,
        "Maximum distance from a revisit to an earlier frame outside the exclusion window. Any "
        "distance that is 0 is derived from the extent of the trajectory.",
        bounds=(0, 1e5),
    )
    revisit_deg: float = declare_setting(
        30.0, "Maximum rotation between a revisit and that earlier frame.", bounds=(0, 180)
    )
    right_m: float = declare_setting(
        0.0, "Maximum distance of a true-positive match.", bounds=(0, 1e5)
    )
    neutral_m: float = declare_setting(
        0.0,
        "Maximum distance of an ignored match. A more distant match is a false positive.",
        bounds=(0, 1e5),
    )
    left_m: float = declare_setting(
        0.0,
        "Exclusion distance: a frame can be revisited once the camera has been this far from it.",
        bounds=(0, 1e5),
    )

    def resolve_thresholds(self, poses: np.ndarray) -> ScoringThresholds:
        """Return these settings, with every zero distance derived from `poses` (N, 3, 4)."""
        positions = poses[np.isfinite(poses).all(axis=(1, 2)), :, 3]
        extent_m = np.linalg.norm(np.ptp(positions, axis=0)) if len(positions) else 0
        log_extent, log_extents = np.log(max(extent_m, 1)), np.log(list(_THRESHOLDS_BY_EXTENT_M))
        log_table = np.log([astuple(row) for row in _THRESHOLDS_BY_EXTENT_M.values()])
        values = (np.exp(np.interp(log_extent, log_extents, column)) for column in log_table.T)
        defaults = ScoringThresholds(*(float(f"{value:.2g}") for value in values))
        overrides = {name: max(value, 1e-3) for name, value in asdict(self).items() if value}
        overrides["revisit_deg"] = self.revisit_deg
        return replace(defaults, **overrides)


def has_orientations(poses: np.ndarray) -> bool:
    """Return whether the rotations of the finite `poses` (N, 3, 4) vary.

    Position-only ground truth has one constant placeholder rotation, usually the identity.
    """
    rotations = poses[np.isfinite(poses).all(axis=(1, 2)), :3, :3]
    return not np.allclose(rotations, rotations[:1], rtol=0, atol=1e-6)


def _compute_angle_deg(rotation: np.ndarray) -> float:
    return float(np.degrees(np.linalg.norm(cv2.Rodrigues(rotation)[0])))


class PoseGroundTruth:
    """Ground truth from per-frame `poses` (N, 3, 4). A frame with a NaN pose is ignored.

    Set `has_extrinsics` to False if the rotation from the axes of `poses` to the camera is unknown.
    """

    def __init__(
        self,
        poses: np.ndarray,
        thresholds: ScoringThresholds | None = None,
        has_extrinsics: bool = True,
    ) -> None:
        self.poses, self.thresholds = poses, thresholds or ScoringThresholds()
        self.has_orientations, self.has_extrinsics = has_orientations(poses), has_extrinsics
        valid_indices = np.flatnonzero(np.isfinite(poses).all(axis=(1, 2)))
        # For every frame, the index of the first frame outside its exclusion window.
        self._exclusion_ends = np.full(len(poses), len(poses))
        ends = _find_exclusion_ends(poses[valid_indices, :, 3], self.thresholds.left_m)
        self._exclusion_ends[valid_indices] = np.append(valid_indices, len(poses))[ends]
        self.revisits = self._find_revisits(valid_indices)

    def classify_match(self, query_index: int, match_index: int) -> MatchLabel:
        offset = self.poses[query_index, :, 3] - self.poses[match_index, :, 3]
        distance_m = float(np.linalg.norm(offset))
        if np.isnan(distance_m):
            return MatchLabel.IGNORED
        if self._exclusion_ends[match_index] > query_index:
            is_within_range = distance_m <= self.thresholds.right_m
            return MatchLabel.IGNORED if is_within_range else MatchLabel.FALSE_POSITIVE
        return _classify_error(distance_m, self.thresholds.right_m, self.thresholds.neutral_m)

    def classify_closure(
        self, query_index: int, match_index: int, match_from_query: np.ndarray | None
    ) -> MatchLabel:
        """Label a closure by distance and by its rotation `match_from_query` (3, 3).

        None counts as the identity. An error above `MAX_ROTATION_ERROR_DEG` is a false positive.
        """
        true_rotation = self.poses[match_index, :, :3].T @ self.poses[query_index, :, :3]
        if self.has_orientations and np.isfinite(self.poses[[query_index, match_index]]).all():
            rotation = np.eye(3) if match_from_query is None else match_from_query
            if self.has_extrinsics:
                error_deg = _compute_angle_deg(true_rotation @ rotation.T)
            else:  # The minimum error over all extrinsics, which change only the rotation axis.
                error_deg = abs(_compute_angle_deg(true_rotation) - _compute_angle_deg(rotation))
            if error_deg > MAX_ROTATION_ERROR_DEG:
                return MatchLabel.FALSE_POSITIVE
        return self.classify_match(query_index, match_index)

    def _find_revisits(self, valid_indices: np.ndarray) -> set[int]:
        radius_m, positions = self.thresholds.revisit_m, self.poses[:, :, 3]
        rotations = self.poses[:, :, :3].reshape(-1, 9)
        min_trace = 1 + 2 * np.cos(np.radians(self.thresholds.revisit_deg)) - 1e-9
        grid = defaultdict(list)
        cells = np.floor(positions[valid_indices] / radius_m).tolist()
        for index, cell in zip(valid_indices, cells, strict=True):
            grid[tuple(cell)].append(index)
        revisits = set()
        for cell, indices in grid.items():
            adjacent_cells = itertools.product(*((x - 1, x, x + 1) for x in cell))
            neighbours = np.concatenate([grid[key] for key in adjacent_cells if key in grid])
            neighbours = neighbours[np.argsort(self._exclusion_ends[neighbours])]
            eligible_counts = np.searchsorted(self._exclusion_ends[neighbours], indices, "right")
            for index, eligible_count in zip(indices, eligible_counts, strict=True):
                eligible = neighbours[:eligible_count]
                # On a route with many laps, the 256 most recent candidates almost always suffice.
                for candidates in (eligible[-256:], eligible[:-256]):
                    distances_m = np.linalg.norm(positions[candidates] - positions[index], axis=1)
                    traces = rotations[candidates[distances_m <= radius_m]] @ rotations[index]
                    if (traces >= min_trace).any():
                        revisits.add(int(index))
                        break
        return revisits


def _find_exclusion_ends(positions: np.ndarray, min_distance_m: float) -> np.ndarray:
    """Return, per row of `positions` (N, 3), the first later index `min_distance_m` away, or N."""
    step_lengths = np.linalg.norm(np.diff(positions, axis=0, prepend=positions[:1]), axis=1)
    arc_lengths = np.cumsum(step_lengths)
    ends, active = np.arange(len(positions)), np.arange(len(positions))
    while len(active):
        distances_m = np.linalg.norm(positions[ends[active]] - positions[active], axis=1)
        remaining_m = min_distance_m - distances_m
        active, remaining_m = active[remaining_m > 0], remaining_m[remaining_m > 0]
        # By the triangle inequality, the arc length must grow by at least `remaining_m`.
        lower_bounds = np.searchsorted(arc_lengths, arc_lengths[ends[active]] + remaining_m - 1e-6)
        ends[active] = np.maximum(lower_bounds, ends[active] + 1)
        active = active[ends[active] < len(positions)]
    return ends


class TraversalPairGroundTruth:
    """Ground truth of two consecutive traversals of one route that are aligned frame by frame."""

    def __init__(self, first_length: int, second_length: int) -> None:
        if first_length != second_length:
            raise InputError(
                f"the traversals have {first_length} and {second_length} frames; "
                "expected equal lengths"
            )
        self._length = first_length
        self.revisits = set(range(first_length, 2 * first_length))

    def classify_match(self, query_index: int, match_index: int) -> MatchLabel:
        if not match_index < self._length <= query_index:
            return MatchLabel.FALSE_POSITIVE
        index_error = abs(query_index - self._length - match_index)
        return _classify_error(index_error, max_true_error=3, max_ignored_error=10)


class MatchListGroundTruth:
    """Ground truth from `pairs` (N, 2) of a query frame index and an earlier matching index."""

    def __init__(self, pairs: np.ndarray, frame_count: int, name: str = "the match list") -> None:
        if pairs.max() >= frame_count:
            raise InputError(
                f"{name} contains frame index {pairs.max()}; expected at most {frame_count - 1}"
            )
        self._pairs = set(map(tuple, pairs.tolist()))
        self.revisits = set(pairs[:, 0].tolist())

    def classify_match(self, query_index: int, match_index: int) -> MatchLabel:
        if any((query_index, match_index + offset) in self._pairs for offset in (-1, 0, 1)):
            return MatchLabel.TRUE_POSITIVE
        window = itertools.product(
            range(query_index - 3, query_index + 4), range(match_index - 3, match_index + 4)
        )
        return MatchLabel.FALSE_POSITIVE if self._pairs.isdisjoint(window) else MatchLabel.IGNORED
