"""Tests of the `map info`, `map repair` and `map export` commands."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from siamese_ros.errors import InputError, SiameseRosError
from siamese_ros.geometry.absolute_pose import sample_depths
from siamese_ros.io.sources import open_source
from test.cli.commands import app, run_expecting_success
from test.mapping import maps
from test.mapping.maps import FORMAT_1, SMALL_CAMERA, make_record, open_database, verify_map_file


def run_map_command(*arguments):
    return CliRunner().invoke(app, ["map", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture
def path(tmp_path):
    return maps.create_map(tmp_path / "site.db", 10)


def test_info_describes_format_1():
    info = json.loads(run_expecting_success("map", "info", FORMAT_1))
    assert (info["keyframes"], info["with_depth"], info["damage"]) == (2, 2, None)
    assert (info["by_run"], info["by_frame_id"]) == ({"0": 2}, {"eye": 2})


@pytest.mark.parametrize("header_patch", [None, (0, bytes(maps.PAGE_BYTES)), (63, b"\7")])
def test_repair_writes_valid_map_and_preserves_input(path, header_patch):
    maps.flip_blob_bit(path, "keyframes", "jpeg", 4)
    maps.flip_blob_bit(path, "encodings", "patches", 6)
    assert json.loads(run_map_command("info", path))["lost"] == [4]
    if header_patch:
        offset, content = header_patch
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(content)
    original_content, repaired_path = path.read_bytes(), path.with_name("site.repaired.db")
    assert "9 keyframes" in run_map_command("repair", path)
    assert path.read_bytes() == original_content and repaired_path.stat().st_mode & 0o777 == 0o600
    assert json.loads(run_map_command("info", repaired_path))["damage"] is None
    with open_database(repaired_path) as database:
        assert maps.verify_keyframes(database) == set(range(10)) - {4}
        assert not database.store.diagnostic_message
        assert (database.next_id, database.store.begin_session()) == (10, 1)


def test_info_counts_keypoints_and_depths(path):
    with open_database(path) as database:
        database.triangulate = lambda _: np.ones(len(make_record(0).keypoints))
        database.load_landmarks(0)
    maps.flip_blob_bit(path, "keypoints", "descriptors", 6)
    info = json.loads(run_map_command("info", path))
    assert (info["with_keypoints"], info["with_depth"], info["triangulated"]) == (9, 4, 1)
    assert not info["lost"] and "1 of its keypoint rows" in info["damage"]


@pytest.mark.parametrize("command", ["repair", "export"])
def test_repair_and_export_reject_format_4(path, command):
    maps.set_format_version(path, 4)
    original_content = path.read_bytes()
    with pytest.raises(InputError, match="has format 4"):
        run_map_command(command, path, "--out", path.with_name("copy.db"))
    assert path.read_bytes() == original_content and list(path.parent.iterdir()) == [path]


def test_export_copies_open_map_to_single_file(path, tmp_path):
    copy_path = tmp_path / "backups" / "copy.db"
    with open_database(path) as database:
        maps.add_keyframes(database, 60)
        run_map_command("export", path, "--out", copy_path)
    assert verify_map_file(copy_path) >= set(range(10))
    assert list(copy_path.parent.iterdir()) == [copy_path] and len(verify_map_file(path)) == 70


def test_export_images_preserves_timestamps_and_calibrations(path, tmp_path):
    second_camera = replace(SMALL_CAMERA, fx=70)
    keyframe = replace(make_record(10).keyframe, camera=second_camera, frame_id="=1+1")
    with open_database(path) as database:
        database.add_keyframe(replace(make_record(10), keyframe=keyframe))
        images = [database.load_image(keyframe_id) for keyframe_id in range(11)]
    run_map_command("export", path, "--images", output_directory := tmp_path / "exported")
    frames = [
        frame
        for directory in (output_directory, output_directory / "calibration-2")
        for frame in open_source(directory).read_frames(grey=True)
    ]
    assert [frame.stamp_ns for frame in frames] == [index * 10**8 + 1 for index in range(11)]
    assert [frame.camera for frame in frames] == [SMALL_CAMERA] * 10 + [second_camera]
    assert all((frame.image == image).all() for frame, image in zip(frames, images, strict=True))
    depth_names = sorted(entry.stem for entry in (output_directory / "depth").iterdir())
    assert depth_names == ["000001", "000002", "000005", "000006", "000009"]
    keypoints = make_record(2).keypoints  # Its stereo depths are exported as a sparse image.
    np.testing.assert_allclose(
        sample_depths(frames[2].depth, keypoints.points), keypoints.depths_m, atol=0.01
    )
    with (output_directory / "calibration-2" / "keyframes.csv").open() as file:
        assert [row["frame_id"] for row in csv.DictReader(file)] == ["'=1+1"]


@pytest.mark.parametrize(
    ("command", "option"), [("repair", "--out"), ("export", "--out"), ("export", "--images")]
)
def test_repair_and_export_never_overwrite_or_leave_partial_output(path, tmp_path, command, option):
    (text_path := tmp_path / "notes").write_text("text")
    original_content = path.read_bytes()
    for existing_path in (path, text_path, tmp_path):
        with pytest.raises(InputError, match="exists"):
            run_map_command(command, path, option, existing_path)
    expected_errors = {text_path: "a siamese_ros map", tmp_path / "absent": "No such file"}
    for invalid_path, expected_error in expected_errors.items():
        with pytest.raises(InputError, match=expected_error):
            run_map_command(command, invalid_path, option, tmp_path / "new")
    with maps.limit_file_size(1000), pytest.raises((SiameseRosError, OSError)):
        run_map_command(command, path, option, tmp_path / "new")
    assert (path.read_bytes(), text_path.read_text()) == (original_content, "text")
    assert set(tmp_path.iterdir()) == {path, text_path}
