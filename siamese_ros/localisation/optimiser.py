"""Schedules pose-graph optimisation and applies its results."""

from concurrent.futures import BrokenExecutor, Executor, Future

import numpy as np

from siamese_ros.localisation.pose_graph import PoseGraph
from siamese_ros.localisation.solver import PoseGraphProblem, solve_pose_graph

_MAX_NODES_PER_FRAME = 5  # a solve is deferred until its amortised cost is at most this


class Optimiser:
    """A scheduler that solves in `executor` or synchronously. GTSAM blocks all Python threads."""

    def __init__(self, graph: PoseGraph, executor: Executor | None) -> None:
        self._graph, self._executor = graph, executor
        self._future: Future[np.ndarray] | None = None
        self._is_stale, self._frame_count = False, 0

    def request_solve(self, is_relocalisation: bool) -> None:
        """Mark the graph as stale. Discard a running solve that would undo a relocalisation."""
        self._is_stale = True
        if is_relocalisation:
            self._future = None

    def poll_solver(self) -> None:
        """Apply a completed solve, and start another if it is due. Call this once per frame."""
        graph = self._graph
        self._frame_count += 1
        if self._future and self._future.done():
            completed, self._future = self._future, None
            if completed.exception():  # assume that the worker was killed, and retry
                self._is_stale = True
            else:
                graph.update_poses(completed.result())
        free_node_count = len(graph.nodes) - graph.first_free_node
        is_due = self._frame_count * _MAX_NODES_PER_FRAME >= free_node_count
        if self._is_stale and is_due and not self._future:
            if self._executor:
                try:
                    problem = PoseGraphProblem.from_graph(graph)
                    self._future = self._executor.submit(solve_pose_graph, problem)
                    self._is_stale, self._frame_count = False, 0
                except BrokenExecutor:
                    self._executor = None
            else:
                self.solve_pending()

    def solve_pending(self) -> None:
        """Optimise the graph synchronously if it is stale or a solve is running."""
        if self._is_stale or self._future:
            self._is_stale, self._future, self._frame_count = False, None, 0
            self._graph.update_poses(solve_pose_graph(PoseGraphProblem.from_graph(self._graph)))
