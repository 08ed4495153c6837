"""Writes a camera's frames as segments with their journals, and syncs and seals them."""

import hashlib
import logging
import secrets
from bisect import bisect_left
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

from msgspec import structs

from mlvcd.codec.container import Header, Muxer
from mlvcd.errors import StoreError
from mlvcd.store.disk import FileAppender
from mlvcd.store.log import json_lines
from mlvcd.store.log.json_lines import LogEntry
from mlvcd.store.log.seals import SealedLog, get_max_unsigned_frames
from mlvcd.store.segments.entries import (
    EndEntry,
    KeyframeEntry,
    QueuedEntry,
    SegmentLink,
    SegmentSealEntry,
    StartEntry,
)
from mlvcd.store.segments.summary import SegmentSummary
from mlvcd.store.segments.timestamps import ClockAnchor
from mlvcd.store.store import Store
from mlvcd.util.clock_offset import ClockOffset, select_correction

log = logging.getLogger(__name__)

SYNC_SECONDS = 0.5  # from the start of one sync to the start of the next
MIN_SYNC_PAUSE_SECONDS = 0.1
# A longer gap ends the segment, and is not filled with drop records.
MAX_GAP_SECONDS = 60
MAX_SEGMENT_BYTES = 2_000_000_000  # well within the 4 GB of a file on FAT
# A frame is up to 0.75 periods from its grid time, so the clocks may drift by this much more.
CLOCK_STEP_SECONDS, CLOCK_STEP_PERIODS = 0.02, 0.2
MAX_PENDING_ENTRIES = 128
LATENCY_BUCKET_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0)


class SegmentRotation:
    """Decides where segments begin, as indexes on the frame grid."""

    def __init__(self, seconds: float, fps: Fraction) -> None:
        self._segment_frames = max(1, round(seconds * fps))
        self._max_gap_frames = int(MAX_GAP_SECONDS * fps)
        self._start_index: int | None = None
        self._start_bytes = 0

    def is_due(self, index: int, missed_count: int, total_bytes: int) -> bool:
        """`total_bytes` is the size of all segments."""
        if self._start_index is None or total_bytes - self._start_bytes > MAX_SEGMENT_BYTES:
            return True
        return index - self._start_index >= self._segment_frames or not self.can_fill_gap(missed_count)

    def can_fill_gap(self, missed_count: int) -> bool:
        """Whether `missed_count` frames are written as drop records, instead of ending the segment."""
        return self._start_index is not None and missed_count <= self._max_gap_frames

    def start_segment(self, index: int, total_bytes: int) -> None:
        self._start_index, self._start_bytes = index, total_bytes


@dataclass(frozen=True)
class CodedFrame:
    drops_before: int
    new_segment_fps: Fraction | None  # set on a keyframe that starts a segment
    monotonic: float  # the grid time on CLOCK_MONOTONIC
    q: int
    flags: int
    payload: bytes


class LatencyHistogram:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.counts = [0] * (len(LATENCY_BUCKET_SECONDS) + 1)

    def add_sample(self, seconds: float) -> None:
        self.seconds += seconds
        self.counts[bisect_left(LATENCY_BUCKET_SECONDS, seconds)] += 1

    def to_json(self) -> dict[str, object]:
        edges = [*map(str, LATENCY_BUCKET_SECONDS), "+Inf"]
        cumulative = dict(zip(edges, accumulate(self.counts), strict=True))
        return {"seconds": round(self.seconds, 6), "within": cumulative}


@dataclass
class WriterStats:
    """One camera's totals over all its writers, and its queue of journal entries."""

    camera: str
    path: Path | None = None
    frame_count: int = 0  # drop records included
    synced_count: int = 0  # frames that are durable
    dropped_count: int = 0
    byte_count: int = 0
    seconds: float = 0
    sync_latency: LatencyHistogram = field(default_factory=LatencyHistogram)
    # Any thread may append. Entries are written with the next frame, and get its record number.
    pending_entries: deque[QueuedEntry] = field(default_factory=lambda: deque(maxlen=MAX_PENDING_ENTRIES))


class _SegmentFiles:
    def __init__(self, store: Store, camera: str, header: Header, anchor: ClockAnchor) -> None:
        self.counter, self.path = store.allocate_segment(camera)
        self.camera, self.uptime = camera, anchor.uptime
        self.period = float(1 / header.video.fps)
        self.max_unsigned = get_max_unsigned_frames(header.video.fps)
        self.first_anchor = self.anchor = anchor
        self.correction: ClockOffset | None = None
        self.unsigned_count = 0  # coded frames
        self.sealed_bytes = 0
        packed = header.pack()
        self.muxer = Muxer(packed)
        self.digest = hashlib.sha256()
        with ExitStack() as stack:
            self.video = FileAppender(store.disk, self.path, store.catalog.reclaim_space)
            stack.callback(self.video.close)
            file = FileAppender(
                store.disk, self.path.with_suffix(json_lines.JOURNAL_SUFFIX), store.catalog.reclaim_space
            )
            stack.callback(file.close)
            self.journal = SealedLog(file, packed, store.key)
            self.append(packed)
            previous, key = store.links.get(camera), store.key.public_key
            start = StartEntry(packed.hex(), camera, store.clock.boot, self.counter, previous, key)
            self.journal.append_entries(start, anchor.to_entry())
            self.files = stack.pop_all()

    @property
    def byte_count(self) -> int:
        return self.video.byte_count + self.journal.file.byte_count

    def append(self, data: bytes) -> None:
        self.digest.update(data)
        self.video.append(data)

    def update_anchor(self, anchor: ClockAnchor) -> None:
        """Write `anchor` if the last anchor no longer predicts its times within the tolerance."""
        last, tolerance = self.anchor, min(CLOCK_STEP_SECONDS, CLOCK_STEP_PERIODS * self.period)
        drift = abs(anchor.uptime - last.get_uptime(anchor.frame, self.period))
        drift += abs(anchor.clock.seconds - last.clock.seconds)
        if drift > tolerance or anchor.clock.source != last.clock.source:
            self.anchor = anchor
            self.correction = select_correction(self.correction, anchor.clock, anchor.uptime)
            self.journal.append_entries(anchor.to_entry())

    def build_summary(self, boot: str) -> SegmentSummary:
        frames, clock = (
            self.muxer.count,
            self.first_anchor.clock.apply_correction(self.correction, self.uptime),
        )
        return SegmentSummary(self.video.byte_count, frames, frames * self.period, boot, self.uptime, clock)


class SegmentWriter:
    """Failures raise `OSError` or `StoreError`. Frames written before a failure stay playable."""

    def __init__(self, store: Store, header: Header, stats: WriterStats) -> None:
        store.add_camera(stats.camera)
        self.store, self.stats = store, stats
        self.header_template = header
        self._segment: _SegmentFiles | None = None
        self._counted_bytes = 0
        self._next_sync = 0.0

    def write(self, frame: CodedFrame, is_forced: bool = False) -> int:
        """Append a frame, and return its record number in the segment at `stats.path`."""
        self.write_drops(frame.drops_before)
        clock, stats, segment = self.store.clock, self.stats, self._segment
        uptime, offset = clock.convert_monotonic(frame.monotonic), clock.get_offset()
        if frame.new_segment_fps or segment is None:
            self.close("rotated")
            segment = self._open_segment(
                frame.new_segment_fps or self.header_template.video.fps, ClockAnchor(0, uptime, offset)
            )
        number = segment.muxer.count
        segment.append(segment.muxer.pack_frame(frame.q, frame.flags, frame.payload))
        segment.unsigned_count += 1
        segment.update_anchor(ClockAnchor(number, uptime, offset))
        if is_forced:
            segment.journal.append_entries(KeyframeEntry(number))
        while stats.pending_entries:
            segment.journal.append_entries(structs.replace(stats.pending_entries.popleft(), frame=number))
        self._update_stats(segment, 1)
        if segment.unsigned_count >= segment.max_unsigned:
            self.sync()
        return number

    def write_drops(self, count: int) -> None:
        if count and (segment := self._segment):
            segment.append(segment.muxer.pack_drops(count))
            self.stats.dropped_count += count
            self._update_stats(segment, count)

    def _update_stats(self, segment: _SegmentFiles, frame_count: int) -> None:
        stats = self.stats
        stats.frame_count += frame_count
        stats.seconds += frame_count * segment.period
        stats.byte_count += segment.byte_count - self._counted_bytes
        self._counted_bytes = segment.byte_count

    def _open_segment(self, fps: Fraction, anchor: ClockAnchor) -> _SegmentFiles:
        start, video = (
            int(anchor.clock.to_utc(anchor.uptime) or 0),
            replace(self.header_template.video, fps=fps),
        )
        header = replace(self.header_template, video=video, nonce=secrets.randbits(32), start_utc=start)
        segment = self._segment = _SegmentFiles(self.store, self.stats.camera, header, anchor)
        self.stats.path, self._counted_bytes = segment.path, 0
        self._next_sync = 0.0  # seal the segment from its first frame
        self.store.catalog.notify_opened(segment)
        log.info("recording %s", segment.path, extra={"MLVCD_SEGMENT": str(segment.path)})
        return segment

    def sync_if_due(self) -> float:
        """Returns the seconds until the next sync."""
        if self.store.fault:
            raise StoreError(self.store.fault)
        if self.store.clock.get_uptime() >= self._next_sync:
            self.sync()
            # After a slow sync, leave time to write the backlog of frames.
            self._next_sync = max(self._next_sync, self.store.clock.get_uptime() + MIN_SYNC_PAUSE_SECONDS)
        return max(0.0, self._next_sync - self.store.clock.get_uptime())

    def sync(self, *entries: LogEntry) -> None:
        """Sync the segment, then append `entries` and a seal that covers the synced bytes."""
        start_uptime = self.store.clock.get_uptime()
        self._next_sync = start_uptime + SYNC_SECONDS
        segment = self._segment
        if segment and (entries or segment.video.byte_count > segment.sealed_bytes):
            segment.video.sync()
            self.stats.synced_count = self.stats.frame_count
            segment.journal.append_entries(*entries)
            size = segment.video.byte_count
            segment.journal.write_seal(SegmentSealEntry(size, segment.muxer.count), segment.digest.digest())
            self.stats.sync_latency.add_sample(self.store.clock.get_uptime() - start_uptime)
            if not segment.sealed_bytes:
                self.store.catalog.notify_durable(segment)
            segment.sealed_bytes, segment.unsigned_count = size, 0
            self._update_stats(segment, 0)

    def close(self, reason: str) -> None:
        if segment := self._segment:
            self.sync(EndEntry(segment.muxer.count, reason))
            self.abort_segment()
            store, link_hash = self.store, segment.journal.digest.hexdigest()
            store.links[segment.camera] = SegmentLink(segment.counter, link_hash)
            summary = segment.build_summary(store.clock.boot)
            store.catalog.notify_closed(segment.camera, segment.counter, summary, link_hash)

    def abort_segment(self) -> None:
        """Close the files without a sync or an `end` entry, as after a failed write."""
        segment, self._segment = self._segment, None
        if segment:
            segment.files.close()
