"""Gives a keyframe's keypoints depths, from its neighbours and the odometry between them."""

from collections.abc import Iterator

import numpy as np

from siamese_ros.geometry.relative_pose import normalise_correspondences
from siamese_ros.geometry.se3 import (
    compute_pose_magnitude,
    compute_relative_pose,
    convert_to_ros_covariance,
    make_diagonal_covariance,
)
from siamese_ros.geometry.triangulation import triangulate_inverse_depths
from siamese_ros.localisation.odometry import compute_default_covariance
from siamese_ros.localisation.pose_graph import PoseGraph
from siamese_ros.mapping.keyframe_database import KeyframeDatabase
from siamese_ros.matching.keypoint_extractor import get_keypoint_sigma_px
from siamese_ros.matching.keypoint_matching import match_keypoints

_MAX_ID_OFFSET = 8  # within which neighbours are searched for
_NEIGHBOURS_PER_SIDE = 2
_MIN_BASELINE_M, _MAX_ROTATION_RAD = 0.05, 0.7
_MAX_RELATIVE_DEPTH_SIGMA = 0.1
_MOUNT_COVARIANCE = make_diagonal_covariance(0.005, 0.003)  # vibration that odometry does not see


def triangulate_keyframe(
    database: KeyframeDatabase, graph: PoseGraph, keyframe_id: int
) -> np.ndarray | None:
    """Return a depth (N,) in metres or 0 for each keypoint, or None without posed neighbours."""
    camera = database.store.get_keyframe(keyframe_id).camera
    neighbours = list(_find_neighbours(database, graph, keyframe_id))
    if not (camera and neighbours):
        return None
    keypoints = database.load_keypoints(keyframe_id)
    weighted_sums, weights = np.zeros((2, len(keypoints)))
    for neighbour_id, neighbour_from_keyframe in neighbours:
        matches = match_keypoints(keypoints, database.load_keypoints(neighbour_id))
        neighbour_camera = database.store.get_keyframe(neighbour_id).camera
        if not (matches.inlier_count and neighbour_camera):
            continue
        # A mismatch would pull the refinement away from the odometry's pose.
        pixels = matches.correspondences[matches.is_inlier]
        indices = matches.query_indices[matches.is_inlier]
        points = normalise_correspondences(
            pixels, camera, neighbour_camera, get_keypoint_sigma_px(keypoints.size)
        )
        covariance = convert_to_ros_covariance(
            compute_default_covariance(neighbour_from_keyframe) + _MOUNT_COVARIANCE,
            neighbour_from_keyframe[:3, :3],
        )
        inverse_depths, inverse_variances = triangulate_inverse_depths(
            points, neighbour_from_keyframe, covariance
        )
        weighted_sums[indices] += inverse_variances * inverse_depths
        weights[indices] += inverse_variances
    is_precise = _MAX_RELATIVE_DEPTH_SIGMA * weighted_sums > np.sqrt(weights)
    return np.divide(weights, weighted_sums, out=np.zeros_like(weights), where=is_precise)


def _find_neighbours(
    database: KeyframeDatabase, graph: PoseGraph, keyframe_id: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the nearest keyframes with a similar heading and a baseline, with their poses."""
    index = graph.node_by_keyframe.get(keyframe_id)
    if index is None or graph.nodes[index].position_sigma_m:
        return
    for side in (-1, 1):
        count = 0
        for neighbour_id in range(keyframe_id + side, keyframe_id + side * _MAX_ID_OFFSET, side):
            neighbour_index = graph.node_by_keyframe.get(neighbour_id)
            if neighbour_index is None or count == _NEIGHBOURS_PER_SIDE:
                continue
            node = graph.nodes[neighbour_index]
            pose = compute_relative_pose(
                graph.get_camera_pose(neighbour_index), graph.get_camera_pose(index)
            )
            baseline_m, rotation_rad = compute_pose_magnitude(pose)
            if (
                node.session_id == graph.nodes[index].session_id
                and not node.position_sigma_m
                and baseline_m > _MIN_BASELINE_M
                and rotation_rad < _MAX_ROTATION_RAD
                and database.store.can_read(neighbour_id)
            ):
                count += 1
                yield neighbour_id, pose
