"""Tests that odometry faults are reported and do not corrupt the pose estimate."""

import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from std_srvs.srv import Trigger

from siamese_ros.geometry.se3 import invert_transform, make_transform
from siamese_ros.io.messages import get_stamp_ns
from test.nodes.localiser_client import (
    TF_REMAPPINGS,
    LocaliserClient,
    compute_ground_truth,
    is_pose_close,
    to_matrix,
)
from test.robot import Robot, wait_until


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with closing(Robot(f"/odometry_{os.getpid()}", tmp_path_factory.mktemp("odometry"))) as robot:
        robot.start_node("localiser", remap=TF_REMAPPINGS)
        localiser_client = LocaliserClient(robot)
        localiser_client.publish_extrinsics()
        yield localiser_client


@pytest.fixture
def session(client, synthetic_frames):
    """Start a session, play its first ten frames, and return its frames and ground truth."""
    offset_ns = get_stamp_ns(client.similarities[-1]) if client.similarities else 0
    sequence = [
        replace(frame, stamp_ns=frame.stamp_ns + offset_ns) for frame in synthetic_frames[:15]
    ]
    reset_client = client.robot.node.create_client(Trigger, "reset")
    assert reset_client.wait_for_service(10) and reset_client.call(Trigger.Request()).success
    ground_truth = compute_ground_truth(sequence)
    client.play_sequence(sequence[:10], ground_truth[:10])
    client.wait_for_pose(sequence[9].stamp_ns)
    client.poses.clear()
    return sequence, ground_truth


def make_translation(x_m):
    return make_transform(np.eye(3), [x_m, 0, 0])


def wait_for_warning(client, expected_warning):
    wait_until(lambda: expected_warning in client.robot.get_status("localiser")["message"], 5)


def are_all_poses_close(client, sequence, ground_truth, *tolerances):
    client.wait_for_pose(sequence[-1].stamp_ns)
    expected_by_stamp = {
        frame.stamp_ns: pose for frame, pose in zip(sequence, ground_truth, strict=True)
    }
    return all(
        is_pose_close(to_matrix(message), expected_by_stamp[get_stamp_ns(message)], *tolerances)
        for message in client.poses
    )


FAULT_INJECTORS = {
    "ignoring invalid odometry": lambda client, pose, stamp_ns: client.publish_odometry(
        make_translation(np.nan), stamp_ns
    ),
    "within 1e+08 m": lambda client, pose, stamp_ns: client.publish_odometry(
        make_translation(1e300) @ pose, stamp_ns
    ),
    "timed out": lambda client, pose, stamp_ns: None,
    "another clock": lambda client, pose, stamp_ns: client.publish_odometry(
        pose, stamp_ns + 1_700_000_000 * 10**9
    ),
    "is zero or not finite": lambda client, pose, stamp_ns: client.publish_odometry(
        pose, stamp_ns, variance=0
    ),
    "ignoring an invalid transform": lambda client, pose, stamp_ns: client.publish_transform(
        make_translation(np.inf), stamp_ns
    ),
}


@pytest.mark.parametrize("expected_warning", FAULT_INJECTORS)
def test_localiser_reports_odometry_fault_and_recovers(client, session, expected_warning):
    (sequence, ground_truth), correction_count = session, len(client.corrections)
    for frame, pose in zip(sequence[10:12], ground_truth[10:12], strict=True):
        FAULT_INJECTORS[expected_warning](client, pose, frame.stamp_ns)
        client.process_image(frame.image, frame.stamp_ns)
    wait_for_warning(client, expected_warning)
    client.play_sequence(sequence[12:], ground_truth[12:])
    client.wait_for_correction()
    assert are_all_poses_close(client, sequence, ground_truth, 0.01)
    assert all(
        is_pose_close(to_matrix(transform), np.eye(4), 0.01)
        for transform in client.corrections[correction_count:]
    )
    assert max(map(get_stamp_ns, client.corrections)) < sequence[-1].stamp_ns + 10**9


@pytest.mark.parametrize("jump_type", ["reset", "translation"])
def test_localiser_keeps_pose_after_odometry_jump(client, session, jump_type):
    sequence, ground_truth = session
    jump = invert_transform(ground_truth[10]) if jump_type == "reset" else make_translation(500)
    odometry = jump @ ground_truth
    client.play_sequence(sequence[10:], odometry[10:])
    wait_for_warning(client, "the odometry jumped")
    assert is_pose_close(
        to_matrix(client.wait_for_correction()) @ odometry[-1], ground_truth[-1], 1.5, 10
    )
    assert are_all_poses_close(client, sequence, ground_truth, 1.5, 10)
