"""Adds capture times to `SegmentReader`, using the clock corrections in the store's ledger."""

from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from mlvcd.codec.demuxer import Damage
from mlvcd.store.ledger.pages import read_corrections
from mlvcd.store.segments.reader import SegmentReader
from mlvcd.store.segments.timestamps import ClockAnchor, compute_frame_time, read_anchors
from mlvcd.util.clock_offset import ClockOffset


class DatedSegmentReader(SegmentReader):
    @cached_property
    def _timing(self) -> tuple[list[ClockAnchor], ClockOffset | None]:
        boot, anchors = read_anchors(self.journal, self.packed_header)
        if boot is None or all(anchor.clock.is_final for anchor in anchors):
            return anchors, None
        return anchors, read_corrections(self.path.resolve().parent.parent).get(boot)

    @property
    def journal_start_utc(self) -> float | None:
        """The UTC time of the first frame by the journal alone, without the ledger's correction."""
        uptime, clock = compute_frame_time(read_anchors(self.journal, self.packed_header)[1], 0, 0.0)
        return clock.to_utc(uptime)

    def time_of(self, frame: int) -> datetime | None:
        """The capture time of `frame`, by the most reliable clock offset of its boot."""
        anchors, correction = self._timing
        uptime, clock = compute_frame_time(anchors, frame, float(1 / self.header.video.fps), correction)
        # Without a journal, the header's date is used even if implausible: the source may be any video file.
        uses_header_date = self.header.start_utc and not self.journal
        utc = uptime + clock.seconds if uses_header_date else clock.to_utc(uptime)
        return None if utc is None else datetime.fromtimestamp(utc, UTC)

    @property
    def start(self) -> datetime | None:
        return self.time_of(0)


def describe_damage(path: Path, damage: list[Damage]) -> str:
    more = f", and in {len(damage) - 1} more locations" if len(damage) > 1 else ""
    return f"{path}: {damage[0]}{more}"
