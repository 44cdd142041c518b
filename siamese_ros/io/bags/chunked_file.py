"""The base reader of MCAP and ROS 1 files: chunked records, and an index that a crash omits."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from siamese_ros.io.bags.records import BagFile, Channel, summarise_error

RawMessage = tuple[int, int, bytes]  # log time in nanoseconds, channel ID, serialised data
_BLOCK_BYTES = 1 << 20


@dataclass
class RecordBlock:
    """The records that start in the byte range [`start_offset`, `end_offset`) of a file."""

    start_offset: int
    end_offset: int
    start_time_ns: float = math.inf
    channel_ids: set[int] = field(default_factory=set)


class ChunkedFile(BagFile):
    """A reader that loads only the blocks with a requested topic, and skips corrupt blocks."""

    FIRST_RECORD_OFFSET: int

    def __init__(self, path: Path, display_path: Path) -> None:
        super().__init__(path, display_path)
        self._channels: dict[int, Channel] = {}
        with path.open("rb") as file:
            try:
                blocks, counts = self._read_index(file)
            except Exception:  # a missing or corrupt index can raise any exception type
                blocks, counts = self._rebuild_index(file)
        self._blocks = sorted(blocks, key=lambda block: (block.start_time_ns, block.start_offset))
        for channel_id, channel in self._channels.items():
            self.message_counts[channel] += counts.get(channel_id, 0)

    def _read_index(self, file: BinaryIO) -> tuple[list[RecordBlock], dict[int, int]]:
        """Return the blocks and the message count per channel ID, and populate `_channels`."""
        raise NotImplementedError

    def _read_records(self, file: BinaryIO) -> Iterator[list[RawMessage]]:
        """Yield one message list per record from the current offset, and register new channels."""
        raise NotImplementedError

    def _rebuild_index(self, file: BinaryIO) -> tuple[list[RecordBlock], dict[int, int]]:
        file.seek(self.FIRST_RECORD_OFFSET)
        blocks = [RecordBlock(self.FIRST_RECORD_OFFSET, self.FIRST_RECORD_OFFSET)]
        counts: Counter[int] = Counter()
        try:
            for messages in self._read_records(file):
                block = blocks[-1]
                block.end_offset = file.tell()
                for time_ns, channel_id, _ in messages:
                    block.start_time_ns = min(block.start_time_ns, time_ns)
                    block.channel_ids.add(channel_id)
                    counts[channel_id] += 1
                if block.end_offset - block.start_offset > _BLOCK_BYTES:
                    blocks.append(RecordBlock(block.end_offset, block.end_offset))
        except Exception:  # the exception type depends on the decompressor
            percent = 100 * blocks[-1].end_offset // self.path.stat().st_size
            self._report_corruption(
                f"was never closed, is truncated or is corrupt at {percent}% of its size"
            )
        return blocks, counts

    def read_serialised(self, topics: Collection[str]) -> Iterator[tuple[Channel, bytes]]:
        requested_ids = {
            channel_id for channel_id, channel in self._channels.items() if channel.topic in topics
        }
        blocks = [block for block in self._blocks if block.channel_ids & requested_ids]
        heap: list[tuple[int, int, int, bytes]] = []  # merges blocks that overlap in time
        tie_breaker = itertools.count()
        with self.path.open("rb") as file:
            for block, next_block in itertools.pairwise([*blocks, RecordBlock(0, 0)]):
                for time_ns, channel_id, data in self._read_block(block, file):
                    if channel_id in requested_ids:
                        heapq.heappush(heap, (time_ns, next(tie_breaker), channel_id, data))
                while heap and heap[0][0] <= next_block.start_time_ns:
                    *_, channel_id, data = heapq.heappop(heap)
                    yield self._channels[channel_id], data

    def _read_block(self, block: RecordBlock, file: BinaryIO) -> Iterator[RawMessage]:
        try:
            file.seek(block.start_offset)
            for messages in self._read_records(file):
                yield from messages
                if file.tell() >= block.end_offset:
                    return
        except Exception as error:
            self._report_corrupt_chunk(error)

    def _report_corrupt_chunk(self, error: Exception) -> None:
        self._report_corruption(f"has a corrupt chunk ({summarise_error(error)})")
