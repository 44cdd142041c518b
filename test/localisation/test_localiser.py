import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
import pytest

from siamese_ros.errors import InputError
from siamese_ros.evaluation.ground_truth import PoseGroundTruth
from siamese_ros.evaluation.localisation_replay import OdometryReading, replay_with_odometry
from siamese_ros.evaluation.metrics import compute_position_rmse_m, score_loops
from siamese_ros.evaluation.pose_error import compute_pose_errors
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.geometry.se3 import (
    compute_pose_magnitude,
    compute_relative_pose,
    invert_transform,
    se3_exp,
)
from siamese_ros.io.frames import Frame
from siamese_ros.localisation import Localiser
from siamese_ros.localisation.localiser import (
    CLOSURE_REJECTED,
    KIDNAP,
    ODOMETRY_JUMP,
    UPWARD_CAMERA,
)
from siamese_ros.matching import PoseKind
from siamese_ros.simulation import conditions
from siamese_ros.simulation.odometry import compute_body_poses, simulate_odometry
from siamese_ros.simulation.sequences import (
    CAMERA,
    make_block_sequence,
    make_corridor_sequence,
    make_poster_sequence,
    make_yaw_transform,
)
from test.localisation.helpers import add_sensor_noise, compute_distances_m, run_localiser
from test.matching.runs import make_frames


def select_warnings(warnings, summary):
    return [text for texts in warnings for text in texts if text.partition(": ")[0] == summary]


def compute_rmse_m(poses, true_poses):
    return compute_position_rmse_m(poses[:, :3, 3], true_poses[:, :3, 3])


def wrap_images(images):
    return [Frame(image, n * 10**8, CAMERA) for n, image in enumerate(images)]


def test_process_corrects_drift_with_monocular_metric_closures(
    mapping_session, synthetic_frames, true_poses
):
    _, log, paths = mapping_session
    assert (
        compute_rmse_m(paths.odometry, true_poses) > 1
        and compute_rmse_m(paths.final, true_poses) < 0.3
    )
    assert compute_distances_m(paths.live[-20:], paths.final[-20:]).max() < 0.1
    errors = compute_pose_errors(
        log, np.array([rendered.world_from_camera for rendered in synthetic_frames])
    )
    metric = [error for error in errors if error.kind is PoseKind.METRIC]
    assert len(metric) > 15 and np.median([error.translation_error_m for error in metric]) < 0.05
    assert np.mean([error.is_in_confidence_region for error in metric]) > 0.85


def test_process_corrects_drift_at_night_without_calibration(synthetic_frames, true_poses):
    rng = np.random.default_rng(0)
    images = [
        conditions.apply_night_lighting(x.image, x.depth_m, rng) if n > 140 else x.image
        for n, x in enumerate(synthetic_frames)
    ]
    _, paths = run_localiser(
        [replace(x, camera=None) for x in wrap_images(images)], simulate_odometry(true_poses)
    )
    assert compute_rmse_m(paths.final, true_poses) < compute_rmse_m(paths.odometry, true_poses) / 2


def test_process_corrects_drift_with_executor_and_arbitrary_extrinsics(
    synthetic_frames, true_poses
):
    extrinsics = se3_exp(np.array([0.05, 0.2, 0.6, 0.8, -0.3, 1.2])) @ BODY_FROM_OPTICAL
    base = true_poses @ BODY_FROM_OPTICAL @ invert_transform(extrinsics)
    odometry = se3_exp(np.array([0, 0, 2, 4e5, 5e6, 30])) @ simulate_odometry(
        base
    )  # as on a UTM grid
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
        Localiser(executor=pool) as localiser,
    ):
        paths = replay_with_odometry(
            localiser,
            make_frames(synthetic_frames),
            lambda n, _: OdometryReading(odometry[n], extrinsics),
        )[1]
    assert compute_rmse_m(paths.final, base) < 0.3
    expected, actual = (
        compute_relative_pose(*base[[30, 215]]),
        compute_relative_pose(paths.final[30], paths.live[215]),
    )
    assert compute_pose_magnitude(compute_relative_pose(expected, actual))[0] < 0.3


def test_process_relocalises_stationary_robot_within_one_second(
    mapping_session, synthetic_frames, true_poses
):
    path, _, paths = mapping_session
    query_poses, errors = make_block_sequence(0).poses[5:170:11] @ make_yaw_transform(4), []
    query_poses[:, :3, 3] += query_poses[:, :3, 0] * 0.4
    with Localiser(map_path=str(path), read_only=True) as localiser:
        for index, rendered in zip(
            range(5, 170, 11), replace(make_block_sequence(0), poses=query_poses), strict=True
        ):
            localiser.reset()
            # The odometry starts two frames after the camera, far from the odometry origin.
            for tick, pose in enumerate([None, None, *[true_poses[100]] * 4]):
                output = localiser.process(
                    add_sensor_noise(rendered.image, tick), tick * 10**8, pose, CAMERA
                )
            if output.map_from_odom is not None:
                offset = compute_relative_pose(
                    true_poses[index], compute_body_poses(rendered.world_from_camera)
                )
                errors.append(
                    compute_pose_magnitude(
                        compute_relative_pose(
                            paths.final[index] @ offset, output.map_from_odom @ true_poses[100]
                        )
                    )
                )
    assert len(errors) >= 0.85 * len(query_poses)
    assert (np.median(errors, axis=0) < (0.05, np.radians(1))).all() and np.max(errors) < 1


def test_process_remains_lost_in_unmapped_scene(mapping_session):
    with Localiser(map_path=str(mapping_session[0]), read_only=True) as localiser:
        for n, rendered in enumerate(
            replace(make_block_sequence(1), poses=make_block_sequence(1).poses[:170:12])
        ):
            for tick in (2 * n, 2 * n + 1):
                output = localiser.process(
                    add_sensor_noise(rendered.image, tick), tick * 10**9, np.eye(4), CAMERA
                )
                assert output.map_from_odom is None and output.map_from_base is None


def test_process_relocalises_without_false_positives_among_repeated_posters(tmp_path):
    sequence = replace(make_poster_sequence(), poses=make_poster_sequence().poses[:180:2])
    rendered_frames, path = list(sequence), str(tmp_path / "site.db")
    map_poses = run_localiser(
        make_frames(rendered_frames), compute_body_poses(sequence.poses), map_path=path
    )[1].final
    queries, errors_m = list(zip(rendered_frames, map_poses, strict=True))[::4], []
    with Localiser(map_path=path, read_only=True) as localiser:
        for rendered, pose in queries:
            localiser.reset()
            output = localiser.process(
                add_sensor_noise(rendered.image, 0), 0, np.eye(4), CAMERA
            ).map_from_base
            if output is not None:
                errors_m.append(compute_distances_m(output, pose))
    assert len(errors_m) >= 0.85 * len(queries)  # positive control: unambiguous views relocalise
    assert np.max(errors_m) < 1


def test_process_preserves_saved_map_frame(mapping_session, synthetic_frames, true_poses):
    path, _, paths = mapping_session
    odometry = simulate_odometry(true_poses[:60] @ se3_exp(np.array([0, 0, 0.02, 0, 0, 0])), seed=5)
    odometry = odometry @ se3_exp(np.array([0, 0, -0.02, 0, 0, 0]))
    _, relocalised = run_localiser(
        make_frames(synthetic_frames[:60]), odometry, map_path=str(path), read_only=True
    )
    assert compute_distances_m(relocalised.final, paths.final[:60]).max() < 0.2
    assert compute_distances_m(relocalised.live[3:], paths.final[3:60]).max() < 0.3


@pytest.mark.parametrize("visibility", ["blank images", "instantaneous", "visible motion"])
def test_process_recovers_from_kidnap(mapping_session, synthetic_frames, true_poses, visibility):
    path, _, paths = mapping_session
    kidnap_images = {
        "blank images": [0 * synthetic_frames[0].image] * 5,
        "instantaneous": [],
        "visible motion": [rendered.image for rendered in synthetic_frames[20:70:2]],
    }[visibility]
    later_images = [add_sensor_noise(synthetic_frames[70].image, n) for n in range(6)] + [
        rendered.image for rendered in synthetic_frames[70:80]
    ]
    odometry = (
        true_poses[19]
        @ invert_transform(true_poses[70])
        @ true_poses[[70] * (len(kidnap_images) + 6) + list(range(70, 80))]
    )
    frames, warnings = (
        wrap_images(
            [*(rendered.image for rendered in synthetic_frames[:20]), *kidnap_images, *later_images]
        ),
        [],
    )
    _, actual = run_localiser(
        frames, [*true_poses[:20], *odometry], warnings, map_path=str(path), read_only=True
    )
    assert compute_distances_m(actual.live[-11:], paths.final[[70, *range(70, 80)]]).max() < 0.5
    assert compute_distances_m(actual.final[:20], paths.final[:20]).max() < 0.3
    kidnap_warnings = select_warnings(warnings, KIDNAP)
    assert bool(kidnap_warnings) == (visibility == "visible motion")
    if kidnap_warnings:
        assert "for 5 frames with stationary odometry (threshold 5 frames)" in kidnap_warnings[0]
        assert "for 6 frames" in kidnap_warnings[1]


@pytest.mark.parametrize("fault", ["reset", "spike", "nan", "scaled", "dropout", "restart"])
def test_process_warns_and_bounds_error_on_odometry_fault(synthetic_frames, true_poses, fault):
    odometry, frames, warnings = list(true_poses[:40]), make_frames(synthetic_frames[:40]), []
    if fault in ("reset", "restart"):
        odometry[20:] = invert_transform(true_poses[20]) @ true_poses[20:40]
    if fault == "restart":  # a stationary robot with a long odometry dropout
        frames[20:] = [replace(frame, stamp_ns=frame.stamp_ns + 10**10) for frame in frames[20:]]
    odometry[20] = {
        "spike": se3_exp(np.array([0, 0, 0, 500, 0, 0])),
        "nan": np.full((4, 4), np.nan),
        "scaled": 2 * true_poses[20],
        "dropout": None,
    }.get(fault, odometry[20])
    _, paths = run_localiser(frames, odometry, warnings)
    assert np.nanmax(compute_distances_m(paths.live, true_poses[:40])) < 2.5
    assert np.isfinite(paths.live[21:]).all() and not any(warnings[:20] + warnings[22:])
    expected_message = {"nan": "finite numbers", "scaled": "rigid", "dropout": ""}.get(
        fault, ODOMETRY_JUMP
    )
    assert expected_message in "".join(warnings[20])
    if fault == "spike":
        (warning,) = select_warnings(warnings[20:21], ODOMETRY_JUMP)
        values = re.search(r"step of (\S+) m, .* in 0.100 s exceeds the limit of (\S+) m", warning)
        assert float(values[1]) == pytest.approx(
            compute_distances_m(odometry[19], odometry[20]), abs=0.01
        )
        assert 1 < float(values[2]) < 5


def test_process_rejects_non_rigid_extrinsics(synthetic_frames):
    with (
        Localiser() as localiser,
        pytest.raises(InputError, match="base_from_camera is not a rigid"),
    ):
        localiser.process(
            synthetic_frames[0].image, 0, np.eye(4), base_from_camera=np.zeros((4, 4))
        )


def test_process_warns_once_for_upward_camera(synthetic_frames):
    with Localiser() as localiser:
        warnings = []
        for frame_id, extrinsics in [("a", BODY_FROM_OPTICAL), ("b", np.eye(4)), ("b", np.eye(4))]:
            output = localiser.process(
                synthetic_frames[0].image,
                0,
                np.eye(4),
                frame_id=frame_id,
                base_from_camera=extrinsics,
            )
            warnings.append(select_warnings([output.result.problems], UPWARD_CAMERA))
    assert list(map(len, warnings)) == [0, 1, 0]
    assert "'b' has an elevation of 90.0 deg, above the threshold of 81.9 deg" in warnings[1][0]


def test_process_accepts_flat_covariance_and_rejects_wrong_shape_without_side_effects(
    synthetic_frames, true_poses
):
    def compute_final_covariance(shape):
        with Localiser() as localiser:
            for n in range(3):
                frame, covariance = (
                    (synthetic_frames[n].image, n * 10**8, true_poses[n]),
                    n * 1e-3 * np.eye(6),
                )
                with pytest.raises(InputError, match=r"odom_covariance has shape \(3, 3\)"):
                    localiser.process(*frame, odom_covariance=np.eye(3))
                output = localiser.process(*frame, odom_covariance=covariance.reshape(shape))
        assert output.result.frame == 2
        return output.covariance

    np.testing.assert_array_equal(compute_final_covariance(36), compute_final_covariance((6, 6)))


def test_process_does_not_connect_recordings_across_time_jump(synthetic_frames, true_poses):
    frames = make_frames(synthetic_frames[:150]) + make_frames(synthetic_frames[:25])
    _, paths = run_localiser(frames, [*true_poses[:150], *true_poses[:25]])
    assert compute_distances_m(paths.final, [*true_poses[:150], *true_poses[:25]]).max() < 0.3


def test_process_rejects_aliased_corridor_closures_after_occlusion():
    sequence = make_corridor_sequence(1, exact=True)
    images = [rendered.image for rendered in sequence]
    order = [*range(100), *[100] * 8, *range(101, len(sequence))]
    frames = [
        add_sensor_noise(images[n], k) if n == 100 else images[n] for k, n in enumerate(order)
    ]
    frames[103:105] = [0 * images[0]] * 2
    frames[60] = 0 * images[0]
    warnings, poses = [], sequence.poses[order]
    log, paths = run_localiser(
        wrap_images(frames), simulate_odometry(compute_body_poses(poses)), warnings
    )
    score = score_loops(log, PoseGroundTruth(poses[:, :3]))
    assert score.false_loops == 0 and score.recall > 0.85
    rejections = select_warnings(warnings, CLOSURE_REJECTED)
    assert len(rejections) > 10  # positive control: the matcher reported false loop closures
    pattern = r"from frame \d+ to keyframe \d+, residual \S+ m, \S+ deg exceeds .* bound of \d"
    assert all(re.search(pattern, warning) for warning in rejections)
    assert compute_rmse_m(paths.final, compute_body_poses(poses)) < 0.3


def test_process_closes_loop_with_rear_camera_on_return_path(synthetic_frames, true_poses):
    u_turn = compute_body_poses(
        [synthetic_frames[69].world_from_camera @ make_yaw_transform(x) for x in range(15, 180, 15)]
    )
    return_poses = true_poses[69::-1] @ compute_body_poses(make_yaw_transform(180))
    base, rear_extrinsics = (
        np.array([*true_poses[:70], *u_turn, *return_poses]),
        compute_body_poses(make_yaw_transform(180)) @ BODY_FROM_OPTICAL,
    )
    rear_poses = BODY_FROM_OPTICAL.T @ base[70:] @ rear_extrinsics
    rear_poses[:, :3, 3] += 0.2
    base[70:] = BODY_FROM_OPTICAL @ rear_poses @ invert_transform(rear_extrinsics)
    frames = make_frames(
        [*synthetic_frames[:70], *replace(make_block_sequence(), poses=rear_poses)]
    )
    frames[70:] = [replace(frame, frame_id="rear") for frame in frames[70:]]
    odometry = simulate_odometry(base)
    with Localiser() as localiser:
        log, paths = replay_with_odometry(
            localiser,
            frames,
            lambda n, _: OdometryReading(
                odometry[n], rear_extrinsics if n >= 70 else BODY_FROM_OPTICAL
            ),
        )
    assert all(entry.loop for entry in log.entries[-10:])
    assert (
        compute_distances_m(
            paths.live[-1], paths.final[0] @ compute_relative_pose(base[0], base[-1])
        )
        < 0.2
    )
