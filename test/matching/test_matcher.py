import itertools
import operator
from contextlib import suppress
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from siamese_ros.errors import InputError
from siamese_ros.matching import Matcher, TranslationDirection, YawDirection
from siamese_ros.simulation import textures
from siamese_ros.simulation.sequences import CAMERA
from test.matching.runs import process_pair

NOISE = np.random.default_rng(0).normal(0, 1, (270, 480))


def test_similarity_is_high_for_identical_and_low_for_unrelated_frames(synthetic_frames):
    poster = textures.generate_poster(np.random.default_rng(0), 480, 270)
    assert (
        process_pair(synthetic_frames[0].image, synthetic_frames[0].image).similarity.value >= 0.99
    )
    assert (
        process_pair(synthetic_frames[10].image, synthetic_frames[11].image).similarity.value > 0.6
    )
    assert process_pair(synthetic_frames[0].image, poster).similarity.value < 0.2


def test_compute_similarity_is_low_for_unrelated_photos(data_directory):
    photos = [
        cv2.imread(str(path))
        for path in sorted((data_directory / "photos/ecssd/images").iterdir())[:40]
    ]
    with Matcher() as matcher:
        pairs = itertools.pairwise(map(matcher.encode_image, photos))
        assert max(matcher.compute_similarity(*pair).value for pair in pairs) < 0.2


@pytest.mark.parametrize(
    "blank",
    [0 * NOISE, 255 + 0 * NOISE, 30 + 2 * NOISE, 128 + 20 * NOISE, np.indices((270, 480))[1] / 2],
)
def test_process_returns_empty_result_for_blank_frame(synthetic_frames, blank):
    result = process_pair(synthetic_frames[0].image, blank.clip(0, 255).astype(np.uint8))
    assert (result.similarity, result.descriptor, result.keyframe) == (None, None, None)
    assert (result.motion.travel, result.motion.turn) == (
        TranslationDirection.UNKNOWN,
        YawDirection.UNKNOWN,
    )


def test_process_preserves_stamps_and_resets_after_backward_jump(synthetic_frames):
    stamps_ns = [1_700_000_000_123_456_789, 1_700_000_000_223_456_789, 5, 5]
    with Matcher() as matcher:
        results = [
            matcher.process(rendered.image, stamp_ns)
            for rendered, stamp_ns in zip(synthetic_frames, stamps_ns, strict=False)
        ]
        assert len(matcher.map) >= 2
    assert [result.stamp_ns for result in results] == stamps_ns
    assert [result.previous_stamp_ns for result in results] == [None, stamps_ns[0], None, 5]
    assert results[3].motion.turn is YawDirection.UNKNOWN


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (31, 700), (700, 31), (64, 64), (1080, 1920)])
def test_process_handles_any_image_size_and_size_changes(synthetic_frames, shape):
    images = [rendered.image for rendered in synthetic_frames[:6]]
    images[1:4] = [cv2.resize(image, shape[::-1]) for image in images[1:4]]
    with Matcher() as matcher:
        results = [matcher.process(image, index * 10**8) for index, image in enumerate(images)]
    assert [result.frame for result in results] == [0, 1, 2, 3, 4, 5]
    # Positive controls: resized frames are compared, and motion resumes at the original size.
    if min(shape) > 2:
        assert all(result.similarity.value > 0.5 for result in results[2:4])
    if shape == (1080, 1920):
        assert {result.motion.travel for result in results[2:4]} == {TranslationDirection.FORWARD}
    assert results[5].similarity.value > 0.5
    assert results[5].motion.travel is TranslationDirection.FORWARD


def test_process_copies_reused_input_buffer(synthetic_frames):
    buffer = np.empty((270, 480), np.uint8)
    with Matcher() as matcher:
        for rendered in synthetic_frames[10:12]:
            buffer[:] = rendered.image[..., 1]
            result = matcher.process(buffer, rendered.stamp_ns)
    assert result.motion.travel is TranslationDirection.FORWARD


@pytest.mark.parametrize(
    "invalid_arguments",
    [
        {"image": None},
        {"image": NOISE},
        {"image": np.zeros((0, 4), np.uint8)},
        {"image": np.zeros((4, 4, 2), np.uint8)},
        {"stamp_ns": 1.5},
        {"stamp_ns": 2**63},
        {"camera": CAMERA.scale_intrinsics(100, 100)},
        {"depth": np.zeros((100, 100), np.uint16)},
        {"depth": np.zeros((270, 480), np.uint8)},
    ],
)
def test_process_rejects_invalid_input_without_state_change(synthetic_frames, invalid_arguments):
    with Matcher() as matcher:
        matcher.process(synthetic_frames[0].image, 0)
        with pytest.raises(InputError):
            matcher.process(
                **({"image": synthetic_frames[1].image, "stamp_ns": 1} | invalid_arguments)
            )
        result = matcher.process(synthetic_frames[1].image, 2)
    assert (result.frame, result.previous_stamp_ns) == (1, 0)


def test_similarity_ignores_masked_region(synthetic_frames, tmp_path):
    mask = np.full((270, 480), 255, np.uint8)
    mask[150:] = 0
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    changed = synthetic_frames[0].image.copy()
    changed[160:] = synthetic_frames[90].image[:110]
    with Matcher(mask=str(tmp_path / "mask.png")) as matcher:
        matcher.process(synthetic_frames[0].image, 0)
        assert matcher.process(changed, 1).similarity.value > 0.99


@pytest.fixture(scope="module")
def estimate_motion(synthetic_frames):
    def estimate(camera):
        matcher.process(synthetic_frames[0].image, 0, camera)
        return matcher.process(synthetic_frames[1].image, 10**8, camera).motion

    with Matcher() as matcher:
        yield estimate


magnitudes = st.sampled_from([0, 1e-300, 1e-9, 0.3, 1, 40, 300, 4e4, 1e30, 1e300])
signed_values = st.builds(operator.mul, magnitudes, st.sampled_from([1, -1]))


@given(
    st.dictionaries(st.sampled_from(["fx", "fy", "cx", "cy"]), signed_values, max_size=2),
    st.sampled_from(["plumb_bob", "equidistant"]),
    st.tuples(*[signed_values] * 4),
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_process_returns_finite_motion_or_input_error_for_any_calibration(
    estimate_motion, fields, model, distortion
):
    with suppress(InputError):
        motion = estimate_motion(
            replace(CAMERA, distortion=distortion, distortion_model=model, **fields)
        )
        assert np.isfinite(motion.yaw_pitch_roll_deg or 0).all()


def test_process_gives_same_rotation_for_odd_and_even_size(synthetic_frames):
    angles_deg = []
    for size in ((1280, 720), (1281, 721)):
        with Matcher() as matcher:
            for rendered in synthetic_frames[40:43]:
                image, camera = cv2.resize(rendered.image, size), CAMERA.scale_intrinsics(*size)
                result = matcher.process(image, rendered.stamp_ns, camera)
        angles_deg.append(result.motion.yaw_pitch_roll_deg)
    np.testing.assert_allclose(*angles_deg, atol=0.05)
