"""Tests of the adapter over DDS, against fake RTAB-Map services with the real message types."""

import sys
import time
from importlib.util import find_spec

import numpy as np
import pytest
from geometry_msgs.msg import Point, Pose, Quaternion, TransformStamped, Vector3
from rclpy.qos import DurabilityPolicy

from siamese_ros.geometry.se3 import compute_relative_pose
from siamese_ros.localisation.transform_buffer import parse_pose
from siamese_ros.msg import LoopClosure
from siamese_ros.nodes.messages.standard import to_header
from test.localisation import rtabmap_drive
from test.robot import wait_until

requires_message_packages = pytest.mark.skipif(
    not (find_spec("rtabmap_msgs") and find_spec("tf2_msgs")),
    reason="needs rtabmap_msgs and tf2_msgs",
)


def to_pose(matrix):
    transform = rtabmap_drive.make_transform_message("", "", 0, matrix).transform
    return Pose(
        position=Point(**vars(transform.translation)),
        orientation=Quaternion(**vars(transform.rotation)),
    )


def to_transform(source):
    message = TransformStamped(child_frame_id=source.child_frame_id)
    message.header.frame_id = source.header.frame_id
    message.header.stamp.sec, message.header.stamp.nanosec = vars(source.header.stamp).values()
    message.transform.translation = Vector3(**vars(source.transform.translation))
    message.transform.rotation = Quaternion(**vars(source.transform.rotation))
    return message


def make_closure_message(match_s, query_s, **overrides):
    closure = rtabmap_drive.make_metric_closure(match_s, query_s)
    fields = {
        "header": to_header(closure.query.stamp_ns, "front"),
        "match_header": to_header(closure.match.stamp_ns, "front"),
        "pose_kind": LoopClosure.POSE_METRIC,
        "match_from_query": to_pose(closure.match_from_query),
        "covariance": closure.covariance.ravel(),
    }
    return LoopClosure(**fields | overrides)


def start_fake_rtabmap(robot, rejected_node_id):
    """Start fake services, and return the lists of received links and graph requests."""
    from rtabmap_msgs import msg, srv

    received_links, graph_requests = [], []
    nodes = [
        msg.Node(id=node.id, stamp=node.stamp_ns / 1e9, pose=to_pose(node.odom_from_base))
        for node in rtabmap_drive.make_rtabmap_graph().nodes
    ]
    intermediate_node = {
        "stamp": rtabmap_drive.to_stamp_ns(2.3) / 1e9,
        "pose": to_pose(rtabmap_drive.compute_base_pose(2.3)),
    }
    nodes.append(msg.Node(id=90, weight=-1, **intermediate_node))
    nodes.append(msg.Node(id=91, pose=Pose(orientation=Quaternion(w=0.0))))

    def add_link(request, response):
        received_links.append(request.link)
        return response

    def get_map(request, response):
        graph_requests.append(request)
        response.data.nodes = nodes
        response.data.graph.links = [
            link for link in received_links if link.to_id != rejected_node_id
        ]
        return response

    robot.node.create_service(srv.AddLink, "slam/rtabmap/add_link", add_link)
    robot.node.create_service(srv.GetMap, "slam/rtabmap/get_map_data", get_map)
    return received_links, graph_requests


@requires_message_packages
def test_rtabmap_link_adds_links_and_reports_counts(robot):
    from tf2_msgs.msg import TFMessage

    def wait_for_warning(text):
        return wait_until(lambda: text in robot.get_status("rtabmap_link")["message"])

    node = robot.start_node(
        "rtabmap_link", remap={"/tf": "tf", "/tf_static": "tf_static"}, rtabmap_node="slam/rtabmap"
    )
    wait_for_warning(f"no server for {robot.namespace}/slam/rtabmap/add_link")
    wait_for_warning("no transform from 'odom' to 'base_link'")
    static_publisher = robot.connect_publisher(
        "tf_static", TFMessage, durability=DurabilityPolicy.TRANSIENT_LOCAL
    )
    static_publisher.publish(
        TFMessage(transforms=list(map(to_transform, rtabmap_drive.make_static_transforms())))
    )
    odometry_transforms = list(map(to_transform, rtabmap_drive.make_odometry_transforms()))
    odometry_transforms[50].transform.translation.x = np.nan
    robot.connect_publisher("tf", TFMessage).publish(TFMessage(transforms=odometry_transforms))
    wait_for_warning("dropped a transform: to 'base_link'")

    closure_publisher = robot.connect_publisher("loop_closure", LoopClosure)
    for expected_warning, overrides in {
        "not metric": {"pose_kind": LoopClosure.POSE_UP_TO_SCALE},
        "earlier run": {"query_run_id": 1},
        "expected finite": {"match_from_query": Pose(position=Point(x=np.nan))},
    }.items():
        closure_publisher.publish(make_closure_message(1, 11, **overrides))
        wait_for_warning(expected_warning)
    closure_publisher.publish(
        make_closure_message(1, 11, header=to_header(rtabmap_drive.to_stamp_ns(11), "unknown"))
    )
    for times_s in [(5.1, 15.2), (2.3, 13.1), (2.4, 13.4)]:  # the last two are delayed
        closure_publisher.publish(make_closure_message(*times_s))

    received_links, graph_requests = start_fake_rtabmap(robot, rejected_node_id=16)
    wait_for_warning("rejected a link: from node 6 to 16")
    expected_counts = {
        "accepted": "1",
        "refused": "1",
        "redundant": "1",
        "unusable": "4",
        "pending": "0",
    }
    assert expected_counts.items() <= robot.get_status("rtabmap_link").items()
    assert sorted((link.from_id, link.to_id, link.type) for link in received_links) == [
        (3, 14, 4),
        (6, 16, 4),
    ]
    for link in received_links:
        expected = compute_relative_pose(
            rtabmap_drive.compute_base_pose(link.from_id - 1),
            rtabmap_drive.compute_base_pose(link.to_id - 1),
        )
        pose = parse_pose(link.transform.translation, link.transform.rotation)
        assert pose == pytest.approx(expected, abs=1e-5)
        assert np.linalg.eigvalsh(link.information.reshape(6, 6))[0] > 10

    request_count = len(graph_requests)
    time.sleep(1.3)
    assert len(graph_requests) == request_count  # no graph requests between revisits
    assert all(
        request.graph_only and not (request.optimized or request.global_map)
        for request in graph_requests
    )
    assert node.stop() == 0


@requires_message_packages
def test_rtabmap_link_rejects_invalid_node_name(robot):
    node = robot.start_node("rtabmap_link", rtabmap_node="rtab-map")
    assert node.process.wait(20) == 1
    assert "rtabmap_node is 'rtab-map'" in node.log
    assert "Traceback" not in node.log


@pytest.mark.parametrize(
    "package", ["rtabmap_msgs", pytest.param("tf2_msgs", marks=requires_message_packages)]
)
def test_rtabmap_link_reports_missing_package(robot, package):
    hide_package = f"import sys; sys.modules[{package!r}] = None"
    node = robot.start_process(
        sys.executable,
        "-c",
        f"{hide_package}; from siamese_ros.nodes.rtabmap_link import main; main()",
    )
    assert node.process.wait(20) == 1
    assert f"needs {package}: install" in node.log
    assert "Traceback" not in node.log
