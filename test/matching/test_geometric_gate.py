from dataclasses import replace

import numpy as np
import pytest

from siamese_ros.mapping.keyframe import Keyframe
from siamese_ros.matching.geometric_gate import GeometricGate
from siamese_ros.matching.keypoint_matching import KeypointMatches
from siamese_ros.matching.verification import MIN_VERIFIED_INLIERS, GeometricMatch
from test.matching.keypoints import make_keypoints


def make_evidence(match_count, *, is_distinctive=True, illumination=1.0, keypoint_count=400):
    """Return a match of `match_count` keypoints that fit one motion, and that inlier count."""
    rng = np.random.default_rng(0)
    query = make_keypoints(rng, keypoint_count)
    disparities = np.float32(rng.uniform(2, 20, (keypoint_count, 1)) * (1, 0))
    reference = replace(query, points=query.points + disparities)
    indices = np.arange(match_count)
    flags = np.full(match_count, is_distinctive)
    matches = KeypointMatches(query, reference, indices, indices, flags, np.ones(len(indices)))
    return GeometricMatch(Keyframe(0, 0, 0, 0, "", 0, None), matches, illumination), match_count


def test_select_matches_requires_inliers_of_each_match():
    counts = [150, 0, MIN_VERIFIED_INLIERS - 1, MIN_VERIFIED_INLIERS, 150]
    is_selected = GeometricGate().select_matches(0, list(map(make_evidence, counts)))
    assert is_selected == [True, False, False, True, True]


def test_select_matches_rejects_match_without_pose_support():
    match, inlier_count = make_evidence(150)
    assert GeometricGate().select_matches(0, [(match, inlier_count), (match, 0)]) == [True, False]


def test_select_matches_requires_fewer_inliers_of_image_with_few_keypoints():
    weak_evidence = [make_evidence(15, keypoint_count=count) for count in (400, 100)]
    is_selected = GeometricGate().select_matches(0, [make_evidence(150)] * 2 + weak_evidence)
    assert is_selected == [True, True, False, True]


@pytest.mark.parametrize(("illumination", "is_expected"), [(0.3, True), (1.0, False)])
def test_select_matches_waives_inliers_after_illumination_change(illumination, is_expected):
    evidence = [make_evidence(0, illumination=illumination)] * 3
    assert GeometricGate().select_matches(0, evidence) == [is_expected] * 3


def test_select_matches_requires_only_coherent_matches_after_season_change():
    evidence = [(make_evidence(count, is_distinctive=False)[0], 0) for count in (60, 5, 25)]
    assert GeometricGate().select_matches(0, evidence) == [True, False, True]


@pytest.mark.parametrize(("hypothesis_id", "is_expected"), [(0, False), (1, True)])
def test_select_matches_judges_illumination_over_one_hypothesis(hypothesis_id, is_expected):
    gate = GeometricGate()
    assert gate.select_matches(0, [make_evidence(150)] * 10) == [True] * 10
    assert gate.select_matches(2, []) == []  # leaves the history unchanged
    dark_evidence = [make_evidence(0, illumination=0.3)]
    assert gate.select_matches(hypothesis_id, dark_evidence) == [is_expected]


def test_select_matches_discards_old_history():
    gate = GeometricGate()
    gate.select_matches(0, [make_evidence(0, illumination=0)] * 200)
    is_selected = [gate.select_matches(0, [make_evidence(0)])[0] for _ in range(30)]
    assert is_selected[0] and not is_selected[-1]
