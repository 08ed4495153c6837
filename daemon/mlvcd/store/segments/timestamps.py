"""The journal's `clock` entries, which map a segment's frame numbers to uptime and UTC."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple, Self, cast

from msgspec import UNSET

from mlvcd.store.log import json_lines
from mlvcd.store.segments.entries import AnchorEntry, StartEntry
from mlvcd.util.clock_offset import ClockOffset, ClockSource, select_correction


class ClockAnchor(NamedTuple):
    frame: int
    uptime: float
    clock: ClockOffset

    @classmethod
    def from_entry(cls, entry: AnchorEntry) -> Self:
        offset = (entry.utc_ns - entry.monotonic_ns) / 1e9
        clock = ClockOffset(offset, cast("ClockSource", entry.source), entry.provisional is True)
        return cls(entry.frame, entry.monotonic_ns / 1e9, clock)

    def to_entry(self) -> AnchorEntry:
        uptime_ns, clock = round(self.uptime * 1e9), self.clock
        utc_ns = uptime_ns + round(clock.seconds * 1e9)
        return AnchorEntry(self.frame, uptime_ns, utc_ns, clock.source, clock.is_provisional or UNSET)

    def get_uptime(self, frame: int, period: float) -> float:
        return self.uptime + (frame - self.frame) * period


def read_anchors(data: bytes, header: bytes) -> tuple[str | None, list[ClockAnchor]]:
    """Return a segment's boot id and anchors. Without a journal, use the header's time in whole seconds."""
    boot, anchors = None, []
    for entry in json_lines.iterate_entries(data, header, "start", "clock"):
        if entry["type"] == "start":
            boot = start.boot if (start := StartEntry.parse(entry)) else boot
        elif anchor := AnchorEntry.parse(entry):
            anchors.append(ClockAnchor.from_entry(anchor))
    if anchors:
        return boot, anchors
    return None, [ClockAnchor(0, 0.0, ClockOffset(float(int.from_bytes(header[60:], "little"))))]


def compute_frame_time(
    anchors: Sequence[ClockAnchor], frame: int, period: float, correction: ClockOffset | None = None
) -> tuple[float, ClockOffset]:
    """Return a frame's uptime and its best offset: its anchor's, its journal's or the boot's `correction`."""
    anchor = anchors[max(0, bisect_right(anchors, frame, key=lambda anchor: anchor.frame) - 1)]
    uptime, local = anchor.get_uptime(frame, period), None
    for other in anchors:
        local = select_correction(local, other.clock, other.uptime)
    return uptime, anchor.clock.apply_correction(local, uptime).apply_correction(correction, uptime)
