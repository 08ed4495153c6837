"""Seeks to frames in a segment without reading the records before their keyframe."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlvcd.codec.container import HEADER_BYTES, Header, Record
from mlvcd.codec.demuxer import Damage
from mlvcd.playback.decoding import get_byte_length
from mlvcd.playback.timeline import TimelineSegment
from mlvcd.store.dated_reader import DatedSegmentReader
from mlvcd.store.segments.entries import SegmentSealEntry
from mlvcd.store.segments.timestamps import compute_frame_time, read_anchors

# Timestamps are printed to the millisecond, and a printed one must select the same frame when parsed.
TOLERANCE_SECONDS = 0.001


@dataclass(frozen=True)
class GopRecords:
    """A keyframe and its dependent records. It decodes independently, even after its file is deleted."""

    path: Path
    header: Header
    offset: int
    first: int  # the number of its first frame
    items: list[Record | Damage]


class SeekableSegment(DatedSegmentReader):
    """A segment reader that maps between frame numbers and timestamps on the timeline."""

    def __init__(self, segment: TimelineSegment) -> None:
        super().__init__(segment.listed.path)
        self.segment, self.frame_count = segment, segment.listed.summary.frame_count
        self.period = float(1 / self.header.video.fps)
        self._anchors = read_anchors(self.journal, self.packed_header)[1]
        self._timeline_offset = segment.start - self._get_clock_time(0)

    def _get_clock_time(self, frame: int) -> float:
        listed = self.segment.listed
        uptime, clock = compute_frame_time(self._anchors, frame, self.period, listed.clock)
        return uptime + clock.seconds * self.segment.is_dated

    def get_timestamp(self, frame: int) -> float:
        return self._get_clock_time(frame) + self._timeline_offset

    def find_frame(self, timestamp: float) -> int:
        """Return the number of the first frame at or after `timestamp`."""
        return bisect_left(range(self.frame_count), timestamp - TOLERANCE_SECONDS, key=self.get_timestamp)

    def list_seek_points(self) -> list[tuple[int, int]]:
        """Return (frame number, byte offset) pairs from the seals, which are about 0.5 s apart."""
        points = {(0, HEADER_BYTES)}
        for seal in SegmentSealEntry.iterate_valid(self.journal, self.packed_header):
            if seal.frames and HEADER_BYTES < seal.bytes < self.bytes:
                points.add((seal.frames, seal.bytes))
        return sorted(points)

    def find_keyframe(self, frame: int) -> tuple[int, int]:
        """Return the number and offset of the last keyframe up to `frame`, or else of the first record."""
        stop, keyframe = frame + 1, None
        for number, offset in reversed([point for point in self.list_seek_points() if point[0] <= frame]):
            for item in self.scan(offset, number):
                if isinstance(item, Damage):
                    offset = item.offset
                elif item.number >= stop:
                    break
                elif item.is_keyframe:
                    keyframe = item.number, offset
                offset += get_byte_length(item)
            if keyframe:
                return keyframe
            stop = number
        return 0, HEADER_BYTES

    def read_gops(self, first: int, stop: int) -> Iterator[GopRecords]:
        """Yield the GOPs that contain the frames from `first` up to, but excluding, `stop`."""
        number, offset = self.find_keyframe(first)
        gop = GopRecords(self.path, self.header, offset, number, [])
        for item in self.scan(offset, number):
            if isinstance(item, Damage):
                offset, number = item.offset, item.frame
            else:
                number = item.number
            if number >= stop:
                break
            if isinstance(item, Record) and item.is_keyframe and number > gop.first:
                yield gop
                gop = GopRecords(self.path, self.header, offset, number, [])
            gop.items.append(item)
            offset += get_byte_length(item)
        yield gop
