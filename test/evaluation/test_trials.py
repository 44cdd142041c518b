from dataclasses import replace

import numpy as np
import pytest

from siamese_ros.evaluation.trials import Trial, compare_trials

CLOSURES = {frame: frame - 160 for frame in range(165, 205)}
IMAGE = np.full((100, 100, 3), 100, np.uint8)
CPU_TRIAL = Trial({}, CLOSURES, [0.0, 0.9, 0.8], [IMAGE, IMAGE])


def make_perturbed_images(patch_size, offset):
    image = IMAGE.copy()
    image[:patch_size, :patch_size] += offset
    return [IMAGE, image]


@pytest.mark.parametrize(
    ("changes", "expected_failures"),
    [
        ({}, []),
        ({"closures": {164: 4} | CLOSURES | {180: 22}}, []),
        ({"closures": CLOSURES | {100: 20}}, ["closures"]),
        ({"closures": CLOSURES | {180: 90}}, ["closures"]),
        ({"closures": dict(list(CLOSURES.items())[::2])}, ["closures"]),
        ({"closures": {}}, ["closures"]),
        ({"similarities": [0.0, 0.91, 0.79]}, []),
        ({"similarities": [0.0, 0.9, 0.7]}, ["similarities"]),
        ({"similarities": [0.0, 0.9, np.nan]}, ["similarities"]),
        ({"fused_images": make_perturbed_images(50, 1)}, []),
        ({"fused_images": make_perturbed_images(10, 20)}, ["fused images"]),
    ],
)
def test_compare_trials_tolerates_only_rounding(changes, expected_failures):
    gpu_trial = replace(CPU_TRIAL, **changes)
    for trials in ((CPU_TRIAL, gpu_trial), (gpu_trial, CPU_TRIAL)):
        failures = [result.what for result in compare_trials(*trials) if not result.agree]
        assert failures == expected_failures


def test_compare_trials_fails_without_any_closures():
    trial = replace(CPU_TRIAL, closures={})
    assert not compare_trials(trial, trial)[0].agree
