import itertools
from dataclasses import replace

import cv2
import numpy as np
import pytest

from siamese_ros.matching import Matcher, TranslationDirection, YawDirection
from siamese_ros.simulation import conditions
from siamese_ros.simulation.sequences import CAMERA, make_block_sequence, make_corridor_sequence
from test.matching.runs import process_pair


def estimate_motions(images, rate_hz, camera=CAMERA, sigma=2):
    """Return the motion of `images[1:]`, after adding Gaussian noise of `sigma` grey levels."""
    rng = np.random.default_rng(0)
    with Matcher() as matcher:
        greys = (image[..., 1] + rng.normal(0, sigma, image.shape[:2]) for image in images)
        return [
            matcher.process(
                grey.clip(0, 255).astype(np.uint8), round(index * 1e9 / rate_hz), camera
            ).motion
            for index, grey in enumerate(greys)
        ][1:]


def get_translation_directions(motions):
    return [motion.travel for motion in motions]


def render_constant_motion(count, forward_m=0.0, yaw_right_deg=0.0, start_index=5):
    """Render `count` images, with `forward_m` and `yaw_right_deg` between consecutive ones."""
    sequence, step = make_block_sequence(), np.eye(4)
    step[:3, :3] = cv2.Rodrigues(np.array([0, np.radians(yaw_right_deg), 0]))[0]
    step[2, 3] = forward_m
    poses = itertools.accumulate([sequence.poses[start_index], *[step] * (count - 1)], np.matmul)
    return [rendered.image for rendered in replace(sequence, poses=np.array(list(poses)))]


def test_motion_is_unknown_for_blurred_or_unrelated_frame(synthetic_frames):
    for image in (
        cv2.blur(synthetic_frames[11].image, (25, 25)),
        cv2.GaussianBlur(synthetic_frames[11].image, (0, 0), 5),
        synthetic_frames[100].image,
        make_corridor_sequence().render_frame(0).image,
    ):
        motion = process_pair(synthetic_frames[10].image, image).motion
        assert (motion.travel, motion.turn) == (TranslationDirection.UNKNOWN, YawDirection.UNKNOWN)
        assert motion.previous_from_current is None


@pytest.mark.parametrize(
    ("first", "second", "travel", "turn"),
    [
        (10, 11, TranslationDirection.FORWARD, YawDirection.NONE),
        (11, 10, TranslationDirection.BACKWARD, YawDirection.NONE),
        (40, 41, TranslationDirection.FORWARD, YawDirection.RIGHT),
        (41, 40, TranslationDirection.BACKWARD, YawDirection.LEFT),
    ],
)
@pytest.mark.parametrize("camera", [CAMERA, None])
def test_motion_reports_translation_and_yaw_direction(
    synthetic_frames, first, second, travel, turn, camera
):
    motion = process_pair(
        synthetic_frames[first].image, synthetic_frames[second].image, camera
    ).motion
    assert (motion.travel, motion.turn) == (travel, turn)
    assert np.sign(round(motion.expansion, 3)) == np.sign(second - first)
    if camera:
        expected = (
            synthetic_frames[first].world_from_camera[:3, :3].T
            @ synthetic_frames[second].world_from_camera[:3, :3]
        )
        np.testing.assert_allclose(motion.previous_from_current, expected, atol=0.003)
    else:
        assert motion.previous_from_current is None
    if turn is YawDirection.LEFT:
        assert motion.shift_px[0] > 10


@pytest.mark.parametrize(
    ("axis", "expected_deg"),
    [((0, -1, 0), (2, 0, 0)), ((-1, 0, 0), (0, 2, 0)), ((0, 0, 1), (0, 0, 2))],
)
def test_yaw_pitch_roll_deg_follows_rep_103(synthetic_frames, axis, expected_deg):
    """Check that yaw left, pitch down and roll right are positive, with no translation."""
    rotation = cv2.Rodrigues(np.radians(2) * np.array(axis, float))[0]
    warp = CAMERA.matrix @ rotation.T @ np.linalg.inv(CAMERA.matrix)
    motion = process_pair(
        synthetic_frames[5].image, cv2.warpPerspective(synthetic_frames[5].image, warp, (480, 270))
    ).motion
    np.testing.assert_allclose(motion.yaw_pitch_roll_deg, expected_deg, atol=0.05)
    assert motion.travel is TranslationDirection.STILL


def test_motion_compensates_lens_distortion(synthetic_frames):
    camera = replace(CAMERA, fx=380, fy=380, distortion=(-0.3, 0.08, 0, 0))
    rays = camera.normalise_pixels(np.indices((270, 480))[::-1].reshape(2, -1).T)
    source = (rays * 300 + (239.5, 134.5)).reshape(270, 480, 2).astype(np.float32)
    distorted = [
        cv2.remap(synthetic_frames[index].image, source, None, cv2.INTER_CUBIC)
        for index in (40, 41)
    ]
    expected = (
        synthetic_frames[40].world_from_camera[:3, :3].T
        @ synthetic_frames[41].world_from_camera[:3, :3]
    )
    np.testing.assert_allclose(
        process_pair(*distorted, camera).motion.previous_from_current, expected, atol=0.003
    )


def test_motion_is_still_while_vehicle_crosses(synthetic_frames):
    centres = np.arange(-0.4, 1.4, 0.04)
    images = (
        conditions.add_occluder(synthetic_frames[5].image, x, 0.7, 0.65, seed=1) for x in centres
    )
    directions = {(motion.travel, motion.turn) for motion in estimate_motions(images, 10)}
    assert directions == {(TranslationDirection.STILL, YawDirection.NONE)}


@pytest.mark.parametrize(("sigma", "rate_hz"), [(1, 10), (5, 30), (5, 60), (10, 30)])
@pytest.mark.parametrize("camera", [CAMERA, None])
def test_motion_reports_no_translation_for_sensor_noise(synthetic_frames, sigma, rate_hz, camera):
    directions = get_translation_directions(
        estimate_motions([synthetic_frames[20].image] * 30, rate_hz, camera, sigma)
    )
    assert set(directions) <= {TranslationDirection.STILL, TranslationDirection.UNKNOWN}
    assert directions.count(TranslationDirection.STILL) > (25 if sigma <= 5 else 15)


@pytest.mark.parametrize("yaw_right_deg", [0.5, -3])
def test_motion_reports_no_translation_for_pure_rotation(yaw_right_deg):
    images = render_constant_motion(12, yaw_right_deg=yaw_right_deg)
    expected = (
        TranslationDirection.STILL,
        YawDirection.RIGHT if yaw_right_deg > 0 else YawDirection.LEFT,
    )
    for camera in (CAMERA, None, replace(CAMERA, fx=330, fy=330)):
        motions = estimate_motions(images, 30, camera)
        assert {(motion.travel, motion.turn) for motion in motions} == {expected}


def test_motion_reports_no_translation_for_recorded_pure_rotation(data_directory):
    paths = sorted((data_directory / "inputs/tum-mono").rglob("*.jpg"))
    images = [cv2.imread(str(path)) for path in paths]
    motions = estimate_motions(images, 30, None, sigma=0)
    assert set(get_translation_directions(motions)) == {TranslationDirection.STILL}
    assert {motion.turn for motion in motions} in ({YawDirection.LEFT}, {YawDirection.RIGHT})


def test_motion_is_unknown_for_frozen_frame(synthetic_frames):
    motions = estimate_motions(
        [synthetic_frames[index].image for index in (10, 11, 11, 11, 14)], 10, sigma=0
    )
    forward, unknown = TranslationDirection.FORWARD, TranslationDirection.UNKNOWN
    assert get_translation_directions(motions) == [forward, unknown, unknown, forward]
    assert motions[1].confidence == 0


@pytest.mark.parametrize(
    ("speed_m_per_s", "travel"),
    [(0.3, TranslationDirection.FORWARD), (-0.3, TranslationDirection.BACKWARD)],
)
def test_motion_detects_slow_translation_at_high_frame_rate(speed_m_per_s, travel):
    directions = get_translation_directions(
        estimate_motions(render_constant_motion(30, speed_m_per_s / 60), 60)
    )
    assert set(directions) <= {travel, TranslationDirection.UNKNOWN}
    assert directions[-10:].count(travel) > 7


@pytest.mark.parametrize("height", [0.5, 0.7, 0.85])
def test_motion_is_not_still_while_following_vehicle(synthetic_frames, height):
    images = [rendered.image for rendered in synthetic_frames[:36]]
    occluded = [conditions.add_occluder(image, 0.5, 0.75, height, 1) for image in images[:30]]
    directions = get_translation_directions(estimate_motions(occluded + images[30:], 10))
    assert set(directions) <= {TranslationDirection.FORWARD, TranslationDirection.UNKNOWN}
    # Positive controls: forward motion is reported once the vehicle is gone, and a real stop
    # behind the vehicle is reported as a stop.
    assert directions[-5:] == [TranslationDirection.FORWARD] * 5
    stationary_motions = estimate_motions(occluded[:1] * 6, 10)
    assert get_translation_directions(stationary_motions) == [TranslationDirection.STILL] * 5


def test_process_separates_interleaved_cameras_by_frame_id(synthetic_frames):
    rotation = cv2.Rodrigues(np.array([0, np.radians(8), 0]))[0]
    homography = CAMERA.matrix @ rotation @ np.linalg.inv(CAMERA.matrix)
    with Matcher() as matcher:
        results = [
            matcher.process(image, rendered.stamp_ns, CAMERA, frame_id=frame_id)
            for rendered in synthetic_frames[:20]
            for frame_id, image in (
                ("a", rendered.image),
                ("b", cv2.warpPerspective(rendered.image, homography, (480, 270))),
            )
        ]
    assert not any(result.loops for result in results)
    assert all(abs(result.motion.yaw_pitch_roll_deg[0]) < 1 for result in results[2:])
    assert {result.motion.travel for result in results[2:]} == {TranslationDirection.FORWARD}
