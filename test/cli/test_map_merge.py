"""Tests that merge and prune maps built by the localiser, and relocalise in the results."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from siamese_ros.errors import InputError, SiameseRosError
from siamese_ros.mapping.contents import open_snapshot
from siamese_ros.mapping.schema import KEYFRAMES
from siamese_ros.matching import Matcher
from siamese_ros.simulation.odometry import compute_body_poses, simulate_odometry
from siamese_ros.simulation.sequences import CAMERA, PERIOD_NS
from test.cli.commands import run_in_process
from test.mapping import maps

pytest.importorskip("gtsam")

from siamese_ros.geometry.se3 import compute_pose_magnitude, compute_relative_pose, se3_exp
from siamese_ros.localisation import Localiser

# The first lap ends at frame 184, so "overlapping" revisits the route of "base" and continues
# onto that of "distant".
FRAME_RANGES = {"base": range(22), "overlapping": range(196, 224), "distant": range(29, 47)}


@pytest.fixture(scope="module")
def true_poses(synthetic_frames):
    return compute_body_poses(np.array([frame.world_from_camera for frame in synthetic_frames]))


def run_localiser(path, frames, odometry):
    with Localiser(map_path=str(path)) as localiser:
        return [
            localiser.process(frame.image, frame.stamp_ns, pose, CAMERA, frame_id="eye")
            for frame, pose in zip(frames, odometry, strict=True)
        ]


@pytest.fixture(scope="module")
def map_paths(synthetic_frames, true_poses, tmp_path_factory):
    """Yield map paths by name. "base" is in the world frame; the rest have an offset and drift."""
    directory = tmp_path_factory.mktemp("maps")
    for name, indices in FRAME_RANGES.items():
        odometry = true_poses[indices]
        if name != "base":
            odometry = se3_exp(np.array([0, 0, 2, 50, 9, 0])) @ simulate_odometry(odometry)
        run_localiser(directory / name, [synthetic_frames[index] for index in indices], odometry)
    original_contents = {path: path.read_bytes() for path in directory.iterdir()}
    yield {name: directory / name for name in FRAME_RANGES}
    assert {path: path.read_bytes() for path in directory.iterdir()} == original_contents


def read_info(path):
    return json.loads(run_in_process("map", "info", path))


def read_keyframe_data(*paths):
    """Return (frame, stamp_ns, frame_id, camera, jpeg, depth_png) of all keyframes in `paths`."""
    keyframes = []
    for path in paths:
        with open_snapshot(path) as snapshot:
            keyframes += [(*row[2:5], *row[6:9]) for row in snapshot.iter_rows(KEYFRAMES)]
    return keyframes


def load_graph(path):
    with Localiser(map_path=str(path), read_only=True) as localiser:
        for keyframe_id, node_index in localiser.graph.node_by_keyframe.items():
            keyframe = localiser.matcher.map.store.get_keyframe(keyframe_id)
            node = localiser.graph.nodes[node_index]
            expected = keyframe.run, keyframe.frame, keyframe.stamp_ns
            assert (node.session_id, node.frame, node.stamp_ns) == expected
        return localiser.graph


def load_poses(path):
    """Return the map's poses by their frame index in the rendered sequence."""
    graph = load_graph(path)
    frame_indices = (node.stamp_ns // PERIOD_NS - 1 for node in graph.nodes)
    return dict(zip(frame_indices, graph.poses, strict=True))


def compute_distance_m(first_pose, second_pose):
    return compute_pose_magnitude(compute_relative_pose(first_pose, second_pose))[0]


def measure_relocalisation_error_m(path, frame, true_pose):
    """Return the position error of a stationary relocalisation from the single `frame`."""
    with Localiser(map_path=str(path), read_only=True) as localiser:
        estimated_pose = localiser.process(frame.image, 0, np.eye(4), CAMERA).map_from_base
    return compute_distance_m(true_pose, estimated_pose)


def write_modified_copy(path, copy_path, sql_script):
    shutil.copy(path, copy_path)
    with closing(sqlite3.connect(copy_path)) as db:
        db.executescript(sql_script)
    return copy_path


def write_format_1_copy(path, copy_path):
    drop_tables = "DROP TABLE poses; DROP TABLE constraints; DROP TABLE blocks"
    return write_modified_copy(path, copy_path, f"{drop_tables}; PRAGMA user_version = 1")


@pytest.fixture(scope="module")
def merged_path(map_paths, tmp_path_factory):
    """Merge all maps, in an order that requires a retry of "distant"."""
    output_path = tmp_path_factory.mktemp("merged") / "site.db"
    input_paths = [map_paths[name] for name in ("base", "distant", "overlapping")]
    run_in_process("map", "merge", *input_paths, "--out", output_path)
    return output_path


def test_merge_preserves_keyframes_and_first_map_frame(
    map_paths, merged_path, synthetic_frames, true_poses
):
    assert read_keyframe_data(merged_path) == read_keyframe_data(*map_paths.values())
    info, poses = read_info(merged_path), load_poses(merged_path)
    assert info["with_pose"] == info["keyframes"] and not info["damage"]
    assert list(info["by_run"]) == ["0", "1", "2"]
    assert info["places"] < sum(read_info(path)["places"] for path in map_paths.values())
    for index, pose in load_poses(map_paths["base"]).items():
        assert (poses[index] == pose).all()
    assert max(compute_distance_m(true_poses[index], pose) for index, pose in poses.items()) < 0.8
    assert measure_relocalisation_error_m(merged_path, synthetic_frames[45], true_poses[45]) < 0.8
    assert list(merged_path.parent.iterdir()) == [merged_path]
    assert merged_path.stat().st_mode & 0o777 == 0o600


def test_merge_corrects_drift(map_paths, synthetic_frames, true_poses, tmp_path):
    source_path, output_path = tmp_path / "source.db", tmp_path / "out.db"
    odometry, drift = [np.eye(4)], se3_exp(np.array([0, 0, 0.004, 0.05, 0, 0]))
    for increment in np.linalg.solve(true_poses[184:205], true_poses[185:206]):
        odometry.append(odometry[-1] @ increment @ drift)
    run_localiser(source_path, synthetic_frames[184:206], odometry)
    run_in_process("map", "merge", map_paths["base"], source_path, "--out", output_path)
    first, *_, last = source_poses = load_poses(source_path)
    true_motion = compute_relative_pose(true_poses[first], true_poses[last])
    source_error_m, merged_error_m = (
        compute_distance_m(true_motion, compute_relative_pose(poses[first], poses[last]))
        for poses in (source_poses, load_poses(output_path))
    )
    assert source_error_m > 1 and merged_error_m < source_error_m / 4


def test_merge_rejects_disjoint_maps(map_paths, tmp_path):
    input_paths = map_paths["base"], map_paths["distant"]
    with pytest.raises(InputError, match=r"distant into .*base: they do not overlap"):
        run_in_process("map", "merge", *input_paths, "--out", tmp_path / "out.db")
    assert not list(tmp_path.iterdir())


def test_merge_rejects_overlap_without_poses(map_paths, tmp_path):
    sql_script = "DELETE FROM poses WHERE frame > 0"
    base_path = write_modified_copy(map_paths["base"], tmp_path / "base", sql_script)
    with pytest.raises(InputError, match="poses"):
        run_in_process(
            "map", "merge", base_path, map_paths["overlapping"], "--out", tmp_path / "out.db"
        )


@pytest.mark.parametrize(
    ("image_indices", "pose_indices", "expected_error"),
    [
        ([*range(184, 194), *range(90, 102)], range(184, 206), "views that they do not match"),
        (
            [*range(184, 195), *range(90, 96), *range(195, 206)],
            [*range(17), *range(60, 71)],
            "more than one way",
        ),
    ],
)
def test_merge_rejects_perceptual_aliasing(
    map_paths, synthetic_frames, true_poses, tmp_path, image_indices, pose_indices, expected_error
):
    """Check a route that resembles "base" only at its start, or in two separate segments."""
    frames = [
        replace(synthetic_frames[image_index], stamp_ns=pose_index * PERIOD_NS)
        for image_index, pose_index in zip(image_indices, pose_indices, strict=True)
    ]
    run_localiser(source_path := tmp_path / "source.db", frames, true_poses[pose_indices])
    with pytest.raises(InputError, match=expected_error):
        run_in_process("map", "merge", map_paths["base"], source_path, "--out", tmp_path / "out.db")


def test_merge_and_prune_without_poses_do_not_require_gtsam(map_paths, tmp_path):
    first_path, second_path = (
        write_format_1_copy(map_paths[name], tmp_path / name) for name in ("base", "overlapping")
    )
    sql_script = "UPDATE encoder SET name = 'different model'"
    modified_path = write_modified_copy(second_path, tmp_path / "modified", sql_script)
    program = (
        "import sys; sys.modules['gtsam'] = None\n"
        "from test.cli.commands import run_in_process\n"
        "first_path, second_path, output_path, pruned_path = sys.argv[1:]\n"
        "run_in_process('map', 'merge', first_path, second_path, '--out', output_path)\n"
        "run_in_process('map', 'prune', output_path, '--out', pruned_path, '--max-keyframes', 9)"
    )
    output_path, pruned_path = tmp_path / "out.db", tmp_path / "pruned.db"
    arguments = first_path, modified_path, output_path, pruned_path
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert read_keyframe_data(output_path) == read_keyframe_data(first_path, second_path)
    assert len(read_keyframe_data(pruned_path)) == 9
    info = read_info(output_path)
    assert (info["poses"], info["encoder"]) == (0, read_info(first_path)["encoder"])


@pytest.mark.parametrize("name_with_poses", ["base", "overlapping"])
def test_merge_uses_frame_of_only_map_with_poses(map_paths, tmp_path, name_with_poses):
    paths = {name: map_paths[name] for name in ("base", "overlapping")}
    for name in paths.keys() - {name_with_poses}:
        paths[name] = write_format_1_copy(paths[name], tmp_path / name)
    run_in_process("map", "merge", *paths.values(), "--out", output_path := tmp_path / "out.db")
    np.testing.assert_equal(load_poses(output_path), load_poses(map_paths[name_with_poses]))


def test_localiser_assigns_poses_to_format_1_keyframes(
    map_paths, synthetic_frames, true_poses, tmp_path
):
    path = write_format_1_copy(map_paths["base"], tmp_path / "format-1.db")
    original_keyframes = read_keyframe_data(path)
    assert (
        run_localiser(path, synthetic_frames[184:204], true_poses[184:204])[0].map_from_base
        is not None
    )
    assigned_count = sum(index in FRAME_RANGES["base"] for index in load_poses(path))
    assert assigned_count > len(original_keyframes) / 2
    assert read_keyframe_data(path)[: len(original_keyframes)] == original_keyframes
    # Without depth, the error is up to two keyframe intervals.
    assert measure_relocalisation_error_m(path, synthetic_frames[12], true_poses[12]) < 2.5


def test_prune_preserves_connectivity_and_relocalisation(
    merged_path, synthetic_frames, true_poses, tmp_path
):
    count, original_poses = read_info(merged_path)["places"] // 2, load_poses(merged_path)
    output_path = tmp_path / "out.db"
    run_in_process("map", "prune", merged_path, "--out", output_path, "--max-keyframes", count)
    info, graph = read_info(output_path), load_graph(output_path)
    assert info["keyframes"] == info["places"] == info["with_pose"] == info["poses"] == count
    assert set(read_keyframe_data(output_path)) < set(read_keyframe_data(merged_path))
    for index, pose in load_poses(output_path).items():
        assert (pose == original_poses[index]).all()
    reachable_nodes = {0}
    for _ in graph.nodes:
        edges = [edge for node in reachable_nodes for edge in graph.adjacency[node]]
        reachable_nodes |= {node for edge in edges for node in (edge.first, edge.second)}
    assert len(reachable_nodes) == count > len(graph.constraints) / 2
    assert all(np.linalg.eigvalsh(edge.covariance).min() > 0 for edge in graph.constraints)
    for index in (3, 30, 45):
        assert (
            measure_relocalisation_error_m(output_path, synthetic_frames[index], true_poses[index])
            < 1
        )
    with Matcher(map_path=str(output_path)) as matcher:
        assert matcher.run == 3


def test_prune_removes_most_redundant_keyframes_first(tmp_path):
    with maps.open_database(path := tmp_path / "map.db") as database:
        maps.add_keyframes(database, 12)
        database.add_keyframe(replace(maps.make_record(3), keyframe=maps.make_record(12).keyframe))
        for keyframe_id, sequence_index in ((12, 3), (10, 3), (11, 7)):
            database.set_sequence_index(keyframe_id, sequence_index)
    expected_frames = {99: range(13), 12: range(12), 10: range(10), 5: range(1, 10, 2)}
    for max_count, frame_indices in expected_frames.items():
        output_path = tmp_path / str(max_count)
        run_in_process("map", "prune", path, "--out", output_path, "--max-keyframes", max_count)
        assert [row[0] for row in read_keyframe_data(output_path)] == list(frame_indices)
    run_in_process(
        "map", "prune", path, "--out", output_path := tmp_path / "small.db", "--max-mb", 0.1
    )
    assert 75_000 < output_path.stat().st_size <= 100_000
    with pytest.raises(InputError, match="too small for one keyframe"):
        run_in_process("map", "prune", path, "--out", tmp_path / "none.db", "--max-mb", 0.01)


@pytest.mark.parametrize(("command", "margin_bytes"), [("merge", 50_000), ("prune", -50_000)])
def test_merge_and_prune_never_overwrite_or_leave_partial_output(
    map_paths, tmp_path, command, margin_bytes
):
    last_argument = map_paths["overlapping"] if command == "merge" else "--max-mb=9"
    arguments = "map", command, map_paths["base"], last_argument
    with pytest.raises(InputError, match="exists"):
        run_in_process(*arguments, "--out", map_paths["overlapping"])
    with (
        maps.limit_file_size(map_paths["base"].stat().st_size + margin_bytes),
        pytest.raises(SiameseRosError, match="cannot write"),
    ):
        run_in_process(*arguments, "--out", tmp_path / "out.db")
    assert not list(tmp_path.iterdir())
