"""Summarizes a segment from its journal and its tail, without reading the records that are sealed."""

import hashlib
import os
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, Self

from mlvcd.codec.container import HEADER_BYTES, Record, parse_header
from mlvcd.errors import FormatError
from mlvcd.store.layout import SEGMENT_SUFFIX
from mlvcd.store.ledger.entries import EndedEntry
from mlvcd.store.log import json_lines
from mlvcd.store.segments.entries import EndEntry, SegmentSealEntry
from mlvcd.store.segments.reader import SegmentReader
from mlvcd.store.segments.timestamps import compute_frame_time, read_anchors
from mlvcd.util.clock_offset import ClockOffset

LINKED_TAIL_BYTES = 16_000_000
_STATIC_HEADER_BYTES = 56  # before the nonce and the date


class SegmentSummary(NamedTuple):
    """The fields are in the order of `EndedEntry`."""

    byte_count: int  # without the journal
    frame_count: int
    seconds: float
    boot: str | None
    uptime: float  # of its first frame
    clock: ClockOffset

    @property
    def end_uptime(self) -> float:
        return self.uptime + self.seconds

    def get_frame_uptime(self, frame: int) -> float:
        return self.uptime + self.seconds * min(1.0, frame / max(1, self.frame_count))

    @classmethod
    def from_entry(cls, entry: EndedEntry) -> Self:
        return cls(entry.bytes, entry.frames, entry.seconds, entry.boot, entry.uptime, entry.clock)


def summarize_segment(segment: str | os.PathLike[str]) -> SegmentSummary:
    """Counts frames up to the last complete record. A torn, empty or unreadable segment is no error."""
    journal_path = os.fspath(segment).removesuffix(SEGMENT_SUFFIX) + json_lines.JOURNAL_SUFFIX
    with suppress(OSError, FormatError):
        size, data = os.stat(segment).st_size, json_lines.read_file(journal_path)  # noqa: PTH116
        header = json_lines.find_header_copy(data)
        if header and (end := EndEntry.find_last(data, header)):
            seal = SegmentSealEntry.find_last(data, header)
            # Journals from before signing have no seals, and do not say how long the segment is.
            if size == seal.bytes if seal else size > HEADER_BYTES and b'"key"' not in data:
                return _build_summary(data, header, size, end.frames)
    return scan_segment(segment)


def scan_segment(segment: str | os.PathLike[str], from_start: bool = False) -> SegmentSummary:
    """Summarize by scanning the records after the last seal, or all records if `from_start` is set."""
    try:
        with SegmentReader(segment) as reader:
            offset, frames = (
                (0, 0) if from_start else _get_sealed_counts(reader.journal, reader.packed_header)
            )
            if not HEADER_BYTES <= offset <= reader.bytes:
                offset, frames = HEADER_BYTES, 0
            for item in reader.scan(offset, frames):
                frames = item.number + 1 if isinstance(item, Record) else frames
            return _build_summary(reader.journal, reader.packed_header, reader.bytes, frames)
    except (OSError, FormatError) as error:
        if isinstance(error, PermissionError):
            raise
        return SegmentSummary(os.stat(segment).st_size, 0, 0.0, None, 0.0, ClockOffset(0.0))  # noqa: PTH116


@lru_cache(64)
def _parse_frame_period(static_header: bytes) -> float:
    return float(1 / parse_header(static_header.ljust(HEADER_BYTES, b"\0")).video.fps)


def _build_summary(data: bytes, header: bytes, size: int, frames: int) -> SegmentSummary:
    period = _parse_frame_period(header[:_STATIC_HEADER_BYTES])
    boot, anchors = read_anchors(data, header)
    return SegmentSummary(size, frames, frames * period, boot, *compute_frame_time(anchors, 0, period))


def _get_sealed_counts(data: bytes, header: bytes) -> tuple[int, int]:
    """The byte count and the frame count in a journal's last seal."""
    seal = SegmentSealEntry.find_last(data, header)
    return (seal.bytes, seal.frames) if seal else (0, 0)


def compute_link_hash(segment: str | os.PathLike[str], data: bytes) -> str:
    """The hash that the next segment links to: of the journal's `data`, and of the unsealed tail."""
    digest = hashlib.sha256(data)
    with open(segment, "rb") as file:  # noqa: PTH123
        sealed_bytes, _ = _get_sealed_counts(data, json_lines.find_header_copy(data) or b"")
        file.seek(min(sealed_bytes, os.fstat(file.fileno()).st_size))
        digest.update(file.read(LINKED_TAIL_BYTES))
    return digest.hexdigest()
