import cv2
import numpy as np
import pytest

from siamese_ros.arrays import convert_to_grey
from siamese_ros.errors import InputError
from siamese_ros.evaluation.fusion_metrics import compute_chroma_retention, compute_psnr
from siamese_ros.evaluation.fusion_sets import load_focus_scenes
from siamese_ros.fusion import Fuser
from siamese_ros.simulation.defocus import apply_disk_blur
from siamese_ros.simulation.degradations import (
    PHOTOMETRIC_DEGRADATIONS,
    add_gaussian_noise,
    make_defocused_pair,
    misalign_image,
)
from siamese_ros.simulation.rigs import Rig


def compute_gain_db(fused, rig):
    """Return the PSNR of `fused` minus that of `rig.near`, in dB."""
    return compute_psnr(fused.image, rig.sharp) - compute_psnr(rig.near, rig.sharp)


def test_fuse_aligned_pair_is_not_resampled(registered_pair):
    fused = Fuser().fuse(registered_pair.near, registered_pair.far)
    far_mask = fused.decision < 0.001
    assert compute_gain_db(fused, registered_pair) > 5
    assert far_mask.mean() > 0.2
    np.testing.assert_array_equal(fused.image[far_mask], registered_pair.far[far_mask])


def test_fuse_registered_pair_is_symmetric(registered_pair):
    forward, swapped = (
        Fuser(align=False).fuse(*pair)
        for pair in (
            (registered_pair.near, registered_pair.far),
            (registered_pair.far, registered_pair.near),
        )
    )
    assert (
        abs(compute_gain_db(forward, registered_pair) - compute_gain_db(swapped, registered_pair))
        < 0.5
    )
    assert np.abs(forward.decision + swapped.decision - 1).mean() < 0.05


@pytest.mark.parametrize(
    "transform",
    [
        lambda far: misalign_image(far, 1.03, 1, (12, -7), 0.8),
        lambda far: misalign_image(far, 1.1, 10, (60, 20), 1),
        lambda far: cv2.resize(far, (1280, 800), interpolation=cv2.INTER_CUBIC),
        lambda far: cv2.resize(far, (512, 320), interpolation=cv2.INTER_AREA),
        lambda far: cv2.rotate(far, cv2.ROTATE_180),
        lambda far: far[20:380, 80:560],
        lambda far: far.astype(np.uint16) * 16,
        lambda far: (far * np.linspace(0.6, 1, 640)[:, None]).astype(np.uint8),
        lambda far: far / np.float32(255),
    ],
)
def test_fuse_transformed_far_image_improves_psnr(registered_pair, transform):
    fused = Fuser().fuse(registered_pair.near, transform(registered_pair.far))
    assert (fused.image.shape, fused.image.dtype) == (registered_pair.near.shape, np.uint8)
    assert compute_gain_db(fused, registered_pair) > 1.5


@pytest.mark.parametrize(("baseline_m", "lag_m"), [(0.05, 0), (0.05, 0.04), (0, 0.04), (0, 0.2)])
@pytest.mark.parametrize("seed", [20, 21])
def test_fuse_parallax_and_motion_improve_psnr(seed, baseline_m, lag_m):
    frame = Rig(seed, baseline_m).render_frame(lag_m=lag_m)
    fused = Fuser().fuse(frame.near, frame.far)
    # Positive control: a fuser that returned `near` would have a weight of 1 and a gain of 0 dB.
    assert fused.aligned
    assert (fused.decision < 0.5).mean() > 0.4
    assert compute_gain_db(fused, frame) > 3


@pytest.mark.parametrize(("seed", "baseline_m"), [(20, 0.09), (21, 0.12)])
def test_fuse_wide_baseline_with_and_without_calibration(seed, baseline_m):
    wide_rig = Rig(seed, baseline_m, heterogeneous=True)
    frame = wide_rig.render_frame()
    for calibration in (None, wide_rig.calibration):
        assert compute_gain_db(Fuser().fuse(frame.near, frame.far, calibration), frame) > 2


@pytest.mark.parametrize("name", PHOTOMETRIC_DEGRADATIONS)
def test_fuse_different_camera_response(registered_pair, name):
    assert (
        compute_gain_db(
            Fuser().fuse(registered_pair.near, PHOTOMETRIC_DEGRADATIONS[name](registered_pair.far)),
            registered_pair,
        )
        > 2.5
    )


@pytest.mark.parametrize(("black", "white"), [(0, 150), (50, 255)])
def test_fuse_clipped_far_image_preserves_brightness(registered_pair, black, white):
    far = np.uint8(np.interp(registered_pair.far, (black, white), (0, 255)))
    fused = Fuser().fuse(registered_pair.near, far)
    clipped_mask = (
        abs(registered_pair.far - np.clip(registered_pair.far * 1.0, black, white)) > 15
    ) & (fused.weight_map < 5)[..., None]
    assert clipped_mask.mean() > 0.01
    assert abs(fused.image[clipped_mask].mean() - registered_pair.sharp[clipped_mask].mean()) < 8


def test_fuse_exposure_change_is_compensated_immediately(registered_pair):
    fuser = Fuser()
    for gain in (1, 1, 0.8, 0.8, 1.1):
        assert (
            compute_gain_db(
                fuser.fuse(
                    registered_pair.near, cv2.convertScaleAbs(registered_pair.far, alpha=gain)
                ),
                registered_pair,
            )
            > 5
        )


def test_fuse_black_level_offset_preserves_colour(registered_pair):
    region = np.s_[150:250, 250:390]
    near, far = (np.full_like(registered_pair.sharp, black) for black in ((9, 5, 9), (6, 8, 6)))
    near[:, :200] = far[:, :200] = registered_pair.sharp[:, :200]
    near[region], far[region] = (
        apply_disk_blur(registered_pair.sharp, 3)[region],
        registered_pair.sharp[region],
    )
    fused = Fuser().fuse(near, far)
    assert fused.decision[region].mean() < 0.5
    np.testing.assert_allclose(
        fused.image[region].mean((0, 1)), far[region].mean((0, 1)), rtol=0.03
    )


@pytest.mark.parametrize(("gamma", "white"), [(0.6, np.uint16(65535)), (1.8, np.float32(1))])
def test_fuse_high_bit_depth_with_different_gamma(registered_pair, gamma, white):
    near, far = (
        (white * x).astype(white.dtype)
        for x in (registered_pair.near / 255, (registered_pair.far / 255) ** gamma)
    )
    fused = cv2.convertScaleAbs(Fuser().fuse(near, far).image, alpha=255 / white)
    assert (
        compute_psnr(fused, registered_pair.sharp)
        > compute_psnr(registered_pair.near, registered_pair.sharp) + 4
    )


def test_fuse_strong_defocus_is_not_treated_as_motion(registered_pair):
    assert (
        compute_psnr(
            Fuser().fuse(*make_defocused_pair(registered_pair.sharp)).image, registered_pair.sharp
        )
        > 33
    )


@pytest.mark.parametrize("radius_px", [2, 8])
def test_fuse_blurred_noisy_far_image_is_ignored(registered_pair, radius_px):
    rng = np.random.default_rng(0)
    near, far = (
        add_gaussian_noise(registered_pair.sharp, rng, 1),
        add_gaussian_noise(apply_disk_blur(registered_pair.sharp, radius_px), rng),
    )
    assert (
        compute_psnr(Fuser().fuse(near, far).image, registered_pair.sharp)
        > compute_psnr(near, registered_pair.sharp) - 0.5
    )


@pytest.mark.parametrize("align", [True, False])
@pytest.mark.parametrize("channels", [1, 3])
def test_fuse_grey_far_image_preserves_near_colour(registered_pair, channels, align):
    fused = Fuser(align=align).fuse(
        registered_pair.near, np.dstack([convert_to_grey(registered_pair.far)] * channels)
    )
    assert compute_chroma_retention(fused.image, registered_pair.near) > 0.97
    assert compute_gain_db(fused, registered_pair) > 3


@pytest.mark.parametrize("white", [0.02, 1, 4000])
def test_fuse_float_images_are_not_clipped(registered_pair, white):
    near, far = (
        x * np.float32(white / 255)
        for x in (registered_pair.near, misalign_image(registered_pair.far, 1.01, 0, (3, 1), 1))
    )
    near[:12, :12] = far[:12, :12] = 50 * white  # a light source
    fused = Fuser().fuse(near, far).image
    assert fused.dtype == np.float32
    assert fused[5, 5, 0] == pytest.approx(50 * white, rel=0.05)
    assert (
        compute_psnr(cv2.convertScaleAbs(fused, alpha=255 / white), registered_pair.sharp)
        > compute_psnr(registered_pair.near, registered_pair.sharp) + 4
    )


def test_fuse_unrelated_or_blank_far_image_returns_near(registered_pair, synthetic_frames):
    for far in (synthetic_frames[0].image, np.zeros_like(registered_pair.far)):
        fused = Fuser().fuse(registered_pair.near, far)
        assert not fused.aligned
        np.testing.assert_array_equal(fused.image, registered_pair.near)


def test_fuse_mirrored_far_image_with_repetitive_texture_preserves_psnr(registered_pair):
    assert (
        compute_gain_db(
            Fuser().fuse(registered_pair.near, cv2.flip(registered_pair.far, 0)), registered_pair
        )
        > -0.1
    )


def test_fuse_above_max_graph_pixels_matches_full_resolution(registered_pair):
    near, far = (
        cv2.resize(x, (1280, 800), interpolation=cv2.INTER_CUBIC)
        for x in (registered_pair.near, registered_pair.far)
    )
    full_resolution = Fuser(align=False)
    full_resolution._network.max_graph_pixels = near.size  # as on a GPU
    assert (
        cv2.PSNR(Fuser(align=False).fuse(near, far).image, full_resolution.fuse(near, far).image)
        > 55
    )


def test_fuse_extrinsics_change_is_realigned(registered_pair):
    fuser, shifted_far = Fuser(), misalign_image(registered_pair.far, 1, 0, (9, 4), 1)
    fuser.fuse(registered_pair.near, registered_pair.far)
    gains = [
        compute_gain_db(fuser.fuse(registered_pair.near, shifted_far), registered_pair)
        for _ in range(3)
    ]
    assert min(gains) > -0.1
    assert gains[-1] > 4


@pytest.mark.parametrize("gain", [257, 16])
@pytest.mark.parametrize("channel_slice", [np.s_[...], np.s_[..., 1], np.s_[..., 1:2]])
def test_fuse_uint16_and_grey_preserve_format(registered_pair, gain, channel_slice):
    near, far = (
        image[channel_slice].astype(np.uint16) * gain
        for image in (registered_pair.near, registered_pair.far)
    )
    fused = Fuser().fuse(near, far).image
    assert (fused.shape, fused.dtype) == (near.shape, np.uint16)
    assert (
        np.abs(fused / gain - registered_pair.sharp[channel_slice]).mean()
        < 0.6 * np.abs(near / gain - registered_pair.sharp[channel_slice]).mean()
    )
    np.testing.assert_array_equal(Fuser().fuse(near + 1, near + 1).image, near + 1)


@pytest.mark.parametrize("align", [True, False])
@pytest.mark.parametrize(
    "size", [(1, 1), (3, 2), (33, 17), (700, 9), (9, 700), (97, 131), (2600, 1500)]
)
def test_fuse_arbitrary_size(registered_pair, size, align):
    near, far = (cv2.resize(image, size) for image in (registered_pair.near, registered_pair.far))
    fused = Fuser(align=align).fuse(near, far)
    assert fused.image.shape == near.shape
    assert fused.decision.shape == size[::-1]
    assert 0 <= fused.decision.min() <= fused.decision.max() <= 1


def test_fuse_static_noisy_scene_does_not_flicker():
    rig, fuser = Rig(0, baseline_m=0), Fuser()
    clean, rng = rig.render_frame(noise=0), np.random.default_rng(0)
    pairs = [
        [
            np.clip(x + rng.normal(0, 5, x.shape), 0, 255).astype(np.uint8)
            for x in (clean.near, clean.far)
        ]
        for _ in range(8)
    ]
    decisions = np.array([fuser.fuse(*pair).decision for pair in pairs])
    changes = np.abs(np.diff(decisions[3:], axis=0))
    assert changes.mean() < 0.01
    assert (changes > 0.5).mean() < 0.002


def test_fuse_scene_change_resets_temporal_smoothing(registered_pair):
    next_scene, fuser = Rig(1, baseline_m=0).render_frame(), Fuser(align=False)
    fuser.fuse(registered_pair.near, registered_pair.far)
    np.testing.assert_array_equal(
        fuser.fuse(next_scene.near, next_scene.far).image,
        Fuser(align=False).fuse(next_scene.near, next_scene.far).image,
    )


def test_fuse_stack_selects_sharpest_image_per_region(registered_pair):
    stack = [apply_disk_blur(registered_pair.sharp, 3) for _ in range(3)]
    for index, image in enumerate(stack):
        region = np.s_[:, 214 * index : 214 * (index + 1)]
        image[region] = registered_pair.sharp[region]
    fused = Fuser().fuse_stack(stack)
    assert (
        compute_psnr(fused.image, registered_pair.sharp)
        > compute_psnr(stack[1], registered_pair.sharp) + 10
    )
    np.testing.assert_allclose(
        [np.median(region) for region in np.array_split(fused.decision, 3, 1)],
        [1, 0.5, 0],
        atol=0.05,
    )


def test_fuse_invalid_input_raises(registered_pair):
    nan_image = np.full((8, 8), np.nan, np.float32)
    for first, second in (
        (None, registered_pair.far),
        (registered_pair.near, registered_pair.far / 255),
        (registered_pair.near, nan_image),
    ):
        with pytest.raises(InputError):
            Fuser().fuse(first, second)
    with pytest.raises(InputError, match="alignment"):
        Fuser(align=False).fuse(registered_pair.near, registered_pair.far[:200])


def test_fuse_nyu_synth_meets_psnr_targets(data_directory):
    scenes = load_focus_scenes("nyu-synth", ("A", "B", "GT"))
    assert (
        np.mean(
            [compute_psnr(Fuser().fuse(a, b).image, ground_truth) for a, b, ground_truth in scenes]
        )
        >= 50.1
    )
    misaligned_scenes = [
        (a, misalign_image(b, 1.03, 1, (12, -7), 0.8), ground_truth)
        for a, b, ground_truth in scenes
    ]
    assert (
        np.mean(
            [
                compute_psnr(Fuser().fuse(a, b).image, ground_truth)
                for a, b, ground_truth in misaligned_scenes
            ]
        )
        >= 44.3
    )
    defocus_psnrs = [
        compute_psnr(Fuser().fuse(*make_defocused_pair(ground_truth)).image, ground_truth)
        for *_, ground_truth in scenes
    ]
    assert np.mean(defocus_psnrs) >= 42 and min(defocus_psnrs) >= 36


def test_fuse_real_objects_in_far_focus_are_fully_selected(data_directory):
    balls, books, flies = (
        Fuser().fuse(*pair).decision for pair in load_focus_scenes("strong-defocus")
    )
    for decision in (balls[120:480, 150:500], books[:220, :300], flies[30:230, 830:1000]):
        assert (decision > 0.5).mean() < 0.01


def test_fuse_real_veiling_blur_leaves_no_seam_at_far_border(data_directory):
    near, far = load_focus_scenes("strong-defocus")[2]
    difference = convert_to_grey(Fuser().fuse(near, far).image).astype(float) - convert_to_grey(
        near
    )
    border_profile = difference[:60, 770:795].mean(axis=1)  # next to an insect's wing
    assert np.abs(border_profile[8:] - border_profile[:-8]).max() < 5
