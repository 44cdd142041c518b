import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from siamese_ros.errors import InputError
from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.rotations import quaternion_from_matrix
from siamese_ros.simulation.sequences import CAMERA
from test import bags

RAYS = np.column_stack([np.random.default_rng(0).uniform(-0.6, 0.6, (50, 2)), np.ones(50)])


@given(
    st.floats(-0.25, 0.2),
    st.floats(0, 0.05),
    st.sampled_from(["plumb_bob", "equidistant"]),
    st.integers(1, 4),
)
def test_normalise_pixels_inverts_projection_at_any_size(k1, k2, model, factor):
    camera = Camera(640, 480, 400, 410, 315, 245, (k1, k2, 0.001, -0.002), model)
    project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    pixels = project(
        RAYS[None], np.zeros(3), np.zeros(3), camera.matrix, np.array(camera.distortion)
    )[0]
    scaled = camera.scale_intrinsics(640 * factor, 480 * factor)
    np.testing.assert_allclose(
        scaled.normalise_pixels((pixels.reshape(-1, 2) + 0.5) * factor - 0.5),
        RAYS[:, :2],
        atol=1e-4,
    )


def test_from_info_with_roi_binning_and_rectification():
    info = bags.make_camera_info(CAMERA, 0)
    info.d, info.p[0] = np.array([-0.2, 0, 0, 0, 0]), 280
    assert Camera.from_info(info).distortion[0] == -0.2
    rectified = Camera.from_info(info, rectified=True)
    assert (rectified.fx, rectified.distortion) == (280, ())
    info.roi.x_offset, info.roi.width, info.roi.height = 40, 400, 200
    info.binning_x = info.binning_y = 2
    camera = Camera.from_info(info)
    assert (camera.width, camera.height, camera.fx, camera.cx) == (200, 100, 150, 99.5)


@pytest.mark.parametrize(
    ("name", "coefficients", "model", "count"),
    [
        ("equidistant", [0.1, 0, 0, 0, 0], "equidistant", 4),
        ("Kannala Brandt4", [0.1, 0, 0, 0, 0], "equidistant", 4),
        ("fisheye", [], "equidistant", 4),
        ("Inverse Brown Conrady", [0.1, 0, 0, 0, 0], "plumb_bob", 5),
        ("plumb_bob", [0.1] * 8 + [0] * 6, "rational_polynomial", 14),
        ("radtan", [0.1, 0.1], "plumb_bob", 4),
        ("None", [0] * 5, "plumb_bob", 0),
    ],
)
def test_from_info_parses_model_aliases_and_padded_coefficients(name, coefficients, model, count):
    info = bags.make_camera_info(CAMERA, 0)
    info.distortion_model, info.d = name, np.array(coefficients, float)
    camera = Camera.from_info(info)
    expected = (*coefficients, 0, 0, 0, 0)[:count]
    assert (camera.distortion_model, camera.distortion) == (model, expected)


@pytest.mark.parametrize("factor", [0.25, 0.5, 2 / 3, 0.75, 1.25, 1.5, 2, 6])
def test_from_info_rejects_other_resolution_but_accepts_offset_on_one_axis(factor):
    info = bags.make_camera_info(CAMERA, 0)
    info.k[:3] *= factor
    assert Camera.from_info(info).cx == CAMERA.cx * factor
    info.k[3:6] *= factor
    with pytest.raises(InputError, match=r"implies an image size of about .*, not 480x270"):
        Camera.from_info(info)


@pytest.mark.parametrize(
    "fields", [{"fx": 0}, {"cx": np.nan}, {"width": 0}, {"distortion": (1, 2)}]
)
def test_camera_rejects_invalid_fields(fields):
    with pytest.raises(InputError):
        Camera(**(vars(CAMERA) | fields))


@given(st.tuples(*[st.floats(-1.8, 1.8)] * 3))
def test_quaternion_from_matrix_round_trip(vector):
    rotation = cv2.Rodrigues(np.array(vector))[0]
    np.testing.assert_allclose(
        Rotation.from_quat(quaternion_from_matrix(rotation)).as_matrix(), rotation, atol=1e-4
    )
