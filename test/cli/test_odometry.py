import json
from dataclasses import replace

import gtsam
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from siamese_ros.errors import InputError
from siamese_ros.evaluation.metrics import compute_position_rmse_m
from siamese_ros.evaluation.odometry import RecordedOdometry
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.geometry.se3 import invert_transform, se3_exp
from siamese_ros.io.sources import open_source
from siamese_ros.simulation.odometry import compute_body_poses, simulate_odometry
from siamese_ros.simulation.sequences import CAMERA
from test import bags
from test.cli.commands import run_in_process

BASE_FROM_CAMERA = se3_exp(np.array([0, 0.1, 1.0, 0.5, 0.2, 1])) @ BODY_FROM_OPTICAL


def convert_to_rows(poses):
    """Convert `poses` (N, 4, 4) to rows of x, y, z, qx, qy, qz, qw."""
    return np.column_stack([poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat()])


def write_tum_odometry(path, frames, time_offset_s=0.0):
    odometry = simulate_odometry(compute_body_poses([frame.world_from_camera for frame in frames]))
    stamps_s = [frame.stamp_ns / 1e9 + time_offset_s for frame in frames]
    np.savetxt(path, np.column_stack([stamps_s, convert_to_rows(odometry)]), "%.6f")
    return path


def test_loops_odometry_file_gives_corrected_trajectory_and_graph(
    sequence_directory, synthetic_frames, tmp_path
):
    odometry_path = write_tum_odometry(tmp_path / "odometry.txt", synthetic_frames)
    poses_path, output_directory = sequence_directory / "poses.txt", tmp_path / "out"
    options = "--odometry", odometry_path, "--poses", poses_path, "--out", output_directory
    summary = json.loads(run_in_process("loops", sequence_directory, *options))
    assert summary["path_error_rms_m"] < 0.3 < 1 < summary["odometry_error_rms_m"]
    trajectory = np.loadtxt(output_directory / "trajectory.tum")
    stamps_s, positions = trajectory[:, 0], trajectory[:, 1:4]
    np.testing.assert_allclose(stamps_s, [frame.stamp_ns / 1e9 for frame in synthetic_frames])
    true_positions = np.array([frame.world_from_camera[:3, 3] for frame in synthetic_frames])
    rmse_m = compute_position_rmse_m(positions, true_positions)
    assert rmse_m == pytest.approx(summary["path_error_rms_m"])
    assert "Odometry and corrected trajectory" in (output_directory / "report.html").read_text()

    graph, values = gtsam.readG2o(str(output_directory / "graph.g2o"), True)
    assert graph.size() > values.size() > 100 and graph.error(values) < graph.size()
    np.testing.assert_allclose(values.atPose3(0).translation(), positions[0], atol=1e-6)


@pytest.mark.parametrize("topic", ["/odom", "/tf"])
def test_loops_reads_odometry_and_extrinsics_from_bag(
    synthetic_frames, tmp_path, topic, disable_plots
):
    """The return pass repeats the same images, so the trajectory must end at its start."""
    frames = [synthetic_frames[index] for index in (*range(0, 100, 2), *range(98, -1, -2))]
    camera_from_base = invert_transform(BASE_FROM_CAMERA)
    base_poses = np.array(
        [BODY_FROM_OPTICAL @ frame.world_from_camera @ camera_from_base for frame in frames]
    )
    odometry_rows = convert_to_rows(simulate_odometry(base_poses))
    extrinsics_row = convert_to_rows(BASE_FROM_CAMERA[None])[0]
    messages = [("/tf_static", bags.make_tf_message("base_link", "eye", extrinsics_row, 0))]
    for index, frame in enumerate(frames):
        stamp_ns, row = (index + 1) * 10**9, odometry_rows[index]
        if topic == "/odom":
            messages.append((topic, bags.make_odometry(row, stamp_ns)))
        else:
            messages.append((topic, bags.make_tf_message("odom", "base_link", row, stamp_ns)))
        messages.append(("/camera_info", bags.make_camera_info(CAMERA, stamp_ns)))
        messages.append(("/image", bags.make_image(frame.image[..., 1], stamp_ns)))
    bag_path = bags.write_bag(tmp_path / "bag", messages)
    run_in_process("loops", bag_path, "--odometry-topic", topic, "--out", tmp_path)
    positions = np.loadtxt(tmp_path / "trajectory.tum")[:, 1:4]
    odometry_rmse_m = compute_position_rmse_m(odometry_rows[:, :3], base_poses[:, :3, 3])
    assert compute_position_rmse_m(positions, base_poses[:, :3, 3]) < odometry_rmse_m


@pytest.mark.parametrize("child_frame", ["base_link", "/base_link", "", "eye", "footprint"])
def test_get_reading_returns_base_link_pose_for_any_child_frame(
    synthetic_frames, tmp_path, child_frame
):
    """The node behaves identically. The child frame of visual odometry is the camera."""
    odom_from_base = se3_exp(np.array([0, 0, 0.5, 3, 1, 0]))
    static_transforms = {
        "eye": BASE_FROM_CAMERA,
        "footprint": se3_exp(np.array([0, 0, 0, 0, 0, -0.3])),
    }
    messages = [
        ("/tf_static", bags.make_tf_message("base_link", name, convert_to_rows(pose[None])[0], 0))
        for name, pose in static_transforms.items()
    ]
    odom_from_child = odom_from_base @ static_transforms.get(child_frame, np.eye(4))
    odometry_message = bags.make_odometry(convert_to_rows(odom_from_child[None])[0], 10**9)
    messages.append(("/odom", replace(odometry_message, child_frame_id=child_frame)))
    messages.append(("/image", bags.make_image(synthetic_frames[0].image[..., 1], 10**9)))
    source = open_source(bags.write_bag(tmp_path / "bag", messages))
    reading = RecordedOdometry(source, "odom").get_reading(next(source.read_frames()))
    np.testing.assert_allclose(reading.odom_from_base, odom_from_base, atol=1e-9)
    np.testing.assert_allclose(reading.base_from_camera, BASE_FROM_CAMERA, atol=1e-9)


def test_loops_odometry_with_clock_offset_reports_time_range(
    sequence_directory, synthetic_frames, tmp_path
):
    path = write_tum_odometry(tmp_path / "odometry.txt", synthetic_frames, time_offset_s=1000)
    with pytest.raises(
        InputError, match=r"no odometry from .* poses span 1000\.100 to 1022\.500 s"
    ):
        run_in_process("loops", sequence_directory, "--odometry", path, "--out", tmp_path / "out")


@pytest.mark.parametrize("is_input", [True, False])
def test_loops_does_not_overwrite_user_trajectory(
    sequence_directory, synthetic_frames, tmp_path, is_input
):
    odometry_path = write_tum_odometry(tmp_path / "trajectory.tum", synthetic_frames)
    if not is_input:
        odometry_path = write_tum_odometry(tmp_path / "odometry.txt", synthetic_frames)
    expected_message = "is an input" if is_input else "was not generated"
    with pytest.raises(InputError, match=rf"trajectory\.tum {expected_message}"):
        run_in_process("loops", sequence_directory, "--odometry", odometry_path, "--out", tmp_path)
