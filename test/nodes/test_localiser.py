import os
import pathlib
import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Path
from tf2_msgs.msg import TFMessage
from visualization_msgs.msg import MarkerArray

from siamese_ros.errors import InputError
from siamese_ros.evaluation.metrics import compute_position_rmse_m
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.geometry.se3 import compute_relative_pose, se3_exp
from siamese_ros.io.messages import get_stamp_ns
from siamese_ros.nodes.settings import CameraSettings, LocaliserSettings
from siamese_ros.simulation.odometry import simulate_odometry
from siamese_ros.simulation.sequences import PERIOD_NS
from test.nodes.localiser_client import (
    BASE_FROM_CAMERA,
    TF_REMAPPINGS,
    LocaliserClient,
    compute_ground_truth,
    is_pose_close,
    to_matrix,
)
from test.robot import Robot, wait_until

ODOMETRY_OFFSET = se3_exp(np.array([0, 0, 2.0, 30, -12, 0]))


def get_frame_index(message):
    return get_stamp_ns(message) // PERIOD_NS - 1


def is_solver_idle(node):
    (pid,) = (pid for pid, command in node.process_group.items() if "spawn_main" in command)
    stat = pathlib.Path(f"/proc/{pid}/stat")
    initial_stat = stat.read_text()
    time.sleep(0.3)
    return ") S " in initial_stat and stat.read_text() == initial_stat


@pytest.fixture(scope="module")
def mapping_session(synthetic_frames, tmp_path_factory):
    """Map the demo sequence with drifting odometry, then stop the node with SIGINT."""
    directory, ground_truth = tmp_path_factory.mktemp("map"), compute_ground_truth(synthetic_frames)
    with closing(Robot(f"/mapping_{os.getpid()}", directory)) as robot:
        node = robot.start_node("localiser", remap=TF_REMAPPINGS, map_path=directory / "map.db")
        client, odometry, tf_arrivals_s = (
            LocaliserClient(robot),
            simulate_odometry(ground_truth),
            [],
        )
        robot.node.create_subscription(
            TFMessage, "tf", lambda _: tf_arrivals_s.append(time.monotonic()), 100, raw=True
        )
        client.publish_extrinsics()
        client.play_sequence(synthetic_frames[:-10], odometry[:-10])
        paths = robot.record_topic(Path, "path")
        markers = robot.record_topic(MarkerArray, "markers")
        wait_until(lambda: paths and markers)
        wait_until(lambda: is_solver_idle(node))  # the next frame applies its result
        client.play_sequence(synthetic_frames[-10:], odometry[-10:])
        wait_until(lambda: get_frame_index(paths[-1]) == len(synthetic_frames) - 1)
        session = SimpleNamespace(
            ground_truth=ground_truth,
            odometry=odometry,
            tf_arrivals_s=tf_arrivals_s[:],
            correction=client.wait_for_correction(),
            poses=client.poses,
            path=paths[-1],
            markers=markers[-1].markers,
            status=robot.get_status("localiser"),
            node=node,
            map_path=directory / "map.db",
        )
        os.killpg(node.process.pid, signal.SIGINT)
        node.process.wait(20)
    return session


def test_localiser_corrects_drift(mapping_session):
    ground_truth = mapping_session.ground_truth
    odometry = mapping_session.odometry
    correction = mapping_session.correction
    assert (correction.header.frame_id, correction.child_frame_id) == ("map", "odom")
    assert not is_pose_close(odometry[-1], ground_truth[-1], 4, 180)
    assert is_pose_close(to_matrix(correction) @ odometry[-1], ground_truth[-1], 1.5, 3)
    assert is_pose_close(
        to_matrix(correction) @ odometry[-1], to_matrix(mapping_session.poses[-1]), 1e-6, 1e-3
    )
    assert list(map(get_frame_index, mapping_session.poses)) == list(range(len(ground_truth)))
    variances = [pose.pose.covariance[0] for pose in mapping_session.poses]
    assert 0 < variances[-1] < variances[150] / 2

    indices = [get_frame_index(pose) for pose in mapping_session.path.poses]
    path = np.array([to_matrix(pose)[:3, 3] for pose in mapping_session.path.poses])
    assert indices == sorted(indices) and (indices[0], indices[-1]) == (0, len(ground_truth) - 1)
    odometry_error_m, path_error_m = (
        compute_position_rmse_m(positions, ground_truth[indices, :3, 3])
        for positions in (odometry[indices, :3, 3], path)
    )
    assert path_error_m < odometry_error_m / 3


def test_transform_is_periodic_and_postdated_from_odometry_clock(mapping_session):
    intervals_s = np.diff(mapping_session.tf_arrivals_s)
    assert np.median(intervals_s) == pytest.approx(0.05, abs=0.01) and intervals_s.max() < 0.5
    assert (
        get_stamp_ns(mapping_session.correction)
        == get_stamp_ns(mapping_session.poses[-1]) + 200_000_000
    )


def test_markers_and_diagnostics_match_map(mapping_session):
    keyframes, loops = mapping_session.markers
    assert len(keyframes.points) == pytest.approx(int(mapping_session.status["keyframes"]), abs=1)
    endpoints = np.array([[point.x, point.y] for point in loops.points]).reshape(-1, 2, 2)
    assert len(endpoints) > 5
    assert np.linalg.norm(endpoints[:, 0] - endpoints[:, 1], axis=1).max() < 10
    assert (mapping_session.status["state"], mapping_session.status["message"]) == ("located", "ok")


def test_localiser_and_solver_exit_cleanly_on_sigint(mapping_session):
    assert mapping_session.node.process.returncode == 0
    wait_until(lambda: not mapping_session.node.process_group)
    assert "Traceback" not in mapping_session.node.log and "leaked" not in mapping_session.node.log


def relocalise_stationary(mapping_session, robot, frames, **parameters):
    """Start a stationary localiser on blank images, then relocalise on a second-lap image."""
    robot.start_node(
        "localiser",
        remap=TF_REMAPPINGS,
        map_path=mapping_session.map_path,
        read_only=True,
        **parameters,
    )
    client = LocaliserClient(robot)
    client.publish_extrinsics()
    client.play_stationary_frames(np.zeros_like(frames[0].image), ODOMETRY_OFFSET, 2)
    wait_until(lambda: robot.get_status("localiser")["message"].startswith("lost"))
    assert robot.get_status("localiser")["state"] == "lost"
    assert not client.poses and not client.corrections
    client.play_stationary_frames(frames[190].image, ODOMETRY_OFFSET, 10)
    wait_until(lambda: robot.get_status("localiser")["state"] == "located")
    nearest = min(mapping_session.path.poses, key=lambda pose: abs(get_frame_index(pose) - 190))
    expected = to_matrix(nearest) @ compute_relative_pose(
        mapping_session.ground_truth[get_frame_index(nearest)], mapping_session.ground_truth[190]
    )
    assert is_pose_close(to_matrix(client.poses[-1]), expected, 0.3)
    return client, expected


def test_localiser_relocalises_while_stationary(mapping_session, robot, synthetic_frames):
    client, expected = relocalise_stationary(mapping_session, robot, synthetic_frames)
    client.play_stationary_frames(synthetic_frames[190].image, ODOMETRY_OFFSET, 1)
    time.sleep(0.5)  # the transform's stamp must advance with the clock, without new odometry
    correction = client.wait_for_correction()
    assert 0 < get_stamp_ns(correction) - time.time_ns() < 200_000_000
    assert all(
        is_pose_close(to_matrix(transform) @ ODOMETRY_OFFSET, expected, 0.3)
        for transform in client.corrections
    )


def test_localiser_publishes_one_initial_pose_if_publish_tf_is_false(
    mapping_session, robot, synthetic_frames
):
    client, expected = relocalise_stationary(
        mapping_session, robot, synthetic_frames, publish_tf=False
    )
    # Subscribe after relocalisation, as if AMCL started late.
    initial_poses = robot.record_topic(PoseWithCovarianceStamped, "initialpose")
    client.play_stationary_frames(synthetic_frames[190].image, ODOMETRY_OFFSET, 8)
    assert len(initial_poses) == 1 and initial_poses[0].header.frame_id == "map"
    assert is_pose_close(to_matrix(initial_poses[0]), expected, 0.3)
    assert not client.corrections


def test_localiser_interpolates_delayed_tf_odometry_with_custom_frames(robot, synthetic_frames):
    frame_parameters = {"odom_frame": "wheel_odom", "base_frame": "body"}
    node = robot.start_node("localiser", remap=TF_REMAPPINGS, **frame_parameters)
    client, ground_truth = LocaliserClient(robot), compute_ground_truth(synthetic_frames)
    client.process_image(synthetic_frames[0].image, 1)
    wait_until(lambda: "no transform leads from 'wheel_odom' to 'body'" in node.log)
    assert not client.corrections

    def publish_odometry_tf(index):
        client.publish_transform(
            ground_truth[index], synthetic_frames[index].stamp_ns, "wheel_odom", "body"
        )

    publish_odometry_tf(0)
    for index in (1, 3, 5):
        client.process_image(
            synthetic_frames[index].image,
            synthetic_frames[index].stamp_ns,
            partial(publish_odometry_tf, index + 1),
        )
        assert is_pose_close(
            client.wait_for_pose(synthetic_frames[index].stamp_ns), ground_truth[index], 0.1
        )
    assert client.wait_for_correction().child_frame_id == "wheel_odom"
    assert node.log.count("is assumed to face forward from the body's origin") == 1

    assert "another node" not in node.log
    wait_until(
        lambda: (
            client.publish_transform(np.eye(4), 5, "map", "wheel_odom")
            or "another node" in node.log
        )
    )


def test_transform_is_consistent_with_tf_if_odometry_topic_differs(robot, synthetic_frames):
    robot.start_node("localiser", remap=TF_REMAPPINGS)
    client, ground_truth = LocaliserClient(robot), compute_ground_truth(synthetic_frames)
    client.publish_extrinsics()
    for frame, pose in zip(synthetic_frames[:4], ground_truth, strict=False):
        client.publish_odometry(
            pose @ BASE_FROM_CAMERA, frame.stamp_ns, parent="visual", child="camera"
        )
        client.publish_transform(ODOMETRY_OFFSET @ pose, frame.stamp_ns)
        time.sleep(0.05)
        client.process_image(frame.image, frame.stamp_ns)
    correction = client.wait_for_correction()
    assert correction.child_frame_id == "odom"
    assert is_pose_close(client.wait_for_pose(synthetic_frames[3].stamp_ns), ground_truth[3], 1e-3)
    assert is_pose_close(
        to_matrix(correction) @ ODOMETRY_OFFSET @ ground_truth[3], ground_truth[3], 1e-3
    )


def test_second_camera_requires_extrinsics_for_poses(robot, synthetic_frames):
    node = robot.start_node("localiser", remap=TF_REMAPPINGS, cameras="front,rear")
    client, ground_truth = LocaliserClient(robot, "rear/"), compute_ground_truth(synthetic_frames)
    client.play_sequence(synthetic_frames[:2], ground_truth[:2])
    assert "no camera extrinsics for the images on" in node.log and not client.poses
    client.publish_extrinsics(np.diag([-1.0, -1, 1, 1]) @ BODY_FROM_OPTICAL)
    time.sleep(0.1)
    client.play_sequence(synthetic_frames[2:4], ground_truth[2:4])
    assert is_pose_close(client.wait_for_pose(synthetic_frames[3].stamp_ns), ground_truth[3], 1e-3)


@pytest.mark.parametrize(
    ("settings_type", "values"),
    [
        (CameraSettings, {"cameras": ("front", "front")}),
        (CameraSettings, {"cameras": ("front camera",)}),
        (CameraSettings, {"cameras": ("front", "")}),
        (LocaliserSettings, {"odom_frame": "map"}),
        (LocaliserSettings, {"map_frame": "/map"}),
        (LocaliserSettings, {"base_frame": ""}),
    ],
)
def test_settings_reject_invalid_names(settings_type, values):
    with pytest.raises(InputError, match="expected unique names"):
        settings_type(**values)


def test_only_localiser_requires_gtsam():
    program = (
        "import sys; sys.modules['gtsam'] = sys.modules['tf2_msgs'] = None\n"
        "import siamese_ros.nodes.matcher_node\n"
        "sys.modules.pop('tf2_msgs')\n"
        "from siamese_ros.nodes.localiser import main; main()"
    )
    completed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert completed.returncode == 1
    assert completed.stderr.startswith("error:") and "needs GTSAM" in completed.stderr
