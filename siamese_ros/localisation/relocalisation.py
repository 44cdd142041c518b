"""Relocalises a stationary robot from a single view.

Without depth evidence, the matcher requires a second view, because a planar image such as a poster
may occur at several locations. The keyframe poses of a map show whether a match is ambiguous.
"""

import math

from siamese_ros.localisation.pose_graph import PoseGraph
from siamese_ros.matching import LoopClosure
from siamese_ros.matching.verification import MIN_VERIFIED_INLIERS

_MIN_INLIERS = 2 * MIN_VERIFIED_INLIERS  # because no sequence of matches supports the view
_SAME_LOCATION_RADIUS = 8  # keyframe spacings


def select_unambiguous_candidate(
    candidates: list[LoopClosure], graph: PoseGraph
) -> LoopClosure | None:
    """Return the best candidate, if it has enough inliers and no distant one has over half that."""
    nodes = graph.node_by_keyframe
    posed = [loop for loop in candidates if loop.match.id in nodes]
    best = max(posed, key=lambda loop: loop.inliers, default=None)
    if best is None or best.inliers < _MIN_INLIERS:
        return None

    def is_same_location(loop: LoopClosure) -> bool:
        if loop.match.id not in nodes:
            return abs(loop.match.place - best.match.place) < _SAME_LOCATION_RADIUS
        positions = (graph.poses[nodes[match.id]][:3, 3] for match in (best.match, loop.match))
        radius_m = _SAME_LOCATION_RADIUS * graph.get_keyframe_spacing(best.match.id)
        return math.dist(*positions) < radius_m

    alternatives = (loop for loop in candidates if loop.inliers > best.inliers / 2)
    return best if all(map(is_same_location, alternatives)) else None
