"""Tests that a pose loads exactly as saved, or is dropped, after any fault."""

import json
import os
import resource
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from siamese_ros.errors import SiameseRosError
from siamese_ros.mapping import migrations, schema, writer
from siamese_ros.mapping.integrity import get_sidecar_path
from siamese_ros.mapping.schema import GRAPH_TABLES, KEYFRAMES, POSES
from test.cli.commands import run_in_process
from test.mapping import maps
from test.mapping.maps import (
    FORMAT_1,
    PAGE_BYTES,
    add_keyframes,
    limit_file_size,
    open_database,
    wait_for_flush,
)

pytest.importorskip("gtsam")

from siamese_ros.geometry.se3 import make_diagonal_covariance, se3_exp
from siamese_ros.localisation.graph_storage import GraphFile
from siamese_ros.localisation.pose_graph import Constraint, Node

NODE_COUNT, KEYFRAME_INTERVAL = 48, 6
BIT_FLIP_COUNT = 5


def extend_graph(database, graph_file, node_count):
    graph = graph_file.graph
    for index in range(len(graph.nodes), len(graph.nodes) + node_count):
        keyframe_id = None
        if index % KEYFRAME_INTERVAL == 0 and all(add_keyframes(database, 1)):
            keyframe_id = database.next_id - 1
        twists = np.random.default_rng(index).normal(size=(3, 6))
        pose, base_from_camera, relative_pose = map(se3_exp, twists)
        graph.add_node(Node(0, index, -index, keyframe_id, base_from_camera, index / 8), pose)
        if index:
            covariance, is_closure = make_diagonal_covariance(index, 0.1), index % 5 == 0
            graph.add_constraint(
                Constraint(index - 1, index, relative_pose, covariance, is_closure)
            )
    graph_file.save()


def serialise_graph(graph):
    """Return the exact values of the nodes by frame index, and of the constraints by frame pair."""
    values = {
        node.frame: (
            node.stamp_ns,
            node.position_sigma_m,
            pose.tobytes(),
            node.base_from_camera.tobytes(),
        )
        for node, pose in zip(graph.nodes, graph.poses, strict=True)
    }
    for edge in graph.constraints:
        key = graph.nodes[edge.first].frame, graph.nodes[edge.second].frame
        values[key] = edge.is_closure, edge.first_from_second.tobytes(), edge.covariance.tobytes()
    for keyframe_id, node_index in graph.node_by_keyframe.items():
        assert graph.nodes[node_index].frame == KEYFRAME_INTERVAL * keyframe_id
    return values


def load_graph_values(path, read_only=True, **options):
    with open_database(path, read_only, **options) as database:
        return serialise_graph(GraphFile(database).graph)


@pytest.fixture(scope="module")
def saved_map(tmp_path_factory):
    """Return the bytes and graph values of a map whose poses were rewritten, as by loop closure."""
    with open_database(path := tmp_path_factory.mktemp("poses") / "map.db") as database:
        graph_file = GraphFile(database)
        for _ in range(8):
            extend_graph(database, graph_file, NODE_COUNT // 8)
            wait_for_flush(database)
            graph_file.graph.transform_nodes_from(0, se3_exp(np.ones(6)))
        graph_file.save()
    return path.read_bytes(), serialise_graph(graph_file.graph)


@pytest.fixture
def path(saved_map, tmp_path):
    (tmp_path / "map.db").write_bytes(saved_map[0])
    return tmp_path / "map.db"


@pytest.fixture
def expected_values(saved_map):
    return saved_map[1]


def read_info(path):
    return json.loads(run_in_process("map", "info", path))


def test_info_reports_format_and_pose_counts(path):
    keys = "format", "with_pose", "poses", "constraints"
    assert [read_info(FORMAT_1)[key] for key in keys] == [1, 0, 0, 0]
    expected = [3, NODE_COUNT // KEYFRAME_INTERVAL, NODE_COUNT, NODE_COUNT - 1]
    assert [read_info(path)[key] for key in keys] == expected


@pytest.mark.parametrize("command", ["export", "repair"])
@pytest.mark.parametrize("is_corrupt", [False, True])
def test_export_and_repair_copy_all_poses(path, expected_values, command, is_corrupt):
    if is_corrupt:
        path.write_bytes(maps.flip_bit(path.read_bytes(), maps.PAGE_SIZE_BIT))
    run_in_process("map", command, path, "--out", copy_path := path.with_name("copy.db"))
    assert load_graph_values(copy_path) == expected_values


@pytest.mark.parametrize("read_only", [False, True])
def test_reencode_keyframes_preserves_poses(path, expected_values, read_only):
    assert load_graph_values(path, read_only, encoder_id="different") == expected_values
    assert load_graph_values(path) == expected_values


def test_add_keyframe_without_localiser_preserves_poses(path, expected_values):
    with open_database(path) as database:
        add_keyframes(database, 3)
    assert load_graph_values(path) == expected_values
    assert read_info(path)["keyframes"] == read_info(path)["with_pose"] + 3


def test_save_graph_after_reset_does_not_mix_coordinate_frames(tmp_path):
    with open_database(path := tmp_path / "map.db") as database:
        with database.store._writer._condition:  # Blocks the write of the first session.
            extend_graph(database, first_file := GraphFile(database), 3)
            database.clear()
            second_file = GraphFile(database)
        assert not second_file.graph.nodes
        extend_graph(database, second_file, 7)
    assert load_graph_values(path) == serialise_graph(first_file.graph)
    assert read_info(path)["keyframes"] == 3


def test_save_graph_on_full_disk_retries_and_raises_on_close(path, monkeypatch):
    monkeypatch.setattr(writer, "_RETRY_INTERVAL_S", 0.02)
    with open_database(path) as database:
        with limit_file_size(0):
            extend_graph(database, graph_file := GraphFile(database), 9)
            with (condition := database.store._writer._condition):
                assert condition.wait_for(lambda: database.store.diagnostic_message, 10)
        wait_for_flush(database)
    assert load_graph_values(path) == serialise_graph(graph_file.graph)
    with (
        limit_file_size(0),
        pytest.raises(SiameseRosError, match="poses were not saved"),
        open_database(path) as database,
    ):
        extend_graph(database, GraphFile(database), 1)
    assert load_graph_values(path) == serialise_graph(graph_file.graph)


def run_until_killed(function, max_bytes):
    """Run `function` in a child. Return whether a write beyond `max_bytes` killed it by SIGXFSZ."""
    if not (child_pid := os.fork()):
        try:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with limit_file_size(max_bytes):
                function()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child_pid, 0)[1])


ignore_fork_warning = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@ignore_fork_warning
@pytest.mark.parametrize("page_count", [9, 14, 30, 80])
def test_save_graph_killed_leaves_consistent_graph(path, expected_values, page_count):
    def write_nodes():
        with open_database(path) as database:
            graph_file = GraphFile(database)
            for _ in range(200):
                extend_graph(database, graph_file, 3)
                wait_for_flush(database)

    assert run_until_killed(write_nodes, page_count * PAGE_BYTES)
    values, pose_count = load_graph_values(path, read_only=False), read_info(path)["poses"]
    assert expected_values.items() <= values.items() and len(values) == 2 * pose_count - 1
    assert not read_info(path)["damage"]


@ignore_fork_warning
@pytest.mark.parametrize(
    "max_bytes",
    [100, PAGE_BYTES, FORMAT_1.stat().st_size, FORMAT_1.stat().st_size + 2 * PAGE_BYTES],
)
def test_migration_killed_preserves_keyframes(tmp_path, max_bytes):
    path = Path(shutil.copy(FORMAT_1, tmp_path))
    with closing(schema.open_connection(path)) as db:
        rows, encoder_id = schema.read_all_rows(db, KEYFRAMES), schema.read_encoder_id(db)
    assert run_until_killed(
        lambda: load_graph_values(path, False, encoder_id=encoder_id), max_bytes
    )
    assert get_sidecar_path(path, "-journal").exists()
    for read_only in (True, False):
        with open_database(path, read_only, encoder_id) as database:
            assert database.store.load_rows(KEYFRAMES) == rows
            assert not database.store.load_rows(POSES)
    assert list(tmp_path.iterdir()) == [path]
    assert (read_info(path)["format"], read_info(path)["damage"]) == (3, None)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("region", ["interior page", "leaf page", "row header", "any"])
def test_load_rows_bit_flip_never_alters_pose(path, saved_map, monkeypatch, region, is_large):
    if is_large:
        monkeypatch.setattr(migrations, "MAX_FULL_CHECK_BYTES", 0)
    content, expected = saved_map
    page_indices, rng = maps.list_table_pages(path, GRAPH_TABLES), np.random.default_rng(0)
    region_offsets = maps.classify_offsets(content)[region]
    offsets = [offset for offset in region_offsets if offset // PAGE_BYTES in page_indices]
    for offset in rng.choice(offsets, BIT_FLIP_COUNT).tolist():
        path.write_bytes(maps.flip_bit(content, 8 * offset + int(rng.integers(8))))
        for read_only in (True, False):
            actual = load_graph_values(path, read_only)
            assert actual.items() <= expected.items() and len(actual) >= len(expected) - 28


def test_open_snapshot_ignores_superseded_pose(path, expected_values):
    with closing(schema.open_connection(path)) as db:
        stale_row = POSES.replace_columns(POSES.read_row(db, 20), stamp_ns=7)
        db.execute(f"CREATE TABLE freed ({POSES.definition})")  # Simulates a freed page.
        db.execute("INSERT INTO freed VALUES (?,?,?,?,?,?,?)", stale_row)
    path.write_bytes(maps.flip_bit(path.read_bytes(), maps.PAGE_SIZE_BIT))
    values = load_graph_values(path)
    assert values.items() < expected_values.items() and 20 not in values


def test_add_keyframe_with_reused_id_does_not_inherit_pose(path):
    last_id = NODE_COUNT // KEYFRAME_INTERVAL - 1
    maps.flip_blob_bit(path, "keyframes", "jpeg", last_id)
    with open_database(path) as database:
        add_keyframes(database, 1)
        assert database.next_id == last_id + 1
        assert set(GraphFile(database).graph.node_by_keyframe) == set(range(last_id))


def test_info_reports_missing_poses_table_as_corruption(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("ALTER TABLE poses RENAME TO posds")
    assert read_info(path)["damage"] and read_info(path)["poses"] == NODE_COUNT
