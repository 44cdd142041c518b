import numpy as np
import pytest

from siamese_ros.errors import InputError
from siamese_ros.evaluation.pose_error import compare_poses
from siamese_ros.matching import Matcher, PoseKind
from siamese_ros.matching.matcher import MAX_QUERY_COUNT
from siamese_ros.simulation.sequences import CAMERA

LAP_FRAME_COUNT = 184


@pytest.fixture(scope="module")
def matcher(synthetic_frames):
    """Return a matcher that has mapped the first 40 frames, with depth."""
    with Matcher() as matcher:
        for frame in synthetic_frames[:40]:
            matcher.process(frame.image, frame.stamp_ns, CAMERA, frame.depth_m)
        yield matcher


@pytest.mark.parametrize("index", [190, 205, 220])
def test_query_ranks_nearby_keyframe_first_with_metric_pose(matcher, synthetic_frames, index):
    best = matcher.query(synthetic_frames[index].image, CAMERA)[0]
    assert abs(best.match.frame - (index - LAP_FRAME_COUNT)) <= 3
    assert (best.query_frame, best.revisit_id, best.query_keyframe) == (-1, -1, None)
    true_pose = np.linalg.solve(
        synthetic_frames[best.match.frame].world_from_camera,
        synthetic_frames[index].world_from_camera,
    )
    error = compare_poses(best.match_from_query, true_pose)
    assert error.kind is PoseKind.METRIC
    assert error.rotation_error_deg < 0.5 and error.translation_error_m < 0.1


def test_query_without_camera_finds_latest_keyframe_without_pose(matcher, synthetic_frames):
    keyframe = matcher.map.store.get_keyframe(matcher.map.next_id - 1)
    (best,) = matcher.query(synthetic_frames[keyframe.frame].image, count=1)
    assert best.match == keyframe and best.inliers > 100 and best.match_from_query is None


@pytest.mark.parametrize("count", [1, np.int64(3), 10, MAX_QUERY_COUNT])
def test_query_returns_count_distinct_keyframes(matcher, synthetic_frames, count):
    ids = [loop.match.id for loop in matcher.query(synthetic_frames[200].image, count=count)]
    assert len(ids) == len(set(ids)) == min(count, len(matcher.map))


def test_query_scores_only_mapped_street_high(matcher, synthetic_frames):
    assert matcher.query(synthetic_frames[205].image, CAMERA)[0].score > 0.9
    candidates = matcher.query(synthetic_frames[110].image, CAMERA)
    assert len(candidates) == 5 and max(loop.score for loop in candidates) < 0.5


def test_query_returns_nothing_for_blank_image_or_empty_map(matcher, synthetic_frames):
    image = synthetic_frames[0].image
    assert matcher.query(image) and matcher.query(np.zeros_like(image)) == []
    with Matcher() as empty_matcher:
        assert empty_matcher.query(image) == []


def test_query_changes_neither_map_nor_stream(synthetic_frames):
    def collect_outputs(should_query):
        outputs = []
        with Matcher() as matcher:
            for index, frame in enumerate(synthetic_frames[:12]):
                result = matcher.process(frame.image, frame.stamp_ns, CAMERA)
                if should_query:  # from more cameras than `process` accepts
                    image = synthetic_frames[LAP_FRAME_COUNT + index].image
                    assert matcher.query(image, CAMERA, 1, frame_id=str(index) if index else "")
                    assert matcher.query(image, CAMERA, 1)
                similarity = result.similarity and result.similarity.value
                outputs.append((result.frame, similarity, result.motion.shift_px, result.keyframe))
            assert matcher.process(frame.image, 0, frame_id="rear").frame == 12
            return outputs, len(matcher.map)

    assert collect_outputs(True) == collect_outputs(False)


@pytest.mark.parametrize(
    ("invalid_arguments", "expected_message"),
    [
        ({"image": None}, "image"),
        ({"image": np.zeros((270, 480))}, "float64"),
        ({"camera": CAMERA.scale_intrinsics(100, 100)}, "100x100"),
        *(({"count": count}, f"count is {count}") for count in (0, MAX_QUERY_COUNT + 1, 1.5, None)),
    ],
)
def test_query_rejects_invalid_input(
    matcher, synthetic_frames, invalid_arguments, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        matcher.query(**({"image": synthetic_frames[0].image} | invalid_arguments))
