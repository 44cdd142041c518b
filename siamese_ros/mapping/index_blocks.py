"""Blocks that cache sequence indices and descriptors, so that opening a map reads few rows."""

import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from siamese_ros.mapping import records, schema
from siamese_ros.mapping.schema import BLOCKS, ENCODINGS, KEYFRAMES, READ_ERRORS

BLOCK_SIZE = 256  # keyframe ids per block
_COLUMN_DTYPES = ("<i8", "<i8", "<f4")


@dataclass(frozen=True, eq=False)
class IndexBlock:
    """Ascending keyframe ids (N,), with their sequence indices (N,) and descriptors (N, D)."""

    ids: np.ndarray
    sequence_indices: np.ndarray
    descriptors: np.ndarray

    @classmethod
    def from_entries(cls, entries: Iterable[tuple[int, int, np.ndarray]]) -> "IndexBlock":
        """Build a block from (keyframe id, sequence index, descriptor) tuples."""
        columns = list(zip(*entries, strict=True)) or [(), (), ()]
        return cls(*map(np.array, columns, _COLUMN_DTYPES))


def get_id_range(block_id: int, next_keyframe_id: int) -> range:
    """Return the keyframe ids below `next_keyframe_id` that block `block_id` covers."""
    return range(block_id * BLOCK_SIZE, min((block_id + 1) * BLOCK_SIZE, next_keyframe_id))


def decode_block(row: tuple | None, encoder_id: str) -> IndexBlock | None:
    """Deserialise a row of `blocks`. Return None if it is absent or not from `encoder_id`."""
    if not row or row[1] != encoder_id:
        return None
    ids, sequence_indices, descriptors = map(np.frombuffer, row[2:5], _COLUMN_DTYPES)
    return IndexBlock(ids, sequence_indices, descriptors.reshape(len(ids), -1))


def save_blocks(
    db: sqlite3.Connection, block_ids: Iterable[int], prebuilt_blocks: dict[int, IndexBlock]
) -> None:
    """Save `prebuilt_blocks`, and those of `block_ids` that are full and have only valid rows.

    Errors are suppressed, because a missing block only makes opening the map slower.
    """
    for block_id in sorted({*block_ids, *prebuilt_blocks}):
        with suppress(*READ_ERRORS):
            ids = get_id_range(block_id, schema.read_next_id(db, KEYFRAMES.name))
            if len(ids) != BLOCK_SIZE:
                continue
            if block := prebuilt_blocks.get(block_id) or _build_block(db, ids):
                # Raises if the old row is corrupt: replacing it could free pages of other rows.
                BLOCKS.read_row(db, block_id)
                columns = (array.tobytes() for array in vars(block).values())
                row = schema.append_checksum(block_id, schema.read_encoder_id(db), *columns)
                BLOCKS.write_row(db, row, "REPLACE")


def _build_block(db: sqlite3.Connection, keyframe_ids: range) -> IndexBlock | None:
    entries = []
    for keyframe_id in keyframe_ids:
        keyframe_row = KEYFRAMES.read_row(db, keyframe_id)
        encoding_row = ENCODINGS.read_row(db, keyframe_id)
        if bool(keyframe_row) != bool(encoding_row):
            return None
        if keyframe_row and encoding_row:
            sequence_index = records.get_row_sequence_index(keyframe_row)
            entries.append((keyframe_id, sequence_index, records.decode_descriptor(encoding_row)))
    return IndexBlock.from_entries(entries) if entries else None
