"""Serialisation of a localiser session to `trajectory.tum` and `graph.g2o`, and its statistics."""

from pathlib import Path

import numpy as np

from siamese_ros.evaluation.localisation_replay import ReplayTrajectories
from siamese_ros.evaluation.metrics import compute_position_rmse_m
from siamese_ros.evaluation.replay import ReplayLog
from siamese_ros.evaluation.reports.outputs import HEADER_PREFIX
from siamese_ros.evaluation.reports.tables import VERTEX_IDS_PER_SESSION
from siamese_ros.geometry.rotations import quaternion_from_matrix
from siamese_ros.localisation.pose_graph import PoseGraph
from siamese_ros.localisation.yaw_bias import remove_yaw_bias

# Maps GTSAM's (rotation, translation) to g2o's (translation, quaternion vector = rotation / 2).
_G2O_FROM_GTSAM = np.kron([[0, 1], [0.5, 0]], np.eye(3))


def summarise_trajectories(
    trajectories: ReplayTrajectories, reference: np.ndarray | None
) -> dict[str, object]:
    """Return the `summary.json` entries for `trajectories`, given true camera poses (N, 3, 4)."""
    odometry, final = trajectories.odometry, trajectories.final
    summary: dict[str, object] = {"located": int(np.isfinite(final[:, 0, 0]).sum())}
    if reference is not None:
        positions = reference[..., 3]
        summary["odometry_error_rms_m"] = compute_position_rmse_m(odometry[:, :3, 3], positions)
        summary["path_error_rms_m"] = compute_position_rmse_m(final[:, :3, 3], positions)
    return summary


def write_trajectory(path: Path, log: ReplayLog, poses: np.ndarray) -> None:
    """Write the finite `poses` (N, 4, 4) to the TUM file `path`, with the stamps of `log`."""
    with path.open("w") as file:
        print(HEADER_PREFIX, "seconds x y z qx qy qz qw, of the base in the map frame", file=file)
        for entry, pose in zip(log.entries, poses, strict=True):
            if entry.stamp_ns is not None and np.isfinite(pose).all():
                sign = "-" if entry.stamp_ns < 0 else ""
                seconds, nanoseconds = divmod(abs(entry.stamp_ns), 10**9)
                print(f"{sign}{seconds}.{nanoseconds:09d}", *_format_pose(pose), file=file)


def write_graph(path: Path, graph: PoseGraph) -> None:
    """Write the current session's nodes and constraints in `graph` to the g2o file `path`.

    Nodes of earlier sessions that these constraints refer to are written as fixed vertices.
    """
    constraints = remove_yaw_bias(graph.constraints[graph.first_free_constraint :])
    fixed_indices = sorted(
        {edge.first for edge in constraints if edge.first < graph.first_free_node}
    )
    node_indices = [*fixed_indices, *range(graph.first_free_node, len(graph.nodes))]
    vertex_ids = {
        index: graph.nodes[index].session_id * VERTEX_IDS_PER_SESSION + graph.nodes[index].frame
        for index in node_indices
    }
    with path.open("w") as file:
        print(HEADER_PREFIX, "poses of the base in the map frame", file=file)
        for index in node_indices:
            print(
                "VERTEX_SE3:QUAT", vertex_ids[index], *_format_pose(graph.poses[index]), file=file
            )
        for index in fixed_indices or node_indices[:1]:
            print("FIX", vertex_ids[index], file=file)
        for edge in constraints:
            information = np.linalg.inv(_G2O_FROM_GTSAM @ edge.covariance @ _G2O_FROM_GTSAM.T)
            fields = _format_pose(edge.first_from_second)
            fields += [f"{value:.9g}" for value in information[np.triu_indices(6)]]
            print(
                "EDGE_SE3:QUAT", vertex_ids[edge.first], vertex_ids[edge.second], *fields, file=file
            )


def _format_pose(pose: np.ndarray) -> list[str]:
    return [f"{value:.9f}" for value in (*pose[:3, 3], *quaternion_from_matrix(pose[:3, :3]))]
