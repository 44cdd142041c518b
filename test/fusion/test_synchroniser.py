from hypothesis import given
from hypothesis import strategies as st

from siamese_ros.fusion.synchroniser import FAR, NEAR, ApproximateTimeSynchroniser, PairingSettings

NS_PER_MS = 10**6


def synchronise_frames(arrivals):
    synchroniser = ApproximateTimeSynchroniser(PairingSettings())
    pairs = [
        pair
        for side, stamp in arrivals
        for pair in synchroniser.add_frame(side, stamp * NS_PER_MS, stamp)
    ]
    return pairs + synchroniser.flush_pairs(), synchroniser


def interleave_frames(near, far, far_delay):
    events = [(stamp, NEAR, stamp) for stamp in near] + [
        (stamp + far_delay, FAR, stamp) for stamp in far
    ]
    return [(side, stamp) for _, side, stamp in sorted(events)]


@given(
    st.sets(st.integers(0, 29)),
    st.sets(st.integers(0, 29)),
    st.integers(-20, 20),
    st.integers(-300, 300),
)
def test_add_frame_with_drops_pairs_all_common_frames(near, far, offset, delay):
    pairs, _ = synchronise_frames(
        interleave_frames(
            [50 * index for index in near], [50 * index + offset for index in far], delay
        )
    )
    assert pairs == [(50 * index, 50 * index + offset) for index in sorted(near & far)]


@given(st.integers(2, 6), st.integers(-100, 100), st.booleans())
def test_add_frame_unequal_rates_selects_closest_frame(ratio, delay, near_is_faster):
    fast, slow = range(0, 600, 10), range(120, 500, 10 * ratio)
    pairs, _ = synchronise_frames(
        interleave_frames(*((fast, slow) if near_is_faster else (slow, fast)), delay)
    )
    assert pairs == [(stamp, stamp) for stamp in slow]


@given(st.integers(-3, 3))
def test_add_frame_looping_bag_loses_no_pair(lag):
    stamps = list(range(0, 1000, 100)) * 3
    events = [(index, NEAR, stamp) for index, stamp in enumerate(stamps)] + [
        (index + lag, FAR, stamp) for index, stamp in enumerate(stamps)
    ]
    pairs, _ = synchronise_frames([(side, stamp) for _, side, stamp in sorted(events)])
    assert pairs == [(stamp, stamp) for stamp in stamps]


@given(st.lists(st.tuples(st.sampled_from([NEAR, FAR]), st.integers(0, 200))))
def test_add_frame_arbitrary_order_pairs_unique_frames_within_tolerance(arrivals):
    synchroniser = ApproximateTimeSynchroniser(PairingSettings())
    pairs = [
        pair
        for index, (side, stamp) in enumerate(arrivals)
        for pair in synchroniser.add_frame(side, stamp * NS_PER_MS, index)
    ]
    assert len({index for pair in pairs for index in pair}) == 2 * len(pairs)
    for near, far in pairs:
        assert (arrivals[near][0], arrivals[far][0]) == (NEAR, FAR)
        assert abs(arrivals[near][1] - arrivals[far][1]) <= 20


def test_min_offset_ns_without_pairs_reports_offset():
    pairs, synchroniser = synchronise_frames(
        interleave_frames(range(0, 900, 100), range(35, 900, 100), 0)
    )
    assert (pairs, synchroniser.min_offset_ns) == ([], 35 * NS_PER_MS)
