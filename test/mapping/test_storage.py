"""Tests of saving and loading maps through a matcher."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import pytest

from siamese_ros.errors import InputError
from siamese_ros.evaluation import cases
from siamese_ros.evaluation.ground_truth import TraversalPairGroundTruth
from siamese_ros.evaluation.metrics import score_loops
from siamese_ros.evaluation.replay import replay_frames
from siamese_ros.mapping.index_blocks import IndexBlock
from siamese_ros.mapping.keyframe_database import KeyframeDatabase
from siamese_ros.mapping.landmarks import is_triangulated_row
from siamese_ros.mapping.schema import CONSTRAINTS, POSES
from siamese_ros.matching import Matcher
from siamese_ros.simulation.odometry import compute_body_poses
from siamese_ros.simulation.sequences import CAMERA
from test.mapping.maps import FORMAT_1, FORMAT_2, read_keypoint_rows, set_format_version
from test.matching.runs import run_frames


def detect_loops(matcher, frames):
    results = [
        matcher.process(frame.image, frame.stamp_ns, CAMERA, frame.depth_m, frame_id="eye")
        for frame in frames
    ]
    return [loop for result in results for loop in result.loops]


@pytest.fixture(scope="module")
def original_path(synthetic_frames, tmp_path_factory):
    path = tmp_path_factory.mktemp("maps") / "première carte?.db"
    with Matcher(map_path=str(path)) as matcher:
        detect_loops(matcher, synthetic_frames[:45])
    assert list(path.parent.iterdir()) == [path]
    return path


@pytest.fixture
def map_path(original_path, tmp_path):
    return Path(shutil.copy(original_path, tmp_path / "moved.db"))


def count_keyframes(path):
    with Matcher(map_path=str(path), read_only=True) as matcher:
        return len(matcher.map)


def read_table(path, table_name):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(f"SELECT * FROM {table_name}").fetchall()


def test_process_closes_loops_in_moved_map(map_path, synthetic_frames):
    with Matcher(map_path=str(map_path)) as matcher:
        loops = detect_loops(matcher, synthetic_frames[185:])
        assert matcher.run == 1
    assert len(loops) > 30
    match = loops[0].match
    assert (match.run, match.frame_id, match.stamp_ns) == (
        0,
        "eye",
        synthetic_frames[match.frame].stamp_ns,
    )
    assert loops[0].match_from_query.kind.name == "METRIC"


@pytest.mark.parametrize("read_only", [False, True])
def test_open_map_reencodes_for_different_model(map_path, synthetic_frames, tmp_path, read_only):
    onnx = pytest.importorskip("onnx")
    with Matcher() as default_matcher:
        model = onnx.load_from_string(default_matcher.encoder.model.onnx)
    next(entry for entry in model.metadata_props if entry.key == "encoding").value = "negated"
    for weight in model.graph.initializer:
        if "whiten" in weight.name or "head.7" in weight.name:  # Negates every patch descriptor.
            weight.CopyFrom(
                onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), weight.name)
            )
    onnx.save(model, model_path := tmp_path / "negated.onnx")
    original_content, keyframe_count = map_path.read_bytes(), count_keyframes(map_path)
    with Matcher(map_path=str(map_path), model=str(model_path), read_only=read_only) as matcher:
        assert len(matcher.map) == keyframe_count
        default_descriptor = default_matcher.encode_image(synthetic_frames[0].image).descriptor
        assert (
            matcher.encode_image(synthetic_frames[0].image).descriptor @ default_descriptor < -0.99
        )
        assert len(detect_loops(matcher, synthetic_frames[185:205])) > 12
    assert (map_path.read_bytes() == original_content) == read_only


@pytest.mark.parametrize("read_only", [False, True])
def test_open_map_loads_format_1(tmp_path, synthetic_frames, read_only):
    path = Path(shutil.copy(FORMAT_1, tmp_path))
    original_rows = read_table(path, "keyframes")
    with Matcher(map_path=str(path), read_only=read_only) as matcher:
        store = matcher.map.store
        assert len(matcher.map) == 2 and not store.diagnostic_message
        keyframe = store.get_keyframe(1)
        assert (keyframe.stamp_ns, keyframe.frame_id, keyframe.camera.fx) == (10**8, "eye", 100)
        assert store.load_image(1).shape == store.load_depth_mm(1).shape == (90, 160)
        assert matcher.query(synthetic_frames[0].image)[0].match.id == 0
        detect_loops(matcher, synthetic_frames[90:91])  # an unmapped street
    assert read_table(path, "keyframes")[:2] == original_rows
    assert count_keyframes(path) == (2 if read_only else 3)
    assert (path.read_bytes() == FORMAT_1.read_bytes()) == read_only


@pytest.mark.parametrize("read_only", [False, True])
def test_open_map_loads_format_2(tmp_path, synthetic_frames, read_only):
    path = Path(shutil.copy(FORMAT_2, tmp_path))
    original_rows = {name: read_table(path, name) for name in ("keyframes", "poses", "constraints")}
    with Matcher(map_path=str(path), read_only=read_only) as matcher:
        store = matcher.map.store
        assert len(matcher.map) == 6
        for keyframe_id, frame in enumerate(synthetic_frames[0:12:2]):
            keyframe = store.get_keyframe(keyframe_id)
            assert (keyframe.run, keyframe.frame) == (0, keyframe_id)
            assert (keyframe.stamp_ns, keyframe.frame_id) == (frame.stamp_ns, "eye")
            assert keyframe.camera == CAMERA
            expected_image = cv2.cvtColor(frame.image, cv2.COLOR_BGR2GRAY)
            assert cv2.PSNR(store.load_image(keyframe_id), expected_image) > 30
            depth_mm = store.load_depth_mm(keyframe_id)
            assert (depth_mm is not None) == (keyframe_id in (2, 3))
            if depth_mm is not None:
                assert np.nanmedian(np.abs(depth_mm / 1000 - frame.depth_m)) < 0.05
        assert (len(store.load_rows(POSES)), len(store.load_rows(CONSTRAINTS))) == (6, 5)
        loops = detect_loops(
            matcher, synthetic_frames[184:194]
        )  # The second lap starts at frame 184.
        assert not store.diagnostic_message
    assert len(loops) >= 7
    for loop in loops:
        assert loop.match_from_query
        assert loop.match.run == 0 and abs(2 * loop.match.frame - loop.query_frame) <= 2
    for name, rows in original_rows.items():
        assert read_table(path, name)[: len(rows)] == rows
    assert (path.read_bytes() == FORMAT_2.read_bytes()) == read_only


@pytest.mark.parametrize("read_only", [False, True])
def test_localiser_loads_format_2_graph_and_relocalises(tmp_path, synthetic_frames, read_only):
    pytest.importorskip("gtsam")
    from siamese_ros.localisation import Localiser

    true_poses = compute_body_poses(
        np.array([frame.world_from_camera for frame in synthetic_frames])
    )
    with Localiser(map_path=str(shutil.copy(FORMAT_2, tmp_path)), read_only=read_only) as localiser:
        graph = localiser.graph
        assert [node.keyframe_id for node in graph.nodes] == list(range(6))
        np.testing.assert_allclose(graph.poses, true_poses[0:12:2], atol=1e-6)
        node_pairs = [(edge.first, edge.second) for edge in graph.constraints]
        assert node_pairs == list(pairwise(range(6)))
        for edge in graph.constraints:
            expected = np.linalg.solve(graph.poses[edge.first], graph.poses[edge.second])
            np.testing.assert_allclose(edge.first_from_second, expected, atol=1e-6)
            assert np.linalg.eigvalsh(edge.covariance).min() > 0
        # The odometry frame differs from the map frame, so only a loop closure gives the true pose.
        odometry = np.linalg.solve(true_poses[184], true_poses[184:192])
        for frame, pose in zip(synthetic_frames[184:192], odometry, strict=True):
            result = localiser.process(frame.image, frame.stamp_ns, pose, CAMERA, frame_id="eye")
    assert np.linalg.norm(result.map_from_base[:3, 3] - true_poses[191, :3, 3]) < 0.2


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("fixture_path", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])
def test_migration_preserves_rows_and_gives_metric_poses(tmp_path, fixture_path, read_only):
    path = Path(shutil.copy(fixture_path, tmp_path))
    table_names = [row[1] for row in read_table(path, "sqlite_master")]
    if fixture_path == FORMAT_1:  # It is from another model, so a writer re-encodes it.
        table_names = set(table_names) - {"encoder", "encodings"}
    original_rows = {name: read_table(path, name) for name in table_names}
    with Matcher(map_path=str(path), read_only=read_only) as matcher:
        store, keyframe_count = matcher.map.store, len(matcher.map)
        for keyframe_id in range(keyframe_count):
            has_depth = store.load_depth_mm(keyframe_id) is not None
            assert store.load_keypoints(keyframe_id).depths_m.any() == has_depth
            camera = store.get_keyframe(keyframe_id).camera
            (loop,) = matcher.query(store.load_image(keyframe_id), camera, count=1)
            assert loop.match.id == keyframe_id
            assert (loop.match_from_query.kind.name == "METRIC") == has_depth
        assert not store.diagnostic_message
    for name, rows in original_rows.items():
        assert read_table(path, name)[: len(rows)] == rows
    assert (path.read_bytes() == fixture_path.read_bytes()) == read_only
    assert len(read_keypoint_rows(path)) == (0 if read_only else keyframe_count)


@pytest.mark.parametrize("read_only", [False, True])
def test_localiser_triangulates_format_2_keyframes(tmp_path, synthetic_frames, read_only):
    pytest.importorskip("gtsam")
    from siamese_ros.localisation import Localiser

    frames, path = synthetic_frames[184:196], Path(shutil.copy(FORMAT_2, tmp_path))
    odometry = compute_body_poses(np.array([frame.world_from_camera for frame in frames]))
    with Localiser(map_path=str(path), read_only=read_only) as localiser:
        results = [
            localiser.process(frame.image, frame.stamp_ns, pose, CAMERA, frame_id="eye").result
            for frame, pose in zip(frames, odometry, strict=True)
        ]
    loops = [loop for result in results for loop in result.loops]
    loops_without_depth = [loop for loop in loops if loop.match.id not in (2, 3)]
    assert len(loops_without_depth) >= 4
    for loop in loops_without_depth:
        match_pose = synthetic_frames[2 * loop.match.id].world_from_camera
        expected = np.linalg.solve(match_pose, frames[loop.query_frame].world_from_camera)
        assert loop.match_from_query.kind.name == "METRIC"
        assert np.linalg.norm(loop.match_from_query.translation - expected[:3, 3]) < 0.2
    assert any(map(is_triangulated_row, read_keypoint_rows(path))) != read_only
    assert (path.read_bytes() == FORMAT_2.read_bytes()) == read_only


def write_foreign_database(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE keyframes (x)")


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(
    ("invalidate_file", "expected_error"),
    [
        (lambda path: path.write_text("my notes"), "not a siamese_ros map"),
        (write_foreign_database, "not a siamese_ros map"),
        *(
            (partial(set_format_version, version=version), "upgrade")
            for version in (4, 5, 6, 7, 8, 1000)
        ),
    ],
)
def test_open_map_rejects_invalid_file(map_path, invalidate_file, expected_error, read_only):
    invalidate_file(map_path)
    original_content = map_path.read_bytes()
    with pytest.raises(InputError, match=expected_error):
        Matcher(map_path=str(map_path), read_only=read_only)
    assert map_path.read_bytes() == original_content
    assert list(map_path.parent.iterdir()) == [map_path]


def test_file_lock_rejects_second_writer_and_allows_reader(map_path):
    with Matcher(map_path=str(map_path)) as writer:
        with pytest.raises(InputError, match="another matcher"):
            Matcher(map_path=str(map_path))
        assert count_keyframes(map_path) == len(writer.map)


def test_reset_preserves_saved_keyframes_and_saves_new_keyframes(map_path, synthetic_frames):
    initial_count = count_keyframes(map_path)
    with Matcher(map_path=str(map_path)) as matcher:
        matcher.reset()
        assert not detect_loops(matcher, synthetic_frames[185:200])
        added_count = len(matcher.map)
    assert count_keyframes(map_path) == initial_count + added_count > initial_count


def test_store_flushes_at_exit_without_close(tmp_path):
    program = (
        "import sys; from siamese_ros.matching import Matcher\n"
        "from siamese_ros.simulation.sequences import make_block_sequence\n"
        "matcher = Matcher(map_path=sys.argv[1], keyframes='every_frame')\n"
        "sequence = make_block_sequence()\n"
        "for index in range(5): matcher.process(sequence.render_frame(index).image, index)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "map.db"], check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["map.db"]
    assert count_keyframes(tmp_path / "map.db") == 5


def test_process_with_saved_map_equals_single_session_recall(data_directory, tmp_path):
    path = str(tmp_path / "map.db")
    sequences = [cases.load_frames(name) for name in (cases.DAY_LEFT, cases.DAY_RIGHT)]
    for sequence in sequences:
        with Matcher(map_path=path) as matcher:
            log = replay_frames(matcher, sequence)
    frame_errors = [
        abs(entry.frame - entry.match) if entry.match_session_id == 0 else 99
        for entry in log.entries
        if entry.loop
    ]
    true_positives = sum(error <= 3 for error in frame_errors)
    baseline = score_loops(
        run_frames([*sequences[0], *sequences[1]]), TraversalPairGroundTruth(100, 100)
    )
    print(f"true positives: {true_positives} from the file, {baseline.found} in one session")
    assert max(frame_errors) <= 10
    assert true_positives >= baseline.found - 1


def test_process_with_map_corrupted_while_open_has_no_false_loops(map_path, synthetic_frames):
    with Matcher(map_path=str(map_path), read_only=True) as matcher:
        loops = detect_loops(matcher, synthetic_frames[185:195])
        with map_path.open("r+b") as file:
            file.seek(24)  # A new file change counter invalidates SQLite's page cache.
            file.write(b"\xff")
            file.seek(20_480)
            file.write(bytes(map_path.stat().st_size - 20_480))
        matcher.map.load_patches.cache_clear()
        matcher.map.load_image.cache_clear()
        matcher.map._keypoints.clear()
        loops += detect_loops(matcher, synthetic_frames[195:215])
        assert "keyframes are lost" in matcher.map.store.diagnostic_message
    assert len(loops) > 5
    for loop in loops:
        query_position = synthetic_frames[185 + loop.query_frame].world_from_camera[:3, 3]
        match_position = synthetic_frames[loop.match.frame].world_from_camera[:3, 3]
        assert np.linalg.norm(query_position - match_position) < 4


def test_find_candidates_in_large_map_includes_nearest_neighbour(synthetic_frames):
    rng = np.random.default_rng(0)
    with Matcher() as matcher:
        encoded = np.array(
            [matcher.encode_image(frame.image).descriptor for frame in synthetic_frames]
        )
        distractors = encoded[rng.integers(60, 160, 20_000)] + rng.normal(0, 0.01, (20_000, 256))
        distractors /= np.linalg.norm(distractors, axis=1, keepdims=True)
        descriptors = np.vstack([encoded[:45], distractors])
        ids = np.arange(len(descriptors))
        matcher.map.store.can_read = lambda _: True
        matcher.map.store.iter_index_blocks = lambda: [IndexBlock(ids, ids, descriptors)]
        database = KeyframeDatabase(matcher.map.store)
        for query in encoded[190:]:
            assert (descriptors @ query).argmax() in database.find_candidates(query, len(database))
