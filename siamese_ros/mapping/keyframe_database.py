"""The keyframe database: retrieval by global descriptor and by sequence index."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from itertools import islice

import cv2
import numpy as np

from siamese_ros.mapping.index_blocks import IndexBlock
from siamese_ros.mapping.landmarks import Keypoints
from siamese_ros.mapping.records import KeyframeRecord
from siamese_ros.mapping.storage import KeyframeStore

_MAX_EXACT_SEARCH_SIZE = 4096
_HAMMING_SHORTLIST_SIZE = 512
_SHORTLIST_SIZE = 64
_NEAREST_COUNT = 3
_SEGMENT_COUNT = 4
_SUPPRESSION_RADIUS = 8  # sequence indices
_KEYPOINT_CACHE_SIZE = 32


class KeyframeDatabase:
    """An in-memory index of the descriptors in `store`. Queries return only readable keyframes.

    A localiser sets `triangulate`, which returns the depths (N,) of a keyframe's keypoints, or
    None if it cannot yet.
    """

    def __init__(self, store: KeyframeStore) -> None:
        self.store = store
        self.load_patches = lru_cache(maxsize=96)(store.load_patches)
        self.load_image = lru_cache(maxsize=4)(store.load_image)
        self.triangulate: Callable[[int], np.ndarray | None] = lambda _: None
        self._keypoints: dict[int, Keypoints] = {}  # a cache, with the least recently used first
        self.max_sequence_index = 0
        self._ids: list[int] = []  # ascending keyframe ids, one per row of the arrays below
        self._descriptors = np.empty((0, 0), np.float32)
        self._sign_bits = np.empty((0, 0), np.uint8)
        self._sequence_indices = np.empty(0, np.int64)
        self._rows_by_sequence_index: dict[int, list[int]] = defaultdict(list)
        self._corrupt_rows: set[int] = set()
        for block in store.iter_index_blocks():
            self._append_block(block)

    def __len__(self) -> int:
        return len(self._ids) - len(self._corrupt_rows)

    @property
    def next_id(self) -> int:
        """The id of the next keyframe."""
        return self.store.next_id

    def add_keyframe(self, record: KeyframeRecord) -> bool:
        """Add `record`, whose keyframe id must be `next_id`. Return whether it was accepted."""
        if is_accepted := self.store.insert_record(record):
            entry = record.keyframe.id, record.keyframe.place, record.features.descriptor
            self._append_block(IndexBlock.from_entries([entry]))
        return is_accepted

    def load_keypoints(self, keyframe_id: int) -> Keypoints:
        """Return the keypoints of `keyframe_id`, with the depths that are known so far."""
        cache = self._keypoints
        if keyframe_id in cache:
            cache[keyframe_id] = cache.pop(keyframe_id)
        else:
            cache[keyframe_id] = self.store.load_keypoints(keyframe_id)
            if len(cache) > _KEYPOINT_CACHE_SIZE:
                del cache[next(iter(cache))]
        return cache[keyframe_id]

    def load_landmarks(self, keyframe_id: int) -> Keypoints:
        """Return the keypoints of `keyframe_id`, triangulated once if no sensor gave depths."""
        keypoints = self.load_keypoints(keyframe_id)
        if keypoints.is_triangulated or keypoints.depths_m.any():
            return keypoints
        depths_m = self.triangulate(keyframe_id)
        if depths_m is not None:
            keypoints = self.store.save_triangulated_depths(keyframe_id, keypoints, depths_m)
            self._keypoints[keyframe_id] = keypoints
        return keypoints

    def set_sequence_index(self, keyframe_id: int, sequence_index: int) -> None:
        """Assign `sequence_index` to keyframe `keyframe_id`, unless it is corrupt."""
        row = bisect_left(self._ids, keyframe_id)
        if sequence_index != self._sequence_indices[row] and row not in self._corrupt_rows:
            self._rows_by_sequence_index[self.get_sequence_index(keyframe_id)].remove(row)
            self._rows_by_sequence_index[sequence_index].append(row)
            self._sequence_indices[row] = sequence_index
            self.store.set_sequence_index(keyframe_id, sequence_index)

    def clear(self) -> None:
        """Remove all keyframes from the index. Their ids and sequence indices are not reused."""
        self.store.discard_temporary_data()
        for container in (self._ids, self._rows_by_sequence_index, self._corrupt_rows):
            container.clear()

    def _append_block(self, block: IndexBlock) -> None:
        sign_bits = np.packbits(block.descriptors > 0, axis=1)
        start, stop = len(self._ids), len(self._ids) + len(block.ids)
        if stop > len(self._sequence_indices):
            # Resizing in place avoids a second copy of a large map in memory.
            capacity = stop + max(256, stop // 8)
            self._descriptors.resize((capacity, block.descriptors.shape[1]), refcheck=False)
            self._sign_bits.resize((capacity, sign_bits.shape[1]), refcheck=False)
            self._sequence_indices.resize(capacity, refcheck=False)
        self._descriptors[start:stop], self._sign_bits[start:stop] = block.descriptors, sign_bits
        self._sequence_indices[start:stop] = block.sequence_indices
        self.max_sequence_index = max(int(block.sequence_indices.max()), self.max_sequence_index)
        for row, sequence_index in enumerate(block.sequence_indices.tolist(), start):
            self._rows_by_sequence_index[sequence_index].append(row)
        self._ids += block.ids.tolist()

    def _validate_row(self, row: int) -> bool:
        """Return whether the keyframe at `row` is readable, and remove it from the index if not.

        The keyframes of a large map are first read here.
        """
        if row not in self._corrupt_rows and not self.store.can_read(self._ids[row]):
            self._corrupt_rows.add(row)
            self._rows_by_sequence_index[int(self._sequence_indices[row])].remove(row)
        return row not in self._corrupt_rows

    def get_sequence_index(self, keyframe_id: int) -> int:
        """Return the sequence index of keyframe `keyframe_id`."""
        return int(self._sequence_indices[bisect_left(self._ids, keyframe_id)])

    def count_keyframes_at(self, sequence_index: int) -> int:
        """Return the count of keyframes that have `sequence_index`."""
        return len(self._rows_by_sequence_index.get(sequence_index, ()))

    def find_candidates(self, descriptor: np.ndarray, id_limit: int, count: int = 0) -> list[int]:
        """Return the ascending ids, all below `id_limit`, of the keyframes nearest to `descriptor`.

        These are the `count` nearest neighbours, at least `_NEAREST_COUNT`, and the nearest in
        `_SEGMENT_COUNT` trajectory segments, by non-maximum suppression over the sequence index.
        A large map is prefiltered by the Hamming distance between the descriptors' sign bits.
        """
        row_count = bisect_left(self._ids, id_limit)
        rows, descriptors = np.arange(row_count), self._descriptors[:row_count]
        if row_count > _MAX_EXACT_SEARCH_SIZE:
            query_bits, map_bits = np.packbits(descriptor > 0)[None], self._sign_bits[:row_count]
            _, (rows,) = cv2.batchDistance(
                query_bits,
                map_bits,
                cv2.CV_32S,
                normType=cv2.NORM_HAMMING,
                K=_HAMMING_SHORTLIST_SIZE,
            )
            descriptors = descriptors[rows]
        if not row_count:
            return []
        distances = -(descriptors @ descriptor)
        shortlist = distances.argpartition(min(_SHORTLIST_SIZE, len(rows) - 1))[:_SHORTLIST_SIZE]
        rows = rows[shortlist[distances[shortlist].argsort(kind="stable")]]
        candidate_rows = set(self._take_valid_rows(rows, max(count, _NEAREST_COUNT)))
        for _ in range(_SEGMENT_COUNT):
            if not (best_rows := self._take_valid_rows(rows, 1)):
                break
            candidate_rows.update(best_rows)
            index_offsets = self._sequence_indices[rows] - self._sequence_indices[best_rows]
            rows = rows[np.abs(index_offsets) > _SUPPRESSION_RADIUS]
        return [self._ids[row] for row in sorted(candidate_rows)]

    def find_nearest_at(
        self, sequence_index: int, descriptor: np.ndarray, id_limit: int
    ) -> int | None:
        """Return the id of the keyframe at `sequence_index` that is nearest to `descriptor`.

        Ids below `id_limit` take precedence. The result is None if the index has no keyframes.
        """
        # The list is copied, because validation removes corrupt rows from it.
        rows = self._rows_by_sequence_index.get(sequence_index, []).copy()
        rows = list(filter(self._validate_row, rows))
        rows = [row for row in rows if self._ids[row] < id_limit] or rows
        if not rows:
            return None
        return self._ids[rows[(self._descriptors[rows] @ descriptor).argmax()]]

    def _take_valid_rows(self, rows: np.ndarray, max_count: int) -> list[int]:
        return list(islice(filter(self._validate_row, rows.tolist()), max_count))
