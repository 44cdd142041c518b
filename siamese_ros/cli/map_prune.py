"""Map pruning to a keyframe count or file size. GTSAM is required only if the map has poses."""

import math
from collections.abc import Iterable
from pathlib import Path

from siamese_ros.errors import InputError
from siamese_ros.mapping.contents import MapSnapshot
from siamese_ros.mapping.pruning import KeyframePruner
from siamese_ros.mapping.schema import GRAPH_TABLES, POSES, Table


def write_pruned_map(
    snapshot: MapSnapshot, path: Path, max_keyframes: int | None, max_mb: float | None
) -> int:
    """Write a pruned copy of `snapshot` to `path`, and return its keyframe count.

    The file size is known only after writing, so a file above `max_mb` is rewritten smaller.
    """
    pruner, max_bytes = KeyframePruner(snapshot), math.inf if max_mb is None else max_mb * 1e6
    if not len(pruner):
        raise InputError(f"the map {snapshot.path} contains no keyframes")
    retained_fraction = min(max_bytes / pruner.image_bytes, 1)
    keyframe_count = int(min(max_keyframes or math.inf, len(pruner) * retained_fraction))
    while keyframe_count:
        _write_subset(snapshot, pruner, pruner.select_keyframes(keyframe_count), path)
        if (file_size := path.stat().st_size) <= max_bytes:
            return keyframe_count
        path.unlink()
        keyframe_count = int(0.99 * keyframe_count * max_bytes / file_size)
    raise InputError(f"--max-mb is {max_mb}, which is too small for one keyframe")


def _write_subset(
    snapshot: MapSnapshot, pruner: KeyframePruner, new_ids: dict[int, int], path: Path
) -> None:
    graph_rows: dict[Table, list[tuple]] = {table: [] for table in GRAPH_TABLES}
    if any(snapshot.iter_rows(POSES)):
        from siamese_ros.localisation.pruning import build_pruned_rows

        graph_rows = build_pruned_rows(snapshot, new_ids)

    def get_rows(table: Table) -> Iterable[tuple]:
        if table in graph_rows:
            return graph_rows[table]
        return pruner.iter_retained_rows(table, new_ids)

    with snapshot.open_output(path) as db:
        snapshot.copy_to(db, get_rows)
