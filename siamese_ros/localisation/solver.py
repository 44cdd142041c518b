"""Optimises a pose graph with GTSAM. Inputs and outputs are arrays, for use in a subprocess."""

from dataclasses import dataclass, fields

import gtsam
import numpy as np

from siamese_ros.localisation.pose_graph import Constraint, PoseGraph
from siamese_ros.localisation.yaw_bias import remove_yaw_bias

_ROBUST_KERNEL = gtsam.noiseModel.mEstimator.Huber.Create(3.0)
_FIXED_NOISE_MODEL = gtsam.noiseModel.Constrained.All(6)
_MAX_ITERATIONS = 10


@dataclass(frozen=True, eq=False)
class PoseGraphProblem:
    """The `poses` (N, 4, 4) of the nodes from `first_free_node`, and `fixed_poses` by node index.

    `constraints` has one array for every `Constraint` field, as many objects are slow to pickle.
    """

    first_free_node: int
    poses: np.ndarray
    fixed_poses: dict[int, np.ndarray]
    constraints: dict[str, np.ndarray]

    @classmethod
    def from_graph(
        cls, graph: PoseGraph, constraints: list[Constraint] | None = None
    ) -> "PoseGraphProblem":
        """Build the problem for `constraints`, by default the free constraints of `graph`.

        If none refers to a saved node, the first free node is fixed.
        """
        start = graph.first_free_node
        constraints = constraints or graph.constraints[graph.first_free_constraint :]
        saved_nodes = {edge.first for edge in constraints if edge.first < start}
        fixed_poses = {node: graph.poses[node] for node in saved_nodes or {start}}
        names = (field.name for field in fields(Constraint))
        columns = {name: np.array([getattr(edge, name) for edge in constraints]) for name in names}
        return cls(start, np.array(graph.poses[start:]), fixed_poses, columns)


def solve_pose_graph(problem: PoseGraphProblem) -> np.ndarray:
    """Return the optimised free poses (N, 4, 4), or the initial ones if the error increased."""
    factors, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
    free_poses = dict(enumerate(problem.poses, problem.first_free_node))
    for node, pose in (problem.fixed_poses | free_poses).items():
        values.insert(node, gtsam.Pose3(pose))
    for node, pose in problem.fixed_poses.items():
        factors.addPriorPose3(node, gtsam.Pose3(pose), _FIXED_NOISE_MODEL)
    for edge in remove_yaw_bias(list(map(Constraint, *problem.constraints.values()))):
        noise = gtsam.noiseModel.Gaussian.Covariance(edge.covariance)
        noise = gtsam.noiseModel.Robust.Create(_ROBUST_KERNEL, noise) if edge.is_closure else noise
        measured = gtsam.Pose3(edge.first_from_second)
        factors.add(gtsam.BetweenFactorPose3(edge.first, edge.second, measured, noise))

    # Cholesky factorisation fails on a chain of a thousand nodes, and damping slows convergence.
    parameters = gtsam.GaussNewtonParams()
    parameters.setLinearSolverType("MULTIFRONTAL_QR")
    optimiser = gtsam.GaussNewtonOptimizer(factors, values, parameters)
    initial_error = optimiser.error()
    # The first iteration can increase the error, which would terminate `optimize`.
    for _ in range(_MAX_ITERATIONS):
        error = optimiser.error()
        optimiser.iterate()
        if abs(optimiser.error() - error) < 0.01 * error + 0.01:
            break
    if not optimiser.error() <= initial_error:
        return problem.poses
    rows = gtsam.utilities.extractPose3(optimiser.values())[-len(problem.poses) :]
    poses = problem.poses.copy()
    poses[:, :3, :3], poses[:, :3, 3] = rows[:, :9].reshape(-1, 3, 3), rows[:, 9:]
    return poses
