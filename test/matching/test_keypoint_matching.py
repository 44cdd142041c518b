from dataclasses import replace

import cv2
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from siamese_ros.matching.keypoint_matching import match_keypoints
from test.matching.keypoints import IMAGE_SIZE, make_keypoints, select_keypoints

seeds = st.integers(0, 2**32 - 1)


def warp_keypoints(rng, keypoints, roll_deg=0, zoom=1):
    """Return `keypoints` after a similarity transform, with noisy points and descriptors."""
    warp = cv2.getRotationMatrix2D(np.divide(IMAGE_SIZE, 2).tolist(), roll_deg, zoom)
    points = cv2.transform(keypoints.points[None], warp)[0]
    points += rng.normal(0, 0.1, points.shape)
    descriptors = keypoints.descriptors + rng.normal(0, 0.03, keypoints.descriptors.shape)
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True)
    return replace(keypoints, points=points, descriptors=np.float32(descriptors))


@settings(max_examples=30)
@given(seeds, st.floats(-180, 180), st.floats(0.75, 1.3))
def test_match_keypoints_recovers_permutation_under_similarity(seed, roll_deg, zoom):
    rng = np.random.default_rng(seed)
    query, order = make_keypoints(rng, 400), rng.permutation(400)
    reference = select_keypoints(warp_keypoints(rng, query, roll_deg, zoom), order)
    matches = match_keypoints(query, reference)
    np.testing.assert_array_equal(order[matches.reference_indices], matches.query_indices)
    assert matches.inlier_count == len(matches.distinctive_inliers) > 360


@settings(max_examples=30)
@given(seeds)
def test_match_keypoints_rejects_matches_with_incoherent_positions(seed):
    rng = np.random.default_rng(seed)
    query = make_keypoints(rng, 400)
    reference = warp_keypoints(rng, query)
    offsets = rng.uniform(0.3, 0.7, (80, 2)) * IMAGE_SIZE
    reference.points[:80] = (reference.points[:80] + offsets) % IMAGE_SIZE
    matches = match_keypoints(query, reference)
    assert np.count_nonzero(matches.query_indices < 80) < 10
    assert np.count_nonzero(matches.query_indices[matches.is_inlier] >= 80) > 280


@settings(max_examples=30)
@given(seeds, st.integers(0, 512), st.integers(0, 512))
def test_match_keypoints_finds_inliers_only_for_related_keypoints(seed, count0, count1):
    rng = np.random.default_rng(seed)
    query = make_keypoints(rng, count0)
    unrelated_matches = match_keypoints(query, make_keypoints(rng, count1))
    assert unrelated_matches.inlier_count == len(unrelated_matches.distinctive_inliers) == 0
    related_matches = match_keypoints(query, warp_keypoints(rng, query))
    assert count0 < 250 or related_matches.inlier_count > 0.8 * count0


@settings(max_examples=20)
@given(seeds)
def test_match_keypoints_marks_repeated_descriptors_as_not_distinctive(seed):
    rng = np.random.default_rng(seed)
    query = make_keypoints(rng, 400)
    reference = select_keypoints(warp_keypoints(rng, query), np.r_[:400, :100])
    reference.points[400:] = make_keypoints(rng, 100).points
    matches = match_keypoints(query, reference)
    np.testing.assert_array_equal(matches.is_distinctive, matches.query_indices >= 100)
    assert len(matches) > 360


@settings(max_examples=20)
@given(seeds, st.floats(0.2, 0.55))
def test_match_keypoints_has_no_inliers_beyond_max_zoom(seed, zoom):
    rng = np.random.default_rng(seed)
    query = make_keypoints(rng, 400)
    reference = warp_keypoints(rng, query, zoom=zoom)
    matches = match_keypoints(query, reference)
    assert len(matches) > 360 and matches.inlier_count == 0
    # The same pixels in a proportionally smaller image are a change of resolution.
    smaller_size = round(zoom * IMAGE_SIZE[0]), round(zoom * IMAGE_SIZE[1])
    assert match_keypoints(query, replace(reference, size=smaller_size)).inlier_count > 300


@settings(max_examples=30)
@given(seeds, st.sampled_from([(0, 0), (1, 0), (0, 1), (0.001, 0.001)]))
def test_match_keypoints_handles_coincident_or_collinear_points(seed, extent):
    query = make_keypoints(np.random.default_rng(seed), 100)
    query = replace(query, points=query.points * np.float32(extent))
    matches = match_keypoints(query, query)
    np.testing.assert_array_equal(matches.query_indices, matches.reference_indices)
    assert matches.is_inlier.shape == (len(matches),) and len(matches) > 90
