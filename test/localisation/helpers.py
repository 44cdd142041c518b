import numpy as np

from siamese_ros.evaluation.localisation_replay import OdometryReading, replay_with_odometry
from siamese_ros.localisation import Localiser


def run_localiser(frames, odometry, warnings=None, **settings):
    """Return the log and the trajectories. Append every frame's warnings to `warnings`."""

    def record_warnings(_, result):
        if warnings is not None:
            warnings.append(result.problems)

    with Localiser(**settings) as localiser:
        return replay_with_odometry(
            localiser, frames, lambda index, _: OdometryReading(odometry[index]), record_warnings
        )


def compute_distances_m(poses, reference_poses):
    return np.linalg.norm(
        np.asarray(poses)[..., :3, 3] - np.asarray(reference_poses)[..., :3, 3], axis=-1
    )


def add_sensor_noise(image, seed):
    noise = np.random.default_rng(seed).normal(0, 1.5, image.shape)
    return (image + noise).clip(0, 255).astype(np.uint8)
