"""Converts a loop closure of any pose kind to a relative-pose constraint."""

import numpy as np

from siamese_ros.geometry.covariance import UNKNOWN_VARIANCE
from siamese_ros.geometry.se3 import (
    convert_from_ros_covariance,
    invert_transform,
    make_diagonal_covariance,
    make_transform,
    propagate_covariance,
)
from siamese_ros.localisation.pose_graph import Constraint, PoseGraph
from siamese_ros.matching import LoopClosure, Pose, PoseKind

_ORIENTATION_PRIOR_SIGMA_RAD = 0.3  # matching views have similar orientations
_CORRELATED_FRAME_COUNT = 10  # consecutive rotation-only estimates that share one error
_SPACINGS_PER_RAD = 10  # added translation σ, in keyframe spacings per radian of rotation σ


def build_closure_constraint(
    graph: PoseGraph,
    loop: LoopClosure,
    node: int,
    node_from_query: np.ndarray,
    sigma_m: float = 0.0,
) -> Constraint:
    """Return the base-frame constraint from the match to `node`, whose position σ is `sigma_m`."""
    match = graph.node_by_keyframe[loop.match.id]
    match_from_query, covariance = compute_measurement(
        loop.match_from_query, graph.get_keyframe_spacing(loop.match.id)
    )
    covariance += make_diagonal_covariance(graph.nodes[match].position_sigma_m + sigma_m, 0)
    query_from_node = invert_transform(node_from_query)
    transform = graph.nodes[match].base_from_camera @ match_from_query @ query_from_node
    return Constraint(
        match, node, transform, propagate_covariance(covariance, query_from_node), is_closure=True
    )


def compute_measurement(pose: Pose | None, spacing_m: float) -> tuple[np.ndarray, np.ndarray]:
    """Return `match_from_query` (4, 4), and its covariance (6, 6) in GTSAM order.

    A non-metric `pose` constrains the translation to about the keyframe spacing `spacing_m`, or
    more if the rotation is uncertain because the views have little overlap.
    """
    rotation, translation = (pose.rotation if pose else np.eye(3)), np.zeros(3)
    covariance = pose.covariance.copy() if pose else _ORIENTATION_PRIOR_SIGMA_RAD**2 * np.eye(6)
    sigma_m = spacing_m * (1 + _SPACINGS_PER_RAD * covariance.diagonal()[3:].max() ** 0.5)
    if pose is None or pose.translation is None:
        covariance[:3, :3] = sigma_m**2 * np.eye(3)
        covariance[3:, 3:] *= _CORRELATED_FRAME_COUNT
    elif pose.kind is PoseKind.UP_TO_SCALE:
        translation, scales = pose.translation * spacing_m, np.repeat([2 * sigma_m, 1], 3)
        covariance[:3, :3] -= (UNKNOWN_VARIANCE - 1) * np.outer(pose.translation, pose.translation)
        covariance *= np.outer(scales, scales)
    else:
        translation = pose.translation
    return make_transform(rotation, translation), convert_from_ros_covariance(covariance, rotation)
