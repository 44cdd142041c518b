"""Measure the localiser's accuracy and run time against the targets."""

import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.figures import Row, format_status, print_table
from benchmarks.maps import populate_map
from benchmarks.speed import load_full_size_kitti
from siamese_ros.arrays import convert_to_grey
from siamese_ros.evaluation import cases
from siamese_ros.evaluation.datasets import get_data_path
from siamese_ros.evaluation.ground_truth import PoseGroundTruth
from siamese_ros.evaluation.localisation_replay import (
    OdometryReading,
    ReplayTrajectories,
    replay_with_odometry,
)
from siamese_ros.evaluation.metrics import compute_position_rmse_m, score_loops
from siamese_ros.evaluation.replay import ReplayLog
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.geometry.se3 import compute_pose_magnitude, compute_relative_pose, se3_exp
from siamese_ros.io.frames import Frame
from siamese_ros.io.trajectories import read_poses
from siamese_ros.localisation import Localiser
from siamese_ros.matching import Matcher
from siamese_ros.simulation import sequences
from siamese_ros.simulation.odometry import compute_body_poses, simulate_odometry

# Sequence name, whether depth is used, and the maximum RMS position error in metres.
_DRIFT_CASES = (
    ("kitti_00", False, 3.0),
    ("euroc_v101", False, 0.08),
    ("hololens_office", False, 0.08),
    ("hololens_office", True, 0.06),
)
_LARGE_MAP_KEYFRAME_COUNT = 10_000
_BASE_FROM_REAR_CAMERA = np.diag([-1.0, -1, 1, 1]) @ BODY_FROM_OPTICAL


def _make_homogeneous(poses: np.ndarray) -> np.ndarray:
    """Extend `poses` from (N, 3, 4) to (N, 4, 4)."""
    return np.concatenate([poses, np.tile([0, 0, 0, 1], (len(poses), 1, 1))], axis=1)


def _load_frames_and_odometry(name: str, use_depth: bool = False) -> tuple[list[Frame], np.ndarray]:
    frames = [
        frame if use_depth else replace(frame, depth=None) for frame in cases.load_frames(name)
    ]
    odometry = read_poses(get_data_path("sequences", name, "odometry.txt"))
    return frames, _make_homogeneous(
        odometry.interpolate_poses([frame.stamp_ns for frame in frames])
    )


def _render_frames(sequence: sequences.SyntheticSequence) -> list[Frame]:
    return [
        Frame(convert_to_grey(frame.image), frame.stamp_ns, sequence.camera) for frame in sequence
    ]


def _run_localiser(
    frames: Sequence[Frame], odometry: np.ndarray, map_path: str = ""
) -> tuple[ReplayLog, ReplayTrajectories]:
    with Localiser(map_path=map_path) as localiser:
        return replay_with_odometry(
            localiser, frames, lambda index, _: OdometryReading(odometry[index])
        )


def _evaluate_drift_correction() -> Iterator[Row]:
    for name, use_depth, target_m in _DRIFT_CASES:
        _, trajectories = _run_localiser(*_load_frames_and_odometry(name, use_depth))
        true_positions = cases.load_true_poses(name)[..., 3]
        odometry_error_m, final_error_m = (
            compute_position_rmse_m(poses[:, :3, 3], true_positions) or 0
            for poses in (trajectories.odometry, trajectories.final)
        )
        label = f"{name}, with depth" if use_depth else name
        summary = f"{final_error_m:.3f} m, from {odometry_error_m:.3f}"
        status = format_status(final_error_m <= target_m)
        yield [f"{label}: RMS error", summary, f"{target_m} m", status]


def _evaluate_evening_session(directory: Path) -> Iterator[Row]:
    map_path = str(directory / "alberta.db")
    _, day = _run_localiser(*_load_frames_and_odometry("alberta/day"), map_path)
    _, evening = _run_localiser(*_load_frames_and_odometry("alberta/evening"), map_path)
    day_distances_m, evening_distances_m = np.split(cases.load_true_poses("alberta")[:, 2, 3], 2)
    expected_positions = np.column_stack(
        [np.interp(evening_distances_m, day_distances_m, axis) for axis in day.final[:, :3, 3].T]
    )
    for name, poses in (("online", evening.live), ("optimised", evening.final)):
        errors_m = np.linalg.norm(poses[:, :3, 3] - expected_positions, axis=1)
        success_rate, max_error_m = np.mean(errors_m < 4), np.nanmax(errors_m)
        summary = f"{success_rate:.0%} within 4 m; max {max_error_m:.1f} m"
        status = format_status(success_rate >= 0.9 and max_error_m <= 15)
        yield [f"alberta evening, {name}", summary, "90%; 15 m", status]


def _evaluate_cold_starts(
    name: str,
    frames: list[Frame],
    ground_truth: np.ndarray,
    map_indices: range,
    query_indices: range,
    map_path: Path,
) -> Row:
    """Build a map on drifting odometry, and measure errors relative to the nearest mapped frame."""
    map_frames, odometry = (
        [frames[i] for i in map_indices],
        simulate_odometry(ground_truth)[map_indices],
    )
    _, trajectories = _run_localiser(map_frames, odometry, str(map_path))
    true_map_poses = ground_truth[map_indices]
    rng, errors = np.random.default_rng(0), []
    with Localiser(map_path=str(map_path), read_only=True) as localiser:
        for index in query_indices:
            localiser.reset()
            frame, true_pose = frames[index], ground_truth[index]
            nearest = np.argmin(
                [
                    sum(compute_pose_magnitude(compute_relative_pose(pose, true_pose)))
                    for pose in true_map_poses
                ]
            )
            for step in range(10):
                image = (frame.image + rng.normal(0, 1.5, frame.image.shape)).clip(0, 255)
                result = localiser.process(
                    image.astype(np.uint8), step * 10**8, np.eye(4), frame.camera, frame.depth
                )
            if result.map_from_base is not None:
                expected = trajectories.final[nearest] @ compute_relative_pose(
                    true_map_poses[nearest], true_pose
                )
                errors.append(
                    compute_pose_magnitude(compute_relative_pose(expected, result.map_from_base))
                )
    success_rate = len(errors) / len(query_indices)
    median_m, median_rad = np.median(errors, axis=0)
    max_m, median_deg = np.max(errors, axis=0)[0], np.degrees(median_rad)
    summary = (
        f"{success_rate:.0%} of {len(query_indices)}; {100 * median_m:.1f} cm, {median_deg:.2f}°; "
        f"max {max_m:.2f} m"
    )
    meets_target = success_rate >= 0.85 and median_m <= 0.05 and median_deg <= 1 and max_m < 2.5
    target = "85%; 5 cm, 1°; no false positive"
    return [f"Cold start, {name}", summary, target, format_status(meets_target)]


def _evaluate_stationary_relocalisation(directory: Path) -> Iterator[Row]:
    ground_truth = compute_body_poses(_make_homogeneous(cases.load_true_poses("hololens_office")))
    for use_depth in (False, True):
        frames, _ = _load_frames_and_odometry("hololens_office", use_depth)
        name = "hololens_office, with depth" if use_depth else "hololens_office"
        map_indices, query_indices = range(0, len(frames), 8), range(4, len(frames), 8)
        yield _evaluate_cold_starts(
            name, frames, ground_truth, map_indices, query_indices, directory / f"{name}.db"
        )
    building = replace(
        sequences.make_corridor_sequence(1),
        poses=sequences.BUILDING.generate_trajectory(2, 0.6, 0.2, 1),
    )
    frames, lap_length = _render_frames(building), len(building) // 2
    yield _evaluate_cold_starts(
        "rendered building",
        frames,
        ground_truth=compute_body_poses(building.poses),
        map_indices=range(lap_length + 10),
        query_indices=range(lap_length + 10, len(frames), 4),
        map_path=directory / "building.db",
    )


def _evaluate_reverse_traversal() -> Row:
    outbound = sequences.make_block_sequence(1).poses[:120]
    u_turn = [
        outbound[-1] @ sequences.make_yaw_transform(yaw_deg) for yaw_deg in range(10, 180, 10)
    ]
    inbound = sequences.BLOCK.generate_trajectory(1, 1.0, 0.6, seed=2)[
        119::-1
    ] @ sequences.make_yaw_transform(180)
    ground_truth = compute_body_poses(np.array([*outbound, *u_turn, *inbound]))
    odometry = simulate_odometry(ground_truth)
    extrinsics = {"front": BODY_FROM_OPTICAL, "rear": _BASE_FROM_REAR_CAMERA}
    camera_poses = np.stack(
        [BODY_FROM_OPTICAL.T @ ground_truth @ transform for transform in extrinsics.values()],
        axis=1,
    ).reshape(-1, 4, 4)
    sequence = replace(sequences.make_block_sequence(1), poses=camera_poses)
    frames = [
        replace(frame, stamp_ns=index // 2 * 10**8, frame_id=list(extrinsics)[index % 2])
        for index, frame in enumerate(_render_frames(sequence))
    ]

    def get_odometry(index: int, frame: Frame) -> OdometryReading:
        return OdometryReading(odometry[index // 2], extrinsics[frame.frame_id])

    with Localiser() as localiser:
        log, _ = replay_with_odometry(localiser, frames, get_odometry)
    score = score_loops(log, PoseGroundTruth(camera_poses[:, :3]))
    status = format_status((score.recall or 0) >= 0.9 and not score.false_loops)
    summary = f"recall {score.recall:.2f} of {score.revisits}; {score.false_loops} false"
    return ["Reverse traversal, with a rear camera", summary, "0.9", status]


def _evaluate_identical_corridors(seed: int) -> Row:
    sequence = sequences.make_corridor_sequence(seed, exact=True)
    log, _ = _run_localiser(
        _render_frames(sequence), simulate_odometry(compute_body_poses(sequence.poses), seed)
    )
    score = score_loops(log, PoseGroundTruth(sequence.poses[:, :3]))
    summary = f"{score.false_loops} false; recall {score.recall:.2f}"
    status = format_status(not score.false_loops)
    return [f"Identical corridors, seed {seed}", summary, "0", status]


def _measure_overhead(directory: Path) -> Iterator[Row]:
    """Time the matcher and localiser alternately on a large map: a first pass, then a revisit."""
    map_path, keyframe_count = directory / "large.db", _LARGE_MAP_KEYFRAME_COUNT
    populate_map(map_path, keyframe_count)
    inputs, (_, odometry) = load_full_size_kitti(), _load_frames_and_odometry("kitti_00")
    with (
        Matcher(map_path=str(shutil.copy(map_path, directory / "copy.db"))) as matcher,
        Localiser(map_path=str(map_path)) as localiser,
    ):
        for step in range(-keyframe_count, 0):  # black frames, which add one graph node per step
            pose = se3_exp(np.array([0, 0, 0, 2.0 * step, 0, 0]))
            localiser.process(np.zeros((64, 64), np.uint8), step * 10**8, pose)
        for name, count in (("kitti_00", len(inputs)), ("all revisits", 500)):
            matcher_s = localiser_s = 0.0
            for (image, stamp_ns, camera), pose in zip(inputs[:count], odometry, strict=False):
                start_s = time.process_time()
                matcher.process(image, stamp_ns, camera)
                matcher_end_s = time.process_time()
                localiser.process(image, stamp_ns, pose, camera)
                localiser_s += time.process_time() - matcher_end_s
                matcher_s += matcher_end_s - start_s
            ratio = localiser_s / matcher_s
            label = f"Time relative to the matcher, {keyframe_count:,} keyframes, {name}"
            yield [label, f"{ratio:.2f}x", "1.3x", format_status(ratio <= 1.3)]


def main() -> None:
    """Run all localisation benchmarks, and print the results."""
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            *_evaluate_drift_correction(),
            *_evaluate_evening_session(Path(directory)),
            *_evaluate_stationary_relocalisation(Path(directory)),
            *_measure_overhead(Path(directory)),
        ]
    rows += [_evaluate_reverse_traversal(), *map(_evaluate_identical_corridors, range(3))]
    print_table("Localisation", ["Case", "Ours", "Target", ""], rows)


if __name__ == "__main__":
    main()
