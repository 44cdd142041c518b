"""Converts a metric loop closure between two images to a link between two RTAB-Map nodes."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.geometry.se3 import (
    convert_from_ros_covariance,
    invert_transform,
    propagate_covariance,
)
from siamese_ros.localisation.odometry import compute_default_covariance
from siamese_ros.localisation.rtabmap_track import OdometryHistory

_POSE_TOLERANCE = 0.05  # metres and radians


@dataclass(frozen=True)
class ImageHeader:
    """The timestamp and coordinate frame that identify an image."""

    stamp_ns: int
    frame_id: str


@dataclass(frozen=True, eq=False)
class MetricClosure:
    """A loop closure whose pose (4, 4) and covariance (6, 6) are as in a metric `LoopClosure`."""

    match: ImageHeader
    query: ImageHeader
    revisit_id: int
    match_from_query: np.ndarray
    covariance: np.ndarray


@dataclass(frozen=True, eq=False)
class RtabmapNode:
    """An RTAB-Map node, with the odometry pose (4, 4) that RTAB-Map received for it."""

    id: int
    stamp_ns: int
    odom_from_base: np.ndarray


@dataclass(frozen=True, eq=False)
class Link:
    """A constraint from the base frame of the match node to that of the query node.

    `information` (6, 6) is ordered translation, then rotation, in the frame of the query node.
    RTAB-Map inverts a link that starts at the newer node without transforming this matrix.
    """

    match: RtabmapNode
    query: RtabmapNode
    match_from_query: np.ndarray
    information: np.ndarray


class RtabmapGraph:
    """The nodes in RTAB-Map's working memory, and the id pairs of its links."""

    def __init__(self, nodes: Iterable[RtabmapNode], links: Iterable[tuple[int, int]]) -> None:
        self.nodes = sorted(nodes, key=lambda node: node.stamp_ns)
        self._stamps_ns = [node.stamp_ns for node in self.nodes]
        self._links = set(map(frozenset, links))

    def has_link(self, link: Link) -> bool:
        """Return whether any link connects the two nodes of `link`."""
        return frozenset((link.match.id, link.query.id)) in self._links

    def find_nodes_near(self, stamp_ns: int, max_gap_ns: int) -> list[RtabmapNode]:
        """Return the nodes within `max_gap_ns` of `stamp_ns`: nearest first, then highest id."""
        start = bisect.bisect_left(self._stamps_ns, stamp_ns - max_gap_ns)
        nodes = self.nodes[start : bisect.bisect_right(self._stamps_ns, stamp_ns + max_gap_ns)]
        return sorted(nodes, key=lambda node: (abs(node.stamp_ns - stamp_ns), -node.id))


def build_link(
    closure: MetricClosure, graph: RtabmapGraph, history: OdometryHistory, max_gap_s: float
) -> Link:
    """Propagate `closure` and its covariance by odometry from both images to their nodes."""
    headers = closure.match, closure.query
    match, query = (_find_node(header, graph, history, max_gap_s) for header in headers)
    match_motion = history.get_motion(match.stamp_ns, closure.match.stamp_ns)
    query_motion = history.get_motion(closure.query.stamp_ns, query.stamp_ns)
    match_extrinsics, query_extrinsics = (
        history.get_extrinsics(header.frame_id, header.stamp_ns) for header in headers
    )
    query_from_node = invert_transform(query_extrinsics) @ query_motion
    match_base_from_node = match_extrinsics @ closure.match_from_query @ query_from_node

    rotation = closure.match_from_query[:3, :3]
    closure_covariance = convert_from_ros_covariance(
        _validate_positive_definite(closure.covariance), rotation
    )
    covariance = (
        propagate_covariance(compute_default_covariance(match_motion), match_base_from_node)
        + propagate_covariance(closure_covariance, query_from_node)
        + compute_default_covariance(query_motion)
    )
    information = np.roll(np.linalg.inv(covariance), 3, axis=(0, 1))
    return Link(
        match, query, match_motion @ match_base_from_node, (information + information.T) / 2
    )


def _validate_positive_definite(covariance: np.ndarray) -> np.ndarray:
    """Symmetrise `covariance`. RTAB-Map aborts on non-finite or non-positive information."""
    symmetric = (covariance + covariance.T) / 2
    eigenvalue = np.linalg.eigvalsh(symmetric)[0] if np.isfinite(symmetric).all() else np.nan
    if not eigenvalue > 0:
        raise InputError(
            f"its covariance is not positive definite (minimum eigenvalue {eigenvalue:.3g})"
        )
    return symmetric


def _find_node(
    header: ImageHeader, graph: RtabmapGraph, history: OdometryHistory, max_gap_s: float
) -> RtabmapNode:
    """Match a node by stamp and pose, since simulated time repeats stamps across sessions."""
    last_error = InputError(
        f"RTAB-Map's working memory has no node within {max_gap_s:g} s (max_gap_s) "
        f"of the image at {header.stamp_ns / 1e9:.3f} s"
    )
    for node in graph.find_nodes_near(header.stamp_ns, round(max_gap_s * 1e9)):
        try:
            expected_pose = history.get_pose(node.stamp_ns)
        except InputError as error:
            last_error = error
            continue
        # Compare only planar position and heading, which Reg/Force3DoF preserves.
        difference = np.abs(expected_pose - node.odom_from_base)[:2, [0, 3]].max()
        if difference < _POSE_TOLERANCE:
            return node
        last_error = InputError(
            f"the pose of RTAB-Map's node {node.id} differs by {difference:.3g} (limit "
            f"{_POSE_TOLERANCE} m or rad) from {history.base_frame!r} in {history.odom_frame!r} "
            "on /tf; base_frame and odom_frame must be the frames that RTAB-Map uses"
        )
    raise last_error
