"""Comparisons with ROS 2's `cv_bridge`, which are skipped if it cannot be imported."""

import numpy as np
import pytest

from siamese_ros.io.images.decoding import decode_message

cv_bridge = pytest.importorskip("cv_bridge", reason="ROS 2's cv_bridge is not installed")
pytest.importorskip("cv_bridge.boost.cv_bridge_boost", exc_type=ImportError)

from siamese_ros.nodes.messages.standard import to_header, to_image  # noqa: E402

CHANNEL_COUNTS = {
    "mono8": 1,
    "rgb8": 3,
    "bgra8": 4,
    "rgba8": 4,
    "yuv422": 2,
    "bayer_rggb8": 1,
    "bayer_gbrg8": 1,
}


@pytest.mark.parametrize("encoding", CHANNEL_COUNTS)
def test_decode_message_matches_cv_bridge(encoding):
    samples = np.random.default_rng(0).integers(
        0, 256, (12, 16, CHANNEL_COUNTS[encoding]), np.uint8
    )
    message = to_image(samples, to_header(0, ""), encoding)
    expected = cv_bridge.CvBridge().imgmsg_to_cv2(
        message, "mono8" if encoding == "mono8" else "bgr8"
    )
    np.testing.assert_array_equal(decode_message(message), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3)])
def test_to_image_round_trips_through_cv_bridge(shape, dtype):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)
    np.testing.assert_array_equal(
        cv_bridge.CvBridge().imgmsg_to_cv2(to_image(pixels, to_header(0, ""))), pixels
    )
