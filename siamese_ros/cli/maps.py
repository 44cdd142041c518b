"""Manage saved maps. No command modifies a map or overwrites a file."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from siamese_ros.cli.map_merge import write_merged_map
from siamese_ros.cli.map_prune import write_pruned_map
from siamese_ros.cli.options import add_settings_options
from siamese_ros.errors import InputError
from siamese_ros.files import create_path_atomically
from siamese_ros.inference import InferenceSettings
from siamese_ros.mapping import landmarks, records
from siamese_ros.mapping.contents import MapSnapshot, open_snapshot
from siamese_ros.mapping.integrity import get_sidecar_path
from siamese_ros.mapping.schema import CONSTRAINTS, ENCODINGS, KEYFRAMES, KEYPOINTS, POSES

log = logging.getLogger(__name__)

app = typer.Typer(help=__doc__, no_args_is_help=True)

MapArgument = Annotated[
    Path, typer.Argument(metavar="MAP", help="A map file, which may be in use.")
]
OutputOption = Annotated[Path, typer.Option(help="The path of the new map.")]


@app.command("info")
def print_info(path: MapArgument) -> None:
    """Validate every row, and print the map's statistics and any corruption as JSON."""
    session_counts, frame_id_counts = Counter[int](), Counter[str]()
    keyframe_ids, sequence_indices, ids_with_depth = set(), set(), set()
    ids_with_keypoints, triangulated_ids = set(), set()
    with open_snapshot(path) as snapshot:
        for row in snapshot.iter_rows(KEYFRAMES):
            keyframe = records.decode_keyframe(row)
            session_counts[keyframe.run] += 1
            frame_id_counts[keyframe.frame_id] += 1
            sequence_indices.add(keyframe.place)
            keyframe_ids.add(keyframe.id)
            if records.get_depth_png(row):
                ids_with_depth.add(keyframe.id)
        for row in snapshot.iter_rows(KEYPOINTS):
            ids_with_keypoints.add(row[0])
            if landmarks.is_triangulated_row(row):
                triangulated_ids.add(row[0])
            if landmarks.has_sensor_depths(row):
                ids_with_depth.add(row[0])
        for _ in snapshot.iter_rows(ENCODINGS):  # Iteration validates the checksums.
            pass
        pose_keyframe_ids = [records.get_pose_keyframe_id(row) for row in snapshot.iter_rows(POSES)]
        constraint_count = sum(1 for _ in snapshot.iter_rows(CONSTRAINTS))
    summary = {
        "format": snapshot.version,
        "bytes": path.stat().st_size,
        "encoder": snapshot.encoder_id,
        "keyframes": session_counts.total(),
        "with_keypoints": len(keyframe_ids & ids_with_keypoints),
        "with_depth": len(keyframe_ids & ids_with_depth),
        "triangulated": len(keyframe_ids & triangulated_ids),
        "with_pose": len(keyframe_ids.intersection(pose_keyframe_ids)),
        "places": len(sequence_indices),
        "poses": len(pose_keyframe_ids),
        "constraints": constraint_count,
        "by_run": session_counts,
        "by_frame_id": dict(frame_id_counts.most_common(16)),
        "lost": sorted(snapshot.corrupt_ids[KEYFRAMES]),
        "damage": snapshot.corruption_message or None,
    }
    print(json.dumps(summary, indent=2))
    _log_corruption(snapshot)


@app.command("repair")
def repair_map(
    path: MapArgument,
    out: Annotated[
        Path | None, typer.Option(help="The new map. For site.db, site.repaired.db by default.")
    ] = None,
) -> None:
    """Copy the valid rows of a corrupt map to a new map, even if a matcher rejects the file."""
    with open_snapshot(path, force=True) as snapshot:
        if snapshot.has_corrupt_structure and not any(snapshot.iter_rows(KEYFRAMES)):
            raise InputError(f"{path} contains no valid keyframe; it may not be a siamese_ros map")
        _write_copy(snapshot, out or path.with_suffix(f".repaired{path.suffix}"))
    _log_corruption(snapshot)


@app.command("export")
def export_map(
    path: MapArgument,
    out: Annotated[Path | None, typer.Option(help="A new file, for a copy of the map.")] = None,
    images: Annotated[
        Path | None, typer.Option(help="A new directory, for images in the layout of `loops`.")
    ] = None,
) -> None:
    """Copy a map consistently, even while a matcher writes to it, or export its images."""
    if bool(out) == bool(images):
        raise InputError("specify either --out, for a copy of the map, or --images, for its images")
    with open_snapshot(path) as snapshot:
        if out:
            _write_copy(snapshot, out)
        if images:
            # The import is deferred, because it loads all bag readers.
            from siamese_ros.cli.map_images import write_images

            with create_path_atomically(images) as temporary_path:
                image_counts = write_images(snapshot.iter_keyframes_with_depth(), temporary_path)
            for subdirectory, image_count in image_counts.items():
                print(f"wrote {image_count} images to {images / subdirectory}")
    _log_corruption(snapshot)


@app.command("merge")
@add_settings_options
def merge_maps(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="MAP MAP...", help="The first map defines the coordinate frame."),
    ],
    out: OutputOption,
    inference: InferenceSettings,
    mask: Annotated[str, typer.Option(help="The matcher's mask, if the maps have one.")] = "",
) -> None:
    """Merge overlapping maps. Maps that do not overlap are rejected."""
    if len(paths) < 2:
        raise InputError(f"expected at least 2 maps, received {len(paths)}")
    with ExitStack() as exit_stack:
        snapshots = [exit_stack.enter_context(open_snapshot(path)) for path in paths]
        with _create_map_file(out) as temporary_path:
            settings = {**asdict(inference), "mask": mask}
            keyframe_count = write_merged_map(snapshots, temporary_path, settings)
    print(f"wrote {keyframe_count} keyframes to {out}")
    for snapshot in snapshots:
        _log_corruption(snapshot)


@app.command("prune")
def prune_map(
    path: MapArgument,
    out: OutputOption,
    max_keyframes: Annotated[
        int | None, typer.Option(min=1, help="The maximum keyframe count.")
    ] = None,
    max_mb: Annotated[float | None, typer.Option(help="The maximum file size in MB.")] = None,
) -> None:
    """Write a smaller map: remove redundant keyframes first, then subsample uniformly."""
    if max_mb is not None and not max_mb > 0:
        raise InputError(f"--max-mb is {max_mb}; expected a size above 0")
    if max_keyframes is None and max_mb is None:
        raise InputError("specify --max-keyframes or --max-mb")
    with open_snapshot(path) as snapshot, _create_map_file(out) as temporary_path:
        keyframe_count = write_pruned_map(snapshot, temporary_path, max_keyframes, max_mb)
    print(f"wrote {keyframe_count} of {snapshot.count_rows(KEYFRAMES)} keyframes to {out}")
    _log_corruption(snapshot)


@contextmanager
def _create_map_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` on success."""
    for journal in (get_sidecar_path(path, "-wal"), get_sidecar_path(path, "-journal")):
        if journal.exists() and not path.exists():
            raise InputError(f"SQLite would apply {journal} to the new map; choose another --out")
    with create_path_atomically(path) as temporary_path:
        yield temporary_path


def _write_copy(snapshot: MapSnapshot, path: Path) -> None:
    with _create_map_file(path) as temporary_path:
        keyframe_count = snapshot.save_as(temporary_path)
    print(f"wrote {keyframe_count} keyframes to {path}")


def _log_corruption(snapshot: MapSnapshot) -> None:
    if snapshot.corruption_message:
        log.warning(snapshot.corruption_message)
