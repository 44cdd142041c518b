"""The reader of MCAP files that contain ROS 2 or ROS 1 messages."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from mcap import records
from mcap.data_stream import ReadDataStream
from mcap.exceptions import EndOfFile
from mcap.opcode import Opcode
from mcap.reader import SeekingReader
from mcap.stream_reader import MAGIC_SIZE, StreamReader, breakup_chunk

from siamese_ros.io.bags.chunked_file import ChunkedFile, RawMessage, RecordBlock
from siamese_ros.io.bags.records import Channel


class McapFile(ChunkedFile):
    """An MCAP reader. It reads only schema names, so invalid message definitions have no effect."""

    FIRST_RECORD_OFFSET = MAGIC_SIZE

    def __init__(self, path: Path, display_path: Path) -> None:
        self._schema_names: dict[int, str] = {}
        super().__init__(path, display_path)

    def _read_index(self, file: BinaryIO) -> tuple[list[RecordBlock], dict[int, int]]:
        summary: Any = SeekingReader(file).get_summary()
        self._process_records([*summary.schemas.values(), *summary.channels.values()])
        counts = summary.statistics.channel_message_counts
        if not (summary.chunk_indexes and counts and counts.keys() <= self._channels.keys()):
            raise LookupError("the summary section is not a complete index")
        blocks = [
            RecordBlock(
                start_offset=chunk.chunk_start_offset,
                end_offset=chunk.chunk_start_offset + chunk.chunk_length,
                start_time_ns=chunk.message_start_time,
                channel_ids=set(chunk.message_index_offsets or counts),
            )
            for chunk in summary.chunk_indexes
        ]
        return blocks, counts

    def _read_records(self, file: BinaryIO) -> Iterator[list[RawMessage]]:
        record_offset = file.tell()
        try:
            for record in StreamReader(file, skip_magic=True, emit_chunks=True).records:
                if isinstance(record, records.DataEnd):
                    return
                yield self._process_records(self._expand_chunk(record))
                record_offset = file.tell()
        except EndOfFile:
            file.seek(record_offset)
            if not _seek_into_chunk(file):
                raise
            yield from self._read_records(file)

    def _expand_chunk(self, record: records.McapRecord) -> list[records.McapRecord]:
        if not isinstance(record, records.Chunk):
            return [record]
        try:
            return breakup_chunk(record, validate_crc=True)
        except Exception as error:  # the exception type depends on the decompressor
            self._report_corrupt_chunk(error)
            return []

    def _process_records(self, mcap_records: Iterable[records.McapRecord]) -> list[RawMessage]:
        messages = []
        for record in mcap_records:
            if isinstance(record, records.Message):
                messages.append((record.log_time, record.channel_id, record.data))
            elif isinstance(record, records.Schema):
                self._schema_names[record.id] = record.name
            elif isinstance(record, records.Channel):
                type_name = self._schema_names[record.schema_id] if record.schema_id else ""
                channel = Channel.from_metadata(record.topic, type_name, record.message_encoding)
                self._channels[record.id] = channel
        return messages


def _seek_into_chunk(file: BinaryIO) -> bool:
    """Seek to the first record of a truncated chunk. Return False unless it is uncompressed."""
    stream = ReadDataStream(file)
    opcode, _record_length = stream.read1(), stream.read8()
    if opcode != Opcode.CHUNK:
        return False
    chunk = records.Chunk.read(stream)
    file.seek(-len(chunk.data), io.SEEK_CUR)
    return not chunk.compression
