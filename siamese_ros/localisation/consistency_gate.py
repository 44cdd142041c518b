"""Rejects loop closures whose residual exceeds the odometry drift bound."""

import heapq
import math
from dataclasses import dataclass

import numpy as np

from siamese_ros.geometry.se3 import compute_max_sigmas, compute_pose_magnitude
from siamese_ros.localisation.pose_graph import Constraint, PoseGraph

_GATE_SIGMAS = 4


@dataclass(frozen=True)
class GateViolation:
    """The residual of a rejected closure, and the `bound` that it exceeds.

    `bound` is in radians if `is_rotation`, and in metres otherwise.
    """

    error_m: float
    error_rad: float
    bound: float
    is_rotation: bool

    def __str__(self) -> str:
        bound = f"{math.degrees(self.bound):.1f} deg" if self.is_rotation else f"{self.bound:.2f} m"
        return (
            f"residual {self.error_m:.2f} m, {math.degrees(self.error_rad):.1f} deg "
            f"exceeds the odometry drift bound of {bound}"
        )


def passes_consistency_gate(graph: PoseGraph, closure: Constraint) -> bool:
    """Return whether drift on every path from query to match can account for the residual."""
    return find_gate_violation(graph, closure) is None


def find_gate_violation(graph: PoseGraph, closure: Constraint) -> GateViolation | None:
    """Test the translation and then the rotation residual of `closure`; return the first failure.

    Wheel and gyroscope errors are mostly biases, so σ accumulates linearly along a path.
    """
    errors, sigmas = (
        compute_pose_magnitude(graph.compute_residual(closure)),
        compute_max_sigmas(closure.covariance),
    )
    for error, sigma, is_rotation in zip(errors, sigmas, (False, True), strict=True):
        margin = _GATE_SIGMAS * sigma
        drift = _find_drift_below(graph, closure, max(error - margin, 0), is_rotation)
        if drift is not None:
            return GateViolation(*errors, bound=drift + margin, is_rotation=is_rotation)
    return None


def _find_drift_below(
    graph: PoseGraph, closure: Constraint, threshold: float, is_rotation: bool
) -> float | None:
    """Return the drift bound on the shortest path from query to match, by Dijkstra's algorithm.

    Return None as soon as the bound reaches `threshold`, or if the nodes are disconnected.
    """
    query_position = graph.poses[closure.second][:3, 3]
    visited, queue = set(), [(0.0, 0.0, closure.second)]
    while queue:
        sigma_sum, variance_sum, node = heapq.heappop(queue)
        drift = max(sigma_sum, _GATE_SIGMAS * math.sqrt(variance_sum))
        if drift >= threshold:
            return None
        if node == closure.first:
            return drift
        if node not in visited:
            visited.add(node)
            lever_arm_m = float(np.linalg.norm(graph.poses[node][:3, 3] - query_position))
            for edge in graph.adjacency[node]:
                sigma_m, sigma_rad = compute_max_sigmas(edge.covariance)
                sigma = sigma_rad if is_rotation else sigma_m + sigma_rad * lever_arm_m
                neighbour = edge.first + edge.second - node
                heapq.heappush(queue, (sigma_sum + sigma, variance_sum + sigma**2, neighbour))
    return None
