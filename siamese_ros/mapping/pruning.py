"""Selection of the keyframes that a pruned map retains."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from siamese_ros.mapping import records
from siamese_ros.mapping.contents import MapSnapshot
from siamese_ros.mapping.schema import ENCODINGS, KEYFRAMES, POSES, Table


class KeyframePruner:
    """A pruning order for the keyframes of `snapshot`.

    Each sequence index has one primary keyframe. The redundant keyframes are removed first, in
    order of decreasing similarity. The primary keyframes are then subsampled uniformly.
    """

    def __init__(self, snapshot: MapSnapshot) -> None:
        self._snapshot = snapshot
        self._sequence_indices, self.image_bytes = {}, 0
        for row in snapshot.iter_rows(KEYFRAMES):
            self._sequence_indices[row[0]] = records.get_row_sequence_index(row)
            self.image_bytes += len(records.get_jpeg(row)) + len(records.get_depth_png(row) or b"")
        ids_with_pose = set(map(records.get_pose_keyframe_id, snapshot.iter_rows(POSES)))
        descriptors = {
            row[0]: records.decode_descriptor(row) for row in snapshot.iter_rows(ENCODINGS)
        }
        ids_by_index = defaultdict(list)
        # The primary keyframe is the oldest, preferably with a pose: it has neighbours from the
        # same session, which determine the scale of loop closures.
        for keyframe_id in sorted(self._sequence_indices, key=lambda key: key not in ids_with_pose):
            ids_by_index[self._sequence_indices[keyframe_id]].append(keyframe_id)
        self._primary_ids = [ids_by_index[index][0] for index in sorted(ids_by_index)]
        redundancy: dict[int, float] = {}
        for keyframe_ids in ids_by_index.values():
            redundancy |= _compute_redundancy(keyframe_ids, descriptors)
        self._redundant_ids = sorted(redundancy, key=redundancy.__getitem__)

    def __len__(self) -> int:
        return len(self._sequence_indices)

    def select_keyframes(self, max_count: int) -> dict[int, int]:
        """Select up to `max_count` keyframes, and return consecutive new ids by their old ids."""
        primary_count = len(self._primary_ids)
        if max_count >= primary_count:
            retained_ids = [*self._primary_ids, *self._redundant_ids][:max_count]
        else:
            retained_ids = [
                self._primary_ids[(2 * index + 1) * primary_count // (2 * max_count)]
                for index in range(max_count)
            ]
        return {old_id: new_id for new_id, old_id in enumerate(sorted(retained_ids))}

    def iter_retained_rows(self, table: Table, new_ids: dict[int, int]) -> Iterator[tuple]:
        """Yield the rows of `keyframes` or a feature table that are in `new_ids`, renumbered.

        Sequence indices are compacted, because the sequence filter expects consecutive indices.
        """
        retained_indices = [self._sequence_indices[old_id] for old_id in new_ids]
        removed_indices = np.setdiff1d(list(self._sequence_indices.values()), retained_indices)
        for row in self._snapshot.iter_rows(table):
            if (old_id := row[0]) in new_ids:
                columns = {"id": new_ids[old_id]}
                if table is KEYFRAMES:
                    index = self._sequence_indices[old_id]
                    columns["place"] = index - int(np.searchsorted(removed_indices, index))
                yield table.replace_columns(row, **columns)


def _compute_redundancy(
    keyframe_ids: list[int], descriptors: dict[int, np.ndarray]
) -> dict[int, float]:
    """Score `keyframe_ids[1:]`, which share a sequence index, by farthest-point sampling.

    A score is the maximum cosine similarity to the keyframes that are retained with priority.
    """
    redundancy = dict.fromkeys(keyframe_ids[1:], 1.0)
    encoded_ids = [keyframe_id for keyframe_id in keyframe_ids if keyframe_id in descriptors]
    if len(encoded_ids) > 1:
        vectors = np.array([descriptors[keyframe_id] for keyframe_id in encoded_ids])
        max_similarity, row = np.full(len(encoded_ids), -1.0), 0
        for _ in encoded_ids[1:]:
            max_similarity = np.maximum(max_similarity, vectors @ vectors[row])
            max_similarity[row] = np.inf
            row = int(max_similarity.argmin())
            redundancy[encoded_ids[row]] = float(max_similarity[row])
    return redundancy
