"""Finds every intact record of a file, and reports the damaged ranges between them."""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, final

from mlvcd.codec.container import (
    DROP_Q,
    HEADER_BYTES,
    MAX_PAYLOAD_BYTES,
    NUMBER_MODULUS,
    RECORD_BYTES,
    RECORD_STRUCT,
    Record,
    compute_checksum,
    is_rkvc_header,
)

# Matches the first nine bytes of a record: a drop record, or a valid size, q and flags.
RECORD_PATTERN: Final = re.compile(
    rb"\0{4}\xff{4}\0|(?!\0{4})...[\0-\x04][\0-\x3f]\0\0\0[\0-\x07]",
    re.DOTALL,
)
SEARCH_BYTES: Final = 1 << 14


@dataclass(frozen=True)
class Damage:
    """A byte range that yields no picture. The values of `cause` appear in JSON output."""

    offset: int
    length: int  # bytes
    frame: int  # the number of the first affected record
    frames: int  # records known to be missing; 0 at the end of a file, where the count is unknown
    cause: str
    coded: int | None = None  # how many of the missing records were coded frames, if known
    flags: int = 0  # the union of the missing records' readable flags

    def __str__(self) -> str:
        return f"{self.cause} at frame {self.frame} (byte {self.offset})"


@final
class Demuxer:
    """Reads through `read(offset, count)`, in linear time, holding one record in memory."""

    def __init__(self, header: bytes, read: Callable[[int, int], bytes], size: int) -> None:
        self.header_crc = zlib.crc32(header)
        self.is_rkvc = is_rkvc_header(header)
        self.read = read
        self.size = size
        self.offset = HEADER_BYTES
        self.number = 0
        # False matches can overlap, so the payload bytes spent on failed checksums are capped.
        self.budget_bytes = 8 * size + MAX_PAYLOAD_BYTES

    def read_next(self) -> Record | Damage | None:
        """Return the next record, the damage that precedes it, or None at the end of the file."""
        start, expected = self.offset, self.number
        if start >= self.size:
            return None
        record = self._read_record(start)
        if record is not None and record.number == expected:
            self.offset += RECORD_BYTES + len(record.payload)
            self.number += 1
            return record
        if record is None:
            record = self._resync()
        length = self.offset - start
        if record is None:
            return Damage(start, length, expected, 0, self._diagnose_tail(start))
        self.number = record.number
        cause = "damaged data" if length else "missing records"
        coded_count, flags = self._count_lost(start, self.offset, expected, record.number)
        return Damage(start, length, expected, record.number - expected, cause, coded_count, flags)

    def _count_lost(self, offset: int, end: int, number: int, stop: int) -> tuple[int | None, int]:
        """Return the coded-frame count and flags of damaged records, by following their size fields."""
        coded_count = flags = 0
        while number < stop and end - offset >= RECORD_BYTES:
            fields = self.read(offset, RECORD_BYTES)
            length, _, tagged_flags, _ = RECORD_STRUCT.unpack(fields)
            is_valid = bool(RECORD_PATTERN.match(fields)) and tagged_flags >> 8 == number % NUMBER_MODULUS
            if number == stop - 1 and not (is_valid and offset + RECORD_BYTES + length < end):
                length = end - offset - RECORD_BYTES
            elif not is_valid:
                break
            coded_count += length > 0
            flags |= tagged_flags & 0xFF if is_valid else 0
            offset, number = offset + RECORD_BYTES + length, number + 1
        return (coded_count if (offset, number) == (end, stop) else None), flags

    def _read_record(self, offset: int) -> Record | None:
        fields = self.read(offset, RECORD_BYTES)
        if len(fields) < RECORD_BYTES:
            return None
        length, q, flags, crc = RECORD_STRUCT.unpack(fields)
        if self.is_rkvc:  # rkvc records have no sequence number, and their other flag bits are undefined
            flags = flags & 7 | self.number % NUMBER_MODULUS << 8
        if not RECORD_PATTERN.match(RECORD_STRUCT.pack(length, q, flags, crc)):
            return None
        ahead = ((flags >> 8) - self.number) % NUMBER_MODULUS
        if ahead >= NUMBER_MODULUS // 2:  # a duplicate of an earlier record
            return None
        if length > min(MAX_PAYLOAD_BYTES, self.size - offset - RECORD_BYTES, self.budget_bytes):
            return None
        payload = self.read(offset + RECORD_BYTES, length) if q != DROP_Q else b""
        if not self.is_rkvc and compute_checksum(self.header_crc, fields, payload) != crc:
            self.budget_bytes -= length
            return None
        return Record(self.number + ahead, q, flags & 0xFF, payload)

    def _resync(self) -> Record | None:
        """Advance to the next intact record, or to the end. Without checksums, go straight to the end."""
        for base in range(self.size if self.is_rkvc else self.offset + 1, self.size, SEARCH_BYTES):
            window = self.read(base, SEARCH_BYTES + 8)
            # Fast rejection: every record header has three consecutive zeros and a nonzero byte.
            may_match = b"\0\0\0" in window and window.count(0) < len(window)
            match = RECORD_PATTERN.search(window) if may_match else None
            while match is not None:
                record = self._read_record(base + match.start())
                if record is not None:
                    self.offset = base + match.start()
                    return record
                match = RECORD_PATTERN.search(window, match.start() + 1)
        self.offset = self.size
        return None

    def _diagnose_tail(self, offset: int) -> str:
        fields = self.read(offset, RECORD_BYTES)
        remaining = self.size - offset - RECORD_BYTES
        if remaining < 0 or (RECORD_PATTERN.match(fields) and RECORD_STRUCT.unpack(fields)[0] > remaining):
            return "the file is cut"
        if not any(fields):
            return "the file ends in zeros"
        return "damaged data" if self.number or self.is_rkvc else "no record matches the header's checksum"
