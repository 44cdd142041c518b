from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from siamese_ros.evaluation import cases
from siamese_ros.evaluation.ground_truth import MatchLabel, PoseGroundTruth, has_orientations
from siamese_ros.evaluation.metrics import LabelledSession, score_motion
from siamese_ros.evaluation.replay import FrameRecord, ReplayLog
from siamese_ros.matching import Pose, PoseKind

TRUE_POSITIVE, IGNORED, FALSE_POSITIVE = MatchLabel


def make_rotation(angle_deg, axis="y"):
    return Rotation.from_euler(axis, angle_deg, degrees=True).as_matrix()


def make_poses(*yaws_deg):
    """Return a pose at the origin, a distant one, and one at the origin for each of `yaws_deg`."""
    poses = np.zeros((2 + len(yaws_deg), 3, 4))
    poses[:, :, :3] = [make_rotation(90, "x") @ make_rotation(yaw) for yaw in (0, 0, *yaws_deg)]
    poses[1, 0, 3] = 100
    return poses


def make_log(*estimates):
    """Return a log whose frames from index 2 are closures to frame 0, with poses `estimates`."""
    entries = [FrameRecord(0, None), FrameRecord(1, None)]
    for index, estimate in enumerate(estimates, 2):
        loop = SimpleNamespace(match=SimpleNamespace(frame=0), match_from_query=estimate)
        entries.append(FrameRecord(index, None, match=0, match_session_id=0, loop=loop))
    return ReplayLog(0, entries)


@pytest.mark.parametrize(
    ("true_deg", "rotation", "expected", "expected_without_extrinsics"),
    [
        (29.9, None, TRUE_POSITIVE, TRUE_POSITIVE),
        (30.1, None, FALSE_POSITIVE, FALSE_POSITIVE),
        (90, make_rotation(60.1), TRUE_POSITIVE, TRUE_POSITIVE),
        (90, make_rotation(59.9), FALSE_POSITIVE, FALSE_POSITIVE),
        (90, make_rotation(-90), FALSE_POSITIVE, TRUE_POSITIVE),
        (90, make_rotation(90, "z"), FALSE_POSITIVE, TRUE_POSITIVE),
        (175, make_rotation(-175), TRUE_POSITIVE, TRUE_POSITIVE),
    ],
)
def test_classify_closure_by_rotation(true_deg, rotation, expected, expected_without_extrinsics):
    ground_truth = PoseGroundTruth(make_poses(true_deg))
    assert ground_truth.classify_match(2, 0) is TRUE_POSITIVE
    assert ground_truth.classify_closure(2, 0, rotation) is expected
    ground_truth = PoseGroundTruth(make_poses(true_deg), has_extrinsics=False)
    assert ground_truth.classify_closure(2, 0, rotation) is expected_without_extrinsics


def test_classify_closure_with_ignored_distance_or_missing_pose():
    poses = make_poses(90, 90, 90)
    poses[2, 0, 3], poses[3, 0, 3], poses[4] = 20, 50, np.nan
    classify = PoseGroundTruth(poses).classify_closure
    assert classify(2, 0, make_rotation(90)) is classify(4, 0, None) is IGNORED
    assert classify(2, 0, None) is classify(3, 0, make_rotation(90)) is FALSE_POSITIVE


def test_position_only_ground_truth_disables_rotation_scoring():
    poses = make_poses(0)
    log = make_log(Pose(PoseKind.ROTATION_ONLY, make_rotation(90), None, np.eye(6)))
    assert LabelledSession(log, PoseGroundTruth(poses)).match_labels == {2: TRUE_POSITIVE}
    assert score_motion(log, poses).loop_rotation_error_median_deg is None
    assert not has_orientations(poses * np.nan)
    poses[1, :, :3] = np.eye(3)
    assert LabelledSession(log, PoseGroundTruth(poses)).match_labels == {2: FALSE_POSITIVE}


def test_labelled_session_checks_rotation_of_accepted_closures_only():
    log = make_log(None)
    log.entries.append(FrameRecord(3, None, match=0, match_session_id=0))
    session = LabelledSession(log, PoseGroundTruth(make_poses(90, 90)))
    assert session.match_labels == {2: FALSE_POSITIVE, 3: TRUE_POSITIVE}
    assert session.compute_loop_score().false_loops == 1


def test_score_motion_counts_missing_pose_as_identity():
    covariance = np.eye(6) * 0.1**2
    log = make_log(
        Pose(PoseKind.METRIC, make_rotation(48), np.array([0.03, 0, 0.04]), covariance),
        Pose(PoseKind.ROTATION_ONLY, make_rotation(10), None, covariance),
        None,
    )
    score = score_motion(log, make_poses(50, 50, 20))
    assert score.loop_rotation_error_median_deg == pytest.approx(20)
    assert score.loop_rotation_within_5_deg == pytest.approx(1 / 3)
    assert score.loop_position_error_median_m == pytest.approx(0.05)
    assert score.loop_in_95_region == 0.5


@pytest.mark.parametrize(("query_index", "match_index"), [(44, 1), (45, 3), (46, 3)])
def test_classify_closure_rejects_aliased_euroc_windows(data_directory, query_index, match_index):
    poses = cases.load_true_poses("euroc_v101")
    ground_truth = PoseGroundTruth(poses, cases.ROOM_THRESHOLDS)
    true_rotation = poses[match_index, :, :3].T @ poses[query_index, :, :3]
    assert ground_truth.classify_match(query_index, match_index) is TRUE_POSITIVE
    assert ground_truth.classify_closure(query_index, match_index, true_rotation) is TRUE_POSITIVE
    for rotation in (None, np.eye(3)):
        assert ground_truth.classify_closure(query_index, match_index, rotation) is FALSE_POSITIVE


def test_has_orientations_on_recordings(data_directory):
    for name in ("garage_laps", "courthouse", "alberta"):
        assert not has_orientations(cases.load_true_poses(name))
    for name in ("kitti_06", "euroc_v101", "hololens_office"):
        assert has_orientations(cases.load_true_poses(name))
