"""Scoring of a query against keyframes by patches, and geometric verification by keypoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from siamese_ros.geometry.correspondences import Correspondences
from siamese_ros.geometry.planarity import count_off_plane_points
from siamese_ros.mapping.features import DeepFeatures
from siamese_ros.mapping.keyframe import Keyframe
from siamese_ros.mapping.keyframe_database import KeyframeDatabase
from siamese_ros.mapping.landmarks import Keypoints
from siamese_ros.matching.background_model import BackgroundModel
from siamese_ros.matching.keyframe_selector import KeyframeDecision
from siamese_ros.matching.keypoint_matching import (
    KeypointMatches,
    compute_uncovered_fraction,
    match_keypoints,
)
from siamese_ros.matching.pair_classifier import PairFeatures
from siamese_ros.matching.patch_matching import (
    PatchMatches,
    compute_warp_angle_deg,
    locate_patches,
    match_patches_batch,
)

_ADJACENT_OFFSETS, _DISTANT_OFFSETS = (-2, 2), (-12, -7, -4, 4, 7, 12)  # in sequence indices
_MIN_PLANAR_INLIERS, _MAX_PLANAR_OFF_PLANE_COUNT = 100, 14
_MIN_SCORE_FOR_ROLL = 0.15  # match score above which patches give a reliable roll
_MAX_COVISIBLE_OFFSET = 8  # sequence indices
_RERANKED_COUNT = 4
_AMPLE_INLIERS = 150  # which determine a pose so well that no other keyframe is tried
MIN_VERIFIED_INLIERS = 30  # unrelated images have up to about 20


@dataclass(frozen=True, eq=False)
class LoopCandidate:
    """A keyframe, with the features of its comparison with a query."""

    keyframe_id: int
    features: PairFeatures
    roll_deg: float


@dataclass(frozen=True, eq=False)
class GeometricMatch:
    """A keyframe and its keypoint `matches` with a query.

    `illumination_similarity` runs from 0, for day against night, to 1.
    """

    keyframe: Keyframe
    matches: KeypointMatches
    illumination_similarity: float

    @property
    def is_verified(self) -> bool:
        """Whether more keypoints fit one motion than do in unrelated images."""
        minimum = MIN_VERIFIED_INLIERS
        return len(self.matches) >= minimum and self.matches.inlier_count >= minimum


@dataclass(frozen=True, eq=False)
class Verifier:
    """The resources of one camera's queries. Both functions take a working image."""

    database: KeyframeDatabase
    background: BackgroundModel
    encode_image: Callable[[np.ndarray], DeepFeatures]
    extract_keypoints: Callable[[np.ndarray], Keypoints]

    def score_keyframe_pair(self, first_id: int, second_id: int) -> float:
        """Return the match score of two keyframes."""
        cosines = self.database.load_patches(first_id) @ self.database.load_patches(second_id).T
        return match_patches_batch([cosines], self.background.baseline_similarity)[0].score


class Query:
    """The comparisons of one image with keyframes, each of which is computed once."""

    def __init__(
        self,
        verifier: Verifier,
        deep: DeepFeatures,
        get_keypoints: Callable[[], Keypoints],
        decision: KeyframeDecision,
        roll_deg: float = 0,
    ) -> None:
        self._verifier, self._database, self._decision = verifier, verifier.database, decision
        self._original, self._get_keypoints, self._roll_deg = deep, get_keypoints, roll_deg
        self._size = width, height = deep.grey.shape[1], deep.grey.shape[0]
        self._roll_warp = cv2.getRotationMatrix2D((width / 2, height / 2), -roll_deg, 1)
        if roll_deg:
            deep = verifier.encode_image(self._cancel_roll(deep.grey))
        self._upright = deep
        self._baseline = verifier.background.baseline_similarity
        self._descriptor = verifier.background.subtract_mean_descriptor(deep.descriptor)
        self._patch_matches: dict[int, PatchMatches] = {}
        self._geometric_matches: dict[int, GeometricMatch] = {}

    def compensate_roll(self, roll_deg: float) -> "Query":
        """Return this query with its original image rotated to cancel `roll_deg`."""
        if not roll_deg:
            return self
        return Query(self._verifier, self._original, self._get_keypoints, self._decision, roll_deg)

    def retrieve_keyframes(self, count: int = 0) -> list[int]:
        """Return the ids of the keyframes with the nearest descriptors, at least `count`."""
        start = self._decision.exclusion_window_start
        return self._database.find_candidates(self._descriptor, start, count)

    def find_eligible_keyframes(self, indices: Sequence[int]) -> list[int]:
        """Return the nearest keyframe at each of `indices`, if outside the exclusion window."""
        start = self._decision.exclusion_window_start
        return [keyframe_id for keyframe_id in self._find_keyframes(indices) if keyframe_id < start]

    def _find_keyframes(self, indices: Sequence[int]) -> list[int]:
        start = self._decision.exclusion_window_start
        nearest = (
            self._database.find_nearest_at(index, self._descriptor, start) for index in indices
        )
        return [keyframe_id for keyframe_id in nearest if keyframe_id is not None]

    def compute_scores(self, keyframe_ids: Sequence[int]) -> list[float]:
        """Return the query's match score with each of `keyframe_ids`."""
        cache, patches = self._patch_matches, self._upright.patches
        missing = [keyframe_id for keyframe_id in keyframe_ids if keyframe_id not in cache]
        cosines = (patches @ self._database.load_patches(keyframe_id).T for keyframe_id in missing)
        cache.update(zip(missing, match_patches_batch(cosines, self._baseline), strict=True))
        return [cache[keyframe_id].score for keyframe_id in keyframe_ids]

    def select_best_keyframe(self, keyframe_ids: Sequence[int]) -> int:
        """Return the entry of `keyframe_ids` with the highest match score."""
        return keyframe_ids[int(np.argmax(self.compute_scores(keyframe_ids)))]

    def score_candidate(self, keyframe_id: int) -> LoopCandidate:
        """Compute the patch-based features for `keyframe_id`.

        Neighbours inside the exclusion window count too: a distant landmark matches them best.
        """
        index = self._database.get_sequence_index(keyframe_id)
        adjacent = self._find_keyframes([index + offset for offset in _ADJACENT_OFFSETS])
        distant = self._find_keyframes([index + offset for offset in _DISTANT_OFFSETS])
        score, *neighbour_scores = self.compute_scores([keyframe_id, *adjacent, *distant])
        matches = self._patch_matches[keyframe_id]
        features = PairFeatures(
            match_score=score,
            adjacent_scores=tuple(neighbour_scores[: len(adjacent)]),
            distant_scores=tuple(neighbour_scores[len(adjacent) :]),
            background_score=self._decision.background_score,
            score_spread=matches.compute_score_spread(self._upright),
        )
        warp = matches.fit_warp(self._size, self._size) if score > _MIN_SCORE_FOR_ROLL else None
        return LoopCandidate(keyframe_id, features, self._roll_deg + compute_warp_angle_deg(warp))

    def verify_geometry(self, candidate: LoopCandidate) -> LoopCandidate:
        """Add the keypoint features to `candidate`."""
        keyframe_id = candidate.keyframe_id
        match = self.match_keyframe(keyframe_id)
        query, inliers = match.matches.query, match.matches.distinctive_inliers
        overlap_weights = self._patch_matches[keyframe_id].compute_overlap_weights(self._upright)
        features = replace(
            candidate.features,
            inliers=len(inliers),
            off_plane_count=self._count_off_plane(keyframe_id, retry=True),
            keypoint_count=min(len(query), len(match.matches.reference)),
            uncovered_fraction=compute_uncovered_fraction(query, inliers, overlap_weights),
            illumination_similarity=match.illumination_similarity,
            all_inliers=match.matches.inlier_count,
            inlier_similarity=match.matches.compute_inlier_similarity(),
        )
        roll_deg = inliers.roll_deg if features.has_significant_inliers else candidate.roll_deg
        return LoopCandidate(keyframe_id, features, roll_deg)

    def match_keyframe(self, keyframe_id: int) -> GeometricMatch:
        """Match the query's keypoints with those of `keyframe_id`."""
        if keyframe_id not in self._geometric_matches:
            self.compute_scores([keyframe_id])
            self._geometric_matches[keyframe_id] = GeometricMatch(
                self._database.store.get_keyframe(keyframe_id),
                match_keypoints(self._keypoints, self._database.load_keypoints(keyframe_id)),
                self._patch_matches[keyframe_id].compute_illumination_similarity(
                    self._upright.grey, self._database.load_image(keyframe_id)
                ),
            )
        return self._geometric_matches[keyframe_id]

    def rerank_keyframes(self, keyframe_id: int) -> list[GeometricMatch]:
        """Return the matches with `keyframe_id` and those covisible with it, by falling inliers.

        Another keyframe is included only if it is verified, since counts near chance are noise.
        """
        matches = [self.match_keyframe(keyframe_id)]
        if matches[0].matches.inlier_count >= _AMPLE_INLIERS:
            return matches
        index = self._database.get_sequence_index(keyframe_id)
        covisible = self.find_eligible_keyframes(range(index - 2, index + 3))
        # Only the sequence tells a place from its copy, so nothing farther along is tried.
        covisible += (
            other_id
            for other_id in self.retrieve_keyframes()
            if abs(self._database.get_sequence_index(other_id) - index) <= _MAX_COVISIBLE_OFFSET
        )
        others = sorted(set(covisible) - {keyframe_id})
        ranked = sorted(zip(self.compute_scores(others), others, strict=True), reverse=True)
        for _, other_id in ranked[:_RERANKED_COUNT]:
            match = self.match_keyframe(other_id)
            if match.is_verified:
                matches.append(match)
        return sorted(matches, key=lambda match: -match.matches.inlier_count)

    def match_other_frame(self, grey: np.ndarray, keyframe_id: int) -> KeypointMatches:
        """Match `keyframe_id` with `grey`, another frame of the query's viewpoint."""
        return match_keypoints(
            self._extract_keypoints(grey), self._database.load_keypoints(keyframe_id)
        )

    def locate_patches(self, keyframe_id: int, keyframe_size: tuple[int, int]) -> Correspondences:
        """Return the patch matches with `keyframe_id`, in the pixels of the two images."""
        cosines = self._upright.patches @ self._database.load_patches(keyframe_id).T
        patches = locate_patches(cosines, self._baseline, self._size, keyframe_size)
        return Correspondences(self._restore_roll(patches.points0), patches.points1)

    def _count_off_plane(self, keyframe_id: int, retry: bool) -> int:
        """Count the off-plane inliers. `retry` tries a neighbour, as zero baseline looks planar."""
        inliers = self.match_keyframe(keyframe_id).matches.distinctive_inliers
        keyframe_grey = self._database.load_image(keyframe_id)
        count = count_off_plane_points(inliers, self._original.grey, keyframe_grey)
        is_planar = len(inliers) >= _MIN_PLANAR_INLIERS and count < _MAX_PLANAR_OFF_PLANE_COUNT
        index = self._database.get_sequence_index(keyframe_id)
        if retry and is_planar and (nearby := self.find_eligible_keyframes([index + 1, index - 1])):
            count = max(count, self._count_off_plane(self.select_best_keyframe(nearby), False))
        return count

    def add_mirror_score(self, candidate: LoopCandidate) -> LoopCandidate:
        """Add the flipped query's match score, which measures similarity due to layout alone."""
        index = self._database.get_sequence_index(candidate.keyframe_id)
        nearby = {candidate.keyframe_id, *self.find_eligible_keyframes([index - 1, index + 1])}
        cosines = (
            mirrored.patches @ self._database.load_patches(keyframe_id).T
            for mirrored in self._mirrored_features
            for keyframe_id in nearby
        )
        score = max(matches.score for matches in match_patches_batch(cosines, self._baseline))
        return replace(candidate, features=replace(candidate.features, mirror_score=score))

    def _restore_roll(self, points: np.ndarray) -> np.ndarray:
        """Map `points` (N, 2) from the upright image to the original one."""
        warp = cv2.invertAffineTransform(self._roll_warp).astype(np.float32)
        return points @ warp[:, :2].T + warp[:, 2]

    def _cancel_roll(self, grey: np.ndarray) -> np.ndarray:
        return cv2.warpAffine(grey, self._roll_warp, self._size, borderValue=grey.mean())

    def _extract_keypoints(self, grey: np.ndarray) -> Keypoints:
        """Return keypoints that are described in the upright image, but located in `grey`."""
        if not self._roll_deg:
            return self._verifier.extract_keypoints(grey)
        keypoints = self._verifier.extract_keypoints(self._cancel_roll(grey))
        return replace(keypoints, points=self._restore_roll(keypoints.points))

    @cached_property
    def _keypoints(self) -> Keypoints:
        if self._roll_deg:
            return self._extract_keypoints(self._original.grey)
        return self._get_keypoints()

    @cached_property
    def _mirrored_features(self) -> list[DeepFeatures]:
        """The flipped upright and original images, because a mirrored scene can appear rolled."""
        variants = {self._original, self._upright}
        return [self._verifier.encode_image(cv2.flip(deep.grey, 1)) for deep in variants]
