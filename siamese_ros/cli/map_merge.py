"""Incremental map merging. GTSAM is required only if a map after the first has poses."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from siamese_ros.cli.running import track_progress
from siamese_ros.errors import InputError
from siamese_ros.mapping.contents import MapSnapshot
from siamese_ros.mapping.merging import MergeOffsets, append_keyframes
from siamese_ros.mapping.schema import KEYFRAMES, POSES
from siamese_ros.matching import Matcher
from siamese_ros.matching.map_overlap import (
    MIN_SHARED_KEYFRAMES,
    NoOverlapError,
    assign_sequence_indices,
    find_inter_map_closures,
)


def write_merged_map(snapshots: list[MapSnapshot], path: Path, settings: dict[str, Any]) -> int:
    """Merge `snapshots` into the new file `path`, and return its keyframe count.

    A map that overlaps none of the merged maps is retried after the remaining ones.
    """
    first, *pending = snapshots
    keyframe_count, merged_paths = first.save_as(path), [first.path]
    while pending:
        failures = {}
        for source in pending:
            try:
                keyframe_count += _merge_map(source, path, settings)
                merged_paths.append(source.path)
            except NoOverlapError as error:
                failures[source] = (
                    f"{source.path} into {', '.join(map(str, merged_paths))}: {error}"
                )
        if len(failures) == len(pending):
            raise InputError(
                f"cannot merge {'; nor '.join(failures.values())}. Nothing was written. Record a "
                "route segment that both maps cover, with the same heading, and merge again"
            )
        pending = list(failures)
    return keyframe_count


def _merge_map(source: MapSnapshot, target_path: Path, settings: dict[str, Any]) -> int:
    """Merge `source` into the map at `target_path`, and return the count of added keyframes."""
    with Matcher(map_path=str(target_path), read_only=True, **settings) as matcher:
        offsets = MergeOffsets.from_database(matcher.map, matcher.run)
        matches, alignment = {}, None
        if any(source.iter_rows(POSES)):
            from siamese_ros.localisation.merging import MapAlignment

            alignment = MapAlignment(matcher.map, source, offsets)
        rows = track_progress(source.iter_keyframes_with_depth(), source.count_rows(KEYFRAMES))
        for match in find_inter_map_closures(matcher, rows):
            matches[match.keyframe_id] = replace(match.loop, inlier_points=np.empty((0, 2, 2)))
            if alignment:
                alignment.add_observation(match)
        if (
            shared_count := len({loop.match.id for loop in matches.values()})
        ) < MIN_SHARED_KEYFRAMES:
            message = (
                f"they share {shared_count} keyframes; expected at least {MIN_SHARED_KEYFRAMES}"
            )
            raise NoOverlapError(message if shared_count else "they do not overlap")
        graph_rows = alignment.build_rows() if alignment else {}
        rejected_ids = alignment.rejected_keyframe_ids if alignment else set()
        matches = {key: loop for key, loop in matches.items() if key not in rejected_ids}
    with source.open_output(target_path) as db:
        encoder = matcher.map.store.encoder
        keyframe_count = append_keyframes(
            db, source, offsets, assign_sequence_indices(matches), encoder
        )
        with db:
            db.execute("BEGIN")
            for (table, _), row in graph_rows.items():
                table.write_row(db, row)
    print(f"{source.path}: {len(matches)} of its {keyframe_count} keyframes overlap")
    return keyframe_count
