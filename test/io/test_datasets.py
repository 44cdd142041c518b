"""Tests of public data set layouts and of flat image directories."""

import json
import zipfile
from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from siamese_ros.errors import InputError
from siamese_ros.geometry.camera import Camera
from siamese_ros.io.calibration.camera_info import write_camera_info
from siamese_ros.io.sources import open_source
from siamese_ros.io.trajectories import read_poses
from test.io.test_sources import make_constant_image, read_pixel_values

STAMPS_NS = [1_403_636_579_763_555_584 + index * 50_000_000 for index in range(3)]
CAMERA = Camera(48, 27, 40, 41, 24, 13, (-0.2, 0.07, 0.001, 0.002))
BODY_FROM_CAMERA = np.eye(4)
BODY_FROM_CAMERA[:3] = np.column_stack(
    [Rotation.from_rotvec((0.1, 0.2, 1.5)).as_matrix(), (0.1, 0.2, 0.3)]
)
STATE_HEADER = (
    "#timestamp [ns],p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],q_RS_z []"
)


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (root / name).write_text(content)
        else:
            cv2.imwrite(str(root / name), content)
    return root


def read_stamps_ns(source):
    return [frame.stamp_ns for frame in source.read_frames()]


def make_asl_camera_files(name):
    rows = "".join(f"{stamp},{stamp}.png\r\n" for stamp in STAMPS_NS)
    images = {
        f"mav0/{name}/data/{stamp}.png": make_constant_image(index)
        for index, stamp in enumerate(STAMPS_NS)
    }
    return images | {f"mav0/{name}/data.csv": f"#timestamp [ns],filename\r\n{rows}"}


def test_open_source_euroc_from_any_directory_level(tmp_path):
    extrinsics_yaml = f"T_BS: {{rows: 4, cols: 4, data: {BODY_FROM_CAMERA.ravel().tolist()}}}\n"
    intrinsics_yaml = (
        "resolution: [48, 27]\ncamera_model: pinhole\nintrinsics: [40, 41, 24, 13] #fu, fv\n"
        "distortion_model: radial-tangential\ndistortion_coefficients: [-0.2, 0.07, 1e-3, 2.0e-03]"
    )
    ground_truth_csv = f"{STATE_HEADER}\n{STAMPS_NS[0]},0,0,0,1,0,0,0"
    files = {
        "mav0/cam0/sensor.yaml": f"%YAML:1.0\n{extrinsics_yaml}{intrinsics_yaml}",
        "mav0/vicon0/sensor.yaml": extrinsics_yaml,
    }
    files |= dict.fromkeys(
        ("mav0/vicon0/data.csv", "mav0/mocap0/data.csv", "custom.csv"), ground_truth_csv
    )
    write_files(tmp_path, make_asl_camera_files("cam0") | files)
    for directory in ("", "mav0", "mav0/cam0"):
        source = open_source(tmp_path / directory)
        assert (read_stamps_ns(source), read_pixel_values(source)) == (STAMPS_NS, [0, 1, 2])
        assert next(source.read_frames()).camera == CAMERA
        np.testing.assert_allclose(source.body_from_camera, BODY_FROM_CAMERA)
    marker_from_body, imu_from_body, custom_from_body = (
        read_poses(tmp_path / name).sensor_from_body
        for name in ("mav0/vicon0/data.csv", "mav0/mocap0/data.csv", "custom.csv")
    )
    np.testing.assert_allclose(marker_from_body @ BODY_FROM_CAMERA, imu_from_body, atol=1e-9)
    assert custom_from_body is None


def test_open_source_tum_vi_reads_kalibr_calibration_per_camera(tmp_path):
    camchain = {
        name: {
            "T_cam_imu": np.linalg.inv(BODY_FROM_CAMERA).tolist(),
            "camera_model": "pinhole",
            "distortion_coeffs": CAMERA.distortion,
            "distortion_model": "equidistant",
            "intrinsics": [focal, 41, 24, 13],
            "resolution": [48, 27],
        }
        for name, focal in (("cam0", 40), ("cam1", 42))
    }
    write_files(
        tmp_path,
        make_asl_camera_files("cam0")
        | make_asl_camera_files("cam1")
        | {"dso/camchain.yaml": json.dumps(camchain)},
    )
    for directory, focal in (("", 40), ("mav0/cam1", 42)):
        source = open_source(tmp_path / directory)
        assert next(source.read_frames()).camera == replace(
            CAMERA, fx=focal, distortion_model="equidistant"
        )
        np.testing.assert_allclose(source.body_from_camera, BODY_FROM_CAMERA, atol=1e-9)


def test_open_source_tum_rgbd_uses_depth_unit_and_kinect_calibration(tmp_path):
    files = {
        "rgb.txt": "# color images\n# file: 'rgbd_dataset_freiburg3_desk.bag'\n",
        "depth.txt": "",
    }
    for index in range(3):
        for stream, pixels, delay_s in (
            ("rgb", make_constant_image(index), 0),
            ("depth", np.uint16(make_constant_image(index + 1)) * 5000, 0.015),
        ):
            time = f"{1305031102 + index / 20 + delay_s:.6f}"
            files[f"{stream}/{time}.png"] = pixels
            files[f"{stream}.txt"] += f"{time} {stream}/{time}.png\n"
    frames = list(open_source(write_files(tmp_path, files)).read_frames())
    assert [frame.depth[0, 0] for frame in frames] == pytest.approx([1, 2, 3])
    assert (frames[1].stamp_ns, frames[1].camera.fx) == (1305031102_050_000_000, 535.4)


def test_open_source_tum_mono_reads_archive_and_fov_model(tmp_path):
    omega, calibration = 0.9333, "0.3492 0.4365 0.4931 0.4990 0.9333\n1280 1024\ncrop\n640 480\n"
    write_files(
        tmp_path, {"camera.txt": calibration, "times.txt": "00000 5.5 8.1\n00001 5.54 8.0\n"}
    )
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        for index in (1, 0):
            archive.writestr(
                f"{index:05d}.png", cv2.imencode(".png", make_constant_image(index))[1].tobytes()
            )
    source = open_source(tmp_path)
    assert (read_stamps_ns(source), read_pixel_values(source)) == (
        [5_500_000_000, 5_540_000_000],
        [0, 1],
    )
    normalised_points = np.random.default_rng(0).uniform(-1.5, 1.5, (100, 2))
    radii = np.linalg.norm(normalised_points, axis=1, keepdims=True)
    distorted_points = normalised_points / radii * np.arctan(2 * radii * np.tan(omega / 2)) / omega
    pixels = (distorted_points * (0.3492, 0.4365) + (0.4931, 0.4990)) * (1280, 1024) - 0.5
    np.testing.assert_allclose(
        next(source.read_frames()).camera.normalise_pixels(pixels), normalised_points, atol=3e-4
    )


@pytest.mark.parametrize(
    ("name", "stamp_ns"),
    [
        ("1700000000123456789", 1700000000123456789),
        ("1700000000123456", 1700000000123456000),
        ("cam0_1700000000123", 1700000000123000000),
        ("left-1700000000.25", 1700000000250000000),
        ("1700000000_000000042", 1700000000000000042),
        ("12.5", 12_500_000_000),
        *((name, 0) for name in ("0000000042", "20240131120000", "IMG_20240131_120000", "frame7")),
    ],
)
def test_open_source_parses_only_timestamps_in_file_names(tmp_path, name, stamp_ns):
    assert read_stamps_ns(
        open_source(write_files(tmp_path, {f"{name}.png": make_constant_image(0)}))
    ) == [stamp_ns]


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("0 1.5\n1 2.5", None),
        ("exposure time,timestamp [ms]\n9,1500\n9,2500", None),
        ("# filename, timestamp [s], exposure [ms]\na.png 1.5 9\nb.png 2.5 9", None),
        ("1.5 9\n2.5 9", "Name the time in a header"),
        ("1,5\n1,6", "Name the time in a header"),
        ("1700000000123\n1700000000223", "line 1: .* specify its unit"),
    ],
)
def test_open_source_identifies_time_column_or_raises(tmp_path, text, expected_error):
    write_files(
        tmp_path,
        {"a.png": make_constant_image(0), "b.png": make_constant_image(1), "times.txt": text},
    )
    if expected_error:
        with pytest.raises(InputError, match=expected_error):
            open_source(tmp_path)
    else:
        assert read_stamps_ns(open_source(tmp_path)) == [1_500_000_000, 2_500_000_000]


@pytest.mark.parametrize(
    ("images", "depths", "expected"),
    [
        (["0", "1", "2"], ["0", "2"], [1, None, 2]),
        (["rgb9", "rgb10"], ["depth9", "depth10"], [1, 2]),
        (["1.0", "2.0", "3.0"], ["1.004", "3.0"], [1, None, 2]),
        (["a", "b"], ["c"], [None, None]),
    ],
)
def test_open_source_associates_depth_by_name_stamp_or_index(tmp_path, images, depths, expected):
    files = {f"color/{name}.jpg": make_constant_image(0) for name in images}
    files |= {
        f"depth/{name}.png": np.uint16(make_constant_image(index))
        for index, name in enumerate(depths, 1)
    }
    frames = open_source(write_files(tmp_path, files)).read_frames()
    assert [None if frame.depth is None else frame.depth[0, 0] for frame in frames] == expected


@pytest.mark.parametrize(
    "invalid_depth", [make_constant_image(1), np.ones((9, 9), np.uint16), "not an image"]
)
def test_read_frames_invalid_depth_warns_and_keeps_image(tmp_path, caplog, invalid_depth):
    (frame,) = open_source(
        write_files(tmp_path, {"0.png": make_constant_image(0), "depth/0.png": invalid_depth})
    ).read_frames()
    assert frame.depth is None and "ignoring depth" in caplog.text


def test_open_source_finds_camera_info_unless_ambiguous(tmp_path, caplog):
    write_files(tmp_path, {"0.png": make_constant_image(0), "notes.yaml": "a: ["})
    write_camera_info(tmp_path / "ost.yaml", CAMERA)
    assert next(open_source(tmp_path).read_frames()).camera == CAMERA
    write_camera_info(tmp_path / "right.yml", CAMERA)
    assert next(open_source(tmp_path).read_frames()).camera is None
    assert "ost.yaml and right.yml" in caplog.text
