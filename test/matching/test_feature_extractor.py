import os
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from siamese_ros.inference import Model
from siamese_ros.matching import Matcher, PoseKind, keyframe_selector, loop_pose_solver
from siamese_ros.simulation.sequences import BLOCK, CAMERA, make_block_sequence


@pytest.fixture(scope="module")
def slow_revisit():
    """Return a revisit of the block's first street, at a fifth of the speed."""
    return list(
        replace(make_block_sequence(), poses=BLOCK.generate_trajectory(0.07, 0.2, 0.4, seed=3))
    )


def count_calls(monkeypatch, calls, owner, name):
    function = getattr(owner, name)

    def record_call(*arguments):
        calls[name] += 1
        return function(*arguments)

    monkeypatch.setattr(owner, name, record_call)


def process_frames(matcher, frames):
    return [matcher.process(frame.image, frame.stamp_ns, CAMERA) for frame in frames]


def test_process_runs_expensive_stages_only_for_keyframe_candidates(
    synthetic_frames, slow_revisit, monkeypatch
):
    calls = Counter()
    with Matcher() as matcher:
        process_frames(matcher, synthetic_frames[:70])
        count_calls(monkeypatch, calls, matcher.encoder, "encode_deep")
        count_calls(monkeypatch, calls, matcher.keypoint_extractor, "extract_keypoints")
        count_calls(monkeypatch, calls, matcher.stream.detector, "update_tracks")
        count_calls(monkeypatch, calls, loop_pose_solver, "refine_matches")
        results = process_frames(matcher, slow_revisit)
    assert 0 < calls["update_tracks"] <= calls["encode_deep"]
    for name in ("encode_deep", "extract_keypoints", "refine_matches"):
        assert 0 < calls[name] < len(slow_revisit) / 2.5, name
    assert all(result.similarity and result.motion.shift_px for result in results[1:])
    kinds = [loop.match_from_query.kind for result in results for loop in result.loops]
    assert kinds.count(PoseKind.UP_TO_SCALE) > 0.8 * len(slow_revisit)


def test_early_exit_selects_same_keyframes_as_final_exit(slow_revisit, monkeypatch):
    def select_keyframes():
        with Matcher() as matcher:
            return [
                result.frame for result in process_frames(matcher, slow_revisit) if result.keyframe
            ]

    with_early_exit = select_keyframes()
    monkeypatch.setattr(keyframe_selector, "_EARLY_EXIT_MARGIN", 1e9)
    assert len(with_early_exit) > 5
    np.testing.assert_allclose(with_early_exit, select_keyframes(), atol=2)


def test_process_is_independent_of_core_count(synthetic_frames, monkeypatch):
    def collect_outputs(cores):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: cores)
        with Matcher() as matcher:
            results = process_frames(matcher, synthetic_frames[:50] + synthetic_frames[184:200])
        loops = [loop for result in results for loop in result.loops]
        frame_outputs = [
            (result.similarity.value, result.motion.shift_px, result.keyframe, result.match)
            for result in results[1:]
        ]
        loop_outputs = [
            (loop.query_frame, loop.score, loop.match_from_query.covariance.tolist())
            for loop in loops
        ]
        return frame_outputs, loop_outputs

    single_core = collect_outputs({0})
    assert single_core == collect_outputs({0, 1}) and len(single_core[1]) > 10


def test_encoder_supports_single_exit_model(synthetic_frames, tmp_path):
    onnx = pytest.importorskip("onnx")
    shallow, deep = (onnx.load_from_string(graph.onnx) for graph in Model.load("matcher").graphs)
    shallow = onnx.compose.add_prefix(shallow, "s", rename_inputs=False)
    del shallow.metadata_props[:]
    merged = onnx.compose.merge_models(
        shallow, deep, [("sfeatures", "features")], outputs=["stexture", "patches"]
    )
    merged.graph.node.append(onnx.helper.make_node("Identity", ["stexture"], ["texture"]))
    merged.graph.output[0].name = "texture"
    metadata = {entry.key: entry.value for entry in deep.metadata_props}
    del metadata["shallow"], metadata["encoding"]
    onnx.helper.set_model_props(merged, metadata)
    onnx.save(merged, tmp_path / "one.onnx")
    with Matcher(model=str(tmp_path / "one.onnx")) as matcher, Matcher() as bundled:
        actual = matcher.encode_image(synthetic_frames[0].image).descriptor
        expected = bundled.encode_image(synthetic_frames[0].image).descriptor
        results = process_frames(matcher, synthetic_frames[:50] + synthetic_frames[184:200])
        assert matcher.encoder.model_id != bundled.encoder.model_id
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert sum(len(result.loops) for result in results) > 10


def test_encoder_keeps_released_model_id_and_descriptor():
    """Check that saved maps need no re-encoding. New weights require a new `model_id`."""
    stripes = np.tile(np.arange(256, dtype=np.uint8) % 37 * 6, (160, 1))
    with Matcher() as matcher:
        assert matcher.encoder.model_id == "ecf75fabfd68ddb9"
        components = matcher.encode_image(stripes).descriptor[::64]
    np.testing.assert_allclose(components, [0.0104, 0.0952, 0.0503, 0.064], atol=2e-3)


@pytest.mark.parametrize("period", [2, 3])
def test_process_gives_correct_poses_with_intermittent_calibration(
    synthetic_frames, slow_revisit, period
):
    with Matcher() as matcher:
        process_frames(matcher, synthetic_frames[:70])
        results = [
            matcher.process(
                rendered.image,
                rendered.stamp_ns,
                CAMERA if index % period else None,
                rendered.depth_m,
            )
            for index, rendered in enumerate(slow_revisit)
        ]
    loops = [loop for result in results for loop in result.loops if loop.query_camera]
    assert len(loops) > len(slow_revisit) / 3
    for loop in loops:
        match, query = synthetic_frames[loop.match.frame], slow_revisit[loop.query_frame - 70]
        expected = np.linalg.inv(match.world_from_camera) @ query.world_from_camera
        assert loop.match_from_query.kind is PoseKind.METRIC
        np.testing.assert_allclose(loop.match_from_query.translation, expected[:3, 3], atol=0.08)
