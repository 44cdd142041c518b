from dataclasses import replace

import cv2
import numpy as np
import pytest

from siamese_ros.errors import InputError
from siamese_ros.evaluation.fusion_sets import load_focus_scenes
from siamese_ros.fusion.alignment_score import AlignmentScore
from siamese_ros.fusion.image_pair import ImagePair
from siamese_ros.fusion.layout import Layout
from siamese_ros.fusion.registered import Registration
from siamese_ros.fusion.warp_estimation import update_warp
from siamese_ros.geometry.stereo_calibration import RigCalibration
from siamese_ros.simulation.defocus import apply_disk_blur
from siamese_ros.simulation.degradations import (
    add_gaussian_noise,
    make_defocused_pair,
    misalign_image,
)
from siamese_ros.simulation.rigs import CAMERA, Rig

LAYOUT = Layout.from_size(640, 400)
INTERIOR_CELLS = np.s_[9:92, 9:152]


def make_pair(near, far):
    return ImagePair(near, far, Layout.from_size(*near.shape[1::-1]), white_level=255)


def compute_error_px(warp_field, scale, degrees, shift, layout=LAYOUT):
    centre = (layout.width - 1) / 2, (layout.height - 1) / 2
    expected = cv2.getRotationMatrix2D(centre, degrees, scale)
    expected[:, 2] += shift
    return np.linalg.norm(warp_field - cv2.transform(layout.centres, expected), axis=2)


def test_update_warp_strong_defocus_is_unbiased(registered_pair):
    score, _ = update_warp(make_pair(*make_defocused_pair(registered_pair.sharp)), None)
    assert compute_error_px(score.warp_field, 1.04, 0.5, (9, -4))[INTERIOR_CELLS].max() < 0.3


def test_update_warp_defocused_highlights_add_no_disparity(registered_pair):
    near = np.uint8(
        255 * apply_disk_blur((registered_pair.sharp / np.float32(255)) ** 3, 10).clip(0) ** (1 / 3)
    )
    calibration = RigCalibration(CAMERA, CAMERA, translation=(-1, 0, 0))
    score, state = update_warp(make_pair(near, registered_pair.sharp), calibration)
    assert (np.abs(score.warp_field - state.warp_field).max(axis=2) > 0.5).mean() < 0.002


def test_update_warp_real_strong_defocus_is_smooth(data_directory):
    for near, far in load_focus_scenes("strong-defocus"):
        score, _ = update_warp(make_pair(near, far), None)
        assert max(np.abs(np.diff(score.warp_field, 2, axis)).max() for axis in (0, 1)) < 0.05


def test_update_warp_parallax_displaces_only_foreground_along_baseline():
    frame = Rig(3).render_frame()
    score, state = update_warp(make_pair(frame.near, frame.far), None)
    flow = (score.warp_field - LAYOUT.centres)[INTERIOR_CELLS]
    plane_flow = (state.warp_field - LAYOUT.centres)[INTERIOR_CELLS]
    assert np.abs(flow[..., 1]).max() < 0.02 * np.abs(flow[..., 0]).max()
    assert np.abs(plane_flow[..., 0] + 5.2).max() < 0.6  # a wall at about 5 m
    assert (flow[..., 0] < -15).mean() > 0.1
    assert (np.abs(flow - plane_flow).max(axis=2) < 0.01).mean() > 0.5


@pytest.mark.parametrize("rotation", [cv2.ROTATE_90_CLOCKWISE, cv2.ROTATE_180])
def test_update_warp_vertical_or_reversed_baseline_finds_disparity(rotation):
    frame = Rig(3).render_frame()
    near, far = (cv2.rotate(image, rotation) for image in (frame.near, frame.far))
    score, state = update_warp(make_pair(near, far), None)
    assert (np.linalg.norm(score.warp_field - state.warp_field, axis=2) > 10).mean() > 0.1


def test_update_warp_reuses_disparity_until_scene_moves():
    rig = Rig(3)
    static, moved = (
        make_pair(frame.near, frame.far) for frame in (rig.render_frame(), rig.render_frame(9))
    )
    first, state = update_warp(static, None)
    second, state = update_warp(static, None, state)
    assert second.warp_field is first.warp_field
    third, _ = update_warp(moved, None, state)
    stale = AlignmentScore.from_warp(moved, first.warp_field)
    assert third.inlier_ratio > stale.inlier_ratio + 0.02


@pytest.mark.parametrize("scale", [0.9, 1, 1.15])
def test_compute_margin_px_excludes_overlapping_cells(registered_pair, scale):
    warp_field = LAYOUT.centres * np.float32(scale)
    warp_field[:, 81:, 0] -= 40 * scale  # a foreground surface that overlaps the previous 10 cells
    registration = Registration.from_aligned_pair(
        make_pair(registered_pair.near, registered_pair.far)
    )
    margin = replace(registration, warp_field=warp_field).compute_margin_px()[10:80]
    assert (margin[:, 72:88] <= 0).all()
    assert (margin[:, 10:66] > 0).all() and (margin[:, 94:130] > 0).all()


def test_update_warp_converges_over_views(registered_pair):
    rng, layout = np.random.default_rng(0), Layout.from_size(200, 120)
    state, errors = None, []
    for index in range(61):
        crop = np.s_[4 * index :, 7 * index :]
        near, far = (
            image[crop][:120, :200] for image in (registered_pair.near, registered_pair.far)
        )
        jitter = 0.15 if index // 10 % 2 else -0.15  # simulates the noise of a single fit
        far = misalign_image(far, 1, 0, (4 + jitter, 2), 1)
        _, state = update_warp(
            make_pair(add_gaussian_noise(near, rng), add_gaussian_noise(far, rng)), None, state
        )
        errors.append(compute_error_px(state.warp_field, 1, 0, (4, 2), layout)[4:28, 4:48].mean())
    assert errors[-1] < 0.6 * errors[0]


def test_update_warp_dark_or_occluded_view_preserves_field(registered_pair, synthetic_frames):
    far = misalign_image(registered_pair.far, 1.03, 1, (12, -7), 1)
    initial, state = update_warp(make_pair(registered_pair.near, far), None)
    for unrelated in (np.zeros_like(far), cv2.resize(synthetic_frames[0].image, (640, 400))):
        score, state = update_warp(make_pair(registered_pair.near, unrelated), None, state)
        assert score is None
        score, state = update_warp(make_pair(registered_pair.near, far), None, state)
        assert score.warp_field is initial.warp_field


def test_update_warp_anamorphic_rig_requires_calibration(anamorphic_pair):
    frame, calibration = anamorphic_pair
    pair = make_pair(frame.near, frame.far)
    score, state = update_warp(pair, None)
    assert score is None
    score, state = update_warp(pair, calibration, state)
    assert score is not None
    with pytest.raises(InputError, match="calibration is for 640x400"):
        update_warp(pair, replace(calibration, far=calibration.near), state)
