import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from siamese_ros.matching import Matcher
from siamese_ros.matching.debug import draw_debug_image
from siamese_ros.simulation.sequences import BLOCK, CAMERA, make_block_sequence


@pytest.fixture(scope="module")
def inverted_revisit(synthetic_frames, tmp_path_factory):
    """Return the results and map path of a sequence whose revisit has no keypoint matches."""
    path = tmp_path_factory.mktemp("inverted") / "map.db"
    with Matcher(map_path=str(path), keyframes="every_frame") as matcher:
        images = [
            rendered.image if index < 170 else 255 - rendered.image
            for index, rendered in enumerate(synthetic_frames)
        ]
        results = [
            matcher.process(image, 7 * index, frame_id="front")
            for index, image in enumerate(images)
        ]
    return results, path


def test_delayed_closures_are_unique_ordered_and_keep_query_stamps(inverted_revisit):
    results, _ = inverted_revisit
    loops = [loop for result in results for loop in result.loops]
    frames = [loop.query_frame for loop in loops]
    assert frames == sorted(set(frames)) and len(frames) > 30
    assert max(len(result.loops) for result in results) > 5
    assert [loop.first_in_event for loop in loops] == [True] + [False] * (len(loops) - 1)
    for loop in loops:
        query = results[loop.query_frame]
        assert (loop.query_stamp_ns, loop.query_frame_id) == (query.stamp_ns, "front")
        assert loop.query_keyframe == query.keyframe
        assert loop.score >= 0.5
    for result in results:
        undelayed = [loop for loop in result.loops if loop.query_frame >= result.frame]
        assert undelayed == ([result.loop] if result.loop else [])


def test_delayed_closures_update_sequence_indices_in_map_file(inverted_revisit):
    results, path = inverted_revisit
    delayed = [
        loop
        for result in results
        for loop in result.loops
        if loop.query_keyframe and loop.query_frame < result.frame
    ]
    with closing(sqlite3.connect(path)) as db:
        indices = dict(db.execute("SELECT id, place FROM keyframes"))
    is_merged = [indices[loop.query_keyframe.id] == indices[loop.match.id] for loop in delayed]
    assert len(is_merged) > 3 and np.mean(is_merged) > 0.7
    with Matcher(map_path=str(path), read_only=True) as matcher:  # validates the checksums
        assert len(matcher.map) == len(indices)


def test_frames_between_candidates_share_match_and_have_separate_poses(synthetic_frames):
    slow_revisit = replace(
        make_block_sequence(), poses=BLOCK.generate_trajectory(0.06, 0.2, 0.4, seed=3)
    )
    with Matcher() as matcher:
        for rendered in synthetic_frames[:70]:
            matcher.process(rendered.image, rendered.stamp_ns, CAMERA)
        results = [
            matcher.process(rendered.image, rendered.stamp_ns, CAMERA, rendered.depth_m)
            for rendered in slow_revisit
        ]
    loops = [loop for result in results for loop in result.loops]
    assert len(loops) == len(slow_revisit) > 3 * len({loop.match.id for loop in loops})
    for loop, pose in zip(loops, slow_revisit.poses, strict=True):
        expected = np.linalg.inv(synthetic_frames[loop.match.frame].world_from_camera) @ pose
        np.testing.assert_allclose(loop.match_from_query.translation, expected[:3, 3], atol=0.08)


def test_process_closes_loop_on_first_frame_in_saved_map(synthetic_frames, tmp_path):
    path = str(tmp_path / "map.db")
    with Matcher(map_path=path, keyframes="every_frame") as matcher:
        for rendered in synthetic_frames[:50]:
            matcher.process(rendered.image, rendered.stamp_ns)
    for frame in (20, 191):  # at the pose of a keyframe, and near one
        with Matcher(map_path=path, read_only=True) as matcher:
            loop = matcher.process(synthetic_frames[frame].image, 0).loop
        assert abs(loop.match.frame - frame % 184) <= 2


def test_draw_debug_image_shows_match_and_inliers(synthetic_frames):
    with Matcher() as matcher:
        result = [
            matcher.process(rendered.image, rendered.stamp_ns)
            for rendered in synthetic_frames[:200]
        ][-1]
        match = matcher.map.load_image(result.loop.match.id)
    assert result.loop.inlier_points.shape == (result.loop.inliers, 2, 2)
    match_panel = draw_debug_image(
        synthetic_frames[198].image, synthetic_frames[199].image, result, match
    )[270:, 480:900]
    is_coloured = match_panel.max(axis=2) > match_panel.min(axis=2)
    assert result.loop.inliers < is_coloured.sum() < is_coloured.size / 3
    assert abs(match_panel[~is_coloured].mean() - match[30:].mean()) < 10
