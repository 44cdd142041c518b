"""Tests of stereo input to the matcher, and the rendered rigs that other tests share."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest

from siamese_ros.arrays import convert_to_grey
from siamese_ros.errors import InputError
from siamese_ros.geometry.rectification import RightImage
from siamese_ros.geometry.stereo_calibration import RigCalibration
from siamese_ros.matching import Camera, Matcher
from siamese_ros.matching.query_image import add_right_image, prepare_image
from siamese_ros.matching.stereo_matching import SIDE_BY_SIDE_WARNING
from siamese_ros.simulation.rigs import _render_with_distortion
from siamese_ros.simulation.sequences import CAMERA, make_block_sequence, make_yaw_transform

BASELINE_M = 0.5
MAP_INDICES, REVISIT_INDICES = range(14), range(185, 197)
RADIAL = replace(CAMERA, distortion=(-0.1, 0.02, 0, 0, 0))
FISHEYE = replace(CAMERA, distortion=(0.05, 0, 0, 0), distortion_model="equidistant")
get_sequence = cache(make_block_sequence)


def make_rig(camera=CAMERA, toe_in_deg=0):
    """Return a calibration and `left_from_right`, with each camera rotated by `toe_in_deg`."""
    offset, toe_in = np.eye(4), make_yaw_transform(-toe_in_deg)
    offset[0, 3] = BASELINE_M
    left_from_right = toe_in @ offset @ toe_in
    right_from_left = np.linalg.inv(left_from_right)
    right = replace(camera, fx=306, fy=306, cx=245, cy=130) if toe_in_deg else camera
    rotation = cv2.Rodrigues(right_from_left[:3, :3])[0]
    return RigCalibration(camera, right, rotation, right_from_left[:3, 3]), left_from_right


@cache
def render_pair(index, camera=CAMERA, toe_in_deg=0):
    """Return the left image, the right image and the left depth of the block's frame `index`."""
    (rig, left_from_right), sequence = make_rig(camera, toe_in_deg), get_sequence()
    pose = sequence.poses[index]
    left, depth_m = _render_with_distortion(sequence.panels, rig.near, pose)
    right, _ = _render_with_distortion(sequence.panels, rig.far, pose @ left_from_right)
    return convert_to_grey(left), convert_to_grey(right), depth_m


@pytest.mark.parametrize(
    ("camera", "toe_in_deg", "scale"),
    [(CAMERA, 0, 1), (CAMERA, 4, 1), (RADIAL, 4, 1), (RADIAL, 4, 2), (FISHEYE, 4, 1)],
)
def test_measure_depths_matches_rendered_depth(camera, toe_in_deg, scale):
    left, right, depth_m = render_pair(5, camera, toe_in_deg)
    corners = cv2.goodFeaturesToTrack(left, 300, 0.01, 6)[:, 0]
    expected_m = depth_m[tuple(corners.astype(int).T[::-1])]
    left, right = (cv2.resize(image, None, fx=scale, fy=scale) for image in (left, right))
    right = RightImage(right, make_rig(camera, toe_in_deg)[0])
    query = add_right_image(prepare_image(left, camera), left.shape[::-1], right, None)
    assert np.array_equal(query.grey, prepare_image(left).grey)
    depths_m = query.measure_depths((corners + 0.5) * query.camera.width / camera.width - 0.5)
    assert (depths_m > 0).mean() > 0.5
    assert np.nanmedian(np.abs(depths_m / expected_m - 1)[depths_m > 0]) < 0.025
    assert query.measure_depths(corners[:0]).shape == (0,)
    with Matcher() as matcher:
        assert not matcher.process(left, 0, camera, right_image=right).problems


def test_process_rejects_invalid_pairs_without_changing_state():
    left, right, _ = render_pair(5)
    valid = {"image": left, "camera": CAMERA, "right_image": right, "baseline_m": BASELINE_M}
    with Matcher() as matcher:
        for changes, expected_error in (
            ({"right_image": right[:200]}, "480x200; expected the left image's size, 480x270"),
            ({"baseline_m": None}, "baseline_m is None"),
            ({"baseline_m": 110}, "baseline_m is 110"),
            ({"camera": None}, "camera is None"),
            ({"camera": RADIAL}, "has the distortion"),
            ({"image": right, "right_image": left}, "swapped"),
            ({"right_image": left}, "identical"),
            ({"right_image": np.roll(right, 5, axis=0)}, "not rectified"),
        ):
            with pytest.raises(InputError, match=expected_error):
                matcher.process(stamp_ns=0, **valid | changes)
        assert matcher.process(stamp_ns=0, **valid).frame == 0


def test_process_warns_of_side_by_side_image_only():
    side_by_side = np.hstack(render_pair(5)[:2])
    wide, _, _ = render_pair(5, Camera(960, 270, 500, 500, 479.5, 134.5))
    for image, is_expected in ((side_by_side, True), (wide, False)):
        with Matcher() as matcher:
            assert (SIDE_BY_SIDE_WARNING in matcher.process(image, 0).problems) == is_expected
