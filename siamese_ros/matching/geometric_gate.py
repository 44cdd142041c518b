"""The last stage of the loop decision, in which geometry outranks appearance.

A match that the sequence filter has confirmed still needs its own keypoint inliers. Only a change
of illumination or season excuses their absence, and that is judged over the whole sequence.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from siamese_ros.matching.verification import MIN_VERIFIED_INLIERS, GeometricMatch


@dataclass(frozen=True)
class _Thresholds:
    window_length: int = 24  # matches
    min_illumination_similarity: float = 0.7
    # Upper quartiles of the distinctive inlier counts, above which nothing has changed that much.
    max_night_inliers: float = 100
    max_season_inliers: float = 35
    min_distinctive_fraction: float = 0.05  # of that quartile, to exclude repeated structure
    min_inlier_fraction: float = 0.12  # of the keypoints, which suffices if an image has few
    min_coherent_matches: int = 20  # which remain even after a change of season


_THRESHOLDS = _Thresholds()


class GeometricGate:
    """The gate of one camera, with the statistics of its latest confirmed matches."""

    def __init__(self) -> None:
        self._hypothesis_id = -1
        self._history: deque[tuple[float, int]] = deque(maxlen=_THRESHOLDS.window_length)

    def select_matches(
        self, hypothesis_id: int, matches: Sequence[tuple[GeometricMatch, int]]
    ) -> list[bool]:
        """Return which of `matches`, each given with its inlier count, may close a loop."""
        if not matches:
            return []
        if hypothesis_id != self._hypothesis_id:
            self._hypothesis_id = hypothesis_id
            self._history.clear()
        statistics = [
            (match.illumination_similarity, len(match.matches.distinctive_inliers))
            for match, _ in matches
        ]
        similarities, distinctive_counts = zip(*self._history, *statistics, strict=True)
        self._history.extend(statistics)
        upper_quartile = np.percentile(distinctive_counts, 75)
        is_illumination_changed = fmean(similarities) < _THRESHOLDS.min_illumination_similarity
        if is_illumination_changed and upper_quartile < _THRESHOLDS.max_night_inliers:
            return [True] * len(matches)
        if upper_quartile < _THRESHOLDS.max_season_inliers:
            return [
                len(match.matches) >= _get_minimum(match, _THRESHOLDS.min_coherent_matches)
                for match, _ in matches
            ]
        min_distinctive_count = _THRESHOLDS.min_distinctive_fraction * upper_quartile
        return [
            count >= _get_minimum(match, MIN_VERIFIED_INLIERS)
            and len(match.matches.distinctive_inliers) >= min_distinctive_count
            for match, count in matches
        ]


def _get_minimum(match: GeometricMatch, count: int) -> float:
    """Return `count`, or less if one of the two images is blurred or has little texture."""
    keypoint_count = min(len(match.matches.query), len(match.matches.reference))
    return min(count, _THRESHOLDS.min_inlier_fraction * keypoint_count)
