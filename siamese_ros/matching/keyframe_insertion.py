"""The policy that decides which frames become keyframes, and at which sequence index."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from siamese_ros.mapping.features import DeepFeatures
from siamese_ros.mapping.keyframe import SESSION_INDEX_GAP, Keyframe
from siamese_ros.mapping.keyframe_database import KeyframeDatabase
from siamese_ros.mapping.landmarks import Keypoints
from siamese_ros.mapping.records import KeyframeRecord
from siamese_ros.matching.keyframe_selector import ViewpointChange
from siamese_ros.matching.loop_detector import STRONG_MATCH_SCORE, LoopTrack
from siamese_ros.matching.query_image import QueryImage
from siamese_ros.matching.results import LoopClosure
from siamese_ros.matching.settings import MatcherSettings

_MAX_KEYFRAMES_PER_INDEX = 4
_CAMERA_INDEX_STRIDE = 2**24


class KeyframePolicy:
    """The inserter of unmapped viewpoints, at the next sequence index unless they close a loop."""

    def __init__(
        self,
        database: KeyframeDatabase,
        settings: MatcherSettings,
        session_id: int,
        camera_index: int,
    ) -> None:
        """Reserve a range of sequence indices for `camera_index`, which is 0-based per session."""
        self._database, self._settings, self._session_id = database, settings, session_id
        camera_offset = camera_index * _CAMERA_INDEX_STRIDE
        self._sequence_index = database.max_sequence_index + SESSION_INDEX_GAP + camera_offset

    def insert_keyframe_if_needed(
        self,
        image: QueryImage,
        get_deep: Callable[[], DeepFeatures],
        get_keypoints: Callable[[], Keypoints],
        change: ViewpointChange,
        tracks: list[LoopTrack],
    ) -> Keyframe | None:
        """Return the keyframe that was inserted for `image`, or None."""
        if change.is_new:
            self._sequence_index += 1
        is_unmapped = change.is_new and not any(map(_makes_keyframe_redundant, tracks))
        if self._settings.read_only or (self._settings.keyframes == "auto" and not is_unmapped):
            return None
        index = self._sequence_index
        if tracks and tracks[0].hypothesis.can_close_loop:
            matched_index = tracks[0].observation.sequence_index
            index = matched_index if self._has_capacity(matched_index) else index
        origin = self._session_id, image.frame, image.stamp_ns, image.frame_id
        keyframe = Keyframe(self._database.next_id, *origin, index, image.camera)
        keypoints = get_keypoints()
        keypoints = replace(keypoints, depths_m=image.measure_depths(keypoints.points))
        record = KeyframeRecord(keyframe, get_deep(), image.depth_mm, keypoints)
        return keyframe if self._database.add_keyframe(record) else None

    def merge_revisited_keyframes(self, loops: Iterable[LoopClosure]) -> None:
        """Move keyframes inserted before `loops` were confirmed to the indices of their matches."""
        for loop in loops:
            index = self._database.get_sequence_index(loop.match.id)
            if loop.query_keyframe and self._has_capacity(index):
                self._database.set_sequence_index(loop.query_keyframe.id, index)

    def _has_capacity(self, sequence_index: int) -> bool:
        """Limit chains of merges, which could collapse a whole route onto `sequence_index`."""
        return self._database.count_keyframes_at(sequence_index) < _MAX_KEYFRAMES_PER_INDEX


def _makes_keyframe_redundant(track: LoopTrack) -> bool:
    """Return whether `track` matches so well that a new keyframe would not aid a later revisit."""
    is_supported = track.observation.score_increment > 0 or track.hypothesis.is_established
    return is_supported and track.observation.features.match_score >= STRONG_MATCH_SCORE
