import threading

import numpy as np
import pytest

from siamese_ros.geometry.se3 import make_transform
from siamese_ros.localisation.pose_graph import Constraint, Node, PoseGraph
from siamese_ros.nodes.messages.graph_view import MAX_MARKER_POINTS, MAX_PATH_POSES, GraphView
from siamese_ros.nodes.messages.standard import to_header

HEADER = to_header(0, "map")


def add_nodes(graph, count, session_id):
    for _ in range(count):
        index = len(graph.nodes)
        graph.add_node(
            Node(session_id, index, index, index), make_transform(np.eye(3), [index, 0, 0])
        )
        graph.add_constraint(Constraint(0, index, np.eye(4), np.eye(6), is_closure=True))


@pytest.mark.parametrize("count", [1, 2, 999, 1000, 1999, 20_000])
def test_graph_view_bounds_message_size_and_keeps_endpoints(count):
    add_nodes(graph := PoseGraph(), count, session_id=0)
    view = GraphView(graph, 0, threading.Lock())
    path = view.build_path(HEADER, (count, make_transform(np.eye(3), [count, 0, 0])))
    x_positions = [stamped.pose.position.x for stamped in path.poses]
    assert (x_positions[0], x_positions[-1]) == (0, count)
    assert min(count, MAX_PATH_POSES / 2) <= len(x_positions) <= MAX_PATH_POSES
    for marker in view.build_markers(HEADER, is_lost=False).markers:
        assert len(marker.points) <= MAX_MARKER_POINTS and marker.points[-1].x == count - 1


def test_graph_view_shows_only_saved_map_while_lost():
    add_nodes(graph := PoseGraph(), 5, session_id=0)
    graph.fix_all_nodes()
    add_nodes(graph, 3, session_id=1)
    view = GraphView(graph, 1, threading.Lock())
    assert not view.build_path(HEADER, None).poses
    for is_lost, expected_counts in ((True, [5, 10]), (False, [8, 16])):
        markers = view.build_markers(HEADER, is_lost).markers
        assert [len(marker.points) for marker in markers] == expected_counts
