"""The pose graph: base poses, and the relative-pose constraints between them."""

import itertools
import math
import statistics
from dataclasses import dataclass, field

import numpy as np

from siamese_ros.geometry.se3 import (
    compute_relative_pose,
    invert_transform,
    make_diagonal_covariance,
    orthonormalise,
)

_MIN_SPACING_M = 0.2
UNINFORMATIVE_COVARIANCE = make_diagonal_covariance(100, 3)


@dataclass(frozen=True, eq=False)
class Node:
    """The robot base at one frame. A keyframe node also stores the camera extrinsics.

    `position_sigma_m` is non-zero if the pose was initialised from a non-metric loop closure.
    """

    session_id: int
    frame: int
    stamp_ns: int
    keyframe_id: int | None = None
    base_from_camera: np.ndarray = field(default_factory=lambda: np.eye(4), repr=False)
    position_sigma_m: float = 0.0


@dataclass(frozen=True, eq=False)
class Constraint:
    """An odometry edge between two node indices, or a loop closure from match to query."""

    first: int
    second: int
    first_from_second: np.ndarray
    covariance: np.ndarray = field(repr=False)
    is_closure: bool = False


class PoseGraph:
    """Nodes indexed from 0, with their `map_from_base` in `poses` and their edges in `adjacency`.

    Nodes before `first_free_node` belong to a saved map and are fixed, so that map coordinates,
    such as navigation goals, remain valid across sessions.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.poses: list[np.ndarray] = []
        self.constraints: list[Constraint] = []
        self.node_by_keyframe: dict[int, int] = {}
        self.adjacency: list[list[Constraint]] = []
        self.first_free_node = self.first_free_constraint = 0
        self._first_dirty_node = self._first_dirty_constraint = 0

    def add_node(self, node: Node, pose: np.ndarray) -> int:
        """Append `node` at `pose` (4, 4), and return its index."""
        index = len(self.nodes)
        self.nodes.append(node)
        self.poses.append(pose)
        self.adjacency.append([])
        if node.keyframe_id is not None:
            self.node_by_keyframe[node.keyframe_id] = index
        return index

    def add_constraint(self, constraint: Constraint) -> int:
        """Append `constraint`, and return its index."""
        self.constraints.append(constraint)
        for node in (constraint.first, constraint.second):
            self.adjacency[node].append(constraint)
        return len(self.constraints) - 1

    def disable_constraint(self, index: int) -> None:
        """Replace constraint `index` by an uninformative one, which keeps its nodes connected."""
        old = self.constraints[index]
        relative_pose = compute_relative_pose(self.poses[old.first], self.poses[old.second])
        new = Constraint(old.first, old.second, relative_pose, UNINFORMATIVE_COVARIANCE)
        self.constraints[index] = new
        self._first_dirty_constraint = min(self._first_dirty_constraint, index)
        for node in (old.first, old.second):
            self.adjacency[node] = [new if edge is old else edge for edge in self.adjacency[node]]

    def fix_all_nodes(self) -> None:
        """Exclude all existing nodes and constraints from optimisation."""
        self.first_free_node, self.first_free_constraint = len(self.nodes), len(self.constraints)
        self.take_changes()

    def take_changes(self) -> tuple[range, range]:
        """Return the node and constraint indices that may have changed since the last call."""
        nodes = range(self._first_dirty_node, len(self.nodes))
        constraints = range(self._first_dirty_constraint, len(self.constraints))
        self._first_dirty_node, self._first_dirty_constraint = nodes.stop, constraints.stop
        return nodes, constraints

    def get_camera_pose(self, index: int) -> np.ndarray:
        """Return `map_from_camera` (4, 4) of the keyframe node `index`."""
        return self.poses[index] @ self.nodes[index].base_from_camera

    def get_keyframe_spacing(self, keyframe_id: int) -> float:
        """Return the median distance in metres between consecutive keyframes near `keyframe_id`."""
        nodes = map(self.node_by_keyframe.get, range(keyframe_id - 6, keyframe_id + 7))
        positions = [self.poses[node][:3, 3] for node in nodes if node is not None]
        distances_m = [math.dist(*pair) for pair in itertools.pairwise(positions)]
        return max(statistics.median(distances_m or [1.0]), _MIN_SPACING_M)

    def compute_residual(self, constraint: Constraint) -> np.ndarray:
        """Return the pose (4, 4) that `constraint` predicts for its second node, relative to it."""
        predicted = self.poses[constraint.first] @ constraint.first_from_second
        return compute_relative_pose(self.poses[constraint.second], predicted)

    def transform_nodes_from(self, index: int, correction: np.ndarray) -> None:
        """Apply `correction` (4, 4), in the map frame, to node `index` and all later nodes."""
        correction = orthonormalise(correction)
        self.poses[index:] = [correction @ pose for pose in self.poses[index:]]
        self._first_dirty_node = min(self._first_dirty_node, index)

    def update_poses(self, poses: np.ndarray) -> None:
        """Set the first N free nodes to `poses` (N, 4, 4). Later nodes move with the last one."""
        end = self.first_free_node + len(poses)
        self.transform_nodes_from(end, poses[-1] @ invert_transform(self.poses[end - 1]))
        self.poses[self.first_free_node : end] = poses
        self._first_dirty_node = self.first_free_node
