"""Adds the session's odometry to the pose graph, and filters the pose between optimisations."""

from dataclasses import dataclass

import numpy as np

from siamese_ros.geometry.se3 import (
    compute_pose_magnitude,
    invert_transform,
    make_diagonal_covariance,
    propagate_covariance,
    se3_exp,
    se3_log,
)
from siamese_ros.localisation.odometry import OdometryStep
from siamese_ros.localisation.pose_graph import Constraint, Node, PoseGraph

_MIN_COVARIANCE = make_diagonal_covariance(
    1e-3, 1e-4
)  # the noise floor of every odometry constraint
_MAX_NODE_ROTATION_RAD = 0.3  # between consecutive nodes


@dataclass(frozen=True, eq=False)
class Anchor:
    """The base pose at one frame, relative to the preceding node."""

    node: int
    node_from_base: np.ndarray


class PoseFilter:
    """A Kalman filter that creates nodes from odometry and corrects the latest ones at closures."""

    def __init__(self, graph: PoseGraph) -> None:
        self._graph = graph
        self.spacing_m = 1.0
        self.anchor: Anchor | None = None
        self._anchor_covariance = _MIN_COVARIANCE  # of `anchor.node_from_base`
        self._incoming_edges: dict[int, int] = {}  # the odometry constraint index, by end node
        self._covariances: dict[int, np.ndarray] = {}  # by node, relative to the local map

    @property
    def covariance(self) -> np.ndarray:
        """The covariance (6, 6) of the latest base pose, in GTSAM order."""
        assert self.anchor
        propagated = propagate_covariance(
            self._covariances[self.anchor.node], self.anchor.node_from_base
        )
        return propagated + self._anchor_covariance

    def predict_pose(
        self, step: OdometryStep, node: Node, odom_from_base: np.ndarray, force_node: bool
    ) -> Anchor:
        """Integrate `step`. Add `node` if `force_node`, for a keyframe, or after enough motion."""
        graph = self._graph
        if self.anchor is None:
            self.anchor = Anchor(graph.add_node(node, odom_from_base), np.eye(4))
            self._covariances[self.anchor.node] = _MIN_COVARIANCE
            return self.anchor
        previous, motion = self.anchor.node, self.anchor.node_from_base @ step.motion
        self._anchor_covariance = (
            propagate_covariance(self._anchor_covariance, step.motion) + step.covariance
        )
        self.anchor = Anchor(previous, motion)
        if node.keyframe_id is not None:
            self.spacing_m = graph.get_keyframe_spacing(node.keyframe_id)
        distance_m, angle_rad = compute_pose_magnitude(motion)
        is_distant = distance_m > 1.5 * self.spacing_m or angle_rad > _MAX_NODE_ROTATION_RAD
        if force_node or node.keyframe_id is not None or is_distant:
            index = graph.add_node(node, graph.poses[previous] @ motion)
            edge = Constraint(previous, index, motion, self._anchor_covariance)
            self._incoming_edges[index] = graph.add_constraint(edge)
            self._covariances[index] = self.covariance
            self.anchor, self._anchor_covariance = Anchor(index, np.eye(4)), _MIN_COVARIANCE
        return self.anchor

    def correct_pose(self, closure: Constraint) -> None:
        """Apply the Kalman update for `closure` to its query node and all later nodes."""
        node = closure.second
        prior, innovation = self._covariances[node], se3_log(self._graph.compute_residual(closure))
        gain = np.linalg.solve(prior + closure.covariance, prior).T
        self._apply_correction(node, node, se3_exp(gain @ innovation), prior - gain @ prior)

    def relocalise(self, closure: Constraint, start_node: int) -> None:
        """Move all nodes from `start_node` to satisfy `closure`, and disable the edge into it."""
        residual = self._graph.compute_residual(closure)
        self._apply_correction(start_node, closure.second, residual, closure.covariance)
        if start_node in self._incoming_edges:
            self._graph.disable_constraint(self._incoming_edges[start_node])

    def _apply_correction(
        self, start_node: int, node: int, correction: np.ndarray, covariance: np.ndarray
    ) -> None:
        graph, pose = self._graph, self._graph.poses[node]
        graph.transform_nodes_from(start_node, pose @ correction @ invert_transform(pose))
        self._covariances[node] = (covariance + covariance.T) / 2
        for index in range(node + 1, len(graph.nodes)):
            if index in self._incoming_edges:
                edge = graph.constraints[self._incoming_edges[index]]
                propagated = propagate_covariance(
                    self._covariances[edge.first], edge.first_from_second
                )
                self._covariances[index] = propagated + edge.covariance
