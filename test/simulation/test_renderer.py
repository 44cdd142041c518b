import cv2
import numpy as np

from siamese_ros.simulation.sequences import CAMERA, make_block_sequence


def test_render_frame_depth_and_pose_reproject_to_next_frame(synthetic_frames):
    source, target = synthetic_frames[20], synthetic_frames[21]
    pixels = np.indices(source.depth_m.shape)[::-1].reshape(2, -1).T
    rays = np.column_stack([CAMERA.normalise_pixels(pixels), np.ones(len(pixels))])
    points = rays * source.depth_m.reshape(-1, 1)
    target_from_source = np.linalg.inv(target.world_from_camera) @ source.world_from_camera
    projected = (
        points @ target_from_source[:3, :3].T + target_from_source[:3, 3]
    ) @ CAMERA.matrix.T
    target_pixels = (
        (projected[:, :2] / projected[:, 2:]).reshape(*source.depth_m.shape, 2).astype(np.float32)
    )
    in_bounds = ((target_pixels > 0) & (target_pixels < (479, 269))).all(axis=2)
    error = cv2.absdiff(
        cv2.remap(target.image, np.nan_to_num(target_pixels), None, cv2.INTER_LINEAR), source.image
    )
    assert in_bounds.mean() > 0.6
    assert error[in_bounds].mean() < 0.2 * cv2.absdiff(source.image, target.image).mean()


def test_render_frame_is_deterministic_for_seed(synthetic_frames):
    np.testing.assert_array_equal(
        make_block_sequence().render_frame(7).image, synthetic_frames[7].image
    )
    assert (make_block_sequence(1).render_frame(7).image != synthetic_frames[7].image).mean() > 0.5
