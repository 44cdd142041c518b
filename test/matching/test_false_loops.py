"""Inputs that provoke false positive or false negative loop closures."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from siamese_ros.arrays import convert_to_grey
from siamese_ros.evaluation import cases, hard_negatives
from siamese_ros.evaluation.metrics import score_loops
from siamese_ros.evaluation.pose_error import compute_closure_errors
from siamese_ros.io.frames import Frame
from siamese_ros.matching import Matcher
from siamese_ros.simulation import conditions, textures
from siamese_ros.simulation.sequences import SEQUENCE_FACTORIES
from test.matching.farmland import LAP_FRAME_COUNT, make_farmland_sequence
from test.matching.runs import get_loops_by_frame, run_frames, run_rendered_frames

POSTER = convert_to_grey(textures.generate_facade(np.random.default_rng(7), 12, 8))
ELLIPSE_MASK = cv2.ellipse(np.zeros_like(POSTER), (192, 128), (180, 120), 0, 0, 360, 1, cv2.FILLED)


@pytest.fixture(scope="module")
def loop_free_frames(synthetic_frames):
    """Return most of a lap, which contains no revisit."""
    return [
        Frame(convert_to_grey(rendered.image), rendered.stamp_ns)
        for rendered in synthetic_frames[:150]
    ]


@pytest.mark.parametrize(
    ("transform", "arguments"),
    [
        *(
            (hard_negatives.add_repeated_object, (POSTER, ELLIPSE_MASK, fraction))
            for fraction in (0.3, 0.6)
        ),
        (hard_negatives.add_repeated_image, (POSTER,)),
        (hard_negatives.add_payload, (POSTER, ELLIPSE_MASK)),
        (hard_negatives.add_test_pattern, ()),
        *((hard_negatives.add_stale_frames, (gap,)) for gap in (1, 2)),
    ],
)
def test_process_closes_no_loop_for_hard_negatives(loop_free_frames, transform, arguments):
    assert not get_loops_by_frame(run_frames(transform(loop_free_frames, *arguments)))


def test_process_ignores_stale_frames_within_revisit(synthetic_frames):
    frames = [
        synthetic_frames[90] if index in (200, 203, 206) else rendered
        for index, rendered in enumerate(synthetic_frames)
    ]
    loops = get_loops_by_frame(run_rendered_frames(frames, camera=None))
    assert len(loops) > 35
    assert max(loop.match.frame for loop in loops.values()) < 60


@pytest.mark.parametrize("fork_index", [190, 205])
def test_process_ends_revisit_at_fork_into_mirrored_street(synthetic_frames, fork_index):
    frames = [Frame(rendered.image, rendered.stamp_ns) for rendered in synthetic_frames]
    log = run_frames([*frames[:fork_index], *hard_negatives.mirror_frames(frames[fork_index:])])
    assert max(get_loops_by_frame(log)) == fork_index - 1


@pytest.mark.parametrize("seed", [0, 1])
def test_process_ends_revisit_at_jump_into_aliased_corridor(seed):
    """Simulate a lift that opens on another floor with the same layout."""
    building = SEQUENCE_FACTORIES["corridors"](seed)
    route = np.r_[:110, 185:269, 145:165]
    log = run_rendered_frames(replace(building, poses=building.poses[route]), camera=None)
    assert max(get_loops_by_frame(log)) == 193


@pytest.mark.parametrize("brightness", [0.15, 0])
@pytest.mark.parametrize("grain_px", [1, 4, 12])
def test_process_inserts_few_keyframes_for_sensor_noise(loop_free_frames, brightness, grain_px):
    rng = np.random.default_rng(0)
    with Matcher() as matcher:
        for stamp_ns in range(60):
            noise = 6 * textures.generate_smooth_noise(
                rng, loop_free_frames[5].image.shape, grain_px
            )
            matcher.process(
                (brightness * loop_free_frames[5].image + 8 + noise).clip(0).astype(np.uint8),
                stamp_ns,
            )
        assert len(matcher.map) <= 3


def test_process_closes_loops_in_dark_noisy_sequence(synthetic_frames):
    rng = np.random.default_rng(0)

    def darken_image(image):
        return (0.15 * image + 8 + rng.normal(0, 3, image.shape)).clip(0).astype(np.uint8)

    frames = [
        replace(rendered, image=darken_image(rendered.image)) for rendered in synthetic_frames
    ]
    assert len(get_loops_by_frame(run_rendered_frames(frames, camera=None))) > 40


def test_process_flags_frozen_frames_and_closes_no_loop(synthetic_frames):
    with Matcher() as matcher:
        results = [
            matcher.process(rendered.image, 0)
            for rendered in [*synthetic_frames[:200], *[synthetic_frames[199]] * 3]
        ]
    assert [result.frozen for result in results] == [False] * 200 + [True] * 3
    assert results[199].loop
    assert not any(result.loops or result.keyframe for result in results[200:])


@pytest.mark.parametrize(
    ("start", "transform"),
    [(150, lambda image: conditions.apply_roll(image, 20)), (0, conditions.add_projector_pattern)],
)
def test_process_closes_loops_despite_roll_or_projector_pattern(synthetic_frames, start, transform):
    frames = synthetic_frames[:start] + [
        replace(rendered, image=transform(rendered.image)) for rendered in synthetic_frames[start:]
    ]
    loops = get_loops_by_frame(run_rendered_frames(frames, camera=None))
    assert len(loops) > 38
    assert all(abs(frame - 184 - loop.match.frame) < 15 for frame, loop in loops.items())


@pytest.mark.parametrize("seed", [1, 3])  # layouts in which sequences of fields repeat
def test_process_closes_only_true_loops_over_farmland(seed):
    sequence = make_farmland_sequence(seed, LAP_FRAME_COUNT + 25)
    loops = get_loops_by_frame(run_rendered_frames(sequence))
    offsets = [frame - LAP_FRAME_COUNT - loop.match.frame for frame, loop in loops.items()]
    assert np.abs(offsets).max(initial=0) <= 7  # 29 m, at which the images still overlap
    assert len(loops) > 15


def test_process_closes_no_loop_between_similar_windows_of_different_walls(data_directory):
    frames = cases.load_frames("euroc_v101")
    log = run_frames(frames)
    loops = get_loops_by_frame(log)
    assert not [frame for frame in (44, 45, 46) if frame in loops and loops[frame].match.frame <= 3]
    errors = compute_closure_errors(log, cases.load_true_poses("euroc_v101")).values()
    assert sum(error.rotation_error_deg < 5 for error in errors) >= 45


RECORDED_CASES = [
    case for case in cases.generate_negative_cases() if not case.kind.startswith("no loop")
]


@pytest.mark.parametrize("case", RECORDED_CASES[::3], ids=lambda case: case.name)
def test_process_closes_no_false_loop_in_recorded_hard_negatives(data_directory, case):
    frames, ground_truth = case.load()
    assert score_loops(run_frames(frames), ground_truth).false_loops == 0
