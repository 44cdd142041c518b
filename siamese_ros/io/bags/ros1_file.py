"""The reader of ROS 1 bags. `rosbags` requires an index, so its primitives parse the records."""

import io
from collections.abc import Iterator
from typing import BinaryIO

from rosbags.rosbag1.reader import (
    Header,
    Reader,
    RecordType,
    decompressors,
    read_bytes,
    read_uint32,
)

from siamese_ros.io.bags.chunked_file import ChunkedFile, RawMessage, RecordBlock
from siamese_ros.io.bags.records import Channel


class Ros1File(ChunkedFile):
    """A ROS 1 reader. It reads only type names, so invalid message definitions have no effect."""

    FIRST_RECORD_OFFSET = len("#ROSBAG V2.0\n")

    def _read_index(self, file: BinaryIO) -> tuple[list[RecordBlock], dict[int, int]]:
        with Reader(self.path) as reader:
            for connection in reader.connections:
                channel = Channel.from_metadata(connection.topic, connection.msgtype, "ros1")
                self._channels[connection.id] = channel
            blocks = [
                RecordBlock(
                    start_offset=info.pos,
                    end_offset=reader.chunks[info.pos].datapos + reader.chunks[info.pos].datasize,
                    start_time_ns=info.start_time,
                    channel_ids=set(info.connection_counts),
                )
                for info in reader.chunk_infos
            ]
            return blocks, {connection.id: connection.msgcount for connection in reader.connections}

    def _read_records(self, file: BinaryIO) -> Iterator[list[RawMessage]]:
        while True:  # EOF raises an error: only a file without a valid index is read that far
            yield self._read_record(file)

    def _read_record(self, file: BinaryIO) -> list[RawMessage]:
        header, size = Header.read(file), read_uint32(file)
        record_type = header.get_uint8("op")
        if record_type == RecordType.CHUNK and header["compression"] == b"none":
            return []  # its records follow, even if it is truncated or its size was never written
        data = read_bytes(file, size)
        if record_type == RecordType.MSGDATA:
            return [(header.get_time("time"), header.get_uint32("conn"), data)]
        if record_type == RecordType.CONNECTION:
            fields = Header.read(io.BytesIO(size.to_bytes(4, "little") + data))
            topic, type_name = header.get_string("topic"), fields.get_string("type")
            channel = Channel.from_metadata(topic, type_name, "ros1")
            self._channels.setdefault(header.get_uint32("conn"), channel)
        if record_type == RecordType.CHUNK and data:
            return self._decompress_chunk(header, data)
        return []

    def _decompress_chunk(self, header: Header, data: bytes) -> list[RawMessage]:
        messages = []
        try:
            records = decompressors[header.get_string("compression")](data)
            chunk = io.BytesIO(records)
            while chunk.tell() < len(records):
                messages += self._read_record(chunk)
        except Exception as error:  # the exception type depends on the decompressor
            self._report_corrupt_chunk(error)
        return messages
