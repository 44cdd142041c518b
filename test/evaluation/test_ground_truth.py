import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from siamese_ros.evaluation.ground_truth import (
    MatchLabel,
    MatchListGroundTruth,
    PoseGroundTruth,
    ScoringSettings,
    ScoringThresholds,
    TraversalPairGroundTruth,
)
from siamese_ros.io.trajectories import read_poses

TRUE_POSITIVE, IGNORED, FALSE_POSITIVE = MatchLabel


@settings(max_examples=25)
@given(st.integers(0, 1000))
def test_pose_ground_truth_equals_brute_force(seed):
    poses = np.tile(np.eye(4)[:3], (120, 1, 1))
    poses[:, (0, 2), 3] = np.random.default_rng(seed).normal(0, 7, (120, 2)).cumsum(axis=0)
    distances_m = np.linalg.norm(poses[:, None, :, 3] - poses[:, :, 3], axis=2)
    is_eligible = np.maximum.accumulate(np.tril(distances_m), axis=0) >= 40
    is_revisit = (is_eligible & (distances_m <= 6)).any(axis=1)
    ground_truth = PoseGroundTruth(poses)
    assert ground_truth.revisits == set(np.flatnonzero(is_revisit))
    for query, match in zip(*np.tril_indices(120, -1), strict=True):
        if distances_m[query, match] <= 15:
            expected = TRUE_POSITIVE if is_eligible[query, match] else IGNORED
        elif distances_m[query, match] <= 40 and is_eligible[query, match]:
            expected = IGNORED
        else:
            expected = FALSE_POSITIVE
        assert ground_truth.classify_match(query, match) is expected


def test_pose_ground_truth_finds_78_revisits_in_kitti_00(data_directory):
    poses = read_poses(data_directory / "sequences/kitti_00/poses.txt").values
    assert PoseGroundTruth(poses).revisits == set(range(1564, 1642))


def test_resolve_thresholds_scales_with_extent_unless_overridden():
    def get_thresholds(extent_m, **overrides):
        poses = np.tile(np.eye(4)[:3], (3, 1, 1))
        poses[:, 0, 3] = 0, extent_m, np.nan
        return ScoringSettings(**overrides).resolve_thresholds(poses)

    assert get_thresholds(8) == ScoringThresholds(1, 30, 2.5, 5, 1.5)
    assert get_thresholds(500) == ScoringThresholds()
    assert get_thresholds(8, left_m=3, revisit_deg=0) == ScoringThresholds(1, 0, 2.5, 5, 3)
    rows = [get_thresholds(extent_m) for extent_m in (0, 3, 8, 20, 50, 200)]
    assert (np.diff([(row.revisit_m, row.right_m, row.left_m) for row in rows], axis=0) > 0).all()


def test_classify_match_with_traversal_pair():
    classify = TraversalPairGroundTruth(100, 100).classify_match
    assert classify(150, 47) is classify(150, 53) is TRUE_POSITIVE
    assert classify(150, 54) is classify(150, 60) is IGNORED
    assert classify(150, 61) is classify(150, 140) is FALSE_POSITIVE
    assert classify(99, 0) is classify(199, 100) is FALSE_POSITIVE


def test_classify_match_with_match_list():
    classify = MatchListGroundTruth(np.array([[50, 10]]), 100).classify_match
    assert classify(50, 11) is TRUE_POSITIVE
    assert classify(50, 13) is classify(53, 7) is IGNORED
    assert classify(50, 14) is classify(54, 10) is FALSE_POSITIVE
