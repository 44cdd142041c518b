"""Measure how opening and matching times scale with the map size, on one core."""

import os
import sqlite3
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer

from benchmarks.figures import Row, format_status, print_table
from benchmarks.map_care import render_route, run_map_command
from benchmarks.speed import load_full_size_kitti
from siamese_ros.cli.running import run_app
from siamese_ros.evaluation.cases import load_frames
from siamese_ros.geometry.rotations import BODY_FROM_OPTICAL
from siamese_ros.geometry.se3 import se3_exp
from siamese_ros.localisation import Localiser
from siamese_ros.localisation.graph_storage import GraphFile
from siamese_ros.localisation.odometry import compute_default_covariance
from siamese_ros.localisation.pose_graph import Constraint, Node
from siamese_ros.mapping.keyframe_database import KeyframeDatabase
from siamese_ros.mapping.records import KeyframeRecord
from siamese_ros.matching import Keyframe, Matcher
from siamese_ros.simulation import sequences

_BASELINE_KEYFRAME_COUNT = 1000
_CHUNK_FRAME_COUNT = 100
_MAX_DISK_KB = 1.5 * 43  # relative to a keyframe of format 2


def _open_matcher(path: Path, read_only: bool = False) -> Matcher:
    return Matcher(map_path=str(path), read_only=read_only, backend="onnxruntime")


def populate_map(path: Path, keyframe_count: int) -> None:
    """Grow a map to `keyframe_count` with kitti_09 features, made distinct by random sign flips."""
    rng = np.random.default_rng(0)
    with _open_matcher(path) as matcher:
        index_offset = matcher.map.max_sequence_index + 16
        encodings = [matcher.encode_image(frame.image) for frame in load_frames("kitti_09")]
        keypoints = [matcher.keypoint_extractor.extract_keypoints(item.grey) for item in encodings]
        for index in range(matcher.map.next_id, keyframe_count):
            features = encodings[index % len(encodings)]
            signs = np.where(rng.random(features.patches.shape[1]) < 0.15, -1, 1).astype(np.float32)
            features = replace(
                features,
                patches=features.patches * signs,
                descriptor=features.descriptor * np.tile(signs, 2),
            )
            keyframe = Keyframe(index, 0, index, index, "", index_offset + index, None)
            matcher.map.add_keyframe(
                KeyframeRecord(keyframe, features, None, keypoints[index % len(keypoints)])
            )


def _add_missing_poses(path: Path) -> None:
    """Extend the pose graph by an odometry chain over all keyframes that have no pose."""
    increment = se3_exp(np.array([0, 0, 1e-4, 1, 0, 0]))
    with _open_matcher(path) as matcher:
        storage, covariance = GraphFile(matcher.map), compute_default_covariance(increment)
        graph = storage.graph
        for index in range(len(graph.node_by_keyframe), matcher.map.next_id):
            pose = graph.poses[-1] @ increment
            node_id = graph.add_node(Node(0, index, index, index, BODY_FROM_OPTICAL), pose)
            graph.add_constraint(Constraint(node_id - 1, node_id, increment, covariance))
        storage.save()


def _measure_cpu_time_s(function: Callable[..., object], *arguments: object) -> float:
    start_s = time.process_time()
    function(*arguments)
    return time.process_time() - start_s


def _benchmark_pose_graphs(keyframe_counts: Sequence[int], directory: Path) -> Iterator[Row]:
    """Time opening, pruning and merging. The large map's first 40 frames overlap the small map."""
    route, output_path = render_route(sequences.make_block_sequence()), directory / "out.db"
    small_path = route.build_map(range(185, 225), directory / "small.db")
    for count in keyframe_counts:
        large_path = route.build_map(range(40), directory / "large.db")
        populate_map(large_path, count)
        _add_missing_poses(large_path)
        open_s = _measure_cpu_time_s(lambda path: Localiser(map_path=str(path)).close(), large_path)
        row = [f"{count:,}", f"{open_s:.1f}"]
        commands: list[tuple] = [
            ("prune", large_path, "--max-keyframes", count // 2),
            ("merge", large_path, small_path),
        ]
        if count == _BASELINE_KEYFRAME_COUNT:
            commands.append(("merge", small_path, large_path))
        for arguments in commands:
            elapsed_s = _measure_cpu_time_s(run_map_command, *arguments, "--out", output_path)
            row.append(f"{elapsed_s:.1f}")
            output_path.unlink()
        large_path.unlink()
        yield row if count == _BASELINE_KEYFRAME_COUNT else [*row, ""]


def _measure_open_time_s(path: Path, cached: bool) -> float:
    """Return the wall time to construct a `Matcher`. Unless `cached`, evict `path` beforehand."""
    if not cached:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start_s = time.perf_counter()
    with _open_matcher(path):
        return time.perf_counter() - start_s


def _measure_keyframe_memory_kb(path: Path) -> float:
    with _open_matcher(path, read_only=True) as matcher:
        tracemalloc.start()
        database = KeyframeDatabase(matcher.map.store)
        allocated_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    return allocated_bytes / 1000 / len(database)


def _benchmark_matching(paths: list[Path]) -> list[tuple[float, int]]:
    """Return the mean CPU time per frame in ms, and the closure count, for every map in `paths`.

    The maps are timed in interleaved chunks, so that transient system load affects all of them.
    """
    inputs = load_full_size_kitti()
    times_s, closure_counts = [0.0] * len(paths), [0] * len(paths)
    with ExitStack() as stack:
        matchers = [stack.enter_context(_open_matcher(path)) for path in paths]
        for chunk_start in range(0, len(inputs), _CHUNK_FRAME_COUNT):
            for index, matcher in enumerate(matchers):
                start_s = time.process_time()
                for arguments in inputs[chunk_start : chunk_start + _CHUNK_FRAME_COUNT]:
                    closure_counts[index] += len(matcher.process(*arguments).loops)
                times_s[index] += time.process_time() - start_s
    means_ms = [1000 * time_s / len(inputs) for time_s in times_s]
    return list(zip(means_ms, closure_counts, strict=True))


def _measure_unindexed_open_time_s(path: Path) -> float:
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("DROP TABLE blocks")
    return _measure_open_time_s(path, cached=False)


def _benchmark_map_sizes(keyframe_counts: Sequence[int], directory: Path) -> Iterator[Row]:
    paths = [directory / f"{index}.db" for index in range(len(keyframe_counts))]
    storage_results = []
    for path, count in zip(paths, keyframe_counts, strict=True):
        populate_map(path, count)
        cold_s = _measure_open_time_s(path, cached=False)
        cached_s = _measure_open_time_s(path, cached=True)
        memory_kb, disk_kb = _measure_keyframe_memory_kb(path), path.stat().st_size / 1000 / count
        storage_results.append((cold_s, cached_s, memory_kb, disk_kb))
    matching_results = _benchmark_matching(paths)
    baseline_ms = matching_results[0][0]
    for path, count, storage_result, (mean_ms, closure_count) in zip(
        paths, keyframe_counts, storage_results, matching_results, strict=True
    ):
        (cold_s, _, memory_kb, disk_kb), ratio = storage_result, mean_ms / baseline_ms
        status = format_status(
            cold_s <= 2 and ratio <= 1.5 and memory_kb <= 2 and disk_kb <= _MAX_DISK_KB
        )
        values = *storage_result, mean_ms, ratio, _measure_unindexed_open_time_s(path)
        yield [f"{count:,}", *(f"{value:.2f}" for value in values), str(closure_count), status]


app = typer.Typer(add_completion=False)


@app.command(help=__doc__)
def main(
    largest: Annotated[
        int, typer.Option(help="Keyframe count of the largest map, at 65 KB of disk per keyframe.")
    ] = 100_000,
) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    cv2.setNumThreads(1)
    keyframe_counts = _BASELINE_KEYFRAME_COUNT, largest // 10, largest
    with tempfile.TemporaryDirectory() as directory:
        rows = list(_benchmark_map_sizes(keyframe_counts, Path(directory)))
    header = [
        "Keyframes",
        "Opening s (2)",
        "Cached s",
        "Memory KB (2)",
        "Disk KB (64.5)",
        "Mean ms",
    ]
    header += ["Ratio (1.5)", "From 0.2.0, once, s", "Loops", ""]
    print_table("kitti_00 on a saved map. Targets in brackets", header, rows)
    with tempfile.TemporaryDirectory() as directory:
        rows = list(_benchmark_pose_graphs(keyframe_counts, Path(directory)))
    header = ["Keyframes", "Opening a Localiser", "Pruning to half", "Merging 40 in", "Into 40"]
    print_table("With a pose graph, CPU time in seconds", header, rows)


if __name__ == "__main__":
    run_app(app)
