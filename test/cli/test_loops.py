import json
import shutil

import cv2
import numpy as np
import pytest

from siamese_ros.arrays import convert_to_grey
from siamese_ros.errors import InputError
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL, quaternion_from_matrix
from siamese_ros.simulation.sequences import CAMERA
from test import bags
from test.cli.commands import (
    read_accepted_matches,
    read_frame_rows,
    run_expecting_error,
    run_in_process,
)


@pytest.fixture(scope="module")
def reference_output(sequence_directory, tmp_path_factory):
    """The output directory of `loops` on the synthetic sequence, with ground-truth poses."""
    output_directory = tmp_path_factory.mktemp("reference")
    poses_path = sequence_directory / "poses.txt"
    run_in_process("loops", sequence_directory, "--out", output_directory, "--poses", poses_path)
    return output_directory


def test_loops_with_poses_writes_summary_table_and_report(reference_output, synthetic_frames):
    summary = json.loads((reference_output / "summary.json").read_text())
    rows = read_frame_rows(reference_output)
    assert (summary["frames"], summary["false_loops"]) == (len(synthetic_frames), 0)
    assert summary["loops"] == len(read_accepted_matches(reference_output))
    assert summary["recall"] > 0.85
    assert summary["yaw_error_median_deg"] < 0.03
    assert [int(row["stamp_ns"]) for row in rows] == [frame.stamp_ns for frame in synthetic_frames]
    assert {rows[0][name] for name in ("similarity", "yaw_deg", "match", "score")} == {""}
    assert rows[0]["accepted"] == "0"
    loop_rows = [row for row in rows if row["accepted"] == "1"]
    assert int(loop_rows[0]["decided_at"]) > int(loop_rows[0]["frame"])
    assert loop_rows[-1]["decided_at"] == loop_rows[-1]["frame"]
    assert (rows[0]["pose_kind"], loop_rows[10]["pose_kind"]) == ("", "up_to_scale")
    assert float(rows[41]["yaw_deg"]) < -2
    html = (reference_output / "report.html").read_text(encoding="utf-8")
    assert html.count('class="pair right"') == summary["loops"]
    up_to_scale_count = [row["pose_kind"] for row in rows].count("up_to_scale")
    assert html.count("up to scale: direction (") == up_to_scale_count
    assert f"true positive (“right”) within {summary['right_m']:g} m" in html
    assert "http" not in html.replace("base64", "\n").split("\n")[0] and 'src="http' not in html


def test_loops_g2o_edges_match_accepted_closures(reference_output, synthetic_frames):
    edges = np.loadtxt(reference_output / "loops.g2o", usecols=range(1, 31))
    edge_matches = {int(query_id): int(match_id) for match_id, query_id in edges[:, :2]}
    matches = read_accepted_matches(reference_output)
    assert edge_matches.items() <= matches.items()  # A loop closure without a pose has no edge.
    assert len(edge_matches) > 0.9 * len(matches)
    match_rotation, query_rotation = (
        synthetic_frames[int(index)].world_from_camera[:3, :3] for index in edges[5, :2]
    )
    expected_quaternion = quaternion_from_matrix(match_rotation.T @ query_rotation)
    np.testing.assert_allclose(edges[5, 5:9], expected_quaternion, atol=0.005)


def test_loops_bag_with_pose_topic_equals_directory(
    reference_output, synthetic_frames, tmp_path, disable_plots
):
    def generate_messages():
        for frame in synthetic_frames:
            body_rotation = frame.world_from_camera[:3, :3] @ BODY_FROM_OPTICAL[:3, :3].T
            position, stamp_ns = frame.world_from_camera[:3, 3], frame.stamp_ns
            yield "/camera/image", bags.make_image(convert_to_grey(frame.image), stamp_ns)
            yield "/camera/camera_info", bags.make_camera_info(CAMERA, stamp_ns)
            yield (
                "/truth",
                bags.make_pose_stamped(position, quaternion_from_matrix(body_rotation), stamp_ns),
            )

    bag_path = bags.write_bag(tmp_path / "<script>", generate_messages())
    stdout = run_in_process("loops", bag_path, "--out", tmp_path, "--pose-topic", "/truth")
    actual = json.loads(stdout)
    expected = json.loads((reference_output / "summary.json").read_text())
    assert read_accepted_matches(tmp_path) == read_accepted_matches(reference_output)
    for key in ("recall", "yaw_error_median_deg", "travel_right"):
        assert actual[key] == pytest.approx(expected[key], abs=1e-3)
    assert "<script>" not in (tmp_path / "report.html").read_text()


def copy_images(source_directory, target_directory, indices):
    target_directory.mkdir()
    for index in indices:
        shutil.copy(source_directory / "images" / f"{index:06d}.png", target_directory)
    return target_directory


def test_loops_second_session_matches_saved_map(sequence_directory, tmp_path, disable_plots):
    first_directory = copy_images(sequence_directory, tmp_path / "first", range(30))
    second_directory = copy_images(sequence_directory, tmp_path / "second", range(185, 210))
    (second_directory / "000190.png").write_text("corrupt")
    options = "--out", tmp_path, "--map", tmp_path / "map.db"
    run_in_process("loops", first_directory, *options)
    summary = json.loads(run_in_process("loops", second_directory, *options))
    assert (summary["run"], summary["frames"], summary["skipped"]) == (1, 25, 1)
    matches = read_accepted_matches(tmp_path)
    assert len(matches) > 15
    assert all(abs(match - query - 1) <= 2 for query, match in matches.items())
    rows = read_frame_rows(tmp_path)
    assert {row["match_run"] for row in rows if row["accepted"] == "1"} == {"0"}


def test_loops_invalid_input_preserves_previous_output(
    sequence_directory, reference_output, tmp_path
):
    short_sequence = copy_images(sequence_directory, tmp_path / "short", range(5))
    output_directory = shutil.copytree(reference_output, tmp_path / "out")
    expected_contents = {path: path.read_bytes() for path in output_directory.iterdir()}
    poses_path, map_path = sequence_directory / "poses.txt", output_directory / "map.db"
    (tmp_path / "notes.txt").write_text("not a recording")
    for arguments, expected_message in (
        ([tmp_path / "missing"], "missing: no such file"),
        ([tmp_path / "notes.txt"], "notes.txt is not a bag or a video"),
        (
            [short_sequence, "--poses", poses_path, "--map", map_path],
            "poses.txt has 225 poses for 5 images",
        ),
        ([short_sequence, "--backend", "cuda"], "backend is 'cuda'"),
        ([short_sequence, "--map", tmp_path / "notes.txt"], "not a siamese_ros map"),
    ):
        with pytest.raises(InputError, match=expected_message):
            run_in_process("loops", *arguments, "--out", output_directory)
    error = run_expecting_error("loops", tmp_path / "missing", "--out", output_directory)
    assert "missing: no such file" in error
    assert {path: path.read_bytes() for path in output_directory.iterdir()} == expected_contents


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("report.html", "<!doctype html><title>My thesis</title>"),
        ("frames.csv", "frame,match\n3,0\n"),
        ("summary.json", '{"run": 3}'),
        ("loops.g2o", "EDGE_SE3:QUAT 0 1\nVERTEX_SE3:QUAT 0\n"),
    ],
)
def test_loops_does_not_overwrite_user_file(
    sequence_directory, reference_output, tmp_path, file_name, content
):
    output_directory = shutil.copytree(reference_output, tmp_path / "out")
    (output_directory / file_name).write_text(content)
    with pytest.raises(InputError, match=f"{file_name} was not generated by siamese-ros"):
        run_in_process("loops", sequence_directory, "--out", output_directory)
    assert (output_directory / file_name).read_text() == content


@pytest.mark.parametrize("option", ["--truth", "--poses", "--map"])
def test_loops_does_not_overwrite_input_through_symlink(sequence_directory, tmp_path, option):
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to("run")
    input_path = tmp_path / "run/frames.csv"
    input_path.write_text("200,10\n")
    with pytest.raises(InputError, match=r"frames\.csv is an input"):
        run_in_process("loops", sequence_directory, option, input_path, "--out", tmp_path / "link")


@pytest.mark.parametrize(
    ("units_per_m", "options"), [(5000, []), (1000, ["--depth-unit-m", "0.001"])]
)
def test_loops_depth_in_saved_map_gives_metric_edges(
    synthetic_frames, tmp_path, disable_plots, units_per_m, options
):
    """The TUM layout implies a depth unit unless overridden. Only the first session has depth."""
    sessions = (
        (tmp_path / "first", synthetic_frames[:14], ("rgb", "depth")),
        (tmp_path / "second", synthetic_frames[185:197], ("rgb",)),
    )
    for directory, frames, modalities in sessions:
        directory.mkdir()
        (directory / "calib.txt").write_text("P0: 300 0 239.5 0 0 300 134.5 0 0 0 1 0")
        for modality in modalities:
            for index, frame in enumerate(frames):
                scaled_depth = np.nan_to_num(frame.depth_m * units_per_m)
                depth = np.where(scaled_depth < 65535, scaled_depth, 0).astype(np.uint16)
                image = convert_to_grey(frame.image) if modality == "rgb" else depth
                cv2.imwrite(str(directory / f"{modality}{index}.png"), image)
            lines = (f"{index / 10} {modality}{index}.png\n" for index in range(len(frames)))
            (directory / f"{modality}.txt").write_text("".join(lines))
        run_in_process(
            "loops", directory, "--out", tmp_path, "--map", tmp_path / "map.db", *options
        )
    rows = read_frame_rows(tmp_path)
    metric_indices = [int(row["frame"]) for row in rows if row["pose_kind"] == "metric"]
    html = (tmp_path / "report.html").read_text()
    assert html.count("metric: translation (") == len(metric_indices) > 4
    for match_id, query_id, *translation in np.loadtxt(tmp_path / "loops.g2o", usecols=range(1, 6)):
        if (query_index := int(query_id) % 10**7) in metric_indices:
            world_from_match = synthetic_frames[int(match_id)].world_from_camera
            world_from_query = synthetic_frames[185 + query_index].world_from_camera
            expected_pose = np.linalg.inv(world_from_match) @ world_from_query
            np.testing.assert_allclose(translation, expected_pose[:3, 3], atol=0.1)
