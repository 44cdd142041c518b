"""Measure the position error, recall and cold-start success rate of merged and pruned maps."""

import io
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.figures import Row, print_table
from siamese_ros.arrays import convert_to_grey
from siamese_ros.cli import maps
from siamese_ros.errors import InputError
from siamese_ros.evaluation import cases
from siamese_ros.evaluation.datasets import get_data_path
from siamese_ros.evaluation.localisation_replay import OdometryReading, replay_with_odometry
from siamese_ros.evaluation.metrics import align_positions, compute_position_rmse_m
from siamese_ros.evaluation.replay import replay_frames
from siamese_ros.io.frames import Frame
from siamese_ros.io.trajectories import read_poses
from siamese_ros.localisation import Localiser
from siamese_ros.matching import LoopClosure, Matcher
from siamese_ros.simulation import sequences
from siamese_ros.simulation.odometry import compute_body_poses, simulate_odometry

_COLD_START_COUNT = 25
_COLD_START_TIMEOUT_FRAMES = 100


@dataclass(frozen=True)
class Route:
    """Frames stamped by index, ground-truth positions (N, 3), and optional odometry (N, 4, 4).

    A match within `match_radius_m` of its query is a true positive.
    """

    frames: list[Frame]
    true_positions: np.ndarray
    odometry: np.ndarray | None
    match_radius_m: float

    def build_map(self, indices: Sequence[int], map_path: Path) -> Path:
        """Map the frames at `indices`, with odometry relative to the first. Return `map_path`."""
        frames = [self.frames[index] for index in indices]
        with Localiser(map_path=str(map_path)) as localiser:
            if self.odometry is None:
                replay_frames(localiser.matcher, frames)
            else:
                poses = np.linalg.inv(self.odometry[indices[0]]) @ self.odometry[indices]
                replay_with_odometry(
                    localiser, frames, lambda index, _: OdometryReading(poses[index])
                )
        return map_path

    def load_positions(self, map_path: Path) -> np.ndarray:
        """Return the frames' positions (N, 3) in the map, or NaN for frames without a node."""
        positions = np.full(self.true_positions.shape, np.nan)
        with Localiser(map_path=str(map_path), read_only=True) as localiser:
            for node, pose in zip(localiser.graph.nodes, localiser.graph.poses, strict=True):
                positions[node.stamp_ns // sequences.PERIOD_NS] = pose[:3, 3]
        return positions


def _make_route(
    frames: list[Frame], poses: np.ndarray, odometry: np.ndarray | None, match_radius_m: float
) -> Route:
    restamped_frames = [
        replace(frame, stamp_ns=index * sequences.PERIOD_NS, depth=None)
        for index, frame in enumerate(frames)
    ]
    return Route(restamped_frames, poses[:, :3, 3], odometry, match_radius_m)


def render_route(sequence: sequences.SyntheticSequence) -> Route:
    """Render `sequence`, and simulate drifting odometry for it."""
    frames = [Frame(convert_to_grey(frame.image), 0, sequence.camera) for frame in sequence]
    ground_truth = compute_body_poses(sequence.poses)
    return _make_route(frames, ground_truth, simulate_odometry(ground_truth), match_radius_m=15)


def load_route(name: str, match_radius_m: float, *sessions: str) -> Route:
    """Load the recorded sequence `name`, or the concatenation of its `sessions`."""
    frames: list[Frame] = []
    poses = []
    for session_name in [f"{name}/{session}" for session in sessions] or [name]:
        session_frames = cases.load_frames(session_name)
        frames += session_frames
        if (path := get_data_path("sequences", session_name) / "odometry.txt").exists():
            session_poses = read_poses(path).interpolate_poses(
                [frame.stamp_ns for frame in session_frames]
            )
            poses += [np.vstack([pose, (0, 0, 0, 1)]) for pose in session_poses]
    odometry = np.array(poses) if poses else None
    return _make_route(frames, cases.load_true_poses(name), odometry, match_radius_m)


def run_map_command(*arguments: object) -> str:
    """Run `siamese-ros map` with `arguments` in this process, and return its standard output."""
    with redirect_stdout(io.StringIO()) as stdout:
        maps.app([str(argument) for argument in arguments], standalone_mode=False)
    return stdout.getvalue()


def evaluate_merging(name: str, route: Route, first: range, second: range, directory: Path) -> Row:
    """Map the frame ranges `first` and `second` separately, merge the maps, and return RMS errors.

    The errors are those of the two input maps, of the second after aligning only the first to the
    ground truth, and of the merged map.
    """
    paths = [route.build_map(part, directory / f"{name} {part}.db") for part in (first, second)]
    errors_m = [
        compute_position_rmse_m(route.load_positions(path), route.true_positions) for path in paths
    ]
    merged_path = directory / f"{name} merged.db"
    try:
        stdout = run_map_command("merge", *paths, "--out", merged_path)
    except InputError as error:
        return [name, str(error).split(": ")[1].split(". ")[0], "", "", "", ""]
    positions = route.load_positions(merged_path)
    in_second = np.isin(np.arange(len(positions)), second)[:, None]
    aligned_positions = align_positions(
        positions, np.where(in_second, np.nan, route.true_positions)
    )
    squared_errors = np.square(aligned_positions - route.true_positions).sum(axis=1)
    errors_m.append(np.sqrt(np.nanmean(squared_errors[second])))
    errors_m.append(compute_position_rmse_m(positions, route.true_positions))
    overlap_summary = stdout.split(": ")[1].split("\n")[0]
    return [name, overlap_summary, *(f"{error_m:.2f}" for error_m in errors_m)]


def _format_success_rate(true_count: int, false_count: int, trial_count: int) -> str:
    rate = f"{true_count / trial_count:.0%}"
    return f"{rate}, {false_count} false" if false_count else rate


def _score_closures(route: Route, closures: list[LoopClosure], trial_count: int) -> str:
    stamps_ns = [(closure.query_stamp_ns, closure.match.stamp_ns) for closure in closures]
    indices = np.array(stamps_ns, int).reshape(-1, 2).T // sequences.PERIOD_NS
    query_positions, match_positions = route.true_positions[indices]
    distances_m = np.linalg.norm(query_positions - match_positions, axis=1)
    true_count = (distances_m <= route.match_radius_m).sum()
    false_count = (distances_m > 2.5 * route.match_radius_m).sum()
    return _format_success_rate(true_count, false_count, trial_count)


def _evaluate_recall(route: Route, map_path: Path, queries: range) -> str:
    with Matcher(map_path=str(map_path), read_only=True) as matcher:
        entries = replay_frames(matcher, [route.frames[index] for index in queries]).entries
    return _score_closures(route, [entry.loop for entry in entries if entry.loop], len(queries))


def _evaluate_moving_starts(route: Route, map_path: Path, queries: range) -> str:
    """Return the success rate of cold starts in motion, and their median latency in frames."""
    closures, latencies = [], []
    last_start = queries[-1] - _COLD_START_TIMEOUT_FRAMES
    with Matcher(map_path=str(map_path), read_only=True) as matcher:
        for start in np.linspace(queries[0], last_start, _COLD_START_COUNT).astype(int):
            matcher.reset()
            for frame in route.frames[start : start + _COLD_START_TIMEOUT_FRAMES]:
                result = matcher.process(frame.image, frame.stamp_ns, frame.camera)
                if result.loops:
                    closures.append(result.loops[-1])
                    latencies.append(result.frame + 1)
                    break
    return f"{_score_closures(route, closures, _COLD_START_COUNT)} in {np.median(latencies):.0f}"


def _evaluate_stationary_starts(route: Route, map_path: Path, queries: range) -> str:
    """Return the success rate of cold starts from ten noisy copies of one frame."""
    if route.odometry is None:
        return ""
    positions, rng = route.load_positions(map_path), np.random.default_rng(0)
    true_count = false_count = 0
    with Localiser(map_path=str(map_path), read_only=True) as localiser:
        for start in np.linspace(queries[0], queries[-1], _COLD_START_COUNT).astype(int):
            localiser.reset()
            frame = route.frames[start]
            for step in range(10):
                image = (frame.image + rng.normal(0, 1.5, frame.image.shape)).clip(0, 255)
                result = localiser.process(
                    image.astype(np.uint8), step * 10**8, np.eye(4), frame.camera
                )
                if (pose := result.map_from_base) is not None:
                    nearest = np.nanargmin(np.linalg.norm(positions - pose[:3, 3], axis=1))
                    offset = route.true_positions[nearest] - route.true_positions[start]
                    if np.linalg.norm(offset) <= route.match_radius_m:
                        true_count += 1
                    else:
                        false_count += 1
                    break
    return _format_success_rate(true_count, false_count, _COLD_START_COUNT)


def evaluate_pruning(
    name: str, route: Route, map_indices: range, queries: range, directory: Path
) -> Iterator[Row]:
    """Evaluate the frames `queries` in the full map, and after pruning to a half and a quarter."""
    full_path = route.build_map(map_indices, directory / f"{name}.db")
    full_count = json.loads(run_map_command("info", full_path))["keyframes"]
    for count in (full_count, full_count // 2, full_count // 4):
        path = full_path if count == full_count else directory / f"{name} {count}.db"
        if path != full_path:
            run_map_command("prune", full_path, "--out", path, "--max-keyframes", count)
        info = json.loads(run_map_command("info", path))
        yield [
            name,
            *(str(info[key]) for key in ("keyframes", "poses", "constraints")),
            _evaluate_recall(route, path, queries),
            _evaluate_moving_starts(route, path, queries),
            _evaluate_stationary_starts(route, path, queries),
        ]


def main() -> None:
    """Run the merging and pruning benchmarks, and print the results."""
    block = render_route(sequences.make_multi_lap_sequence(count=4))
    alberta = load_route("alberta", 10, "day", "evening")
    kitti, garage = load_route("kitti_00", 15), load_route("garage_laps", 7)
    lap_length, kitti_split = len(block.frames) // 4, len(kitti.frames) // 2
    garage_split = len(garage.frames) * 3 // 4
    # A case is a name, a route and two frame ranges: two maps to merge, or a map and its queries.
    block_ranges = range(lap_length * 2 // 3), range(lap_length * 3 // 2, lap_length * 9 // 4)
    merging_cases = [
        ("Rendered block", block, *block_ranges),
        ("kitti_00", kitti, range(kitti_split), range(kitti_split, 2 * kitti_split)),
    ]
    pruning_cases = [
        ("Rendered block", block, range(3 * lap_length), range(3 * lap_length, 4 * lap_length)),
        ("garage_laps", garage, range(garage_split), range(garage_split, len(garage.frames))),
        ("alberta", alberta, range(320), range(320, 640)),
    ]
    with tempfile.TemporaryDirectory() as directory:
        rows = [evaluate_merging(*case, Path(directory)) for case in merging_cases]
        header = ["Case", "", "First", "Second", "Second, in the first's frame", "Both"]
        print_table("Merged maps: RMS error in metres", header, rows)
        rows = [row for case in pruning_cases for row in evaluate_pruning(*case, Path(directory))]
    header = ["Case", "Keyframes", "Poses", "Constraints"]
    header += ["Recall", "Moving, in frames", "Stationary"]
    print_table("Pruned maps", header, rows)


if __name__ == "__main__":
    main()
