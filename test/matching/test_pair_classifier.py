from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from siamese_ros.matching.pair_classifier import LikelihoodModel, PairFeatures
from siamese_ros.matching.sequence_filter import ACCEPTANCE_THRESHOLD

MODEL = LikelihoodModel.load()
fractions, counts = st.floats(0, 1), st.integers(0, 900)
scores = st.lists(fractions, max_size=3).map(tuple)
pair_features = st.builds(
    PairFeatures, fractions, scores, scores, *[fractions] * 2, *[counts] * 3, *[fractions] * 3
)

NIGHT = PairFeatures(0.3, (0.15,), (0.07,), 0.06, 0.17, 10, 0, 900, 0.6, 0, 0.09)
CORRIDOR = PairFeatures(0.52, (0.3,), (0.22,), 0.22, 0.2, 350, 80, 900, 0.02, 1)
NEGATIVE_FEATURES = (
    "score_spread",
    "uncovered_fraction",
    "background_score",
    "illumination_similarity",
    "mirror_score",
)


@given(pair_features, st.booleans())
def test_compute_log_ratio_is_monotonic_in_every_feature(features, is_established):
    def compute_change(**changes):
        return MODEL.compute_log_ratio(replace(features, **changes), is_established) - baseline

    baseline = MODEL.compute_log_ratio(features, is_established)
    assert compute_change(off_plane_count=features.off_plane_count + 5) >= 0
    for name in NEGATIVE_FEATURES:
        assert compute_change(**{name: getattr(features, name) + 0.1}) <= 1e-9
    adjacent_scores = tuple(score + 0.1 for score in features.adjacent_scores)
    assert compute_change(adjacent_scores=adjacent_scores) <= 1e-9


def test_load_returns_non_negative_weights():
    for weights in MODEL.weights.values():
        assert min(value for name, value in weights.items() if name != "bias") >= 0


@pytest.mark.parametrize(
    ("true_match", "changes"),
    [
        (NIGHT, {"distant_scores": (0.28,), "adjacent_scores": (0.29,)}),
        (NIGHT, {"mirror_score": 0.35}),
        (CORRIDOR, {"inliers": 70, "off_plane_count": 8, "uncovered_fraction": 0.35}),
        (CORRIDOR, {"off_plane_count": 0, "score_spread": 0.55, "uncovered_fraction": 0.3}),
    ],
    ids=["uniform road", "mirrored scene", "aliased corridor", "repeated object"],
)
def test_compute_log_ratio_rejects_perceptual_aliasing(true_match, changes):
    assert MODEL.compute_log_ratio(true_match) > 2
    assert MODEL.compute_log_ratio(replace(true_match, **changes)) < -1


def test_compute_log_ratio_tolerates_missing_inliers_after_illumination_change():
    same_lighting = replace(CORRIDOR, inliers=0, off_plane_count=0)
    changed_lighting = replace(same_lighting, illumination_similarity=0)
    assert MODEL.compute_log_ratio(same_lighting) < -3
    assert MODEL.compute_log_ratio(changed_lighting) > 0


@given(st.floats(-50, 50))
def test_compute_probability_increases_with_cumulative_score(log_ratio):
    assert MODEL.compute_probability(log_ratio, ACCEPTANCE_THRESHOLD) > 0.9
    lower, higher = (MODEL.compute_probability(log_ratio, score) for score in (0, 3))
    assert 0 <= lower < higher <= 1
