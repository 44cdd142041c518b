"""Aligns the pose graph of a source map to a target map, and optimises it in that frame."""

import statistics
from dataclasses import replace
from functools import cached_property, partial

import cv2
import numpy as np

from siamese_ros.geometry.se3 import (
    compute_max_sigmas,
    compute_relative_pose,
    invert_transform,
    make_diagonal_covariance,
    propagate_covariance,
)
from siamese_ros.localisation.consistency_gate import passes_consistency_gate
from siamese_ros.localisation.graph_storage import GraphFile, decode_graph
from siamese_ros.localisation.measurement import build_closure_constraint
from siamese_ros.localisation.pose_graph import UNINFORMATIVE_COVARIANCE, Constraint, PoseGraph
from siamese_ros.localisation.solver import PoseGraphProblem, solve_pose_graph
from siamese_ros.localisation.triangulation import triangulate_keyframe
from siamese_ros.mapping.contents import MapSnapshot
from siamese_ros.mapping.keyframe_database import KeyframeDatabase
from siamese_ros.mapping.merging import MergeOffsets
from siamese_ros.mapping.schema import CONSTRAINTS, POSES, Table
from siamese_ros.matching.map_overlap import MIN_SHARED_KEYFRAMES, InterMapClosure, NoOverlapError

_MATCH_ANGLE_RAD = 0.3  # cameras within this angle and one keyframe spacing are expected to match
_CLUSTER_WINDOW = 16  # most recent closures from which a cluster's reference is selected
_EXACT_KD_TREE = {"algorithm": 4}


class MapAlignment:
    """The alignment of the `source` map to the `target` map, whose nodes are fixed.

    `rejected_keyframe_ids` holds the source keyframes whose loop closures were rejected.
    """

    def __init__(
        self, target: KeyframeDatabase, source: MapSnapshot, offsets: MergeOffsets
    ) -> None:
        self._offsets, self._graph_file = offsets, GraphFile(target)
        self._graph = self._graph_file.graph
        target.triangulate = partial(triangulate_keyframe, target, self._graph)
        self._source = decode_graph(
            list(source.iter_rows(POSES)), list(source.iter_rows(CONSTRAINTS))
        )
        self._closures: list[Constraint] = []
        self.rejected_keyframe_ids: set[int | None] = set()
        self._node_offset = self._graph.first_free_node

    def add_observation(self, observation: InterMapClosure) -> None:
        """Add the loop closure of `observation`, if both of its keyframes have poses."""
        graph, loop = self._graph, observation.loop
        query = self._source.node_by_keyframe.get(observation.keyframe_id)
        if loop.match.id not in graph.node_by_keyframe or query is None:
            return
        node, index = self._source.nodes[query], self._node_offset + query
        extrinsics, sigma_m = node.base_from_camera, node.position_sigma_m
        self._closures.append(build_closure_constraint(graph, loop, index, extrinsics, sigma_m))

    def build_rows(self) -> dict[tuple[Table, int], tuple]:
        """Return the aligned source graph and its closures, by table and id. Call it once, last."""
        self._append_source_graph()
        if self._node_offset:  # a target without poses defines no coordinate frame
            closures = self._align_by_consistent_closures()
            self._graph.update_poses(solve_pose_graph(self._build_problem(closures)))
            self._validate_alignment(closures)
        return self._graph_file.take_changes()

    def _append_source_graph(self) -> None:
        graph, offsets, node_offset = self._graph, self._offsets, self._node_offset
        for node, pose in zip(self._source.nodes, self._source.poses, strict=True):
            keyframe_id = (
                None if node.keyframe_id is None else node.keyframe_id + offsets.keyframe_id
            )
            session_id = node.session_id + offsets.session_id
            graph.add_node(replace(node, session_id=session_id, keyframe_id=keyframe_id), pose)
        for edge in self._source.constraints:
            graph.add_constraint(
                replace(edge, first=node_offset + edge.first, second=node_offset + edge.second)
            )

    def _align_by_consistent_closures(self) -> list[Constraint]:
        """Align by the largest cluster, and return it with all clusters that pass the gate."""
        graph, clusters = self._graph, sorted(self._cluster_closures(), key=len, reverse=True)
        if not clusters:
            raise NoOverlapError("the shared keyframes have no poses")
        closures, seed = clusters[0], min(clusters[0], key=_compute_uncertainty)
        pose = graph.poses[seed.second]
        correction = pose @ graph.compute_residual(seed) @ invert_transform(pose)
        graph.transform_nodes_from(self._node_offset, correction)
        graph.add_constraint(seed)
        for cluster in clusters[1:]:
            if self._passes_relaxed_gate(graph, min(cluster, key=_compute_uncertainty)):
                closures += cluster
            else:
                nodes = (self._source.nodes[edge.second - self._node_offset] for edge in cluster)
                self.rejected_keyframe_ids.update(node.keyframe_id for node in nodes)
        if (shared_count := len({closure.first for closure in closures})) < MIN_SHARED_KEYFRAMES:
            raise NoOverlapError(
                f"{shared_count} shared keyframes have consistent poses; "
                f"at least {MIN_SHARED_KEYFRAMES} are required"
            )
        if (rejected_count := len(self.rejected_keyframe_ids)) > len(closures) / 2:
            raise NoOverlapError(
                f"the maps align in more than one way (perceptual aliasing): {rejected_count} "
                f"keyframes contradict {len(closures)} loop closures; the limit is half as many"
            )
        for closure in closures:
            if closure is not seed:
                graph.add_constraint(closure)
        return closures

    def _cluster_closures(self) -> list[list[Constraint]]:
        """Group consecutive closures that are consistent with their most precise predecessor."""
        clusters: list[list[Constraint]] = []
        for closure in sorted(self._closures, key=lambda closure: closure.second):
            recent = clusters[-1][-_CLUSTER_WINDOW:] if clusters else []
            if recent and self._are_consistent(min(recent, key=_compute_uncertainty), closure):
                clusters[-1].append(closure)
            else:
                clusters.append([closure])
        return clusters

    def _are_consistent(self, earlier: Constraint, later: Constraint) -> bool:
        """Compose two closures through the target graph, and gate that in the source graph."""
        start, end = (self._graph.poses[x.first] @ x.first_from_second for x in (earlier, later))
        transform = compute_relative_pose(start, end)
        endpoints = earlier.second - self._node_offset, later.second - self._node_offset
        covariance = propagate_covariance(earlier.covariance, transform) + later.covariance
        composed = Constraint(*endpoints, transform, covariance, is_closure=True)
        return self._passes_relaxed_gate(self._source, composed)

    def _passes_relaxed_gate(self, graph: PoseGraph, closure: Constraint) -> bool:
        """Reject only a match with a different location; the solver handles smaller errors."""
        covariance = closure.covariance + make_diagonal_covariance(
            self._spacing_m / 2, _MATCH_ANGLE_RAD / 4
        )
        return passes_consistency_gate(graph, replace(closure, covariance=covariance))

    @cached_property
    def _spacing_m(self) -> float:
        match_ids = (self._graph.nodes[edge.first].keyframe_id or 0 for edge in self._closures)
        return statistics.median(map(self._graph.get_keyframe_spacing, match_ids))

    def _build_problem(self, closures: list[Constraint]) -> PoseGraphProblem:
        """Combine `closures` with the source's current relative poses, which are already optimal.

        Corruption may have disconnected the source graph, so consecutive nodes without an edge
        get an uninformative one.
        """
        graph, offset = self._graph, self._node_offset
        edges = [
            (offset + edge.first, offset + edge.second, edge.covariance)
            for edge in self._source.constraints
        ]
        connected = {(first, second) for first, second, _ in edges}
        pairs = ((node - 1, node) for node in range(offset + 1, len(graph.nodes)))
        edges += [(*pair, UNINFORMATIVE_COVARIANCE) for pair in pairs if pair not in connected]
        source_constraints = [
            Constraint(
                a,
                b,
                compute_relative_pose(graph.poses[a], graph.poses[b]),
                covariance,
                is_closure=True,
            )
            for a, b, covariance in edges
        ]
        return PoseGraphProblem.from_graph(graph, [*source_constraints, *closures])

    def _validate_alignment(self, closures: list[Constraint]) -> None:
        """Raise `NoOverlapError` if many unmatched source keyframes coincide with target ones."""
        graph, matched = self._graph, {closure.second for closure in closures}
        nodes = np.array(sorted(graph.node_by_keyframe.values()))
        poses = np.array([graph.get_camera_pose(node) for node in nodes])
        points = np.hstack([poses[:, :3, 3] / self._spacing_m, poses[:, :3, 2] / _MATCH_ANGLE_RAD])
        points, is_target = (points - points[0]).astype(np.float32), nodes < self._node_offset
        target_points = points[is_target]
        tree = cv2.flann_Index(target_points, _EXACT_KD_TREE)
        squared_distances = tree.knnSearch(points[~is_target], 1, params={})[1].ravel()
        unmatched = set(nodes[~is_target][squared_distances < 1].tolist()) - matched
        if len(unmatched) > len(matched) / 2:
            raise NoOverlapError(
                f"{len(matched)} keyframes match, but the alignment superimposes {len(unmatched)} "
                "on views that they do not match (perceptual aliasing); "
                "the limit is half as many"
            )


def _compute_uncertainty(closure: Constraint) -> float:
    sigma_m, sigma_rad = compute_max_sigmas(closure.covariance)
    return sigma_m * sigma_rad
