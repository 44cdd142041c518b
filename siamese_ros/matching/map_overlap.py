"""Matching of one map's keyframes against another map."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from siamese_ros.errors import InputError
from siamese_ros.mapping import records
from siamese_ros.matching.matcher import MAX_CAMERAS, Matcher
from siamese_ros.matching.results import LoopClosure

MIN_SHARED_KEYFRAMES = 5  # fewer may match a poster, and do not constrain the heading


class NoOverlapError(InputError):
    """The matches between two maps are insufficient to align them."""


@dataclass(frozen=True)
class InterMapClosure:
    """A loop closure from the later map's keyframe `keyframe_id` to the earlier map."""

    keyframe_id: int
    loop: LoopClosure


def find_inter_map_closures(matcher: Matcher, rows: Iterable[tuple]) -> Iterator[InterMapClosure]:
    """Replay `rows` of a `keyframes` table, by session, in `matcher`'s read-only earlier map."""
    for _, session_rows in itertools.groupby(rows, lambda row: records.decode_keyframe(row).run):
        matcher.reset()
        keyframe_ids = []  # by frame index
        frame_id, frame_ids = "", set[str]()
        for row in session_rows:
            keyframe, depth_png = records.decode_keyframe(row), records.get_depth_png(row)
            keyframe_ids.append(keyframe.id)
            # In formats 1 and 2, any further frame_id was part of the preceding camera's stream.
            if keyframe.frame_id in frame_ids or len(frame_ids) < MAX_CAMERAS:
                frame_ids.add(frame_id := keyframe.frame_id)
            result = matcher.process(
                records.decode_image(records.get_jpeg(row)),
                keyframe.stamp_ns,
                keyframe.camera,
                records.decode_image(depth_png) if depth_png else None,
                frame_id=frame_id,
            )
            for loop in result.loops:
                yield InterMapClosure(keyframe_ids[loop.query_frame], loop)


def assign_sequence_indices(matches: dict[int, LoopClosure]) -> dict[int, int]:
    """Map the later map's keyframe ids in `matches` to sequence indices of the earlier map.

    A camera that leaves a map keeps matching its last keyframe for several frames. Only the best
    of those frames is assigned to it; otherwise pruning would remove the others as redundant.
    """
    indices: dict[int, int] = {}
    for index, group in itertools.groupby(sorted(matches), lambda key: matches[key].match.place):
        keyframe_ids = list(group)
        if keyframe_ids[0] - 1 not in matches or keyframe_ids[-1] + 1 not in matches:
            keyframe_ids = [max(keyframe_ids, key=lambda key: matches[key].inliers)]
        indices |= dict.fromkeys(keyframe_ids, index)
    return indices
