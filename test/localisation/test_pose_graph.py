import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from siamese_ros.geometry.se3 import (
    compute_relative_pose,
    convert_from_ros_covariance,
    convert_to_ros_covariance,
    invert_transform,
    make_diagonal_covariance,
    make_transform,
    propagate_covariance,
    se3_exp,
    se3_log,
)
from siamese_ros.localisation.consistency_gate import find_gate_violation, passes_consistency_gate
from siamese_ros.localisation.odometry import OdometryIntegrator, compute_default_covariance
from siamese_ros.localisation.pose_graph import Constraint, Node, PoseGraph
from siamese_ros.localisation.solver import PoseGraphProblem, solve_pose_graph
from test.localisation.helpers import compute_distances_m

twists = arrays(float, 6, elements=st.floats(-1.5, 1.5))
FORWARD = se3_exp(np.array([0, 0, 0, 1.0, 0, 0]))


def integrate_steps(steps):
    return np.array(list(itertools.accumulate(steps, np.matmul, initial=np.eye(4))))


def make_arc(yaw_rad, distance_m=1.0):
    return se3_exp(np.array([0, 0, yaw_rad, distance_m, 0, 0]))


def build_chain_graph(steps):
    graph = PoseGraph()
    for index, pose in enumerate(integrate_steps(steps)):
        graph.add_node(Node(0, index, index), pose)
    for index, step in enumerate(steps):
        graph.add_constraint(Constraint(index, index + 1, step, compute_default_covariance(step)))
    return graph


def make_closure(match, query, measured=None):
    measured = np.eye(4) if measured is None else measured
    return Constraint(
        match, query, measured, make_diagonal_covariance(0.02, 0.003), is_closure=True
    )


@given(twists, twists, twists)
def test_propagate_covariance_matches_small_perturbation(pose, step, error):
    pose, step, error = se3_exp(pose), se3_exp(step), 1e-4 * error
    propagated_error = se3_log(compute_relative_pose(pose @ step, pose @ se3_exp(error) @ step))
    np.testing.assert_allclose(
        propagate_covariance(np.outer(error, error), step),
        np.outer(propagated_error, propagated_error),
        atol=1e-11,
    )


@given(twists, twists)
def test_from_ros_order_expects_translation_first_in_fixed_frame(pose, error):
    pose, error = se3_exp(pose), 1e-4 * error
    rotation = se3_exp(np.r_[error[3:], 0, 0, 0])[:3, :3] @ pose[:3, :3]
    local_error = se3_log(
        compute_relative_pose(pose, make_transform(rotation, pose[:3, 3] + error[:3]))
    )
    converted = convert_from_ros_covariance(np.outer(error, error), pose[:3, :3])
    np.testing.assert_allclose(converted, np.outer(local_error, local_error), atol=1e-10)
    np.testing.assert_allclose(
        convert_to_ros_covariance(converted, pose[:3, :3]), np.outer(error, error), atol=1e-15
    )


def test_consistency_gate_rejects_parallel_corridor_and_accepts_drifted_loop():
    u_turn = [make_arc(np.pi / 6, 2.6)] * 6
    parallel_corridors = build_chain_graph(
        [FORWARD] * 20 + u_turn + [FORWARD] * 20 + [make_arc(-np.pi / 6, 2.6)] * 6 + [FORWARD] * 5
    )
    assert not passes_consistency_gate(parallel_corridors, make_closure(5, 57))
    circle = build_chain_graph([make_arc(2 * np.pi / 100 + 0.002)] * 100)
    assert compute_distances_m(circle.poses[0], circle.poses[100]) > 3 and passes_consistency_gate(
        circle, make_closure(0, 100)
    )


def test_consistency_gate_narrows_with_closure_and_widens_with_disabled_constraint():
    graph, lateral_offset = (
        build_chain_graph([make_arc(2 * np.pi / 100)] * 105),
        se3_exp(np.array([0, 0, 0, 0, 2.0, 0])),
    )
    assert passes_consistency_gate(graph, make_closure(5, 105, lateral_offset))
    graph.add_constraint(make_closure(0, 100))
    assert not passes_consistency_gate(graph, make_closure(5, 105, lateral_offset))
    graph.disable_constraint(102)
    assert passes_consistency_gate(graph, make_closure(5, 105, lateral_offset))


@pytest.mark.parametrize("is_rotation", [False, True])
def test_find_gate_violation_reports_residual_and_exact_bound(is_rotation):
    graph = build_chain_graph([FORWARD] * 10)

    def find_violation(error):
        twist = [0, 0, error, 0, 0, 0] if is_rotation else [0, 0, 0, 0, error, 0]
        measured = graph.poses[10] @ se3_exp(np.array(twist, float))
        return find_gate_violation(graph, make_closure(0, 10, measured))

    violation = find_violation(2)
    expected_residual = "0.00 m, 114.6 deg" if is_rotation else "2.00 m, 0.0 deg"
    expected_bound = "2.1 deg" if is_rotation else "0.52 m"
    assert str(violation) == (
        f"residual {expected_residual} exceeds the odometry drift bound of {expected_bound}"
    )
    assert find_violation(1.01 * violation.bound) and not find_violation(0.99 * violation.bound)


@pytest.mark.parametrize("yaw_bias", [0, 0.002, -0.004])
def test_solve_pose_graph_removes_yaw_bias_outside_loop(yaw_bias):
    yaws = [0] * 60 + [2 * np.pi / 100] * 100
    graph = build_chain_graph([make_arc(yaw + yaw_bias) for yaw in yaws])
    graph.add_constraint(make_closure(60, 160))
    assert (
        compute_distances_m(
            solve_pose_graph(PoseGraphProblem.from_graph(graph)),
            integrate_steps(list(map(make_arc, yaws))),
        ).max()
        < 0.5
    )


def test_solve_pose_graph_tolerates_one_outlier_in_long_chain():
    graph = build_chain_graph([make_arc(2 * np.pi / 1500 * 1.02)] * 1520)
    for match in range(20):
        graph.add_constraint(make_closure(match, 1500 + match))
    graph.add_constraint(make_closure(10, 1515))
    poses = solve_pose_graph(PoseGraphProblem.from_graph(graph))
    assert compute_distances_m(poses[:20], poses[1500:1520]).max() < 0.1


@pytest.mark.parametrize(
    ("get_covariance", "is_used"),
    [
        (lambda n: 0.01 * n * np.eye(6) / np.repeat([1, 100], 3), True),
        (lambda n: np.zeros((6, 6)), False),
        (lambda n: 0.01 * np.eye(6), False),
        (lambda n: 1e6 * n * np.eye(6), False),
        (lambda n: -n * np.eye(6), False),
        (lambda n: np.full((6, 6), np.nan if n % 2 else np.inf), False),
    ],
)
def test_compute_step_uses_reported_covariance_only_if_plausible(get_covariance, is_used):
    integrator = OdometryIntegrator()
    *_, step = (
        integrator.compute_step(pose, n * 10**8, get_covariance(n))
        for n, pose in enumerate(integrate_steps([FORWARD] * 3))
    )
    np.testing.assert_allclose(
        step.covariance,
        make_diagonal_covariance(0.1, 0.01) if is_used else compute_default_covariance(FORWARD),
    )


@given(st.floats(0, 60), st.sampled_from([1, 10, 100]))
def test_compute_step_detects_no_jump_at_constant_speed_or_acceleration(speed, rate_hz):
    for speeds in ([speed] * 30, np.minimum(np.arange(30) * 3 / rate_hz, speed)):
        integrator, poses = (
            OdometryIntegrator(),
            integrate_steps([make_arc(0, step_speed / rate_hz) for step_speed in speeds]),
        )
        assert not any(
            integrator.compute_step(x, n * 10**9 // rate_hz, None).is_pose_jump
            for n, x in enumerate(poses)
        )


def test_transform_nodes_from_preserves_orthonormality():
    graph = build_chain_graph([make_arc(0.3)] * 3)
    for _ in range(200):
        graph.transform_nodes_from(
            1, graph.poses[2] @ make_arc(0.01) @ invert_transform(graph.poses[2])
        )
    np.testing.assert_allclose(
        graph.poses[3][:3, :3] @ graph.poses[3][:3, :3].T, np.eye(3), atol=1e-9
    )
