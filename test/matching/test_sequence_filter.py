from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from siamese_ros.matching.pair_classifier import PairFeatures
from siamese_ros.matching.sequence_filter import (
    Hypothesis,
    Observation,
    prune_hypotheses,
    select_confirmed_frames,
)

# Counts of inliers and of off-plane inliers.
NO_INLIERS, PLANAR, NON_PLANAR = (0, 0), (400, 0), (200, 30)


def make_observation(index, log_ratio=3.0, counts=NO_INLIERS, tracking_lost=False):
    features = PairFeatures(0.3, (), (), 0, 0, *counts)
    return Observation(index, index, features, log_ratio, tracking_lost=tracking_lost)


def run_filter(observations, initial=None):
    """Return the state after each of `observations`."""
    initial = initial or Hypothesis(0, 0)
    return list(accumulate(observations, Hypothesis.update, initial=initial))[1:]


def count_updates_until_closure(observations):
    states = enumerate(run_filter(observations), 1)
    return next((count for count, state in states if state.can_close_loop), None)


@pytest.fixture
def accepted():
    return run_filter(map(make_observation, range(20)))[-1]


@pytest.mark.parametrize("stride", [1, 2, -1])
@pytest.mark.parametrize(
    ("counts", "min_updates", "max_updates"),
    [(NON_PLANAR, 2, 2), (NO_INLIERS, 10, 12), (PLANAR, 19, 25)],
)
def test_update_acceptance_delay_depends_on_inliers(stride, counts, min_updates, max_updates):
    observations = (make_observation(stride * index, 6, counts) for index in range(40))
    assert min_updates <= count_updates_until_closure(observations) <= max_updates


@given(st.lists(st.integers(0, 3), max_size=200))
def test_update_does_not_accept_few_repeated_indices(indices):
    assert not any(state.is_accepted for state in run_filter(map(make_observation, indices)))


def test_update_with_zero_weight_applies_only_negative_evidence():
    positive, negative = make_observation(0, 6, NON_PLANAR), make_observation(0, -6)
    state = Hypothesis(0, 0).update(positive)
    assert state.update(positive, weight=0).cumulative_score == state.cumulative_score
    assert state.update(negative, weight=0).cumulative_score < state.cumulative_score


def test_update_estimates_velocity(accepted):
    assert accepted.predicted_index == pytest.approx(20, abs=0.2)
    assert accepted.compute_prior(20) > accepted.compute_prior(23) > accepted.compute_prior(40) == 0


def test_update_defers_unconfident_observation_until_next_one(accepted):
    initial = accepted.update(make_observation(20, -0.5))
    first, second = run_filter([make_observation(20, 1.3), make_observation(21, 1.3)], initial)
    assert not (first.can_close_loop or first.can_confirm_pending or second.can_close_loop)
    assert second.can_confirm_pending


def test_update_ignores_single_match_after_route_divergence(accepted):
    mismatches = [make_observation(index, -4) for index in (20, 21, 22)]
    states = run_filter([*mismatches, make_observation(23)], accepted)
    assert not any(state.can_close_loop or state.can_confirm_pending for state in states)


def test_update_after_tracking_loss_requires_non_planar_inliers(accepted):
    assert not accepted.update(make_observation(20, 6, tracking_lost=True)).can_close_loop
    assert accepted.update(make_observation(20, 6, NON_PLANAR, tracking_lost=True)).can_close_loop


def test_select_confirmed_frames_keeps_occlusion_and_rejects_detour():
    def select_with_gap(gap_length):
        ratios = [3] * 15 + [-5] * gap_length + [3] * 15
        observations = (make_observation(index, ratio) for index, ratio in enumerate(ratios))
        return select_confirmed_frames(run_filter(observations))

    assert all(select_with_gap(2))
    assert select_with_gap(10) == [True] * 15 + [False] * 10 + [True] * 15


def test_select_confirmed_frames_rejects_spurious_matches_before_index_jump():
    spurious = [*(make_observation(index, 0.6) for index in range(12)), make_observation(12, 0)]
    revisit = [make_observation(index, 6, NON_PLANAR) for index in (21, 22)]
    states = run_filter(spurious + revisit)
    assert states[-1].can_close_loop
    assert select_confirmed_frames(states) == [False] * 10 + [True] * 5


def test_prune_hypotheses_keeps_route_duplicates_and_one_hypothesis_per_location():
    strongest, duplicate, adjacent, expired = (
        Hypothesis(index, position, cumulative_score=score)
        for index, (position, score) in enumerate([(5, 9), (500, 8), (6, 3), (90, 0)])
    )
    assert prune_hypotheses([adjacent, expired, duplicate, strongest]) == [strongest, duplicate]
