from dataclasses import replace

import cv2
import numpy as np
import pytest

from siamese_ros.evaluation import cases
from siamese_ros.evaluation.hard_negatives import mirror_frames
from siamese_ros.evaluation.metrics import score_loops, score_motion
from siamese_ros.evaluation.replay import replay_frames
from siamese_ros.io.frames import Frame
from siamese_ros.matching import Matcher, PoseKind
from siamese_ros.simulation.sequences import make_block_sequence
from test.matching.runs import get_loops_by_frame, make_frames, run_frames, run_rendered_frames


@pytest.mark.parametrize("case", list(cases.generate_synthetic_cases()), ids=lambda case: case.name)
def test_process_closes_only_true_loops_in_rendered_sequences(case):
    frames, ground_truth = case.load()
    log = run_frames(frames)
    score = score_loops(log, ground_truth)
    assert score.false_loops == 0
    assert case.kind == "rendered parked" or score.recall > (0.75 if "crowd" in case.kind else 0.88)
    if case.kind == "rendered laps":
        assert all(entry.loop for entry in log.entries[-120:])
        assert sum(entry.keyframe is not None for entry in log.entries[130:]) < 8


@pytest.mark.parametrize("yaw_deg", [0, 10])
def test_process_closes_loops_with_zero_baseline(synthetic_frames, yaw_deg):
    """Check a revisit that fits one homography. At larger yaw, it is ambiguous with a poster."""
    poses = make_block_sequence().poses[:30]
    poses[:, :3, :3] = poses[:, :3, :3] @ cv2.Rodrigues(np.array([0, np.radians(yaw_deg), 0]))[0]
    log = run_rendered_frames(
        [*synthetic_frames[:100], *replace(make_block_sequence(), poses=poses)]
    )
    assert len(get_loops_by_frame(log)) > 20


def test_process_stops_closing_loops_when_stationary(synthetic_frames):
    rng = np.random.default_rng(0)
    stationary = [
        replace(
            synthetic_frames[200],
            image=cv2.add(synthetic_frames[200].image, rng.integers(0, 4, (270, 480, 3), np.uint8)),
        )
        for _ in range(40)
    ]
    log = run_rendered_frames(synthetic_frames[:201] + stationary)
    assert log.entries[200].loop
    assert not any(entry.loop or entry.keyframe for entry in log.entries[202:])


def test_process_closes_no_loop_after_blank_frames(synthetic_frames):
    blank = replace(synthetic_frames[0], image=np.zeros_like(synthetic_frames[0].image))
    assert not get_loops_by_frame(
        run_rendered_frames(synthetic_frames[:10] + [blank] * 100 + synthetic_frames[:10])
    )


def test_process_closes_no_loop_for_pure_rotation():
    sequence = make_block_sequence()
    poses = np.repeat(sequence.poses[15:16], 130, axis=0)
    poses[:, :3, :3] = [
        cv2.Rodrigues(np.array([0, np.radians(6 * index), 0]))[0] for index in range(130)
    ]
    assert not get_loops_by_frame(run_rendered_frames(replace(sequence, poses=poses)))


def test_process_inserts_all_frames_in_every_frame_mode(synthetic_frames):
    log = run_rendered_frames(synthetic_frames[::2], keyframes="every_frame")
    assert [entry.keyframe for entry in log.entries] == list(range(len(log.entries)))
    assert len(get_loops_by_frame(log)) > 10


def test_map_size_is_bounded_over_repeated_laps(synthetic_frames):
    with Matcher() as matcher:
        sizes = []
        for _ in range(3):
            replay_frames(
                matcher,
                (Frame(rendered.image, rendered.stamp_ns) for rendered in synthetic_frames[:177]),
            )
            sizes.append(len(matcher.map))
    assert sizes[2] <= sizes[0] + 1  # one keyframe connects the end of a lap to its start


def test_reset_clears_map(synthetic_frames):
    with Matcher() as matcher:
        replay_frames(
            matcher,
            (Frame(rendered.image, rendered.stamp_ns) for rendered in synthetic_frames[:90]),
        )
        matcher.reset()
        assert (len(matcher.map), matcher.run) == (0, 1)
        log = replay_frames(
            matcher,
            (Frame(rendered.image, rendered.stamp_ns) for rendered in synthetic_frames[:50]),
        )
        assert not get_loops_by_frame(log)


def test_process_recall_is_unaffected_by_duplicate_route(synthetic_frames, tmp_path):
    loop_counts = []
    for copy_count in (1, 2):
        map_path = str(tmp_path / f"{copy_count}.db")
        with Matcher(map_path=map_path) as matcher:
            for _ in range(copy_count):
                matcher.reset()
                replay_frames(matcher, make_frames(synthetic_frames[:60]))
        loop_counts.append(
            len(get_loops_by_frame(run_rendered_frames(synthetic_frames[184:], map_path=map_path)))
        )
    assert loop_counts == [41, 41]


@pytest.mark.parametrize(
    ("case", "min_recall"),
    [
        (case, min_recall)
        for case, min_recall in zip(
            cases.RECORDINGS + cases.HARD_POSITIVES,
            [0.97, 0.93, 0.97, 0.97, 0.9, 0.85, 0.87, None, 0.85, 0.95, 0.96, 0.8, 0.9, 0.8],
            strict=True,
        )
        if min_recall  # the garage sequence takes over a minute, so only the benchmark runs it
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_process_meets_accuracy_limits_on_recordings(data_directory, case, min_recall):
    frames, ground_truth = case.load()
    log = run_frames(frames)
    score = score_loops(log, ground_truth)
    assert score.false_loops == 0
    assert score.recall >= min_recall
    if case.name == "kitti_00":
        motion = score_motion(log, ground_truth.poses)
        assert motion.yaw_error_median_deg < 0.02
        assert min(motion.travel_right, motion.turn_right) > 0.97
        # The documented method of selecting one constraint for a revisit.
        best = max(get_loops_by_frame(log).values(), key=lambda loop: loop.inliers)
        assert best.match_from_query.kind is PoseKind.UP_TO_SCALE
        assert motion.loop_rotation_error_median_deg < 1.5


def test_process_ends_revisit_at_jump_into_mirrored_sequence(data_directory):
    """Check a jump to the start of a mirrored route, after a revisit connects its end and start."""
    frames = cases.load_frames(cases.DAY_LEFT, cases.DAY_RIGHT)
    log = run_frames([*frames, *mirror_frames(frames[:30])])
    assert len(frames) - 3 < max(get_loops_by_frame(log)) < len(frames)
