"""Measure the accuracy of loop closure poses against the targets."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean, median
from typing import Annotated

import gtsam
import numpy as np
import typer

from benchmarks.figures import Row, format_status, print_table
from siamese_ros.cli.running import run_app
from siamese_ros.evaluation import cases
from siamese_ros.evaluation.datasets import get_data_path
from siamese_ros.evaluation.ground_truth import PoseGroundTruth
from siamese_ros.evaluation.metrics import (
    MAX_ACCURATE_ERROR_DEG,
    compute_percentile,
    compute_position_rmse_m,
    score_loops,
    score_motion,
)
from siamese_ros.evaluation.pose_error import compute_closure_errors, compute_pose_errors
from siamese_ros.evaluation.replay import ReplayLog, replay_frames
from siamese_ros.evaluation.reports.tables import write_g2o
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.io.frames import Frame
from siamese_ros.io.trajectories import read_poses
from siamese_ros.matching import Camera, Matcher, PoseKind
from siamese_ros.simulation.sequences import SEQUENCE_FACTORIES

_INDOOR_PREFIXES = ("hololens", "euroc", "rendered room")
_SEQUENCES_WITH_ORIENTATION = ("kitti_00", "euroc_v101", "hololens_office")
# The sequence, whether depth or stereo is used, and the minimum count of closures within 5°.
_ROOM_TARGETS = (
    ("euroc_v101", False, 45),
    ("hololens_office", False, 27),
    ("hololens_office", True, 27),
    ("euroc_stereo", True, 45),
)
# Maps each sequence of the pose graph check to the sequence that has its `odometry.txt`.
_ODOMETRY_SEQUENCES = {"hololens_office": "hololens_office", "euroc_stereo": "euroc_v101"}
# The maximum ratio of optimised to odometry RMSE. The loops of `hololens_office` span only part
# of its trajectory, so even exact edges give a ratio of 0.7.
MAX_RMSE_RATIOS = {"hololens_office": 0.75, "euroc_stereo": 0.5}
# The odometry's standard deviations per √m, in GTSAM's order: rotation (rad), translation (m).
_ODOMETRY_SIGMAS = np.repeat([0.01, 0.02], 3)
_MIN_STEP_M = 0.01


def _assign_default_intrinsics(frame: Frame) -> Frame:
    height, width = frame.image.shape
    focal_px = 0.7 * width
    return replace(frame, camera=Camera(width, height, focal_px, focal_px, width / 2, height / 2))


def _load_sequences() -> Iterator[tuple[str, list[Frame], np.ndarray | None]]:
    """Yield a name, frames and ground-truth poses. The poses are None if they lack orientation."""
    for name in _SEQUENCES_WITH_ORIENTATION:
        yield name, cases.load_frames(name), cases.load_true_poses(name)
    yield "hololens_office, interleaved", *cases.load_interleaved_sequence("hololens_office")
    for name in ("block", "room", "nightfall"):
        sequence = SEQUENCE_FACTORIES[name](1)
        frames = [
            Frame(frame.image, frame.stamp_ns, sequence.camera, depth=frame.depth_m)
            for frame in sequence
        ]
        yield f"rendered {name}, with depth", frames, sequence.poses
        yield f"rendered {name}", [replace(frame, depth=None) for frame in frames], sequence.poses
    for case in cases.RECORDINGS:
        if case.name not in _SEQUENCES_WITH_ORIENTATION:
            yield case.name, list(map(_assign_default_intrinsics, case.load()[0])), None


@cache
def replay_sequence(name: str, is_metric: bool, model: str = "") -> ReplayLog:
    """Replay sequence `name`. Unless `is_metric`, use only the first camera and no depth."""
    frames = cases.load_frames(name)
    if not is_metric:
        frames = [Frame(frame.image, frame.stamp_ns, frame.camera) for frame in frames]
    with Matcher(model=model) as matcher:
        return replay_frames(matcher, frames)


def optimise_pose_graph(odometry: np.ndarray, g2o_path: Path) -> np.ndarray:
    """Return the positions (N, 3) that best fit camera `odometry` (N, 4, 4) and `g2o_path`.

    The vertex ids in `g2o_path` are frame indices. No robust kernel is used.
    """
    graph, _ = gtsam.readG2o(str(g2o_path), True)
    poses, initial = [gtsam.Pose3(pose) for pose in odometry], gtsam.Values()
    graph.add(gtsam.PriorFactorPose3(0, poses[0], gtsam.noiseModel.Isotropic.Sigma(6, 1e-3)))
    initial.insert(0, poses[0])
    for index in range(1, len(poses)):
        initial.insert(index, poses[index])
        step = poses[index - 1].between(poses[index])
        step_m = max(float(np.linalg.norm(step.translation())), _MIN_STEP_M)
        noise = gtsam.noiseModel.Diagonal.Sigmas(_ODOMETRY_SIGMAS * np.sqrt(step_m))
        graph.add(gtsam.BetweenFactorPose3(index - 1, index, step, noise))
    result = gtsam.LevenbergMarquardtOptimizer(graph, initial).optimize()
    return np.array([result.atPose3(index).translation() for index in range(len(poses))])


def evaluate_pose_graph(name: str, model: str = "") -> tuple[float, float]:
    """Return the position RMSE (m) of the odometry of `name`, without and with `loops.g2o`."""
    log = replay_sequence(name, True, model)
    trajectory = read_poses(get_data_path("sequences", _ODOMETRY_SEQUENCES[name], "odometry.txt"))
    odometry = np.tile(np.eye(4), (len(log.entries), 1, 1))
    odometry[:, :3] = trajectory.interpolate_poses([entry.stamp_ns for entry in log.entries])
    odometry = odometry @ BODY_FROM_OPTICAL
    with tempfile.TemporaryDirectory() as directory:
        g2o_path = Path(directory, "loops.g2o")
        write_g2o(g2o_path, log)
        positions = optimise_pose_graph(odometry, g2o_path)
    true_positions = cases.load_true_poses(name)[:, :, 3]
    odometry_rmse_m = compute_position_rmse_m(odometry[:, :3, 3], true_positions)
    optimised_rmse_m = compute_position_rmse_m(positions, true_positions)
    assert odometry_rmse_m is not None and optimised_rmse_m is not None
    return odometry_rmse_m, optimised_rmse_m


def _make_target_row(
    label: str, value: float | None, template: str, low: float = 0, high: float = np.inf
) -> Row:
    """Return a row that compares `value`, formatted by `template`, with [`low`, `high`]."""
    if high == np.inf:
        target = f"≥ {template.format(low)}"
    else:
        target = f"{template.format(low)} to " if low else "≤ "
        target += template.format(high)
    cell = "none" if value is None else template.format(value)
    return [label, cell, target, format_status(value is not None and low <= value <= high)]


def _evaluate_room(name: str, is_metric: bool, min_accurate_count: int, model: str) -> list[Row]:
    log, poses = replay_sequence(name, is_metric, model), cases.load_true_poses(name)
    errors, score = compute_closure_errors(log, poses).values(), score_motion(log, poses)
    accurate_count = sum(error.rotation_error_deg <= MAX_ACCURATE_ERROR_DEG for error in errors)
    false_count = score_loops(log, PoseGroundTruth(poses, cases.ROOM_THRESHOLDS)).false_loops
    median_deg = score.loop_rotation_error_median_deg
    rows = [
        _make_target_row("Closures within 5°", accurate_count, "{}", low=min_accurate_count),
        _make_target_row(f"Of all {len(errors)}", score.loop_rotation_within_5_deg, "{:.1%}", 0.9),
        _make_target_row("False loops", false_count, "{}", high=0),
        _make_target_row("Median rotation error", median_deg, "{:.2f}°", high=1.2),
        _make_target_row("In the 95% region", score.loop_in_95_region, "{:.1%}", 0.85, 0.99),
    ]
    if is_metric:
        metric_rate = fmean(error.kind is PoseKind.METRIC for error in errors) if errors else None
        median_m = score.loop_position_error_median_m
        odometry_m, optimised_m = evaluate_pose_graph(name, model)
        max_rmse_m = MAX_RMSE_RATIOS[name] * odometry_m
        label = f"Pose graph RMSE, from {odometry_m:.3f} m"
        rows += [
            _make_target_row("Metric closures", metric_rate, "{:.1%}", low=0.9),
            _make_target_row("Median position error", median_m, "{:.3f} m", high=0.05),
            _make_target_row(label, optimised_m, "{:.3f} m", high=max_rmse_m),
        ]
    return rows


def report_room_targets(model: str) -> None:
    """Print the loop closure results on the calibrated indoor recordings beside their targets."""
    rows = []
    for name, is_metric, min_accurate_count in _ROOM_TARGETS:
        title = f"{name}, {'metric' if is_metric else 'monocular'}"
        for row in _evaluate_room(name, is_metric, min_accurate_count, model):
            rows.append([title, *row])
    print_table("Indoor loop closures", ["Dataset", "Metric", "Ours", "Target", ""], rows)


def report_pose_accuracy(model: str) -> None:
    """Print the availability, covariance coverage and errors of the loop closure poses."""
    rows = []
    for name, frames, ground_truth in _load_sequences():
        with Matcher(model=model) as matcher:
            log = replay_frames(matcher, frames)
        poses = [entry.loop.match_from_query for entry in log.entries if entry.loop]
        rotation_rate = sum(pose is not None for pose in poses) / max(len(poses), 1)
        translation_count = sum(bool(pose and pose.translation is not None) for pose in poses)
        translation_rate = translation_count / max(len(poses), 1)
        rotation_cell = f"{rotation_rate:.0%} {format_status(rotation_rate >= 0.95)}"
        row = [name, str(len(poses)), rotation_cell, f"{translation_rate:.0%}"]
        if ground_truth is not None and (errors := compute_pose_errors(log, ground_truth)):
            is_indoor = name.startswith(_INDOOR_PREFIXES)
            coverage = fmean(error.is_in_confidence_region for error in errors)
            row.append(f"{coverage:.0%} {format_status(0.85 <= coverage <= 0.99)}")
            median_deg = median(error.rotation_error_deg for error in errors)
            status = format_status(median_deg <= 0.7) if is_indoor else ""
            row.append(f"{median_deg:.2f}° {status}")
            if median_m := compute_percentile([error.translation_error_m for error in errors], 50):
                status = format_status(median_m <= 0.02) if is_indoor else ""
                row.append(f"{100 * median_m:.1f} cm {status}")
        rows.append(row)
    header = ["Dataset", "Closures", "With a rotation: 95%", "With a direction"]
    header += ["In the 95% region: 85 to 99%", "Median; indoors 0.7°", "If metric; indoors 2 cm"]
    print_table("Loop poses", header, rows)


app = typer.Typer(add_completion=False)


@app.command(help=__doc__)
def main(
    model: Annotated[str, typer.Option(help="ONNX file that replaces the shipped model.")] = "",
    rooms_only: Annotated[bool, typer.Option(help="Print only the indoor targets.")] = False,
) -> None:
    report_room_targets(model)
    if not rooms_only:
        report_pose_accuracy(model)


if __name__ == "__main__":
    run_app(app)
