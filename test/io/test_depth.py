import itertools
import struct
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from siamese_ros.errors import InputError
from siamese_ros.io.bags.bag import Bag
from siamese_ros.io.images.depth import DepthSynchroniser, StampedImage, decode_depth
from test import bags


def encode_rvl(depth):
    """Encode `depth` with a scalar reference implementation of RVL."""
    codes, previous, nibbles = [], 0, []
    for is_nonzero, run in itertools.groupby(depth.ravel().tolist(), bool):
        run = list(run)
        codes += [0, len(run)] if is_nonzero and not codes else [len(run)]
        for value in run if is_nonzero else []:
            delta = value - previous
            codes.append(2 * delta if delta >= 0 else -2 * delta - 1)
            previous = value
    for code in [*codes, 0]:
        digits = [int(digit) for digit in f"{code:o}"][::-1]
        nibbles += [digit + 8 for digit in digits[:-1]] + digits[-1:]
    hex_digits = "".join(f"{nibble:x}" for nibble in nibbles)
    words = [
        int(hex_digits[offset : offset + 8].ljust(8, "0"), 16)
        for offset in range(0, len(hex_digits), 8)
    ]
    return bytes(12) + struct.pack(f"<{len(words) + 2}I", *depth.shape[::-1], *words)


@settings(max_examples=40)
@given(
    arrays(
        np.uint16, array_shapes(min_dims=2, max_dims=2), elements=st.just(0) | st.integers(0, 65535)
    ),
    st.binary(max_size=30),
)
def test_decode_depth_rvl_round_trips_and_handles_random_bytes(depth, random_bytes):
    message = SimpleNamespace(format="16UC1; compressedDepth rvl", data=encode_rvl(depth))
    np.testing.assert_array_equal(decode_depth(message), depth)
    message.data = message.data[:20] + random_bytes
    with suppress(InputError):
        assert decode_depth(message).shape == depth.shape


def test_decode_depth_inverse_depth_returns_metres_and_zero_if_invalid():
    depth_m = np.float32([[0.5, 3, np.nan, 500]])
    depth = decode_depth(bags.make_encoded_message(*bags.encode_compressed_depth(depth_m), 0))
    assert depth.dtype == np.float32
    assert depth[0] == pytest.approx([0.5, 3, 0, 0], rel=1e-3)


def test_decode_depth_real_bag_is_identical_across_transports(data_directory):
    topic = "/spot/depth/frontleft/image"
    raw, *decompressed = (
        decode_depth(bag.read_first_message(bag.resolve_topic(topic, bag.types.values(), "depth")))
        for transport in ("raw", "compressed", "compressed_depth")
        for bag in [Bag(data_directory / "bags" / f"ros1_spot_{transport}.bag")]
    )
    assert raw.any() and all(np.array_equal(raw, depth) for depth in decompressed)


@settings(max_examples=40)
@given(st.integers(0, 7), st.sets(st.integers(0, 19)), st.integers(-9, 9))
def test_select_nearest_matches_depth_after_time_reset(lookahead, missing_indices, delay_ms):
    """Replay a recording twice, with images queued for less than the duration of one pass."""
    stamps_ns = [index % 10 * 200 * 10**6 for index in range(20)]
    synchroniser = DepthSynchroniser(100)
    missing_indices -= {0, 9, 10}  # these frames are required to distinguish the two passes
    depths = [StampedImage(stamp + delay_ms * 10**6, None) for stamp in stamps_ns]
    pending_indices = [index for index in range(20) if index not in missing_indices]
    for index, stamp_ns in enumerate(stamps_ns):
        while pending_indices and pending_indices[0] <= index + lookahead:
            synchroniser.add(depths[pending_indices.pop(0)])
        expected = None if index in missing_indices else depths[index]
        assert synchroniser.select_nearest(stamp_ns) is expected
