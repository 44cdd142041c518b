"""Appending of a source map's keyframes to a target map."""

import sqlite3
from dataclasses import dataclass

from siamese_ros.mapping import index_blocks, records, schema
from siamese_ros.mapping.contents import MapSnapshot
from siamese_ros.mapping.keyframe import SESSION_INDEX_GAP
from siamese_ros.mapping.keyframe_database import KeyframeDatabase
from siamese_ros.mapping.migrations import KeyframeEncoder, reencode_keyframes
from siamese_ros.mapping.schema import ENCODINGS, KEYFRAMES, KEYPOINTS


@dataclass(frozen=True)
class MergeOffsets:
    """The offsets added to the source map's ids and indices, so that they follow the target's."""

    keyframe_id: int
    session_id: int
    sequence_index: int

    @classmethod
    def from_database(cls, database: KeyframeDatabase, next_session_id: int) -> "MergeOffsets":
        """Return the offsets for the target `database`, which must have just been opened."""
        sequence_index = database.max_sequence_index + SESSION_INDEX_GAP
        return cls(database.next_id, next_session_id, sequence_index)


def append_keyframes(
    db: sqlite3.Connection,
    source: MapSnapshot,
    offsets: MergeOffsets,
    matched_indices: dict[int, int],
    encoder: KeyframeEncoder,
) -> int:
    """Append the valid keyframes of `source` to `db`, and return their count.

    `matched_indices` assigns sequence indices of the target map to source keyframes, by their ids.
    """
    reencode_keyframes(db, encoder, source.path)
    new_ids = set()
    with db:
        db.execute("BEGIN")
        for row in source.iter_rows(KEYFRAMES):
            keyframe = records.decode_keyframe(row)
            new_id = keyframe.id + offsets.keyframe_id
            session_id = keyframe.run + offsets.session_id
            index = matched_indices.get(keyframe.id, keyframe.place + offsets.sequence_index)
            new_row = KEYFRAMES.replace_columns(row, id=new_id, run=session_id, place=index)
            KEYFRAMES.write_row(db, new_row)
            db.execute("INSERT OR IGNORE INTO runs VALUES (?)", (session_id,))
            new_ids.add(new_id)
        for row in source.iter_rows(KEYPOINTS):
            if (new_id := row[0] + offsets.keyframe_id) in new_ids:
                KEYPOINTS.write_row(db, KEYPOINTS.replace_columns(row, id=new_id))
        unencoded_ids = set(new_ids)
        if source.encoder_id == encoder.id:
            for row in source.iter_rows(ENCODINGS):
                if (new_id := row[0] + offsets.keyframe_id) in new_ids:
                    ENCODINGS.write_row(db, ENCODINGS.replace_columns(row, id=new_id))
                    unencoded_ids.remove(new_id)
        for new_id in sorted(unencoded_ids):
            encoder.save_encoding(db, new_id)
        start_block_id = offsets.keyframe_id // index_blocks.BLOCK_SIZE
        stop_block_id = schema.read_next_id(db, KEYFRAMES.name) // index_blocks.BLOCK_SIZE
        index_blocks.save_blocks(db, range(start_block_id, stop_block_id), {})
    return len(new_ids)
