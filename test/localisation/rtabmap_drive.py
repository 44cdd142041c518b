"""Two laps of a circle, with RTAB-Map nodes and exact loop closures between tilted cameras."""

from types import SimpleNamespace

import numpy as np

from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL, quaternion_from_matrix
from siamese_ros.geometry.se3 import compute_relative_pose, se3_exp
from siamese_ros.localisation.rtabmap import ImageHeader, MetricClosure, RtabmapGraph, RtabmapNode

START_NS = 1_800_000_000 * 10**9
LAP_S = 10
EXTRINSICS = {
    "front": se3_exp(np.array([0.1, 0.3, -0.2, 0.8, 0.1, 1.2])) @ BODY_FROM_OPTICAL,
    "side": se3_exp(np.array([0.0, -0.1, 1.4, -0.3, 0.4, 0.9])) @ BODY_FROM_OPTICAL,
}
COVARIANCE = np.diag([0.01, 0.02, 0.1, 0.002, 0.01, 0.004]) ** 2


def to_stamp_ns(seconds):
    return START_NS + round(seconds * 1e9)


def compute_base_pose(seconds):
    return se3_exp(seconds * np.array([0, 0, 2 * np.pi / LAP_S, 1, 0, 0]))


def make_transform_message(parent, child, seconds, pose):
    """Return an object with the fields of a `TransformStamped`."""
    sec, nanosec = divmod(to_stamp_ns(seconds), 10**9)
    rotation = dict(zip("xyzw", quaternion_from_matrix(pose[:3, :3]).tolist(), strict=True))
    translation = dict(zip("xyz", pose[:3, 3].tolist(), strict=True))
    return SimpleNamespace(
        header=SimpleNamespace(stamp=SimpleNamespace(sec=sec, nanosec=nanosec), frame_id=parent),
        child_frame_id=child,
        transform=SimpleNamespace(
            translation=SimpleNamespace(**translation), rotation=SimpleNamespace(**rotation)
        ),
    )


def make_static_transforms():
    return [make_transform_message("base_link", name, 0, pose) for name, pose in EXTRINSICS.items()]


def make_odometry_transforms(trajectory=compute_base_pose, until_s=2 * LAP_S):
    times = np.arange(10 * until_s + 1) / 10
    return [
        make_transform_message("odom", "base_link", seconds, trajectory(seconds))
        for seconds in times
    ]


def make_rtabmap_graph(trajectory=compute_base_pose, seconds=range(2 * LAP_S + 1), links=()):
    """Return a graph with node `n + 1` at time `n`, for every `n` in `seconds`."""
    return RtabmapGraph([RtabmapNode(n + 1, to_stamp_ns(n), trajectory(n)) for n in seconds], links)


def make_metric_closure(
    match_s, query_s, revisit_id=0, covariance=COVARIANCE, cameras=("front", "front")
):
    pose = compute_relative_pose(
        compute_base_pose(match_s) @ EXTRINSICS[cameras[0]],
        compute_base_pose(query_s) @ EXTRINSICS[cameras[1]],
    )
    headers = (
        ImageHeader(to_stamp_ns(match_s), cameras[0]),
        ImageHeader(to_stamp_ns(query_s), cameras[1]),
    )
    return MetricClosure(*headers, revisit_id, pose, covariance)
