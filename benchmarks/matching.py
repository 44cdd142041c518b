"""Measure loop closure, pose, ego-motion and pair accuracy against the targets and baselines."""

from typing import Annotated

import numpy as np
import typer

from benchmarks.figures import format_status, print_table
from benchmarks.loops import report_loop_closures
from benchmarks.poses import report_pose_accuracy, report_room_targets
from siamese_ros.cli.running import run_app
from siamese_ros.evaluation.cases import load_frames, load_true_poses
from siamese_ros.evaluation.metrics import score_motion
from siamese_ros.evaluation.pairs import SCENE_CATEGORIES, PairAccuracy, sample_evaluation_pairs
from siamese_ros.evaluation.replay import replay_frames
from siamese_ros.matching import Matcher

# The maximum median and 95th percentile of the yaw error.
YAW_TARGETS_DEG = {"kitti_00": (0.02, 0.08), "kitti_01": (0.05, 0.2), "kitti_raw_0005": (0.05, 0.2)}
MOTION_TARGET = 0.97  # the minimum classification accuracy, and fraction of frames with a yaw
PAIR_ACCURACY_TARGETS = (0.946, 0.891, 0.85)


def _report_ego_motion(model: str) -> None:
    rows = []
    for name, targets_deg in YAW_TARGETS_DEG.items():
        with Matcher(model=model) as matcher:
            log = replay_frames(matcher, load_frames(name))
        score = score_motion(log, load_true_poses(name))
        errors_deg = {"median": score.yaw_error_median_deg, "95%": score.yaw_error_p95_deg}
        for (label, error), target in zip(errors_deg.items(), targets_deg, strict=True):
            is_accurate = error is not None and error <= target
            status = format_status(is_accurate and score.yaw_known >= MOTION_TARGET)
            rows.append([name, f"yaw error, {label}", f"{error:.3f}°", f"{target}°", status])
        accuracies = {"travel": score.travel_right or 0, "turn": score.turn_right or 0}
        for label, accuracy in accuracies.items():
            cells = f"{label} accuracy", f"{accuracy:.1%}", f"{MOTION_TARGET:.0%}"
            rows.append([name, *cells, format_status(accuracy >= MOTION_TARGET)])
        if (error := score.loop_rotation_error_median_deg) is not None:
            status = format_status(error <= 1)
            rows.append([name, "loop rotation error, median", f"{error:.2f}°", "1°", status])
    print_table("Ego-motion", ["Dataset", "Metric", "Ours", "Target", ""], rows)


def _compute_similarities(name: str, model: str) -> np.ndarray:
    """Return the similarities (3, N) of the positive, negative and hard negative pairs."""
    sequence = load_frames(name)
    pair_sets = sample_evaluation_pairs(np.array([frame.stamp_ns for frame in sequence]))
    with Matcher(model=model) as matcher:
        features = [matcher.encode_image(frame.image) for frame in sequence]
        similarities = [
            [matcher.compute_similarity(features[i], features[j]).value for i, j in pairs]
            for pairs in pair_sets
        ]
    return np.array(similarities)


def _report_pair_accuracy(model: str) -> None:
    rows = []
    for scene, target in zip(SCENE_CATEGORIES, PAIR_ACCURACY_TARGETS, strict=True):
        similarities = {name: _compute_similarities(name, model) for name in scene.sequence_names}
        score = PairAccuracy.from_similarities(np.hstack(list(similarities.values())))
        per_sequence = ", ".join(
            f"{name} {PairAccuracy.from_similarities(values).overall:.1%}"
            for name, values in similarities.items()
        )
        cells = (
            f"{value:.1%}" for value in (score.overall, score.hard, target, scene.paper_accuracy)
        )
        rows.append([scene.name, per_sequence, *cells, format_status(score.overall >= target)])
    header = ["Scene", "Sequences", "Ours", "Hard pairs", "Target", "The paper", ""]
    print_table("Balanced pair accuracy", header, rows)


app = typer.Typer(add_completion=False)


@app.command(help=__doc__)
def main(
    model: Annotated[str, typer.Option(help="ONNX file that replaces the shipped model.")] = "",
    seeds: Annotated[int, typer.Option(min=1, help="Seeds per rendered or modified case.")] = 3,
    workers: Annotated[int, typer.Option(min=1, help="Cases evaluated in parallel.")] = 2,
) -> None:
    report_loop_closures(model, seeds, workers)
    report_room_targets(model)
    report_pose_accuracy(model)
    _report_ego_motion(model)
    _report_pair_accuracy(model)


if __name__ == "__main__":
    run_app(app)
