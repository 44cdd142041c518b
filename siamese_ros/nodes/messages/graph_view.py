"""Pose graph visualisation for RViz: the session's path, and keyframe and loop closure markers."""

import math
import threading
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from geometry_msgs.msg import PoseStamped, Vector3
from nav_msgs.msg import Path
from std_msgs.msg import ColorRGBA, Header
from visualization_msgs.msg import Marker, MarkerArray

from siamese_ros.localisation.pose_graph import PoseGraph
from siamese_ros.nodes.messages.poses import to_point, to_pose
from siamese_ros.nodes.messages.standard import to_header

T = TypeVar("T")
MAX_PATH_POSES, MAX_MARKER_POINTS = 1000, 2000
_BLUE, _ORANGE = ColorRGBA(r=0.3, g=0.6, b=1.0, a=1.0), ColorRGBA(r=1.0, g=0.6, b=0.1, a=1.0)


def _subsample_items(items: Sequence[T], max_count: int) -> list[T]:
    """Subsample `items`, keeping both ends. An integer stride rarely changes, avoiding flicker."""
    stride = max(math.ceil((len(items) - 1) / (max_count - 1)), 1)
    return [*items[:-1:stride], *items[-1:]]


class GraphView:
    """A builder of size-bounded messages from `graph`. Writers of the graph must hold `lock`."""

    def __init__(self, graph: PoseGraph, session_id: int, lock: threading.Lock) -> None:
        self._graph, self._session_id, self._lock = graph, session_id, lock
        self._loop_edges: list[tuple[int, int]] = []
        self._constraint_count = 0

    def build_path(self, header: Header, latest: tuple[int, np.ndarray] | None) -> Path:
        """Return the session's path up to `latest` (stamp_ns, pose), or an empty path for None."""
        if latest is None:
            return Path(header=header)
        graph = self._graph
        with self._lock:
            free_indices = range(graph.first_free_node, len(graph.nodes))
            indices = _subsample_items(free_indices, MAX_PATH_POSES - 1)
            nodes = [(graph.nodes[index], graph.poses[index]) for index in indices]
        nodes.sort(key=lambda entry: entry[0].frame)  # a keyframe's node can be added out of order
        trajectory = [
            (node.stamp_ns, pose) for node, pose in nodes if node.session_id == self._session_id
        ]
        if not trajectory or trajectory[-1][0] < latest[0]:
            trajectory.append(latest)
        poses = [
            PoseStamped(header=to_header(stamp_ns, header.frame_id), pose=to_pose(pose))
            for stamp_ns, pose in trajectory
        ]
        return Path(header=header, poses=poses)

    def build_markers(self, header: Header, is_lost: bool) -> MarkerArray:
        """Return the markers. If `is_lost`, only the saved map has poses in the map frame."""
        graph = self._graph
        with self._lock:
            added = graph.constraints[self._constraint_count :]
            self._constraint_count += len(added)
            self._loop_edges += [(edge.first, edge.second) for edge in added if edge.is_closure]
            node_count = graph.first_free_node if is_lost else len(graph.nodes)
            indices = _subsample_items(list(graph.node_by_keyframe.values()), MAX_MARKER_POINTS)
            edges = _subsample_items(self._loop_edges, MAX_MARKER_POINTS // 2)
            edges = [edge for edge in edges if max(edge) < node_count]
            keyframe_poses = [graph.poses[index] for index in indices if index < node_count]
            endpoint_poses = [graph.poses[index] for edge in edges for index in edge]
            size_m = graph.get_keyframe_spacing(next(iter(graph.node_by_keyframe), 0)) / 4
        markers = [
            _build_marker(header, "keyframes", Marker.SPHERE_LIST, keyframe_poses, size_m, _BLUE),
            _build_marker(header, "loops", Marker.LINE_LIST, endpoint_poses, size_m / 2, _ORANGE),
        ]
        return MarkerArray(markers=markers)


def _build_marker(
    header: Header,
    namespace: str,
    marker_type: int,
    poses: list[np.ndarray],
    size_m: float,
    colour: ColorRGBA,
) -> Marker:
    # RViz warns about a line list with a non-zero y or z scale.
    size_yz_m = 0.0 if marker_type == Marker.LINE_LIST else size_m
    return Marker(
        header=header,
        ns=namespace,
        type=marker_type,
        action=Marker.ADD if poses else Marker.DELETE,
        scale=Vector3(x=size_m, y=size_yz_m, z=size_yz_m),
        color=colour,
        points=[to_point(pose[:3, 3]) for pose in poses],
    )
