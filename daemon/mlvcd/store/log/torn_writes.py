"""Distinguishes a flipped bit from a torn write, in the tail that no seal covers.

A power cut loses whole sectors, or the end of a file. It never leaves data one bit from its checksum.
"""

import zlib
from collections.abc import Callable

from mlvcd.codec.container import RECORD_BYTES, RECORD_STRUCT, compute_checksum
from mlvcd.store.log import json_lines

SECTOR_BYTES = 512
MAX_LINE_BYTES = 2048
MAX_SEARCH_BYTES = 1_000_000
_CRC_POLYNOMIAL = 0xEDB88320
_PRINTABLE = b"\n" + bytes(range(32, 127))


def _is_alone_in_sector(offset: int, start: int, size: int) -> bool:
    """Whether a write from `start` to `size` put only the byte at `offset` in that byte's sector."""
    index = offset % SECTOR_BYTES
    return (offset == start and index == SECTOR_BYTES - 1) or (offset == size - 1 and index == 0)


def has_single_byte_error(data: bytes, start: int, salt: bytes) -> bool:
    """Whether correcting one bit, or one unprintable byte, makes the line at `start` valid."""
    first_end = data.find(b"\n", start) + 1 or len(data)
    # The corrupt byte may have split the line in two, or joined it to the next.
    text = data[start : min(start + MAX_LINE_BYTES, data.find(b"\n", first_end) + 1 or len(data))]
    unprintable = [index for index, byte in enumerate(text) if byte not in _PRINTABLE]
    if len(unprintable) > 1:
        return False
    for index in unprintable or range(min(len(text), first_end - start)):
        for byte in _PRINTABLE if unprintable else (text[index] ^ 1 << bit for bit in range(7)):
            corrected = b"%s%c%s" % (text[:index], byte, text[index + 1 :])
            if json_lines.is_intact(salt, corrected[: corrected.find(b"\n") + 1]):
                return not _is_alone_in_sector(start + index, start, len(data))
    return False


def has_single_bit_error(read: Callable[[int, int], bytes], start: int, size: int, header: bytes) -> bool:
    """Whether correcting one bit makes the record at `start` valid. `read` takes an offset and a count."""
    header_crc, fields = zlib.crc32(header), read(start, RECORD_BYTES)
    if len(fields) < RECORD_BYTES:
        return False

    def compute_syndrome(fields: bytes) -> int | None:
        length, _, _, crc = RECORD_STRUCT.unpack(fields)
        if length > min(MAX_SEARCH_BYTES, size - start - RECORD_BYTES):
            return None
        return int(crc ^ compute_checksum(header_crc, fields, read(start + RECORD_BYTES, length)))

    for bit in range(8 * RECORD_BYTES):
        if (
            compute_syndrome((int.from_bytes(fields, "little") ^ 1 << bit).to_bytes(RECORD_BYTES, "little"))
            == 0
        ):
            return not _is_alone_in_sector(start + bit // 8, start, size)
    # A flipped bit changes a CRC by a syndrome that depends only on the bit's distance from the end.
    expected, syndrome, length = compute_syndrome(fields), 1, RECORD_STRUCT.unpack(fields)[0]
    for distance in range(8 * length if expected else 0):
        syndrome = syndrome >> 1 ^ _CRC_POLYNOMIAL * (syndrome & 1)
        if syndrome == expected:
            return not _is_alone_in_sector(start + RECORD_BYTES + length - 1 - distance // 8, start, size)
    return False
