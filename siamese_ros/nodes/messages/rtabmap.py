"""Conversions between ROS messages and the RTAB-Map adapter's data types."""

from contextlib import suppress

import numpy as np
from rtabmap_msgs import msg
from std_msgs.msg import Header

from siamese_ros.errors import InputError
from siamese_ros.io.messages import get_frame_id, get_stamp_ns, to_nanoseconds
from siamese_ros.localisation.rtabmap import (
    ImageHeader,
    Link,
    MetricClosure,
    RtabmapGraph,
    RtabmapNode,
)
from siamese_ros.localisation.transform_buffer import parse_pose
from siamese_ros.msg import LoopClosure
from siamese_ros.nodes.messages.poses import to_transform

_USER_CLOSURE = 4  # rtabmap::Link::kUserClosure


def parse_closure(message: LoopClosure) -> MetricClosure:
    """Convert `message`, which must be metric and within one session, or raise `InputError`."""
    if message.match_run_id != message.query_run_id:
        raise InputError(
            f"match_run_id is {message.match_run_id}; expected {message.query_run_id}, "
            "because there is no odometry for an earlier run"
        )
    if message.pose_kind != LoopClosure.POSE_METRIC:
        raise InputError(
            f"the pose is not metric: pose_kind is {message.pose_kind}; expected "
            f"{LoopClosure.POSE_METRIC}, which requires depth and a calibration"
        )
    match, pose = message.match_header, message.match_from_query
    return MetricClosure(
        ImageHeader(to_nanoseconds(match.stamp), match.frame_id),
        ImageHeader(get_stamp_ns(message), get_frame_id(message)),
        message.event_id,
        parse_pose(pose.position, pose.orientation),
        np.reshape(message.covariance, (6, 6)),
    )


def parse_graph(data: msg.MapData) -> RtabmapGraph:
    """Convert `data`, omitting the nodes that are never optimised: negative weight or no pose."""
    nodes = []
    for node in data.nodes:
        if node.weight >= 0 and np.isfinite(node.stamp):
            with suppress(InputError):
                pose = parse_pose(node.pose.position, node.pose.orientation)
                nodes.append(RtabmapNode(node.id, round(node.stamp * 1e9), pose))
    return RtabmapGraph(nodes, ((link.from_id, link.to_id) for link in data.graph.links))


def to_link_message(link: Link) -> msg.Link:
    """Convert `link` to a user closure, RTAB-Map's link type for external constraints."""
    return msg.Link(
        from_id=link.match.id,
        to_id=link.query.id,
        type=_USER_CLOSURE,
        transform=to_transform(link.match_from_query, Header(), "").transform,
        information=link.information.ravel(),
    )
