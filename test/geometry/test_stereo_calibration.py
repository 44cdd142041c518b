from dataclasses import replace

import numpy as np
import pytest

from siamese_ros.errors import InputError
from siamese_ros.geometry.stereo_calibration import RigCalibration, project_points, unproject_pixels
from siamese_ros.io.calibration.camera_info import read_camera_info
from siamese_ros.simulation.rigs import HETEROGENEOUS_CAMERA, Rig
from test.stereo import make_stereo_infos, save_as_yaml

RIG = Rig(baseline_m=0.1, heterogeneous=True).calibration


@pytest.mark.parametrize("translation", [(-0.1, 0.004, 0.01), (0.07, 0, 0), (0.002, -0.1, 0)])
def test_from_infos_reads_extrinsics_from_r_and_p(translation, tmp_path):
    infos = make_stereo_infos(replace(RIG, translation=translation))
    reloaded = [read_camera_info(save_as_yaml(info, tmp_path / "info.yaml")) for info in infos]
    for actual in (RigCalibration.from_infos(*infos), RigCalibration.from_infos(*reloaded)):
        assert (actual.near, actual.far) == (RIG.near, RIG.far)
        np.testing.assert_allclose(actual.rotation, RIG.rotation, atol=1e-6)
        np.testing.assert_allclose(actual.translation, translation, atol=1e-6)


def test_from_infos_with_swapped_rectified_cameras():
    left, right = make_stereo_infos(RIG)
    swapped = RigCalibration.from_infos(right, left, rectified=(True, True))
    np.testing.assert_allclose([swapped.rotation, swapped.baseline], [(0, 0, 0), (-1, 0, 0)])
    assert RigCalibration.from_infos(left, left).baseline is None


@pytest.mark.parametrize("model", ["plumb_bob", "equidistant"])
def test_project_points_inverts_unproject_pixels(model):
    camera = replace(HETEROGENEOUS_CAMERA, distortion_model=model)
    pixels = np.array([[3.0, 5], [600, 400]])
    points = 2 * unproject_pixels(camera, pixels)
    np.testing.assert_allclose(project_points(camera, points), pixels, atol=0.01)


@pytest.mark.parametrize("text", ["", "a: [", "image_width: 4", "- 1", "\0", "camera_matrix: 1"])
def test_read_camera_info_names_invalid_file(text, tmp_path):
    (path := tmp_path / "left.yaml").write_text(text)
    with pytest.raises(InputError, match=r"left\.yaml.*camera_calibration"):
        read_camera_info(path)
