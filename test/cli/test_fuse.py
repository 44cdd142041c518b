import json

import cv2
import numpy as np
import pytest

from siamese_ros.evaluation.fusion_metrics import compute_psnr
from siamese_ros.geometry.camera import Camera
from siamese_ros.io.images.photos import Photo, read_photo
from siamese_ros.io.images.writing import encode_photo
from siamese_ros.io.sources import open_source
from siamese_ros.simulation.rigs import CAMERA
from test import bags
from test.cli.commands import run_expecting_error, run_expecting_success
from test.stereo import make_stereo_infos, save_as_yaml

TOPIC_OPTIONS = ("--near", "/near/image", "--far", "/far/image")


@pytest.fixture
def input_paths(registered_pair, tmp_path):
    paths = tmp_path / "près.png", tmp_path / "far away.png"
    for path, image in zip(paths, (registered_pair.near, registered_pair.far), strict=True):
        cv2.imwrite(str(path), image)
    return paths


def assert_psnr_gain(image, pair, min_gain_db):
    assert compute_psnr(image, pair.sharp) > compute_psnr(pair.near, pair.sharp) + min_gain_db


def test_fuse_pair_writes_image_decision_map_and_report(input_paths, registered_pair, tmp_path):
    output_path, decision_path = tmp_path / "out.png", tmp_path / "map.png"
    report_path = tmp_path / "report.html"
    options = "--out", output_path, "--decision", decision_path, "--report", report_path
    run_expecting_success("fuse", *input_paths, *options)
    assert_psnr_gain(cv2.imread(str(output_path)), registered_pair, min_gain_db=5)
    decision_map = cv2.imread(str(decision_path), cv2.IMREAD_UNCHANGED)
    assert decision_map.shape == registered_pair.near.shape[:2]
    scores = json.loads(run_expecting_success("score-fusion", *input_paths, output_path))
    assert f"{scores['q_abf']:.4f}" in report_path.read_text()


@pytest.mark.parametrize("output_name", ["frames", "video.mkv"])
def test_fuse_bag_with_two_topics(registered_pair, tmp_path, output_name):
    cameras = (("/near", registered_pair.near, 0), ("/far", registered_pair.far, 3 * 10**6))
    messages = [
        (topic, bags.make_image(image, index * 10**8 + delay_ns))
        for index in range(4)
        for topic, image, delay_ns in cameras
    ]
    bag_path = bags.write_bag(tmp_path / "rig", messages[:3] + messages[4:])
    command = ("fuse", bag_path, "--near", "/near", "--far", "/far")
    output_path = tmp_path / output_name
    stdout = run_expecting_success(*command, "--out", output_path, "--report", tmp_path / "r.html")
    counts = json.loads(stdout)
    assert (counts["fused"], counts["unpaired"]) == (3, 1)
    frames = list(open_source(output_path).read_frames())
    assert len(frames) == 4
    np.testing.assert_array_equal(frames[1].image, registered_pair.near)  # Frame 1 is unpaired.
    assert_psnr_gain(frames[2].image, registered_pair, min_gain_db=3)
    error = run_expecting_error(*command, "--out", tmp_path / "none", "--tolerance-ms", 1)
    assert "3.0 ms apart" in error
    assert not (tmp_path / "none").exists()


def test_fuse_writes_unpaired_near_frames_with_calibration(registered_pair, tmp_path):
    camera = CAMERA.scale_intrinsics(160, 100)
    near = cv2.resize(registered_pair.near, (160, 100))
    far = cv2.resize(registered_pair.far, (160, 100))
    stamps_ns = range(10**9, 3 * 10**9, 10**8)
    messages = [("/near/camera_info", bags.make_camera_info(camera, 0))]
    for index, stamp_ns in enumerate(stamps_ns):
        delay_ns = 0 if index % 3 == 1 else 4 * 10**7
        messages.append(("/near/image", bags.make_image(near, stamp_ns)))
        messages.append(("/far/image", bags.make_image(far, stamp_ns + delay_ns)))
    bag_path, output_directory = bags.write_bag(tmp_path / "rig", messages), tmp_path / "fused"
    stdout = run_expecting_success("fuse", bag_path, *TOPIC_OPTIONS, "--out", output_directory)
    frames = list(open_source(output_directory).read_frames())
    assert json.loads(stdout)["fused"] == 7
    assert [frame.stamp_ns for frame in frames] == list(stamps_ns)
    assert all((frame.camera.matrix == camera.matrix).all() for frame in frames)


def test_fuse_directory_excludes_and_replaces_previous_output(input_paths, tmp_path):
    output_path = tmp_path / "out.jpg"
    command = ("fuse", tmp_path, "--report", tmp_path / "report.html", "--out", output_path)
    run_expecting_success(*command)
    previous_output = output_path.read_bytes()
    run_expecting_success(*command)
    assert output_path.read_bytes() == previous_output


def test_fuse_float_tiff_keeps_alpha_and_exif_of_first_input(registered_pair, tmp_path):
    near_path, far_path, output_path = (tmp_path / f"{name}.tif" for name in ("near", "far", "out"))
    alpha = np.linspace(0, 1, 640 * 400, dtype=np.float32).reshape(400, 640)
    for path, still in (
        (near_path, Photo(registered_pair.near / np.float32(255), alpha, exif={315: "Artist A"})),
        (far_path, Photo(registered_pair.far / np.float32(255), exif={315: "Artist B"})),
    ):
        path.write_bytes(encode_photo(still, path))
    options = "--out", output_path, "--report", tmp_path / "report.html"
    run_expecting_success("fuse", near_path, far_path, *options)
    fused = read_photo(output_path)
    assert_psnr_gain(cv2.convertScaleAbs(fused.image, alpha=255), registered_pair, min_gain_db=5)
    np.testing.assert_array_equal(fused.alpha, alpha)
    assert fused.exif[315] == "Artist A"


@pytest.mark.parametrize("calibration_source", ["bag", "files"])
def test_fuse_uses_stereo_calibration_and_writes_near_intrinsics(
    anamorphic_pair, tmp_path, calibration_source
):
    pair, camera_infos = anamorphic_pair[0], make_stereo_infos(anamorphic_pair[1])
    messages, options = [], []
    for side, image, info in zip(("near", "far"), (pair.near, pair.far), camera_infos, strict=True):
        if calibration_source == "files":
            options += [f"--{side}-info", save_as_yaml(info, tmp_path / f"{side}.yaml")]
        else:
            messages.append((f"/{side}/camera_info", info))
        messages.append((f"/{side}/image", bags.make_image(image, 10**8)))
    bag_path, output_directory = bags.write_bag(tmp_path / "rig", messages), tmp_path / "fused"
    run_expecting_success("fuse", bag_path, *TOPIC_OPTIONS, "--out", output_directory, *options)
    (frame,) = open_source(output_directory).read_frames()
    assert_psnr_gain(frame.image, pair, min_gain_db=2)
    assert frame.camera == Camera.from_info(camera_infos[0])


def test_fuse_rejects_invalid_input_without_writing(input_paths, registered_pair, tmp_path):
    near_path, far_path = input_paths
    uint16_path, output_path = tmp_path / "uint16.png", tmp_path / "a.png"
    cv2.imwrite(str(uint16_path), registered_pair.near.astype("uint16") * 257)
    for arguments, expected_message in (
        ([*input_paths, "--out", near_path], "is also an input"),
        ([tmp_path, "--out", far_path], "one of the images to fuse"),
        ([*input_paths, "--out", output_path, "--report", uint16_path], "was not generated by"),
        ([*input_paths, "--out", output_path, "--far-info", near_path], "requires both"),
        ([near_path, "--out", output_path], "at least two"),
        ([near_path, tmp_path / "missing.png", "--out", output_path], "missing.png"),
        ([*input_paths, "--out", tmp_path / "a.xyz"], "suffix"),
        ([uint16_path, far_path, "--out", tmp_path / "a.jpg"], "cannot hold 16 bits"),
    ):
        assert expected_message in run_expecting_error("fuse", *arguments)
    assert len(list(tmp_path.iterdir())) == 3


def test_fuse_real_stack_with_focus_breathing_is_all_in_focus(data_directory, tmp_path):
    def compute_sharpness(path):
        energy = cv2.Laplacian(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), cv2.CV_32F) ** 2
        return cv2.resize(energy, (4, 4), interpolation=cv2.INTER_AREA) ** 0.5

    stack_directory = data_directory / "focus/stack-pcb"
    run_expecting_success("fuse", stack_directory, "--out", tmp_path / "pcb.png")
    input_sharpness = [compute_sharpness(path) for path in stack_directory.glob("*.jpg")]
    assert (compute_sharpness(tmp_path / "pcb.png") > 0.7 * np.max(input_sharpness, axis=0)).all()
