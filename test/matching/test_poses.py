from dataclasses import replace

import cv2
import numpy as np
import pytest

from siamese_ros.evaluation import cases
from siamese_ros.evaluation.pose_error import compute_pose_errors
from siamese_ros.evaluation.replay import replay_frames
from siamese_ros.geometry.calibration_monitor import (
    DEPTH_REGISTRATION_WARNING,
    DEPTH_UNIT_WARNING,
    INTRINSICS_WARNING,
)
from siamese_ros.matching import Matcher, PoseKind
from siamese_ros.simulation.sequences import CAMERA, make_room_sequence
from test.matching.runs import get_loops_by_frame, make_frames, run_rendered_frames


@pytest.fixture(scope="module")
def room_frames():
    """Return a prefix of the room sequence that has about 40 closures."""
    return list(replace(make_room_sequence(), poses=make_room_sequence().poses[:105]))


def evaluate_poses(frames, ground_truth, **settings):
    """Return the pose errors of the loop closures, and the set of input warnings."""
    warnings = set()
    with Matcher(**settings) as matcher:
        log = replay_frames(matcher, frames, lambda _, result: warnings.update(result.problems))
    errors = compute_pose_errors(
        log, np.array([rendered.world_from_camera for rendered in ground_truth])
    )
    assert len(errors) > 0.95 * len(get_loops_by_frame(log)) > 20
    return errors, warnings


def compute_coverage(errors):
    """Return the fraction of `errors` inside their 95% confidence regions."""
    return np.mean([error.is_in_confidence_region for error in errors])


def filter_by_kind(kind, errors):
    return [error for error in errors if error.kind is kind]


def test_revisit_has_one_id_and_poses_up_to_scale(synthetic_frames):
    log = run_rendered_frames(synthetic_frames)
    loops = list(get_loops_by_frame(log).values())
    assert [loop.first_in_event for loop in loops] == [True] + [False] * (len(loops) - 1)
    assert len({loop.revisit_id for loop in loops}) == 1
    errors = compute_pose_errors(
        log, np.array([rendered.world_from_camera for rendered in synthetic_frames])
    )
    up_to_scale = filter_by_kind(PoseKind.UP_TO_SCALE, errors)
    assert len(errors) == len(loops) and len(up_to_scale) > 0.75 * len(loops) > 20
    assert max(error.rotation_error_deg for error in up_to_scale) < 1
    assert compute_coverage(errors) > 0.85


def test_pose_is_rotation_only_for_zero_baseline(synthetic_frames):
    loops = get_loops_by_frame(
        run_rendered_frames(synthetic_frames[:90] + synthetic_frames[:20], keyframes="every_frame")
    )
    poses = [
        loop.match_from_query for index, loop in loops.items() if loop.match.frame == index - 90
    ]
    assert len(loops) == 20 and len(poses) > 5
    assert all(pose.kind is PoseKind.ROTATION_ONLY and pose.translation is None for pose in poses)
    assert all(np.diag(pose.covariance)[:3].min() > 1e5 for pose in poses)


@pytest.mark.parametrize("side", ["query", "match"])
def test_pose_is_metric_with_incomplete_depth_on_either_side(synthetic_frames, side):
    rng, frames = np.random.default_rng(0), make_frames(synthetic_frames)
    for index in range(101, len(synthetic_frames)) if side == "query" else range(101):
        depth_mm = (
            np.nan_to_num(synthetic_frames[index].depth_m * 1000).clip(0, 65535).astype(np.uint16)
        )
        depth_mm[rng.random(depth_mm.shape) < 0.2] = 0
        frames[index] = replace(frames[index], depth=depth_mm)
    errors, warnings = evaluate_poses(frames, synthetic_frames)
    errors_m = [error.translation_error_m for error in filter_by_kind(PoseKind.METRIC, errors)]
    assert len(errors_m) > 0.75 * len(errors) and not warnings
    assert np.median(errors_m) < 0.02 and max(errors_m) < 0.15
    assert compute_coverage(errors) > 0.85


def test_pose_covariance_covers_small_focal_length_error(room_frames):
    camera = replace(CAMERA, fx=306, fy=306)
    errors, warnings = evaluate_poses(
        make_frames(room_frames, depth=True, camera=camera), room_frames
    )
    metric = filter_by_kind(PoseKind.METRIC, errors)
    assert len(metric) > 0.75 * len(errors) and not warnings
    assert compute_coverage(errors) > 0.85
    assert np.median([error.chi_squared for error in metric]) > 0.7  # not too conservative


def widen_field_of_view(depth, scale=0.75):
    height, width = depth.shape
    zoom = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), 0, scale)
    return cv2.warpAffine(depth, zoom, (width, height), flags=cv2.INTER_NEAREST)


def convert_to_tum_units(depth):
    return (5000 * depth).astype(np.uint16)


@pytest.mark.parametrize(
    ("get_depth", "expected_warning"),
    [
        (lambda depths, index: widen_field_of_view(depths[index]), DEPTH_REGISTRATION_WARNING),
        (lambda depths, index: depths[max(index - 2, 0)], DEPTH_REGISTRATION_WARNING),
        (lambda depths, index: depths[index] * 1000, DEPTH_UNIT_WARNING),
        (lambda depths, index: depths[index].astype(np.uint16), DEPTH_UNIT_WARNING),
    ],
    ids=["wider field of view", "stale", "float millimetres", "integer metres"],
)
def test_invalid_depth_gives_warning_and_no_metric_pose(room_frames, get_depth, expected_warning):
    depths = [rendered.depth_m for rendered in room_frames]
    frames = [
        replace(frame, depth=get_depth(depths, index))
        for index, frame in enumerate(make_frames(room_frames))
    ]
    errors, warnings = evaluate_poses(frames, room_frames)
    assert warnings == {expected_warning}
    assert not filter_by_kind(PoseKind.METRIC, errors)
    assert compute_coverage(errors) > 0.85


def test_depth_unit_setting_scales_depth(room_frames):
    frames = [
        replace(frame, depth=convert_to_tum_units(frame.depth))
        for frame in make_frames(room_frames, depth=True)
    ]
    errors, warnings = evaluate_poses(frames, room_frames, depth_unit_m=1 / 5000)
    assert np.nanmedian([error.translation_error_m for error in errors]) < 0.02 and not warnings


@pytest.mark.parametrize(
    "intrinsics",
    [{"distortion": (-0.28, 0.07, 0, 0)}, {"fx": 240, "fy": 240}],
    ids=["raw", "focal"],
)
def test_invalid_intrinsics_give_warning_and_no_metric_pose(room_frames, intrinsics):
    errors, warnings = evaluate_poses(
        make_frames(room_frames, depth=True, camera=replace(CAMERA, **intrinsics)), room_frames
    )
    assert INTRINSICS_WARNING in warnings
    assert not filter_by_kind(PoseKind.METRIC, errors)
    assert compute_coverage(errors) > 0.8


def test_pose_covariance_is_consistent_for_recorded_depth(data_directory):
    frames, poses = cases.load_interleaved_sequence("hololens_office")
    with Matcher() as matcher:
        metric = filter_by_kind(
            PoseKind.METRIC, compute_pose_errors(replay_frames(matcher, frames), poses)
        )
    assert len(metric) > 69
    assert 0.85 <= compute_coverage(metric) <= 0.99
    assert np.median([error.rotation_error_deg for error in metric]) < 0.7
    assert np.median([error.translation_error_m for error in metric]) < 0.02


def test_pose_is_consistent_or_not_metric_for_misregistered_recorded_depth(data_directory):
    """Check depth from a wider lens. The previous test is the control with registered depth."""
    frames, poses = cases.load_interleaved_sequence("hololens_office")
    frames = [replace(frame, depth=widen_field_of_view(frame.depth, 0.72)) for frame in frames]
    with Matcher() as matcher:
        errors = compute_pose_errors(replay_frames(matcher, frames), poses)
    metric = filter_by_kind(PoseKind.METRIC, errors)
    assert len(errors) > 69
    assert sum(error.is_in_confidence_region for error in metric) >= 0.85 * len(metric)


def test_pose_has_rotation_from_day_to_night(data_directory):
    frames = [
        replace(frame, camera=CAMERA)
        for frame in cases.load_frames(cases.DAY_RIGHT, cases.NIGHT_RIGHT)
    ]
    with Matcher() as matcher:
        poses = [
            loop.match_from_query
            for loop in get_loops_by_frame(replay_frames(matcher, frames)).values()
        ]
    assert sum(map(bool, poses)) >= 0.95 * len(poses) > 85
    # Both sequences have the same heading along the route.
    assert np.median([np.trace(pose.rotation) for pose in poses if pose]) > 1 + 2 * np.cos(0.2)
