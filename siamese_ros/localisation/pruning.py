"""Contracts a saved pose graph onto the keyframes that a pruned map retains."""

import heapq
from dataclasses import dataclass, replace

import numpy as np

from siamese_ros.geometry.se3 import compute_max_sigmas, compute_relative_pose, propagate_covariance
from siamese_ros.localisation.graph_storage import decode_graph, encode_constraint, encode_pose
from siamese_ros.localisation.pose_graph import Constraint, PoseGraph
from siamese_ros.mapping.contents import MapSnapshot
from siamese_ros.mapping.schema import CONSTRAINTS, POSES, Table


@dataclass(frozen=True, eq=False)
class _Path:
    """The shortest path from a node to a retained node, `root`, in whose frame `covariance` is."""

    root: int
    sigma_m: float = 0.0
    edge_count: int = 0
    covariance: np.ndarray | float = 0.0


def build_pruned_rows(contents: MapSnapshot, new_ids: dict[int, int]) -> dict[Table, list[tuple]]:
    """Return the graph rows for the keyframes in `new_ids`, preserving poses and connectivity."""
    graph = decode_graph(list(contents.iter_rows(POSES)), list(contents.iter_rows(CONSTRAINTS)))
    nodes = graph.node_by_keyframe
    retained = sorted((nodes[old_id], new_ids[old_id]) for old_id in new_ids if old_id in nodes)
    row_ids = {node: row_id for row_id, (node, _) in enumerate(retained)}
    return {
        POSES: [
            encode_pose(row_id, replace(graph.nodes[node], keyframe_id=new_id), graph.poses[node])
            for row_id, (node, new_id) in enumerate(retained)
        ],
        CONSTRAINTS: [
            encode_constraint(row_id, row_ids[edge.first], row_ids[edge.second], edge)
            for row_id, edge in enumerate(_contract_graph(graph, list(row_ids)))
        ],
    }


def _contract_graph(graph: PoseGraph, roots: list[int]) -> list[Constraint]:
    """Return the lowest-σ constraint for every pair of `roots` with adjacent Voronoi regions."""
    paths = _find_shortest_paths(graph, roots)
    best: dict[frozenset[int], tuple[float, Constraint]] = {}
    for edge in graph.constraints:
        first, second = paths.get(edge.first), paths.get(edge.second)
        if first and second and first.root != second.root:
            sigma_m = first.sigma_m + compute_max_sigmas(edge.covariance)[0] + second.sigma_m
            pair = frozenset((first.root, second.root))
            if pair not in best or sigma_m < best[pair][0]:
                best[pair] = sigma_m, edge
    edges = (edge for _, edge in best.values())
    return [_compose_paths(graph, edge, paths[edge.first], paths[edge.second]) for edge in edges]


def _compose_paths(graph: PoseGraph, edge: Constraint, first: _Path, second: _Path) -> Constraint:
    transform = compute_relative_pose(graph.poses[first.root], graph.poses[second.root])
    covariance = _express_covariance_at(graph, edge, second.root) + second.covariance
    covariance += propagate_covariance(first.covariance + np.zeros((6, 6)), transform)
    # The consistency gate sums σ linearly, so the contracted edge must permit the same drift.
    covariance *= first.edge_count + 1 + second.edge_count
    return Constraint(first.root, second.root, transform, covariance, edge.is_closure)


def _find_shortest_paths(graph: PoseGraph, roots: list[int]) -> dict[int, _Path]:
    """Run multi-source Dijkstra from `roots`, with translation σ as the edge weight."""
    paths = {node: _Path(node) for node in roots}
    queue: list[tuple[float, int, int, int]] = []

    def enqueue_neighbours(node: int) -> None:
        for edge_index, edge in enumerate(graph.adjacency[node]):
            if (neighbour := edge.first + edge.second - node) not in paths:
                sigma_m = paths[node].sigma_m + compute_max_sigmas(edge.covariance)[0]
                heapq.heappush(queue, (sigma_m, neighbour, node, edge_index))

    for node in roots:
        enqueue_neighbours(node)
    while queue:
        sigma_m, node, parent, edge_index = heapq.heappop(queue)
        if node not in paths:
            path, edge = paths[parent], graph.adjacency[parent][edge_index]
            covariance = path.covariance + _express_covariance_at(graph, edge, path.root)
            paths[node] = _Path(path.root, sigma_m, path.edge_count + 1, covariance)
            enqueue_neighbours(node)
    return paths


def _express_covariance_at(graph: PoseGraph, edge: Constraint, node: int) -> np.ndarray:
    return propagate_covariance(
        edge.covariance, compute_relative_pose(graph.poses[edge.second], graph.poses[node])
    )
