"""A parser of SQLite pages, for fast corruption checks and for row recovery.

SQLite checks a b-tree only by reading all of it, and cannot reach the subtree of a corrupt page.
Python's binding lacks the recovery extension. The layout is in https://sqlite.org/fileformat2.html.
"""

import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

from siamese_ros.mapping.schema import PAGE_BYTES

_INTERIOR_PAGE, _LEAF_PAGE = 5, 13
_INTERIOR_HEADER_BYTES, _LEAF_HEADER_BYTES = 12, 8
_MAX_FRAGMENT_BYTES = 60
_SERIAL_TYPE_BYTES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0)


class PageReader:
    """A reader of raw pages. The rows that it returns must be validated by their checksums."""

    def __init__(self, file: BinaryIO) -> None:
        self._fd = file.fileno()
        declared_size = int.from_bytes(os.pread(self._fd, 2, 16), "big")
        is_valid_size = declared_size >= 512 and declared_size.bit_count() == 1
        self._page_size = declared_size if is_valid_size else PAGE_BYTES
        self._page_count = -(-os.fstat(self._fd).st_size // self._page_size)

    def has_valid_trees(self, root_page_ids: Iterable[int]) -> bool:
        """Return whether the interior pages and rightmost leaves of these b-trees are consistent.

        Corruption of any other page affects at most one leaf's rows, and inserts cannot spread it.
        """
        trees = [self._list_tree_pages(root_id) for root_id in root_page_ids]
        page_ids = list(itertools.chain.from_iterable(trees))
        return all(trees) and len(set(page_ids)) == len(page_ids)

    def _list_tree_pages(self, root_id: int) -> list[int]:
        """Return the page ids of the b-tree at `root_id`, or [] if the tree is inconsistent."""
        page_ids: list[int] = []
        level = [(root_id, -1, 2**63)]  # (page id, lower row id bound, upper row id bound)
        while len(page_ids) < self._page_count:
            page_ids += [page_id for page_id, _, _ in level]
            if min(page_ids) < 2 or max(page_ids) > self._page_count:
                return []
            page_id, lower_bound, _ = level[-1]
            if (last_page := self._read_page(page_id))[0] == _LEAF_PAGE:
                offsets = self._parse_cell_offsets(last_page, _LEAF_HEADER_BYTES)
                empty_header = struct.pack(">BHHH", _LEAF_PAGE, 0, 0, self._page_size)
                is_ordered = offsets and self.read_cell(page_id, offsets[0])[:1] > (lower_bound,)
                return page_ids if is_ordered or last_page.startswith(empty_header) else []
            children = [self._list_children(*parent) for parent in level]
            if not all(children):
                return []
            level = list(itertools.chain.from_iterable(children))
        return []

    def _list_children(
        self, page_id: int, lower_bound: int, upper_bound: int
    ) -> list[tuple[int, int, int]]:
        page = self._read_page(page_id)
        if page[0] != _INTERIOR_PAGE:
            return []
        offsets = self._parse_cell_offsets(page, _INTERIOR_HEADER_BYTES)
        padded_page = page + bytes(16)
        keys = (_decode_varint(padded_page, offset + 4)[0] for offset in offsets)
        bounds = [lower_bound, *keys, upper_bound]
        if not offsets or any(lower >= upper for lower, upper in itertools.pairwise(bounds)):
            return []
        child_ids = (int.from_bytes(page[offset : offset + 4], "big") for offset in (*offsets, 8))
        return list(zip(child_ids, bounds, bounds[1:], strict=False))

    def _parse_cell_offsets(self, page: bytes, header_bytes: int) -> tuple[int, ...]:
        """Return the cell offsets of `page`, or () if they contradict its free-space fields."""
        freeblock, cell_count, content_start, fragment_bytes = struct.unpack_from(">HHHB", page, 1)
        max_offset = self._page_size - 4
        if not header_bytes + 2 * cell_count <= content_start < self._page_size:
            return ()
        if freeblock > max_offset or fragment_bytes > _MAX_FRAGMENT_BYTES:
            return ()
        offsets = struct.unpack_from(f">{cell_count}H", page, header_bytes)
        starts = sorted((*offsets, freeblock) if freeblock else offsets)
        if not starts or starts[-1] > max_offset:
            return ()
        if not 0 <= starts[0] - content_start <= fragment_bytes:
            return ()
        if freeblock:  # At most a 3-byte fragment separates the first freeblock from the next cell.
            freeblock_end = freeblock + int.from_bytes(page[freeblock + 2 : freeblock + 4], "big")
            next_cell = min((start for start in starts if start > freeblock), default=len(page))
            if not 0 <= next_cell - freeblock_end < 4:
                return ()
        return offsets

    def iter_cells(self) -> Iterator[tuple[int, int]]:
        """Yield (page id, offset) of possible rows, even if a page's type or count is corrupt."""
        for page_id in range(2, self._page_count + 1):
            page = self._read_page(page_id)
            if not page[0]:  # An overflow page starts with the id of the next page.
                continue
            cell_count = int.from_bytes(page[3:5], "big")
            for index, (offset,) in enumerate(struct.iter_unpack(">H", page[_LEAF_HEADER_BYTES:])):
                if _LEAF_HEADER_BYTES < offset < self._page_size:
                    yield page_id, offset
                elif index >= cell_count:
                    break

    def is_live_cell(self, page_id: int, offset: int) -> bool:
        """Return whether `offset` is in the page's cell pointer array. Other cells may be stale."""
        page = self._read_page(page_id)
        pointers = page[_LEAF_HEADER_BYTES:][: 2 * int.from_bytes(page[3:5], "big")]
        return (offset,) in struct.iter_unpack(">H", pointers)

    def read_cell(self, page_id: int, offset: int) -> tuple:
        """Return (row id, *columns), or () if unparsable. A column that aliases the id is None."""
        with suppress(IndexError):
            page = self._read_page(page_id)
            length, offset = _decode_varint(page, offset)
            row_id, offset = _decode_varint(page, offset)
            return row_id, *_decode_columns(self._read_payload(page, offset, length))
        return ()

    def _read_payload(self, page: bytes, offset: int, length: int) -> bytes:
        max_local_bytes = self._page_size - 35
        min_local_bytes = (self._page_size - 12) * 32 // 255 - 23
        if length <= max_local_bytes:
            return page[offset : offset + length]
        local_bytes = min_local_bytes + (length - min_local_bytes) % (self._page_size - 4)
        if local_bytes > max_local_bytes:
            local_bytes = min_local_bytes
        local_end = offset + local_bytes
        chunks, overflow_pointer = [page[offset:local_end]], page[local_end : local_end + 4]
        visited_ids = set()
        for _ in range(local_bytes, length, self._page_size - 4):
            page_id = int.from_bytes(overflow_pointer, "big")
            if page_id in visited_ids or not 1 < page_id <= self._page_count:
                raise IndexError(page_id)
            visited_ids.add(page_id)
            page = self._read_page(page_id)
            overflow_pointer = page[:4]
            chunks.append(page[4:])
        return b"".join(chunks)[:length]

    def _read_page(self, page_id: int) -> bytes:
        page = b""
        with suppress(OSError):  # A bad sector reads as zeros.
            page = os.pread(self._fd, self._page_size, (page_id - 1) * self._page_size)
        return page.ljust(self._page_size, b"\0")


def _decode_columns(record: bytes) -> Iterator[object]:
    header_end, offset = _decode_varint(record, 0)
    start = header_end
    while offset < header_end:
        serial_type, offset = _decode_varint(record, offset)
        size = _SERIAL_TYPE_BYTES[serial_type] if serial_type < 12 else (serial_type - 12) // 2
        if (end := start + size) > len(record):
            raise IndexError(end)
        data, start = record[start:end], end
        if serial_type >= 12:
            yield data.decode(errors="replace") if serial_type % 2 else data
        elif serial_type == 7:
            yield struct.unpack(">d", data)[0]
        else:
            yield {0: None, 8: 0, 9: 1}.get(serial_type, int.from_bytes(data, "big", signed=True))


def _decode_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the value of the varint at `offset`, and the offset that follows it."""
    value = 0
    for index in range(offset, offset + 8):
        value = value << 7 | data[index] & 0x7F
        if data[index] < 0x80:
            return value, index + 1
    return value << 8 | data[offset + 8], offset + 9
