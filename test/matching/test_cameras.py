"""Several cameras on one matcher: their masks, and the limit on their number."""

import cv2
import numpy as np
import pytest

from siamese_ros.errors import InputError
from siamese_ros.matching import Matcher
from siamese_ros.matching.matcher import MAX_CAMERAS

FRAME_IDS = ("front", "rear", "side")


@pytest.fixture
def mask_paths(tmp_path):
    """Return the paths of two masks, by the half of the image that is visible."""
    paths = {"left": tmp_path / "left.png", "right": tmp_path / "right.png"}
    mask = np.zeros((270, 480), np.uint8)
    mask[:, :240] = 255
    cv2.imwrite(str(paths["left"]), mask)
    cv2.imwrite(str(paths["right"]), 255 - mask)
    return paths


@pytest.fixture
def mask_setting(mask_paths):
    """Return a setting with masks for `front` and `rear`, and none for `side`."""
    return f"front={mask_paths['left']}, rear={mask_paths['right']}"


def insert_keyframes(matcher, image):
    """Insert `image` once for each of `FRAME_IDS`, as keyframes 0, 1 and 2."""
    for index, frame_id in enumerate(FRAME_IDS):
        keyframe = matcher.process(image, index, frame_id=frame_id).keyframe
        assert (keyframe.id, keyframe.frame_id) == (index, frame_id)


def get_halves_with_keypoints(matcher):
    halves = []
    for keyframe_id in range(len(FRAME_IDS)):
        columns = matcher.map.load_keypoints(keyframe_id).points[:, 0]
        is_in_half = {"left": columns < 238, "right": columns > 242}
        halves.append({half for half, flags in is_in_half.items() if flags.any()})
    return halves


def test_process_applies_each_mask_to_own_keyframes(synthetic_frames, mask_setting):
    with Matcher(mask=mask_setting, keyframes="every_frame") as matcher:
        insert_keyframes(matcher, synthetic_frames[10].image)
        assert get_halves_with_keypoints(matcher) == [{"left"}, {"right"}, {"left", "right"}]


def test_process_applies_single_mask_to_all_cameras(synthetic_frames, mask_paths):
    with Matcher(mask=str(mask_paths["right"]), keyframes="every_frame") as matcher:
        insert_keyframes(matcher, synthetic_frames[10].image)
        assert get_halves_with_keypoints(matcher) == [{"right"}] * 3


def test_similarity_ignores_only_own_masked_region(synthetic_frames, mask_setting):
    image = synthetic_frames[10].image
    changed = np.hstack([image[:, :250], synthetic_frames[90].image[:, 250:]])
    with Matcher(mask=mask_setting, keyframes="every_frame") as matcher:
        insert_keyframes(matcher, image)
        front, rear, side = (
            matcher.process(changed, 10, frame_id=frame_id).similarity.value
            for frame_id in FRAME_IDS
        )
    assert front > 0.99 and max(rear, side) < 0.9


@pytest.mark.parametrize("read_only", [False, True])
def test_open_map_reencodes_each_keyframe_with_own_mask(
    synthetic_frames, mask_setting, tmp_path, read_only
):
    image, map_path = synthetic_frames[10].image, str(tmp_path / "map.db")
    with Matcher(map_path=map_path, keyframes="every_frame") as matcher:
        insert_keyframes(matcher, image)
    with Matcher(mask=mask_setting, keyframes="every_frame") as matcher:
        insert_keyframes(matcher, image)
        expected = np.array([matcher.map.load_patches(index) for index in range(3)])
    with Matcher(map_path=map_path, mask=mask_setting, read_only=read_only) as matcher:
        actual = np.array([matcher.map.load_patches(index) for index in range(3)])
    mean_cosines = np.einsum("anc,bnc->ab", actual, expected) / actual.shape[1]
    np.testing.assert_array_equal(mean_cosines > 0.9, np.eye(3, dtype=bool))


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [
        ("front={left},{right}", "expected one FRAME_ID=PATH for each camera"),
        ("front={left},front={right}", "expected one FRAME_ID=PATH for each camera"),
        ("front={left},rear={right}.missing", r"right\.png\.missing"),
    ],
)
def test_init_rejects_invalid_mask_entry(mask_paths, template, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Matcher(mask=template.format(**mask_paths))


def test_process_rejects_ninth_frame_id_by_name_without_state_change(synthetic_frames):
    image = synthetic_frames[0].image
    with Matcher() as matcher:
        for index in range(MAX_CAMERAS):
            result = matcher.process(image, index, frame_id=f"camera_{index}")
            assert result.previous_stamp_ns is None
        keyframe_count = len(matcher.map)
        with pytest.raises(InputError, match=r"frame_id 'extra' would be camera 9.*'camera_7'"):
            matcher.process(synthetic_frames[90].image, 100, frame_id="extra")
        assert len(matcher.map) == keyframe_count
        result = matcher.process(image, 101, frame_id="camera_7")
        assert (result.frame, result.previous_stamp_ns) == (8, 7)
        matcher.reset()
        assert matcher.process(image, 102, frame_id="extra").keyframe.frame_id == "extra"
