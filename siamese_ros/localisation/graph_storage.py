"""Serialises the pose graph to the `poses` and `constraints` tables of a map."""

from collections.abc import Sequence

import numpy as np

from siamese_ros.localisation.pose_graph import Constraint, Node, PoseGraph
from siamese_ros.mapping.keyframe_database import KeyframeDatabase
from siamese_ros.mapping.schema import CONSTRAINTS, NO_KEYFRAME, POSES, Table, append_checksum


class GraphFile:
    """The stored pose `graph`, to which the current session appends nodes and constraints."""

    def __init__(self, database: KeyframeDatabase) -> None:
        self._store = store = database.store
        pose_rows, constraint_rows = store.load_rows(POSES), store.load_rows(CONSTRAINTS)
        # After a reset, the session has a new coordinate frame, unrelated to the stored one.
        was_cleared = bool(pose_rows or store.has_graph_writes) and not len(database)
        self._is_writable = bool(store.path) and not (store.read_only or was_cleared)
        self.graph = PoseGraph() if was_cleared else decode_graph(pose_rows, constraint_rows)
        self.graph.fix_all_nodes()
        self._row_ids = [row[0] for row in pose_rows]  # by node index
        used_ids = [*self._row_ids, *(row_id for row in constraint_rows for row_id in row[1:3])]
        self._first_pose_id = max(used_ids, default=-1) + 1
        self._first_constraint_id = max((row[0] for row in constraint_rows), default=-1) + 1

    def save(self) -> None:
        """Write the rows that changed since the last call."""
        if self._is_writable and (rows := self.take_changes()):
            self._store.write_graph_rows(rows)

    def take_changes(self) -> dict[tuple[Table, int], tuple]:
        """Return the rows that may have changed since the last call, keyed by table and id."""
        graph = self.graph
        node_indices, constraint_indices = graph.take_changes()
        id_offset = self._first_constraint_id - graph.first_free_constraint
        rows = [
            (POSES, encode_pose(self._get_row_id(index), graph.nodes[index], graph.poses[index]))
            for index in node_indices
        ]
        for index in constraint_indices:
            constraint = graph.constraints[index]
            pose_ids = self._get_row_id(constraint.first), self._get_row_id(constraint.second)
            rows.append((CONSTRAINTS, encode_constraint(index + id_offset, *pose_ids, constraint)))
        return {(table, row[0]): row for table, row in rows}

    def _get_row_id(self, node: int) -> int:
        fixed_count = self.graph.first_free_node
        if node < fixed_count:
            return self._row_ids[node]
        return self._first_pose_id + node - fixed_count


def decode_graph(pose_rows: Sequence[tuple], constraint_rows: Sequence[tuple]) -> PoseGraph:
    """Build a graph from validated rows, skipping constraints that refer to a missing pose."""
    graph, node_by_id, values = PoseGraph(), {}, _decode_blobs(pose_rows, 33)
    for (row_id, session_id, frame, stamp_ns, keyframe_id, _, _), pose, extrinsics, sigma_m in zip(
        pose_rows,
        values[:, :16].reshape(-1, 4, 4),
        values[:, 16:32].reshape(-1, 4, 4),
        values[:, 32].tolist(),
        strict=True,
    ):
        keyframe_id = None if keyframe_id == NO_KEYFRAME else keyframe_id
        node = Node(session_id, frame, stamp_ns, keyframe_id, extrinsics, sigma_m)
        node_by_id[row_id] = graph.add_node(node, pose)
    values = _decode_blobs(constraint_rows, 52)
    transforms, covariances = values[:, :16].reshape(-1, 4, 4), values[:, 16:].reshape(-1, 6, 6)
    for (_, first_id, second_id, is_closure, _, _), transform, covariance in zip(
        constraint_rows, transforms, covariances, strict=True
    ):
        if first_id in node_by_id and second_id in node_by_id:
            endpoints = node_by_id[first_id], node_by_id[second_id]
            graph.add_constraint(Constraint(*endpoints, transform, covariance, bool(is_closure)))
    return graph


def encode_pose(row_id: int, node: Node, pose: np.ndarray) -> tuple:
    """Return the `poses` row for `node` at `pose` (4, 4)."""
    keyframe_id = NO_KEYFRAME if node.keyframe_id is None else node.keyframe_id
    blob = _encode_blob(pose, node.base_from_camera, node.position_sigma_m)
    return append_checksum(row_id, node.session_id, node.frame, node.stamp_ns, keyframe_id, blob)


def encode_constraint(row_id: int, first_id: int, second_id: int, constraint: Constraint) -> tuple:
    """Return the `constraints` row that connects the `poses` rows `first_id` and `second_id`."""
    blob = _encode_blob(constraint.first_from_second, constraint.covariance)
    return append_checksum(row_id, first_id, second_id, int(constraint.is_closure), blob)


def _decode_blobs(rows: Sequence[tuple], column_count: int) -> np.ndarray:
    return np.frombuffer(b"".join([row[-2] for row in rows]), "<f8").reshape(-1, column_count)


def _encode_blob(*arrays: np.ndarray | float) -> bytes:
    return b"".join(np.asarray(array, "<f8").tobytes() for array in arrays)
