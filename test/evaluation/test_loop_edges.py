import pytest

from benchmarks.poses import MAX_RMSE_RATIOS, evaluate_pose_graph, replay_sequence
from siamese_ros.matching import PoseKind


@pytest.mark.parametrize(("name", "max_ratio"), MAX_RMSE_RATIOS.items())
def test_write_g2o_edges_are_metric_and_reduce_odometry_error(data_directory, name, max_ratio):
    log = replay_sequence(name, True, "")  # cached for `evaluate_pose_graph`
    poses = [entry.loop.match_from_query for entry in log.entries if entry.loop]
    metric_count = sum(pose is not None and pose.kind is PoseKind.METRIC for pose in poses)
    assert metric_count >= 0.8 * len(poses) > 20
    odometry_rmse_m, optimised_rmse_m = evaluate_pose_graph(name)
    assert optimised_rmse_m <= max_ratio * odometry_rmse_m
